"""Cut Lightning's fit loop into steps, by a callback and the strategy's hooks.

A step ends as the next epoch is about to start, when early stopping and plateau schedulers have
seen the last one. A resume lets the trainer start as it first did, and then puts it at that point.
"""

from __future__ import annotations

import math
import signal
import threading
from collections.abc import Iterable
from typing import Any

from trialstore import Run, Verdict
from trialstore._adapters.patches import Method, Patches, missing
from trialstore._adapters.steps import Stepper, never_logged
from trialstore._adapters.tracking import overrides
from trialstore._errors import warn
from trialstore.lightning import _setup
from trialstore.lightning._outputs import Outputs
from trialstore.lightning._state import LightningState

_KEY = "lightning"
_ENDLESS = 10_000  # the further epochs of a finished trial whose trainer has no limit


def fit(
    run: Run,
    trainer: Any,
    module: Any,
    *,
    monitor: str,
    ignore: Iterable[str] = (),
    **fit_arguments: Any,
) -> None:
    """Stand in for ``trainer.fit``. Each epoch is a step of the run.

    At a pause, a prune or a stop, the trainer ends in its usual way, and then this unwinds as
    `Run.steps` does. So the code after it runs only for a finished training.

    Args:
        run: The trial's run. It may fit several trainers in turn, as for folds.
        trainer: A ``Trainer`` that has not been fitted: on one device, or with DDP under torchrun.
        module: The ``LightningModule``. It is tracked as ``model``.
        monitor: The logged metric that is reported as each step's value. The other numbers that
            an epoch logs become the step's metrics.
        ignore: Dotted attributes of the tracked objects, such as "model.cache", to neither save nor
            compare.
        **fit_arguments: For ``trainer.fit``: the loaders, or the data module.

    Raises:
        MisuseError: `monitor` is not logged, ``ckpt_path`` is given, Optuna's pruning callback is
            among the callbacks, or the trainer has another strategy.
    """
    stepper = Stepper(run, _KEY, ignore)
    pl = _setup.package_of(trainer)
    _setup.check(pl, trainer, fit_arguments)
    _setup.use_workers_device(pl, run, trainer)
    with stepper, Patches() as patches:
        _FitCall(pl, stepper, trainer, monitor, patches).run(module, fit_arguments)
    run.unwind()


class _FitCall:
    """One call of ``Trainer.fit``, with the hooks that take it from step to step."""

    def __init__(
        self, pl: Any, stepper: Stepper, trainer: Any, monitor: str, patches: Patches
    ) -> None:
        self._pl = pl
        self._stepper = stepper
        self._trainer = trainer
        self._monitor = monitor
        self._patches = patches
        self._outputs = Outputs(pl, stepper, trainer)
        self._callback: Any = None
        self._handlers: dict[int, Any] = {}
        self._earlier_metrics: dict[str, Any] = {}  # as this epoch began
        self._newest_epoch: int | None = None  # that this run has begun

    def run(self, module: Any, fit_arguments: dict[str, Any]) -> None:
        trainer = self._trainer
        self._patches.wrap(trainer.strategy, "setup", self._attach)
        self._wrap(trainer.strategy, "on_train_start", self._start)
        self._wrap(trainer.strategy, "on_train_end", self._end)
        # These undocumented names each serve one corner, and the rest works without them.
        if not missing(trainer, "fit_loop.on_advance_start"):
            self._wrap(trainer.fit_loop, "on_advance_start", self._before_reloading)
        if not missing(trainer, "fit_loop.on_run_end"):
            self._wrap(trainer.fit_loop, "on_run_end", self._end_unless_ended)
        if not missing(trainer, "_checkpoint_connector._select_ckpt_path"):
            # In a SLURM job, it would pick any hpc_ckpt file in the trainer's folder.
            self._patches.disable(trainer._checkpoint_connector, "_select_ckpt_path")
        if threading.current_thread() is threading.main_thread():
            numbers = signal.SIGTERM, signal.SIGUSR1, signal.SIGINT
            self._handlers = {number: signal.getsignal(number) for number in numbers}
        try:
            trainer.fit(module, **fit_arguments)
        finally:
            trainer.callbacks = [each for each in trainer.callbacks if each is not self._callback]
            self._take_signals_back()  # after a KeyboardInterrupt, Lightning leaves Ctrl-C ignored

    def _wrap(self, obj: Any, name: str, wrapper: Method) -> None:
        """Wrap a method, but not for a tuner's trial fits, which take the callbacks out."""

        def in_own_fit(method: Method) -> None:
            if self._callback in self._trainer.callbacks:
                wrapper(method)
            else:
                method()

        self._patches.wrap(obj, name, in_own_fit)

    def _take_signals_back(self, *_: Any) -> None:
        """Lightning's handlers would abort the epoch, where the run's let it finish."""
        for number, handler in self._handlers.items():
            if handler is not None and signal.getsignal(number) is not handler:
                signal.signal(number, handler)

    # The start

    def _attach(self, set_up_strategy: Method, trainer: Any) -> None:
        """Comes where Lightning would have just loaded a checkpoint of its own."""
        if self._callback is None:
            callbacks = self._pl.callbacks
            _setup.check_attached(self._pl, trainer)
            self._state = LightningState(self._pl, self._stepper, trainer)
            self._state.checkpoints.load_early(self._stepper.saved, self._outputs.saved_callbacks)
            self._callback = callbacks.LambdaCallback(
                on_sanity_check_start=self._take_signals_back,
                on_train_start=self._take_signals_back,
                on_train_epoch_start=self._begin_epoch,
                on_save_checkpoint=self._state.checkpoints.before_hooks,
                on_train_end=self._before_end,
            )
            trainer.callbacks = [self._callback, *trainer.callbacks]
        set_up_strategy(trainer)

    def _start(self, on_train_start: Method) -> None:
        on_train_start()
        if getattr(self._trainer, "val_check_batch", 0) is None:
            warn(
                "val_check_interval is a time, so no two runs validate alike or resume exactly. "
                "Give it in batches, or as a share of the epoch."
            )
        if not self._stepper.saved:
            self._outputs.save()
        with self._state.restoring(self._patches) as machinery:
            self._stepper.start(self._last_step(), machinery)

    def _last_step(self) -> int | None:
        """The last epoch that the trainer's limits allow. None if that can't be foreseen."""
        trainer = self._trainer
        module = trainer.lightning_module
        steps = self._stepper.count
        if self._state.has_stopped and self._stepper.saved["is_last"]:
            return steps
        limits = [trainer.max_epochs] if trainer.max_epochs >= 0 else []
        schedule = self._pl.callbacks.GradientAccumulationScheduler
        epochs_are_alike = (
            module.automatic_optimization
            and math.isfinite(trainer.num_training_batches)
            and not trainer.reload_dataloaders_every_n_epochs
            and not overrides(module, "on_train_batch_start")
            and not any(isinstance(callback, schedule) for callback in trainer.callbacks)
        )
        left = max(0, trainer.max_steps - trainer.global_step)
        if trainer.max_steps >= 0 and epochs_are_alike:
            per_epoch = math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches)
            limits.append(steps + math.ceil(left / per_epoch))
        if not limits and self._stepper.saved.get("is_last"):
            # Without an n, a finished run stays finished. So give it the most that can be left.
            return steps + int(left if trainer.max_steps >= 0 else _ENDLESS)
        return min(limits, default=None)

    # Training

    def _before_reloading(self, on_advance_start: Method) -> None:
        """End the step before loaders are reloaded and samplers are told of the next epoch."""
        self._begin_epoch()
        on_advance_start()

    def _begin_epoch(self, *_: Any) -> None:
        stepper = self._stepper
        if self._newest_epoch == self._trainer.current_epoch:
            return
        if stepper.in_step:
            self._report()
        if stepper.may_end:
            self._end_step(last=False)
        if not stepper.goes_on:
            raise StopIteration  # the loop's own way out, which min_epochs does not hold back
        if stepper.saved:
            self._state.go_on(stepper.run.state.pop(_KEY))
        stepper.begin()
        self._newest_epoch = self._trainer.current_epoch
        self._earlier_metrics = dict(self._trainer.callback_metrics)

    def _report(self) -> None:
        """Report what the epoch has logged."""
        trainer = self._trainer
        metrics = trainer.callback_metrics
        new = {k: v for k, v in metrics.items() if v is not self._earlier_metrics.get(k)}
        self._stepper.report_metrics(new)
        if self._monitor in new:
            self._stepper.run.report(new[self._monitor])
        elif self._monitor not in metrics and self._lacks_a_value():
            if not trainer.enable_validation:
                raise never_logged(self._monitor, metrics, ", and the trainer runs no validation")
            if trainer.fit_loop.epoch_loop.val_loop.batch_progress.total.completed:
                raise never_logged(self._monitor, metrics)

    def _lacks_a_value(self) -> bool:
        # Only rank 0's counts, and it may be the only one that logs.
        return self._trainer.is_global_zero and self._stepper.run.value is None

    def _end_step(self, last: bool) -> None:
        self._outputs.save()
        self._stepper.end({**self._state.gather(), "is_last": last}, last)

    # The end

    def _end_unless_ended(self, on_run_end: Method) -> None:
        """Skip ``on_train_end`` if this run trained nothing: it may have changed the weights."""
        trainer = self._trainer
        has_trained = self._newest_epoch is not None
        if has_trained or self._stepper.verdict in (Verdict.PAUSE, Verdict.PRUNE):
            on_run_end()
        elif trainer.progress_bar_callback is not None:
            trainer.progress_bar_callback.on_train_end(trainer, trainer.lightning_module)

    def _before_end(self, trainer: Any, module: Any) -> None:
        if not self._stepper.in_step:
            return
        self._report()
        if self._lacks_a_value():
            why = ", since training ended before any validation"
            raise never_logged(self._monitor, trainer.callback_metrics, why)
        self._state.before_train_end()

    def _end(self, on_train_end: Method) -> None:
        """The last checkpoint has what the hooks of ``on_train_end`` made of the weights."""
        on_train_end()
        if self._stepper.in_step:
            self._end_step(last=True)
