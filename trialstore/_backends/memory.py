"""A folder in this process's memory."""

from __future__ import annotations

import errno
import itertools
import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NoReturn

from trialstore._backends import shared, tokens
from trialstore._backends.base import (
    Append,
    Change,
    Content,
    Delete,
    Fence,
    Folder,
    Lease,
    Move,
    NewFolder,
    Put,
    Stat,
    error_at,
)
from trialstore._errors import MisuseError, OwnershipLostError
from trialstore._format import container, header

_numbers = itertools.count(1)


@dataclass
class _MemoryFile:
    """One file. Its `number` tells which names share it."""

    content: Any  # a frozen Snapshot, or bytes that only a log ever changes
    size: int
    modified: float = field(default_factory=time.time)
    number: int = field(default_factory=lambda: next(_numbers))


class _Memory:
    """All the files and locks of one in-memory store. A folder is a dict of its entries."""

    def __init__(self, format: str) -> None:
        if format not in ("dict", "bytes"):
            raise MisuseError(f"format must be 'dict' or 'bytes', not {format!r}.")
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


class _MemoryLease(Lease):
    """A lease in memory, which is held for as long as its folder exists."""

    def __init__(self, folder: Folder, token: str) -> None:
        self._folder = folder
        self.token = token

    def check(self, what: str) -> None:
        if not self._folder.is_held(self.token):
            raise OwnershipLostError(
                f"Cannot change {what}: this process lost its claim. Another run took over, or "
                "the trial was deleted."
            )

    def close(self) -> None:
        self._folder.revoke(self.token)


class MemoryFolder(Folder):
    """A folder of an in-memory store."""

    in_memory = True
    medium = "in memory"

    def __init__(self, memory: _Memory, parts: tuple[str, ...] = ()) -> None:
        self._memory = memory
        self._parts = parts
        self.name = parts[-1] if parts else ""
        self.label = "/".join((memory.label, *parts))

    @classmethod
    def new(cls, format: str = "bytes") -> MemoryFolder:
        """Return the top folder of a new, empty store."""
        return cls(_Memory(format))

    def _entries(self, *below: str, create: bool = False) -> dict[str, Any]:
        """Return the entries of this folder, or of one that lies `below` it."""
        entries = self._memory.root
        for part in (*self._parts, *below):
            entries = entries.setdefault(part, {}) if create else entries.get(part, {})
            if isinstance(entries, _MemoryFile):
                return {}
        return entries

    def _parent_and_name(self, path: str, create: bool = False) -> tuple[dict[str, Any], str]:
        *below, name = path.split("/")
        return self._entries(*below, create=create), name

    def _missing(self, path: str) -> OSError:
        return error_at(errno.ENOENT, f"{self.label}/{path}")

    def _entry(self, path: str) -> Any:
        entries, name = self._parent_and_name(path)
        if name not in entries:
            raise self._missing(path)
        return entries[name]

    def _set(self, path: str, entry: Any) -> None:
        entries, name = self._parent_and_name(path, create=True)
        entries[name] = entry

    def child(self, name: str) -> MemoryFolder:
        return type(self)(self._memory, (*self._parts, name))

    def parent(self) -> MemoryFolder:
        return type(self)(self._memory, self._parts[:-1])

    def names(self) -> list[str]:
        with self._memory.mutex:
            return list(self._entries())

    def stat(self, name: str = "") -> Stat | None:
        if not name and self._parts:
            return self.parent().stat(self.name)
        entry = self._entries().get(name) if name else self._memory.root
        if isinstance(entry, _MemoryFile):
            return Stat(False, entry.size, entry.size, (0, entry.number), entry.modified)
        return None if entry is None else Stat(True, 0, 0, (1, id(entry)), 0)

    def open(self, name: str) -> AbstractContextManager[header.Source]:
        content = self._entry(name).content
        if isinstance(content, container.Snapshot):
            content = container.to_bytes(content)
        return nullcontext(header.BytesSource(f"{self.label}/{name}", content))

    def snapshot(self, name: str) -> container.Snapshot | None:
        content = self._entry(name).content
        return content if isinstance(content, container.Snapshot) else None

    def read_log(self, name: str, offset: int) -> bytes | None:
        with self._memory.mutex:
            file = self._entries().get(name)
            content = b"" if file is None else file.content
            return bytes(content[offset:]) if offset <= len(content) else None

    def commit(self, changes: Sequence[Change], *fences: Fence, lock: str | None = None) -> None:
        for change in changes:
            file = self._file_of(change.content) if isinstance(change, Put) else None
            with self.lock(lock) if lock else nullcontext(), self._memory.mutex:
                for fence in fences:
                    fence.check(f"{self.label}/{change.name}")
                self._make(change, file)

    def _file_of(self, content: Content) -> _MemoryFile:
        if isinstance(content, bytes | bytearray):
            return _MemoryFile(content, len(content))
        if not isinstance(content, container.Snapshot):
            return _MemoryFile(bytes(header.read_bytes(content, 0, content.size)), content.size)
        if not self._memory.keeps_snapshots:
            data = container.to_bytes(content)
            return _MemoryFile(data, len(data))
        from trialstore._format import tensors

        size = tensors.room_for(content.pieces) + len(content.tree)
        return _MemoryFile(tensors.freeze(content), size + len(header.dumps(content.info)))

    def _make(self, change: Change, file: _MemoryFile | None) -> None:
        entries, name = self._parent_and_name(change.name)
        match change:
            case Put():
                self._set(change.name, file)
            case Append():
                if folder := change.name.rpartition("/")[0]:
                    self._entry(folder)  # a note must not bring a revoked lease back
                entries, _ = self._parent_and_name(change.name, create=True)
                log = entries.setdefault(name, _MemoryFile(bytearray(), 0))
                if not isinstance(log.content, bytearray):  # it was put whole
                    log.content = bytearray(log.content)
                log.content[log.size if change.end is None else change.end :] = change.data
                log.size = len(log.content)
            case Delete():
                if name.endswith(shared.STATE_SUFFIX):
                    entries.pop(shared.folder_name(name), None)
                if entries.pop(name, None) is None and change.must_exist:
                    raise self._missing(change.name)
            case Move():
                self._set(change.new_name, self._entry(change.name))
                del entries[name]
            case NewFolder():
                if entries.get(name):
                    raise FileExistsError(f"{self.label}/{change.name}")
                files = {path: self._entry(source) for path, source in change.copies.items()}
                files |= {path: self._file_of(content) for path, content in change.files.items()}
                for path, entry in files.items():
                    self._set(f"{change.name}/{path}", entry)

    @contextmanager
    def lock(self, name: str) -> Iterator[Fence]:
        with self._memory.mutex:
            lock = self._memory.locks.setdefault(f"{self.label}/{name}", threading.RLock())
        with lock:
            yield Fence()

    def lease(self) -> Lease:
        with self._memory.mutex:
            token = tokens.new_token(0)
            self._set(token, {})
        return _MemoryLease(self, token)

    def fence_of(self, token: str) -> Fence:
        return _MemoryLease(self, token)

    def is_held(self, token: str) -> bool:
        return token in self._entries()

    def revoke(self, token: str) -> None:
        with self._memory.mutex:
            self._entries().pop(token, None)
