"""Tensors to pieces of raw memory and back, and torch's scalar types to JSON."""

import ctypes
import math
import mmap
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.torch_version import TorchVersion

from trialstore._format import blocks
from trialstore._format.container import Piece, Snapshot
from trialstore._format.header import ITEM_SIZES, TensorEntry, TensorShape
from trialstore._format.scalars import ScalarTable, UnknownName
from trialstore._format.shards import Region, Sharded

DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "U16": torch.uint16,
    "I16": torch.int16,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "U32": torch.uint32,
    "I32": torch.int32,
    "F32": torch.float32,
    "U64": torch.uint64,
    "I64": torch.int64,
    "F64": torch.float64,
}
CODES = {dtype: code for code, dtype in DTYPES.items()}
CPU = torch.device("cpu")

_CHUNK = 16 * blocks.BLOCK
_ALIGN = 64
_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def torch_name(constant: Any) -> str:
    return str(constant).removeprefix("torch.")


def torch_constant(kind: type) -> Callable[[str], Any]:
    """The decoder of torch's constants of that type, such as its dtypes."""

    def look_up(name: str) -> Any:
        # vars, because getattr on torch imports submodules.
        if not isinstance(constant := vars(torch).get(name), kind):
            raise UnknownName(f"torch {torch.__version__} has no {kind.__name__} {name}")
        return constant

    return look_up


TORCH_SCALARS = ScalarTable(
    (torch.dtype, "torch.dtype", torch_name, torch_constant(torch.dtype)),
    (torch.layout, "torch.layout", torch_name, torch_constant(torch.layout)),
    (torch.qscheme, "torch.qscheme", torch_name, torch_constant(torch.qscheme)),
    (torch.device, "torch.device", str, torch.device),
    (torch.Size, "torch.Size", list, torch.Size),
    (TorchVersion, "torch.version", str, TorchVersion),
)


def is_flat(tensor: torch.Tensor) -> bool:
    """Whether its values lie in host memory, in row-major order."""
    return tensor.is_cpu and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def piece_of(name: str, tensor: torch.Tensor) -> Piece:
    """A dense tensor's values in row-major order. A dtype that safetensors lacks goes as bytes."""
    code = CODES.get(tensor.dtype)
    shape = tuple(tensor.shape)
    if code is None:
        code = "U8"
        shape = (*shape, tensor.element_size())
    if is_flat(tensor):
        return Piece(name, code, shape, tensor.nbytes, tensor.data_ptr(), tensor)
    tensor = tensor.detach()
    return Piece(name, code, shape, tensor.nbytes, 0, tensor, partial(_stream, tensor))


def copyable(tensor: torch.Tensor) -> torch.Tensor:
    """A view that can be copied: not every dtype has copy kernels, but each integer does."""
    if tensor.dtype in CODES or tensor.is_complex():
        return tensor
    return tensor.view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[tensor.element_size()])


def _stream(tensor: torch.Tensor) -> Iterator[blocks.Span]:
    """Bring a tensor to host memory a little at a time; each span lasts until the next."""
    if tensor.nbytes <= _CHUNK:
        tensor = copyable(tensor)
        chunk = torch.empty(tensor.shape, dtype=tensor.dtype, device=CPU).copy_(tensor)
        yield chunk.data_ptr(), chunk.nbytes
    elif len(tensor) == 1:
        yield from _stream(tensor[0])
    else:
        for rows in tensor.split(max(1, _CHUNK * len(tensor) // tensor.nbytes)):  # type: ignore[no-untyped-call]
            yield from _stream(rows)


def checked_sparse(
    layout: torch.layout, parts: list[Any], shape: list[int], coalesced: bool | None
) -> torch.Tensor:
    """Build a sparse tensor. Raises RuntimeError for indices that lie out of bounds."""
    options: dict[str, Any] = {"size": shape, "device": parts[0].device, "check_invariants": True}
    if layout is torch.sparse_coo:
        return torch.sparse_coo_tensor(*parts, is_coalesced=coalesced, **options)
    return torch.sparse_compressed_tensor(*parts, layout=layout, **options)


def _prefer_huge_pages(tensor: torch.Tensor) -> None:
    # Page faults are most of the cost of filling fresh memory.
    if tensor.nbytes >= blocks.BLOCK // 4 and hasattr(mmap, "MADV_HUGEPAGE"):
        slack = tensor.data_ptr() % mmap.PAGESIZE
        _madvise(tensor.data_ptr() - slack, tensor.nbytes + slack, mmap.MADV_HUGEPAGE)


def allocate(entry: TensorShape) -> torch.Tensor:
    """An unfilled tensor on the CPU, for a stored one."""
    tensor = torch.empty(entry.shape, dtype=DTYPES[entry.dtype], device=CPU)
    if entry.nbytes >= blocks.BLOCK // 4:
        _prefer_huge_pages(tensor)
    return tensor


def room_for(pieces: Sequence[Piece]) -> int:
    """The bytes of a buffer that `copy_into` can fill with these pieces."""
    return sum([piece.nbytes + -piece.nbytes % _ALIGN for piece in pieces])


def on_cuda(pieces: Sequence[Piece]) -> bool:
    return any(piece.owner.is_cuda for piece in pieces if piece.stream is not None)


def new_buffer(size: int, pinned: bool = False) -> torch.Tensor:
    with torch.inference_mode(False):  # or it could not be filled again outside that mode
        buffer = torch.empty(size, dtype=torch.uint8, device=CPU, pin_memory=pinned)
    if not pinned:
        _prefer_huge_pages(buffer)
    return buffer


def freeze(snapshot: Snapshot) -> Snapshot:
    """Copy the live tensors, so that later changes to them don't matter."""
    buffer = new_buffer(room_for(snapshot.pieces))
    copy_into(buffer, snapshot.pieces)
    return held_in(buffer, snapshot)


def copy_into(buffer: torch.Tensor, pieces: Sequence[Piece]) -> None:
    """Copy the pieces' bytes into `buffer`, one after another and each aligned."""
    base = buffer.data_ptr()
    offset = 0
    large = []
    devices = set()
    copy_short = blocks.copy_short
    for piece in pieces:
        size = piece.nbytes
        if piece.stream is not None:
            if size:
                source = copyable(piece.owner)
                target = buffer[offset : offset + size].view(source.dtype).view(source.shape)
                target.copy_(source, non_blocking=source.is_cuda)
                devices.add(source.device)
        elif size < blocks.SHORT:
            copy_short(base + offset, piece.address, size)
        else:
            large.append((base + offset, piece.address, size))
        offset += size + -size % _ALIGN
    _copy_all(large)
    for device in devices:
        if device.type == "cuda":
            torch.cuda.current_stream(device).synchronize()


def held_in(buffer: torch.Tensor, snapshot: Snapshot) -> Snapshot:
    """The snapshot of what `copy_into` made of its pieces."""
    address = buffer.data_ptr()
    pieces = []
    for piece in snapshot.pieces:
        pieces.append(Piece(piece.name, piece.dtype, piece.shape, piece.nbytes, address, buffer))
        address += piece.nbytes + -piece.nbytes % _ALIGN
    return replace(snapshot, tree_source=snapshot.tree, pieces=pieces)


def thaw(pieces: Sequence[Piece]) -> dict[str, torch.Tensor]:
    """Fresh tensors from frozen pieces."""
    tensors = {piece.name: allocate(piece) for piece in pieces}
    _copy_all([(tensors[piece.name].data_ptr(), piece.address, piece.nbytes) for piece in pieces])
    return tensors


def _copy_all(copies: list[tuple[int, int, int]]) -> None:
    """Make copies, each given as a target, a source and a size. Large ones use several cores."""
    large = []
    for target, source, size in copies:
        if size < blocks.SHORT:
            blocks.copy_short(target, source, size)
        else:
            starts = range(0, size, _CHUNK)
            large += [(target + i, source + i, min(_CHUNK, size - i)) for i in starts]
    blocks.in_parallel(lambda job: blocks.copy(*job), large, sum(job[2] for job in large))


def runs_of_bytes(tensor: torch.Tensor, starts: range, length: int) -> bytes:
    """Short runs of the bytes that `piece_of` would store, from any device or layout."""
    flat = copyable(tensor).resolve_conj().resolve_neg().reshape(-1).contiguous().view(torch.uint8)
    runs = torch.cat([flat[start : start + length] for start in starts])
    return runs.cpu().numpy().tobytes()


def assemble(
    wanted: Sequence[tuple[Sharded, Region]],
    read: Callable[[int, Collection[str]], Mapping[str, torch.Tensor]],
    own: int | None = None,
) -> list[torch.Tensor]:
    """Put regions of sharded tensors together, with one rank's chunks in memory at a time.

    ``read(rank, names)`` gives the chunks. Where replicas of a chunk differ, the rank `own`
    gets its own.
    """

    def empty(entry: Sharded, region: Region) -> torch.Tensor:
        nbytes = math.prod(region.shape) * ITEM_SIZES[entry.dtype]
        return allocate(TensorEntry(entry.name, entry.dtype, list(region.shape), nbytes))

    made: dict[int, torch.Tensor] = {}
    needs: dict[int, list[tuple[int, Region]]] = defaultdict(list)
    for index, (entry, region) in enumerate(wanted):
        for chunk, rank in entry.sources(own).items():
            common = region if chunk == region else chunk.overlap(region)
            if common is not None:
                needs[rank].append((index, common))
    for rank, overlaps in needs.items():
        chunks = read(rank, {wanted[index][0].name for index, _ in overlaps})
        for index, common in overlaps:
            entry, region = wanted[index]
            if (chunk := entry.chunks[rank]) == region:
                made[index] = chunks[entry.name]
                continue
            if index not in made:
                made[index] = empty(entry, region)
            made[index][common.within(region)] = chunks[entry.name][common.within(chunk)]
        del chunks
    return [made[i] if i in made else empty(*wanted[i]) for i in range(len(wanted))]
