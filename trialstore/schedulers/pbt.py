"""Population-based training, a generation at a time."""

from __future__ import annotations

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from optuna.distributions import CategoricalDistribution, IntDistribution, json_to_distribution

from trialstore._checks import check_count
from trialstore._errors import MisuseError
from trialstore._store.record import FINISHED, Status
from trialstore.schedulers.base import (
    Action,
    Fork,
    Plan,
    Promote,
    Rank,
    Retire,
    Scheduler,
    TrialView,
)

_FACTORS = (0.8, 1.2)


@dataclass(frozen=True)
class PBT(Scheduler):
    """Every `interval` steps, replace the worst quarter of the trials by forks of the best.

    Args:
        interval: The steps in a generation.
        mutate: The names of the parameters that a fork has perturbed. It inherits the others.
    """

    interval: int
    mutate: Sequence[str]

    def __post_init__(self) -> None:
        check_count(self.interval, "interval", 1)
        names = (self.mutate,) if isinstance(self.mutate, str) else self.mutate
        if not isinstance(names, list | tuple | set) or not all(isinstance(n, str) for n in names):
            raise MisuseError(f"mutate is a list of parameters' names, not {self.mutate!r}.")
        object.__setattr__(self, "mutate", tuple(sorted(names)))

    def _plan(self, sign: int, seed: object) -> Plan:
        return _Population(sign, int(self.interval), self.mutate, seed)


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


class _Population(Plan):
    def __init__(self, sign: int, interval: int, mutate: Sequence[str], seed: object) -> None:
        super().__init__(sign)
        self._interval, self._mutate, self._seed = interval, mutate, seed
        self._views: dict[str, TrialView] = {}
        self._ranks: dict[str, dict[int, Rank]] = {}

    def rung_after(self, step: int) -> int:
        return step - step % self._interval + self._interval

    def observe(self, trial: str, view: TrialView | None) -> None:
        self._views.pop(trial, None)
        if view is not None:
            self._views[trial], self._ranks[trial] = view, dict(self.ranks(view))

    def passes(self, trial: str, rung: int) -> bool:
        return False

    def next(self, all_started: bool, idle: bool) -> Action | None:
        views = self._views
        living = {t: v for t, v in views.items() if v.status not in FINISHED}
        # A fork is made before the trial that it replaces is retired, so a crash loses neither.
        for trial, view in views.items():
            weak = view.search.replaces
            if weak in living and living[weak].status is Status.PAUSED:
                return Retire(weak, f"it gave way to trial {trial}")
        waits = {t: rung for t, v in living.items() if (rung := self.waits_at(v)) is not None}
        if not all_started or not waits:
            return None
        rung = min(waits.values())
        waiting = {trial for trial in waits if waits[trial] == rung}
        if any(v.search.cleared < rung and t not in waiting for t, v in living.items()):
            return None
        ranking = sorted(
            self._ranks[trial][rung]
            for trial, view in views.items()
            if rung in self._ranks[trial] and view.search.since < rung
        )
        # Forks come before any promotion, while their parents still stand at the rung.
        if fork := self._next_fork(rung, ranking, waiting):
            return fork
        is_nan, _, _, trial = min(self._ranks[trial][rung] for trial in waiting)
        return Retire(trial, "its value was NaN") if is_nan else Promote(trial, rung)

    def _next_fork(self, rung: int, ranking: list[Rank], waiting: set[str]) -> Fork | None:
        quarter = max(1, len(ranking) // 4)
        strong = [rank for rank in ranking if rank[-1] in waiting and not rank[0]][:quarter]
        for place, weak in enumerate(ranking):
            better = [rank for rank in strong if rank[:2] < weak[:2]]
            if weak[-1] in waiting and better and (weak[0] or place >= len(ranking) - quarter):
                chance = random.Random(f"{self._seed}/{weak[-1]}/{rung}")
                parent = chance.choice(better)[-1]
                return Fork(parent, weak[-1], rung, self._perturbed(self._views[parent], chance))
        return None

    def _perturbed(self, parent: TrialView, chance: random.Random) -> dict[str, Any]:
        views = self._views.values()
        known = {name for view in views for name in view.search.distributions}
        if unknown := [name for name in self._mutate if name not in known]:
            raise MisuseError(
                f"PBT is to mutate {unknown}, but the trials have only {sorted(known)} to mutate."
            )
        params, spaces = dict(parent.params), parent.search.distributions
        for name in filter(spaces.__contains__, self._mutate):
            params[name] = perturb(params[name], json_to_distribution(spaces[name]), chance)
        return params
