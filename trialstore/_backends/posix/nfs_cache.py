"""Look at files as they are now, not as this host's cache of a shared mount remembers them.

NFS and FUSE clients remember for seconds that a name was missing, and how long a file was. On a
local file system these functions are the plain calls. Paths are absolute.
"""

import errno
import fcntl
import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any, TypeVar

from trialstore._backends.posix import mounts

T = TypeVar("T")

_AT_FDCWD = -100
_STATX_BASIC_STATS = 0x7FF
_STATX_FLAGS = 0x2000 | 0x100  # AT_STATX_FORCE_SYNC and AT_SYMLINK_NOFOLLOW


def is_missing(error: OSError) -> bool:
    """ESTALE is how NFS says that another host removed the file."""
    return error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ESTALE)


def open_fd(path: str, flags: int = os.O_RDONLY) -> tuple[int, os.stat_result]:
    # Without O_NONBLOCK a FIFO under one of our names would hang its reader.
    fd = retry(path, os.open, path, flags | os.O_NONBLOCK, 0o666)
    try:
        status = os.fstat(fd)
        if mounts.is_remote(path, status):
            _forget_attributes(os.path.realpath(path) if os.path.islink(path) else path)
            status = os.fstat(fd)
            if flags == os.O_RDONLY and mounts.is_fuse(path, status):
                _bypass_cache(fd)
    except BaseException:
        os.close(fd)
        raise
    return fd, status


def _bypass_cache(fd: int) -> None:
    """FUSE has one page cache for a name, which a reader of the replaced file would refill."""
    try:
        fcntl.fcntl(fd, fcntl.F_SETFL, os.O_DIRECT)
        os.pread(fd, 1, 1)
    except OSError:  # it passes the flag on to a disk that wants reads aligned
        with suppress(OSError):
            fcntl.fcntl(fd, fcntl.F_SETFL, 0)


def stat(path: str) -> os.stat_result | None:
    try:
        status = retry(path, os.lstat, path)
        if mounts.is_remote(path, status):
            if not _forget_attributes(path):
                return None
            status = os.lstat(path)
    except OSError as error:
        if is_missing(error):
            return None
        raise
    return status


def listdir(path: str) -> list[str]:
    try:
        return retry(path, os.listdir, path)
    except OSError as error:
        if is_missing(error):
            return []
        raise


def retry(path: str, call: Callable[..., T], *arguments: Any) -> T:
    """Run `call`; if it finds `path` missing on a shared mount, ask the server and run it again."""
    try:
        return call(*arguments)
    except OSError as error:
        if not is_missing(error) or not mounts.is_remote(*mounts.nearest_existing(path)):
            raise
    _forget_absence(path)
    return call(*arguments)


def _forget_absence(path: str) -> None:
    parent = os.path.dirname(path)
    if not os.path.isdir(parent):
        _forget_absence(parent)
    with suppress(OSError):
        os.close(os.open(parent, os.O_RDONLY))  # NFS rechecks a folder's names when it is opened
    with suppress(OSError):
        # FUSE rechecks a name that is about to be created. Linking a folder always fails.
        os.link(parent, path)


def _forget_attributes(path: str) -> bool:
    """Fetch `path`'s size and times from the server. False if the server has no such file."""
    import ctypes

    if (statx := _statx()) is None:
        return True
    result = ctypes.create_string_buffer(256)
    failed = statx(_AT_FDCWD, os.fsencode(path), _STATX_FLAGS, _STATX_BASIC_STATS, result)
    return not failed or ctypes.get_errno() not in (errno.ENOENT, errno.ESTALE)


@cache
def _statx() -> Any:
    import ctypes

    return getattr(ctypes.CDLL(None, use_errno=True), "statx", None)
