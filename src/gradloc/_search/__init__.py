"""From a spike to a verdict: guess, sweep, confirm, take out, and go on with the remainder.

It sees only a census and a prober, and needs no torch. Every rank runs it on the same numbers.
"""
