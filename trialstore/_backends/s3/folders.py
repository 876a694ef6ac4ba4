"""A bucket's folders, and the way to one from an ``s3://`` address.

An experiment's folders lie in its log, and all others hold ordinary objects. The marker of the root
that an address lies in tells which is which.
"""

from __future__ import annotations

import errno
import io
import json
import re
from abc import abstractmethod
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
    Maintenance,
    Move,
    Put,
    Replaced,
    Stat,
    error_at,
)
from trialstore._backends.s3 import short_lived, transfers
from trialstore._backends.s3.client import Bucket, Object, Refusal
from trialstore._backends.s3.commit import Batch, opened
from trialstore._backends.s3.state import File
from trialstore._backends.s3.transfers import ObjectSource
from trialstore._backends.s3.volume import FOLDER, LogLease, Volume, forget_headers, volume_at
from trialstore._errors import BucketAccessError, CorruptStateError, MisuseError
from trialstore._format import documents
from trialstore._format.header import Source
from trialstore._signals import Protected
from trialstore._units import Duration, parse_duration

T = TypeVar("T")
Parts = tuple[str, ...]

_VERSION = 2
_LOCKS = "log"
# seconds
_LEASE = 30.0
_SHORTEST_LEASE = 1.0
_LONGEST_LEASE = 1e9
_LONGEST_PREFIX = 800  # of a key's 1,024 bytes; a log's own names take the rest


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
    """A folder in a bucket, of either kind.

    Its locks and leases are in the log of the folder that is its first `depth` parts.
    """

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
        self._volume.log.must_look = True

    @abstractmethod
    def _open(self, name: str) -> AbstractContextManager[Source]:
        """As `open`, but a read raises `Replaced` for a file that was deleted too."""

    @contextmanager
    def open(self, name: str) -> Iterator[Source]:
        try:
            with self._open(name) as source:
                yield source
        except Replaced as error:
            if error.filename != f"{self.label}/{name}":
                raise
            raise self.lost_while_reading(name) from None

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
    folder = site.folder(parts)
    folder.refresh()  # the process that sent it may have committed what this one has not read
    return folder


class LogFolder(_BucketFolder):
    """An experiment, or a folder in one. Its files are what the experiment's log adds up to."""

    @property
    def maintenance(self) -> Maintenance:
        return _LogMaintenance(self, self._volume)

    def names(self) -> list[str]:
        found = self._volume.state().find(self._at(""))
        return list(found) if isinstance(found, dict) else []

    def stat(self, name: str = "") -> Stat | None:
        found = self._volume.state().find(path := self._at(name))
        label = f"{self.label}/{name}"
        if isinstance(found, File):
            return Stat(False, found.size, found.size, found.blob or label, found.modified)
        return None if found is None or not (path or found) else Stat(True, 0, 0, label, 0)

    def _open(self, name: str) -> AbstractContextManager[Source]:
        found = self._volume.state().find(self._at(name))
        label = f"{self.label}/{name}"
        if not isinstance(found, File):
            raise error_at(errno.ENOENT if found is None else errno.EISDIR, label)
        return opened(self._volume, found, label)

    def read_log(self, name: str, offset: int) -> bytes | None:
        found = self._volume.state().find(self._at(name))
        if not isinstance(found, File):
            return None if offset else b""
        if offset > found.size:
            return None
        return found.after(offset) if found.blob is None else self.read(name)[offset:]

    def _batch(self, fences: Sequence[Fence]) -> Batch:
        return Batch(self._volume, self._inner, self.label, self.site.lease, fences)

    def commit(self, changes: Sequence[Change], *fences: Fence, lock: str | None = None) -> None:
        with Protected():
            self._batch(fences).commit(changes, lock, None)

    def commit_then(
        self, changes: Sequence[Change], fence: Fence, then: Callable[[], object]
    ) -> None:
        with Protected():
            self._batch([fence]).commit(changes, None, then)

    def append_later(self, name: str, data: bytes) -> bool:
        return self._volume.append_later(self._at(name), data)

    def transact(self, name: str, body: Callable[[Fence], T]) -> T:
        return self._volume.under(self._at(name), self.site.lease, body)


class _LogMaintenance(Maintenance):
    """Maintenance of an experiment whose backing is its log, where a crash strands blobs."""

    def __init__(self, folder: LogFolder, volume: Volume) -> None:
        super().__init__(folder)
        self._volume = volume
        self._plain = folder.site._replace(root=None).folder(folder.parts)

    def as_addressed(self) -> Folder:
        # A log without files may be that of an ordinary folder's lock.
        return self._folder if self._volume.state().tree else self._plain

    def backing(self) -> list[Stat]:
        if not self._volume.state().tree:
            return []
        # The small files are counted already, and lie in the entries.
        size = max(0, self._volume.log.stored_bytes() - self._volume.state().inline_bytes)
        return [Stat(False, size, size, f"{self._folder.label}/{FOLDER}", 0)]

    def check_backing(self) -> None:
        self._volume.log.check()

    def foreign_files(self) -> list[str]:
        return [f"{self._plain.label}/{name}" for name in self._plain.names()]

    def stranded(self) -> list[tuple[Folder, str, Stat]]:
        volume = self._volume
        found = {o.key.removeprefix(volume.blobs): o for o in volume.bucket.objects(volume.blobs)}
        if not found.keys() - volume.state().blobs.keys():
            return []
        state = volume.log.newest().state  # after the listing, so it has each uploader's lease
        uploading = {grant.token for grant in state.grants.values()}
        folder = self._plain.site.folder(tuple(volume.blobs.split("/")[:-1]))
        return [
            (folder, blob, _stat_of(each))
            for blob, each in found.items()
            if blob not in state.blobs and blob.rpartition(".")[0] not in uploading
        ]


class PlainFolder(_BucketFolder):
    """A folder outside any experiment, in which each file is an object that any tool can read.

    A fence can't be part of a write here. So it is checked after the object that is to be replaced
    has been looked at, and again after the last change.
    """

    def check_root(self) -> None:
        if self.stat(MARKER) is None:
            raise MisuseError(
                f"There is no store at {self.label} for this process. Give every worker the same "
                "bucket and the same endpoint."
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
        """Describe an object, or return None if it is absent or may not even be listed.

        A permission for ``runs/*`` covers neither the key ``runs`` nor a marker above it.
        """
        try:
            return self._bucket.head(key)
        except BucketAccessError:
            first = None
            with suppress(BucketAccessError):
                first = next(self._bucket.objects(key, MaxKeys=1), None)
            if first is not None and first.key == key:
                raise
            return None

    def _open(self, name: str) -> AbstractContextManager[Source]:
        label = f"{self.label}/{name}"
        found = self._bucket.head(self._home + name)
        if found is None:
            raise error_at(errno.ENOENT, label)
        return closing(ObjectSource(self._bucket, found, label, partial(Replaced.at, label)))

    def read_log(self, name: str, offset: int) -> bytes | None:
        data = (self._bucket.get(self._home + name) or (b"", ""))[0]
        return data[offset:] if offset <= len(data) else None

    def commit(self, changes: Sequence[Change], *fences: Fence, lock: str | None = None) -> None:
        with Protected(), self.lock(lock) if lock else nullcontext(Fence()) as own_lock:
            for change in changes:
                self._check(fences, f"{self.label}/{change.name}")
                self._make(change, fences, own_lock)
            # One who took over meanwhile may have read the old file, and would undo our change.
            self._check(fences, self.label)

    def _check(self, fences: Sequence[Fence], what: str) -> None:
        for fence in fences:
            self.refresh()
            fence.check(what)

    def _replace(self, fences: Sequence[Fence], key: str, data: io.BytesIO) -> None:
        """Write an object only over the one that is there now.

        A try that the network delays past its retry then fails, and can't undo a later save.
        """
        while True:
            old = self._object(key)
            self._check(fences, self._bucket.address(key))
            condition = {"IfNoneMatch": "*"} if old is None else {"IfMatch": old.etag}
            try:
                self._bucket.put(key, data, **condition)
                return
            except Refusal as refusal:
                if old is None and refusal.status != 412:
                    raise

    def _expiring(self, fences: Sequence[Fence], key: str) -> AbstractContextManager[None]:
        check = partial(self._check, fences, self._bucket.address(key))
        return short_lived.request(self._bucket.now, check)

    def _delete(self, fences: Sequence[Fence], key: str) -> None:
        with self._expiring(fences, key):
            self._bucket.delete(key)

    def _make(self, change: Change, fences: Sequence[Fence], lock: Fence) -> None:
        """Make one change. A deletion also checks `lock`, or it could remove a later save."""
        key = self._home + change.name
        above = self.child(change.name).parent()
        if isinstance(above, LogFolder):
            raise MisuseError(f"{above.label} is in an experiment: commit through that.")
        match change:
            case Put():
                put_whole = partial(self._replace, fences)
                completing = self._expiring(fences, key)
                transfers.upload(self._bucket, key, change.content, put_whole, completing)
            case Delete():
                if change.must_exist and self._bucket.head(key) is None:
                    raise error_at(errno.ENOENT, f"{self.label}/{change.name}")
                self._delete([*fences, lock], key)
            case Move():
                with self.open(change.name) as source:
                    self._make(Put(change.new_name, source), fences, lock)
                self._delete([*fences, lock], key)
            case _:
                raise MisuseError(f"{self.label} is in no experiment, so it holds only files.")


# From an address to a folder


def _parse(text: str) -> tuple[str, Parts]:
    """Split an address into its bucket and the names of its prefix."""
    rest = text.partition(":/")[2].removeprefix("/")  # a Path has dropped one slash
    bucket, *parts = rest.split("/")
    if "@" in bucket or (":" in bucket and "@" in rest):  # not quoted, as it may hold a secret
        raise MisuseError("An address takes no credentials. Give them as boto3 takes them.")
    if not re.fullmatch(r"[A-Za-z0-9._-]{3,255}", bucket):
        raise MisuseError(
            f"{text!r} names no bucket. Write s3://bucket/prefix, and put a server in "
            "AWS_ENDPOINT_URL."
        )
    if bucket.endswith("--x-s3"):
        raise MisuseError(
            f"{bucket} is a directory bucket, which can't list a log in order. Use a general "
            "purpose bucket."
        )
    if ".." in parts or not rest.isprintable() or len(rest.encode()) > _LONGEST_PREFIX:
        raise MisuseError(
            f"Cannot use {text!r:.200}: a prefix is printable text of at most {_LONGEST_PREFIX} "
            "bytes, without '..'."
        )
    return bucket, tuple(part for part in parts if part not in ("", "."))


def _site(bucket: str, root: Parts | None, lease: float = _LEASE) -> Site:
    return Site(Bucket(bucket, patience=2 * lease), root, lease)


def _key(root: Parts) -> str:
    return "/".join((*root, MARKER))


def _lease_of(bucket: Bucket, root: Parts) -> float | None:
    """Return the lease that a root's marker records, or None if that is no root."""
    found = bucket.get(_key(root))
    if found is None:
        return None
    label = bucket.address(_key(root))
    locks = lease = None
    with suppress(RecursionError, *documents.MALFORMED):
        marker = json.loads(found[0])
        documents.check_version(marker, label, _VERSION)
        locks = marker["locks"]
        lease = float(marker["lease"])
    if locks in ("native", "soft"):
        raise MisuseError(
            f"{bucket.address('/'.join(root))} is a folder's root that was uploaded file by "
            "file. Download it, and bring it to another prefix with trialstore copy."
        )
    if locks != _LOCKS or lease is None or not _SHORTEST_LEASE <= lease <= _LONGEST_LEASE:
        raise CorruptStateError(f"{label} is damaged. Delete it, and it will be made anew.")
    return lease


def folder_at(address: str, may_be_new: bool = False) -> Folder:
    """Return the folder at an address.

    Where an experiment could be and is not, it is a folder of ordinary objects. With `may_be_new`,
    that holds only if there is such an object, or folder, at `address`.
    """
    name, parts = _parse(address)
    site = _site(name, None)
    for depth in range(len(parts), -1, -1):
        try:
            if (lease := _lease_of(site.bucket, parts[:depth])) is not None:
                site = _site(name, parts[:depth], lease)
                break
        except BucketAccessError as error:
            # A permission may be for one prefix alone. If not for this, its first use says so.
            if error.errno != errno.EACCES:
                raise
    forget_headers()
    folder = site.folder(parts)
    folder.refresh()
    found = folder.maintenance.as_addressed()
    return folder if may_be_new and found is not folder and found.stat() is None else found


def open_root(address: str, locks: str | None, lease: Duration | None) -> Folder:
    """Open a root. Before one is made, its server's conditional writes are tried."""
    if locks not in (None, "soft"):
        raise MisuseError(f"A bucket's locks are always soft, so leave out locks={locks!r}.")
    seconds = None if lease is None else parse_duration(lease)
    if seconds is not None and not _SHORTEST_LEASE <= seconds <= _LONGEST_LEASE:
        raise MisuseError("In a bucket, lease must be at least 1 second and at most 1e9.")
    name, root = _parse(address)
    bucket = _site(name, root).bucket
    recorded = _lease_of(bucket, root)
    marker = documents.to_bytes({"format": _VERSION, "locks": _LOCKS, "lease": seconds or _LEASE})
    if recorded is None:
        probe = "/".join((*root, f"{FOLDER}-probe"))
        bucket.check_writes(probe)
        bucket.race_writes(probe)
        recorded = seconds or _LEASE
        if bucket.create(_key(root), marker) is None:
            recorded = _lease_of(bucket, root) or recorded
    if seconds not in (None, recorded):
        bucket.put(_key(root), marker)  # each token says its own lease, so workers may differ
    return _site(name, root, seconds or recorded).folder(root)
