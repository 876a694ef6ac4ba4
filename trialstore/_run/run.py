"""One stay of one owner in a trial: the loop, and every way out of it.

A step ends when the loop asks for the next, or is left by choice. Checkpoints, pauses, pruning and
signals happen there and nowhere else, so a checkpoint is always the state after a whole step.
"""

from __future__ import annotations

import sys
import time
from enum import Enum, auto
from functools import partial
from types import TracebackType
from typing import TYPE_CHECKING, Any

import torch

from trialstore._checks import check_count
from trialstore._errors import Interrupted, MisuseError, warn
from trialstore._run.checkpointer import Capture, Keeper
from trialstore._run.ending import Tenure, Verdict
from trialstore._run.hooks import Referee
from trialstore._run.steps import Left, Steps
from trialstore._signals import Protected
from trialstore._store.record import Progress
from trialstore._torch.distributed import Ranks

if TYPE_CHECKING:
    from trialstore._handles.trial import Trial

PAUSED_ITSELF = "it paused itself"
_PRUNED_ITSELF = "it raised TrialPruned"
_ONE_LOOP = (
    "A run has one steps() loop. For folds or phases, loop over the total and branch on the step."
)


class _Leave(BaseException):
    """Unwinds the loop at a pause, prune or stop, past any ``except Exception``."""

    def __init__(self, message: str, run: Run | None = None) -> None:
        super().__init__(message)
        self.run = run


class _Phase(Enum):
    UNOPENED = auto()
    BEFORE = auto()
    IN_STEP = auto()
    LEFT = auto()  # the loop was left within a step
    AFTER = auto()
    CLOSED = auto()


def _is_prune(error: BaseException | None) -> bool:
    return isinstance(error, getattr(sys.modules.get("optuna"), "TrialPruned", ()))


def _number(value: Any, what: str) -> float:
    try:
        if not isinstance(value, str | bytes):
            return float(value.detach() if isinstance(value, torch.Tensor) else value)
    except (TypeError, ValueError, RuntimeError):
        pass
    raise MisuseError(f"run.report takes single numbers, but {what} is {value!r}.")


class Run:
    """Sole ownership of a trial, for the length of a ``with`` block. See `Trial.run`."""

    def __init__(self, trial: Trial, referee: Referee, distributed: bool = False) -> None:
        self.trial = trial
        self.state: dict[str, Any] = {}
        self.device = torch.device(referee.device)
        self._referee, self._distributed = referee, distributed
        self._phase = _Phase.UNOPENED
        self._progress = Progress()
        self._last_step: int | None = None
        self._resumed = self._pause_asked = False
        self._verdict: Verdict | None = None
        self._ended_early: str | None = None  # how an earlier run that never finished left the loop
        self._left: Left | None = None
        self._as_left: Capture | BaseException | None = None

    @property
    def step(self) -> int:
        """The step under way; outside the loop, the last one begun."""
        return self._progress.step

    @property
    def value(self) -> float | None:
        """The last value reported, in this run or before it."""
        return self._progress.value

    @property
    def resumed(self) -> bool:
        """Whether the trial had a checkpoint when this run began."""
        return self._resumed

    def track(self, /, **objects_: Any) -> None:
        """Name what to save. Restoring happens as the loop starts; inside it, this replaces."""
        self._check_open("track")
        self._keeper.tracker.track(objects_, in_loop=self._phase is not _Phase.BEFORE)

    def steps(self, n: int) -> Steps:
        """Iterate over steps 1 to `n`, from where the trial left off."""
        self._check_open("steps")
        n = check_count(n, "The number of steps", 0)
        if self._last_step is not None:
            raise MisuseError(_ONE_LOOP)
        self._last_step = n
        count = 0 if self._is_last() else n - self.step
        return Steps(self._advance, self._leave_early, count)

    def report(self, /, value: Any = None, **metrics: Any) -> None:
        """Record this step's value and any other numbers. A later call in the step overrides."""
        self._check_in_step("report")
        numbers = {name: _number(number, name) for name, number in metrics.items()}
        if value is not None:
            self._progress.history[self.step] = _number(value, "the value")
        if numbers:
            self._progress.metrics.setdefault(self.step, {}).update(numbers)

    def pause(self) -> None:
        """Pause the trial at the end of this step, unless it is the last."""
        self._check_in_step("pause")
        self._pause_asked = not self._is_last()

    def _check_open(self, call: str) -> None:
        if self._phase in (_Phase.UNOPENED, _Phase.CLOSED):
            raise MisuseError(f"run.{call}() works only inside `with trial.run() as run`.")
        with self._tenure.writing():
            self._keeper.check_saves()

    def _check_in_step(self, call: str) -> None:
        self._check_open(call)
        if self._phase is not _Phase.IN_STEP:
            raise MisuseError(f"run.{call}() works only inside `for step in run.steps(n)`.")

    def __enter__(self) -> Run:
        if self._phase is not _Phase.UNOPENED:
            raise MisuseError("A run is entered once. Call trial.run() again for another.")
        self._phase = _Phase.CLOSED
        self._ranks = Ranks(self._distributed)
        self._tenure = tenure = Tenure(self.trial, self._referee, self._ranks)
        try:
            tenure.claim()
            self._keeper = Keeper(self.trial._slot, tenure.owner, self._ranks)
            self._keeper.tracker.run_state = self.state
            if (info := self._keeper.enter(self._referee.seed)) is not None:
                self._progress, self._resumed = Progress.from_json(info), True
                # The code after a `break` was cut short: it runs again, without training on.
                if not tenure.has_concluded(self.step) and info["trial"] == self.trial.id:
                    self._ended_early = info["ended"]
        except BaseException:
            try:
                if tenure.owner is not None:
                    tenure.owner.withdraw()
            finally:
                tenure.close(f"trial {self.trial.id}")
            raise
        self._committed, self._committed_at = self.step, time.monotonic()
        self._phase = _Phase.BEFORE
        return self

    def _is_last(self) -> bool:
        return self.step >= (self._last_step or 0) or self._ended_early is not None

    def _advance(self) -> int | None:
        if self._phase is _Phase.CLOSED:
            self._check_open("steps")
        if self._left in (Left.BY_CHOICE, Left.BY_ERROR):
            raise MisuseError(f"The loop was left at step {self.step} and can't go on. {_ONE_LOOP}")
        if self._phase is not _Phase.AFTER:
            starting, self._phase = self._phase is _Phase.BEFORE, _Phase.AFTER
            self._left = self._as_left = None
            if starting:
                self._keeper.begin()
            with self._tenure.writing():
                self._keeper.check_saves()
                if starting:
                    self._tenure.record_params()
                self._verdict = self._end_step()
            if self._verdict is None and not self._is_last():
                self._progress.step += 1
                self._phase = _Phase.IN_STEP
                return self.step
        if self._verdict is not None:
            raise _Leave(f"trial {self.trial.id} is {self._verdict[0]} at step {self.step}", self)
        return None

    def _end_step(self) -> Verdict | None:
        is_last = self._is_last()
        is_due = time.monotonic() - self._committed_at >= self.trial._slot.home.save_every
        if is_last or self._ranks.gather(is_due)[0]:
            self._commit()
        verdict: Verdict | None = self._referee.judge(self._progress, is_last)
        # Asked after the save, so that a signal which arrived during it costs no further step.
        wishes = self._ranks.gather((self._tenure.wants_stop(), self._pause_asked))
        stops, pauses = zip(*wishes, strict=True)
        if self._ended_early == "pruned":
            verdict = "pruned", _PRUNED_ITSELF
        elif any(pauses) and (verdict is None or verdict[0] == "paused"):
            verdict = "paused", PAUSED_ITSELF
        elif any(stops) and verdict is None:
            verdict = "interrupted", "it was asked to stop"
        if verdict is not None or is_last:
            self._commit()
            self._wait_for_saves()
        return verdict

    def _wait_for_saves(self) -> None:
        self._ranks.lead(partial(self._keeper.check_saves, wait=True))

    def _commit(self, capture: Capture | None = None, ended: str | None = None) -> None:
        if self._committed == self.step:
            return
        # The capture too: the step is done, and a handler that raised would throw it away.
        with Protected():
            info = {**self._progress.to_json(), "trial": self.trial.id, "ended": ended}
            info.update(self._tenure.notes())
            self._keeper.commit(capture or self._keeper.capture(), info)
            self._committed, self._committed_at = self.step, time.monotonic()

    def _leave_early(self, how: Left) -> None:
        """Commit the step, or else keep it as it is now for the run's end to decide on."""
        if self._phase is not _Phase.IN_STEP:
            return
        self._phase, self._left = _Phase.LEFT, how
        try:
            # Ranks must commit together, and another may be unsure how its loop was left.
            if how is Left.BY_CHOICE and self._ranks.size == 1:
                with self._tenure.writing():
                    self._commit(ended=None if self._pause_asked else "complete")
            else:
                self._as_left = self._keeper.capture().frozen()
        except BaseException as error:  # raised here, in a finalizer, it would only be printed
            self._as_left = error

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> bool:
        # One from an enclosing run interrupts this one, like any other BaseException.
        is_ours = isinstance(error, _Leave) and error.run is self
        try:
            try:
                with Protected():
                    self._close(None if is_ours else error)
            finally:
                self._phase, self._as_left = _Phase.CLOSED, None
                self._keeper.close()
                self._tenure.close(f"trial {self.trial.id} at step {self._committed}")
            if self._ranks.size > 1 and self._verdict and self._verdict[0] == "interrupted":
                raise Interrupted(f"Another rank stopped trial {self.trial.id} at step {self.step}")
        except BaseException as raised:
            raised.__suppress_context__ |= is_ours and raised.__context__ is error
            raise
        return is_ours

    def _close(self, error: BaseException | None) -> None:
        if error is not None and not _is_prune(error):
            self._close_on_error(error)
            return
        try:
            verdict = self._verdict or self._commit_ending(error)
        except BaseException as failure:
            self._close_on_error(failure)
            raise
        self._tenure.release(verdict)
        if self._phase is _Phase.BEFORE and self._keeper.tracker.objects and error is None:
            warn(
                f"Trial {self.trial.id} tracked objects but never looped over run.steps(n), so "
                "nothing was restored or saved."
            )

    def _commit_ending(self, prune: BaseException | None) -> Verdict:
        ending: Verdict = "complete", None
        is_whole = prune is not None or self._left is not Left.BY_ERROR
        if prune is not None:
            ending = "pruned", str(prune) or _PRUNED_ITSELF
        elif any(self._ranks.gather(self._pause_asked and is_whole)):
            ending = "paused", PAUSED_ITSELF
        with self._tenure.writing():
            if self._phase in (_Phase.IN_STEP, _Phase.LEFT) and is_whole:
                if isinstance(self._as_left, BaseException):
                    raise self._as_left
                self._commit(self._as_left, None if ending[0] == "paused" else ending[0])
                self._referee.judge(self._progress, is_last=True)
            self._wait_for_saves()
        return ending

    def _close_on_error(self, error: BaseException) -> None:
        self._as_left = None  # the error may be that memory ran out
        self._keeper.drain()
        self._tenure.release_after(error, self._verdict, self._keeper.tracker.capture)
