"""Store the large tensors that don't change once for a whole experiment.

Each goes to a file named by its checksum, and every checkpoint that holds it has a hard link of
its own. The pool, where writers look for a file to link, is only a cache. Only a full checksum
ever says that two tensors are equal.
"""

import os
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace

from trialstore._backends import shared
from trialstore._backends.base import Folder
from trialstore._backends.posix import atomic, nfs_cache
from trialstore._errors import CorruptStateError, warn
from trialstore._format import blocks, container
from trialstore._format.container import Piece, Snapshot


def share(snapshot: Snapshot, names: Collection[str], pool: Folder, links: Folder) -> Snapshot:
    """Fill the new folder `links` with the tensors in `names`, and return what is left to write."""
    pieces = [piece for piece in snapshot.pieces if piece.name in names]
    os.mkdir(links.label)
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
    atomic.sync_folder(links.label)
    for message in damage:
        warn(f"{message} It is written anew; older checkpoints that use it stay damaged.")
    return replace(
        snapshot,
        pieces=[piece for piece in snapshot.pieces if piece.name not in names],
        shared={p.name: actual[checksum] for p, checksum in zip(pieces, checksums, strict=True)},
    )


def offer(path: str, pool: Folder) -> None:
    """Let writers find a shared file that came from elsewhere."""
    with suppress(OSError):
        atomic.make_folder(pool.label)
        os.link(path, f"{pool.label}/{os.path.basename(path)}")


def unlink(links: Folder, pool: Folder, fence: str | None) -> None:
    """Drop a deleted state's links, and the pool's entries that they were the last to use."""
    for name in shared.names_in(links):
        atomic.remove(f"{links.label}/{name}", fence)
        if (entry := nfs_cache.stat(f"{pool.label}/{name}")) is not None and entry.st_nlink == 1:
            atomic.remove(f"{pool.label}/{name}")
    with suppress(OSError):
        os.rmdir(links.label)


def _link_from_pool(checksum: str, pool: Folder, links: Folder, damage: list[str]) -> bool:
    name = shared.file_name(checksum)
    source = f"{pool.label}/{name}"
    target = f"{links.label}/{name}"
    try:
        nfs_cache.retry(source, lambda: os.link(source, target))
    except OSError:
        return False
    try:
        with shared.open_file(links, checksum) as opened:
            blocks.read_data(*opened)
    except CorruptStateError as error:
        damage.append(str(error).replace(target, f"The shared file {source}"))
        atomic.discard(source)
        os.unlink(target)
        return False
    return True


def _write(piece: Piece, pool: Folder, links: Folder, damage: list[str]) -> str:
    staging = atomic.staging_path(links.label, 0)
    with open(staging, "xb") as file:
        # The name comes from what was written, in case the tensor has changed since it was hashed.
        checksum = container.write(container.alone(piece), atomic.sink(file.fileno()))
        atomic.sync(file.fileno())
    name = shared.file_name(checksum)
    with suppress(OSError):
        atomic.make_folder(pool.label)
        try:
            os.link(staging, f"{pool.label}/{name}")
        except FileExistsError:  # another worker wrote it meanwhile
            if _link_from_pool(checksum, pool, links, damage):
                os.unlink(staging)
                return checksum
    os.replace(staging, f"{links.label}/{name}")
    return checksum
