"""A search that is killed midway and run again ends as it would have, and its result loads."""

import importlib
import multiprocessing
import os
import signal
import warnings

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.cli import LightningCLI

import trialstore
from tests.helpers import extensions, lit
from tests.helpers.sameness import exactly
from tests.helpers.searching import experiment_at
from tests.helpers.stocked import cli

pytestmark = pytest.mark.filterwarnings("ignore", "error::trialstore.TrialStoreWarning")
RATES = 0.001, 0.03, 0.01
SENTENCES = ["a b c", "n m"]
POINTS = lit.Noisy(3).x


class Regressor(lit.Net):
    def __init__(self, lr: float = 0.05, scheduler: str = "epoch", width: int = 8):
        super().__init__(lr, scheduler, width)


class Points(pl.LightningDataModule):
    def __init__(self, batch_size: int = 4):
        super().__init__()
        self.save_hyperparameters()

    def train_dataloader(self):
        return torch.utils.data.DataLoader(lit.Noisy(20), self.hparams.batch_size, shuffle=True)

    def val_dataloader(self):
        return lit.loaders()["val_dataloaders"]


def from_the_command_line(run, lr, folder):
    """Train, and return the predictions."""
    trainer = {"max_epochs": 3, "accelerator": "cpu", "enable_progress_bar": False}
    config = {"seed_everything": 0, "model": {"lr": lr, "width": 5}, "trainer": trainer}
    parts = LightningCLI(Regressor, Points, args=config, run=False)
    trialstore.lightning.fit(
        run, parts.trainer, parts.model, monitor="val_loss", datamodule=parts.datamodule
    )
    return parts.model.eval()(POINTS)


def sentence_encoder(run, lr, folder):
    trainer = extensions.sentence_encoder(folder, learning_rate=lr)
    trialstore.transformers.train(run, trainer, monitor="pairs_loss")
    return trainer.model.encode(SENTENCES, convert_to_tensor=True)


def predictions_of_checkpoint(path):
    return Regressor.load_from_checkpoint(path).eval()(POINTS)


def predictions_of_folder(path):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(path), device="cpu").encode(SENTENCES, convert_to_tensor=True)


def search(train, folder, dies):
    def objective(trial, run):
        def die_in_a_second_step(*arguments, **options):
            if run.step == 2 and trial.number > 0:
                os.kill(os.getpid(), signal.SIGKILL)
            return trialstore.Run.end_step(run, *arguments, **options)

        if dies:
            run.end_step = die_in_a_second_step
        predictions = train(run, trial.suggest_float("lr", 1e-4, 1), folder)
        run.trial.storage.save("predictions", predictions.detach())
        return run.value

    torch.set_num_threads(1)  # a fork has none of its parent's threads
    warnings.simplefilter("error", trialstore.TrialStoreWarning)
    folder.mkdir(exist_ok=True)
    os.chdir(folder)
    experiment = experiment_at(folder / "store")
    study = trialstore.open_study(experiment)
    for lr in RATES:
        study.enqueue_trial({"lr": lr}, skip_if_exists=True)
    options = {"n_trials": len(RATES), "seed": 0, "progress": False}
    trialstore.optimize(objective, experiment, scheduler=trialstore.ASHA(1, 2), **options)


@pytest.mark.parametrize(
    ("train", "export", "predict"),
    [
        (from_the_command_line, "best.ckpt", predictions_of_checkpoint),
        (sentence_encoder, "best", predictions_of_folder),
    ],
    ids=["LightningCLI", "sentence-transformers"],
)
@pytest.mark.usefixtures("offline")
def test_a_killed_search_ends_alike_and_its_export_predicts_alike(train, export, predict, tmp_path):
    def results(name):
        trials = experiment_at(tmp_path / name / "store").trials()
        return [(t.status, t.history, t.metrics, exactly(t.load()["model"])) for t in trials]

    importlib.import_module("sentence_transformers")  # once, for all the forks
    # Where there is an accelerator, autograd refuses a fork of a process that has trained.
    context = multiprocessing.get_context("spawn" if torch.accelerator.is_available() else "fork")
    for name, dies in ("straight", False), ("killed", True), ("killed", False):
        process = context.Process(target=search, args=(train, tmp_path / name, dies))
        process.start()
        process.join()
        assert process.exitcode == (-signal.SIGKILL if dies else 0)
    assert results("killed") == results("straight")

    best = experiment_at(tmp_path / "killed" / "store").best()
    cli("export", best.trial.path, tmp_path / export, "--step", best.trial.step)
    assert torch.equal(predict(tmp_path / export), best.trial.storage.load("predictions"))
