"""Blocking saves, and the stall of background saves.

Every save makes a new file in the same empty folder. Off the clock, a background save is waited
for, and each file is deleted and the folder synced, so nobody pays for another's writes.
"""

import os
import shutil
import time
from functools import partial

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

import trialstore
from benchmarks import harness, peers, states
from benchmarks.harness import at_least, at_most, timed

OURS = "**trialstore `save`**"
OURS_ASYNC = "**trialstore `save_async`**, stall"
TORCH = "`torch.save`"
SAFETENSORS = "safetensors + fsync"
DCP_ASYNC = "`torch.distributed.checkpoint.async_save`, stall"


def stall(start_save):
    start = time.perf_counter()
    future = start_save()
    seconds = time.perf_counter() - start
    future.result()
    return seconds


def write_raw(data, path):
    with open(path, "wb") as file:
        file.write(data)
    harness.sync(path, path.parent)


def empty(folder, mebibytes):
    for path in folder.iterdir():
        (shutil.rmtree if path.is_dir() else os.unlink)(path)
    harness.sync(folder)
    harness.rest(mebibytes)


def contenders(state, folder):
    """By name: whether it is durable, and a call that returns its seconds."""
    storage = trialstore.FileStateStorage(folder)
    artifacts = peers.Artifacts(folder)
    tensors = states.flat(state)
    path = folder / "state"
    data = torch.cat([tensor.flatten() for tensor in tensors.values()]).numpy()
    buffer = data.copy()
    later = "once its future is done"
    return {
        OURS: ("yes", partial(timed, storage.save, "state", state)),
        TORCH: ("no", partial(timed, torch.save, state, path)),
        "safetensors": ("no", partial(timed, save_file, tensors, path)),
        SAFETENSORS: ("yes", partial(timed, peers.save_safetensors_durably, tensors, path)),
        "`torch.distributed.checkpoint.save`": (
            "syncs files, not their folder",
            partial(timed, dcp.save, state, checkpoint_id=path),
        ),
        "Optuna's artifact store": ("no", partial(timed, artifacts.save, state)),
        "floor: one raw write + fsync": ("yes", partial(timed, write_raw, data, path)),
        OURS_ASYNC: (later, partial(stall, partial(storage.save_async, "state", state))),
        DCP_ASYNC: (
            "as its `save`, later",
            partial(stall, partial(dcp.async_save, state, checkpoint_id=path)),
        ),
        "floor: one memcpy": ("no", partial(timed, buffer.__setitem__, ..., data)),
    }


def main():
    medians = {}
    targets = []
    for size, rounds in states.ROUNDS.items():
        with harness.scratch() as folder:
            field = contenders(state := states.build(size), folder)
            durable = {name: each[0] for name, each in field.items()}
            calls = {name: each[1] for name, each in field.items()}
            medians[size] = harness.race(
                calls, rounds, partial(empty, folder, states.mebibytes(state))
            )
    caption = "Saves to a new file. safetensors is handed the tensors alone, already flattened."
    harness.show_times(caption, medians, TORCH, ("Durable", durable))
    for size, times in medians.items():
        what = f"Background stall, {size}"
        for peer, name, bound in (
            (TORCH, TORCH, {states.SMALL: 4, states.MANY: 10}.get(size, 7)),
            (DCP_ASYNC, "`async_save`", 2.5),
        ):
            ratio = times[peer] / times[OURS_ASYNC]
            targets.append(at_least(what, ratio, bound, f"less than {name}"))
    for size, times in medians.items():
        ratio = times[OURS] / times[SAFETENSORS]
        bound = 1 if size == states.SMALL else 1.1
        targets.append(at_most(f"Durable save, {size}", ratio, bound, SAFETENSORS))
    return targets


if __name__ == "__main__":
    harness.show_targets(main())
