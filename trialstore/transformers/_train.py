"""Cut the Transformers training loop into steps, by the trainer's public methods and events.

A step ends once the trainer has dealt with an evaluation: as it asks for its next batches, begins
its next epoch, or sums up. A resume gives it a checkpoint that holds only a position, lets it start
as it first did, and then restores the rest.
"""

from __future__ import annotations

import math
import os
import time
from collections.abc import Iterable
from tempfile import TemporaryDirectory
from typing import Any

from transformers import TrainerState
from transformers.integrations import TensorBoardCallback
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_callback import ExportableState
from transformers.trainer_utils import TrainOutput, has_length, speed_metrics

from trialstore import MisuseError, Run, Verdict
from trialstore._adapters.patches import Method, Patches
from trialstore._adapters.steps import Stepper, never_logged
from trialstore._adapters.tracking import overrides
from trialstore.transformers import _setup
from trialstore.transformers._batches import Batches
from trialstore.transformers._state import TransformersState, without_times

_KEY = "transformers"
# Where a callback can ask for an evaluation within an epoch.
_HOOKS_OF_AN_UPDATE = (
    "on_step_begin",
    "on_substep_end",
    "on_pre_optimizer_step",
    "on_optimizer_step",
    "on_step_end",
    "on_log",
)


class _Halt(BaseException):
    """Leaves the trainer's loop at once, without the hooks of an epoch's end."""


def train(
    run: Run, trainer: Any, *, monitor: str, ignore: Iterable[str] = (), **train_arguments: Any
) -> Any:
    """Stand in for ``trainer.train``. A step of the run ends at each evaluation.

    At a pause, a prune or a stop, the trainer's callbacks end in their usual way, and then this
    unwinds as `Run.steps` does. So the code after it runs only for a finished training.

    Args:
        run: The trial's run. It may train several trainers in turn, as for folds.
        trainer: A ``Trainer``, alone or with DDP under torchrun. Its model is tracked as ``model``.
        monitor: The evaluation's metric that is reported as each step's value, with or without
            its ``eval_``. The evaluation's other numbers become the step's metrics.
        ignore: Dotted attributes of the tracked objects, such as "model.cache", to neither save nor
            compare.
        **train_arguments: For ``trainer.train``.

    Returns:
        The ``TrainOutput`` of ``trainer.train``.

    Raises:
        MisuseError: `monitor` is not among the metrics, the trainer never evaluates,
            ``resume_from_checkpoint`` or ``trial`` is given, or it uses DeepSpeed or FSDP.
    """
    stepper = Stepper(run, _KEY, ignore)
    _setup.check(trainer, train_arguments)
    _setup.use_workers_device(run, trainer)
    with stepper, Patches() as patches:
        output = _TrainCall(stepper, trainer, monitor, patches).run(train_arguments)
    run.unwind()
    return output


class _TrainCall:
    """One call of ``Trainer.train``, with the methods that it calls in place of its own."""

    def __init__(self, stepper: Stepper, trainer: Any, monitor: str, patches: Patches) -> None:
        self._stepper = stepper
        self._trainer = trainer
        self._monitor = monitor
        self._patches = patches
        self._state = TransformersState(stepper, trainer)
        self._next_epoch = 0
        self._entry: dict[str, Any] | None = None  # where a resume enters its first epoch
        self._batches: Batches | None = None  # of the newest epoch
        self._has_stopped = False
        self._has_evaluated = False  # in this step
        self._is_save_due = False
        self._may_end_anywhere = self._has_users_hook(*_HOOKS_OF_AN_UPDATE)
        self._until_the_end = Patches()

    def _has_users_hook(self, *hooks: str) -> bool:
        return any(overrides(each, *hooks) for each in self._trainer.callback_handler.callbacks)

    def run(self, train_arguments: dict[str, Any]) -> Any:
        trainer = self._trainer
        handler = trainer.callback_handler
        patches = self._patches
        patches.enter_context(self._until_the_end)
        patches.wrap(trainer, "set_initial_training_values", self._find_position)
        patches.wrap(trainer, "get_batch_samples", self._fetch)
        patches.wrap(trainer, "training_step", self._state.losses.add)
        patches.wrap(trainer, "evaluate", self._evaluate)
        patches.wrap(trainer, "log", self._log)
        patches.wrap(handler, "on_train_begin", self._start)
        patches.wrap(handler, "on_epoch_begin", self._begin_epoch)
        patches.wrap(handler, "on_step_end", self._end_update)
        patches.wrap(handler, "on_save", self._on_save)
        patches.wrap(handler, "on_epoch_end", self._end_epoch)
        patches.wrap(handler, "on_train_end", self._end)
        if self._stepper.saved:
            train_arguments["resume_from_checkpoint"] = self._make_checkpoint()
        began = time.time()
        try:
            return trainer.train(**train_arguments)
        except _Halt:
            return self._end_halted(began)
        finally:
            self._batches = None  # it refers back to this, which would keep the model alive

    # The start

    def _make_checkpoint(self) -> str:
        """A folder to resume from, in which the trainer finds its position and nothing else."""
        patches = self._patches
        args = self._trainer.args
        patches.disable(self._trainer, "_load_from_checkpoint")
        patches.disable(self._trainer, "_load_optimizer_and_scheduler")
        self._until_the_end.set(args, "restore_callback_states_from_checkpoint", False)
        self._until_the_end.set(args, "ignore_data_skip", False)
        self._until_the_end.set(args, "eval_on_start", False)
        self._checkpoint: str = patches.enter_context(TemporaryDirectory())
        self._write_position(0)
        return self._checkpoint

    def _write_position(self, updates: int) -> None:
        args = self._trainer.args
        state = TrainerState(
            global_step=updates,
            logging_steps=args.logging_steps,
            eval_steps=args.eval_steps,
            save_steps=args.save_steps,
            train_batch_size=args.train_batch_size,
        )
        state.save_to_json(os.path.join(self._checkpoint, TRAINER_STATE_NAME))

    def _find_position(self, set_initial_values: Method, *arguments: Any, **options: Any) -> Any:
        """Tell a trainer that resumes where to start, now that its epoch's length is known."""
        values = set_initial_values(*arguments, **options)
        _, self._per_epoch, *_, max_steps = values
        saved = self._stepper.saved
        if not saved:
            return values
        args = self._trainer.args
        place = saved["place"]
        progress = saved["progress"]
        self._next_epoch = place["epoch"]
        self._entry = place["batches"]
        if place["per_epoch"] != self._per_epoch and args.max_steps < 0:
            # A fork with another batch size goes on from the same share of the data.
            updates = int(progress["epoch"] % 1 * self._per_epoch) if self._entry else 0
            taken = updates * args.gradient_accumulation_steps
            self._entry = {"taken": taken, "moments": {}, "checksum": None} if taken else None
            shift = self._next_epoch * self._per_epoch + updates - progress["global_step"]
            progress["global_step"] += shift
            saved["sums"]["_globalstep_last_logged"] += shift
        taken = self._entry["taken"] if self._entry else 0
        updates = math.ceil(taken / args.gradient_accumulation_steps)
        # It divides this by the epoch's length. An epoch that was cut short counts in full.
        self._write_position(self._next_epoch * self._per_epoch + updates)
        has_given_up = place["has_stopped"] and not self._state.patience.has_grown
        self._has_stopped = has_given_up or progress["global_step"] >= max_steps
        return values

    def _start(self, on_train_begin: Method, args: Any, state: Any, control: Any) -> Any:
        if self._stepper.saved:
            # Callbacks start as they first did, and are then restored.
            everyone = [*self._trainer.callback_handler.callbacks, control]
            exportable = [each for each in everyone if isinstance(each, ExportableState)]
            state.stateful_callbacks = TrainerState(
                stateful_callbacks=exportable
            ).stateful_callbacks
            state.global_step = 0
            state.epoch = 0
            state.compute_steps(args, state.max_steps)
        control = self._begin_callbacks(on_train_begin, args, state, control)
        self._until_the_end.set(args, "load_best_model_at_end", False)  # that is done here
        with self._state.restoring() as machinery:
            self._stepper.start(self._last_step(), machinery)
        if not self._stepper.goes_on:
            raise _Halt
        self._stepper.begin()
        return control

    def _begin_callbacks(self, on_train_begin: Method, args: Any, *arguments: Any) -> Any:
        """Have TensorBoard go on in the folder that it had at this call's first start."""
        trainer = self._trainer
        storage = self._stepper.run.trial.storage
        name = self._stepper.name
        callbacks = trainer.callback_handler.callbacks
        boards = [each for each in callbacks if isinstance(each, TensorBoardCallback)]
        if not boards:
            return on_train_begin(args, *arguments)
        # Transformers 4 keeps the folder in the arguments, and 5 in the callback.
        keeper = boards[0] if hasattr(boards[0], "logging_dir") else args
        is_known = storage.exists(name)
        if is_known:
            keeper.logging_dir = storage.load(name)["tensorboard"]
        control = on_train_begin(args, *arguments)
        if not is_known and trainer.is_world_process_zero():
            storage.save(name, {"tensorboard": keeper.logging_dir})
        return control

    def _last_step(self) -> int | None:
        """The last step, from the evaluations that are to come. None if that can't be foreseen."""
        args = self._trainer.args
        state = self._trainer.state
        saved = self._stepper.saved
        steps = self._stepper.count
        if self._has_stopped:
            return steps
        updates = saved["progress"]["global_step"] if saved else 0
        by_steps = args.eval_strategy == "steps"
        if (
            self._has_users_hook("on_step_end")
            or (self._has_users_hook("on_epoch_end") and (by_steps or args.eval_delay))
            or not (by_steps or has_length(self._trainer.train_dataset))
        ):
            # Without an n, a finished run stays finished. So give it the most that can be left.
            is_extended = saved and saved["place"]["is_last"]
            return steps + int(state.max_steps - updates) if is_extended else None
        delay = math.ceil(args.eval_delay) - 1
        if by_steps:
            passed = max(updates, delay) // state.eval_steps
            left = math.ceil(state.max_steps / state.eval_steps) - passed
        else:
            left = state.num_train_epochs - max(self._next_epoch, delay)
        return steps + max(1, int(left))

    # Training

    def _begin_epoch(self, on_epoch_begin: Method, args: Any, state: Any, control: Any) -> Any:
        self._next_step(is_between_epochs=True)
        if self._entry is None:  # otherwise the callbacks have seen this epoch begin
            control = on_epoch_begin(args, state, control)
        loader = self._trainer.callback_handler.train_dataloader
        sources = self._state.sources
        self._batches = Batches(
            loader, self._next_epoch, sources, self._entry, self._may_end_within
        )
        self._entry = None
        self._next_epoch += 1
        return control

    def _may_end_within(self, updates: int) -> bool:
        state = self._trainer.state
        if self._may_end_anywhere or state.global_step + updates >= state.max_steps:
            return True
        by_steps = self._trainer.args.eval_strategy == "steps"
        return bool(by_steps and state.global_step % state.eval_steps + updates >= state.eval_steps)

    def _fetch(self, get_batch_samples: Method, iterator: Any, *rest: Any, **options: Any) -> Any:
        assert self._batches is not None
        self._note_skipped_save()
        if not self._batches.is_exhausted:  # an epoch's end belongs to the step that reaches it
            self._next_step(is_between_epochs=False)
        self._batches.open(iterator)
        return get_batch_samples(self._batches, *rest, **options)

    def _end_update(self, on_step_end: Method, args: Any, state: Any, control: Any) -> Any:
        """Skip the saves that the trainer makes by default, which are no wish of the user's."""
        control = on_step_end(args, state, control)
        is_default = (args.save_strategy, args.save_steps) == ("steps", 500)
        is_wanted = not is_default or args.push_to_hub or args.save_total_limit is not None
        is_scheduled = state.global_step % 500 == 0 or state.global_step >= state.max_steps
        if control.should_save and is_scheduled and not is_wanted:
            control.should_save = False
            self._is_save_due = True
        return control

    def _note_skipped_save(self) -> None:
        if self._is_save_due:
            self._is_save_due = False
            self._state.note_save()

    def _on_save(self, on_save: Method, *arguments: Any) -> Any:
        self._state.note_save()
        return on_save(*arguments)

    def _end_epoch(self, on_epoch_end: Method, *arguments: Any) -> Any:
        self._note_skipped_save()
        return on_epoch_end(*arguments)

    def _evaluate(self, evaluate: Method, *arguments: Any, **options: Any) -> Any:
        # A callback may evaluate on other data, and the trainer does so for each of several sets.
        has_own_data = bool(arguments) or "eval_dataset" in options
        is_scheduled = self._trainer.control.should_evaluate and not has_own_data
        metrics = evaluate(*arguments, **options)
        if self._batches is None:  # eval_on_start judges no training
            return metrics
        self._stepper.report_metrics(without_times(metrics))
        if is_scheduled:
            name = self._monitor if self._monitor in metrics else f"eval_{self._monitor}"
            if name not in metrics:
                raise never_logged(self._monitor, metrics)
            self._stepper.run.report(metrics[name])
            self._has_evaluated = True
        return metrics

    def _next_step(self, is_between_epochs: bool) -> None:
        """After an evaluation, end the step and begin another."""
        if self._has_evaluated and self._stepper.may_end:
            self._end_step(is_between_epochs, last=False)
            if not self._stepper.goes_on:
                raise _Halt
            self._stepper.begin()

    def _end_step(self, is_between_epochs: bool, last: bool) -> None:
        state = self._trainer.state
        batches = None if is_between_epochs else self._batches
        place = {
            "epoch": self._next_epoch if batches is None else batches.epoch,
            "batches": None if batches is None else batches.state(),
            "per_epoch": self._per_epoch,
            "is_last": last,
            "has_stopped": last and state.global_step < state.max_steps,
        }
        self._has_evaluated = False
        self._stepper.end({"place": place, **self._state.gather()}, last)

    # The end

    def _log(self, log: Method, logs: dict[str, Any], *arguments: Any, **options: Any) -> None:
        """The trainer's summary is no part of the last step, in case the trial trains on."""
        if "total_flos" in logs:
            self._end_last_step()
        log(logs, *arguments, **options)

    def _end_last_step(self) -> None:
        if not self._stepper.in_step:
            return
        if self._stepper.run.value is None:
            raise MisuseError(
                "Training ended before any evaluation, so the trial has no value. Lower "
                "eval_delay or eval_steps."
            )
        self._end_step(self._batches is None or self._batches.is_exhausted, last=True)
        if self._stepper.verdict is not Verdict.DONE:
            raise _Halt

    def _end(self, on_train_end: Method, *arguments: Any) -> Any:
        self._end_last_step()
        self._until_the_end.close()
        if self._stepper.verdict is Verdict.DONE:
            self._state.load_best()
        return on_train_end(*arguments)

    def _end_halted(self, began: float) -> TrainOutput:
        """End as the trainer would have. One that had no step left to train also sums up."""
        trainer = self._trainer
        state = trainer.state
        loss = self._state.losses.mean()
        summary = speed_metrics("train", began, num_samples=0, num_steps=0)
        if self._stepper.verdict is Verdict.DONE:
            trainer.store_flos()
            summary.update(total_flos=state.total_flos, train_loss=loss)
            trainer.log(summary)
        trainer.callback_handler.on_train_end(trainer.args, state, trainer.control)
        if trainer.neftune_noise_alpha is not None:
            trainer.neftune_hook_handle.remove()
        trainer.is_in_train = False
        return TrainOutput(state.global_step, loss, summary)
