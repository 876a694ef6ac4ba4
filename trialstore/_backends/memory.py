"""A folder in this process's memory."""

from __future__ import annotations

import errno
import itertools
import os
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NoReturn

from trialstore._backends.base import Folder, Lease, Stat
from trialstore._backends.posix import liveness
from trialstore._errors import MisuseError
from trialstore._format import container, header

_numbers = itertools.count(1)


@dataclass
class _File:
    content: Any  # a frozen Snapshot, or bytes that only a log ever changes
    size: int
    modified: float = field(default_factory=time.time)
    number: int = field(default_factory=lambda: next(_numbers))


class _Volume:
    def __init__(self, format: str) -> None:
        if format not in ("dict", "bytes"):
            raise MisuseError(f"format is 'dict' or 'bytes', not {format!r}.")
        self.keeps_snapshots = format == "dict"
        self.label = f"<memory {next(_numbers)}>"
        self.root: dict[str, Any] = {}
        self.mutex = threading.RLock()
        self.locks: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()

    def __reduce__(self) -> NoReturn:
        raise MisuseError(
            "An in-memory store lives in one process: another would get a copy, and its work "
            "would be lost. Use a store on disk, or n_jobs=1."
        )


class MemoryFolder(Folder):
    path = None

    def __init__(self, volume: _Volume, parts: tuple[str, ...] = ()) -> None:
        self._volume, self._parts = volume, parts
        self.name = parts[-1] if parts else ""
        self.label = "/".join((volume.label, *parts))

    @classmethod
    def new(cls, format: str = "bytes") -> MemoryFolder:
        return cls(_Volume(format))

    def _entries(self, create: bool = False) -> dict[str, Any]:
        entries = self._volume.root
        for part in self._parts:
            entries = entries.setdefault(part, {}) if create else entries.get(part, {})
            if isinstance(entries, _File):
                return {}
        return entries

    def _entry(self, name: str) -> Any:
        if (entry := self._entries().get(name)) is None:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), f"{self.label}/{name}")
        return entry

    def _parent(self) -> MemoryFolder:
        return MemoryFolder(self._volume, self._parts[:-1])

    def child(self, name: str) -> MemoryFolder:
        return MemoryFolder(self._volume, (*self._parts, name))

    def names(self) -> list[str]:
        with self._volume.mutex:
            return list(self._entries())

    def stat(self, name: str = "") -> Stat | None:
        if not name and self._parts:
            return self._parent().stat(self.name)
        entry = self._entries().get(name) if name else self._volume.root
        if isinstance(entry, _File):
            return Stat(False, entry.size, entry.size, (0, entry.number), 1, entry.modified)
        return None if entry is None else Stat(True, 0, 0, (1, id(entry)), 1, 0)

    def open(self, name: str) -> AbstractContextManager[header.Source]:
        content = self._entry(name).content
        if isinstance(content, container.Snapshot):
            content = container.to_bytes(content)
        return nullcontext(header.BytesSource(f"{self.label}/{name}", content))

    def snapshot(self, name: str) -> container.Snapshot | None:
        content = self._entry(name).content
        return content if isinstance(content, container.Snapshot) else None

    def write(
        self,
        name: str,
        content: bytes | container.Snapshot,
        via: Folder | None = None,
        lock: AbstractContextManager[object] | None = None,
    ) -> None:
        if not isinstance(content, container.Snapshot):
            file = _File(content, len(content))
        elif self._volume.keeps_snapshots:
            from trialstore._format import tensors

            size = tensors.room_for(content.pieces) + len(content.tree)
            file = _File(tensors.freeze(content), size + len(header.dumps(content.info)))
        else:
            data = container.to_bytes(content)
            file = _File(data, len(data))
        with lock or nullcontext(), self._volume.mutex:
            self._entries(create=True)[name] = file

    def remove(self, name: str, via: Folder | None = None) -> bool:
        with self._volume.mutex:
            return self._entries().pop(name, None) is not None

    def remove_if_empty(self) -> None:
        with self._volume.mutex:
            if not self._entries():
                self._parent().remove(self.name)

    def sync(self) -> None:
        pass

    def move(self, name: str, target: Folder, new_name: str, via: Folder | None = None) -> None:
        with self._volume.mutex:
            entry = self._entry(name)
            self.remove(name)
            self._same_volume(target)._entries(create=True)[new_name] = entry

    def link(self, name: str, target: Folder) -> None:
        with self._volume.mutex:
            self._same_volume(target)._entries(create=True)[name] = self._entry(name)

    def _same_volume(self, other: Folder) -> MemoryFolder:
        assert isinstance(other, MemoryFolder) and other._volume is self._volume
        return other

    @contextmanager
    def lock(self, name: str, *, keep: bool = False) -> Iterator[None]:
        with self._volume.mutex:
            lock = self._volume.locks.setdefault(f"{self.label}/{name}", threading.RLock())
        with lock:
            yield None

    def lease(self) -> Lease:
        token = liveness.new_token(0)
        with self._volume.mutex:
            self._entries(create=True)[token] = {}
        return Lease(token, self.child(token), lambda: self.revoke(token))

    def is_held(self, token: str) -> bool:
        return token in self._entries()

    def revoke(self, token: str) -> None:
        self.remove(token)

    def read_log(self, name: str, offset: int) -> bytes | None:
        with self._volume.mutex:
            file = self._entries().get(name)
            return bytes(file.content[offset:]) if file else b""

    def append_log(self, name: str, data: bytes, *, end: int | None, durable: bool) -> None:
        with self._volume.mutex:
            file = self._entries(create=True).setdefault(name, _File(bytearray(), 0))
            file.content += data
            file.size = len(file.content)
