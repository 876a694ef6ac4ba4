"""Let a fork train with the optimizer settings that it was built with.

Restoring would overwrite them with the parent's. So checkpoints record the settings of optimizers
and LR schedulers as they were built, and whatever the fork built differently is carried over. No
parameter's name has to be matched to a setting's.
"""

import copy
import math
import numbers
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch.optim import Optimizer, lr_scheduler
from torch.optim.lr_scheduler import LRScheduler, SequentialLR

Settings = dict[str, Any]  # JSON values by path, such as "param_groups/0/lr"

_NOT_SETTINGS = ("state", "params", "param_names")
# Their get_lr does not depend on the present rate.
_FORMULAS = lr_scheduler.CosineAnnealingWarmRestarts, lr_scheduler.CyclicLR, lr_scheduler.OneCycleLR
# What an optimizer makes, as zeros, only at its first step and only if the setting is on.
_BUFFERS = {
    torch.optim.Adam: {"amsgrad": "max_exp_avg_sq"},
    torch.optim.AdamW: {"amsgrad": "max_exp_avg_sq"},
    torch.optim.RMSprop: {"momentum": "momentum_buffer", "centered": "grad_avg"},
}


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) or (
        isinstance(value, torch.Tensor) and value.numel() == 1
    )


def _map_settings(value: Any, change: Callable[[str, Any], Any], path: str = "") -> Any:
    if value is None or isinstance(value, str | Counter) or _is_number(value):
        return change(path[1:], value)
    if isinstance(value, dict):
        mapped = value.copy()
        for key, item in value.items():
            if key not in _NOT_SETTINGS:
                mapped[key] = _map_settings(item, change, f"{path}/{key}")
        return mapped
    if type(value) in (list, tuple):
        return type(value)(_map_settings(v, change, f"{path}/{i}") for i, v in enumerate(value))
    return value


def as_built(objects: Mapping[str, Any]) -> dict[str, Settings]:
    built: dict[str, Settings] = {}

    def note(path: str, value: Any) -> None:
        if isinstance(value, Counter):  # MultiStepLR's milestones
            built[name][path] = [int(x) if x == int(x) else float(x) for x in value.elements()]
        elif type(value) in (bool, int) or not _is_number(value):
            built[name][path] = value
        elif math.isfinite(value):
            built[name][path] = int(value) if isinstance(value, numbers.Integral) else float(value)

    for name, obj in objects.items():
        if isinstance(obj, Optimizer | LRScheduler):
            built[name] = {}
            is_scheduler = isinstance(obj, LRScheduler)
            _map_settings(obj.state_dict() if is_scheduler else _groups(obj), note)
    return built


def _groups(optimizer: Any) -> dict[str, Any]:
    return {"param_groups": optimizer.param_groups}


def retune(
    objects: Mapping[str, Any],
    saved: Mapping[str, Any],
    old: Mapping[str, Settings],
    new: Mapping[str, Settings],
) -> dict[str, Any]:
    """`saved`, as if its objects had been built with `new` instead of `old` and run as far."""
    changed = {name for name in objects.keys() & old.keys() & new.keys() if old[name] != new[name]}
    tuned = {**saved, **{name: _carry_over(saved[name], old[name], new[name]) for name in changed}}
    names = {id(obj): name for name, obj in objects.items()}
    for name, obj in objects.items():
        optimizer = names.get(id(getattr(obj, "optimizer", None)))
        if isinstance(obj, Optimizer) and name in changed:
            _add_buffers(obj, tuned[name])
        elif isinstance(obj, LRScheduler) and optimizer and {name, optimizer} & changed:
            # A scheduler would take a step late to the new curve, or from the present rate never.
            before, groups = saved[optimizer]["param_groups"], tuned[optimizer]["param_groups"]
            curves = _curve(obj, saved[name], before), _curve(obj, tuned[name], groups)
            for index, (then, now) in enumerate(zip(*curves, strict=False)):
                if math.isclose(before[index]["lr"], then["lr"], abs_tol=1e-15):
                    groups[index].update(now, lr=_like(groups[index]["lr"], now["lr"]))
                    tuned[name]["_last_lr"][index] = _like(groups[index]["lr"], now["lr"])
    return tuned


def _like(model: Any, value: Any) -> Any:
    return torch.full_like(model, value) if isinstance(model, torch.Tensor) else value


def _carry_over(state: Any, old: Settings, new: Settings) -> Any:
    def change(path: str, value: Any) -> Any:
        # A scheduled rate follows its base, since under a warm-up it is built as 0 either way.
        base = path.replace("_last_lr/", "base_lrs/")
        base = base.removesuffix("/lr") + "/initial_lr" if base.endswith("/lr") else base
        key = base if base in old and base in new else path
        if key not in old or key not in new or old[key] == new[key]:
            return value
        if isinstance(value, Counter):
            return Counter(new[key])
        if not all(map(_is_number, (value, old[key], new[key]))):
            return new[key]
        if value == old[key] or not old[key]:
            return _like(value, new[key])
        scaled = float(value) * new[key] / old[key]
        return _like(value, round(scaled) if isinstance(value, numbers.Integral) else scaled)

    return _map_settings(state, change)


def _curve(scheduler: Any, state: dict[str, Any], groups: list[Settings]) -> list[Settings]:
    """`groups` as the scheduler's formula sets them in `state`; none if it has no formula."""
    if isinstance(scheduler, SequentialLR):
        active = bisect_right(state["_milestones"], state["last_epoch"])
        return _curve(scheduler._schedulers[active], state["_schedulers"][active], groups)
    formula = "get_lr" if isinstance(scheduler, _FORMULAS) else "_get_closed_form_lr"
    if not hasattr(scheduler, formula):
        return []
    probe, groups = copy.copy(scheduler), [dict(group) for group in groups]
    # A state has only placeholders for the user's functions.
    vars(probe).update({k: v for k, v in state.items() if not callable(vars(probe).get(k))})
    probe.optimizer, probe._get_lr_called_within_step = SimpleNamespace(param_groups=groups), True
    rates = getattr(probe, formula)()  # which may also set the groups' momentum
    return [{**group, "lr": float(rate)} for group, rate in zip(groups, rates, strict=False)]


def _add_buffers(optimizer: Optimizer, state: dict[str, Any]) -> None:
    for setting, buffer in _BUFFERS.get(type(optimizer), {}).items():
        for group in state["param_groups"]:
            for own in (state["state"].get(index) for index in group["params"]):
                if own and group[setting] and buffer not in own:
                    own[buffer] = torch.zeros_like(own.get("exp_avg_sq", own.get("square_avg")))
