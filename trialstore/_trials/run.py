"""One stay of one owner in a trial: the loop, and every way out of it.

A step ends when the loop asks for the next. Checkpoints, pauses, pruning and signals all happen
there and nowhere else, so a checkpoint is always the state after a whole step.
"""

from __future__ import annotations

import errno
import logging
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum, auto
from functools import partial
from types import TracebackType
from typing import TYPE_CHECKING, Any

import torch

from trialstore._errors import Interrupted, LockTimeoutError, MisuseError, OwnershipLostError, warn
from trialstore._system.checks import check_count
from trialstore._system.signals import Protected, StopSignals
from trialstore._training import objects
from trialstore._training.ranks import Ranks
from trialstore._trials.keeper import RANKS_KEY, Capture, Keeper
from trialstore._trials.loop import Steps
from trialstore._trials.ownership import Owner
from trialstore._trials.records import KEY, Progress
from trialstore._trials.referee import Referee
from trialstore._trials.slots import POST_MORTEM

if TYPE_CHECKING:
    from trialstore._trials.trial import Trial

PAUSED_ITSELF = "it paused itself"
_log = logging.getLogger("trialstore")
_threads_in_runs: list[int] = []


class _Leave(BaseException):
    """Unwinds the loop at a pause, prune or stop, past any ``except Exception``."""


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
        self._slot, self._referee, self._distributed = trial._slot, referee, distributed
        self._phase = _Phase.UNOPENED
        self._owner: Owner | None = None
        self._progress = Progress()
        self._resumed = self._has_loop = self._pause_asked = self._disk_failed = False
        self._verdict: tuple[str, str] | None = None  # a status and its reason, once decided
        self._ended_early: str | None = None
        self._left: Capture | Exception | None = None
        self._left_by_error = False

    @property
    def step(self) -> int:
        """The step under way; outside the loop, the last one done."""
        return self._progress.step

    @property
    def value(self) -> float | None:
        """The last value reported, in this run or before it."""
        return self._progress.value

    @property
    def resumed(self) -> bool:
        return self._resumed

    def track(self, **objects_: Any) -> None:
        """Name what to save. Restoring happens as the loop starts; inside it, this replaces."""
        self._check_open("track")
        for name, obj in objects_.items():
            if name in (KEY, RANKS_KEY):
                raise MisuseError(f"The name {name!r} is reserved. Track the object under another.")
            objects.check_trackable(name, obj)
        self._keeper.track(objects_, in_loop=self._phase is not _Phase.BEFORE)

    def steps(self, n: int) -> Steps:
        """Iterate over steps 1 to `n`, from where the trial left off."""
        self._check_open("steps")
        n = check_count(n, "The number of steps", 0)
        if self._has_loop:
            raise MisuseError(
                "A run has one steps() loop. For folds or phases, loop over the total and branch "
                "on the step."
            )
        self._has_loop = True
        return Steps(partial(self._advance, n), self._leave_early, max(0, n - self.step))

    def report(self, value: Any = None, **metrics: Any) -> None:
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
        self._pause_asked = self.step < self._last_step

    def _check_open(self, call: str) -> None:
        if self._phase in (_Phase.UNOPENED, _Phase.CLOSED):
            raise MisuseError(f"run.{call}() works only inside `with trial.run() as run`.")
        with self._writing():
            self._keeper.check_saves()

    def _check_in_step(self, call: str) -> None:
        self._check_open(call)
        if self._phase is not _Phase.IN_STEP:
            raise MisuseError(f"run.{call}() works only inside `for step in run.steps(n)`.")

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError:
            self._disk_failed = True
            raise

    def __enter__(self) -> Run:
        if self._phase is not _Phase.UNOPENED:
            raise MisuseError("A run is entered once. Call trial.run() again for another.")
        self._phase = _Phase.CLOSED
        self._ranks = Ranks(self._distributed)
        notice = f"trial {self.trial.id} will stop at the end of this step"
        self._signals = StopSignals(notice, self._note_preemption)
        try:
            self._ranks.lead(self._claim)
            self._keeper = Keeper(self._slot, self._owner, self._ranks)
            info = self._keeper.enter(self._referee.seed)
            if set(_threads_in_runs) - {threading.get_ident()}:
                warn(
                    "Several trials run on threads of this process and share its RNGs, so their "
                    "resumes are not exact. Use processes for that."
                )
        except BaseException:
            try:
                if self._owner is not None:
                    self._owner.withdraw()
            finally:
                self._signals.pass_on(f"trial {self.trial.id}")
            raise
        if info is not None:
            self._progress, self._resumed = Progress.from_json(info), True
            # Killed between the checkpoint of a `break` and the record of it: don't train on.
            if self._ranks.lead(lambda: self._claimed().record.concluded < self.step):
                self._ended_early = info["ended"]
        self._committed, self._committed_at = self.step, time.monotonic()
        self._thread = threading.get_ident()
        _threads_in_runs.append(self._thread)
        if self._owner is not None:
            self.trial.storage._fence = self._owner
        self._phase = _Phase.BEFORE
        return self

    def _claim(self) -> None:
        with Protected():
            self._owner = self._referee.claim(self._slot)

    def _claimed(self) -> Owner:
        assert self._owner is not None
        return self._owner

    def _note_preemption(self) -> None:
        if self._owner is not None:
            self._owner.note_preemption()

    def _advance(self, n: int) -> int | None:
        if self._verdict is not None and self._phase is not _Phase.CLOSED:
            raise _Leave
        if self._phase is _Phase.AFTER:
            return None
        self._check_open("steps")
        self._last_step, self._left, self._left_by_error = n, None, False
        starting, self._phase = self._phase is _Phase.BEFORE, _Phase.AFTER
        if starting:
            self._keeper.begin(self.state)
        with self._writing():
            if starting and self._owner is not None and self._referee.update(self._owner.record):
                with self._owner.changing() as record:
                    self._referee.update(record)
            self._verdict = self._end_step(is_last=self.step >= n or bool(self._ended_early))
        if self._verdict is not None:
            raise _Leave
        if self.step >= n or self._ended_early:
            return None
        self._progress.step += 1
        self._phase = _Phase.IN_STEP
        return self.step

    def _wants_stop(self) -> bool:
        return bool(self._signals.received) or self._referee.wants_stop()

    def _end_step(self, is_last: bool) -> tuple[str, str] | None:
        is_due = time.monotonic() - self._committed_at >= self._slot.home.save_every
        if is_last or self._ranks.gather(is_due)[0]:
            self._commit()
        verdict = self._referee.judge(self._progress, is_last)
        # Asked after the save, so that a signal which arrived during it costs no further step.
        stops, pauses = zip(
            *self._ranks.gather((self._wants_stop(), self._pause_asked)), strict=True
        )
        if self._ended_early == "pruned":
            verdict = "pruned", "it raised TrialPruned"
        elif any(pauses) and (verdict is None or verdict[0] == "paused"):
            verdict = "paused", PAUSED_ITSELF
        elif any(stops) and verdict is None:
            verdict = "interrupted", "it was asked to stop"
        if verdict is not None or is_last:
            self._commit()
            self._ranks.lead(partial(self._keeper.check_saves, wait=True))
        return verdict

    def _commit(self, capture: Capture | None = None, ended: str | None = None) -> None:
        if self._committed == self.step:
            return
        info = {**self._progress.to_json(), "trial": self.trial.id, "ended": ended}
        if self._owner is not None:
            record = self._owner.record
            self._referee.update(record)
            info.update(params=record.params, parent=record.parent, search=record.search)
        self._keeper.commit(capture or self._keeper.capture(self.state), info)
        self._committed, self._committed_at = self.step, time.monotonic()

    def _leave_early(self, by_error: bool) -> None:
        """Keep the step as it is now. How the run ends decides whether it is committed."""
        if self._phase is _Phase.IN_STEP:
            self._phase, self._left_by_error = _Phase.LEFT, by_error
            try:
                self._left = self._keeper.capture(self.state).frozen()
            except Exception as error:  # raised here, in a finalizer, it would only be printed
                self._left = error

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> bool:
        try:
            with Protected():
                self._close(None if isinstance(error, _Leave) else error)
        finally:
            self._phase, self._left = _Phase.CLOSED, None
            self._keeper.close()
            if self._owner is not None:
                self.trial.storage._fence = None
                self._owner.lease.close()
            _threads_in_runs.remove(self._thread)
            self._signals.pass_on(f"trial {self.trial.id} at step {self._committed}")
        if isinstance(error, _Leave) and self._verdict is None:
            return False  # it belongs to an enclosing run
        self._pass_on_others_stop()
        return isinstance(error, _Leave)

    def _pass_on_others_stop(self) -> None:
        if self._ranks.size > 1 and self._verdict and self._verdict[0] == "interrupted":
            raise Interrupted(f"Another rank stopped trial {self.trial.id} at step {self.step}")

    def _close(self, error: BaseException | None) -> None:
        if error is not None and not _is_prune(error):
            self._close_on_error(error)
            return
        try:
            status, reason = self._verdict or self._commit_ending(error)
        except BaseException as failure:
            self._close_on_error(failure)
            raise
        # Collective, so that no rank goes on, or dies of its signal, before the record is written.
        self._ranks.lead(partial(self._release, status, reason))
        if self._phase is _Phase.BEFORE and self._keeper.tracked and error is None:
            warn(
                f"Trial {self.trial.id} tracked objects but never looped over run.steps(n), so "
                "nothing was restored or saved."
            )

    def _commit_ending(self, prune: BaseException | None) -> tuple[str, str | None]:
        ending: tuple[str, str | None] = "complete", None
        if prune is not None:
            ending = "pruned", str(prune) or "it raised TrialPruned"
        elif any(self._ranks.gather(self._pause_asked and not self._left_by_error)):
            ending = "paused", PAUSED_ITSELF
        with self._writing():
            if self._phase in (_Phase.IN_STEP, _Phase.LEFT) and (prune or not self._left_by_error):
                if isinstance(self._left, Exception):
                    raise self._left
                self._commit(self._left, None if ending[0] == "paused" else ending[0])
                self._referee.judge(self._progress, is_last=True)
            self._ranks.lead(partial(self._keeper.check_saves, wait=True))
        return ending

    def _close_on_error(self, error: BaseException) -> None:
        """Nothing that goes wrong in here may hide `error`."""
        if self._owner is None or isinstance(error, OwnershipLostError):
            return
        summary = "".join(traceback.format_exception_only(error)).strip()
        # The machine's faults are not the trial's: it resumes once they are mended.
        is_blameless = (
            not isinstance(error, Exception)
            or bool(self._signals.received)
            or isinstance(error, LockTimeoutError)
            or (isinstance(error, OSError) and self._disk_failed)
            or getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EROFS)
        )
        status, reason = self._verdict or ("interrupted" if is_blameless else "failed", summary)
        if status == "failed":
            with _logging_failure(f"save the post-mortem state of trial {self.trial.id}"):
                self.trial.storage.save(POST_MORTEM, self._keeper.state(self.state))
        with _logging_failure(f"record that trial {self.trial.id} is {status}"):
            self._keeper.close()
            details = "".join(traceback.format_exception(error)) if status == "failed" else None
            self._release(status, reason, details)

    def _release(self, status: str, reason: str | None, details: str | None = None) -> None:
        with self._slot.home.guard():
            with self._claimed().releasing() as record:
                record.status, record.reason, record.traceback = status, reason, details
                if status != "interrupted":
                    record.concluded, record.deaths = record.progress.step, 0
                self._referee.update(record)
                self._referee.finish(record)
            self._referee.released(record)


@contextmanager
def _logging_failure(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        _log.warning("Could not %s: %s", what, error)
