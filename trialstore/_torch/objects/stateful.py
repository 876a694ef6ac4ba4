"""Capture the objects that have a state of their own, which are called *members*.

They are torch's modules, optimizers, schedulers and scalers, random generators, and any tracked
object with ``state_dict`` and ``load_state_dict``. Each is saved with its *extras*: what that
state leaves out, but an exact resume needs. `loading` is the inverse.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

from trialstore._errors import UnsupportedStateError
from trialstore._torch import rng
from trialstore._torch.base import naming, references, sharding, trees
from trialstore._torch.base.attributes import has_state_dict
from trialstore._torch.base.references import Scope
from trialstore._torch.objects import modules, optimizers, settings
from trialstore._torch.rng import GENERATORS

TORCHS = (nn.Module, Optimizer, LRScheduler, torch.amp.GradScaler)
# An optimizer's state follows its parameters, and a loader draws from generators as it loads.
_ORDER: list[Any] = [nn.Module, Optimizer, LRScheduler, object, DataLoader, GENERATORS]


def check_trackable(name: str, obj: Any) -> None:
    """Refuse what a restore could not change in place."""
    if isinstance(obj, type):
        raise UnsupportedStateError(
            f"Cannot track {name}: it is the class {obj.__name__}. Track an object of that class."
        )
    if type(obj) in trees.SCALARS or isinstance(obj, np.generic):
        raise UnsupportedStateError(
            f"Cannot track {name}: a {type(obj).__name__} can't be changed in place. The loop "
            "keeps such a variable by itself, and under a trainer it belongs in run.state."
        )
    sharding.check_supported(name, obj)


def is_stateful_loader(obj: Any) -> bool:
    return isinstance(obj, DataLoader) and has_state_dict(naming.base_loader(obj))


def is_member(obj: Any, is_tracked: bool) -> bool:
    """Whether it is saved by a state of its own, and not only by its attributes."""
    if isinstance(obj, (*TORCHS, *GENERATORS)):
        return type(obj).__name__ != "SystemRandom"
    if isinstance(obj, DataLoader):
        return is_tracked or is_stateful_loader(obj)
    if is_tracked:
        return has_state_dict(obj)
    return has_state_dict(type(obj)) and settings.is_scheduler(obj)


def rank_of(obj: Any) -> int:
    """Its turn in a restore."""
    turns = (at for at, kind in enumerate(_ORDER) if kind is not object and isinstance(obj, kind))
    return next(turns, _ORDER.index(object))


def in_order(objects: Mapping[Any, Any]) -> list[tuple[Any, Any]]:
    """In the order of a restore, which does not depend on the caller's."""
    return sorted(objects.items(), key=lambda item: (rank_of(item[1]), str(item[0])))


def saved_tensors(module: nn.Module) -> list[torch.Tensor]:
    """The parameters and buffers that its state dict has."""
    found: list[torch.Tensor | None] = []
    layers = naming.Names(module).layers.values()
    for layer in layers:
        found += naming.parameters(layer).values()
        found += [t for k, t in naming.buffers(layer).items() if naming.is_saved_buffer(layer, k)]
    tensors = [tensor for tensor in found if tensor is not None]
    if not any(map(naming.has_own_saving, layers)):
        return tensors
    in_state = set(map(_memory_of, trees.tensors(module.state_dict()).values()))
    return [tensor for tensor in tensors if _memory_of(tensor) in {None, *in_state}]


def _memory_of(tensor: torch.Tensor) -> int | None:
    is_usual = type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout is torch.strided
    return tensor.data_ptr() if is_usual else None


def state_of(obj: Any) -> Any:
    if isinstance(obj, DataLoader):
        return obj.state_dict() if is_stateful_loader(obj) else {}  # type: ignore[attr-defined]
    if has_state_dict(obj):
        return sharding.zero_state(obj) if sharding.is_zero(obj) else obj.state_dict()
    if isinstance(obj, torch.Generator):
        return obj.get_state()
    if isinstance(obj, np.random.Generator):
        return obj.bit_generator.state
    if isinstance(obj, np.random.RandomState):
        return obj.get_state(legacy=False)
    return rng.python_state(obj)


def set_random_state(generator: Any, state: Any) -> None:
    """The inverse of `state_of`, for a generator of random numbers."""
    if isinstance(generator, torch.Generator | np.random.RandomState):
        generator.set_state(state)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        rng.set_python_state(generator, state)


def state_if_any(obj: Any) -> Any:
    """Its state dict, or None. It may have none before its first step or its first load."""
    with suppress(Exception):
        return obj.state_dict()
    return None


def loader_generators(loader: Any) -> list[torch.Generator | None]:
    """The loader's own generator, and those of its samplers."""
    samplers = loader.sampler, getattr(loader.batch_sampler, "sampler", None)
    found = [getattr(owner, "generator", None) for owner in (loader, *samplers)]
    return [each if isinstance(each, torch.Generator) else None for each in found]


def loader_states(loader: Any) -> list[torch.Tensor | None]:
    return [None if each is None else each.get_state() for each in loader_generators(loader)]


def is_torchs_optimizer(obj: Any) -> bool:
    return type(obj).__module__.startswith("torch.optim.")


class Member:
    """One member, and what a capture needs to know of how it was as the loop began.

    Attributes:
        built: The settings that it was built with.
    """

    def __init__(self, obj: Any, scope: Scope) -> None:
        self._obj = obj
        self.built = settings.as_built({"": obj}, scope).get("", {})
        self._groups = len(obj.param_groups) if isinstance(obj, Optimizer) else 0
        self.has_extra_state = False
        state = None
        if isinstance(obj, nn.Module):
            names = scope.layout(obj)
            self._module = modules.StartOfModule(names)
            self.has_extra_state = modules.has_extra_state(names)
            if self.has_extra_state:
                state = modules.extra_states(names.bare(state_if_any(obj) or {}))
        elif not isinstance(obj, (Optimizer, DataLoader, *GENERATORS)):
            state = state_if_any(obj)
        self._leaves = references.identities(state)

    def capture(
        self, name: str, state: Any, scope: Scope, watched: Collection[int], is_tracked: bool
    ) -> tuple[Any, dict[str, Any]]:
        """Its `state` as it is stored, and its extras. `watched` has the graph's objects' ids."""
        obj = self._obj

        def detach(state: Any) -> tuple[Any, dict[str, Any]]:
            return references.detach(name, state, scope, self._leaves, watched, is_tracked)

        if isinstance(obj, nn.Module):
            names = scope.layout(obj)
            state = names.bare(state)
            own, notes = detach(modules.extra_states(state))
            state = trees.replaced(state, {(key,): value for key, value in own.items()})
            return state, {**modules.modes(names), **self._module.changes(names, state), **notes}
        if isinstance(obj, DataLoader):
            return state, {"generators": loader_states(obj)}
        if isinstance(obj, Optimizer):
            notes = optimizers.notes(obj, state, self._groups, scope)
            return (state if is_torchs_optimizer(obj) else detach(state)[0]), notes
        return (state, {}) if isinstance(obj, GENERATORS) else detach(state)
