"""Name a module's weights as if DataParallel, DDP and torch.compile had never wrapped it.

Prefixes are found by walking the module, never by looking at keys, so a layer that is really
named ``module`` keeps its name.
"""

import operator
import re
from collections import OrderedDict
from collections.abc import Mapping
from functools import cached_property
from itertools import chain
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader


def _wrapped(module: nn.Module) -> str | None:
    """The name of the child, if `module` is only a wrapper."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return "module"
    # By name, because torch.compile's class is private and slow to import.
    return "_orig_mod" if "_orig_mod" in children(module) else None


def uncompiled(key: str) -> str:
    return re.sub(r"(?<![^.])_orig_mod\.", "", key)


def unwrapped(module: nn.Module) -> nn.Module:
    while (inner := _wrapped(module)) is not None:
        module = getattr(module, inner)
    return module


def base_loader(loader: Any) -> Any:
    """The loader inside one that accelerate has prepared, or else `loader`."""
    return vars(loader).get("base_dataloader", loader)


def iterator_of(loader: Any) -> Any:
    """The iterator that a ``StatefulDataLoader`` last made, or None."""
    return vars(base_loader(loader)).get("_iterator") if isinstance(loader, DataLoader) else None


# torch's public iterators skip second names and None, and take ten times as long.
def children(layer: nn.Module) -> Mapping[str, nn.Module | None]:
    return layer._modules


def parameters(layer: nn.Module) -> Mapping[str, nn.Parameter | None]:
    return layer._parameters


def buffers(layer: nn.Module) -> Mapping[str, torch.Tensor | None]:
    return layer._buffers


def unsaved_buffers(layer: nn.Module) -> dict[str, torch.Tensor | None]:
    return {k: v for k, v in buffers(layer).items() if k in layer._non_persistent_buffers_set}


def is_saved_buffer(layer: nn.Module, name: str) -> bool:
    return name in buffers(layer) and name not in layer._non_persistent_buffers_set


def has_own_saving(layer: nn.Module) -> bool:
    """Whether its state dict may leave out some of its tensors."""
    kind = type(layer)
    is_overridden = (
        kind.state_dict is not nn.Module.state_dict
        or kind._save_to_state_dict is not nn.Module._save_to_state_dict
    )
    return is_overridden or "state_dict" in vars(layer) or bool(layer._state_dict_hooks)


def has_own_loading(layer: nn.Module) -> bool:
    """Whether it may take other keys than those that it saves."""
    is_overridden = type(layer)._load_from_state_dict is not nn.Module._load_from_state_dict
    hooks = layer._load_state_dict_pre_hooks or layer._load_state_dict_post_hooks
    return is_overridden or bool(hooks)


def runs_code_on_load(layer: nn.Module) -> bool:
    """Whether its loading may reach past its own tensors. That of torch's norms doesn't."""
    load = getattr(layer._load_from_state_dict, "__func__", None)
    return (
        load not in (nn.Module._load_from_state_dict, nn.BatchNorm1d._load_from_state_dict)
        or bool(layer._load_state_dict_pre_hooks or layer._load_state_dict_post_hooks)
        or type(layer).set_extra_state is not nn.Module.set_extra_state
    )


def _walk(module: nn.Module, live: str, bare: str, found: list[tuple[str, str, nn.Module]]) -> None:
    """Each layer's prefixes. A wrapper comes just before what it wraps, with the same bare one."""
    found.append((live, bare, module))
    if (inner := _wrapped(module)) is not None:
        _walk(getattr(module, inner), f"{live}{inner}.", bare, found)
        return
    for name, child in children(module).items():
        if child is not None:
            _walk(child, f"{live}{name}.", f"{bare}{name}.", found)


class Names:
    """Translates between a module's own keys and the bare ones that are stored."""

    def __init__(self, module: nn.Module) -> None:
        found: list[tuple[str, str, nn.Module]] = []
        _walk(module, "", "", found)
        self.layers = {bare[:-1]: layer for _, bare, layer in found}
        self._to_bare = {live: bare for live, bare, _ in found if live != bare}
        self._to_live = {bare: live for live, bare in self._to_bare.items()}
        self._from_uncompiled = {uncompiled(live): bare for live, bare in self._to_bare.items()}
        self._all = [layer for _, _, layer in found]
        self._first_parts = self._parts()

    def _parts(self) -> list[Any]:
        held = [*map(children, self._all), *map(parameters, self._all)]
        return [*chain.from_iterable(chain.from_iterable(each.items()) for each in held if each)]

    def is_current(self) -> bool:
        """Whether the module still has these layers and parameters. Quicker than a new walk."""
        now = self._parts()
        return len(now) == len(self._first_parts) and all(map(operator.is_, now, self._first_parts))

    @cached_property
    def parameters(self) -> dict[str, nn.Parameter]:
        """By bare key, a tied one under each of its keys."""
        return {
            f"{path}.{name}" if path else name: parameter
            for path, layer in self.layers.items()
            for name, parameter in parameters(layer).items()
            if parameter is not None
        }

    def bare_key(self, key: str) -> str:
        """Of a key that has been through `uncompiled`."""
        return _translate(key, self._from_uncompiled)

    def bare(self, state: Mapping[str, Any]) -> Mapping[str, Any]:
        return _rename(state, self._to_bare)

    def live(self, state: Mapping[str, Any]) -> Mapping[str, Any]:
        return _rename(state, self._to_live)


def _translate(key: str, prefixes: dict[str, str]) -> str:
    end = len(key)
    while prefixes and end >= 0:
        end = key.rfind(".", 0, end)
        if (prefix := key[: end + 1]) in prefixes:
            return prefixes[prefix] + key[end + 1 :]
    return key


def _rename(state: Mapping[str, Any], prefixes: dict[str, str]) -> Mapping[str, Any]:
    if not prefixes:
        return state
    renamed = OrderedDict((_translate(key, prefixes), value) for key, value in state.items())
    if (metadata := getattr(state, "_metadata", None)) is not None:
        # A wrapper's entry comes before that of the layer inside it, which overwrites it.
        paths = ((_translate(path and f"{path}.", prefixes), path) for path in metadata)
        vars(renamed)["_metadata"] = OrderedDict((new[:-1], metadata[old]) for new, old in paths)
    return renamed
