"""A run's way from step to step: what is saved and decided at each one's end.

Checkpoints, pauses, pruning and signals happen at the end of a step and nowhere else, so a
checkpoint is always the state after a whole step.
"""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum, auto

from trialstore._errors import MisuseError, RemoteError
from trialstore._ranks.messages import Ranks
from trialstore._run.checkpointer import Capture, Checkpointer
from trialstore._run.hooks import Hooks
from trialstore._run.meeting import Place, meet
from trialstore._run.owner import Owner
from trialstore._run.verdict import Verdict
from trialstore._signals import Protected
from trialstore._store.history import Progress
from trialstore._store.record import PAUSED_ITSELF, Cause, Outcome, Status
from trialstore._store.trial_dir import TrialDir
from trialstore._torch.tracker import Tracker

PRUNED_ITSELF = Outcome(Status.PRUNED, Cause.OBJECTIVE, "it raised TrialPruned")
_STOPPED = Outcome(Status.INTERRUPTED, Cause.STOP, "it was asked to stop")
_VERDICTS = {
    Status.PAUSED: Verdict.PAUSE,
    Status.PRUNED: Verdict.PRUNE,
    Status.INTERRUPTED: Verdict.STOP,
}
_ONE_LOOP = (
    "A run has one steps() loop. For folds or phases, loop over the total and branch on the step."
)


class Phase(Enum):
    UNOPENED = auto()
    BEFORE = auto()
    BETWEEN = auto()
    IN_STEP = auto()
    LEFT = auto()  # the loop was left within a step
    AFTER = auto()
    CLOSED = auto()


class Left(Enum):
    """How a loop was left within a step."""

    BY_CHOICE = auto()  # `break` or `return`
    BY_ERROR = auto()
    UNSURE = auto()


class Loop:
    """`ActiveRun` enters and leaves it."""

    _ranks: Ranks
    _owner: Owner
    _checkpointer: Checkpointer

    def __init__(self, trial: TrialDir, hooks: Hooks) -> None:
        self.tracker = Tracker()
        self.progress = Progress()
        self._trial = trial
        self._hooks = hooks
        self._interval = trial.experiment.save_interval
        self._phase = Phase.UNOPENED
        self._has_loop = self._pause_asked = self._needs_end = self._was_signalled = False
        self._prune: RemoteError | None = None  # another rank's, once the ranks have met on it
        self._last_step: int | None = None
        self._outcome: Outcome | None = None  # a pause, prune or stop that has been decided
        self._ended_early: Status | None = None  # how the loop ended before its last step
        self._saved_as_last = False  # the checkpoint is of a step after which none was to follow
        self._failure: BaseException | None = None  # of a start or a step's end
        self._left: Left | None = None
        self._as_left: Capture | BaseException | None = None

    def _open(self) -> None:
        self._committed = self.progress.step
        self._committed_at = time.monotonic()
        self._phase = Phase.BEFORE

    def _check_entered(self, call: str) -> None:
        if self._phase in (Phase.UNOPENED, Phase.CLOSED):
            raise MisuseError(f"run.{call}() works only inside `with trial.run() as run`.")

    def _check_open(self, call: str) -> None:
        self._check_entered(call)
        with self._owner.writing():
            self._checkpointer.check_saves()

    def open_loop(self, call: str, n: int | None) -> int:
        """Say how long the run's one loop is, if that is known. Returns the steps that are left."""
        self._check_open(call)
        if self._has_loop:
            raise MisuseError(_ONE_LOOP)
        self._has_loop = True
        self._last_step = n
        self._hooks.last_step = n
        if n is None and self._saved_as_last:
            self._last_step = self.progress.step
        return 0 if n is None or self._is_last() else n - self.progress.step

    def _is_last(self) -> bool:
        if self._ended_early is not None:
            return True
        return self._last_step is not None and self.progress.step >= self._last_step

    @property
    def is_over(self) -> bool:
        return self._phase is Phase.AFTER

    def start(self) -> Verdict:
        self._check_open("steps")
        self._meet()
        with self._deciding():
            self._checkpointer.restore(self._last_step, self._owner.writing())
            with self._owner.writing():
                self._owner.record_params()
                return self._judge(is_due=False)

    def _meet(self, is_last: bool = False) -> Place:
        """Another rank's TrialPruned is raised here, as if this rank's own code had."""
        is_due = time.monotonic() - self._committed_at >= self._interval.seconds
        place = Place(self.progress.step, False, is_last, is_due)
        phase = self._phase
        if self._ranks.size > 1 and self._prune is None:
            with self._deciding():
                place = meet(self._ranks, place)
            self._phase = phase
            self._prune = place.prune
        if self._prune is not None:
            self._prune.reraise()
        return place

    @contextmanager
    def _deciding(self) -> Iterator[None]:
        """An error in here ends the run, even if a trainer catches it."""
        self._phase = Phase.AFTER
        try:
            yield
        except BaseException as error:
            self._failure = error
            self._owner.announce(error)
            raise

    def begin_step(self, needs_end: bool) -> int:
        """With `needs_end`, only `end_step` or a prune shows that the step was trained whole."""
        self._check_entered("begin_step")
        if self._phase is not Phase.BETWEEN:
            raise MisuseError(
                "run.begin_step() works only after run.start() or run.end_step() has returned "
                "Verdict.CONTINUE, and once each time."
            )
        self.progress.step += 1
        self._phase = Phase.IN_STEP
        self._needs_end = needs_end
        self._hooks.begin(f"in step {self.progress.step}")
        return self.progress.step

    def end_step(self, last: bool = False) -> Verdict:
        if self._left in (Left.BY_CHOICE, Left.BY_ERROR):
            step = self.progress.step
            raise MisuseError(f"The loop was left at step {step} and can't go on. {_ONE_LOOP}")
        if self._phase not in (Phase.IN_STEP, Phase.LEFT):
            self._check_entered("end_step")
            raise MisuseError(
                "run.end_step() works only after run.begin_step(), and once each time."
            )
        self._left = self._as_left = None
        self.tracker.end_step()
        place = self._meet(last)
        if place.is_last and not self._is_last():
            self._ended_early = Status.COMPLETE
            self._pause_asked = False
        with self._deciding(), self._owner.writing():
            self._checkpointer.check_saves()
            return self._judge(place.is_due)

    def _judge(self, is_due: bool) -> Verdict:
        is_last = self._is_last()
        if is_last or is_due:
            self._commit(ended=self._ended_early)
        self._hooks.begin(None)
        outcome = self._hooks.judge(self.progress, is_last)
        self._hooks.begin(f"after step {self.progress.step}")
        # Asked after the save, so that a signal which arrived during it costs no further step.
        own = outcome, self._owner.wants_stop(), self._owner.is_signalled, self._pause_asked
        (outcome, *_), stops, signals, pauses = zip(*self._ranks.gather(own, "judge"), strict=True)
        if self._ended_early is Status.PRUNED:
            outcome = PRUNED_ITSELF
        elif any(pauses) and (outcome is None or outcome.status is Status.PAUSED):
            outcome = PAUSED_ITSELF
        elif any(stops) and outcome is None:
            outcome = _STOPPED
            self._was_signalled = any(signals)
        if outcome is None and not is_last:
            self._phase = Phase.BETWEEN
            return Verdict.CONTINUE
        self._commit()
        self._checkpointer.check_saves(wait=True)
        self._outcome = outcome
        return Verdict.DONE if outcome is None else _VERDICTS[outcome.status]

    def _commit(self, capture: Capture | None = None, ended: Status | None = None) -> None:
        if self._committed == self.progress.step:
            return
        self._hooks.begin(f"while saving step {self.progress.step}")
        began = time.monotonic()
        # The capture too: the step is done, and a handler that raised would throw it away.
        with Protected():
            info = {"trial": self._trial.id, "ended": ended, "last_step": self._last_step}
            info.update(self._owner.record_info())
            self._checkpointer.commit(capture or self._checkpointer.capture(), self.progress, info)
            self._committed = self.progress.step
            self._committed_at = time.monotonic()
        self._interval.note_save(self._committed_at - began)
        self._hooks.begin(f"after step {self.progress.step}")

    def leave_step(self, how: Left) -> None:
        """Commit the step, or else keep it as it is now for the run's end to decide on."""
        if self._phase is not Phase.IN_STEP:
            return
        self._phase = Phase.LEFT
        self._left = how
        try:
            # Ranks must commit together, and another may be unsure how its loop was left.
            if how is Left.BY_CHOICE and self._ranks.size == 1:
                with self._owner.writing():
                    self._commit(ended=None if self._pause_asked else Status.COMPLETE)
            else:
                self._as_left = self._checkpointer.capture().frozen()
        except BaseException as error:  # raised here, in a finalizer, it would only be printed
            self._as_left = error
