"""Run an objective under plain Optuna, and again with a pause after every step."""

import itertools
from unittest import mock

import optuna
import torch
from torch import nn

import trialstore
from tests.helpers.sameness import exactly
from tests.helpers.training import seed

EPOCHS = 12
INF = float("inf")
_rng = torch.Generator().manual_seed(1)
X = torch.randn(96, 6, generator=_rng)
Y = X[:, :2].sum(1, keepdim=True) + torch.randn(96, 1, generator=_rng)
TRAIN = torch.arange(48)
VALID = torch.arange(48, 96)


def build(trial):
    model = nn.Sequential(nn.Linear(6, 32), nn.ReLU(), nn.Linear(32, 1))
    lr = trial.suggest_float("lr", 1e-3, 0.1, log=True)
    return model, torch.optim.Adam(model.parameters(), lr)


def score(model, rows=VALID):
    with torch.no_grad():
        return nn.functional.mse_loss(model(X[rows]), Y[rows]).item()


def one_epoch(model, optimizer, train=TRAIN, valid=VALID):
    for rows in train[torch.randperm(len(train))].split(16):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(X[rows]), Y[rows]).backward()
        optimizer.step()
    return score(model, valid)


class EveryStep(trialstore.Scheduler):
    def rungs(self):
        return itertools.count(1)

    def goes_on(self, trial, search):
        return False

    def decide(self, search):
        waiting = [trial.id for trial in search.trials if trial.waits_at is not None]
        return trialstore.Resume(waiting[0]) if waiting else None


def _run(search, study, objective, rates):
    """Returns each trial's result, and how often the objective was called."""
    calls = itertools.count()

    def seeded(trial):
        next(calls)
        seed(0)
        return objective(trial)

    for lr in rates:
        study.enqueue_trial({"lr": lr})
    search(seeded, n_trials=len(rates))
    complete = study.get_trials(states=[optuna.trial.TrialState.COMPLETE])
    return {trial.params["lr"]: trial.value for trial in complete}, next(calls)


def plain(objective, rates=(0.05,)):
    study = optuna.create_study(pruner=optuna.pruners.NopPruner())
    with mock.patch.object(trialstore, "loop", lambda items, ignore=(): items):
        return _run(study.optimize, study, objective, rates)[0]


def paused(objective, folder, rates=(0.05,)):
    experiment = trialstore.Store(folder / "runs").experiment("task", "paused")
    study = trialstore.open_study(experiment)

    def search(seeded, n_trials):
        options = {"study": study, "scheduler": EveryStep(), "progress": False}
        trialstore.optimize(seeded, experiment, n_trials=n_trials, **options)

    results, calls = _run(search, study, objective, rates)
    assert calls >= 3 * len(rates), "the trials were not paused"
    return results


def by_hand(function, pauses=True, trial=None, **settings):
    """The result of `function(pause)` in runs of a trial in memory. `pause()` pauses it."""
    if trial is None:
        trial = trialstore.Store.in_memory("bytes").experiment("t", "e", **settings).trial(0)
    for entry in range(100):
        seed(0 if trial.status == "new" else entry)
        with trial.run() as run:
            return function(run.pause if pauses else lambda: None)
    raise AssertionError("the trial never finished")


def assert_pauses_change_nothing(function):
    """`function(pause)` gives outside a run what it gives with a pause after every step."""
    entries = []

    def counted(pause):
        entries.append(None)
        return function(pause)

    seed(0)
    expected = function(lambda: None)
    assert exactly(by_hand(counted)) == exactly(expected)
    assert len(entries) > 1, "the trial was not paused"
