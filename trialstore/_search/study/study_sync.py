"""Optuna has no paused state, so each attempt at a stored trial is an Optuna trial of its own.

A pause ends one as PRUNED, so that the sampler learns from it, and an interruption as FAIL. The
store is written first and the study follows it. All of this runs under the guard.
"""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from typing import Any

import optuna
from optuna.trial import FrozenTrial, TrialState

from trialstore._handles.store import ATTEMPT_ATTR, TRIAL_ATTR, trial_id_of
from trialstore._search.study import samplers, studies
from trialstore._search.study.params import distributions
from trialstore._store.experiment_dir import ExperimentDir
from trialstore._store.record import FINISHED, Record, Status

ASKS_UNGUARDED = "resumable"  # a note in the lease of a process whose asks we can't lock
_GRID_ATTRS = "grid_id", "search_space"
_GRACE = 60.0
_STATES = {
    Status.COMPLETE: TrialState.COMPLETE,
    Status.PAUSED: TrialState.PRUNED,
    Status.PRUNED: TrialState.PRUNED,
}


def marks(uid: str, trial: str, **more: Any) -> dict[str, Any]:
    """The user attributes that tie an Optuna trial to its folder."""
    return {ATTEMPT_ATTR: {"experiment": uid, "trial": trial, **more}, TRIAL_ATTR: trial}


def unguarded_askers(experiment: ExperimentDir) -> list[str]:
    return [t for t in experiment.leases.names() if experiment.has_note(t, ASKS_UNGUARDED)]


class StudySync:
    def __init__(self, study: optuna.Study, experiment: ExperimentDir) -> None:
        self.study, self._sampler_stop = studies.borrow(study)
        samplers.make_grid_storable(study.sampler)
        self._heard = samplers.for_sampler(self.study)
        self._unheard = samplers.without_sampler(self.study)
        self._experiment = experiment
        self._uid = experiment.settings().uid
        self._unnamed_since: dict[int, float] = {}
        self._count = 0  # of the study's trials, when `attempt` last looked

    def all(self, *states: TrialState) -> list[FrozenTrial]:
        return self.study.get_trials(deepcopy=False, states=states or None)

    def trial_of(self, attempt: optuna.Trial | FrozenTrial) -> str | None:
        return trial_id_of(attempt, self._uid)

    def mark(self, attempt: optuna.Trial, trial: str) -> None:
        for key, value in marks(self._uid, trial).items():
            attempt.set_user_attr(key, value)

    def name(self, attempt: optuna.Trial, trial: str, token: str) -> None:
        """Say whose lease shows that it is alive. The number is lost on a retry's copy."""
        named = marks(self._uid, trial, worker=token, number=attempt.number)
        attempt.set_user_attr(ATTEMPT_ATTR, named[ATTEMPT_ATTR])

    def _last(self, trial: str, record: Record, attempts: list[FrozenTrial]) -> FrozenTrial | None:
        number = record.search_state.attempt
        if (
            number is not None
            and number < len(attempts)
            and self.trial_of(attempts[number]) == trial
        ):
            return attempts[number]
        return None

    def start(self, attempt: FrozenTrial, token: str) -> optuna.Trial:
        """Add a RUNNING attempt, as if it had been queued, asked for and named."""
        trial = attempt.user_attrs[TRIAL_ATTR]
        attempt.user_attrs |= marks(self._uid, trial, worker=token, number=self._count)
        asked = studies.start(self._heard, attempt)
        if asked.number != self._count:  # another was added meanwhile, outside the guard
            self.name(asked, trial, token)
        return asked

    def attempt(
        self, trial: str, record: Record, state: TrialState, parent: Record | None, after: int = 0
    ) -> FrozenTrial:
        """A new attempt with all that the last had, so that samplers and pruners see one trial.

        Of the curve, it has the values past step `after`.
        """
        attempts = self.all()
        self._count, last = len(attempts), self._last(trial, record, attempts)
        source = last or (
            record.parent and parent and self._last(record.parent[0], parent, attempts)
        )
        spaces = distributions(record)
        params = {name: record.params[name] for name in spaces}
        if isinstance(source, FrozenTrial):
            spaces = source.distributions | spaces
            params = source.params | params
        # Optuna runs a queued value that is out of its range, but won't take it in a new trial.
        outside = {
            name: params[name] for name in params if not contains(spaces[name], params[name])
        }
        curve = {**(last.intermediate_values if last else {}), **record.progress.history}
        curve = {step: v for step, v in curve.items() if step <= record.progress.step}
        curve = {step: v for step, v in curve.items() if step > after} if after else curve
        system_attrs = dict(last.system_attrs) if last else {}
        if last is None and record.parent and samplers.is_enumerating(self.study.sampler):
            # Or the fork would be given a cell of the grid, which then no trial trains.
            inherited = source.system_attrs if isinstance(source, FrozenTrial) else {}
            system_attrs = {key: inherited[key] for key in _GRID_ATTRS if key in inherited}
            system_attrs["fixed_params"] = {}
        if fixed := {**record.search_state.proposed, **outside}:
            system_attrs["fixed_params"] = {**system_attrs.get("fixed_params", {}), **fixed}
        return optuna.trial.create_trial(
            state=state,
            values=record.values if state == TrialState.COMPLETE else None,
            params={name: params[name] for name in params if name not in outside},
            distributions={name: spaces[name] for name in params if name not in outside},
            user_attrs={**(last.user_attrs if last else {}), **marks(self._uid, trial)},
            system_attrs=system_attrs,
            intermediate_values=curve if len(self.study.directions) == 1 else {},
        )

    def state_for(self, record: Record) -> TrialState:
        state = _STATES.get(record.status, TrialState.FAIL)
        values = record.values  # one that was finished by hand returned none, but reported
        fits = len(values) == len(self.study.directions) and not any(map(math.isnan, values))
        return TrialState.PRUNED if state == TrialState.COMPLETE and not fits else state

    def close(self, number: int, record: Record | None = None) -> FrozenTrial:
        """As the record says, if this attempt was the last to run it. Otherwise as FAIL."""
        state = TrialState.FAIL
        values = None
        if record is not None and record.search_state.attempt == number:
            state = self.state_for(record)
            values = record.values if state == TrialState.COMPLETE else None
        study = self._heard
        sampler = self.study.sampler
        # Constraints are of a trial that has ended, and a cell is not done with before then.
        waits_for_the_end = samplers.has_constraints(sampler) or samplers.is_enumerating(sampler)
        if waits_for_the_end and (record is None or record.status not in FINISHED):
            study = self._unheard
        return study.tell(number, values, state, skip_if_finished=True)

    def put_back(self, number: int) -> None:
        """Close an attempt that is no trial's. If the user queued it, it joins the queue anew."""
        attempt = self.all()[number]
        if (queued := attempt.system_attrs.get("fixed_params")) is not None or attempt.params:
            self.study.enqueue_trial({**(queued or {}), **attempt.params}, attempt.user_attrs)
        self.close(number)

    def dead(self) -> Iterator[FrozenTrial]:
        """The RUNNING attempts of ours whose process will never close them."""
        for attempt in self.all(TrialState.RUNNING):
            mark = attempt.user_attrs.get(ATTEMPT_ATTR)
            if self.trial_of(attempt) is None and (mark is not None or attempt.params):
                continue  # another experiment's, or plain Optuna's
            if mark is not None and mark.get("number") == attempt.number:
                if not self._experiment.leases.is_held(mark["worker"]):
                    yield attempt
            elif self._is_orphan(attempt):
                yield attempt

    def _is_orphan(self, attempt: FrozenTrial) -> bool:
        """An unnamed one was asked for an instant ago outside the guard, or its asker died."""
        since = self._unnamed_since.setdefault(attempt.number, time.monotonic())
        askers = unguarded_askers(self._experiment)
        is_ours = (
            askers or ATTEMPT_ATTR in attempt.user_attrs or "fixed_params" in attempt.system_attrs
        )
        if is_ours and not any(map(self._experiment.leases.is_held, askers)):
            return True
        return time.monotonic() - since > _GRACE

    def is_exhausted(self) -> bool:
        """Whether the sampler has no configuration left that is not taken."""
        sampler = samplers.unwrapped(self.study.sampler)
        if isinstance(sampler, optuna.samplers.BruteForceSampler):
            self._sampler_stop.made = False
            ended = [t for t in samplers.listed(self._heard) if t.state.is_finished()]
            # It says so only by stopping the study, when it is told of any whole configuration.
            for last in ended[-1:]:
                sampler.after_trial(self._heard, last, last.state, last.values)
        if not isinstance(sampler, optuna.samplers.GridSampler):
            return self._sampler_stop.made
        for running in self.all(TrialState.RUNNING):
            # The sampler's own count would hand out a running cell a second time.
            if (grid := running.system_attrs.get("search_space")) is not None:
                attrs = (attempt.system_attrs for attempt in self.all())
                taken = {each.get("grid_id") for each in attrs if each.get("search_space") == grid}
                return len(taken - {None}) >= math.prod(map(len, grid.values()))
        return sampler.is_exhausted(self.study)


def contains(space: Any, value: Any) -> bool:
    try:
        optuna.trial.create_trial(
            state=TrialState.WAITING, params={"": value}, distributions={"": space}
        )
    except ValueError:
        return False
    return True
