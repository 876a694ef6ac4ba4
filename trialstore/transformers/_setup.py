"""Check a Transformers trainer before it trains, and put it on its worker's device."""

from __future__ import annotations

from typing import Any

import torch
import transformers

from trialstore import MisuseError, Run
from trialstore._adapters.devices import assigned_device, wrong_device
from trialstore._adapters.patches import missing
from trialstore._adapters.steps import TrainerUnfitError
from trialstore._errors import warn


def check(trainer: Any, train_arguments: dict[str, Any]) -> None:
    """Refuse a trainer that can't run as a trial, and warn of one that can't resume exactly."""
    if not isinstance(trainer, transformers.Trainer):
        raise MisuseError(
            f"train takes a Transformers Trainer after the run, not {type(trainer).__name__}."
        )
    hooks = "get_batch_samples", "set_initial_training_values", "_load_from_checkpoint"
    if absent := missing(trainer, *hooks):
        raise TrainerUnfitError(
            f"The Trainer of Transformers {transformers.__version__} has no {absent[0]}, which a "
            "resume needs. Install a release that trialstore's manual names."
        )
    args: Any = trainer.args
    if train_arguments.get("resume_from_checkpoint"):
        raise MisuseError(
            "Leave out resume_from_checkpoint: the trial resumes from its own checkpoint. To "
            "start from other weights, load them into the model first."
        )
    if train_arguments.get("trial") is not None:
        raise MisuseError(
            "Leave out trial, which turns on Optuna's own pruning. train reports `monitor` "
            "itself, and the scheduler or the study's pruner decides."
        )
    if args.eval_strategy == "no":
        raise MisuseError(
            'The trainer has no evaluation to end a step at. Set eval_strategy to "epoch" or '
            '"steps", and give it an eval_dataset.'
        )
    if trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled:
        raise MisuseError(
            "trialstore.transformers.train does not support DeepSpeed or FSDP. Train in one "
            "process, or with DDP under torchrun."
        )
    if args.auto_find_batch_size:
        raise MisuseError(
            "auto_find_batch_size starts training over, which a trial can't. Choose a batch size."
        )
    if args.dataloader_persistent_workers:
        warn(
            "With dataloader_persistent_workers=True, the workers' random state can't be saved, "
            "so a resume is not exact. Set it to False."
        )
    if args.dataloader_num_workers and not getattr(args, "dataloader_in_order", True):
        warn(
            "With dataloader_in_order=False, no two runs see the same order of batches. Set it "
            "to True for exact resumes."
        )
    if "layerwise" in args.optim or "lomo" in args.optim:
        warn(
            f"optim={args.optim.value!r} keeps its state out of reach, so a resume is not exact. "
            "Choose another optimizer."
        )


def use_workers_device(run: Run, trainer: Any) -> None:
    """Have the trainer use its worker's GPU alone.

    Transformers has no option for that. It takes the first GPU, spreads over all that it sees, and
    multiplies the batch by their number.
    """
    args = trainer.args
    first = args.device
    device = assigned_device(run)
    if device is None or (first == device and args.n_gpu <= 1):
        return
    if first.type != device.type:
        raise wrong_device(device, first, "Leave out use_cpu, or leave out devices.")
    if args.world_size > 1:
        raise wrong_device(device, first, "A rank takes the GPU of its number: leave out devices.")
    if missing(trainer, "args._setup_devices", "args._n_gpu", "_train_batch_size"):
        raise wrong_device(
            device, first, "Start one process for each GPU, each with its own CUDA_VISIBLE_DEVICES."
        )
    # A subclass may have more modules than the model, such as a loss or a reference model.
    for module in {each for each in vars(trainer).values() if isinstance(each, torch.nn.Module)}:
        _move(module, device)
    args._setup_devices = device
    args._n_gpu = 1
    args.distributed_state.device = device
    trainer.accelerator.state.device = device
    trainer._train_batch_size = args.train_batch_size
    torch.get_device_module(device).set_device(device)


def _move(module: torch.nn.Module, device: torch.device) -> None:
    elsewhere = [each.device for each in module.parameters() if each.device != device]
    is_placed = getattr(module, "hf_device_map", None) or getattr(module, "is_quantized", False)
    if elsewhere and is_placed:
        raise wrong_device(device, elsewhere[0], 'Load the model with device_map={"": run.device}.')
    if elsewhere:
        module.to(device)
