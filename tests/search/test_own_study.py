"""The user's own study: under `optimize(study=...)`, and under its own `study.optimize`."""

import itertools
import os
import pickle
import shutil
import signal
import socket
import sqlite3
import subprocess
import tempfile
import threading
from contextlib import ExitStack, closing
from pathlib import Path

import optuna
import pytest
from optuna import pruners, samplers
from optuna.storages import JournalStorage, RDBStorage
from optuna.storages.journal import JournalFileBackend
from optuna.trial import TrialState

import trialstore
from tests.helpers.processes import call, child, finish, wait_until
from tests.helpers.searching import Logged, assert_agree, bowl, experiment_at, search, statuses
from trialstore import ASHA, PBT, MisuseError

pytestmark = pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")


@pytest.fixture
def experiment(tmp_path):
    return experiment_at(tmp_path)


@pytest.fixture(scope="module")
def postgres():
    programs = sorted(Path("/usr/lib/postgresql").glob("*/bin"))
    if not programs:
        pytest.skip("PostgreSQL is not installed")
    user = "postgres" if os.geteuid() == 0 else None  # it refuses to run as root
    with tempfile.TemporaryDirectory() as folder, socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
        probe.close()
        if user:
            shutil.chown(folder, user)

        def run(program, *arguments):
            command = [programs[-1] / program, "-D", f"{folder}/data", *arguments]
            subprocess.run(command, check=True, user=user, cwd=folder, stdout=subprocess.DEVNULL)

        run("initdb", "--auth=trust", "--username=test", "--no-sync")
        run("pg_ctl", "-l", "log", "-o", f"-h 127.0.0.1 -p {port} -k {folder}", "-w", "start")
        try:
            yield f"postgresql+psycopg2://test@127.0.0.1:{port}/postgres"
        finally:
            run("pg_ctl", "-m", "immediate", "-w", "stop")


@pytest.fixture(params=["sqlite", "journal", "postgres"])
def where(request, tmp_path):
    """A study's name and storage, as a child process can be given them."""
    if request.param == "postgres":
        return str(tmp_path), request.getfixturevalue("postgres")
    return "s", f"sqlite:///{tmp_path}/db" if request.param == "sqlite" else tmp_path / "journal"


def study_at(where, **options):
    name, storage = where
    if isinstance(storage, Path):
        storage = JournalStorage(JournalFileBackend(str(storage)))
    options = {"pruner": pruners.NopPruner(), "load_if_exists": True, **options}
    return optuna.create_study(study_name=name, storage=storage, **options)


def test_workers_share_the_users_study_and_survive_a_kill(where, experiment, tmp_path):
    study, objective = study_at(where), Logged(tmp_path, die=[("1", 1)])
    study.optimize(lambda trial: trial.suggest_float("x", -1, 1) + 9, n_trials=2)
    study.enqueue_trial({"x": 0.0}, user_attrs={"by": "hand"})
    assert (
        search(objective, experiment, n_trials=9, n_jobs=2, scheduler=ASHA(), study=study) is study
    )
    assert (
        len({trial.params["x"] for trial in experiment.trials()}) == len(experiment.trials()) == 9
    )
    assert objective.repeated() == {("1", 1): 2}
    assert (study.best_params, study.best_trial.user_attrs["by"]) == ({"x": 0.0}, "hand")
    assert experiment.trial(study.best_trial).status == "complete"
    assert [experiment.trial(row) for row in study.trials[2:]] == experiment.trials()
    told = [row.user_attrs["trialstore_status"] for row in study.trials[2:]]
    assert told == [trial.status for trial in experiment.trials()]


def test_queued_trials_count_toward_n_trials(experiment):
    study = optuna.create_study()
    with pytest.warns(UserWarning, match="out of range"):
        for x in (5, 0.5, 0.25):
            study.enqueue_trial({"x": x})
        search(bowl, experiment, n_trials=2, study=study)
    assert [trial.params["x"] for trial in experiment.trials()] == [5, 0.5]
    assert study.trials[-1].state == TrialState.WAITING


def test_a_longer_queue_than_n_trials_waits_while_trials_resume(experiment):
    study, queue = trialstore.open_study(experiment), [i / 10 for i in range(6)]
    for n_trials in (3, 6):
        for x in queue:
            study.enqueue_trial({"x": x}, user_attrs={"by": "hand"}, skip_if_exists=True)
        search(bowl, experiment, n_trials=n_trials, study=study, scheduler=ASHA())
        assert [trial.params["x"] for trial in experiment.trials()] == queue[:n_trials]
        assert experiment.trial(0).status == "complete"
    assert all(link.user_attrs["by"] == "hand" for link in study.trials)
    assert_agree(experiment, study)


@pytest.mark.filterwarnings("ignore:Fixed parameter")
def test_a_queued_value_out_of_its_range_resumes(experiment):
    study = optuna.create_study()
    study.enqueue_trial({"x": 5})
    search(bowl, experiment, n_trials=1, study=study, scheduler=ASHA())
    assert study.best_params == {"x": 5}


def test_a_conditional_space_resumes_on_its_own_branch(experiment):
    def objective(trial, run):
        kind = trial.suggest_categorical("kind", ["a", "b"])
        x = trial.suggest_float("a", 0, 1) if kind == "a" else trial.suggest_int("b", 0, 1)
        for step in run.steps(9):
            assert run.state.setdefault("config", (kind, x)) == (kind, x)
            run.report(x + (trial.suggest_float("late", 0, 1) if step > 2 else 0))
        return run.value

    study = search(objective, experiment, n_trials=15, scheduler=ASHA(), seed=0)
    assert {trial.params["kind"] for trial in experiment.trials()} == {"a", "b"}
    assert_agree(experiment, study)


def test_choices_that_are_not_json_resume_in_a_study_that_can_hold_them(experiment):
    def objective(trial, run):
        shape = trial.suggest_categorical("shape", [(1, 2), (3,), max])
        for _ in run.steps(3):
            assert run.state.setdefault("shape", repr(shape)) == repr(shape)
            run.report(int(run.trial.id))
        return run.value

    study = optuna.create_study(sampler=samplers.RandomSampler())  # TPE needs JSON too
    with pytest.warns(UserWarning, match="Choices for a categorical"):
        search(objective, experiment, n_trials=9, scheduler=ASHA(), study=study)
    assert statuses(experiment)["complete"] == 3


def _choosing(choices):
    def objective(trial, run):
        shape = trial.suggest_categorical("shape", choices)
        assert not run.resumed or shape == run.trial.params["shape"]
        return bowl(trial, run, steps=4)

    return objective


@pytest.mark.filterwarnings("ignore:Choices for a categorical")
@pytest.mark.parametrize("scheduler", [ASHA(), PBT(2, ["shape"])])
def test_lists_and_dicts_as_choices_resume_and_mutate(experiment, scheduler):
    choices = [[64, 32], [8], {"depth": 2}]
    study = search(_choosing(choices), experiment, n_trials=3, scheduler=scheduler)
    assert all(trial.params["shape"] in choices for trial in experiment.trials())
    for fork in experiment.trials()[3:]:
        assert fork.params["shape"] != experiment.trial(fork.ancestry[0][0]).params["shape"]
    assert_agree(experiment, study)


@pytest.mark.filterwarnings("ignore:Choices for a categorical")
def test_a_choice_lost_with_its_in_memory_study_is_not_drawn_again(experiment):
    def objective(trial, run):
        trial.suggest_categorical("pick", [min, max])
        for _ in run.steps(2):
            run.pause()

    search(objective, experiment, n_trials=1, study=optuna.create_study())
    with pytest.raises(MisuseError, match="'pick'"):
        search(objective, experiment, n_trials=1, study=optuna.create_study())
    assert experiment.trial(0).step == 1


def test_a_database_outage_is_not_the_trials_fault(experiment, tmp_path):
    options = {"engine_kwargs": {"connect_args": {"timeout": 0}}}
    study = study_at(("s", RDBStorage(f"sqlite:///{tmp_path}/db", **options)))

    def objective(trial, run):
        for step in run.steps(3):
            run.report(step)
            if step == 2:
                other.execute("BEGIN EXCLUSIVE")
        return run.value

    with closing(sqlite3.connect(tmp_path / "db")) as other:  # noqa: SIM117
        with pytest.raises(optuna.exceptions.StorageInternalError):
            search(objective, experiment, n_trials=1, study=study, catch=Exception)
    assert (experiment.trial(0).status, experiment.trial(0).step) == ("interrupted", 2)
    assert search(objective, experiment, n_trials=1, study=study).best_value == 3
    assert_agree(experiment, study)


def test_callbacks_see_each_link_and_can_stop_the_search(experiment):
    study, seen = optuna.create_study(), []

    def note(study, link):
        seen.append((link.number, link.state))
        pickle.dumps(study)

    stop = optuna.study.MaxTrialsCallback(3)
    search(bowl, experiment, n_trials=10, study=study, callbacks=[note, stop])
    assert seen == [(number, TrialState.COMPLETE) for number in range(3)]
    assert len(experiment.trials()) == 3 and "stop" not in vars(study)


def test_a_multi_objective_study_keeps_its_reports_in_the_store(experiment):
    def objective(trial, run):
        x = trial.suggest_float("x", 0, 1)
        for step in run.steps(2):
            run.report(x * step)
            run.pause()
        return x, 1 - x

    study = optuna.create_study(directions=["minimize", "maximize"])
    with pytest.raises(MisuseError, match="several"):
        search(objective, experiment, n_trials=3, study=study, scheduler=ASHA())
    for _ in range(2):
        search(objective, experiment, n_trials=3, study=study)
    [best] = study.best_trials
    trial = experiment.trial(best)
    assert trial.value == tuple(best.values) and len(trial.history) == 2
    assert not best.intermediate_values


def test_the_direction_comes_from_the_study_and_cannot_change(experiment):
    search(bowl, experiment, n_trials=1, study=optuna.create_study(direction="maximize"))
    assert (experiment.direction, experiment.best().step) == ("maximize", 1)
    with pytest.raises(MisuseError, match="set to maximize"):
        search(bowl, experiment, n_trials=1, study=optuna.create_study())


def _shared_search(objective, make_sampler, n_trials):
    experiment = experiment_at(objective.folder)
    study = trialstore.open_study(experiment, sampler=SAMPLERS[make_sampler]())
    search(objective, experiment, n_trials=n_trials, study=study, scheduler=ASHA())


SAMPLERS = {
    "tpe": lambda: samplers.TPESampler(seed=0),
    "random": lambda: samplers.RandomSampler(seed=0),
    "qmc": lambda: samplers.QMCSampler(seed=0, scramble=True),
    "grid": lambda: samplers.GridSampler({"x": [i / 12 for i in range(12)]}),
}


@pytest.mark.parametrize("name", SAMPLERS)
def test_a_seeded_sampler_repeats_nothing_across_processes(experiment, tmp_path, name):
    objective = Logged(tmp_path, hold=[("0", 1), ("1", 1)])
    n_trials = 99 if name == "grid" else 12  # a grid ends by itself
    with ExitStack() as stack:
        pair = [stack.enter_context(child(_shared_search, objective, name, n_trials)) for _ in "ab"]
        objective.wait_until_held()
        objective.release()
        assert [finish(process) for process in pair] == [0, 0]
    _shared_search(objective, name, n_trials)
    assert len({t.params["x"] for t in experiment.trials()}) == len(experiment.trials()) == 12
    assert statuses(experiment)["complete"] and not objective.repeated()
    assert_agree(experiment, trialstore.open_study(experiment))


@pytest.mark.parametrize(
    "make",
    [lambda: pruners.MedianPruner(2), lambda: pruners.SuccessiveHalvingPruner(1, 2)],
    ids=["median", "halving"],
)
def test_a_pruner_decides_as_in_plain_optuna_across_a_resume(experiment, make):
    values = [5, 6, 1, 9, 2, 8, 0]

    def plain(trial):
        for step in range(1, 7):
            trial.report(values[trial.number], step)
            if step < 6 and trial.should_prune():
                raise optuna.TrialPruned
        return values[trial.number]

    def objective(trial, run):
        for step in run.steps(6):
            if (run.trial.id, step, run.resumed) == ("6", 4, False):
                raise KeyboardInterrupt
            run.report(values[int(run.trial.id)])
        return run.value

    expected, study = (optuna.create_study(pruner=make()) for _ in range(2))
    expected.optimize(plain, n_trials=7)
    with pytest.raises(KeyboardInterrupt):
        search(objective, experiment, n_trials=7, study=study)
    search(objective, experiment, n_trials=7, study=study)
    ends = [(trial.status.upper(), trial.step) for trial in experiment.trials()]
    assert ends == [(link.state.name, link.last_step) for link in expected.trials]
    assert ("PRUNED", 1) in ends and ends[-1] == ("COMPLETE", 6)


def test_what_cannot_work_is_refused_with_the_reason(experiment):
    with pytest.raises(MisuseError, match="seed"):
        trialstore.resumable(bowl, experiment, optuna.create_study(), seed=-1)
    for storage in (None, "sqlite:///:memory:"):
        with pytest.raises(MisuseError, match="in-memory study"):
            search(
                bowl, experiment, n_trials=1, n_jobs=2, study=optuna.create_study(storage=storage)
            )


def _existing_script(where, objective, n_trials, **options):
    study = study_at(where, sampler=samplers.TPESampler(seed=0))
    wrapped = trialstore.resumable(objective, experiment_at(objective.folder), study)
    study.optimize(wrapped, n_trials=n_trials, **options)
    return study


def test_resumable_takes_up_a_killed_trial_first(where, experiment, tmp_path):
    objective, seen = Logged(tmp_path, die=[("1", 4)]), []
    assert call(_existing_script, where, objective, 3) == -signal.SIGKILL
    study = _existing_script(where, objective, 2, callbacks=[lambda _, link: seen.append(link)])
    assert [link.state.name for link in study.trials] == ["COMPLETE"] * 3
    assert [experiment.trial(link).id for link in seen] == ["1", "2"]
    assert len(seen[0].intermediate_values) == 9
    assert len({trial.params["x"] for trial in experiment.trials()}) == 3
    assert objective.repeated() == {("1", 4): 2}
    assert_agree(experiment, study)


@pytest.mark.parametrize(
    ("signum", "code", "state"), [(signal.SIGTERM, -15, "RUNNING"), (signal.SIGINT, 1, "FAIL")]
)
def test_resumable_saves_on_preemption(experiment, tmp_path, signum, code, state):
    where, objective = ("s", tmp_path / "journal"), Logged(tmp_path, hold=[("0", 3)])
    with child(_existing_script, where, objective, 2, catch=(Exception,)) as process:
        objective.wait_until_held()
        os.kill(process.pid, signum)
        objective.release()
        assert finish(process) == code
    (row,) = study_at(where).trials  # Optuna itself fails the row of a KeyboardInterrupt
    assert (row.state.name, row.user_attrs["trialstore_status"]) == (state, "interrupted")
    assert_agree(experiment, _existing_script(where, objective, 1))
    assert statuses(experiment) == {"complete": 1} and not objective.repeated()


def test_resumable_reports_each_ending_to_optuna(experiment):
    def objective(trial, run):
        for _ in run.steps(2):
            run.report(1)
            if run.trial.id == "0":
                run.pause()
            elif run.trial.id == "1":
                raise optuna.TrialPruned
            elif run.trial.id == "2":
                raise KeyError
        return None if run.trial.id == "3" else 7

    study = optuna.create_study()
    study.optimize(trialstore.resumable(objective, experiment, study), n_trials=4, catch=KeyError)
    assert [link.state.name for link in study.trials] == ["PRUNED", "PRUNED", "FAIL", "FAIL"]
    study.optimize(trialstore.resumable(objective, experiment, study), n_trials=1)
    assert [t.status for t in experiment.trials()] == ["complete", "pruned", "failed", "failed"]
    assert study.best_value == 7


def test_what_a_spent_grid_leaves_waiting_resumes_at_the_next_call(experiment):
    def objective(trial, run):
        trial.suggest_int("x", 0, 1)
        for _ in run.steps(2):
            run.pause()
        return 0

    study = optuna.create_study(sampler=samplers.GridSampler({"x": [0, 1]}))
    for expected in ({"paused": 2}, {"paused": 1, "complete": 1}, {"complete": 2}):
        study.optimize(trialstore.resumable(objective, experiment, study))
        assert statuses(experiment) == expected
    assert_agree(experiment, study)


def _leave_paused_trials(where, folder, count):
    def pausing(trial, run):
        trial.suggest_float("x", -1, 1)
        for _ in run.steps(2):
            run.state["sum"] = 1
            run.pause()

    search(pausing, experiment_at(folder), n_trials=count, study=study_at(where))


@pytest.mark.filterwarnings("ignore:Several trials run on threads")
def test_resumable_threads_never_share_a_trial(where, experiment, tmp_path):
    _leave_paused_trials(where, tmp_path, 12)
    objective = Logged(tmp_path, steps=2)
    study = _existing_script(where, objective, 12, n_jobs=4)
    assert statuses(experiment) == {"complete": 12} and not objective.repeated()
    assert_agree(experiment, study)
    assert len(pickle.loads(pickle.dumps(study)).trials) == 12


def test_resumable_processes_never_share_a_trial_and_sqlite_refuses_the_second(
    where, experiment, tmp_path
):
    _leave_paused_trials(where, tmp_path, 12)
    objective = Logged(tmp_path, steps=2, hold=[("0", 2)])
    with ExitStack() as stack:
        first = stack.enter_context(child(_existing_script, where, objective, 1))
        objective.wait_until_held()
        if "sqlite" in str(where[1]).partition(":")[0]:
            with pytest.raises(MisuseError, match=rf"process {first.pid}.*trialstore\.optimize"):
                _existing_script(where, objective, 1)
            return
        others = [stack.enter_context(child(_existing_script, where, objective, 4)) for _ in "abc"]
        assert [finish(process) for process in others] == [0] * 3
        objective.release()
        assert finish(first) == 0
    assert statuses(experiment) == {"complete": 13} and not objective.repeated()
    assert_agree(experiment, study_at(where))


def test_a_second_link_for_a_running_trial_trains_nothing(experiment, tmp_path):
    where, objective = ("s", tmp_path / "journal"), Logged(tmp_path, hold=[("0", 2)])
    with child(_existing_script, where, objective, 1) as owner:
        objective.wait_until_held()
        study = study_at(where)
        study.enqueue_trial({}, user_attrs=study.trials[0].user_attrs)
        _existing_script(where, objective, 1)
        objective.release()
        assert finish(owner) == 0
    assert [link.state.name for link in study.trials] == ["COMPLETE", "FAIL"]
    assert not objective.repeated()


def _with_heartbeat(folder):
    from optuna.storages import RetryFailedTrialCallback

    callback = {"failed_trial_callback": RetryFailedTrialCallback()}
    return "s", RDBStorage(
        f"sqlite:///{folder}/db", heartbeat_interval=1, grace_period=1, **callback
    )


def _die_with_heartbeat(objective):
    _existing_script(_with_heartbeat(objective.folder), objective, 1)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_heartbeat_retry_resumes(experiment, tmp_path):
    objective = Logged(tmp_path, die=[("0", 4)])
    assert call(_die_with_heartbeat, objective) == -signal.SIGKILL
    study = study_at(_with_heartbeat(tmp_path))
    wait_until(lambda: optuna.storages.fail_stale_trials(study) or len(study.trials) == 2)
    study = _existing_script(_with_heartbeat(tmp_path), objective, 1)
    assert [link.state.name for link in study.trials] == ["FAIL", "COMPLETE"]
    assert len(study.best_trial.intermediate_values) == 9
    assert objective.repeated() == {("0", 4): 2}


def _die_at_record(folder, number):
    """Kill an existing script just after its journal's nth record."""
    append, count = JournalFileBackend.append_logs, itertools.count()
    study = study_at(("s", folder / "journal"))

    def dying(*arguments):
        append(*arguments)
        if next(count) == number:
            os._exit(9)

    JournalFileBackend.append_logs = dying
    study.optimize(
        trialstore.resumable(Logged(folder, 1), experiment_at(folder), study), n_trials=1
    )


def test_resumable_leaves_no_link_running_wherever_it_was_killed(tmp_path):
    for number in itertools.count():
        (folder := tmp_path / str(number)).mkdir()
        if call(_die_at_record, folder, number) == 0:
            break
        study = _existing_script(("s", folder / "journal"), Logged(folder, 1), 1)
        assert_agree(experiment_at(folder), study)
        assert set(statuses(experiment_at(folder))) == {"complete"}
    assert number > 5


def test_a_live_process_keeps_the_link_that_it_has_only_just_asked_for(experiment):
    study = optuna.create_study()
    wrapped = trialstore.resumable(bowl, experiment, study)
    asked, swept = threading.Event(), threading.Event()

    def slow_to_start(trial):
        asked.set()
        swept.wait(60)
        return wrapped(trial)

    thread = threading.Thread(target=study.optimize, args=(slow_to_start, 1))
    thread.start()
    asked.wait(60)
    trialstore.resumable(bowl, experiment, study)
    swept.set()
    thread.join()
    assert [link.state.name for link in study.trials] == ["COMPLETE"]
