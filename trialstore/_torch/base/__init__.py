"""What the rest of `_torch` builds on: nested states, names of weights, and sharded tensors."""
