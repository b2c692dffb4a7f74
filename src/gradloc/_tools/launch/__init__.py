"""What run_experiment.sh does: build the trainer's command, check it, and run it. Imports neither torch nor verl."""
