"""One run of a trial, from its entry to its end. `trialstore.Run` is its handle.

Checkpoints, pauses, pruning and signals happen at the end of a step and nowhere else, so a
checkpoint is always the state after a whole step. The status is written, and the trial is free,
before any signal is passed on.
"""

from __future__ import annotations

import copy
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from enum import Enum, auto
from types import FrameType
from typing import Any

import torch

from trialstore._errors import Interrupted, MisuseError, warn
from trialstore._format.header import KEY
from trialstore._frames import self_check, variables
from trialstore._frames.loops import ForStatement, Left
from trialstore._run import current
from trialstore._run.blame import Blame
from trialstore._run.checkpoints.checkpointer import Capture, Checkpointer
from trialstore._run.checkpoints.files import SavedFiles
from trialstore._run.ending import WAY_OF_LEAVING, Ending, Way
from trialstore._run.hooks import Hooks, Verdict
from trialstore._run.items import END, Items
from trialstore._run.loop import Loop
from trialstore._run.peers import Peers, Position, StepEnd
from trialstore._run.resuming import Resumer
from trialstore._signals import Protected, StopSignals
from trialstore._store.history import Progress
from trialstore._store.record import PAUSED_ITSELF, Cause, Outcome, Status
from trialstore._store.trial_dir import TrialDir
from trialstore._torch.base import sharding
from trialstore._torch.tracker import Tracker

_COMPLETE = Outcome(Status.COMPLETE)
_PRUNED_ITSELF = Outcome(Status.PRUNED, Cause.OBJECTIVE, "it raised TrialPruned")
_STOPPED = Outcome(Status.INTERRUPTED, Cause.STOP, "it was asked to stop")
_VERDICTS = {
    Status.PAUSED: Verdict.PAUSE,
    Status.PRUNED: Verdict.PRUNE,
    Status.INTERRUPTED: Verdict.STOP,
}
_NO_STEP_LEFT = (
    "The trial had trained all its steps before, and its checkpoint does not have that variable. "
    "Return run.value, the last value reported, or keep the variable in run.state."
)


class Phase(Enum):
    """Where a run is."""

    UNOPENED = auto()
    OUTSIDE_LOOP = auto()
    BETWEEN_STEPS = auto()
    IN_STEP = auto()
    CLOSED = auto()


class _Unwind(BaseException):
    """Leaves the ``with`` block at a pause, prune or stop, past any ``except Exception``."""

    def __init__(self, message: str, run: ActiveRun | None = None) -> None:
        super().__init__(message)
        self.run = run


def _is_prune(error: BaseException | None) -> bool:
    return isinstance(error, getattr(sys.modules.get("optuna"), "TrialPruned", ()))


def _number(value: Any, what: str) -> float:
    try:
        if not isinstance(value, str | bytes):
            return float(value.detach() if isinstance(value, torch.Tensor) else value)
    except (TypeError, ValueError, RuntimeError):
        pass
    raise MisuseError(
        f"run.report takes single numbers, but {what} is {value!r}. Reduce it to one number "
        "first, as with mean()."
    )


class ActiveRun:
    """Takes one run from loop to loop and from step to step, and decides how it ends.

    Its `Tracker` has the user's objects, its `Checkpointer` writes and reads them, and its `Peers`
    hold the claim on the trial. A search steers it through `hooks`.

    Attributes:
        progress: The last step that was begun, and all that has been reported.
        resumed: Whether the trial had a checkpoint when the run began.
    """

    # From `enter` on
    _signals: StopSignals
    _blame: Blame
    _peers: Peers
    _checkpointer: Checkpointer
    _files: SavedFiles
    _resumer: Resumer

    def __init__(
        self,
        trial: TrialDir,
        hooks: Hooks,
        distributed: bool,
        save_post_mortem: Callable[[Any], Any],
    ) -> None:
        self.tracker = Tracker(trial.experiment.allow_pickle, trial.experiment.is_exact)
        self.progress = Progress()
        self.resumed = False
        self.device = torch.device(hooks.device)
        self._trial = trial
        self._hooks = hooks
        self._distributed = distributed
        self._save_post_mortem = save_post_mortem
        self._interval = trial.experiment.save_interval
        self._phase = Phase.UNOPENED
        self._outer_frames: list[FrameType] = []  # those that were running at the entry
        self._loop: Loop | None = None  # the present one, or the last
        self._ending: Ending | None = None
        self._replayed_to: int | None = None  # the end of the earlier loop that was last restored
        self._entered_at = 0
        self._committed = 0
        self._committed_at = 0.0
        self._reported_step: int | None = None
        self._has_several_loops = False
        self._wants_pause = False
        self._was_signalled = False

    # Entering

    def enter(self, caller: FrameType) -> None:
        """Claim the trial and load its checkpoint. `caller` has the ``with`` block."""
        if self._phase is not Phase.UNOPENED:
            raise MisuseError("A run is entered once. Call trial.run() again for another.")
        self._phase = Phase.CLOSED
        notice = f"trial {self._trial.id} will stop at the end of this step"
        self._signals = StopSignals(notice if self._hooks.gives_notice else "", self._note_signal)
        self._blame = Blame(self._hooks.device, self._signals)
        self._peers = Peers(self._trial, self._blame)
        try:
            self._claim_and_load()
            self._outer_frames = list(variables.stack(caller))
            self.tracker.preexisting.add_callers(caller)
        except BaseException as error:
            try:
                self._peers.fail(error)
                self._peers.owner.withdraw()
            finally:
                self._let_go(f"trial {self._trial.id}")
            raise
        self._entered_at = self.progress.step
        self._committed = self.progress.step
        self._committed_at = time.monotonic()
        self._phase = Phase.OUTSIDE_LOOP

    def _claim_and_load(self) -> None:
        self._files = SavedFiles(self.tracker.refuse)
        if sharding.has_process_group():
            from trialstore._run.ranks.peers import peers_of

            self._peers = peers_of(self._trial, self._blame, self._hooks.ranks, self._distributed)
        past = self._peers.claim(self._hooks)
        self._trial = self._peers.trial
        current.add(self)
        self.tracker.watch_ddp(self._peers.is_alone)
        checkpointer = self._checkpointer = self._peers.checkpointer(self.tracker)
        self.progress = checkpointer.resume()
        self.resumed = checkpointer.loaded is not None
        self.tracker.enter(checkpointer.loaded and checkpointer.loaded.state, self._hooks.seed)
        self._resumer = Resumer(
            self._trial.id,
            past,
            self.tracker,
            checkpointer,
            self._files,
            self._hooks.spares_idle_trials,
        )
        self._has_several_loops = past.loops > 1

    def note_objective(self, objective: Any) -> None:
        """Just before the objective is called: what it can reach now, trials share."""
        self.tracker.preexisting.add_objective(objective)

    def _note_signal(self) -> None:
        if hasattr(self, "_peers"):
            self._peers.note_signal()

    # What the user asks and tells it

    @property
    def step(self) -> int:
        """The code between two loops sees the step that it saw the first time."""
        return self.progress.step if self._replayed_to is None else self._replayed_to

    @property
    def value(self) -> float | None:
        if self._replayed_to is None:
            return self.progress.value
        return self.progress.between(0, self._replayed_to).value

    @property
    def is_replaying(self) -> bool:
        """Whether the loop in which the checkpoint was saved is still to come."""
        return self._checkpointer.loaded is not None

    @property
    def is_in_loop(self) -> bool:
        return self._phase in (Phase.BETWEEN_STEPS, Phase.IN_STEP)

    def _check_entered(self, call: str) -> None:
        if self._phase in (Phase.UNOPENED, Phase.CLOSED):
            raise MisuseError(f"run.{call}() works only inside `with trial.run() as run`.")

    def check_open(self, call: str) -> None:
        """Raise unless the run is open, or if a background save has failed."""
        self._check_entered(call)
        with self._blame.using_store():
            self._checkpointer.check_saves()

    def _check_in_step(self, call: str) -> None:
        self.check_open(call)
        if self._phase is not Phase.IN_STEP:
            raise MisuseError(
                f"run.{call}() works only inside `for step in run.steps(n)` or trialstore.loop, or "
                "between run.begin_step() and run.end_step()."
            )

    def track(self, objects: dict[str, Any]) -> None:
        self.check_open("track")
        self.tracker.track(objects, self.is_in_loop)

    def saved_state(self) -> dict[str, Any]:
        self.check_open("saved_state")
        if self.is_in_loop:
            raise MisuseError("run.saved_state() is for before the restore. Read run.state now.")
        saved = self._checkpointer.saved_loop(self._next_index)
        return {} if saved is None else copy.deepcopy(saved.state[KEY]["state"])

    def report(self, value: Any, metrics: dict[str, Any]) -> None:
        self._check_in_step("report")
        step = self.progress.step
        numbers = {name: _number(number, name) for name, number in metrics.items()}
        if value is not None:
            self.progress.history[step] = _number(value, "the value")
            self._reported_step = step
        if numbers:
            self.progress.metrics.setdefault(step, {}).update(numbers)

    def offer_value(self, value: float) -> None:
        """Give the step under way this value, unless `report` gives it one."""
        step = self.progress.step
        if self._phase is Phase.IN_STEP and self._reported_step != step:
            self.progress.history[step] = value

    def pause(self) -> None:
        self._check_in_step("pause")
        self._wants_pause = True

    # A loop's start

    @property
    def _next_index(self) -> int:
        return 0 if self._loop is None else self._loop.index + 1

    def _present_loop(self) -> Loop:
        assert self._loop is not None
        return self._loop

    def steps_left(self, length: int) -> int:
        """How many steps a loop of that length would train, if it started now."""
        loop = self._resumer.loop_at(self._next_index, self.step, length, has_items=True)
        return 0 if loop.ended else max(0, loop.first + length - self.progress.step)

    def start(
        self,
        length: int | None,
        iterable: Iterable[Any] | None = None,
        ignore: Sequence[Any] = (),
        frame: FrameType | None = None,
        is_run_steps: bool = False,
    ) -> Verdict:
        """Start a loop, and restore what the checkpoint has of it.

        With `frame`, which is asking for the first of the items, the loop keeps its variables.
        """
        self.check_open("start")
        if self.is_in_loop:
            raise MisuseError("run.start() works only before a loop, or after the last has ended.")
        self.unwind()
        self._meet()
        with self._deciding():
            self._settle_last_loop()
            loop = self._resumer.loop_at(self._next_index, self.step, length, frame is not None)
            loop.is_run_steps = is_run_steps
            self._loop = loop
            self._ending = None
            self._phase = Phase.BETWEEN_STEPS
        if iterable is not None:
            with self._running_users_code():
                loop.items = Items(iterable)
        with self._deciding():
            self._watch(loop, ignore, frame)
            saved = self._checkpointer.saved_loop(loop.index)
            with self._blame.using_store():
                self._resumer.restore(loop)
            if self._checkpointer.loaded is not None:  # that is of a later loop
                self._replayed_to = loop.first if saved is None else saved.info["step"]
                self._close_loop()
                return Verdict.DONE
            self._replayed_to = None
            self._has_several_loops |= loop.index > 0
            self._tell_length()
            with self._blame.using_store():
                self._peers.owner.record_loop(loop.index)
                return self._judge(is_due=False)

    def _watch(self, loop: Loop, ignore: Sequence[Any], frame: FrameType | None) -> None:
        frames = []
        if frame is not None:
            self_check.check()
            loop.statement = ForStatement(frame)
            frames = variables.up_to(frame, self._outer_frames)
        names = [each for each in ignore if isinstance(each, str)]
        untouched = [each for each in ignore if not isinstance(each, str)]
        if loop.items:
            untouched.append(loop.items.iterator)
        self.tracker.start(frames, names, untouched, is_later_loop=loop.index > 0)

    def _tell_length(self) -> None:
        loop = self._present_loop()
        is_known = not self._has_several_loops or self._resumer.is_known_to_be_last(loop)
        self._hooks.last_step = loop.last_step if is_known else None

    def _settle_last_loop(self) -> None:
        """As another loop starts: save the step in which the last was left, and keep its end."""
        loop = self._loop
        if loop is None:
            return
        with self._blame.using_store():
            if self._ending is not None:
                loop.was_left_by_error = self._ending.way is Way.LEFT_BY_ERROR
                self._commit_as_left(Status.COMPLETE)
            self._checkpointer.keep_end(loop, self.progress.step)

    def _meet(self, is_last: bool = False) -> Position:
        is_due = time.monotonic() - self._committed_at >= self._interval.seconds
        with self._deciding():
            position = self._peers.meet(Position(self.progress.step, False, is_last, is_due))
        self._peers.raise_prune()
        return position

    @contextmanager
    def _deciding(self) -> Iterator[None]:
        """An error in here ends the run, even if a trainer or the user's code catches it."""
        try:
            yield
        except BaseException as error:
            self._phase = Phase.OUTSIDE_LOOP
            self._ending = Ending(Way.FAILED, error=error)
            self._peers.fail(error)
            raise

    @contextmanager
    def _running_users_code(self) -> Iterator[None]:
        """An error from the iterable leaves the loop, as one from the loop's body does."""
        try:
            yield
        except BaseException:
            self._leave_step(Left.BY_ERROR)
            raise

    # From step to step

    def next_item(self) -> Any:
        """After a start or a step's end: begin the next step and return its item, or return END."""
        self.unwind()
        if self._phase is not Phase.BETWEEN_STEPS:
            return END
        loop = self._present_loop()
        assert loop.items is not None
        with self._running_users_code():
            is_cut_off = self._hooks.cuts_loop_after(self.progress.step - loop.first)
            item = END if is_cut_off else loop.items.draw()
        with self._deciding(), self._blame.using_store():
            if item is END:
                self._run_out()
                return END
            if loop.is_over_at(self.progress.step):  # its len() was too small
                loop.length = None
                self._tell_length()
                self._judge(is_due=False)
        self.unwind()
        self.begin_step()
        return item

    def _run_out(self) -> None:
        loop = self._present_loop()
        if not loop.is_over_at(self.progress.step):
            self._commit()
            self._hooks.judge(self.progress, is_last=True)
            self._checkpointer.check_saves(wait=True)
        self._close_loop()

    def begin_step(self) -> int:
        self._check_entered("begin_step")
        if self._phase is not Phase.BETWEEN_STEPS:
            raise MisuseError(
                "run.begin_step() works only after run.start() or run.end_step() has returned "
                "Verdict.CONTINUE, and once each time."
            )
        self.progress.step += 1
        self._phase = Phase.IN_STEP
        self._hooks.begin(f"in step {self.progress.step}")
        return self.progress.step

    def end_step(self, last: bool = False) -> Verdict:
        self._check_entered("end_step")
        if self._ending is not None and self._ending.way is Way.LEFT_UNSURE:
            self._ending = None  # the same items are taken up again, as after islice
            self._phase = Phase.IN_STEP
        if self._phase is not Phase.IN_STEP:
            raise MisuseError(
                "run.end_step() works only after run.begin_step(), and once each time."
            )
        self.tracker.end_step()
        position = self._meet(last)
        loop = self._present_loop()
        if position.is_last and not loop.is_over_at(self.progress.step):
            loop.ended = Status.COMPLETE
        with self._deciding(), self._blame.using_store():
            self._checkpointer.check_saves()
            is_first = self.progress.step == max(loop.first, self._entered_at) + 1
            if is_first and not position.is_due:
                self.tracker.check()  # lost state is an error now, and not at the first checkpoint
            return self._judge(position.is_due)

    def _judge(self, is_due: bool) -> Verdict:
        """Save the step if that is due, and decide whether another follows."""
        loop = self._present_loop()
        is_last = loop.is_over_at(self.progress.step)
        if is_last or is_due:
            self._commit()
        self._hooks.begin(None)
        judged = self._hooks.judge(self.progress, is_last)
        self._hooks.begin(f"after step {self.progress.step}")
        outcome = self._agree_on_outcome(judged, is_last)
        if outcome is None and not is_last:
            self._phase = Phase.BETWEEN_STEPS
            return Verdict.CONTINUE
        self._commit()
        self._checkpointer.check_saves(wait=True)
        if outcome is not None and self._has_just_run_out(outcome):
            self._run_out()
            return Verdict.DONE
        if outcome is not None:
            self._phase = Phase.OUTSIDE_LOOP
            self._ending = Ending(Way.DECIDED, outcome)
            return _VERDICTS[outcome.status]
        if loop.items is None or loop.ended is not None:
            self._close_loop()
        else:
            self._phase = Phase.BETWEEN_STEPS  # until the iterable has shown that it is used up
        return Verdict.DONE

    def _has_just_run_out(self, outcome: Outcome) -> bool:
        """Whether a loop without a length has no more items, so that it need not wait to finish.

        The step is saved by now, and a resume draws the item again.
        """
        loop = self._present_loop()
        is_schedulers_pause = outcome.status is Status.PAUSED and outcome is not PAUSED_ITSELF
        if not is_schedulers_pause or loop.items is None or loop.length is not None:
            return False
        return loop.items.draw() is END

    def _agree_on_outcome(self, judged: Outcome | None, is_last: bool) -> Outcome | None:
        # Asked after the save, so that a signal which arrived during it costs no further step.
        is_signalled = bool(self._signals.received)
        wants_stop = is_signalled or self._hooks.wants_stop()
        # At a loop's last step, a pause waits for the next loop.
        wants_pause = self._wants_pause and not is_last
        agreed = self._peers.agree(StepEnd(judged, wants_stop, is_signalled, wants_pause))
        if self._present_loop().ended is Status.PRUNED:
            return _PRUNED_ITSELF
        if agreed.wants_pause and (
            agreed.outcome is None or agreed.outcome.status is Status.PAUSED
        ):
            return PAUSED_ITSELF
        if agreed.wants_stop and agreed.outcome is None:
            self._was_signalled = agreed.is_signalled
            return _STOPPED
        return agreed.outcome

    def _close_loop(self) -> None:
        """Let go of the loop's objects, now that its last step is saved."""
        self._phase = Phase.OUTSIDE_LOOP
        loop = self._present_loop()
        loop.items = None
        loop.statement = None
        if sharding.dtensors() is None:  # otherwise its end is read back in the shape of those
            self.tracker.end_loop()

    # Saving

    def _capture(self) -> Capture:
        items = self._present_loop().items
        ours = {"items": items and items.saved(), "files": self._files.saved()}
        return self._checkpointer.capture({key: part for key, part in ours.items() if part})

    def _commit(self, capture: Capture | None = None) -> None:
        step = self.progress.step
        if self._committed == step:
            return
        self._hooks.begin(f"while saving step {step}")
        began = time.monotonic()
        # The capture too: the step is done, and a handler that raised would throw it away.
        with Protected():
            capture = capture or self._capture()
            info = {
                "step": step,
                "trial": self._trial.id,
                "last_step": self._hooks.last_step,
                **self._present_loop().to_info(),
                **self._peers.owner.record_info(),
            }
            self._checkpointer.commit(capture, self.progress, info)
            self._committed = step
            self._committed_at = time.monotonic()
        self._interval.note_save(self._committed_at - began)
        self._hooks.begin(f"after step {step}")

    def leave_loop(self, frame: FrameType | None) -> bool:
        """`frame` is dropping the loop's iterator. Returns whether the loop may yet go on."""
        loop = self._loop
        if self._phase is not Phase.IN_STEP or loop is None or loop.statement is None:
            return False
        how, lines_below = loop.statement.how_left(frame)
        loop.left_at = lines_below if how is Left.BY_CHOICE else None
        self._leave_step(how)
        return how is Left.UNSURE

    def _leave_step(self, how: Left) -> None:
        """Save the step, or else keep it as it is now for the run's end to decide on."""
        self._phase = Phase.OUTSIDE_LOOP
        self._ending = Ending(WAY_OF_LEAVING[how])
        try:
            # Ranks must commit together, and another may be unsure how its loop was left.
            if how is Left.BY_CHOICE and self._peers.is_alone:
                with self._blame.using_store():
                    self._commit_as_left(None if self._wants_pause else Status.COMPLETE)
                self._close_loop()
            elif self._committed < self.progress.step:
                self._ending = self._ending._replace(capture=self._capture().frozen())
        except BaseException as error:  # raised here, in a finalizer, it would only be printed
            self._ending = self._ending._replace(error=error)

    def _commit_as_left(self, ended: Status | None) -> None:
        ending = self._ending or Ending(Way.LEFT_UNSURE)
        if ending.error is not None:
            raise ending.error
        loop = self._present_loop()
        loop.ended = ended
        if ended is None:
            loop.left_at = None
        self._commit(ending.capture)

    # The end

    def unwind(self) -> None:
        """After a pause, a prune, a stop or a failure, leave the user's code."""
        self._check_entered("unwind")
        ending = self._ending
        if ending is None or ending.way.value.may_loop_again:
            return
        if ending.outcome is not None:
            status = ending.outcome.status
            raise _Unwind(f"trial {self._trial.id} is {status} at step {self.progress.step}", self)
        assert ending.error is not None
        raise ending.error

    def exit(self, error: BaseException | None) -> bool:
        """End the run. Returns True if `error` is this run's own unwinding, which ends here."""
        # One from an enclosing run interrupts this one, like any other BaseException.
        is_ours = isinstance(error, _Unwind) and error.run is self
        trial = f"trial {self._trial.id}"
        try:
            try:
                with Protected():
                    self._close(None if is_ours else error)
            except BaseException as failure:
                self._peers.fail(failure)
                raise
            finally:
                self._let_go(f"{trial} at step {self._committed}")
            self._peers.raise_first_cause(error)
            if self._was_signalled:
                raise Interrupted(f"Another rank stopped {trial} at step {self.progress.step}")
        except BaseException as raised:
            raised.__suppress_context__ |= is_ours and raised.__context__ is error
            raise
        return is_ours

    def _let_go(self, what: str) -> None:
        """Free the trial and the user's objects, and pass on signals as having stopped `what`."""
        self._phase = Phase.CLOSED
        self._ending = None
        self._loop = None
        self._replayed_to = None
        self._outer_frames = []
        try:
            current.remove(self)
            self._files.close()
            if hasattr(self, "_checkpointer"):
                self._checkpointer.close()
            self.tracker.close()
            self._peers.leave()
        finally:
            self._signals.pass_on(what)

    def _close(self, error: BaseException | None) -> None:
        ending = self._ending
        failure = ending.error if ending is not None and ending.way is Way.FAILED else None
        if failure is not None and not _is_prune(failure):
            self._close_on_error(failure)
            raise failure
        is_failure = error is not None and not _is_prune(error)
        if error is not None and is_failure:
            self._peers.fail(error)
            self._explain(error)
            if not self._withdraw_if_idle(error):
                self._close_on_error(error)
        else:
            self._conclude(error)
        if self._loop is None and self.tracker.objects and error is None:
            warn(
                f"Trial {self._trial.id} tracked objects but never looped over run.steps(n), so "
                "nothing was restored or saved. Put the training in that loop."
            )

    @property
    def _had_no_step_left(self) -> bool:
        has_trained = self.progress.step > self._entered_at
        return (
            self._loop is not None and not has_trained and not self.is_in_loop and not self._ending
        )

    def _explain(self, error: BaseException) -> None:
        if self._had_no_step_left and self.resumed and isinstance(error, UnboundLocalError):
            error.args = (f"{error}. {_NO_STEP_LEFT}",)

    def _withdraw_if_idle(self, error: BaseException | None) -> bool:
        never_looped = self._loop is None
        if not self._hooks.spares_idle_trials or not (never_looped or self._had_no_step_left):
            return False
        return self._peers.withdraw_if_idle(never_looped, error)

    def _conclude(self, prune: BaseException | None) -> None:
        """End a run that has met no error, other than perhaps TrialPruned."""
        try:
            prune = self._peers.meet_to_leave(self.progress.step, prune)
            if self._withdraw_if_idle(prune):
                return
            decided = self._ending and self._ending.outcome
            outcome = decided or self._commit_ending(prune)
        except BaseException as failure:
            self._close_on_error(failure)
            raise
        # Together, so that no rank goes on, or dies of its signal, before the record is written.
        self._peers.lead(lambda: self._peers.owner.release(outcome))

    def _commit_ending(self, prune: BaseException | None) -> Outcome:
        if prune is None:
            self._check_steps_were_ended()
        ending = self._ending
        was_left = self.is_in_loop or (ending is not None and ending.way.value.may_loop_again)
        is_whole = prune is not None or ending is None or ending.way.value.is_step_whole
        wants_pause = self._wants_pause and was_left and not self._is_at_full_length()
        agreed = self._peers.agree(StepEnd(wants_pause=wants_pause, is_whole=is_whole))
        outcome = _COMPLETE
        if prune is not None:
            outcome = Outcome(Status.PRUNED, Cause.OBJECTIVE, str(prune) or _PRUNED_ITSELF.reason)
        elif agreed.wants_pause and agreed.is_whole:
            outcome = PAUSED_ITSELF
        with self._blame.using_store():
            if was_left and agreed.is_whole:
                self._commit_as_left(None if outcome is PAUSED_ITSELF else outcome.status)
                self._hooks.judge(self.progress, is_last=True)
            self._checkpointer.check_saves(wait=True)
        return outcome

    def _is_at_full_length(self) -> bool:
        last_step = self._present_loop().last_step
        return last_step is not None and self.progress.step >= last_step

    def _check_steps_were_ended(self) -> None:
        """Under a trainer, only `end_step` or a prune shows that a step was trained whole."""
        if self._phase is Phase.IN_STEP and self._present_loop().items is None:
            raise MisuseError(
                f"Step {self.progress.step} of trial {self._trial.id} was begun but never ended, "
                "so it is not saved. Call run.end_step(), with last=True if no other follows."
            )
        if self._phase is Phase.BETWEEN_STEPS and self._committed < self.progress.step:
            raise MisuseError(
                f"Trial {self._trial.id} was left after step {self.progress.step}, which "
                "save_every had skipped, and its objects may have changed since. End the last "
                "step with run.end_step(last=True)."
            )

    def _close_on_error(self, error: BaseException) -> None:
        decided = self._ending and self._ending.outcome
        self._ending = None  # its capture is large, and the error may be that memory ran out
        self._peers.fail(error)
        self._checkpointer.drain()
        self._checkpointer.drop_unfinished()
        outcome = decided or self._peers.outcome_after(error)
        self._peers.owner.release_after(error, outcome, self._keep_post_mortem)

    def _keep_post_mortem(self) -> None:
        if not self.tracker.is_sharded():  # no other rank can be counted on now
            self._save_post_mortem(self.tracker.capture(is_post_mortem=True))
