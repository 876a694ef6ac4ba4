"""The iterator of ``run.steps``, which notices the moment that its loop is left early."""

from __future__ import annotations

import dis
import inspect
import sys
from collections.abc import Callable, Iterator
from types import FrameType

# What a frame is doing when it drops a loop's iterator by choice, not because it is unwinding.
_BY_CHOICE = ("POP_", "RETURN_", "FOR_ITER", "END_FOR", "STORE_FAST", "DELETE_FAST")


def _doing(frame: FrameType) -> str:
    code, index = frame.f_code.co_code, frame.f_lasti
    while dis.opname[code[index]] == "EXTENDED_ARG":
        index += 2
    return dis.opname[code[index]]


class Steps:
    """`advance` gives the next step or None. `leave` is told if an exception ended the loop."""

    def __init__(
        self, advance: Callable[[], int | None], leave: Callable[[bool], None], count: int
    ) -> None:
        self._advance, self._leave, self._count = advance, leave, count

    def __len__(self) -> int:
        return self._count

    def __next__(self) -> int:
        if (step := self._advance()) is None:
            raise StopIteration
        return step

    def __iter__(self) -> Iterator[int]:
        # A generator that only the loop refers to, so it closes on `break` even if the caller, or
        # a progress bar, keeps hold of this object.
        frame = sys._getframe().f_back
        plain_loop = (
            frame is not None
            and _doing(frame) == "FOR_ITER"
            and not frame.f_code.co_flags & inspect.CO_GENERATOR
        )
        looping = id(frame) if plain_loop else None
        del frame
        while (step := self._advance()) is not None:
            try:
                yield step
            except GeneratorExit:
                # Python closes it the same way for `break` and for an exception; only the frame's
                # instruction differs. When in doubt, the run's exit decides.
                frame = sys._getframe().f_back
                unwinding = frame is not None and not _doing(frame).startswith(_BY_CHOICE)
                self._leave(unwinding and id(frame) == looping)
                raise
