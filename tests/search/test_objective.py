"""Which arguments an objective gets, and what `optimize` says when its code has changed."""

import functools
import operator
import textwrap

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


def test_optimize_says_when_the_search_was_already_finished(experiment, capsys):
    def times_said(**options):
        search(objective_in(SOURCE), experiment, **options)
        return capsys.readouterr().err.count("already finished, so nothing was trained")

    assert times_said(n_trials=1) == 0
    assert times_said(n_trials=1) == 1
    assert times_said(n_trials=2, timeout=0) == 0
    assert times_said(n_trials=2) == 0
