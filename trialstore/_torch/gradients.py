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


class GradientWatch:
    """Watches the optimizers' steps, from when it is made until `close`.

    Attributes:
        drops: Whether the code is taken to drop a gradient after a step with it.
        keeps: Whether it has been seen to step twice with one gradient. Then none is spent.
    """

    def __init__(self, drops: bool) -> None:
        self.drops = drops
        self.keeps = False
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
        if last is not None and last.gradient() is not gradient:
            self.drops = True
        elif last is not None and last.version != gradient._version:  # or else a wrapper stepped
            self.keeps = True
        self._uses[id(parameter)] = _Use(weakref.ref(gradient), gradient._version)

    def restore(self, parameter: torch.Tensor, gradient: torch.Tensor, was_used: bool) -> None:
        """Give a parameter its saved gradient, and go on watching what the code does with it."""
        parameter.grad = gradient
        if was_used:
            self._uses[id(parameter)] = _Use(weakref.ref(gradient), -1)

    def was_used(self, parameter: torch.Tensor) -> bool:
        """Whether an optimizer has stepped with the tensor that is now the gradient."""
        last = self._uses.get(id(parameter))
        return last is not None and last.gradient() is parameter.grad

    def is_needed(self, parameter: torch.Tensor) -> bool:
        """Whether the parameter has a gradient that may still be used."""
        gradient = parameter.grad if parameter.is_leaf else None
        if gradient is None:
            return False
        if self.keeps or not self.drops or not self.was_used(parameter):
            return True
        return self._uses[id(parameter)].version != gradient._version

    def close(self) -> None:
        self._hook.remove()
