"""Run the trials, print their figures, and fail if trialstore lost anything."""

import argparse
import importlib
import os
import sys
import tempfile
import time
from pathlib import Path

TRIALS = [
    "kills",
    "injection",
    "freezes",
    "flips",
    "fuzz",
    "power",
    "crowds",
    "model",
    "ranks",
    "buckets",
]
_LINE = "{:<23} {:<52} {:>6} {:>7}  {}"


def show(row):
    remarks = [f"{count} {kind}" for kind, count in row.losses.most_common()]
    remarks += filter(None, [row.note, "as it should be" * (row.role == "control" and row.passed)])
    remark = "; ".join(remarks) if row.passed else f"FAILED: {'; '.join(remarks) or 'no losses'}"
    print(_LINE.format(row.fault, row.subject, row.runs, row.losses.total(), remark), flush=True)
    for detail in [] if row.passed else row.details[:5]:
        print(f"    {detail:.600}")


def main(arguments=None):
    parser = argparse.ArgumentParser("python -m tests.torture", description=__doc__)
    parser.add_argument("trials", nargs="*", help=f"any of {', '.join(TRIALS)}; by default all")
    parser.add_argument("--scale", type=float, default=1, help="a fraction of the full size")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.trials if name not in TRIALS]:
        parser.error(f"there is no trial {unknown[0]!r}")
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    importlib.import_module("tests.helpers.buckets").stay_on_the_loopback()
    importlib.import_module("tests.torture.harness").prepare()

    print(_LINE.format("fault", "subject", "runs", "losses", ""))
    failed, times = 0, []
    for name in options.trials or TRIALS:
        trial, start = importlib.import_module(f"tests.torture.{name}"), time.monotonic()
        with tempfile.TemporaryDirectory(prefix="torture-") as folder:
            for row in trial.run(Path(folder).resolve(), options.scale, options.seed):
                show(row)
                failed += not row.passed
        times.append(f"{name} {time.monotonic() - start:.0f} s")
    verdict = f"{failed} rows FAILED" if failed else "trialstore lost nothing"
    print(f"\n{verdict} ({', '.join(times)}).")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
