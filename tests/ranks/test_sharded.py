"""Replicated and sharded checkpoints. Starting ranks is dear, so each launch makes many trials."""

import shutil
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import trialstore
from tests.helpers import buckets, processes, ranks
from tests.helpers.ranks import KINDS, Net, everyones, run_trial
from tests.helpers.stocked import cli, cli_json, flip
from tests.helpers.training import Box, assert_same, descend, experiment_at, kept, seed

STEPS = 3


def _moments(optimizer):
    """Whole, by the parameter's place."""
    if hasattr(optimizer, "consolidate_state_dict"):
        optimizer.consolidate_state_dict()  # torch's own account of it
        return everyones(None if dist.get_rank() else optimizer.state_dict()["state"])[0]
    return {i: ranks.whole(own) for i, own in sorted(optimizer.state_dict()["state"].items())}


def _pause(run):
    if dist.get_rank() == 1:
        run.pause()


def _resume_at_each_step(root, kind, batches):
    plain, background = experiment_at(root), experiment_at(root, background=True)
    name = f"{kind} {batches}"
    model, optimizer = run_trial(plain.trial(name), kind, STEPS, batches=batches)
    paused = background.trial(f"{name} paused")
    for _ in range(STEPS):
        ended = run_trial(paused, kind, STEPS, in_step=_pause, batches=batches)
    assert_same(ranks.local(ended[0].state_dict()), ranks.local(model.state_dict()))
    assert_same(_moments(ended[1]), moments := _moments(optimizer))
    means = everyones(getattr(model, "module", model).norm.running_mean.tolist())
    assert means[0] != means[1]  # so each got back its own buffers
    state = ranks.whole(getattr(model, "module", model).state_dict())
    if dist.get_rank() == 0:
        saved = plain.trial(name).load()
        assert_same(dict(saved["model"]), state)
        assert_same(saved["optimizer"]["state"], moments)
        assert_same(paused.load(), saved)


def _backbone():
    net = Net()
    net.frozen = nn.Linear(401, 1001).requires_grad_(False)
    net.register_buffer("table", torch.rand(100_000))
    return net


def _average(root):
    """DTensors in an object's state, in its module, in an attribute and in run.state."""

    class Average(Box):
        def __init__(self, model):
            super().__init__({k: p.detach().clone() for k, p in model.named_parameters()})
            self.teacher = ranks.build("fsdp")[0]
            self.sum = model.last.bias.detach().clone()

    def train(trial, pause):
        seed(0)
        with trial.run() as run:
            model, _ = ranks.build("fsdp")
            run.track(model=model, average=(average := Average(model)))
            for step in run.steps(2):
                with torch.no_grad():
                    for key, parameter in model.named_parameters():
                        average.value[key].lerp_(parameter.add_(step), 0.5)
                    average.teacher.first.weight.add_(model.first.weight)
                    average.sum.add_(model.last.bias)
                    run.state["made"] = run.state.get("made", 0) + model.second.bias
                pause(run)

    trial = experiment_at(root).trial
    train(trial("average"), bool)
    train(trial("average paused"), _pause), train(trial("average paused"), _pause)
    assert_same(trial("average paused").load(), saved := trial("average").load())
    ours = saved["trialstore"]
    assert ours["inner"]["average.teacher"]["first.weight"].shape == (7, 4)
    (patch,) = [patch for patch in ours["variables"]["patches"] if "data" in patch]
    assert patch["at"] == ("run.track", "average", "sum")


def _folds(root):
    """Each rank keeps its own variables, and each fold's end, with nothing tracked."""

    def train(name, pause):
        seed(dist.get_rank())
        trial = experiment_at(root).trial(name)
        while trial.status != "complete":
            with trial.run() as run:
                sums = []
                for layout in "fsdp", "zero", "ddp":
                    model, optimizer = ranks.build(layout)
                    own = dist.get_rank()
                    for epoch in trialstore.loop(range(3)):
                        optimizer.zero_grad()
                        (loss := model(torch.randn(8, 4)).square().mean()).backward()
                        optimizer.step()
                        own += loss.item()
                        if epoch == 1:
                            break
                        pause(run)
                    sums.append(own + model(torch.ones(8, 4)).sum().item())
        return sums

    assert train("folds", bool) == (own := train("folds paused", _pause))
    assert everyones(own)[0] != everyones(own)[1]


def _replicas(root):
    """What is equal is written once, and a replica with one value of its own by each rank."""
    from torch.distributed.tensor import DTensor, Replicate, init_device_mesh

    def train(last):
        seed(0)
        with trial.run() as run:
            model, optimizer = ranks.build("ddp", net=nn.Linear(500, 500))
            box = Box(DTensor.from_local(torch.zeros(2), mesh, [Replicate()]))
            run.track(model=model, optimizer=optimizer, box=box)
            weight = model.module.weight
            for _ in run.steps(last):
                descend(optimizer, model(torch.randn(2, 500) + rank).sum())
                weight.data[77, 77] = box.value.to_local()[1] = rank
                optimizer.state[weight]["exp_avg"][77, 77] = rank // 2
        own = weight[77, 77], box.value.to_local()[1], optimizer.state[weight]["exp_avg"][77, 77]
        return [each.item() for each in own]

    trial, rank = experiment_at(root / "replicas").trial(0), dist.get_rank()
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    assert train(1) == train(1) == [rank, rank, rank // 2]
    assert trial.load()["box"]["value"].tolist() == [0, 0]
    size = sum(file.stat().st_size for file in trial.path.rglob("*") if file.is_file())
    assert 6e6 < size < 6.2e6


def _refusals(root):
    from torch.distributed.optim import ZeroRedundancyOptimizer
    from torch.distributed.tensor import DTensor, Partial, Shard, init_device_mesh

    mesh, rank = init_device_mesh("cpu", (dist.get_world_size(),)), dist.get_rank()
    split = DTensor.from_local(torch.ones(2), mesh, [Shard(0)])
    cases = {
        r"state\['box'\]\['value'\].*placement Partial": DTensor.from_local(
            torch.ones(2), mesh, [Partial()]
        ),
        "DTensor of torch.complex64": split.to(torch.complex64),
        "box.value: it is a DTensor on only one": split if rank else torch.ones(2),
    }
    for index, (message, value) in enumerate(cases.items()):
        trial = experiment_at(root / "refused").trial(index)
        with pytest.raises(trialstore.UnsupportedStateError, match=message), trial.run() as run:
            run.track(box=Box(value))
            list(run.steps(1))
        assert (trial.status, kept(trial)) == ("failed", [])
    overlapping = ZeroRedundancyOptimizer(
        Net().parameters(), torch.optim.Adam, overlap_with_ddp=True, lr=0.1
    )
    with pytest.raises(TypeError, match="overlap_with_ddp"), trial.run() as run:
        run.track(optimizer=overlapping)
    with pytest.raises(TypeError, match="spread over several ranks"):
        trial.storage.save("mine", split)


def _write(root):
    for kind in KINDS:
        for batches in (1, 2):  # DDP lays out its buckets anew as its second batch begins
            _resume_at_each_step(root, kind, batches)
    for name in "ab":
        seed(1)
        run_trial(
            experiment_at(root / "frozen", keep_last=2).trial(name), "fsdp", 3, net=_backbone()
        )
    _average(root)
    _folds(root)
    _replicas(root)
    _refusals(root)
    for kind in KINDS:
        if dist.get_rank() == 0:
            experiment_at(root).trial(f"{kind} 2").fork(f"{kind} fork")
        dist.barrier()
        optimizer = run_trial(experiment_at(root).trial(f"{kind} fork"), kind, 4, lr=0.1)[1]
        assert optimizer.param_groups[0]["lr"] == pytest.approx(0.1 * 0.9**4)
    # As many ranks, but no longer one share each.
    saved = (trial := experiment_at(root).trial("zero 2")).load()
    assert_same(_moments(run_trial(trial, "ddp", STEPS)[1]), saved["optimizer"]["state"])


def _go_on_with_other_ranks(root):
    experiment = experiment_at(root)
    if dist.get_rank() == 0:
        run_alone = experiment.trial("plain").run(distributed=False)
        with run_alone as run:
            ranks.train(run, "plain", STEPS)
    dist.barrier()
    pairs = [(f"{kind} 2", kind) for kind in KINDS]
    pairs += [("fsdp 1", "zero"), ("zero 1", "fsdp"), ("plain", "fsdp")]
    for name, kind in pairs:
        saved = (trial := experiment.trial(name)).load()
        with pytest.warns(trialstore.TrialStoreWarning, match="resumed by 2"):
            model, optimizer = run_trial(trial, kind, STEPS)
        state = ranks.whole(getattr(model, "module", model).state_dict())
        assert_same(_moments(optimizer), saved["optimizer"]["state"])
        for key in dict(Net().named_parameters()):
            assert_same(state[key], saved["model"][key])
        with pytest.warns(trialstore.TrialStoreWarning, match="resumed by 2"):
            run_trial(trial, kind, STEPS + 1)
    for load in (
        lambda model: trial.checkpoints()[-1].restore(model=model),
        lambda model: trialstore.load_weights(model, trial.load()["model"]),
    ):
        load(model := ranks.build("fsdp")[0])
        assert_same(ranks.whole(model.state_dict()), dict(trial.load()["model"]))
    _draws(root, 1)
    _resume_at_each_step(root / "two", "fsdp", 2)
    _resume_at_each_step(root / "two", "zero", 2)


def _grow(root):
    with pytest.warns(trialstore.TrialStoreWarning, match="by 2 ranks and is resumed by 3"):
        run_trial(experiment_at(root).trial("fsdp 2"), "fsdp", STEPS + 2)
    assert len(set(everyones(torch.rand(()).item()))) > 1  # the new rank has a stream of its own
    draws = everyones(_draws(root, 2))
    assert [len(set(each)) for each in zip(*draws, strict=True)] == [1, 3, 3]


def _draws(root, last):
    """From a generator that all ranks seed alike, and from two that each seeds for itself."""
    alike, own, order = (torch.Generator().manual_seed(n * dist.get_rank()) for n in range(3))
    loader = torch.utils.data.DataLoader(range(9), shuffle=True, generator=order)
    with mock.patch("warnings.warn"), experiment_at(root).trial("draws").run() as run:
        run.track(alike=alike, own=own, loader=loader)
        return [
            [torch.rand((), generator=each).item() for each in (alike, own, order)]
            for _ in run.steps(last)
        ][-1]


def _in_one_process(root, tmp_path):
    for kind in KINDS:
        trial, (model, optimizer) = experiment_at(root).trial(f"{kind} 2"), ranks.build("plain")
        saved = trial.load()
        assert saved["model"]["twin.weight"] is saved["model"]["second.weight"]
        trial.checkpoints()[-1].restore(model=model, optimizer=optimizer)
        assert_same(model.state_dict(), saved["model"])
        assert_same(optimizer.state_dict()["state"], saved["optimizer"]["state"])
        cli("export", trial.path, tmp_path / f"{kind}.pt", "--key", "model")
        assert_same(torch.load(tmp_path / f"{kind}.pt"), saved["model"])
        trial.storage.copyfile("step-000003", "copy")
        assert_same(trialstore.load(trial.path / "copy.state"), saved)
        shown = {each["name"]: each["shape"] for each in cli_json("show", trial.path)["tensors"]}
        assert shown["model.first.weight"] == shown["optimizer.state.0.exp_avg"] == [7, 4]
        with pytest.warns(trialstore.TrialStoreWarning, match="by 3 ranks and is resumed by 1"):
            run_trial(trial, "plain", STEPS + 1)
    assert cli_json("verify", root)["ok"]


def _frozen_tensors_are_stored_once(root):
    experiment = experiment_at(root / "frozen", keep_last=2)
    frozen = (401 * 1001 + 100_000) * 4
    assert all(len(kept(trial)) >= 2 for trial in experiment.trials())
    files = {file.stat().st_ino: file.stat().st_size for file in experiment.path.rglob("*.safet*")}
    assert frozen < sum(files.values()) < 1.2 * frozen
    seed(1)
    assert_same(
        experiment.trial("b").load()["model"]["frozen.weight"], _backbone().frozen.weight.data
    )
    files = list((trial := experiment.trial("a")).path.glob("step-000003.shared/*"))
    for file in files:  # the parts, their shared files, and the checkpoint's own
        kept_bytes = file.read_bytes()
        flip(file)
        found = cli_json("verify", trial.path, code=1)["damaged"]
        assert str(trial.path / "step-000003.state") in [finding["path"] for finding in found]
        with pytest.raises(trialstore.CorruptStateError, match="its shared file"):
            trial.load()
        file.write_bytes(kept_bytes)
    assert len(files) == 3 + 3 + 1
    for each in experiment.trials():
        each.delete()
    experiment.gc()
    assert list(experiment.path.rglob("*.safetensors")) == []


def _three_jobs(folder):
    root, launch = folder / "root", ranks.launcher()
    assert launch(3, folder, _write, root) == [0, 0, 0]
    shutil.copytree(root, folder / "copy")
    assert launch(2, folder, _go_on_with_other_ranks, root) == [0, 0]
    assert launch(3, folder, _grow, root) == [0, 0, 0]


def test_three_ranks_resume_exactly_and_their_checkpoints_are_like_any(tmp_path):
    assert processes.call(_three_jobs, tmp_path) == 0
    _frozen_tensors_are_stored_once(tmp_path / "root")
    _in_one_process(tmp_path / "copy", tmp_path)


def _in_a_bucket(address):
    _resume_at_each_step(address, "fsdp", 1)

    def objective(trial, run):
        seed(1)
        lr = trial.suggest_float("lr", 0.01, 0.1)
        ranks.train(run, "fsdp", 2, lr, net=_backbone())
        return run.value

    search = {"n_trials": 2, "scheduler": trialstore.PBT(1, ["lr"]), "progress": False}
    study = trialstore.optimize(
        objective, experiment_at(f"{address}-b"), **search, distributed=True
    )
    assert len(set(everyones(study.best_value))) == 1


def test_ranks_save_and_resume_in_a_bucket_and_a_copy_of_it_is_whole(tmp_path):
    address = buckets.new_address()
    assert ranks.launch(2, tmp_path, _in_a_bucket, address) == [0, 0]
    frozen = (401 * 1001 + 100_000) * 4
    assert frozen < sum(buckets.objects(f"{address}-b").values()) < 1.5 * frozen
    cli("copy", f"{address}-b", tmp_path / "copy")
    assert cli_json("verify", f"{address}-b")["ok"] and cli_json("verify", tmp_path / "copy")["ok"]
    first, copy = (experiment_at(root).best() for root in (f"{address}-b", tmp_path / "copy"))
    assert_same(copy.load(), first.load())
