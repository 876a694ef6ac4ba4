"""The cost of a trial that trains nothing, as one ASHA search grows from 200 to 2,000 trials.

Optuna's share is the time inside the methods of its Study and Trial, less the time that those
spend in our journal, whose reads, writes and fsyncs count as ours. The part of it that goes to
listing trials for us is shown apart, since plain Optuna would not make those calls. The sampler is
random, because TPE's own growth would drown the rest.
"""

import inspect
import time
from collections import Counter
from contextlib import ExitStack
from functools import wraps
from itertools import pairwise
from unittest.mock import patch

import optuna

import trialstore
from benchmarks import harness
from trialstore._search.study.replay import Journal

SIZES = (200, 2000)
WINDOW = 150
OURS = "trialstore"
LISTING = "Optuna, listing trials for us"
OPTUNA = "Optuna, the rest"


class Ledger:
    """Charges each moment to one account."""

    def __init__(self):
        self.seconds = Counter()
        self._account = OURS
        self._since = time.perf_counter()

    def switch(self, account):
        now = time.perf_counter()
        previous = self._account
        self.seconds[previous] += now - self._since
        self._account = account
        self._since = now
        return previous

    def charging(self, account, method):
        @wraps(method)
        def charged(*arguments, **options):
            # A listing that Optuna makes for itself is its own.
            previous = self.switch(
                OPTUNA if (account, self._account) == (LISTING, OPTUNA) else account
            )
            try:
                return method(*arguments, **options)
            finally:
                self.switch(previous)

        return charged

    def patches(self):
        for kind, account in (optuna.Study, OPTUNA), (optuna.Trial, OPTUNA), (Journal, OURS):
            for name, method in inspect.getmembers(kind, inspect.isfunction):
                if not name.startswith("_"):
                    charged = self.charging(LISTING if name == "get_trials" else account, method)
                    yield patch.object(kind, name, charged)


def main():
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    ledger = Ledger()
    readings = []

    def objective(trial, run):
        if not run.resumed:
            ledger.switch(OURS)
            readings.append(ledger.seconds.copy())
        loss = trial.suggest_float("x", 0, 1) + trial.suggest_float("y", 0, 1)
        for _ in run.steps(3):
            run.report(loss)
        return run.value

    with harness.scratch() as folder, ExitStack() as stack:
        experiment = trialstore.Store(folder).experiment("a", "b")
        study = trialstore.open_study(experiment, sampler=optuna.samplers.RandomSampler(0))
        for each in ledger.patches():
            stack.enter_context(each)
        harness.settle_heap()
        options = {"scheduler": trialstore.ASHA(), "study": study, "progress": False}
        trialstore.optimize(objective, experiment, n_trials=SIZES[-1], **options)

    costs = [later - earlier for earlier, later in pairwise(readings)]
    windows = [sum(costs[size - 1 - WINDOW : size - 1], Counter()) for size in SIZES]
    means = {name: [each[name] / WINDOW for each in windows] for name in (OURS, LISTING, OPTUNA)}
    means["all"] = [each.total() / WINDOW for each in windows]
    harness.show(
        f"Mean ms for a trial, over the last {WINDOW}. A third of them pause, resume and complete.",
        ["", *(f"at {size:,} trials" for size in SIZES), "Growth"],
        [
            [name, *map(harness.ms, pair), f"{pair[1] / pair[0]:.2f}"]
            for name, pair in means.items()
        ],
    )
    growth = means[OURS][1] / means[OURS][0]
    return [harness.at_most("Own overhead per trial, at 2,000 trials", growth, 1.5, "that at 200")]


if __name__ == "__main__":
    harness.show_targets(main())
