"""Short exclusive locks between threads, processes and hosts.

A native lock is filelock's, on a file. A soft lock is a folder with one subfolder, the baton,
named ``free-*`` or by its holder's token. Renaming the baton takes it, and of several who rename
the same name one succeeds, so taking it from a dead holder is as safe as taking it when free.
That needs no disk space either. The holder writes through the baton, which fences it if it is
replaced. A lock that is a folder is soft for everyone, so two parties can't disagree.
"""

import errno
import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from trialstore._backends import tokens
from trialstore._backends.posix import atomic, liveness, nfs_cache
from trialstore._checks import OURS
from trialstore._errors import LockTimeoutError

TIMEOUT = 60.0
_FREE = re.compile(r"free-[0-9a-f]{12}")

_Hold = tuple[str | None, Callable[[], None]]  # the fence, and how to release


class HeldLock(atomic.FolderFence):
    def __init__(self, folder: str | None) -> None:
        super().__init__(folder)
        self.after_release = ExitStack()


_holds: dict[tuple[int, int, str], HeldLock] = {}


@contextmanager
def locked(path: str, lease: float) -> Iterator[HeldLock]:
    """Hold the lock at `path`. It nests within a thread.

    A thread that has lost one lock gets no other, since it would act on what it saw before.
    """
    key = os.getpid(), threading.get_ident(), path
    if key in _holds:
        check_holds(path)
        yield _holds[key]
        return
    # Among the user's files, a native lock's file exists only while it is held.
    fence, release = _acquire(path, lease, keep=not os.path.basename(path).startswith(OURS))
    held = HeldLock(fence)
    try:
        check_holds(path)
        _holds[key] = held
        yield held
    finally:
        _holds.pop(key, None)
        if os.getpid() == key[0]:
            release()
            held.after_release.close()


def check_holds(path: str) -> None:
    """Refuse to change `path` if a lock that this thread took has been taken over."""
    thread = os.getpid(), threading.get_ident()
    for key, held in _holds.copy().items():
        if held.folder is not None and key[:2] == thread:
            held.check(path)


def _acquire(path: str, lease: float, keep: bool) -> _Hold:
    patience = max(TIMEOUT, 2 * lease)
    waited = 0.0
    pause = 0.0005
    last_seen = None
    while True:
        with atomic.blaming(path):
            try:
                hold = _try_soft(path, lease) if lease else _try_native(path, keep)
            except IsADirectoryError:
                lease = liveness.DEFAULT_LEASE
                continue
        if hold is not None:
            return hold
        if last_seen is None or waited > patience:
            # A lock that changes hands is only busy, not stuck.
            if (token := _holders_token(path)) == last_seen:
                raise LockTimeoutError(
                    f"Waited {patience:g} s for the lock {path}, held by "
                    f"{tokens.holder_of(token) or 'an unknown process'}. If that process is "
                    "stopped or stuck, continue it or end it."
                )
            waited = 0.0
            last_seen = token
        # Jitter, or waiters fall into step. Counting naps, not the clock, forgives a suspension.
        nap = pause * (0.5 + os.urandom(1)[0] / 256)
        time.sleep(nap)
        waited = waited + nap
        pause = min(pause * 1.5, 0.05 if lease else 0.01)


def _try_native(path: str, keep: bool) -> _Hold | None:
    import filelock  # slow to import, and a reader takes no lock

    # We open the file: FileLock refuses one that another user left, and costs more for each turn.
    try:
        file = liveness.Descriptor(path, os.O_RDWR | os.O_CREAT)
    except PermissionError:
        if not os.path.exists(path):
            raise
        file = liveness.Descriptor(path, os.O_RDONLY)  # another user's file
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ESTALE):
            raise
        if os.path.isdir(folder := os.path.dirname(path)):
            return None
        atomic.make_folder(folder)
        return _try_native(path, keep)

    def release() -> None:
        if not keep:
            with suppress(OSError):
                os.unlink(path)
        with suppress(OSError):  # the lock is free even so, and the file holds nothing to lose
            file.close()

    try:
        # The last holder may have deleted the file between our open and our flock.
        if (
            filelock.lock_descriptor(file.fd, blocking=False)
            and (now := nfs_cache.stat(path))
            and now.st_ino == os.fstat(file.fd).st_ino
        ):
            with suppress(OSError):  # only for the timeout's message, so a full disk is no failure
                os.pwrite(file.fd, tokens.new_token(0).ljust(128).encode(), 0)
            return None, release
    except BaseException as error:
        file.close()
        if not isinstance(error, OSError) or error.errno != errno.ESTALE:
            raise
    file.close()
    return None


def _try_soft(path: str, lease: float) -> _Hold | None:
    names = nfs_cache.listdir(path) or _create_soft(path, lease)
    batons = sorted(name for name in names if _FREE.fullmatch(name) or tokens.holder_of(name))
    holders = {name: holder for name in batons if (holder := tokens.holder_of(name))}
    if not batons or any(liveness.is_renewed(f"{path}/{n}", h) for n, h in holders.items()):
        return None
    mine = f"{path}/{tokens.new_token(lease)}"
    if not _take(f"{path}/{batons[0]}", mine):
        return None
    try:
        liveness.start_renewing(mine, lease)
        # A root that was copied over an older copy of itself has a baton from each.
        if all(_take(f"{path}/{spare}", f"{mine}/{spare}") for spare in batons[1:]):
            for left in nfs_cache.listdir(mine) if holders or batons[1:] else ():
                atomic.discard(f"{mine}/{left}")
            return mine, lambda: _release_soft(mine)
    except BaseException:
        _release_soft(mine)
        raise
    _release_soft(mine)
    return None


def _take(baton: str, mine: str) -> bool:
    try:
        nfs_cache.retry(baton, lambda: os.utime(baton))
        os.rename(baton, mine)
    except OSError as error:
        if not nfs_cache.is_missing(error):
            raise
        # NFS reports a rename that it had to send twice as failed.
        return os.path.basename(mine) in nfs_cache.listdir(os.path.dirname(mine))
    return True


def _free_baton(lock: str) -> str:
    # A new name each time, so that no host has cached its absence.
    return f"{lock}/free-{os.urandom(6).hex()}"


def _release_soft(baton: str) -> None:
    liveness.stop_renewing(baton)
    try:
        os.rename(baton, _free_baton(os.path.dirname(baton)))
    except OSError:
        with suppress(OSError):
            os.utime(baton, (0, 0))  # let it expire now


def _create_soft(path: str, lease: float) -> list[str]:
    parent = os.path.dirname(path)
    atomic.make_folder(parent)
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
    staging = atomic.staging_path(parent, lease)
    try:
        os.makedirs(_free_baton(staging))
        os.rename(staging, path)  # fails if a baton exists
    except OSError as error:
        atomic.discard(staging)
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOTDIR):
            raise
    return nfs_cache.listdir(path)


def _holders_token(path: str) -> str:
    names = []
    with suppress(OSError):
        names = nfs_cache.listdir(path)
        with open(path, errors="replace") as file:
            names = file.read(128).split()
    return next(filter(tokens.holder_of, names), "")
