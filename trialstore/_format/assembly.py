"""Put regions of sharded tensors together from the ranks' chunks."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence

import torch

from trialstore._format.header import ITEM_SIZES, TensorEntry
from trialstore._format.shards import Region, Sharded
from trialstore._format.tensors import allocate


def assemble(
    wanted: Sequence[tuple[Sharded, Region]],
    read: Callable[[int, Collection[str]], Mapping[str, torch.Tensor]],
    own: int | None = None,
) -> list[torch.Tensor]:
    """Those regions, holding one rank's chunks at a time. ``read(rank, names)`` gives them.

    Where replicas of a chunk differ, the rank `own` gets its own.
    """

    def empty(entry: Sharded, region: Region) -> torch.Tensor:
        nbytes = math.prod(region.shape) * ITEM_SIZES[entry.dtype]
        return allocate(TensorEntry(entry.name, entry.dtype, list(region.shape), nbytes))

    made: dict[int, torch.Tensor] = {}
    needs: dict[int, list[tuple[int, Region]]] = defaultdict(list)
    for index, (entry, region) in enumerate(wanted):
        for chunk, rank in entry.sources(own).items():
            if (common := region if chunk == region else chunk.overlap(region)) is not None:
                needs[rank].append((index, common))
    for rank, overlaps in needs.items():
        chunks = read(rank, {wanted[index][0].name for index, _ in overlaps})
        for index, common in overlaps:
            entry, region = wanted[index]
            if (chunk := entry.chunks[rank]) == region:
                made[index] = chunks[entry.name]
                continue
            if index not in made:
                made[index] = empty(entry, region)
            made[index][common.within(region)] = chunks[entry.name][common.within(chunk)]
        del chunks
    return [made[i] if i in made else empty(*wanted[i]) for i in range(len(wanted))]
