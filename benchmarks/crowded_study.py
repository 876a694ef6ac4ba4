"""The CPU time of a pause and resume, and of a new trial, in a study with 120 paused trials.

Optuna reads every unfinished trial of a database again at each listing, and a paused trial is
unfinished. Release 0.2 closed an Optuna trial at each pause, and so is the baseline. It comes from
this repository's history. The sampler is the default, TPE, and the trials train nothing.
"""

import io
import itertools
import json
import os
import subprocess
import sys
import tarfile
import time
from pathlib import Path
from statistics import median

import optuna

import trialstore
from benchmarks import harness

PAUSED, WINDOW, ROUNDS = 120, 20, 3
RELEASE = "09dc650"
REPOSITORY = Path(__file__).parent.parent
RESUME, START = "a pause and resume", "a pause and a new trial"


class InTurn(trialstore.Scheduler):
    """Start every trial and pause it, and then give a few of them one more step each."""

    def rungs(self):
        return itertools.count(1)

    def goes_on(self, trial, search):
        return False

    def decide(self, search):
        if search.can_start or len(search.waiting.get(2, ())) > WINDOW:
            return None
        return trialstore.Resume(search.waiting[1][0].id)


def measure(storage):
    """The median CPU seconds from one call of the objective to the next."""
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    entered = []

    def objective(trial, run):
        entered.append(time.process_time())
        loss = trial.suggest_float("x", 0, 1) + trial.suggest_float("y", 0, 1)
        for _ in run.steps(9):
            run.report(loss)

    with harness.scratch() as folder:
        experiment = trialstore.Store(folder / "store").experiment("a", "b")
        study = None
        if storage == "SQLite":
            study = optuna.create_study(storage=f"sqlite:///{folder}/study.db")
        harness.settle_heap()
        options = {"scheduler": InTurn(), "study": study, "progress": False}
        trialstore.optimize(objective, experiment, n_trials=PAUSED, **options)
    costs = [later - earlier for earlier, later in itertools.pairwise(entered)]
    return {RESUME: median(costs[PAUSED:]), START: median(costs[PAUSED - 1 - WINDOW : PAUSED - 1])}


def measure_with(package_folder, storage):
    """Measure in a new process, which imports trialstore from that folder."""
    code = f"from benchmarks.crowded_study import *; print(json.dumps(measure({storage!r})))"
    environment = {**os.environ, "PYTHONPATH": str(REPOSITORY)}
    command = [sys.executable, "-c", code]
    return json.loads(subprocess.check_output(command, cwd=package_folder, env=environment))


def unpack_release(folder):
    archive = subprocess.check_output(["git", "archive", RELEASE, "trialstore"], cwd=REPOSITORY)
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")


def main():
    rows = []
    targets = []
    with harness.scratch() as released:
        unpack_release(released)
        for storage in ("embedded", "SQLite"):
            rounds = [
                (measure_with(REPOSITORY, storage), measure_with(released, storage))
                for _ in range(ROUNDS)
            ]
            for name in (RESUME, START):
                now = median(ours[name] for ours, _ in rounds)
                before = median(theirs[name] for _, theirs in rounds)
                ratio = now / before
                rows.append([storage, name, harness.ms(now), harness.ms(before), f"{ratio:.2f}"])
                what = f"CPU for {name} at {PAUSED} paused trials, {storage}"
                targets.append(harness.at_most(what, ratio, 1.5, "release 0.2"))
    caption = f"CPU ms with {PAUSED} paused trials; medians of {WINDOW}, in {ROUNDS} searches."
    harness.show(caption, ["Study", "", "ms", "Release 0.2", "Ratio"], rows)
    return targets


if __name__ == "__main__":
    harness.show_targets(main())
