"""Tokens: unique names that say which process made them, and how long its silence may last."""

import os
import re
import zlib
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

_TOKEN = re.compile(
    r"([A-Za-z0-9.-]{1,40})_([0-9a-f]{16})_([0-9]{1,9})_([0-9]{1,20})_([0-9]{1,20})_[0-9a-f]{12}"
)


class Holder(NamedTuple):
    """The process that made a token, and the seconds for which it may be silent."""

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
        """Whether the process lives, or None if this host has no way to know."""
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
    """Return a process's state letter, and its start time in clock ticks."""
    with open(f"/proc/{pid}/stat", errors="replace") as file:
        fields = file.read().rpartition(")")[2].split()
    if len(fields) < 20:
        raise ProcessLookupError(pid)
    return fields[0], int(fields[19])


@lru_cache(maxsize=1)
def _identity(pid: int) -> tuple[str, str, int, int]:
    """Return the first four fields of this process's tokens."""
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
    """Return the process that made `token`, or None if it is no token."""
    match = _TOKEN.fullmatch(token)
    if match is None:
        return None
    host, space, pid, started, milliseconds = match.groups()
    return Holder(host, space, int(pid), int(started), int(milliseconds) / 1000)
