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
from benchmarks import harness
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
            # Links, or 100,000 trials fill 6 GB. A file takes only so many, so some are copies.
            copy = os.link if trials > 10_000 and number % 100 else shutil.copy
            made = shutil.copytree(
                originals[steps], experiment.path / str(number), copy_function=copy
            )
            originals[steps] = made
            continue
        values = [1 / step for step in range(1, steps + 1)]
        trial = stocked.train(
            experiment.trial(number), values, "complete" if steps == MIX[-1] else "paused"
        )
        amend(trial, params={"lr": 0.00123456789, "width": 128, "dropout": 0.25, "act": "relu"})
        originals[steps] = trial.path
    os.sync()


def measure(command: Sequence[str], repeats: int) -> tuple[float, float]:
    """The medians of wall time and CPU time."""

    def cpu_time() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    walls = []
    cpus = []
    for _ in range(repeats):
        wall = time.perf_counter()
        cpu = cpu_time()
        subprocess.run(command, check=True, capture_output=True)
        walls.append(time.perf_counter() - wall)
        cpus.append(cpu_time() - cpu)
    return statistics.median(walls), statistics.median(cpus)


def ours(arguments: Sequence[str], root: Path) -> list[str]:
    return [sys.executable, "-m", "trialstore", *(each.format(root=root) for each in arguments)]


def time_command(arguments: Sequence[str], root: Path, repeats: int) -> str:
    return "{:.2f} ({:.2f})".format(*measure(ours(arguments, root), repeats))


def time_listings(sizes: Sequence[int]) -> list[harness.Target]:
    """`ls` and `du` beside what they can't do without: starting, and a stat of every file."""
    seconds = {}
    for trials in sizes:
        with harness.scratch() as root:
            build(root, trials)
            commands = {f"**`{name}`**": ours(COMMANDS[name], root) for name in ("ls", "du")}
            commands["floor: `trialstore --version`"] = ours(["--version"], root)
            commands["floor: the system's `du`"] = ["du", "-s", str(root)]
            seconds[trials] = {name: measure(each, 1)[1] for name, each in commands.items()}
    few = seconds[sizes[0]]
    many = seconds[sizes[-1]]
    head = ["", *(f"{trials:,} trials" for trials in sizes)]
    rows = [[name, *(f"{each[name]:.2f}" for each in seconds.values())] for name in few]
    harness.show("CPU seconds for a whole process.", head, rows)
    more = sizes[-1] / sizes[0]
    of = f"as much for each trial as at {sizes[0]:,}"
    return [
        harness.at_most(f"{name} of {head[-1]}", many[name] / few[name] / more, 1.2, of)
        for name in list(few)[:2]
    ]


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


def main(arguments: Sequence[str] = ()) -> list[harness.Target]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, nargs="+", default=[27, 1000, 10_000])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=60, help="for each worker; 0 skips them")
    parser.add_argument("--listed", type=int, nargs="+", default=[10_000, 100_000])
    options = parser.parse_args(arguments)
    time_commands(options.trials, options.repeats)
    if options.rounds:
        with tempfile.TemporaryDirectory() as folder:
            counts = crowd.collect_beside_workers(folder, options.rounds)
        print(f"\nTwo collectors beside {crowd.WORKERS} workers: no error and no wrong read")
        print(table([[name, f"{count:,}"] for name, count in counts.items()]), end="\n\n")
    return time_listings(options.listed)


if __name__ == "__main__":
    harness.show_targets(main(sys.argv[1:]))
