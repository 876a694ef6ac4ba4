"""Time the commands on small and large roots, and collect beside live workers.

python -m benchmarks.scale
"""

import argparse
import os
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import trialstore
from tests.helpers import crowd, stocked
from tests.helpers.stocked import amend
from trialstore._tables import table

# As ASHA leaves them: of 27 trials, 18 paused at step 1, 6 at step 3, 2 at step 9, 1 complete.
MIX = [1] * 18 + [3] * 6 + [9] * 2 + [27]
COMMANDS = {
    "ls": ["ls", "{root}/task/exp"],
    "du": ["du", "{root}"],
    "gc, nothing due": ["gc", "{root}", "--ttl", "7d"],
    "gc --ttl 0 --dry-run": ["gc", "{root}", "--ttl", "0", "--dry-run"],
}
DELETING = ["gc", "{root}", "--ttl", "0"]


def build(root: Path, trials: int) -> None:
    """One real trial of each length, and copies of those."""
    experiment = trialstore.Store(root).experiment("task", "exp")
    originals: dict[int, Path] = {}
    for number in range(trials):
        steps = MIX[number * 10 % len(MIX)]
        if steps in originals:
            shutil.copytree(originals[steps], experiment.path / str(number))
            continue
        values = [1 / step for step in range(1, steps + 1)]
        trial = stocked.train(
            experiment.trial(number), values, "complete" if steps == MIX[-1] else "paused"
        )
        amend(trial, params={"lr": 0.00123456789, "width": 128, "dropout": 0.25, "act": "relu"})
        originals[steps] = trial.path
    os.sync()


def time_command(arguments: Sequence[str], root: Path, repeats: int) -> str:
    """The medians of wall time and CPU time."""

    def cpu_time() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    command = [sys.executable, "-m", "trialstore", *(each.format(root=root) for each in arguments)]
    walls, cpus = [], []
    for _ in range(repeats):
        wall, cpu = time.perf_counter(), cpu_time()
        subprocess.run(command, check=True, capture_output=True)
        walls.append(time.perf_counter() - wall)
        cpus.append(cpu_time() - cpu)
    return f"{statistics.median(walls):.2f} ({statistics.median(cpus):.2f})"


def time_commands(sizes: Sequence[int], repeats: int) -> None:
    columns = [["trials", "checkpoints", *COMMANDS, "gc --ttl 0, once", "  checkpoints deleted"]]
    for trials in sizes:
        with tempfile.TemporaryDirectory() as folder:
            build(root := Path(folder), trials)
            before = trialstore.Store(root).usage().checkpoints
            times = [time_command(arguments, root, repeats) for arguments in COMMANDS.values()]
            times.append(time_command(DELETING, root, 1))
            deleted = before - trialstore.Store(root).usage().checkpoints
        columns.append([f"{trials:,}", f"{before:,}", *times, f"{deleted:,}"])
    print(f"Seconds for a whole process: wall (CPU), median of {repeats}, warm cache")
    print(table(list(zip(*columns, strict=True))), flush=True)


def main(arguments: Sequence[str] = ()) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, nargs="+", default=[27, 1000, 10_000])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=60, help="for each worker; 0 skips them")
    options = parser.parse_args(arguments)
    time_commands(options.trials, options.repeats)
    if options.rounds:
        with tempfile.TemporaryDirectory() as folder:
            counts = crowd.collect_beside_workers(folder, options.rounds)
        print(f"\nTwo collectors beside {crowd.WORKERS} workers: no error and no wrong read")
        print(table([[name, f"{count:,}"] for name, count in counts.items()]))


if __name__ == "__main__":
    main(sys.argv[1:])
