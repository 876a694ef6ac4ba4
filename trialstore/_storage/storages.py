"""The storages that keep states: one implementation, over a folder on disk or in memory."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from datetime import datetime, timezone
from functools import partial
from typing import TYPE_CHECKING, Any

from trialstore._backends import shared
from trialstore._backends.addresses import absolute, folder_and_name, folder_at, in_bucket
from trialstore._backends.base import Change, Delete, Fence, Folder, Move, Put
from trialstore._backends.memory import MemoryFolder
from trialstore._backends.posix import atomic
from trialstore._checks import OURS, Bytes, as_bytes, is_name
from trialstore._errors import CorruptStateError, FormatVersionError, StateNotFoundError
from trialstore._format.container import Snapshot
from trialstore._signals import Protected
from trialstore._storage import background, states
from trialstore._storage.base import BaseStorage, Callback, Name, bind_callback, file_name
from trialstore._storage.meta import FILE as META_FILE
from trialstore._storage.meta import FileMetaStorage, InMemoryMetaStorage
from trialstore._units import Duration, parse_duration

if TYPE_CHECKING:
    from trialstore._format.devices import Device

# Expiry checks a state's age and deletes it under this lock, so it can't take a newer save.
_LOCK = f"{OURS}-states.lock"
_MIB = 1024 * 1024


def load_onto(
    device: Device | None, folder: Folder, file: str, *, allow_pickle: bool, foreign: bool
) -> Any:
    from trialstore._format import devices

    target = None if device is None else devices.check_device(device)
    try:
        state, info, *_ = states.load(folder, file, allow_pickle=allow_pickle, foreign=foreign)
    except CorruptStateError as error:
        raise CorruptStateError(f"{error} Restore it from a copy, or load another.") from error
    return state if target is None else devices.move(state, target, info.get("cpu", ()))


class FolderStorage(BaseStorage):
    def __init__(self, folder: Folder, allow_pickle: bool, ttl: Duration | None = None) -> None:
        self._allow_pickle = allow_pickle
        self._ttl = None if ttl is None else parse_duration(ttl)
        self._use(folder)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._folder.label}>"

    def _use(self, folder: Folder) -> None:
        self._folder = folder
        self._writer: background.Writer | None = None
        self._next_expiry = 0.0
        self._expire()

    @property
    def _fences(self) -> tuple[Fence, ...]:
        return ()

    def _is_checkpoint(self, file: str) -> bool:
        """Whether the entry is a checkpoint: this may be a trial's folder, opened on its own."""
        with suppress(CorruptStateError, FileNotFoundError):
            if states.step_of(file) is not None:
                return "step" in states.describe(self._folder, file).info
        return False

    def _target(self, name: Name) -> str:
        return file_name(name)

    def _expire(self) -> None:
        if self._ttl is not None and time.time() >= self._next_expiry:
            # No state can expire before the oldest does, so most calls need not look.
            self._next_expiry = self._collect(self._ttl)[1] + self._ttl

    def _current(self) -> Folder:
        background.wait_for(self._folder)
        self._expire()
        return self._folder

    @contextmanager
    def _finding(self, name: Name) -> Iterator[str]:
        file = file_name(name)
        folder = self._current()
        try:
            yield file
        except FileNotFoundError as error:
            raise StateNotFoundError(f"There is no state {name!r} in {folder.label}.") from error

    def _files(self) -> list[str]:
        return sorted(
            name
            for name in self._folder.names()
            if name.endswith(states.SUFFIX)
            and is_name(name.removesuffix(states.SUFFIX))
            and self._is_file(name)
        )

    def _is_file(self, file: str) -> bool:
        return (status := self._folder.stat(file)) is not None and not status.is_folder

    def _publish(self, folder: Folder, file: str, content: bytes | Snapshot) -> None:
        folder.commit([Put(file, content)], *self._fences, lock=_LOCK)

    def _encode(self, state: Any) -> Snapshot:
        from trialstore._format.encode import encode

        return encode(state, allow_pickle=self._allow_pickle)

    def save(self, name: Name, state: Any) -> bool:
        file = self._target(name)
        with Protected():
            self._publish(self._current(), file, self._encode(state))
        return True

    def save_async(self, name: Name, state: Any, callback: Callback | None = None) -> Future[bool]:
        folder = self._folder
        file = self._target(name)
        done = bind_callback(callback, name)
        with Protected():
            self._expire()
            self._writer = self._writer or background.Writer(folder.label)
            write = partial(self._publish, folder, file)
            return self._writer.submit(folder, self._encode(state), write, done)

    def _may_be_foreign(self, file: str) -> bool:
        return True

    def _is_dropped_in(self, name: str) -> bool:
        """Whether `name` is a file that someone put here with its own extension: "model.pt"."""
        is_ours = name.endswith(states.SUFFIX) or name == META_FILE
        return "." in name and not is_ours and self._is_file(name)

    def load(self, name: Name, device: Device | None = None) -> Any:
        with self._finding(name) as file:
            foreign = self._may_be_foreign(file)
            if not self._is_file(file) and self._is_dropped_in(str(name)):
                file = str(name)
            folder = self._folder
            allow_pickle = self._allow_pickle
            return folder.read_consistently(
                _LOCK,
                lambda: load_onto(device, folder, file, allow_pickle=allow_pickle, foreign=foreign),
            )

    def exists(self, name: Name) -> bool:
        file = file_name(name)
        self._current()
        return self._is_file(file)

    def names(self) -> list[str]:
        self._current()
        return sorted(file.removesuffix(states.SUFFIX) for file in self._files())

    def remove(self, name: Name) -> bool:
        delete = Delete(file_name(name), must_exist=True, durable=True)
        try:
            self._current().commit([delete], *self._fences)
        except FileNotFoundError:
            return False
        return True

    def _has_shared_files(self, file: str) -> bool:
        return bool(shared.names_in(self._folder.child(shared.folder_name(file))))

    def rename(self, old: Name, new: Name) -> None:
        target = self._target(new)
        with self._finding(old) as file, Protected():
            if not self._is_file(file):
                raise FileNotFoundError(file)
            if file == target:
                return
            changes: list[Change] = [Move(file, target)]
            if self._has_shared_files(file):  # they go by their state's name
                whole = states.whole_copy(self._folder, file)
                changes = [Put(target, whole), Delete(file, durable=True)]
            self._folder.commit(changes, *self._fences, lock=_LOCK)

    def copyfile(self, source: Name, target: Name) -> None:
        copy = self._target(target)
        with self._finding(source) as file:
            content = states.whole_copy(self._folder, file)
        self._publish(self._folder, copy, content)

    def last_save(self, name: Name | None = None) -> datetime | None:
        folder = self._current()
        found = self._files() if name is None else [file_name(name)]
        times = [saved for file in found if (saved := states.saved_at(folder, file)) is not None]
        return datetime.fromtimestamp(max(times), timezone.utc) if times else None

    def write(self, name: Name, data: str | Bytes) -> None:
        self._publish(self._current(), self._target(name), as_bytes(data))

    def _read_bytes(self, name: Name) -> bytes:
        with self._finding(name) as file:
            if self._has_shared_files(file):
                from trialstore._format.container import to_bytes

                content = states.whole_copy(self._folder, file)
                return bytes(to_bytes(content)) if isinstance(content, Snapshot) else content
            return self._folder.read_consistently(_LOCK, lambda: self._folder.read(file))

    def show_memory_usage(self) -> dict[str, float]:
        folder = self._current()
        found = self._files()
        stats = [folder.stat(file) for file in found]
        for beside in (folder.child(shared.folder_name(file)) for file in found):
            stats += [beside.stat(name) for name in shared.names_in(beside)]
        size = sum({stat.blob: stat.size for stat in stats if stat}.values()) / _MIB
        if folder.in_memory:
            return {"in_memory": size, "count": len(found)}
        return {"on_disk": size, "on_disk_file_count": len(found)}

    def garbage_collect(self, gc_time: Duration) -> int:
        age = parse_duration(gc_time)
        background.wait_for(self._folder)
        return self._collect(age)[0]

    def _collect(self, age: float) -> tuple[int, float]:
        """The bytes freed, and when the oldest state that stays was saved."""
        folder = self._folder
        freed = 0
        oldest = time.time()
        cutoff = oldest - age
        for file in self._files():
            with suppress(FormatVersionError):  # not ours to judge
                saved = states.saved_at(folder, file)
                if saved is None or self._is_checkpoint(file):
                    continue
                if saved > cutoff:
                    oldest = min(oldest, saved)
                    continue
                with Protected():
                    freed += folder.transact(_LOCK, partial(self._expire_one, file, saved))
        for name in filter(folder.maintenance.is_litter, folder.names()):
            if status := folder.stat(name):
                folder.commit([Delete(name)])
                freed += status.size
        return freed, oldest

    def _expire_one(self, file: str, saved: float, lock: Fence) -> int:
        status = self._folder.stat(file)
        if status and states.saved_at(self._folder, file) == saved:
            with suppress(FileNotFoundError):
                self._folder.commit([Delete(file, must_exist=True)], *self._fences, lock)
                return status.size
        return 0


class FileStateStorage(FolderStorage):
    """States as ``<folder>/<name>.state``, which any number of processes may share.

    Args:
        folder: A path or an ``s3://`` address. It is made at the first save.
        allow_pickle: Whether to save and load values that are not plain data. Loading one can run
            any code.
        ttl: States older than this expire as the storage is used.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        allow_pickle: bool = False,
        ttl: Duration | None = None,
    ) -> None:
        super().__init__(folder_at(folder), allow_pickle, ttl)
        self.meta = FileMetaStorage(self._folder.label)

    def set_base(self, folder: str | os.PathLike[str]) -> None:
        self._use(folder_at(folder))
        self.meta = FileMetaStorage(self._folder.label)


class InMemoryStorage(FolderStorage):
    """States in this process's memory: as copies of their tensors, or as a file's bytes.

    Args:
        format: "dict" for copies of the tensors, or "bytes" for a ``.state`` file's bytes.
        allow_pickle: As for `FileStateStorage`.
        ttl: As for `FileStateStorage`.
    """

    def __init__(
        self, format: str = "dict", *, allow_pickle: bool = False, ttl: Duration | None = None
    ) -> None:
        self._bases = MemoryFolder.new(format)
        super().__init__(self._bases.child("."), allow_pickle, ttl)
        self.meta = InMemoryMetaStorage()
        self._metas = {".": self.meta}

    def set_base(self, folder: str | os.PathLike[str]) -> None:
        base = os.path.normpath(folder)
        self._use(self._bases.child(base))
        self.meta = self._metas.setdefault(base, InMemoryMetaStorage())


def save(state: Any, path: str | os.PathLike[str], *, allow_pickle: bool = False) -> None:
    """Write `state` to one file: all of it, durably, or not at all.

    Args:
        state: Tensors, arrays, numbers, strings and the like, in any nesting of containers.
        path: The file, or an ``s3://`` address. Its folder is made if need be.
        allow_pickle: Whether to pickle the values that are not plain data.

    Raises:
        UnsupportedStateError: A value could not be loaded again. The message has its key path.
    """
    from trialstore._format import container, encode

    folder, file = folder_and_name(path)
    with Protected():
        snapshot = encode.encode(state, allow_pickle=allow_pickle)
        background.wait_for(folder)
        if in_bucket(path):
            folder.commit([Put(file, snapshot)])
            return
        with atomic.replacing(absolute(path)) as fd:
            container.write(snapshot, atomic.sink(fd))


def load(
    path: str | os.PathLike[str], device: Device | None = None, *, allow_pickle: bool = False
) -> Any:
    """Read a file of trialstore, torch.save or safetensors, whatever its extension.

    Args:
        path: The file, or an ``s3://`` address.
        device: Where to put the tensors. By default, on the CPU.
        allow_pickle: Whether to load pickled values, which can run any code.

    Raises:
        StateNotFoundError: There is no such file.
        CorruptStateError: It is damaged, or of none of these formats.
        UnsupportedStateError: It holds a pickled value, and `allow_pickle` is False.
    """
    folder, file = folder_and_name(path)
    background.wait_for(folder)
    try:
        return folder.read_consistently(
            _LOCK, lambda: load_onto(device, folder, file, allow_pickle=allow_pickle, foreign=True)
        )
    except FileNotFoundError as error:
        raise StateNotFoundError(error.errno, error.strerror, os.fspath(path)) from None
