"""Check a device, and put a loaded state on it."""

import argparse
import dataclasses
import re
from collections import deque
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from trialstore._errors import DeviceUnavailableError

Device = torch.device | str | int
Path = tuple[Any, ...]

_RECORDS = (argparse.Namespace, torch.nn.Module)
# After one of these, every later call to CUDA in the process fails.
_STICKY = re.compile(
    "(CUDA|HIP) error: .*(device-side assert|illegal (memory access|instruction)|misaligned address"
    "|launch (failure|timed out)|uncorrectable)"
)
_RNG_KEY = re.compile("rng|random|generator", re.IGNORECASE)


def check_device(device: Device) -> torch.device:
    try:
        resolved = torch.device(device)
        torch.zeros(1, device=resolved)
    except Exception as error:  # torch raises a different type for each kind of device
        raise DeviceUnavailableError(
            f"The device {str(device)!r} is not available here ({_first_line(error)}). This "
            f"machine has {torch.cuda.device_count()} CUDA devices. Choose a device that it has, "
            "such as the CPU."
        ) from error
    return resolved


def fault_of(device: Device, error: BaseException | None = None) -> str | None:
    """Why this process can use its device no more, if so. `error` is one that it has just met."""
    if error is not None and spoils_the_process(error):
        return _first_line(error)
    try:
        torch.zeros(1, device=device)
        for gpu in _gpus_in_use():
            torch.cuda.synchronize(gpu)
    except torch.OutOfMemoryError:
        pass
    except RuntimeError as failure:
        return _first_line(failure)
    return None


def _gpus_in_use() -> list[int]:
    """Those on which this process has had tensors. To wait for another would open a context."""
    if not torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        return []
    gpus = range(torch.cuda.device_count())
    return [gpu for gpu in gpus if torch.cuda.max_memory_reserved(gpu)]


def spoils_the_process(error: BaseException) -> bool:
    """Whether every later call to CUDA will fail, as far as the error's text can tell."""
    return isinstance(error, RuntimeError) and bool(_STICKY.search(str(error)))


def is_assertion(error: BaseException) -> bool:
    """Whether a kernel has refused its input, such as a NaN. That spoils only the process."""
    return isinstance(error, RuntimeError) and "device-side assert" in str(error)


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0][:200]


def map_tensors(state: Any, change: Callable[[torch.Tensor, Path], Any]) -> Any:
    """Replace each tensor in a freshly loaded state, in place where the container allows."""
    seen: dict[int, Any] = {}  # what was unpickled can hold a container twice, or itself

    def visit(value: Any, path: Path) -> Any:
        if isinstance(value, torch.Tensor):
            return change(value, path)
        if isinstance(value, tuple):
            changed = [visit(item, (*path, index)) for index, item in enumerate(value)]
            if any(new is not old for new, old in zip(changed, value, strict=True)):
                return getattr(type(value), "_make", type(value))(changed)
            return value
        items = value
        if isinstance(value, _RECORDS) or dataclasses.is_dataclass(type(value)):
            items = getattr(value, "__dict__", None)
        if isinstance(items, dict | list | deque) and id(items) not in seen:
            seen[id(items)] = items
            for key, item in list(items.items() if isinstance(items, dict) else enumerate(items)):
                if (new := visit(item, (*path, key))) is not item:
                    items[key] = new
        return value

    return visit(state, ())


def _belongs_on_cpu(tensor: torch.Tensor, path: Path) -> bool:
    """torch takes an RNG state only from the CPU, and keeps optimizers' step counters there."""
    if tensor.dtype is torch.uint8 and tensor.dim() == 1:
        named = any(isinstance(key, str) and _RNG_KEY.search(key) for key in path)
        return named or tensor.shape == torch.get_rng_state().shape
    return path[-1:] == ("step",) and tensor.dim() == 0


def move(state: Any, device: torch.device, leave: Collection[Any] = ()) -> Any:
    """Move all but the top-level keys in `leave` and what belongs on the CPU. Ties are kept."""
    if device.type == "cpu":
        return state
    # Each keeps the original too, so that its address and id are not reused.
    moved: dict[Any, tuple[torch.Tensor, torch.Tensor]] = {}
    results: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def change(tensor: torch.Tensor, path: Path) -> torch.Tensor:
        if (path and path[0] in leave) or is_lazy(tensor) or _belongs_on_cpu(tensor, path):
            return tensor
        place: Any = id(tensor)
        if tensor.layout is torch.strided and tensor.numel():
            place = tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
        if place not in moved:
            moved[place] = tensor.detach().to(device), tensor
        if id(tensor) not in results:
            result = moved[place][0]
            if isinstance(tensor, torch.nn.Parameter):
                result = torch.nn.Parameter(result, tensor.requires_grad)
            elif tensor.requires_grad:
                result = result.detach().requires_grad_()
            results[id(tensor)] = result, tensor
        return results[id(tensor)][0]

    return map_tensors(state, change)
