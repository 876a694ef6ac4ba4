"""Short exclusive locks between threads, processes and hosts.

A native lock is a flock on a file. A soft lock is a folder with one subfolder in it, the baton,
named ``free-*`` or by its holder's token. Renaming the baton takes it, and of several who rename
the same name one succeeds, so taking it from a dead holder is as safe as taking it when free.
That needs no disk space either. The holder writes through the baton, which fences it if it is
replaced. A lock that is a folder is soft for everyone, so two parties can't disagree.
"""

import errno
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from trialstore._errors import LockTimeoutError
from trialstore._system import files, fresh, liveness

TIMEOUT = 60.0
_FREE = "free-"

_Hold = tuple[str | None, Callable[[], None]]  # the fence, and how to release
_holds: dict[tuple[int, int, str], str | None] = {}


@contextmanager
def locked(path: str, lease: float, *, keep: bool = False) -> Iterator[str | None]:
    """Hold the lock at `path`, and yield the folder to write through if the hold can expire.

    It nests within a thread. Without `keep`, a native lock's file exists only while it is held.
    """
    key = os.getpid(), threading.get_ident(), path
    if key in _holds:
        yield _holds[key]
        return
    fence, release = _acquire(path, lease, keep)
    try:
        _holds[key] = fence
        yield fence
    finally:
        _holds.pop(key, None)
        if os.getpid() == key[0]:
            release()


def _acquire(path: str, lease: float, keep: bool) -> _Hold:
    patience = max(TIMEOUT, 2 * lease)
    waited, pause = 0.0, 0.0005
    while True:
        with files.blaming(path):
            try:
                hold = _try_soft(path, lease) if lease else _try_native(path, keep)
            except IsADirectoryError:
                lease = liveness.DEFAULT_LEASE
                continue
        if hold is not None:
            return hold
        if waited > patience:
            raise LockTimeoutError(
                f"Waited {patience:g} s for the lock {path}, held by {_holder(path)}. "
                "If that process is stopped or stuck, continue it or end it."
            )
        # Jitter, or waiters fall into step. Counting naps, not the clock, forgives a suspension.
        nap = pause * (0.5 + os.urandom(1)[0] / 256)
        time.sleep(nap)
        waited, pause = waited + nap, min(pause * 1.5, 0.05 if lease else 0.01)


def _try_native(path: str, keep: bool) -> _Hold | None:
    try:
        file = liveness.Descriptor(path, os.O_RDWR | os.O_CREAT)
    except PermissionError:
        if not os.path.exists(path):
            raise
        file = liveness.Descriptor(path, os.O_RDONLY)  # another user's file
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ESTALE):
            raise
        files.make_folder(os.path.dirname(path))
        return None

    def release() -> None:
        if not keep:
            with suppress(OSError):
                os.unlink(path)
        file.close()

    try:
        # The last holder may have deleted the file between our open and our flock.
        if file.try_lock() and (now := fresh.stat(path)) and now.st_ino == os.fstat(file.fd).st_ino:
            with suppress(OSError):  # only for the timeout's message, so a full disk is no failure
                os.pwrite(file.fd, liveness.new_token(0).ljust(128).encode(), 0)
            return None, release
    except BaseException as error:
        file.close()
        if not isinstance(error, OSError) or error.errno != errno.ESTALE:
            raise
    file.close()
    return None


def _try_soft(path: str, lease: float) -> _Hold | None:
    names = fresh.listdir(path) or _create_soft(path, lease)
    mine = f"{path}/{liveness.new_token(lease)}"
    for name in names:
        baton, holder = f"{path}/{name}", liveness.holder_of(name)
        if not (name.startswith(_FREE) or (holder and not liveness.is_renewed(baton, holder))):
            continue
        try:
            fresh.retry(baton, lambda baton=baton: os.utime(baton))  # type: ignore[misc]
            os.rename(baton, mine)
        except OSError as error:
            if not fresh.is_missing(error):
                raise
            # NFS reports a rename that it had to send twice as failed.
            if os.path.basename(mine) not in fresh.listdir(path):
                return None
        liveness.start_renewing(mine, lease)
        if holder is not None:
            with suppress(OSError):
                for staged in fresh.listdir(mine):
                    files.discard(f"{mine}/{staged}")
        return mine, lambda: _release_soft(mine)
    return None


def _release_soft(baton: str) -> None:
    liveness.stop_renewing(baton)
    try:
        # A new name each time, so that no host has cached its absence.
        os.rename(baton, f"{os.path.dirname(baton)}/{_FREE}{os.urandom(6).hex()}")
    except OSError:
        with suppress(OSError):
            os.utime(baton, (0, 0))  # let it expire now


def _create_soft(path: str, lease: float) -> list[str]:
    parent = os.path.dirname(path)
    files.make_folder(parent)
    if os.path.isfile(path):  # a native lock from before the switch
        with suppress(FileNotFoundError, IsADirectoryError):
            file = liveness.Descriptor(path, os.O_RDONLY)
            try:
                with suppress(OSError):
                    if not file.try_lock():
                        return []
                os.unlink(path)
            finally:
                file.close()
    staging = files.staging_path(parent, lease)
    try:
        os.makedirs(f"{staging}/{_FREE}{os.urandom(6).hex()}")
        os.rename(staging, path)  # fails if a baton exists
    except OSError as error:
        files.discard(staging)
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOTDIR):
            raise
    return fresh.listdir(path)


def _holder(path: str) -> str:
    tokens = fresh.listdir(path)
    with suppress(OSError), open(path, errors="replace") as file:
        tokens = file.read(128).split()
    holders = [str(holder) for token in tokens if (holder := liveness.holder_of(token))]
    return holders[0] if holders else "an unknown process"
