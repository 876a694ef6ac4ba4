"""Store the large tensors that don't change once for a whole experiment.

Each goes to a file named by its checksum, and every checkpoint that holds it has a hard link of
its own. The pool, where writers look for a file to link, is only a cache. Only a full checksum
ever says that two tensors are equal.
"""

import os
from collections.abc import Collection
from contextlib import suppress

from trialstore._backends import shared
from trialstore._backends.base import Folder
from trialstore._backends.posix import atomic, mounts
from trialstore._errors import CorruptStateError, warn
from trialstore._format import blocks, container
from trialstore._format.container import Piece, Snapshot


def share(snapshot: Snapshot, names: Collection[str], pool: Folder, links: Folder) -> Snapshot:
    """Fill the new folder `links` with the tensors in `names`, and return what is left to write."""
    os.mkdir(links.label)
    plan = shared.SharingPlan(snapshot, names)
    damage: list[str] = []

    def provide(checksum: str) -> str:
        if _link_from_pool(checksum, pool, links, damage):
            return checksum
        return _write(plan.pieces[checksum], pool, links, damage)

    rest = plan.carry_out(provide)
    atomic.sync_folder(links.label)
    for message in damage:
        warn(f"{message} It is written anew; older checkpoints that use it stay damaged.")
    return rest


def offer(path: str, pool: Folder) -> None:
    """Let writers find a shared file that came from elsewhere."""
    with suppress(OSError):
        atomic.make_folder(pool.label)
        os.link(path, f"{pool.label}/{os.path.basename(path)}")


def unlink(links: Folder, pool: Folder, fence: str | None) -> None:
    """Drop a deleted state's links, and the pool's entries that they were the last to use."""
    for name in shared.names_in(links):
        atomic.remove(f"{links.label}/{name}", fence)
        entry = mounts.stat(f"{pool.label}/{name}")
        if entry is not None and entry.st_nlink == 1:
            atomic.remove(f"{pool.label}/{name}")
    with suppress(OSError):
        os.rmdir(links.label)


def _link_from_pool(checksum: str, pool: Folder, links: Folder, damage: list[str]) -> bool:
    """Link the pool's file, if it has a sound one. What is wrong with it is added to `damage`."""
    name = shared.file_name(checksum)
    source = f"{pool.label}/{name}"
    target = f"{links.label}/{name}"
    try:
        mounts.retry(source, os.link, source, target)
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
    """Write a shared file, offer it to the pool, and return its checksum."""
    staging = atomic.staging_path(links.label, 0)
    with open(staging, "xb") as file:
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
