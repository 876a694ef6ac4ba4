"""Optuna's side of a search: the study, its sampler, and the trials that mirror ours."""
