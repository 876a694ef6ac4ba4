"""Permissions: the umask, two users of one group, and a user who may only read."""

import errno
import os
import signal
import stat
import tempfile
from pathlib import Path

import pytest

import trialstore
from tests.helpers.backbone import FrozenBackbone
from tests.helpers.processes import call
from tests.helpers.searching import assert_agree, search
from tests.helpers.stocked import cli_json, contents, train

ANN, BOB, GROUP = 61001, 61002, 61000
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")


def experiment_at(root, **options):
    return trialstore.Store(root, **options).experiment("task", "exp")


def use_every_kind_of_file(root, locks):
    experiment = experiment_at(root, locks=locks)
    search(FrozenBackbone(), experiment, n_trials=1)
    experiment.best().pin()
    train(experiment.best().trial.fork("fork"), [4, 3, 2, 1], "failed", frozen=True)
    experiment.trial("fork").storage.save("notes", 1)


@pytest.mark.parametrize(("umask", "locks"), [(0o002, "native"), (0o002, "soft"), (0o077, "soft")])
def test_every_file_and_folder_follows_the_umask(tmp_path, umask, locks):
    old = os.umask(umask)
    try:
        use_every_kind_of_file(tmp_path / "root", locks)
    finally:
        os.umask(old)
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in tmp_path.rglob("*")}
    assert modes == {(True, 0o777 & ~umask), (False, 0o666 & ~umask)}


@pytest.fixture
def root():
    """Not under tmp_path, which only its owner may enter."""
    with tempfile.TemporaryDirectory() as name:
        os.chown(name, 0, GROUP)
        os.chmod(name, 0o2775)
        (Path(name) / "lost+found").mkdir(mode=0o700)
        yield Path(name)


def _as(user, groups, function, *args):
    # Another user may have no right to read Python itself, so everything is imported first.
    with tempfile.TemporaryDirectory() as name:
        use_every_kind_of_file(name, "soft")
        cli_json("verify", name)
    os.umask(0o002)
    os.setgroups(groups)
    os.setgid(user)
    os.setuid(user)
    function(*args)


def _die_in_the_second_trial(root, locks):
    def die(*at):
        if at == ("1", 3):
            with experiment.trial(1).storage.meta.edit():
                os.kill(os.getpid(), signal.SIGKILL)

    search(FrozenBackbone(die), experiment := experiment_at(root, locks=locks), n_trials=3)


def _take_over(root):
    store, trained = trialstore.Store(root), []
    (experiment,) = store.experiments()
    search(FrozenBackbone(lambda *at: trained.append(at)), experiment, n_trials=3)
    assert trained == [("1", 3), ("2", 1), ("2", 2), ("2", 3)]
    experiment.trial(0).fork("fork").checkpoints()[0].pin()
    assert store.gc(ttl=0).freed_bytes > 0


@needs_root
@pytest.mark.parametrize("locks", ["native", "soft"])
def test_a_user_takes_over_the_search_of_another_in_the_group(root, locks):
    assert call(_as, ANN, [GROUP], _die_in_the_second_trial, root, locks) == -signal.SIGKILL
    assert call(_as, BOB, [GROUP], _take_over, root) == 0
    experiment = experiment_at(root)
    assert_agree(experiment, trialstore.open_study(experiment))
    assert len({path.stat().st_ino for path in root.rglob("*.safetensors")}) == 1
    assert [*root.rglob("leases/*")] == []


def _read(root):
    store = trialstore.Store(root)
    (experiment,) = store.experiments()
    with pytest.warns(trialstore.TrialStoreWarning, match="rebuilt"):
        assert [trial.step for trial in experiment.trials()] == [3, 4]
        assert store.usage().disk_bytes > 0
    trial = experiment.trial(0)
    assert trialstore.open_study(experiment).best_value == trial.value
    assert trial.load()["model"]["weights"].eq(3).all()
    for write in (
        lambda: search(FrozenBackbone(), experiment, n_trials=2),
        lambda: train(trial, [1]),
        lambda: trial.storage.save("a", 1),
        lambda: trial.storage.meta.save({"a": 1}),
        lambda: trial.fork("b"),
        trial.checkpoints()[0].pin,
    ):
        with pytest.raises(PermissionError) as raised:
            write()
        assert raised.value.errno == errno.EACCES and raised.value.filename.startswith(str(root))


@needs_root
@pytest.mark.parametrize("locks", ["native", "soft"])
def test_a_user_outside_the_group_reads_everything_and_changes_nothing(root, locks):
    old = os.umask(0o002)
    try:
        use_every_kind_of_file(root, locks)
    finally:
        os.umask(old)
    (root / "task/exp/fork/meta.json").write_text("{")
    before = contents(root)
    assert call(_as, BOB, [], _read, root) == 0
    assert contents(root) == before
