"""Keep a study level with the store: one row for each trial, in the state that its record says.

The store is written first, and the study follows it. After a crash between the two, or a change
by hand, the next look mends the row. What writes must hold the guard; `follow` takes it itself.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import optuna
from optuna.exceptions import UpdateFinishedTrialError
from optuna.trial import FrozenTrial, TrialState

from trialstore._checks import natural
from trialstore._errors import warn
from trialstore._handles.store import ATTEMPT_ATTR, TRIAL_ATTR
from trialstore._search.study import optuna_private, rows, samplers
from trialstore._search.study.reports import curve_of
from trialstore._search.study.row_index import RowIndex
from trialstore._search.study.rows import FIXED_PARAMS, NOBODY, QUEUED, STATUS_ATTR
from trialstore._store.experiment_dir import ExperimentDir
from trialstore._store.record import FINISHED, Cause, Record, Status
from trialstore._store.trial_dir import TrialDir, is_trial

_OUTDATED_ATTR = "trialstore_outdated"  # of a user's study: the numbers that we have warned of
_DELETED = "deleted"  # the status of a row whose trial is gone
_REPLACED = "replaced"  # that of a row whose trial has gone on in another


class _Mismatch(NamedTuple):
    """How one trial's rows differ from its record."""

    record: Record | None  # None if the trial is gone
    stale: list[FrozenTrial]  # parked, with a status that no longer holds
    outdated: list[FrozenTrial]  # COMPLETE, with values that no longer hold
    result: list[float] | None  # the values that one of them should be COMPLETE with
    lacks_a_row: bool


class StudyMirror:
    """Optuna's copy of an experiment's records.

    Args:
        row_index: That of the study's rows, if the caller reads it too.

    Attributes:
        study: A handle on the study, whose ``stop`` works anywhere.
    """

    def __init__(
        self, study: optuna.Study, experiment: ExperimentDir, row_index: RowIndex | None = None
    ) -> None:
        row_index = row_index or RowIndex(study, experiment)
        self.study, self._sampler_stop = optuna_private.borrow(study)
        optuna_private.make_grid_storable(study.sampler)
        self._experiment = experiment
        self._uid = experiment.settings().uid
        self._journal = optuna_private.journal_in(study, experiment)
        self._has_constraints_func = optuna_private.constraints_func_of(study.sampler) is not None
        self._rows = row_index
        self._table = row_index.table
        self._view = samplers.SamplersView(self._table, study.sampler)
        self._heard = optuna_private.with_storage(self.study, self._view)
        self._unheard = samplers.without_sampler(self._heard)
        self._first_numbers: dict[int, str] = {}  # the trial whose objective sees each number
        self._turn = -1.0  # that of the last resume
        self._changed: set[str] = set()  # the trials that `catch_up` is to look at

    # Reading

    def observe(self, trial: str, record: Record | None) -> None:
        """Hear that a trial's record has changed, or with None that the trial is gone."""
        if record is not None or trial in self._rows.trials:
            self._changed.add(trial)
        self._rows.expect_change(trial)
        if record is not None and record.search_state.number is not None:
            self._first_numbers[record.search_state.number] = trial

    def first_number(self, trial: str, record: Record, asked: optuna.Trial) -> int:
        """The ``trial.number`` that a trial's objective sees, in this attempt and in all others."""
        search = record.search_state
        if search.number is not None:
            return search.number
        number = asked.number
        if search.attempt is not None and trial in self._rows.trials:
            number = self._rows.rows_of(trial)[0].number
        if self._first_numbers.get(number, trial) != trial:  # it was given out in another study
            number = max(self._first_numbers) + 1
        return number

    def read(self, asked: optuna.Trial) -> FrozenTrial:
        """A copy of a row as it is now."""
        return copy.deepcopy(self._table.read(asked))

    def is_exhausted(self) -> bool:
        """Whether the sampler has no configuration left that is not taken."""
        return samplers.is_exhausted(self._heard, self._view, self._sampler_stop)

    # Taking a row up

    def take_queued(self, row: FrozenTrial) -> optuna.Trial | None:
        """Take a WAITING row from the queue. None if another process was quicker."""
        with suppress(UpdateFinishedTrialError):
            if self._table.set_state(row, TrialState.RUNNING):
                return self._table.reopen(self._heard, row)
        return None

    def take_up(
        self, trial: str, record: Record, parent: Record | None, token: str, inherits_curve: bool
    ) -> optuna.Trial:
        """Open a trial's row, or a new one, for the worker whose lease is `token`.

        Args:
            trial: Its id.
            record: Its record.
            parent: For a fork, its parent's record.
            token: The lease that shows that the row is in use.
            inherits_curve: Whether a fork's row begins with its parent's values, for a pruner.
        """
        own = self._rows.own_row(trial, record)
        if own is not None and not own.state.is_finished():
            own = self._table.read(own)
            if self._rows.is_unused(own):
                asked = self._table.reopen(self._heard, own)
                self.name(asked, trial, token)
                return asked
        row = self._new_row(trial, record, TrialState.RUNNING, parent, inherits_curve)
        row.user_attrs[ATTEMPT_ATTR] = self._link(trial, token, self._rows.count)
        row.user_attrs[STATUS_ATTR] = Status.RUNNING.value
        asked = self._table.start(self._heard, row)
        if asked.number != self._rows.count:  # another was added since the last look
            self.name(asked, trial, token)
        return asked

    def _link(self, trial: str, token: str, number: int) -> dict[str, Any]:
        return {"experiment": self._uid, "trial": trial, "worker": token, "number": number}

    def name(self, asked: optuna.Trial, trial: str, token: str) -> None:
        """Tie a RUNNING row to its trial, and to the lease that shows that it is in use."""
        row = optuna_private.snapshot_of(asked)
        link = self._link(trial, token, asked.number)
        if rows.was_paused(row):
            link[rows.TURN] = self._next_turn()
        attrs = {TRIAL_ATTR: trial, ATTEMPT_ATTR: link, STATUS_ATTR: Status.RUNNING.value}
        for key, value in attrs.items():
            if row.user_attrs.get(key) != value:
                asked.set_user_attr(key, value)
        self._rows.watch(asked)

    def _next_turn(self) -> float:
        """A number after that of every row and every resume so far, and before the next row's."""
        self._turn = math.nextafter(max(self._turn, self._rows.count - 1), math.inf)
        return self._turn

    def _new_row(
        self,
        trial: str,
        record: Record,
        state: TrialState,
        parent: Record | None = None,
        inherits_curve: bool = False,
    ) -> FrozenTrial:
        """A row for a trial, tied to it, and with what this study and its sampler need."""
        earlier = self._rows.own_row(trial, record)
        parents = self._rows.own_row(record.parent[0], parent) if record.parent and parent else None
        row = rows.new_row(record, state, earlier, parents, self._has_constraints_func)
        row.user_attrs |= rows.link_attrs(self._uid, trial)
        if len(self.study.directions) > 1:
            row.intermediate_values = {}
        elif record.parent and not inherits_curve and state != TrialState.COMPLETE:
            # Copies of the parents' curves would grow as the square of a search's length.
            own_count = sum(step > record.parent[1] for step in record.progress.history)
            row.intermediate_values = dict([*row.intermediate_values.items()][-(own_count or 1) :])
            if not own_count and not state.is_finished():
                row.intermediate_values = {}
        if earlier is None and record.parent and samplers.is_enumerating(self.study.sampler):
            # Or the fork would be given a cell of the grid, which then no trial trains.
            inherited = parents.system_attrs if parents else {}
            row.system_attrs |= {key: inherited[key] for key in rows.GRID_ATTRS if key in inherited}
            row.system_attrs.setdefault(FIXED_PARAMS, {})
        return row

    def enqueue(
        self, ready: Mapping[str, Record], records: Mapping[str, Record], ending: int | None
    ) -> None:
        """Put the rows of the `ready` trials in Optuna's queue, for ``study.optimize`` to take.

        `ending` is the number of a row that Optuna is about to finish.
        """
        for trial in ready:
            self._rows.expect_change(trial)
        self._rows.look()
        for trial, record in ready.items():
            own = self._rows.own_row(trial, record)
            if own is not None and self._rows.is_unused(own):
                if self._send_back(own):
                    continue
                self._finish(own, TrialState.FAIL)
                self._rows.look()
            if all(
                row.state.is_finished() or row.number == ending for row in self._rows.rows_of(trial)
            ):
                parent = records.get(record.parent[0]) if record.parent else None
                row = self._new_row(trial, record, TrialState.WAITING, parent, inherits_curve=True)
                row.user_attrs[STATUS_ATTR] = QUEUED
                self.study.add_trial(row)

    def _send_back(self, row: FrozenTrial) -> bool:
        """Have a RUNNING row wait in the queue again, if the study's storage allows that."""
        if optuna_private.holds_objects(self.study):  # it looks at no row twice for its queue
            return False
        if self._rows.trial_of(row) is not None:
            self._table.set_user_attr(row, STATUS_ATTR, QUEUED)
        self._table.set_state(row, TrialState.WAITING)
        self._rows.watch(row)
        return True

    # Letting a row go

    def note_status(self, asked: optuna.Trial, record: Record) -> None:
        """Show a trial's status on its row. That alone parks the row of an unfinished trial."""
        with suppress(UpdateFinishedTrialError):
            self._table.set_user_attr(asked, STATUS_ATTR, record.status.value)
            if record.status is Status.PAUSED and self._has_constraints_func:
                self._give_constraints(optuna_private.snapshot_of(asked), record)

    def release(self, asked: optuna.Trial, record: Record) -> None:
        """At the end of an attempt: park its row, or finish it as the record says."""
        self.note_status(asked, record)
        if record.status in FINISHED:
            self._finish_as(optuna_private.snapshot_of(asked), record, is_heard=True)

    def divert(self, asked: optuna.Trial) -> None:
        """Keep ``study.optimize`` from finishing a row that another worker has taken over."""
        self._table.divert(asked)

    def settle(self, row: FrozenTrial, record: Record | None) -> None:
        """Park or finish a RUNNING row that nobody runs. `record` is None if its trial is gone."""
        trial = self._rows.trial_of(row)
        with suppress(UpdateFinishedTrialError):
            if trial is None or record is None:
                self._table.set_user_attr(row, STATUS_ATTR, _DELETED)
                self._finish(row, TrialState.PRUNED if rows.is_paused(row) else TrialState.FAIL)
            elif not self._rows.is_own(row, trial, record):
                self._table.set_user_attr(row, STATUS_ATTR, _REPLACED)
                self._finish(row, TrialState.FAIL)
            elif record.status in FINISHED:
                self._finish_from_store(row, trial, record)
            else:
                self._park(row, trial, record)

    def _park(self, row: FrozenTrial, trial: str, record: Record) -> None:
        if not self._rows.is_unused(row):
            link = {**rows.link_of(row), **self._link(trial, NOBODY, row.number)}
            self._table.set_user_attr(row, ATTEMPT_ATTR, link)
        # A record that has yet to learn of its owner's death still says that it is running.
        status = Status.INTERRUPTED if record.status is Status.RUNNING else record.status
        self._table.set_user_attr(row, STATUS_ATTR, status.value)

    def _finish_from_store(self, row: FrozenTrial, trial: str, record: Record) -> None:
        """Finish a row whose trial ended without it: by a scheduler's word, or run by hand."""
        is_complete = record.status is Status.COMPLETE
        if len(self.study.directions) == 1:
            history = TrialDir(self._experiment, trial).quietly_stored().progress.history
            newest = -1 if is_complete else max(row.intermediate_values, default=-1)
            for step, value in curve_of(history, record.search_state.told).items():
                if step > newest and step not in row.intermediate_values:
                    self._table.set_value(row, step, value)
        self._give_constraints(row, record)
        self._table.set_user_attr(row, STATUS_ATTR, record.status.value)
        # A constraints_func may need what the objective sets at its end.
        self._finish_as(row, record, is_heard=not self._has_constraints_func)

    def _give_constraints(self, row: FrozenTrial, record: Record) -> None:
        attrs = optuna_private.constraint_attrs(record.constraints, self._has_constraints_func)
        for key, value in attrs.items():
            if row.system_attrs.get(key) != value:
                self._table.set_system_attr(row, key, value)

    def _finish_as(self, row: FrozenTrial, record: Record, is_heard: bool) -> None:
        state = rows.state_for(record, len(self.study.directions))
        self._finish(row, state, record.values if state == TrialState.COMPLETE else None, is_heard)

    def _finish(
        self,
        row: FrozenTrial,
        state: TrialState,
        values: list[float] | None = None,
        is_heard: bool = False,
    ) -> None:
        study = self._heard if is_heard else self._unheard
        self._table.expect_change(row)
        with suppress(UpdateFinishedTrialError):  # another worker has just done so
            study.tell(row.number, values, state, skip_if_finished=True)

    def put_back(self, row: FrozenTrial) -> None:
        """Free a RUNNING row that is no trial's. If the user queued it, it is queued again."""
        queued = row.system_attrs.get(FIXED_PARAMS)
        if queued is not None:
            if self._send_back(row):
                return
            self.study.enqueue_trial(queued, row.user_attrs)
        self._finish(row, TrialState.FAIL)

    # Following what was done to the store

    def catch_up(self, records: Mapping[str, Record]) -> None:
        """Mend the rows of the trials that `observe` has heard of. The row index must be fresh."""
        changed = self._changed
        self._changed = set()
        self._mend_where_needed(changed, records)

    def follow(
        self, trials: Iterable[str], records: Mapping[str, Record], warns: bool = False
    ) -> None:
        """Mend the rows of `trials`, and of any that are gone. It takes the guard only for that.

        Args:
            trials: Their ids.
            records: Those that the caller has, which spare a first reading.
            warns: Whether to name the COMPLETE rows that can't be mended in a user's study.
        """
        self._rows.look()
        gone = set(self._rows.trials).difference(self._experiment.folder.names())
        present = {trial: record for trial, record in records.items() if trial not in gone}
        mismatchs = self._mend_where_needed({*trials, *gone}, present)
        if warns and self._journal is None:
            self._warn(mismatchs)

    def _mend_where_needed(
        self, trials: Iterable[str], records: Mapping[str, Record]
    ) -> dict[str, _Mismatch]:
        suspects = self._mismatchs(trials, records)
        if not suspects:
            return {}
        with self._experiment.lock():
            for trial in suspects:
                self._rows.expect_change(trial)
            self._rows.look()
            mismatchs = self._mismatchs(suspects, {})
            self._mend(mismatchs)
            self._rows.look()
        return mismatchs

    def _mismatchs(
        self, trials: Iterable[str], records: Mapping[str, Record]
    ) -> dict[str, _Mismatch]:
        found = {}
        for trial in sorted(trials, key=natural):
            mismatch = self._mismatch(trial, records.get(trial) or self._stored(trial))
            if mismatch is not None:
                found[trial] = mismatch
        return found

    def _stored(self, trial: str) -> Record | None:
        directory = TrialDir(self._experiment, trial)
        return directory.quietly_stored() if is_trial(directory.folder.names()) else None

    def _mismatch(self, trial: str, record: Record | None) -> _Mismatch | None:
        """How a trial's rows differ from its record, or None if they are level."""
        # A rebuilt record is yet to learn from the study whether it was complete.
        if record is not None and (record.owner is not None or record.cause is Cause.REBUILT):
            return None
        own = self._rows.rows_of(trial)
        parked = [row for row in own if rows.is_parked(row)]
        if record is not None and record.search is None:  # another trial has taken its name
            return _Mismatch(None, parked, [], None, False) if parked else None
        stale = [row for row in parked if self._is_stale(row, trial, record)]

        result = None if record is None else rows.result_of(record, len(self.study.directions))
        complete = [row for row in own if row.state == TrialState.COMPLETE]
        right = [row.number for row in complete if row.values == result]
        # A user's study can't lose the earlier of two equals, and they do no harm.
        kept = right if self._journal is None else right[-1:]
        outdated = [row for row in complete if row.number not in kept]

        lacks_a_row = False
        if record is not None and not any(row.state == TrialState.RUNNING for row in own):
            has_run = record.status in FINISHED or record.search_state.attempt is not None
            lacks_a_row = (has_run and not own) or (result is not None and not right)
        if stale or outdated or lacks_a_row:
            return _Mismatch(record, stale, outdated, result, lacks_a_row)
        return None

    def _is_stale(self, row: FrozenTrial, trial: str, record: Record | None) -> bool:
        is_right = (
            record is not None
            and row.user_attrs[STATUS_ATTR] == record.status
            and self._rows.is_own(row, trial, record)
        )
        return not is_right and self._rows.is_unused(row)

    def _mend(self, mismatchs: Mapping[str, _Mismatch]) -> None:
        if self._journal is not None:
            results = {trial: each.result for trial, each in mismatchs.items() if each.outdated}
            self._journal.withdraw(results)
        lacking = {}
        for trial, mismatch in mismatchs.items():
            for row in mismatch.stale:
                self.settle(row, mismatch.record)
            if mismatch.lacks_a_row and mismatch.record is not None:
                lacking[trial] = mismatch.record
        self._add_rows(lacking)

    def _add_rows(self, records: Mapping[str, Record]) -> None:
        """Give these trials rows. In a study that was lost, each gets its old number back."""

        def old_number(trial: str) -> float:
            number = records[trial].search_state.number
            return math.inf if number is None else number

        count = self._rows.count
        for trial in sorted(records, key=old_number):
            record = records[trial]
            # An objective may have named its files by that number.
            while count < (record.search_state.number or 0):
                filler = {STATUS_ATTR: _DELETED}
                self.study.add_trial(optuna.create_trial(state=TrialState.FAIL, user_attrs=filler))
                count += 1
            objectives = len(self.study.directions)
            has_result = rows.result_of(record, objectives) is not None
            state = TrialState.COMPLETE if has_result else rows.state_for(record, objectives)
            row = self._new_row(trial, record, state)
            row.user_attrs[ATTEMPT_ATTR] = self._link(trial, NOBODY, count)
            row.user_attrs[STATUS_ATTR] = record.status.value
            self.study.add_trial(row)
            count += 1

    def _warn(self, mismatchs: Mapping[str, _Mismatch]) -> None:
        """Name, once each, the COMPLETE rows of a user's study that are out of date."""
        known = self.study.user_attrs.get(_OUTDATED_ATTR, [])
        new: dict[int, str] = {}
        for trial, (record, _, outdated, _, _) in mismatchs.items():
            if record is None or record.status in FINISHED:
                now = "deleted" if record is None else f"now {record.status}, with {record.value}"
                numbers = [row.number for row in outdated if row.number not in known]
                new |= {number: f"{number} (trial {trial} is {now})" for number in numbers}
        if new:
            self.study.set_user_attr(_OUTDATED_ATTR, [*known, *new])
            warn(
                "Optuna can't change a finished trial, so study.best_trial may be one of these, "
                f"whose values no longer hold: {', '.join(new.values())}. Use experiment.top(1), "
                "or trialstore.summary_study(experiment)."
            )
