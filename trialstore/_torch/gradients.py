"""Tell the gradients that are still to be used from those that the loop will only throw away.

Saving every gradient would add a model's size to each checkpoint. A gradient is spent if an
optimizer has stepped with it, and the code drops such gradients before its next backward pass.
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
    is_kept: bool  # the code has been seen to add to a gradient that it had stepped with


class GradientWatch:
    """Watches the optimizers' steps, from when it is made until `close`.

    Args:
        drops_gradients: Whether the code is taken to call ``zero_grad``, until it shows otherwise.
    """

    def __init__(self, drops_gradients: bool) -> None:
        self._drops_gradients = drops_gradients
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
        version = gradient._version
        last = self._uses.get(id(parameter))
        if last is None:
            is_kept = not self._drops_gradients
        elif last.gradient() is not gradient:
            is_kept = last.is_kept and self._drops_gradients
        else:
            # A wrapper and the optimizer inside it both step with one version.
            is_kept = last.is_kept or last.version != version
        self._uses[id(parameter)] = _Use(weakref.ref(gradient), version, is_kept)

    def is_needed(self, parameter: torch.Tensor) -> bool:
        """Whether the parameter has a gradient that may still be used."""
        gradient = parameter.grad if parameter.is_leaf else None
        if gradient is None:
            return False
        last = self._uses.get(id(parameter))
        if last is None or last.is_kept:
            return True
        return last.gradient() is not gradient or last.version != gradient._version

    def close(self) -> None:
        self._hook.remove()
