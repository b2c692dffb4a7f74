"""The search for a spike's culprits. It sees a census and a prober, and nothing of torch or of ranks.

Every rank runs it on the same numbers, so every rank takes the same branches.
"""
