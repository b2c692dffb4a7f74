"""The experiment of arXiv 2602.01103 on a small mixture of experts. docs/moe.md reports it."""
