"""Measurements on a backend: the census, probes, the sweep and the evidence. Every collective of GradLoc's is here."""
