"""A study with one Optuna trial for each of ours, for Optuna's plots and importances."""

from __future__ import annotations

import math
from collections.abc import Iterable
from datetime import datetime
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.trial import FrozenTrial, TrialState

from trialstore._checks import check_count
from trialstore._errors import MisuseError
from trialstore._handles.store import Experiment, directory_of
from trialstore._search.study.optuna_private import constraint_attrs
from trialstore._search.study.params import contains, distributions
from trialstore._search.study.rows import link_attrs
from trialstore._store.ranking import Ranking, Tier
from trialstore._store.record import Record, Status
from trialstore._store.trial_dir import current_records

# For a trial that has yet to set its constraints, so that it does not beat a feasible one.
_UNKNOWN = {"not yet known": 1.0}


def summary_study(experiment: Experiment, *, step: int | None = None) -> optuna.Study:
    """An in-memory study with one Optuna trial for each of the experiment's trials.

    Optuna's plots and importances use only COMPLETE trials. Here every trial that has a value is
    COMPLETE, unless it failed: a paused one too, with the last value that it reported.

    Args:
        experiment: From `Store.experiment`.
        step: Compare all trials by their first value at or past this step, and leave those that
            have none as PRUNED. By default each has its `Trial.value`, however far it has come.

    Raises:
        MisuseError: `step` is given for several objectives, which no step reports.
    """
    directory = directory_of(experiment)
    step = None if step is None else check_count(step, "step", 1)
    settings = directory.settings()
    records = current_records(directory)
    directions: list[Any] = list(settings.directions)
    if step is not None and len(directions) > 1:
        raise MisuseError(
            "step= compares reported values, but this search has several objectives. Leave out "
            "step."
        )
    if wrong := [t for t, r in records.items() if r.result and len(r.result) > len(directions)]:
        raise MisuseError(
            f"Trial {wrong[0]} has several values, whose directions only your own study knows. "
            "Use that study instead of a summary."
        )
    study = optuna.create_study(
        study_name=f"{experiment.task}/{experiment.name}", directions=directions
    )
    spaces = _common_spaces(records.values())
    ranking = Ranking(records.values(), directions)
    for trial, record in records.items():
        summary = _summary(record, spaces, _values(record, step), len(directions))
        about = {"status": record.status.value, "step": record.progress.step}
        constraints = record.constraints
        if ranking.tier(record) is Tier.UNKNOWN:
            constraints = {**constraints, **_UNKNOWN}
        summary.system_attrs = constraint_attrs(constraints, has_function=False)
        summary.user_attrs = {**link_attrs(settings.uid, trial), **about}
        study.add_trial(summary)
    return study


def _values(record: Record, step: int | None) -> list[float]:
    """The values that a trial is compared by."""
    if step is None:
        return record.values
    return [value for at, value in record.progress.history.items() if at >= step][:1]


def _summary(
    record: Record, spaces: dict[str, BaseDistribution], values: list[float], objectives: int
) -> FrozenTrial:
    state = TrialState.COMPLETE if len(values) == objectives else TrialState.PRUNED
    has_failed = record.status is Status.FAILED and not record.counts_as_complete
    if has_failed or any(map(math.isnan, values)):
        state = TrialState.FAIL
    params = {k: v for k, v in record.params.items() if k in spaces and contains(spaces[k], v)}
    summary = optuna.trial.create_trial(
        state=state,
        values=values if state == TrialState.COMPLETE else None,
        params=params,
        distributions={name: spaces[name] for name in params},
        intermediate_values=dict(record.progress.history) if objectives == 1 else {},
    )
    summary.datetime_start = datetime.fromtimestamp(record.created)
    summary.datetime_complete = datetime.fromtimestamp(
        max([record.created, *record.saved.values()])
    )
    return summary


def _common_spaces(records: Iterable[Record]) -> dict[str, BaseDistribution]:
    """Optuna's importances leave out a parameter whose range differs between trials."""
    spaces: dict[str, Any] = {}
    values: dict[str, list[Any]] = {}
    for record in records:
        for name, value in record.params.items():
            values.setdefault(name, []).append(value)
        for name, space in distributions(record).items():
            spaces[name] = _joined(spaces.setdefault(name, space), space)
    for name, space in spaces.items():
        outside = [value for value in values[name] if not contains(space, value)]
        numbers = [v for v in outside if isinstance(v, int | float) and math.isfinite(v)]
        if numbers and not isinstance(space, CategoricalDistribution):
            spaces[name] = _widened(space, min(numbers), max(numbers))
    return spaces


def _joined(one: Any, other: Any) -> Any:
    """A distribution that holds the values of both."""
    if one == other or type(one) is not type(other):
        return one
    if isinstance(one, CategoricalDistribution):
        added = [choice for choice in other.choices if not contains(one, choice)]
        return CategoricalDistribution([*one.choices, *added])
    return _widened(one, other.low, other.high)


def _widened(space: Any, low: float, high: float) -> Any:
    low = min(low, space.low)
    high = max(high, space.high)
    return type(space)(low, high, log=space.log and low > 0)
