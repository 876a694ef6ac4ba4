"""ASHA over a Lightning module, on handwritten digits. Kill it at any moment and run it again.

Needs `pip install "trialstore[lightning]" scikit-learn`.
"""

import itertools
import logging
import warnings

import lightning as L
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

import trialstore

QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}

digits = load_digits()
images = torch.tensor(digits.images / 16, dtype=torch.float32).unsqueeze(1)
everything = TensorDataset(images, torch.tensor(digits.target))
train, validation = random_split(everything, [0.75, 0.25], torch.Generator().manual_seed(0))


class Classifier(L.LightningModule):
    def __init__(self, lr, dropout):
        super().__init__()
        self.save_hyperparameters()
        self.layers = nn.Sequential(
            nn.Conv2d(1, 16, 3),
            nn.BatchNorm2d(16),
            nn.ReLU(),
            nn.Conv2d(16, 32, 3),
            nn.ReLU(),
            nn.Flatten(),
            nn.Dropout(dropout),
            nn.Linear(32 * 4 * 4, 10),
        )

    def training_step(self, batch):
        return nn.functional.cross_entropy(self.layers(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("val_loss", nn.functional.cross_entropy(self.layers(batch[0]), batch[1]))

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), self.hparams.lr)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.max_epochs)
        return [optimizer], [schedule]


def main(rates=(3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1), dropouts=(0.1, 0.3, 0.5), epochs=27):
    def objective(trial, run):
        lr = trial.suggest_float("lr", 1e-4, 1e-1, log=True)
        module = Classifier(lr, trial.suggest_float("dropout", 0, 0.5))
        trainer = L.Trainer(max_epochs=epochs, devices=1, **QUIET)
        trialstore.lightning.fit(
            run,
            trainer,
            module,
            monitor="val_loss",
            train_dataloaders=DataLoader(train, 16, shuffle=True),
            val_dataloaders=DataLoader(validation, 256),
        )
        return run.value

    experiment = trialstore.Store("runs").experiment("digits", "lightning")
    # A sampler is reseeded after a restart. With a queue, a killed search ends as it would have.
    study = trialstore.open_study(experiment)
    grid = [*itertools.product(rates, dropouts)]
    for lr, dropout in grid:
        study.enqueue_trial({"lr": lr, "dropout": dropout}, skip_if_exists=True)
    scheduler = trialstore.ASHA()
    trialstore.optimize(objective, experiment, n_trials=len(grid), scheduler=scheduler, seed=0)

    best = experiment.best()
    module = Classifier(**best.trial.params).eval()
    best.restore(model=module)
    x, y = validation[:]
    accuracy = (module.layers(x).argmax(1) == y).float().mean()
    print(f"Best trial: {best.trial.id} at epoch {best.step}, with {best.trial.params}")
    print(f"Validation loss {best.value:.6f}, accuracy {accuracy:.4f}")


if __name__ == "__main__":
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", module="lightning")  # its advice, once for each run
    main()
