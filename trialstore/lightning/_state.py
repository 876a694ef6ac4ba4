"""What a Lightning trainer changes as it trains, as tracked objects and ``run.state``."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from trialstore import _leftovers
from trialstore._adapters.patches import Patches
from trialstore._adapters.patience import Patience
from trialstore._adapters.steps import Stepper
from trialstore._adapters.tracking import Group, SubclassPart, by_name, is_librarys
from trialstore._errors import warn
from trialstore.lightning._checkpoints import LightningCheckpoints
from trialstore.lightning._loaders import Loaders
from trialstore.lightning._outputs import is_about_outputs
from trialstore.lightning._position import end_restart, move_to, position

# The trainer's arguments that a callback may change as it goes.
_SETTINGS = (
    "accumulate_grad_batches",
    "gradient_clip_val",
    "limit_train_batches",
    "limit_val_batches",
    "check_val_every_n_epoch",
    "val_check_interval",
)


# What Lightning keeps in a module while a hook runs, and a cache by ids.
_MODULES_MACHINERY = "model._current_fx_name", "model._metric_attributes"
# Callbacks that only show something, or whose state dicts say all that a resume can use.
_UNWATCHED = "ProgressBar", "ModelSummary", "StochasticWeightAveraging"


def _numbered(name: str, objects: list[Any]) -> dict[str, Any]:
    return {f"{name}_{index}" if index else name: each for index, each in enumerate(objects)}


class LightningState:
    """All that a trial keeps of a Lightning trainer. Make it once the callbacks are set up."""

    def __init__(self, pl: Any, stepper: Stepper, trainer: Any) -> None:
        self._pl = pl
        self._run = stepper.run
        self._saved = stepper.saved
        self._trainer = trainer
        self._module = trainer.lightning_module
        _leftovers.note(self._module)
        self._callbacks = by_name(trainer.callbacks, lambda each: each.state_key)
        self._unaveraged: dict[str, Any] | None = None
        self.checkpoints = LightningCheckpoints(pl, trainer)
        stoppers = {**self._callbacks, "module": self._module}
        self._patience = Patience(stoppers, self._saved.get("patience", {}))

    @property
    def has_stopped(self) -> bool:
        """Whether the saved trainer had been told to stop, and that still stands."""
        return bool(self._saved.get("should_stop")) and not self._patience.has_grown

    def _of_kind(self, kind: str) -> list[Any]:
        kinds = getattr(self._pl.callbacks, kind, ())
        return [each for each in self._trainer.callbacks if isinstance(each, kinds)]

    @contextmanager
    def restoring(self, patches: Patches) -> Iterator[list[Any]]:
        """Track the trainer's objects before ``run.start``, and restore the rest after it.

        Yields what the run is to ignore in them.
        """
        trainer = self._trainer
        self._loaders = Loaders(self._pl, self._run, trainer, patches)
        self._optimizers = self._optimizers_and_schedulers()
        self._settings = {k: v for k, v in vars(trainer).items() if k in _SETTINGS}
        self._hparams = dict(self._module.hparams)
        if self._saved:
            self._loaders.rebuild(self._saved["loaders"])
            move_to(trainer, self._saved["position"])
        machinery = self._track()
        machinery += self._loaders.unwatched()
        yield [*machinery, *self.checkpoints.left_to_hooks(), *_MODULES_MACHINERY]
        if self._saved:
            self._restore()

    def _optimizers_and_schedulers(self) -> list[Any]:
        # SWA swaps in a scheduler of its own, which `go_on` sees to.
        swaps = self._of_kind("StochasticWeightAveraging")
        configs = [] if swaps else self._trainer.lr_scheduler_configs
        return [*self._trainer.optimizers, *(each.scheduler for each in configs)]

    def _track(self) -> list[Any]:
        """Track the trainer's objects, and return what the run is to ignore in them."""
        trainer = self._trainer
        members = {k: v for k, v in self._callbacks.items() if not is_about_outputs(self._pl, v)}
        unwatched = [each for kind in _UNWATCHED for each in self._of_kind(kind)]
        unwatched += [x for x in self._callbacks.values() if is_about_outputs(self._pl, x)]
        self._subclasses = []
        for key, obj in {**self._callbacks, "trainer": trainer}.items():
            if obj in (trainer, *unwatched) and not is_librarys(type(obj)):
                self._subclasses.append(SubclassPart(obj))
                members[f"{key}'s own"] = self._subclasses[-1].stand_in
        callbacks = Group(members, self._get, self._put, self._trainers_parts())
        plugins = {"plugin": trainer.precision_plugin}
        precision = Group(plugins, self._get, lambda plugin, state: plugin.load_state_dict(state))
        averages = [each._average_model.module for each in self._of_kind("WeightAveraging")]
        self._run.track(
            model=self._module,
            callbacks=callbacks,
            precision=precision,
            **_numbered("optimizer", trainer.optimizers),
            **_numbered("scheduler", [each.scheduler for each in trainer.lr_scheduler_configs]),
            **_numbered("averaged_model", averages),
        )
        if trainer.datamodule is not None:
            self._run.track(datamodule=trainer.datamodule)
        self._loaders.track()
        return [*unwatched, trainer.precision_plugin, *callbacks.machinery, *precision.machinery]

    def _trainers_parts(self) -> dict[str, Any]:
        trainer = self._trainer
        wrappers = self._module.optimizers()  # one, or a list
        parts = _numbered("optimizer", wrappers if isinstance(wrappers, list) else [wrappers])
        for name in "strategy", "fit_loop", "profiler", "callback_metrics":
            parts[name] = getattr(trainer, name)
        return {"trainer": trainer, **parts}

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
        self.checkpoints.load_callback(callback, state)

    def _restore(self) -> None:
        trainer = self._trainer
        saved = self._saved
        self._loaders.restore(saved["loaders"])
        self._module.hparams.update(saved["hparams"])
        self._patience.renew()
        for subclass in self._subclasses:
            subclass.copy_to_object()
        end_restart(trainer)
        # A plateau scheduler reads the last value, also in an epoch that logs none.
        trainer.callback_metrics.update(saved["metrics"])
        trainer.should_stop = self.has_stopped
        for name, value in {**self._settings, **saved["settings"]}.items():
            setattr(trainer, name, value)

    def go_on(self, restored: dict[str, Any]) -> None:
        """Restore what only further training needs. `restored` is as it was saved."""
        self._loaders.warn_of_differences()
        if restored["cut_short"]:
            cause = "An early stop" if restored["should_stop"] else "max_steps"
            warn(
                f"{cause} ended step {self._run.step} of trial {self._run.trial.id} within its "
                "epoch. Training goes on with the next epoch, so it won't equal one longer "
                "training. For that, let training end only at an epoch's end."
            )
        self.checkpoints.apply_changes(restored)
        if restored["unaveraged"]:
            self._module.load_state_dict(restored["unaveraged"], strict=False)
        for name, parameter in self._module.named_parameters():
            if name in restored["gradients"]:
                parameter.grad = restored["gradients"][name].to(parameter.device)
        for swa in self._of_kind("StochasticWeightAveraging"):
            if swa._scheduler_state is not None:
                self._restart_swa(swa)
        self._saved.clear()  # it may have a copy of the weights

    def _restart_swa(self, swa: Any) -> None:
        """Have SWA swap its scheduler in, but undo the step that a new scheduler takes."""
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

    def gather(self) -> dict[str, Any]:
        """What goes in ``run.state`` at a step's end."""
        trainer = self._trainer
        optimizers = self._optimizers_and_schedulers()
        if optimizers != self._optimizers:
            self._optimizers = optimizers
            warn(
                "The trainer's optimizers or schedulers were replaced as it trained. A resume has "
                "those of configure_optimizers again, and is not exact. Change the groups, or use "
                "SequentialLR."
            )
        checkpoint = self.checkpoints.gather()
        for subclass in self._subclasses:
            subclass.copy_from_object()
        settings = {name: getattr(trainer, name) for name in self._settings}
        batches = trainer.fit_loop.epoch_loop.batch_progress.current.ready
        is_whole = trainer.is_last_batch or batches >= trainer.num_training_batches
        is_over = trainer.should_stop or 0 <= trainer.max_steps <= trainer.global_step
        return {
            **checkpoint,
            "position": position(trainer),
            "loaders": self._loaders.state(),
            "metrics": dict(trainer.callback_metrics),
            "hparams": self._changed_hparams(),
            "should_stop": bool(trainer.should_stop),
            "patience": self._patience.built,
            "cut_short": bool(is_over and not is_whole),
            "settings": {k: v for k, v in settings.items() if v != self._settings[k]},
            "gradients": self._gradients(),
            "unaveraged": self._unaveraged,
        }

    def _gradients(self) -> dict[str, Any]:
        if self._module.automatic_optimization:  # an epoch then starts by dropping them
            return {}
        parameters = self._module.named_parameters()
        return {name: each.grad for name, each in parameters if each.grad is not None}

    def _changed_hparams(self) -> dict[str, Any]:
        return {
            name: value
            for name, value in self._module.hparams.items()
            if type(value) in (bool, int, float, str) and value is not self._hparams.get(name)
        }
