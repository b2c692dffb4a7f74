"""The commands. Nothing that runs inside a training process imports them."""
