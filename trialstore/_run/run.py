"""The way through a run: enter, start, step after step, and exit. `trialstore.Run` is its handle.

Checkpoints, pauses, pruning and signals happen at the end of a step and nowhere else, so a
checkpoint is always the state after a whole step.
"""

from __future__ import annotations

import copy
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import Enum, auto
from typing import Any

import torch

from trialstore._errors import Interrupted, MisuseError, RemoteError, warn
from trialstore._format.header import KEY
from trialstore._run.checkpointer import Capture, Checkpointer
from trialstore._run.hooks import Hooks
from trialstore._run.joint import JointCheckpointer
from trialstore._run.meeting import Place, meet
from trialstore._run.owner import Owner
from trialstore._run.verdict import Verdict
from trialstore._signals import Protected
from trialstore._store.history import Progress
from trialstore._store.record import PAUSED_ITSELF, Cause, Outcome, Status
from trialstore._store.trial_dir import TrialDir
from trialstore._torch.distributed import Ranks
from trialstore._torch.tracker import Tracker

_COMPLETE = Outcome(Status.COMPLETE)
_PRUNED_ITSELF = Outcome(Status.PRUNED, Cause.OBJECTIVE, "it raised TrialPruned")
_STOPPED = Outcome(Status.INTERRUPTED, Cause.STOP, "it was asked to stop")
_VERDICTS = {
    Status.PAUSED: Verdict.PAUSE,
    Status.PRUNED: Verdict.PRUNE,
    Status.INTERRUPTED: Verdict.STOP,
}
_ONE_LOOP = (
    "A run has one steps() loop. For folds or phases, loop over the total and branch on the step."
)
_NO_STEP_LEFT = (
    "The trial had trained all its steps before, so this time the loop ran no step, and set no "
    "variable. Return run.value, the last value reported, or keep the variable in run.state."
)


class _Unwind(BaseException):
    """Leaves the ``with`` block at a pause, prune or stop, past any ``except Exception``."""

    def __init__(self, message: str, run: ActiveRun | None = None) -> None:
        super().__init__(message)
        self.run = run


class _Phase(Enum):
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


def _is_prune(error: BaseException | None) -> bool:
    return isinstance(error, getattr(sys.modules.get("optuna"), "TrialPruned", ()))


def _number(value: Any, what: str) -> float:
    try:
        if not isinstance(value, str | bytes):
            return float(value.detach() if isinstance(value, torch.Tensor) else value)
    except (TypeError, ValueError, RuntimeError):
        pass
    raise MisuseError(f"run.report takes single numbers, but {what} is {value!r}.")


class ActiveRun:
    def __init__(
        self,
        trial: TrialDir,
        hooks: Hooks,
        distributed: bool,
        save_post_mortem: Callable[[Any], Any],
    ) -> None:
        self.tracker, self.progress, self.resumed = Tracker(), Progress(), False
        self.device = torch.device(hooks.device)
        self._trial, self._hooks, self._distributed = trial, hooks, distributed
        self._save_post_mortem, self._interval = save_post_mortem, trial.experiment.save_interval
        self._phase = _Phase.UNOPENED
        self._has_loop = self._pause_asked = self._needs_end = self._was_signalled = False
        self._prune: RemoteError | None = None  # another rank's, once the ranks have met on it
        self._last_step: int | None = None
        self._outcome: Outcome | None = None  # a pause, prune or stop that has been decided
        self._ended_early: Status | None = None  # how the loop ended before its last step
        self._saved_as_last = False  # the checkpoint is of a step after which none was to follow
        self._failure: BaseException | None = None  # of a start or a step's end
        self._left: Left | None = None
        self._as_left: Capture | BaseException | None = None

    def enter(self) -> None:
        if self._phase is not _Phase.UNOPENED:
            raise MisuseError("A run is entered once. Call trial.run() again for another.")
        self._phase = _Phase.CLOSED
        self._ranks = self._hooks.ranks or Ranks(self._distributed)
        self._owner = owner = Owner(self._trial, self._hooks, self._ranks)
        try:
            owner.acquire()
            self.tracker.wrappers.enter(is_alone=self._ranks.size == 1)
            self._checkpointer = (
                Checkpointer(self.tracker, self._trial, owner.claim)
                if self._ranks.size == 1
                else JointCheckpointer(self.tracker, self._trial, owner.claim, self._ranks)
            )
            self.progress = self._checkpointer.enter(self._hooks.seed)
            if (loaded := self._checkpointer.loaded) is not None:
                self.resumed, info = True, loaded.info
                # The code after a `break` was cut short: it runs again, without training on.
                is_own = info["trial"] == self._trial.id
                ended = Status(info["ended"]) if is_own and info["ended"] else None
                self._saved_as_last = ended is Status.COMPLETE
                if not owner.has_concluded(self.progress.step):
                    self._ended_early = ended
        except BaseException as error:
            try:
                owner.announce(error)
                self.tracker.wrappers.close()
                if owner.claim is not None:
                    owner.claim.withdraw()
            finally:
                owner.close(f"trial {self._trial.id}")
            raise
        self._committed, self._committed_at = self.progress.step, time.monotonic()
        self._entered_at, self._phase = self.progress.step, _Phase.BEFORE

    def _check_entered(self, call: str) -> None:
        if self._phase in (_Phase.UNOPENED, _Phase.CLOSED):
            raise MisuseError(f"run.{call}() works only inside `with trial.run() as run`.")

    def _check_open(self, call: str) -> None:
        self._check_entered(call)
        with self._owner.writing():
            self._checkpointer.check_saves()

    def _check_in_step(self, call: str) -> None:
        self._check_open(call)
        if self._phase is not _Phase.IN_STEP:
            raise MisuseError(
                f"run.{call}() works only inside `for step in run.steps(n)`, or between "
                "run.begin_step() and run.end_step()."
            )

    def track(self, objects: dict[str, Any]) -> None:
        self._check_open("track")
        self.tracker.track(objects, in_loop=self._phase is not _Phase.BEFORE)

    def saved_state(self) -> dict[str, Any]:
        self._check_open("saved_state")
        if self._phase is not _Phase.BEFORE:
            raise MisuseError("run.saved_state() is for before the restore. Read run.state now.")
        loaded = self._checkpointer.loaded
        return {} if loaded is None else copy.deepcopy(loaded.state[KEY]["state"])

    def report(self, value: Any, metrics: dict[str, Any]) -> None:
        self._check_in_step("report")
        numbers = {name: _number(number, name) for name, number in metrics.items()}
        if value is not None:
            self.progress.history[self.progress.step] = _number(value, "the value")
        if numbers:
            self.progress.metrics.setdefault(self.progress.step, {}).update(numbers)

    def pause(self) -> None:
        self._check_in_step("pause")
        self._pause_asked = not self._is_last()

    # The steps

    def open_loop(self, call: str, n: int | None) -> int:
        """Say how long the run's one loop is, if that is known. Returns the steps that are left."""
        self._check_open(call)
        if self._has_loop:
            raise MisuseError(_ONE_LOOP)
        self._has_loop, self._last_step = True, n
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
        return self._phase is _Phase.AFTER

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
        place, phase = Place(self.progress.step, False, is_last, is_due), self._phase
        if self._ranks.size > 1 and self._prune is None:
            with self._deciding():
                place = meet(self._ranks, place)
            self._phase, self._prune = phase, place.prune
        if self._prune is not None:
            self._prune.reraise()
        return place

    @contextmanager
    def _deciding(self) -> Iterator[None]:
        """An error in here ends the run, even if a trainer catches it."""
        self._phase = _Phase.AFTER
        try:
            yield
        except BaseException as error:
            self._failure = error
            self._owner.announce(error)
            raise

    def begin_step(self, needs_end: bool) -> int:
        """With `needs_end`, only `end_step` or a prune shows that the step was trained whole."""
        self._check_entered("begin_step")
        if self._phase is not _Phase.BETWEEN:
            raise MisuseError(
                "run.begin_step() works only after run.start() or run.end_step() has returned "
                "Verdict.CONTINUE, and once each time."
            )
        self.progress.step += 1
        self._phase, self._needs_end = _Phase.IN_STEP, needs_end
        self._hooks.begin(f"in step {self.progress.step}")
        return self.progress.step

    def end_step(self, last: bool = False) -> Verdict:
        if self._left in (Left.BY_CHOICE, Left.BY_ERROR):
            step = self.progress.step
            raise MisuseError(f"The loop was left at step {step} and can't go on. {_ONE_LOOP}")
        if self._phase not in (_Phase.IN_STEP, _Phase.LEFT):
            self._check_entered("end_step")
            raise MisuseError(
                "run.end_step() works only after run.begin_step(), and once each time."
            )
        self._left = self._as_left = None
        self.tracker.end_step()
        place = self._meet(last)
        if place.is_last and not self._is_last():
            self._ended_early, self._pause_asked = Status.COMPLETE, False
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
            outcome = _PRUNED_ITSELF
        elif any(pauses) and (outcome is None or outcome.status is Status.PAUSED):
            outcome = PAUSED_ITSELF
        elif any(stops) and outcome is None:
            outcome, self._was_signalled = _STOPPED, any(signals)
        if outcome is None and not is_last:
            self._phase = _Phase.BETWEEN
            return Verdict.CONTINUE
        self._commit()
        self._checkpointer.check_saves(wait=True)
        self._outcome = outcome
        return Verdict.DONE if outcome is None else _VERDICTS[outcome.status]

    def unwind(self) -> None:
        self._check_entered("unwind")
        if self._failure is not None:
            raise self._failure
        if self._outcome is not None:
            status, step = self._outcome.status, self.progress.step
            raise _Unwind(f"trial {self._trial.id} is {status} at step {step}", self)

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
            self._committed, self._committed_at = self.progress.step, time.monotonic()
        self._interval.note_save(self._committed_at - began)
        self._hooks.begin(f"after step {self.progress.step}")

    def leave_step(self, how: Left) -> None:
        """Commit the step, or else keep it as it is now for the run's end to decide on."""
        if self._phase is not _Phase.IN_STEP:
            return
        self._phase, self._left = _Phase.LEFT, how
        try:
            # Ranks must commit together, and another may be unsure how its loop was left.
            if how is Left.BY_CHOICE and self._ranks.size == 1:
                with self._owner.writing():
                    self._commit(ended=None if self._pause_asked else Status.COMPLETE)
            else:
                self._as_left = self._checkpointer.capture().frozen()
        except BaseException as error:  # raised here, in a finalizer, it would only be printed
            self._as_left = error

    # The end

    def exit(self, error: BaseException | None) -> bool:
        """True if `error` is this run's own unwinding, which ends here."""
        # One from an enclosing run interrupts this one, like any other BaseException.
        is_ours = isinstance(error, _Unwind) and error.run is self
        trial = f"trial {self._trial.id}"
        try:
            try:
                with Protected():
                    self._close(None if is_ours else error)
            except BaseException as failure:
                self._owner.announce(failure)
                raise
            finally:
                self._phase, self._as_left, self._failure = _Phase.CLOSED, None, None
                self._checkpointer.close()
                self._owner.close(f"{trial} at step {self._committed}")
            self._owner.raise_first_cause(error)
            if self._was_signalled:
                raise Interrupted(f"Another rank stopped {trial} at step {self.progress.step}")
        except BaseException as raised:
            raised.__suppress_context__ |= is_ours and raised.__context__ is error
            raise
        return is_ours

    def _close(self, error: BaseException | None) -> None:
        if self._failure is not None and not _is_prune(self._failure):
            self._close_on_error(self._failure)
            raise self._failure
        if error is not None and not _is_prune(error):
            self._owner.announce(error)
        self._end_run(error)
        if self._phase is _Phase.BEFORE and self.tracker.objects and error is None:
            warn(
                f"Trial {self._trial.id} tracked objects but never looped over run.steps(n), so "
                "nothing was restored or saved."
            )

    def _end_run(self, error: BaseException | None) -> None:
        never_looped = self._phase is _Phase.BEFORE
        had_no_step = self.progress.step == self._entered_at and self._is_last()
        if had_no_step and self.resumed and isinstance(error, UnboundLocalError):
            error.args = (f"{error}. {_NO_STEP_LEFT}",)
        is_idle = never_looped or had_no_step
        if error is not None and not _is_prune(error):
            if not (is_idle and self._owner.leave_as_it_was(never_looped, error)):
                self._close_on_error(error)
            return
        try:
            error = self._meet_to_leave(error)
            if is_idle and self._owner.leave_as_it_was(never_looped, error):
                return
            outcome = self._outcome or self._commit_ending(error)
        except BaseException as failure:
            self._close_on_error(failure)
            raise
        self._owner.release(outcome)

    def _meet_to_leave(self, prune: BaseException | None) -> BaseException | None:
        """Returns the TrialPruned that any rank has raised."""
        if self._ranks.size > 1 and self._prune is None:
            own = Place(
                self.progress.step, True, prune=None if prune is None else RemoteError(prune)
            )
            self._prune = meet(self._ranks, own).prune
        return prune if prune is not None or self._prune is None else self._prune.error()

    def _commit_ending(self, prune: BaseException | None) -> Outcome:
        if prune is None and self._phase is _Phase.IN_STEP and self._needs_end:
            raise MisuseError(
                f"Step {self.progress.step} of trial {self._trial.id} was begun but never ended, "
                "so it is not saved. Call run.end_step(), with last=True if no other follows."
            )
        if prune is None and self._phase is _Phase.BETWEEN and self._committed < self.progress.step:
            raise MisuseError(
                f"Trial {self._trial.id} was left after step {self.progress.step}, which "
                "save_every had skipped, and its objects may have changed since. End the last "
                "step with run.end_step(last=True)."
            )
        outcome, is_whole = _COMPLETE, prune is not None or self._left is not Left.BY_ERROR
        pauses, wholes = zip(*self._ranks.gather((self._pause_asked, is_whole), "end"), strict=True)
        is_whole = all(wholes)
        if prune is not None:
            outcome = Outcome(Status.PRUNED, Cause.OBJECTIVE, str(prune) or _PRUNED_ITSELF.reason)
        elif any(pauses) and is_whole:
            outcome = PAUSED_ITSELF
        with self._owner.writing():
            if self._phase in (_Phase.BETWEEN, _Phase.IN_STEP, _Phase.LEFT) and is_whole:
                if isinstance(self._as_left, BaseException):
                    raise self._as_left
                self._commit(self._as_left, None if outcome is PAUSED_ITSELF else outcome.status)
                self._hooks.judge(self.progress, is_last=True)
            self._checkpointer.check_saves(wait=True)
        return outcome

    def _close_on_error(self, error: BaseException) -> None:
        self._as_left = None  # the error may be that memory ran out
        self._owner.announce(error)
        self._checkpointer.drain()
        self._checkpointer.drop_unfinished()
        self._owner.release_after(error, self._outcome, self._keep_post_mortem)

    def _keep_post_mortem(self) -> None:
        if not self.tracker.is_sharded():  # no other rank can be counted on now
            self._save_post_mortem(self.tracker.capture())
