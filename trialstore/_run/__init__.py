"""One run of one trial: its steps, its checkpoints, and every way that it can end."""
