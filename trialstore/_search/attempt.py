"""One call of the objective: a claimed trial, its Optuna link, and the referee between them."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import optuna
import torch
from optuna.exceptions import StorageInternalError, UpdateFinishedTrialError

from trialstore._errors import MisuseError
from trialstore._handles.trial import Trial
from trialstore._run.hooks import Referee
from trialstore._run.run import Run
from trialstore._search import notes, studies
from trialstore._search.coordinator import Desk
from trialstore._store.claim import Owner
from trialstore._store.record import Progress, Record
from trialstore._store.trial_dir import Slot

Objective = Callable[[optuna.Trial, Run], Any]


def check_objective(objective: Any) -> None:
    try:
        inspect.signature(objective).bind(None, None)
    except TypeError:
        raise MisuseError(
            f"The objective is called as objective(trial, run), which {objective!r} can't be."
        ) from None
    except ValueError:
        pass  # it has no signature to check


class Attempt(Referee):
    def __init__(self, desk: Desk, link: optuna.Trial, owner: Owner) -> None:
        self.desk, self.link, self.owner = desk, link, owner
        self.record: Record | None = None  # as it was released
        self.returned: Any = None
        self._objectives = len(link.study.directions)
        self._reported: set[int] = set()
        self._params: tuple[dict[str, Any], dict[str, Any]] = {}, {}
        self._study_failed = False
        self._lost = {name for name in notes.unstored(owner.record) if name not in link.params}

    def run(self, objective: Objective) -> None:
        try:
            self._reported.update(self.desk.links.all()[self.link.number].intermediate_values)
            with Run(Trial(self.owner.slot), self) as run, self._using_study():
                self.returned = objective(self.link, run)
        except optuna.TrialPruned:
            pass
        finally:
            self.owner.lease.close()

    @contextmanager
    def _using_study(self) -> Iterator[None]:
        try:
            yield
        except (StorageInternalError, UpdateFinishedTrialError):
            self._study_failed = True
            raise

    def claim(self, slot: Slot) -> Owner:
        return self.owner

    def update(self, record: Record) -> bool:
        params = self.link.params
        if len(params) != len(self._params[0]):
            self._params = params, self.link.distributions
        return notes.add_params(record, *self._params)

    def _check_params(self) -> None:
        """What the store can't hold, only an in-memory study can, and only while it lasts."""
        names = self._lost or notes.unstored(self.owner.record)
        if names and (self._lost or not studies.holds_objects(self.link.study)):
            raise MisuseError(
                f"Trial {self.owner.slot.id} can't be resumed with its {min(names)!r}, whose "
                "choices don't survive JSON. Use lists for tuples, and names for objects."
            )

    def judge(self, progress: Progress, is_last: bool) -> tuple[str, str] | None:
        self._check_params()
        if self._objectives > 1:
            return None
        if new := sorted(progress.history.keys() - self._reported):
            self.owner.check()  # an owner that was replaced tells Optuna nothing
            with self._using_study():
                for step in new:
                    self.link.report(progress.history[step], step)
            self._reported.update(new)
        if is_last:
            return None
        if self.desk.plan is not None:
            rung = self.desk.judge(self.owner, progress)
            return None if rung is None else ("paused", f"it waits at the rung of step {rung}")
        if progress.step in progress.history and self.link.should_prune():
            return "pruned", f"{type(self.link.study.pruner).__name__} pruned it"
        return None

    def finish(self, record: Record) -> None:
        if record.status == "failed" and self._study_failed:  # the database's fault, not its own
            record.status, record.traceback = "interrupted", None
        elif record.status == "complete":
            record.result = _values(self.returned, self._objectives)
            if record.result is None:
                wanted = "a number" if self._objectives == 1 else f"{self._objectives} numbers"
                record.status = "failed"
                record.reason = f"the objective returned {self.returned!r:.80}, not {wanted}"
        self.desk.note_rungs(record)

    def released(self, record: Record) -> None:
        self.record = record


def _values(returned: Any, count: int) -> list[float] | None:
    values = returned if isinstance(returned, Sequence) else [returned]
    try:
        numbers = [float(v.detach() if isinstance(v, torch.Tensor) else v) for v in values]
    except (TypeError, ValueError, RuntimeError):
        return None
    is_text = isinstance(returned, str | bytes)
    return None if is_text or len(numbers) != count or any(map(math.isnan, numbers)) else numbers
