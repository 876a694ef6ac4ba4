"""What a Lightning trainer changes as it trains, as tracked objects and ``run.state``."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from trialstore import InMemoryStorage, Run, UnsupportedStateError
from trialstore._adapters import data
from trialstore._adapters.callbacks import Callbacks, by_name
from trialstore._adapters.hooks import Patches, warn
from trialstore.lightning._loaders import Loaders, move_to, position
from trialstore.lightning._outputs import is_about_outputs

KEY = "lightning"
# The trainer's arguments that a callback may change as it goes.
_SETTINGS = (
    *("accumulate_grad_batches", "gradient_clip_val", "limit_train_batches"),
    *("check_val_every_n_epoch", "val_check_interval", "limit_val_batches"),
)


def overrides(obj: Any, hook: str) -> bool:
    """Whether the hook is the user's."""
    package = getattr(getattr(obj, hook), "__module__", "").partition(".")[0]
    return package not in ("lightning", "pytorch_lightning")


def _numbered(name: str, objects: list[Any]) -> dict[str, Any]:
    return {f"{name}_{index}" if index else name: each for index, each in enumerate(objects)}


def _unsharded(optimizer: Any) -> Any:
    """A ZeroRedundancyOptimizer has no state dict until it is gathered, but its inner one has."""
    return optimizer.optim if hasattr(optimizer, "consolidate_state_dict") else optimizer


def _is_plain(value: Any) -> bool:
    try:
        return InMemoryStorage("bytes").save("probe", value)
    except UnsupportedStateError:
        return False


class TrainingState:
    def __init__(self, pl: Any, run: Run, trainer: Any) -> None:
        self._pl = pl
        self._run = run
        self._trainer = trainer
        self._saved: dict[str, Any] = run.saved_state().get(KEY, {})
        if run.resumed and not self._saved:
            warn(
                f"Step {run.step} of trial {run.trial.id} was not saved by "
                "trialstore.lightning.fit, so the trainer counts its epochs from 0."
            )
        self._unaveraged: dict[str, Any] | None = None

    @property
    def saved_global_step(self) -> int:
        return int(self._saved["checkpoint"]["global_step"]) if self._saved else 0

    @property
    def ended_at_a_limit(self) -> bool:
        return bool(self._saved and self._saved["is_last"] and not self._saved["should_stop"])

    @property
    def _module(self) -> Any:
        return self._trainer.lightning_module

    def _of_kind(self, kind: str) -> list[Any]:
        kinds = getattr(self._pl.callbacks, kind, ())
        return [each for each in self._trainer.callbacks if isinstance(each, kinds)]

    @contextmanager
    def restoring(self, patches: Patches) -> Iterator[None]:
        """Around ``run.start``."""
        trainer = self._trainer
        saved = self._saved
        self._loaders = Loaders(self._run, trainer, patches)
        self._optimizers = self._optimizers_and_schedulers()
        self._settings = {k: v for k, v in vars(trainer).items() if k in _SETTINGS}
        self._description = self._describe()
        if saved:
            self._loaders.rebuild(saved["loaders"])
            move_to(trainer, saved["position"])
            # As in Lightning's own resume, these come before the weights.
            self._call_hooks("on_load_checkpoint", {**self._checkpoint(), **saved["checkpoint"]})
        callbacks = self._track()
        self._sizes = saved.get("sizes") or callbacks.sizes()
        with callbacks.sparing_shared(self._sizes):
            yield
        if saved:
            self._loaders.restore(saved["loaders"])
            self._module.hparams.update(saved["hparams"])
            # A tuner leaves the loops restarting, which an epoch would have ended.
            epoch_loop = trainer.fit_loop.epoch_loop
            for loop in trainer.fit_loop, epoch_loop, epoch_loop.val_loop:
                loop.on_iteration_done()
            # A plateau scheduler reads the last value, also in an epoch that logs none.
            trainer.callback_metrics.update(saved["metrics"])
            trainer.should_stop = saved["should_stop"]
            for name, value in {**self._settings, **saved["settings"]}.items():
                setattr(trainer, name, value)

    def _optimizers_and_schedulers(self) -> list[Any]:
        # SWA swaps in a scheduler of its own, which `go_on` sees to.
        swaps = self._of_kind("StochasticWeightAveraging")
        configs = [] if swaps else self._trainer.lr_scheduler_configs
        return [*self._trainer.optimizers, *(each.scheduler for each in configs)]

    def _track(self) -> Callbacks:
        trainer = self._trainer
        own = (each for each in trainer.callbacks if not is_about_outputs(self._pl, each))
        callbacks = Callbacks(by_name(own, lambda each: each.state_key), self._get, self._put)
        averages = [each._average_model.module for each in self._of_kind("WeightAveraging")]
        self._run.track(
            model=self._module,
            callbacks=callbacks,
            precision=Callbacks({"plugin": trainer.precision_plugin}, self._get, self._put),
            **_numbered("optimizer", trainer.optimizers),
            **_numbered("scheduler", [each.scheduler for each in trainer.lr_scheduler_configs]),
            **_numbered("averaged_model", averages),
            **({} if trainer.datamodule is None else {"datamodule": trainer.datamodule}),
        )
        self._loaders.track()
        return callbacks

    def _get(self, callback: Any) -> Any:
        state = callback.state_dict()
        if callback in self._of_kind("WeightAveraging"):
            return {**state, "n_averaged": int(callback._average_model.n_averaged)}
        if callback in self._of_kind("StochasticWeightAveraging") and state["scheduler_state"]:
            # In older versions of torch, SWALR's state has a function.
            state["scheduler_state"].pop("anneal_func", None)
        return state

    def _put(self, callback: Any, state: Any) -> None:
        if callback in self._of_kind("WeightAveraging"):
            callback._average_model.n_averaged.fill_(state["n_averaged"])
        callback.load_state_dict(state)

    def go_on(self) -> None:
        """Restore what only further training needs."""
        if not (saved := self._saved):
            return
        self._loaders.warn_of_differences()
        if saved["cut_short"]:
            warn(
                f"max_steps ended step {self._run.step} of trial {self._run.trial.id} within its "
                "epoch. Training goes on with the next epoch, so it won't equal one longer "
                "training. For that, make max_steps a whole number of epochs."
            )
        if saved["unaveraged"]:
            self._module.load_state_dict(saved["unaveraged"])
        for name, parameter in self._module.named_parameters():
            if name in saved["gradients"]:
                parameter.grad = saved["gradients"][name].to(parameter.device)
        for swa in self._of_kind("StochasticWeightAveraging"):
            if swa._scheduler_state is not None:
                self._restart_swa(swa)
        self._saved = {}

    def _restart_swa(self, swa: Any) -> None:
        """Have it swap its scheduler in, but undo the step that a new scheduler takes."""
        groups = self._trainer.optimizers[0].param_groups
        settings = [{k: copy.copy(v) for k, v in g.items() if k != "params"} for g in groups]
        with Patches() as patches:
            patches.set(self._trainer.fit_loop.epoch_progress.current, "completed", swa.swa_start)
            swa.on_train_epoch_start(self._trainer, self._module)
        for group, own in zip(groups, settings, strict=True):
            group.update(own)

    def before_train_end(self) -> None:
        """Keep the weights that an average is about to replace, in case it is trained longer."""
        if self._of_kind("WeightAveraging"):
            self._unaveraged = copy.deepcopy(self._module.state_dict())

    def gather(self, last: bool) -> None:
        """Bring ``run.state`` up to date, for a step's end."""
        trainer = self._trainer
        module = self._module
        if (present := self._optimizers_and_schedulers()) != self._optimizers:
            self._optimizers = present
            warn(
                "The trainer's optimizers or schedulers were replaced as it trained. A resume has "
                "those of configure_optimizers again, and is not exact. Change the groups, or use "
                "SequentialLR."
            )
        settings = {name: getattr(trainer, name) for name in self._settings}
        is_whole = trainer.is_last_batch or (
            trainer.fit_loop.epoch_loop.batch_progress.current.ready >= trainer.num_training_batches
        )
        # Under automatic optimization, an epoch starts by dropping them.
        by_hand = () if module.automatic_optimization else module.named_parameters()
        self._run.state[KEY] = {
            "checkpoint": {**self._description, **self._hooks_additions(), **self._counts()},
            "position": position(trainer),
            "loaders": self._loaders.state(),
            "metrics": dict(trainer.callback_metrics),
            "hparams": self._changed_hparams(),
            "should_stop": bool(trainer.should_stop),
            "is_last": last,
            "cut_short": 0 <= trainer.max_steps <= trainer.global_step and not is_whole,
            "settings": {k: v for k, v in settings.items() if v != self._settings[k]},
            "gradients": {name: each.grad for name, each in by_hand if each.grad is not None},
            "unaveraged": self._unaveraged,
            "sizes": self._sizes,
        }

    def _changed_hparams(self) -> dict[str, Any]:
        built = self._description["hyper_parameters"]
        return {
            name: value
            for name, value in self._module.hparams.items()
            if type(value) in (bool, int, float, str) and value is not built.get(name)
        }

    # Lightning's own checkpoint: for the user's hooks, and for `trialstore export`

    def _describe(self) -> dict[str, Any]:
        hparams = self._module.hparams.items()
        return {
            "pytorch-lightning_version": self._pl.__version__,
            "hparams_name": getattr(self._module, "_hparams_name", None),
            "hyper_parameters": {name: value for name, value in hparams if _is_plain(value)},
        }

    def _counts(self) -> dict[str, int]:
        return {"epoch": self._trainer.current_epoch - 1, "global_step": self._trainer.global_step}

    def _checkpoint(self) -> dict[str, Any]:
        trainer = self._trainer
        return {
            **copy.deepcopy(self._description),
            **self._counts(),
            "state_dict": self._module.state_dict(),
            "optimizer_states": [_unsharded(each).state_dict() for each in trainer.optimizers],
            "lr_schedulers": [each.scheduler.state_dict() for each in trainer.lr_scheduler_configs],
            "callbacks": {},
            "loops": {},
        }

    def _hooks_additions(self) -> dict[str, Any]:
        hook = "on_save_checkpoint"
        if not any(overrides(each, hook) for each in (*self._trainer.callbacks, self._module)):
            return {}
        standard = set(checkpoint := self._checkpoint())
        with data.keeping_global_rngs(), torch.no_grad():
            self._call_hooks(hook, checkpoint)
        return {key: value for key, value in checkpoint.items() if key not in standard}

    def _call_hooks(self, hook: str, checkpoint: dict[str, Any]) -> None:
        for callback in self._trainer.callbacks:
            if overrides(callback, hook):
                getattr(callback, hook)(self._trainer, self._module, checkpoint)
        getattr(self._module, hook)(checkpoint)
