"""Optuna has no paused state, so one stored trial is a chain of Optuna trials: its links.

A pause ends a link as PRUNED, so that the sampler learns from it, and an interruption as FAIL.
The store is written first and the study follows it. All of this runs under the guard.
"""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from typing import Any

import optuna
from optuna.trial import FrozenTrial, TrialState

from trialstore._handles.store import LINK_ATTR, TRIAL_ATTR, trial_id_of
from trialstore._search import notes, studies
from trialstore._store.experiment_dir import Home
from trialstore._store.record import Record

ASKS_UNGUARDED = "resumable"  # a file in the lease of a process whose asks we can't lock
_GRACE = 60.0
_STATES = {
    "complete": TrialState.COMPLETE,
    "paused": TrialState.PRUNED,
    "pruned": TrialState.PRUNED,
}


def unguarded_askers(home: Home) -> list[str]:
    return [t for t in home.leases.names() if home.leases.child(t).stat(ASKS_UNGUARDED)]


class Links:
    def __init__(self, study: optuna.Study, home: Home) -> None:
        self.study, self._sampler_stop = studies.borrow(study)
        self._home, self._uid = home, home.settings().uid
        self._unnamed_since: dict[int, float] = {}

    def all(self, *states: TrialState) -> list[FrozenTrial]:
        return self.study.get_trials(deepcopy=False, states=states or None)

    def trial_of(self, link: optuna.Trial | FrozenTrial) -> str | None:
        return trial_id_of(link, self._uid)

    def _marks(self, trial: str, **more: Any) -> dict[str, Any]:
        return {LINK_ATTR: {"experiment": self._uid, "trial": trial, **more}, TRIAL_ATTR: trial}

    def mark(self, link: optuna.Trial, trial: str) -> None:
        for key, value in self._marks(trial).items():
            link.set_user_attr(key, value)

    def name(self, link: optuna.Trial, trial: str, token: str) -> None:
        """Say whose lease shows that the link is alive. The number is lost on a retry's copy."""
        marks = self._marks(trial, worker=token, number=link.number)
        link.set_user_attr(LINK_ATTR, marks[LINK_ATTR])

    def _last(self, trial: str, record: Record, links: list[FrozenTrial]) -> FrozenTrial | None:
        number: int | None = notes.get(record, "link")
        if number is not None and number < len(links) and self.trial_of(links[number]) == trial:
            return links[number]
        return None

    def add(self, trial: str, record: Record, state: TrialState, parent: Record | None) -> None:
        """Add a link with all that the last one had, so that samplers and pruners see one trial."""
        links = self.all()
        last = self._last(trial, record, links)
        source = last or (record.parent and parent and self._last(record.parent[0], parent, links))
        spaces = notes.distributions(record)
        params = {name: record.params[name] for name in spaces}
        if isinstance(source, FrozenTrial):
            spaces, params = source.distributions | spaces, source.params | params
        # Optuna runs a queued value that is out of its range, but won't take it in a new trial.
        outside = {
            name: params[name] for name in params if not _contains(spaces[name], params[name])
        }
        curve = {**(last.intermediate_values if last else {}), **record.progress.history}
        curve = {step: value for step, value in curve.items() if step <= record.progress.step}
        system_attrs = dict(last.system_attrs) if last else {}
        if outside:
            system_attrs["fixed_params"] = {**system_attrs.get("fixed_params", {}), **outside}
        self.study.add_trial(
            optuna.trial.create_trial(
                state=state,
                values=record.result if state == TrialState.COMPLETE else None,
                params={name: params[name] for name in params if name not in outside},
                distributions={name: spaces[name] for name in params if name not in outside},
                user_attrs={**(last.user_attrs if last else {}), **self._marks(trial)},
                system_attrs=system_attrs,
                intermediate_values=curve if len(self.study.directions) == 1 else {},
            )
        )

    def state_for(self, record: Record) -> TrialState:
        state = _STATES.get(record.status, TrialState.FAIL)
        fits = record.result is not None and len(record.result) == len(self.study.directions)
        return TrialState.PRUNED if state == TrialState.COMPLETE and not fits else state

    def close(self, number: int, record: Record | None = None) -> FrozenTrial:
        """As the record says, if this link was the last to run it. Otherwise as FAIL."""
        state, values = TrialState.FAIL, None
        if record is not None and notes.get(record, "link") == number:
            state = self.state_for(record)
            values = record.result if state == TrialState.COMPLETE else None
        return self.study.tell(number, values, state, skip_if_finished=True)

    def put_back(self, number: int) -> None:
        """Close a link that is no trial's. If the user queued it, it joins the queue anew."""
        link = self.all()[number]
        if (queued := link.system_attrs.get("fixed_params")) is not None or link.params:
            self.study.enqueue_trial({**(queued or {}), **link.params}, link.user_attrs)
        self.close(number)

    def dead(self) -> Iterator[FrozenTrial]:
        """The RUNNING links of ours whose process will never close them."""
        for link in self.all(TrialState.RUNNING):
            mark = link.user_attrs.get(LINK_ATTR)
            if self.trial_of(link) is None and (mark is not None or link.params):
                continue  # another experiment's, or plain Optuna's
            if mark is not None and mark.get("number") == link.number:
                if not self._home.leases.is_held(mark["worker"]):
                    yield link
            elif self._is_orphan(link):
                yield link

    def _is_orphan(self, link: FrozenTrial) -> bool:
        """An unnamed link was asked for an instant ago outside the guard, or its asker died."""
        since = self._unnamed_since.setdefault(link.number, time.monotonic())
        askers = unguarded_askers(self._home)
        is_ours = askers or LINK_ATTR in link.user_attrs or "fixed_params" in link.system_attrs
        if is_ours and not any(map(self._home.leases.is_held, askers)):
            return True
        return time.monotonic() - since > _GRACE

    def is_exhausted(self) -> bool:
        """Whether the sampler has no configuration left that is not taken."""
        sampler = self.study.sampler
        if not isinstance(sampler, optuna.samplers.GridSampler):
            return self._sampler_stop.made
        for running in self.all(TrialState.RUNNING):
            # The sampler's own count would hand out a running cell a second time.
            if (grid := running.system_attrs.get("search_space")) is not None:
                attrs = (link.system_attrs for link in self.all())
                taken = {each.get("grid_id") for each in attrs if each.get("search_space") == grid}
                return len(taken - {None}) >= math.prod(map(len, grid.values()))
        return sampler.is_exhausted(self.study)


def _contains(space: Any, value: Any) -> bool:
    try:
        optuna.trial.create_trial(
            state=TrialState.WAITING, params={"": value}, distributions={"": space}
        )
    except ValueError:
        return False
    return True
