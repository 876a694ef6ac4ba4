"""Show that a process lives, and tell whether another does.

A holder keeps a file or folder whose name is a token: unique, and saying who made it and how it
proves life. With a lease of 0 it holds a flock, which the kernel drops at its death. Otherwise it
touches the path several times per lease. Nobody else ever takes a token's flock for themselves,
so probing can't make a claim fail.
"""

import fcntl
import os
import re
import threading
import time
import zlib
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from trialstore._backends.posix import mounts
from trialstore._backends.posix import nfs_cache as fresh

DEFAULT_LEASE = 30.0
_TOKEN = re.compile(r"([A-Za-z0-9.-]+)_([0-9a-f]{16})_(\d+)_(\d+)_(\d+)_[0-9a-f]{12}")


class Holder(NamedTuple):
    host: str
    space: str  # the boot and the pid namespace within which `pid` means something
    pid: int
    started: int
    lease: float

    def __str__(self) -> str:
        return f"process {self.pid} on {self.host}"

    @property
    def is_this_process(self) -> bool:
        return self[:4] == _identity(os.getpid())

    @property
    def is_running(self) -> bool | None:
        """None if this host has no way to know."""
        if self.space != _identity(os.getpid())[1]:
            return None
        try:
            os.kill(self.pid, 0)
        except ProcessLookupError:
            return False
        except PermissionError:
            pass
        try:
            state, started = _state_and_start(self.pid)
        except OSError:
            return None
        return state not in "ZX" and started == self.started


def _state_and_start(pid: int) -> tuple[str, int]:
    with open(f"/proc/{pid}/stat", errors="replace") as file:
        fields = file.read().rpartition(")")[2].split()
    if len(fields) < 20:
        raise ProcessLookupError(pid)
    return fields[0], int(fields[19])


@lru_cache(maxsize=1)
def _identity(pid: int) -> tuple[str, str, int, int]:
    host = re.sub("[^A-Za-z0-9.-]", "-", os.uname().nodename)[:40] or "unnamed"
    with suppress(OSError), open("/proc/sys/kernel/random/boot_id", "rb") as boot:
        if os.readlink("/proc/self") == str(pid):
            namespace = os.stat("/proc/self/ns/pid").st_ino & 0xFFFFFFFF
            space = f"{zlib.crc32(boot.read() + host.encode()):08x}{namespace:08x}"
            return host, space, pid, _state_and_start(pid)[1]
    return host, os.urandom(8).hex(), pid, 0


def new_token(lease: float) -> str:
    # os.urandom, because the random module's state belongs to the trial.
    parts = (*_identity(os.getpid()), round(lease * 1000), os.urandom(6).hex())
    return "_".join(map(str, parts))


def holder_of(token: str) -> Holder | None:
    if not (match := _TOKEN.fullmatch(token)):
        return None
    return Holder(match[1], match[2], int(match[3]), int(match[4]), int(match[5]) / 1000)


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
                fd, self.fd = self.fd, -1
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
        file = fresh.retry(path, lambda: Descriptor(path, os.O_RDONLY))
    except OSError as error:
        if fresh.is_missing(error):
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
    status = fresh.stat(path)
    return status is not None and now - status.st_mtime < (holder.lease or DEFAULT_LEASE)


@lru_cache(maxsize=64)
def _clock_offset(folder: str, minute: int) -> float:
    """From our monotonic clock to the file server's, the one clock that all hosts share."""
    status = None
    with suppress(OSError):
        os.utime(folder)
        status = fresh.stat(folder)
    # Ours is read last, so that a stall in here makes leases look younger, never older.
    return (status.st_mtime if status else time.time()) - time.monotonic()


def is_abandoned(path: str, holder: Holder, flocked: str) -> bool:
    """Whether the maker of `path` is known to be dead, so that it can be deleted."""
    if (running := holder.is_running) is not None:
        return not running
    # A flock is taken just after its file is made, so a young file counts as held.
    return not is_renewed(path, holder) and not (holder.lease == 0 and is_flocked(flocked))
