"""Searches: schedulers, workers, and the chain of Optuna trials behind each stored trial."""
