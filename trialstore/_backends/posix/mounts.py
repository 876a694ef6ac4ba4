"""Recognise the mount under a path: whether it is local, and whether its flock can be trusted.

Only what is known to be safe is trusted, because soft locks are right everywhere.
"""

import errno
import fcntl
import os
import re
import stat
import time
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, lru_cache

_LOCAL = frozenset(
    {"bcachefs", "btrfs", "ecryptfs", "exfat", "ext2", "ext3", "ext4", "f2fs", "jfs", "ntfs3"}
    | {"overlay", "ramfs", "rootfs", "squashfs", "tmpfs", "vfat", "xfs", "zfs", "unknown"}
)
# Shared file systems whose flock reaches every host, and the options that take that away.
_PER_HOST_OPTIONS = {
    "nfs": {"nolock", "local_lock=all", "local_lock=flock"},
    "nfs4": {"nolock", "local_lock=all", "local_lock=flock"},
    "lustre": {"localflock", "noflock"},
    "ceph": set(),
    "gfs2": {"localflocks"},
    "ocfs2": {"localflocks"},
}


@dataclass(frozen=True)
class Mount:
    kind: str
    options: frozenset[str] = frozenset()

    @cached_property
    def is_local(self) -> bool:
        return self.kind in _LOCAL

    @property
    def flock_excludes(self) -> bool:
        if self.kind == "lustre" and "flock" not in self.options:
            return False
        if self.kind in _PER_HOST_OPTIONS:
            return not self.options & _PER_HOST_OPTIONS[self.kind]
        return self.is_local


def find_mount(path: str, mountinfo: str) -> Mount:
    """The mount that holds the resolved `path`, by the text of /proc/self/mountinfo."""
    on_the_way: dict[str, Mount] = {}
    children: dict[str, list[tuple[int, str]]] = {}
    for line in filter(None, mountinfo.split("\n")):
        left, _, right = line.partition(" - ")
        fields = left.split(" ")
        about = right.split(" ")
        point = re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), fields[4]).rstrip("/")
        if (path + "/").startswith(point + "/"):
            number, parent = fields[:2]
            on_the_way[number] = Mount(about[0], frozenset(f"{fields[5]},{about[-1]}".split(",")))
            children.setdefault("" if parent == number else parent, []).append((len(point), number))
    tops = [top for parent in children.keys() - on_the_way.keys() for top in children[parent]]
    if not tops:
        return Mount("unknown")
    # Down the tree, as the kernel goes: a mount hides its siblings that lie below its point.
    _, number = max(tops)
    while number in children:
        _, number = min(children.pop(number))
    return on_the_way[number]


def mount_of(path: str) -> Mount:
    try:
        with open("/proc/self/mountinfo", errors="surrogateescape") as file:
            return find_mount(os.path.realpath(path), file.read())
    except OSError:
        return Mount("unknown")


def nearest_existing(path: str) -> tuple[str, os.stat_result]:
    while True:
        try:
            return path, os.stat(path)
        except OSError:
            if (parent := os.path.dirname(path)) == path:
                raise
            path = parent


def flock_excludes(path: str) -> bool:
    """Whether flock works at `path` and keeps out every host that can reach it."""
    mount, has_flock = _about(*nearest_existing(path))
    return mount.flock_excludes and has_flock


def is_remote(path: str, status: os.stat_result) -> bool:
    """Whether other hosts may change the existing `path` behind this host's caches."""
    return not _about(path, status)[0].is_local


def is_fuse(path: str, status: os.stat_result) -> bool:
    return _about(path, status)[0].kind.startswith("fuse")


def forget() -> None:
    """Before a choice that lasts: a mount made just now may have an old one's device number."""
    _answers.cache_clear()


def _about(path: str, status: os.stat_result) -> tuple[Mount, bool]:
    # Device numbers are reused after an unmount, so answers are kept only briefly.
    known = _answers(int(time.monotonic()))
    if status.st_dev not in known:
        if stat.S_ISLNK(status.st_mode):  # it may lead to another mount
            path = os.path.dirname(path)
        mount = mount_of(path)
        known[status.st_dev] = mount, mount.flock_excludes and _has_flock(path)
    return known[status.st_dev]


@lru_cache(maxsize=1)
def _answers(second: int) -> dict[int, tuple[Mount, bool]]:
    return {}


def _has_flock(path: str) -> bool:
    """Whether a lock keeps out a second descriptor. Some mounts grant every lock."""
    folder = path if os.path.isdir(path) else os.path.dirname(path)
    try:
        with ExitStack() as stack:
            for kind in (fcntl.LOCK_SH, fcntl.LOCK_EX):
                stack.callback(os.close, fd := os.open(folder, os.O_RDONLY))
                fcntl.flock(fd, kind | fcntl.LOCK_NB)
    except OSError as error:
        return error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
    return False
