"""Where gradients and weights live, and how a pass is run again. `base.Backend` is all that the rest relies on."""
