"""The sums that are taken from a step's tensors. Nothing here runs a pass or a collective, or waits for the device."""
