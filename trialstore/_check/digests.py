"""Reduce a checkpoint to short texts by key path, which two runs can be compared by.

A number stands for itself, so that a difference can be shown. Anything else is a hash, after "#".
"""

from __future__ import annotations

import argparse
import numbers
import pickle
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import xxhash

from trialstore._format import container, encode
from trialstore._format.header import KEY
from trialstore._torch.graph.baseline import label

VARIABLE = "variable/"  # starts the key path of something that the loop keeps by itself
_DEEPEST = 8


def of_checkpoint(state: dict[str, Any]) -> dict[str, str]:
    ours = state[KEY]
    states = {name: own for name, own in state.items() if not name.startswith(KEY)}
    found = of_value({**states, **ours["inner"], "run.state": ours["state"]})
    variables = ours["variables"]
    for name, value in _changes(variables):
        found.update(of_value(_resolved(value, variables.get("made", ())), VARIABLE + name))
    return found


def _changes(variables: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Each variable, attribute or entry that the loop has changed, with what was saved of it."""
    for patch in variables.get("patches", ()):
        for key, value in patch.get("attributes", {}).items():
            yield label((*patch["at"], key)), value
        for key, value in patch.get("entries", ()):
            yield label((*patch["at"], (key,))), value
        if "data" in patch:
            yield label(patch["at"]), patch["data"]
        if "items" in patch:
            stretches = [each for each in patch["items"] if not isinstance(each, tuple)]
            yield label(patch["at"]), [item for stretch in stretches for item in stretch]


def _resolved(value: Any, made: Any, depth: int = _DEEPEST) -> Any:
    """The numbers and tensors in a saved value. Where they lie in the checkpoint is left out."""
    if isinstance(value, list):
        return [_resolved(item, made, depth) for item in value]
    if type(value) is not tuple:
        return value
    if value[0] != "new" or not depth:
        return {}
    entry = made[value[1]]
    if "attributes" in entry:
        return {key: _resolved(own, made, depth - 1) for key, own in entry["attributes"].items()}
    if "value" in entry:
        return entry["value"]
    return _resolved(entry.get("items", entry.get("values", [])), made, depth - 1)


def of_value(value: Any, path: str = "") -> dict[str, str]:
    return dict(_digests(value, path, ()))


def _digests(value: Any, path: str, parents: tuple[int, ...]) -> Iterator[tuple[str, str]]:
    if id(value) in parents:
        return
    is_object = isinstance(value, argparse.Namespace) or (
        hasattr(value, "__dict__") and not isinstance(value, Mapping | torch.Tensor | type)
    )
    items: Any = vars(value) if is_object and not callable(value) else value
    if isinstance(items, list | tuple | deque):
        items = dict(enumerate(items))
    if isinstance(items, Mapping):
        for key, item in items.items():
            yield from _digests(item, f"{path}/{key}" if path else str(key), (*parents, id(value)))
    elif isinstance(value, torch.nn.Module):
        yield from _digests(value.state_dict(), path, parents)
    elif isinstance(value, set | frozenset):
        yield path, hash_of(sorted(map(repr, value)))
    elif value is None or isinstance(value, numbers.Number):
        yield path, repr(value)
    else:
        yield path, hash_of(value)


def hash_of(value: Any) -> str:
    if not encode.is_plain(value):
        try:
            return "#" + xxhash.xxh3_64_hexdigest(pickle.dumps(value))
        except Exception:
            return f"#{type(value).__name__}"
    snapshot = encode.encode(value, allow_pickle=False)
    digest = xxhash.xxh3_64(snapshot.tree.encode())
    for piece in snapshot.pieces:
        checksum = container.checksum_alone(piece)
        digest.update(f"{piece.dtype}{tuple(piece.shape)}{checksum}".encode())
    return f"#{digest.hexdigest()}"
