"""A state taken apart into a tree and pieces of memory, and the file made of those."""

import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from typing import Any

from trialstore._format import blocks, header
from trialstore._format.blocks import Sink, Span
from trialstore._format.shards import Sharded


@dataclass(slots=True)
class Piece:
    """One tensor's bytes: at `address`, or from `stream` if not laid out in host memory."""

    name: str
    dtype: str
    shape: Any
    nbytes: int
    address: int
    owner: Any  # keeps the memory alive
    stream: Callable[[], Iterator[Span]] | None = None


@dataclass(frozen=True)
class Snapshot:
    """A state that is ready to be written: its tree, its tensors and its header's fields.

    Its pieces are the caller's live tensors until it has been through `tensors.freeze`.
    """

    tree_source: str | Callable[[], str]  # a background save leaves the JSON to its thread
    pieces: list[Piece]
    info: dict[str, Any] = field(default_factory=dict)
    saved: float | None = field(default_factory=lambda: time.time())
    shared_folder: str = ""
    shared: dict[str, str] = field(default_factory=dict)
    parts: list[str] = field(default_factory=list)
    sharded: dict[str, Sharded] = field(default_factory=dict)
    part: str | None = None  # its name, if it is a rank's part
    is_post_mortem: bool = False  # a failed run writes it

    @property
    def tree(self) -> str:
        """The tree as JSON, which is made only once."""
        # No cached_property: before Python 3.12, a fork amid one leaves the child its lock, held.
        tree = self.tree_source
        if not isinstance(tree, str):
            tree = tree()
            vars(self)["tree_source"] = tree
        return tree

    @property
    def nbytes(self) -> int:
        return sum(piece.nbytes for piece in self.pieces)


def _spans_of(pieces: list[Piece]) -> Iterator[Span]:
    for piece in pieces:
        if piece.stream is None:
            yield piece.address, piece.nbytes
        else:
            yield from piece.stream()


def _in_file_order(pieces: Iterable[Piece]) -> list[Piece]:
    # Widest first, so that every tensor is aligned for readers that map the file.
    return sorted(pieces, key=lambda piece: -header.ITEM_SIZES[piece.dtype])


def _lay_out(snapshot: Snapshot) -> tuple[bytearray, list[list[Piece]]]:
    """The unsealed header, and the pieces of each section."""
    pieces = _in_file_order(snapshot.pieces)
    version = header.PLAIN_VERSION
    sections = [pieces]
    fields = {}
    if snapshot.saved is not None:
        fields["saved"] = repr(snapshot.saved)
    if snapshot.info:
        fields["info"] = header.dumps(snapshot.info)
    if snapshot.part:
        fields["part"] = snapshot.part
    if snapshot.is_post_mortem:
        fields["post_mortem"] = "true"
    if snapshot.info or snapshot.part:
        version = header.CHECKPOINT_VERSION
        by_object = groupby(pieces, lambda piece: piece.name.partition(".")[0])
        sections = [list(section) for _, section in by_object]
    if snapshot.shared or snapshot.parts:
        shared: dict[str, Any] = {"folder": snapshot.shared_folder, "tensors": snapshot.shared}
        if snapshot.sharded:
            shared["sharded"] = {name: each.to_json() for name, each in snapshot.sharded.items()}
        fields["shared"] = header.dumps({**shared, "parts": snapshot.parts})
    sizes = [sum(piece.nbytes for piece in section) for section in sections]
    return header.draft(pieces, version, sizes, {**fields, "tree": snapshot.tree}), sections


def _write(head: bytearray, sections: list[list[Piece]], put: Sink) -> str:
    checksums = []
    offset = len(head)
    for section in sections:
        checksums.append(blocks.write_data(_spans_of(section), put, offset))
        offset += sum(piece.nbytes for piece in section)
    checksum = header.seal(head, checksums)
    put(memoryview(head), 0)
    return checksum


def write(snapshot: Snapshot, put: Sink) -> str:
    """Write the whole file, its header last, and return the checksum that covers it."""
    return _write(*_lay_out(snapshot), put)


def write_plain(pieces: Iterable[Piece], metadata: dict[str, str], put: Sink) -> None:
    """Write a safetensors file that has nothing of ours in it."""
    pieces = _in_file_order(pieces)
    head = header.safetensors_header(pieces, metadata)
    put(memoryview(head), 0)
    blocks.write_data(_spans_of(pieces), put, len(head))


def to_bytes(snapshot: Snapshot) -> bytearray:
    head, sections = _lay_out(snapshot)
    data = bytearray(len(head) + snapshot.nbytes)
    _write(head, sections, partial(_put_into, memoryview(data)))
    return data


def _put_into(data: memoryview, block: memoryview, offset: int) -> None:
    data[offset : offset + len(block)] = block


def alone(piece: Piece) -> Snapshot:
    """The content of a shared file: the same bytes for the same tensor, whatever its name."""
    return Snapshot('{"tensor":"tensor"}', [replace(piece, name="tensor")], saved=None)


def checksum_alone(piece: Piece) -> str:
    """What ``write(alone(piece))`` would return."""
    if piece.stream is None:
        data = blocks.checksum_in_place(blocks.view_of(piece.address, piece.nbytes))
    else:
        data = blocks.write_data(piece.stream(), lambda block, offset: None, 0)
    return header.seal(_lay_out(alone(piece))[0], [data])
