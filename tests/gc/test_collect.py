import errno
import os
import time
from dataclasses import replace
from datetime import timedelta

import pytest

import trialstore
from tests.helpers import crowd
from tests.helpers.stocked import (
    FROZEN_BYTES,
    Model,
    contents,
    du,
    interrupt,
    kept,
    strand,
    train,
)
from trialstore._gc import collect, scan
from trialstore._gc.policy import Policy


@pytest.fixture
def experiment(store):
    return store.experiment("task", "exp")


@pytest.fixture
def on_disk(tmp_path):
    return trialstore.Store(tmp_path).experiment("task", "exp")


def fill(experiment):
    train(experiment.trial("best"), [2, 1])
    train(experiment.trial("good"), [4, 3])
    train(experiment.trial("poor"), [9, 8])
    train(experiment.trial("pruned"), [2], "pruned")
    train(experiment.trial("hopeful"), [5], "paused")
    train(experiment.trial("hopeless"), [float("nan")], "paused")


def held(target):
    usage = target.usage()
    return usage.disk_bytes or usage.memory_bytes


def names(entries):
    return ["/".join(entry.path.split("/")[-2:]).replace("step-00000", "") for entry in entries]


def test_without_a_limit_no_checkpoint_goes(store, experiment):
    fill(experiment)
    before = kept(experiment)
    assert store.gc(include_paused=True).freed_bytes == 0
    assert kept(experiment) == before


def test_a_ttl_goes_by_the_recorded_time_of_each_save(experiment, monkeypatch):
    old = train(experiment.trial("old"), [5, 4])
    an_hour_on = time.time() + 3600
    young = train(experiment.trial("young"), [3, 2])
    train(old.fork("fork", 1), [5])
    for path in young.path.iterdir() if young.path else ():
        os.utime(path, (0, 0))
    monkeypatch.setattr(time, "time", lambda: an_hour_on)
    assert experiment.gc(ttl="3h").removed == []
    assert names(experiment.gc(ttl=timedelta(hours=1)).removed) == ["old/1.state", "old/2.state"]
    assert kept(experiment) == {"fork": [1], "old": [], "young": [1, 2]}


def test_a_budget_takes_the_least_valuable_first_and_no_more_than_it_must(experiment):
    fill(experiment)
    order = []
    while removed := experiment.gc(max_bytes=held(experiment) - 1, include_paused=True).removed:
        order.append(names(removed))
    assert order == [
        *(["poor/1.state"], ["good/1.state"], ["best/1.state"]),  # superseded
        ["pruned/1.state"],
        *(["poor/2.state"], ["good/2.state"]),
        *(["hopeless/1.state"], ["hopeful/1.state"]),  # resume points
    ]


def test_litter_goes_before_any_checkpoint(on_disk):
    stranded = strand(train(on_disk.trial("a"), [2, 1]).path)
    report = on_disk.gc(max_bytes=held(on_disk) - 1)
    assert [entry.path for entry in report.removed] == list(map(str, stranded))
    assert report.remaining_bytes == du(on_disk.path)


@pytest.mark.parametrize("limit", [{"ttl": 0}, {"max_bytes": 0}])
def test_running_pinned_best_and_named_states_always_stay(store, limit):
    experiment = store.experiment("task", "exp", direction="maximize")
    train(experiment.trial("best"), [9, 1, 2])
    train(experiment.trial("pinned"), [1, 2]).checkpoints()[0].pin()
    failed = train(experiment.trial("failed"), [1], "failed")
    failed.storage.save("mine", [1])
    train(store.experiment("task", "another").trial("best"), [0.5])
    with experiment.trial("running").run() as run:
        run.track(model=Model())
        for _ in run.steps(2):
            run.report(0)
        report = store.gc(include_paused=True, **limit)
    assert kept(experiment) == {"best": [1], "failed": [], "pinned": [1], "running": [1, 2]}
    assert kept(store.experiment("task", "another")) == {"best": [1]}
    assert failed.storage.names() == ["mine"]
    assert dict(zip(names(report.kept), (entry.reason for entry in report.kept), strict=True)) == {
        "best/1.state": "the experiment's best",
        "failed/mine.state": "saved by name",
        "pinned/1.state": "pinned",
        "running/1.state": "its trial is running",
        "running/2.state": "its trial is running",
    }


def test_resume_points_are_spared_and_the_report_says_what_they_hold(experiment):
    fill(experiment)
    report = experiment.gc(max_bytes=0)
    assert not report.budget_met
    assert "cannot be met" in str(report) and "include_paused" in str(report)
    assert train(experiment.trial("hopeful").fork("on"), [5, 6]).step == 2
    experiment.gc(ttl=0)
    assert experiment.gc(ttl=0, include_paused=True).freed_bytes == report.paused_bytes > 0


def test_a_trial_that_loses_its_resume_point_is_pruned_and_keeps_its_history(experiment):
    train(experiment.trial("best"), [1])
    parent = train(experiment.trial("parent"), [5], "paused")
    trial = train(parent.fork("a", params={"lr": 0.1}), [5, 4], "paused")
    parent.delete()
    reasons = [entry.reason for entry in experiment.gc(ttl=0, include_paused=True).removed]
    assert reasons == ["older than the ttl", "older than the ttl, and a resume point"]
    assert (trial.status, trial.checkpoints()) == ("pruned", [])
    assert trial.reason == "collection took its resume point: older than the ttl"
    assert (trial.params, trial.history) == ({"lr": 0.1}, {1: 5, 2: 4})


def test_a_killed_trial_keeps_its_resume_point_and_loses_its_lease(tmp_path, on_disk):
    train(on_disk.trial("best"), [1])
    interrupt(tmp_path, "killed")
    report = on_disk.gc(ttl=0)
    assert [entry.reason for entry in report.removed] == ["litter", "older than the ttl"]
    assert on_disk.trial("killed").status == "interrupted"
    assert train(on_disk.trial("killed"), [0, 0, 7], frozen=True).history == {1: 99, 2: 98, 3: 7}


@pytest.mark.parametrize("share", [0, 0.7])
def test_a_dry_run_changes_nothing_and_reports_what_a_real_run_does(tmp_path, store, share):
    experiment = store.experiment("task", "exp")
    fill(experiment)
    train(experiment.trial("frozen"), [7, 6], "failed", frozen=True).fork("fork")
    if store.root:
        interrupt(store.root, "killed")
        strand(store.root, experiment.path / "good")
    limits = {"max_bytes": held(store) * share, "include_paused": True}
    before = contents(tmp_path), store.usage()
    dry = store.gc(dry_run=True, **limits)
    assert (contents(tmp_path), store.usage()) == before
    assert dry.removed and replace(dry, dry_run=False) == store.gc(**limits)
    if store.root:
        assert dry.remaining_bytes == du(store.root) == before[1].disk_bytes - dry.freed_bytes


def test_a_shared_file_goes_with_its_last_checkpoint(on_disk):
    train(on_disk.trial("best"), [1])
    train(on_disk.trial("a"), [3, 2], frozen=True)
    paused = train(on_disk.trial("b"), [3], "paused", frozen=True)
    assert on_disk.gc(ttl=0).freed_bytes < FROZEN_BYTES
    assert paused.load()["model"]["backbone"][-1] == FROZEN_BYTES // 4 - 1
    before = du(on_disk.path)
    freed = on_disk.gc(ttl=0, include_paused=True).freed_bytes
    assert freed == before - du(on_disk.path) > FROZEN_BYTES
    assert list(on_disk.path.rglob("*.safetensors")) == []


def test_a_budget_spares_a_checkpoint_whose_fork_stays(experiment):
    train(experiment.trial("best"), [1])
    train(experiment.trial("parent"), [9]).fork("fork")
    train(experiment.trial("other"), [5])
    report = experiment.gc(max_bytes=held(experiment) - 1, include_paused=True)
    assert names(report.removed) == ["other/1.state"]


def test_a_staging_file_goes_only_once_its_writer_is_dead(tmp_path, on_disk, monkeypatch):
    trial = train(on_disk.trial("a"), [1])
    folders = [tmp_path, tmp_path / "task", on_disk.path, on_disk.path / ".trialstore", trial.path]
    folders += [on_disk.path / "never-saved", trial.path / "samples"]
    publish = os.replace

    def collect_and_publish(source, target):
        monkeypatch.setattr(os, "replace", publish)
        (live,) = trial.path.glob("*.tmp")
        os.utime(live, (0, 0))
        stranded = set(strand(*folders)) - {live}
        removed = trialstore.Store(tmp_path).gc(ttl=0).removed
        assert {entry.path for entry in removed} == set(map(str, stranded))
        assert len(stranded) == len(folders) and list(tmp_path.rglob("*.tmp")) == [live]
        publish(source, target)

    monkeypatch.setattr(os, "replace", collect_and_publish)
    trialstore.safe_write(trial.path / "live.state", b"alive")
    assert os.replace is publish  # so the collection has run
    assert trial.storage.read("live") == "alive"


def test_stray_files_are_never_deleted_nor_counted_as_freed(tmp_path, on_disk):
    train(on_disk.trial("best"), [1])
    trial = train(on_disk.trial("a"), [3, 2], frozen=True)
    (trial.path / "step-000009.state").mkdir()
    (trial.path / "exception.state").mkdir()
    folders = [path for path in [tmp_path, *tmp_path.rglob("*")] if path.is_dir()]
    junk = (".DS_Store", ".nfs0001", "notes.txt", "model.tmp", ".trialstore-x.tmp", "a.revoked")
    strays = [folder / name for folder in folders for name in junk]
    strays.append(trial.path / "step-000007.shared")
    for path in strays:
        path.write_text("mine")
    store, before = trialstore.Store(tmp_path), du(tmp_path)
    assert store.gc(ttl=0).freed_bytes == before - du(tmp_path) > FROZEN_BYTES
    assert [path for path in strays if not path.exists()] == []
    assert store.gc(ttl=0).removed == []


def test_links_whose_checkpoint_is_gone_are_litter(on_disk):
    trial = train(on_disk.trial("a"), [1], frozen=True)
    trial.checkpoints()[0].path.unlink()
    before = du(on_disk.path)
    assert on_disk.gc().freed_bytes == before - du(on_disk.path) > FROZEN_BYTES


def test_no_checkpoint_goes_while_the_direction_is_unknown(tmp_path, on_disk):
    train(on_disk.trial("a"), [1, 2])
    store = trialstore.Store(tmp_path)
    train(store.experiment("task", "sound").trial("a"), [1, 2])
    (on_disk.path / ".trialstore" / "experiment.json").write_text("{")
    with pytest.warns(trialstore.TrialStoreWarning, match="experiment.json is damaged"):
        report = store.gc(ttl=0)
    assert [entry.path for entry in report.removed] == [
        f"{tmp_path}/task/sound/a/step-000002.state"
    ]


def test_what_changed_since_the_choice_is_looked_at_again(experiment):
    train(experiment.trial("best"), [1])
    for name in ("pinned", "resumed", "running", "taken"):
        train(experiment.trial(name), [5], "paused")
    stock = scan.scan_experiment(experiment._dir)
    experiment.trial("pinned").checkpoints()[0].pin()
    train(experiment.trial("resumed"), [5, 0], "paused")
    experiment.trial("taken").storage.remove("step-000001")
    with experiment.trial("running").run():
        report = collect.collect([stock], [], Policy(ttl=0, include_paused=True))
    assert report.removed == []
    assert names(report.kept) == [f"{n}/1.state" for n in ("best", "pinned", "resumed", "running")]
    assert kept(experiment)["resumed"] == [1, 2]


def test_collection_makes_room_on_a_full_disk(on_disk, monkeypatch):
    train(on_disk.trial("best"), [1])
    trial = train(on_disk.trial("a"), [5], "paused")
    path, pwrite = trial.checkpoints()[0].path, os.pwrite

    def full_until_freed(*arguments):
        if path.exists():
            raise OSError(errno.ENOSPC, "No space left on device")
        return pwrite(*arguments)

    monkeypatch.setattr(os, "pwrite", full_until_freed)
    assert on_disk.gc(max_bytes=0, include_paused=True).freed_bytes > 0
    assert trial.status == "pruned"


def test_a_bad_limit_deletes_nothing(experiment):
    train(experiment.trial("a"), [2, 1])
    with pytest.raises(trialstore.MisuseError):
        experiment.gc(ttl=0, max_bytes="20Gb")
    assert kept(experiment) == {"a": [1, 2]}


@pytest.mark.parametrize("locks", ["native", "soft"])
def test_collectors_harm_no_worker_that_saves_loads_and_forks(tmp_path, locks):
    trialstore.Store(tmp_path, locks=locks)
    counts = crowd.collect_beside_workers(tmp_path, rounds=3)
    assert counts["saves"] == 4 * 3 * 7
    assert counts["deleted"] > 0 and counts["resumed afterwards"] > 0


@pytest.mark.parametrize("limit", [{"ttl": 0}, {"max_bytes": 0}])
@pytest.mark.filterwarnings("ignore:.*by hand has lost its record")
def test_the_users_files_stay_although_they_are_named_as_ours(on_disk, limit):
    folder = train(on_disk.trial("a"), [1, 3, 2]).path
    (on_disk.path / "by hand").mkdir()
    texts = [folder / "step-000002.state", folder / "step-000007.state.damaged"]
    texts.append(on_disk.path / "by hand/step-000001.state")
    for path in texts:
        path.write_text("another program's")
    trialstore.save({"mine": 1}, folder / "step-000009.state")
    planned = on_disk.gc(**limit, dry_run=True).removed
    assert on_disk.gc(**limit).removed == planned
    assert [entry.path for entry in planned] == [str(folder / "step-000003.state")]
    assert [path.read_text() for path in texts] == ["another program's"] * 3
    assert trialstore.load(folder / "step-000009.state") == {"mine": 1}
