"""What a trial tells Optuna as it trains: values by step, constraints and user attributes.

Optuna keeps the first value of a step and of a constraint, and a row outlives any number of
attempts. So each checkpoint notes what had been told by then. At a resume that much stands, as if
there had been no pause, and what a lost step told is overwritten when the step is trained again.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import optuna
from msgspec.structs import replace

from trialstore._format.records import Told
from trialstore._search.study import optuna_private
from trialstore._store import repair
from trialstore._store.claim import Claim
from trialstore._store.history import Progress
from trialstore._store.record import Record

# A `Told.stride` that is not the even distance between the objective's steps.
_UNEVEN = 0
_UNORDERED = -1


def curve_of(history: Mapping[int, float], told: Told | None) -> dict[int, float]:
    """A trial's history under the steps that Optuna knows it by.

    Those are the objective's own, if it calls ``trial.report``. Where they can't be worked out,
    the curve has only the last value.
    """
    if told is None or not told.count or not history:
        return dict(history)
    if told.stride > 0 and told.count == len(history):
        first = told.highest - (told.count - 1) * told.stride
        steps = range(first, told.highest + 1, told.stride)
        return dict(zip(steps, history.values(), strict=True))
    return {told.highest: history[max(history)]}


def _with_report(told: Told, step: int) -> Told:
    """What has been told, after one more ``trial.report``."""
    distance = step - told.highest
    if not told.count:
        stride = 1
    elif distance <= 0 or told.stride == _UNORDERED:
        stride = _UNORDERED
    elif told.count == 1 or distance == told.stride:
        stride = distance
    else:
        stride = _UNEVEN
    return replace(told, count=told.count + 1, highest=max(told.highest, step), stride=stride)


class Reports:
    """One attempt's reports to its row.

    If the objective calls ``trial.report``, the row has those values under the objective's own
    steps, and no others. Otherwise it has the values of ``run.report``, under our steps.

    Args:
        asked: The trial's row.
        claim: The trial's.
    """

    def __init__(self, asked: optuna.Trial, claim: Claim) -> None:
        self._asked = asked
        self._claim = claim
        self._has_curve = len(asked.study.directions) == 1  # Optuna's rule
        self._first_step = claim.record.progress.step
        self._told = claim.record.search_state.told or Told()
        self._constraints = dict(claim.record.constraints)
        self._kept_steps: set[int] = set()  # of the values that earlier attempts told
        self._kept_constraints: set[str] = set()
        self._new_constraints: set[str] = set()
        self._new_attributes: set[str] = set()
        self._copied_steps: set[int] = set()  # of the values that came from the run's history
        self._copied_up_to = 0

    def go_on_from(self, step: int) -> None:
        """Forget what was told after the checkpoint of `step`, which the run has just loaded."""
        record = replace(self._claim.record)
        if step < record.progress.step:  # it has fallen back to an older checkpoint
            repair.catch_up(self._claim.trial.folder, record)
        self._first_step = step
        self._told = record.search_state.told or Told()
        self._constraints = dict(record.constraints)
        if record.parent is None:  # a fork has other parameters than those that they were set for
            self._kept_constraints = set(self._told.constraints)
        kept = {each: self._values[each] for each in self._steps_that_stand()}
        optuna_private.keep_only_values(self._asked, kept)
        self._kept_steps = set(kept)
        if not self.has_own_steps:
            self._copied_steps = set(kept)

    @property
    def _values(self) -> dict[int, float]:
        return optuna_private.snapshot_of(self._asked).intermediate_values

    @property
    def has_own_steps(self) -> bool:
        """Whether the objective calls ``trial.report``, in this attempt or an earlier one."""
        return self._told.count > 0

    def _steps_that_stand(self) -> list[int]:
        """The row's steps, without those that were told after the checkpoint."""
        steps = sorted(self._values)
        if not self.has_own_steps:
            return [step for step in steps if 0 < step <= self._first_step]
        if self._told.stride == _UNORDERED and len(steps) > self._told.count:
            # The lost ones can't be told from the rest, so a new report overwrites any of them.
            self._told = replace(self._told, count=len(steps))
            return []
        return [step for step in steps if step <= self._told.highest]

    # What the objective tells

    def report(self, value: float, step: int, run_step: int) -> None:
        """Carry out ``trial.report(value, step)``, called in or after `run_step`."""
        if self._is_replayed(run_step) and step in self._values and step in self._kept_steps:
            return
        if step in self._copied_steps:  # the objective's own value replaces ours
            self._copied_steps.remove(step)
            del self._values[step]
        count = len(self._values)
        self._asked.report(value, step)
        if len(self._values) > count:
            self._told = _with_report(self._told, int(step))

    def set_constraint(self, key: str, value: float, run_step: int) -> None:
        """Carry out ``trial.set_constraint(key, value)``, called in or after `run_step`."""
        is_replayed = self._is_replayed(run_step)
        is_kept = key in self._kept_constraints and not is_replayed
        if is_kept or key in self._new_constraints:
            self._asked.set_constraint(key, value)  # which warns, and keeps the first
            return
        checker = optuna.trial.FixedTrial({})
        checker.set_constraint(key, value)
        (number,) = checker.constraints.values()
        optuna_private.set_constraint(self._asked, key, number)
        self._constraints[str(key)] = number
        self._new_constraints.add(key)
        if not is_replayed and key not in self._told.constraints:
            self._told = replace(self._told, constraints=(*self._told.constraints, str(key)))

    def set_user_attr(self, key: str, value: Any, is_replayed: bool) -> None:
        """Carry out ``trial.set_user_attr(key, value)``.

        Code that a resume runs again does not undo what the code after it had set.
        """
        is_set = key in optuna_private.snapshot_of(self._asked).user_attrs
        was_overwritten = is_set and key in self._told.attributes
        if is_replayed and was_overwritten:
            return
        self._asked.set_user_attr(key, value)
        if key in self._new_attributes and key not in self._told.attributes:
            self._told = replace(self._told, attributes=(*self._told.attributes, str(key)))
        self._new_attributes.add(key)

    def _is_replayed(self, run_step: int) -> bool:
        """Whether this is code before the first step, which every attempt runs again."""
        return run_step <= self._first_step

    # What we tell for it

    def copy_history(self, progress: Progress) -> None:
        """Tell the row the values that ``run.report`` has given since the last call."""
        if self.has_own_steps or not self._has_curve:
            return
        if not self._copied_up_to:
            parent = self._claim.record.parent
            self._copied_up_to = parent[1] if parent else 0
        self._add(progress.between(self._copied_up_to, progress.step).history)
        self._copied_up_to = progress.step

    def add_inherited(self, progress: Progress, is_complete: bool) -> None:
        """Give a fork's row its parent's values, which it began without.

        A complete trial's curve is for people, so it gets them all. Samplers need only one.
        """
        if self._claim.record.parent is None or not self._has_curve:
            return
        curve = curve_of(progress.history, self._told)
        if is_complete:
            self._add(curve)
        elif not self._values:
            self._add(dict([*curve.items()][-1:]))

    def _add(self, values: Mapping[int, float]) -> None:
        new = [step for step in values if step not in self._values]
        for step in new:
            self._asked.report(values[step], step)
        self._copied_steps.update(new)

    def ask_constraints_func(self) -> None:
        """Learn what the sampler's ``constraints_func`` says of the trial so far, if it can say."""
        function = optuna_private.constraints_func_of(self._asked.study.sampler)
        if function is None:
            return
        # It may need what the objective sets at its end. Optuna calls it then, and raises.
        with suppress(Exception):
            row = copy.deepcopy(optuna_private.snapshot_of(self._asked))
            found = optuna_private.numbered(function(row))
            if not any(map(math.isnan, found.values())):
                self._constraints |= found

    # What the record keeps

    @property
    def constraints(self) -> dict[str, float]:
        return dict(self._constraints)

    def note_for_checkpoint(self, record: Record) -> None:
        """Put into `record` what the next checkpoint is to say has been told."""
        record.constraints = self.constraints
        if self._told != (record.search_state.told or Told()):
            record.search = replace(record.search_state, told=self._told)
