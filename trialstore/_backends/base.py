"""What a store needs of the place that keeps it: read, list, commit, lock and lease.

Nothing here assumes renames, links or a path. tests/backends/test_contract.py holds every back end
to these docstrings.
"""

from __future__ import annotations

import errno
import json
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from trialstore._checks import OURS
from trialstore._errors import CorruptStateError
from trialstore._format import blocks, container
from trialstore._format.container import Snapshot
from trialstore._format.header import Source, fill, read_bytes

T = TypeVar("T")
Content = bytes | Snapshot | Source  # the last is an open file, of any folder, which is streamed

MARKER = f"{OURS}.json"  # the file that makes a folder a root
MOST_REREADS = 10  # of a file that is replaced each time


def error_at(number: int, label: str) -> OSError:
    """Return the OSError that the system would raise for this errno and file."""
    return OSError(number, os.strerror(number), label)


class Replaced(OSError):
    """A file was replaced while it was being read. It is not missing, and can be read again."""

    @classmethod
    def at(cls, label: str) -> Replaced:
        return cls(errno.ESTALE, "It was replaced while it was being read", label)


class Stat(NamedTuple):
    """What a folder knows of one entry without reading it."""

    is_folder: bool
    size: int
    occupied: int  # as du counts it
    blob: Hashable  # the same for names that share their bytes
    modified: float


class Fence:
    """The right to commit that a lock or a lease gives, until another takes it over."""

    def check(self, what: str) -> None:
        """Raise OwnershipLostError, naming `what`, if it has been taken over."""


class Lease(Fence, ABC):
    """Proof that the process which made it is alive.

    The folder named `token` holds the lease's notes, and goes with it.
    """

    token: str

    @abstractmethod
    def close(self) -> None:
        """End the lease. This may be called twice, and from a signal handler."""


@dataclass(frozen=True)
class Put:
    """Write a file, whole and durably.

    `unchanging` names tensors that are likely to be saved again. A back end may keep each once for
    the folder that commits, as a shared file in `shared.folder_for` this file. Several processes
    may add to one such folder at once.
    """

    name: str
    content: Content
    unchanging: Collection[str] = ()


@dataclass(frozen=True)
class Append:
    """Add to a log, in a folder that exists. `end` is where its last whole line ends, if known.

    A `Put` may replace a log, and later appends then add to that.
    """

    name: str
    data: bytes
    end: int | None = None
    durable: bool = False


@dataclass(frozen=True)
class Delete:
    """Delete a file or litter, or under a lease a folder with all that it holds.

    A state's shared files go too, even if the state is already gone.
    """

    name: str
    must_exist: bool = False
    durable: bool = False


@dataclass(frozen=True)
class Move:
    """Give a file another name in its folder, durably. It replaces a file of that name."""

    name: str
    new_name: str


@dataclass(frozen=True)
class NewFolder:
    """Make a folder, whole or not at all, under a lease. Raises FileExistsError if it has files.

    `copies` maps names within it to existing files, whose bytes it shares where it can.
    """

    name: str
    files: Mapping[str, bytes]
    copies: Mapping[str, str]


Change = Put | Append | Delete | Move | NewFolder


def write_content(content: Content, put: blocks.Sink) -> None:
    """Stream any kind of content to `put`, in blocks."""
    if isinstance(content, Snapshot):
        container.write(content, put)
    elif isinstance(content, bytes | bytearray):
        put(memoryview(content), 0)
    else:
        buffer = memoryview(bytearray(min(blocks.BLOCK, content.size)))
        for offset in range(0, content.size, blocks.BLOCK):
            block = buffer[: content.size - offset]
            fill(content, block, offset)
            put(block, offset)


class Maintenance:
    """What only collection, `copy` and `verify` need to know of a folder.

    These defaults suit a back end whose files are plain files, and whose writes strand nothing.
    Other back ends keep an experiment's files in a *backing*, such as a bucket's log.
    """

    def __init__(self, folder: Folder) -> None:
        self._folder = folder

    def is_litter(self, name: str) -> bool:
        """Whether the entry is what a dead writer left of an unfinished commit."""
        return False

    def stranded(self) -> list[tuple[Folder, str, Stat]]:
        """List an experiment's litter that lies in none of its folders, and where it does lie."""
        return []

    def as_addressed(self) -> Folder:
        """Return the folder as its address gives it: a write to that begins no experiment."""
        return self._folder

    def foreign_files(self) -> list[str]:
        """List what other tools put under an experiment's address, which `names` does not show."""
        return []

    def backing(self) -> list[Stat]:
        """Measure what an experiment's backing occupies beyond the experiment's files."""
        return []

    def check_backing(self) -> None:
        """Raise CorruptStateError if an experiment's backing is damaged."""


class Folder(ABC):
    """A folder that need not exist yet: reading finds it empty, and a `Put` creates it."""

    name: str
    label: str  # its address: for messages, and unique within a process
    in_memory = False  # then its bytes are not counted as disk, and no write is worth a thread
    medium = "on disk"  # for displays

    @property
    def path(self) -> Path | None:
        """The folder's path on this machine, if it has one. It is only for handing to users."""
        return None

    @abstractmethod
    def child(self, name: str) -> Folder: ...

    @abstractmethod
    def parent(self) -> Folder:
        """Return the folder above. The topmost folder is its own parent."""

    @abstractmethod
    def names(self) -> list[str]: ...

    @abstractmethod
    def stat(self, name: str = "") -> Stat | None:
        """Describe an entry, or the folder itself. An alias is not followed."""

    @abstractmethod
    def open(self, name: str) -> AbstractContextManager[Source]:
        """Open a file for reading.

        Raises:
            FileNotFoundError: There is no such file, or it was deleted while being read.
            Replaced: It was replaced while being read, and its old bytes are gone.
        """

    @abstractmethod
    def read_log(self, name: str, offset: int) -> bytes | None:
        """Return what follows `offset`, or None if the log has become shorter than that."""

    @abstractmethod
    def commit(self, changes: Sequence[Change], *fences: Fence, lock: str | None = None) -> None:
        """Make `changes`, whose names are paths below this folder.

        A crash may leave any first few of them made, so callers put them in a safe order. None is
        made once one of `fences` has been taken over; give first the one that a successor takes
        first. None lands while another holds this folder's `lock`.
        """

    @abstractmethod
    def lock(self, name: str) -> AbstractContextManager[Fence]:
        """Keep out other holders and transactions of that name. It nests within a thread."""

    @abstractmethod
    def lease(self) -> Lease:
        """Open a lease in this folder. It is held until closed or revoked, or this process dies."""

    @abstractmethod
    def fence_of(self, token: str) -> Fence:
        """Return the right to commit under another process's lease, while that is open."""

    @abstractmethod
    def is_held(self, token: str) -> bool:
        """Whether that lease is open, and its holder alive."""

    @abstractmethod
    def revoke(self, token: str) -> None:
        """End another's lease. After this, nothing that the lease fences can land."""

    # The rest has defaults.

    @property
    def maintenance(self) -> Maintenance:
        return Maintenance(self)

    def transact(self, name: str, body: Callable[[Fence], T]) -> T:
        """Run `body` as if under ``lock(name)``.

        A back end may instead gather its commits and revocations, drop them on a conflict, and run
        it again. So `body` does nothing else but read. One that is nested in another, or in a lock,
        is part of that.
        """
        with self.lock(name) as fence:
            return body(fence)

    def commit_then(
        self, changes: Sequence[Change], fence: Fence, then: Callable[[], object]
    ) -> None:
        """`commit`, and then call `then`. A back end may make the two one transaction."""
        self.commit(changes, fence)
        then()

    def stats(self) -> dict[str, Stat]:
        """Describe each entry, and under "" the folder itself. An alias has no entries."""
        own = self.stat()
        found = {"": own}
        if own is not None and own.is_folder:
            found.update({name: self.stat(name) for name in self.names()})
        return {name: stat for name, stat in found.items() if stat is not None}

    def append_later(self, name: str, data: bytes) -> bool:
        """Offer whole lines for a log, which can wait for this process's next commit.

        They may be lost with the process, or with any of its leases. Returns False if they are not
        taken, because an `Append` costs no more.
        """
        return False

    def refresh(self) -> None:  # noqa: B027
        """Have later reads see every commit that has returned, in any process.

        Otherwise, outside a lock or a transaction, those of other processes may take a few seconds.
        """

    def read_consistently(self, lock: str, read: Callable[[], T]) -> T:
        """Call `read`, which reads files that holders of `lock` may be replacing."""
        for _ in range(MOST_REREADS):
            with suppress(Replaced):
                return read()
        return read()

    def snapshot(self, name: str) -> Snapshot | None:
        """Return the entry, if it is a state that was never turned into bytes."""
        return None

    def is_abandoned(self, token: str) -> bool:
        """Whether a lease is known to be of no more use to its maker, so that it can be revoked."""
        return not self.is_held(token)

    def resolve(self) -> Folder:
        """Return this folder by its real address, if it was reached through an alias."""
        return self

    def link_target(self) -> Folder | None:
        """Return the entry that this symlink names, which may be a symlink too. Otherwise None."""
        return None

    def check_root(self) -> None:  # noqa: B027
        """Raise MisuseError unless this process can safely work in this root."""

    # For callers.

    def lost_while_reading(self, name: str) -> OSError:
        """Return the error for a file whose bytes went from under its reader."""
        label = f"{self.label}/{name}"
        return error_at(errno.ENOENT, label) if self.stat(name) is None else Replaced.at(label)

    def read(self, name: str) -> bytes:
        with self.open(name) as source:
            return bytes(read_bytes(source, 0, source.size))

    def read_json(self, name: str, lock: str) -> dict[str, Any] | None:
        """Read a JSON object that is written under `lock`, or None if the file is missing."""

        def parse() -> dict[str, Any]:
            raw = self.read(name)
            try:
                data = json.loads(raw)
            except (ValueError, RecursionError) as error:
                raise CorruptStateError(f"{self.label}/{name} is damaged: {error}.") from error
            if not isinstance(data, dict):
                raise CorruptStateError(f"{self.label}/{name} is damaged: it is not a JSON object.")
            return data

        try:
            return self.read_consistently(lock, parse)
        except FileNotFoundError:
            return None
