"""Pause and resume a Transformers trainer exactly."""

from trialstore.transformers._train import train

__all__ = ["train"]
