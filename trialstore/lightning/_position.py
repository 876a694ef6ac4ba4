"""Read and set how far a Lightning trainer has come.

This does not use ``fit_loop.load_state_dict``, which turns on Lightning's own, inexact restart.
"""

from __future__ import annotations

from operator import attrgetter
from typing import Any

TRACKERS = {
    "epochs": "fit_loop.epoch_progress",
    "batches": "fit_loop.epoch_loop.batch_progress",
    "schedulers": "fit_loop.epoch_loop.scheduler_progress",
    "automatic": "fit_loop.epoch_loop.automatic_optimization.optim_progress",
    "manual": "fit_loop.epoch_loop.manual_optimization.optim_step_progress",
    "validation": "fit_loop.epoch_loop.val_loop.batch_progress",
}
_LOGGED = "_batches_that_stepped"  # the step that loggers are given


def position(trainer: Any) -> dict[str, Any]:
    counts = {name: attrgetter(path)(trainer).state_dict() for name, path in TRACKERS.items()}
    return {**counts, "logged": getattr(trainer.fit_loop.epoch_loop, _LOGGED, 0)}


def move_to(trainer: Any, saved: dict[str, Any]) -> None:
    for name, path in TRACKERS.items():
        attrgetter(path)(trainer).load_state_dict(saved[name])
    setattr(trainer.fit_loop.epoch_loop, _LOGGED, saved["logged"])


def end_restart(trainer: Any) -> None:
    """A tuner leaves the loops restarting. The first epoch ends that, and a resume is past it."""
    epoch_loop = trainer.fit_loop.epoch_loop
    for loop in trainer.fit_loop, epoch_loop, epoch_loop.val_loop:
        if hasattr(loop, "on_iteration_done"):
            loop.on_iteration_done()
        else:  # Lightning 2.4
            loop._restarting = False
