"""Which arguments an objective gets, and what `optimize` says when its code has changed."""

import functools
import operator
import subprocess
import sys
import textwrap
from pathlib import Path

import optuna
import pytest

import trialstore
from tests.helpers.searching import search


@pytest.fixture
def experiment():
    return trialstore.Store.in_memory().experiment("t", "e")


def runs_among(*arguments):
    return sum(isinstance(each, trialstore.Run) for each in arguments)


def passing_on(function):
    @functools.wraps(function)
    def wrapper(*arguments, **options):
        return function(*arguments, **options)

    return wrapper


def giving_data(function):
    @functools.wraps(function)
    def wrapper(trial):
        return function(trial, "data")

    return wrapper


class Objectives:
    def __call__(self, trial):
        return 0

    def method(self, trial, run):
        return runs_among(run)


def with_data(trial, data):
    return runs_among(data)


OBJECTIVES = {
    "trial alone": (lambda trial: 0, 0),
    "no default": (with_data, 1),
    "a default": (lambda trial, epochs=3: runs_among(epochs), 0),
    "named run": (lambda trial, run=None: runs_among(run), 1),
    "partial": (functools.partial(with_data, data="data"), 0),
    "partial with run": (functools.partial(lambda data, trial, run: runs_among(run), "data"), 1),
    "callable": (Objectives(), 0),
    "method": (Objectives().method, 1),
    "star": (runs_among, 1),
    "decorated": (passing_on(lambda trial: 0), 0),
    "decorated with run": (passing_on(with_data), 1),
    "decorator that gives data": (giving_data(with_data), 0),
    "builtin": (operator.is_, 0),
}


@pytest.mark.parametrize(("objective", "runs"), OBJECTIVES.values(), ids=OBJECTIVES)
def test_an_objective_gets_the_run_only_if_it_asks_for_it(experiment, objective, runs):
    study = search(objective, experiment, n_trials=1)
    study.optimize(trialstore.resumable(objective, experiment, study), n_trials=1)
    assert [row.value for row in study.trials] == [runs, runs]


@pytest.mark.parametrize("objective", [None, lambda: 0, lambda trial, *, data: 0])
def test_an_objective_that_cannot_be_called_is_refused(experiment, objective):
    with pytest.raises(trialstore.MisuseError, match=r"objective\(trial\) or"):
        trialstore.resumable(objective, experiment, optuna.create_study())


SOURCE = """
    class Model:
        def score(self, x):
            return x * 2

    def objective(trial, epochs=3):
        x = trial.suggest_float("x", 0, 1)
        return Model().score(x) if x not in {"a", "b", 2} else 0
"""


def objective_in(source):
    namespace = {"__name__": "script"}
    exec(textwrap.dedent(source), namespace)
    return namespace["objective"]


@pytest.mark.parametrize(
    ("old", "new", "has_changed"),
    [
        ("x = trial", '"""A docstring."""\n\n        # A comment.\n        x = trial', False),
        ("class Model", "def unused(): pass\n    class Model", False),
        ('"x", 0, 1', '"x", 0, 2', True),
        ("epochs=3", "epochs=4", True),
        ("x * 2", "x * 3", True),
    ],
)
def test_optimize_says_when_the_objective_has_changed(experiment, capsys, old, new, has_changed):
    search(objective_in(SOURCE), experiment, n_trials=2)
    search(objective_in(SOURCE.replace(old, new)), experiment, n_trials=3)
    said = capsys.readouterr().err.count("trialstore: the objective has changed since 2 of")
    assert said == has_changed
    assert experiment.dataframe().objective_checksum.nunique() == 1 + has_changed


ROUNDABOUT = """
import dataclasses, functools, torch

class Base:
    def inherited(self): return 101

class Net(Base):
    @property
    def width(self): return 102
    @functools.cached_property
    def depth(self): return 103
    def activate(self, name="relu", sizes=(1, 2)): return 0

class Helper:
    def help(self): return 104

@dataclasses.dataclass
class Config:
    rate: int = 105
    tags: list = dataclasses.field(default_factory=list)

def in_a_dict(): return 106
def in_a_set(): return 107
def as_a_default(): return 108
def in_a_partial(): return 109

@functools.cache
def cached(): return 110

@torch.no_grad()
def evaluate(): return 111

def scaled(function):
    @functools.wraps(function)
    def wrapper(trial): return function(trial) * 112
    return wrapper

TABLE = {"a": [in_a_dict], "b": {in_a_set, lambda: 1, lambda: 2}}
BOUND = functools.partial(map, in_a_partial)
HELPER = Helper()
MADE = []

@scaled
def objective(trial, fallback=as_a_default):
    class Inner:
        pass
    MADE.append((Net(), Config(), TABLE, BOUND, HELPER, dict(first=1)))
    value = cached() + evaluate() + (trial.number in {"a", "b", "c"})
    if trial.number > 5:
        value += 1
        value += 2
    try:
        value += 3
        value += 4
    except ValueError:
        raise
    return value
"""
EDITS = [
    *((str(number), "0") for number in range(101, 113)),
    ('"relu"', '"gelu"'),
    ("(1, 2)", "(1, 3)"),
    ("first=1", "second=1"),
    ("        value += 2", "    value += 2"),
    ("    try:\n        value += 3", "    value += 3\n    try:"),
]


def checksum_of(objective):
    experiment = trialstore.Store.in_memory().experiment("t", "e")
    search(objective, experiment, n_trials=1)
    return experiment.dataframe().objective_checksum[0]


def checksum_of_source(source):
    return checksum_of(objective_in(source))


@pytest.mark.parametrize(("old", "new"), EDITS)
def test_an_edit_is_noticed_however_the_objective_reaches_it(old, new):
    assert checksum_of_source(ROUNDABOUT.replace(old, new)) != checksum_of_source(ROUNDABOUT)


def test_the_checksum_is_the_same_after_a_run_a_move_and_in_another_process(monkeypatch):
    objective = objective_in(ROUNDABOUT)
    checksum = checksum_of(objective)
    assert checksum_of(objective) == checksum
    moved = ROUNDABOUT.replace("\n", "\n\n# A comment.\n").replace("pass", '"A docstring."')
    assert checksum_of_source(moved) == checksum
    monkeypatch.setenv("PYTHONHASHSEED", "1")
    script = "from tests.search.test_objective import *; print(checksum_of_source(ROUNDABOUT))"
    root = Path(__file__).parents[2]
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=root, text=True)
    assert printed.strip() == checksum


def test_optimize_says_when_the_search_was_already_finished(experiment, capsys):
    def times_said(**options):
        search(objective_in(SOURCE), experiment, **options)
        return capsys.readouterr().err.count("already finished, so nothing was trained")

    assert times_said(n_trials=1) == 0
    assert times_said(n_trials=1) == 1
    assert times_said(n_trials=2, timeout=0) == 0
    assert times_said(n_trials=2) == 0
