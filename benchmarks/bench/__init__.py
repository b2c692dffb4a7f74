"""Passes, time, memory and answers of stock verl, `bisect` and `guided`. docs/benchmarks.md has the method."""
