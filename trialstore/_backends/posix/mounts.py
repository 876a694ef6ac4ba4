"""Recognise the mount under a path, and look past its caches.

Only a flock that is known to reach every host is trusted, because soft locks are right everywhere.

Clients of shared mounts remember for seconds which file a name stood for, and how long it was.
The functions here ask the server instead. On a local file system they are the plain calls.
A file counts as missing only if a lookup of its name says so, and never because a read failed.
Paths are absolute.
"""

import errno
import fcntl
import os
import re
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from stat import S_ISDIR, S_ISLNK
from typing import Any, NamedTuple, TypeVar

from trialstore._backends.base import MOST_REREADS, Replaced, error_at

T = TypeVar("T")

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
_AT_FDCWD = -100
_STATX_BASIC_STATS = 0x7FF
_STATX_FLAGS = 0x2000 | 0x100  # AT_STATX_FORCE_SYNC and AT_SYMLINK_NOFOLLOW


# Which mount it is


@dataclass(frozen=True)
class Mount:
    """A mounted file system's type and options, as /proc/self/mountinfo gives them."""

    kind: str
    options: frozenset[str] = frozenset()

    @cached_property
    def is_local(self) -> bool:
        return self.kind in _LOCAL

    @property
    def is_fuse(self) -> bool:
        return self.kind.startswith("fuse")

    @property
    def is_gluster(self) -> bool:
        """GlusterFS has caches of its own, behind the kernel's, which answer even a forced lookup.

        Listing a folder is what refreshes them.
        """
        return self.kind == "fuse.glusterfs"

    @property
    def flock_excludes(self) -> bool:
        """Whether a flock on this kind of mount is known to keep out every host."""
        if self.kind == "lustre" and "flock" not in self.options:
            return False
        if self.kind in _PER_HOST_OPTIONS:
            return not self.options & _PER_HOST_OPTIONS[self.kind]
        return self.is_local


def find_mount(path: str, mountinfo: str) -> Mount:
    """Return the mount that holds the resolved `path`, by the text of /proc/self/mountinfo."""
    on_the_way: dict[str, Mount] = {}
    children: dict[str, list[tuple[int, str]]] = {}
    for line in filter(None, mountinfo.split("\n")):
        left, _, right = line.partition(" - ")
        number, parent, _, _, escaped_point, own_options, *_ = left.split(" ")
        kind, *_, shared_options = right.split(" ")
        point = re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), escaped_point)
        point = point.rstrip("/")
        if (path + "/").startswith(point + "/"):
            options = f"{own_options},{shared_options}".split(",")
            on_the_way[number] = Mount(kind, frozenset(options))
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


class _Device(NamedTuple):
    """What is remembered of the mount that has a given device number."""

    mount: Mount
    flock_excludes: bool


@lru_cache(maxsize=1)
def _devices(second: int) -> dict[int, _Device]:
    """Device numbers are reused after an unmount, so they are remembered for only a second."""
    return {}


def forget() -> None:
    """Call this before a lasting choice: a new mount may have an old one's device number."""
    _devices.cache_clear()


def _device_of(path: str, status: os.stat_result | None = None) -> _Device:
    """Without a `status`, go by the nearest folder above `path` that exists."""
    while status is None:
        try:
            status = os.stat(path)
        except OSError:
            if path == os.path.dirname(path):
                raise
            path = os.path.dirname(path)
    known = _devices(int(time.monotonic()))
    if status.st_dev not in known:
        if S_ISLNK(status.st_mode):  # it may lead to another mount
            path = os.path.dirname(path)
        mount = mount_of(path)
        known[status.st_dev] = _Device(mount, mount.flock_excludes and _has_flock(path))
    return known[status.st_dev]


def _has_flock(path: str) -> bool:
    """Whether a lock keeps out a second descriptor. Some mounts grant every lock."""
    folder = path if os.path.isdir(path) else os.path.dirname(path)
    try:
        with ExitStack() as stack:
            for kind in (fcntl.LOCK_SH, fcntl.LOCK_EX):
                fd = os.open(folder, os.O_RDONLY)
                stack.callback(os.close, fd)
                fcntl.flock(fd, kind | fcntl.LOCK_NB)
    except OSError as error:
        return error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
    return False


def flock_excludes(path: str) -> bool:
    """Whether flock works at `path` and keeps out every host that can reach it."""
    return _device_of(path).flock_excludes


def is_remote(path: str, status: os.stat_result | None = None) -> bool:
    """Whether other hosts may change `path` behind this host's caches. A `status` saves a call."""
    return not _device_of(path, status).mount.is_local


def is_listing_fresh(folder: str, status: os.stat_result) -> bool:
    """Whether a plain `lstat` of each entry tells the truth, once `folder` has been listed."""
    mount = _device_of(folder, status).mount
    return mount.is_local or mount.is_gluster


# What is there now


def is_missing(error: OSError) -> bool:
    """Whether an error that came out of `retry` says that there is no such file."""
    return error.errno in (errno.ENOENT, errno.ENOTDIR)


def may_be_gone(error: OSError) -> bool:
    """Whether another host may have removed the file. ESTALE can also mean that it was replaced."""
    return error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ESTALE)


def retry(path: str, call: Callable[..., T], *arguments: Any) -> T:
    """Run `call`. If it finds `path` gone on a shared mount, ask the server and run it again."""
    tries = 0
    while True:
        tries += 1
        try:
            return call(*arguments)
        except OSError as error:
            if not may_be_gone(error):
                raise
            mount = _device_of(path).mount
            if mount.is_local:
                raise
            if tries == MOST_REREADS:
                raise Replaced.at(path) from error
            if tries > 1:
                if error.errno != errno.ESTALE and not mount.is_gluster:
                    raise
                if not is_listed(path):
                    raise error_at(errno.ENOENT, path) from None
        _forget_name(path, mount)


def listdir(path: str) -> list[str]:
    """List a folder. One that is missing is empty."""
    try:
        return retry(path, os.listdir, path)
    except OSError as error:
        if is_missing(error):
            return []
        raise


def is_listed(path: str) -> bool:
    """Whether its folder's listing has `path`. A renamed one may still answer to its old name."""
    folder, name = os.path.split(path)
    return name in listdir(folder)


def stat(path: str) -> os.stat_result | None:
    """As `os.lstat`, but None if there is no such file."""
    try:
        return retry(path, _stat, path)
    except OSError as error:
        if is_missing(error):
            return None
        raise


def _stat(path: str) -> os.stat_result:
    status = os.lstat(path)
    mount = _device_of(path, status).mount
    if mount.is_local:
        return status
    _refresh(path, status, mount)
    return os.lstat(path)


def open_fd(path: str, flags: int = os.O_RDONLY) -> tuple[int, os.stat_result]:
    """Open the file that has this name now, and return its descriptor and its status."""
    return retry(path, _open, path, flags)


def _open(path: str, flags: int) -> tuple[int, os.stat_result]:
    # Without O_NONBLOCK a FIFO under one of our names would hang its reader.
    fd = os.open(path, flags | os.O_NONBLOCK, 0o666)
    try:
        status = os.fstat(fd)
        mount = _device_of(path, status).mount
        if mount.is_local:
            return fd, status
        _refresh(os.path.realpath(path) if os.path.islink(path) else path, status, mount)
        # The first open may have gone by a cache. GlusterFS does not even ask the server.
        if mount.is_gluster or os.stat(path).st_ino != status.st_ino:
            remembered = fd
            fd = os.open(path, flags | os.O_NONBLOCK, 0o666)
            _close_stale(remembered)
        status = os.fstat(fd)
        if flags == os.O_RDONLY and mount.is_fuse:
            _bypass_page_cache(fd)
    except BaseException:
        _close_stale(fd)
        raise
    return fd, status


def _close_stale(fd: int) -> None:
    with suppress(OSError):
        os.close(fd)


def read_from(path: str, offset: int) -> bytes | None:
    """Return what follows `offset` in a file, or None if the file is shorter than that."""
    return retry(path, _read_from, path, offset)


def _read_from(path: str, offset: int) -> bytes | None:
    fd, status = _open(path, os.O_RDONLY)
    data = b""
    try:
        try:
            while offset + len(data) < status.st_size:
                start = offset + len(data)
                more = os.pread(fd, status.st_size - start, start)
                if not more:
                    break
                data += more
        finally:
            os.close(fd)
    except OSError as error:
        if may_be_gone(error):
            raise Replaced.at(path) from error
        error.filename = path
        raise
    return data if offset <= status.st_size else None


def _bypass_page_cache(fd: int) -> None:
    """FUSE has one page cache for a name, which a reader of the replaced file would refill."""
    try:
        fcntl.fcntl(fd, fcntl.F_SETFL, os.O_DIRECT)
        os.pread(fd, 1, 1)
    except OSError as error:
        if may_be_gone(error):  # GlusterFS has opened a replaced file, without asking the server
            raise
        # It passes the flag on to a disk that wants reads aligned.
        with suppress(OSError):
            fcntl.fcntl(fd, fcntl.F_SETFL, 0)


def _forget_name(path: str, mount: Mount) -> None:
    """Have the next lookup of `path` go to the server."""
    parent = os.path.dirname(path)
    if not os.path.isdir(parent):
        _forget_name(parent, mount)
    if mount.is_gluster:
        with suppress(OSError):
            _ask_gluster(path)
    with suppress(OSError):
        os.close(os.open(parent, os.O_RDONLY))  # NFS rechecks a folder's names when it is opened
    with suppress(OSError):
        # FUSE rechecks a name that is about to be created. Linking a folder always fails.
        os.link(parent, path)


def _refresh(path: str, status: os.stat_result, mount: Mount) -> None:
    """Ask the server which file `path` names, and for its size and times. Raises if it is gone."""
    if not mount.is_fuse:
        # NFS trusts the names in a folder until it sees that folder change, and the old file may
        # still answer: under another name, or because some host has it open.
        _fetch_attributes(os.path.dirname(path) + "/")  # the slash follows a symlink
    elif mount.is_gluster:
        # A folder is never replaced while in use, and the one above it may have many entries.
        if S_ISDIR(status.st_mode):
            _ask_gluster(path)
        elif not is_listed(path):
            raise error_at(errno.ESTALE, path)
    _fetch_attributes(path)


def _fetch_attributes(path: str) -> None:
    import ctypes

    statx = _statx()
    result = ctypes.create_string_buffer(256)
    if statx and statx(_AT_FDCWD, os.fsencode(path), _STATX_FLAGS, _STATX_BASIC_STATS, result):
        error = error_at(ctypes.get_errno(), path)
        if may_be_gone(error):
            raise error


def _ask_gluster(path: str) -> None:
    """Make a request that no cache can answer. GlusterFS forgets a file that turns out gone."""
    try:
        os.getxattr(path, "user.trialstore", follow_symlinks=False)
    except OSError as error:
        if may_be_gone(error):
            raise


@cache
def _statx() -> Any:
    import ctypes

    return getattr(ctypes.CDLL(None, use_errno=True), "statx", None)
