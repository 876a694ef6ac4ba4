"""Carry the trainer's sums of the loss over a pause. They decide what it logs, and no more."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch

from trialstore._adapters.patches import Method, missing
from trialstore._errors import warn

_TOTAL = "_total_loss_scalar"
_LAST_LOGGED = "_globalstep_last_logged"


class LossSums:
    """The sums that a trainer computes its next logged loss from, and its final one.

    Some releases keep the running sum in a local variable. So it is summed here too, and after a
    resume it is added to the first loss that the trainer sees.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._unlogged: Any = 0.0  # the sum since the last log
        self._owed = 0.0  # the part of it that the trainer has not seen
        self._sums: dict[str, Any] = {_TOTAL: 0.0, _LAST_LOGGED: 0}

    def _follow_logs(self) -> None:
        own = vars(self._trainer)
        if own.get(_LAST_LOGGED, 0) != self._sums[_LAST_LOGGED]:
            self._sums = {name: own.get(name, 0) for name in self._sums}
            self._unlogged = 0.0

    def add(self, training_step: Method, *arguments: Any, **options: Any) -> torch.Tensor:
        """Wraps ``Trainer.training_step``."""
        self._follow_logs()
        loss: torch.Tensor = training_step(*arguments, **options)
        term = loss.detach().float()
        if self._trainer.args.logging_nan_inf_filter and not math.isfinite(term):
            # The trainer counts such a loss as the mean of those before it.
            updates = 1 + self._trainer.state.global_step - self._sums[_LAST_LOGGED]
            term = torch.zeros_like(term) + self._unlogged / updates
        self._unlogged = self._unlogged + term
        if self._owed:
            loss = term + self._owed
            self._owed = 0.0
        return loss

    def mean(self) -> float:
        """The mean loss of all updates."""
        total: float = self._sums[_TOTAL] + float(self._unlogged)
        return total / int(max(1, self._trainer.state.global_step))

    def state(self) -> dict[str, Any]:
        self._follow_logs()
        sums = {**self._sums, "current_flos": self._trainer.current_flos}
        return {"sums": sums, "loss": float(self._unlogged)}

    def restore(self, saved: Mapping[str, Any]) -> None:
        if missing(self._trainer, _TOTAL, _LAST_LOGGED):
            warn(
                "This release of Transformers keeps its sums of the loss out of reach. Training "
                "resumes exactly, but the next loss that it logs, and its train_loss, are off."
            )
            return
        self._sums = {name: saved["sums"][name] for name in self._sums}
        self._unlogged = saved["loss"]
        self._owed = saved["loss"]
        vars(self._trainer).update(saved["sums"], _initial_global_step=0)
