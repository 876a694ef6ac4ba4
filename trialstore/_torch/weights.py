"""Warm starts: load the weights that fit, and say what did not."""

from collections import OrderedDict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from trialstore._errors import MisuseError, RestoreError
from trialstore._torch.wrappers import Names, uncompiled


@dataclass(frozen=True)
class LoadReport:
    """Keys that the module has and the weights lack, the reverse, and those whose shapes differ."""

    missing: list[str]
    unexpected: list[str]
    mismatched: list[str]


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
    strip, add = uncompiled(strip_prefix or ""), uncompiled(add_prefix or "")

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
    report = LoadReport(
        missing=[key for key in wanted if key not in given and not key.startswith(skip)],
        unexpected=[key for key in given if key not in wanted] + displaced,
        mismatched=[key for key in given if key in wanted and not _fits(given[key], wanted[key])],
    )
    if strict and (report.missing or report.unexpected or report.mismatched):
        raise RestoreError(_explain(report, given, wanted))

    # The module's own values stand in for the rest: some layers can't load with keys missing.
    fitting = (given.keys() & wanted.keys()) - set(report.mismatched)
    merged = OrderedDict((k, v) for k, v in wanted.items() if not nn.parameter.is_lazy(v))
    merged.update((key, value) for key, value in given.items() if key in fitting)
    versions = getattr(state_dict, "_metadata", {})
    vars(merged)["_metadata"] = {
        **getattr(wanted, "_metadata", {}),
        **{rename(path and f"{path}.")[:-1]: entry for path, entry in versions.items()},
    }
    module.load_state_dict(names.live(merged), strict=False)
    return report


def _fits(given: Any, own: Any) -> bool:
    if not isinstance(own, torch.Tensor):
        return True
    if not isinstance(given, torch.Tensor) or given.is_meta:
        return False
    return nn.parameter.is_lazy(own) or (given.shape, given.layout) == (own.shape, own.layout)


def _explain(report: LoadReport, given: Mapping[str, Any], wanted: Mapping[str, Any]) -> str:
    def shape(value: Any) -> str:
        return str(tuple(value.shape)) if isinstance(value, torch.Tensor) else type(value).__name__

    shapes = [f"{k} is {shape(given[k])}, not {shape(wanted[k])}" for k in report.mismatched]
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
