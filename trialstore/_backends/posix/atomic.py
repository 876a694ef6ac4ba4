"""Publish and remove files atomically.

A published name always holds complete, synced bytes. A crash can strand a staging file; readers
never look at those. A writer whose right to write can expire passes `fence`, a folder of its own
that a takeover removes first: every change is a rename through it, so a late one fails.
"""

import errno
import fcntl
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import lru_cache

from trialstore._backends import tokens
from trialstore._backends.base import Fence
from trialstore._backends.posix import liveness, mounts, nfs_cache
from trialstore._checks import OURS, Bytes, as_bytes
from trialstore._errors import MisuseError, OwnershipLostError
from trialstore._format.blocks import BLOCK, Sink
from trialstore._signals import Protected

_STAGING_PREFIX = f"{OURS}-"
_STAGING_SUFFIX = ".tmp"
_WRITE_BACK_EVERY = 8 * BLOCK


class FolderFence(Fence):
    """`folder` is what to rename through; a native lock can't be taken over, and has none."""

    def __init__(self, folder: str | None) -> None:
        self.folder = folder

    def check(self, what: str) -> None:
        if self.folder is not None:
            check_fence(self.folder, what)


def sync(fd: int) -> None:
    if hasattr(fcntl, "F_FULLFSYNC"):  # macOS's fsync stops at the drive's cache
        with suppress(OSError):
            fcntl.fcntl(fd, fcntl.F_FULLFSYNC)
            return
    os.fsync(fd)


def sync_folder(path: str) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        sync(fd)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some mounts can't sync a folder
            error.filename = path
            raise
    finally:
        os.close(fd)


def make_folder(path: str) -> None:
    """Create `path` and its parents, durably, but never a `fence` that was taken away."""
    if os.path.isdir(path):
        return
    parent, name = os.path.split(path)
    if tokens.holder_of(name):
        check_fence(path, path)
    make_folder(parent)
    try:
        os.mkdir(path)
    except FileExistsError:
        if not nfs_cache.retry(path, lambda: stat.S_ISDIR(os.stat(path).st_mode)):
            raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), path) from None
    sync_folder(parent)


def write_all(fd: int, data: Bytes, offset: int) -> None:
    view = memoryview(data).cast("B")
    while view:
        written = os.pwrite(fd, view, offset)
        view = view[written:]
        offset = offset + written


def read_and_close(fd: int, start: int, end: int) -> bytes:
    try:
        data = os.pread(fd, max(0, end - start), start)
        while start + len(data) < end:
            if not (more := os.pread(fd, end - start - len(data), start + len(data))):
                break
            data += more
        return data
    finally:
        os.close(fd)


def sink(fd: int) -> Sink:
    """Writes a large file, and starts the disk on it instead of leaving it all to the fsync."""
    flushed = 0

    def put(block: memoryview, offset: int) -> None:
        nonlocal flushed
        write_all(fd, block, offset)
        if offset - flushed >= _WRITE_BACK_EVERY and hasattr(os, "posix_fadvise"):
            # Pages still being written, which is all of these, stay cached.
            os.posix_fadvise(fd, flushed, offset - flushed, os.POSIX_FADV_DONTNEED)
            flushed = offset

    return put


def staging_path(folder: str, lease: float) -> str:
    return f"{folder}/{_STAGING_PREFIX}{tokens.new_token(lease)}{_STAGING_SUFFIX}"


def stager_of(name: str) -> tokens.Holder | None:
    """The process that made the staging file `name`, or None for any other file."""
    if name.startswith(_STAGING_PREFIX) and name.endswith(_STAGING_SUFFIX):
        return tokens.holder_of(name[len(_STAGING_PREFIX) : -len(_STAGING_SUFFIX)])
    return None


def is_stranded(path: str) -> bool:
    """Whether `path` is a staging file whose writer is known to be dead."""
    holder = stager_of(os.path.basename(path))
    return holder is not None and liveness.is_abandoned(path, holder, path)


@lru_cache(maxsize=256)
def _clear_stranded_once(folder: str) -> None:
    """Keep a script that is killed and restarted from piling up half-written files."""
    with suppress(OSError):
        for name in os.listdir(folder):
            if is_stranded(f"{folder}/{name}"):
                discard(f"{folder}/{name}")


class blaming:  # a class, as contextlib.suppress is: a generator costs as much as the call within
    """Make an OSError name `path`, not a staging file or nothing."""

    def __init__(self, path: str, fence: str | None = None) -> None:
        self._path = path
        self._fence = fence

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, OSError) and error.errno is not None:
            if self._fence is not None and nfs_cache.is_missing(error):
                check_fence(self._fence, self._path)
            raise OSError(error.errno, error.strerror, self._path) from error


def check_fence(fence: str, path: str) -> None:
    with suppress(OSError):
        if not mounts.is_remote(fence, os.stat(fence)):
            return
    # By listing, because NFS can still reach a renamed folder under its old name.
    if os.path.basename(fence) not in nfs_cache.listdir(os.path.dirname(fence)):
        raise OwnershipLostError(
            f"Cannot change {path}: this process lost its claim. It was silent for longer than its "
            "lease and another took over, or the folder was deleted."
        )


def _check_remote_fence(fence: str | None, path: str) -> None:
    if fence is not None and mounts.is_remote(*mounts.nearest_existing(fence)):
        check_fence(fence, path)


@contextmanager
def publishing(
    path: str, fence: str | None = None, lock: AbstractContextManager[object] | None = None
) -> Iterator[int]:
    """Yield a descriptor whose contents replace `path`, durably, if the block succeeds.

    `lock` is held for the rename alone.
    """
    folder = os.path.dirname(path)
    with blaming(path, fence):
        make_folder(folder)
        if fence is None:
            _clear_stranded_once(folder)
        lease = liveness.lease_for(folder)
        staging = staging_path(fence or folder, lease)
        try:
            file = liveness.Descriptor(staging, os.O_WRONLY | os.O_CREAT | os.O_EXCL)
            try:
                if lease:
                    liveness.start_renewing(staging, lease)
                else:
                    file.try_lock()
                yield file.fd
                sync(file.fd)
            finally:
                file.close()
            with lock or nullcontext():
                _check_remote_fence(fence, path)
                os.replace(staging, path)
        except BaseException:
            discard(staging)
            raise
        finally:
            liveness.stop_renewing(staging)
        sync_folder(folder)


def rename(source: str, target: str, fence: str | None = None) -> None:
    """Rename durably. To fence the rename, `fence` must hold `source` or `target`."""
    with blaming(target, fence):
        _check_remote_fence(fence, target)
        nfs_cache.retry(source, lambda: os.replace(source, target))
        sync_folder(os.path.dirname(target))


def remove(path: str, fence: str | None = None) -> bool:
    """Delete a file. False if it was not there."""
    try:
        if fence is None:
            nfs_cache.retry(path, lambda: os.unlink(path))
        else:
            _check_remote_fence(fence, path)
            doomed = staging_path(fence, 0)
            try:
                nfs_cache.retry(path, lambda: os.rename(path, doomed))
            except OSError as error:
                # Deleting must work on a full disk, where even a rename may need room.
                if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                    raise
                check_fence(fence, path)
                os.unlink(path)
            discard(doomed)
    except OSError as error:
        if not nfs_cache.is_missing(error):
            raise
        if fence is not None:
            check_fence(fence, path)
        return False
    return True


def discard(path: str) -> None:
    """Delete a file or folder that nothing refers to. What can't go now is left to collection."""
    try:
        os.unlink(path)
    except FileNotFoundError:
        pass
    except OSError:
        with suppress(OSError):  # it ignores every error but those of close
            shutil.rmtree(path, ignore_errors=True)


def link_or_copy(source: str, target: str) -> None:
    try:
        nfs_cache.retry(source, lambda: os.link(source, target))
    except OSError as error:
        if nfs_cache.is_missing(error):
            raise
        with (
            open(nfs_cache.open_fd(source)[0], "rb") as original,
            publishing(target) as fd,
            open(fd, "wb", closefd=False) as copy,
        ):
            shutil.copyfileobj(original, copy)


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[int]:
    """`publishing`, for a path of the user's choice: it keeps a symlink and a file's mode."""
    target = os.path.realpath(path)
    old = nfs_cache.stat(target)
    if old is not None and stat.S_ISDIR(old.st_mode):
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), target)
    if old is not None and not stat.S_ISREG(old.st_mode):
        raise MisuseError(f"Cannot write {target} atomically: it is not a regular file.")
    with Protected(), publishing(target) as fd:
        if old is not None:
            with suppress(OSError):
                os.fchmod(fd, stat.S_IMODE(old.st_mode))
        yield fd


def safe_write(path: str | os.PathLike[str], data: str | Bytes) -> None:
    """Replace a file: all of it, durably, or not at all.

    Args:
        path: The file. A symlink is followed, and an existing file keeps its mode.
        data: Bytes, or text to be written as UTF-8.
    """
    content = as_bytes(data)
    with replacing(path) as fd:
        write_all(fd, content, 0)
