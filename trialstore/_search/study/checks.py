"""Check that a study can take part in a search, before anything runs."""

from __future__ import annotations

import optuna
from optuna.samplers import CmaEsSampler, GPSampler, NSGAIIISampler, NSGAIISampler

from trialstore._errors import MisuseError, warn
from trialstore._search.study import samplers
from trialstore._search.study.optuna_private import unwrapped
from trialstore._store.experiment_dir import ExperimentDir


def check_study(study: optuna.Study, experiment: ExperimentDir, has_scheduler: bool) -> None:
    """Raise `MisuseError` unless the study fits. An experiment with no direction gets its own."""
    if not isinstance(study, optuna.Study):
        raise MisuseError(f"Expected an optuna.Study, not {study!r}.")
    # Optuna takes anything here, and would fail a trial over it later.
    if not isinstance(study.sampler, optuna.samplers.BaseSampler):
        raise MisuseError(
            f"The study's sampler, {study.sampler!r}, is not an Optuna sampler. Pass an instance, "
            "such as TPESampler()."
        )
    if not isinstance(study.pruner, optuna.pruners.BasePruner):
        raise MisuseError(
            f"The study's pruner, {study.pruner!r}, is not an Optuna pruner. A scheduler goes to "
            "optimize, as scheduler=."
        )
    if has_scheduler and len(study.directions) > 1:
        raise MisuseError(
            "A scheduler ranks trials by one value, but this study has several. Leave out "
            "scheduler, or use a study with one direction."
        )
    own = tuple(direction.name.lower() for direction in study.directions)
    recorded = experiment.fix_direction(own[0]).directions
    # With one direction, an experiment may rank what is reported beside a study's several.
    if recorded != own and not len(recorded) == 1 < len(own):
        raise MisuseError(
            f"The study is set to {', '.join(own)}, but {experiment.folder.label} is set to "
            f"{', '.join(recorded)}. Give the study that direction, or use a new experiment."
        )


def warn_if_blind_to_pauses(sampler: optuna.samplers.BaseSampler) -> None:
    """Warn of a sampler that would learn next to nothing under a scheduler."""
    sampler = unwrapped(sampler)
    is_known = isinstance(sampler, CmaEsSampler | GPSampler | NSGAIISampler | NSGAIIISampler)
    if not is_known or samplers.learns_from_pauses(sampler):
        return
    remedy = "TPESampler learns from paused trials"
    if isinstance(sampler, CmaEsSampler):
        remedy = f"Give it consider_pruned_trials=True. {remedy} too"
    warn(
        f"{type(sampler).__name__} learns only from complete trials, and a scheduler pauses most, "
        f"so what it draws is close to a random search. {remedy}, and so does the Gaussian "
        "process of scheduler=trialstore.FreezeThaw(), which needs no sampler of your own."
    )
