"""The ways in which a run's loop can come to an end, and what each means for the run."""

from __future__ import annotations

from enum import Enum
from typing import NamedTuple

from trialstore._frames.loops import Left
from trialstore._run.checkpoints.checkpointer import Capture
from trialstore._store.record import Outcome


class _Meaning(NamedTuple):
    """What one way of ending a loop means for the run."""

    text: str
    is_step_whole: bool  # the step under way counts as trained
    may_loop_again: bool


class Way(Enum):
    """How a loop ended, other than by running out of steps."""

    DECIDED = _Meaning("a pause, a prune or a stop at a step's end", True, False)
    FAILED = _Meaning("an error of ours, at a loop's start or a step's end", False, False)
    LEFT_BY_CHOICE = _Meaning("`break` or `return`", True, True)
    LEFT_BY_ERROR = _Meaning("an error in the user's code", False, True)
    LEFT_UNSURE = _Meaning("its iterator was dropped, as by zip or islice", True, True)


WAY_OF_LEAVING = {
    Left.BY_CHOICE: Way.LEFT_BY_CHOICE,
    Left.BY_ERROR: Way.LEFT_BY_ERROR,
    Left.UNSURE: Way.LEFT_UNSURE,
}


class Ending(NamedTuple):
    """How the run's present loop has ended.

    Attributes:
        outcome: What was decided.
        error: What failed. After a loop was left, it is why that step can't be saved.
        capture: The state as the loop was left, if that step has not been saved yet.
    """

    way: Way
    outcome: Outcome | None = None
    error: BaseException | None = None
    capture: Capture | None = None
