"""Reading a run's results: in the terminal (`show`) and as a page (`page`). Nothing here imports torch or numpy."""
