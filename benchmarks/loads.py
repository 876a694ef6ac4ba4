"""Loads into fresh memory: warm, and cold with the file evicted from the page cache.

A virtual machine's host, or the drive, may still have a cold file cached.
"""

import copy
import os
from functools import partial

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

import trialstore
from benchmarks import harness, peers, states
from benchmarks.harness import at_least, timed

OURS = "**trialstore `load`**"
TORCH = "`torch.load`"


def read_raw(path, buffer):
    with open(path, "rb", buffering=0) as file:
        file.readinto(buffer)


def evict(folder):
    for path in harness.files_in(folder):
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def contenders(state, folder):
    """Save `state` in every format. By name, a call that loads it."""
    storage = trialstore.FileStateStorage(folder)
    artifacts = peers.Artifacts(folder)
    storage.save("state", state)
    torch.save(state, folder / "state.pt")
    save_file(states.flat(state), plain := folder / "state.safetensors")
    dcp.save(state, checkpoint_id=folder / "dcp")
    artifact = artifacts.save(state)
    harness.sync(*harness.files_in(folder))  # dirty pages can't be evicted
    return {
        OURS: partial(storage.load, "state"),
        TORCH: partial(torch.load, folder / "state.pt"),
        "safetensors, copied out of its mapping": partial(peers.load_safetensors, plain),
        "`torch.distributed.checkpoint.load`, into existing tensors": partial(
            dcp.load, copy.deepcopy(state), checkpoint_id=folder / "dcp"
        ),
        "Optuna's artifact store": partial(artifacts.load, artifact),
        "floor: one raw read into a used buffer": partial(
            read_raw, plain, bytearray(plain.stat().st_size)
        ),
    }


def main():
    medians = {"warm": {}, "cold": {}}
    for size, rounds in states.ROUNDS.items():
        with harness.scratch() as folder:
            loads = contenders(states.build(size), folder)
            calls = {name: partial(timed, load) for name, load in loads.items()}

            def prepare(cold, folder=folder):
                (folder / "local.pt").unlink(missing_ok=True)  # the artifact's last download
                if cold:
                    evict(folder)

            medians["warm"][size] = harness.race(calls, rounds, partial(prepare, False))
            medians["cold"][size] = harness.race(calls, rounds // 2 | 1, partial(prepare, True))
    verified = {name: "yes" if name == OURS else "no" for name in loads}
    for cache, by_size in medians.items():
        harness.show_times(f"Loads, {cache} cache.", by_size, TORCH, ("Verified", verified))
    return [
        at_least(f"Verified load, {size}, {cache}", t[TORCH] / t[OURS], 1.5, f"faster than {TORCH}")
        for cache, by_size in medians.items()
        for size, t in by_size.items()
    ]


if __name__ == "__main__":
    harness.show_targets(main())
