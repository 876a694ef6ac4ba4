"""Every call to a scheduler. Its answers are checked before anything is changed.

A scheduler decides outside the guard, so that no other worker waits for it. Its decision is then
carried out under the guard, unless it has been overtaken.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np
from optuna.distributions import BaseDistribution

from trialstore._checks import check_count
from trialstore._errors import Interrupted, MisuseError
from trialstore._search.plan.standings import Rungs, Standings
from trialstore._search.study.params import contains
from trialstore._storage.meta import plain_json
from trialstore._store.record import EVERY_RUNG, Record, Status
from trialstore.schedulers.base import Decision, Fork, Resume, Retire, Scheduler, Start
from trialstore.schedulers.views import SearchView, TrialView


class SchedulerFault(MisuseError):
    """A scheduler raised, or answered wrongly. No trial is to blame, so `catch` does not apply."""


class Schedule:
    """One worker's scheduler, with the rungs and standings that it goes by.

    Attributes:
        rungs: The steps at which it judges trials.
        standings: The views that it is shown.
        decision: What it last decided.
    """

    def __init__(self, scheduler: Scheduler, sign: int, seed: object) -> None:
        self._scheduler = scheduler
        self._name = type(scheduler).__name__
        self._steps: Iterator[int] | None = None
        self._bad_rung: SchedulerFault | None = None
        self.rungs = Rungs(self._next_rung)
        self.standings = Standings(self.rungs, sign, seed)
        self._seen: SearchView | None = None  # what `decision` was made on
        self.decision: Decision | None = None

    def observe(self, trial: str, record: Record | None) -> None:
        """Hear that a trial's record has changed, or with None that the trial is gone."""
        self.standings.observe(trial, record)

    def note_rungs(self, record: Record) -> None:
        """Put into a record the rungs at which its trial has been judged."""
        since = record.search_state.since
        reached = [rung for rung, _ in self.rungs.values(record) if rung > since]
        if record.status is Status.COMPLETE:  # its last step was never judged
            reached = [rung for rung in reached if rung < record.progress.step]
        record.search = msgspec.structs.replace(record.search_state, rungs=tuple(reached))

    @contextmanager
    def _calling(self, method: str) -> Iterator[None]:
        try:
            yield
        except Interrupted:
            raise
        except Exception as error:
            fault = error if isinstance(error, MisuseError) else f"it raised {error!r}."
            raise SchedulerFault(
                f"{self._name}.{method} failed: {fault} No trial is harmed: mend the scheduler, "
                "and call optimize again."
            ) from error

    def _next_rung(self, last: int) -> int:
        if self._bad_rung is not None:  # a generator that has raised would seem to have ended
            raise self._bad_rung
        try:
            with self._calling("rungs"):
                self._steps = self._steps or iter(self._scheduler.rungs())
                return check_count(next(self._steps, EVERY_RUNG), "the next rung", last + 1)
        except SchedulerFault as fault:
            self._bad_rung = fault
            raise

    def decide(self, search: SearchView) -> Decision | None:
        """The scheduler's decision on this view. It is asked only once for each view."""
        if search is not self._seen:
            with self._calling("decide"):
                self.decision = self._checked(self._scheduler.decide(search), search)
            self._seen = search
        return self.decision

    def stands(self, now: SearchView, is_recent: bool) -> bool:
        """Whether to carry `decision` out. A recent one outlives changes that don't bear on it."""
        seen = self._seen
        decision = self.decision
        if seen is None or seen is now or not is_recent:
            return seen is now
        if isinstance(decision, Resume):
            trial = self.standings.trials.get(decision.trial)
            return trial is not None and trial in seen.waiting.get(trial.waits_at or 0, ())
        if decision is None:
            return seen.can_start and now.can_start
        # Two workers that saw the same would propose the same.
        return isinstance(decision, Start) and now.can_start and len(now.trials) == len(seen.trials)

    def passes(self, trial: str, search: SearchView) -> Resume | None:
        """The leave to go on, if any, for a trial that has just come to wait at its rung."""
        with self._calling("goes_on"):
            goes_on = self._scheduler.goes_on(self.standings.trials[trial], search)
            if not isinstance(goes_on, bool | np.bool_ | None):
                raise MisuseError(f"{goes_on!r} is not True, False or None.")
        if goes_on is not None:
            return Resume(trial) if goes_on else None
        decision = self.decide(search)
        return decision if isinstance(decision, Resume) and decision.trial == trial else None

    def prospects(self, search: SearchView) -> list[str]:
        """The waiting trials, the likeliest to be resumed first. Any left out come last."""
        with self._calling("prospects"):
            named = [self._waiting(trial).id for trial in self._scheduler.prospects(search)]
        return list(dict.fromkeys([*named, *Scheduler.prospects(self._scheduler, search)]))

    def _waiting(self, trial: Any) -> TrialView:
        view = self.standings.trials.get(trial) if isinstance(trial, str) else None
        if view is None:
            raise MisuseError(f"{trial!r} is not the id of a trial in this search.")
        if view.waits_at is None:
            raise MisuseError(f"trial {trial} is {view.status}, and does not wait at a rung.")
        return view

    def _checked(self, decision: object, search: SearchView) -> Decision | None:
        """The scheduler's answer in plain values. Raises `MisuseError` if it can't be done."""
        if isinstance(decision, Resume):
            self._waiting(decision.trial)
        elif isinstance(decision, Retire):
            return Retire(self._waiting(decision.trial).id, str(decision.reason))
        elif isinstance(decision, Fork):
            parent = self._waiting(decision.parent)
            if self._waiting(decision.replaces) is parent:
                raise MisuseError(f"trial {parent.id} can't give way to a fork of itself.")
            params = _checked_params(decision.params, parent.distributions)
            if unknown := sorted(params.keys() - parent.distributions.keys()):
                raise MisuseError(f"trial {parent.id} has no {unknown[0]!r} for a fork to change.")
            for name, value in params.items():
                space = parent.distributions[name]
                if value != parent.params[name] and not contains(space, value):
                    raise MisuseError(f"a fork's {name}={value!r} is not in {space}.")
            return replace(decision, params=params)
        elif isinstance(decision, Start):
            if not search.can_start:
                raise MisuseError("it chose Start, but search.can_start is False.")
            known = next((t.distributions for t in reversed(search.trials) if t.step), {})
            return Start(_checked_params(decision.params, known))
        elif decision is not None:
            raise MisuseError(f"{decision!r} is not a Start, Resume, Fork, Retire or None.")
        return decision


class _NoScheduler(Scheduler):
    """A scheduler that has no rungs, and decides nothing."""

    def rungs(self) -> list[int]:
        return []

    def decide(self, search: SearchView) -> None:
        return None


class NoSchedule(Schedule):
    """Stands in for the schedule of a search without a scheduler. It keeps no standings."""

    def __init__(self) -> None:
        super().__init__(_NoScheduler(), sign=1, seed=None)

    def observe(self, trial: str, record: Record | None) -> None:
        pass

    def note_rungs(self, record: Record) -> None:
        pass

    def stands(self, now: SearchView, is_recent: bool) -> bool:
        return True


def _checked_params(params: Any, spaces: Mapping[str, BaseDistribution]) -> dict[str, Any]:
    if not isinstance(params, Mapping) or not all(isinstance(name, str) for name in params):
        raise MisuseError(f"params must be a dict of values by their names, not {params!r}.")
    checked = {}
    for name, value in params.items():
        try:
            checked[name] = plain_json(value)
            if name in spaces:
                spaces[name].to_internal_repr(checked[name])
        except (TypeError, ValueError) as error:
            raise MisuseError(f"{name!r} can't be {value!r}: {error}") from error
    return checked
