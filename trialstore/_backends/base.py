"""The few things that every store needs of a folder, so that the rest is written once."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from typing import NamedTuple, TypeVar

from trialstore._backends.posix import atomic as files
from trialstore._checks import OURS
from trialstore._errors import CorruptStateError
from trialstore._format.container import Snapshot
from trialstore._format.header import Source, read_bytes

T = TypeVar("T")


class Stat(NamedTuple):
    is_folder: bool
    size: int
    occupied: int  # as du counts it
    identity: tuple[int, int]  # the same for hard links to one file
    links: int
    modified: float


class Lease(NamedTuple):
    """Proof of life for as long as it is open. Its folder is the holder's `via`."""

    token: str
    folder: Folder
    close: Callable[[], None]


class Folder(ABC):
    """A folder that need not exist yet: reading finds it empty, and writing creates it.

    Changes are atomic. One made `via` a lease's or lock's folder fails once that was taken over.
    """

    path: str | None
    name: str
    label: str  # for messages, and unique within a process

    @abstractmethod
    def child(self, name: str) -> Folder: ...

    @abstractmethod
    def names(self) -> list[str]: ...

    @abstractmethod
    def stat(self, name: str = "") -> Stat | None:
        """Of an entry, or of the folder itself."""

    @abstractmethod
    def open(self, name: str) -> AbstractContextManager[Source]:
        """Raises FileNotFoundError."""

    def check_held(self, what: str) -> None:
        """Of a lease's or lock's folder: refuse to change `what` if it was taken over."""
        if self.path is not None:
            files.check_fence(self.path, what)

    def read(self, name: str) -> bytes:
        with self.open(name) as source:
            return bytes(read_bytes(source, 0, source.size))

    def snapshot(self, name: str) -> Snapshot | None:
        """The entry, if it is a state that was never turned into bytes."""
        return None

    def linger(self, name: str) -> AbstractContextManager[object]:
        """If the entry is removed within the block, free its space only at the end."""
        return nullcontext()

    @abstractmethod
    def write(
        self,
        name: str,
        content: bytes | Snapshot,
        via: Folder | None = None,
        lock: AbstractContextManager[object] | None = None,
    ) -> None:
        """Durably. `lock` is held just while the name changes."""

    @abstractmethod
    def remove(self, name: str, via: Folder | None = None) -> bool: ...

    @abstractmethod
    def remove_if_empty(self) -> None: ...

    @abstractmethod
    def sync(self) -> None:
        """Make removals and links durable."""

    @abstractmethod
    def move(self, name: str, target: Folder, new_name: str, via: Folder | None = None) -> None:
        """Durably. A file replaces a file; a folder replaces only an empty one."""

    @abstractmethod
    def link(self, name: str, target: Folder) -> None:
        """Give `target` the same file under the same name, without copying where that can be."""

    @abstractmethod
    def lock(self, name: str, *, keep: bool = False) -> AbstractContextManager[Folder | None]:
        """Yields the `via` for changes under the lock. It nests within a thread."""

    def read_steadily(self, lock: str, read: Callable[[], T]) -> T:
        """Call `read`, and if it finds a file missing or damaged, again under its writers' lock.

        On FUSE, a file that is replaced while it is open can seem either for an instant.
        """
        try:
            return read()
        except (FileNotFoundError, CorruptStateError):
            if self.stat(lock) is None:
                raise
        with ExitStack() as stack:
            with suppress(OSError):  # a reader may have no right to write
                # As its writers do: a lock stays, unless it lies among the user's files.
                stack.enter_context(self.lock(lock, keep=not lock.startswith(OURS)))
            return read()

    @abstractmethod
    def lease(self) -> Lease:
        """Make a subfolder that counts as held until it is closed or this process dies."""

    @abstractmethod
    def is_held(self, token: str) -> bool: ...

    @abstractmethod
    def revoke(self, token: str) -> None: ...

    @abstractmethod
    def read_log(self, name: str, offset: int) -> bytes | None:
        """What follows `offset`, or None if the log has become shorter than that."""

    @abstractmethod
    def append_log(self, name: str, data: bytes, *, end: int | None, durable: bool) -> None:
        """Add `data`, after dropping what follows `end`. The caller holds a lock."""
