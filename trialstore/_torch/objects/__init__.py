"""Save and restore the objects that have a state of their own, such as modules and optimizers."""
