"""Bring a loop to where a checkpoint left it: its items, its variables and its objects."""

from __future__ import annotations

from trialstore._format.header import KEY
from trialstore._run.checkpoints.checkpointer import Checkpointer, SavedLoop
from trialstore._run.checkpoints.files import SavedFiles
from trialstore._run.loop import Loop
from trialstore._run.owner import Past
from trialstore._store.record import Status
from trialstore._torch.forks.pace import ForkPoint
from trialstore._torch.tracker import Resumption, Tracker


class Resumer:
    """Restores the loops of one run of the trial `trial_id`, each as it starts."""

    def __init__(
        self,
        trial_id: str,
        past: Past,
        tracker: Tracker,
        checkpointer: Checkpointer,
        files: SavedFiles,
        is_by_hand: bool,
    ) -> None:
        self._trial_id = trial_id
        self._past = past
        self._tracker = tracker
        self._checkpointer = checkpointer
        self._files = files
        self._is_by_hand = is_by_hand

    def loop_at(self, index: int, step: int, length: int | None, has_items: bool) -> Loop:
        """The loop of that index as it starts, in a run that has reached `step`."""
        saved = self._checkpointer.saved_loop(index)
        if saved is None:
            has_had_its_turn = self._checkpointer.loaded is not None  # and it had no step
            return Loop(index, step, length, ended=Status.COMPLETE if has_had_its_turn else None)
        then = Loop.from_info(saved.info)
        loop = Loop(index, then.first, length)
        if saved.is_end or (then.ended is not None and not self._goes_past_its_end(index, saved)):
            loop.ended = then.ended or Status.COMPLETE
            loop.left_at = then.left_at
            loop.was_left_by_error = then.was_left_by_error
        elif then.ended is Status.COMPLETE and length is None and not has_items:
            loop.length = step - loop.first  # a trainer goes on only if it says how far
        return loop

    def _goes_past_its_end(self, index: int, saved: SavedLoop) -> bool:
        """A last loop does so in a fork, or in a trial that finished and is run again.

        Otherwise the code after a ``break`` was cut short, and runs again without training on.
        """
        is_own = saved.info["trial"] == self._trial_id
        has_concluded = not is_own or self._past.concluded >= saved.info["step"]
        return has_concluded and self._past.loops <= index + 1

    def is_known_to_be_last(self, loop: Loop) -> bool:
        """Whether the trial was complete and then enqueued, and had no loop after this one."""
        return self._past.extended > 0 and self._past.loops <= loop.index + 1

    def restore(self, loop: Loop) -> None:
        """Once the tracker has started the loop."""
        saved = self._checkpointer.saved_loop(loop.index)
        self._tracker.start_ddp(saved and saved.state)
        if saved is not None:
            self._skip_items(loop, saved)
        restoration = self._checkpointer.prepare(loop.index)
        if saved is None or restoration is None:
            return
        info = saved.info
        is_extended = self._past.extended == info["step"]
        fork = None
        if self._is_forks(saved) or is_extended:
            fork = ForkPoint(info["step"] - loop.first, Loop.from_info(info).length, loop.length)
        compares_data = self._checkpointer.has_same_ranks and not self._is_forks(saved)
        self._tracker.restore(
            restoration, Resumption(info["built"], fork, self._had_finished, compares_data)
        )
        self._files.restore(restoration.state[KEY].get("files", {}))

    def _is_forks(self, saved: SavedLoop) -> bool:
        """Whether the state is a parent's, so that the objects keep the settings that they have."""
        return bool(saved.info["trial"] != self._trial_id and self._past.is_fork)

    @property
    def _had_finished(self) -> bool:
        return self._past.was_finished or 0 < self._past.concluded <= self._past.extended

    def _skip_items(self, loop: Loop, saved: SavedLoop) -> None:
        if loop.items is None or loop.statement is None:
            return
        if "members" in saved.state[KEY]:  # a checkpoint of an earlier release is never refused
            self._check_statement(loop)
        if loop.ended is not None:
            return
        step = saved.info["step"]
        is_same = loop.items.skip(step - loop.first, saved.state[KEY].get("items", {}))
        if is_same is None:
            is_same = loop.length is not None  # the user has made the loop shorter
        if not is_same and self._checkpointer.has_same_ranks and not self._is_forks(saved):
            self._tracker.refuse(
                f"The loop's iterable gave another item for step {step} than it did before the "
                "resume, so it would go on with other data. Build it the same way each time, as "
                "with a seeded generator, or loop over range(n) and make each item in the step.",
                only_warns=self._had_finished,
            )

    def _check_statement(self, loop: Loop) -> None:
        """Refuse code that would not go on as it would have without the resume."""
        statement = loop.statement
        assert statement is not None
        # A run by hand that collects from `run.steps` has asked for this run's steps alone.
        collects = statement.collects_items() and not (loop.is_run_steps and self._is_by_hand)
        if collects or (statement.is_listed_ahead() and not loop.is_run_steps):
            self._tracker.refuse(
                "The loop is inside a comprehension or a call such as list(), which would lose "
                "what the earlier steps gave it. Write a `for` statement, and collect in a "
                "variable."
            )
        if loop.was_left_by_error:
            self._tracker.refuse(
                f"Loop {loop.index + 1} of this trial was left by an error that the code caught, "
                "and a resume can't raise that again. Catch it inside the loop, and `break`."
            )
        if loop.left_at is not None and (why := statement.differs_from_running_out(loop.left_at)):
            self._tracker.refuse(
                f"Loop {loop.index + 1} of this trial has ended, so a resume goes on after it. But "
                f"{why}. Leave it by `break`, and keep in a variable why it ended."
            )
        if loop.ended is None and (wrapper := statement.restarting_wrapper()):
            self._tracker.refuse(
                f"The {wrapper} around the loop would start again at this resume. Put it inside, "
                f"as in trialstore.loop({wrapper}(...))."
            )
