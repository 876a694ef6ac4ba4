"""Check that a study can take part in a search, and borrow it without changing it."""

from __future__ import annotations

import copy
import threading
from typing import Any

import optuna

from trialstore._errors import MisuseError
from trialstore._store.experiment_dir import ExperimentDir
from trialstore._store.journal_file import JournalFile


def check_study(study: optuna.Study, experiment: ExperimentDir, has_scheduler: bool) -> None:
    """Also gives the experiment the study's direction, if it has none yet."""
    if not isinstance(study, optuna.Study):
        raise MisuseError(f"Expected an optuna.Study, not {study!r}.")
    # Optuna takes anything here, and would fail a trial over it later.
    if not isinstance(study.sampler, optuna.samplers.BaseSampler):
        raise MisuseError(f"The study's sampler, {study.sampler!r}, is not an Optuna sampler.")
    if not isinstance(study.pruner, optuna.pruners.BasePruner):
        raise MisuseError(
            f"The study's pruner, {study.pruner!r}, is not an Optuna pruner. A scheduler goes to "
            "optimize, as scheduler=."
        )
    if has_scheduler and len(study.directions) > 1:
        raise MisuseError("A scheduler ranks trials by one value, but this study has several.")
    pruner = study.pruner
    while (inner := getattr(pruner, "_wrapped_pruner", None)) is not None:  # a PatientPruner's
        pruner = inner
    if isinstance(pruner, optuna.pruners.HyperbandPruner):
        raise MisuseError(
            "HyperbandPruner picks a trial's bracket by its number, which changes at each resume. "
            "Use SuccessiveHalvingPruner, or scheduler=trialstore.ASHA()."
        )
    own = tuple(direction.name.lower() for direction in study.directions)
    recorded = experiment.fix_direction(own[0]).directions
    # With one direction, an experiment may rank what is reported beside a study's several.
    if recorded != own and not len(recorded) == 1 < len(own):
        raise MisuseError(
            f"The study is set to {', '.join(own)}, but {experiment.folder.label} is set to "
            f"{', '.join(recorded)}."
        )


def _storage(study: optuna.Study) -> Any:
    # Optuna has no public way to ask what a study is stored in. If these names go, the checks
    # that use them pass, and nothing else depends on them.
    storage = getattr(study, "_storage", None)
    return getattr(storage, "_backend", storage)


def journal_in(study: optuna.Study, experiment: ExperimentDir) -> JournalFile | None:
    """Its file, if it is that experiment's embedded study."""
    file = getattr(_storage(study), "file", None)
    is_ours = isinstance(file, JournalFile) and file.folder.label == experiment.bookkeeping.label
    return file if is_ours else None


def is_sqlite(study: optuna.Study) -> bool:
    return str(getattr(_storage(study), "url", "")).startswith("sqlite")


def holds_objects(study: optuna.Study) -> bool:
    return isinstance(_storage(study), optuna.storages.InMemoryStorage)


def is_in_memory(study: optuna.Study) -> bool:
    if is_sqlite(study):
        return _storage(study).url.partition("://")[2] in ("", "/", "/:memory:")
    return holds_objects(study)


def start(study: optuna.Study, trial: optuna.trial.FrozenTrial) -> optuna.Trial:
    """As ``study.ask``, for a given RUNNING trial. Queueing it first would take more writes."""
    inner = vars(study)
    inner["_thread_local"].cached_all_trials = None  # what samplers saw during the last trial
    return optuna.Trial(study, inner["_storage"].create_new_trial(inner["_study_id"], trial))


class StopRequest:
    """Stands in for ``study.stop``, which raises outside ``study.optimize``."""

    def __init__(self) -> None:
        self.made = False

    def __call__(self) -> None:
        self.made = True


def borrow(study: optuna.Study) -> tuple[optuna.Study, StopRequest]:
    """A second handle on the same storage, sampler and pruner, whose ``stop`` is ours to read."""
    borrowed = copy.copy(study)
    request = StopRequest()
    vars(borrowed).pop("ask", None)
    vars(borrowed)["stop"] = request
    return borrowed, request


class OneAskAtATime:
    """Stands in for ``study.ask``: on SQLite, threads that ask at once can get the same trial."""

    def __init__(self, study: optuna.Study) -> None:
        self._study = study
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return OneAskAtATime, (self._study,)

    def __call__(self, *args: Any, **kwargs: Any) -> optuna.Trial:
        with self._lock:
            return type(self._study).ask(self._study, *args, **kwargs)
