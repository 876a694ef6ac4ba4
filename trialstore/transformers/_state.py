"""What a Transformers trainer changes as it trains, as tracked objects and ``run.state``."""

from __future__ import annotations

import inspect
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from transformers.trainer_callback import ExportableState

from trialstore import Run
from trialstore._adapters import data
from trialstore._adapters.callbacks import Callbacks, Group, by_name
from trialstore._adapters.hooks import warn
from trialstore.transformers._weights import pretrained_layout, trained_weights

KEY = "transformers"
_PROGRESS = (
    *("epoch", "global_step", "num_input_tokens_seen", "total_flos"),
    *("best_metric", "best_global_step"),
)
# What the next logged loss, and the final one, are computed from.
_SUMS = ("_total_loss_scalar", "_globalstep_last_logged", "current_flos")
# No two runs share these, and a checkpoint is the same in all.
_TIMES = ("_runtime", "_per_second", "_model_preparation_time")


def _get(callback: Any) -> Any:
    return callback.state().get("attributes") if isinstance(callback, ExportableState) else None


def _put(callback: Any, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        setattr(callback, name, value)


def _subclass_names(trainer: Any) -> set[str]:
    """The names that a subclass's methods use, and those of Transformers don't."""
    names: dict[bool, set[str]] = {True: set(), False: set()}
    for kind in type(trainer).__mro__:
        for method in filter(inspect.isfunction, vars(kind).values()):
            used = inspect.unwrap(method).__code__.co_names
            names[kind.__module__.startswith("transformers.")].update(used)
    return names[False] - names[True]


class TrainingState:
    """`saved` is empty unless the run resumes."""

    def __init__(self, run: Run, trainer: Any) -> None:
        self._run = run
        self._trainer = trainer
        self.saved: dict[str, Any] = run.saved_state().get(KEY, {})
        if run.resumed and not self.saved:
            warn(
                f"Step {run.step} of trial {run.trial.id} was not saved by "
                "trialstore.transformers.train, so the trainer counts its updates from 0."
            )
        self._best: dict[str, Any] | None = self.saved.pop("best", None)
        self._history: list[dict[str, Any]] = []

    @contextmanager
    def restoring(self) -> Iterator[None]:
        """Around ``run.start``."""
        trainer = self._trainer
        saved = self.saved
        names = ("data_collator", "train_dataset", "eval_dataset")
        loader = trainer.callback_handler.train_dataloader
        samplers = {name: getattr(loader, name, None) for name in ("sampler", "batch_sampler")}
        self.sources = data.Sources({**samplers, **{n: getattr(trainer, n) for n in names}})
        self.sources.warn_of_iterators()
        self._model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
        self._layout = pretrained_layout(self._model)
        named = by_name(trainer.callback_handler.callbacks, lambda each: type(each).__name__)
        callbacks = Callbacks(named, _get, _put)
        scaler = trainer.accelerator.scaler
        # Stands in for the trainer, whose other attributes are not for a run to save.
        self._own_names = _subclass_names(trainer)
        self._own = Group({})
        vars(self._own).update(self._own_attributes())
        self._run.track(
            model=self._model,
            optimizer=trainer.optimizer,
            scheduler=trainer.lr_scheduler,
            callbacks=callbacks,
            **({} if scaler is None else {"scaler": scaler}),
            **({"trainer": self._own} if self._own_names else {}),
        )
        self._sizes = saved.get("sizes") or callbacks.sizes()
        with callbacks.sparing_shared(self._sizes):
            yield
        if not saved:
            return
        self.sources.restore(saved["sources"])
        vars(trainer.state).update(saved["progress"], log_history=saved["log_history"])
        vars(trainer).update(saved["sums"])
        vars(trainer).update({k: v for k, v in vars(self._own).items() if k in self._own_names})
        trainer._tr_loss.fill_(saved["loss"])
        if self._best is not None:
            folder = os.path.join(trainer.args.output_dir, f"checkpoint-{self._best['step']}")
            trainer.state.best_model_checkpoint = folder if os.path.isdir(folder) else None

    def _own_attributes(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self._trainer).items() if k in self._own_names}

    def note_save(self) -> None:
        """The trainer's best model is the best of those that it saved.

        Its own copy won't do: another trial may write to the same folder, or another host resume.
        """
        trainer = self._trainer
        step = self._trainer.state.global_step
        if trainer.args.load_best_model_at_end and trainer.state.best_global_step == step:
            self._best = {"step": step, "weights": trained_weights(self._model, trainer.optimizer)}

    def load_best(self) -> None:
        if self._trainer.args.load_best_model_at_end and self._best is not None:
            self._model.load_state_dict(self._best["weights"], strict=False)

    def gather(self, place: dict[str, Any]) -> None:
        """Bring ``run.state`` up to date, for a step's end."""
        trainer = self._trainer
        state = self._trainer.state
        vars(self._own).update(self._own_attributes())
        self._history += (
            {key: value for key, value in row.items() if not key.endswith(_TIMES)}
            for row in state.log_history[len(self._history) :]
        )
        self._run.state[KEY] = {
            "place": place,
            "progress": {name: getattr(state, name) for name in _PROGRESS},
            "log_history": self._history,
            "sums": {name: getattr(trainer, name) for name in _SUMS},
            "loss": trainer._tr_loss.item(),
            "sources": self.sources.state(),
            "best": self._best,
            "sizes": self._sizes,
            "pretrained": self._layout,
        }
