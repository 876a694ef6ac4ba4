"""How a search steers a run. A run on its own has these hooks, which decide nothing."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from trialstore._store.claim import Claim
from trialstore._store.history import Progress
from trialstore._store.record import Outcome, Record
from trialstore._store.trial_dir import TrialDir

if TYPE_CHECKING:
    from trialstore._ranks.messages import Ranks


class Hooks:
    device: Any = "cpu"
    seed: int | None = None
    ranks: Ranks | None = None  # of a distributed search, for this run
    last_step: int | None = None  # the run sets it, if its loop says how long it is
    gives_notice = True  # of a stop signal
    spares_idle_trials = True  # a search must conclude what it takes up, or it would do so again

    def claim(self, trial: TrialDir) -> Claim:
        return Claim(trial)

    def add_params(self, record: Record) -> bool:
        """Put the trial's parameters in `record`, and say whether that changed it."""
        return False

    def wants_stop(self) -> bool:
        return False

    def begin(self, place: str | None) -> None:
        """The run moves on, to a `place` such as "in step 3", or with None to one of our own."""

    def judge(self, progress: Progress, is_last: bool) -> Outcome | None:
        """At the end of a step and on resuming: the outcome to stop with, if any."""
        return None

    def release(self, claim: Claim, outcome: Outcome) -> None:
        claim.release(outcome)
