"""The shapes of a record, of a checkpoint's `info` and of a history segment.

A checksum shows only that a file is as its writer left it, and a record edited by hand has none.
"""

import json
import math
import re
from functools import lru_cache
from typing import Any

from trialstore._checks import is_name
from trialstore._format.schema import (
    Fields,
    count,
    dict_of,
    finite,
    flag,
    list_of,
    mapping,
    nullable,
    number,
    of_type,
    shallow,
    text,
)

_MOST_VALUES = 10_000  # that an objective returns
_SPACES = {
    "FloatDistribution": Fields({"low": number, "high": number, "step": nullable(finite)}),
    "IntDistribution": Fields({"low": finite, "high": finite, "step": finite}),
    "CategoricalDistribution": Fields({"choices": of_type(list)}),
}


@lru_cache(maxsize=256)
def _space(stored: str) -> tuple[str, dict[str, Any]] | None:
    """The name and attributes of a distribution in Optuna's JSON, if Optuna would take them."""
    try:
        fields = json.loads(stored)
        name = fields["name"]
        space = fields["attributes"]
        _SPACES[name].check(space)
    except (ValueError, LookupError, TypeError, RecursionError):
        return None
    if name == "CategoricalDistribution":
        return (name, space) if space["choices"] and shallow(space) else None
    is_int = name == "IntDistribution"
    low = space["low"]
    step = space["step"]
    is_sound = (
        "log" in space
        and low <= space["high"]
        and (step is None or (step >= 1 if is_int else step > 0 and finite(space["high"] - low)))
        and (not space["log"] or (low >= 1 and step == 1 if is_int else low > 0 and step is None))
    )
    return (name, space) if is_sound else None


def distribution(value: Any) -> bool:
    return text(value) and _space(value) is not None


def choices_of(stored: str) -> list[Any] | None:
    space = _space(stored)
    return None if space is None else space[1].get("choices")


def can_take(stored: str, value: Any) -> bool:
    """Whether Optuna would. A queued number may lie outside its range, or be written as text."""
    if (found := _space(stored)) is None:
        return False
    name, space = found
    if name == "CategoricalDistribution":
        return value in space["choices"] or (type(value) is float and math.isnan(value))
    try:
        value = float(value)
    except (TypeError, ValueError, OverflowError):
        return False
    is_number = math.isfinite(value) or (name == "FloatDistribution" and math.isinf(value))
    return is_number and (value > 0 or not space["log"])


def is_of_its_kind(stored: str, value: Any) -> bool:
    """As `can_take`, and the objective would get that very value."""
    if (found := _space(stored)) is None or not can_take(stored, value):
        return False
    name = found[0]
    if name == "CategoricalDistribution":
        return True
    return number(value) and (name == "FloatDistribution" or value == int(value))


def trial_id(value: Any) -> bool:
    return text(value) and is_name(value)


def reported(value: Any) -> bool:
    return type(value) is float or number(value) or value in ("nan", "inf", "-inf")


def unix_time(value: Any) -> bool:
    return number(value) and 0 <= value < 2**33


def params(value: Any) -> bool:
    return mapping(value) and shallow(value)


def _parent(value: Any) -> bool:
    return type(value) is list and len(value) == 2 and trial_id(value[0]) and count(value[1])


step_key = re.compile("[0-9]{1,15}").fullmatch
_PROGRESS = {
    "step": count,
    "history": dict_of(reported, step_key),
    "metrics": dict_of(dict_of(reported), step_key),
}
_SEARCH = Fields(
    {
        "distributions?": dict_of(distribution),
        "link?": nullable(count),
        "ready?": nullable(flag),
        "rungs?": nullable(list_of(count)),
        "replaces?": nullable(trial_id),
        "place?": nullable(trial_id),
        "proposed?": params,
        **dict.fromkeys(("cleared?", "since?", "allowed?", "extended?"), count),
    }
)
_TRIAL = {
    **_PROGRESS,
    "params": params,
    "parent": nullable(_parent),
    "search": nullable(_SEARCH),
    "last_step?": nullable(lambda n: type(n) is int and n >= 0),
}
_RECORD = Fields(
    {
        **_TRIAL,
        "status": text,
        **dict.fromkeys(("cause?", "reason", "traceback", "owner", "supervisor"), nullable(text)),
        **dict.fromkeys(("concluded", "deaths", "died_at", "cut_short?"), count),
        "result": nullable(lambda each: list_of(reported)(each) and 0 < len(each) <= _MOST_VALUES),
        "created": unix_time,
        "saved": dict_of(unix_time, step_key),
    }
)
_INFO = Fields(
    {
        **_TRIAL,
        "trial": trial_id,
        "folded?": count,
        "ended": lambda status: status in (None, "complete", "pruned"),
        "built": lambda built: dict_of(mapping)(built) and shallow(built),
        "cpu": list_of(text),
    }
)
_NOTE = Fields({"params": params, "search": _SEARCH})
SEGMENT = Fields({**_PROGRESS, "after": count})


def _check_trial(fields: dict[str, Any], shape: Fields) -> None:
    shape.check(fields)
    for name, space in (fields["search"] or {}).get("distributions", {}).items():
        if name not in fields["params"] or not can_take(space, fields["params"][name]):
            raise ValueError(f"its parameter {name!r} does not fit its distribution")


def check_record(fields: dict[str, Any]) -> None:
    _check_trial(fields, _RECORD)


def are_params(fields: dict[str, Any]) -> bool:
    """Whether it is a sound note of a running trial's parameters."""
    try:
        _check_trial(fields, _NOTE)
    except ValueError:
        return False
    return True


def check_info(info: dict[str, Any]) -> None:
    _check_trial(info, _INFO)
    if info.get("folded", 0) > info["step"]:
        raise ValueError("its history goes past its step")
