"""Both adapters under DDP. The ranks are forked from one process that has done their imports."""

import gc
from importlib import import_module

import pytest
import torch
import torch.distributed as dist

import trialstore
from tests.helpers import processes, ranks
from tests.helpers.training import assert_same, experiment_at
from tests.torture.harness import forked


def _lightning(root):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    from tests.helpers import lit

    class Sharding(lit.Net):
        def configure_optimizers(self):
            return ZeroRedundancyOptimizer(self.parameters(), torch.optim.Adam, lr=0.05)

    size, pl = dist.get_world_size(), lit.lightning.pytorch
    for name, more in {
        "plain": dict,
        "zero": lambda: {"module": Sharding, "accumulate_grad_batches": 2},
        "logged": lambda: {
            "logger": pl.loggers.CSVLogger(root / "logs"),
            "callbacks": lambda: [pl.callbacks.EarlyStopping("mae", min_delta=9, patience=1)],
        },
    }.items():
        options = {"devices": size, "strategy": "ddp", "max_epochs": 3, "default_root_dir": root}
        expected = lit.plain(**options, **more())[0]
        dist.barrier()
        trial, verdicts = experiment_at(root).trial(name), 0
        while ranks.everyones(trial.status)[0] != "complete":
            trainer, verdicts = lit.enter(trial, **options, **more()), verdicts + 1
        assert verdicts == trial.step == expected.current_epoch > 1
        assert_same(trainer.lightning_module.state_dict(), expected.lightning_module.state_dict())
    assert len(list((root / "logs").glob("*/*"))) == 2  # the plain training's, and the trial's
    assert list(root.rglob("*.ckpt")) == []


def _transformers(root):
    from tests.helpers import hugging

    options = {"per_device_train_batch_size": 2, "eval_steps": 3, "ddp_backend": "gloo"}
    options |= {"ddp_find_unused_parameters": False}
    (expected := hugging.build(root / "plain", **options)).train()
    trial = experiment_at(root).trial(0)
    runs = 0
    # Every rank reads the status before any goes on to the next run.
    while ranks.everyones(trial.status)[0] != "complete":
        trainer = hugging.enter(trial, root / "out", **options)
        runs += 1
    assert runs == trial.step
    assert trainer.args.world_size == dist.get_world_size() and trial.step > 2
    assert_same(hugging.outcome(trainer), hugging.outcome(expected))

    def objective(trial, run):
        trainer = hugging.build(root / "apart", **options)
        trialstore.transformers.train(run, trainer, monitor="eval_loss")
        return run.value

    experiment = experiment_at(root / "search")
    search = {"n_trials": 3, "progress": False, "scheduler": trialstore.ASHA(1, 3)}
    with pytest.raises(trialstore.MisuseError, match="distributed=True"):
        trialstore.optimize(objective, experiment, **search)
    dist.barrier()
    study = trialstore.optimize(objective, experiment, **search, distributed=True)
    assert experiment.trial(study.best_trial).step == trial.step


def _launch(helper, work, folder):
    import_module(f"tests.helpers.{helper}"), import_module("torch.distributed.optim")
    gc.freeze()
    return sum(map(abs, ranks.launch(3, folder, work, folder, child=forked)))


@pytest.mark.parametrize(("helper", "work"), [("lit", _lightning), ("hugging", _transformers)])
def test_three_ranks_that_pause_at_each_step_end_as_the_trainer_alone_would(helper, work, tmp_path):
    assert processes.call(_launch, helper, work, tmp_path) == 0
