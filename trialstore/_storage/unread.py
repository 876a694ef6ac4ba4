"""Tensors that a load has checked but not kept, so that they can be read straight into a model.

Filling fresh memory costs more in page faults than reading a cached file twice does, and the first
reading still finds any damage before the model is touched.
"""

from __future__ import annotations

import os
import resource
import weakref
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from trialstore._errors import CorruptStateError
from trialstore._format import blocks
from trialstore._format.header import FileSource, Header, Source

if TYPE_CHECKING:
    import torch

_SMALLEST = 4 * blocks.BLOCK
_MOST_SHARED = 100  # they are all open at once


def worth_leaving(source: Source, header: Header, tree: Any) -> set[str]:
    """Name the tensors that are plain values of top-level state dicts, and occur nowhere else."""
    from trialstore._format.decode import tensor_names

    if not isinstance(source, FileSource) or (source.size < _SMALLEST and not header.shared):
        return set()
    uses: Counter[str] = Counter()
    with suppress(TypeError, KeyError):  # decoding says what is wrong with the tree
        for state in tree["dict"][1::2]:
            nodes = state.get("OrderedDict", [])[1::2] if type(state) is dict else ()
            uses.update(n["tensor"] for n in nodes if type(n) is dict and [*n] == ["tensor"])
    names = {name for name, count in Counter(tensor_names(tree)).items() if uses[name] == count}
    shared = [name for name in header.shared if name in names]
    nbytes = sum(entry.nbytes for entry in header.entries if entry.name in names)
    room = _room_for_files(source)
    return names.difference(shared[room:]) if room and (shared or nbytes >= _SMALLEST) else set()


def _room_for_files(newest: FileSource) -> int:
    """Return a quarter of the files that the process may still open, by its newest descriptor."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return _MOST_SHARED if limit < 0 else min(_MOST_SHARED, max(0, limit - newest.fd) // 4)


def _modified(source: FileSource) -> int:
    return os.fstat(source.fd).st_mtime_ns


class _KeptFile(NamedTuple):
    """A file that is kept open until its tensors are read."""

    source: FileSource
    modified: int
    header: Header
    tensors: list[torch.Tensor | None]  # for each entry


def _close(files: list[_KeptFile]) -> None:
    while files:
        os.close(files.pop().source.fd)


class Unread:
    """The tensors of one load that have their shapes, but until `read` no values."""

    def __init__(self, names: set[str]) -> None:
        self.names = names
        self._files: list[_KeptFile] = []
        self._close = weakref.finalize(self, _close, self._files)

    def note(self, source: Source, header: Header, tensors: list[torch.Tensor | None]) -> None:
        """Keep a file open for its `tensors`, since retention may delete it meanwhile."""
        assert isinstance(source, FileSource)
        if any(tensor is not None for tensor in tensors):
            kept = FileSource(source.label, os.dup(source.fd), source.size)
            self._files.append(_KeptFile(kept, _modified(source), header, tensors))

    def read(self, targets: Mapping[int, torch.Tensor]) -> None:
        """Read the tensors. One whose id is in `targets` becomes a view of that, and fills it."""

        def read(file: _KeptFile) -> None:
            addresses = [0 if tensor is None else tensor.data_ptr() for tensor in file.tensors]
            blocks.read_data(file.source, file.header, addresses)

        files = self._files
        try:
            if any(_modified(file.source) != file.modified for file in files):
                targets = {}  # it is no longer what was checked
            for tensor in (tensor for file in files for tensor in file.tensors):
                if tensor is not None and id(tensor) in targets:
                    tensor.data = targets[id(tensor)]
            blocks.in_parallel(read, files, sum(file.source.size for file in files))
        except CorruptStateError as error:
            harm = " Some of it is now in the model." if targets else ""
            raise CorruptStateError(f"{error} It was sound a moment ago.{harm}") from error
        finally:
            self._close()
