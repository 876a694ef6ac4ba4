"""States to bytes and back. docs/format.md is the specification.

`header`, `blocks` and `container` move and check bytes, and import no torch.
"""
