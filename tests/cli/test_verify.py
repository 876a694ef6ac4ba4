import shutil

import pytest
import safetensors.torch
import torch

import trialstore
from tests.helpers.stocked import cli, cli_json, flip, strand, train

FIRST_LINE = '{"op_code":0,"worker_id":"a","study_name":"a","directions":[1]}\n'


@pytest.fixture
def experiment(tmp_path):
    experiment = trialstore.Store(tmp_path).experiment("task", "exp")
    train(experiment.trial("a"), [2, 1], frozen=True)
    train(experiment.trial("b"), [3], "failed")
    return experiment


def damaged(path):
    return {finding["path"] for finding in cli_json("verify", path, code=1)["damaged"]}


def test_a_sound_store_passes_whatever_lies_about(tmp_path, experiment):
    strand(experiment.path / "a")
    for name in ("notes.txt", "._step-000001.state"):
        (experiment.path / "a" / name).write_text("stray")
    (experiment.path / "latest").symlink_to("a")
    (experiment.path / "up").symlink_to("..")
    (experiment.path / ".trialstore" / "study.journal").write_text(FIRST_LINE + '{"op_co')
    report = cli_json("verify", tmp_path)
    # The marker, settings and journal; 2 records, 4 states, and 3 names of a shared file.
    assert report == {"ok": True, "checked_files": 12, "damaged": [], "unchecked": []}


def test_every_damaged_file_is_named_and_no_other(tmp_path, experiment):
    a, b, books = (experiment.path / name for name in ("a", "b", ".trialstore"))
    flip(a / "step-000001.state")
    flip(b / "exception.state", 200)
    (a / "meta.json").write_text('{"trialstore": {"format": 1}}')
    (b / "meta.json").unlink()
    (b / "step-000001.state").write_bytes(b"")
    shutil.copy(a / "step-000002.state", a / "step-000007.state")
    (books / "experiment.json").write_text("[]")
    (books / "study.journal").write_text(f"{FIRST_LINE}\0\0\n{FIRST_LINE}")
    (tmp_path / ".trialstore.json").write_text("{")
    expected = {a / "step-000001.state", a / "step-000007.state", a / "meta.json"}
    assert damaged(a) == set(map(str, expected))
    expected |= {b / "exception.state", b / "meta.json", b / "step-000001.state"}
    expected |= {books / "experiment.json", books / "study.journal", tmp_path / ".trialstore.json"}
    assert damaged(tmp_path) == set(map(str, expected))
    text = cli("verify", tmp_path, code=1).out
    assert all(str(path) in text for path in expected) and "line 2" in text
    assert damaged(a / "step-000001.state") == {str(a / "step-000001.state")}
    assert cli_json("verify", a / "step-000002.state")["ok"]


def test_a_damaged_shared_file_is_named_with_each_checkpoint_that_needs_it(tmp_path, experiment):
    links = list(tmp_path.rglob("*.safetensors"))
    checkpoints = [each.path for each in experiment.trial("a").checkpoints()]
    flip(links[0])
    assert damaged(tmp_path) == set(map(str, links + checkpoints))
    flip(links[0])
    shutil.rmtree(experiment.path / "a" / "step-000001.shared")
    assert damaged(tmp_path) == {str(checkpoints[0])}


def test_raw_and_foreign_entries_are_checked_as_far_as_they_allow(experiment):
    trial = experiment.trial("a")
    trial.storage.write("log", "some text")
    trial.storage.write("empty", b"")
    torch.save({"w": torch.ones(10_000)}, trial.path / "torch.state")
    safetensors.torch.save_file({"w": torch.ones(100)}, trial.path / "plain.state")
    unchecked = [finding["path"] for finding in cli_json("verify", trial.path)["unchecked"]]
    assert unchecked == [f"{trial.path}/{name}.state" for name in ("empty", "log", "plain")]
    flip(trial.path / "torch.state", 20_000)
    trial.storage.write("plain", trial.storage.read("plain", "rb")[:-1])
    assert damaged(trial.path) == {f"{trial.path}/{name}.state" for name in ("torch", "plain")}


def test_a_standalone_storage_can_be_verified(tmp_path):
    storage = trialstore.FileStateStorage(tmp_path)
    storage.save("step-000001", {"w": torch.ones(3)})
    storage.meta.save({"note": 1})
    assert cli_json("verify", tmp_path)["checked_files"] == 2
    flip(tmp_path / "step-000001.state")
    assert damaged(tmp_path) == {f"{tmp_path}/step-000001.state"}
