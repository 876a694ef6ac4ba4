"""Say which device a worker's trainer belongs on."""

from __future__ import annotations

import torch

from trialstore import Run
from trialstore._adapters.steps import TrainerUnfitError


def assigned_device(run: Run) -> torch.device | None:
    """The accelerator that ``optimize(devices=...)`` gave this worker, if it gave one."""
    if run.device.type == "cpu":
        return None
    return torch.device(run.device.type, run.device.index or 0)


def wrong_device(assigned: torch.device, found: torch.device, way_out: str) -> TrainerUnfitError:
    return TrainerUnfitError(
        f"optimize(devices=...) gave this worker {assigned}, but its trainer is on {found}, and "
        f"can't be moved from there. {way_out}"
    )
