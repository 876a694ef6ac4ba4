"""Keep a study's COMPLETE trials those of the store, whatever was done to the store meanwhile."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import NamedTuple

from optuna.trial import FrozenTrial, TrialState

from trialstore._checks import natural
from trialstore._errors import warn
from trialstore._search.study import studies
from trialstore._search.study.study_sync import StudySync
from trialstore._store.experiment_dir import ExperimentDir
from trialstore._store.record import FINISHED, Cause, Record, Status
from trialstore._store.trial_dir import TrialDir, is_trial

_OUTDATED_ATTR = "trialstore_outdated"  # of a user's study: the numbers that we have warned of


class _Difference(NamedTuple):
    record: Record | None  # None if the trial is gone
    values: list[float] | None  # what it should be COMPLETE with
    outdated: list[FrozenTrial]
    is_untold: bool


class Follower:
    def __init__(self, sync: StudySync, experiment: ExperimentDir) -> None:
        self._sync = sync
        self._experiment = experiment
        self._journal = studies.journal_in(sync.study, experiment)
        self._complete: dict[str, list[float]] = {}
        self._suspects: set[str] = set()

    def observe(self, trial: str, record: Record | None) -> None:
        """Note what a worker's own telling doesn't cover, so that `catch_up` is mostly free."""
        if record is not None and record.status is Status.RUNNING:
            return
        before = self._complete.pop(trial, None)
        if record is not None and record.status is Status.COMPLETE:
            self._complete[trial] = record.values
        now = self._complete.get(trial)
        was_by_hand = record is not None and now != before and record.result is None
        if record is None or was_by_hand or before not in (None, now):
            self._suspects.add(trial)

    def catch_up(self) -> None:
        suspects = self._suspects
        self._suspects = set()
        if suspects:
            self.follow(suspects)

    def follow(self, trials: Collection[str], warns: bool = False) -> None:
        """For `trials`, and any that are gone. It takes the guard only if there is work to do.

        Records that the caller has, as the values of `trials`, spare a first reading.
        """
        if differences := self._differences(trials):
            with self._experiment.lock():
                self._mend(differences := self._differences(list(differences)))
            if warns and self._journal is None:
                self._warn(differences)

    def _differences(self, trials: Collection[str]) -> dict[str, _Difference]:
        attempts: dict[str, list[FrozenTrial]] = {}
        for attempt in self._sync.all(TrialState.COMPLETE, TrialState.RUNNING):
            if (trial := self._sync.trial_of(attempt)) is not None:
                attempts.setdefault(trial, []).append(attempt)
        gone = attempts.keys() - self._experiment.folder.names()
        known = trials if isinstance(trials, Mapping) else {}
        # A folder may have been emptied, and left.
        unknown = attempts.keys() - known.keys() if known is trials else ()
        found = {
            t: self._difference(t, None if t in gone else known.get(t), attempts.get(t, []))
            for t in {*trials, *gone, *unknown}
        }
        return {t: each for t in sorted(found, key=natural) if (each := found[t]) is not None}

    def _difference(
        self, trial: str, record: Record | None, attempts: list[FrozenTrial]
    ) -> _Difference | None:
        directory = TrialDir(self._experiment, trial)
        values = None
        if record is None and is_trial(directory.folder.names()):
            record = directory.quietly_stored()
        if record is not None:
            # A rebuilt record is yet to learn from the study whether it was complete.
            if record.search is None or record.owner is not None or record.cause is Cause.REBUILT:
                return None
            values = record.values if self._sync.state_for(record) == TrialState.COMPLETE else None
        complete = [attempt for attempt in attempts if attempt.state == TrialState.COMPLETE]
        right = [attempt.number for attempt in complete if attempt.values == values]
        # A user's study can't lose the earlier of two equals, and they do no harm.
        kept = right if self._journal is None else right[-1:]
        outdated = [attempt for attempt in complete if attempt.number not in kept]
        is_untold = values is not None and not right and len(complete) == len(attempts)
        return _Difference(record, values, outdated, is_untold) if outdated or is_untold else None

    def _mend(self, differences: dict[str, _Difference]) -> None:
        if self._journal is not None:
            self._journal.withdraw({t: d.values for t, d in differences.items() if d.outdated})
        for trial, (record, _, _, is_untold) in differences.items():
            if is_untold and record is not None:
                self._sync.study.add_trial(
                    self._sync.attempt(trial, record, TrialState.COMPLETE, None)
                )

    def _warn(self, differences: dict[str, _Difference]) -> None:
        study = self._sync.study
        known = study.user_attrs.get(_OUTDATED_ATTR, [])
        new = {
            attempt.number: f"{attempt.number} (trial {trial} is {_now(record)})"
            for trial, (record, _, outdated, _) in differences.items()
            for attempt in outdated
            if attempt.number not in known and (record is None or record.status in FINISHED)
        }
        if new:
            study.set_user_attr(_OUTDATED_ATTR, [*known, *new])
            warn(
                "Optuna can't change a finished trial, so study.best_trial may be one of these, "
                f"whose values no longer hold: {', '.join(new.values())}. Use experiment.top(1), "
                "or trialstore.summary_study(experiment)."
            )


def _now(record: Record | None) -> str:
    return "deleted" if record is None else f"now {record.status}, with {record.value}"
