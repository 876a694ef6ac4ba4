"""Cut Lightning's fit loop into steps.

A step ends between two turns of that loop: after early stopping and plateau schedulers have seen
the epoch, and before loaders are reloaded for the next. No callback hook lies there, so the loop's
own methods are wrapped. A resume replays the trainer's start, and then puts it at that point.
"""

from __future__ import annotations

import importlib
import math
import signal
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch.distributed as dist

from trialstore import MisuseError, Run, Verdict
from trialstore._adapters.hooks import Patches, Stepper, check_version, never_logged, warn
from trialstore.lightning._outputs import Outputs
from trialstore.lightning._state import TrainingState, overrides

if TYPE_CHECKING:
    from types import ModuleType

_TESTED = "2.6"
_PACKAGES = ("lightning.pytorch", "pytorch_lightning")


def fit(run: Run, trainer: Any, module: Any, *, monitor: str, **fit_arguments: Any) -> None:
    """Stand in for ``trainer.fit``. Each epoch is a step of the run.

    At a pause, a prune or a stop, the trainer ends in its usual way, and then this unwinds as
    `Run.steps` does. So the code after it runs only for a finished trial.

    Args:
        run: The trial's run, whose loop has not started.
        trainer: A ``Trainer`` that has not been fitted: on one device, or with DDP under torchrun.
        module: The ``LightningModule``. It is tracked as ``model``.
        monitor: The logged metric that is reported as each step's value.
        **fit_arguments: For ``trainer.fit``: the loaders, or the data module.

    Raises:
        MisuseError: `monitor` is not logged, ``ckpt_path`` is given, Optuna's pruning callback is
            among the callbacks, or the trainer has another strategy.
    """
    stepper = Stepper(run)
    pl = _package_of(trainer)
    _check(pl, trainer, fit_arguments)
    with stepper, Patches() as patches:
        loop = _Loop(pl, run, stepper, trainer, monitor, patches)
        # This comes just before the sanity check, and after a tuner's trial fits. Lightning's
        # handler would abort the epoch at a SIGTERM.
        patches.set(trainer._signal_connector, "register_signal_handlers", loop.attach)
        if threading.current_thread() is threading.main_thread():
            # After a KeyboardInterrupt, Lightning leaves Ctrl-C ignored.
            patches.callback(signal.signal, signal.SIGINT, signal.getsignal(signal.SIGINT))
        trainer.fit(module, **fit_arguments)
    run.unwind()


def _package_of(trainer: Any) -> ModuleType:
    for kind in type(trainer).__mro__:
        for name in _PACKAGES:
            if kind.__module__ == f"{name}.trainer.trainer":
                return importlib.import_module(name)
    raise MisuseError(f"fit takes a Lightning Trainer after the run, not {type(trainer).__name__}.")


def _check(pl: Any, trainer: Any, fit_arguments: dict[str, Any]) -> None:
    check_version("Lightning", pl.__version__, _TESTED)
    if fit_arguments.get("ckpt_path") or trainer.ckpt_path:
        raise MisuseError(
            "Leave out ckpt_path: the trial resumes from its own checkpoint. To start from "
            "other weights, load them into the module first."
        )
    if not isinstance(trainer.strategy, pl.strategies.SingleDeviceStrategy):
        _check_ranks(pl, trainer)
    if trainer.global_step:
        raise MisuseError("This Trainer has been fitted before. Make a new one for each run.")


def _check_ranks(pl: Any, trainer: Any) -> None:
    strategy = trainer.strategy
    kinds = pl.strategies
    if not isinstance(strategy, kinds.DDPStrategy) or isinstance(strategy, kinds.DeepSpeedStrategy):
        raise MisuseError(
            f"trialstore.lightning.fit does not support {type(strategy).__name__}. Train on one "
            'device, or with strategy="ddp" under torchrun.'
        )
    is_launched = strategy.cluster_environment.creates_processes_externally
    if not (is_launched and strategy._start_method == "popen" and dist.is_initialized()):
        raise MisuseError(
            "Lightning can't start the ranks itself, since all of them must enter the run. Start "
            "the script with torchrun, call torch.distributed.init_process_group() first, and pass "
            'strategy="ddp". Or pass Trainer(devices=1), and no strategy.'
        )


def _check_callbacks(pl: Any, trainer: Any) -> None:
    for callback in trainer.callbacks:
        if any(kind.__name__ == "PyTorchLightningPruningCallback" for kind in type(callback).mro()):
            raise MisuseError(
                "Take PyTorchLightningPruningCallback out of the callbacks. fit reports `monitor` "
                "itself, and the scheduler or the study's pruner decides."
            )
        if isinstance(callback, pl.callbacks.ModelPruning):
            warn(
                "ModelPruning changes the module's structure as it trains, so a trial that has "
                "pruned a layer can't be resumed."
            )
    if trainer._val_check_time_interval is not None:
        warn("val_check_interval is a time, so no two runs validate alike and no resume is exact.")


class _Loop:
    def __init__(
        self, pl: Any, run: Run, stepper: Stepper, trainer: Any, monitor: str, patches: Patches
    ) -> None:
        self._pl = pl
        self._run = run
        self._stepper = stepper
        self._trainer = trainer
        self._monitor = monitor
        self._patches = patches
        self._state = TrainingState(pl, run, trainer)
        self._outputs = Outputs(pl, run.trial, trainer)
        self._stale: Any = None  # the monitor's tensor from before this epoch
        self._has_trained = False

    def attach(self) -> None:
        _check_callbacks(self._pl, self._trainer)
        loop = self._trainer.fit_loop
        wrap = self._patches.wrap
        wrap(loop, "on_run_start", self._start)
        wrap(loop, "on_advance_start", self._begin_epoch)
        wrap(loop, "on_advance_end", self._end_epoch)
        wrap(loop, "on_run_end", self._end)

    def _last_epoch(self) -> int | None:
        trainer = self._trainer
        module = self._trainer.lightning_module
        limits = [trainer.max_epochs] if trainer.max_epochs >= 0 else []
        schedule = self._pl.callbacks.GradientAccumulationScheduler
        epochs_are_alike = (
            module.automatic_optimization
            and math.isfinite(trainer.num_training_batches)
            and not trainer.reload_dataloaders_every_n_epochs
            and not overrides(module, "on_train_batch_start")
            and not any(isinstance(callback, schedule) for callback in trainer.callbacks)
        )
        left = max(0, trainer.max_steps - self._state.saved_global_step)
        if trainer.max_steps >= 0 and epochs_are_alike:
            per_epoch = math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches)
            limits.append(self._run.step + math.ceil(left / per_epoch))
        elif left and not limits and self._state.ended_at_a_limit:
            return self._run.step + left  # at most; without an n, a finished run stays finished
        return min(limits, default=None)

    def _start(self, on_run_start: Callable[[], None]) -> None:
        on_run_start()
        self._outputs.start()
        with self._state.restoring(self._patches):
            self._stepper.start(self._last_epoch())

    def _begin_epoch(self, on_advance_start: Callable[[], None]) -> None:
        if self._stepper.may_end_early:
            self._end_step(last=False)
        if not self._stepper.goes_on:
            raise StopIteration  # the loop's own way out, which min_epochs does not hold back
        if not self._has_trained:
            self._has_trained = True
            self._state.go_on()
        self._stepper.begin()
        self._stale = self._trainer.callback_metrics.get(self._monitor)
        on_advance_start()

    def _end_epoch(self, on_advance_end: Callable[[], None]) -> None:
        on_advance_end()
        trainer = self._trainer
        value = trainer.callback_metrics.get(self._monitor)
        if value is not None and value is not self._stale:
            self._run.report(value)
        elif value is None and self._has_no_value():
            if not trainer.enable_validation:
                why = ", and the trainer runs no validation"
                raise never_logged(self._monitor, trainer.callback_metrics, why)
            if trainer.fit_loop.epoch_loop.val_loop.batch_progress.total.completed:
                raise never_logged(self._monitor, trainer.callback_metrics)

    def _has_no_value(self) -> bool:
        """Only rank 0's counts, and it may be the only one that logs."""
        return self._run.value is None and self._trainer.is_global_zero

    def _end(self, on_run_end: Callable[[], None]) -> None:
        trainer = self._trainer
        stepper = self._stepper
        if stepper.in_step:
            if self._has_no_value():
                why = ", since training ended before any validation"
                raise never_logged(self._monitor, trainer.callback_metrics, why)
            # The last checkpoint has what on_train_end made of the weights.
            self._state.before_train_end()
            on_run_end()
            self._end_step(last=True)
        elif self._has_trained or stepper.verdict in (Verdict.PAUSE, Verdict.PRUNE):
            on_run_end()
        elif bar := trainer.progress_bar_callback:  # the other hooks ran before that checkpoint
            bar.on_train_end(trainer, trainer.lightning_module)

    def _end_step(self, last: bool) -> None:
        self._outputs.save()
        self._state.gather(last)
        self._stepper.end(last)
