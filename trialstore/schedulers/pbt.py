"""Population-based training, a generation at a time."""

from __future__ import annotations

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from optuna.distributions import CategoricalDistribution, IntDistribution

from trialstore._checks import check_count
from trialstore._errors import MisuseError
from trialstore._search import notes
from trialstore._store.record import Record
from trialstore.schedulers.base import Action, Fork, Plan, Promote, Rank, Retire, Scheduler

_FACTORS = (0.8, 1.2)


@dataclass(frozen=True)
class PBT(Scheduler):
    """Every `interval` steps, replace the worst quarter of the trials by forks of the best.

    A fork has the parameters named in `mutate` perturbed, and inherits the others.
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
        self._records: dict[str, Record] = {}
        self._ranks: dict[str, dict[int, Rank]] = {}

    def rung_after(self, step: int) -> int:
        return step - step % self._interval + self._interval

    def observe(self, trial: str, record: Record | None) -> None:
        self._records.pop(trial, None)
        if record is not None:
            self._records[trial], self._ranks[trial] = record, dict(self.ranks(trial, record))

    def passes(self, trial: str, rung: int) -> bool:
        return False

    def next(self, all_started: bool, idle: bool) -> Action | None:
        records = self._records
        living = {
            t: r for t, r in records.items() if r.status not in ("complete", "pruned", "failed")
        }
        # A fork is made before the trial that it replaces is retired, so a crash loses neither.
        for trial, record in records.items():
            weak = notes.get(record, "replaces")
            if weak in living and living[weak].status == "paused":
                return Retire(weak, f"it gave way to trial {trial}")
        waits = {t: rung for t, r in living.items() if (rung := self.waits_at(r)) is not None}
        if not all_started or not waits:
            return None
        rung = min(waits.values())
        waiting = {trial for trial in waits if waits[trial] == rung}
        if any(notes.get(r, "cleared", 0) < rung and t not in waiting for t, r in living.items()):
            return None
        ranking = sorted(
            self._ranks[trial][rung]
            for trial, record in records.items()
            if rung in self._ranks[trial] and notes.get(record, "since", 0) < rung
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
                return Fork(parent, weak[-1], rung, self._perturbed(self._records[parent], chance))
        return None

    def _perturbed(self, parent: Record, chance: random.Random) -> dict[str, Any]:
        records = self._records.values()
        known = {name for record in records for name in notes.get(record, "distributions", ())}
        if unknown := [name for name in self._mutate if name not in known]:
            raise MisuseError(
                f"PBT is to mutate {unknown}, but the trials have only {sorted(known)} to mutate."
            )
        spaces = notes.distributions(parent)
        changed = [name for name in self._mutate if name in spaces]
        return parent.params | {n: perturb(parent.params[n], spaces[n], chance) for n in changed}
