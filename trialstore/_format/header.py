"""The header of a ``.state`` file: build it, and read it back verified.

Nothing in a header is believed before its checksum has been checked.
"""

import json
import math
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import msgspec
import xxhash

from trialstore._checks import is_name
from trialstore._errors import CorruptStateError, UnsupportedStateError
from trialstore._format import documents, records, shards
from trialstore._format.records import format_1

# a plain state stays readable by older releases
PLAIN_VERSION = 1  # it can't rise, as a shared file is named by the checksum of this layout
CHECKPOINT_VERSION = 3
KEY = "trialstore"  # ours, in a checkpoint's state and in meta.json
MAX_HEADER = 100_000_000  # the safetensors library's own limit
MAX_DEPTH = documents.MAX_DEPTH
MAX_DIMENSIONS = 256
ITEM_SIZES = {
    **dict.fromkeys(("BOOL", "U8", "I8", "F8_E4M3", "F8_E5M2"), 1),
    **dict.fromkeys(("U16", "I16", "F16", "BF16"), 2),
    **dict.fromkeys(("U32", "I32", "F32"), 4),
    **dict.fromkeys(("U64", "I64", "F64"), 8),
}

# Two marks at fixed offsets, with the header's checksum between them. Either identifies the file.
_FIRST_MARK = b'{"__metadata__":{"trialstore.checksum":"'
_SECOND_MARK = b'","trialstore.version":"'
_DIGEST = 32
_is_checksum = re.compile("[0-9a-f]{32}").fullmatch
_CHECKSUM = slice(8 + len(_FIRST_MARK), 8 + len(_FIRST_MARK) + _DIGEST)
_PREAMBLE = _CHECKSUM.stop + len(_SECOND_MARK)
_DATA_CHECKSUMS = _PREAMBLE + len(b'1","trialstore.data":"')


class Source(Protocol):
    """Bytes to read, from any thread."""

    label: str
    size: int

    def read_into(self, target: memoryview, offset: int) -> int: ...


class FileSource:
    """A `Source` that reads an open file."""

    def __init__(self, label: str, fd: int, size: int) -> None:
        self.label = label
        self.fd = fd
        self.size = size

    def read_into(self, target: memoryview, offset: int) -> int:
        return os.preadv(self.fd, [target], offset)


class BytesSource:
    """A `Source` that reads bytes in memory."""

    def __init__(self, label: str, data: bytes | bytearray) -> None:
        self.label = label
        self.size = len(data)
        self._data = memoryview(data)

    def read_into(self, target: memoryview, offset: int) -> int:
        part = self._data[offset : offset + len(target)]
        target[: len(part)] = part
        return len(part)


def damaged(source: Source, why: str) -> CorruptStateError:
    return CorruptStateError(f"{source.label} is damaged: {why}.")


def fill(source: Source, target: memoryview, offset: int) -> None:
    """Fill `target` from `offset` on. Raises CorruptStateError if the source ends before."""
    while target:
        if not (count := source.read_into(target, offset)):
            raise damaged(source, f"it is truncated, at {offset} bytes")
        target = target[count:]
        offset = offset + count


def read_bytes(source: Source, offset: int, size: int) -> bytearray:
    """Up to `size` bytes, and never more than the source holds."""
    data = bytearray(max(0, min(size, source.size - offset)))
    fill(source, memoryview(data), offset)
    return data


def is_state(source: Source) -> bool:
    """Whether it starts as a state file does, damaged or not."""
    start = read_bytes(source, 0, _PREAMBLE)
    return start[8 : _CHECKSUM.start] == _FIRST_MARK or start[_CHECKSUM.stop :] == _SECOND_MARK


class TensorShape(Protocol):
    """What a header needs to know of a tensor."""

    name: str
    dtype: str
    shape: Any
    nbytes: int


@dataclass(slots=True)
class TensorEntry:
    """A tensor as a header lists it."""

    name: str
    dtype: str
    shape: list[int]
    nbytes: int


class Section(NamedTuple):
    """A stretch of the data that has a checksum of its own."""

    start: int
    stop: int
    checksum: str


@dataclass(frozen=True)
class Header:
    """All that a state file says before its data, checked."""

    checksum: str
    sections: list[Section]
    data_start: int
    entries: list[TensorEntry]  # in file order
    tree: str
    info: dict[str, Any]
    saved: float | None
    shared_folder: str
    shared: dict[str, str]  # tensor name to the checksum of the file that holds it
    parts: list[str]  # the name of each rank's file
    sharded: dict[str, shards.Sharded]  # the tensors that lie in those
    part: str | None  # its own name, if it is one of those
    is_post_mortem: bool  # a failed run wrote it


def dumps(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"), check_circular=False)


def is_shape(shape: Sequence[Any]) -> bool:
    """Whether a shape is within the limits. An empty tensor's other sizes make its strides."""
    if len(shape) > MAX_DIMENSIONS:
        return False
    room = 1
    for size in shape:
        if type(size) is not int or size < 0:
            return False
        room *= size or 1
        if room >= 2**63:
            return False
    return True


def safetensors_header(tensors: Iterable[TensorShape], metadata: dict[str, str]) -> bytearray:
    """A safetensors header, for `tensors` in the order of their data."""
    parts = [dumps({"__metadata__": metadata})[:-1]]
    quote = json.encoder.encode_basestring_ascii
    end = 0
    for tensor in tensors:
        start = end
        end = end + tensor.nbytes
        if (start == end or len(tensor.shape) > MAX_DIMENSIONS) and not is_shape(tensor.shape):
            raise UnsupportedStateError(
                f"Cannot save {tensor.name}: a tensor has at most {MAX_DIMENSIONS} dimensions, "
                "whose sizes other than 0 multiply to less than 2**63."
            )
        parts.append(
            f'{quote(tensor.name)}:{{"dtype":"{tensor.dtype}","shape":{list(tensor.shape)},'
            f'"data_offsets":[{start},{end}]}}'
        )
    text = (",".join(parts) + "}").encode()
    text += b" " * (-(8 + len(text)) % 64)
    if len(text) > MAX_HEADER:
        raise UnsupportedStateError(
            f"Cannot save state: its values other than tensors take {len(text):,} bytes, and the "
            f"limit is {MAX_HEADER:,}. Turn long lists into tensors or arrays."
        )
    return bytearray(len(text).to_bytes(8, "little") + text)


def draft(
    tensors: Iterable[TensorShape], version: int, sections: Sequence[int], fields: dict[str, str]
) -> bytearray:
    """A whole header but for its checksums, which `seal` fills in. `sections` are sizes."""
    blank = "0" * _DIGEST
    ours = {"checksum": blank, "version": str(version), "data": blank * len(sections)}
    if version != PLAIN_VERSION:
        ours["sections"] = dumps(sections)
    return safetensors_header(tensors, {f"{KEY}.{k}": v for k, v in (ours | fields).items()})


def checksum_of(file: bytes) -> str:
    """What a whole file says that its checksum is."""
    return file[_CHECKSUM].decode()


def seal(header: bytearray, data_checksums: Iterable[str]) -> str:
    """Fill the checksums into a draft, and return the header's own."""
    digits = "".join(data_checksums).encode()
    header[_DATA_CHECKSUMS : _DATA_CHECKSUMS + len(digits)] = digits
    checksum = xxhash.xxh3_128_hexdigest(header)
    header[_CHECKSUM] = checksum.encode()
    return checksum


def read_header(source: Source) -> Header:
    """Read and check a state's header. Raises CorruptStateError or FormatVersionError."""
    if not is_state(source):
        raise damaged(source, "it is empty" if not source.size else "it has no trialstore header")
    length = int.from_bytes(read_bytes(source, 0, 8), "little")
    if 8 + length > source.size:
        raise damaged(source, f"it is truncated: a header of {length} bytes in {source.size}")
    if not _PREAMBLE <= 8 + length <= 8 + MAX_HEADER:
        raise damaged(source, f"its header claims {length} bytes; the limit is {MAX_HEADER}")
    raw = read_bytes(source, 0, 8 + length)
    checksum = raw[_CHECKSUM].decode(errors="replace")
    raw[_CHECKSUM] = b"0" * _DIGEST
    if xxhash.xxh3_128_hexdigest(raw) != checksum:
        raise damaged(source, "its header does not match its checksum")
    version = raw[_PREAMBLE : _PREAMBLE + 16].partition(b'"')[0].decode(errors="replace")
    if version not in map(str, range(PLAIN_VERSION, CHECKPOINT_VERSION + 1)):
        raise documents.too_new(source.label, version, CHECKPOINT_VERSION)
    try:
        header = _parse(json.loads(raw[8:]), checksum, len(raw))
    except documents.MALFORMED as error:
        raise damaged(source, f"its header is malformed ({error!r:.200})") from error
    expected = header.data_start + sum(entry.nbytes for entry in header.entries)
    if expected != source.size:
        fault = "truncated" if source.size < expected else "too long"
        raise damaged(source, f"it is {fault}: {source.size} bytes, where it should be {expected}")
    return header


def _parse(fields: dict[str, Any], checksum: str, data_start: int) -> Header:
    """Read a header's JSON. Raises one of `documents.MALFORMED` if it makes no sense."""
    metadata = fields.pop("__metadata__")
    if not all(type(value) is str for value in metadata.values()):
        raise ValueError("its metadata is not all text")
    entries = []
    end = 0
    for name, field in fields.items():
        nbytes = _nbytes(name, field)
        if field["data_offsets"] != [end, end + nbytes]:
            raise ValueError(f"tensor {name} does not fit its offsets")
        entries.append(TensorEntry(name, field["dtype"], field["shape"], nbytes))
        end += nbytes
    shared = json.loads(metadata.get("trialstore.shared", '{"folder":"","tensors":{}}'))
    parts = list(shared.get("parts", ()))
    names = [*shared["tensors"].values(), *parts]
    if not all(map(_is_checksum, names)) or (names and not is_name(shared["folder"])):
        raise ValueError("a shared file lies outside its folder")
    if parts and "trialstore.part" in metadata:
        raise ValueError("a part has parts of its own")
    saved = metadata.get("trialstore.saved")
    return Header(
        checksum=checksum,
        sections=_sections(metadata, end),
        data_start=data_start,
        entries=entries,
        tree=metadata["trialstore.tree"],
        info=_info(metadata),
        saved=None if saved is None else msgspec.convert(float(saved), records.UnixTime),
        shared_folder=shared["folder"],
        shared=shared["tensors"],
        parts=parts,
        sharded=_sharded(shared.get("sharded", {}), len(parts)),
        part=metadata.get("trialstore.part"),
        is_post_mortem="trialstore.post_mortem" in metadata,
    )


def _info(metadata: dict[str, str]) -> dict[str, Any]:
    """A checkpoint's `info`, checked. Any other state's is empty."""
    info: dict[str, Any] = json.loads(metadata.get("trialstore.info", "{}"))
    if info != {}:
        if metadata["trialstore.version"] == "1":
            info = format_1.upgraded_info(info)
        records.check_info(info)
    return info


def _sharded(fields: dict[str, Any], ranks: int) -> dict[str, shards.Sharded]:
    """Parse the sharded tensors. Most are split alike, and each split is checked only once."""
    checked: dict[str, shards.Sharded] = {}
    found = {}
    for name, field in fields.items():
        if (key := repr(field)) not in checked:
            checked[key] = shards.parse(name, field, _nbytes(name, field), ranks)
        found[name] = checked[key]._replace(name=name)
    return found


def _nbytes(name: str, field: dict[str, Any]) -> int:
    if type(shape := field["shape"]) is not list or not is_shape(shape):
        raise ValueError(f"the shape of tensor {name} is not sizes within the limits")
    return int(math.prod(shape)) * ITEM_SIZES[field["dtype"]]


def _sections(metadata: dict[str, str], size: int) -> list[Section]:
    """The sections, which must cover `size` bytes of data exactly."""
    text = metadata.get("trialstore.sections")
    digits = metadata["trialstore.data"]
    sections = []
    end = 0
    for index, length in enumerate([size] if text is None else json.loads(text)):
        if type(length) is not int or length < 0:
            raise ValueError(f"a section of {length!r} bytes")
        sections.append(Section(end, end + length, digits[index * _DIGEST : (index + 1) * _DIGEST]))
        end += length
    if end != size or len(digits) != len(sections) * _DIGEST:
        raise ValueError("its sections don't cover its data")
    return sections
