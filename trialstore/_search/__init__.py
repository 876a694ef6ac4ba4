"""Searches: the workers, who runs what, and the Optuna trials behind each stored trial."""
