"""An objective gets the very choice that it offered, at every entry and in every kind of study."""

import enum
from collections import Counter, defaultdict, namedtuple
from itertools import product

import numpy as np
import optuna
import pytest

from tests.helpers.sameness import exactly
from tests.helpers.searching import experiment_at, search, statuses
from trialstore import PBT, Store, TrialStoreWarning, open_study

pytestmark = pytest.mark.filterwarnings("ignore:Choices for a categorical")


class Depth(enum.IntEnum):
    SHALLOW = 1
    DEEP = 2


class Norm(enum.Enum):
    BATCH = range
    LAYER = slice


class Label(str):
    pass


Size = namedtuple("Size", "width height")
CHOICES = {
    "int enum": list(Depth),
    "enum": list(Norm),
    "subclass": [Label("x"), Label("y")],
    "numpy int": np.array([8, 16]),
    "numpy float": [np.float32(0.1), np.float64(0.2), np.nan],
    "tuple": [(64, 32), (8,), ((1, 2), np.int8(3)), None],
    "named tuple": [Size(1, 2), Size(3, 4)],
    "list": [[1, (2,)], {"a": (1,)}],
}


def _study(kind, folder):
    storage = f"sqlite:///{folder}/db" if kind == "sqlite" else None
    return None if kind == "embedded" else optuna.create_study(storage=storage)


@pytest.mark.parametrize("kind", ["embedded", "memory", "sqlite"])
def test_choices_keep_their_types_over_pauses_and_forks(tmp_path, kind):
    seen, experiment = defaultdict(list), Store.in_memory().experiment("t", "e")

    def objective(trial, run):
        picked = {name: trial.suggest_categorical(name, CHOICES[name]) for name in CHOICES}
        for name, choice in picked.items():
            assert exactly(choice) in map(exactly, CHOICES[name])
            assert trial.params[name] is choice
        seen[run.trial.id].append(picked)
        for _ in run.steps(2):
            run.report(int(run.trial.id))
        return run.value

    mutate = ["int enum", "numpy int", "tuple"]
    search(
        objective, experiment, n_trials=2, scheduler=PBT(1, mutate), study=_study(kind, tmp_path)
    )
    assert statuses(experiment) == {"complete": 2, "pruned": 1}
    (first, again), (fork,) = seen["0"], seen["2"]
    assert exactly(first) == exactly(again)
    assert [name for name in CHOICES if exactly(first[name]) != exactly(fork[name])] == mutate
    for trial, picked in (("0", first), ("2", fork)):
        assert experiment.trial(trial).params["tuple"] == picked["tuple"]
        assert experiment.trial(trial).params["int enum"] is picked["int enum"]
        assert kind == "memory" or experiment.trial(trial).params["enum"] is picked["enum"]


@pytest.mark.filterwarnings("ignore:.*not supported by `GridSampler`")
def test_a_grid_of_tuples_and_members_in_a_stored_study_trains_each_cell_once(tmp_path):
    grid, experiment = {"shape": [(4,), (8, 8)], "norm": list(Norm)}, experiment_at(tmp_path)

    def objective(trial, run):
        return len([trial.suggest_categorical(name, grid[name]) for name in grid])

    for n_trials in (1, 9):
        study = open_study(experiment, sampler=optuna.samplers.GridSampler(grid))
        search(objective, experiment, n_trials=n_trials, study=study)
    cells = [(trial.params["shape"], trial.params["norm"]) for trial in experiment.trials()]
    assert Counter(cells) == Counter(product(*grid.values()))


@pytest.mark.parametrize("kind", ["embedded", "memory"])
def test_queued_values_come_as_they_were_offered(tmp_path, kind):
    seen, experiment = [], experiment_at(tmp_path)

    def objective(trial, run):
        shape = trial.suggest_categorical("shape", [(4,), (8, 8)])
        seen.append((shape, trial.suggest_float("rate", 0, 2)))
        for _ in run.steps(2):
            run.pause()
        return 0

    study = _study(kind, tmp_path) or search(objective, experiment, n_trials=0)
    study.enqueue_trial({"shape": (8, 8), "rate": 1})
    for _ in range(2):  # the second in-memory study knows nothing of the first
        search(objective, experiment, n_trials=1, study=study)
        study = _study(kind, tmp_path)
    assert exactly(seen) == exactly([((8, 8), 1.0)] * 2)


def test_choices_that_a_study_cannot_tell_apart_are_named(tmp_path):
    with pytest.warns(TrialStoreWarning, match=r"\[1, 1.0\] of 'features' are equal"):
        search(
            lambda trial, run: trial.suggest_categorical("features", [1, 1.0]),
            experiment_at(tmp_path),
            n_trials=1,
        )
