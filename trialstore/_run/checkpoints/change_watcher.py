"""Guess which large tensors don't change, and so are worth sharing between checkpoints.

A wrong guess costs only time: the back end goes by full checksums.
"""

from collections.abc import Callable

import xxhash

from trialstore._format import blocks, tensors
from trialstore._format.container import Piece, Snapshot

SMALLEST = 256 * 1024  # below this, a file and its fsync cost more than they save
_SAMPLES = 16
_SAMPLE_BYTES = 256


def _sample(piece: Piece) -> int:
    """A checksum of a few of its bytes. A tensor on a GPU has that of its loaded copy."""
    starts = range(0, piece.nbytes, piece.nbytes // _SAMPLES)
    if piece.stream is not None:
        return xxhash.xxh3_64_intdigest(tensors.runs_of_bytes(piece.owner, starts, _SAMPLE_BYTES))
    data = blocks.view_of(piece.address, piece.nbytes)
    return xxhash.xxh3_64_intdigest(b"".join(data[i : i + _SAMPLE_BYTES] for i in starts))


class ChangeWatcher:
    """Remembers a sample of each large tensor from one checkpoint of a run to the next."""

    def __init__(self) -> None:
        self._last: dict[str, int] = {}

    def unchanging(self, snapshot: Snapshot, trained: Callable[[], set[int]] = set) -> set[str]:
        """Name the tensors that seem unchanged.

        At first sight that is all but those at the addresses that `trained` gives, because waiting
        to see a repeat would store a frozen backbone once more for every trial.
        """
        large = [piece for piece in snapshot.pieces if piece.nbytes >= SMALLEST]
        last = self._last
        self._last = {piece.name: _sample(piece) for piece in large}
        unchanging = {name for name, sample in self._last.items() if last.get(name) == sample}
        if new := [piece for piece in large if piece.name not in last]:
            changing = trained()
            unchanging |= {p.name for p in new if (p.address or p.owner.data_ptr()) not in changing}
        return unchanging
