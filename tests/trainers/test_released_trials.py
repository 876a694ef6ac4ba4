"""Trials that the adapters of format 2 paused go on, and end as the plain trainers do."""

import shutil
from pathlib import Path

import pytest
import torch
import transformers

import trialstore
from tests.fixtures import make_trainers
from tests.helpers.stocked import cli

pytestmark = pytest.mark.filterwarnings("ignore", "error::trialstore.TrialStoreWarning")


@pytest.fixture
def experiment(request, tmp_path):
    fixture = Path(make_trainers.__file__).with_name(getattr(request, "param", "store-2-trainers"))
    root = shutil.copytree(fixture, tmp_path / "root")
    return trialstore.Store(root).experiment("task", "trainers")


@pytest.mark.parametrize("name", make_trainers.TRAININGS)
def test_a_paused_trial_resumes(name, experiment, tmp_path):
    train = make_trainers.TRAININGS[name]
    trial = experiment.trial(name)
    assert (trial.status, trial.step) == ("paused", make_trainers.PAUSE)
    with trial.run() as run:
        model = train(run, tmp_path)
    assert (trial.status, trial.step) == ("complete", 4)
    # The first steps were trained on another machine, which may round otherwise.
    expected = train(None, tmp_path).state_dict()
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("experiment", ["store-2-trainers", "store-3-trainers"], indirect=True)
def test_both_export(experiment, tmp_path):
    cli("export", experiment.trial("lightning").path, tmp_path / "a.ckpt")
    cli("export", experiment.trial("transformers").path, tmp_path / "a")
    auto = transformers.AutoModelForSequenceClassification
    loaded = {
        "lightning": make_trainers.Module.load_from_checkpoint(tmp_path / "a.ckpt"),
        "transformers": auto.from_pretrained(tmp_path / "a"),
    }
    for name, model in loaded.items():
        saved = experiment.trial(name).load()["model"]
        torch.testing.assert_close(model.state_dict(), saved, rtol=0, atol=0)
