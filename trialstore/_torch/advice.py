"""Warn about the set-ups that resume from the right state, but with other noise."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader

from trialstore._torch import rng
from trialstore._torch.base.references import Scope


def inexact_setups(loaders: Mapping[str, DataLoader[Any]], scope: Scope) -> Iterator[str]:
    """The warnings for a loop with these loaders, by name, and the members in `scope`."""
    for name, loader in loaders.items():
        if loader.persistent_workers:
            yield (
                f"{name} has persistent_workers=True. Its workers' random state can't be saved, "
                "so a resumed trial will differ from an uninterrupted one. Set "
                "persistent_workers=False."
            )
    for name, obj in scope.objects.items():
        if isinstance(obj, torch.nn.Module) and scope.devices:
            yield from _unsaved_generators(name, obj)
    if torch.backends.cudnn.benchmark and rng.uses_cuda():
        yield (
            "With cudnn.benchmark on, each process may pick other kernels, so resumes can "
            "differ. Turn it off for exact resumes."
        )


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
