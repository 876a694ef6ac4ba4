"""States and records to bytes and back. docs/format.md is the specification.

`header`, `blocks`, `container`, `marks` and `documents` move and check bytes, and import no torch.
"""
