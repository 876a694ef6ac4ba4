import copy
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler as lrs
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader, Dataset, RandomSampler, TensorDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import trialstore
from tests.helpers import processes
from tests.helpers.training import Box, assert_same, count, descend, experiment_at, mlp, seed
from trialstore import TrialStoreWarning


@pytest.fixture
def trials():
    return trialstore.Store.in_memory("bytes").experiment("t", "e").trial


def assert_resumes_exactly(trials, train, n):
    seed(0)
    train(trials("whole"), n, pause=False)
    for entry in range(n):
        seed(entry)
        train(trials("paused"), n, pause=True)
        assert trials("paused").step == entry + 1
    assert trials("paused").history == trials("whole").history
    assert_same(trials("paused").load(), trials("whole").load())


def _train_mlp(root, name, entry, pause):
    seed(entry)
    with experiment_at(root).trial(name).run() as run:
        data = TensorDataset(torch.randn(24, 4), torch.randn(24, 1))
        loader = DataLoader(data, batch_size=8, shuffle=True)
        optimizer = torch.optim.AdamW((model := mlp()).parameters(), np.logspace(-2, -1, 3)[1])
        scheduler = lrs.LinearLR(optimizer, 0.1, total_iters=3)
        run.track(model=model, optimizer=optimizer, scheduler=scheduler)
        for _ in run.steps(4):
            for x, y in loader:
                noise = random.gauss(0, 1) + np.random.randn()
                descend(optimizer, loss := (model(x + noise) - y).square().mean())
            run.report(loss)
            if pause:
                run.pause()
            scheduler.step()


def test_an_mlp_resumed_in_a_fresh_process_at_each_step_ends_bit_identical(tmp_path):
    assert processes.call(_train_mlp, tmp_path, "whole", 0, False) == 0
    whole, paused = map(experiment_at(tmp_path).trial, ("whole", "paused"))
    for entry in range(4):
        assert processes.call(_train_mlp, tmp_path, "paused", entry, True) == 0
        assert paused.step == entry + 1
    assert (paused.status, paused.history) == ("complete", whole.history)
    assert_same(paused.load(), whole.load())


@pytest.mark.parametrize("order", [list, reversed])
def test_a_gan_with_several_of_everything_resumes_exactly(trials, order):
    def train(trial, n, pause):
        with trial.run() as run:
            g, d = nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4)), mlp()
            g_opt, d_opt = torch.optim.Adam(g.parameters()), torch.optim.RMSprop(d.parameters())
            objects = {
                "g": g,
                "d": d,
                "g_opt": g_opt,
                "d_opt": d_opt,
                "g_lr": (g_lr := lrs.OneCycleLR(g_opt, 0.1, total_steps=9)),
                "d_lr": (d_lr := lrs.ReduceLROnPlateau(d_opt, patience=0)),
                "scaler": (scaler := torch.amp.GradScaler("cpu", growth_interval=3)),
                "ema": (ema := AveragedModel(g, multi_avg_fn=get_ema_multi_avg_fn(0.5))),
                "noise": (noise := torch.Generator().manual_seed(1)),
                "modern": (modern := np.random.default_rng(2)),
                "legacy": (legacy := np.random.RandomState(3)),
                "python": (python := random.Random(4)),
            }
            for name, obj in order(list(objects.items())) if pause else objects.items():
                run.track(**{name: obj})
            run.state.update(seen=0, losses=[])
            for _ in run.steps(n):
                shift = modern.normal() + legacy.randn() + python.gauss(0, 1)
                for optimizer, sign in ((d_opt, 1), (g_opt, -1)):
                    loss = sign * d(g(torch.randn(5, 2, generator=noise)) + shift).mean()
                    optimizer.zero_grad()
                    scaler.scale(loss).backward()
                    scaler.step(optimizer)
                    scaler.update()
                g_lr.step(), d_lr.step(loss.item()), ema.update_parameters(g)
                run.state["seen"] += 5
                run.state["losses"].append(loss.item())
                run.report(loss)
                if pause:
                    run.pause()

    seed(0)
    train(trials("whole"), 4, pause=False)
    for entry in range(4):
        seed(entry)
        train(trials("paused"), 4, pause=True)
    whole, paused = trials("whole").load(), trials("paused").load()
    assert len(whole) == 13
    assert_same({name: paused[name] for name in whole}, whole)


class Noisy(Dataset):
    def __init__(self, noise=True):
        self.noise = noise

    def __len__(self):
        return 6

    def __getitem__(self, index):
        return index + self.noise * torch.rand(())


def _forever(loader):
    while True:
        yield from loader


def _digest(batches):
    return sum(weight * float(x) for weight, x in enumerate(torch.cat(list(batches)), 1))


@pytest.mark.filterwarnings("ignore:.*set_vital.*")
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("own_generator", [False, True])
@pytest.mark.parametrize("batches", [1, "epoch"])
def test_a_stateful_loader_resumes_within_an_epoch(trials, workers, own_generator, batches):
    def train(trial, n, pause):
        with trial.run() as run:
            # Workers' own random streams are not part of a loader's state.
            data = Noisy(noise=not workers or batches == "epoch")
            generator = torch.Generator().manual_seed(1) if own_generator else None
            loader = StatefulDataLoader(data, 2, True, num_workers=workers, generator=generator)
            run.track(loader=loader)
            stream = _forever(loader)
            for _ in run.steps(n):
                run.report(_digest(loader if batches == "epoch" else [next(stream)]))
                run.state["drawn"] = torch.rand(1)
                if pause:
                    run.pause()

    n = 3 if batches == "epoch" else 7
    seed(0)
    train(trials("whole"), n, pause=False)
    for entry in range(n):
        seed(entry)
        train(trials("paused"), n, pause=True)
    whole, paused = trials("whole"), trials("paused")
    assert (paused.step, paused.history) == (n, whole.history)
    assert_same(paused.load()["trialstore"], whole.load()["trialstore"])


@pytest.mark.parametrize("holder", ["loader", "sampler"])
def test_a_tracked_loader_brings_its_own_generator_back(trials, holder):
    def train(trial, n, pause):
        with trial.run() as run:
            data, generator = Noisy(), torch.Generator().manual_seed(1)
            if holder == "loader":
                loader = DataLoader(data, 2, shuffle=True, generator=generator)
            else:
                loader = DataLoader(data, 2, sampler=RandomSampler(data, generator=generator))
            run.track(loader=loader)
            for _ in run.steps(n):
                run.report(_digest(loader))
                if pause:
                    run.pause()

    assert_resumes_exactly(trials, train, 3)


class Drawing(Box):
    def load_state_dict(self, state):
        self.value = nn.Linear(2, 2)


def test_the_rngs_are_restored_last_and_layers_keep_their_mode(trials):
    def train(trial, n, pause):
        with trial.run() as run:
            run.track(model=(model := mlp()), drawing=(drawing := Drawing()))
            for step in run.steps(n):
                drawing.value = 0
                run.report(model(torch.randn(9, 4)).sum())
                model.train(step != 1)
                model[2].train(step == 1 or step > 2)
                if pause:
                    run.pause()

    assert_resumes_exactly(trials, train, 4)


def test_a_checkpoint_is_untouched_by_training_on_from_it(store):
    trial = store.experiment("t", "e").trial(0)
    for n in (1, 2):
        with trial.run() as run:
            optimizer = torch.optim.Adam((model := mlp()).parameters())
            run.track(model=model, optimizer=optimizer)
            for _ in run.steps(n):
                descend(optimizer, model(torch.ones(4)).sum())
        if n == 1:
            first = copy.deepcopy(
                {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            )
    assert_same({name: trial.load(1)[name] for name in first}, first)


def test_objects_missing_on_either_side_are_named(trials):
    count(trials(0), 1)
    with pytest.warns(TrialStoreWarning) as caught, trials(0).run() as run:
        run.track(ema=Box())
        list(run.steps(1))
    assert [str(each.message).split()[0] for each in caught] == ["ema", "box"]
    assert {each.filename for each in caught} == {__file__}


def _optimizer():
    return torch.optim.SGD(mlp().parameters())


@pytest.mark.parametrize("is_tracked", [False, True])
def test_persistent_workers_warn(trials, is_tracked):
    with pytest.warns(TrialStoreWarning, match="loader has persistent"), trials(0).run() as run:
        loader = DataLoader([1], num_workers=1, persistent_workers=True)
        run.track(**{"loader": loader} if is_tracked else {})
        for _ in run.steps(1):
            len(loader)


def test_a_scheduler_alone_brings_back_its_optimizer_and_the_parameters_in_that(trials):
    def train(trial, n, pause):
        with trial.run() as run:
            run.track(scheduler=(scheduler := lrs.StepLR(_optimizer(), 1, 0.5)))
            for _ in run.steps(n):
                weight = scheduler.optimizer.param_groups[0]["params"][0]
                descend(scheduler.optimizer, weight.square().sum())
                scheduler.step()
                run.report(weight.sum())
                if pause:
                    run.pause()

    assert_resumes_exactly(trials, train, 3)


@pytest.mark.filterwarnings("ignore:.*set_vital.*")
def test_an_iterator_made_before_the_restore_is_refused(trials):
    def train(n):
        with trials(0).run() as run:
            run.track(loader=(loader := StatefulDataLoader(Noisy())))
            batches = iter(loader)
            for _ in run.steps(n):
                next(batches)

    with pytest.raises(trialstore.LostStateError, match=r"batches .* in a generator function"):
        train(1)


def test_a_model_that_does_not_fit_is_named_and_costs_no_checkpoint(trials):
    with trials(0).run() as run:
        run.track(model=mlp())
        list(run.steps(1))
    with pytest.raises(trialstore.RestoreError, match="model from step 1"), trials(0).run() as run:
        run.track(model=nn.Linear(1, 1))
        list(run.steps(2))
    assert (trials(0).status, trials(0).step) == ("failed", 1)


def test_an_optimizer_of_another_class_warns(trials):
    def train(kind):
        with trials(0).run() as run:
            run.track(model=(model := mlp()), optimizer=kind(model.parameters()))
            list(run.steps(1))

    train(torch.optim.Adam)
    with pytest.warns(TrialStoreWarning, match="optimizer lacks SGD's settings.*momentum"):
        train(torch.optim.SGD)


def test_restore_touches_only_what_is_named(trials):
    with trials(0).run() as run:
        run.track(model=(model := mlp().eval()), box=Box(1))
        list(run.steps(1))
    (checkpoint,), other = trials(0).checkpoints(), mlp()
    before = torch.get_rng_state()
    checkpoint.restore(model=other)
    assert_same(other.state_dict(), model.state_dict())
    assert other.training and torch.equal(torch.get_rng_state(), before)
    with pytest.raises(trialstore.RestoreError, match=r"no ema .*\['model', 'box'\]"):
        checkpoint.restore(ema=other)
