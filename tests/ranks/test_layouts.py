"""Meshes of two dimensions, other optimizers and other options of DDP, and forged manifests."""

import warnings
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import trialstore
from tests.helpers import processes, ranks
from tests.helpers.training import Box, assert_same, descend, experiment_at, seed
from trialstore._backends.base import Put
from trialstore._backends.memory import MemoryFolder
from trialstore._format.container import Snapshot
from trialstore._format.shards import Region, Sharded
from trialstore._storage import states


def _layers():
    return nn.Sequential(nn.Linear(4, 40), nn.Tanh(), nn.Linear(40, 4))


class _ByRow(torch.optim.Optimizer):
    """Its state is sharded, but has another shape than the parameter."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            squares = p.grad.square().mean(1, keepdim=True) if p.dim() > 1 else p.grad.square()
            self.state[p]["sum"] = self.state[p].get("sum", 1) + squares
            p -= p.grad / self.state[p]["sum"]


def _sharded(shape=None, is_parallel=False, optimizer=torch.optim.Adam, **options):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import parallel

    model, mesh = _layers(), shape and _mesh(shape)
    if is_parallel:
        plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
        parallel.parallelize_module(model, mesh["inner"], plan)
        mesh = mesh["outer"]
    fully_shard(model, mesh=mesh, **options)
    return model, model, optimizer(model.parameters())


def _mesh(shape, made={}):  # noqa: B006
    from torch.distributed.tensor import init_device_mesh

    if shape not in made:
        made[shape] = init_device_mesh("cpu", shape, mesh_dim_names=("outer", "inner"))
    return made[shape]


def _wrapped(**options):
    """Only the bare model is tracked."""
    model = _layers()
    wrapper = DistributedDataParallel(model, bucket_cap_mb=0.0001, **options)
    return model, wrapper, torch.optim.Adam(model.parameters())


def _train(trial, build, last, stops=False):
    shift = dist.get_rank() // (2 if "parallel" in trial.id else 1)  # a pair shares its batch
    seed(0)
    with trial.run() as run:
        model, call, optimizer = build()
        run.track(model=model, optimizer=optimizer)
        for step in run.steps(last):
            descend(optimizer, call(torch.randn(6, 4) + shift).square().mean())
            with torch.no_grad():
                call(torch.zeros(2, 4))  # which leaves FSDP's root unsharded
            if stops and step == 2:
                break
    return ranks.whole(model.state_dict())


def _is_exact(experiment, name, build):
    expected = _train(experiment.trial(name), build, 4)
    assert_same(dict(experiment.trial(name).load()["model"]), expected)
    _train(trial := experiment.trial(f"{name} resumed"), build, 3, stops=True)
    return all(map(torch.equal, _train(trial, build, 4).values(), expected.values()))


def _drift(experiment):
    """Replicas that differ within a mesh come back, and meshes that differ are refused."""
    from torch.distributed.tensor import DTensor, Replicate, Shard

    def train(name, mesh, placements, value):
        box = Box(DTensor.from_local(torch.zeros(100_000), mesh, placements))
        with experiment.trial(name).run() as run:
            run.track(box=box)
            for _ in run.steps(1):
                box.value.to_local()[77] = value
        return box.value.to_local()[77].item()

    rank, mesh = dist.get_rank(), _mesh((2, 2))
    for arguments in [
        ("drift", mesh, [Replicate(), Shard(0)], rank),
        ("drift within", mesh["inner"], [Replicate()], rank % 2),
    ]:
        assert train(*arguments) == train(*arguments) == arguments[-1]
    assert experiment.trial("drift").load()["box"]["value"][77::100_000].tolist() == [0, 1]
    with pytest.raises(TypeError, match="rank 2 has another tensor"):
        train("stages", mesh["inner"], [Shard(0)], rank)


def _four_ranks(root):
    from torch.distributed.fsdp import MixedPrecisionPolicy
    from torch.distributed.tensor import Shard

    experiment = experiment_at(root)
    builds = {
        "hybrid": partial(_sharded, (2, 2)),
        "parallel": partial(_sharded, (2, 2), is_parallel=True),
        "columns": partial(_sharded, shard_placement_fn=lambda p: Shard(p.dim() - 1)),
        "bf16": partial(_sharded, mp_policy=MixedPrecisionPolicy(torch.bfloat16)),
        "rows": partial(_sharded, optimizer=_ByRow),
        "bare": _wrapped,
        "views": partial(_wrapped, gradient_as_bucket_view=True),
        "unused": partial(_wrapped, find_unused_parameters=True),
    }
    assert [name for name in builds if not _is_exact(experiment, name, builds[name])] == []
    with mock.patch("trialstore._torch.ddp._rehearse"):  # so it is that which makes DDP exact
        assert not _is_exact(experiment, "control", _wrapped)
    for name, lasts in ("older", [3]), ("older resumed", [2, 3]):
        for last in lasts:
            seed(0)
            _train(experiment.trial(name), lambda made=_wrapped(): made, last)  # noqa: B008
    assert_same(*(experiment.trial(name).load() for name in ("older", "older resumed")))
    with pytest.warns(trialstore.TrialStoreWarning, match="static_graph=True on three or more"):
        _is_exact(experiment, "static", partial(_wrapped, static_graph=True))
    for saved, build in ("parallel", "columns"), ("columns", "hybrid"), ("hybrid", "parallel"):
        expected = dict(experiment.trial(saved).load()["model"])
        assert_same(_train(experiment.trial(saved), builds[build], 4), expected)
    _drift(experiment)
    chunks = states.describe(experiment.trial("hybrid")._dir.folder, "step-000004.state").sharded
    assert list(chunks["model.0.weight"].chunks) == [0, 1]  # ranks 2 and 3 have the same
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        old = torch.distributed.fsdp.FullyShardedDataParallel(
            _layers(), device_id=torch.device("cpu")
        )
    with (
        pytest.raises(TypeError, match="FullyShardedDataParallel is not"),
        experiment.trial(0).run() as run,
    ):
        run.track(model=old)


def _one_rank(root):
    assert _is_exact(experiment_at(root), "one", _sharded)


def _launch(folder):
    launch = ranks.launcher()
    assert launch(4, folder, _four_ranks, folder) == [0] * 4
    assert launch(1, folder, _one_rank, folder) == [0]


@pytest.mark.skipif(
    torch.__version__ < "2.7", reason="its gloo cannot average, as hybrid FSDP2 does"
)
def test_other_layouts_resume_exactly_and_restore_into_each_other(tmp_path):
    assert processes.call(_launch, tmp_path) == 0


@pytest.mark.parametrize(
    ("shape", "chunks", "message"),
    [
        ([4], {0: ((0,), (3,))}, "don't cover"),
        ([4], {0: ((0,), (3,)), 1: ((1,), (3,))}, "don't cover"),
        ([2, 2], {0: ((0, 0), (1, 1)), 1: ((1, 1), (1, 1))}, "don't cover"),
        ([4], {0: ((0,), (4,)), 1: ((4,), (0,))}, "don't cover"),
        ([4], {2: ((0,), (4,))}, "malformed"),
        ([4], {0: ((0, 0), (4, 1))}, "malformed"),
        ([2**50], {0: ((0,), (2**50,))}, "lacks its chunk"),
    ],
)
def test_a_manifest_that_does_not_fit_its_parts_is_damage(shape, chunks, message):
    folder, names = MemoryFolder.new(), ["0" * 32, "1" * 32]
    entry = Sharded("w", "F32", shape, 0, [0], {r: Region(*each) for r, each in chunks.items()})
    empty = Snapshot("null", [])
    whole = Snapshot(
        '{"tensor":"w"}', [], shared_folder="s.shared", parts=names, sharded={"w": entry}
    )
    folder.commit([Put(f"s.shared/{n}.safetensors", replace(empty, part=n)) for n in names])
    folder.commit([Put("s.state", whole)])
    with pytest.raises(trialstore.CorruptStateError, match=message):
        states.load(folder, "s.state", allow_pickle=False)
