"""The Optuna trial that an objective gets, which is the same trial in every attempt."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol

import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.storages import BaseStorage

from trialstore._errors import SearchSpaceError, warn
from trialstore._search.study import optuna_private
from trialstore._search.study.params import stand_in
from trialstore._store.logs.journal_file import appending_only_after

DRAW_ANOTHER = object()  # in place of a queued value that is left to the sampler


class Listener(Protocol):
    """The attempt behind an `ObjectiveTrial`, which answers for it where pauses matter."""

    @property
    def number(self) -> int: ...

    def fit_queued(self, name: str, space: BaseDistribution, value: Any) -> Any:
        """The value to use for one that was queued, or `DRAW_ANOTHER`."""

    def note_choices(self, name: str, stand_ins: list[Any]) -> None:
        """Hear which choices the objective offers for a parameter."""

    def report(self, value: float, step: int) -> None: ...

    def set_constraint(self, key: str, value: float) -> None: ...

    def set_user_attr(self, key: str, value: Any) -> None: ...

    def should_prune(self) -> bool: ...


class FencedStorage:
    """A running trial's storage, which writes to its row only after `check` has passed.

    A worker that was frozen past its lease must not change a row that another has taken over.
    """

    def __init__(self, storage: BaseStorage, check: Callable[[], None]) -> None:
        self._storage = storage
        self._check = check

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # as when it is copied, and has no storage yet
            raise AttributeError(name)
        found = getattr(self._storage, name)
        return partial(self._write, found) if name.startswith("set_trial_") else found

    def _write(self, method: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        self._check()
        # A worker can also freeze after that check, while it waits for the journal's lock.
        with appending_only_after(self._check):
            return method(*arguments, **options)


class ObjectiveTrial(optuna.Trial):
    """An Optuna trial that keeps its number through pauses, and gives choices as offered."""

    __slots__ = ("_chosen", "_listener")

    def __init__(self, asked: optuna.Trial, listener: Listener) -> None:
        # One state for both: Optuna's constructor would show the trial to the sampler again.
        self.__dict__ = asked.__dict__
        self._listener = listener
        self._chosen: dict[str, Any] = {}

    @property
    def number(self) -> int:
        return self._listener.number

    @property
    def params(self) -> dict[str, Any]:
        return {**super().params, **self._chosen}

    def report(self, value: float, step: int) -> None:
        self._listener.report(value, step)

    def should_prune(self) -> bool:
        return self._listener.should_prune()

    def set_user_attr(self, key: str, value: Any) -> None:
        self._listener.set_user_attr(key, value)

    if hasattr(optuna.Trial, "set_constraint"):  # from Optuna 5

        def set_constraint(self, key: str, value: float) -> None:
            self._listener.set_constraint(key, value)

    def _is_fixed_param(self, name: str, distribution: BaseDistribution) -> bool:
        if name in self._fixed_params:
            value = self._listener.fit_queued(name, distribution, self._fixed_params[name])
            if value is DRAW_ANOTHER:
                return False
            self._fixed_params = {**self._fixed_params, name: value}
        return super()._is_fixed_param(name, distribution)

    @contextmanager
    def _explaining_a_change(self, name: str, kind: type, **fixed: Any) -> Iterator[None]:
        """Explain Optuna's error if a parameter's `kind`, or what is `fixed` of it, has changed."""
        try:
            yield
        except ValueError as error:
            known = (row.distributions for row in self.study.get_trials(deepcopy=False))
            old = next((spaces[name] for spaces in known if name in spaces), None)
            if old is None:
                raise
            if type(old) is kind and all(getattr(old, key) == fixed[key] for key in fixed):
                raise
            raise SearchSpaceError(
                f"This search space has {name!r} as {old}, and Optuna lets no parameter change "
                "its choices, its kind or its log within a study. No trial is harmed. Change the "
                "parameter back, give it a new name, or start a new experiment."
            ) from error

    def suggest_float(self, name: str, *args: Any, **kwargs: Any) -> float:
        with self._explaining_a_change(name, FloatDistribution, log=kwargs.get("log", False)):
            return float(super().suggest_float(name, *args, **kwargs))  # a queued one may be an int

    def suggest_int(self, name: str, *args: Any, **kwargs: Any) -> int:
        with self._explaining_a_change(name, IntDistribution, log=kwargs.get("log", False)):
            return super().suggest_int(name, *args, **kwargs)

    def suggest_categorical(self, name: str, choices: Sequence[Any]) -> Any:
        offered = list(choices)
        keeps_objects = optuna_private.holds_objects(self.study)
        stand_ins = [stand_in(choice, keeps_objects) for choice in offered]
        with self._explaining_a_change(name, CategoricalDistribution, choices=tuple(stand_ins)):
            value = super().suggest_categorical(name, stand_ins)
        equal = [i for i, each in enumerate(stand_ins) if each is value or each == value]
        if not equal:  # NaN is not equal to itself
            equal = [i for i, each in enumerate(stand_ins) if each != each]
        if len({type(offered[i]) for i in equal}) > 1:
            warn(
                f"The choices {[offered[i] for i in equal]} of {name!r} are equal, so a study "
                "can't tell them apart, and the first stands for all. Use names for them."
            )
        self._chosen[name] = offered[equal[0]]
        self._listener.note_choices(name, stand_ins)
        return self._chosen[name]
