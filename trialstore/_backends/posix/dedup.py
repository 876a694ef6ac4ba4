"""Store the large tensors that don't change once for a whole experiment.

Each goes to a file named by its checksum, and every checkpoint that holds it has a hard link of
its own. The pool, where writers look for a file to link, is only a cache. Guesses choose which
tensors are worth hashing; only a full checksum ever says that two are equal.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace

import xxhash

from trialstore._backends.base import Folder
from trialstore._backends.posix import atomic as files
from trialstore._backends.posix import nfs_cache as fresh
from trialstore._errors import CorruptStateError, warn
from trialstore._format import blocks, container
from trialstore._format.container import Piece, Snapshot
from trialstore._storage import states

SMALLEST = 256 * 1024  # below this, a file and its fsync cost more than they save
_SAMPLES, _SAMPLE_BYTES = 16, 256


def _fingerprint(piece: Piece) -> int:
    if piece.stream is not None:
        from trialstore._format.tensors import sample

        return xxhash.xxh3_64_intdigest(sample(piece.owner, _SAMPLES * _SAMPLE_BYTES))
    data = blocks.view_of(piece.address, piece.nbytes)
    starts = range(0, piece.nbytes, piece.nbytes // _SAMPLES)
    return xxhash.xxh3_64_intdigest(b"".join(data[i : i + _SAMPLE_BYTES] for i in starts))


class ChangeWatcher:
    """Remembers a sample of each large tensor from one checkpoint of a run to the next."""

    def __init__(self) -> None:
        self._last: dict[str, int] = {}

    def steady(self, snapshot: Snapshot, trained: Callable[[], set[int]] = set) -> set[str]:
        """Name the tensors that seem unchanged.

        At first sight that is all but those at the addresses that `trained` gives, because waiting
        to see a repeat would store a frozen backbone once more for every trial.
        """
        large = [piece for piece in snapshot.pieces if piece.nbytes >= SMALLEST]
        last, self._last = self._last, {piece.name: _fingerprint(piece) for piece in large}
        steady = {name for name, sample in self._last.items() if last.get(name) == sample}
        if new := [piece for piece in large if piece.name not in last]:
            changing = trained()
            steady |= {p.name for p in new if (p.address or p.owner.data_ptr()) not in changing}
        return steady


def share(snapshot: Snapshot, names: Collection[str], pool: Folder, links: Folder) -> Snapshot:
    """Fill the new folder `links` with the tensors in `names`, and return what is left to write."""
    pieces = [piece for piece in snapshot.pieces if piece.name in names]
    os.mkdir(f"{links.path}")
    damage: list[str] = []
    # Off this thread, a device's copies would not wait for its stream.
    nbytes = 0 if any(p.stream for p in pieces) else sum(piece.nbytes for piece in pieces)
    checksums = blocks.in_parallel(container.checksum_alone, pieces, nbytes)
    distinct = dict(zip(checksums, pieces, strict=True))

    def provide(checksum: str) -> str:
        if _link_from_pool(checksum, pool, links, damage):
            return checksum
        return _write(distinct[checksum], pool, links, damage)

    actual = dict(zip(distinct, blocks.in_parallel(provide, list(distinct), nbytes), strict=True))
    links.sync()
    for message in damage:
        warn(f"{message} It is written anew; older checkpoints that use it stay damaged.")
    return replace(
        snapshot,
        pieces=[piece for piece in snapshot.pieces if piece.name not in names],
        shared_folder=links.name,
        shared={p.name: actual[checksum] for p, checksum in zip(pieces, checksums, strict=True)},
    )


def _link_from_pool(checksum: str, pool: Folder, links: Folder, damage: list[str]) -> bool:
    name = states.shared_name(checksum)
    source, target = f"{pool.path}/{name}", f"{links.path}/{name}"
    try:
        fresh.retry(source, lambda: os.link(source, target))
    except OSError:
        return False
    try:
        with states.open_shared(links, checksum) as opened:
            blocks.read_data(*opened)
    except CorruptStateError as error:
        damage.append(str(error).replace(target, f"The shared file {source}"))
        files.discard(source)
        os.unlink(target)
        return False
    return True


def _write(piece: Piece, pool: Folder, links: Folder, damage: list[str]) -> str:
    staging = files.staging_path(f"{links.path}", 0)
    with open(staging, "xb") as file:
        # The name comes from what was written, in case the tensor has changed since it was hashed.
        checksum = container.write(container.alone(piece), file.fileno())
        files.sync(file.fileno())
    name = states.shared_name(checksum)
    with suppress(OSError):
        files.make_folder(f"{pool.path}")
        try:
            os.link(staging, f"{pool.path}/{name}")
        except FileExistsError:  # another worker wrote it meanwhile
            if _link_from_pool(checksum, pool, links, damage):
                os.unlink(staging)
                return checksum
    os.replace(staging, f"{links.path}/{name}")
    return checksum
