"""Warn about the set-ups that are known to resume inexactly."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

from trialstore._torch import rng
from trialstore._torch.base.references import Scope


def inexact_setups(
    objects: Mapping[str, Any], scope: Scope, held: Collection[int]
) -> Iterator[str]:
    """`scope` has the nested ones too, and `held` the ids of the tensors in ``run.state``."""
    members = scope.objects
    known = {*held, *map(id, members.values()), *map(id, scope.parameters.values())}
    # An object of the user's own may save an optimizer or parameters where we can't see them.
    opaque = any(
        hasattr(obj, "state_dict") and not type(obj).__module__.startswith("torch")
        for obj in objects.values()
        if not isinstance(obj, torch.nn.Module | Optimizer | LRScheduler)
    )
    for name, obj in members.items():
        if isinstance(obj, DataLoader) and obj.persistent_workers:
            yield (
                f"{name} has persistent_workers=True. Its workers' random state can't be saved, "
                "so a resumed trial will differ from an uninterrupted one."
            )
        if isinstance(obj, torch.nn.Module) and scope.devices:
            yield from _unsaved_generators(name, obj)
        if opaque or name not in objects:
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
    if torch.backends.cudnn.benchmark and rng.uses_cuda():
        yield "With cudnn.benchmark on, each process may pick other kernels, so resumes can differ."


def _unsaved_generators(name: str, module: torch.nn.Module) -> Iterator[str]:
    kinds = {parameter.device.type for parameter in module.parameters()}
    for kind in sorted(kinds - {"cpu", "cuda", "meta"}):
        yield (
            f"{name} is on the device {kind}, whose random generator is not saved, so dropout and "
            "noise there differ after a resume. Call torch.manual_seed at the start of each step."
        )
    for layer in module.modules() if "cuda" in kinds and torch.backends.cudnn.enabled else ():
        if isinstance(layer, torch.nn.RNNBase) and layer.dropout and layer.num_layers > 1:
            yield (
                f"{name} has a {type(layer).__name__} with dropout, whose random state cuDNN keeps "
                "to itself, so a resume is not exact. Put nn.Dropout between single layers."
            )
            return
