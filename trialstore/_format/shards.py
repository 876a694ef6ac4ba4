"""Tensors whose chunks lie in the ranks' parts, and dicts whose items do."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

SPREAD = "trialstore.spread"  # the first key of a dict of which each rank has some of the items


class Region(NamedTuple):
    """A box within a tensor: where it starts in each dimension, and its sizes."""

    start: tuple[int, ...]
    shape: tuple[int, ...]

    @classmethod
    def whole(cls, shape: Sequence[int]) -> Region:
        return cls((0,) * len(shape), tuple(shape))

    def overlap(self, other: Region) -> Region | None:
        spans = [(max(a, b), min(a + m, b + n)) for a, m, b, n in zip(*self, *other, strict=True)]
        if any(stop <= start for start, stop in spans):
            return None
        return Region(tuple(span[0] for span in spans), tuple(b - a for a, b in spans))

    def within(self, outer: Region) -> tuple[slice, ...]:
        """The index of this region in a tensor that holds just `outer`."""
        return tuple(slice(a - b, a - b + n) for a, n, b in zip(*self, outer.start, strict=True))


class Sharded(NamedTuple):
    """A tensor whose chunks lie in the ranks' parts.

    `dims` has, for each dimension of a DTensor's mesh, the one that it splits, or None.
    """

    name: str
    dtype: str
    shape: list[int]
    nbytes: int
    dims: list[int | None] | None
    chunks: dict[int, Region]  # by rank

    def to_json(self) -> dict[str, Any]:
        chunks = [[rank, *region] for rank, region in self.chunks.items()]
        return {"dtype": self.dtype, "shape": self.shape, "dims": self.dims, "chunks": chunks}

    def sources(self, own: int | None) -> dict[Region, int]:
        """Whose chunk of each region counts: that of the rank `own`, or else the first's."""
        firsts = {region: rank for rank, region in reversed(self.chunks.items())}
        return {**firsts, self.chunks[own]: own} if own in self.chunks else firsts

    def is_covered(self) -> bool:
        """Whether its distinct regions form a grid that holds each value once."""
        regions = set(self.chunks.values())
        if not math.prod(self.shape):
            return not regions
        count = 1
        for dim, size in enumerate(self.shape):
            spans = {(each.start[dim], each.start[dim] + each.shape[dim]) for each in regions}
            if any(a[1] != b[0] for a, b in pairwise([(0, 0), *sorted(spans), (size, size)])):
                return False
            count *= len(spans)
        return count == len(regions) and all(all(each.shape) for each in regions)


def parse(name: str, field: Mapping[str, Any], nbytes: int, ranks: int) -> Sharded:
    """Read a header's entry, whose dtype and shape are checked. Raises ValueError or TypeError."""
    shape = field["shape"]
    dims = field["dims"]
    chunks = {rank: Region(tuple(start), tuple(size)) for rank, start, size in field["chunks"]}
    entry = Sharded(name, field["dtype"], shape, nbytes, dims, chunks)
    if len(chunks) != len(field["chunks"]):
        raise ValueError(f"a rank has two chunks of tensor {name}")
    for rank, (start, size) in chunks.items():
        is_counts = all(type(n) is int and n >= 0 for n in (rank, *start, *size))
        if not (is_counts and rank < ranks and len(start) == len(size) == len(shape)):
            raise ValueError(f"a chunk of tensor {name} is malformed")
    if dims is not None and not (type(dims) is list and dims):
        raise ValueError(f"the mesh of tensor {name} is malformed")
    if not all(dim is None or (type(dim) is int and 0 <= dim < len(shape)) for dim in dims or ()):
        raise ValueError(f"tensor {name} is split along a dimension that it lacks")
    if not entry.is_covered():
        raise ValueError(f"the chunks of tensor {name} don't cover it")
    return entry


def _parsed(tree: str) -> tuple[Any, list[list[Any]]]:
    """A parsed tree, and the pairs of each spread dict in it."""
    found = []

    def note(node: dict[str, Any]) -> dict[str, Any]:
        if type(pairs := node.get("dict")) is list and pairs[:1] == [SPREAD]:
            found.append(pairs)
        return node

    return json.loads(tree, object_hook=note), found


def spread_items(tree: str) -> list[list[Any]]:
    """What one rank has of each spread dict, as pairs."""
    return [pairs[2:] for pairs in _parsed(tree)[1]] if SPREAD in tree else []


def joined(tree: str, items: Sequence[list[list[Any]]]) -> str:
    """One rank's tree with every rank's `spread_items`. Of equal keys, the first rank's counts."""
    if not any(items):
        return tree
    parsed, spread = _parsed(tree)
    for pairs, *shares in zip(spread, *reversed(items), strict=True):
        whole = {key: node for own in shares for key, node in zip(own[::2], own[1::2], strict=True)}
        pairs[:] = [each for key in sorted(whole) for each in (key, whole[key])]
    return json.dumps(parsed, separators=(",", ":"))
