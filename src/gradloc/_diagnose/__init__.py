"""Causes, of a spike and of a run, with their advice. It names no host, and needs no torch."""
