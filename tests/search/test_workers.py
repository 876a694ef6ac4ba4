"""Searches on real worker processes, under real signals."""

import os
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import ExitStack

import joblib
import optuna
import pytest
import torch
from optuna.storages.journal import JournalFileBackend, JournalStorage

import trialstore
from tests.helpers.processes import call, child, finish, wait_until
from tests.helpers.searching import (
    Logged,
    assert_agree,
    bowl,
    experiment_at,
    is_gone,
    needs_optuna_5,
    search,
    state_of,
    statuses,
)
from trialstore import ASHA
from trialstore._search.workers.executors import WorkerProcesses


def script(objective, options):
    search(objective, experiment_at(objective.folder), **options)
    (objective.folder / "carried on").touch()


def test_two_workers_run_each_configuration_and_each_step_once(tmp_path):
    experiment = experiment_at(tmp_path)
    logged = Logged(tmp_path)

    def objective(trial, run):
        (tmp_path / f"device {run.device}").touch()
        wait_until(lambda: len(list(tmp_path.glob("device *"))) == 2, "both workers")
        if run.trial.id == "0":  # a worker can have workers of its own
            assert len(list(torch.utils.data.DataLoader(range(2), num_workers=1))) == 2
        return logged(trial, run)

    options = {"n_jobs": 2, "scheduler": ASHA(), "seed": 0, "devices": ["cpu", "meta"]}
    study = search(objective, experiment, n_trials=30, **options)
    assert len({trial.params["x"] for trial in experiment.trials()}) == 30
    assert len(experiment.trials()) == 30 and not logged.repeated()
    assert_agree(experiment, study)
    assert len(logged.pids()) == 2 and all(map(is_gone, logged.pids()))


def test_independent_processes_on_a_fresh_root_share_n_trials(tmp_path):
    objective = Logged(tmp_path, hold=[(str(i), 1) for i in range(4)])
    with ExitStack() as stack:
        options = {"n_trials": 24, "scheduler": ASHA(), "seed": 0}
        processes = [stack.enter_context(child(script, objective, options)) for _ in range(4)]
        objective.wait_until_held()
        objective.release()
        assert [finish(process) for process in processes] == [0] * 4
    experiment = experiment_at(tmp_path)
    assert len({trial.params["x"] for trial in experiment.trials()}) == 24
    assert len(experiment.trials()) == 24 and not objective.repeated()
    assert_agree(experiment, trialstore.open_study(experiment))


def test_a_deadly_trial_is_failed_and_its_bystander_loses_nothing(tmp_path):
    experiment = experiment_at(tmp_path)
    objective = Logged(tmp_path, steps=3, die=[("0", 2)] * 9, hold=[("1", 2)])

    def release_the_bystander(study, link):
        if experiment.trial(0).status == "failed":
            objective.release()

    options = {"n_jobs": 2, "max_retries": 1, "callbacks": [release_the_bystander]}
    study = search(objective, experiment, n_trials=3, **options)
    assert [trial.status for trial in experiment.trials()] == ["failed", "complete", "complete"]
    assert experiment.trial(0).reason == "its worker died 2 times after step 1"
    assert objective.repeated() == {("0", 2): 2}
    assert_agree(experiment, study)


def test_deaths_with_progress_between_them_resume_from_the_newest_checkpoint(tmp_path):
    objective = Logged(tmp_path, steps=4, die=[("0", 1), ("0", 3), ("0", 4)])
    options = {"n_trials": 1, "max_retries": 1}
    assert [call(script, objective, options) for _ in range(4)] == [-signal.SIGKILL] * 3 + [0]
    assert objective.repeated() == {("0", 1): 2, ("0", 3): 2, ("0", 4): 2}
    experiment = experiment_at(tmp_path)
    study = trialstore.open_study(experiment)
    assert [link.state.name for link in study.trials] == ["COMPLETE"]
    assert study.best_trial.intermediate_values == experiment.trial(0).history
    assert_agree(experiment, study)


def _script_ignoring_sigchld(objective, options):
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    script(objective, options)


def test_workers_end_and_are_replaced_though_the_kernel_reaps_them(tmp_path):
    objective = Logged(tmp_path, steps=2, die=[("0", 2)])
    assert call(_script_ignoring_sigchld, objective, {"n_trials": 3, "n_jobs": 2}) == 0
    assert statuses(experiment_at(tmp_path)) == {"complete": 3}
    assert objective.repeated() == {("0", 2): 2}
    assert all(map(is_gone, objective.pids()))


def _script_watching_its_signals(objective, options):
    kill, dismiss, gone = os.kill, WorkerProcesses._dismiss, set()

    def noting(pid, signum):
        try:
            kill(pid, signum)
        except ProcessLookupError:
            gone.add(pid)
            raise

    def dismissing(*args, **kwargs):
        earlier = set(gone)
        gone.clear()
        dismiss(*args, **kwargs)
        assert earlier and not earlier & gone
        WorkerProcesses._dismiss = dismiss

    os.kill, WorkerProcesses._dismiss = noting, dismissing
    _script_ignoring_sigchld(objective, options)


def test_a_dead_workers_id_gets_no_signal_when_the_search_ends(tmp_path):
    objective = Logged(tmp_path, steps=2, die=[("0", 2)])
    assert call(_script_watching_its_signals, objective, {"n_trials": 3, "n_jobs": 2}) == 0


def _die_while_suggesting(folder):
    def objective(trial, run):
        (folder / "x").write_text(repr(trial.suggest_float("x", -1, 1)))
        os.kill(os.getpid(), signal.SIGKILL)

    search(objective, experiment_at(folder), n_trials=1)


def test_a_trial_killed_before_its_loop_keeps_its_parameters(tmp_path):
    assert call(_die_while_suggesting, tmp_path) == -signal.SIGKILL
    study = search(bowl, experiment_at(tmp_path), n_trials=1)
    assert repr(study.best_params["x"]) == (tmp_path / "x").read_text()


def test_a_trial_killed_after_a_stop_signal_is_not_charged(tmp_path):
    objective = Logged(tmp_path, steps=2, hold=[("0", 2)])
    with child(script, objective, {"n_trials": 1}) as process:
        objective.wait_until_held()
        process.terminate()
        wait_until(lambda: list(tmp_path.rglob("preempted")))
    objective.release()
    search(objective, experiment_at(tmp_path), n_trials=1, max_retries=0)
    assert statuses(experiment_at(tmp_path)) == {"complete": 1}


def _script_logging_stderr(objective, options):
    with open(objective.folder / "stderr", "a") as log:
        os.dup2(log.fileno(), 2)
    script(objective, options)


def _stop_has_reached(experiment):
    return len(list((experiment.path / ".trialstore" / "leases").iterdir())) == 2


@pytest.mark.parametrize(
    ("send", "signum", "code"),
    [
        (os.kill, signal.SIGTERM, -signal.SIGTERM),
        (os.killpg, signal.SIGTERM, -signal.SIGTERM),
        (os.killpg, signal.SIGINT, 1),  # KeyboardInterrupt
        (os.kill, signal.SIGKILL, -signal.SIGKILL),
    ],
)
def test_on_a_signal_every_worker_ends_its_step_and_none_is_left(tmp_path, send, signum, code):
    objective = Logged(tmp_path, hold=[("0", 2), ("1", 2)])
    experiment = experiment_at(tmp_path)
    with child(_script_logging_stderr, objective, {"n_trials": 4, "n_jobs": 2}) as process:
        objective.wait_until_held()
        send(process.pid, signum)
        wait_until(lambda: not process.is_alive() or _stop_has_reached(experiment))
        objective.release()
        assert finish(process) == code
        if signum == signal.SIGKILL:
            wait_until(lambda: all(map(is_gone, objective.pids())), "the orphans to stop")
        assert all(map(is_gone, objective.pids()))
    assert not (tmp_path / "carried on").exists()
    assert (tmp_path / "stderr").read_text().count("will stop") == (signum != signal.SIGKILL)
    assert [(t.status, t.step) for t in experiment.trials()] == [("interrupted", 2)] * 2
    assert_agree(experiment, trialstore.open_study(experiment))
    search(objective, experiment, n_trials=4, max_retries=0)
    assert statuses(experiment) == {"complete": 4} and not objective.repeated()


def test_a_second_ctrl_c_does_not_wait_for_the_step(tmp_path):
    objective = Logged(tmp_path, hold=[("0", 2), ("1", 2)])
    experiment = experiment_at(tmp_path)
    with child(script, objective, {"n_trials": 4, "n_jobs": 2}) as process:
        objective.wait_until_held()
        os.kill(process.pid, signal.SIGINT)
        wait_until(lambda: _stop_has_reached(experiment))
        os.kill(process.pid, signal.SIGINT)
        assert finish(process) == 1
        assert all(map(is_gone, objective.pids()))
    assert [(t.status, t.step) for t in experiment.trials()] == [("interrupted", 1)] * 2


def _with_a_handler(folder, n_jobs):
    got = []
    signal.signal(signal.SIGUSR1, lambda signum, frame: got.append(signum))

    def objective(trial, run):
        for step in run.steps(10**9):
            if step == 2 and run.trial.id == "0":
                os.kill(os.getpid(), signal.SIGUSR1)

    backend = joblib.parallel_config(backend="threading")
    with backend, pytest.raises(trialstore.Interrupted, match="SIGUSR1"):
        search(objective, experiment_at(folder), n_trials=1, n_jobs=n_jobs, catch=Exception)
    assert got == [signal.SIGUSR1]


@pytest.mark.parametrize("n_jobs", [1, 2])
def test_if_the_handler_returns_the_search_raises_interrupted(tmp_path, n_jobs):
    assert call(_with_a_handler, tmp_path, n_jobs) == 0
    assert statuses(experiment_at(tmp_path)) == {"interrupted": 1}


def test_a_workers_error_reaches_the_caller_after_its_siblings_have_saved(tmp_path):
    experiment = experiment_at(tmp_path)

    def objective(trial, run):
        if run.trial.id == "1":
            wait_until(lambda: experiment.trial(0).step)
            raise ZeroDivisionError("in a worker")
        for _ in run.steps(10**9):
            pass

    with pytest.raises(ZeroDivisionError, match="in a worker") as caught:
        search(objective, experiment, n_trials=5, n_jobs=2)
    assert "in objective" in str(caught.value.__cause__)
    assert [trial.status for trial in experiment.trials()] == ["interrupted", "failed"]
    assert_agree(experiment, trialstore.open_study(experiment))


def test_killing_the_demo_costs_a_step_per_worker_and_a_third_run_trains_nothing(tmp_path):
    demo = (
        "import sys, types\n"
        "from examples import digits\n"
        "def objective(trial, run, train=digits.objective):\n"
        "    def noting(value, epoch):\n"
        "        with open(LOG, 'a') as log: print(run.trial.id, run.step, 0, file=log)\n"
        "        trial.report(value, epoch)\n"
        "    calls = dict(suggest_int=trial.suggest_int, suggest_float=trial.suggest_float)\n"
        "    return train(types.SimpleNamespace(report=noting, **calls))\n"
        "LOG, digits.objective = sys.argv[2], objective\n"
        "digits.main(sys.argv[1], n_trials=9)\n"
    )
    command = [sys.executable, "-c", demo, tmp_path / "runs", tmp_path / "trained"]
    log = Logged(tmp_path)
    with subprocess.Popen(command, start_new_session=True) as first:
        try:
            wait_until(lambda: len(log.trained()) >= 8, "some training")
        finally:
            os.killpg(first.pid, signal.SIGKILL)
    output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert float(output.partition("reloaded checkpoint: ")[2].split()[0]) > 0.8
    assert sum(log.repeated().values()) <= 4 and len(log.repeated()) <= 2

    experiment = trialstore.Store(tmp_path / "runs").experiment("digits", "mlp")
    assert len(experiment.trials()) == 9
    assert_agree(experiment, trialstore.open_study(experiment))
    scheduler = trialstore.FreezeThaw()
    search(lambda trial, run: pytest.fail("it ran"), experiment, n_trials=9, scheduler=scheduler)


def test_threads_can_share_an_in_memory_store_and_study():
    experiment, study = trialstore.Store.in_memory().experiment("t", "e"), optuna.create_study()
    both = threading.Barrier(2)

    def objective(trial, run):
        if run.trial.id in ("0", "1") and not run.resumed:
            both.wait(60)
        return bowl(trial, run)

    with joblib.parallel_config(backend="threading"):  # noqa: SIM117
        with pytest.warns(trialstore.TrialStoreWarning, match="share its RNGs"):
            search(objective, experiment, n_trials=9, n_jobs=2, scheduler=ASHA(), study=study)
    assert len(experiment.trials()) == 9
    assert_agree(experiment, study)


def _search_saving_rarely(folder):
    objective, experiment = Logged(folder, die=[("3", 2)]), experiment_at(folder, save_every=3600)
    study = trialstore.open_study(experiment)
    for x in 0.9, 0.8, 0.7, 0.0:  # the last passes the first rung without a pause
        study.enqueue_trial({"x": x}, skip_if_exists=True)
    return search(objective, experiment, n_trials=4, scheduler=ASHA(), study=study)


def test_a_death_before_the_first_checkpoint_is_not_reported_as_a_lost_one(tmp_path):
    assert call(_search_saving_rarely, tmp_path) == -signal.SIGKILL
    assert_agree(experiment_at(tmp_path), _search_saving_rarely(tmp_path))  # a warning would raise


def _best_comes_last(trial, run):
    for _ in run.steps(4):
        run.report(-int(run.trial.id))
    return run.value


def _two_trials(folder):
    search(_best_comes_last, experiment_at(folder), n_trials=2, scheduler=ASHA(1, 2))


def test_a_worker_replaced_at_a_rung_forgets_what_it_could_not_write(tmp_path):
    experiment = experiment_at(tmp_path)

    class TakenOver(ASHA):
        def goes_on(self, trial, search):
            if (trial.id, trial.step) == ("1", 1):
                lose_leases(experiment, "trial")
                assert call(_two_trials, tmp_path) == 0
            return super().goes_on(trial, search)

    search(_best_comes_last, experiment, n_trials=2, scheduler=TakenOver(1, 2))
    assert [trial.status for trial in experiment.trials()] == ["paused", "complete"]


def lose_leases(experiment, note):
    """Take away the leases that hold this note, as a takeover does."""
    for path in experiment.path.glob(f".trialstore/leases/*/{note}"):
        shutil.rmtree(path.parent)


@pytest.mark.parametrize(
    "tell",
    [
        lambda trial: trial.suggest_float("x", -1, 1),
        lambda trial: trial.set_user_attr("note", "stale"),
        lambda trial: trial.report(99, 0),
        pytest.param(lambda trial: trial.set_constraint("size", 99), marks=needs_optuna_5),
    ],
    ids=["parameter", "attribute", "value", "constraint"],
)
def test_a_replaced_worker_writes_nothing_to_the_row_that_another_has_had(tmp_path, tell):
    experiment = experiment_at(tmp_path)
    rows = []

    def pausing(trial, run):
        trial.suggest_float("x", -1, 1)
        for _ in run.steps(2):
            run.pause()

    def taken_over(trial):
        lose_leases(experiment, "trial")
        rows.extend(search(pausing, experiment, n_trials=1).trials)
        tell(trial)

    assert search(taken_over, experiment, n_trials=1).trials == rows
    assert statuses(experiment) == {"paused": 1}


def _finish_under_resumable(folder):
    study = trialstore.open_study(experiment := experiment_at(folder))
    study.optimize(trialstore.resumable(bowl, experiment, study), n_trials=1)


def test_a_replaced_process_does_not_fail_the_row_that_another_has_taken_over(tmp_path):
    experiment = experiment_at(tmp_path)

    def objective(trial, run):
        trial.suggest_float("x", -1, 1)
        for _ in run.steps(9):
            lose_leases(experiment, "trial")
            lose_leases(experiment, "resumable")

    study = trialstore.open_study(experiment)
    with pytest.raises(trialstore.OwnershipLostError):
        study.optimize(trialstore.resumable(objective, experiment, study), n_trials=1)
    _finish_under_resumable(tmp_path)
    assert (study.best_trial.number, experiment.trial(study.best_trial).id) == (0, "0")


class HangsUpOnce(optuna.samplers.RandomSampler):
    """Optuna asks a sampler to reseed while a trial is being claimed."""

    has_hung_up = False

    def reseed_rng(self):
        if not self.has_hung_up:
            self.has_hung_up = True
            signal.raise_signal(signal.SIGHUP)


@pytest.mark.parametrize("own_study", [False, True])
def test_a_handler_that_raises_during_a_claim_leaves_the_trial_free(tmp_path, own_study):
    experiment = experiment_at(tmp_path)
    search(bowl, experiment, n_trials=1)
    study = trialstore.open_study(experiment, sampler=HangsUpOnce())

    def start():
        if own_study:
            study.optimize(trialstore.resumable(bowl, experiment, study), n_trials=1)
        else:
            search(bowl, experiment, n_trials=2, study=study)

    before = signal.signal(signal.SIGHUP, lambda *_: sys.exit("hung up"))
    try:
        with pytest.raises(SystemExit):
            start()
    finally:
        signal.signal(signal.SIGHUP, before)
    assert "running" not in statuses(experiment)
    start()
    assert_agree(experiment, study)
    assert statuses(experiment) == {"complete": 2} and len(study.trials) == 2


class FreezesOnce(optuna.samplers.RandomSampler):
    """Optuna calls `after_trial` under the guard, just before it writes a trial's end."""

    has_frozen = False

    def after_trial(self, study, trial, state, values):
        if not self.has_frozen:
            self.has_frozen = True
            os.kill(os.getpid(), signal.SIGSTOP)


def _search_with_soft_locks(folder, when, sampler=None):
    """Leave a paused trial that collection has pruned, whose row `when` is the time to finish."""
    experiment = trialstore.Store(folder / "root", locks="soft", lease=1).experiment("t", "e")
    storage = JournalStorage(JournalFileBackend(str(folder / "journal")))
    options = {"study_name": "s", "storage": storage, "load_if_exists": True}
    study = optuna.create_study(sampler=sampler, **options)

    def objective(trial, run):
        for _ in run.steps(2):
            run.pause()

    def prune_and_stop(study, row):
        experiment.gc(ttl=0, include_paused=True)
        study.stop()

    if when == "later":
        search(objective, experiment, n_trials=1, study=study)
        experiment.gc(ttl=0, include_paused=True)
        return
    if when == "resumable":
        trialstore.resumable(objective, experiment, study)
    else:
        search(objective, experiment, n_trials=1, study=study, callbacks=[prune_and_stop])
    assert [row.state.name for row in study.trials] == ["PRUNED"]


@pytest.mark.parametrize("when", ["opening", "closing", "resumable"])
def test_a_process_that_is_frozen_past_its_lease_under_the_guard_moves_on(tmp_path, when):
    if when != "closing":
        assert call(_search_with_soft_locks, tmp_path, "later") == 0
    with child(_search_with_soft_locks, tmp_path, when, FreezesOnce()) as frozen:
        wait_until(lambda: state_of(frozen.pid) == "T", "the process to freeze")
        assert call(_search_with_soft_locks, tmp_path, "opening") == 0
        os.kill(frozen.pid, signal.SIGCONT)
        assert finish(frozen) == 0


SCRIPT_WITH_A_DATA_SET = """
import multiprocessing, torch, trialstore

class Square:
    def __init__(self, index): self.value = index * index

class Squares(torch.utils.data.Dataset):
    def __len__(self): return 3
    def __getitem__(self, index): return Square(index)

def objective(trial):
    batches = list(torch.utils.data.DataLoader(Squares(), None, num_workers=1))
    assert all(type(batch) is Square for batch in batches)
    return sum(batch.value for batch in batches)

if __name__ == "__main__":
    multiprocessing.set_start_method("forkserver")  # the default from Python 3.14
    experiment = trialstore.Store("runs").experiment("a", "b")
    print(trialstore.optimize(objective, experiment, n_trials=1, step_timeout="1h").best_value)
"""


def test_a_scripts_own_data_set_reaches_the_workers_of_a_loader_that_does_not_fork(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT_WITH_A_DATA_SET)
    command = [sys.executable, "script.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.strip() == "5.0", done.stderr
