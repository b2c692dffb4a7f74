"""The sums that are taken from a step's tensors. Nothing here runs a pass or a collective, or waits for the device.

To add a metric, write one `Measure` (see measures.py) and mark it with `@health_measure`.
"""
