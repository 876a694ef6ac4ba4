"""Give a loaded state's tensors the sharding that the live objects have now, whatever they had."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, Protocol

import torch
from torch import nn
from torch.optim import Optimizer

from trialstore._errors import RestoreError, UnsupportedStateError
from trialstore._format.devices import map_tensors
from trialstore._format.shards import SPREAD, Region
from trialstore._torch.base import sharding, trees
from trialstore._torch.base.references import Scope
from trialstore._torch.objects import optimizers

Saved = tuple[Any, Any, Mapping[str, Any]]  # an object, its saved state, and its extras
Dims = Sequence[int | None]


class Chunks(Protocol):
    """The values of the tensors in a state that only stand for DTensors."""

    def dims(self, tensor: torch.Tensor) -> Dims | None: ...

    def read(self, wanted: Sequence[tuple[torch.Tensor, Region]]) -> list[torch.Tensor]: ...


def _parameters(optimizer: Optimizer, extra: Mapping[str, Any], scope: Scope) -> list[Any]:
    """In the order in which they were saved."""
    names = [name for group in extra.get("parameters", ()) for name in group]
    if names and all(name in scope.parameters for name in names):
        return [scope.parameters[name] for name in names]
    return [p for group in optimizer.param_groups for p in group["params"]]


def has_its_share(members: Sequence[Saved], scope: Scope) -> bool:
    """Whether each optimizer that was saved in shares would be given the one that it needs."""
    for obj, saved, extra in members:
        if optimizers.is_standard(saved) and SPREAD in saved["state"]:
            now = sharding.is_zero(obj) and sharding.owned(obj, _parameters(obj, extra, scope))
            if now != saved["state"][SPREAD]:
                return False
    return True


class _Likenesses:
    """For each saved tensor, the live one that it is to be sharded like, if that is known."""

    def __init__(self, scope: Scope, chunks: Chunks | None) -> None:
        self._scope = scope
        self._chunks = chunks
        self.by_id: dict[int, torch.Tensor] = {}
        self._meshes: list[Any] = []

    def add(self, obj: Any, saved: Any, extra: Mapping[str, Any]) -> None:
        if isinstance(obj, Optimizer):
            pairs: list[tuple[torch.Tensor, Any]] = list(self._of_optimizer(obj, saved, extra))
        else:
            live = trees.tensors(self._state_of(obj)) if trees.tensors(saved) else {}
            pairs = [(t, live[path]) for path, t in trees.tensors(saved).items() if path in live]
        for tensor, model in pairs:
            if sharding.is_dtensor(model) and model.device_mesh not in self._meshes:
                self._meshes.append(model.device_mesh)
            if not sharding.is_dtensor(model) or model.shape == tensor.shape:
                self.by_id.setdefault(id(tensor), model)

    def _state_of(self, obj: Any) -> Any:
        if isinstance(obj, nn.Module):
            state = obj.state_dict()
            return self._scope.layout(obj).bare(state)
        if isinstance(obj, dict):
            return obj
        if not isinstance(obj, torch.utils.data.DataLoader):  # asking would make its iterator
            with suppress(Exception):  # it may have no state before it has loaded one
                return obj.state_dict()
        return None

    def _of_optimizer(
        self, optimizer: Optimizer, saved: Any, extra: Mapping[str, Any]
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        if not optimizers.is_standard(saved):
            return
        indices = [index for group in saved["param_groups"] for index in group["params"]]
        parameters = _parameters(optimizer, extra, self._scope)
        for index, parameter in zip(indices, parameters, strict=False):
            for path, tensor in trees.tensors(saved["state"].get(index, {})).items():
                dims = self._dims(tensor)
                is_alike = tensor.shape == parameter.shape and path != ("step",)
                if is_alike or not sharding.is_dtensor(parameter):
                    yield tensor, parameter
                elif dims or tensor.dim():  # such as a factor of the second moment
                    yield tensor, _like(tensor, parameter.device_mesh, dims)

    def _dims(self, tensor: torch.Tensor) -> Dims | None:
        return None if self._chunks is None else self._chunks.dims(tensor)

    def of(self, tensor: torch.Tensor) -> torch.Tensor | None:
        dims = self._dims(tensor)
        if id(tensor) not in self.by_id and dims and self._meshes:
            fitting = [mesh for mesh in self._meshes if mesh.ndim == len(dims)]
            self.by_id[id(tensor)] = _like(tensor, (fitting or self._meshes)[0], dims)
        return self.by_id.get(id(tensor))


def _like(tensor: torch.Tensor, mesh: Any, dims: Dims | None) -> torch.Tensor:
    kinds = sharding.dtensors()
    dims = dims if dims and len(dims) == mesh.ndim else [None] * mesh.ndim
    placements = [kinds.Replicate() if dim is None else kinds.Shard(dim) for dim in dims]
    model: torch.Tensor = kinds.empty(tuple(tensor.shape), device_mesh=mesh, placements=placements)
    return model


def fit(state: Any, members: Sequence[Saved], scope: Scope, chunks: Chunks | None = None) -> None:
    """Replace the tensors in `state`, which holds the members' saved states, in place."""
    models = _Likenesses(scope, chunks)
    layouts = sharding.Layouts()
    for member in members:
        models.add(*member)
    if chunks is None and not any(map(sharding.is_dtensor, models.by_id.values())):
        return
    regions: dict[int, tuple[torch.Tensor, Region]] = {}

    def choose(tensor: torch.Tensor, path: trees.Path) -> torch.Tensor:
        if sharding.is_dtensor(model := models.of(tensor)):
            try:
                regions[id(tensor)] = tensor, layouts.of(model).region
            except UnsupportedStateError as error:
                raise RestoreError(f"Cannot restore {trees.label(*path)}: {error}.") from None
        elif tensor.is_meta:
            regions[id(tensor)] = tensor, Region.whole(tensor.shape)
        return tensor

    map_tensors(state, choose)
    unread = [pair for pair in regions.values() if pair[0].is_meta]
    values = chunks.read(unread) if chunks is not None else []
    made = {id(pair[0]): value for pair, value in zip(unread, values, strict=True)}
    for key, (tensor, _) in regions.items():
        if key not in made:
            made[key] = sharding.as_live(tensor, models.by_id[key], layouts)
        elif sharding.is_dtensor(model := models.by_id.get(key)):
            made[key] = sharding.wrap(made[key], model)
    map_tensors(state, lambda tensor, path: made.get(id(tensor), tensor))
