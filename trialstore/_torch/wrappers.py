"""Name a module's weights as if DataParallel, DDP and torch.compile had never wrapped it.

Prefixes are found by walking the module, never by looking at keys, so a layer that is really
named ``module`` keeps its name.
"""

import re
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn


def _wrapped(module: nn.Module) -> str | None:
    """The name of the child, if `module` is only a wrapper."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return "module"
    # By name, because torch.compile's class is private and slow to import.
    return "_orig_mod" if "_orig_mod" in module._modules else None


def uncompiled(key: str) -> str:
    return re.sub(r"(?<![^.])_orig_mod\.", "", key)


def _walk(module: nn.Module, live: str, bare: str) -> Iterator[tuple[str, str, nn.Module]]:
    """Each layer's prefixes. A wrapper comes just before what it wraps, with the same bare one."""
    yield live, bare, module
    if (inner := _wrapped(module)) is not None:
        yield from _walk(getattr(module, inner), f"{live}{inner}.", bare)
        return
    # Not named_children, which skips a layer's second name.
    for name, child in module._modules.items():
        if child is not None:
            yield from _walk(child, f"{live}{name}.", f"{bare}{name}.")


class Names:
    """Translates between a module's own keys and the bare ones that are stored."""

    def __init__(self, module: nn.Module) -> None:
        found = list(_walk(module, "", ""))
        self.layers = {bare[:-1]: layer for _, bare, layer in found}
        self._to_bare = {live: bare for live, bare, _ in found if live != bare}
        self._to_live = {bare: live for live, bare in self._to_bare.items()}
        self._from_uncompiled = {uncompiled(live): bare for live, bare in self._to_bare.items()}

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
