"""The steps that each scheduler needs to do as well as Optuna's pruners, and a decision's cost.

python -m benchmarks.search [--tables FOLDER]
"""

import argparse
import sys
import time
import warnings
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import optuna
from optuna.distributions import FloatDistribution, distribution_to_json

import trialstore
from benchmarks import curves, harness
from benchmarks.replays import with_pruner, with_scheduler
from trialstore._search.plan.schedule import Schedule
from trialstore._store.history import Progress
from trialstore._store.record import Record, SearchState, Status
from trialstore.schedulers import _curve_model

TRAININGS = 20
CONTENDERS = {
    "FreezeThaw": partial(with_scheduler, trialstore.FreezeThaw()),
    "ASHA": partial(with_scheduler, trialstore.ASHA()),
    "halving": partial(
        with_pruner, optuna.pruners.SuccessiveHalvingPruner(1, 3, bootstrap_count=2)
    ),
    "defaults": partial(with_pruner, optuna.pruners.MedianPruner()),
}
# How many times fewer steps, by the rival and the number of workers.
TARGETS = {("halving", 1): 1.5, ("halving", 4): 2, ("defaults", 1): 3, ("defaults", 4): 3}
SLOW_TARGETS = {**TARGETS, ("halving", 1): 2, ("ASHA", 1): 1.2, ("ASHA", 4): 1.2}


def regret(contender, tables, seed, workers, cache=None, steps=None):
    """After each step of one search. The seeds are dealt to the tables in turn."""
    table = tables[seed % len(tables)]
    steps = steps or TRAININGS * table.curves.shape[1]
    file = cache and cache / f"{contender}-{table.name}-{workers}-{seed}.npy"
    if file and file.exists() and len(losses := np.load(file)) >= steps:
        return table.regret(losses[:steps])
    losses = CONTENDERS[contender](table, seed, workers, steps)
    if file:
        np.save(file, losses)
    return table.regret(losses)


def speed_up(own, rival):
    """All the rival's steps, over those that `own` needs for the same mean regret. 0 if never."""
    reached = np.flatnonzero(own.mean(axis=0) <= rival[:, -1].mean())
    return rival.shape[1] / (reached[0] + 1) if len(reached) else 0


def with_interval(own, rival):
    """The 90% interval is from resampling the seeds."""
    draws = np.random.default_rng(0).integers(len(own), size=(1000, len(own)))
    low, high = np.quantile([speed_up(own[rows], rival[rows]) for rows in draws], [0.05, 0.95])
    texts = [f"{each:.1f}" if each else "never" for each in (speed_up(own, rival), low, high)]
    return "{} ({} to {})".format(*texts)


def compare(title, tables, seeds, cache, cut, targets):
    rows = []
    results = []
    for workers in (1, 4):
        regrets = {}
        for name in CONTENDERS:
            options = workers, cache, cut if name == "FreezeThaw" else None
            regrets[name] = np.array([regret(name, tables, s, *options) for s in range(seeds)])
        for name, own in regrets.items():
            last = f"{own[:, -1].mean():.3f} ± {own[:, -1].std(ddof=1) / seeds**0.5:.3f}"
            speed = with_interval(regrets["FreezeThaw"], own) if name != "FreezeThaw" else ""
            rows.append([workers, name, last, speed])
            if bound := targets.get((name, workers)):
                measure = f"{title}, {workers} workers"
                ratio = speed_up(regrets["FreezeThaw"], own)
                results.append(harness.at_least(measure, ratio, bound, f"fewer steps than {name}"))
    harness.show(
        f"{title}, over {seeds} seeds. Regret is after {TRAININGS} full trainings' steps, or at "
        "the cut, as mean ± standard error. FreezeThaw reaches it in that many times fewer steps "
        "(90% interval).",
        ["Workers", "", "Regret", "FreezeThaw's speed-up"],
        rows,
    )
    return results


def decision_seconds(observations):
    """The median CPU time on eight parameters: with a fit of the kernel, and without."""
    rng = np.random.default_rng(0)
    names = [f"x{i}" for i in range(8)]
    spaces = dict.fromkeys(names, distribution_to_json(FloatDistribution(0, 1)))
    scheduler = trialstore.FreezeThaw()
    standings = Schedule(scheduler, 1, 0).standings
    times = {True: [], False: []}
    for number in range(observations * 2 // 3):  # a quarter of the trials have been at three rungs
        point = rng.random(8)
        steps = 1 if number % 4 else 4
        history = {step: point[:3].sum() + rng.random() / step for step in range(1, steps + 1)}
        record = Record(Status.PAUSED, progress=Progress(steps, history), last_step=50)
        record.params = dict(zip(names, point.tolist(), strict=True))
        record.search = SearchState(spaces, cleared=steps // 2)
        standings.observe(str(number), record)
    for refit in [True, False] * 10:
        if refit:
            _curve_model._fit.cache_clear()
        start = time.process_time()
        scheduler.decide(standings.view(True, None))
        times[refit].append(time.process_time() - start)
    return median(times[True]), median(times[False])


def decisions():
    seconds = {count: decision_seconds(count) for count in (100, 1000, 10_000)}
    rows = [[f"{count:,}", *map(harness.ms, times)] for count, times in seconds.items()]
    harness.show("The CPU ms of a decision.", ["Observations", "With a fit", "Without"], rows)
    return [
        harness.at_most("A decision on 1,000 observations", seconds[1000][0] / 0.05, 1, "50 ms")
    ]


def main(arguments=()):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", type=Path, help="a folder of .npz files, as curves.py reads")
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--cache", type=Path, help="a folder that keeps each search's result")
    parser.add_argument("--cut", type=int, help="stop FreezeThaw's searches after this many steps")
    options = parser.parse_args(arguments)
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    warnings.filterwarnings("ignore", "Several trials run on threads")
    if options.cache:
        options.cache.mkdir(parents=True, exist_ok=True)
    if options.tables is None:
        title = "Slow starters"
        tables = [curves.slow_starters()]
        targets = SLOW_TARGETS
    else:
        title = options.tables.name
        tables = curves.load(options.tables)
        targets = TARGETS
    if len({table.curves.shape[1] for table in tables}) != 1:
        parser.error(f"{options.tables} must hold tables, all of the same number of steps")
    return decisions() + compare(title, tables, options.seeds, options.cache, options.cut, targets)


if __name__ == "__main__":
    harness.show_targets(main(sys.argv[1:]))
