"""Commit a batch of changes: upload its blobs, and then name them in one entry.

A blob's key starts with the token of a lease that fences that entry, and is never used again. So a
blob that has no name once its lease has ended will never have one, and a late delete harms nothing.
"""

from __future__ import annotations

import errno
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial

from trialstore._backends import shared
from trialstore._backends.base import (
    Append,
    Change,
    Content,
    Delete,
    Fence,
    Move,
    NewFolder,
    Put,
    Replaced,
    error_at,
)
from trialstore._backends.s3 import transfers
from trialstore._backends.s3.client import Object
from trialstore._backends.s3.state import File, text_of
from trialstore._backends.s3.transfers import ObjectSource
from trialstore._backends.s3.volume import Busy, LogLease, Volume
from trialstore._checks import OURS
from trialstore._errors import CorruptStateError, warn
from trialstore._format import blocks, container, documents, header
from trialstore._format.container import Snapshot
from trialstore._format.header import BytesSource, Source, read_bytes, read_header

_LARGEST_INLINE = 4 << 10  # every process reads the whole log, and it is kept for ever
_ALWAYS_INLINE = re.compile(  # these are read all the time
    rf"(^|/)(meta\.json|steps\.history/[^/]+|{re.escape(OURS)}/(deleted/)?[^/]+)$"
)
_NEVER_INLINE = (".state", ".safetensors", ".state.damaged")
_MOST_STARTS = 256


@contextmanager
def opened(volume: Volume, file: File, label: str) -> Iterator[Source]:
    """Open a file. A read raises `Replaced` if its blob has lost its last name meanwhile."""

    def gone() -> Exception:
        if file.blob not in volume.log.newest().state.blobs:
            return Replaced.at(label)
        return CorruptStateError(
            f"{label} is damaged: its object, {volume.blobs}{file.blob}, is missing. If a "
            "lifecycle rule expires objects under that prefix, remove the rule."
        )

    if file.blob is None:
        yield BytesSource(label, file.after(0))
        return
    found = Object(volume.blobs + file.blob, file.size)
    known = volume.starts.get(file.blob, b"")
    with closing(ObjectSource(volume.bucket, found, label, gone, known)) as source:
        yield source
        _remember(volume, file.blob, source.start)


def _remember(volume: Volume, blob: str, start: bytes) -> None:
    """Remember a state's header. Its data is always read from the bucket, and checked."""
    size = 8 + int.from_bytes(start[:8], "little")
    if size <= min(len(start), transfers.START):
        volume.starts[blob] = start[:size]
        for oldest in list(volume.starts)[:-_MOST_STARTS]:
            volume.starts.pop(oldest, None)


class _Vanished(BaseException):
    """A shared blob lost its last name between our look and our entry."""


class Batch:
    """One commit to an experiment: first its uploads, and then the steps of its transaction.

    `folder` is a path in the volume, with its last slash, and `label` is its address.
    """

    def __init__(
        self, volume: Volume, folder: str, label: str, seconds: float, fences: Sequence[Fence]
    ) -> None:
        self._volume = volume
        self._folder = folder
        self._label = label
        self._seconds = seconds
        self._fences = [*fences, *volume.held_locks()]
        self._cleanup = ExitStack()
        self._uploaded: dict[str, File] = {}  # by blob
        self._own_lease: LogLease | None = None

    def commit(
        self, changes: Sequence[Change], lock: str | None, then: Callable[[], object] | None
    ) -> None:
        volume = self._volume
        unsure = self._volume.log.unsure
        with self._cleanup:
            try:
                while True:
                    try:
                        return self._land(self._prepare(changes), lock, then)
                    except _Vanished:
                        volume.log.newest()
            except BaseException:
                if volume.log.unsure != unsure:
                    self._uploaded.clear()  # the entry may be there, or may yet land
                raise
            finally:
                unnamed = self._uploaded.keys() - volume.log.head.state.blobs.keys()
                volume.discard([volume.blobs + blob for blob in unnamed])

    def _land(
        self, steps: list[Callable[[], None]], lock: str | None, then: Callable[[], object] | None
    ) -> None:
        def body(then: Callable[[], object] | None) -> None:
            if lock is not None:
                self._volume.require(self._folder + lock)
            for step in steps:
                step()
            if then is not None:
                then()
            if self._own_lease is not None:
                self._volume.end(self._own_lease.path, self._own_lease.token)

        try:
            self._volume.transact(partial(body, then), waits=then is None)
        except Busy:
            if then is None:
                raise
            # The save must not wait for a lock that only what follows it needs.
            self._volume.transact(partial(body, None))
            then()

    # Before the transaction

    def _prepare(self, changes: Sequence[Change]) -> list[Callable[[], None]]:
        """Upload what `changes` need, and return the steps that make them."""
        steps: list[Callable[[], None]] = []
        for change in changes:
            steps.append(partial(self._check_fences, change.name))
            match change:
                case Put(content=Snapshot() as snapshot) if change.unchanging:
                    steps += self._put_sharing(change, snapshot)
                case Put():
                    steps.append(self._put(change.name, change.content))
                case Append():
                    steps.append(partial(self._append, change))
                case Delete():
                    steps.append(partial(self._delete, change))
                case Move():
                    steps.append(partial(self._move, change))
                case NewFolder():
                    files = [self._put(f"{change.name}/{n}", c) for n, c in change.files.items()]
                    steps += [partial(self._make_folder, change), *files]
        return steps

    def _put(self, name: str, content: Content) -> Callable[[], None]:
        if not isinstance(content, Snapshot) and not name.endswith(_NEVER_INLINE):
            source = (
                BytesSource(name, content) if isinstance(content, bytes | bytearray) else content
            )
            if source.size <= _LARGEST_INLINE or _ALWAYS_INLINE.search(self._folder + name):
                data = bytes(read_bytes(source, 0, source.size))
                return partial(self._name, name, File(len(data), 0, (data,)))
        is_copy = not isinstance(content, Snapshot)
        pooled = self._pooled(shared.name_at(self._folder + name) if is_copy else None)
        return partial(self._name, name, pooled or self._upload(content)[0])

    def _lease(self) -> LogLease:
        """Return a lease that fences this commit, to upload under. Open one if need be."""
        self._volume.refuse_a_transaction()
        for fence in self._fences:
            if isinstance(fence, LogLease) and fence.volume is self._volume:
                return fence
        lease = self._volume.lease(f"{OURS}/leases", self._seconds)
        self._own_lease = self._cleanup.enter_context(closing(lease))
        self._fences.append(lease)
        return lease

    def _upload(self, content: Content) -> tuple[File, bytes]:
        volume = self._volume
        blob = f"{self._lease().token}.{os.urandom(8).hex()}"
        size, head = transfers.upload(volume.bucket, volume.blobs + blob, content)
        self._uploaded[blob] = file = File(size, 0, blob=blob)
        _remember(volume, blob, head)
        return file, head

    def _pooled(self, name: str | None) -> File | None:
        """Return the experiment's sound blob of a shared file. Each process checks it once."""
        volume = self._volume
        file = None if name is None else volume.state().pool.get(name)
        if file is None:
            return None
        if file.blob not in volume.sound:
            try:
                with opened(volume, file, f"The shared file {name}") as source:
                    about = read_header(source)
                    if shared.file_name(about.checksum) != name:
                        return None
                    blocks.read_data(source, about)
            except Replaced:
                return None
            except CorruptStateError as error:
                warn(f"{error} It is written anew; older checkpoints that use it stay damaged.")
                return None
            volume.sound.add(str(file.blob))
        return file

    def _put_sharing(self, put: Put, snapshot: Snapshot) -> list[Callable[[], None]]:
        """Upload the shared tensors that the experiment lacks, and then the rest of the state."""
        plan = shared.SharingPlan(snapshot, put.unchanging)
        pool = self._volume.state().pool
        new = [checksum for checksum in plan.pieces if shared.file_name(checksum) not in pool]
        if new:
            # Workers that start together would each upload the same backbone.
            turn = self._volume.turn(f"{OURS}/{shared.POOL}/{min(new)}.lock", self._seconds)
            self._cleanup.enter_context(turn)
        found = {checksum: self._pooled(shared.file_name(checksum)) for checksum in plan.pieces}
        self._lease()
        files: dict[str, File] = {}

        def provide(checksum: str) -> str:
            file = found[checksum]
            if file is None:
                file, head = self._upload(container.alone(plan.pieces[checksum]))
                self._volume.sound.add(str(file.blob))
                checksum = header.checksum_of(head)
            files[checksum] = file
            return checksum

        rest = plan.carry_out(provide)
        is_part = shared.name_at(put.name) is not None
        beside = put.name.rpartition("/")[0] if is_part else shared.folder_name(put.name)
        rest = replace(rest, shared_folder=beside.rpartition("/")[2])
        links = [
            partial(self._name, f"{beside}/{shared.file_name(checksum)}", file)
            for checksum, file in sorted(files.items())
        ]
        return [*links, self._put(put.name, rest)]

    # In the transaction

    def _error(self, number: int, name: str) -> OSError:
        return error_at(number, f"{self._label}/{name}")

    def _check_fences(self, name: str) -> None:
        for fence in self._fences:
            fence.check(f"{self._label}/{name}")

    def _file(self, name: str) -> File:
        found = self._volume.state().find(self._folder + name)
        if not isinstance(found, File):
            raise self._error(errno.ENOENT, name)
        return found

    def _name(self, name: str, file: File) -> None:
        """Put `file` under `name`."""
        volume = self._volume
        path = self._folder + name
        state = volume.state()
        above = path
        if file.blob and file.blob not in self._uploaded and not volume.had_blob(file.blob):
            raise _Vanished
        if isinstance(state.find(path), dict):
            raise self._error(errno.EISDIR, name)
        while above := above.rpartition("/")[0]:
            if isinstance(state.find(above), File):
                raise self._error(errno.ENOTDIR, name)
        volume.add(file._replace(modified=volume.now()).op(path))

    def _append(self, append: Append) -> None:
        volume = self._volume
        path = self._folder + append.name
        folder = volume.state().find(path.rpartition("/")[0])
        if "/" in append.name and not isinstance(folder, dict):
            raise self._error(errno.ENOENT, append.name)  # a note must not bring a lease back
        file = volume.state().find(path)
        if isinstance(file, File) and file.blob is not None:
            with opened(volume, file, f"{self._label}/{append.name}") as source:
                volume.add(["put", path, volume.now(), text_of(read_bytes(source, 0, file.size))])
            file = volume.state().find(path)
        if isinstance(file, File) and append.end is not None:
            rest = file.after(min(append.end, file.size))
            if rest and not documents.whole_lines(rest):  # it was torn when it came from a disk
                volume.add(["put", path, volume.now(), text_of(file.after(0)[: append.end])])
        volume.add(["append", path, volume.now(), text_of(append.data)])

    def _delete(self, delete: Delete) -> None:
        path = self._folder + delete.name
        paths = [path, shared.folder_name(path)] if path.endswith(shared.STATE_SUFFIX) else [path]
        found = [each for each in paths if self._volume.state().find(each) is not None]
        self._volume.add(*(["delete", each] for each in found))
        if delete.must_exist and path not in found:
            raise self._error(errno.ENOENT, delete.name)

    def _move(self, move: Move) -> None:
        self._name(move.new_name, self._file(move.name))
        self._volume.add(["delete", self._folder + move.name])

    def _make_folder(self, new: NewFolder) -> None:
        if self._volume.state().find(self._folder + new.name):
            raise self._error(errno.EEXIST, new.name)
        copies = {name: self._file(source) for name, source in new.copies.items()}
        self._volume.add(*(f.op(f"{self._folder}{new.name}/{n}") for n, f in copies.items()))
