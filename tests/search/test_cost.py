"""What a search writes, reads and keeps for each trial. These count; benchmarks/ times."""

import enum
import json
import math
import os
import shutil
import signal
from contextlib import suppress
from pathlib import Path

import optuna
import pytest
from optuna.trial import TrialState

import trialstore
from tests.helpers.faults import before_each_record, calls_of
from tests.helpers.forging import take_apart
from tests.helpers.processes import call
from tests.helpers.searching import Logged, assert_agree, bowl, experiment_at, search
from trialstore import ASHA, PBT
from trialstore._handles.store import directory_of
from trialstore._search.index import Index
from trialstore._search.plan.series import SeriesPool
from trialstore._search.workers import executors
from trialstore._store.trial_dir import TrialDir


@pytest.fixture
def experiment():
    return trialstore.Store.in_memory().experiment("t", "e")


def one_step(trial, run):
    return bowl(trial, run, 1)


def test_a_one_step_trial_writes_its_record_twice_and_five_lines(tmp_path, monkeypatch):
    experiment, records = experiment_at(tmp_path), []
    search(one_step, experiment, n_trials=1)
    journal = experiment.path / ".trialstore" / "study.journal"
    lines_before = journal.read_bytes().count(b"\n")
    before_each_record(lambda *given: records.append(given), monkeypatch.setattr)
    search(one_step, experiment, n_trials=6)
    assert (len(records), journal.read_bytes().count(b"\n") - lines_before) == (2 * 5, 5 * 5)


def test_a_pause_reads_no_header_and_records_when_each_checkpoint_was_saved(tmp_path, monkeypatch):
    experiment = experiment_at(tmp_path)
    opened = calls_of(monkeypatch, "open")
    search(bowl, experiment, n_trials=3, scheduler=ASHA(3, 9), seed=0)
    read = {Path(given[0]).parent.name for given in opened if str(given[0]).endswith(".state")}
    assert read == {trial.id for trial in experiment.trials() if trial.step == 9}  # to resume it
    for trial in experiment.trials():
        saved = json.loads((trial.path / "meta.json").read_text())["trialstore"]["saved"]
        headers = {str(c.step): take_apart(c.path.read_bytes())[0] for c in trial.checkpoints()}
        assert saved == {
            k: float(v["__metadata__"]["trialstore.saved"]) for k, v in headers.items()
        }


def test_a_running_trials_params_are_seen_before_and_after_its_first_checkpoint(store, tmp_path):
    experiment, seen = store.experiment("t", "e"), []

    def objective(trial, run):
        trial.suggest_categorical("size", ["big"])
        for step in run.steps(2):
            seen.append(experiment.trial(0).params)
            trial.suggest_int("late", 3, 3)
            run.report(step)
        return 0

    search(objective, experiment, n_trials=1)
    assert seen == [{"size": "big"}, {"size": "big", "late": 3}]


def _die_in(folder, step):
    options = {"n_trials": 1, "study": optuna.create_study()}
    search(Logged(folder, steps=2, die=[("0", step)]), experiment_at(folder), **options)


@pytest.mark.parametrize(("step", "note"), [(1, "kept"), (2, "lost"), (2, "damaged")])
def test_params_outlive_a_kill_without_the_study(tmp_path, step, note):
    assert call(_die_in, tmp_path, step) == -9
    experiment = experiment_at(tmp_path)
    params = experiment.trial(0).params
    (path,) = experiment.path.glob(".trialstore/leases/*/params")
    if note == "lost":
        shutil.rmtree(path.parent)
    elif note == "damaged":
        path.write_bytes(path.read_bytes().replace(b"0.", b"7."))
    study = search(Logged(tmp_path, steps=2), experiment, n_trials=1, study=optuna.create_study())
    assert list(params) == ["x"] and study.best_params == experiment.trial(0).params == params


class Shape(enum.Enum):
    FLAT = (1,)


def dies_before_its_loop(trial, run):
    trial.suggest_float("x", 0, 1)
    trial.suggest_categorical("widths", [(1, 2), (3, 4)])
    trial.suggest_categorical("shape", list(Shape))
    if not (note := run.trial.path / "drawn").exists():
        note.write_text(repr(trial.params))
        os.kill(os.getpid(), signal.SIGKILL)
    return 0


@pytest.mark.filterwarnings("ignore:Choices for")
def test_params_that_only_the_study_kept_come_back_with_their_types(tmp_path):
    experiment = experiment_at(tmp_path)
    assert call(search, dies_before_its_loop, experiment, n_trials=1) == -9
    search(dies_before_its_loop, experiment, n_trials=1)
    assert repr(experiment.trial(0).params) == (experiment.trial(0).path / "drawn").read_text()


@pytest.mark.parametrize("scheduler", [ASHA(), PBT(2, "x"), PBT(1, "x")], ids=str)
@pytest.mark.parametrize("n", [12, 30])
def test_a_row_has_its_trials_own_values_and_a_complete_one_has_all(experiment, scheduler, n):
    def objective(trial, run):
        x = trial.suggest_float("x", 0, 1)
        for step in run.steps(n):
            run.report(x + 1 / step)
            if step == 12:
                break
        return run.value

    study = search(objective, experiment, n_trials=4, scheduler=scheduler, seed=0)
    assert_agree(experiment, study)
    assert [experiment.trial(row) for row in study.trials] == experiment.trials()
    for row in study.trials:
        trial = experiment.trial(row)
        inherited = trial.ancestry[0][1] if trial.ancestry and trial.status != "complete" else 0
        assert row.intermediate_values == {s: v for s, v in trial.history.items() if s > inherited}
        assert row.state != TrialState.PRUNED or row.value == trial.value


def test_a_trial_that_leaves_its_loop_by_an_error_of_its_own_has_its_whole_curve(experiment):
    def objective(trial, run):
        with suppress(FloatingPointError):
            for step in run.steps(27):
                run.report(int(run.trial.id) + 1 / step)
                if step == 5:
                    raise FloatingPointError
        return run.value

    study = search(objective, experiment, n_trials=9, scheduler=ASHA())
    assert study.best_trial.intermediate_values == experiment.trial(0).history
    assert list(experiment.trial(0).history) == [1, 2, 3, 4]


def test_an_attempt_without_a_value_of_its_own_still_shows_samplers_the_last(experiment):
    def objective(trial, run):
        if run.resumed:
            raise optuna.TrialPruned
        return bowl(trial, run)

    study = search(objective, experiment, n_trials=1, scheduler=ASHA())
    value = experiment.trial(0).value
    assert [attempt.intermediate_values for attempt in study.trials] == [{1: value}]


def test_a_lost_study_is_filled_without_what_forks_inherited(experiment):
    options = {"n_trials": 2, "scheduler": PBT(1, "x")}
    search(bowl, experiment, **options)
    study = search(bowl, experiment, study=optuna.create_study(), **options)
    assert len(study.trials) == len(experiment.trials()) > 2
    for attempt in study.trials:
        trial = experiment.trial(attempt)
        after = trial.ancestry[0][1] if trial.ancestry and trial.status != "complete" else 0
        assert attempt.intermediate_values == {s: v for s, v in trial.history.items() if s > after}


def test_a_worker_keeps_one_value_of_a_finished_trial(experiment):
    search(bowl, experiment, n_trials=1)
    (index := Index(directory_of(experiment), TrialDir.current, lambda *_: None)).refresh()
    assert index.records["0"].progress.history == {9: experiment.trial(0).value}


@pytest.mark.parametrize("length", [0, 15, 16, 17, 100])
def test_a_series_reads_as_a_dict_and_shares_what_it_can(length):
    pool, values = SeriesPool(), {2 * step + 2: 1 / (step + 1) for step in range(length)}
    series = pool.series(values.items())
    assert series == values and len(series) == length and list(series) == list(values)
    assert list(reversed(series)) == list(reversed(values))
    for view in ("keys", "values", "items"):
        assert list(reversed(getattr(series, view)())) == list(reversed(getattr(values, view)()))
    assert series.copy() == values
    assert (series | {2: 0}, {2: 0} | series) == (values | {2: 0}, {2: 0} | values)
    assert not any(step in series for step in (0, 3, 1000, "2", None))
    parent, fork = (pool.series((s, float("nan")) for s in range(length)) for _ in range(2))
    assert all(math.isnan(value) for value in fork.values())
    assert sum(parent[step] is not fork[step] for step in range(length)) < 16


@pytest.mark.parametrize(
    "options",
    [
        {"n_trials": 2},
        {"n_trials": 4, "scheduler": ASHA()},
        {"n_trials": 2, "scheduler": PBT(3, "x")},
        {"n_trials": 2, "scheduler": trialstore.FreezeThaw()},
        {"step_budget": 15, "scheduler": ASHA()},
    ],
    ids=["plain", "ASHA", "PBT", "FreezeThaw", "steps"],
)
def test_workers_start_only_if_there_is_work(tmp_path, monkeypatch, options):
    experiment, started = experiment_at(tmp_path), []
    monkeypatch.setattr(executors.WorkerProcesses, "run", lambda *_: started.append(1) or True)
    search(bowl, experiment, n_jobs=2, **options)
    assert len(started) == 1
    best = search(bowl, experiment, **options).best_value
    assert search(bowl, experiment, n_jobs=2, **options).best_value == best
    assert len(started) == 1
    experiment.trial(0).enqueue()
    search(bowl, experiment, n_jobs=2, **options | {"step_budget": 1000})
    assert len(started) == 2
