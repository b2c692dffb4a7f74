"""Small real GRPO runs, healthy and mistaken, on which GradLoc is judged. docs/study.md describes them."""
