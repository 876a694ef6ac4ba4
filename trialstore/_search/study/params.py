"""A trial's parameters and their distributions, from Optuna into its record and back."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from msgspec.structs import replace
from optuna.distributions import BaseDistribution, distribution_to_json, json_to_distribution

from trialstore._search.study.choices import member_of
from trialstore._storage.meta import plain_json
from trialstore._store.record import MEMBERS, TUPLES, Record


def distributions(record: Record) -> dict[str, BaseDistribution]:
    return {k: json_to_distribution(v) for k, v in record.search_state.distributions.items()}


def unstored(record: Record) -> set[str]:
    """The parameters whose choices JSON refuses or changes, such as classes."""
    search = record.search_state
    return set(record.params).difference(search.distributions, search.proposed)


def _marked(text: str, choices: Sequence[Any]) -> str:
    """Say what JSON loses of its choices, under keys that Optuna passes over."""
    marks: dict[str, Any] = {}
    if any(isinstance(c, tuple) for c in choices) and not any(type(c) is list for c in choices):
        marks[TUPLES] = True
    if any(members := [member_of(choice) for choice in choices]):
        marks[MEMBERS] = members
    return json.dumps(json.loads(text) | marks) if marks else text


def mark_choices(record: Record, offered: Mapping[str, Sequence[Any]]) -> None:
    """Parameters that came back from the study after a death have been through JSON."""
    texts = record.search_state.distributions
    if marked := {name: _marked(texts[name], offered[name]) for name in texts if name in offered}:
        record.search = replace(record.search_state, distributions={**texts, **marked})


def add_params(
    record: Record, params: Mapping[str, Any], spaces: Mapping[str, BaseDistribution]
) -> bool:
    """Note the parameters that the record lacks, and say whether there were any."""
    new = {}
    texts = dict(record.search_state.distributions)
    for name in [name for name in params if name not in texts]:
        if name not in record.params:
            new[name] = repr(params[name])  # what can't be stored can still be shown
        with suppress(TypeError):
            if json_to_distribution(text := distribution_to_json(spaces[name])) == spaces[name]:
                # A grid hands out its own value, where the choice is what JSON can hold.
                choices = getattr(spaces[name], "choices", ())
                value = next((each for each in choices if each == params[name]), params[name])
                new[name] = plain_json(value)
                texts[name] = _marked(text, choices)
    if new:
        record.params = {**record.params, **new}
        record.search = replace(record.search_state, distributions=texts)
    return bool(new)
