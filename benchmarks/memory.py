"""How far a save or a load raises the peak resident memory of a fresh process. Linux only."""

import ctypes
import re
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

import trialstore
from benchmarks import harness, states
from benchmarks.harness import MIB, Target

OURS = "**trialstore**"
CONTENDERS = {
    OURS: (trialstore.save, trialstore.load),
    "`torch.save`, `torch.load`": (torch.save, torch.load),
    "safetensors, copied out of its mapping": (
        lambda state, path: save_file(states.flat(state), path),
        lambda path: {name: tensor.clone() for name, tensor in load_file(path).items()},
    ),
}
SIZES = [states.MEDIUM, states.LARGE]


def resident(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def rise_during(call, *arguments):
    ctypes.CDLL(None).malloc_trim(0)  # or freed memory that is still resident would hide some
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = resident("VmRSS")
    _result = call(*arguments)
    return (resident("VmHWM") - before) / MIB


def warmed_up(name, folder):
    """The contender, with its lazy imports behind it."""
    save, load = CONTENDERS[name]
    save({"a": torch.zeros(1)}, folder / "warm-up")
    load(folder / "warm-up")
    return save, load


def measure_save(name, size, folder):
    state = states.build(size)
    return rise_during(warmed_up(name, folder)[0], state, folder / "state"), states.mebibytes(state)


def measure_load(name, folder):
    return rise_during(warmed_up(name, folder)[1], folder / "state")


def main():
    rows = {name: [name] for name in CONTENDERS}
    targets = []
    for size in SIZES:
        for name, row in rows.items():
            with harness.scratch() as folder:
                save, total = harness.in_fresh_process(measure_save, name, size, folder)
                load = harness.in_fresh_process(measure_load, name, folder)
            row += [f"{save:.1f}", f"{load:.1f} ({load / total:.2f})"]
            if name == OURS:
                goal = "under 10% of the state or 64 MiB"
                met = save < max(total / 10, 64)
                targets += [
                    Target(f"Extra memory of a save, {size}", goal, f"{save:.1f} MiB", met),
                    harness.at_most(f"Memory of a load, {size}", load / total, 1.1, "the state"),
                ]
    harness.show(
        "Rise in peak resident MiB, mapped pages included; in brackets as a multiple of the state.",
        ["", *(f"{verb}, {size}" for size in SIZES for verb in ("save", "load"))],
        rows.values(),
    )
    return targets


if __name__ == "__main__":
    harness.show_targets(main())
