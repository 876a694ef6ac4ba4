"""Run the named benchmarks, or all, and print Markdown tables. TMPDIR chooses the disk."""

import argparse
import os
import platform
import time
from importlib.metadata import version

from benchmarks.harness import in_fresh_process, run_named, show_targets

NAMES = [
    "saves",
    "loads",
    "restores",
    "gpu",
    "memory",
    "sharing",
    "ranks",
    "loop",
    "pauses",
    "history",
    "trials",
    "overhead",
    "crowded_study",
    "growth",
    "digits",
    "trainers",
    "search",
    "scale",
    "budget",
    "buckets",
    "crowded_bucket",
]


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="name", help=", ".join(NAMES))
    names = parser.parse_args().names or NAMES
    if unknown := [name for name in names if name not in NAMES]:
        parser.error(f"there is no benchmark {unknown[0]!r}; choose from {', '.join(NAMES)}")
    peers = ", ".join(f"{name} {version(name)}" for name in ("torch", "safetensors", "optuna"))
    system = f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores"
    print(f"{system}, Python {platform.python_version()}, {peers}")
    targets = []
    for name in names:
        print(f"\n## {name}\n", flush=True)
        start = time.perf_counter()
        # So that one benchmark's heap does not decide the next one's page faults.
        targets += in_fresh_process(run_named, name)
        print(f"({name} took {time.perf_counter() - start:.0f} s)", flush=True)
    if targets:
        print("\n## Targets\n")
        show_targets(targets)


if __name__ == "__main__":
    main()
