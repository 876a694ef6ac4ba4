import os
from types import SimpleNamespace

import pytest

import trialstore
from tests.helpers.stocked import FROZEN_BYTES, Model, contents, du, interrupt, strand, train


def test_usage_agrees_with_du_at_every_level(tmp_path):
    store = trialstore.Store(tmp_path)
    experiment = store.experiment("task", "exp")
    train(experiment.trial("a"), [3, 2], "paused", frozen=True).fork("b")
    train(experiment.trial("c"), [5], "failed").storage.write("log", "text")
    train(store.experiment("other", "exp").trial("a"), [1], frozen=True)
    interrupt(tmp_path, "d")
    strand(experiment.path / "a")
    for folder in (tmp_path, experiment.path, experiment.path / "a" / "step-000002.shared"):
        (folder / "notes").mkdir()
        (folder / "notes" / "todo.txt").write_text("x" * 10_000)
    (tmp_path / "task" / "latest").symlink_to("exp")
    (tmp_path / "other" / "peer").symlink_to("../task/exp")
    (tmp_path / "loop").symlink_to("loop")
    (experiment.path / "best").symlink_to("a")
    before = contents(tmp_path)

    usage = store.usage()
    assert (usage.disk_bytes, usage.trials, usage.memory_bytes) == (du(tmp_path), 5, 0)
    assert list(usage.breakdown) == ["other", "task"]
    task = usage.breakdown["task"]
    assert task.disk_bytes == du(tmp_path / "task")
    assert task.breakdown == {"exp": experiment.usage()}
    assert experiment.usage().disk_bytes == du(experiment.path)
    by_trial = {name: part.disk_bytes for name, part in task.breakdown["exp"].breakdown.items()}
    assert by_trial == {name: du(experiment.path / name) for name in "abcd"}
    assert contents(tmp_path) == before


def test_a_shared_tensor_counts_once_on_disk_and_each_time_logically(tmp_path):
    experiment = trialstore.Store(tmp_path).experiment("task", "exp")
    for name in "abc":
        train(experiment.trial(name), [2, 1], frozen=True)
    usage = experiment.usage()
    assert (usage.logical_bytes - usage.disk_bytes) // FROZEN_BYTES == 5


def test_usage_is_given_by_status_and_prints_as_a_table(store):
    experiment = store.experiment("task", "exp")
    train(experiment.trial("a"), [3, 2], "paused")
    train(experiment.trial("b"), [3], "paused")
    train(experiment.trial("c"), [1])
    usage = store.usage()
    counts = {status: (part.trials, part.checkpoints) for status, part in usage.by_status.items()}
    assert counts == {"paused": (2, 3), "complete": (1, 1)}
    rows = [line.split()[:4] for line in str(usage).splitlines()]
    assert [row[0] for row in rows[1:]] == ["task", "task/exp", "all", "all", "total"]
    assert rows[3] == ["all", "paused", "2", "3"]


def test_a_notebook_shows_the_tables(store):
    train(store.experiment("task", "exp").trial("a"), [3, 2])
    for result in store.usage(), store.gc(ttl=0):
        shown = []
        result._repr_pretty_(SimpleNamespace(text=shown.append), False)
        assert shown == [str(result)]


def test_reclaimable_bytes_are_what_collecting_everything_frees(store):
    experiment = store.experiment("task", "exp")
    train(experiment.trial("a"), [3, 2, 1], frozen=True).fork("b", 2)
    train(experiment.trial("c"), [5, 4], "failed")
    reclaimable = store.usage().reclaimable_bytes
    assert store.gc(ttl=0).freed_bytes == reclaimable > 0
    assert store.usage().reclaimable_bytes == 0


def test_litter_is_what_dead_writers_left(tmp_path):
    store = trialstore.Store(tmp_path)
    trial = train(store.experiment("task", "exp").trial("a"), [1])
    assert store.usage().litter_bytes == 0
    stranded = strand(tmp_path, trial.path)
    assert store.usage().litter_bytes == sum(map(du, stranded)) > 0


@pytest.mark.parametrize("format", ["dict", "bytes"])
def test_a_store_in_memory_reports_the_bytes_that_it_holds(format):
    store = trialstore.Store.in_memory(format)
    trial = train(store.experiment("task", "exp").trial("a"), [2, 1], frozen=True)
    usage = store.usage()
    assert usage.disk_bytes == 0
    assert 2 * FROZEN_BYTES < usage.memory_bytes < 2.5 * FROZEN_BYTES
    trial.fork("b")
    assert store.usage().memory_bytes - usage.memory_bytes < 1000


def test_background_buffers_count_as_memory(tmp_path):
    store = trialstore.Store(tmp_path)
    experiment = store.experiment("task", "exp", background=True)
    with experiment.trial("a").run() as run:
        run.track(model=Model(frozen=True))
        for _ in run.steps(2):
            run.report(1)
        assert store.usage().memory_bytes == experiment.usage().memory_bytes > FROZEN_BYTES
        assert store.experiment("task", "idle").usage().memory_bytes == 0


def test_an_experiment_in_the_making_hides_no_other(tmp_path):
    store = trialstore.Store(tmp_path)
    train(store.experiment("task", "exp").trial("a"), [1])
    (store.experiment("task", "half").path / ".trialstore" / "experiment.json").unlink()
    assert store.usage().trials == 1


def test_an_experiment_linked_in_from_another_disk_is_counted(tmp_path):
    store = trialstore.Store(tmp_path / "root")
    path = train(store.experiment("task", "exp").trial("a"), [1]).path.parent
    path.rename(tmp_path / "elsewhere")
    path.symlink_to(tmp_path / "elsewhere")
    assert store.usage().trials == 1


def test_a_folder_that_cannot_be_read_is_passed_over(tmp_path, monkeypatch):
    store = trialstore.Store(tmp_path)
    experiment = store.experiment("task", "exp")
    train(experiment.trial("a"), [1])
    for folder in (tmp_path, tmp_path / "task", experiment.path):
        (folder / "lost+found").mkdir()
    listdir = os.listdir

    def refusing(path):
        if "lost+found" in path:
            raise PermissionError(13, "Permission denied", path)
        return listdir(path)

    monkeypatch.setattr(os, "listdir", refusing)
    assert store.usage().disk_bytes == du(tmp_path)
