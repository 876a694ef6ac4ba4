"""Rows: the Optuna trials of a study, and the user attributes that tie one to a stored trial.

Optuna has no paused state. So the row of a trial that is paused or interrupted is *parked*: it
stays RUNNING, with its true status in a user attribute, until a worker takes the same row up again.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import optuna
from optuna.trial import FrozenTrial, TrialState

from trialstore._handles.store import ATTEMPT_ATTR, TRIAL_ATTR
from trialstore._search.study.optuna_private import constraint_attrs
from trialstore._search.study.params import contains, distributions
from trialstore._search.study.reports import curve_of
from trialstore._store.record import Record, Status

STATUS_ATTR = "trialstore_status"
QUEUED = "queued"  # the status of a row that waits in Optuna's queue, or has only just left it
NOBODY = "nobody"  # the worker of a row that is parked, if none has ever run it
TURN = "turn"  # in the link of a row that was paused: when it was last resumed, as a row's number
GRID_ATTRS = ("grid_id", "search_space")
FIXED_PARAMS = "fixed_params"  # the system attribute that holds a queued row's parameters

_PARKED = (Status.NEW.value, Status.PAUSED.value, Status.INTERRUPTED.value)
_STATES = {
    Status.COMPLETE: TrialState.COMPLETE,
    Status.PRUNED: TrialState.PRUNED,
    Status.FAILED: TrialState.FAIL,
}


def link_attrs(uid: str, trial: str) -> dict[str, Any]:
    """The user attributes that tie a row to a trial of the experiment with this `uid`."""
    return {ATTEMPT_ATTR: {"experiment": uid, "trial": trial}, TRIAL_ATTR: trial}


def link_of(row: FrozenTrial) -> Mapping[str, Any]:
    """The experiment, trial and worker that a row names. It is empty for plain Optuna's."""
    link = row.user_attrs.get(ATTEMPT_ATTR)
    return link if isinstance(link, dict) else {}


def worker_of(row: FrozenTrial) -> str | None:
    """The lease that shows whether a RUNNING row is in use. None if it has yet to be named."""
    link = link_of(row)
    # Optuna's retry copies the attributes of a row, and with them another row's number.
    if link.get("number") != row.number or row.user_attrs.get(STATUS_ATTR) == QUEUED:
        return None
    return str(link.get("worker", NOBODY))


def is_parked(row: FrozenTrial) -> bool:
    """Whether a row is RUNNING only because its trial may be taken up again."""
    is_open = row.state == TrialState.RUNNING and worker_of(row) is not None
    return is_open and row.user_attrs.get(STATUS_ATTR) in _PARKED


def is_paused(row: FrozenTrial) -> bool:
    return row.state == TrialState.RUNNING and row.user_attrs.get(STATUS_ATTR) == Status.PAUSED


def was_paused(row: FrozenTrial) -> bool:
    """Whether a row's trial is paused, or has been taken up again since it was."""
    return is_paused(row) or TURN in link_of(row)


def result_of(record: Record, objectives: int) -> list[float] | None:
    """The values with which a trial is COMPLETE in a study with so many objectives, if it is."""
    values = record.values  # a trial that was finished by hand returned none, but reported
    fits = len(values) == objectives and not any(map(math.isnan, values))
    return values if record.counts_as_complete and fits else None


def state_for(record: Record, objectives: int) -> TrialState:
    """The state that a trial's newest row should have, in a study with so many objectives."""
    state = _STATES.get(record.status, TrialState.RUNNING)
    if state == TrialState.COMPLETE and result_of(record, objectives) is None:
        return TrialState.PRUNED
    return state


def new_row(
    record: Record,
    state: TrialState,
    earlier: FrozenTrial | None,
    parents: FrozenTrial | None,
    has_constraints_func: bool,
) -> FrozenTrial:
    """A row with all that is known of a trial. It is not yet tied to that trial.

    Args:
        record: The trial's, with its whole history.
        state: The new row's.
        earlier: The trial's last row, if Optuna has finished that one.
        parents: For a fork, its parent's row.
        has_constraints_func: Whether the study's sampler has one.
    """
    search = record.search_state
    spaces = distributions(record)
    params = {name: record.params[name] for name in spaces}
    if earlier is not None:
        spaces = earlier.distributions | spaces
        params = earlier.params | params
    elif parents is not None:  # only a study in memory has the choices that JSON can't hold
        inherited = parents.params.keys() - search.proposed.keys()
        spaces = parents.distributions | spaces
        params = {name: parents.params[name] for name in inherited} | params
    # Optuna runs a queued value that is out of its range, but won't take it in a new row.
    outside = {name: value for name, value in params.items() if not contains(spaces[name], value)}
    inside = {name: value for name, value in params.items() if name not in outside}

    system_attrs = dict(earlier.system_attrs) if earlier else {}
    system_attrs |= constraint_attrs(record.constraints, has_constraints_func)
    if fixed := {**search.proposed, **outside}:
        system_attrs[FIXED_PARAMS] = {**system_attrs.get(FIXED_PARAMS, {}), **fixed}
    curve = curve_of(record.progress.history, search.told)
    has_own_steps = search.told is not None and search.told.count > 0
    if earlier is not None and (has_own_steps or not curve):
        curve |= earlier.intermediate_values
    return optuna.trial.create_trial(
        state=state,
        values=record.values if state == TrialState.COMPLETE else None,
        params=inside,
        distributions={name: spaces[name] for name in inside},
        user_attrs=dict(earlier.user_attrs) if earlier else {},
        system_attrs=system_attrs,
        intermediate_values=curve,
    )
