"""Warm starts: load the weights that fit, and say what did not."""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from trialstore._errors import MisuseError, RestoreError
from trialstore._torch.base import naming, sharding
from trialstore._torch.base.naming import Names, uncompiled


@dataclass(frozen=True)
class LoadReport:
    """Keys that the module has and the weights lack, the reverse, and those whose shapes differ."""

    missing: list[str]
    unexpected: list[str]
    mismatched: list[str]


_ALL_FIT = LoadReport([], [], [])


def load_weights(
    module: nn.Module,
    state_dict: Mapping[str, Any],
    *,
    strict: bool = True,
    exclude: str | Iterable[str] = (),
    strip_prefix: str | None = None,
    add_prefix: str | None = None,
) -> LoadReport:
    """Copy `state_dict` into `module`. A strict failure changes nothing.

    Keys lose `strip_prefix`, then gain `add_prefix`. Those that then start with a prefix in
    `exclude` are neither loaded nor reported.
    """
    if not isinstance(module, nn.Module) or not isinstance(state_dict, Mapping):
        raise MisuseError(
            "load_weights takes a torch.nn.Module and then a state dict, not "
            f"{type(module).__name__} and {type(state_dict).__name__}."
        )
    names = Names(module)
    own = module.state_dict()
    wanted = names.bare(own)
    skip = (exclude,) if isinstance(exclude, str) else tuple(exclude)
    strip = uncompiled(strip_prefix or "")
    add = uncompiled(add_prefix or "")

    def as_bare(key: str) -> str:
        return add + uncompiled(key).removeprefix(strip)

    def as_wrapped(key: str) -> str:
        return names.bare_key(as_bare(key))

    # The weights may come from a module that is wrapped as this one is.
    rename = max(as_bare, as_wrapped, key=lambda f: sum(f(str(k)) in wanted for k in state_dict))

    given: OrderedDict[str, Any] = OrderedDict()
    displaced: list[str] = []
    # A key that has the prefix wins over one that is already named as it will be.
    for key in sorted(state_dict, key=lambda key: not uncompiled(str(key)).startswith(strip)):
        if (new := rename(str(key))) in given:
            displaced.append(str(key))
        elif not new.startswith(skip):
            given[new] = state_dict[key]
    layouts = sharding.Layouts()
    given.update({k: sharding.as_live(v, wanted.get(k), layouts) for k, v in given.items()})
    versions = getattr(state_dict, "_metadata", {}).items()
    versions = {rename(path and f"{path}.")[:-1]: entry for path, entry in versions}
    twins = _twins(names.bare(module.state_dict(keep_vars=True)))

    def summarize(missing: list[str], unexpected: list[str], mismatched: list[str]) -> LoadReport:
        def is_lost(key: str) -> bool:
            return key in missing or key in mismatched or key.startswith(skip)

        return LoadReport(
            [k for k in missing if not k.startswith(skip) and all(map(is_lost, twins.get(k, ())))],
            [key for key in unexpected if not key.startswith(skip)] + displaced,
            mismatched,
        )

    report = summarize(
        [key for key in wanted if key not in given],
        [key for key in given if key not in wanted],
        [key for key in given if key in wanted and not _fits(given[key], wanted[key])],
    )
    if report != _ALL_FIT and _adapts_weights(names):
        # Only the module knows which other keys it takes, and it tells only by loading them.
        undo = _undoing(module) if strict else lambda: None
        vars(given)["_metadata"] = versions
        try:
            adapted = summarize(*_load_through_hooks(module, names, given, skip))
        except Exception:  # some layers can't load with keys missing
            undo()
        else:
            if not strict or adapted == _ALL_FIT:
                return adapted
            undo()
            report = adapted
    if strict and report != _ALL_FIT:
        raise RestoreError(_explain(report, given, wanted))

    # The module's own values stand in for the rest.
    fitting = (given.keys() & wanted.keys()) - set(report.mismatched)
    merged = OrderedDict((k, v) for k, v in wanted.items() if not is_lazy(v))
    merged.update((k, v) for k, v in given.items() if k in fitting and not is_lazy(v))
    vars(merged)["_metadata"] = {**getattr(wanted, "_metadata", {}), **versions}
    module.load_state_dict(names.live(merged), strict=False)
    return report


def _twins(own: Mapping[str, Any]) -> dict[str, list[str]]:
    """For each key, all the keys of its tensor."""
    keys = defaultdict(list)
    for key, value in own.items():
        keys[id(value) if isinstance(value, torch.Tensor) else key].append(key)
    return {key: tied for tied in keys.values() for key in tied}


def _adapts_weights(names: Names) -> bool:
    return any(map(naming.has_own_loading, names.layers.values()))


def _undoing(module: nn.Module) -> Callable[[], None]:
    own = module.state_dict(keep_vars=True)
    lazy = {key: (type(value), value) for key, value in own.items() if is_lazy(value)}
    before = OrderedDict(
        (key, value.detach().to("cpu", copy=True) if isinstance(value, torch.Tensor) else value)
        for key, value in own.items()
        if key not in lazy and not getattr(value, "is_meta", False)
    )
    vars(before).update(getattr(own, "__dict__", {}))

    def undo() -> None:
        module.load_state_dict(before, strict=False)
        for kind, tensor in lazy.values():
            tensor.data = tensor.data.new_empty(0)
            tensor.__class__ = kind

    return undo


def _load_through_hooks(
    module: nn.Module, names: Names, given: Mapping[str, Any], skip: tuple[str, ...]
) -> tuple[list[str], list[str], list[str]]:
    """Load as torch does. Returns the keys that are missing, unexpected and mismatched."""
    mismatched: list[str] = []

    def bare(keys: list[str]) -> list[str]:
        return list(names.bare(dict.fromkeys(keys)))

    def keep_what_fits(layer: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
        for name, own in {**naming.parameters(layer), **naming.buffers(layer)}.items():
            if own is not None and (key := prefix + name) in state:
                is_skipped = bare([key])[0].startswith(skip)
                if is_skipped or not _fits(state[key], own):
                    mismatched.extend([] if is_skipped else [key])
                    state[key] = own

    with ExitStack() as hooks:
        for layer in module.modules():
            # Last, so it sees the keys as the layer's own hooks have left them.
            hooks.enter_context(layer.register_load_state_dict_pre_hook(keep_what_fits))  # type: ignore[no-untyped-call]
        missing, unexpected = module.load_state_dict(names.live(given), strict=False)
    return bare(missing), bare(unexpected), bare(mismatched)


def _fits(given: Any, own: Any) -> bool:
    if not isinstance(own, torch.Tensor):
        return True
    if not isinstance(given, torch.Tensor) or given.is_meta:
        return False
    if is_lazy(own) or is_lazy(given):
        return is_lazy(own)
    # torch takes a vector of one for a scalar, as its early versions saved them.
    shapes = (own.shape, (1,)) if own.dim() == 0 else (own.shape,)
    return given.shape in shapes and given.layout == own.layout


def _explain(report: LoadReport, given: Mapping[str, Any], wanted: Mapping[str, Any]) -> str:
    def shape(value: Any) -> str:
        has_shape = isinstance(value, torch.Tensor) and not is_lazy(value)
        return str(tuple(value.shape)) if has_shape else type(value).__name__

    shapes = [
        f"{key} is {shape(given[key])}, not {shape(wanted.get(key))}" if key in given else key
        for key in report.mismatched
    ]
    lists = {"Missing": report.missing, "Unexpected": report.unexpected, "Mismatched": shapes}
    text = "The weights don't fit the module, which is unchanged."
    for title, keys in lists.items():
        more = f" and {len(keys) - 5} more" if len(keys) > 5 else ""
        text += f" {title}: {'; '.join(keys[:5])}{more}." if keys else ""
    for key in report.unexpected:
        if isinstance(given.get(key), Mapping) and given[key].keys() & wanted.keys():
            return f"{text} Try state_dict[{key!r}]."
    for key in report.unexpected[:1]:
        for other in report.missing:
            if key.endswith(f".{other}"):
                return f"{text} Try strip_prefix={key.removesuffix(other)!r}."
            if other.endswith(f".{key}"):
                return f"{text} Try add_prefix={other.removesuffix(key)!r}."
    return f"{text} Pass strict=False to load what fits."
