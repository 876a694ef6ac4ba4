"""Symlinks among the trials: second names, and trials that were moved to another disk."""

import shutil
import tempfile
from pathlib import Path

import pytest
import torch

import trialstore
from tests.helpers.searching import assert_agree, bowl, experiment_at, search
from tests.helpers.stocked import cli, cli_json, contents, du, kept, train
from tests.helpers.training import flip_last_byte


@pytest.fixture
def experiment(tmp_path):
    experiment = experiment_at(tmp_path)
    for name, values in {"a": [5, 4], "winner": [2, 1]}.items():
        train(experiment.trial(name), values)
    return experiment


def listed(experiment):
    """The ids of its trials, on which the library and the command must agree."""
    ids = [trial.id for trial in experiment.trials()]
    assert ids == [trial["id"] for trial in cli_json("ls", experiment.path)["trials"]]
    return ids


def test_a_link_to_a_trial_is_no_second_trial_of_a_search(tmp_path):
    experiment = experiment_at(tmp_path)
    search(bowl, experiment, n_trials=3)
    (experiment.path / "best").symlink_to(experiment.best().trial.id)
    (experiment.path / "loop").symlink_to("loop")
    study = search(bowl, experiment, n_trials=5)
    assert listed(experiment) == ["0", "1", "2", "3", "4"]
    assert_agree(experiment, study)


@pytest.mark.parametrize("target", ["winner", "../other/b"])
@pytest.mark.parametrize("by_command", [False, True])
def test_deleting_a_link_leaves_the_trial(experiment, tmp_path, target, by_command):
    train(trialstore.Store(tmp_path / "root").experiment("task", "other").trial("b"), [0])
    link = experiment.path / "best"
    link.symlink_to(target)
    real = link.resolve()
    assert listed(experiment) == ["a", "winner"] and experiment.trial("best").path == real
    before = sorted(real.iterdir())
    if by_command:
        cli("rm", f"{link}/")
    else:
        experiment.trial("best").delete()
    assert not link.is_symlink() and sorted(real.iterdir()) == before


def test_a_link_to_an_experiment_is_no_second_experiment(experiment, tmp_path):
    (experiment.path.parent / "latest").symlink_to(experiment.name)
    (tmp_path / "root" / "again").symlink_to("task")
    assert [each.path for each in trialstore.Store(tmp_path / "root").experiments()] == [
        experiment.path
    ]


@pytest.fixture
def large_disk(experiment):
    """The winner has gone to another file system, if there is one, and has a second name."""
    shared_memory = "/dev/shm" if Path("/dev/shm").is_dir() else None
    with tempfile.TemporaryDirectory(dir=shared_memory) as folder:
        shutil.move(experiment.path / "winner", Path(folder, "kept"))
        (experiment.path / "winner").symlink_to(Path(folder, "kept"))
        (experiment.path / "best").symlink_to("winner")
        yield Path(folder)


def test_a_moved_trial_is_listed_ranked_and_exported(experiment, large_disk, tmp_path):
    assert listed(experiment) == ["a", "winner"]
    best = experiment.best()
    for path in (experiment.path, experiment.path / "winner", experiment.path / "best"):
        assert cli_json("show", path)["id"] == best.trial.id == "winner"
    cli("export", experiment.path, tmp_path / "best.pt", "--key", "model")
    assert torch.equal(torch.load(tmp_path / "best.pt")["weights"], best.load()["model"]["weights"])
    cli("copy", tmp_path / "root", tmp_path / "copy" / "root")
    assert listed(experiment_at(tmp_path / "copy")) == ["a", "winner"]


def test_a_moved_trial_is_verified(experiment, large_disk):
    flip_last_byte(large_disk / "kept" / "step-000001.state")
    (finding,) = cli_json("verify", experiment.path, code=1)["damaged"]
    assert finding["path"] == str(experiment.path / "winner" / "step-000001.state")


def test_a_moved_trial_takes_no_room_and_is_not_collected(experiment, large_disk):
    assert experiment.usage().disk_bytes == du(experiment.path)
    experiment.gc(ttl=0, max_bytes=0)
    assert kept(experiment) == {"a": [], "winner": [1, 2]}


def test_deleting_a_moved_trial_deletes_its_folder(experiment, large_disk):
    experiment.trial("winner").delete()
    assert listed(experiment) == ["a"] and not list(large_disk.iterdir())


def test_a_moved_trial_trains_on_only_within_its_file_system(experiment, large_disk, tmp_path):
    shutil.move(experiment.path / "a", tmp_path / "near")
    (experiment.path / "a").symlink_to(tmp_path / "near")
    assert train(experiment.trial("a"), [5, 4, 3]).step == 3
    if large_disk.stat().st_dev != tmp_path.stat().st_dev:
        with pytest.raises(trialstore.MisuseError, match=r"another file system\. Move its folder"):
            train(experiment.trial("winner"), [2, 1, 0])
        assert experiment.trial("winner").status == "complete"


def move(folder, to):
    shutil.move(folder, to)
    folder.symlink_to(to)


def delete(experiment, name, by_command):
    if by_command:
        cli("rm", experiment.path / name, "--force")
    else:
        experiment.trial(name).delete()


@pytest.mark.parametrize("moved", ["winner", ""], ids=["trial", "experiment"])
@pytest.mark.parametrize("target", ["../search/winner", "../search/winner/", "../search/best"])
@pytest.mark.parametrize("by_command", [False, True])
def test_a_link_to_what_was_moved_is_a_second_name(experiment, tmp_path, moved, target, by_command):
    (experiment.path / "best").symlink_to("winner")
    move(experiment.path / moved, tmp_path / "disk")
    other = trialstore.Store(tmp_path / "root").experiment("task", "other")
    (other.path / "baseline").symlink_to(target)
    assert listed(other) == []
    assert other.trial("baseline").path == experiment.path / "winner"
    delete(other, "baseline", by_command)
    assert not (other.path / "baseline").is_symlink()
    assert kept(experiment) == {"a": [1, 2], "winner": [1, 2]}


@pytest.mark.parametrize("by_command", [False, True])
def test_deleting_a_link_into_another_store_leaves_the_trial(experiment, tmp_path, by_command):
    (experiment.path / "best").symlink_to(experiment.path / "winner")
    shutil.copytree(tmp_path / "root", tmp_path / "copy" / "root", symlinks=True)
    copy = experiment_at(tmp_path / "copy")
    assert listed(copy) == ["a", "winner"]
    delete(copy, "best", by_command)
    assert kept(experiment) == kept(copy) == {"a": [1, 2], "winner": [1, 2]}


def test_a_moved_folder_stays_while_another_experiment_links_to_it(experiment, tmp_path):
    move(experiment.path / "winner", tmp_path / "disk")
    (experiment.path / "twin").symlink_to(tmp_path / "disk")
    other = trialstore.Store(tmp_path / "root").experiment("task", "other")
    (other.path / "baseline").symlink_to(tmp_path / "disk")
    other.trial("baseline").delete()
    assert kept(experiment)["winner"] == [1, 2]
    experiment.trial("winner").delete()
    assert listed(experiment) == ["a"]
    assert not (tmp_path / "disk").exists()


@pytest.mark.parametrize("meta", ['{"classes": 10}', '{"trialstore": "0.2"}', "[1, 2]", "no JSON"])
def test_a_link_to_the_users_own_folder_is_no_trial(experiment, tmp_path, meta):
    data = tmp_path / "data"
    data.mkdir()
    (data / "meta.json").write_text(meta)
    torch.save({}, data / "step-000001.state")
    trialstore.save({"a": 1}, data / "step-000002.state")
    (experiment.path / "data").symlink_to(data)
    before = contents(data)
    assert listed(experiment) == ["a", "winner"]
    for command in ("rm", "enqueue"):
        assert "no such trial" in cli(command, experiment.path / "data", code=2).err
    with pytest.raises(trialstore.StateNotFoundError, match="no such trial"):
        experiment.trial("data").delete()
    assert contents(data) == before


def test_a_moved_trial_that_has_lost_its_record_is_still_a_trial(experiment, large_disk):
    (large_disk / "kept" / "meta.json").unlink()
    assert [trial.id for trial in experiment.trials()] == ["a", "winner"]
