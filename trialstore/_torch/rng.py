"""The process-wide random number generators: Python's, NumPy's, torch's and CUDA's."""

import random
import struct
from typing import Any

import numpy as np
import torch
import xxhash


def python_state(generator: Any) -> tuple[int, bytes, float | None]:
    version, words, gauss = generator.getstate()
    return version, struct.pack(f"<{len(words)}I", *words), gauss


def set_python_state(generator: Any, state: tuple[int, bytes, float | None]) -> None:
    version, words, gauss = state
    generator.setstate((version, struct.unpack(f"<{len(words) // 4}I", words), gauss))


def capture() -> dict[str, Any]:
    state: dict[str, Any] = {
        "python": python_state(random),
        "numpy": np.random.get_state(legacy=False),
        "torch": torch.get_rng_state(),
    }
    if torch.cuda.is_available():
        state["cuda"] = torch.cuda.get_rng_state_all()
        state["cuda_device"] = torch.cuda.current_device()
    return state


def restore(state: dict[str, Any]) -> None:
    set_python_state(random, state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if "cuda" in state and torch.cuda.is_available():
        # The stream of the GPU that the trial trained on follows it to the GPU it has now.
        then, now = state["cuda_device"], torch.cuda.current_device()
        for device in range(torch.cuda.device_count()):
            source = then if device == now else now if device == then else device
            if source < len(state["cuda"]):
                torch.cuda.set_rng_state(state["cuda"][source], device)


def derive_seed(*parts: object) -> int:
    return xxhash.xxh3_64_intdigest("/".join(map(str, parts)).encode()) & 0xFFFFFFFF


def seed_all(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
