"""Population-based training, a generation at a time."""

from __future__ import annotations

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

from optuna.distributions import CategoricalDistribution, IntDistribution

from trialstore._checks import check_count
from trialstore._errors import MisuseError
from trialstore._store.record import FINISHED, Status
from trialstore.schedulers.base import Fork, Resume, Retire, Scheduler
from trialstore.schedulers.views import SearchView, TrialView, merit_at

_FACTORS = (0.8, 1.2)


@dataclass(frozen=True)
class PBT(Scheduler):
    """Every `interval` steps, replace the worst quarter of the trials by forks of the best.

    Args:
        interval: The steps in a generation.
        mutate: The names of the parameters that a fork has perturbed. It inherits the others.
            Each is kept within the range that the fork's objective gives it.
    """

    interval: int
    mutate: Sequence[str]

    def __post_init__(self) -> None:
        check_count(self.interval, "interval", 1)
        names = (self.mutate,) if isinstance(self.mutate, str) else self.mutate
        if not isinstance(names, list | tuple | set) or not all(isinstance(n, str) for n in names):
            raise MisuseError(f"mutate must be a list of parameters' names, not {self.mutate!r}.")
        object.__setattr__(self, "mutate", tuple(sorted(names)))

    def rungs(self) -> Iterator[int]:
        """Yield each multiple of `interval`."""
        return count(int(self.interval), int(self.interval))

    def goes_on(self, trial: TrialView, search: SearchView) -> bool:
        """Hold every trial at its rung, so that the whole population is compared there."""
        return False

    def decide(self, search: SearchView) -> Fork | Resume | Retire | None:
        """Replace, resume or retire a trial that waits at the lowest rung."""
        if search.can_start or not search.waiting:
            return None
        rung = min(search.waiting)
        living = (trial for trial in search.trials if Status(trial.status) not in FINISHED)
        if any(trial.passed < rung and trial.waits_at != rung for trial in living):
            return None
        # Forks come before any promotion, while their parents still stand at the rung.
        if fork := self._next_fork(search, rung):
            return fork
        best = search.waiting[rung][0]
        return Retire(best.id, "its value was NaN") if _is_nan(best, rung) else Resume(best.id)

    def _next_fork(self, search: SearchView, rung: int) -> Fork | None:
        """A fork for the first weak trial that still waits at the rung, if any does."""
        merit = partial(merit_at, rung, search.sign)
        ranking = [trial for trial in search.reached[rung] if trial.forked_at < rung]
        quarter = max(1, len(ranking) // 4)
        sound = [trial for trial in search.waiting[rung] if not _is_nan(trial, rung)]
        for position, weak in enumerate(ranking):
            is_weak = position >= len(ranking) - quarter or _is_nan(weak, rung)
            if not is_weak or weak.waits_at != rung:
                continue
            better = [trial for trial in sound[:quarter] if merit(trial) < merit(weak)]
            if better:
                chance = random.Random(f"{search.seed}/{weak.id}/{rung}")
                parent = chance.choice(better)
                return Fork(parent.id, weak.id, self._perturbed(parent, search, chance))
        return None

    def _perturbed(
        self, parent: TrialView, search: SearchView, chance: random.Random
    ) -> dict[str, Any]:
        known = {name for trial in search.trials for name in trial.distributions}
        if unknown := [name for name in self.mutate if name not in known]:
            raise MisuseError(
                f"PBT is to mutate {unknown}, but the trials have only {sorted(known)} to mutate. "
                "Check the names in mutate."
            )
        return {
            name: perturb(parent.params[name], parent.distributions[name], chance)
            for name in self.mutate
            if name in parent.distributions
        }


def _is_nan(trial: TrialView, rung: int) -> bool:
    return math.isnan(trial.rung_values[rung])


def perturb(value: Any, space: Any, chance: random.Random) -> Any:
    """A nearby value within `space`, and a different one if there is any."""
    if isinstance(space, CategoricalDistribution):
        own = space.to_internal_repr(value)
        return chance.choice([c for i, c in enumerate(space.choices) if i != own] or [value])
    for factor in chance.sample(_FACTORS, 2):
        change = (factor - 1) * (abs(value) or space.high - space.low)
        if space.step is not None:
            steps = round(change / space.step) or (1 if change > 0 else -1)
            change = steps * space.step
        changed = min(max(value + change, space.low), space.high)
        if changed != value:
            return int(changed) if isinstance(space, IntDistribution) else float(changed)
    return value
