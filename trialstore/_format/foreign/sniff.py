"""Tell a file's format by its first bytes, and check a foreign one as far as needs no torch."""

import io
import json
import math
import zipfile
from enum import Enum, auto
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from trialstore._format import documents
from trialstore._format.header import (
    ITEM_SIZES,
    KEY,
    MAX_HEADER,
    Source,
    damaged,
    is_shape,
    is_state,
    read_bytes,
)
from trialstore._format.records import Count

ZIP_MAGIC = b"PK\x03\x04"
_LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")


class _ForeignTensor(Struct):
    """A tensor's entry in the header of a plain safetensors file."""

    # safetensors keeps adding types, so any that is named as they are will do.
    dtype: Annotated[str, Meta(pattern=r"\A(BOOL|[A-Z]+\d\w*)\Z")]
    shape: list[int]
    data_offsets: tuple[Count, Count]


class FileKind(Enum):
    """The formats that a file's first bytes can show."""

    STATE = auto()
    SAFETENSORS = auto()
    ZIP = auto()
    LEGACY_TORCH = auto()
    UNKNOWN = auto()


def kind_of(source: Source) -> FileKind:
    if is_state(source):
        return FileKind.STATE
    start = bytes(read_bytes(source, 0, 32))
    # Before zip and pickle: a safetensors file starts with a length, which can look like either.
    if start[8:9] == b"{" and int.from_bytes(start[:8], "little") <= MAX_HEADER:
        return FileKind.SAFETENSORS
    if start.startswith(ZIP_MAGIC):
        return FileKind.ZIP
    if start.startswith(b"\x80") and _LEGACY_MAGIC in start:
        return FileKind.LEGACY_TORCH
    return FileKind.UNKNOWN


def _size_of(entries: list[Any]) -> int:
    """The size of a safetensors file's data, which its tensors must cover exactly."""
    end = 0
    tensors = msgspec.convert(entries, list[_ForeignTensor])
    for tensor in sorted(tensors, key=lambda each: each.data_offsets):
        start, stop = tensor.data_offsets
        width = ITEM_SIZES.get(tensor.dtype)
        if not is_shape(tensor.shape):
            raise ValueError("a tensor's shape is not sizes within the limits")
        if start != end or (width and stop - start != width * math.prod(tensor.shape)):
            raise ValueError("a tensor does not fit its offsets")
        end = stop
    return end


def check_safetensors(source: Source) -> list[str]:
    """Check the header and the length, and return the tensors' names in order."""
    length = int.from_bytes(read_bytes(source, 0, 8), "little")
    if 8 + length > source.size:
        raise damaged(source, f"it is truncated: a header of {length} bytes in {source.size}")
    try:
        fields = json.loads(read_bytes(source, 8, length))
        json.dumps(fields, ensure_ascii=False).encode()  # safetensors takes no lone surrogate
        metadata = msgspec.convert(fields.pop("__metadata__", None), dict[str, str] | None)
        was_ours = any(key.startswith(f"{KEY}.") for key in metadata or ())
        end = 8 + length + _size_of(list(fields.values()))
    except documents.MALFORMED as error:
        raise damaged(source, f"it is not valid safetensors ({error})") from error
    if was_ours:
        raise damaged(source, "another tool has rewritten it, so its checksums no longer hold")
    if end != source.size:
        fault = "truncated" if source.size < end else "too long"
        raise damaged(source, f"it is {fault}: {source.size} bytes, where it should be {end}")
    return list(fields)


def open_zip(source: Source) -> zipfile.ZipFile:
    try:
        return zipfile.ZipFile(as_file(source))
    except Exception as error:
        raise damaged(source, "it is truncated, or its zip directory is broken") from error


def check_crcs(source: Source, archive: zipfile.ZipFile) -> bool:
    """Check a zip's CRCs, which torch writes but never reads. False if it has none."""
    if not any(record.CRC for record in archive.infolist()):
        return False
    try:
        bad = archive.testzip()
    except Exception as error:
        raise damaged(source, f"its zip records are broken ({error})") from error
    if bad is not None:
        raise damaged(source, f"its record {bad} does not match its CRC")
    return True


class _Stream(io.RawIOBase):
    """A `Source` as a file object, for zipfile and torch."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        position = offset + (0, self._position, self._source.size)[whence]
        if position < 0:
            raise OSError("seek before the start of the file")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        count = self._source.read_into(memoryview(buffer).cast("B"), self._position)
        self._position += count
        return count


def as_file(source: Source) -> io.BufferedReader:
    return io.BufferedReader(_Stream(source))
