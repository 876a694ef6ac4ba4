import argparse
import collections
import datetime
import errno
import fractions
import os
import pathlib

import numpy as np
import pytest
import safetensors.torch
import torch

import trialstore
from tests.helpers.stocked import cli, flip, train

LOADERS = {"a.pt": torch.load, "a.safetensors": safetensors.torch.load_file}


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def trial():
    experiment = trialstore.Store("runs").experiment("task", "exp")
    return train(experiment.trial("a"), [1, 3, 2], frozen=True)


@pytest.mark.parametrize("out", LOADERS)
def test_an_export_is_the_best_the_newest_or_the_step_asked_for(trial, out):
    for arguments, step in [
        ([trial.path.parent], 1),
        ([trial.path], 3),
        (["runs", "--step", 2], 2),
    ]:
        cli("export", arguments[0], out, *arguments[1:], "--key", "model", "--force")
        torch.testing.assert_close(LOADERS[out](out), trial.load(step)["model"], rtol=0, atol=0)


def test_a_whole_checkpoint_goes_back_into_its_objects_with_plain_torch():
    def build():
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
        return model, torch.optim.Adam(model.parameters(), lr=np.float64(0.1))

    model, optimizer = build()
    with trialstore.Store("runs").experiment("task", "exp").trial("a").run() as run:
        run.track(model=model, optimizer=optimizer)
        for _ in run.steps(1):
            model(torch.randn(4, 2)).sum().backward()
            optimizer.step()
            run.state["seen"] = 4
            run.report(1)
    assert (
        "Converted float64 to float: optimizer.param_groups.0.lr"
        in cli("export", "runs", "a.pt").out
    )
    state, (new_model, new_optimizer) = torch.load("a.pt"), build()
    assert list(state) == ["model", "optimizer", "run_state"] and state["run_state"] == {"seen": 4}
    assert state["model"]._metadata == model.state_dict()._metadata
    new_model.load_state_dict(state["model"])
    new_optimizer.load_state_dict(state["optimizer"])
    torch.testing.assert_close(new_model.state_dict(), model.state_dict())


def test_what_torch_would_refuse_is_converted_or_left_out_by_name():
    pairs = {
        "scalar": (np.float32(0.5), 0.5),
        "words": (np.array(["a", "b"]), ["a", "b"]),
        "path": (pathlib.Path("/data"), "/data"),
        "day": (datetime.date(2020, 1, 2), "2020-01-02"),
        "arguments": (argparse.Namespace(lr=np.int64(1)), {"lr": 1}),
        "counts": (collections.defaultdict(int, {np.int8(1): 2}), {1: 2}),
        "recent": (collections.deque([range(2)]), [[0, 1]]),
        "holes": ([fractions.Fraction(1, 2), 1], [None, 1]),
        "same": [(b"ab", 1j, {1}, 2**70, torch.float16, torch.Size([2]))] * 2,
    }
    state = {name: saved for name, (saved, _) in pairs.items()}
    state.update(array=np.arange(3, dtype=">i4")[::-1], third=fractions.Fraction(1, 3))
    trialstore.save(state, "a.state", allow_pickle=True)
    assert "--allow-pickle" in cli("export", "a.state", "a.pt", code=2).err
    said = cli("export", "a.state", "a.pt", "--allow-pickle").out
    loaded = torch.load("a.pt")
    assert loaded.pop("array").tolist() == [2, 1, 0]
    assert loaded == {name: plain for name, (_, plain) in pairs.items()}
    assert [name for name in state if name not in said] == ["same"]
    assert "Left out Fraction, which torch.load refuses: holes.0, third." in said


def test_safetensors_gets_tied_strided_and_unusual_tensors():
    grid = torch.arange(24.0).reshape(1, 2, 3, 4)
    same = {
        "flag": torch.tensor(True),
        "tied": grid,
        "twin": grid,
        "strided": grid.contiguous(memory_format=torch.channels_last),
        "empty": torch.zeros(0, 3, dtype=torch.bfloat16),
        "a.b": torch.ones(1, dtype=torch.float64),
    }
    odd = {"sparse": grid.to_sparse(), "complex": torch.tensor([1 + 2j]), "a": {"b": np.zeros(1)}}
    trialstore.save({**same, **odd, "lr": 0.1}, "a.state")
    said = cli("export", "a.state", "a.safetensors").out
    converted = {
        "sparse": grid,
        "complex": torch.tensor([[1.0, 2]]),
        "a.b#": torch.zeros(1).double(),
    }
    torch.testing.assert_close(safetensors.torch.load_file("a.safetensors"), same | converted)
    for line in ("to dense: sparse", "of reals: complex", "a.b#", "not a tensor: lr"):
        assert line in said


@pytest.mark.parametrize("out", LOADERS)
def test_an_export_respects_the_umask(trial, out):
    umask = os.umask(0o027)
    try:
        cli("export", trial.path, out)
    finally:
        os.umask(umask)
    assert os.stat(out).st_mode & 0o777 == 0o640


@pytest.mark.parametrize("out", LOADERS)
def test_a_failed_export_leaves_the_old_file_and_nothing_else(trial, out, monkeypatch):
    def full(fd):
        raise OSError(errno.ENOSPC, "No space left on device")

    pathlib.Path(out).write_text("old")
    assert "keys are ['model']" in cli("export", "runs", out, "--key", "net", code=2).err
    assert "must end in" in cli("export", "runs", "a.onnx", code=2).err
    assert "no folder" in cli("export", "runs", f"typo/{out}", code=2).err
    flip(trial.path / "step-000003.state")
    assert "is damaged" in cli("export", trial.path, out, code=2).err
    monkeypatch.setattr(os, "fsync", full)
    assert "No space" in cli("export", "runs", out, "--force", code=2).err
    assert sorted(os.listdir()) == [out, "runs"] and pathlib.Path(out).read_text() == "old"


@pytest.mark.parametrize("out", LOADERS)
@pytest.mark.parametrize("detour", ["", "./missing/../"])
def test_an_export_replaces_no_file_unasked(trial, out, detour):
    pathlib.Path(out).write_text("mine")
    assert "--force" in cli("export", "runs", detour + out, code=2).err
    assert pathlib.Path(out).read_text() == "mine"


def test_an_export_to_a_folder_replaces_none_of_its_files_unasked():
    layout = {"weights": "model.safetensors", "keys": None, "files": {"config.json": "{}"}}
    with trialstore.Store("runs").experiment("task", "exp").trial("a").run() as run:
        run.track(model=torch.nn.Linear(1, 1))
        for _ in run.steps(1):
            run.state["transformers"] = {"pretrained": layout}
    project = pathlib.Path("project")
    project.mkdir()
    (project / "config.json").write_text("mine")
    assert "project/config.json" in cli("export", run.trial.path, project, code=2).err
    assert {path.name: path.read_text() for path in project.iterdir()} == {"config.json": "mine"}
    cli("export", run.trial.path, project, "--force")
    assert sorted(os.listdir(project)) == ["config.json", "model.safetensors"]
    assert (project / "config.json").read_text() == "{}"


@pytest.mark.parametrize("out", LOADERS)
def test_a_lazy_layer_that_has_not_run_is_left_out_and_named(out):
    trialstore.save({"a": torch.ones(1), "b": torch.nn.UninitializedParameter()}, "lazy.state")
    assert "Left out" in cli("export", "lazy.state", out).out
    assert list(LOADERS[out](out)) == ["a"]
