"""Hold a search to `max_bytes`, which leaves out what running trials hold.

A trial's files count from the moment that it stops, and can't be collected before. So where others
work beside it, its worker makes room first. It says so in its lease, for any that stops meanwhile.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace

from trialstore._gc.collect import CollectionReport, collect
from trialstore._gc.gauge import Gauge
from trialstore._gc.policy import Policy
from trialstore._gc.scan import ExperimentScan, scan_experiment
from trialstore._gc.usage import unique_bytes
from trialstore._search.plan.schedule import Schedule, SchedulerFault
from trialstore._search.plan.step_budget import StepBudget
from trialstore._store.claim import Claim
from trialstore._store.experiment_dir import ExperimentDir
from trialstore._store.trial_dir import TrialDir, trial_of_lease

_STOPPING = "stopping"  # a note in an owner's lease
_LEASE_BYTES = 16 * 1024


class DiskBudget:
    """`schedule` makes one that has seen no trial."""

    def __init__(
        self,
        experiment: ExperimentDir,
        max_bytes: int,
        schedule: Callable[[], Schedule | None],
        n_trials: int | None,
        step_budget: int | None,
    ) -> None:
        self._experiment = experiment
        self._max_bytes = max_bytes
        self._gauge = Gauge(experiment)
        self._schedule = schedule
        self._n_trials = n_trials
        self._step_budget = step_budget
        self._growth = 0  # the most that the bookkeeping has grown between two readings
        self._room = 0  # the largest trial for which room has had to be made

    def hold(self) -> CollectionReport:
        """At the start and the end of a call. It trusts no earlier reading."""
        return self._collect(self._max_bytes)

    def before_stop(self, claim: Claim) -> None:
        # Nothing may keep the trial from being let go, and `after_stop` meets the same faults.
        with suppress(OSError, SchedulerFault):
            claim.trial.commit([self._experiment.lease_note(claim.lease.token, _STOPPING)])
            used, limit, stopping = self._read()
            if used > limit:
                size = self._gauge.bytes_of(claim.trial.id)
                self._room = max(self._room, min(size, self._max_bytes // 4))
                self._collect(limit, stopping)

    def after_stop(self) -> None:
        """Once room has had to be made, it is made here, where the last trial can go too."""
        used, limit, _ = self._read()
        if used > limit - self._room:
            self._collect(limit - self._room)

    def _read(self) -> tuple[int, int, set[str]]:
        """The bytes that count, what they may be until the next reading, and who is stopping."""
        experiment = self._experiment
        running = set[str]()
        stopping = set[str]()
        for token in (tokens := experiment.leases.names()):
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

    def _collect(self, limit: int, stopping: Collection[str] = ()) -> CollectionReport:
        scanned = scan_experiment(self._experiment)
        policy = Policy(max_bytes=limit, include_paused=True, for_search=True, stopping=stopping)
        if unique_bytes(scanned.all_items()) > limit:
            policy = self._with_prospects(policy, scanned)
        report = collect([scanned], [], policy)
        # Deletions are not announced.
        top = len(self._experiment.folder.label) + 1
        self._gauge.doubt(entry.path[top:].partition("/")[0] for entry in report.removed)
        return report

    def _with_prospects(self, policy: Policy, scanned: ExperimentScan) -> Policy:
        """From the scan's records, since on a full disk the guard may be out of reach."""
        records = {t.dir.id: t.record for t in scanned.trials if t.record.search is not None}
        schedule = self._schedule()
        steps_left = None
        if self._step_budget is not None:
            budget = StepBudget(self._step_budget, scanned.sign, schedule is not None)
            for trial, record in records.items():
                budget.observe(trial, record)
            policy = replace(policy, finalist=budget.finalist())
            steps_left = max(0, budget.left)
        if schedule is None:
            return policy
        for trial, record in records.items():
            schedule.standings.observe(trial, record)
        started = len({record.place(trial) for trial, record in records.items()} - {None})
        view = schedule.standings.view(
            self._n_trials is None or started < self._n_trials, steps_left
        )
        return replace(
            policy, prospects=[t for t in schedule.prospects(view) if t != policy.finalist]
        )
