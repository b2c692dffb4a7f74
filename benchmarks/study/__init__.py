"""Small real GRPO runs that measure the remedies and the warnings. docs/study.md describes them."""
