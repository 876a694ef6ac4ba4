"""Record the settings that optimizers, schedulers and other objects were built with.

A setting is a number or word in an object's state as the loop starts, known by its path. So no
parameter's name has to be matched to a setting's.
"""

import functools
import inspect
import math
import numbers
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch
import xxhash
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

from trialstore._errors import warn
from trialstore._torch.base import attributes, naming
from trialstore._torch.base.references import Scope
from trialstore._torch.objects.optimizers import MACHINE_FLAGS
from trialstore._torch.rng import GENERATORS

BuiltSettings = dict[str, Any]  # JSON values by path, such as "param_groups/0/lr"

KEYWORD = "partial/"  # starts the path of an argument to a schedule's function
ATTRIBUTE = "attribute"  # starts the path of a scheduler's attribute, which it may not save
RUN_STATE = "run.state"
_LOSS = re.compile("Loss|Criterion")
_NOT_SETTINGS = ("state", "params", "param_names", *MACHINE_FLAGS)
_PROGRESS = ("last_epoch", "_step_count", "_last_lr", "T_cur")
_MOST_CLASSES = 1 << 16
_MOST = 256  # of an object of unknown kind, whose state may be data


def is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) or (
        isinstance(value, torch.Tensor) and value.numel() == 1 and not value.is_meta
    )


def is_scheduler(obj: Any) -> bool:
    """Of any make: it holds an optimizer or a scheduler, and no model."""
    if isinstance(obj, LRScheduler | Optimizer | nn.Module):
        return isinstance(obj, LRScheduler)
    held = attributes.of(obj).values()
    drives = any(isinstance(each, Optimizer | LRScheduler) for each in held)
    return drives and not any(isinstance(each, nn.Module) for each in held)


def map_settings(value: Any, change: Callable[[str, Any], Any], path: str = "") -> Any:
    if value is None or isinstance(value, str | Counter) or is_number(value):
        return change(path[1:], value)
    if path.count("/") > 8:
        return value
    if isinstance(value, dict):
        mapped = value.copy()
        for key, item in value.items():
            if isinstance(key, str | int) and key not in _NOT_SETTINGS:
                mapped[key] = map_settings(item, change, f"{path}/{key}")
        return mapped
    if type(value) in (list, tuple):
        return type(value)(map_settings(v, change, f"{path}/{i}") for i, v in enumerate(value))
    return value


def flat(state: Any, with_tensors: bool = True) -> BuiltSettings:
    found: BuiltSettings = {}

    def note(path: str, value: Any) -> None:
        if isinstance(value, Counter):  # MultiStepLR's milestones
            if with_tensors:
                found[path] = [int(x) if x == int(x) else float(x) for x in value.elements()]
        elif isinstance(value, torch.Tensor) and not with_tensors:
            pass
        elif type(value) in (bool, int) or not is_number(value):
            found[path] = value
        elif math.isfinite(value):
            found[path] = int(value) if isinstance(value, numbers.Integral) else float(value)

    map_settings(state, note)
    return found


def as_built(objects: Mapping[str, Any], scope: Scope) -> dict[str, BuiltSettings]:
    built: dict[str, BuiltSettings] = {}
    for name, obj in objects.items():
        if isinstance(obj, Optimizer):
            built[name] = flat({"param_groups": obj.param_groups})
        elif isinstance(obj, LRScheduler):
            built[name] = flat(obj.state_dict()) | dict(_in_functions(obj))
        elif isinstance(obj, nn.Module):
            built[name] = {k: digest(t) for k, (t, _) in buffers(scope.layout(obj)).items()}
        elif not isinstance(obj, (DataLoader, *GENERATORS)):
            with suppress(Exception):  # it may have no state before its first step
                built[name] = _of_any(obj)
    return {name: settings for name, settings in built.items() if settings}


def buffers(names: naming.Names) -> dict[str, tuple[torch.Tensor, bool]]:
    """Those that may be settings: single floats, and those of a loss, which are marked True."""
    return {
        f"{path}.{name}" if path else name: (buffer, is_loss)
        for path, layer in names.layers.items()
        for name, buffer in naming.buffers(layer).items()
        if type(buffer) is torch.Tensor and buffer.is_floating_point() and not buffer.is_meta
        if (is_loss := bool(_LOSS.search(type(layer).__name__))) or buffer.numel() == 1
        if buffer.layout is torch.strided and buffer.numel() <= _MOST_CLASSES
    }


def digest(tensor: torch.Tensor) -> str:
    return xxhash.xxh3_64_hexdigest(tensor.detach().cpu().double().numpy().tobytes())


def of_run_state(state: dict[str, Any]) -> BuiltSettings:
    """Its floats. Its whole numbers are counters and seeds."""
    return {
        key: v
        for key, v in state.items()
        if type(key) is str and type(v) is float and key not in _NOT_SETTINGS and math.isfinite(v)
    }


def _of_any(obj: Any) -> BuiltSettings:
    own = {ATTRIBUTE: dict(attributes.of(obj))} if is_scheduler(obj) else {}
    found = (flat(obj.state_dict(), with_tensors=False) | flat(own, with_tensors=False)).items()
    # An optimizer inside it has settings under its own name. Words are mostly paths.
    kinds = (bool, int, float, str) if is_scheduler(obj) else (bool, int, float)
    kept = [(path, v) for path, v in found if type(v) in kinds and "param_groups/" not in path]
    return dict(sorted(kept, key=lambda item: item[0].count("/"))[:_MOST])


def _in_functions(scheduler: LRScheduler) -> Iterator[tuple[str, int]]:
    """The lengths that a LambdaLR's function was given, as Transformers' schedules are."""
    for function in getattr(scheduler, "lr_lambdas", ())[:1]:
        given: Mapping[str, Any] = {}
        if isinstance(function, functools.partial):
            given = function.keywords
        elif inspect.isfunction(function):
            with suppress(ValueError):  # a variable that is not set yet
                given = inspect.getclosurevars(function).nonlocals
        kind = KEYWORD if isinstance(function, functools.partial) else "closure/"
        yield from ((kind + key, value) for key, value in given.items() if type(value) is int)


def differences(old: BuiltSettings, new: BuiltSettings) -> dict[str, tuple[Any, Any]]:
    """Old and new, by path, leaving out what only follows from another setting."""

    def base(settings: BuiltSettings, path: str) -> Any:
        # Under a scheduler, the rate is the schedule's first value.
        initial = path.removesuffix("lr") + "initial_lr" if path.endswith("/lr") else path
        return settings.get(initial, settings[path])

    paths = [p for p in old if p in new and not set(p.split("/")).intersection(_PROGRESS)]
    pairs = {path: (base(old, path), base(new, path)) for path in paths}
    return {path: pair for path, pair in pairs.items() if pair[0] != pair[1]}


def keep_saved(
    objects: Mapping[str, Any],
    states: Mapping[str, Any],
    old: Mapping[str, BuiltSettings],
    new: Mapping[str, BuiltSettings],
    origin: str,
) -> None:
    """For a resume that is no fork: put the `old` settings in `new`, and warn if they differ."""
    changes: dict[str, str] = {}
    for name in sorted(old.keys() & new.keys() & states.keys()):
        if new[name] == old[name]:
            continue
        if isinstance(objects[name], Optimizer) or is_scheduler(objects[name]):
            change = next(_lost_settings(old[name], new[name], flat(states[name])), None)
            if change is not None:
                changes.setdefault(change, name)
        for path in sorted(old[name].keys() & new[name].keys()):
            if not path.startswith(KEYWORD):
                new[name][path] = old[name][path]
            elif new[name][path] != old[name][path]:
                warn(
                    f"{name}'s function has {path.removeprefix(KEYWORD)}={new[name][path]}, and "
                    f"had {old[name][path]} at {origin}. A function is not saved, so the schedule "
                    "changes here. To keep the schedule, give it the old value."
                )
    if changes:
        listed = "; ".join(f"{name}'s {change}" for change, name in changes.items())
        warn(
            f"The objects were built with other settings than those of {origin}: {listed}. A "
            "resume keeps the saved ones. To train on with the new ones, fork the trial."
        )


def _lost_settings(old: BuiltSettings, new: BuiltSettings, saved: BuiltSettings) -> Iterator[str]:
    for path, (then, now) in differences(old, new).items():
        # What is not in the state is not restored, and what equals it is no loss.
        if saved.get(path, now) != now:
            name = path.rpartition("/")[2] if "param_groups/" in path else path
            yield f"{name} is {now}, not {then}"
