"""A run on several ranks: what they agree on, and the checkpoints that they write together."""
