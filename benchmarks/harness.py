"""Time contenders in turns, and print Markdown."""

import gc
import importlib
import multiprocessing
import os
import random
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

MIB = 2**20


class Target(NamedTuple):
    measure: str
    goal: str
    measured: str
    met: bool


def at_least(measure, ratio, bound, than):
    return Target(measure, f"at least {bound}x {than}", f"{ratio:.2f}x", ratio >= bound)


def at_most(measure, ratio, bound, of):
    return Target(measure, f"at most {bound}x {of}", f"{ratio:.2f}x", ratio <= bound)


def show(caption, head, rows):
    lines = [head, ["---"] * len(head), *rows]
    table = "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)
    print(f"{caption}\n\n{table}\n", flush=True)


def show_targets(targets):
    rows = [[*target[:3], "met" if target.met else "**missed**"] for target in targets]
    show("With checksums and fsync on.", ["Measure", "Target", "Measured", "Result"], rows)


def ms(seconds):
    return f"{seconds * 1000:.{2 if seconds < 0.001 else 1 if seconds < 0.1 else 0}f}"


def show_times(caption, medians, baseline, notes=None):
    """`medians` is by column, then contender. `notes` is a heading, and a cell by contender."""
    heading, cells = notes or (None, {})
    rows = [
        [
            name,
            *([cells[name]] if notes else []),
            *(f"{ms(each[name])} ({each[name] / each[baseline]:.2f})" for each in medians.values()),
        ]
        for name in next(iter(medians.values()))
    ]
    caption += f" Median ms, and in brackets as a multiple of {baseline}."
    show(caption, ["", *([heading] if notes else []), *medians], rows)


@contextmanager
def scratch():
    with tempfile.TemporaryDirectory(prefix="trialstore-bench-") as folder:
        yield Path(folder)


def timed(call, *arguments, **options):
    """Seconds for the call. Its result is freed off the clock."""
    start = time.perf_counter()
    result = call(*arguments, **options)
    seconds = time.perf_counter() - start
    del result
    return seconds


def race(contenders, rounds, before=lambda: None):
    """The median of the seconds that each contender returns, after one round to warm up.

    The order is shuffled each round. A plain rotation would keep each behind the same neighbour.
    """
    names = list(contenders)
    shuffler = random.Random(0)
    times = {name: [] for name in names}
    settle_heap()
    for _ in range(1 + rounds):
        for name in shuffler.sample(names, len(names)):
            before()
            times[name].append(contenders[name]())
    return {name: statistics.median(each[1:]) for name, each in times.items()}


def rest(mebibytes):
    """Pause as training would. A cloud disk that throttles would set everyone's time."""
    time.sleep(mebibytes / 250)


def settle_heap():
    """Or a full collection of torch's own objects lands on whoever happens to be running."""
    gc.collect()
    gc.freeze()


def sync(*paths):
    for path in paths:
        fd = os.open(path, os.O_RDONLY)
        try:
            os.fsync(fd)
        finally:
            os.close(fd)


def files_in(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def disk_bytes(folder):
    """As du counts it: folders too, and hard links once."""
    stats = [path.lstat() for path in folder.rglob("*")]
    return sum({stat.st_ino: stat.st_blocks * 512 for stat in stats}.values())


def in_fresh_process(call, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(call, *arguments).result()


def run_named(name):
    return importlib.import_module(f"benchmarks.{name}").main() or []
