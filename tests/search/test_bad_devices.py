"""A worker whose device has gone bad hands its trial back and stops. The device is a stand-in."""

import os
from contextlib import suppress

import optuna
import pytest
import torch

import trialstore
from tests.helpers.searching import experiment_at, search, statuses

STICKY = "CUDA error: an illegal memory access was encountered"


def _failing(fail):
    def objective(trial, run):
        for step in run.steps(3):
            if step == 2:
                fail()
            run.report(step)
        return run.value

    return objective


def _raise(text):
    raise RuntimeError(text)


@pytest.fixture
def break_device(monkeypatch):
    def break_device():
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
        monkeypatch.setattr(torch.cuda, "synchronize", lambda: _raise("CUDA error: unknown error"))

    return break_device


@pytest.mark.parametrize("shown_by", ["the error", "the device"])
def test_it_fails_no_trial_whatever_catch_says(tmp_path, monkeypatch, break_device, shown_by):
    def fail():
        _raise(STICKY) if shown_by == "the error" else (break_device(), _raise("cuDNN error"))

    experiment = experiment_at(tmp_path)
    with pytest.raises(trialstore.DeviceUnavailableError, match="hands trial 0 back"):
        search(_failing(fail), experiment, n_trials=3, catch=RuntimeError)
    assert (statuses(experiment), experiment.trial(0).step) == ({"interrupted": 1}, 1)
    monkeypatch.undo()
    search(_failing(bool), experiment, n_trials=3)
    assert statuses(experiment) == {"complete": 3}


def test_it_stops_though_the_objective_caught_the_error(tmp_path, break_device):
    def objective(trial, run):
        break_device()
        raise optuna.TrialPruned

    with pytest.raises(trialstore.DeviceUnavailableError, match="After trial 0"):
        search(objective, experiment := experiment_at(tmp_path), n_trials=3)
    assert statuses(experiment) == {"pruned": 1}


def test_running_out_of_memory_is_the_trials_own_fault(tmp_path):
    objective = _failing(lambda: _raise("CUDA error: out of memory"))
    search(objective, experiment := experiment_at(tmp_path), n_trials=2, catch=RuntimeError)
    assert statuses(experiment) == {"failed": 2}


def test_a_trial_that_breaks_every_device_is_failed_in_the_end(tmp_path):
    experiment, objective = experiment_at(tmp_path), _failing(lambda: _raise(STICKY))
    for _ in range(2):
        with pytest.raises(trialstore.DeviceUnavailableError):
            search(objective, experiment, n_trials=1, max_retries=1)
    search(objective, experiment, n_trials=1, max_retries=1)
    assert statuses(experiment) == {"failed": 1}


def test_the_users_own_optimize_stops_too(tmp_path):
    experiment, study = experiment_at(tmp_path), optuna.create_study()
    objective = trialstore.resumable(_failing(lambda: _raise(STICKY)), experiment, study)
    study.optimize(objective, n_trials=3, catch=RuntimeError)
    assert statuses(experiment) == {"interrupted": 1}


def test_the_other_workers_finish_the_search(tmp_path):
    def fail():
        with suppress(FileExistsError):
            os.symlink(str(os.getpid()), tmp_path / "bad")
        if os.readlink(tmp_path / "bad") == str(os.getpid()):
            raise RuntimeError("CUDA error: unspecified launch failure")

    experiment = experiment_at(tmp_path / "root")
    search(_failing(fail), experiment, n_trials=4, n_jobs=2, catch=RuntimeError)
    assert statuses(experiment) == {"complete": 4}
