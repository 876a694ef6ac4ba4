"""Sharded objects: DTensors, as FSDP2 and tensor parallelism make them, and ZeRO's optimizer.

Their modules are slow to import, and nothing of theirs can exist before the user has imported them.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from trialstore._errors import UnsupportedStateError
from trialstore._format import encode, tensors
from trialstore._format.container import Snapshot
from trialstore._format.shards import SPREAD, Region

_DTENSORS = "torch.distributed.tensor"


def _is(obj: Any, module: str, kind: str) -> bool:
    return isinstance(obj, getattr(sys.modules.get(module), kind, ()))


def has_process_group() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def dtensors() -> Any:
    """torch's module for them, or None if there can't be any."""
    return sys.modules.get(_DTENSORS) if has_process_group() else None


def is_dtensor(value: Any) -> bool:
    return type(value) is not torch.Tensor and _is(value, _DTENSORS, "DTensor")


def is_zero(obj: Any) -> bool:
    return _is(obj, "torch.distributed.optim", "ZeroRedundancyOptimizer")


def local(tensor: Any) -> Any:
    """What this rank has of it, in the same memory."""
    return tensor._local_tensor if is_dtensor(tensor) else tensor


def check_supported(name: str, obj: Any) -> None:
    why = None
    if is_zero(obj) and obj._overlap_with_ddp:
        why = "a ZeroRedundancyOptimizer with overlap_with_ddp=True is not supported. Turn that off"
    elif isinstance(obj, nn.Module) and "torch.distributed.fsdp" in sys.modules:
        first = "torch.distributed.fsdp", "FullyShardedDataParallel"
        if any(_is(layer, *first) for layer in obj.modules()):
            why = (
                "FullyShardedDataParallel is not supported. Use torch.distributed.fsdp.fully_shard"
            )
    if why is not None:
        raise UnsupportedStateError(f"Cannot track {name}: {why}.")


class Layout(NamedTuple):
    """How a DTensor is split, and what this rank has of it."""

    shape: tuple[int, ...]
    dims: tuple[int | None, ...]
    region: Region
    splits: int  # how many of its mesh's ranks have different regions, at most
    mesh: int  # the first rank of its mesh


class Layouts:
    """A cache of DTensors' layouts.

    Working one out takes as long as saving a small tensor, and most are alike.
    """

    def __init__(self) -> None:
        self._known: dict[Any, Layout] = {}

    def of(self, tensor: Any) -> Layout:
        """Raises UnsupportedStateError, with the cause alone."""
        key = tensor.shape, tensor.placements, tensor.device_mesh
        if (layout := self._known.get(key)) is None:
            layout = self._known[key] = _layout(tensor)
        own = tensor._local_tensor
        if type(own) not in (torch.Tensor, nn.Parameter) or own.layout is not torch.strided:
            raise UnsupportedStateError(
                f"a DTensor whose shards are {type(own).__name__}s of layout {own.layout} is not "
                "supported"
            )
        if own.dtype not in tensors.CODES:
            raise UnsupportedStateError(f"a DTensor of {own.dtype} is not supported")
        if own.shape != layout.region.shape and (own.numel() or all(layout.region.shape)):
            raise UnsupportedStateError(
                f"this DTensor's shard has the shape {tuple(own.shape)}, and its placements say "
                f"{layout.region.shape}"
            )
        return layout


def _layout(tensor: Any) -> Layout:
    dims: list[int | None] = []
    for index, placement in enumerate(tensor.placements):
        kind = type(placement).__name__
        dim = getattr(placement, "dim", None)
        # FSDP over tensor parallelism: together with the later split, each rank has one block.
        is_split_again = any(each.is_shard(dim) for each in tensor.placements[index + 1 :])
        if kind not in ("Shard", "Replicate") and not (kind == "_StridedShard" and is_split_again):
            raise UnsupportedStateError(
                f"a DTensor with the placement {placement!r} is not supported. Redistribute it to "
                "Shard or Replicate"
            )
        dims.append(None if dim is None else dim % tensor.dim())
    if tensor.device_mesh.get_coordinate() is None:
        raise UnsupportedStateError("a DTensor whose mesh leaves out this rank is not supported")
    chunk, *more = tensor.__create_chunk_list__()
    if more:
        raise UnsupportedStateError("a DTensor with several chunks on one rank is not supported")
    region = Region(tuple(chunk.offsets), tuple(chunk.sizes))
    mesh = tensor.device_mesh
    splits = math.prod(size for size, dim in zip(mesh.shape, dims, strict=True) if dim is not None)
    return Layout(tuple(tensor.shape), tuple(dims), region, splits, int(mesh.mesh.min()))


def encoded(state: Any, allow_pickle: bool, layouts: Layouts) -> tuple[Snapshot, dict[str, Layout]]:
    """With this rank's chunk in place of each DTensor, and the layouts of those by name."""
    stand_ins: dict[Any, torch.Tensor] = {}
    chunks: dict[int, tuple[torch.Tensor, Any, Layout]] = {}

    def stand_in(tensor: Any) -> torch.Tensor:
        # Not the chunk itself: all ranks must find the same ties, and an empty one has no address.
        layout = layouts.of(tensor)
        own = tensor._local_tensor
        storage = own.untyped_storage()
        if own.numel() and not storage.data_ptr():
            raise UnsupportedStateError("this DTensor has no values: it is freed, or on meta")
        if (memory := (id(storage), own.storage_offset(), own.dtype, layout)) not in stand_ins:
            new = stand_ins[memory] = torch.empty(1, dtype=torch.uint8, device=tensors.CPU)
            chunks[new.data_ptr()] = own, storage, layout
        return stand_ins[memory]

    snapshot = encode.encode(state, allow_pickle=allow_pickle, stand_in=stand_in)
    if not chunks:
        return snapshot, {}
    pieces = list(snapshot.pieces)
    found = {}
    for index, piece in enumerate(pieces):
        if piece.nbytes and piece.address in chunks:
            own, _, found[piece.name] = chunks[piece.address]
            pieces[index] = tensors.piece_of(piece.name, own)
    return replace(snapshot, pieces=pieces), found


def wrap(chunk: torch.Tensor, model: Any) -> torch.Tensor:
    """The DTensor, split as `model` is, of which this rank has `chunk`."""
    own = model._local_tensor
    if not chunk.numel():
        chunk = chunk.new_empty(own.shape)
    elif not own.is_contiguous():
        chunk = torch.empty_like(own, dtype=chunk.dtype).copy_(chunk)
    if chunk.dtype is own.dtype:  # `from_local` takes as long as reading a small tensor
        return type(model)(chunk.to(own.device), model._spec, requires_grad=False)  # type: ignore[no-any-return]
    form = {"shape": model.shape, "stride": model.stride()}
    made: torch.Tensor = type(model).from_local(
        chunk.to(own.device), model.device_mesh, model.placements, **form
    )
    return made


def as_live(tensor: Any, live: Any, layouts: Layouts) -> Any:
    """A whole tensor, split as `live` is if that is a DTensor of its shape."""
    if not is_dtensor(live) or is_dtensor(tensor) or getattr(tensor, "shape", None) != live.shape:
        return tensor
    own = layouts.of(live).region.within(Region.whole(tensor.shape))
    return wrap(tensor.detach()[own].clone(), live)  # a copy, so that the rest can be freed


def zero_state(optimizer: Any) -> dict[str, Any]:
    """As a plain optimizer's state dict, with the state of this rank's parameters alone.

    Its own ``state_dict`` needs all the state gathered on one rank, and is stale afterwards.
    """
    state = Optimizer.state_dict(optimizer)
    inner = optimizer.optim
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    mark = {SPREAD: owned(optimizer, parameters)} if optimizer.world_size > 1 else {}
    own = {index: inner.state[p] for index, p in enumerate(parameters) if p in inner.state}
    return {**state, "state": {**mark, **own}}


def owned(optimizer: Any, parameters: Iterable[Any]) -> list[int]:
    """The positions among `parameters` of those that this rank of a ZeRO optimizer updates."""
    mine = {id(p) for group in optimizer.optim.param_groups for p in group["params"]}
    return [index for index, parameter in enumerate(parameters) if id(parameter) in mine]


def zero_share(optimizer: Any, state: Mapping[str, Any]) -> dict[str, Any]:
    """Of a whole or partial saved state, the state dict for a ZeRO optimizer's inner one."""
    groups = []
    own = {}
    all_groups = state["param_groups"], optimizer.param_groups, optimizer.optim.param_groups
    for saved, outer, inner in zip(*all_groups, strict=True):
        indices = dict(zip(map(id, outer["params"]), saved["params"], strict=True))
        groups.append({**saved, "params": [indices[id(p)] for p in inner["params"]]})
        own.update({i: state["state"][i] for i in groups[-1]["params"] if i in state["state"]})
    return {"state": own, "param_groups": groups}
