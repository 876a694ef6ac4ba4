"""What a search needs of Optuna's studies, trials and samplers, and has no public call for.

docs/architecture.md lists each private name that is used here, and why.
"""

# ruff: noqa: SLF001

from __future__ import annotations

import copy
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import optuna
from optuna.samplers import BaseSampler, CmaEsSampler, GridSampler, PartialFixedSampler
from optuna.storages import BaseStorage, InMemoryStorage, RDBStorage
from optuna.trial import FrozenTrial, TrialState

from trialstore._search.study.params import stand_in
from trialstore._store.experiment_dir import ExperimentDir
from trialstore._store.logs.journal_file import JournalFile

_CONSTRAINTS = "constraints"  # the system attribute with a list; "constraints:KEY" has a named one


# What a study is stored in


def _storage_of(study: optuna.Study) -> BaseStorage:
    """A study's storage. That of a database comes without Optuna's cache around it."""
    storage = getattr(study._storage, "behind_the_view", study._storage)
    inner = getattr(storage, "_backend", None)
    return inner if isinstance(inner, RDBStorage) else storage


def journal_in(study: optuna.Study, experiment: ExperimentDir) -> JournalFile | None:
    """The study's file, if it is that experiment's embedded study."""
    file = getattr(getattr(study._storage, "_backend", None), "file", None)
    is_ours = isinstance(file, JournalFile) and file.folder.label == experiment.bookkeeping.label
    return file if is_ours else None


def _url_of(study: optuna.Study) -> str:
    return str(getattr(_storage_of(study), "url", ""))


def is_sqlite(study: optuna.Study) -> bool:
    return _url_of(study).startswith("sqlite")


def holds_objects(study: optuna.Study) -> bool:
    """Whether the study keeps parameters as Python objects, and not as JSON."""
    return isinstance(_storage_of(study), InMemoryStorage)


def is_in_memory(study: optuna.Study) -> bool:
    """Whether the study lives in this process alone."""
    if is_sqlite(study):
        return _url_of(study).partition("://")[2] in ("", "/", "/:memory:")
    return holds_objects(study)


# Second handles on a study


class StopFlag:
    """Stands in for ``study.stop``, which raises outside ``study.optimize``."""

    def __init__(self) -> None:
        self.is_set = False

    def __call__(self) -> None:
        self.is_set = True


def borrow(study: optuna.Study) -> tuple[optuna.Study, StopFlag]:
    """A second handle on the same storage, sampler and pruner, whose ``stop`` is ours to read."""
    borrowed = copy.copy(study)
    flag = StopFlag()
    vars(borrowed).pop("ask", None)
    vars(borrowed)["stop"] = flag
    return borrowed, flag


def with_storage(study: optuna.Study, storage: Any) -> optuna.Study:
    """A second handle, whose sampler reads `storage`. Its ``trials`` are still the study's own."""
    handle = copy.copy(study)
    vars(handle).update(_storage=storage, get_trials=study.get_trials)
    return handle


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


# A study's rows


class RowTable:
    """A study's rows, read and written through its storage.

    Optuna reads every unfinished row of a database again at each listing, and a search may have
    thousands that are paused. So a row for which `is_parked` holds is read again only after
    `expect_change`.

    Attributes:
        storage: The study's.
        rows: All of them by number, as of the last `refresh`.
    """

    def __init__(self, study: optuna.Study, is_parked: Callable[[FrozenTrial], bool]) -> None:
        self.storage = _storage_of(study)
        self.rows: list[FrozenTrial] = []
        self._study = study
        self._is_parked = is_parked
        self._changing_ids: set[int] = set()

    def refresh(self) -> list[FrozenTrial]:
        """Bring `rows` up to date, and return them."""
        if isinstance(self.storage, RDBStorage):
            self._read_changes(self.storage)
        else:
            self.rows = self._study.get_trials(deepcopy=False)
        return self.rows

    def _read_changes(self, database: RDBStorage) -> None:
        newest_id = self.rows[-1]._trial_id if self.rows else -1
        changed = database._get_trials(self._study._study_id, None, self._changing_ids, newest_id)
        self._changing_ids = set()
        for row in changed:
            self.rows[row.number : row.number + 1] = [row]
            if not (row.state.is_finished() or self._is_parked(row)):
                self._changing_ids.add(row._trial_id)

    def expect_change(self, row: FrozenTrial | optuna.Trial) -> None:
        """Have the next `refresh` read this row, even if it was parked."""
        if isinstance(self.storage, RDBStorage):
            self._changing_ids.add(row._trial_id)

    def read(self, row: FrozenTrial | optuna.Trial) -> FrozenTrial:
        """One row as it is now."""
        self.expect_change(row)
        return self.storage.get_trial(row._trial_id)

    def set_user_attr(self, row: FrozenTrial | optuna.Trial, key: str, value: Any) -> None:
        self.expect_change(row)
        self.storage.set_trial_user_attr(row._trial_id, key, value)

    def set_system_attr(self, row: FrozenTrial, key: str, value: Any) -> None:
        self.storage.set_trial_system_attr(row._trial_id, key, value)

    def set_value(self, row: FrozenTrial, step: int, value: float) -> None:
        self.storage.set_trial_intermediate_value(row._trial_id, step, value)

    def set_state(self, row: FrozenTrial, state: TrialState) -> bool:
        """False if the row was to become RUNNING, and another process was quicker to take it."""
        self.expect_change(row)
        return self.storage.set_trial_state_values(row._trial_id, state)

    def start(self, study: optuna.Study, row: FrozenTrial) -> optuna.Trial:
        """Add a RUNNING row in one write, and return it as ``study.ask`` would."""
        return _as_asked(study, self.storage.create_new_trial(study._study_id, row))

    def reopen(self, study: optuna.Study, row: FrozenTrial) -> optuna.Trial:
        """Return a row that is RUNNING already as ``study.ask`` would."""
        self.expect_change(row)
        return _as_asked(study, row._trial_id)

    def divert(self, asked: optuna.Trial) -> None:
        """Point an Optuna trial at a new, empty row, so that what it is told harms no other."""
        asked._trial_id = self.storage.create_new_trial(self._study._study_id)


def _as_asked(study: optuna.Study, trial_id: int) -> optuna.Trial:
    study._thread_local.cached_all_trials = None  # what samplers saw during the last trial
    return optuna.Trial(study, trial_id)


# A trial that is being run


def snapshot_of(asked: optuna.Trial) -> FrozenTrial:
    """What a running trial knows of its own row. It reads no storage, and must not be changed."""
    return asked._cached_frozen_trial


def keep_only_values(asked: optuna.Trial, values: Mapping[int, float]) -> None:
    """Have a trial forget its other values, so that a new report overwrites one in its row."""
    snapshot = copy.copy(asked._cached_frozen_trial)  # it may be the storage's own object
    snapshot.intermediate_values = dict(values)
    asked._cached_frozen_trial = snapshot


def set_constraint(asked: optuna.Trial, key: str, value: float) -> None:
    """As ``trial.set_constraint``, except that it overwrites."""
    name = f"{_CONSTRAINTS}:{key}"
    attributes = asked._cached_frozen_trial.system_attrs
    if attributes.get(name) != value:
        asked.storage.set_trial_system_attr(asked._trial_id, name, value)
        attributes[name] = value


def constraints_of(row: FrozenTrial) -> dict[str, float]:
    """A row's constraints. Those of a sampler's ``constraints_func`` are named "0", "1" and on."""
    prefix = f"{_CONSTRAINTS}:"
    attributes = row.system_attrs
    named = {k.removeprefix(prefix): v for k, v in attributes.items() if k.startswith(prefix)}
    return numbered(attributes.get(_CONSTRAINTS) or ()) | named


def numbered(constraints: Sequence[float]) -> dict[str, float]:
    """What a ``constraints_func`` has returned, under the names that Optuna gives it."""
    return {str(index): float(value) for index, value in enumerate(constraints)}


def constraint_attrs(constraints: Mapping[str, float], has_function: bool) -> dict[str, Any]:
    """The system attributes of a row with these constraints.

    Args:
        constraints: As `constraints_of` gives them.
        has_function: Whether the numbered ones are a ``constraints_func``'s.
    """
    named = dict(constraints)
    listed: list[float] = []
    is_listed = has_function or not hasattr(optuna.Trial, "set_constraint")
    while is_listed and str(len(listed)) in named:
        listed.append(named.pop(str(len(listed))))
    attributes: dict[str, Any] = {f"{_CONSTRAINTS}:{key}": value for key, value in named.items()}
    return attributes | {_CONSTRAINTS: listed} if listed else attributes


# Samplers


def unwrapped(sampler: BaseSampler) -> BaseSampler:
    """The sampler inside a PartialFixedSampler, or else the one given."""
    inner = getattr(sampler, "_base_sampler", None)
    return sampler if inner is None else unwrapped(inner)


def fixed_by(sampler: BaseSampler) -> set[str]:
    """The names of the parameters that a PartialFixedSampler fixes."""
    if not isinstance(sampler, PartialFixedSampler):
        return set()
    return set(sampler._fixed_params) | fixed_by(sampler._base_sampler)


def constraints_func_of(sampler: BaseSampler) -> Callable[[FrozenTrial], Sequence[float]] | None:
    return getattr(unwrapped(sampler), "_constraints_func", None)


def considers_pruned_trials(sampler: CmaEsSampler) -> bool:
    return sampler._consider_pruned_trials


def make_grid_storable(sampler: BaseSampler) -> None:
    """Make a grid equal to its copy in a row, by which it knows its own, after JSON too."""
    grid = unwrapped(sampler)
    if isinstance(grid, GridSampler):
        grid._search_space = stand_in(grid._search_space, keeps_objects=False)
