"""The steps that each scheduler needs to do as well as the better of Optuna's usual pruners.

python -m benchmarks.search [--tables FOLDER] [--cache FOLDER]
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

TRAININGS = 20  # the budget, in trainings of a table's average length
PRUNERS = {
    "halving": optuna.pruners.SuccessiveHalvingPruner(1, 3, bootstrap_count=2),
    "median": optuna.pruners.MedianPruner(),
}
SCHEDULERS = {"FreezeThaw": trialstore.FreezeThaw(), "ASHA": trialstore.ASHA()}
CONTENDERS = {
    **{name: partial(with_pruner, pruner) for name, pruner in PRUNERS.items()},
    **{name: partial(with_scheduler, scheduler) for name, scheduler in SCHEDULERS.items()},
}
COLUMNS = [("FreezeThaw", 1), ("ASHA", 1), ("FreezeThaw", 4)]  # each scheduler, and its workers
RESAMPLES = 1000


def regret(contender, workers, tables, seed, cache):
    """The regret after each step of one search. The seeds are dealt to the tables in turn."""
    table = tables[seed % len(tables)]
    file = cache and cache / f"{contender}-{table.name}-{workers}-{seed}.npy"
    if file and file.exists():
        return table.regret(np.load(file))
    steps = round(TRAININGS * np.mean([each.lengths.mean() for each in tables]))
    losses = CONTENDERS[contender](table, seed, workers, steps)
    if file:
        np.save(file, losses)
    return table.regret(losses)


def run_searches(families, seeds, cache):
    """The regrets by family, contender and workers, with a row for each seed."""
    rivals = [(pruner, workers) for pruner in PRUNERS for workers in (1, 4)]
    regrets = {(family, *entry): [] for family in families for entry in rivals + COLUMNS}
    # Seed by seed, so that the cache of a run that is cut short is whole for fewer seeds.
    for seed in range(seeds):
        for (family, contender, workers), rows in regrets.items():
            rows.append(regret(contender, workers, families[family], seed, cache))
    return {key: np.array(rows) for key, rows in regrets.items()}


def speed_up(own, rival):
    """The budget over the steps that `own` needs to reach the rival's final regret.

    If it never does, it is the share of the budget that the rival needs to reach that of `own`.
    """
    budget = len(own)
    if own[-1] <= rival[-1]:
        return budget / (np.argmax(own <= rival[-1]) + 1)
    return (np.argmax(rival <= own[-1]) + 1) / budget


def speed_ups(own, rivals, rng):
    """The speed-up in mean regret over the better rival, and then over resamples of the seeds."""
    seeds = len(own)
    found = []
    for rows in [np.arange(seeds), *rng.integers(seeds, size=(RESAMPLES, seeds))]:
        means = [rival[rows].mean(axis=0) for rival in rivals]
        better = min(means, key=lambda mean: mean[-1])
        found.append(speed_up(own[rows].mean(axis=0), better))
    return np.array(found)


def with_interval(estimates):
    low, high = np.quantile(estimates[1:], [0.05, 0.95])
    return f"{estimates[0]:.2f} ({low:.2f} to {high:.2f})"


def show_regrets(families, regrets):
    entries = list(dict.fromkeys(key[1:] for key in regrets))
    rows = []
    for family in families:
        finals = [regrets[family, name, workers][:, -1] for name, workers in entries]
        cells = [
            f"{each.mean():.3f} ± {each.std(ddof=1) / len(each) ** 0.5:.3f}" for each in finals
        ]
        rows.append([family, *cells])
    head = ["", *(f"{contender}, {workers}" for contender, workers in entries)]
    harness.show("The final regret, by workers, as mean ± standard error.", head, rows)


def compare(families, seeds, cache):
    regrets = run_searches(families, seeds, cache)
    show_regrets(families, regrets)

    rng = np.random.default_rng(0)
    columns = {}
    for scheduler, workers in COLUMNS:
        by_family = []
        for family in families:
            rivals = [regrets[family, pruner, workers] for pruner in PRUNERS]
            by_family.append(speed_ups(regrets[family, scheduler, workers], rivals, rng))
        columns[scheduler, workers] = [*by_family, np.exp(np.log(by_family).mean(axis=0))]
    rows = [
        [name, *(with_interval(column[row]) for column in columns.values())]
        for row, name in enumerate([*families, "Geometric mean"])
    ]
    harness.show(
        f"The speed-up over the better pruner, by workers, over {seeds} seeds (90% interval).",
        ["", *(f"{scheduler}, {workers}" for scheduler, workers in COLUMNS)],
        rows,
    )

    *alone, mean = (estimates[0] for estimates in columns["FreezeThaw", 1])
    mean_on_four = columns["FreezeThaw", 4][-1][0]
    than = "fewer steps than the better pruner"
    targets = [harness.at_least("FreezeThaw on its worst family", min(alone), 0.9, than)]
    if len(families) > 1:
        targets.append(harness.at_least("FreezeThaw's mean", mean, 1.25, than))
        targets.append(harness.at_least("FreezeThaw's mean on 4 workers", mean_on_four, 1.25, than))
    return targets


def decision_seconds(observations):
    """The median CPU time on eight parameters: with a fit of the kernel, and without."""
    rng = np.random.default_rng(0)
    names = [f"x{i}" for i in range(8)]
    spaces = dict.fromkeys(names, distribution_to_json(FloatDistribution(0, 1)))
    scheduler = trialstore.FreezeThaw()
    standings = Schedule(scheduler, 1, 0).standings
    for number in range(observations * 2 // 3):  # a quarter of the trials have been at three rungs
        point = rng.random(8)
        steps = 1 if number % 4 else 4
        history = {step: point[:3].sum() + rng.random() / step for step in range(1, steps + 1)}
        record = Record(Status.PAUSED, progress=Progress(steps, history), last_step=50)
        record.params = dict(zip(names, point.tolist(), strict=True))
        record.search = SearchState(spaces, cleared=steps // 2)
        standings.observe(str(number), record)

    times = {True: [], False: []}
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
    parser.add_argument("--tables", type=Path, help="a folder with an .npz file for each family")
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--cache", type=Path, help="a folder that keeps each search's result")
    options = parser.parse_args(arguments)
    if options.seeds < 2:
        parser.error("an interval needs at least 2 seeds")
    files = sorted(options.tables.glob("*.npz")) if options.tables else []
    if options.tables and not files:
        parser.error(f"{options.tables} holds no .npz file")

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    warnings.filterwarnings("ignore", "Several trials run on threads")
    if options.cache:
        options.cache.mkdir(parents=True, exist_ok=True)
    families = {file.stem: curves.load(file) for file in files}
    families["slow starters"] = [curves.slow_starters()]
    return decisions() + compare(families, options.seeds, options.cache)


if __name__ == "__main__":
    harness.show_targets(main(sys.argv[1:]))
