"""Decide, from what each rank has captured, which file each tensor goes to. No I/O."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from trialstore._errors import UnsupportedStateError
from trialstore._format.header import ITEM_SIZES
from trialstore._format.shards import Region, Sharded
from trialstore._torch.base.sharding import Layout


class Chunk(NamedTuple):
    """What one rank has of a sharded tensor, as it tells the others."""

    dtype: str
    layout: Layout
    digest: Any  # of its values, if another rank may have the same region


class Offer(NamedTuple):
    """What a rank tells the others of its capture."""

    digests: dict[str, Any]  # of the tensors that another rank may have too
    chunks: dict[str, Chunk]  # of its DTensors
    items: list[list[Any]]  # of its spread dicts
    owned: dict[str, tuple[str, list[int]]]  # the dtypes and shapes of the tensors in those


def _entry(name: str, dtype: str, shape: Sequence[int], dims: Any) -> Sharded:
    return Sharded(name, dtype, list(shape), math.prod(shape) * ITEM_SIZES[dtype], dims, {})


def _refuse(name: str, why: str) -> UnsupportedStateError:
    return UnsupportedStateError(
        f"Cannot save {name}: {why}. Ranks that hold different layers, as in pipeline parallelism, "
        "are not supported with sharded state."
    )


def sharded(offers: Sequence[Offer]) -> dict[str, Sharded]:
    """Of the ranks that have the same region, the first writes it, and any with other values."""
    first = offers[0]
    entries = {}
    for rank, offer in enumerate(offers):
        if odd := offer.chunks.keys() ^ first.chunks.keys():
            raise _refuse(min(odd), f"it is a DTensor on only one of the ranks 0 and {rank}")
        if len(offer.items) != len(first.items):
            raise _refuse("an optimizer", f"only one of the ranks 0 and {rank} shards it")
    for name, (dtype, layout, _) in first.chunks.items():
        entry = entries[name] = _entry(name, dtype, layout.shape, list(layout.dims))
        firsts: dict[Region, Any] = {}  # the digests
        of_meshes: dict[tuple[Region, int], Any] = {}
        for rank, offer in enumerate(offers):
            chunk = offer.chunks[name]
            is_first = (region := chunk.layout.region) not in firsts
            digest = firsts.setdefault(region, chunk.digest)
            # Replicas within a mesh may drift apart, but meshes that differ are other tensors.
            is_same = digest == of_meshes.setdefault((region, chunk.layout.mesh), chunk.digest)
            if not is_same or (chunk.dtype, chunk.layout.shape) != (dtype, layout.shape):
                raise _refuse(name, f"rank {rank} has another tensor of that name")
            if (is_first or chunk.digest != digest) and all(region.shape):
                entry.chunks[rank] = region
        if not entry.is_covered():
            raise _refuse(name, "the ranks' shards don't make up the whole tensor")
    for rank, offer in enumerate(offers):
        for name, (dtype, shape) in offer.owned.items():
            if name in first.digests or name in first.chunks:
                raise _refuse(name, f"on ranks 0 and {rank}, different tensors go by that name")
            if name not in entries:
                entries[name] = _entry(name, dtype, shape, None)
                entries[name].chunks.update({rank: Region.whole(shape)} if all(shape) else {})
    return entries
