"""Load the files that people arrive with: torch.save's two formats and plain safetensors."""

import argparse
import collections
import datetime
import pathlib
import pickle
import re
import threading
from functools import partial
from typing import IO, Any

import numpy as np
import torch

from trialstore._errors import CorruptStateError, UnsupportedStateError
from trialstore._format.foreign import sniff
from trialstore._format.foreign.sniff import FileKind
from trialstore._format.header import Source, damaged, read_bytes

_ZIP_END = b"PK\x05\x06"
_ZIP_END_SIZE = 22
_ZIP_TAIL = 1 << 17
_LFS_POINTER = b"version https://git-lfs"
_safe_globals_lock = threading.Lock()  # torch keeps its list of allowed types in a global


def load(source: Source, allow_pickle: bool) -> Any:
    """Load a file that is not ours, or raise an error that says what it is."""
    kind = sniff.kind_of(source)
    if kind is FileKind.SAFETENSORS:
        return _load_safetensors(source)
    if kind is FileKind.ZIP:
        _check_zip(source)
        return _load_torch(source, sniff.as_file(source), allow_pickle)
    if kind is FileKind.LEGACY_TORCH:
        file = sniff.as_file(source)
        state = _load_torch(source, file, allow_pickle)
        _check_end(source, file.tell())
        return state
    start = bytes(read_bytes(source, 0, 64))
    if not start:
        what = "is empty"
    elif start.startswith(_LFS_POINTER):
        what = "is a Git LFS pointer, not the file itself. Run `git lfs pull`"
    elif sniff.ZIP_MAGIC.startswith(start) or (
        source.size < 16 and not start.decode(errors="replace").strip().isprintable()
    ):
        what = f"is truncated: only {source.size} bytes are there"
    else:
        what = (
            "is an unrelated file: not a checkpoint of trialstore, torch.save or safetensors "
            f"(it starts with {start[:16]!r})"
        )
    raise CorruptStateError(f"{source.label} {what}.")


def _load_safetensors(source: Source) -> dict[str, torch.Tensor]:
    import safetensors.torch

    names = sniff.check_safetensors(source)
    try:
        # From bytes, since a tensor mapped to a file dies with SIGBUS if the file is cut short.
        tensors = safetensors.torch.load(sniff.as_file(source).read(source.size))
        return {name: tensors[name] for name in names}
    except (OSError, MemoryError):
        raise
    except Exception as error:
        raise damaged(source, f"it is not valid safetensors ({error})") from error


def _check_zip(source: Source) -> None:
    """Refuse a zip that is damaged, or is not one file of torch.save's."""
    archive = sniff.open_zip(source)
    names = archive.namelist()
    sniff.check_crcs(source, archive)
    # zipfile reads the last archive in a file, and torch the first.
    if min((record.header_offset for record in archive.infolist()), default=0):
        raise _several_saves(source)
    if not any(name.endswith("/data.pkl") for name in names):
        raise CorruptStateError(
            f"{source.label} is an unrelated file: a zip, but not torch.save's."
        )
    if any(name.endswith("/constants.pkl") for name in names):
        raise UnsupportedStateError(f"{source.label} is a TorchScript program: use torch.jit.load.")
    start = max(0, source.size - _ZIP_TAIL)
    tail = bytes(read_bytes(source, start, source.size - start))
    _check_end(source, start + tail.rfind(_ZIP_END) + _ZIP_END_SIZE + len(archive.comment))


def _check_end(source: Source, end: int) -> None:
    """Padding may follow a save, but nothing else."""
    if end < source.size and bytes(read_bytes(source, end, 4096)).strip(b"\0 \r\n"):
        raise _several_saves(source)


def _several_saves(source: Source) -> UnsupportedStateError:
    return UnsupportedStateError(
        f"{source.label} holds several saves, one after another, and not one state. Read it with "
        "what wrote it: a .distcp shard with torch.distributed.checkpoint.load, from its folder."
    )


def _plain_types() -> list[Any]:
    """Types that only hold data, under each name that a pickle may know them by."""
    rebuild = np.empty(0).__reduce__()[0]
    scalar = np.float32().__reduce__()[0]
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


def _load_torch(source: Source, file: IO[bytes], allow_pickle: bool) -> Any:
    """Call torch.load, and tell damage from what only needs `allow_pickle`."""
    read = partial(torch.load, file, map_location="cpu", mmap=False)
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

    stream = sniff.as_file(source)
    if stream.peek(2).startswith(b"PK"):
        return False
    try:
        for _ in range(5):
            collections.deque(pickletools.genops(stream), maxlen=0)
    except ValueError:
        return True
    return False
