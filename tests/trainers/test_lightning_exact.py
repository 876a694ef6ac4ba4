"""Paused at every step, a trial ends as a plain Lightning trainer does, and raises no alarm."""

from functools import partial

import lightning.pytorch as pl
import pytest
import pytorch_lightning
import torch
from lightning.pytorch import callbacks
from torch.utils.data import DataLoader, IterableDataset, Sampler, Subset, default_collate
from torchdata.stateful_dataloader import StatefulDataLoader

import trialstore
from tests.helpers import lit
from tests.helpers.lit import Net, Noisy
from tests.helpers.resuming import new_trials
from tests.helpers.sameness import exactly
from trialstore import TrialStoreWarning

pytestmark = pytest.mark.filterwarnings("ignore", "error::trialstore.TrialStoreWarning")


class TwoOptimizers(Net):
    """The head's steps come every third batch, so its gradients cross an epoch's end."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization, self.batches = False, 0

    def training_step(self, batch, index):
        self.manual_backward(super().training_step(batch, index))
        self.batches += 1
        for optimizer in self.optimizers()[: 1 if self.batches % 3 else 2]:
            optimizer.step()
            optimizer.zero_grad()

    def on_train_epoch_end(self):
        self.lr_schedulers().step()

    def configure_optimizers(self):
        first = torch.optim.Adam(self.backbone.parameters(), 0.05)
        second = torch.optim.SGD(self.head.parameters(), 0.01, momentum=0.9)
        return [first, second], [torch.optim.lr_scheduler.ExponentialLR(first, 0.8)]


class WithoutBatchNorm(Net):
    def __init__(self):
        super().__init__()
        del self.backbone[1]


class OwnCallbacks(Net):
    def configure_callbacks(self):
        return stop_early()


class Data(pl.LightningDataModule):
    """Each loader has another part of the data, and more of it."""

    def setup(self, stage):
        self.all, self.built = Noisy(40), 0
        self.generator = torch.Generator().manual_seed(1)

    def train_dataloader(self):
        self.built += 1
        size = 8 + 4 * self.built + 4 * self.trainer.current_epoch
        part = Subset(self.all, torch.randperm(40)[:size].tolist())
        return DataLoader(part, 4, shuffle=True, generator=self.generator)

    def val_dataloader(self):
        return DataLoader(Subset(self.all, torch.randperm(40)[:8].tolist()), 4)


class KeepsItsLoaders(Data):
    def train_dataloader(self):
        self.loader = super().train_dataloader()
        self.loader.collate_fn = lambda rows: default_collate(rows)
        return self.loader


class Caching(Noisy):
    """Fills a cache with values that can't be saved."""

    def __init__(self):
        super().__init__(20)
        self.cache = {}

    def __getitem__(self, index):
        self.cache[index] = memoryview(b"pixels")
        return super().__getitem__(index)


class KeepsTheTrainersParts(Net):
    def on_fit_start(self):
        self.loop = self.trainer.fit_loop

    def on_train_epoch_start(self):
        self.optimizer = self.optimizers()
        self.parts = self.lr_schedulers(), self.trainer.strategy


class Stream(IterableDataset):
    def __init__(self):
        self.rows, self.epoch = Noisy(20), 0

    def __iter__(self):
        self.epoch += 1
        return (self.rows[(i + self.epoch) % 20] for i in torch.randperm(20)[:16].tolist())


class Rotating(Sampler):
    def __init__(self):
        self.order = list(range(20))

    def __len__(self):
        return 20

    def __iter__(self):
        self.order = self.order[3:] + self.order[:3]
        return iter(self.order)


class Decay(pl.Callback):
    """Has state, and no state_dict."""

    def __init__(self):
        self.losses = []

    def on_train_epoch_end(self, trainer, module):
        self.losses.append(trainer.callback_metrics["val_loss"].item())
        trainer.optimizers[0].param_groups[0]["lr"] /= len(self.losses)


class InCheckpoint(pl.Callback):
    """Keeps its state where only its checkpoint hooks find it."""

    def __init__(self):
        count = [0]
        self.count = lambda: count

    def on_train_epoch_start(self, trainer, module):
        self.count()[0] += 1
        module.backbone[3].p = self.count()[0] / 10

    def on_save_checkpoint(self, trainer, module, checkpoint):
        checkpoint["count"] = self.count()[0]

    def on_load_checkpoint(self, trainer, module, checkpoint):
        self.count()[0] = checkpoint["count"]


def anneal(trainer, module):
    module.hparams.lr /= 2
    trainer.optimizers[0].param_groups[0]["lr"] = module.hparams.lr
    rows = trainer.train_dataloader.dataset
    rows.x = rows.x * 0.9


def clip(trainer, module):
    if trainer.current_epoch == 0:
        trainer.gradient_clip_val = 0.01


def stop_early(patience=2):
    return [callbacks.EarlyStopping("val_loss", min_delta=100, patience=patience)]


def swa():
    return [callbacks.StochasticWeightAveraging(0.01, swa_epoch_start=2, annealing_epochs=3)]


def ema():
    return [callbacks.EMAWeightAveraging(decay=0.8)]


def training_on(make):
    return lambda: {**lit.loaders(), "train_dataloaders": make()}


def data_module():
    return {"datamodule": Data()}


SETUPS = {
    "dropout, BatchNorm, shuffling and the sanity check": {},
    "the other import name": {"pl": pytorch_lightning},
    "no sanity check": {"num_sanity_val_steps": 0, "monitor": "mae"},
    "accumulation and clipping": {"accumulate_grad_batches": 3, "gradient_clip_val": 0.1},
    "an accumulation schedule": {
        "callbacks": lambda: [callbacks.GradientAccumulationScheduler({0: 1, 2: 3})],
        "max_steps": 13,
    },
    "a scheduler by steps": {"module": partial(Net, scheduler="step")},
    "a plateau": {"module": partial(Net, scheduler="plateau")},
    "a plateau and rare validation": {
        "module": partial(Net, scheduler="plateau"),
        "check_val_every_n_epoch": 2,
    },
    "early stopping": {"callbacks": stop_early, "max_epochs": 9},
    "early stopping within an epoch": {"callbacks": stop_early, "val_check_interval": 2},
    "early stopping before min_epochs": {"callbacks": stop_early, "min_epochs": 5, "max_epochs": 9},
    "the module's callbacks": {"module": OwnCallbacks},
    "max_steps": {"max_steps": 13, "max_epochs": -1},
    "max_steps at an epoch's end": {"max_steps": 6, "accumulate_grad_batches": 4},
    "validation within an epoch": {"val_check_interval": 0.5},
    "validation across epochs": {"val_check_interval": 7, "check_val_every_n_epoch": None},
    "no validation": {"limit_val_batches": 0, "monitor": "train_loss"},
    "limits on batches": {"limit_train_batches": 3, "limit_val_batches": 0.5},
    "bf16": {"precision": "bf16-mixed"},
    "doubles": {"precision": "64-true"},
    "two optimizers": {"module": TwoOptimizers, "check_val_every_n_epoch": 2},
    "a data module": {"data": data_module},
    "a late first validation": {
        "data": data_module,
        "check_val_every_n_epoch": 2,
        "num_sanity_val_steps": 0,
    },
    "loaders reloaded each epoch": {"data": data_module, "reload_dataloaders_every_n_epochs": 1},
    "loaders reloaded every other": {
        "data": data_module,
        "reload_dataloaders_every_n_epochs": 2,
        "max_epochs": 6,
        "limit_train_batches": 8,
    },
    "reloaded loaders that the data module keeps": {
        "data": lambda: {"datamodule": KeepsItsLoaders()},
        "reload_dataloaders_every_n_epochs": 2,
        "max_epochs": 5,
        "limit_train_batches": 8,
    },
    "a data set's cache": {"data": training_on(lambda: DataLoader(Caching(), 4, shuffle=True))},
    "a module that keeps the trainer's parts": {"module": KeepsTheTrainersParts},
    "a loader's generator": {"data": lambda: lit.loaders(generator=torch.Generator())},
    "a loader's workers": {"data": lambda: lit.loaders(num_workers=1), "max_epochs": 2},
    "a stateful loader": {"data": training_on(lambda: StatefulDataLoader(Noisy(20), 4, True))},
    "a sampler": {"data": training_on(lambda: DataLoader(Noisy(20), 4, sampler=Rotating()))},
    "a stream": {"data": training_on(lambda: DataLoader(Stream(), 4))},
    "EMA": pytest.param({"callbacks": ema}, marks=lit.needs_2_6),
    "SWA": {"callbacks": swa},
    "SWA without BatchNorm": {"callbacks": swa, "module": WithoutBatchNorm},
    "fine-tuning": {
        "callbacks": lambda: [callbacks.BackboneFinetuning(2)],
        "module": partial(Net, scheduler=None),
    },
    "a callback's attributes": {"callbacks": lambda: [Decay()]},
    "changes to hparams and data": {"callbacks": lambda: [lit.hook(on_train_epoch_end=anneal)]},
    "changes to the trainer": {"callbacks": lambda: [lit.hook(on_train_epoch_end=clip)]},
    "a tuner": {
        "callbacks": lambda: [callbacks.LearningRateFinder(num_training_steps=15)],
        "module": partial(Net, scheduler=None),
        "max_epochs": 2,
    },
    "checkpoint hooks": {"callbacks": lambda: [InCheckpoint()]},
}


@pytest.mark.parametrize("options", SETUPS.values(), ids=SETUPS)
def test_paused_at_every_step(options, tmp_path):
    options = {**options, "default_root_dir": tmp_path}
    plain, curve = lit.plain(**options)
    trainer = lit.finish(trial := new_trials()("a"), **options)
    assert (trial.history, trial.step) == (curve, plain.current_epoch)
    assert exactly(lit.outcome(trainer)) == exactly(lit.outcome(plain))
    assert exactly(dict(trial.load()["model"])) == exactly(lit.outcome(plain)[0])


@pytest.mark.parametrize("make", [stop_early, swa, pytest.param(ema, marks=lit.needs_2_6)])
def test_a_finished_trial_that_runs_again_is_left_as_it_was(make):
    first = lit.enter(trial := new_trials()("a"), pauses=False, callbacks=make)
    history, again = trial.history, lit.enter(trial, callbacks=make)
    assert (trial.status, trial.history) == ("complete", history)
    assert exactly(lit.outcome(again)) == exactly(lit.outcome(first))


@lit.needs_2_6
def test_a_finished_trial_trains_longer_from_its_unaveraged_weights():
    plain, curve = lit.plain(callbacks=ema)
    lit.enter(trial := new_trials()("a"), pauses=False, callbacks=ema, max_epochs=2)
    trainer = lit.enter(trial, pauses=False, callbacks=ema)
    assert trial.history == curve
    assert exactly(lit.outcome(trainer)) == exactly(lit.outcome(plain))


def test_a_trial_whose_last_epoch_is_not_foreseeable_trains_longer():
    options = {"max_epochs": -1, "reload_dataloaders_every_n_epochs": 1}
    lit.enter(trial := new_trials()("a"), False, max_steps=5, **options)
    trainer = lit.enter(trial, False, max_steps=10, **options)
    plain, _ = lit.plain(max_steps=10, **options)
    assert exactly(lit.outcome(trainer)) == exactly(lit.outcome(plain))


@pytest.mark.parametrize("how", ["enqueued", "forked", "run by hand"])
def test_a_trial_that_stopped_early_trains_on_with_more_patience(how):
    trial = new_trials()("a")
    lit.enter(trial, False, callbacks=stop_early, max_epochs=9)
    assert trial.step == 3
    if how == "enqueued":
        trial.enqueue()
    if how == "forked":
        trial = trial.fork("b")
    options = {"callbacks": partial(stop_early, 5), "max_epochs": 9}
    trainer = lit.finish(trial, **options)
    assert trial.step == 6
    assert exactly(lit.outcome(trainer)) == exactly(lit.outcome(lit.plain(**options)[0]))


def test_each_fold_is_one_call(tmp_path):
    def folds(name, fit):
        results = []
        for fold in range(2):
            trainer, module, data = lit.build(
                module=partial(Net, lr=0.01 * (fold + 1)),
                callbacks=lambda: [Decay(), *stop_early(1)],
                logger=pl.loggers.CSVLogger(tmp_path / name),
            )
            fit(trainer, module, **data)
            results.append((trainer.callback_metrics["val_loss"].item(), lit.outcome(trainer)))
        logs = sorted((tmp_path / name).rglob("metrics.csv"))
        return results, [log.read_text() for log in logs]

    def pausing(trainer, module, **data):
        trainer.callbacks.append(lit.hook(on_train_epoch_end=lambda *_: run.pause()))
        trialstore.lightning.fit(run, trainer, module, monitor="val_loss", **data)

    trial = new_trials()("a")
    for _ in range(4):
        with trial.run() as run:
            results = folds("trial", pausing)
    assert (trial.status, trial.step) == ("complete", 4)
    assert exactly(results) == exactly(folds("plain", pl.Trainer.fit))


def test_training_longer_from_within_an_epoch_warns():
    lit.enter(trial := new_trials()("a"), max_steps=7)
    lit.enter(trial, max_steps=7)
    with pytest.warns(TrialStoreWarning, match="max_steps ended step 2 of trial a within"):
        lit.enter(trial, max_steps=9)


def test_a_loader_that_depends_on_the_weights_warns_only_where_it_is_not_exact():
    class Mining(Net):
        def train_dataloader(self):
            rows = Noisy(40)
            hardest = (rows.x @ self.backbone[0].weight.T).sum(1).topk(20).indices
            return DataLoader(Subset(rows, hardest.tolist()), 4)

    options = {"module": Mining, "data": lambda: {"val_dataloaders": DataLoader(Noisy(8), 4)}}
    options.update(reload_dataloaders_every_n_epochs=2, max_epochs=5)
    trial = new_trials()("a")
    for _ in range(3):
        lit.enter(trial, **options)
    with pytest.warns(TrialStoreWarning, match=r"train_dataloader\(\) gave another loader"):
        lit.enter(trial, **options)
    lit.enter(trial, **options)
