"""A JSON dict in a folder. Each change is one locked transaction; reading takes no lock."""

from __future__ import annotations

import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

from trialstore._backends.addresses import folder_at
from trialstore._backends.base import Fence, Folder, Put
from trialstore._backends.memory import MemoryFolder
from trialstore._checks import OURS
from trialstore._errors import CorruptStateError, MisuseError, UnsupportedStateError
from trialstore._format import documents
from trialstore._format.header import MAX_DEPTH

T = TypeVar("T")

FILE = "meta.json"
_LOCK = f"{OURS}-meta.lock"

_editing: set[tuple[int, int, str]] = set()


def read(folder: Folder) -> dict[str, Any]:
    """Read a folder's metadata, which is empty if there is no file."""
    return folder.read_json(FILE, _LOCK) or {}


def plain_json(value: Any, path: tuple[Any, ...] = (), what: str = "meta") -> Any:
    """Return `value` as JSON will give it back, or raise an error that has its key path."""
    why = f"{type(value).__name__} is not JSON"
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if len(path) >= MAX_DEPTH:
        path = path[:4]
        why = f"it contains itself, or is nested more than {MAX_DEPTH} levels deep"
    elif isinstance(value, list | tuple):
        return [plain_json(item, (*path, index), what) for index, item in enumerate(value)]
    elif isinstance(value, Mapping):
        odd = [key for key in value if not isinstance(key, str)]
        if not odd:
            return {key: plain_json(item, (*path, key), what) for key, item in value.items()}
        why = f"JSON would turn its key {odd[0]!r} into a string. Use string keys"
    elif getattr(value, "shape", None) == () and type(value.item()) is not type(value):
        return plain_json(value.item(), path, what)  # a NumPy or torch scalar
    raise UnsupportedStateError(f"Cannot save {what}{''.join(f'[{k!r}]' for k in path)}: {why}.")


class BaseMetaStorage(ABC):
    """A JSON dict, such as a storage's `meta`. Each change is one locked transaction."""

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
    """Metadata that accepts every change and stays empty."""

    def load(self) -> dict[str, Any]:
        return {}

    def edit(self) -> AbstractContextManager[dict[str, Any]]:
        return nullcontext({})


def _check_not_editing(folder: Folder) -> tuple[int, int, str]:
    """Refuse a change from within this thread's own edit. Returns the key for `_editing`."""
    key = os.getpid(), threading.get_ident(), folder.label
    if key in _editing:
        raise MisuseError(
            f"{folder.label}/{FILE} is being edited by this thread, which would undo this change. "
            "Make it after the meta.edit() block, or in the block's dict."
        )
    return key


@contextmanager
def editing(folder: Folder) -> Iterator[Fence]:
    """Hold the metadata's lock for a user's block, which can't be run twice."""
    key = _check_not_editing(folder)
    with folder.lock(_LOCK) as fence:
        try:
            _editing.add(key)
            yield fence
        finally:
            _editing.discard(key)


def transact(folder: Folder, body: Callable[[Fence], T]) -> T:
    """Make a change of our own, which no edit overlaps."""
    _check_not_editing(folder)
    return folder.transact(_LOCK, body)


class FolderMetaStorage(BaseMetaStorage):
    """Metadata in the ``meta.json`` of a folder of any back end."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder

    def load(self) -> dict[str, Any]:
        self._folder.refresh()
        try:
            return read(self._folder)
        except CorruptStateError as error:
            raise CorruptStateError(f"{error} Mend it in an editor, or delete it.") from error

    @contextmanager
    def edit(self) -> Iterator[dict[str, Any]]:
        with editing(self._folder) as fence:
            data = self.load()
            yield data
            self._folder.commit([Put(FILE, documents.to_bytes(plain_json(data)))], fence)


class FileMetaStorage(FolderMetaStorage):
    """A JSON dict in ``<folder>/meta.json``, which any number of processes may edit."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        super().__init__(folder_at(folder))


class InMemoryMetaStorage(FolderMetaStorage):
    """A JSON dict in this process's memory."""

    def __init__(self) -> None:
        super().__init__(MemoryFolder.new())
