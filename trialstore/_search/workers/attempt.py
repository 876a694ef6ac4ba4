"""One call of the objective: a claimed trial, its row in the study, and the hooks between them."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any, Protocol, cast

import optuna
import torch
from msgspec.structs import replace
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.exceptions import StorageInternalError, UpdateFinishedTrialError
from optuna.storages import BaseStorage

from trialstore._errors import MisuseError
from trialstore._handles.trial import Run, Trial
from trialstore._run.hooks import Hooks
from trialstore._search.objective import Objective, call_objective, is_replaying, offer_value
from trialstore._search.plan.coordinator import Coordinator, Taken
from trialstore._search.plan.schedule import SchedulerFault
from trialstore._search.study import optuna_private, params
from trialstore._search.study.reports import Reports
from trialstore._search.study.trial import DRAW_ANOTHER, FencedStorage, Listener, ObjectiveTrial
from trialstore._store.claim import Claim
from trialstore._store.history import Progress
from trialstore._store.record import EVERY_RUNG, Cause, Outcome, Record, Status
from trialstore._store.trial_dir import TrialDir

if TYPE_CHECKING:
    from trialstore._ranks.messages import Ranks

TrialClass = Callable[[optuna.Trial, Listener], ObjectiveTrial]

_ENDS_WELL = (Status.COMPLETE, Status.PAUSED, Status.PRUNED)


class Runner(Protocol):
    """What runs attempts: a worker of `optimize`, or the objective that `resumable` returns."""

    def must_stop(self) -> bool:
        """Whether the trial is to stop at the end of its step."""

    def watch(self, trial: str, doing: str | None) -> None:
        """Hear what the objective is doing now, or with None that our own code runs."""

    def releasing(self, attempt: Attempt, outcome: Outcome) -> AbstractContextManager[None]:
        """What is done around the write of the trial's new status."""


class Attempt(Hooks):
    """One call of the objective within a search, from a trial's claim to its release.

    It is the run's hooks, and answers for the objective's Optuna trial where pauses matter.

    Args:
        runner: What runs it.
        coordinator: That of its search.
        taken: Its trial's claim, and its row.
        device: The run's.
        seed: Seeds the RNGs of a trial that is new.
        gives_notice: Whether the run says that it has heard a stop signal.
        ranks: Those of a distributed search.
        trial_class: Makes the Optuna trial that the objective gets.

    Attributes:
        record: The trial's record as it was released, or None until then.
        returned: What the objective returned.
    """

    spares_idle_trials = False

    def __init__(
        self,
        runner: Runner,
        coordinator: Coordinator,
        taken: Taken,
        *,
        device: Any = "cpu",
        seed: int | None = None,
        gives_notice: bool = True,
        ranks: Ranks | None = None,
        trial_class: TrialClass = ObjectiveTrial,
    ) -> None:
        self.asked, self.claimed = taken
        self.device = device
        self.seed = seed
        self.gives_notice = gives_notice
        self.ranks = ranks
        self.record: Record | None = None
        self.returned: Any = None
        self._runner = runner
        self._coordinator = coordinator
        self._trial_class = trial_class
        self._objectives = len(self.asked.study.directions)
        self._run: Run | None = None
        self._reports = Reports(self.asked, self.claimed)
        self._progress = self.claimed.before.progress  # the run's own, once it has been judged
        self._judged_step: int | None = None
        self._choices: dict[str, list[Any]] = {}
        self._lost_params = params.unstored(self.claimed.record) - self.asked.params.keys()
        self._has_study_failed = False
        self._fault: SchedulerFault | None = None

    @property
    def trial_id(self) -> str:
        return self.claimed.trial.id

    @property
    def has_other_objectives(self) -> bool:
        """Whether it returned several numbers, and not as many as the study has directions."""
        count = len(self.returned) if isinstance(self.returned, tuple | list) else 0
        return count > 1 and count != self._objectives and _values(self.returned, count) is not None

    def run(self, objective: Objective) -> None:
        """Call the objective, and let the trial go however that ends."""
        storage = self.asked.storage
        self.asked.storage = cast(BaseStorage, FencedStorage(storage, self.claimed.check))
        try:
            with Run(Trial(self.claimed.trial), self) as run, self._using_study():
                self._run = run
                self._reports.go_on_from(run.step)
                trial = self._trial_class(self.asked, self)
                self.begin("before its loop")
                self.returned = call_objective(objective, trial, run)
        except optuna.TrialPruned:
            pass
        finally:
            self.asked.storage = storage
            self._run = None  # or the trial's model would live for as long as this attempt
            self.begin(None)
            self.claimed.close()
        if self._fault is not None:
            raise self._fault

    @contextmanager
    def _using_study(self) -> Iterator[None]:
        try:
            yield
        except (StorageInternalError, UpdateFinishedTrialError):
            self._has_study_failed = True
            raise

    # What the objective's Optuna trial asks

    @property
    def number(self) -> int:
        number = self.claimed.record.search_state.number
        return self.asked.number if number is None else number

    def fit_queued(self, name: str, space: BaseDistribution, value: Any) -> Any:
        """A scheduler proposes a value before the objective has said which range it takes."""
        record = self.claimed.record
        is_schedulers = record.parent is None or record.search_state.replaces is not None
        if not is_schedulers or name not in record.search_state.proposed:
            return value
        if params.contains(space, value):
            return value
        try:
            space.to_internal_repr(value)
        except ValueError as error:
            if record.parent is None:
                self._fault = SchedulerFault(
                    f"The scheduler started trial {self.trial_id} with {name}={value!r}: {error} "
                    "No trial is harmed, as the sampler drew it instead: mend the scheduler, and "
                    "call optimize again."
                )
            return DRAW_ANOTHER
        others = (row.distributions for row in self.asked.study.get_trials(deepcopy=False))
        if not any(name in spaces and params.contains(spaces[name], value) for spaces in others):
            return value  # it is in no trial's range, and so has left the range on purpose
        if record.parent is None or isinstance(space, CategoricalDistribution):
            return DRAW_ANOTHER
        return params.nearest(space, value)

    def note_choices(self, name: str, stand_ins: list[Any]) -> None:
        self._choices[name] = stand_ins

    def report(self, value: float, step: int) -> None:
        run = self._open_run("report")
        self._reports.report(value, step, run.step)
        offer_value(run, value)

    def set_constraint(self, key: str, value: float) -> None:
        self._reports.set_constraint(key, value, self._open_run("set_constraint").step)

    def set_user_attr(self, key: str, value: Any) -> None:
        self._reports.set_user_attr(key, value, self._run is not None and is_replaying(self._run))

    def _open_run(self, call: str) -> Run:
        if self._run is None:
            raise MisuseError(f"trial.{call}() works only until the objective has returned.")
        return self._run

    def should_prune(self) -> bool:
        """The pruner's answer. It has no say under a scheduler, or in a trial that must end."""
        must_end = self.claimed.record.search_state.cleared == EVERY_RUNG
        if self._coordinator.has_scheduler or must_end:
            return False
        return self.asked.should_prune()

    # The run's hooks

    def claim(self, trial: TrialDir) -> Claim:
        return self.claimed

    def wants_stop(self) -> bool:
        return self._runner.must_stop()

    def begin(self, doing: str | None) -> None:
        self._runner.watch(self.trial_id, doing)

    def add_params(self, record: Record) -> bool:
        self._reports.note_for_checkpoint(record)
        return self._note_params(record)

    def _note_params(self, record: Record) -> bool:
        row = optuna_private.snapshot_of(self.asked)
        has_new = params.add_params(record, row.params, row.distributions)
        if self._judged_step is not None:  # so its objective has come to its loop
            params.drop_unsuggested(record)
        return has_new

    def _check_params(self) -> None:
        """Refuse choices that JSON loses, unless a study in memory still has them."""
        names = self._lost_params or params.unstored(self.claimed.record)
        if names and (self._lost_params or not optuna_private.holds_objects(self.asked.study)):
            raise MisuseError(
                f"Trial {self.trial_id} can't be resumed with its {min(names)!r}, whose "
                "choices don't survive JSON. Use names for objects."
            )

    def judge(self, progress: Progress, is_last: bool) -> Outcome | None:
        self._check_params()
        with self._using_study():
            self._reports.copy_history(progress)
        self._progress = progress
        self._judged_step = progress.step
        if is_last:
            return None
        if self._is_for_the_pruner(progress) and self.should_prune():
            pruner = type(self.asked.study.pruner).__name__
            return Outcome(Status.PRUNED, Cause.SCHEDULER, f"{pruner} pruned it")
        try:
            return self._coordinator.judge(self.claimed, self._record_with(progress))
        except SchedulerFault as fault:
            self._fault = fault  # raised from here, it would fail the trial
            return Outcome(Status.PAUSED, Cause.SCHEDULER, "its scheduler failed")

    def _is_for_the_pruner(self, progress: Progress) -> bool:
        """Whether we ask the pruner now. An objective that calls ``trial.report`` asks itself."""
        before = self.claimed.before
        was_judged = before.status is Status.PAUSED and before.progress.step == progress.step
        has_value = self._objectives == 1 and progress.step in progress.history
        return has_value and not was_judged and not self._reports.has_own_steps

    def _record_with(self, progress: Progress) -> Record:
        """A copy of the trial's record, with all that the run knows by now."""
        record = replace(self.claimed.record, progress=progress, last_step=self.last_step)
        if self._coordinator.is_at_a_rung(record):
            self._reports.ask_constraints_func()
            self._note_params(record)
        record.constraints = self._reports.constraints
        return record

    def release(self, claim: Claim, outcome: Outcome) -> None:
        self.begin(None)
        outcome = self._final(outcome)
        ends_well = outcome.status in _ENDS_WELL
        if ends_well:
            self._tell_the_rest(is_complete=outcome.status is Status.COMPLETE)

        def amend(record: Record) -> None:
            self._note_params(record)
            params.annotate_choices(record, self._choices)
            if ends_well:  # or else they are those of the checkpoint from which it goes on
                record.constraints = self._reports.constraints
            if self._judged_step is not None:  # its loop may be longer than its checkpoint's
                record.last_step = self.last_step
            self._coordinator.note_release(record)

        with self._runner.releasing(self, outcome):
            self.record = claim.release(outcome, amend)

    def _tell_the_rest(self, is_complete: bool) -> None:
        # It may have returned before its loop, or left a step by an error that it caught.
        last = self._progress.step if self._judged_step is None else self._judged_step
        if self.claimed.record.parent is not None:
            self._reports.add_inherited(self._progress.between(0, last), is_complete)
        self._reports.ask_constraints_func()

    def _final(self, outcome: Outcome) -> Outcome:
        """The run's outcome, corrected by what only a search knows."""
        if outcome.status is Status.FAILED and self._has_study_failed:  # not the trial's fault
            return dataclasses.replace(outcome, status=Status.INTERRUPTED, traceback=None)
        if outcome.status is not Status.COMPLETE:
            return outcome
        result = _values(self.returned, self._objectives)
        if result is not None:
            return dataclasses.replace(outcome, result=result)
        wanted = "a number" if self._objectives == 1 else f"{self._objectives} numbers"
        reason = f"the objective returned {self.returned!r:.80}, not {wanted}"
        if self._objectives == 1 and isinstance(self.returned, tuple | list):
            reason += ". For several objectives, open a new experiment with a list of directions"
        return Outcome(Status.FAILED, Cause.ERROR, reason)


def _values(returned: Any, count: int) -> list[float] | None:
    """What an objective returned, as `count` numbers. None if it is not that, or has a NaN."""
    if isinstance(returned, str | bytes):
        return None
    values = returned if isinstance(returned, Sequence) else [returned]
    try:
        numbers = [float(v.detach() if isinstance(v, torch.Tensor) else v) for v in values]
    except (TypeError, ValueError, RuntimeError):
        return None
    return None if len(numbers) != count or any(map(math.isnan, numbers)) else numbers
