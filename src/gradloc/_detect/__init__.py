"""Is this step a spike, and what do a step's tensors say about the run? Also LayerClip and the time budget.

Nothing here runs a pass or a collective, or waits for the device.
"""
