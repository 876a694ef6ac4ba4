"""States and records to bytes and back. docs/format.md is the specification.

Only `encode`, `decode`, `tensors`, `devices` and `foreign.load` import torch or NumPy.
"""
