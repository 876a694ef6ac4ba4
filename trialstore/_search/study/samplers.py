"""The study as its sampler sees it: each trial once, and a paused one as if it were pruned."""

from __future__ import annotations

import copy
import math
from collections.abc import Container, Mapping
from typing import Any

import optuna
from optuna.samplers import (
    BaseSampler,
    BruteForceSampler,
    CmaEsSampler,
    GridSampler,
    QMCSampler,
    RandomSampler,
    TPESampler,
)
from optuna.storages import BaseStorage
from optuna.trial import FrozenTrial, TrialState

from trialstore._search.study import optuna_private, rows
from trialstore._search.study.optuna_private import RowTable, StopFlag, unwrapped


def is_enumerating(sampler: BaseSampler) -> bool:
    """Whether the sampler goes through a fixed set of configurations."""
    return isinstance(unwrapped(sampler), GridSampler | BruteForceSampler)


def open_to_a_scheduler(sampler: BaseSampler, params: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a scheduler's parameters that the user has not settled through the sampler."""
    if is_enumerating(sampler):
        return {}
    fixed = optuna_private.fixed_by(sampler)
    return {name: value for name, value in params.items() if name not in fixed}


def learns_from_pauses(sampler: BaseSampler) -> bool:
    """Whether the sampler makes use of a PRUNED row, and can bear to see it turn COMPLETE.

    The others keep caches that skip for good a row which they have once seen as PRUNED.
    """
    sampler = unwrapped(sampler)
    if isinstance(sampler, CmaEsSampler):
        return optuna_private.considers_pruned_trials(sampler)
    return isinstance(sampler, TPESampler | QMCSampler) or is_enumerating(sampler)


def _as_pruned(row: FrozenTrial) -> FrozenTrial:
    pruned = copy.copy(row)
    pruned.state = TrialState.PRUNED
    return pruned


def _without_superseded(listed: list[FrozenTrial]) -> list[FrozenTrial]:
    """Drop the rows that a later row of the same trial has replaced.

    TPE would count such a trial twice. To BruteForceSampler, a row that failed amid its
    suggestions is a search space that has changed.
    """
    shown = []
    continued: set[object] = set()
    valued: set[object] = set()
    for row in reversed(listed):
        link = rows.link_of(row)
        trial = (link["experiment"], link["trial"]) if link else row.number
        if row.state == TrialState.FAIL:
            is_hidden = trial in continued or not row.params
        else:
            is_hidden = row.state == TrialState.PRUNED and trial in valued
        if not is_hidden:
            shown.append(row)
        continued.add(trial)
        if row.state in (TrialState.PRUNED, TrialState.COMPLETE):
            valued.add(trial)
    return shown[::-1]


def _in_the_order_of_their_turns(listed: list[FrozenTrial]) -> list[FrozenTrial]:
    """Number the rows by when they were last taken up, since TPE weighs recent trials more."""
    ordered = []
    for row in listed:
        turn = rows.link_of(row).get(rows.TURN)
        if isinstance(turn, float) and row.state.is_finished():
            row = copy.copy(row)
            row.number = turn  # type: ignore[assignment]
        ordered.append(row)
    return sorted(ordered, key=lambda row: row.number)


def _itself(storage: BaseStorage) -> BaseStorage:
    return storage


class SamplersView:
    """A study's storage, whose listings are what suits the sampler. All else is passed on."""

    def __init__(self, table: RowTable, sampler: BaseSampler) -> None:
        self.behind_the_view = table.storage
        self._table = table
        self._learns = learns_from_pauses(sampler)
        self._is_tpe = isinstance(unwrapped(sampler), TPESampler)
        self._hides = isinstance(unwrapped(sampler), TPESampler | BruteForceSampler)

    def __reduce__(self) -> tuple[Any, ...]:
        return _itself, (self.behind_the_view,)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.behind_the_view, name)

    def get_all_trials(
        self, study_id: int, deepcopy: bool = True, states: Container[TrialState] | None = None
    ) -> list[FrozenTrial]:
        shown = self.listing(states)
        return copy.deepcopy(shown) if deepcopy else shown

    def listing(self, states: Container[TrialState] | None = None) -> list[FrozenTrial]:
        """The rows that the sampler takes to be in these states."""
        shown = [self._shown(row, states is not None) for row in self._table.refresh()]
        if self._hides:
            shown = _without_superseded(shown)
        if states is None:  # caches and pruners read this listing, and go by the true numbers
            return shown
        shown = [row for row in shown if row.state in states]
        is_for_a_draw = self._is_tpe and TrialState.PRUNED in states
        return _in_the_order_of_their_turns(shown) if is_for_a_draw else shown

    def _shown(self, row: FrozenTrial, is_by_state: bool) -> FrozenTrial:
        if row.state != TrialState.RUNNING:
            return row
        # A trial that was promoted keeps its value. As a RUNNING one, TPE would count it as bad.
        if self._learns and rows.was_paused(row):
            return _as_pruned(row)
        # No cache is filled by state. And GP would take each paused trial for a pending one.
        if is_by_state and rows.is_paused(row):
            return _as_pruned(row)
        return row


def without_sampler(study: optuna.Study) -> optuna.Study:
    """A handle on the study, through which its sampler does not hear that a trial has ended."""
    unheard = copy.copy(study)
    unheard.sampler = RandomSampler()
    return unheard


def is_exhausted(study: optuna.Study, view: SamplersView, stop_flag: StopFlag) -> bool:
    """Whether the sampler has no configuration left that is not taken.

    `study` is a handle that reads `view`, and whose ``stop`` is `stop_flag`.
    """
    sampler = unwrapped(study.sampler)
    if isinstance(sampler, GridSampler):
        return _is_every_cell_taken(view.listing()) or sampler.is_exhausted(study)
    if isinstance(sampler, BruteForceSampler):
        stop_flag.is_set = False
        ended = [row for row in view.listing() if row.state.is_finished()]
        # It says so only by stopping the study, when it is told of any whole configuration.
        if ended:
            sampler.after_trial(study, ended[-1], ended[-1].state, ended[-1].values)
    return stop_flag.is_set


def _is_every_cell_taken(listed: list[FrozenTrial]) -> bool:
    """Count the cells of the grid that is being run, whose sampler would hand those out again."""
    running = (row.system_attrs for row in listed if row.state == TrialState.RUNNING)
    grid = next((attrs["search_space"] for attrs in running if "search_space" in attrs), None)
    if grid is None:
        return False
    of_this_grid = (row for row in listed if row.system_attrs.get("search_space") == grid)
    taken = {row.system_attrs.get("grid_id") for row in of_this_grid} - {None}
    return len(taken) >= math.prod(map(len, grid.values()))
