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
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import lru_cache

from trialstore._backends import tokens
from trialstore._backends.base import Fence, error_at
from trialstore._backends.posix import liveness, mounts
from trialstore._checks import OURS, Bytes, as_bytes
from trialstore._errors import MisuseError, OwnershipLostError
from trialstore._format.blocks import BLOCK, Sink
from trialstore._signals import Protected

_STAGING_PREFIX = f"{OURS}-"
_STAGING_SUFFIX = ".tmp"
_LOOKS_AT_A_NEW_FOLDER = 100
_WRITE_BACK_EVERY = 8 * BLOCK


class FolderFence(Fence):
    """A fence that is a folder to rename through.

    A native lock on a local disk can't be taken over, so its `folder` is None.
    """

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
    except (FileExistsError, PermissionError) as error:  # sshfs says EPERM if it exists
        if isinstance(error, PermissionError) and mounts.stat(path) is None:
            raise
        if not stat.S_ISDIR(_stat_of_anothers_new(path).st_mode):
            raise error_at(errno.ENOTDIR, path) from None
    sync_folder(parent)


def _stat_of_anothers_new(path: str) -> os.stat_result:
    """Wait for what another has just made. GlusterFS says that a folder exists before it shows."""
    for _ in range(_LOOKS_AT_A_NEW_FOLDER):
        with suppress(FileNotFoundError):
            return mounts.retry(path, os.stat, path)
        if not mounts.is_remote(path):
            break
        time.sleep(0.05)
    return os.stat(path)


def write_all(fd: int, data: Bytes, offset: int) -> None:
    view = memoryview(data).cast("B")
    while view:
        written = os.pwrite(fd, view, offset)
        view = view[written:]
        offset = offset + written


def sink(fd: int) -> Sink:
    """Return a writer of a large file, which starts the disk on it long before the fsync."""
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
    """Make up a name in `folder` for a write under way. It is litter once this process is dead."""
    return staging_path_of(folder, tokens.new_token(lease))


def staging_path_of(folder: str, token: str) -> str:
    return f"{folder}/{_STAGING_PREFIX}{token}{_STAGING_SUFFIX}"


def stager_of(name: str) -> tokens.Holder | None:
    """Return the process that made the staging file `name`, or None for any other file."""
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


class errors_naming:
    """A context in which an OSError names `path`, and not a staging file or nothing.

    If the error came of losing `fence`, it says that instead. This is a class, as
    contextlib.suppress is, because a generator costs as much as the call within.
    """

    def __init__(self, path: str, fence: str | None = None) -> None:
        self._path = path
        self._fence = fence

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, OSError) and error.errno is not None:
            if self._fence is not None and mounts.may_be_gone(error):
                check_fence(self._fence, self._path)
            raise OSError(error.errno, error.strerror, self._path) from error


def check_fence(fence: str, path: str) -> None:
    """Raise OwnershipLostError, naming `path`, if the folder `fence` has been taken away."""
    with suppress(OSError):
        if not mounts.is_remote(fence, os.stat(fence)):
            return
    if not mounts.is_listed(fence):
        raise OwnershipLostError(
            f"Cannot change {path}: this process lost its claim. It was silent for longer than its "
            "lease and another took over, or the folder was deleted."
        )


def _check_remote_fence(fence: str | None, path: str) -> None:
    if fence is not None and mounts.is_remote(fence):
        check_fence(fence, path)


@contextmanager
def publishing(
    path: str, fence: str | None = None, lock: AbstractContextManager[object] | None = None
) -> Iterator[int]:
    """Yield a descriptor whose contents replace `path`, durably, if the block succeeds.

    `lock` is held for the rename alone.
    """
    folder = os.path.dirname(path)
    with errors_naming(path, fence):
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
    with errors_naming(target, fence):
        _check_remote_fence(fence, target)
        mounts.retry(source, os.replace, source, target)
        sync_folder(os.path.dirname(target))


def remove(path: str, fence: str | None = None) -> bool:
    """Delete a file. False if it was not there."""
    try:
        if fence is None:
            mounts.retry(path, os.unlink, path)
        else:
            _check_remote_fence(fence, path)
            doomed = staging_path(fence, 0)
            try:
                mounts.retry(path, os.rename, path, doomed)
            except OSError as error:
                # Deleting must work on a full disk, where even a rename may need room.
                if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                    raise
                check_fence(fence, path)
                os.unlink(path)
            discard(doomed)
    except OSError as error:
        if fence is not None and mounts.may_be_gone(error):
            check_fence(fence, path)
        if not mounts.is_missing(error):
            raise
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
    """Give a file a second name, or where there are no hard links, a copy."""
    try:
        mounts.retry(source, os.link, source, target)
    except OSError as error:
        if mounts.is_missing(error):
            raise
        with (
            open(mounts.open_fd(source)[0], "rb") as original,
            publishing(target) as fd,
            open(fd, "wb", closefd=False) as copy,
        ):
            shutil.copyfileobj(original, copy)


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[int]:
    """As `publishing`, for a path of the user's choice. It keeps a symlink and a file's mode."""
    target = os.path.realpath(path)
    old = mounts.stat(target)
    if old is not None and stat.S_ISDIR(old.st_mode):
        raise error_at(errno.EISDIR, target)
    if old is not None and not stat.S_ISREG(old.st_mode):
        raise MisuseError(
            f"Cannot write {target} atomically: it is not a regular file. Choose another path."
        )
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
