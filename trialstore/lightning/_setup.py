"""Check a Lightning trainer before it trains, and put it on its worker's device."""

from __future__ import annotations

import importlib
from typing import Any

import torch.distributed as dist

from trialstore import MisuseError, Run
from trialstore._adapters.devices import assigned_device, wrong_device
from trialstore._adapters.patches import missing
from trialstore._adapters.steps import TrainerUnfitError
from trialstore._errors import warn
from trialstore.lightning._position import TRACKERS

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
# The private names that a resume needs of each averaging callback.
_AVERAGING = {
    "WeightAveraging": ["_average_model"],
    "StochasticWeightAveraging": ["_scheduler_state"],
}


def package_of(trainer: Any) -> Any:
    """The package that `trainer` is from, since Lightning has two import names."""
    for kind in type(trainer).__mro__:
        for name in _PACKAGES:
            if kind.__module__ == f"{name}.trainer.trainer":
                return importlib.import_module(name)
    raise MisuseError(f"fit takes a Lightning Trainer after the run, not {type(trainer).__name__}.")


def check(pl: Any, trainer: Any, fit_arguments: dict[str, Any]) -> None:
    """Refuse a trainer that can't run as a trial."""
    if absent := missing(trainer, *TRACKERS.values()):
        raise TrainerUnfitError(
            f"The Trainer of Lightning {pl.__version__} has no {absent[0]}, which a resume needs. "
            "Install a release that trialstore's manual names."
        )
    if fit_arguments.get("ckpt_path") or trainer.ckpt_path:
        raise MisuseError(
            "Leave out ckpt_path: the trial resumes from its own checkpoint. To start from "
            "other weights, load them into the module first."
        )
    if not isinstance(trainer.strategy, pl.strategies.SingleDeviceStrategy):
        _check_ranks(pl.strategies, trainer.strategy)
    if trainer.global_step:
        raise MisuseError("This Trainer has been fitted before. Make a new one for each call.")


def _check_ranks(kinds: Any, strategy: Any) -> None:
    if not isinstance(strategy, kinds.DDPStrategy) or isinstance(strategy, kinds.DeepSpeedStrategy):
        raise MisuseError(
            f"trialstore.lightning.fit does not support {type(strategy).__name__}. Train on one "
            'device, or with strategy="ddp" under torchrun.'
        )
    is_launched = strategy.cluster_environment.creates_processes_externally
    spawns = getattr(strategy, "_start_method", "popen") != "popen"
    if spawns or not (is_launched and dist.is_initialized()):
        raise MisuseError(
            "Lightning can't start the ranks itself, since all of them must enter the run. Start "
            "the script with torchrun, call torch.distributed.init_process_group() first, and pass "
            'strategy="ddp". Or pass Trainer(devices=1), and no strategy.'
        )


def check_attached(pl: Any, trainer: Any) -> None:
    """Check the rest, once the trainer has the module's own callbacks too."""
    if trainer.ckpt_path:
        raise TrainerUnfitError(
            f"Lightning has loaded {trainer.ckpt_path} by itself. Move that file away: the trial "
            "resumes from its own checkpoint."
        )
    for kind, names in _AVERAGING.items():
        for callback in trainer.callbacks:
            if isinstance(callback, getattr(pl.callbacks, kind, ())) and missing(callback, *names):
                raise TrainerUnfitError(
                    f"The {kind} of Lightning {pl.__version__} keeps its average out of reach, so "
                    "it can't be resumed. Install a release that trialstore's manual names."
                )
    for callback in trainer.callbacks:
        if any(kind.__name__ == "PyTorchLightningPruningCallback" for kind in type(callback).mro()):
            raise MisuseError(
                "Take PyTorchLightningPruningCallback out of the callbacks. fit reports `monitor` "
                "itself, and the scheduler or the study's pruner decides."
            )
        if isinstance(callback, pl.callbacks.ModelPruning):
            warn(
                "ModelPruning changes the module's structure as it trains, so a trial that has "
                "pruned a layer can't be resumed. Take it out of the callbacks, and prune the "
                "model after the search."
            )


def use_workers_device(pl: Any, run: Run, trainer: Any) -> None:
    """Have the trainer use its worker's GPU. By itself, ``devices=1`` always takes the first."""
    strategy = trainer.strategy
    device = assigned_device(run)
    if device is None or strategy.root_device == device:
        return
    if strategy.root_device.type != device.type:
        way_out = "Leave out the Trainer's accelerator, or leave out optimize's devices."
        raise wrong_device(device, strategy.root_device, way_out)
    if not isinstance(strategy, pl.strategies.SingleDeviceStrategy):
        way_out = "Give the Trainer and optimize the same devices."
        raise wrong_device(device, strategy.root_device, way_out)
    if missing(strategy, "_root_device"):
        way_out = "Pass Trainer(devices=[run.device.index])."
        raise wrong_device(device, strategy.root_device, way_out)
    strategy._root_device = device
