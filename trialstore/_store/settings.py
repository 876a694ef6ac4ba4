"""An experiment's settings: those that it records, and how often a handle on it saves."""

from __future__ import annotations

import os
from enum import Enum
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from trialstore._checks import check_count
from trialstore._errors import MisuseError
from trialstore._format import documents
from trialstore._units import Duration, parse_duration

_VERSION = 2
_Direction = Literal["minimize", "maximize"]
_Directions = Annotated[tuple[_Direction, ...], Meta(min_length=1)]
AUTO = "auto"
_SHARE = 0.03  # of the time spent training, under AUTO


def sign_of(direction: str | None) -> int:
    """The factor that makes better values lower."""
    return -1 if direction == "maximize" else 1


class Settings(Struct, frozen=True):
    """What an experiment records in its experiment.json."""

    uid: str  # tells this experiment's Optuna trials from those of any other
    direction: _Direction | _Directions | None  # None until something depends on it
    keep_last: Annotated[int, Meta(ge=1)]  # a trial resumes from its last, so one must stay
    keep_best: Annotated[int, Meta(ge=0)]

    @classmethod
    def new(cls) -> Settings:
        """The defaults, for an experiment that is being made."""
        return cls(uid=os.urandom(8).hex(), direction=None, keep_last=2, keep_best=1)

    @property
    def directions(self) -> tuple[str, ...]:
        """One direction for each objective. Reported values go by the first."""
        direction = self.direction or "minimize"
        return (direction,) if isinstance(direction, str) else direction

    @property
    def sign(self) -> int:
        """The factor that makes better reported values lower."""
        return sign_of(self.directions[0])

    def to_json(self) -> dict[str, Any]:
        return {"format": _VERSION, **documents.to_fields(self)}

    @classmethod
    def from_json(cls, fields: dict[str, Any], label: str) -> Settings:
        """Read stored settings. Raises ValueError for a field that is missing or wrong."""
        documents.check_version(fields, label, _VERSION)
        return msgspec.convert(fields, cls)


def checked_settings(
    direction: Any = None, keep_last: Any = None, keep_best: Any = None
) -> dict[str, Any]:
    """The settings that a caller has given, as `Settings` holds them. Raises MisuseError."""
    given: dict[str, Any] = {}
    if direction is not None:
        given["direction"] = _checked_direction(direction)
    if keep_last is not None:
        given["keep_last"] = check_count(keep_last, "keep_last", 1)
    if keep_best is not None:
        given["keep_best"] = check_count(keep_best, "keep_best", 0)
    return given


def _checked_direction(given: Any) -> str | tuple[str, ...]:
    several = given if isinstance(given, list | tuple) else [given]
    # Optuna's StudyDirection has the same names, in capitals.
    names = tuple(each.name.lower() if isinstance(each, Enum) else each for each in several)
    if not names or any(name not in ("minimize", "maximize") for name in names):
        raise MisuseError(
            f"direction must be 'minimize' or 'maximize', not {given!r:.100}. Several objectives "
            "take a list of those."
        )
    names = tuple(map(str, names))  # NumPy has a string of its own
    return names[0] if len(names) == 1 else names


class SaveInterval:
    """How long a run trains between checkpoints: `save_every`.

    An experiment's handle has one, so a short run starts from what the last run measured.
    """

    def __init__(self, save_every: Duration = 0) -> None:
        self._is_auto = isinstance(save_every, str) and save_every.strip().lower() == AUTO
        try:
            self._fixed = 0.0 if self._is_auto else parse_duration(save_every)
        except MisuseError as error:
            raise MisuseError(f"{error} save_every may also be {AUTO!r}.") from None
        self.may_skip = self._is_auto or self._fixed > 0
        self._waited = 0.0
        self._behind = 0.0

    @property
    def seconds(self) -> float:
        """The least time between checkpoints. Under AUTO, each is paid off before the next."""
        return (self._waited + self._behind) / _SHARE if self._is_auto else self._fixed

    def note_save(self, seconds: float) -> None:
        """Note that training waited that long for a checkpoint."""
        self._waited = seconds

    def note_background_write(self, cpu_seconds: float) -> None:
        """Note a write's CPU time. Training does not wait for it, but shares the cores with it."""
        self._behind = cpu_seconds
