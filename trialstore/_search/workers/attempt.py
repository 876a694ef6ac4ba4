"""One call of the objective: a claimed trial, its Optuna trial, and the hooks between them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from weakref import WeakSet

import optuna
import torch
from optuna.distributions import BaseDistribution
from optuna.exceptions import StorageInternalError, UpdateFinishedTrialError

from trialstore._errors import MisuseError, warn
from trialstore._handles.trial import Run, Trial
from trialstore._run.hooks import Hooks
from trialstore._search.objective import Objective, call_objective
from trialstore._search.plan.coordinator import Coordinator
from trialstore._search.plan.schedule import SchedulerFault
from trialstore._search.study import params, studies
from trialstore._search.study.choices import TypedTrial
from trialstore._search.study.study_sync import contains
from trialstore._store.claim import Claim
from trialstore._store.history import Progress
from trialstore._store.record import EVERY_RUNG, Cause, Outcome, Record, Status
from trialstore._store.trial_dir import TrialDir

_VALUED = Status.PAUSED, Status.PRUNED
_warned: WeakSet[Coordinator] = WeakSet()  # that their objective reports nothing


class Attempt(Hooks):
    spares_idle_trials = False

    def __init__(self, coordinator: Coordinator, asked: optuna.Trial, claim: Claim) -> None:
        self.coordinator = coordinator
        self.asked = asked
        self.claimed = claim
        self.record: Record | None = None  # as it was released
        self.returned: Any = None
        self.make_trial: Callable[..., TypedTrial] = TypedTrial
        self._fault: SchedulerFault | None = None
        self._objectives = len(asked.study.directions)
        self._told: set[int] = set()  # the steps whose values Optuna has
        self._judged: int | None = None
        self._progress = claim.before.progress  # the run's own, once its loop has begun
        self._params: tuple[dict[str, Any], dict[str, Any]] = {}, {}
        self._offered: dict[str, list[Any]] = {}
        self._study_failed = False
        self._lost = {name for name in params.unstored(claim.record) if name not in asked.params}

    @property
    def lost_its_device(self) -> bool:
        return self.record is not None and self.record.cause is Cause.DEVICE

    @property
    def has_other_objectives(self) -> bool:
        """Whether it returned several numbers, and not as many as the study has directions."""
        count = len(self.returned) if isinstance(self.returned, tuple | list) else 0
        return count > 1 and count != self._objectives and _values(self.returned, count) is not None

    def run(self, objective: Objective) -> None:
        try:
            self._told.update(self.coordinator.sync.all()[self.asked.number].intermediate_values)
            keeps_objects = studies.holds_objects(self.asked.study)
            typed = self.make_trial(self.asked, keeps_objects, self._may_fix, self._offered)
            with Run(Trial(self.claimed.trial), self) as run, self._using_study():
                self.begin("before its loop")
                self.returned = call_objective(objective, typed, run)
        except optuna.TrialPruned:
            pass
        finally:
            self.begin(None)
            self.claimed.close()
        if self._fault is not None:
            raise self._fault
        self._check_reports()

    def _may_fix(self, name: str, space: BaseDistribution) -> bool:
        """A scheduler proposes a value before the objective has said what it takes."""
        record = self.claimed.record
        if record.parent is not None or name not in record.search_state.proposed:
            return True
        if contains(space, value := record.search_state.proposed[name]):
            return True
        try:
            space.to_internal_repr(value)
        except ValueError as error:
            self._fault = SchedulerFault(
                f"The scheduler started trial {self.claimed.trial.id} with {name}={value!r}: "
                f"{error} No trial is harmed, as the sampler drew it instead: mend the scheduler, "
                "and call optimize again."
            )
            return False
        # It went by another trial's range, unless it has left the range on purpose.
        others = (each.distributions for each in self.coordinator.sync.all())
        return not any(name in spaces and contains(spaces[name], value) for spaces in others)

    def _check_reports(self) -> None:
        coordinator = self.coordinator
        record = self.record
        if coordinator.schedule is None or record is None or coordinator in _warned:
            return
        has_run = record.status is Status.COMPLETE or record.cause is Cause.SCHEDULER
        if has_run and not record.progress.history:
            records = coordinator.index.records.values()
            if not record.progress.step and any(each.progress.history for each in records):
                return  # the objective turned this configuration down before its loop
            _warned.add(coordinator)
            warn(
                f"Trial {self.claimed.trial.id} never gave run.report a value, so the scheduler "
                "has nothing to judge. Report one in each step of run.steps(n), or train with "
                "trialstore.lightning.fit or trialstore.transformers.train."
            )

    @contextmanager
    def _using_study(self) -> Iterator[None]:
        try:
            yield
        except (StorageInternalError, UpdateFinishedTrialError):
            self._study_failed = True
            raise

    def claim(self, trial: TrialDir) -> Claim:
        return self.claimed

    def add_params(self, record: Record) -> bool:
        suggested = self.asked.params
        if len(suggested) != len(self._params[0]):
            self._params = suggested, self.asked.distributions
        return params.add_params(record, *self._params)

    def _check_params(self) -> None:
        """What the store can't hold, only an in-memory study can, and only while it lasts."""
        names = self._lost or params.unstored(self.claimed.record)
        if names and (self._lost or not studies.holds_objects(self.asked.study)):
            raise MisuseError(
                f"Trial {self.claimed.trial.id} can't be resumed with its {min(names)!r}, whose "
                "choices don't survive JSON. Use names for objects."
            )

    def _report(self, progress: Progress, is_last: bool) -> None:
        """An attempt may have begun without the early values, which a trial's last one gets."""
        if self._judged is None:  # under a scheduler, earlier attempts have the values so far
            is_whole = self.coordinator.schedule is None
            self._judged = max(self._told, default=0) if is_whole else progress.step
        self._tell(progress.between(0 if is_last else self._judged, progress.step).history)
        self._judged = progress.step
        self._progress = progress

    def _tell(self, values: Mapping[int, float]) -> None:
        if new := [step for step in values if step not in self._told]:
            self.claimed.check()  # an owner that was replaced tells Optuna nothing
            with self._using_study():
                for step in new:
                    self.asked.report(values[step], step)
        self._told.update(new)

    def judge(self, progress: Progress, is_last: bool) -> Outcome | None:
        self._check_params()
        if self._objectives == 1:
            self._report(progress, is_last)
        if is_last:
            return None
        if (
            self._objectives == 1
            and self.coordinator.schedule is None
            and (pruned := self._prune(progress))
        ):
            return pruned
        try:
            return self.coordinator.judge(self.claimed, progress, self.last_step)
        except SchedulerFault as fault:
            self._fault = fault  # raised from here, it would fail the trial
            return Outcome(Status.PAUSED, Cause.SCHEDULER, "its scheduler failed")

    def _prune(self, progress: Progress) -> Outcome | None:
        is_exempt = self.claimed.record.search_state.cleared == EVERY_RUNG
        if progress.step in progress.history and not is_exempt and self.asked.should_prune():
            pruner = type(self.asked.study.pruner).__name__
            return Outcome(Status.PRUNED, Cause.SCHEDULER, f"{pruner} pruned it")
        return None

    def release(self, claim: Claim, outcome: Outcome) -> None:
        def amend(record: Record) -> None:
            self.add_params(record)
            params.mark_choices(record, self._offered)
            self.coordinator.note_release(record)

        outcome = self._final(outcome)
        progress = self._progress
        # It may have returned before its loop, or left a step by an error that it caught.
        curve = progress.between(0, progress.step if self._judged is None else self._judged).history
        if self._objectives == 1 and outcome.status is Status.COMPLETE:
            self._tell(curve)
        elif self._objectives == 1 and outcome.status in _VALUED and not self._told:
            self._tell(dict([*curve.items()][-1:]))  # samplers see only a trial's last attempt
        self.record = claim.release(outcome, amend)

    def _final(self, outcome: Outcome) -> Outcome:
        if outcome.status is Status.FAILED and self._study_failed:  # the database's fault
            return replace(outcome, status=Status.INTERRUPTED, traceback=None)
        if outcome.status is not Status.COMPLETE:
            return outcome
        if (result := _values(self.returned, self._objectives)) is not None:
            return replace(outcome, result=result)
        wanted = "a number" if self._objectives == 1 else f"{self._objectives} numbers"
        reason = f"the objective returned {self.returned!r:.80}, not {wanted}"
        if self._objectives == 1 and isinstance(self.returned, tuple | list):
            reason += ". For several objectives, open a new experiment with a list of directions"
        return Outcome(Status.FAILED, Cause.ERROR, reason)


def _values(returned: Any, count: int) -> list[float] | None:
    values = returned if isinstance(returned, Sequence) else [returned]
    try:
        numbers = [float(v.detach() if isinstance(v, torch.Tensor) else v) for v in values]
    except (TypeError, ValueError, RuntimeError):
        return None
    is_text = isinstance(returned, str | bytes)
    return None if is_text or len(numbers) != count or any(map(math.isnan, numbers)) else numbers
