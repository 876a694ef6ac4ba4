"""The process-wide random number generators: Python's, NumPy's, torch's and CUDA's."""

import random
import struct
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
import xxhash

GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


def python_state(generator: Any) -> tuple[int, bytes, float | None]:
    version, words, gauss = generator.getstate()
    return version, struct.pack(f"<{len(words)}I", *words), gauss


def set_python_state(generator: Any, state: tuple[int, bytes, float | None]) -> None:
    version, words, gauss = state
    generator.setstate((version, struct.unpack(f"<{len(words) // 4}I", words), gauss))


def _gpus(devices: Sequence[torch.device]) -> list[int]:
    """The GPUs that a trial trains on: those of its model, or else the current one."""
    own = [device.index for device in devices if device.type == "cuda"]
    return own or [torch.cuda.current_device() if uses_cuda() else 0]


def uses_cuda() -> bool:
    # Any other question to CUDA starts it, and a process that then forks can't use it.
    return bool(torch.cuda.is_initialized())  # type: ignore[no-untyped-call]


def capture_host() -> dict[str, Any]:
    """The states of the generators that are on no device."""
    return {
        "python": python_state(random),
        "numpy": np.random.get_state(legacy=False),
        "torch": torch.get_rng_state(),
    }


def used_since(before: dict[str, Any]) -> dict[str, Any]:
    """The states in `before`, from `capture_host`, of the generators that have drawn since."""
    now = capture_host()
    return {name: state for name, state in before.items() if not _is_equal(state, now[name])}


def _is_equal(one: Any, other: Any) -> bool:
    if isinstance(one, dict):
        return all(_is_equal(one[key], other[key]) for key in one)
    if isinstance(one, torch.Tensor):
        return torch.equal(one, other)
    return bool(np.array_equal(one, other) if isinstance(one, np.ndarray) else one == other)


def restore_host(state: dict[str, Any]) -> None:
    """Set those of the generators in `capture_host` that `state` has."""
    if "python" in state:
        set_python_state(random, state["python"])
    if "numpy" in state:
        np.random.set_state(state["numpy"])
    if "torch" in state:
        torch.set_rng_state(state["torch"])


def capture(devices: Sequence[torch.device] = ()) -> dict[str, Any]:
    state = capture_host()
    if uses_cuda():
        state["cuda"] = torch.cuda.get_rng_state_all()
        state["cuda_devices"] = _gpus(devices)
    return state


def note_cuda_seed(state: dict[str, Any]) -> None:
    """Complete a state that was captured before CUDA started, if it has started since."""
    if "cuda" not in state and "cuda_seed" not in state and uses_cuda():
        state["cuda_seed"] = torch.cuda.initial_seed()


def restore(state: dict[str, Any], devices: Sequence[torch.device] = ()) -> None:
    """Set the generators. `devices` are those that the trial's model is on now."""
    restore_host(state)
    if "cuda" not in state:
        # torch puts this off until something else starts CUDA.
        torch.cuda.manual_seed_all(state.get("cuda_seed", torch.initial_seed()))
        return
    if torch.cuda.device_count() and not uses_cuda():
        # Of the calls that it has put off, torch makes the seeds last, which would undo this.
        with suppress(AssertionError, RuntimeError):  # it can't start here, so nothing draws
            torch.cuda.init()  # type: ignore[no-untyped-call]
    # The streams of the GPUs that the trial trained on follow it to the GPUs that it has now.
    if "cuda_devices" in state:
        sources = dict(zip(_gpus(devices), state["cuda_devices"], strict=False))
    else:  # format 1
        sources = {_gpus(())[0]: state["cuda_device"]}
    count = torch.cuda.device_count()
    spare = iter([gpu for gpu in sources if gpu not in sources.values()])
    for gpu in range(count):
        source = sources.get(gpu, gpu)
        if gpu not in sources and gpu in sources.values():
            source = next(spare)
        if source < len(state["cuda"]):
            torch.cuda.set_rng_state(state["cuda"][source], gpu)


def derive_seed(*parts: object) -> int:
    return xxhash.xxh3_64_intdigest("/".join(map(str, parts)).encode()) & 0xFFFFFFFF


def seed_all(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
