"""Each worker's trainer takes that worker's GPU. Two GPUs are imitated, and nothing trains."""

import lightning.pytorch as pl
import pytest
import torch

import trialstore
from tests.helpers import hugging, lit
from tests.helpers.resuming import new_trials
from trialstore import MisuseError

SECOND = torch.device("cuda:1")


@pytest.fixture
def run():
    with new_trials()("a").run() as run:
        run.device = SECOND
        yield run


def test_lightning_takes_the_workers_gpu(run, monkeypatch):
    monkeypatch.setattr(pl.accelerators.CUDAAccelerator, "is_available", lambda *_: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    trainer, module, data = lit.build(accelerator="cuda", devices=1)
    assert trainer.strategy.root_device == torch.device("cuda:0")
    used = []
    trainer.fit = lambda *_, **__: used.append(trainer.strategy.root_device)
    trialstore.lightning.fit(run, trainer, module, monitor="val_loss", **data)
    assert used == [SECOND]


@pytest.fixture
def spread_trainer(tmp_path, monkeypatch):
    """A trainer as Transformers builds it where it sees two GPUs."""
    with monkeypatch.context() as machine:
        machine.setattr(torch.cuda, "device_count", lambda: 2)
        machine.setenv("ACCELERATE_TORCH_DEVICE", "cuda:0")
        machine.setattr(torch.cuda, "set_device", lambda device: None)
        machine.setattr(torch.nn.Module, "to", lambda module, device: module)
        trainer = hugging.build(tmp_path, use_cpu=False)
        assert (trainer.args.device.index, trainer.args.train_batch_size) == (0, 8)
        yield trainer
    hugging.build(tmp_path)  # Accelerate keeps its device for the whole process


def test_transformers_takes_the_workers_gpu_alone(run, spread_trainer, monkeypatch):
    trainer = spread_trainer
    moves = []
    trainer.model.to = moves.append
    monkeypatch.setattr(torch.cuda, "set_device", moves.append)
    trainer.train = trainer.get_train_dataloader
    loader = trialstore.transformers.train(run, trainer, monitor="loss")
    assert moves == [SECOND, SECOND]  # the model, and the current device
    assert trainer.args.device == trainer.accelerator.device == loader.device == SECOND
    assert (trainer.args.n_gpu, loader.total_batch_size) == (1, 4)


def test_a_model_that_was_loaded_onto_another_device_is_refused(run, spread_trainer):
    spread_trainer.model.hf_device_map = {"": 0}
    with pytest.raises(MisuseError, match=r"gave this worker cuda:1.*device_map"):
        trialstore.transformers.train(run, spread_trainer, monitor="loss")


def test_a_trainer_that_is_tied_to_the_cpu_is_refused(run, tmp_path):
    trainer, module, data = lit.build()
    with pytest.raises(MisuseError, match="cuda:1, but its trainer is on cpu"):
        trialstore.lightning.fit(run, trainer, module, monitor="val_loss", **data)
    with pytest.raises(MisuseError, match="cuda:1, but its trainer is on cpu"):
        trialstore.transformers.train(run, hugging.build(tmp_path), monitor="loss")
