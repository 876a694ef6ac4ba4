"""Which of a study's rows belong to which trial, and which of them wait for a worker."""

from __future__ import annotations

import time
from bisect import insort
from collections.abc import Iterator, Set

import optuna
from optuna.trial import FrozenTrial, TrialState

from trialstore._handles.store import ATTEMPT_ATTR, trial_id_of
from trialstore._search.study import rows
from trialstore._search.study.optuna_private import RowTable
from trialstore._search.study.rows import FIXED_PARAMS, NOBODY
from trialstore._store.experiment_dir import ExperimentDir
from trialstore._store.record import FINISHED, Record

ASKS_UNGUARDED = "resumable"  # a note in the lease of a process whose asks we can't lock
_GRACE_SECONDS = 60.0


def unguarded_askers(experiment: ExperimentDir) -> list[str]:
    """The leases of the processes that search under `resumable`."""
    tokens = experiment.leases.names()
    return [token for token in tokens if experiment.has_note(token, ASKS_UNGUARDED)]


class RowIndex:
    """The rows of an experiment's trials, as of the last `look`. It writes nothing.

    A look costs nothing for a finished row, nor for a parked one unless a change is expected.

    Attributes:
        table: All the rows of the study.
        count: How many it had at the last look.
    """

    def __init__(self, study: optuna.Study, experiment: ExperimentDir) -> None:
        self.table = RowTable(study, rows.is_parked)
        self.count = 0
        self._experiment = experiment
        self._uid = experiment.settings().uid
        self._numbers: dict[str, list[int]] = {}  # of each trial's rows
        self._watched: set[int] = set()  # the rows that are neither finished nor parked
        self._unnamed_since: dict[int, float] = {}

    def expect_change(self, trial: str) -> None:
        """Have the next `look` read a trial's rows, even if they were parked."""
        for row in self.rows_of(trial):
            if not row.state.is_finished():
                self.watch(row)

    def watch(self, row: FrozenTrial | optuna.Trial) -> None:
        """Have the next `look` read one row, even if it was parked."""
        self.table.expect_change(row)
        if row.number < self.count:
            self._watched.add(row.number)

    def look(self) -> None:
        """Read the rows that are new or may have changed."""
        listed = self.table.refresh()
        self._watched.update(range(self.count, len(listed)))
        self.count = len(listed)
        for row in self._watched_rows():
            trial = self.trial_of(row)
            if trial is not None and row.number not in self._numbers.setdefault(trial, []):
                insort(self._numbers[trial], row.number)
            if row.state != TrialState.RUNNING or rows.worker_of(row) is not None:
                self._unnamed_since.pop(row.number, None)
            if row.state.is_finished() or rows.is_parked(row) or self._is_foreign(row):
                self._watched.remove(row.number)

    def _watched_rows(self) -> list[FrozenTrial]:
        return [self.table.rows[number] for number in sorted(self._watched)]

    def _is_foreign(self, row: FrozenTrial) -> bool:
        """Whether an unfinished row is another experiment's, or plain Optuna is running it."""
        if self.trial_of(row) is not None:
            return False
        has_begun = row.state == TrialState.RUNNING and bool(row.params)
        return has_begun or ATTEMPT_ATTR in row.user_attrs

    def trial_of(self, row: optuna.Trial | FrozenTrial) -> str | None:
        return trial_id_of(row, self._uid)

    def rows_of(self, trial: str) -> list[FrozenTrial]:
        return [self.table.rows[number] for number in self._numbers.get(trial, ())]

    @property
    def trials(self) -> Set[str]:
        """The ids of the trials that have rows."""
        return self._numbers.keys()

    def last_rows(self) -> dict[str, FrozenTrial]:
        """The newest row of each trial that the study knows."""
        return {trial: self.table.rows[numbers[-1]] for trial, numbers in self._numbers.items()}

    def complete_row(self, trial: str) -> FrozenTrial | None:
        complete = [row for row in self.rows_of(trial) if row.state == TrialState.COMPLETE]
        return complete[-1] if complete else None

    def own_row(self, trial: str, record: Record) -> FrozenTrial | None:
        """The row that stands for a trial now.

        A trial has several if Optuna had finished one when the trial went on. One that has never
        been claimed has none: any under its name are those of a deleted trial.
        """
        own = self.rows_of(trial)
        attempt = record.search_state.attempt
        if not own or attempt is None:
            return None
        last_run = next((row for row in own if row.number == attempt), own[-1])
        if last_run.state.is_finished() and record.status not in FINISHED:
            return next((row for row in reversed(own) if not row.state.is_finished()), last_run)
        return last_run

    def is_own(self, row: FrozenTrial, trial: str, record: Record) -> bool:
        own = self.own_row(trial, record)
        return own is not None and own.number == row.number

    # Which rows wait for a worker

    def next_queued(self, has_room: bool) -> FrozenTrial | None:
        """The WAITING row to run next: a resume, or if there is room for it, one of the user's."""
        waiting = [row for row in self._watched_rows() if row.state == TrialState.WAITING]
        resumes = [row for row in waiting if self.trial_of(row) is not None]
        candidates = resumes or (waiting if has_room else [])
        return candidates[0] if candidates else None

    def is_unused(self, row: FrozenTrial) -> bool:
        """Whether a row is RUNNING, and the worker that it names has let go or died."""
        worker = rows.worker_of(row)
        if row.state != TrialState.RUNNING or worker is None:
            return False
        return worker == NOBODY or not self._experiment.leases.is_held(worker)

    def dead_rows(self) -> Iterator[FrozenTrial]:
        """The RUNNING rows whose process died before it could park or finish them."""
        for row in self._watched_rows():
            if row.state != TrialState.RUNNING:
                continue
            is_named = rows.worker_of(row) is not None
            is_dead = self.is_unused(row) if is_named else self._is_orphan(row)
            if is_dead:
                yield row

    def _is_orphan(self, row: FrozenTrial) -> bool:
        """Whether an unnamed row's asker has died. It may have asked only an instant ago."""
        since = self._unnamed_since.setdefault(row.number, time.monotonic())
        askers = unguarded_askers(self._experiment)
        is_ours = askers or ATTEMPT_ATTR in row.user_attrs or FIXED_PARAMS in row.system_attrs
        if is_ours and not any(map(self._experiment.leases.is_held, askers)):
            return True
        return time.monotonic() - since > _GRACE_SECONDS
