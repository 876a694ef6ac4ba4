"""A real Dask cluster on loopback."""

import os
import signal
import threading

import joblib
import pytest
import torch

import trialstore
from tests.helpers.processes import call, wait_until
from tests.helpers.searching import Logged, assert_agree, experiment_at, search, statuses


def _on_dask(folder):
    import dask
    from distributed import Client, LocalCluster

    # So that the second death is one more than Dask will put up with.
    dask.config.set({"distributed.scheduler.allowed-failures": 1})
    cluster = LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0", "dashboard": False},
        local_directory=str(folder),
    )
    with cluster, Client(cluster) as client, joblib.parallel_config(backend="dask"):
        client.run(exec, "from trialstore import optimize")  # or one might do all the work
        _stop_from_the_parent(folder / "stopped")
        _kill_a_worker(folder / "killed")
        search(_load_in_a_process, experiment := experiment_at(folder), n_trials=1)
        assert experiment.trial(0).value == 3


def _load_in_a_process(trial, run):
    return sum(torch.utils.data.DataLoader([1, 2], num_workers=1))


def _kill_a_worker(folder):
    experiment, objective = experiment_at(folder), Logged(folder, die=[("3", 1)] * 3)
    study = search(objective, experiment, n_trials=12, n_jobs=2, scheduler=trialstore.ASHA())
    assert len({trial.params["x"] for trial in experiment.trials()}) == 12
    assert set(statuses(experiment)) == {"paused", "complete"}
    assert objective.repeated() == {("3", 1): 4}
    assert os.getpid() not in objective.pids()
    assert_agree(experiment, study)


def _stop_from_the_parent(folder):
    experiment, objective = experiment_at(folder), Logged(folder, hold=[("0", 2), ("1", 2)])
    leases = experiment.path / ".trialstore" / "leases"

    def stop():
        objective.wait_until_held()
        os.kill(os.getpid(), signal.SIGINT)
        wait_until(lambda: len(list(leases.iterdir())) == 2)
        objective.release()

    threading.Thread(target=stop).start()
    with pytest.raises(KeyboardInterrupt):
        search(objective, experiment, n_trials=12, n_jobs=-1)
    assert [(t.status, t.step) for t in experiment.trials()] == [("interrupted", 2)] * 2
    assert_agree(experiment, trialstore.open_study(experiment))


def test_a_search_on_dask_stops_when_asked_and_survives_killed_workers(tmp_path):
    pytest.importorskip("distributed")
    assert call(_on_dask, tmp_path) == 0
