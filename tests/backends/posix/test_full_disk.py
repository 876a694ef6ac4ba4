"""A disk that is really full, or mounted read-only. Both need root."""

import errno
import os
from contextlib import contextmanager, suppress

import pytest
import torch
from optuna.trial import TrialState

import trialstore
from tests.helpers.backbone import FrozenBackbone
from tests.helpers.searching import assert_agree, search
from tests.helpers.stocked import FROZEN_BYTES, Model, cli_json, contents, train
from tests.torture import mounting

PAGE = os.sysconf("SC_PAGE_SIZE")


@pytest.fixture
def disk(tmp_path):
    if not mounting.can_mount("tmpfs"):
        pytest.skip("needs root")
    with mounting.tmpfs(tmp_path / "disk", "4m") as point:
        yield point


def fill(disk, room=0):
    with open(disk / "ballast", "ab", buffering=0) as file:
        with suppress(OSError):
            while True:
                file.write(bytes(1 << 20))
        file.truncate(max(0, file.tell() - room))


def free(disk):
    (disk / "ballast").unlink()


@contextmanager
def failing(code, folder):
    """The error names a lasting place in `folder`, and nothing half-written stays."""
    with pytest.raises(OSError) as raised:
        yield
    assert raised.value.errno == code
    assert raised.value.filename.startswith(str(folder))
    assert not raised.value.filename.endswith(".tmp")
    assert [*folder.rglob("*.tmp"), *folder.rglob("leases/*")] == []


@pytest.mark.parametrize("room", [0, 100_000])
def test_a_save_keeps_the_old_state(disk, room):
    storage, large = trialstore.FileStateStorage(disk / "states"), {"w": torch.ones(100_000)}
    storage.save("a", {"w": 1})
    storage.meta.save({"n": 1})
    fill(disk, room)
    for write in (
        lambda: storage.save("a", large),
        lambda: storage.save_async("a", large).result(),
        lambda: storage.meta.save({"n": "x" * 400_000}),
        lambda: trialstore.save(large, disk / "states" / "a.state"),
    ):
        with failing(errno.ENOSPC, disk / "states"):
            write()
    assert sorted(os.listdir(disk / "states")) == ["a.state", "meta.json"]
    assert (storage.load("a"), storage.meta.load()) == ({"w": 1}, {"n": 1})
    free(disk)
    assert storage.save("a", large)


@pytest.mark.parametrize("locks", ["native", "soft"])
@pytest.mark.parametrize("background", [False, True])
def test_a_run_is_interrupted_and_goes_on_from_its_last_checkpoint(disk, locks, background):
    store = trialstore.Store(disk / "root", locks=locks)
    trial = store.experiment("task", "exp", background=background).trial(0)
    train(trial, [3, 2], "paused", frozen=True)
    with failing(errno.ENOSPC, trial.path), trial.run() as run:
        run.track(model=(model := Model(frozen=True)))
        for step in run.steps(3):
            fill(disk)
            model.advance(step)
    assert (trial.status, trial.step) == ("interrupted", 2)
    assert trial.load()["model"]["weights"].eq(2).all()
    assert store.gc().removed == []
    free(disk)
    assert train(trial, [3, 2, 1], frozen=True).history == {1: 3, 2: 2, 3: 1}


def go_on_after_failure(root, **options):
    experiment = trialstore.Store(root).experiment("task", "exp")
    assert cli_json("verify", root)["ok"]
    study = search(FrozenBackbone(), experiment, **options)
    assert_agree(experiment, study)
    trials = experiment.trials()
    assert len(trials) == options["n_trials"]
    assert {trial.status for trial in trials} <= {"complete", "paused"}
    assert experiment.best().load()["model"]["weights"].eq(3).all()


@pytest.mark.parametrize("locks", ["native", "soft"])
@pytest.mark.parametrize("room", [0, PAGE, 3 * PAGE, 12 * PAGE, FROZEN_BYTES + 14 * PAGE])
def test_a_search_raises_whatever_it_catches_and_goes_on_with_space_freed(disk, locks, room):
    experiment = trialstore.Store(disk / "root", locks=locks).experiment("task", "exp")
    options = {"n_trials": 3, "scheduler": trialstore.ASHA(), "catch": Exception, "max_retries": 0}
    trialstore.open_study(experiment)
    fill(disk, room)
    for _ in range(2):
        with failing(errno.ENOSPC, experiment.path):
            search(FrozenBackbone(), experiment, **options)
    assert not trialstore.open_study(experiment).get_trials(states=[TrialState.COMPLETE])
    free(disk)
    go_on_after_failure(disk / "root", **options)


def test_collection_makes_room_for_a_search_that_filled_the_disk(disk):
    store = trialstore.Store(disk / "root")
    train(store.experiment("task", "old", keep_last=9).trial(0), range(9))
    objective = FrozenBackbone(lambda *at: at == ("1", 2) and fill(disk))
    with failing(errno.ENOSPC, disk / "root"):
        search(objective, store.experiment("task", "exp"), n_trials=2)
    assert store.gc(ttl=0).freed_bytes > 0
    go_on_after_failure(disk / "root", n_trials=2)


@pytest.mark.parametrize("locks", ["native", "soft"])
def test_a_read_only_mount_can_be_read_and_names_what_it_cannot_write(disk, locks):
    root = disk / "root"
    search(
        FrozenBackbone(), trialstore.Store(root, locks=locks).experiment("task", "exp"), n_trials=1
    )
    mounting.command("mount", "-o", "remount,ro", disk)
    before, store = contents(root), trialstore.Store(root)
    experiment = store.experiment("task", "exp")
    best = experiment.best()
    assert trialstore.open_study(experiment).best_value == best.value
    assert best.load()["model"]["weights"].eq(3).all() and cli_json("verify", root)["ok"]
    assert store.usage().disk_bytes > store.gc(ttl=0, dry_run=True).freed_bytes > 0
    for write in (
        lambda: search(FrozenBackbone(), experiment, n_trials=2),
        lambda: train(best.trial, [1]),
        lambda: best.trial.storage.save("a", 1),
        lambda: best.trial.storage.meta.save({"a": 1}),
        lambda: best.trial.fork("b"),
        best.pin,
        lambda: store.gc(ttl=0),
        lambda: store.experiment("task", "new"),
    ):
        with failing(errno.EROFS, root):
            write()
    assert contents(root) == before
    mounting.command("mount", "-o", "remount,rw", disk)
    go_on_after_failure(root, n_trials=2)
