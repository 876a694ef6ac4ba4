import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import trialstore
from tests.helpers.faults import calls_of
from tests.helpers.searching import experiment_at, search, statuses
from trialstore._gc.gauge import Gauge
from trialstore._handles.store import directory_of
from trialstore._search.plan.disk_budget import DiskBudget
from trialstore._search.workers import worker
from trialstore._search.workers.attempt import Attempt
from trialstore._store.claim import Claim
from trialstore._store.record import Cause, Outcome, Status
from trialstore._store.trial_dir import TrialDir

KIB = 1024


def weighty(trial, run, steps=1):
    x = trial.suggest_float("x", 0, 1)
    for step in run.steps(steps):
        run.state["weights"] = torch.full((50 * KIB,), x + step)
        run.report(x + 1 / step)
    return run.value


def test_a_budget_that_is_far_off_costs_each_trial_the_same(tmp_path, monkeypatch):
    looks, counts = calls_of(monkeypatch, "lstat", "stat", "listdir"), []
    callbacks = [lambda *_: counts.append(len(looks))]
    search(weighty, experiment_at(tmp_path), n_trials=40, max_bytes="1TB", callbacks=callbacks)
    assert counts[39] - counts[29] <= 1.1 * (counts[14] - counts[4])


def test_a_search_at_its_budget_looks_at_no_more_trials_late_than_early(tmp_path, monkeypatch):
    listed, counts = calls_of(monkeypatch, "listdir"), []
    callbacks = [lambda *_: counts.append(len(listed))]
    experiment = experiment_at(tmp_path)
    search(weighty, experiment, n_trials=60, max_bytes=2000 * KIB, callbacks=callbacks, seed=0)
    assert counts[59] - counts[49] <= 1.1 * (counts[24] - counts[14])
    assert 1000 * KIB < experiment.usage().disk_bytes <= 2000 * KIB


@pytest.mark.parametrize("change", ["copy", "delete", "add a file", "lose the log", "fork"])
def test_the_gauge_comes_level_after_a_change_by_hand(tmp_path, change):
    search(weighty, experiment := experiment_at(tmp_path), n_trials=4)
    gauge, path = Gauge(directory_of(experiment)), experiment.path
    assert gauge.read() == experiment.usage().disk_bytes
    if change == "copy":
        shutil.copytree(path / "1", path / "copy")
    elif change == "fork":
        experiment.trial(1).fork("fork")
    elif change == "add a file":
        (path / "2" / "notes").write_bytes(bytes(100 * KIB))
    else:
        shutil.rmtree(path / "3")
    if change == "lose the log":
        (path / ".trialstore" / "changes.log").unlink()
    assert [gauge.read() for _ in range(3)][-1] == experiment.usage().disk_bytes


def test_a_lone_worker_is_within_the_budget_at_every_step(store):
    experiment, sizes, budget = store.experiment("t", "e"), [], 1200 * KIB

    def objective(trial, run):
        usage = experiment.usage()
        own = usage.by_status["running"]
        sizes.append(usage.disk_bytes + usage.memory_bytes - own.disk_bytes - own.memory_bytes)
        return weighty(trial, run)

    search(objective, experiment, n_trials=9, max_bytes=budget)
    assert budget / 2 < max(sizes) <= budget


@pytest.mark.parametrize("company", ["a worker", "a call"])
def test_beside_others_a_trial_fits_the_moment_that_it_stops(tmp_path, monkeypatch, company):
    experiment = experiment_at(tmp_path)
    budget = 2000 * KIB
    release = Attempt.release
    sizes = []
    leases = []

    def objective(trial, run):
        if company == "a call":  # which begins while the trial runs, and has no trial yet
            leases.append(directory_of(experiment).leases.lease())
        return weighty(trial, run, 4)

    def measured(*given):
        release(*given)
        sizes.append(experiment.usage().disk_bytes)
        while leases:
            leases.pop().close()

    if company == "a worker":  # which has yet to start
        work = worker.Search.work
        monkeypatch.setattr(
            worker.Search, "work", lambda search, spec: work(search, replace(spec, is_alone=False))
        )
    monkeypatch.setattr(Attempt, "release", measured)
    options = {"n_trials": 15, "scheduler": trialstore.ASHA(), "max_bytes": budget, "seed": 0}
    study = search(objective, experiment, **options)
    assert budget / 2 < max(sizes) <= budget
    assert statuses(experiment)["pruned"] and experiment.best().value == study.best_value


@pytest.mark.parametrize(("limit", "kept"), [(1000, [2, 2, 1]), (400, [3, 3, 3])])
def test_room_is_made_for_all_who_are_stopping_unless_that_is_in_vain(tmp_path, limit, kept):
    search(weighty, experiment := experiment_at(tmp_path), n_trials=3)
    directory, counts = directory_of(experiment), []
    for trial, stops in (("a", True), ("b", False), ("c", True)):
        claim = Claim(TrialDir(directory, trial))
        (experiment.path / trial / "data").write_bytes(bytes(250 * KIB))
        if stops:
            DiskBudget(directory, limit * KIB).before_stop(claim)
        counts.append((claim, experiment.usage().checkpoints))
    for claim, _ in counts:
        claim.close()
    assert [count for _, count in counts] == kept


def two_claims(experiment):
    """A budget with room for either of two running trials, not both. The first is about to stop."""
    search(weighty, experiment, n_trials=3)
    directory, budget = directory_of(experiment), 1120 * KIB
    first, second = (Claim(TrialDir(directory, trial)) for trial in "ab")
    for claim in (first, second):
        (experiment.path / claim.trial.id / "data").write_bytes(bytes(250 * KIB))
    DiskBudget(directory, 2 * budget).before_stop(first)
    return budget, first, second


@pytest.mark.parametrize("look", ["has_note", "is_held"])
def test_a_trial_that_stops_during_a_reading_is_counted(tmp_path, monkeypatch, look):
    budget, first, second = two_claims(experiment := experiment_at(tmp_path))
    directory = directory_of(experiment)
    owner = type(directory if look == "has_note" else directory.leases)
    real, pending = getattr(owner, look), [first]

    def stopping_after(self, token, *rest):
        seen = real(self, token, *rest)
        if pending and token == first.lease.token:
            pending.pop().release(Outcome(Status.FAILED, Cause.ERROR, "it stops"))
        return seen

    monkeypatch.setattr(owner, look, stopping_after)
    DiskBudget(directory, budget).before_stop(second)
    used = experiment.usage().disk_bytes
    second.close()
    assert not pending and used <= budget


def test_a_stopped_trial_whose_lease_is_half_deleted_is_counted(tmp_path, monkeypatch):
    budget, first, second = two_claims(experiment := experiment_at(tmp_path))
    directory = directory_of(experiment)
    monkeypatch.setattr(first, "close", Path(first.lease.path, "stopping").unlink)
    first.release(Outcome(Status.FAILED, Cause.ERROR, "it stops"))
    DiskBudget(directory, budget).before_stop(second)
    used = experiment.usage().disk_bytes
    first.lease.close()
    second.close()
    assert used <= budget
