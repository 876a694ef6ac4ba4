"""Checksums of tensors, arrays and other data, which show any write and copy nothing large."""

from __future__ import annotations

import io
import marshal
import pickle
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import xxhash
from torch.nn.parameter import is_lazy

from trialstore._format import blocks, tensors

CHUNK = 1 << 16  # items that are converted at a time
_LARGEST_PICKLE = 16 << 20


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether its values lie in ordinary memory, on any device."""
    kind = type(tensor)
    if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ or is_lazy(tensor):
        return False
    if tensor.layout is not torch.strided:
        return False
    if tensor.is_meta or tensor.is_quantized or tensor.is_nested:
        return False
    return not tensor.numel() or tensor.untyped_storage().nbytes() > 0


def of_tensor(tensor: torch.Tensor) -> tuple[Any, ...]:
    """Of the values, since a write through ``.data`` or NumPy leaves torch's version alone."""
    if is_lazy(tensor):
        return ()
    if not is_dense(tensor):
        # Not by its values: for a DTensor, all ranks must give one answer.
        return (0 if tensor.is_inference() else tensor._version,)
    digest = xxhash.xxh3_64()
    piece = tensors.piece_of("", tensor)
    spans = piece.stream() if piece.stream else [(piece.address, piece.nbytes)]
    for address, size in spans:
        if size:
            digest.update(blocks.view_of(address, size))
    return digest.intdigest(), tuple(tensor.shape), str(tensor.dtype)


def chunks(array: Any) -> Iterator[Any]:
    """An array's values in row-major order, as flat arrays of at most `CHUNK` items."""
    if array.flags.c_contiguous or array.size <= CHUNK:
        flat = np.ascontiguousarray(array).reshape(-1)
        yield from (flat[start : start + CHUNK] for start in range(0, flat.size, CHUNK))
    elif len(array) == 1:
        yield from chunks(array[0])
    else:
        rows = max(1, CHUNK * len(array) // array.size)
        for start in range(0, len(array), rows):
            yield from chunks(array[start : start + rows])


def of_array(array: Any) -> tuple[Any, ...]:
    digest = xxhash.xxh3_64()
    plain = np.asarray(array)
    for chunk in chunks(plain.T if plain.flags.f_contiguous else plain):
        is_raw = not (chunk.dtype.hasobject or chunk.dtype.kind == "T")
        digest.update(chunk.view(np.uint8) if is_raw else repr(chunk.tolist()).encode())
    return digest.intdigest(), array.shape, str(array.dtype)


def of_numbers(numbers: list[Any]) -> int | None:
    """Of a list that held only numbers. None if it holds other objects by now."""
    digest = xxhash.xxh3_64()
    try:
        for start in range(0, len(numbers), CHUNK):
            # Version 2 is the last whose bytes don't depend on the objects' reference counts.
            digest.update(marshal.dumps(numbers[start : start + CHUNK], 2))
    except ValueError:
        return None
    return digest.intdigest()


class _Sink:
    """A file that only takes the checksum of what is written to it, up to a limit."""

    def __init__(self) -> None:
        self.digest = xxhash.xxh3_64()
        self._size = 0

    def write(self, data: Any) -> None:
        self._size += memoryview(data).nbytes
        if self._size > _LARGEST_PICKLE:
            raise OverflowError
        self.digest.update(data)


def of_opaque(obj: Any) -> int | None:
    """Of an object of a compiled class, by its pickle. None if it has none, or a large one."""
    if isinstance(obj, bytearray):
        return xxhash.xxh3_64_intdigest(obj)
    if isinstance(obj, io.BytesIO) and not obj.closed:
        return xxhash.xxh3_64_intdigest(obj.getvalue(), obj.tell())
    sink = _Sink()
    pickler = pickle.Pickler(sink, protocol=5)
    pickler.fast = True  # a memo would make the bytes depend on which objects are shared
    try:
        pickler.dump(obj)
    except Exception:
        return None
    return sink.digest.intdigest()
