"""One run of a trial: how it is entered, what the user tells it, and how it ends.

`loop` has its steps, and `trialstore.Run` is its handle.
"""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable
from typing import Any

import torch

from trialstore._errors import Interrupted, MisuseError, RemoteError, warn
from trialstore._format.header import KEY
from trialstore._ranks.messages import Ranks
from trialstore._run.checkpointer import Checkpointer
from trialstore._run.hooks import Hooks
from trialstore._run.joint import JointCheckpointer
from trialstore._run.loop import PRUNED_ITSELF, Left, Loop, Phase
from trialstore._run.meeting import Place, meet
from trialstore._run.owner import Owner
from trialstore._signals import Protected
from trialstore._store.record import PAUSED_ITSELF, Cause, Outcome, Status
from trialstore._store.trial_dir import TrialDir

_COMPLETE = Outcome(Status.COMPLETE)
_NO_STEP_LEFT = (
    "The trial had trained all its steps before, so this time the loop ran no step, and set no "
    "variable. Return run.value, the last value reported, or keep the variable in run.state."
)


class _Unwind(BaseException):
    """Leaves the ``with`` block at a pause, prune or stop, past any ``except Exception``."""

    def __init__(self, message: str, run: ActiveRun | None = None) -> None:
        super().__init__(message)
        self.run = run


def _is_prune(error: BaseException | None) -> bool:
    return isinstance(error, getattr(sys.modules.get("optuna"), "TrialPruned", ()))


def _number(value: Any, what: str) -> float:
    try:
        if not isinstance(value, str | bytes):
            return float(value.detach() if isinstance(value, torch.Tensor) else value)
    except (TypeError, ValueError, RuntimeError):
        pass
    raise MisuseError(f"run.report takes single numbers, but {what} is {value!r}.")


class ActiveRun(Loop):
    def __init__(
        self,
        trial: TrialDir,
        hooks: Hooks,
        distributed: bool,
        save_post_mortem: Callable[[Any], Any],
    ) -> None:
        super().__init__(trial, hooks)
        self.resumed = False
        self._reported_step: int | None = None
        self.device = torch.device(hooks.device)
        self._distributed = distributed
        self._save_post_mortem = save_post_mortem

    def enter(self) -> None:
        if self._phase is not Phase.UNOPENED:
            raise MisuseError("A run is entered once. Call trial.run() again for another.")
        self._phase = Phase.CLOSED
        self._ranks = self._hooks.ranks or Ranks(self._distributed)
        self._owner = owner = Owner(self._trial, self._hooks, self._ranks)
        try:
            self._trial = owner.acquire()
            self.tracker.wrappers.enter(is_alone=self._ranks.size == 1)
            self._checkpointer = (
                Checkpointer(self.tracker, self._trial, owner.claim)
                if self._ranks.size == 1
                else JointCheckpointer(self.tracker, self._trial, owner.claim, self._ranks)
            )
            self.progress = self._checkpointer.enter(self._hooks.seed)
            if (loaded := self._checkpointer.loaded) is not None:
                self.resumed = True
                info = loaded.info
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
        self._entered_at = self.progress.step
        self._open()

    def _check_in_step(self, call: str) -> None:
        self._check_open(call)
        if self._phase is not Phase.IN_STEP:
            raise MisuseError(
                f"run.{call}() works only inside `for step in run.steps(n)`, or between "
                "run.begin_step() and run.end_step()."
            )

    def track(self, objects: dict[str, Any]) -> None:
        self._check_open("track")
        self.tracker.track(objects, in_loop=self._phase is not Phase.BEFORE)

    def saved_state(self) -> dict[str, Any]:
        self._check_open("saved_state")
        if self._phase is not Phase.BEFORE:
            raise MisuseError("run.saved_state() is for before the restore. Read run.state now.")
        loaded = self._checkpointer.loaded
        return {} if loaded is None else copy.deepcopy(loaded.state[KEY]["state"])

    def report(self, value: Any, metrics: dict[str, Any]) -> None:
        self._check_in_step("report")
        numbers = {name: _number(number, name) for name, number in metrics.items()}
        if value is not None:
            self.progress.history[self.progress.step] = _number(value, "the value")
            self._reported_step = self.progress.step
        if numbers:
            self.progress.metrics.setdefault(self.progress.step, {}).update(numbers)

    def offer_value(self, value: float) -> None:
        """Give the step under way this value, unless `report` gives it one."""
        step = self.progress.step
        if self._phase is Phase.IN_STEP and self._reported_step != step:
            self.progress.history[step] = value

    def pause(self) -> None:
        self._check_in_step("pause")
        self._pause_asked = not self._is_last()

    # The end

    def unwind(self) -> None:
        self._check_entered("unwind")
        if self._failure is not None:
            raise self._failure
        if self._outcome is not None:
            status = self._outcome.status
            step = self.progress.step
            raise _Unwind(f"trial {self._trial.id} is {status} at step {step}", self)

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
                self._phase = Phase.CLOSED
                self._as_left = None
                self._failure = None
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
        if self._phase is Phase.BEFORE and self.tracker.objects and error is None:
            warn(
                f"Trial {self._trial.id} tracked objects but never looped over run.steps(n), so "
                "nothing was restored or saved."
            )

    def _end_run(self, error: BaseException | None) -> None:
        never_looped = self._phase is Phase.BEFORE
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
        if prune is None and self._phase is Phase.IN_STEP and self._needs_end:
            raise MisuseError(
                f"Step {self.progress.step} of trial {self._trial.id} was begun but never ended, "
                "so it is not saved. Call run.end_step(), with last=True if no other follows."
            )
        if prune is None and self._phase is Phase.BETWEEN and self._committed < self.progress.step:
            raise MisuseError(
                f"Trial {self._trial.id} was left after step {self.progress.step}, which "
                "save_every had skipped, and its objects may have changed since. End the last "
                "step with run.end_step(last=True)."
            )
        outcome = _COMPLETE
        is_whole = prune is not None or self._left is not Left.BY_ERROR
        pauses, wholes = zip(*self._ranks.gather((self._pause_asked, is_whole), "end"), strict=True)
        is_whole = all(wholes)
        if prune is not None:
            outcome = Outcome(Status.PRUNED, Cause.OBJECTIVE, str(prune) or PRUNED_ITSELF.reason)
        elif any(pauses) and is_whole:
            outcome = PAUSED_ITSELF
        with self._owner.writing():
            if self._phase in (Phase.BETWEEN, Phase.IN_STEP, Phase.LEFT) and is_whole:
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
