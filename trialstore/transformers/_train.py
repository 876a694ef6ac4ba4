"""Cut the Transformers training loop into steps.

A step ends once the trainer has dealt with an evaluation: after the plateau scheduler, the best
metric and any save, and before the next fetch. No callback hook lies there, so the trainer's own
methods are wrapped. A resume replays the trainer's start, and then puts it at that point.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import transformers
from transformers.integrations import TensorBoardCallback

from trialstore import MisuseError, Run, Verdict
from trialstore._adapters.hooks import Patches, Stepper, check_version, never_logged, warn
from trialstore.transformers._batches import Batches
from trialstore.transformers._state import KEY, TrainingState

_TESTED = "5.27"
_Method = Callable[..., Any]
# Where a callback can ask for an evaluation within an epoch.
_HOOKS_OF_AN_UPDATE = (
    *("on_step_begin", "on_substep_end", "on_pre_optimizer_step", "on_optimizer_step"),
    *("on_step_end", "on_log"),
)


class _Halt(BaseException):
    """Leaves an epoch in the middle, without the hooks of its end."""


def train(run: Run, trainer: Any, *, monitor: str, **train_arguments: Any) -> Any:
    """Stand in for ``trainer.train``. A step of the run ends at each evaluation.

    At a pause, a prune or a stop, the trainer ends in its usual way, and then this unwinds as
    `Run.steps` does. So the code after it runs only for a finished trial.

    Args:
        run: The trial's run, whose loop has not started.
        trainer: A ``Trainer``, alone or with DDP under torchrun. Its model is tracked as ``model``.
        monitor: The evaluation's metric that is reported as each step's value, with or without
            its ``eval_``.
        **train_arguments: For ``trainer.train``.

    Returns:
        The ``TrainOutput`` of ``trainer.train``.

    Raises:
        MisuseError: `monitor` is not among the metrics, the trainer never evaluates,
            ``resume_from_checkpoint`` or ``trial`` is given, or it uses DeepSpeed or FSDP.
    """
    stepper = Stepper(run)
    _check(trainer, train_arguments)
    with stepper, Patches() as patches:
        _Loop(run, stepper, trainer, monitor, patches)
        output = trainer.train(**train_arguments)
    run.unwind()
    return output


def _check(trainer: Any, train_arguments: dict[str, Any]) -> None:
    if not isinstance(trainer, transformers.Trainer):
        raise MisuseError(
            f"train takes a Transformers Trainer after the run, not {type(trainer).__name__}."
        )
    check_version("Transformers", transformers.__version__, _TESTED)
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
            "so a resume is not exact."
        )
    if args.dataloader_num_workers and not args.dataloader_in_order:
        warn("With dataloader_in_order=False, no two runs see the same order of batches.")
    if "layerwise" in args.optim or "lomo" in args.optim:
        warn(f"optim={args.optim.value!r} keeps its state out of reach, so a resume is not exact.")


def _has_users_hook(trainer: Any, *hooks: str) -> bool:
    methods = (getattr(each, hook) for each in trainer.callback_handler.callbacks for hook in hooks)
    return not all(getattr(each, "__module__", "").startswith("transformers.") for each in methods)


class _Loop:
    def __init__(
        self, run: Run, stepper: Stepper, trainer: Any, monitor: str, patches: Patches
    ) -> None:
        self._run = run
        self._stepper = stepper
        self._trainer = trainer
        self._monitor = monitor
        self._patches = patches
        self._state = TrainingState(run, trainer)
        self._epoch = 0
        self._batches: Batches | None = None  # None between epochs
        self._entry: dict[str, Any] | None = None  # where to enter the first epoch
        self._has_stopped = self._has_evaluated = self._is_epoch_over = False
        args = trainer.args
        handler = trainer.callback_handler
        self._may_end_anywhere = _has_users_hook(trainer, *_HOOKS_OF_AN_UPDATE)
        # Saving as by default is no wish of the user's.
        self._saves = (args.save_strategy, args.save_steps) != ("steps", 500) or (
            args.push_to_hub or args.save_total_limit is not None
        )
        patches.wrap(trainer, "_init_training_state", self._find_place)
        patches.wrap(trainer, "_run_epoch", self._run_epoch)
        patches.wrap(trainer, "_evaluate", self._evaluate)
        patches.wrap(trainer, "_save_checkpoint", self._save_checkpoint)
        patches.wrap(trainer, "_maybe_log_save_evaluate", self._after_update)
        patches.wrap(trainer, "_finalize_training", self._finalize)
        patches.wrap(handler, "on_train_begin", self._start)
        patches.wrap(handler, "on_epoch_begin", self._begin_epoch)
        patches.wrap(handler, "on_epoch_end", self._end_epoch)
        patches.disable(trainer, "_load_best_model")
        patches.disable(trainer, "_load_rng_state")
        patches.set(trainer, "get_resumed_dataloader", lambda batches, taken: batches)
        patches.set(args, "ignore_data_skip", False)
        if not self._saves:
            patches.set(handler, "on_save", self._skip_on_save)
        if run.resumed:
            patches.set(args, "eval_on_start", False)

    def _find_place(
        self, init: _Method, max_steps: int, per_epoch: int, *rest: Any
    ) -> tuple[int, int]:
        init(max_steps, per_epoch, *rest)
        self._per_epoch = per_epoch
        saved = self._state.saved
        if not saved:
            return 0, 0
        place = saved["place"]
        args = self._trainer.args
        self._epoch = place["epoch"]
        self._entry = place["batches"]
        if place["per_epoch"] != per_epoch and args.max_steps < 0:
            # A fork with another batch size goes on from the same share of the data.
            updates = int(saved["progress"]["epoch"] % 1 * per_epoch) if self._entry else 0
            taken = updates * args.gradient_accumulation_steps
            self._entry = {"taken": taken, "moments": {}, "checksum": None} if taken else None
            shift = self._epoch * per_epoch + updates - saved["progress"]["global_step"]
            saved["progress"]["global_step"] += shift
            saved["sums"]["_globalstep_last_logged"] += shift
        self._has_stopped = place["has_stopped"] or saved["progress"]["global_step"] >= max_steps
        return self._epoch, self._entry["taken"] if self._entry else 0

    def _last_step(self) -> int | None:
        """From the evaluations that are to come, unless a callback may add its own."""
        trainer = self._trainer
        saved = self._state.saved
        args = trainer.args
        state = trainer.state
        if self._has_stopped:
            return self._run.step
        done = saved["progress"]["global_step"] if saved else 0
        by_steps = args.eval_strategy == "steps"
        if (
            _has_users_hook(trainer, "on_step_end")
            or (_has_users_hook(trainer, "on_epoch_end") and (by_steps or args.eval_delay))
            or not (by_steps or hasattr(trainer.train_dataset, "__len__"))
        ):
            # Without an n, a finished run stays finished. So give it the most that can be left.
            is_extended = saved and saved["place"]["is_last"]
            return self._run.step + int(state.max_steps - done) if is_extended else None
        if by_steps:
            done = max(done, math.ceil(args.eval_delay) - 1)
            left = math.ceil(state.max_steps / state.eval_steps) - done // state.eval_steps
        else:
            left = state.num_train_epochs - max(self._epoch, math.ceil(args.eval_delay) - 1)
        return self._run.step + max(1, int(left))

    def _may_end_within(self, updates: int) -> bool:
        state = self._trainer.state
        if self._may_end_anywhere or state.global_step + updates >= state.max_steps:
            return True
        by_steps = self._trainer.args.eval_strategy == "steps"
        return bool(by_steps and state.global_step % state.eval_steps + updates >= state.eval_steps)

    def _start(self, on_train_begin: _Method, *arguments: Any) -> Any:
        storage = self._run.trial.storage
        callbacks = self._trainer.callback_handler.callbacks
        boards = [each for each in callbacks if isinstance(each, TensorBoardCallback)]
        has_folder = bool(boards) and storage.exists(KEY)
        if has_folder:
            boards[0].logging_dir = storage.load(KEY)["tensorboard"]
        control = on_train_begin(*arguments)
        if boards and not has_folder and self._trainer.is_world_process_zero():
            storage.save(KEY, {"tensorboard": boards[0].logging_dir})
        with self._state.restoring():
            self._stepper.start(self._last_step())
        self._stepper.begin()
        return control

    def _begin_epoch(self, on_epoch_begin: _Method, args: Any, state: Any, control: Any) -> Any:
        self._is_epoch_over = False
        is_new = self._stepper.goes_on and self._entry is None
        return on_epoch_begin(args, state, control) if is_new else control

    def _end_epoch(self, on_epoch_end: _Method, *arguments: Any) -> Any:
        self._is_epoch_over = True
        return on_epoch_end(*arguments)

    def _run_epoch(self, run_epoch: _Method, **arguments: Any) -> None:
        try:
            if not self._stepper.goes_on:
                raise _Halt
            entry = self._entry
            self._entry = None
            self._epoch = arguments["epoch"]
            self._length = arguments["steps_in_epoch"]
            loader = arguments["train_dataloader"]
            self._batches = Batches(loader, self._state.sources, entry, self._may_end_within)
            # Any folder turns on the trainer's counting from the middle. It reads nothing there.
            arguments.update(train_dataloader=self._batches, resume_from_checkpoint=entry and "")
            run_epoch(**arguments)
        except _Halt:
            self._trainer.control.should_training_stop = True

    def _evaluate(self, evaluate: _Method, *arguments: Any, **options: Any) -> Any:
        metrics = evaluate(*arguments, **options)
        name = self._monitor if self._monitor in metrics else f"eval_{self._monitor}"
        if name not in metrics:
            raise never_logged(self._monitor, metrics)
        if self._batches is not None:  # eval_on_start judges no training
            self._run.report(metrics[name])
            self._has_evaluated = True
        return metrics

    def _save_checkpoint(self, save_checkpoint: _Method, *arguments: Any) -> None:
        self._state.note_save()
        if self._saves:
            save_checkpoint(*arguments)

    @staticmethod
    def _skip_on_save(args: Any, state: Any, control: Any) -> Any:
        control.should_save = False
        return control

    def _after_update(self, log_save_evaluate: _Method, *arguments: Any, **options: Any) -> None:
        """The trainer also comes here after an epoch's end."""
        log_save_evaluate(*arguments, **options)
        control = self._trainer.control
        state = self._trainer.state
        if not (self._has_evaluated and self._stepper.may_end_early):
            return
        assert self._batches is not None
        if self._is_epoch_over:
            is_due = self._epoch + 1 < state.num_train_epochs
        else:  # an epoch's end belongs to the step that reaches it
            is_due = self._batches.taken < self._length and not control.should_epoch_stop
        if is_due and not control.should_training_stop:
            self._end_step(is_between_epochs=self._is_epoch_over, last=False)
            self._stepper.begin()
            if not self._stepper.goes_on:
                raise _Halt

    def _end_step(self, is_between_epochs: bool, last: bool) -> None:
        state = self._trainer.state
        self._has_evaluated = False
        batches = None if is_between_epochs else self._batches
        place = {
            "epoch": self._epoch + is_between_epochs,
            "batches": None if batches is None else batches.state(),
            "per_epoch": self._per_epoch,
            "is_last": last,
            "has_stopped": last and state.global_step < state.max_steps,
        }
        self._state.gather(place)
        self._stepper.end(last)

    def _finalize(self, finalize: _Method, *arguments: Any) -> Any:
        stepper = self._stepper
        batches = self._batches
        if stepper.in_step:
            if self._run.value is None:
                raise MisuseError(
                    "Training ended before any evaluation, so the trial has no value. Lower "
                    "eval_delay or eval_steps."
                )
            self._end_step(batches is not None and batches.taken >= self._length, last=True)
        if stepper.verdict is Verdict.DONE:
            self._state.load_best()
        else:  # the summary is for a finished training
            self._patches.disable(self._trainer, "log")
        return finalize(*arguments)
