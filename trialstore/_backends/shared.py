"""Shared files: the tensors and the ranks' parts that lie beside a state, named by a hash."""

import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace

from trialstore._backends.base import Folder
from trialstore._format import blocks, container
from trialstore._format.container import Piece, Snapshot
from trialstore._format.header import Header, Source, damaged, read_header

STATE_SUFFIX = ".state"
FOLDER_SUFFIX = ".shared"
POOL = "shared"  # in an experiment's bookkeeping: where a back end may index them for writers
_FILE = re.compile(r"[0-9a-f]{32}\.safetensors")


def folder_name(state_file: str) -> str:
    return state_file.removesuffix(STATE_SUFFIX) + FOLDER_SUFFIX


def folder_for(file: Folder) -> Folder:
    """Return the folder of a state's shared files. A rank's part lies in that folder itself."""
    home = file.parent()
    return home if _FILE.fullmatch(file.name) else home.child(folder_name(file.name))


def file_name(checksum: str) -> str:
    return f"{checksum}.safetensors"


def name_at(path: str) -> str | None:
    """Return the last name in `path`, if that is a shared file's path."""
    folder, _, name = path.rpartition("/")
    return name if folder.endswith(FOLDER_SUFFIX) and _FILE.fullmatch(name) else None


def names_in(folder: Folder) -> list[str]:
    return [name for name in folder.names() if _FILE.fullmatch(name)]


@contextmanager
def open_file(folder: Folder, checksum: str) -> Iterator[tuple[Source, Header]]:
    """Open a shared file, and check that its header is the one that its name promises."""
    with folder.open(file_name(checksum)) as source:
        header = read_header(source)
        if checksum != (header.part or header.checksum):
            raise damaged(source, "it holds another tensor than its name says")
        yield source, header


class SharingPlan:
    """Which of a snapshot's tensors go to shared files. Equal tensors go to the same one.

    Attributes:
        pieces: One tensor for each distinct checksum.
    """

    def __init__(self, snapshot: Snapshot, names: Collection[str]) -> None:
        self._snapshot = snapshot
        chosen = [piece for piece in snapshot.pieces if piece.name in names]
        # Off this thread, a device's copies would not wait for its stream.
        is_on_device = any(piece.stream for piece in chosen)
        self._parallel_bytes = 0 if is_on_device else sum(piece.nbytes for piece in chosen)
        checksums = blocks.in_parallel(container.checksum_alone, chosen, self._parallel_bytes)
        self._checksums = dict(zip([piece.name for piece in chosen], checksums, strict=True))
        self.pieces: dict[str, Piece] = dict(zip(checksums, chosen, strict=True))

    def carry_out(self, provide: Callable[[str], str]) -> Snapshot:
        """Call `provide` with each checksum, and return the rest of the snapshot.

        `provide` finds or writes the shared file, on any thread, and returns the checksum that the
        file really has: a tensor may have changed since it was hashed.
        """
        provided = blocks.in_parallel(provide, list(self.pieces), self._parallel_bytes)
        actual = dict(zip(self.pieces, provided, strict=True))
        return replace(
            self._snapshot,
            pieces=[piece for piece in self._snapshot.pieces if piece.name not in self._checksums],
            shared={name: actual[checksum] for name, checksum in self._checksums.items()},
        )
