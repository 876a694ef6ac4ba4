"""The storages that keep states: one implementation, over a folder on disk or in memory."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from datetime import datetime, timezone
from functools import partial
from typing import TYPE_CHECKING, Any

from trialstore._backends import shared
from trialstore._backends.addresses import absolute, folder_and_name, folder_at, in_bucket
from trialstore._backends.base import Change, Delete, Fence, Folder, Move, Put
from trialstore._backends.memory import MemoryFolder
from trialstore._backends.posix import atomic
from trialstore._checks import Bytes, as_bytes, is_name
from trialstore._errors import CorruptStateError, StateNotFoundError
from trialstore._format.container import Snapshot
from trialstore._signals import Protected
from trialstore._storage import advice, background, expiry, states
from trialstore._storage.base import BaseStorage, Callback, Name, bind_callback, file_name
from trialstore._storage.meta import FILE as META_FILE
from trialstore._storage.meta import FileMetaStorage, InMemoryMetaStorage
from trialstore._units import Duration, parse_duration

if TYPE_CHECKING:
    from trialstore._format.devices import Device

_MIB = 1024 * 1024


def load_onto(
    device: Device | None, folder: Folder, file: str, *, allow_pickle: bool, foreign: bool
) -> Any:
    """Load a file onto a device. With `foreign`, it may be one that another tool wrote."""
    from trialstore._format import devices

    target = None if device is None else devices.check_device(device)
    read = partial(states.load, folder, file, allow_pickle=allow_pickle, foreign=foreign)
    try:
        loaded = folder.read_consistently(expiry.LOCK, read)
    except (IsADirectoryError, FileNotFoundError):
        found = folder.stat(file)  # in a bucket, a folder reads as a file that is missing
        if found is not None and found.is_folder:
            raise advice.about_folder(folder.child(file)) from None
        raise
    except CorruptStateError as error:
        if about_index := advice.about_index(folder, file):
            raise about_index from None
        raise CorruptStateError(f"{error} Restore it from a copy, or load another.") from error
    if target is None:
        return loaded.state
    return devices.move(loaded.state, target, loaded.info.get("cpu", ()))


class FolderStorage(BaseStorage):
    """A storage over a folder of any back end, in which each state is ``<name>.state``."""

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

    def _target(self, name: Name) -> str:
        """Return the file for a state that is to be written."""
        return file_name(name)

    def _expire(self) -> None:
        if self._ttl is not None and time.time() >= self._next_expiry:
            # No state can expire before the oldest does, so most calls need not look.
            self._next_expiry = self._collect(self._ttl).oldest + self._ttl

    def _current(self) -> Folder:
        """Return the folder, with every earlier save in it and nothing that has expired."""
        background.catch_up_with(self._folder)
        self._expire()
        return self._folder

    @contextmanager
    def _finding(self, name: Name) -> Iterator[str]:
        """Yield a state's file. If the block finds that missing, say so by the state's name."""
        file = file_name(name)
        folder = self._current()
        try:
            yield file
        except FileNotFoundError as error:
            raise StateNotFoundError(f"There is no state {name!r} in {folder.label}.") from error

    def _files(self) -> list[str]:
        """List the files that are named as states are."""
        return sorted(
            name
            for name, status in self._folder.stats().items()
            if name.endswith(states.SUFFIX)
            and is_name(name.removesuffix(states.SUFFIX))
            and not status.is_folder
        )

    def _is_file(self, file: str) -> bool:
        status = self._folder.stat(file)
        return status is not None and not status.is_folder

    def _publish(self, folder: Folder, file: str, content: bytes | Snapshot) -> None:
        receipt = [] if isinstance(content, Snapshot) else expiry.new_receipt(folder, file, content)
        folder.commit([*receipt, Put(file, content)], *self._fences, lock=expiry.LOCK)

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
            return load_onto(
                device, self._folder, file, allow_pickle=self._allow_pickle, foreign=foreign
            )

    def exists(self, name: Name) -> bool:
        file = file_name(name)
        self._current()
        return self._is_file(file)

    def names(self) -> list[str]:
        self._current()
        return sorted(file.removesuffix(states.SUFFIX) for file in self._files())

    def remove(self, name: Name) -> bool:
        file = file_name(name)
        folder = self._current()
        delete = Delete(file, must_exist=True, durable=True)
        try:
            folder.commit([delete, *expiry.deleted_receipt(folder, file)], *self._fences)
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
            changes += expiry.moved_receipt(self._folder, file, target)
            if self._has_shared_files(file):  # they go by their state's name
                whole = states.whole_copy(self._folder, file)
                changes = [Put(target, whole), Delete(file, durable=True)]
            self._folder.commit(changes, *self._fences, lock=expiry.LOCK)

    def copyfile(self, source: Name, target: Name) -> None:
        copy = self._target(target)
        with self._finding(source) as file:
            read = partial(states.whole_copy, self._folder, file)
            content = self._folder.read_consistently(expiry.LOCK, read)
        self._publish(self._folder, copy, content)

    def last_save(self, name: Name | None = None) -> datetime | None:
        folder = self._current()
        found = self._files() if name is None else [file_name(name)]
        looks = (partial(states.saved_at, folder, file) for file in found)
        found_times = [folder.read_consistently(expiry.LOCK, look) for look in looks]
        times = [saved for saved in found_times if saved is not None]
        return datetime.fromtimestamp(max(times), timezone.utc) if times else None

    def write(self, name: Name, data: str | Bytes) -> None:
        self._publish(self._current(), self._target(name), as_bytes(data))

    def _read_bytes(self, name: Name) -> bytes:
        with self._finding(name) as file:
            if self._has_shared_files(file):
                from trialstore._format.container import to_bytes

                content = states.whole_copy(self._folder, file)
                return bytes(to_bytes(content)) if isinstance(content, Snapshot) else content
            return self._folder.read_consistently(expiry.LOCK, partial(self._folder.read, file))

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
        background.catch_up_with(self._folder)
        return self._collect(age).freed

    def _collect(self, age: float) -> expiry.Expired:
        return expiry.expire(self._folder, self._files(), self._fences, time.time(), age)


class FileStateStorage(FolderStorage):
    """States as ``<folder>/<name>.state``, which any number of processes may share.

    Args:
        folder: A path or an ``s3://`` address. It is made at the first save.
        allow_pickle: Whether to save and load values that are not plain data. Loading one can run
            any code.
        ttl: States older than this expire as the storage is used. Other tools' files stay.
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
        background.catch_up_with(folder)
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
        IsADirectoryError: It is a folder. The message says what to load instead.
        CorruptStateError: It is damaged, or of none of these formats.
        UnsupportedStateError: It holds a pickled value, and `allow_pickle` is False.
    """
    folder, file = folder_and_name(path)
    background.catch_up_with(folder)
    try:
        return load_onto(device, folder, file, allow_pickle=allow_pickle, foreign=True)
    except FileNotFoundError as error:
        raise StateNotFoundError(error.errno, error.strerror, os.fspath(path)) from None
