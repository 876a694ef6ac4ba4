"""How a run is steered. A run on its own has these hooks, which decide nothing."""

from __future__ import annotations

from enum import Enum, auto
from typing import TYPE_CHECKING, Any

from trialstore._store.claim import Claim
from trialstore._store.history import Progress
from trialstore._store.record import Outcome, Record
from trialstore._store.trial_dir import TrialDir

if TYPE_CHECKING:
    from trialstore._ranks.messages import Ranks


class Verdict(Enum):
    """The answer of `Run.start` and `Run.end_step`. After any but CONTINUE, no step follows.

    Attributes:
        CONTINUE: Train the next step.
        DONE: The last step is trained and saved.
        PAUSE: The trial paused itself, or its scheduler paused it.
        PRUNE: The trial was pruned.
        STOP: A signal, a timeout or another worker's error asked it to stop.
    """

    CONTINUE = auto()
    DONE = auto()
    PAUSE = auto()
    PRUNE = auto()
    STOP = auto()


class Hooks:
    """The calls by which a search steers one run, and what the run tells it.

    Attributes:
        seed: Seeds the RNGs at a trial's first entry.
        ranks: The ranks of a distributed search, for this run.
        last_step: The trial's expected length, if its loop has one and is taken to be its last.
        gives_notice: Whether the run says that a stop signal has come.
        spares_idle_trials: Whether a run that trains nothing leaves the trial as it was. A search
            must conclude what it takes up, or it would take that up again.
    """

    device: Any = "cpu"
    seed: int | None = None
    ranks: Ranks | None = None
    last_step: int | None = None
    gives_notice = True
    spares_idle_trials = True

    def claim(self, trial: TrialDir) -> Claim:
        return Claim(trial)

    def add_params(self, record: Record) -> bool:
        """Put the trial's parameters in `record`, and say whether that changed it."""
        return False

    def wants_stop(self) -> bool:
        return False

    def begin(self, doing: str | None) -> None:
        """The run moves on, to be `doing` such as "in step 3", or with None into our own code."""

    def cuts_loop_after(self, steps: int) -> bool:
        """Whether a loop that has trained so many steps is to end as if it had no more items."""
        return False

    def judge(self, progress: Progress, is_last: bool) -> Outcome | None:
        """At the end of a step and on resuming: the outcome to stop with, if any."""
        return None

    def release(self, claim: Claim, outcome: Outcome) -> None:
        claim.release(outcome)
