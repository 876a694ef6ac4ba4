"""A state taken apart into a tree and pieces of memory, and the file made of those."""

import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from trialstore._backends.posix import atomic as files
from trialstore._format import blocks, header
from trialstore._format.blocks import Span

_WRITE_BACK_EVERY = 8 * blocks.BLOCK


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
    """Its pieces are the caller's live tensors until it has been through `tensors.freeze`."""

    tree: str
    pieces: list[Piece]
    info: dict[str, Any] = field(default_factory=dict)
    saved: float | None = field(default_factory=time.time)
    shared_folder: str = ""
    shared: dict[str, str] = field(default_factory=dict)

    @property
    def nbytes(self) -> int:
        return sum(piece.nbytes for piece in self.pieces)


def spans_of(pieces: list[Piece]) -> Iterator[Span]:
    for piece in pieces:
        if piece.stream is None:
            yield piece.address, piece.nbytes
        else:
            yield from piece.stream()


def _lay_out(snapshot: Snapshot) -> tuple[bytearray, list[Piece]]:
    # Widest first, so that every tensor is aligned for readers that map the file.
    pieces = sorted(snapshot.pieces, key=lambda piece: -header.ITEM_SIZES[piece.dtype])
    fields = {}
    if snapshot.saved is not None:
        fields["saved"] = repr(snapshot.saved)
    if snapshot.info:
        fields["info"] = header.dumps(snapshot.info)
    if snapshot.shared:
        shared = {"folder": snapshot.shared_folder, "tensors": snapshot.shared}
        fields["shared"] = header.dumps(shared)
    return header.draft(pieces, {**fields, "tree": snapshot.tree}), pieces


def write(snapshot: Snapshot, fd: int) -> str:
    """Write the whole file, and return the checksum that covers it."""
    head, pieces = _lay_out(snapshot)
    flushed = len(head)

    def put(block: memoryview, offset: int) -> None:
        nonlocal flushed
        files.write_all(fd, block, offset)
        if offset - flushed >= _WRITE_BACK_EVERY and hasattr(os, "posix_fadvise"):
            # Starts the disk on what is written so far, instead of leaving it all to the fsync.
            # Pages still being written, which is all of these, stay cached.
            os.posix_fadvise(fd, flushed, offset - flushed, os.POSIX_FADV_DONTNEED)
            flushed = offset

    checksum = header.seal(head, blocks.write_data(spans_of(pieces), put, len(head)))
    files.write_all(fd, head, 0)
    return checksum


def to_bytes(snapshot: Snapshot) -> bytearray:
    head, pieces = _lay_out(snapshot)
    data = bytearray(len(head) + snapshot.nbytes)
    put = partial(_put_into, memoryview(data))
    header.seal(head, blocks.write_data(spans_of(pieces), put, len(head)))
    data[: len(head)] = head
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
    return header.seal(_lay_out(alone(piece))[0], data)
