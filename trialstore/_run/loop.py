"""One of a run's loops: how far it has come, and how a checkpoint records that."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from trialstore._frames.loops import ForStatement
from trialstore._run.items import Items
from trialstore._store.record import Status


@dataclass
class Loop:
    """One loop of a run.

    Attributes:
        index: How many loops came before it.
        first: How many steps those loops trained.
        length: How many steps it is expected to have, if that is known.
        items: What it goes through. None if a trainer drives it.
        statement: The code that takes those items.
        is_run_steps: Whether it is ``run.steps``, which gives only the steps that are left.
        ended: How it ended before its last item, if it did. Then no step follows.
        left_at: How many lines below its ``for`` a ``break`` or ``return`` left it.
        was_left_by_error: Whether an error left it, which the user's code then caught.
    """

    index: int
    first: int
    length: int | None
    items: Items | None = None
    statement: ForStatement | None = None
    is_run_steps: bool = False
    ended: Status | None = None
    left_at: int | None = None
    was_left_by_error: bool = False

    @property
    def last_step(self) -> int | None:
        """The run's step at which it is expected to end."""
        return None if self.length is None else self.first + self.length

    def is_over_at(self, step: int) -> bool:
        return self.ended is not None or (self.last_step is not None and step >= self.last_step)

    def to_info(self) -> dict[str, Any]:
        """Its part of a checkpoint's `info`."""
        loop = {
            "index": self.index,
            "first": self.first,
            "length": self.length,
            "left_at": self.left_at,
            "was_left_by_error": self.was_left_by_error,
        }
        return {"ended": self.ended and self.ended.value, "loop": loop}

    @classmethod
    def from_info(cls, info: Mapping[str, Any]) -> Loop:
        """The loop that a checkpoint was saved in. Before format 3, a run had only one."""
        fields = info.get("loop", {"index": 0, "first": 0, "length": info.get("last_step")})
        return cls(**fields, ended=Status(info["ended"]) if info["ended"] else None)
