"""A folder on disk."""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress

from trialstore._backends.base import Folder, Lease, Stat
from trialstore._backends.posix import atomic as files
from trialstore._backends.posix import leases, liveness, locks, logs, mounts
from trialstore._backends.posix import nfs_cache as fresh
from trialstore._errors import MisuseError
from trialstore._format import container
from trialstore._format.header import FileSource, Source


def absolute(path: str | os.PathLike[str]) -> str:
    """Resolved now, so that a later chdir changes nothing."""
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise MisuseError(f"Expected a path, not {path!r}.")
    return os.path.realpath(os.path.expanduser(path))


def _path(folder: Folder | None) -> str | None:
    return None if folder is None else folder.path


class DiskFolder(Folder):
    """`lease` is the seconds that soft locks last, 0 for native locks, None to go by the mount."""

    path: str

    def __init__(self, path: str, lease: float | None = None) -> None:
        self.path = self.label = path
        self.name = path.rpartition("/")[2]
        self._lease = lease

    def _at(self, name: str) -> str:
        return f"{self.path.rstrip('/')}/{name}" if name else self.path

    def _lease_seconds(self) -> float:
        return liveness.lease_for(self.path) if self._lease is None else self._lease

    def child(self, name: str) -> DiskFolder:
        return DiskFolder(self._at(name), self._lease)

    def names(self) -> list[str]:
        return fresh.listdir(self.path)

    def stat(self, name: str = "") -> Stat | None:
        if (s := fresh.stat(self._at(name))) is None:
            return None
        identity = s.st_dev, s.st_ino
        is_folder = stat.S_ISDIR(s.st_mode)
        return Stat(is_folder, s.st_size, s.st_blocks * 512, identity, s.st_nlink, s.st_mtime)

    @contextmanager
    def open(self, name: str) -> Iterator[Source]:
        path = self._at(name)
        try:
            fd, status = fresh.open_fd(path)
            try:
                if stat.S_ISDIR(status.st_mode):
                    raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
                yield FileSource(path, fd, status.st_size)
            finally:
                os.close(fd)
        except OSError as error:
            if error.errno in (errno.ESTALE, errno.ENOTDIR):
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path) from error
            if error.errno is not None and error.filename is None:
                error.filename = path
            raise

    def linger(self, name: str) -> AbstractContextManager[object]:
        # Shared mounts hide an open file under another name instead of deleting it.
        if mounts.is_remote(*mounts.nearest_existing(self.path)):
            return nullcontext()
        return self.open(name)

    def write(
        self,
        name: str,
        content: bytes | container.Snapshot,
        via: Folder | None = None,
        lock: AbstractContextManager[object] | None = None,
    ) -> None:
        with files.publishing(self._at(name), _path(via), lock) as fd:
            if isinstance(content, container.Snapshot):
                container.write(content, fd)
            else:
                files.write_all(fd, content, 0)

    def remove(self, name: str, via: Folder | None = None) -> bool:
        return files.remove(self._at(name), _path(via))

    def remove_if_empty(self) -> None:
        with suppress(OSError):
            os.rmdir(self.path)

    def sync(self) -> None:
        with files.blaming(self.path):
            files.sync_folder(self.path)

    def move(self, name: str, target: Folder, new_name: str, via: Folder | None = None) -> None:
        files.rename(self._at(name), f"{target.path}/{new_name}", _path(via))

    def link(self, name: str, target: Folder) -> None:
        files.make_folder(f"{target.path}")
        files.link_or_copy(self._at(name), f"{target.path}/{name}")

    @contextmanager
    def lock(self, name: str, *, keep: bool = False) -> Iterator[Folder | None]:
        with locks.locked(self._at(name), self._lease_seconds(), keep=keep) as fence:
            yield None if fence is None else DiskFolder(fence, self._lease)

    def lease(self) -> Lease:
        lease = leases.Lease(self.path, self._lease_seconds())
        return Lease(lease.token, self.child(lease.token), lease.close)

    def is_held(self, token: str) -> bool:
        return leases.is_held(self._at(token))

    def revoke(self, token: str) -> None:
        leases.revoke(self._at(token))

    def read_log(self, name: str, offset: int) -> bytes | None:
        return logs.read_from(self._at(name), offset)

    def append_log(self, name: str, data: bytes, *, end: int | None, durable: bool) -> None:
        logs.append(self._at(name), data, end=end, durable=durable)
