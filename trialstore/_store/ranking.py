"""Compare trials. Searches and collection must agree on these rules."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from trialstore._store.record import RESUMABLE, Status


def score(value: float | None, sign: int) -> float:
    """Lower is better. No value is worst, and so is NaN."""
    return math.inf if value is None or math.isnan(value) else sign * value


class Standing(NamedTuple):
    trial: str
    status: Status
    step: int
    value: float | None


def finalist(trials: Iterable[Standing], sign: int) -> str | None:
    """The trial that a search trains to its end if none is complete, so that it has a best.

    It is the best of those that have come furthest and can go on.
    """
    hopeful = []
    for trial, status, step, value in trials:
        if status is Status.COMPLETE:
            return None
        if status in RESUMABLE and step and not (value is not None and math.isnan(value)):
            hopeful.append((value is None, -step, score(value, sign), len(trial), trial))
    return min(hopeful)[-1] if hopeful else None
