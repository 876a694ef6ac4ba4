"""A worker whose device has gone bad hands its trial back and stops. The device is a stand-in."""

import os
import weakref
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
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(torch.cuda, "max_memory_reserved", lambda gpu: 1)
        monkeypatch.setattr(torch.cuda, "get_rng_state_all", list)
        monkeypatch.setattr(
            torch.cuda, "synchronize", lambda gpu: _raise("CUDA error: unknown error")
        )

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


ASSERT = "CUDA error: device-side assert triggered"


@pytest.mark.parametrize(
    ("catch", "error"), [((), RuntimeError), (RuntimeError, trialstore.DeviceUnavailableError)]
)
def test_a_device_side_assert_is_the_trials_own_failure(tmp_path, catch, error):
    experiment = experiment_at(tmp_path)
    with pytest.raises(error, match=ASSERT) as raised:
        search(_failing(lambda: _raise(ASSERT)), experiment, n_trials=2, catch=catch)
    assert isinstance(raised.value, trialstore.DeviceUnavailableError) == bool(catch)
    assert statuses(experiment) == {"failed": 1} and ASSERT in experiment.trial(0).traceback


def test_after_a_device_side_assert_a_new_process_goes_on(tmp_path):
    def objective(trial):
        trial.set_user_attr("process", os.getpid())
        return 0 if trial.number else _raise(ASSERT)

    experiment = experiment_at(tmp_path)
    # With step_timeout, the one worker is a child process.
    study = search(objective, experiment, n_trials=3, catch=RuntimeError, step_timeout="1h")
    assert [trial.status for trial in experiment.trials()] == ["failed", "complete", "complete"]
    first, second, third = (row.user_attrs["process"] for row in study.trials)
    assert first != second == third


class Breakable(str):
    """The name of a device, which no process that starts after `marker` exists can use."""

    def __reduce__(self):
        return _device_name, (self.marker,)


def _device_name(marker):
    return "cuda:99" if marker.exists() else "cpu"


def test_a_device_is_given_up_once_a_new_process_finds_it_bad(tmp_path):
    device = Breakable("cpu")
    device.marker = marker = tmp_path / "broken"
    objective = _failing(lambda: (marker.touch(), _raise(STICKY)))
    experiment = experiment_at(tmp_path)
    with pytest.raises(
        trialstore.DeviceUnavailableError, match="device fails in a new process too"
    ):
        search(objective, experiment, n_trials=1, devices=[device], step_timeout="1h")
    assert statuses(experiment) == {"interrupted": 1}


def test_a_worker_gives_its_gpu_memory_back_between_trials(tmp_path, monkeypatch):
    models = []
    alive_when_emptied = []

    def objective(trial, run):
        model = torch.nn.Linear(1, 1)
        model.cycle = [model]
        models.append(weakref.ref(model))
        return 0

    def empty_cache():
        alive_when_emptied.append(sum(model() is not None for model in models))

    def pretend_cuda_is_in_use(study, row):
        patch.setattr(torch.cuda, "is_initialized", lambda: True)
        patch.setattr(torch.cuda, "current_device", lambda: 0)
        patch.setattr(torch.cuda, "synchronize", patch.undo)
        patch.setattr(torch.cuda, "empty_cache", empty_cache)

    with monkeypatch.context() as patch:
        search(objective, experiment_at(tmp_path), n_trials=2, callbacks=[pretend_cuda_is_in_use])
    assert alive_when_emptied == [0, 0]
