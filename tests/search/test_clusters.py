"""A real Dask cluster on loopback, and the SLURM example under the signals that SLURM sends."""

import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import joblib
import pytest
import torch

import trialstore
from tests.helpers.processes import call, wait_until
from tests.helpers.searching import Logged, assert_agree, experiment_at, search, statuses

REPOSITORY = Path(__file__).parents[2]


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
        client.run(exec, "import trialstore._search.workers.worker")  # or one might do all the work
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


def test_the_slurm_job_saves_before_the_limit_and_on_preemption_and_goes_on(tmp_path):
    """sbatch's --signal=B: goes to the shell alone; a preemption's notice, to job steps alone."""
    srun = tmp_path / "srun"
    srun.write_text(f'#!/bin/sh\necho $$ > {tmp_path}/step\nexec "$@"\n')
    srun.chmod(0o755)

    def to_the_step(shell, signum):
        os.kill(int((tmp_path / "step").read_text()), signum)

    scontrol = tmp_path / "scontrol"
    scontrol.write_text(f'#!/bin/sh\necho "$@" >> {tmp_path}/requests\n')
    scontrol.chmod(0o755)
    environment = {
        **os.environ,
        "PATH": f"{tmp_path}:{Path(sys.executable).parent}:{os.environ['PATH']}",
        "SLURM_ARRAY_JOB_ID": "41",
        "SLURM_ARRAY_TASK_ID": "3",
    }
    experiment = experiment_at(tmp_path)

    def job(held, *signals):
        script = (
            f"from tests.helpers.searching import *; folder = {str(tmp_path)!r}\n"
            f"search(Logged(folder, hold={held}), experiment_at(folder), n_trials=2)"
        )
        command = ["bash", "examples/slurm.sbatch", "-c", script]
        (tmp_path / "go").unlink(missing_ok=True)
        with subprocess.Popen(
            command, env=environment, cwd=REPOSITORY, start_new_session=True
        ) as p:
            try:
                Logged(tmp_path, hold=held).wait_until_held()
                for send, signum in signals:
                    send(p.pid, signum)
                wait_until(lambda: not signals or list(tmp_path.rglob("preempted")))
            finally:
                Logged(tmp_path).release()
        return p.returncode

    assert job([("0", 3)], (os.kill, signal.SIGUSR1)) == 128 + signal.SIGUSR1
    assert (experiment.trial(0).status, experiment.trial(0).step) == ("interrupted", 3)
    preemption = (to_the_step, signal.SIGCONT), (to_the_step, signal.SIGTERM)
    assert job([("1", 5)], *preemption) == 128 + signal.SIGTERM
    assert (experiment.trial(1).status, experiment.trial(1).step) == ("interrupted", 5)
    assert job([]) == 0
    assert (tmp_path / "requests").read_text() == "requeue 41_3\n"
    assert statuses(experiment) == {"complete": 2} and not Logged(tmp_path).repeated()
