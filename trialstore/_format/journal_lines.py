"""Check the lines of an embedded study before Optuna replays them. It needs no Optuna itself."""

import re
from datetime import datetime
from typing import Any

from trialstore._checks import is_name
from trialstore._format.records import distributions
from trialstore._format.schema import (
    Fields,
    Schema,
    count,
    dict_of,
    list_of,
    mapping,
    nullable,
    number,
    shallow,
    text,
)

# Optuna's codes for operations, and for the states of trials.
CREATE_STUDY = 0
CREATE_TRIAL = 4
SET_PARAM = 5
SET_STATE = 6
SET_USER_ATTR = 8
SET_SYSTEM_ATTR = 9
SET_INTERMEDIATE_VALUE = 7
RUNNING, COMPLETE, PRUNED, FAIL, WAITING = range(5)
ATTEMPT_ATTR = "trialstore_link"  # the user attribute that ties an Optuna trial to its folder


def is_report(line: dict[str, Any]) -> bool:
    return line.get("op_code") == SET_INTERMEDIATE_VALUE


def _trial_id(value: Any) -> bool:
    return text(value) and is_name(value)


def _moment(value: Any) -> bool:
    try:
        return 1 < datetime.fromisoformat(value).year < 9999
    except (TypeError, ValueError):
        return False


def _state(value: Any) -> bool:
    return count(value) and value <= WAITING


def _link(value: Any) -> bool:
    return _LINK(value) and ("number" in value) == ("worker" in value)


def _one(attributes: Fields) -> Schema:
    return lambda value: attributes(value) and len(value) == 1


_LINK = Fields({"experiment": text, "trial": _trial_id, "worker?": _trial_id, "number?": count})
_USER = Fields({f"{ATTEMPT_ATTR}?": _link})
_SYSTEM = Fields({"fixed_params?": mapping, "search_space?": mapping, "grid_id?": count})
_VALUES = nullable(list_of(number))
_SHAPES: list[dict[str, Schema]] = [
    {"study_name": text, "directions": list_of(lambda each: count(each) and 0 < each < 3)},
    {"study_id": count},
    {"study_id": count, "user_attr": _one(Fields({}))},
    {"study_id": count, "system_attr": _one(Fields({}))},
    {
        "study_id": count,
        "datetime_start": nullable(_moment),
        "datetime_complete?": _moment,
        "state?": _state,
        "value?": nullable(number),
        "values?": _VALUES,
        "distributions?": dict_of(text),
        "params?": dict_of(number),
        "user_attrs?": _USER,
        "system_attrs?": _SYSTEM,
        "intermediate_values?": dict_of(number, re.compile("[0-9]{1,15}").fullmatch),
    },
    {
        "trial_id": count,
        "param_name": text,
        "param_value_internal": number,
        "distribution": text,
    },
    {"trial_id": count, "state": _state, "values": _VALUES},
    {"trial_id": count, "step": count, "intermediate_value": number},
    {"trial_id": count, "user_attr": _one(_USER)},
    {"trial_id": count, "system_attr": _one(_SYSTEM)},
    {},
]
_OPERATIONS = {code: Fields({"worker_id": text, **shape}) for code, shape in enumerate(_SHAPES)}


def _check_param(space: str, internal: float) -> None:
    if (choices := distributions.choices_of(space)) is not None:
        fits = internal in range(len(choices))
    else:
        fits = distributions.can_take(space, internal)
    if not fits:
        raise ValueError("a parameter does not fit its distribution")


def completions(lines: list[dict[str, Any]]) -> list[tuple[int, int, str, list[float]]]:
    """Of each line that completes a trial of ours: its index, Optuna's id, our id, the values."""
    ours: list[str | None] = []
    found = []
    for at, line in enumerate(lines):
        code = line["op_code"]
        number = line.get("trial_id", -1)
        if code == CREATE_TRIAL:
            number = len(ours)
            ours.append(None)
        if code in (CREATE_TRIAL, SET_USER_ATTR):
            attributes = line.get("user_attrs" if code == CREATE_TRIAL else "user_attr", {})
            ours[number] = attributes.get(ATTEMPT_ATTR, {"trial": ours[number]})["trial"]
        is_complete = code in (CREATE_TRIAL, SET_STATE) and line.get("state") == COMPLETE
        if is_complete and (trial := ours[number]) is not None:
            found.append((at, number, trial, line.get("values") or [line["value"]]))
    return found


class LineChecker:
    """Takes one journal's lines in their order."""

    def __init__(self) -> None:
        self._objectives = self._trials = 0

    def check(self, line: dict[str, Any]) -> None:
        """Raises ValueError."""
        code: Any = line.get("op_code")
        if not count(code) or code not in _OPERATIONS or not shallow(line):
            raise ValueError("it is no operation of Optuna's")
        _OPERATIONS[code].check(line)
        if code == CREATE_STUDY and not self._objectives:
            self._objectives = len(line["directions"])
        if not self._objectives:
            raise ValueError("it comes before the study is made")
        if SET_PARAM <= code <= SET_SYSTEM_ATTR and line["trial_id"] >= self._trials:
            raise ValueError("it comes before its trial is made")
        if code == CREATE_TRIAL:
            self._check_new_trial(line)
            self._trials += 1
        elif code == SET_PARAM:
            _check_param(line["distribution"], line["param_value_internal"])
        elif code == SET_STATE:
            self._check_values(line["state"], line["values"])
            moment = "datetime_start" if line["state"] == RUNNING else "datetime_complete"
            if line["state"] != WAITING and not _moment(line.get(moment)):
                raise ValueError(f"its {moment!r} is malformed")

    def _check_new_trial(self, line: dict[str, Any]) -> None:
        params = line.get("params", {})
        spaces = line.get("distributions", {})
        value = line.get("value")
        values = line.get("values")
        if params.keys() != spaces.keys() or None not in (value, values):
            raise ValueError("its fields contradict each other")
        for name, internal in params.items():
            _check_param(spaces[name], internal)
        self._check_values(line.get("state", RUNNING), values if value is None else [value])

    def _check_values(self, state: int, values: list[float] | None) -> None:
        if (state == COMPLETE or values is not None) and len(values or ()) != self._objectives:
            raise ValueError("it does not have a value for each objective")
