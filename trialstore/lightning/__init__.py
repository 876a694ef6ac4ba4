"""Pause and resume a Lightning trainer exactly, under either of Lightning's import names."""

from trialstore.lightning._fit import fit

__all__ = ["fit"]
