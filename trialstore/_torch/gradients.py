"""Tell the gradients that are still to be used from those that the loop will only throw away.

Saving every gradient would add a model's size to each checkpoint. A gradient is spent if an
optimizer has stepped with it, and the code has been seen to drop such gradients. Until two steps of
the optimizer have shown that, it is saved.
"""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook


class _Use(NamedTuple):
    """An optimizer's last step with one parameter's gradient."""

    gradient: weakref.ref[torch.Tensor]
    version: int
    is_dropped: bool | None  # whether the code drops such gradients, once it has shown that


class GradientWatch:
    """Watches the optimizers' steps, from when it is made until `close`.

    Attributes:
        expects_dropping: Whether a gradient counts as spent before the code has shown anything.
    """

    def __init__(self, expects_dropping: bool) -> None:
        self.expects_dropping = expects_dropping
        self._uses: dict[int, _Use] = {}
        self._hook = register_optimizer_step_post_hook(self._note_step)

    def _note_step(self, optimizer: Any, *_: Any) -> None:
        if torch.compiler.is_compiling():
            return
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    self._note_use(parameter, parameter.grad)

    def _note_use(self, parameter: torch.Tensor, gradient: torch.Tensor) -> None:
        last = self._uses.get(id(parameter))
        is_dropped: bool | None
        if last is None:
            is_dropped = self.expects_dropping or None
        elif last.gradient() is not gradient:
            is_dropped = last.is_dropped is not False
        elif last.version == gradient._version:  # a wrapper and its inner optimizer both step
            is_dropped = last.is_dropped
        else:
            is_dropped = False
        self._uses[id(parameter)] = _Use(weakref.ref(gradient), gradient._version, is_dropped)

    def restore(self, parameter: torch.Tensor, gradient: torch.Tensor, is_kept: bool) -> None:
        """Give a parameter its saved gradient, and go on watching what the code does with it."""
        parameter.grad = gradient
        self._uses[id(parameter)] = _Use(weakref.ref(gradient), -1, False if is_kept else None)

    def is_kept(self, parameter: torch.Tensor) -> bool:
        """Whether the code has been seen to step twice with one gradient of this parameter."""
        last = self._uses.get(id(parameter))
        return last is not None and last.is_dropped is False

    def is_needed(self, parameter: torch.Tensor) -> bool:
        """Whether the parameter has a gradient that may still be used."""
        gradient = parameter.grad if parameter.is_leaf else None
        if gradient is None:
            return False
        last = self._uses.get(id(parameter))
        if last is None or not last.is_dropped:
            return True
        return last.gradient() is not gradient or last.version != gradient._version

    def close(self) -> None:
        self._hook.remove()
