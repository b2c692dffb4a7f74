"""A run as named series over steps, read from GradLoc's own log or from any trainer's. No torch."""
