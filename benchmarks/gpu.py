"""The same costs for a model on a GPU, if there is one.

A stall lasts until the device has done all that was asked of it, since training waits that long.
"""

import time
from functools import partial

import torch
from safetensors.torch import load_file, save_file

import trialstore
from benchmarks import harness, restores, saves, sharing, states
from benchmarks.harness import MIB

TORCH = saves.TORCH
SAFETENSORS = restores.SAFETENSORS


def timed(device, call, *arguments, **options):
    wait = torch.get_device_module(device).synchronize
    wait()
    start = time.perf_counter()
    result = call(*arguments, **options)
    wait()
    seconds = time.perf_counter() - start
    if hasattr(result, "result"):
        result.result()
    return seconds


def saving(device, size, folder):
    model, optimizer = states.transformer(size, device)
    state = states.state_of(model, optimizer)
    storage = trialstore.FileStateStorage(folder)
    flat = torch.cat([tensor.flatten().to(device) for tensor in states.flat(state).values()])
    host = torch.empty(flat.shape, pin_memory=flat.is_cuda)
    calls = {
        saves.OURS: partial(storage.save, "state", state),
        saves.OURS_ASYNC: partial(storage.save_async, "state", state),
        TORCH: partial(torch.save, state, folder / "state"),
        "floor: one copy to pinned memory": partial(host.copy_, flat),
    }
    contenders = {name: partial(timed, device, call) for name, call in calls.items()}
    before = partial(saves.empty, folder, states.mebibytes(state))
    return harness.race(contenders, states.ROUNDS[size], before)


def restoring(device, size, folder):
    model, optimizer = states.transformer(size, device)
    trial = trialstore.Store(folder).experiment("a", "b").trial(0)
    restores.run_one_step(trial, model=model, optimizer=optimizer)
    save_file(model.state_dict(), plain := folder / "model.safetensors")
    calls = {
        restores.RESTORE: partial(trial.checkpoints()[0].restore, model=model),
        SAFETENSORS: lambda: model.load_state_dict(load_file(plain)),
    }
    contenders = {name: partial(timed, device, call) for name, call in calls.items()}
    return harness.race(contenders, states.ROUNDS[size])


def frozen(device, folder):
    """A step's end, when nothing has changed since the last."""
    backbone = sharing.distilbert_sized().to(device)
    rounds = 5
    with trialstore.Store(folder).experiment("a", "b").trial(0).run() as run:
        run.track(model=backbone)
        steps = iter(run.steps(rounds + 1))
        next(steps)
        calls = {
            "**a run's checkpoint**": partial(next, steps, None),
            TORCH: partial(torch.save, backbone.state_dict(), folder / "state"),
        }
        contenders = {name: partial(timed, device, call) for name, call in calls.items()}
        return {
            f"{states.mebibytes(backbone.state_dict()):.0f} MiB": harness.race(contenders, rounds)
        }


def measure(device):
    for caption, race, baseline in (("Saves", saving, TORCH), ("Restores", restoring, SAFETENSORS)):
        medians = {}
        for size in states.TRANSFORMERS:
            with harness.scratch() as folder:
                medians[size] = race(device, size, folder)
        harness.show_times(f"{caption}, on {device}.", medians, baseline)
    with harness.scratch() as folder:
        harness.show_times(f"A frozen backbone, on {device}.", frozen(device, folder), TORCH)


def main():
    if not torch.cuda.is_available():
        print("There is no GPU here, so these rows are left out.\n")
        return
    print(f"{torch.cuda.get_device_name()}\n")
    measure("cuda")
    pinned = torch.cuda.host_memory_stats().get("allocated_bytes.peak", 0) / MIB
    print(f"Pinned host memory at its peak, the floor's buffer included: {pinned:.0f} MiB\n")


if __name__ == "__main__":
    main()
