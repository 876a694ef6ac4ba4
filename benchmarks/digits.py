"""The demo's search on one worker, against the time that it spends training and sampling."""

import statistics
import time
from contextlib import contextmanager
from unittest import mock

import optuna

import trialstore
from benchmarks import harness
from benchmarks.harness import at_most
from examples import digits

SEEDS = 3
TRIALS = 81


class Stopwatch:
    """Counts the time in which the innermost `doing` is the user's work."""

    def __init__(self):
        self.seconds = 0.0
        self._counts = False
        self._since = time.perf_counter()

    def switch(self, counts):
        now = time.perf_counter()
        self.seconds += self._counts * (now - self._since)
        before = self._counts
        self._counts = counts
        self._since = now
        return before

    @contextmanager
    def doing(self, work):
        before = self.switch(work)
        try:
            yield
        finally:
            self.switch(before)

    def wrap(self, call, work):
        def wrapped(*arguments, **options):
            with self.doing(work):
                return call(*arguments, **options)

        return wrapped


class Overhead:
    """Stands in for a trial, whose calls are all overhead."""

    def __init__(self, inner, watch):
        self._inner = inner
        self._watch = watch

    def __getattr__(self, name):
        found = getattr(self._inner, name)
        return self._watch.wrap(found, work=False) if callable(found) else found


def loop_off_the_clock(watch, loop=trialstore.loop):
    """A stand-in for `trialstore.loop`, in which all but the steps themselves is overhead."""

    def timed_loop(items):
        watch.switch(False)
        for item in loop(items):
            watch.switch(True)
            yield item
            watch.switch(False)
        watch.switch(True)

    return timed_loop


def search(seed, save_every):
    watch = Stopwatch()
    sampler = optuna.samplers.TPESampler(seed=seed)
    for name in ("infer_relative_search_space", "sample_relative", "sample_independent"):
        setattr(sampler, name, watch.wrap(getattr(sampler, name), work=True))

    def objective(trial):
        with watch.doing(work=True):
            return digits.objective(Overhead(trial, watch))

    timed_loop = loop_off_the_clock(watch)
    with harness.scratch() as folder, mock.patch.object(trialstore, "loop", timed_loop):
        store = trialstore.Store(folder)
        experiment = store.experiment("digits", "mlp", direction="maximize", save_every=save_every)
        study = trialstore.open_study(experiment, sampler=sampler)
        options = {"scheduler": trialstore.ASHA(), "study": study, "progress": False}
        seconds = harness.timed(
            trialstore.optimize, objective, experiment, n_trials=TRIALS, seed=seed, **options
        )
        return seconds, watch.seconds, sum(trial.step for trial in experiment.trials())


def main():
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    digits.torch.optim.AdamW(digits.build(1, 0).parameters())  # its first use imports much
    harness.settle_heap()
    rows = []
    ratios = {}
    for save_every in (0, "auto"):
        runs = [search(seed, save_every) for seed in range(SEEDS)]
        whole, work, steps = map(statistics.mean, zip(*runs, strict=True))
        ratios[save_every] = whole / work
        cells = f"{steps:.0f}", f"{work:.1f}", f"{whole:.1f}", f"{whole / work:.2f}"
        rows.append([f"`{save_every!r}`".replace("'", '"'), *cells])
    harness.show(
        f"ASHA on the digits: {TRIALS} trials on one worker, as the mean of {SEEDS} seeds.",
        ["`save_every`", "Steps", "Training and sampling, s", "The whole search, s", "Ratio"],
        rows,
    )
    measure = 'The digits search under `save_every="auto"`'
    return [at_most(measure, ratios["auto"], 1.15, "its training and sampling")]


if __name__ == "__main__":
    harness.show_targets(main())
