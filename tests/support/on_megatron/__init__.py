"""verl's real Megatron worker on CPU, in whichever version of verl is installed."""
