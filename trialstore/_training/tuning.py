"""Let a fork train with the optimizer settings that it was built with.

Restoring would overwrite them with the parent's. So checkpoints record the settings of optimizers
and LR schedulers as they were built, and whatever the fork built differently is carried over. No
parameter's name has to be matched to a setting's.
"""

import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

Settings = dict[str, float]  # by path, such as "param_groups/0/lr"


def _map_numbers(value: Any, change: Callable[[str, Any], Any], path: str = "") -> Any:
    if isinstance(value, dict):
        mapped = value.copy()
        for key, item in value.items():
            if key not in ("state", "params"):
                mapped[key] = _map_numbers(item, change, f"{path}/{key}")
        return mapped
    if type(value) in (list, tuple):
        return type(value)(_map_numbers(v, change, f"{path}/{i}") for i, v in enumerate(value))
    if isinstance(value, numbers.Real) or (isinstance(value, torch.Tensor) and value.numel() == 1):
        return change(path[1:], value)
    return value


def as_built(objects: Mapping[str, Any]) -> dict[str, Settings]:
    built: dict[str, Settings] = {}

    def note(path: str, value: Any) -> None:
        if math.isfinite(value):
            built[name][path] = value if type(value) in (bool, int) else float(value)

    for name, obj in objects.items():
        if isinstance(obj, Optimizer | LRScheduler):
            built[name] = {}
            is_scheduler = isinstance(obj, LRScheduler)
            _map_numbers(obj.state_dict() if is_scheduler else _groups(obj), note)
    return built


def _groups(optimizer: Any) -> dict[str, Any]:
    return {"param_groups": optimizer.param_groups}


def retune(state: Any, old: Settings, new: Settings) -> Any:
    """`state`, as if it had been built with `new` instead of `old` and scheduled the same way."""

    def change(path: str, value: Any) -> Any:
        # A scheduled rate follows its base, since under a warm-up it is built as 0 either way.
        base = path.replace("_last_lr/", "base_lrs/")
        base = base.removesuffix("/lr") + "/initial_lr" if base.endswith("/lr") else base
        key = base if base in old and base in new else path
        if key not in old or key not in new or old[key] == new[key]:
            return value
        if value == old[key] or not old[key]:
            changed = new[key]
        else:
            changed = float(value) * new[key] / old[key]
            changed = round(changed) if type(value) is int else changed
        return torch.full_like(value, changed) if isinstance(value, torch.Tensor) else changed

    return _map_numbers(state, change)
