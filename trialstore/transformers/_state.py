"""What a Transformers trainer changes as it trains, as tracked objects and ``run.state``."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers.trainer_callback import ExportableState

from trialstore import _leftovers
from trialstore._adapters import data
from trialstore._adapters.patience import Patience
from trialstore._adapters.steps import Stepper
from trialstore._adapters.tracking import Group, SubclassPart, by_name, is_librarys, package_of
from trialstore.transformers._export import describe_folder
from trialstore.transformers._losses import LossSums

_PROGRESS = (
    "epoch",
    "global_step",
    "num_input_tokens_seen",
    "total_flos",
    "best_metric",
    "best_global_step",
)
_TIMES = ("_runtime", "_per_second", "_model_preparation_time")


def without_times(metrics: dict[str, Any]) -> dict[str, Any]:
    """No two runs take the same time, and what a trial keeps is the same in all."""
    return {name: value for name, value in metrics.items() if not name.endswith(_TIMES)}


def _get(callback: Any) -> Any:
    return callback.state().get("attributes") if isinstance(callback, ExportableState) else None


def _put(callback: Any, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        setattr(callback, name, value)


def _only_reports(callback: Any) -> bool:
    """Whether it is a library's own that only shows or sends what it is told."""
    is_known = package_of(type(callback)) in ("transformers", "sentence_transformers")
    return is_known and not _get(callback)


def _updated_by(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [each for group in optimizer.param_groups for each in group["params"]]


def _trained_weights(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """A copy of all that training can change, which leaves out a frozen base."""
    updated = {id(each) for each in _updated_by(optimizer)}
    frozen = {id(each) for each in model.parameters() if not each.requires_grad} - updated
    own = {id(each) for each in (*model.parameters(), *model.buffers())} - frozen
    trained = {k: v for k, v in model.state_dict(keep_vars=True).items() if id(v) in own}
    tensors = {id(each): each for each in trained.values()}  # tied weights stay one
    copies = {key: each.detach().to("cpu", copy=True) for key, each in tensors.items()}
    return {name: copies[id(each)] for name, each in trained.items()}


class TransformersState:
    """All that a trial keeps of a Transformers trainer, but for its position in the data."""

    def __init__(self, stepper: Stepper, trainer: Any) -> None:
        self._run = stepper.run
        self._saved = stepper.saved
        self._trainer = trainer
        self._callbacks = by_name(trainer.callback_handler.callbacks, lambda x: type(x).__name__)
        self._loads_best: bool = trainer.args.load_best_model_at_end
        self._best: dict[str, Any] | None = self._saved.pop("best", None)
        self._history: list[dict[str, Any]] = []
        self.patience = Patience(self._callbacks, self._saved.get("patience", {}))
        self.losses = LossSums(trainer)

    @contextmanager
    def restoring(self) -> Iterator[list[Any]]:
        """Track the trainer's objects before ``run.start``, and restore the rest after it.

        Yields what the run is to ignore in them.
        """
        trainer = self._trainer
        loader = trainer.callback_handler.train_dataloader
        sources = {name: getattr(loader, name, None) for name in ("sampler", "batch_sampler")}
        for name in "data_collator", "train_dataset", "eval_dataset":
            sources[name] = getattr(trainer, name)
        self.sources = data.Sources(sources)
        self.sources.warn_of_iterators()
        self._model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
        processor = trainer.processing_class
        if processor is None:
            processor = getattr(trainer.data_collator, "tokenizer", None)
        with data.keeping_global_rngs():
            self._folder = describe_folder(self._model, processor)
        _leftovers.note(self._model)
        self._subclass = SubclassPart(trainer)
        yield self._track()
        if self._saved:
            self._restore()

    def _track(self) -> list[Any]:
        """Track the trainer's objects, and return what the run is to ignore in them."""
        trainer = self._trainer
        names = "state", "control", "accelerator", "callback_handler"
        parts = {name: getattr(trainer, name) for name in names}
        parts.update(trainer=trainer, loader=trainer.callback_handler.train_dataloader)
        callbacks = Group({**self._callbacks, "arguments": trainer.args}, _get, _put, parts)
        self._run.track(
            model=self._model,
            optimizer=trainer.optimizer,
            scheduler=trainer.lr_scheduler,
            callbacks=callbacks,
        )
        if trainer.accelerator.scaler is not None:
            self._run.track(scaler=trainer.accelerator.scaler)
        if not is_librarys(type(trainer)):
            self._run.track(trainer=self._subclass.stand_in)
        reporters = filter(_only_reports, self._callbacks.values())
        # This copy of the arguments is for a model card, and may have a folder named for the time.
        return [*reporters, *callbacks.machinery, "model.model_card_data.all_hyperparameters"]

    def _restore(self) -> None:
        trainer = self._trainer
        saved = self._saved
        self.sources.restore(saved["sources"])
        self._subclass.copy_to_object()
        self.patience.renew()
        self.losses.restore(saved)
        parameters = _updated_by(trainer.optimizer)
        for index, gradient in saved.get("gradients", {}).items():
            parameters[index].grad = gradient.to(parameters[index].device)
        vars(trainer.state).update(saved["progress"], log_history=saved["log_history"])
        if self._best is not None:
            folder = os.path.join(trainer.args.output_dir, f"checkpoint-{self._best['step']}")
            trainer.state.best_model_checkpoint = folder if os.path.isdir(folder) else None

    def note_save(self) -> None:
        """Keep the weights if they are the best. The trainer's best is among those that it saved.

        Its own copy won't do: another trial may write to the same folder, or another host resume.
        """
        state = self._trainer.state
        if self._loads_best and state.best_global_step == state.global_step:
            weights = _trained_weights(self._model, self._trainer.optimizer)
            self._best = {"step": state.global_step, "weights": weights}

    def load_best(self) -> None:
        if self._loads_best and self._best is not None:
            self._model.load_state_dict(self._best["weights"], strict=False)

    def gather(self) -> dict[str, Any]:
        """What goes in ``run.state`` at a step's end."""
        state = self._trainer.state
        self._subclass.copy_from_object()
        self._history += map(without_times, state.log_history[len(self._history) :])
        # The trainer clears only the model's gradients. Those of a loss's own weights add up.
        parameters = enumerate(_updated_by(self._trainer.optimizer))
        return {
            **self.losses.state(),
            "gradients": {index: each.grad for index, each in parameters if each.grad is not None},
            "progress": {name: getattr(state, name) for name in _PROGRESS},
            "log_history": self._history,
            "sources": self.sources.state(),
            "best": self._best,
            "patience": self.patience.built,
            "pretrained": self._folder,
        }
