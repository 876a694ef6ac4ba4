"""Warn about the set-ups that are known to resume inexactly."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader


def inexact_setups(objects: Mapping[str, Any]) -> Iterator[str]:
    modules = [obj for obj in objects.values() if isinstance(obj, torch.nn.Module)]
    known = {id(obj) for obj in objects.values()}
    known.update(id(parameter) for module in modules for parameter in module.parameters())
    # An object of the user's own may save an optimizer or parameters where we can't see them.
    opaque = any(
        hasattr(obj, "state_dict") and not type(obj).__module__.startswith("torch")
        for obj in objects.values()
        if not isinstance(obj, torch.nn.Module | Optimizer | LRScheduler)
    )
    for name, obj in objects.items():
        if isinstance(obj, DataLoader) and obj.persistent_workers:
            yield (
                f"{name} has persistent_workers=True. Its workers' random state can't be saved, "
                "so a resumed trial will differ from an uninterrupted one."
            )
        if opaque:
            continue
        if isinstance(obj, LRScheduler) and id(getattr(obj, "optimizer", obj)) not in known:
            yield f"{name}'s optimizer is not tracked, so a resume loses the learning rate."
        if isinstance(obj, Optimizer):
            parameters = (p for group in obj.param_groups for p in group["params"])
            if count := sum(id(parameter) not in known for parameter in parameters):
                yield (
                    f"{name} updates {count} parameters that are in no tracked module, so a resume "
                    "loses their values."
                )
    if torch.backends.cudnn.benchmark and torch.cuda.is_available():
        yield "With cudnn.benchmark on, each process may pick other kernels, so resumes can differ."
