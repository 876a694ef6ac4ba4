"""What the processes of one run agree on. `Peers` itself is a process alone, which has only itself.

`ranks.peers` has the subclass for several ranks. Nothing else in a run asks how many there are.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, TypeVar

from trialstore._run.blame import Blame
from trialstore._run.checkpoints.checkpointer import Checkpointer, SoloCheckpointer
from trialstore._run.hooks import Hooks
from trialstore._run.owner import Claimant, Owner, Past
from trialstore._signals import Protected
from trialstore._store.record import Outcome
from trialstore._store.trial_dir import TrialDir
from trialstore._torch.tracker import Tracker

T = TypeVar("T")


class Position(NamedTuple):
    """Where a process is in the run, and what it knows of the step that has ended."""

    step: int
    is_leaving: bool = False  # the run
    is_last: bool = False  # no step is to follow in this loop
    is_due: bool = False  # a checkpoint


class StepEnd(NamedTuple):
    """What a process wants once a step has been saved and judged."""

    outcome: Outcome | None = None  # the search's
    wants_stop: bool = False
    is_signalled: bool = False
    wants_pause: bool = False
    is_whole: bool = True  # no error cut the step short


class Peers:
    """The processes of one run.

    Attributes:
        owner: This process's hold on the trial, once it has been claimed.
        trial: The trial. Rank 0 says which, since another rank may have made up another id.
        is_alone: Whether this process may save a step without waiting for others.
    """

    is_alone = True

    def __init__(self, trial: TrialDir, blame: Blame) -> None:
        self.owner = Owner()
        self.trial = trial
        self._blame = blame

    def claim(self, hooks: Hooks) -> Past:
        """Have the trial claimed, and learn what its record says of earlier runs."""
        with Protected():
            claimant = self.owner = Claimant(self.trial, hooks)
        return claimant.past()

    def checkpointer(self, tracker: Tracker) -> Checkpointer:
        assert isinstance(self.owner, Claimant)
        return SoloCheckpointer(tracker, self.trial, self.owner.claim)

    def meet(self, own: Position) -> Position:
        """The position that all go by. It raises if they are not at one point of the run."""
        return own

    def raise_prune(self) -> None:
        """After a meeting, raise another rank's TrialPruned, as if this rank's own code had."""

    def meet_to_leave(self, step: int, prune: BaseException | None) -> BaseException | None:
        """As the run ends without an error. Returns the TrialPruned that any process has raised."""
        return prune

    def agree(self, own: StepEnd) -> StepEnd:
        """What all go by: the leader's outcome, and anyone's wish to stop or pause."""
        return own

    def lead(self, action: Callable[[], T]) -> T:
        """Run `action` on the process that holds the claim. Every process gets its result."""
        return action()

    def withdraw_if_idle(self, never_looped: bool, error: BaseException | None) -> bool:
        return self.owner.withdraw_if_idle(never_looped, error)

    def note_signal(self) -> None:
        self.owner.note_preemption()

    def fail(self, error: BaseException) -> None:
        """Tell the others of an error at once. The first to fail says what becomes of the trial."""

    def outcome_after(self, error: BaseException) -> Outcome:
        return self._blame.outcome_of(error)

    def raise_first_cause(self, error: BaseException | None) -> None:
        """In place of an error that only says that contact with another process was lost."""

    def leave(self) -> None:
        """The last call. The trial is free afterwards."""
        self.owner.close()
