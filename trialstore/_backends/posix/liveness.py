"""Show that a process lives, and tell whether another does.

A holder keeps a file or folder whose name is its token. With a lease of 0 it holds a flock, which
the kernel drops at its death. Otherwise it touches the path several times per lease. Nobody else
ever takes a token's flock for themselves, so probing can't make a claim fail.
"""

import fcntl
import os
import threading
import time
from contextlib import suppress
from functools import lru_cache

from trialstore._backends.posix import mounts, nfs_cache
from trialstore._backends.tokens import Holder

DEFAULT_LEASE = 30.0


def lease_for(path: str) -> float:
    """The lease that suits the mount under `path`."""
    return 0 if mounts.flock_excludes(path) else DEFAULT_LEASE


class _Held:
    """What this process holds. A forked child holds none of it."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.descriptors: set[int] = set()
        self.renewals: dict[str, float] = {}
        self.renewing = False
        self.pace = 0.0


_held = _Held()


def _after_fork() -> None:
    # A DataLoader's workers would otherwise keep a killed trainer's flocks.
    global _held
    for fd in _held.descriptors:
        with suppress(OSError):
            os.close(fd)
    _held = _Held()


os.register_at_fork(
    before=lambda: _held.changed.acquire(),
    after_in_parent=lambda: _held.changed.release(),
    after_in_child=_after_fork,
)


class Descriptor:
    """An open file that forked children don't inherit, so that its flock dies with us."""

    def __init__(self, path: str, flags: int) -> None:
        self._held = _held
        with _held.changed:
            self.fd = os.open(path, flags, 0o666)
            _held.descriptors.add(self.fd)

    def try_lock(self, mode: int = fcntl.LOCK_EX) -> bool:
        try:
            fcntl.flock(self.fd, mode | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            return False
        return True

    def close(self) -> None:
        with _held.changed:
            if self._held is _held and self.fd >= 0:
                fd = self.fd
                self.fd = -1
                _held.descriptors.discard(fd)
                os.close(fd)


def start_renewing(path: str, lease: float) -> None:
    with _held.changed:
        _held.renewals[path] = lease
        if not _held.renewing:
            # An exiting interpreter starts no threads. Its last saves are still fenced.
            with suppress(RuntimeError):
                threading.Thread(target=_renew, name="trialstore-lease", daemon=True).start()
                _held.renewing = True
        elif lease < _held.pace:
            _held.changed.notify()


def stop_renewing(path: str) -> None:
    with _held.changed:
        _held.renewals.pop(path, None)


def _renew() -> None:
    while True:
        with _held.changed:
            if not _held.renewals:
                _held.renewing = False
                return
            _held.pace = min(_held.renewals.values())
            _held.changed.wait(_held.pace / 6)
            paths = list(_held.renewals)
        for path in paths:
            # A holder learns that it was replaced when its next write fails.
            with suppress(OSError):
                os.utime(path)


def is_flocked(path: str) -> bool:
    try:
        file = nfs_cache.retry(path, lambda: Descriptor(path, os.O_RDONLY))
    except OSError as error:
        if nfs_cache.is_missing(error):
            return False
        raise
    try:
        return not file.try_lock(fcntl.LOCK_SH)
    finally:
        file.close()


def is_renewed(path: str, holder: Holder) -> bool:
    """Whether `holder` has touched `path` within its lease."""
    if holder.is_running is False:
        return False
    # The time first: a stall between the two must not make a live lease look old.
    now = time.monotonic()
    now += _clock_offset(os.path.dirname(path), int(now / 60))
    status = nfs_cache.stat(path)
    return status is not None and now - status.st_mtime < (holder.lease or DEFAULT_LEASE)


@lru_cache(maxsize=64)
def _clock_offset(folder: str, minute: int) -> float:
    """From our monotonic clock to the file server's, the one clock that all hosts share."""
    status = None
    with suppress(OSError):
        os.utime(folder)
        status = nfs_cache.stat(folder)
    # Ours is read last, so that a stall in here makes leases look younger, never older.
    return (status.st_mtime if status else time.time()) - time.monotonic()


def is_abandoned(path: str, holder: Holder, flocked: str) -> bool:
    """Whether the maker of `path` is known to be dead, so that it can be deleted."""
    if (running := holder.is_running) is not None:
        return not running
    # A flock is taken just after its file is made, so a young file counts as held.
    return not is_renewed(path, holder) and not (holder.lease == 0 and is_flocked(flocked))
