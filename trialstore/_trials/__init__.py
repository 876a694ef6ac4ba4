"""Stores, experiments, trials and runs. Only a run and a load import torch."""
