"""Capture and restore a module, with what its state dict does not say."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from trialstore._torch.base import naming, references, trees
from trialstore._torch.base.naming import Names
from trialstore._torch.base.references import Scope


def _form(tensor: torch.Tensor | None) -> Any:
    return None if tensor is None or is_lazy(tensor) else (tensor.shape, tensor.dtype)


def extra_states(state: Mapping[str, Any]) -> dict[str, Any]:
    """What ``get_extra_state`` gave."""
    return {key: value for key, value in state.items() if key.endswith("_extra_state")}


def has_extra_state(names: Names) -> bool:
    kinds = {type(layer) for layer in names.layers.values()}
    return any(kind.get_extra_state is not nn.Module.get_extra_state for kind in kinds)


class StartOfModule:
    """A module as the loop began: which parameters were frozen, and its buffers' shapes."""

    def __init__(self, names: Names) -> None:
        self._trainable = {key: p.requires_grad for key, p in names.parameters.items()}
        self._buffers = {
            (path, name): (buffer, _form(buffer))
            for path, layer in names.layers.items()
            for name, buffer in naming.buffers(layer).items()
        }

    def changes(self, names: Names, state: Mapping[str, Any]) -> dict[str, Any]:
        """What differs now, of the things that loading `state` would not bring back."""
        reshaped = []
        for path, layer in names.layers.items():
            for name, buffer in naming.buffers(layer).items():
                first, form = self._buffers.get((path, name), (None, None))
                key = f"{path}.{name}" if path else name
                if buffer is not first and _form(buffer) != form and key in state:
                    reshaped.append(key)
        trainable = {
            key: parameter.requires_grad
            for key, parameter in names.parameters.items()
            if parameter.requires_grad is not self._trainable.get(key)
        }
        found = {"reshaped": reshaped, "trainable": trainable}
        return {key: change for key, change in found.items() if change}


def modes(names: Names) -> dict[str, Any]:
    in_eval = [path for path, layer in names.layers.items() if not layer.training]
    return {"eval": True if len(in_eval) == len(names.layers) else in_eval}


def restore(
    module: nn.Module, state: Any, extra: Mapping[str, Any], scope: Scope
) -> dict[str, torch.dtype]:
    """Returns the saved dtype of each tensor that the module has in another."""
    names = scope.layout(module)
    own = names.bare(module.state_dict(keep_vars=True))
    for key in extra.get("reshaped", ()):
        path, _, name = key.rpartition(".")
        if path in names.layers:
            beside = own.get(key, next(module.parameters(), state[key]))
            names.layers[path].register_buffer(name, state[key].to(beside.device, copy=True))
    changes = references.attach(extra_states(state), extra, lambda: extra_states(own), scope)
    changes.update({key: own[key] for key in own if is_lazy(state.get(key))})
    state_to_load = trees.replaced(state, {(key,): value for key, value in changes.items()})
    _load(module, names.live(state_to_load))

    def cast(own: Mapping[str, Any]) -> dict[str, torch.dtype]:
        return {
            key: saved.dtype
            for key, tensor in own.items()
            if isinstance(tensor, torch.Tensor)
            and isinstance(saved := state.get(key), torch.Tensor)
            and saved.dtype != tensor.dtype
            and not _casts_itself(names, key)
        }

    # Loading may have given a tensor its saved dtype.
    return cast(own) and cast(names.bare(module.state_dict()))


def _casts_itself(names: Names, key: str) -> bool:
    """Whether it is the bias of a quantized layer, which takes its input's dtype at each call."""
    path, _, name = key.rpartition(".")
    return name == "bias" and type(names.layers.get(path)).__module__.startswith("bitsandbytes.")


def _load(module: nn.Module, state: Mapping[str, Any]) -> None:
    """As a strict ``load_state_dict``, but for the keys that the module's own saving explains.

    A module may leave frozen weights out of its state dict, or add keys that it does not load.
    """
    if "strict" not in inspect.signature(module.load_state_dict).parameters:
        module.load_state_dict(state)
        return
    result = module.load_state_dict(state, strict=False)
    missing = getattr(result, "missing_keys", [])
    unexpected = getattr(result, "unexpected_keys", [])
    if not (missing or unexpected) or getattr(module, "strict_loading", True) is False:
        return
    own = module.state_dict()
    if missing := [key for key in missing if key in own]:
        raise ValueError(f"Missing key(s) in the checkpoint: {trees.some(missing)}")
    if unexpected := [key for key in unexpected if key not in own]:
        raise ValueError(f"Unexpected key(s) in the checkpoint: {trees.some(unexpected)}")


def restore_modes(names: Names, extra: Mapping[str, Any]) -> None:
    """Train or eval mode, and which parameters are frozen: what only training on needs."""
    if "eval" in extra:
        in_eval = extra["eval"] if extra["eval"] is True else set(extra["eval"])
        for path, layer in names.layers.items():
            if layer.training == (in_eval is True or path in in_eval):
                layer.train(not layer.training)
    for key, parameter in names.parameters.items():
        if key in extra.get("trainable", ()):
            parameter.requires_grad = extra["trainable"][key]
