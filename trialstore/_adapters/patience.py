"""Tell whether a trial that stopped early has been given more patience.

A stopper is known by a whole number whose name ends in "patience", as in both trainers.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any


class Patience:
    """The patience that each of a trainer's callbacks was built with, in this run and the last."""

    def __init__(self, callbacks: Mapping[str, Any], saved: Mapping[Any, int]) -> None:
        self._callbacks = callbacks
        self._saved = saved
        self.built = {
            (key, name): value
            for key, callback in callbacks.items()
            for name, value in vars(callback).items()
            if name.endswith("patience") and type(value) is int
        }

    @property
    def has_grown(self) -> bool:
        """Whether a stopper has more patience than before, or is gone."""
        return any(self.built.get(key, math.inf) > then for key, then in self._saved.items())

    def renew(self) -> None:
        """After the restore, undo it for each patience that is built otherwise now."""
        for (key, name), now in self.built.items():
            if now != self._saved.get((key, name), now):
                setattr(self._callbacks[key], name, now)
