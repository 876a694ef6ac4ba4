"""Load the files that people arrive with: torch.save's two formats and plain safetensors."""

import argparse
import collections
import datetime
import io
import json
import pathlib
import pickle
import re
import threading
import zipfile
from functools import partial
from typing import Any

import numpy as np
import torch

from trialstore._errors import CorruptStateError, UnsupportedStateError
from trialstore._format import header
from trialstore._format.header import Source, damaged, read_bytes

_LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_ZIP_MAGIC = b"PK\x03\x04"
_LFS_POINTER = b"version https://git-lfs"
_safe_globals_lock = threading.Lock()  # torch keeps its list of allowed types in a global


def load(source: Source, allow_pickle: bool) -> Any:
    start = bytes(read_bytes(source, 0, 64))
    # Before zip and pickle: a safetensors file starts with a length, which can look like either.
    if start[8:9] == b"{" and int.from_bytes(start[:8], "little") <= header.MAX_HEADER:
        return _load_safetensors(source)
    if start and _ZIP_MAGIC.startswith(start[:4]):
        _check_zip(source)
        return _load_torch(source, allow_pickle)
    if start.startswith(b"\x80") and _LEGACY_MAGIC in start[:32]:
        return _load_torch(source, allow_pickle)
    if not start:
        what = "is empty"
    elif start.startswith(_LFS_POINTER):
        what = "is a Git LFS pointer, not the file itself. Run `git lfs pull`"
    elif source.size < 16 and not start.decode(errors="replace").strip().isprintable():
        what = f"is truncated: only {source.size} bytes are there"
    else:
        what = (
            "is an unrelated file: not a checkpoint of trialstore, torch.save or safetensors "
            f"(it starts with {start[:16]!r})"
        )
    raise CorruptStateError(f"{source.label} {what}.")


class _Stream(io.RawIOBase):
    def __init__(self, source: Source) -> None:
        self._source, self._position = source, 0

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


def _open(source: Source) -> io.BufferedReader:
    return io.BufferedReader(_Stream(source))


def _load_safetensors(source: Source) -> dict[str, torch.Tensor]:
    import safetensors.torch

    length = int.from_bytes(read_bytes(source, 0, 8), "little")
    if 8 + length > source.size:
        raise damaged(source, f"it is truncated: a header of {length} bytes in {source.size}")
    try:
        fields = json.loads(read_bytes(source, 8, length))
        metadata = fields.pop("__metadata__", None) or {}
        end = 8 + length + max((f["data_offsets"][1] for f in fields.values()), default=0)
        if any(key.startswith("trialstore.") for key in metadata):
            raise damaged(source, "another tool has rewritten it, so its checksums no longer hold")
        if end > source.size:
            raise damaged(source, f"it is truncated: {source.size} bytes, where it should be {end}")
        # From bytes, since a tensor mapped to a file dies with SIGBUS if the file is cut short.
        tensors = safetensors.torch.load(_open(source).read(source.size))
        return {name: tensors[name] for name in fields}
    except (CorruptStateError, OSError, MemoryError):
        raise
    except Exception as error:
        raise damaged(source, f"it is not valid safetensors ({error})") from error


def _check_zip(source: Source) -> None:
    """torch writes a CRC for each record, but never looks at it."""
    try:
        archive = zipfile.ZipFile(_open(source))
    except Exception as error:
        raise damaged(source, "it is truncated, or its zip directory is broken") from error
    records = archive.infolist()
    if not any(record.filename.endswith("/data.pkl") for record in records):
        raise CorruptStateError(
            f"{source.label} is an unrelated file: a zip, but not torch.save's."
        )
    if any(record.filename.endswith("/constants.pkl") for record in records):
        raise UnsupportedStateError(f"{source.label} is a TorchScript program: use torch.jit.load.")
    if not any(record.CRC for record in records):  # torch can be told to write none
        return
    try:
        bad = archive.testzip()
    except Exception as error:
        raise damaged(source, f"its zip records are broken ({error})") from error
    if bad is not None:
        raise damaged(source, f"its record {bad} does not match its CRC")


def _plain_types() -> list[Any]:
    """Types that only hold data, under each name that a pickle may know them by."""
    rebuild, scalar = np.empty(0).__reduce__()[0], np.float32().__reduce__()[0]
    paths = (pathlib.PosixPath, pathlib.PurePosixPath, pathlib.PureWindowsPath)
    return [
        *(np.ndarray, np.dtype, *{type(np.dtype(code)) for code in np.typecodes["All"]}),
        *((rebuild, f"numpy.{core}.multiarray._reconstruct") for core in ("core", "_core")),
        *((scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")),
        *((p, f"{home}.{p.__name__}") for p in paths for home in ("pathlib", "pathlib._local")),
        *(datetime.datetime, datetime.date, datetime.time, datetime.timedelta, datetime.timezone),
        *(argparse.Namespace, collections.deque, collections.defaultdict),
        *(bytes, dict, float, frozenset, int, list, range, str, tuple),
        torch.torch_version.TorchVersion,
    ]


def _load_torch(source: Source, allow_pickle: bool) -> Any:
    read = partial(torch.load, _open(source), map_location="cpu", mmap=False)
    try:
        if allow_pickle:
            return read(weights_only=False)
        with _safe_globals_lock:
            # Leaving the block takes its types off the list, even those that the user had added.
            allowed = torch.serialization.get_safe_globals()
            with torch.serialization.safe_globals([t for t in _plain_types() if t not in allowed]):
                return read(weights_only=True)
    except (ImportError, AttributeError) as error:
        raise UnsupportedStateError(f"Cannot load {source.label} here: {error}.") from error
    except MemoryError:
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno:
            raise
        cause = re.search(r"GLOBAL (\S+)|but got (.*)|Unsupported operand (\d+)", str(error))
        if isinstance(error, pickle.UnpicklingError) and cause and not _ends_early(source):
            raise UnsupportedStateError(
                f"{source.label} holds more than plain data ({cause.group()}), and loading that "
                "can run any code. If you trust the file, pass allow_pickle=True."
            ) from None
        detail = str(error).partition("\n")[0] or type(error).__name__
        raise damaged(source, f"it is truncated, or torch can't read it ({detail})") from error


def _ends_early(source: Source) -> bool:
    """Whether a legacy file stops within its five pickles, where a cut name looks like a type."""
    import pickletools

    stream = _open(source)
    if stream.peek(2).startswith(b"PK"):
        return False
    try:
        for _ in range(5):
            collections.deque(pickletools.genops(stream), maxlen=0)
    except ValueError:
        return True
    return False
