"""What a run writes in its checkpoints, and how it reads them back."""
