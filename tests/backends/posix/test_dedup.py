import copy
import errno
import os
import shutil

import pytest
import torch
from torch import nn

import trialstore
from tests.helpers.training import Box, assert_same, descend, experiment_at, flip_last_byte, kept
from trialstore import TrialStoreWarning

BACKBONE_BYTES = 512 * 512 * 4


@pytest.fixture(params=[False, True], ids=["blocking", "background"])
def experiment(request, tmp_path):
    return experiment_at(tmp_path / "root", keep_best=0, background=request.param)


def fine_tune(trial, n, in_step=lambda model, step: None, frozen=True):
    """Train a head on a backbone that is the same in every trial, and return the model."""
    with trial.run() as run:
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(512, 512, bias=False), nn.Linear(512, 1))
        model[0].requires_grad_(not frozen)
        optimizer = torch.optim.SGD(model[1].parameters(), 0.1)
        run.track(model=model, optimizer=optimizer)
        for step in run.steps(n):
            descend(optimizer, model(torch.ones(512)).sum())
            in_step(model, step)
    return model


def shared_files(holder):
    return sorted(holder.path.rglob("*.safetensors"))


def copies(holder):
    """How many backbones' worth of bytes are on the disk."""
    stats = [path.stat() for path in holder.path.rglob("*") if path.is_file()]
    return sum({stat.st_ino: stat.st_size for stat in stats}.values()) // BACKBONE_BYTES


@pytest.mark.parametrize("frozen", [True, False], ids=["frozen", "not optimized"])
def test_what_does_not_change_is_stored_once_from_the_first_checkpoint(experiment, frozen):
    for name in "abc":
        fine_tune(experiment.trial(name), 1, frozen=frozen)
        model = fine_tune(experiment.trial(name), 2, frozen=frozen)
    assert copies(experiment) == 1
    assert_same(experiment.trial("c").load()["model"], model.state_dict())
    usage = experiment.usage()
    assert usage.disk_bytes < 2 * BACKBONE_BYTES < 6 * BACKBONE_BYTES < usage.logical_bytes


def test_an_edit_of_one_value_through_data_is_never_missed(experiment):
    def edit(model, step):
        model[0].weight.data[17, 300] = step

    fine_tune(trial := experiment.trial(0), 3, edit)
    assert [trial.load(step)["model"]["0.weight"][17, 300] for step in (2, 3)] == [2, 3]
    assert copies(experiment) == 2


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adam])
def test_a_model_that_changes_wholly_shares_nothing(experiment, kind):
    for n in (1, 2):
        with experiment.trial(0).run() as run:
            ema = copy.deepcopy(model := nn.Linear(512, 512)).requires_grad_(False)
            run.track(model=model, ema=ema, optimizer=(optimizer := kind(model.parameters())))
            for _ in run.steps(n):
                descend(optimizer, model(torch.randn(512)).sum())
                ema.weight.lerp_(model.weight.detach(), 0.5)
    assert (kept(run.trial), shared_files(experiment)) == ([1, 2], [])


def test_sharing_stops_when_a_backbone_is_unfrozen(experiment):
    def thaw(model, step):
        model[0].weight.data += step > 1

    fine_tune(experiment.trial(0), 3, thaw)
    assert shared_files(experiment) == []


def test_equal_tied_strided_and_lazy_tensors_all_come_back(experiment):
    zeros = torch.zeros(512, 512)
    value = [zeros, zeros, zeros.clone(), zeros.int(), torch.randn(512, 512).T, zeros.numpy() + 1]
    with experiment.trial(0).run() as run:
        lazy = nn.Sequential(nn.Linear(512, 512), nn.LazyLinear(1))
        run.track(box=Box(value), lazy=lazy)
        for _ in run.steps(2):
            lazy(zeros)
    loaded = run.trial.load()["box"]["value"]
    assert all(torch.equal(*map(torch.as_tensor, pair)) for pair in zip(loaded, value, strict=True))
    assert loaded[0] is loaded[1] and loaded[0].data_ptr() != loaded[2].data_ptr()
    assert loaded[3].dtype is torch.int32


@pytest.mark.parametrize("damage", [flip_last_byte, lambda path: os.truncate(path, 9)])
def test_a_damaged_shared_file_is_noticed_and_never_linked_again(experiment, damage):
    fine_tune(experiment.trial("a"), 1)
    damage(shared_files(experiment.trial("a"))[0])
    with pytest.warns(TrialStoreWarning, match="written anew"):
        model = fine_tune(experiment.trial("b"), 2)
    assert_same(experiment.trial("b").load(1)["model"]["0.weight"], model[0].weight.detach())
    for use in (experiment.trial("a").load, lambda: experiment.trial("a").fork("c")):
        with pytest.raises(trialstore.CorruptStateError):
            use()


def test_a_fork_copies_nothing_and_outlives_its_parent(experiment):
    def inodes(trial):
        return {path.stat().st_ino for path in [*trial.path.glob("*.state"), *shared_files(trial)]}

    model = fine_tune(parent := experiment.trial("a"), 1)
    child = parent.fork("b")
    assert inodes(child) == inodes(parent) and len(inodes(child)) == 2
    shutil.rmtree(parent.path)
    assert_same(child.load()["model"], model.state_dict())
    fine_tune(child, 2)
    assert copies(experiment) == 1


def test_retention_takes_a_checkpoints_links_with_it(experiment):
    fine_tune(trial := experiment.trial(0), 5)
    folders = [path.parent.name for path in shared_files(trial)]
    assert folders == ["step-000004.shared", "step-000005.shared"]


@pytest.mark.parametrize("call", ["rename", "copyfile"])
@pytest.mark.parametrize("alone", [False, True])
def test_a_renamed_or_copied_checkpoint_is_a_whole_file(experiment, tmp_path, call, alone):
    model = fine_tune(trial := experiment.trial(0), 1)
    storage = trialstore.FileStateStorage(trial.path) if alone else trial.storage
    getattr(storage, call)("step-000001", "final")
    assert len(shared_files(trial)) == len(kept(trial)) == (call == "copyfile")
    lone = shutil.copy(trial.path / "final.state", tmp_path)
    assert_same(trialstore.load(lone)["model"], model.state_dict())


def test_a_copied_trial_folder_brings_its_shared_tensors(experiment, tmp_path):
    model = fine_tune(experiment.trial(0), 1)
    shutil.copytree(experiment.trial(0).path, tmp_path / "copy")
    shutil.rmtree(tmp_path / "root")
    assert_same(trialstore.load(tmp_path / "copy/step-000001.state")["model"], model.state_dict())


def test_a_file_system_without_hard_links_still_saves_and_forks(experiment, monkeypatch):
    def refuse(*args, **kwargs):
        raise OSError(errno.EPERM, "no hard links here")

    monkeypatch.setattr(os, "link", refuse)
    model = fine_tune(experiment.trial(0), 2)
    assert_same(experiment.trial(0).fork(1).load()["model"], model.state_dict())
