"""Find the parameters into which ``load_state_dict`` would do no more than copy saved tensors."""

from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any

import torch
from torch import nn

from trialstore._torch.base import naming
from trialstore._torch.objects import stateful


def targets(objects: Mapping[str, Any], states: Mapping[str, Any]) -> dict[int, torch.Tensor]:
    """By a saved tensor's id, the one parameter that may be given its bytes ahead of a restore.

    The user's own loading code may read or write any parameter, so none that loads after it is one.
    """
    found: dict[int, torch.Tensor | None] = {}
    spans: set[tuple[int, int, int]] = set()
    is_plain = True
    for name, obj in stateful.in_order(objects):
        if not isinstance(state := states.get(name), dict):
            continue
        slots: dict[str, tuple[torch.Tensor, bool]] = {}
        if isinstance(obj, nn.Module):
            is_plain &= getattr(obj.load_state_dict, "__func__", None) is nn.Module.load_state_dict
            for prefix, layer in nn.Module.named_modules(obj, remove_duplicate=False):
                is_plain = is_plain and not naming.runs_code_on_load(layer)
                slots.update(_slots(layer, prefix and f"{prefix}.", is_plain))
            state = naming.Names(obj).live(state)
        for key, saved in state.items():
            live, is_copied = slots.get(key, (None, False))
            if live is not None and (storage := _storage(live)) is not None:
                start = live.data_ptr()
                size = live.nbytes if live.is_contiguous() else storage.nbytes()
                spans.add((start, start + size, id(saved)))
                is_copied = is_copied and _is_like(live, saved)
            else:
                is_copied = False
            target = live if is_copied else None
            found[id(saved)] = target if found.get(id(saved), target) is target else None
    # Where two saved tensors go to the same memory, the order of the copies decides.
    if any(start < stop for (_, stop, _), (start, _, _) in pairwise(sorted(spans))):
        return {}
    return {key: target for key, target in found.items() if target is not None}


def _slots(
    layer: nn.Module, prefix: str, is_plain: bool
) -> Iterator[tuple[str, tuple[torch.Tensor, bool]]]:
    """Each of its own tensors by key, and whether its loading is torch's own copy."""
    is_plain = is_plain and not naming.has_own_loading(layer)
    for name, tensor in (*naming.parameters(layer).items(), *naming.buffers(layer).items()):
        if tensor is not None:
            yield prefix + name, (tensor, is_plain and type(tensor) is nn.Parameter)


def _storage(live: torch.Tensor) -> torch.UntypedStorage | None:
    """If it has values in host memory."""
    is_usual = type(live) in (torch.Tensor, nn.Parameter) and live.layout is torch.strided
    if not (is_usual and live.is_cpu and not live.is_nested):
        return None
    storage = live.untyped_storage()
    return storage if storage.nbytes() >= live.nbytes > 0 else None


def _is_like(live: torch.Tensor, saved: Any) -> bool:
    return (
        type(saved) is torch.Tensor
        and (live.dtype, live.shape) == (saved.dtype, saved.shape)
        and live.is_contiguous()
        and not (live.is_neg() or live.is_inference())
    )
