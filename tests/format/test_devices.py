"""A load lands on the CPU, or on the device that it is given."""

import argparse
import dataclasses
from collections import deque

import pytest
import torch
from torch import nn

import trialstore
from tests.helpers.sameness import exactly

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
on_each_device = pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=needs_cuda)])
from_each_writer = pytest.mark.parametrize(
    "save", [trialstore.save, torch.save], ids=["ours", "torch"]
)


@dataclasses.dataclass(frozen=True)
class Batch:
    inputs: torch.Tensor


def trained(device="cpu"):
    model = nn.Linear(2, 2, device=device)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(2, device=device)).sum().backward()
    optimizer.step()
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}


@on_each_device
@from_each_writer
def test_tensors_move_but_rng_states_and_step_counters_stay(tmp_path, device, save):
    rngs = {"cpu": torch.get_rng_state(), "cuda_rng": [torch.zeros(16, dtype=torch.uint8)]}
    nested = (argparse.Namespace(mask=torch.ones(16, dtype=torch.uint8)),)
    save({**trained(), **rngs, "nested": nested}, tmp_path / "a")
    state = trialstore.load(tmp_path / "a", device)
    adam = state["optimizer"]["state"][0]
    moved = state["model"]["weight"], adam["exp_avg"], state["nested"][0].mask
    assert [tensor.device.type for tensor in moved] == [device] * 3
    assert adam["step"].is_cpu and state["cpu"].is_cpu and state["cuda_rng"][0].is_cpu
    assert state["model"]._metadata


@on_each_device
def test_ties_and_parameters_survive_the_move(device):
    tensor, parameter, storage = (
        torch.ones(2),
        nn.Parameter(torch.ones(2)),
        trialstore.InMemoryStorage(),
    )
    storage.save("a", deque([tensor, tensor, parameter, parameter, torch.ones(2)]))
    a, b, c, d, other = storage.load("a", device)
    assert a is b and c is d and other is not a
    assert type(c) is nn.Parameter and c.requires_grad and c.device.type == device


@on_each_device
@from_each_writer
def test_pickled_modules_and_dataclasses_move_too(tmp_path, device, save):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.BatchNorm1d(2))
    model[1].weight, model[1].parents = model[0].weight, [model]
    options = {"allow_pickle": True} if save is trialstore.save else {}
    save([model, Batch(torch.ones(1))], tmp_path / "a", **options)
    model, batch = trialstore.load(tmp_path / "a", device, allow_pickle=True)
    assert {t.device.type for t in (*model.state_dict().values(), batch.inputs)} == {device}
    assert model[1].weight is model[0].weight


@pytest.mark.parametrize("device", ["cuda:99", 99, "gpu", torch.device("xla")])
def test_a_device_that_is_not_here_is_named(tmp_path, device):
    storage = trialstore.FileStateStorage(tmp_path)
    storage.save("a", {"no tensors": 1})
    for load in (
        storage.load,
        storage.safe_load,
        lambda _, d: trialstore.load(tmp_path / "a.state", d),
    ):
        with pytest.raises(trialstore.DeviceUnavailableError, match=f"'{device}' is not available"):
            load("a", device)


@needs_cuda
@pytest.mark.parametrize("method", ["save", "save_async"])
@pytest.mark.parametrize("kind", ["disk", "dict", "bytes"])
def test_what_was_on_a_gpu_loads_on_the_cpu(tmp_path, kind, method):
    storage = (
        trialstore.StateStorage(tmp_path) if kind == "disk" else trialstore.InMemoryStorage(kind)
    )
    large = torch.randn(2100, 2100, device="cuda")
    state = {**trained("cuda"), "large": large, "view": large.t(), "sparse": large[:2].to_sparse()}
    expected = exactly(state)
    getattr(storage, method)("a", state)
    large.zero_()
    loaded = storage.load("a")
    assert exactly(loaded) == expected and loaded["large"].is_cpu
    assert exactly(storage.load("a", "cuda")) == expected
