"""What Optuna's samplers need in order to work with trials that pause."""

from __future__ import annotations

import copy
from collections.abc import Container, Mapping
from typing import Any

import optuna
from optuna import samplers
from optuna.trial import FrozenTrial, TrialState

from trialstore._errors import warn
from trialstore._handles.store import ATTEMPT_ATTR
from trialstore._search.study.choices import stand_in


def unwrapped(sampler: samplers.BaseSampler) -> samplers.BaseSampler:
    """The one inside a PartialFixedSampler."""
    inner = getattr(sampler, "_base_sampler", None)
    return sampler if inner is None else unwrapped(inner)


def open_to_a_scheduler(sampler: samplers.BaseSampler, params: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a scheduler's parameters that the user has not settled through the sampler."""
    if isinstance(sampler, samplers.PartialFixedSampler):
        fixed = vars(sampler)["_fixed_params"]
        inner = vars(sampler)["_base_sampler"]
        return open_to_a_scheduler(inner, {k: v for k, v in params.items() if k not in fixed})
    return {} if is_enumerating(sampler) else dict(params)


def is_enumerating(sampler: samplers.BaseSampler) -> bool:
    """Whether it goes through a fixed set of configurations."""
    return isinstance(unwrapped(sampler), samplers.GridSampler | samplers.BruteForceSampler)


def make_grid_storable(sampler: samplers.BaseSampler) -> None:
    """A grid knows its trials by a copy of itself in each, which must equal it after JSON too."""
    if isinstance(grid := unwrapped(sampler), samplers.GridSampler):
        vars(grid)["_search_space"] = stand_in(vars(grid)["_search_space"], keeps_objects=False)


def has_constraints(sampler: samplers.BaseSampler) -> bool:
    return getattr(unwrapped(sampler), "_constraints_func", None) is not None


def warn_if_blind_to_pauses(sampler: samplers.BaseSampler) -> None:
    sampler = unwrapped(sampler)
    remedy = "TPESampler learns from paused trials"
    blind = samplers.GPSampler | samplers.NSGAIISampler | samplers.NSGAIIISampler
    if isinstance(sampler, samplers.CmaEsSampler):
        if getattr(sampler, "_consider_pruned_trials", False):
            return
        remedy = f"Give it consider_pruned_trials=True. {remedy} too"
    elif not isinstance(sampler, blind):
        return
    warn(
        f"{type(sampler).__name__} learns only from complete trials, and a scheduler pauses most, "
        f"so what it draws is close to a random search. {remedy}, and so does the Gaussian "
        "process of scheduler=trialstore.FreezeThaw(), which needs no sampler of your own."
    )


class _WithoutSuperseded:
    """A study's storage, which lists a trial once however often it was paused or interrupted."""

    def __init__(self, storage: Any) -> None:
        self._whole = storage
        self._backend = getattr(storage, "_backend", storage)

    def __reduce__(self) -> tuple[Any, ...]:
        return _WithoutSuperseded, (self._whole,)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._whole, name)

    def get_all_trials(
        self, study_id: int, deepcopy: bool = True, states: Container[TrialState] | None = None
    ) -> Any:
        if states is not None and TrialState.PRUNED not in states:
            return self._whole.get_all_trials(study_id, deepcopy, states)
        shown: list[FrozenTrial] = []
        continued = set()
        valued = set()
        for attempt in reversed(self._whole.get_all_trials(study_id, deepcopy)):
            mark = attempt.user_attrs.get(ATTEMPT_ATTR)
            state = attempt.state
            trial = (mark["experiment"], mark["trial"]) if mark else attempt.number
            if state == TrialState.FAIL:
                is_hidden = trial in continued or not attempt.params
            else:
                is_hidden = state == TrialState.PRUNED and trial in valued
            if not is_hidden and (states is None or state in states):
                shown.append(attempt)
            continued.add(trial)
            if state in (TrialState.PRUNED, TrialState.COMPLETE):
                valued.add(trial)
        return shown[::-1]


def for_sampler(study: optuna.Study) -> optuna.Study:
    """The handle to ask and tell on.

    TPE would count a trial once for each pause, and to BruteForceSampler an attempt that died
    amid its suggestions is a search space that has changed.
    """
    if not isinstance(unwrapped(study.sampler), samplers.TPESampler | samplers.BruteForceSampler):
        return study
    shown = copy.copy(study)
    storage = _WithoutSuperseded(vars(study)["_storage"])
    vars(shown).update(_storage=storage, get_trials=study.get_trials)  # users still see them all
    return shown


def listed(study: optuna.Study) -> list[FrozenTrial]:
    """The trials as the sampler sees them, on a handle from `for_sampler`."""
    return optuna.Study.get_trials(study, deepcopy=False)


def without_sampler(study: optuna.Study) -> optuna.Study:
    """A handle to tell on that the study's sampler does not hear."""
    unheard = copy.copy(study)
    unheard.sampler = samplers.RandomSampler()
    return unheard
