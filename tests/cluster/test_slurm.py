"""examples/slurm.sbatch and submitit, on a real SLURM of one node."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import trialstore
from tests.cluster import servers
from tests.helpers.processes import wait_until
from tests.helpers.searching import Logged, experiment_at, search, statuses

REPOSITORY = servers.HERE.parents[1]
SCRIPT = REPOSITORY / "examples/slurm.sbatch"
# What a search does with a signal, without the seconds that torch takes to import.
IDLE = """
import os, signal, time
def stop(signum, frame):
    open("warned", "w").close()
    while os.path.exists("saving"):
        time.sleep(0.05)
    os._exit(128 + signum)
signal.signal(signal.SIGTERM, stop)
open("began", "w").close()
time.sleep(120)
"""


@pytest.fixture(scope="module")
def slurm():
    with servers.started_by("slurm.sh") as folder:
        yield folder / "slurm.conf"


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(slurm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SLURM_CONF", str(slurm))
    monkeypatch.setenv("PYTHONPATH", str(REPOSITORY))
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    yield
    run("scancel", "--me")
    wait_until(lambda: not run("squeue", "-h"), "the jobs to end")


def run(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def states(job):
    return set(run("squeue", "-h", "-r", "-t", "all", "-j", job, "-o", "%T").split())


def settled(job):
    def states_once_stopped():
        found = states(job)
        return None if found & {"RUNNING", "COMPLETING"} else found

    return wait_until(states_once_stopped, "the job to stop")


def submit_idle(*arguments):
    job = run("sbatch", "--parsable", *arguments, "-c", IDLE)
    wait_until(Path("began").exists)
    return job


def preempt():
    """With a job that needs the whole node."""
    return run("sbatch", "--parsable", "--partition=high", "--cpus-per-task=16", "--wrap=true")


def test_a_preempted_job_that_saves_within_its_grace_time_is_requeued():
    job = submit_idle("--array=0", SCRIPT)
    preempt()
    assert settled(job) == {"PENDING"}


def test_a_job_that_is_cancelled_after_the_notice_stays_cancelled():
    Path("saving").touch()
    job = submit_idle("--array=0", SCRIPT)
    run("scancel", "--batch", "--signal=USR1", job)
    wait_until(Path("warned").exists)
    run("scancel", job)
    Path("saving").unlink()
    assert settled(job) == {"CANCELLED"}


def test_a_job_that_fails_is_not_requeued():
    job = run("sbatch", "--parsable", "--array=0", SCRIPT, "-c", "1 / 0")
    wait_until(lambda: states(job) == {"FAILED"})


def test_a_job_that_is_no_array_is_requeued():
    lines = SCRIPT.read_text().splitlines(keepends=True)
    Path("one.sbatch").write_text("".join(line for line in lines if "--array" not in line))
    job = submit_idle("one.sbatch")
    run("scancel", "--batch", "--signal=USR1", job)
    assert settled(job) == {"PENDING"}


def two_ranks():
    torch.distributed.init_process_group("gloo")
    with experiment_at(".").trial(0).run(distributed=True) as run:
        for step in run.steps(5):
            if step == 2:
                Path(f"began {torch.distributed.get_rank()}").touch()
                wait_until(Path("go").exists)


def wait_until_signalled(count):
    wait_until(lambda: len(list(Path("root").rglob("preempted"))) == count, "the signal to arrive")


def test_the_notice_reaches_the_ranks_of_torchrun_which_save_their_step():
    Path("train.py").write_text(f"from {__name__} import two_ranks; two_ranks()")
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    job = run("sbatch", "--parsable", "--array=0", SCRIPT, *torchrun, "train.py")
    wait_until(lambda: len(list(Path().glob("began *"))) == 2)
    run("scancel", "--batch", "--signal=USR1", job)
    wait_until_signalled(1)
    Path("go").touch()
    assert settled(job) == {"PENDING"}
    trial = experiment_at(".").trial(0)
    assert (trial.status, trial.step) == ("interrupted", 2)


def train(run, lr, on_step=lambda step: None):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Dropout(0.2), torch.nn.Linear(4, 1))
    optimizer = torch.optim.Adam(model.parameters(), lr)
    run.track(model=model, optimizer=optimizer)
    for step in run.steps(6):
        on_step(step)
        loss = model(torch.randn(8, 4)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        run.report(loss.item())
    return run.value


def search_with_two_waits():
    def objective(trial, run):
        def wait(step):
            if step in (2, 4):
                Path(f"trial {run.trial.id} at {step}").touch()
                wait_until(Path(f"go on from {step}").exists)

        return train(run, trial.suggest_float("lr", 0.01, 0.1), wait)

    search(objective, experiment_at("."), n_trials=4)


def test_an_array_that_is_preempted_twice_finishes_with_every_trial_exact():
    program = f"from {__name__} import search_with_two_waits; search_with_two_waits()"
    job = run("sbatch", "--parsable", "--array=0-1", SCRIPT, "-c", program)
    for step in (2, 4):
        wait_until(lambda step=step: len(list(Path().glob(f"trial * at {step}"))) == 2)
        preempt()
        wait_until_signalled(2)
        Path(f"go on from {step}").touch()
        assert settled(job) == {"PENDING"}
        stopped = [(trial.status, trial.step) for trial in experiment_at(".").trials()]
        assert stopped == [("interrupted", step)] * 2
    wait_until(lambda: states(job) == {"COMPLETED"})
    assert statuses(experiment_at(".")) == {"complete": 4}
    for trial in experiment_at(".").trials():
        straight = trialstore.Store.in_memory().experiment("task", "straight").trial(0)
        with straight.run() as straight_run:
            train(straight_run, trial.params["lr"])
        assert trial.history == straight.history


def search_under_submitit():
    search(Logged(".", steps=3, hold=[("0", 2)]), experiment_at("."), n_trials=2)
    return statuses(experiment_at("."))


def test_under_submitit_a_preemption_leads_to_a_requeue():
    import submitit

    executor = submitit.SlurmExecutor("logs")
    executor.update_parameters(time=60)
    job = executor.submit(search_under_submitit)
    objective = Logged(".", hold=[("0", 2)])
    objective.wait_until_held()
    preempt()
    wait_until_signalled(1)
    objective.release()
    assert settled(job.job_id) == {"PENDING"}
    wait_until(lambda: states(job.job_id) == {"COMPLETED"})
    assert job.result() == {"complete": 2} and not objective.repeated()
