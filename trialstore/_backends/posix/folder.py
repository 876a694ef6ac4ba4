"""A folder on a file system. A batch of changes is made one by one, each atomically."""

from __future__ import annotations

import errno
import os
import stat
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from trialstore._backends import shared
from trialstore._backends.base import (
    Append,
    Change,
    Content,
    Delete,
    Fence,
    Folder,
    Lease,
    Maintenance,
    Move,
    NewFolder,
    Put,
    Replaced,
    Stat,
    error_at,
    write_content,
)
from trialstore._backends.posix import (
    atomic,
    dedup,
    liveness,
    locks,
    logs,
    marker,
    mounts,
)
from trialstore._checks import OURS
from trialstore._errors import CorruptStateError
from trialstore._format import container
from trialstore._format.header import FileSource, Source
from trialstore._signals import Protected

T = TypeVar("T")

_PAUSES = 60  # the most that a reader makes while it waits for a replaced file
_PAUSE = 0.25  # seconds

_SLOW_TO_FREE = 1024 * 1024


def _stat(status: os.stat_result) -> Stat:
    is_folder = stat.S_ISDIR(status.st_mode)
    inode = status.st_dev, status.st_ino
    return Stat(is_folder, status.st_size, status.st_blocks * 512, inode, status.st_mtime)


class PosixFolder(Folder):
    """A folder on a local disk or a shared mount.

    Args:
        path: It is absolute.
        lease: The seconds that soft locks last, 0 for native locks, or None to go by the mount.
    """

    def __init__(self, path: str, lease: float | None = None) -> None:
        self.label = path
        self.name = path.rpartition("/")[2]
        self._lease = lease
        self._prefix = path.rstrip("/") + "/"

    @property
    def maintenance(self) -> Maintenance:
        return _PosixMaintenance(self)

    @property
    def path(self) -> Path:
        return Path(self.label)

    def _at(self, name: str) -> str:
        return self._prefix + name if name else self.label

    def _lease_seconds(self) -> float:
        return liveness.lease_for(self.label) if self._lease is None else self._lease

    def child(self, name: str) -> PosixFolder:
        return PosixFolder(self._at(name), self._lease)

    def parent(self) -> PosixFolder:
        return PosixFolder(os.path.dirname(self.label), self._lease)

    def resolve(self) -> PosixFolder:
        return PosixFolder(os.path.realpath(self.label), self._lease)

    def link_target(self) -> PosixFolder | None:
        if not os.path.islink(self.label):
            return None
        target = Path(self.label).parent / os.readlink(self.label)
        if target.name == os.pardir:
            return self.resolve()
        return PosixFolder(os.path.realpath(target.parent), self._lease).child(target.name)

    def check_root(self) -> None:
        marker.check_mount(self.label, marker.read(self))

    def names(self) -> list[str]:
        return mounts.listdir(self.label)

    def stat(self, name: str = "") -> Stat | None:
        status = mounts.stat(self._at(name))
        return None if status is None else _stat(status)

    def stats(self) -> dict[str, Stat]:
        """Where one listing shows what is there now, this takes only the plain calls."""
        with suppress(OSError):  # such as an entry that has just gone, which the other way skips
            own = os.lstat(self.label)
            if stat.S_ISDIR(own.st_mode) and mounts.is_listing_fresh(self.label, own):
                names = os.listdir(self.label)
                found = {name: _stat(os.lstat(self._prefix + name)) for name in names}
                return {"": _stat(own), **found}
        return super().stats()

    @contextmanager
    def open(self, name: str) -> Iterator[Source]:
        path = self._at(name)
        try:
            fd, status = mounts.open_fd(path)
        except NotADirectoryError:
            raise error_at(errno.ENOENT, path) from None
        except OSError as error:
            error.filename = path
            raise
        try:
            try:
                if stat.S_ISDIR(status.st_mode):
                    raise error_at(errno.EISDIR, path)
                yield FileSource(path, fd, status.st_size)
            finally:
                os.close(fd)
        except OSError as error:
            # Only the errors of our own descriptor come without a file's name.
            if error.errno is None or error.filename is not None:
                raise
            if mounts.may_be_gone(error):
                raise self.lost_while_reading(name) from error
            error.filename = path
            raise

    def read(self, name: str) -> bytes:
        """This needs no Source, which costs more than reading a small file."""
        path = self._prefix + name
        try:
            return mounts.read_from(path, 0) or b""
        except NotADirectoryError:
            raise error_at(errno.ENOENT, path) from None

    def read_log(self, name: str, offset: int) -> bytes | None:
        return logs.read_from(self._at(name), offset)

    def read_consistently(self, lock: str, read: Callable[[], T]) -> T:
        # On FUSE, a file that is replaced while it is open can also seem missing or damaged.
        try:
            return super().read_consistently(lock, read)
        except (FileNotFoundError, CorruptStateError, Replaced):
            if self.stat(lock) is None:
                raise
        with ExitStack() as stack:
            with suppress(OSError):  # a reader may have no right to write
                stack.enter_context(self.lock(lock))
            # Even now, GlusterFS may go on offering the replaced file for some seconds.
            for _ in range(_PAUSES):
                with suppress(Replaced):
                    return read()
                time.sleep(_PAUSE)
            return read()

    def commit(self, changes: Sequence[Change], *fences: Fence, lock: str | None = None) -> None:
        batch = _PosixBatch(self, fences, lock)
        with Protected():
            for change in changes:
                batch.make(change)

    def lock(self, name: str) -> AbstractContextManager[Fence]:
        return locks.locked(self._at(name), self._lease_seconds())

    def lease(self) -> Lease:
        return locks.PosixLease(self.label, self._lease_seconds())

    def fence_of(self, token: str) -> Fence:
        return atomic.FolderFence(self._at(token))

    def is_held(self, token: str) -> bool:
        return locks.is_lease_held(self._at(token))

    def is_abandoned(self, token: str) -> bool:
        return locks.is_lease_abandoned(self._at(token))

    def revoke(self, token: str) -> None:
        locks.revoke_lease(self._at(token))


class _PosixMaintenance(Maintenance):
    """Maintenance on a file system, where a crash strands staging files."""

    def is_litter(self, name: str) -> bool:
        is_staged = atomic.stager_of(name) is not None
        return is_staged and atomic.is_stranded(self._folder.child(name).label)


class _PosixBatch:
    """The changes of one commit, made one by one under its fences.

    A rename can go through one fence only: the first. The others are checked just before it.
    """

    def __init__(self, folder: Folder, fences: Sequence[Fence], lock: str | None) -> None:
        self._folder = folder
        self._fences = fences
        self._lock = lock
        paths = [f.folder for f in fences if isinstance(f, atomic.FolderFence) and f.folder]
        self._fence = paths[0] if paths else None
        self._others = paths[1:]

    @property
    def _pool(self) -> Folder:
        return self._folder.child(OURS).child(shared.POOL)

    def make(self, change: Change) -> None:
        target = self._folder.child(change.name)
        match change:
            case Put(content=container.Snapshot() as snapshot) if change.unchanging:
                self._put_sharing(target, snapshot, change)
            case Put():
                self._put(target.label, change.content)
            case Delete():
                self._delete(target, change)
            case Append():
                with self._landing(target.label):
                    if self._fence is not None:  # an append can't go through it
                        atomic.check_fence(self._fence, target.label)
                    logs.append(target.label, change.data, end=change.end, durable=change.durable)
            case Move():
                self._move(target.label, self._folder.child(change.new_name).label)
            case NewFolder():
                self._make_folder(target, change)

    @contextmanager
    def _landing(self, path: str) -> Iterator[None]:
        """Take the commit's lock and check its other fences, for the moment of a change."""
        with self._folder.lock(self._lock) if self._lock else nullcontext():
            for fence in self._others:
                atomic.check_fence(fence, path)
            yield

    def _put(self, path: str, content: Content) -> None:
        with atomic.publishing(path, self._fence, self._landing(path)) as fd:
            write_content(content, atomic.sink(fd))

    def _put_sharing(self, file: Folder, snapshot: container.Snapshot, put: Put) -> None:
        """The links are made, synced and published before the state that needs them."""
        assert self._fence is not None, "only the holder of a lease shares tensors"
        links = shared.folder_for(file)
        staged = PosixFolder(atomic.staging_path(self._fence, 0))
        try:
            with atomic.errors_naming(file.label, self._fence):
                snapshot = dedup.share(snapshot, put.unchanging, self._pool, staged)
                atomic.make_folder(file.parent().label)
            with self._landing(file.label):
                if links.stat() is None:
                    atomic.rename(staged.label, links.label, self._fence)
                else:
                    self._add_links(staged, links)
        finally:
            with suppress(OSError):
                dedup.unlink(staged, self._pool, None)
            atomic.discard(staged.label)
        self._put(file.label, replace(snapshot, shared_folder=links.name))

    def _add_links(self, staged: Folder, links: Folder) -> None:
        """Move staged links into a folder that has other files, with one sync for all."""
        assert self._fence is not None
        with atomic.errors_naming(links.label, self._fence):
            atomic.check_fence(self._fence, links.label)
            for name in shared.names_in(staged):
                os.replace(f"{staged.label}/{name}", f"{links.label}/{name}")
            atomic.sync_folder(links.label)

    def _delete(self, file: Folder, delete: Delete) -> None:
        if atomic.stager_of(file.name):
            atomic.discard(file.label)
            return
        folder = file.parent()
        self._free_after_the_lock(folder, file.name)
        with self._landing(file.label):
            existed = atomic.remove(file.label, self._fence)
        links = folder.child(shared.folder_name(file.name))
        has_links = file.name.endswith(shared.STATE_SUFFIX) and links.stat() is not None
        # Synced first, or a power cut could bring the state back without its links.
        if has_links or (existed and delete.durable):
            with atomic.errors_naming(folder.label):
                atomic.sync_folder(folder.label)
        if has_links:
            dedup.unlink(links, self._pool, self._fence)
        if delete.must_exist and not existed:
            raise error_at(errno.ENOENT, file.label)

    def _free_after_the_lock(self, folder: Folder, name: str) -> None:
        """Keep a large file open until the lock is free: its last close frees it, slowly."""
        held = next((f for f in self._fences if isinstance(f, locks.HeldLock)), None)
        if held is None:
            return
        found = folder.stat(name)
        if found is None or found.size < _SLOW_TO_FREE:
            return
        # Shared mounts hide an open file under another name instead of deleting it.
        if not mounts.is_remote(folder.label):
            with suppress(FileNotFoundError):
                held.after_release.enter_context(folder.open(name))

    def _move(self, source: str, target: str) -> None:
        if self._fence is None:
            with self._landing(target):
                atomic.rename(source, target)
            return
        # By a second link, so that a crash leaves the file under one name or both.
        staging = atomic.staging_path(self._fence, 0)
        try:
            with atomic.errors_naming(source, self._fence):
                atomic.link_or_copy(source, staging)
            with self._landing(target):
                atomic.rename(staging, target, self._fence)
                atomic.remove(source, self._fence)
        finally:
            atomic.discard(staging)

    def _make_folder(self, target: Folder, new: NewFolder) -> None:
        assert self._fence is not None, "only the holder of a lease makes a whole folder"
        if target.names() or os.path.isfile(target.label):
            raise error_at(errno.EEXIST, target.label)
        staged = atomic.staging_path(self._fence, 0)
        inner = {f"{staged}/{p}" for name in new.copies for p in Path(name).parents[:-1]}
        folders = sorted(inner | {staged})
        try:
            with atomic.errors_naming(target.label, self._fence):
                for folder in folders:
                    os.mkdir(folder)
                for name, source in new.copies.items():
                    atomic.link_or_copy(self._folder.child(source).label, f"{staged}/{name}")
                for name, content in new.files.items():
                    with atomic.publishing(f"{staged}/{name}") as fd:
                        atomic.write_all(fd, content, 0)
                for folder in folders:
                    atomic.sync_folder(folder)
            with self._landing(target.label):
                atomic.rename(staged, target.label, self._fence)
        finally:
            atomic.discard(staged)
        if target.parent().label == self._folder.label:
            for name in filter(shared.name_at, new.copies):
                dedup.offer(f"{target.label}/{name}", self._pool)
