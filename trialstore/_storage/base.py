"""The interface of a storage of named states, and the storage that keeps nothing."""

from __future__ import annotations

import inspect
import io
import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future
from datetime import datetime
from functools import partial
from typing import IO, TYPE_CHECKING, Any, cast

from trialstore._backends.shared import STATE_SUFFIX
from trialstore._checks import Bytes, check_name
from trialstore._errors import MisuseError, StateNotFoundError
from trialstore._storage.background import Save
from trialstore._storage.meta import BaseMetaStorage, NoMetaStorage
from trialstore._units import Duration

if TYPE_CHECKING:
    from trialstore._format.devices import Device

Name = str | int
Callback = Callable[[str], object] | Callable[[], object]


def file_name(name: Name) -> str:
    """Return the file for a state's name. Raises MisuseError if no file can have it."""
    return check_name(name, "state's name", STATE_SUFFIX) + STATE_SUFFIX


def bind_callback(callback: Callback | None, name: Name) -> Callable[[], object] | None:
    """Return the callback, with the state's name bound if it takes a required argument."""
    if callback is None:
        return None
    if not callable(callback):
        raise MisuseError(f"The callback must be callable, but got {callback!r}.")
    try:
        signature = inspect.signature(callback)
        (first,) = signature.bind(name).arguments
        # In `lambda epoch=epoch: ...` the default is the point.
        if signature.parameters[first].default is not inspect.Parameter.empty:
            return partial(callback)
    except TypeError:
        return partial(callback)
    except ValueError:  # a builtin that has no signature
        pass
    return partial(cast(Callable[..., object], callback), name)


class BaseStorage(ABC):
    """Named states, each replaced whole or not at all, and a JSON dict in `meta`."""

    meta: BaseMetaStorage

    @abstractmethod
    def save(self, name: Name, state: Any) -> bool:
        """Store a snapshot of `state`. On disk it is durable when this returns True.

        Args:
            name: One file's name, without its suffix. It replaces a state of that name.
            state: Tensors, arrays, numbers, strings and the like, in any nesting of containers.

        Raises:
            UnsupportedStateError: A value could not be loaded again. The message has its key path.
        """

    def save_async(self, name: Name, state: Any, callback: Callback | None = None) -> Future[bool]:
        """As `save`, but return once the snapshot is taken. Saves commit in order.

        Args:
            name: As for `save`.
            state: As for `save`.
            callback: It runs on the writing thread once the state is durable, and gets the name if
                it takes an argument that has no default.

        Returns:
            A future for True, or for the write's error.
        """
        done = bind_callback(callback, name)
        self.save(name, state)
        future = Save(repr(self))
        future.succeed(done)
        return future

    @abstractmethod
    def load(self, name: Name, device: Device | None = None) -> Any:
        """The caller's own copy of a state.

        Args:
            name: As it was saved.
            device: Where to put the tensors. By default, on the CPU.

        Raises:
            StateNotFoundError: There is no such state.
            CorruptStateError: It is damaged.
        """

    def safe_load(self, name: Name, device: Device | None = None) -> Any:
        """Like `load`, but None if the state is missing. Damage still raises."""
        try:
            return self.load(name, device)
        except StateNotFoundError:
            return None

    @abstractmethod
    def exists(self, name: Name) -> bool:
        """Whether a state or raw entry has that name."""

    def exits(self, name: Name) -> bool:
        """Another spelling of `exists`."""
        return self.exists(name)

    @abstractmethod
    def names(self) -> list[str]:
        """The states' names, sorted."""

    @abstractmethod
    def remove(self, name: Name) -> bool:
        """Delete a state. False if there was nothing to remove."""

    @abstractmethod
    def rename(self, old: Name, new: Name) -> None:
        """Give a state another name. It replaces `new` if that exists."""

    @abstractmethod
    def copyfile(self, source: Name, target: Name) -> None:
        """Copy a state, replacing `target`. The copy counts as saved now."""

    @abstractmethod
    def set_base(self, folder: str | os.PathLike[str]) -> None:
        """Work in another folder from now on. What was saved stays where it is."""

    @abstractmethod
    def last_save(self, name: Name | None = None) -> datetime | None:
        """When the newest state, or `name`, was saved. None if there is none."""

    @abstractmethod
    def write(self, name: Name, data: str | Bytes) -> None:
        """Store raw text, as UTF-8, or bytes, atomically."""

    @abstractmethod
    def _read_bytes(self, name: Name) -> bytes: ...

    def read(self, name: Name, mode: str = "r") -> Any:
        """The entry's text, or with ``mode="rb"`` its bytes."""
        if mode not in ("r", "rt", "rb"):
            raise MisuseError(f"read's mode must be 'r' or 'rb', not {mode!r}.")
        data = self._read_bytes(name)
        try:
            return data if mode == "rb" else data.decode()
        except UnicodeDecodeError:
            raise MisuseError(f"{name!r} is not text. Read it with mode='rb'.") from None

    def open(self, name: Name, mode: str = "r") -> IO[Any]:
        """A file object. What is written appears whole on close, and not at all after an error."""
        if mode not in [kind + form for kind in "rwa" for form in ("", "t", "b")]:
            raise MisuseError(f"open's mode must be r, w or a, with or without b, not {mode!r}.")
        if mode[0] == "r":
            data = self.read(name, mode)
            return io.BytesIO(data) if "b" in mode else io.StringIO(data)
        file_name(name)
        draft = _BytesDraft() if "b" in mode else _TextDraft()
        if mode[0] == "a" and self.exists(name):
            draft.write(self.read(name, "r" + mode[1:]))
        draft.publish = partial(self.write, name)
        return draft

    @abstractmethod
    def show_memory_usage(self) -> dict[str, float]:
        """The MiB and the count of the stored states."""

    @abstractmethod
    def garbage_collect(self, gc_time: Duration) -> int:
        """Delete the states saved over `gc_time` seconds ago, and return the bytes freed.

        Checkpoints stay, and so do files that trialstore did not write.
        """


class _Draft:
    """A file in memory, from `open`, whose contents are published when it is closed."""

    publish: Callable[[Any], None] | None = None

    def close(self: Any) -> None:
        publish = self.publish
        self.publish = None
        if publish is not None:
            publish(self.getvalue())
        super().close()  # type: ignore[misc]

    def __exit__(self, kind: type[BaseException] | None, *rest: Any) -> None:
        if kind is not None:
            self.publish = None
        self.close()

    def __del__(self) -> None:
        self.publish = None  # never closed, so perhaps never finished


class _BytesDraft(_Draft, io.BytesIO):
    """A draft of bytes."""


class _TextDraft(_Draft, io.StringIO):
    """A draft of text."""


class NoStorage(BaseStorage):
    """A storage that accepts every save and keeps nothing: checkpointing, switched off."""

    def __init__(self) -> None:
        self.meta = NoMetaStorage()

    def _missing(self, name: Name) -> StateNotFoundError:
        return StateNotFoundError(f"There is no {file_name(name)}: NoStorage keeps nothing.")

    def save(self, name: Name, state: Any) -> bool:
        file_name(name)
        return True

    def load(self, name: Name, device: Device | None = None) -> Any:
        raise self._missing(name)

    def exists(self, name: Name) -> bool:
        file_name(name)
        return False

    def names(self) -> list[str]:
        return []

    def remove(self, name: Name) -> bool:
        return self.exists(name)

    def rename(self, old: Name, new: Name) -> None:
        """Does nothing, so that code which saves and then renames still runs."""
        file_name(old)
        file_name(new)

    def copyfile(self, source: Name, target: Name) -> None:
        self.rename(source, target)

    def set_base(self, folder: str | os.PathLike[str]) -> None:
        pass

    def last_save(self, name: Name | None = None) -> datetime | None:
        return None

    def write(self, name: Name, data: str | Bytes) -> None:
        file_name(name)

    def _read_bytes(self, name: Name) -> bytes:
        raise self._missing(name)

    def show_memory_usage(self) -> dict[str, float]:
        return {"in_memory": 0.0, "count": 0}

    def garbage_collect(self, gc_time: Duration) -> int:
        return 0
