"""Capture tracked objects, and restore them in an order that does not depend on the caller's."""

import random
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

from trialstore._errors import RestoreError, TrialStoreError, UnsupportedStateError, warn
from trialstore._format import devices
from trialstore._torch import rng
from trialstore._torch.wrappers import Names

_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
# An optimizer's state follows its parameters, and a loader draws from generators as it loads.
_ORDER: list[Any] = [nn.Module, Optimizer, LRScheduler, object, DataLoader, _GENERATORS]
_LARGEST_PER_RANK = 1 << 20


def _has_state_dict(obj: Any) -> bool:
    return all(callable(getattr(obj, name, None)) for name in ("state_dict", "load_state_dict"))


def check_trackable(name: str, obj: Any) -> None:
    if isinstance(obj, type) or not (
        _has_state_dict(obj) or isinstance(obj, (*_GENERATORS, DataLoader))
    ):
        kind = f"the class {obj.__name__}" if isinstance(obj, type) else type(obj).__name__
        raise UnsupportedStateError(
            f"Cannot track {name}: {kind} is not an object with state_dict() and "
            "load_state_dict(), nor a generator. Keep plain values in run.state, and a lone "
            "parameter in a torch.nn.ParameterList."
        )


def _loader_generators(loader: Any) -> list[torch.Generator | None]:
    samplers = loader.sampler, getattr(loader.batch_sampler, "sampler", None)
    found = [getattr(holder, "generator", None) for holder in (loader, *samplers)]
    return [each if isinstance(each, torch.Generator) else None for each in found]


def capture(objects: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Each object's state, and the extras that its state leaves out but an exact resume needs."""
    states: dict[str, Any] = {}
    extras: dict[str, Any] = {}
    for name, obj in _in_order(objects):
        if isinstance(obj, nn.Module):
            names = Names(obj)
            states[name] = names.bare(obj.state_dict())
            in_eval = [path for path, layer in names.layers.items() if not layer.training]
            extras[name] = {"eval": True if len(in_eval) == len(names.layers) else in_eval}
        elif isinstance(obj, DataLoader):
            states[name] = obj.state_dict() if _has_state_dict(obj) else {}  # type: ignore[attr-defined]
            extras[name] = {"generators": [g and g.get_state() for g in _loader_generators(obj)]}
        elif _has_state_dict(obj):
            states[name] = obj.state_dict()
        elif isinstance(obj, torch.Generator):
            states[name] = obj.get_state()
        elif isinstance(obj, np.random.Generator):
            states[name] = obj.bit_generator.state
        elif isinstance(obj, np.random.RandomState):
            states[name] = obj.get_state(legacy=False)
        else:
            states[name] = rng.python_state(obj)
    return {name: states[name] for name in objects}, extras


def _in_order(objects: Mapping[str, Any]) -> list[tuple[str, Any]]:
    def place(item: tuple[str, Any]) -> tuple[int, str]:
        name, obj = item
        kinds = [i for i, kind in enumerate(_ORDER) if kind is not object and isinstance(obj, kind)]
        return kinds[0] if kinds else _ORDER.index(object), name

    return sorted(objects.items(), key=place)


def restore(
    objects: Mapping[str, Any], states: Mapping[str, Any], extras: Mapping[str, Any], origin: str
) -> None:
    for name, obj in _in_order(objects):
        try:
            _restore_one(name, obj, states[name], extras.get(name, {}))
        except (TrialStoreError, Warning):
            raise
        except Exception as error:
            raise RestoreError(f"Cannot restore {name} from {origin}: {error}") from error


def _restore_one(name: str, obj: Any, state: Any, extra: dict[str, Any]) -> None:
    if isinstance(obj, nn.Module):
        obj.load_state_dict(Names(obj).live(state))
    elif isinstance(obj, DataLoader):
        if _has_state_dict(obj):
            _restore_loader(name, obj, state)
        saved = extra.get("generators", ())
        for generator, generator_state in zip(_loader_generators(obj), saved, strict=False):
            if generator is not None and generator_state is not None:
                generator.set_state(generator_state)
    elif isinstance(obj, Optimizer):
        _restore_optimizer(name, obj, state)
    elif _has_state_dict(obj):
        obj.load_state_dict(onto_devices_of(obj.state_dict, state))
    elif isinstance(obj, torch.Generator):
        obj.set_state(state)
    elif isinstance(obj, np.random.Generator):
        obj.bit_generator.state = state
    elif isinstance(obj, np.random.RandomState):
        obj.set_state(state)
    else:
        rng.set_python_state(obj, state)


def restore_modes(objects: Mapping[str, Any], extras: Mapping[str, Any]) -> None:
    """Put each layer back in train or eval mode, which a state_dict does not record."""
    for name, obj in objects.items():
        if isinstance(obj, nn.Module) and "eval" in extras.get(name, {}):
            in_eval = extras[name]["eval"]
            in_eval = in_eval if in_eval is True else set(in_eval)
            for path, layer in Names(obj).layers.items():
                if layer.training == (in_eval is True or path in in_eval):
                    layer.train(not layer.training)


def _restore_optimizer(name: str, optimizer: Optimizer, state: Any) -> None:
    def settings() -> set[str]:
        return {key for group in optimizer.param_groups for key in group}

    # torch takes another class's settings without a word, and fails at the next step.
    own = settings() & set(getattr(optimizer, "defaults", ()))
    optimizer.load_state_dict(state)
    if lost := sorted(own - settings()):
        warn(
            f"The saved state of {name} lacks {type(optimizer).__name__}'s settings {lost}. If the "
            "optimizer's class has changed, go back to the old one, or use a new experiment."
        )


def _restore_loader(name: str, loader: Any, state: Any) -> None:
    earlier = getattr(loader, "_iterator", None)
    earlier = None if earlier is None else weakref.ref(earlier)
    loader.load_state_dict(state)
    if earlier is not None and earlier() is not None:
        warn(
            f"An iterator over {name} was made before the loop, so it starts its epoch anew and "
            "this resume is not exact. Call iter() inside the loop, or in a generator function."
        )
    # A StatefulDataLoader draws a seed when it next makes an iterator. This has it do so now,
    # before the RNGs are restored, rather than where an uninterrupted run draws nothing.
    loader.state_dict()


def _tensors(value: Any, path: tuple[Any, ...] = ()) -> dict[tuple[Any, ...], torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return {path: value}
    if not isinstance(value, Mapping | list | tuple):
        return {}
    items = value.items() if isinstance(value, Mapping) else enumerate(value)
    return {p: t for key, item in items for p, t in _tensors(item, (*path, key)).items()}


def onto_devices_of(present_state: Callable[[], Any], state: Any) -> Any:
    """Modules and optimizers do this for themselves; an object that just assigns does not."""
    if not _tensors(state):
        return state
    present = _tensors(present_state())
    return devices.map_tensors(
        state, lambda tensor, path: tensor.to(present[path].device) if path in present else tensor
    )


def generator_names(objects: Mapping[str, Any]) -> list[str]:
    return [name for name, obj in objects.items() if isinstance(obj, (*_GENERATORS, DataLoader))]


def per_rank(objects: Mapping[str, Any]) -> dict[str, Any]:
    """The objects that each rank has its own of. The rest are replicas, saved by rank 0 alone."""

    def is_replica(obj: Any) -> bool:
        if isinstance(obj, (*_GENERATORS, DataLoader, torch.utils.data.Dataset)):
            return False
        if isinstance(obj, nn.Module | Optimizer):
            return True
        if isinstance(obj, torch.utils.data.Sampler):
            return False
        return sum(t.nbytes for t in _tensors(obj.state_dict()).values()) > _LARGEST_PER_RANK

    return {name: obj for name, obj in objects.items() if not is_replica(obj)}


def modules_with_tensors_of(nbytes: int, objects: Mapping[str, Any]) -> dict[str, Any]:
    def is_large(tensor: torch.Tensor) -> bool:
        return not nn.parameter.is_lazy(tensor) and tensor.numel() * tensor.itemsize >= nbytes

    return {
        name: obj
        for name, obj in objects.items()
        if isinstance(obj, nn.Module) and any(map(is_large, [*obj.parameters(), *obj.buffers()]))
    }


def trained_addresses(objects: Mapping[str, Any]) -> set[int]:
    """Where the tensors lie that training is sure to change."""
    found: list[Any] = []
    for obj in objects.values():
        if isinstance(obj, nn.Module):
            found += [p for p in obj.parameters() if p.is_leaf and p.grad is not None]
        elif isinstance(obj, Optimizer):
            found += [p for p, state in obj.state.items() if state]
            found += _tensors(list(obj.state.values())).values()
    dense = (t for t in found if isinstance(t, torch.Tensor) and t.layout is torch.strided)
    return {tensor.data_ptr() for tensor in dense}
