"""Run a spike's blamed rows again on one device, with transformers alone."""
