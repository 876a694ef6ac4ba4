"""A bucket's folders. An experiment's lie in its log, and all others hold ordinary objects."""

from __future__ import annotations

import errno
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar

from trialstore._backends.base import (
    MARKER,
    Change,
    Delete,
    Fence,
    Folder,
    Lease,
    Move,
    Put,
    Stat,
)
from trialstore._backends.s3 import batches, uploads
from trialstore._backends.s3.batches import error_at
from trialstore._backends.s3.client import Bucket, Object
from trialstore._backends.s3.downloads import ObjectSource
from trialstore._backends.s3.state import File
from trialstore._backends.s3.volume import FOLDER, LogLease, Volume, volume_at
from trialstore._errors import BucketAccessError, MisuseError
from trialstore._format.header import Source
from trialstore._signals import protected_once

T = TypeVar("T")
Parts = tuple[str, ...]

_MOST_REREADS = 10


class Site(NamedTuple):
    """What the folders of one address have in common."""

    bucket: Bucket
    root: Parts | None
    lease: float

    def folder(self, parts: Parts) -> _BucketFolder:
        root = self.root
        if root is not None and len(parts) >= len(root) + 2 and parts[: len(root)] == root:
            return LogFolder(self, parts, len(root) + 2)
        return PlainFolder(self, parts, len(parts))


def _prefix(parts: Parts) -> str:
    return "".join(f"{part}/" for part in parts)


def _stat_of(found: Object) -> Stat:
    return Stat(False, found.size, found.size, found.key, found.modified)


class _BucketFolder(Folder):
    """Its locks and leases are in the log of the folder that is its first `depth` parts."""

    medium = "in the bucket"

    def __init__(self, site: Site, parts: Parts, depth: int) -> None:
        self.site = site
        self.parts = parts
        self._bucket = site.bucket
        self._home = _prefix(parts[:depth])
        self._inner = _prefix(parts[depth:])
        self.name = parts[-1] if parts else ""
        self.label = site.bucket.address("/".join(parts))

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self.site, self.parts)

    @property
    def _volume(self) -> Volume:
        return volume_at(self._bucket, self._home)

    def _at(self, name: str) -> str:
        return self._inner + name if name else self._inner[:-1]

    def child(self, name: str) -> _BucketFolder:
        return self.site.folder((*self.parts, *name.split("/")))

    def parent(self) -> _BucketFolder:
        return self.site.folder(self.parts[:-1])

    def refresh(self) -> None:
        self._volume.log.is_doubted = True

    def read_consistently(self, lock: str, read: Callable[[], T]) -> T:
        # A file that is replaced while it is being read is gone from under its reader.
        for _ in range(_MOST_REREADS):
            with suppress(batches.Replaced):
                return read()
        return read()

    def lock(self, name: str) -> AbstractContextManager[Fence]:
        return self._volume.lock(self._at(name), self.site.lease)

    def lease(self) -> Lease:
        return self._volume.lease(self._at(""), self.site.lease)

    def fence_of(self, token: str) -> Fence:
        return LogLease(self._volume, self._at(token), token)

    def is_held(self, token: str) -> bool:
        return self._volume.is_held(self._at(token), token)

    def revoke(self, token: str) -> None:
        volume = self._volume
        volume.transact(partial(volume.end, self._at(token), token))


def _unpickled(site: Site, parts: Parts) -> Folder:
    """The process that sent it may have committed what this one has not read."""
    (folder := site.folder(parts)).refresh()
    return folder


class LogFolder(_BucketFolder):
    def _plain(self) -> Folder:
        return self.site._replace(root=None).folder(self.parts)

    def for_files(self) -> Folder:
        # A log without files may be that of an ordinary folder's lock.
        return self if self._volume.state().tree else self._plain()

    def names(self) -> list[str]:
        found = self._volume.state().find(self._at(""))
        return list(found) if isinstance(found, dict) else []

    def stat(self, name: str = "") -> Stat | None:
        found = self._volume.state().find(path := self._at(name))
        label = f"{self.label}/{name}"
        if isinstance(found, File):
            return Stat(False, found.size, found.size, found.blob or label, found.modified)
        return None if found is None or not (path or found) else Stat(True, 0, 0, label, 0)

    def open(self, name: str) -> AbstractContextManager[Source]:
        found = self._volume.state().find(self._at(name))
        label = f"{self.label}/{name}"
        if not isinstance(found, File):
            raise error_at(errno.ENOENT if found is None else errno.EISDIR, label)
        return batches.opened(self._volume, found, label)

    def read_log(self, name: str, offset: int) -> bytes | None:
        found = self._volume.state().find(self._at(name))
        if not isinstance(found, File):
            return None if offset else b""
        if offset > found.size:
            return None
        return found.after(offset) if found.blob is None else self.read(name)[offset:]

    def _batch(self, fences: Sequence[Fence]) -> batches.Batch:
        return batches.Batch(self._volume, self._inner, self.label, self.site.lease, fences)

    def commit(self, changes: Sequence[Change], *fences: Fence, lock: str | None = None) -> None:
        with protected_once():
            self._batch(fences).commit(changes, lock, None)

    def commit_then(
        self, changes: Sequence[Change], fence: Fence, then: Callable[[], object]
    ) -> None:
        with protected_once():
            self._batch([fence]).commit(changes, None, then)

    def append_later(self, name: str, data: bytes) -> bool:
        return self._volume.append_later(self._at(name), data)

    def transact(self, name: str, body: Callable[[Fence], T]) -> T:
        return self._volume.under(self._at(name), self.site.lease, body)

    def check_keeping(self) -> None:
        self._volume.log.check()

    def bystanders(self) -> list[str]:
        return [f"{self.label}/{name}" for name in self._plain().names()]

    def stranded(self) -> list[tuple[Folder, str, Stat]]:
        volume = self._volume
        found = {o.key.removeprefix(volume.blobs): o for o in self._bucket.objects(volume.blobs)}
        if not found.keys() - volume.state().blobs.keys():
            return []
        state = volume.log.newest().state  # after the listing, so it has each uploader's lease
        uploading = {hold.token for hold in state.holds.values()}
        parts = tuple(volume.blobs.split("/")[:-1])
        return [
            (PlainFolder(self.site._replace(root=None), parts, len(parts)), blob, _stat_of(each))
            for blob, each in found.items()
            if blob not in state.blobs and blob.rpartition(".")[0] not in uploading
        ]


class PlainFolder(_BucketFolder):
    """Each file is an object that any tool can read. A fence is checked just before a write."""

    def check_root(self) -> None:
        if self.stat(MARKER) is None:
            raise MisuseError(
                f"There is no store at {self.label} for this process. Workers must share the "
                "bucket, and so its endpoint."
            )

    def names(self) -> list[str]:
        found = self._bucket.objects(self._home, Delimiter="/")
        names = {each.key.removeprefix(self._home).rstrip("/") for each in found}
        return [
            name for name in names if name not in ("", ".", "..") and not name.startswith(FOLDER)
        ]

    def stat(self, name: str = "") -> Stat | None:
        key = (self._home + name).rstrip("/")
        root = self.site.root
        if name == MARKER and root is not None and len(self.parts) > len(root):
            return None
        if key and (found := self._object(key)) is not None:
            return _stat_of(found)
        if name == MARKER:
            return None
        inside = self._bucket.objects(f"{key}/".lstrip("/"), MaxKeys=1)
        return None if next(inside, None) is None else Stat(True, 0, 0, f"{key}/", 0)

    def _object(self, key: str) -> Object | None:
        """A permission for ``runs/*`` covers neither the key ``runs`` nor a marker above it."""
        try:
            return self._bucket.head(key)
        except BucketAccessError:
            first = None
            with suppress(BucketAccessError):
                first = next(self._bucket.objects(key, MaxKeys=1), None)
            if first is not None and first.key == key:
                raise
            return None

    @contextmanager
    def open(self, name: str) -> Iterator[Source]:
        label = f"{self.label}/{name}"
        if (found := self._bucket.head(self._home + name)) is None:
            raise error_at(errno.ENOENT, label)
        with closing(
            ObjectSource(self._bucket, found, label, partial(batches.replaced, label))
        ) as s:
            yield s

    def read_log(self, name: str, offset: int) -> bytes | None:
        data = (self._bucket.get(self._home + name) or (b"", ""))[0]
        return data[offset:] if offset <= len(data) else None

    def commit(self, changes: Sequence[Change], *fences: Fence, lock: str | None = None) -> None:
        with protected_once(), self.lock(lock) if lock else nullcontext():
            for change in changes:
                for fence in fences:
                    self.refresh()
                    fence.check(f"{self.label}/{change.name}")
                self._make(change)

    def _make(self, change: Change) -> None:
        key = self._home + change.name
        above = self.child(change.name).parent()
        if isinstance(above, LogFolder):
            raise MisuseError(f"{above.label} is in an experiment: commit through that.")
        match change:
            case Put():
                uploads.upload(self._bucket, key, change.content)
            case Delete():
                if change.must_exist and self._bucket.head(key) is None:
                    raise error_at(errno.ENOENT, f"{self.label}/{change.name}")
                self._bucket.delete(key)
            case Move():
                with self.open(change.name) as source:
                    self._make(Put(change.new_name, source))
                self._bucket.delete(key)
            case _:
                raise MisuseError(f"{self.label} is in no experiment, so it holds only files.")
