"""The manual's recipe for starting from an earlier search, on an objective that has changed."""

import re
from pathlib import Path

import optuna
import pytest

import trialstore
from tests.helpers.searching import search, statuses

HOW_TO = Path(__file__).parents[2] / "docs" / "how-to.md"


def sampler_of_the_manual(earlier):
    code = re.search(r"^class EarlierFirst.*?\n\n\n", HOW_TO.read_text(), re.DOTALL | re.M)
    names = {"optuna": optuna, "earlier": earlier}
    exec(code.group(), names)
    return names["EarlierFirst"](seed=0)


def changed(trial):
    rate = trial.suggest_float("rate", 0.01, 1, log=True)
    trial.suggest_int("width", 16, 64, step=16)
    trial.suggest_float("added", 0, 1)
    if trial.suggest_categorical("kind", ["adam", "sgd"]) == "sgd":
        trial.suggest_float("momentum", 0, 1)
    for step in trialstore.loop(range(1, 4)):
        trial.report(rate + 1 / step, step)
    return rate


@pytest.mark.parametrize("scheduler", [None, trialstore.FreezeThaw()], ids=repr)
def test_values_that_still_fit_are_kept_and_the_others_drawn(scheduler):
    earlier = [
        {"rate": 0.5, "width": 32, "kind": "sgd", "momentum": 0.9, "gone": 1},
        {"rate": 0.0, "width": 48, "kind": "adam"},
        {"rate": 0.25, "width": 20, "kind": "lion"},
        {"rate": None, "width": 128, "kind": "adam"},
    ]
    experiment = trialstore.Store.in_memory().experiment("t", "e")
    study = trialstore.open_study(experiment, sampler=sampler_of_the_manual(earlier))
    for n_trials in (2, 6):  # a restart goes on where the first call ended
        search(changed, experiment, n_trials=n_trials, study=study, scheduler=scheduler)

    params = [trial.params for trial in experiment.trials()]
    kept = [dict(old.items() & new.items()) for old, new in zip(earlier, params, strict=False)]
    assert kept == [
        {"rate": 0.5, "width": 32, "kind": "sgd", "momentum": 0.9},
        {"width": 48, "kind": "adam"},
        {"rate": 0.25},
        {"kind": "adam"},
    ]
    assert all(0.01 <= each["rate"] <= 1 and each["width"] in (16, 32, 48, 64) for each in params)
    assert len(params) == 6
    assert not statuses(experiment)["failed"]
