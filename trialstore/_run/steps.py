"""``run.steps``: a loop over the explicit step calls, which notices when it is left early, and how.

Python drops a loop's iterator in the same way for ``break`` and for an exception. Only the
instruction that the looping frame is at tells them apart, and what it can't tell is `UNSURE`.
"""

from __future__ import annotations

import dis
import inspect
import sys
from collections.abc import Iterator
from types import FrameType

from trialstore._run.loop import Left
from trialstore._run.run import ActiveRun
from trialstore._run.verdict import Verdict

_BREAKING = ("POP_TOP", "POP_ITER")  # neither can raise
_LETTING_GO = ("RETURN_", "END_FOR", "STORE_FAST", "DELETE_FAST")
_SUSPENDED = ("YIELD_", "RESUME")


def _position(frame: FrameType) -> int:
    code = frame.f_code.co_code
    index = max(0, frame.f_lasti)
    while dis.opname[code[index]] == "CACHE":  # where an inlined call leaves its caller
        index -= 2
    while dis.opname[code[index]] == "EXTENDED_ARG":
        index += 2
    return index


def _doing(frame: FrameType) -> str:
    return dis.opname[frame.f_code.co_code[_position(frame)]]


def _is_generator(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & inspect.CO_GENERATOR)


def _for_statements(frame: FrameType | None) -> dict[int, int]:
    """Where the loop is, by frame: in `frame`, and beyond generators such as a progress bar."""
    found = {}
    while frame is not None:
        if _doing(frame) == "FOR_ITER":
            found[id(frame)] = _position(frame)
        frame = frame.f_back if _is_generator(frame) else None
    return found


def _how_left(frame: FrameType | None, loops: dict[int, int]) -> Left:
    # A generator that is being closed only passes on what its own consumer did.
    while frame is not None and _is_generator(frame) and _doing(frame).startswith(_SUSPENDED):
        frame = frame.f_back
    if frame is None or id(frame) not in loops:
        return Left.UNSURE
    if _doing(frame) in _BREAKING:
        return Left.BY_CHOICE
    # At the loop's own `for`, something like zip or islice has either run out or raised.
    if _position(frame) == loops[id(frame)] or _doing(frame).startswith(_LETTING_GO):
        return Left.UNSURE
    return Left.BY_ERROR


class Steps:
    """What `Run.steps` returns: the numbers of the steps that are left. It has a length."""

    def __init__(self, run: ActiveRun, n: int) -> None:
        self._run = run
        self._count = run.open_loop("steps", n)
        self._started = False

    def _advance(self) -> int | None:
        run = self._run
        if not run.is_over:
            step_call = run.end_step if self._started else run.start
            self._started = True
            if step_call() is Verdict.CONTINUE:
                return run.begin_step(needs_end=False)
        run.unwind()
        return None

    def __len__(self) -> int:
        return self._count

    def __next__(self) -> int:
        if (step := self._advance()) is None:
            raise StopIteration
        return step

    def __iter__(self) -> Iterator[int]:
        # A generator that only the loop refers to, so it closes on `break` even if the caller, or
        # a progress bar, keeps hold of this object.
        loops = _for_statements(sys._getframe().f_back)
        while (step := self._advance()) is not None:
            try:
                yield step
            except GeneratorExit:
                self._run.leave_step(_how_left(sys._getframe().f_back, loops))
                raise
