"""Keep a search within `max_bytes`, which leaves out the files of running trials.

A trial's files count from the moment that it stops, and can't be collected before. So where others
work beside it, its worker makes room first. It says so in its lease, for any that stops meanwhile.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace

from trialstore._gc.collect import CollectionReport, collect
from trialstore._gc.gauge import Gauge
from trialstore._gc.policy import Policy
from trialstore._gc.scan import ExperimentScan, scan_experiment
from trialstore._gc.usage import unique_bytes
from trialstore._search.plan.schedule import NoSchedule, Schedule, SchedulerFault
from trialstore._search.plan.step_budget import NoStepBudget, StepBudget
from trialstore._store.claim import Claim
from trialstore._store.experiment_dir import ExperimentDir
from trialstore._store.trial_dir import TrialDir, trial_of_lease

_STOPPING = "stopping"  # a note in an owner's lease
_MANY_TRIALS = 32
_LEASE_BYTES = 16 * 1024


class DiskBudget:
    """One worker's share in keeping its search within `max_bytes`.

    Args:
        new_schedule: Makes a schedule that has seen no trial.
        new_step_budget: Likewise, a step budget.
        n_trials: The limit on the configurations.
    """

    def __init__(
        self,
        experiment: ExperimentDir,
        max_bytes: int,
        new_schedule: Callable[[], Schedule] = NoSchedule,
        new_step_budget: Callable[[], StepBudget] = NoStepBudget,
        n_trials: float = math.inf,
    ) -> None:
        self._experiment = experiment
        self._max_bytes = max_bytes
        self._gauge = Gauge(experiment)
        self._schedule = new_schedule()
        self._step_budget = new_step_budget()
        self._places: dict[str, str | None] = {}  # the configuration of each trial that they know
        self._n_trials = n_trials
        self._growth = 0  # the most that the bookkeeping has grown between two readings
        self._room = 0  # the largest trial for which room has had to be made

    def enforce(self) -> CollectionReport:
        """Collect, at the start and the end of a call. It trusts no earlier reading."""
        return self._collect(scan_experiment(self._experiment), self._max_bytes)

    def before_stop(self, claim: Claim) -> None:
        """Make room for a trial that is about to stop, and so to count."""
        # Nothing may keep the trial from being let go, and `after_stop` meets the same faults.
        with suppress(OSError, SchedulerFault):
            claim.trial.commit([self._experiment.lease_note(claim.lease.token, _STOPPING)])
            used, limit, stopping = self._read()
            if used > limit:
                size = self._gauge.bytes_of(claim.trial.id)
                self._room = max(self._room, min(size, self._max_bytes // 4))
                self._make_room(limit, stopping)

    def after_stop(self) -> None:
        """Collect what is too much, and make room for the next trial while the last can go too."""
        used, limit, _ = self._read()
        if used > limit - self._room:
            self._make_room(limit - self._room)

    def _read(self) -> tuple[int, int, set[str]]:
        """The bytes that count, what they may be until the next reading, and who is stopping."""
        experiment = self._experiment
        running = set[str]()
        stopping = set[str]()
        tokens = experiment.leases.names()
        for token in tokens:
            if (trial := trial_of_lease(experiment, token)) and experiment.leases.is_held(token):
                if experiment.has_note(token, _STOPPING):
                    stopping.add(trial)
                # The note may just have gone with the lease, but the record changed before that.
                elif TrialDir(experiment, trial).quietly_stored().owner == token:
                    running.add(trial)
        before = self._gauge.bookkeeping_bytes
        used = self._gauge.read(without=running, anew=stopping)
        self._growth = max(self._growth, self._gauge.bookkeeping_bytes - before if before else 0)
        margin = min(2 * self._growth + _LEASE_BYTES * (len(tokens) + 1), self._max_bytes // 8)
        return used, self._max_bytes - margin, stopping

    def _make_room(self, limit: int, stopping: Collection[str] = ()) -> None:
        """Collect down to `limit`, right after a reading."""
        scanned = self._gauge.scan()
        if len(scanned.trials) > _MANY_TRIALS:
            # Looking at all of those after each stop would cost more than the trials do.
            limit -= self._max_bytes // 16
        self._collect(scanned, limit, stopping)

    def _collect(
        self, scanned: ExperimentScan, limit: int, stopping: Collection[str] = ()
    ) -> CollectionReport:
        self._observe(scanned)
        policy = Policy(max_bytes=limit, include_paused=True, for_search=True, stopping=stopping)
        if unique_bytes(scanned.all_items()) > limit:
            policy = self._with_prospects(policy)
        report = collect([scanned], [], policy)
        # Deletions are not announced.
        top = len(self._experiment.folder.label) + 1
        self._gauge.doubt(entry.path[top:].partition("/")[0] for entry in report.removed)
        return report

    def _observe(self, scanned: ExperimentScan) -> None:
        """Tell the schedule and the step budget. It takes no guard, as the disk may be full."""
        records = {trial: each for trial, each in scanned.records().items() if each.search}
        for trial in self._places.keys() - records.keys():
            if not self._gauge.is_spent(trial):
                del self._places[trial]
                self._step_budget.observe(trial, None)
                self._schedule.observe(trial, None)
        for trial, record in records.items():
            self._places[trial] = record.place(trial)
            self._step_budget.observe(trial, record)
            self._schedule.observe(trial, record)

    def _with_prospects(self, policy: Policy) -> Policy:
        """Add which trials are likeliest to go on."""
        finalist = self._step_budget.finalist()
        started = len(set(self._places.values()) - {None})
        view = self._schedule.standings.view(started < self._n_trials, self._step_budget.steps_left)
        prospects = [trial for trial in self._schedule.prospects(view) if trial != finalist]
        return replace(policy, finalist=finalist, prospects=prospects)
