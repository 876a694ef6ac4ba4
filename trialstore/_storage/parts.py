"""Read one rank's state from a checkpoint that ranks wrote, and no more of it than that needs."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from trialstore._backends.base import Folder
from trialstore._errors import CorruptStateError
from trialstore._format import decode, documents, shards
from trialstore._format.header import read_header
from trialstore._format.shards import Region, Sharded
from trialstore._format.tensors import DTYPES, assemble
from trialstore._storage import states


class RankState:
    """What one rank restores from a checkpoint that several ranks wrote.

    In `state`, each DTensor is a tensor on the meta device, for which `read` has the values.
    With `as_saved`, the ranks are as many as wrote it, and this one's chunks are read at once.
    Otherwise spread dicts are whole. Either way, the ranks check all of it between them.
    """

    def __init__(
        self, folder: Folder, file: str, rank: int, size: int, allow_pickle: bool, as_saved: bool
    ) -> None:
        self._folder = folder
        self._file = file
        self._label = f"{folder.label}/{file}"
        with folder.open(file) as source:
            self.header = header = read_header(source)
            self._own = rank if rank < len(header.parts) else 0
            text = self._tree(self._own)
            if not as_saved:
                states.entries_of(folder, file, header)  # before memory is taken on its word
                text = self._joined(text)
                for other in range(rank, len(header.parts), size):
                    files = states.files_of_part(folder, file, header, other)
                    states.check_shared(folder, file, header, files)
            tree = decode.parse_tree(self._label, text)
            names = set(decode.tensor_names(tree))
            spread = {k: v for k, v in header.sharded.items() if k in names}
            lazy = {name: entry for name, entry in spread.items() if entry.dims is not None}
            found = self._read(self._own, None if as_saved else names - lazy.keys())
            self._chunks = {name: found.pop(name) for name in lazy.keys() & found.keys()}
            if replicas := names - found.keys() - spread.keys():
                found.update(states.read(folder, file, source, header, replicas))
        rest = [spread[name] for name in spread.keys() - lazy.keys() - found.keys()]
        whole = self._assemble([(entry, Region.whole(entry.shape)) for entry in rest])
        found.update(zip((entry.name for entry in rest), whole, strict=True))
        self._lazy: dict[int, tuple[torch.Tensor, Sharded]] = {}
        for name, entry in lazy.items():
            found[name] = torch.empty(entry.shape, dtype=DTYPES[entry.dtype], device="meta")
            self._lazy[id(found[name])] = found[name], entry
        self.state: Any = decode.decode(self._label, tree, found, allow_pickle)

    def _tree(self, rank: int) -> str:
        name = self.header.parts[rank]
        with states.open_shared(self._folder, self._file, self.header, name) as (_, part):
            return part.tree

    def _joined(self, text: str) -> str:
        """Return the tree `text` with every rank's items in its spread dicts."""
        if shards.SPREAD not in text:
            return text
        trees = [self._tree(rank) for rank in range(len(self.header.parts))]
        try:
            return shards.joined(text, list(map(shards.spread_items, trees)))
        except documents.MALFORMED as error:
            raise CorruptStateError(f"{self._label} is damaged: its parts disagree.") from error

    def _read(self, rank: int, names: Collection[str] | None) -> dict[str, torch.Tensor]:
        return states.read_part(self._folder, self._file, self.header, rank, names)

    def _assemble(self, wanted: Sequence[tuple[Sharded, Region]]) -> list[torch.Tensor]:
        def read(rank: int, names: Collection[str]) -> Mapping[str, torch.Tensor]:
            is_here = rank == self._own and self._chunks.keys() >= set(names)
            return self._chunks if is_here else self._read(rank, names)

        return assemble(wanted, read, self._own)

    def dims(self, tensor: torch.Tensor) -> list[int | None] | None:
        """Return how a tensor was split, if it stands for a DTensor."""
        return self._lazy[id(tensor)][1].dims if id(tensor) in self._lazy else None

    def read(self, wanted: Sequence[tuple[torch.Tensor, Region]]) -> list[torch.Tensor]:
        """Read one region of each of these stand-ins for DTensors."""
        return self._assemble([(self._lazy[id(tensor)][1], region) for tensor, region in wanted])
