"""Real GRPO runs of a tiny model in which only the set-up can be wrong. The demo runs one, and the study all."""
