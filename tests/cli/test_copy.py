import itertools
import os
import shutil
import signal
from pathlib import Path

import optuna
import pytest
import torch

import trialstore
from tests.helpers import buckets, processes
from tests.helpers.stocked import FROZEN_BYTES, Model, cli, contents, flip, interrupt, train
from trialstore._backends import addresses


def objective(trial, run):
    x, model = trial.suggest_float("x", 0, 1), Model(frozen=True)
    run.track(model=model)
    for step in run.steps(3):
        model.advance(step)
        run.report(x / step)
    return run.value


def search(experiment, n_trials):
    trialstore.optimize(objective, experiment, n_trials=n_trials, scheduler=trialstore.ASHA())


def opened(root, name="exp"):
    return trialstore.Store(root).experiment("task", name)


@pytest.fixture(scope="module")
def stocked(tmp_path_factory):
    root = tmp_path_factory.mktemp("copy") / "root"
    search(experiment := opened(root), 5)
    experiment.trial(4).delete()
    long = train(experiment.trial("long"), list(range(60)), "paused", frozen=True)
    long.checkpoints()[0].pin()
    long.fork("fork")
    long.storage.save("own", {"w": torch.ones(3)})
    long.storage.meta.save({"note": "é"})
    (long.path / "logs/a/b").mkdir(parents=True)
    (long.path / "logs/a/b/events.txt").write_text("logged")
    interrupt(root, "killed")
    train(opened(root, "other").trial(0), [1], "failed")
    for folder in (root, root / "task", experiment.path):
        (folder / "notes.txt").write_text(folder.name)
    return root


@pytest.fixture
def source(stocked, tmp_path):
    """With its hard links."""
    assert os.spawnlp(os.P_WAIT, "cp", "cp", "-a", stocked, tmp_path / "source") == 0
    return tmp_path / "source"


@pytest.fixture(params=["folder", "bucket"])
def target(request, tmp_path):
    return buckets.new_address() if request.param == "bucket" else str(tmp_path / "target")


def facts(trial):
    checkpoints = [
        (c.step, c.pinned, {key: tensor.sum().item() for key, tensor in c.load()["model"].items()})
        for c in trial.checkpoints()
    ]
    return trial.status, trial.params, trial.history, trial.value, checkpoints


def all_facts(root):
    return {
        (experiment.task, experiment.name, experiment.direction, trial.id): facts(trial)
        for experiment in trialstore.Store(root).experiments()
        for trial in experiment.trials()
    }


def files(root):
    """All but the bookkeeping."""
    paths = (path.relative_to(root) for path in Path(root).rglob("*") if path.is_file())
    return {p: (root / p).read_bytes() for p in paths if ".trialstore" not in str(p)}


def backbones(root):
    if str(root).startswith("s3:"):
        return sum(
            FROZEN_BYTES < size < FROZEN_BYTES + 999 for size in buckets.objects(root).values()
        )
    return len({path.stat().st_ino for path in Path(root).rglob("*.safetensors")})


def test_a_root_goes_there_and_back_whole_and_its_search_goes_on(source, target, tmp_path):
    before = contents(source)
    assert "Copied 8 trials" in cli("copy", source, target).out
    assert contents(source) == before
    cli("copy", target, back := tmp_path / "back")
    assert files(back) == files(source)
    assert all_facts(target) == all_facts(source)
    cli("verify", target)
    inodes = {(back / f"task/exp/{t}/step-000060.state").stat().st_ino for t in ("long", "fork")}
    assert (backbones(target), backbones(back), len(inodes)) == (1, 1, 1)
    for root in (target, back):
        search(experiment := opened(root), 6)
        assert {trial.id for trial in experiment.trials()} >= {"0", "3", "long"}
        assert len([trial for trial in experiment.trials() if trial.id.isdigit()]) == 5
        assert train(experiment.trial("killed"), [1, 2, 3], frozen=True).step == 3
        assert backbones(root) == 1
        study = trialstore.open_study(experiment)
        still_open = study.get_trials(states=[optuna.trial.TrialState.RUNNING])
        assert all(row.user_attrs["trialstore_status"] == "paused" for row in still_open)


@pytest.mark.parametrize(
    ("what", "to", "lands", "has_root"),
    [
        ("task/exp", "", "task/exp", False),
        ("task/exp", "/task/exp", "task/exp", False),
        ("task/exp", "/task/renamed", "task/renamed", False),
        ("task/exp", "/new/name", "new/name", True),
        ("task/exp", "/new", "new/exp", True),
        ("task", "", "task/exp", True),
        ("task/exp/long", "", "task/exp", False),
        ("task/exp/long", "/task/exp/long", "task/exp", False),
        ("task/exp/long", "/new/name", "new/name", True),
    ],
)
def test_the_target_names_the_copy_or_a_folder_above_it(
    source, tmp_path, what, to, lands, has_root
):
    root = tmp_path / "target"
    if has_root:
        trialstore.Store(root)
    cli("copy", source / what, f"{root}{to}")
    assert (root / ".trialstore.json").exists()
    assert files(root / lands / "long") == files(source / "task/exp/long")


def test_a_trial_joins_another_search_and_shares_its_backbone(source, target):
    search(experiment := opened(target), 2)
    cli("copy", source / "task/exp/0", f"{target}/task/exp/guest")
    assert facts(experiment.trial("guest")) == facts(opened(source).trial(0))
    search(experiment, 4)
    assert len(experiment.trials()) == 4
    assert backbones(target) == 1
    cli("verify", target)


def test_a_second_copy_finds_it_there_and_anything_else_is_refused(source, target):
    cli("copy", source / "task/other", target)
    assert "was there already" in cli("copy", source / "task/other", target).out
    train(opened(target, "other").trial(0), [1, 2])
    before = all_facts(target)
    assert "other/0 exists, and is not a copy" in cli("copy", source, target, code=2).err
    error = cli("copy", source / "task/exp", f"{target}/task/other", code=2).err
    assert "task/other exists, and is not a copy" in error
    assert all_facts(target) == before


def test_what_makes_no_sense_is_refused(source, tmp_path):
    (file := tmp_path / "file").write_text("mine")
    trialstore.Store(other := tmp_path / "other").experiment("task", "exp", direction="maximize")
    (other / "notes.txt").write_text("mine")
    for what, to, why in [
        (source, source, "into itself"),
        (source / "task", source / "task", "into itself"),
        (source, file, "it is a file"),
        (source, other, "notes.txt exists"),
        (source / "task", other / "a/b", "does not lie that deep"),
        (source / "task/exp/long", other, "set to minimize and the target to maximize"),
        (source / "task/exp/long/logs", other, "name a root, task, experiment or trial"),
        (source / "absent", other, "does not exist"),
    ]:
        assert why in cli("copy", what, to, code=2).err
    assert file.read_text() == (other / "notes.txt").read_text() == "mine"


def test_a_running_trial_is_refused(source, tmp_path):
    with opened(source).trial("long").run():
        for what in ("", "task/exp/long"):
            assert "Stop that first" in cli("copy", source / what, tmp_path / "t", code=2).err
        cli("copy", source / "task/exp/fork", tmp_path / "t")


@pytest.mark.parametrize(
    "pattern", ["step-000060.state", "step-000060.shared/*", "steps.history/*", "meta.json"]
)
def test_damage_in_the_source_is_named_and_never_published(source, tmp_path, pattern):
    damaged = next((source / "task/exp/long").glob(pattern))
    flip(damaged, -9)
    error = cli("copy", source / "task/exp/long", tmp_path / "target", code=2).err
    assert f"{source}/task/exp/long/" in error
    assert not (tmp_path / "target/task/exp/long").exists()


def test_a_byte_that_changes_on_the_way_is_caught(source, tmp_path, monkeypatch):
    from trialstore._cli.copying.transfer import _CountedSource

    def garble(self, target, offset):
        size = read_into(self, target, offset)
        if self.label.endswith(name):
            target[size - 1] ^= 1
        return size

    read_into = _CountedSource.read_into
    monkeypatch.setattr(_CountedSource, "read_into", garble)
    for name in ("own.state", "events.txt"):
        assert name in cli("copy", source / "task/exp/long", tmp_path / "t", code=2).err
        assert not (tmp_path / "t/task/exp/long").exists()


def test_a_torn_journal_and_symlinks(source, target, tmp_path):
    with open(source / "task/exp/.trialstore/study.journal", "ab") as journal:
        journal.write(b'{"op_code": 4, "wor')
    shutil.move(source / "task/other", tmp_path / "other disk")
    for name, to in {"other": tmp_path / "other disk", "latest": "exp", "gone": "x"}.items():
        (source / "task" / name).symlink_to(to)
    said = cli("copy", source, target).err
    assert ("task/latest" in said, "task/gone" in said) == (True, True)
    assert [each.name for each in trialstore.Store(target).experiments()] == ["exp", "other"]
    search(opened(target), 6)
    cli("verify", target)


def test_a_users_files_stay_out_of_a_buckets_log_and_are_no_trials(source, tmp_path):
    for name in ("0/predictions.json", "0/train.log", "logs/events"):
        (file := source / "task/other" / name).parent.mkdir(exist_ok=True)
        file.write_bytes(os.urandom(100_000))
    to = buckets.new_address()
    assert "Copied 1 trial " in cli("copy", source / "task/other", to).out
    assert sum(size for key, size in buckets.objects(to).items() if "/entries/" in key) < 50_000
    key = f"{to.rpartition('/')[2]}/task/other/tensorboard/events"
    buckets.server().put_object(Bucket=buckets.BUCKET, Key=key, Body=b"")
    assert "other/tensorboard, which another tool" in cli("copy", to, tmp_path / "back").err
    assert files(tmp_path / "back/task/other") == files(source / "task/other")
    (source / os.fsdecode(b"caf\xe9")).touch()
    assert "must be UTF-8" in cli("copy", source, to, code=2).err


def test_ordinary_objects_deep_in_a_root_are_verified_and_copied_as_such():
    trialstore.Store(source := buckets.new_address())
    trialstore.save({"a": 1}, f"{source}/models/v1/best/model.state")
    cli("copy", source, target := buckets.new_address())
    assert trialstore.load(f"{target}/models/v1/best/model.state") == {"a": 1}
    buckets.change(*buckets.keys(target, "best/model.state"), lambda data: data[:-1])
    assert "model.state" in cli("verify", target, code=1).out


def _copy_until_killed(source, target, at):
    kind, calls = (
        type(addresses.open_root(target, None, None, list).child("a").child("b")),
        itertools.count(1),
    )
    commit = kind.commit

    def commit_then_die(*arguments, **options):
        commit(*arguments, **options)
        if next(calls) == at:
            os.kill(os.getpid(), signal.SIGKILL)

    kind.commit = commit_then_die
    cli("copy", source, target)


def test_a_killed_copy_shows_only_whole_trials_and_can_be_run_again(source, target, tmp_path):
    expected = all_facts(source)
    for at in (1, 4, 7, 10, 15):
        assert processes.call(_copy_until_killed, source, target, at) == -signal.SIGKILL
        assert all(expected[key] == found for key, found in all_facts(target).items())
    assert 0 < len(all_facts(target)) < len(expected)
    cli("copy", source, target)
    assert all_facts(target) == expected
    cli("gc", target)
    assert backbones(target) == 1
