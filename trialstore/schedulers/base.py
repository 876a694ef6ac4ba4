"""`Scheduler`, and what it may decide. Schedulers do no I/O.

Every decision follows from the trials' records alone, so any worker can make the next one, and
a crash between two of them loses nothing.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from trialstore.schedulers.views import SearchView, TrialView


@dataclass(frozen=True)
class Start:
    """Start a new configuration.

    Attributes:
        params: As for ``study.enqueue_trial``. The study's sampler draws the others.
    """

    params: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Resume:
    """Let a waiting trial past its rung.

    Attributes:
        trial: Its id.
        to_end: Whether it passes every later rung too.
    """

    trial: str
    to_end: bool = False


@dataclass(frozen=True)
class Fork:
    """Prune one waiting trial, and go on in its place from the checkpoint of another.

    Attributes:
        parent: The id of the trial to go on from.
        replaces: The id of the trial to prune.
        params: Those in which the fork differs from its parent.
    """

    parent: str
    replaces: str
    params: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Retire:
    """Prune a waiting trial.

    Attributes:
        trial: Its id.
        reason: Becomes its `Trial.reason`.
    """

    trial: str
    reason: str = "the scheduler retired it"


Decision = Start | Resume | Fork | Retire


class Scheduler(ABC):
    """Chooses what a search trains next. A subclass has `rungs` and `decide`.

    Each worker has its own copy, and a decision is dropped if another worker overtakes it. So go
    by the view alone, and remember nothing between calls. No lock is held during a call.
    """

    @abstractmethod
    def rungs(self) -> Iterable[int]:
        """The steps at which a trial waits for a decision, in rising order. They need not end."""

    @abstractmethod
    def decide(self, search: SearchView) -> Start | Resume | Fork | Retire | None:
        """What a free worker does next.

        Returns:
            A decision, or None to leave the waiting trials as they are. The worker then starts a
            configuration of the sampler's if it can. If not, it waits for the running trials, and
            without any the search ends.
        """

    def goes_on(self, trial: TrialView, search: SearchView) -> bool | None:
        """Whether a trial that has just reached its rung passes it without a pause.

        Returns:
            By default None, which asks `decide`: the trial goes on if that would resume it.
        """
        return None

    def prospects(self, search: SearchView) -> Sequence[str]:
        """The ids of the waiting trials, the likeliest to be resumed first.

        `max_bytes` evicts from the other end. By default, they go by their place at their rung.
        """
        order = []
        for rung, waiting in search.waiting.items():
            for trial in waiting:
                share = (search.place(trial, rung) + 0.5) / len(search.reached[rung])
                order.append((math.isnan(trial.rung_values[rung]), share, -rung, trial.id))
        return [trial for *_, trial in sorted(order)]
