"""A search's results as rows, one for each trial, and their order."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from datetime import datetime, timezone
from typing import Any

from trialstore._checks import natural
from trialstore._errors import MisuseError
from trialstore._format.records import Provenance
from trialstore._store.ranking import Ranking
from trialstore._store.record import Record

Row = dict[str, Any]

_FIRST = ("id", "status", "step", "value", "best_step", "best_value", "parent", "created", "reason")
_GROUPS = ("values_", "params_", "metrics_", "constraints_")
# The columns of what last ran a trial, and the field that each shows.
_RAN = {
    "git_commit": "commit",
    "git_changed": "has_changes",
    "objective_checksum": "objective",
    "python_version": "python",
    "torch_version": "torch",
}


def row(trial: str, record: Record, sign: int) -> Row:
    """One trial's row. A metric is the last that was reported under its name."""
    progress = record.progress
    value = record.value
    ran = record.runs[-1] if record.runs else Provenance()
    best = next(iter(progress.ranked(progress.history, sign)), None)
    values = value if isinstance(value, tuple) else ()
    created = datetime.fromtimestamp(record.created, timezone.utc) if record.created else None
    return {
        "id": trial,
        "status": record.status.value,
        "step": progress.step,
        "value": values[0] if values else value,
        "best_step": best,
        "best_value": None if best is None else progress.history[best],
        "parent": record.parent and record.parent[0],
        "created": created,
        "reason": record.reason,
        **{f"values_{index}": each for index, each in enumerate(values)},
        **{f"params_{name}": each for name, each in record.typed_params().items()},
        **{f"metrics_{k}": v for each in progress.metrics.values() for k, v in each.items()},
        **{f"constraints_{name}": each for name, each in record.constraints.items()},
        "feasible": record.is_feasible,
        **ran_columns(ran),
    }


def ran_columns(ran: Provenance) -> Row:
    """What ran a trial, under the names that users see."""
    return {column: getattr(ran, field) for column, field in _RAN.items()}


def columns(rows: Sequence[Row]) -> list[str]:
    """The columns that a table of these rows has, in order."""
    names = sorted({name for each in rows for name in each}, key=natural)
    grouped = [name for group in _GROUPS for name in names if name.startswith(group)]
    has_constraints = any(name.startswith("constraints_") for name in grouped)
    return [*_FIRST, *grouped, *(["feasible"] if has_constraints else []), *_RAN]


def column_named(key: str, known: Sequence[str]) -> str:
    """The column that `key` means. A bare name will do, in any case, where it is unambiguous."""
    if key in known:
        return key
    meant = [f"{group}{key.strip()}" for group in ("", *_GROUPS)]
    found = [name for name in known if name in meant] or [
        name for name in known if name.casefold() in map(str.casefold, meant)
    ]
    if len(found) != 1:
        advice = f"it may mean {' or '.join(found)}" if found else f"use one of {', '.join(known)}"
        raise MisuseError(f"Cannot sort by {key!r}: {advice}.")
    return found[0]


def is_missing(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def ordered(rows: Sequence[Row], column: str, descending: bool) -> list[Row]:
    """Sort by a column. Equals stay in their order, and rows without a value come last."""

    def key(each: Mapping[str, Any]) -> tuple[bool, Any]:
        value = each[column]
        is_number = isinstance(value, int | float | datetime)
        return not is_number, value if is_number else natural(str(value))

    valued = [each for each in rows if not is_missing(each.get(column))]
    rest = [each for each in rows if is_missing(each.get(column))]
    return sorted(valued, key=key, reverse=descending) + rest


def best_first(
    rows: Sequence[Row], records: Mapping[str, Record], column: str, directions: Sequence[str]
) -> list[Row]:
    """Sort by a column of values: feasible trials first, and rows without a value last."""
    ranking = Ranking(records.values(), directions)
    objective = int(column.removeprefix("values_")) if column.startswith("values_") else 0
    is_higher_better = dict(enumerate(directions)).get(objective) == "maximize"

    def key(each: Row) -> tuple[bool, int]:
        return is_missing(each.get(column)), ranking.tier(records[each["id"]])

    return sorted(ordered(rows, column, descending=is_higher_better), key=key)
