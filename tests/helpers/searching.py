"""What the tests of searches share."""

import os
import signal
from collections import Counter
from pathlib import Path

import optuna
import pytest
from optuna.trial import TrialState

import trialstore
from tests.helpers.processes import wait_until

needs_optuna_5 = pytest.mark.skipif(
    not hasattr(optuna.Trial, "set_constraint"), reason="needs Optuna 5"
)


def experiment_at(folder, **settings):
    return trialstore.Store(Path(folder) / "root").experiment("task", "search", **settings)


def search(objective, experiment, **options):
    return trialstore.optimize(objective, experiment, **{"progress": False, **options})


def bowl(trial, run, steps=9):
    x = trial.suggest_float("x", -1, 1)
    for step in run.steps(steps):
        run.report(x * x + 1 / step)
    return run.value


class Logged:
    """An objective that appends each step it trains to a file, and can misbehave in some."""

    def __init__(self, folder, steps=9, die=(), hold=()):
        self.folder, self.steps, self.die, self.hold = Path(folder), steps, list(die), hold

    def __call__(self, trial, run):
        x = trial.suggest_float("x", -1, 1)
        for step in run.steps(self.steps):
            at = run.trial.id, step
            with open(self.folder / "trained", "a") as log:
                log.write(f"{run.trial.id} {step} {os.getpid()}\n")
            if self.trained()[at] <= self.die.count(at):
                os.kill(os.getpid(), signal.SIGKILL)
            if at in self.hold:
                wait_until((self.folder / "go").exists, "the test to let the step end")
            run.state["sum"] = run.state.get("sum", 0) + step
            assert run.state["sum"] == step * (step + 1) // 2
            run.report(x * x + 1 / step)
        return run.value

    def _lines(self):
        path = self.folder / "trained"
        return [line.split() for line in path.read_text().splitlines()] if path.exists() else []

    def trained(self):
        return Counter((trial, int(step)) for trial, step, _ in self._lines())

    def repeated(self):
        return {at: count for at, count in self.trained().items() if count > 1}

    def pids(self):
        return {int(pid) for *_, pid in self._lines()}

    def wait_until_held(self):
        wait_until(lambda: set(self.hold) <= set(self.trained()), "the workers to reach the step")

    def release(self):
        (self.folder / "go").touch()


def statuses(experiment):
    return Counter(trial.status for trial in experiment.trials())


def state_of(pid):
    """A process's state as a letter, such as T for stopped. Z is for one that is gone, too."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    except (FileNotFoundError, ProcessLookupError):
        return "Z"


def is_gone(pid):
    return state_of(pid) == "Z"


def assert_agree(experiment, study):
    """Only an unfinished trial has an open row, and the complete rows are the complete trials."""
    rows = study.trials
    still_open = [row for row in rows if not row.state.is_finished()]
    assert len({experiment.trial(row).id for row in still_open}) == len(still_open)
    for row in still_open:
        assert row.user_attrs["trialstore_status"] == experiment.trial(row).status
        assert experiment.trial(row).status in ("paused", "interrupted")
    complete = [row for row in rows if row.state == TrialState.COMPLETE]
    told = sorted((experiment.trial(row).id, row.value, row.params) for row in complete)
    trials = [trial for trial in experiment.trials() if trial.status == "complete"]
    assert told == sorted((trial.id, trial.value, trial.params) for trial in trials)
    assert "running" not in statuses(experiment)
