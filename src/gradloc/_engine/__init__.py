"""Everything that touches the model, its sharded gradient or other ranks."""
