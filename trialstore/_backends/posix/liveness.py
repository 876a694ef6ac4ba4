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

from trialstore._backends.posix import mounts
from trialstore._backends.tokens import Holder

DEFAULT_LEASE = 30.0


def lease_for(path: str) -> float:
    """Return the seconds of lease that suit the mount under `path`: 0 for native locks."""
    return 0 if mounts.flock_excludes(path) else DEFAULT_LEASE


class _Proofs:
    """The flocks and renewals by which this process shows that it lives. No child has them."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.descriptors: set[int] = set()
        self.renewals: dict[str, float] = {}
        self.renewing = False
        self.pace = 0.0


_proofs = _Proofs()


def _after_fork() -> None:
    # A DataLoader's workers would otherwise keep a killed trainer's flocks.
    global _proofs
    for fd in _proofs.descriptors:
        with suppress(OSError):
            os.close(fd)
    _proofs = _Proofs()


os.register_at_fork(
    before=lambda: _proofs.changed.acquire(),
    after_in_parent=lambda: _proofs.changed.release(),
    after_in_child=_after_fork,
)


class Descriptor:
    """An open file that forked children don't inherit, so that its flock dies with us."""

    def __init__(self, path: str, flags: int) -> None:
        self._proofs = _proofs
        with _proofs.changed:
            self.fd = os.open(path, flags, 0o666)
            _proofs.descriptors.add(self.fd)

    def try_lock(self, mode: int = fcntl.LOCK_EX) -> bool:
        try:
            fcntl.flock(self.fd, mode | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            return False
        return True

    def close(self) -> None:
        with _proofs.changed:
            if self._proofs is _proofs and self.fd >= 0:
                fd = self.fd
                self.fd = -1
                _proofs.descriptors.discard(fd)
                os.close(fd)


def start_renewing(path: str, lease: float) -> None:
    """Have a thread touch `path` several times in each `lease` seconds."""
    with _proofs.changed:
        _proofs.renewals[path] = lease
        if not _proofs.renewing:
            # An exiting interpreter starts no threads. Its last saves are still fenced.
            with suppress(RuntimeError):
                threading.Thread(target=_renew, name="trialstore-lease", daemon=True).start()
                _proofs.renewing = True
        elif lease < _proofs.pace:
            _proofs.changed.notify()


def stop_renewing(path: str) -> None:
    with _proofs.changed:
        _proofs.renewals.pop(path, None)


def _renew() -> None:
    while True:
        with _proofs.changed:
            if not _proofs.renewals:
                _proofs.renewing = False
                return
            _proofs.pace = min(_proofs.renewals.values())
            _proofs.changed.wait(_proofs.pace / 6)
            paths = list(_proofs.renewals)
        for path in paths:
            # A holder learns that it was replaced when its next write fails.
            with suppress(OSError):
                os.utime(path)


def is_flocked(path: str) -> bool:
    """Whether some process holds an exclusive flock on `path`."""
    try:
        file = mounts.retry(path, Descriptor, path, os.O_RDONLY)
    except OSError as error:
        if mounts.is_missing(error):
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
    status = mounts.stat(path)
    return status is not None and now - status.st_mtime < (holder.lease or DEFAULT_LEASE)


@lru_cache(maxsize=64)
def _clock_offset(folder: str, minute: int) -> float:
    """Return how far the file server's clock, which all hosts share, is ahead of our own."""
    status = None
    with suppress(OSError):
        os.utime(folder)
        status = mounts.stat(folder)
    # Ours is read last, so that a stall in here makes leases look younger, never older.
    return (status.st_mtime if status else time.time()) - time.monotonic()


def is_abandoned(path: str, holder: Holder, flocked: str) -> bool:
    """Whether the maker of `path` is known to be dead, so that it can be deleted."""
    is_running = holder.is_running
    if is_running is not None:
        return not is_running
    # A flock is taken just after its file is made, so a young file counts as held.
    return not is_renewed(path, holder) and not (holder.lease == 0 and is_flocked(flocked))
