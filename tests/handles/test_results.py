"""Seeing a search: its rows, its best trials and its summary for Optuna."""

import csv
import io
import math
import os

import optuna
import pytest
from optuna.trial import TrialState

import trialstore
from tests.helpers.searching import experiment_at, search
from tests.helpers.stocked import amend, cli, cli_json, train


@pytest.fixture
def experiment(tmp_path):
    experiment = experiment_at(tmp_path, direction="maximize")
    amend(train(experiment.trial(1), [5, 2], "paused"), params={"lr": 0.3, "act": "=1+1"})
    amend(train(experiment.trial(2), [1, math.nan]), params={"lr": 0.1, "act": " @x\n\x1b"})
    with experiment.trial(10).run() as run:
        for step in run.steps(3):
            run.report(-1 + 2 * step, loss=-step)
    return experiment


def test_the_dataframe_has_a_row_for_each_trial(experiment, tmp_path):
    frame = experiment.dataframe().set_index("id")
    assert list(frame.index) == ["1", "2", "10"]
    shown = ["status", "step", "value", "best_step", "best_value", "params_lr"]
    assert list(frame.loc["1", shown]) == ["paused", 2, 2, 1, 5, 0.3]
    assert frame.loc["10", "metrics_loss"] == -3 and math.isnan(frame.loc["2", "value"])
    assert experiment_at(tmp_path / "empty").dataframe().sort_values("value").empty


def test_top_goes_by_value_and_direction_without_nan(experiment):
    assert [[t.id for t in experiment.top(k)] for k in (0, 1, 9)] == [[], ["10"], ["10", "1"]]


@pytest.mark.parametrize(
    ("options", "ids"),
    [
        ("--top 1", "10"),
        ("--sort value", "10 1 2"),
        ("--sort -value", "1 10 2"),
        ("--sort LR", "2 1 10"),
        ("--sort -params_lr --top 2", "1 2"),
        ("--sort loss", "10 1 2"),
        ("--sort -created", "10 2 1"),
        ("--status Paused,failed", "1"),
        ("--status complete --status new --top 1", "10"),
    ],
)
def test_ls_chooses_and_orders(experiment, options, ids):
    arguments = ["ls", experiment.path, *options.split()]
    assert [trial["id"] for trial in cli_json(*arguments)["trials"]] == ids.split()
    assert [line.split()[0] for line in cli(*arguments).out.splitlines()[1:-1]] == ids.split()


def test_ls_names_what_it_can_go_by(experiment):
    assert "params_lr" in cli("ls", experiment.path, "--sort", "rate", code=2).err
    assert "paused" in cli("ls", experiment.path, "--status", "pause", code=2).err


def test_csv_keeps_text_as_text_and_numbers_as_numbers(experiment):
    rows = list(csv.DictReader(io.StringIO(cli("ls", experiment.path.parent, "--csv").out)))
    assert [row["params_act"] for row in rows] == ["'=1+1", "' @x\\n\\x1b", ""]
    assert rows[2]["metrics_loss"] == "-3.0"


def test_a_running_trial_shows_its_process_and_host(experiment):
    with experiment.trial(1).run():
        for command, path in (("ls", experiment.path), ("show", experiment.path / "1")):
            assert f"process {os.getpid()} on " in cli(command, path).out


def _beside_a_dummy(high):
    def objective(trial, run):
        trial.suggest_float("dummy", 0, 1)
        x = trial.suggest_float("x", -1, high)
        for step in run.steps(9):
            run.report(x * x + 0.1 / step)
        return run.value

    return objective


def test_the_summary_shows_optuna_every_trial_and_so_what_matters():
    experiment = trialstore.Store.in_memory().experiment("t", "e")
    study = trialstore.open_study(experiment, sampler=optuna.samplers.RandomSampler(0))
    for n_trials, high in ((20, 1), (30, 2)):
        options = {"n_trials": n_trials, "study": study, "scheduler": trialstore.ASHA()}
        search(_beside_a_dummy(high), experiment, **options)
    summary, trials = trialstore.summary_study(experiment), experiment.trials()
    told = [(experiment.trial(each), each.value, each.params) for each in summary.trials]
    assert told == [(trial, trial.value, trial.params) for trial in trials]
    importances = optuna.importance.get_param_importances(summary)
    assert importances["x"] > 2 * importances["dummy"]
    level = trialstore.summary_study(experiment, step=3).get_trials(states=[TrialState.COMPLETE])
    assert [each.value for each in level] == [t.history[3] for t in trials if t.step >= 3]
