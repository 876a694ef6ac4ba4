"""A tiny Lightning set-up, trained plainly or as a trial. Options choose what it has."""

import logging
import random

import lightning.pytorch
import numpy as np
import pytest
import torch
import torchmetrics
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, Dataset

import trialstore
from tests.helpers.training import seed

for _name in ("lightning.pytorch", "lightning.fabric", "pytorch_lightning"):
    logging.getLogger(_name).setLevel(logging.ERROR)

needs_2_6 = pytest.mark.skipif(
    not hasattr(lightning.pytorch.callbacks, "WeightAveraging"), reason="new in Lightning 2.6"
)


class Noisy(Dataset):
    """Draws from each of the global RNGs."""

    def __init__(self, size):
        self.x = torch.randn(size, 4, generator=torch.Generator().manual_seed(size))

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        noise = torch.randn(4) + random.random() + np.random.rand()
        return self.x[index] + noise / 20, self.x[index].sum(0, keepdim=True)


def loaders(**options):
    return {
        "train_dataloaders": DataLoader(Noisy(20), 4, shuffle=True, **options),
        "val_dataloaders": DataLoader(Noisy(8), 4),
    }


SCHEDULERS = {
    None: None,
    "epoch": lambda o, trainer: {"scheduler": lr_scheduler.StepLR(o, 2, 0.5)},
    "step": lambda o, trainer: {
        "scheduler": lr_scheduler.OneCycleLR(o, 0.1, trainer.estimated_stepping_batches),
        "interval": "step",
    },
    "plateau": lambda o, trainer: {
        "scheduler": lr_scheduler.ReduceLROnPlateau(o, "max", 0.5, patience=0),
        "monitor": "val_loss",
        "strict": False,
    },
}


def module_class(pl):
    class Net(pl.LightningModule):
        def __init__(self, lr=0.05, scheduler="epoch", width=8):
            super().__init__()
            self.save_hyperparameters()
            hidden = nn.Linear(4, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Dropout(0.2)
            self.backbone, self.head = nn.Sequential(*hidden), nn.Linear(width, 1)
            self.error = torchmetrics.MeanAbsoluteError()

        def forward(self, x):
            return self.head(self.backbone(x)).to(x.dtype)

        def training_step(self, batch, index):
            loss = nn.functional.mse_loss(self(batch[0]), batch[1])
            self.log("train_loss", loss, on_epoch=True)
            return loss

        def validation_step(self, batch, index):
            self.error(y := self(batch[0]), batch[1])
            self.log_dict({"val_loss": nn.functional.mse_loss(y, batch[1]), "mae": self.error})

        def configure_optimizers(self):
            trained = [each for each in self.parameters() if each.requires_grad]
            optimizer = torch.optim.Adam(trained, self.hparams.lr)
            if (make := SCHEDULERS[self.hparams.scheduler]) is None:
                return optimizer
            return {"optimizer": optimizer, "lr_scheduler": make(optimizer, self.trainer)}

    return Net


Net = module_class(lightning.pytorch)


def build(pl=lightning.pytorch, module=None, data=loaders, callbacks=list, kind=None, **options):
    """The trainer, the module, and the arguments of `fit`."""
    seed(0)
    module = (module or module_class(pl))()
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    options = {"max_epochs": 4, "accelerator": "cpu", **quiet, **options}
    return (kind or pl.Trainer)(callbacks=callbacks(), **options), module, data()


def hook(pl=lightning.pytorch, **hooks):
    return pl.callbacks.LambdaCallback(**hooks)


def plain(monitor="val_loss", **options):
    """The trainer, and the value that each epoch logged last."""
    trainer, module, arguments = build(enable_checkpointing=False, **options)
    curve = {}

    def note(trainer, module):
        if not trainer.sanity_checking and monitor in trainer.callback_metrics:
            curve[trainer.current_epoch + 1] = trainer.callback_metrics[monitor].item()

    moment = "on_validation_end" if monitor != "train_loss" else "on_train_epoch_end"
    trainer.callbacks.append(hook(options.get("pl", lightning.pytorch), **{moment: note}))
    trainer.fit(module, **arguments)
    return trainer, curve


def enter(trial, pauses=True, monitor="val_loss", **options):
    """One run, which pauses after an epoch. Returns the trainer."""
    with trial.run() as run:
        trainer, module, arguments = build(**options)
        if pauses:
            pl = options.get("pl", lightning.pytorch)
            trainer.callbacks.append(hook(pl, on_train_epoch_end=lambda *_: run.pause()))
        trialstore.lightning.fit(run, trainer, module, monitor=monitor, **arguments)
    return trainer


def finish(trial, **options):
    """Run it until it is complete. Returns the last trainer."""
    while True:
        step, trainer = trial.step, enter(trial, **options)
        if trial.status == "complete":
            return trainer
        assert (trial.status, trial.step) == ("paused", step + 1)


def outcome(trainer):
    optimizers = [each.state_dict() for each in trainer.optimizers]
    return dict(trainer.lightning_module.state_dict()), optimizers, trainer.global_step
