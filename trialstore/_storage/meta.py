"""A JSON dict in a folder. Each change is one locked transaction; reading takes no lock."""

from __future__ import annotations

import json
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from trialstore._backends.base import Folder
from trialstore._backends.memory import MemoryFolder
from trialstore._backends.posix.folder import DiskFolder, absolute
from trialstore._checks import OURS
from trialstore._errors import (
    CorruptStateError,
    FormatVersionError,
    MisuseError,
    UnsupportedStateError,
)
from trialstore._format.header import MAX_DEPTH, VERSION
from trialstore._signals import Protected

FILE = "meta.json"
LOCK = f"{OURS}-meta.lock"

_editing: set[tuple[int, int, str]] = set()


def read_json(folder: Folder, name: str = FILE, lock: str = LOCK) -> dict[str, Any] | None:
    """None if the file is missing."""
    try:
        return folder.read_steadily(lock, lambda: _parse(folder, name))
    except FileNotFoundError:
        return None


def _parse(folder: Folder, name: str) -> dict[str, Any]:
    raw = folder.read(name)
    try:
        data = json.loads(raw)
    except (ValueError, RecursionError) as error:
        raise CorruptStateError(f"{folder.label}/{name} is damaged: {error}.") from error
    if not isinstance(data, dict):
        raise CorruptStateError(f"{folder.label}/{name} is damaged: it is not a JSON object.")
    return data


def check_version(fields: dict[str, Any], label: str) -> None:
    version = fields.get("format")
    if type(version) is not int:
        raise CorruptStateError(f"{label} is damaged: it has no format version.")
    if version > VERSION:
        raise FormatVersionError(
            f"{label} has format version {version}, and this trialstore reads up to version "
            f"{VERSION}. Upgrade trialstore."
        )


def write_json(folder: Folder, name: str, data: Mapping[str, Any], via: Folder | None) -> None:
    with Protected():
        folder.write(name, json.dumps(data).encode() + b"\n", via)


def plain_json(value: Any, path: tuple[Any, ...] = ()) -> Any:
    """`value` as JSON will give it back, or an error by its key path."""
    why = f"{type(value).__name__} is not JSON"
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if len(path) >= MAX_DEPTH:
        path, why = path[:4], f"it contains itself, or is nested more than {MAX_DEPTH} levels deep"
    elif isinstance(value, list | tuple):
        return [plain_json(item, (*path, index)) for index, item in enumerate(value)]
    elif isinstance(value, Mapping):
        odd = [key for key in value if not isinstance(key, str)]
        if not odd:
            return {key: plain_json(item, (*path, key)) for key, item in value.items()}
        why = f"JSON would turn its key {odd[0]!r} into a string. Use string keys"
    elif getattr(value, "shape", None) == () and type(value.item()) is not type(value):
        return plain_json(value.item(), path)  # a NumPy or torch scalar
    raise UnsupportedStateError(f"Cannot save meta{''.join(f'[{k!r}]' for k in path)}: {why}.")


class BaseMetaStorage(ABC):
    @abstractmethod
    def load(self) -> dict[str, Any]:
        """The caller's own copy; empty if nothing was saved."""

    @abstractmethod
    def edit(self) -> AbstractContextManager[dict[str, Any]]:
        """Change the dict in a ``with`` block, under a lock. An exception changes nothing."""

    def save(self, mapping: Mapping[str, Any]) -> None:
        """Merge `mapping`'s top-level keys into the dict."""
        if not isinstance(mapping, Mapping):
            raise MisuseError(f"meta.save takes a mapping, not {type(mapping).__name__}.")
        with self.edit() as data:
            data.update(mapping)


class NoMetaStorage(BaseMetaStorage):
    def load(self) -> dict[str, Any]:
        return {}

    def edit(self) -> AbstractContextManager[dict[str, Any]]:
        return nullcontext({})


@contextmanager
def transaction(folder: Folder) -> Iterator[Folder | None]:
    """Hold the folder's metadata lock, and yield the `via` to write with."""
    key = os.getpid(), threading.get_ident(), folder.label
    if key in _editing:
        raise MisuseError(
            f"{folder.label}/{FILE} is being edited by this thread, which would undo this change. "
            "Make it after the meta.edit() block, or in the block's dict."
        )
    with folder.lock(LOCK) as via:
        try:
            _editing.add(key)
            yield via
        finally:
            _editing.discard(key)


class FolderMetaStorage(BaseMetaStorage):
    def __init__(self, folder: Folder) -> None:
        self._folder = folder

    def load(self) -> dict[str, Any]:
        return read_json(self._folder) or {}

    @contextmanager
    def edit(self) -> Iterator[dict[str, Any]]:
        with transaction(self._folder) as via:
            data = self.load()
            yield data
            write_json(self._folder, FILE, plain_json(data), via)


class FileMetaStorage(FolderMetaStorage):
    """A JSON dict in ``<folder>/meta.json``, which any number of processes may edit."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        super().__init__(DiskFolder(absolute(folder)))


class InMemoryMetaStorage(FolderMetaStorage):
    """A JSON dict in this process's memory."""

    def __init__(self) -> None:
        super().__init__(MemoryFolder.new())
