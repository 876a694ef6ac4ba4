"""Decide who runs what. Each worker has a desk, and uses it only under the experiment's guard.

A scheduler's actions make trials ready; a worker takes up only what is ready. Each action is one
durable change to one record.
"""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import optuna
from optuna.trial import FrozenTrial, TrialState

from trialstore._errors import CorruptStateError, warn
from trialstore._handles.store import LINK_ATTR
from trialstore._run.run import PAUSED_ITSELF
from trialstore._search import notes
from trialstore._search.index import Roster
from trialstore._search.study_sync import Links, unguarded_askers
from trialstore._store.claim import Owner
from trialstore._store.experiment_dir import Home, natural
from trialstore._store.record import Progress, Record
from trialstore._store.trial_dir import REBUILT, Slot, is_trial
from trialstore.schedulers.base import Action, Fork, Plan, Promote


def warn_failed(trial: str, record: Record) -> None:
    logging.getLogger("trialstore").warning("Trial %s failed: %s", trial, record.reason)


class Desk:
    def __init__(
        self, home: Home, study: optuna.Study, max_retries: int, plan: Plan | None = None
    ) -> None:
        self.home, self.plan, self.links = home, plan, Links(study, home)
        self.roster = Roster(home, Slot.settle, plan.observe if plan else lambda *_: None)
        self._study, self._max_retries = study, max_retries
        self._created: int | None = 0  # None once the sampler is reseeded
        for link in self.links.all():
            # An id is never used twice, even if its folder was deleted.
            self.roster.saw_id(self.links.trial_of(link) or "")

    def _slot(self, trial: str) -> Slot:
        return Slot(self.home, trial)

    @contextmanager
    def _changing(self, trial: str) -> Iterator[Record]:
        with self._slot(trial).changing() as record:
            yield record
        self.roster.note(trial, record)

    def open(self, retry_failed: bool = False) -> None:
        """At the start of a call: bring store and study level, and wake what waits for a call."""
        self.sweep()
        chains: dict[str | None, list[FrozenTrial]] = {}
        for link in self.links.all():
            chains.setdefault(self.links.trial_of(link), []).append(link)
        for trial, chain in chains.items():
            record = self.roster.records.get(trial or "")
            if trial is not None and (record is None or record.reason == REBUILT):
                self._recover(trial, chain[-1])
        self.roster.refresh()
        for trial in sorted(self.roster.records, key=natural):
            record, states = self.roster.records[trial], {k.state for k in chains.get(trial, ())}
            state = self.links.state_for(record)
            untold = state == TrialState.COMPLETE and not states & {state, TrialState.RUNNING}
            if untold or (not states and record.status not in ("new", "running", "interrupted")):
                self._add_link(trial, state)
            if record.status == "failed" and retry_failed:
                with self._changing(trial) as record:
                    record.status, record.deaths = "interrupted", 0
            elif self._waits_for_a_call(record):
                with self._changing(trial) as record:
                    notes.put(record, ready=True)
        self.roster.refresh()

    def _waits_for_a_call(self, record: Record) -> bool:
        """It paused itself, or another scheduler left it where this one has no rung."""
        if record.status != "paused" or notes.is_ready(record):
            return False
        is_stranded = self.plan is not None and self.plan.pending(record) is None
        return record.reason == PAUSED_ITSELF or is_stranded

    def _recover(self, trial: str, last: FrozenTrial) -> None:
        """Give a trial whose record was damaged what its last link knows."""
        if is_trial(self._slot(trial).folder.names()):
            with self._changing(trial) as record:
                notes.add_params(record, last.params, last.distributions)
                notes.put(record, link=last.number)
                if last.state == TrialState.COMPLETE and record.owner is None:
                    record.status, record.result, record.reason = "complete", last.values, None

    def sweep(self) -> None:
        """Settle the trials and close the links that dead workers left."""
        self.roster.refresh()
        for trial in sorted(self.roster.ready):
            if self.roster.records[trial].reason == REBUILT:  # it may have been complete
                for link in self.links.all(TrialState.COMPLETE):
                    if self.links.trial_of(link) == trial:
                        self._recover(trial, link)
            self._fail_if_deadly(trial)
        for link in self.links.dead():
            self._close_dead(link)

    def _fail_if_deadly(self, trial: str) -> None:
        if trial in self.roster.ready and self.roster.records[trial].deaths > self._max_retries:
            with self._changing(trial) as record:
                record.status = "failed"
                record.reason = f"its worker died {record.deaths} times after step {record.died_at}"
            warn_failed(trial, record)

    def _close_dead(self, link: FrozenTrial) -> None:
        trial = self.links.trial_of(link)
        if trial is None:
            self.links.put_back(link.number)
            return
        record = self._slot(trial).stored()
        if record.owner is not None and notes.get(record, "link") == link.number:
            return
        # A link that died before its first claim still holds a queued trial or a grid's cell.
        is_first = notes.get(record, "link") is None and record.owner is None
        if is_first or link.params.keys() - record.params.keys():
            with self._changing(trial) as record:
                notes.add_params(record, link.params, link.distributions)
                notes.put(record, link=notes.get(record, "link", link.number))
        self.links.close(link.number, record)

    def forget_dead_askers(self) -> None:
        for token in unguarded_askers(self.home):
            if not self.home.leases.is_held(token):
                self.home.leases.revoke(token)

    def _add_link(self, trial: str, state: TrialState = TrialState.WAITING) -> None:
        record = self.roster.records[trial]
        parent = self.roster.records.get(record.parent[0]) if record.parent else None
        self.links.add(trial, record, state, parent)

    def _ready(self) -> list[str]:
        def order(trial: str) -> tuple[bool, int, str]:
            return self.roster.records[trial].reason != PAUSED_ITSELF, len(trial), trial

        return sorted(self.roster.ready, key=order)

    def enqueue_ready(self) -> None:
        """For a caller that can't choose what is asked: queue a link for every ready trial."""
        if self.roster.ready:
            unfinished = self.links.all(TrialState.WAITING, TrialState.RUNNING)
            queued = {self.links.trial_of(link) for link in unfinished}
            for trial in self._ready():
                if trial not in queued:
                    self._add_link(trial)

    def ask(self, n_trials: int) -> optuna.Trial | None:
        """The next link to run, if there is anything to run."""
        self.sweep()
        all_started = len(self.roster.configurations) >= n_trials
        while self._enqueue_next(all_started):
            link = self._study.ask()
            if not all_started or LINK_ATTR in link.user_attrs:
                return link
            # Optuna hands out the oldest, so the user's surplus has to go behind a resume.
            self.links.put_back(link.number)
        return None

    def _enqueue_next(self, all_started: bool) -> bool:
        waiting = self.links.all(TrialState.WAITING)
        if any(not all_started or self.links.trial_of(link) for link in waiting):
            return True
        all_started = all_started or self.links.is_exhausted()
        while not self.roster.ready:
            action = self.plan.next(all_started, not self.roster.running) if self.plan else None
            if action is not None:
                self._carry_out(action)
            elif all_started:
                return False
            else:
                self._create(self._new_id())
        self._add_link(self._ready()[0])
        return True

    def _new_id(self) -> str:
        while True:
            self.roster.highest_id += 1
            if self._slot(trial := str(self.roster.highest_id)).folder.stat() is None:
                return trial

    def _count_as_ours(self) -> None:
        self._created = None if self._created is None else self._created + 1

    def _create(self, trial: str) -> None:
        with self._changing(trial) as record:
            notes.put(record, distributions={})
        self._count_as_ours()

    def _carry_out(self, action: Action) -> None:
        if isinstance(action, Fork):
            self._fork(action)
            return
        with self._changing(action.trial) as record:
            if isinstance(action, Promote):
                notes.put(record, cleared=action.past)
                # If its value passed several rungs, it now waits at the next.
                notes.put(record, ready=self.plan is None or self.plan.pending(record) is None)
                self.note_rungs(record)
            else:
                record.status, record.reason = "pruned", action.reason

    def _fork(self, fork: Fork) -> None:
        parent, child = self.roster.records[fork.parent], self._slot(self._new_id())
        record = Record(params=fork.params, search={"replaces": fork.replaces, "ready": True})
        notes.put(record, distributions=notes.get(parent, "distributions", {}))
        notes.put(record, cleared=fork.rung, since=fork.rung)
        try:
            self._slot(fork.parent).fork(parent.progress.step, child, record)
        except (CorruptStateError, FileNotFoundError) as error:
            warn(f"Trial {fork.replaces} goes on, as trial {fork.parent} can't be forked: {error}")
            self._carry_out(Promote(fork.replaces, fork.rung))
            return
        self._count_as_ours()
        self.roster.note(child.id, record)

    def claim(self, link: optuna.Trial, supervisor: str | None, token: str | None) -> Owner | None:
        """Claim the trial of a link just asked for, unless it is not ready to run.

        `token` is the lease that keeps the link alive, by default the claim's own.
        """
        trial = self.links.trial_of(link)
        if trial is None and LINK_ATTR not in link.user_attrs:
            self.links.mark(link, trial := self._new_id())
            self._create(trial)
        if trial is None:
            return None
        if token is not None:
            self.links.name(link, trial, token)
        self.roster.note(trial, record := self._slot(trial).settle())
        self._fail_if_deadly(trial)
        if trial not in self.roster.ready:
            return None
        # A seed gives the same stream in every worker and after every restart, so only the
        # worker that has made every trial so far may keep it.
        if self._created not in (None, len(self.roster.records)):
            self._study.sampler.reseed_rng()
            self._created = None
        if isinstance(self._study.sampler, optuna.samplers.QMCSampler) and not link.params:
            _ = link.relative_params  # it draws the next index without a lock of its own
        record = replace(record)
        notes.put(record, link=link.number, ready=False)
        owner = Owner(self._slot(trial), supervisor, record.search)
        try:
            if token is None:
                self.links.name(link, trial, owner.lease.token)
        except BaseException:
            owner.withdraw()
            raise
        return owner

    def judge(self, owner: Owner, progress: Progress) -> int | None:
        """Take a running trial past the rungs that it has earned. Returns the one it waits at."""
        record = replace(owner.record, progress=progress)
        if self.plan is None or self.plan.pending(record) is None:
            return None
        with self.home.guard():
            self.roster.refresh()
            self.plan.observe(owner.slot.id, record)
            while (rung := self.plan.pending(record)) and self.plan.passes(owner.slot.id, rung):
                notes.put(record, cleared=rung)
                self.plan.observe(owner.slot.id, record)
            if (cleared := notes.get(record, "cleared")) != notes.get(owner.record, "cleared"):
                with owner.changing() as stored:
                    stored.progress = Progress.from_json(progress.to_json())
                    notes.put(stored, cleared=cleared)
                    self.note_rungs(stored)
        return rung

    def note_rungs(self, record: Record) -> None:
        if self.plan is not None:
            since = notes.get(record, "since", 0)
            reached = [rung for rung, _ in self.plan.ranks("", record) if rung > since]
            if record.status == "complete":  # its last step was never judged
                reached = [rung for rung in reached if rung < record.progress.step]
            notes.put(record, rungs=reached)
