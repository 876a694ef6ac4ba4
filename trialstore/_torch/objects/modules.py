"""Capture and restore a module, with what its state dict does not say."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from trialstore._errors import warn
from trialstore._format import encode, tensors
from trialstore._torch import marks
from trialstore._torch.base import naming, references, sharding, trees
from trialstore._torch.base.naming import Names
from trialstore._torch.base.references import Scope


def _form(tensor: torch.Tensor | None) -> Any:
    return None if tensor is None or is_lazy(tensor) else (tensor.shape, tensor.dtype)


def _describe(layer: nn.Module) -> str:
    return f"{type(layer).__name__}({layer.extra_repr()})"


def extra_states(state: Mapping[str, Any]) -> dict[str, Any]:
    """What ``get_extra_state`` gave."""
    return {key: value for key, value in state.items() if key.endswith("_extra_state")}


def has_extra_state(names: Names) -> bool:
    kinds = {type(layer) for layer in names.layers.values()}
    return any(kind.get_extra_state is not nn.Module.get_extra_state for kind in kinds)


def left_out(module: nn.Module) -> Callable[[], bool]:
    """For one inside a tracked object, such as a teacher: tells whether to do without its state.

    That is so if it can't be stored, or is large and has not changed.
    """
    state = module.state_dict()
    if not encode.is_plain(state):
        return lambda: True
    dense = [
        t for t in trees.tensors(state).values() if type(t) is torch.Tensor and not t.is_sparse
    ]
    is_sharded = any(map(sharding.is_dtensor, state.values()))  # all ranks must give one answer
    if is_sharded or sum(tensor.nbytes for tensor in dense) <= marks.LARGEST:
        return lambda: False

    def stamps() -> list[Any]:
        own = [
            t for t in (*module.parameters(), *module.buffers()) if not (is_lazy(t) or t.is_sparse)
        ]
        # An average is often written through `.data`, which only its values show.
        probes = [
            tensors.sample(t.detach(), 256)
            for t in (*own[:1], *own[-1:], max(own, key=torch.numel))
        ]
        return [*map(marks.stamp, own), *probes]

    first = stamps()
    return lambda: stamps() == first


class Start:
    """A module as the loop began."""

    def __init__(self, names: Names) -> None:
        self._layers = names.layers
        self._trainable = {key: p.requires_grad for key, p in names.parameters.items()}
        self._buffers = {
            (path, name): (buffer, _form(buffer))
            for path, layer in names.layers.items()
            for name, buffer in naming.buffers(layer).items()
        }

    def changes(self, names: Names, state: Mapping[str, Any]) -> dict[str, Any]:
        replaced = {}
        reshaped = []
        for path, layer in names.layers.items():
            if names.layers is not self._layers and self._layers.get(path, layer) is not layer:
                replaced[path] = _describe(layer)
            for name, buffer in naming.buffers(layer).items():
                first, form = self._buffers.get((path, name), (None, None))
                key = f"{path}.{name}" if path else name
                if buffer is not first and _form(buffer) != form and key in state:
                    reshaped.append(key)
        trainable = {
            key: parameter.requires_grad
            for key, parameter in names.parameters.items()
            if parameter.requires_grad is not self._trainable.get(key, parameter.requires_grad)
        }
        found = {"replaced": replaced, "reshaped": reshaped, "trainable": trainable}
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
    module.load_state_dict(names.live(trees.replaced(state, {(k,): v for k, v in changes.items()})))

    def cast(own: Mapping[str, Any]) -> dict[str, torch.dtype]:
        return {
            key: saved.dtype
            for key, tensor in own.items()
            if isinstance(tensor, torch.Tensor)
            and isinstance(saved := state.get(key), torch.Tensor)
            and saved.dtype != tensor.dtype
        }

    # Loading may have given a tensor its saved dtype.
    return cast(own) and cast(names.bare(module.state_dict()))


def restore_modes(name: str, names: Names, extra: Mapping[str, Any]) -> None:
    """Train or eval mode, and which parameters are frozen: what only training on needs."""
    if "eval" in extra:
        in_eval = extra["eval"] if extra["eval"] is True else set(extra["eval"])
        for path, layer in names.layers.items():
            if layer.training == (in_eval is True or path in in_eval):
                layer.train(not layer.training)
    for key, parameter in names.parameters.items():
        if key in extra.get("trainable", ()):
            parameter.requires_grad = extra["trainable"][key]
    for path, then in extra.get("replaced", {}).items():
        if path in names.layers and (now := _describe(names.layers[path])) != then:
            warn(
                f"{name}.{path} was replaced in the loop by {then}, and is now {now}. Replace it "
                "before the loop too, once run.step has reached the step that did."
            )
