"""What a search notes in a trial's record, under ``search``.

distributions  each parameter's, as Optuna's JSON
link           the number of the Optuna trial that last ran it
ready          true if it is paused, but is to be taken up
rungs          the steps at which the scheduler has judged it
cleared        the highest rung that it may pass
replaces       for a scheduler's fork, the trial that gave way to it
since          for a scheduler's fork, the rung at which it was made
"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from optuna.distributions import BaseDistribution, distribution_to_json, json_to_distribution

from trialstore._storage.meta import plain_json
from trialstore._store.record import Record

EVERY_RUNG = 2**53


def get(record: Record, key: str, default: Any = None) -> Any:
    return (record.search or {}).get(key, default)


def put(record: Record, **notes: Any) -> None:
    record.search = {**(record.search or {}), **notes}


def is_ready(record: Record) -> bool:
    if record.status == "paused":
        return bool(get(record, "ready"))
    return record.status in ("new", "interrupted")


def distributions(record: Record) -> dict[str, BaseDistribution]:
    return {k: json_to_distribution(v) for k, v in get(record, "distributions", {}).items()}


def unstored(record: Record) -> set[str]:
    """The parameters whose choices JSON refuses or changes, such as classes or tuples."""
    return set(record.params).difference(get(record, "distributions", ()))


def add_params(
    record: Record, params: Mapping[str, Any], spaces: Mapping[str, BaseDistribution]
) -> bool:
    """Note the parameters that the record lacks, and say whether there were any."""
    new, texts = {}, dict(get(record, "distributions", {}))
    for name in [name for name in params if name not in texts]:
        if name not in record.params:
            new[name] = repr(params[name])  # what can't be stored can still be shown
        with suppress(TypeError):
            if json_to_distribution(text := distribution_to_json(spaces[name])) == spaces[name]:
                new[name], texts[name] = plain_json(params[name]), text
    if new:
        record.params = {**record.params, **new}
        put(record, distributions=texts)
    return bool(new)
