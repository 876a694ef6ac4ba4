"""An experiment's folder and the bookkeeping in it: settings, guard, leases and change log.

The guard is the one lock under which trials change hands: claim, release, pin, fork, retention
and collection take it, briefly, and recheck there. It comes before any other lock.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, fields, replace
from enum import Enum
from typing import Any, TypeVar

from trialstore._backends import shared
from trialstore._backends.base import Append, Fence, Folder, Put
from trialstore._checks import OURS, check_count, is_name, natural
from trialstore._errors import CorruptStateError, MisuseError, unless_unreadable, warn
from trialstore._format import documents
from trialstore._signals import protected_once
from trialstore._storage import background
from trialstore._store import change_log
from trialstore._store.save_interval import SaveInterval
from trialstore._units import Duration

T = TypeVar("T")

SETTINGS = "experiment.json"
JOURNAL = "study.journal"
_SETTINGS_VERSION = 2
_GUARD = "guard.lock"
_LEASES = "leases"


def subfolders(folder: Folder) -> list[Folder]:
    """By name alone: a plain file gives a folder that is empty."""
    return [folder.child(name) for name in sorted(folder.names(), key=natural) if is_name(name)]


def is_experiment(folder: Folder) -> bool:
    return bool(folder.child(OURS).names())


def experiment_folders(root: Folder) -> list[Folder]:
    """Without those that we may not read, such as a disk's lost+found."""
    found = []
    for task in subfolders(root):
        with unless_unreadable():
            for folder in subfolders(task):
                folder.refresh()
                with unless_unreadable():
                    found += [folder] if is_experiment(folder) else []
    return found


def workers_in(root: Folder) -> Iterator[str]:
    """The token of every lease that is held."""
    for folder in experiment_folders(root):
        leases = ExperimentDir(folder).leases
        yield from filter(leases.is_held, leases.names())


@dataclass(frozen=True)
class Settings:
    uid: str  # tells this experiment's Optuna trials from those of any other
    direction: str | tuple[str, ...] | None = None  # None until something depends on it
    keep_last: int = 2
    keep_best: int = 1

    def __post_init__(self) -> None:
        if not isinstance(self.uid, str):
            raise MisuseError(f"its uid is {self.uid!r}, which is not text.")
        object.__setattr__(self, "direction", _checked_direction(self.direction))
        # The last checkpoint is where a trial resumes, so one must stay.
        object.__setattr__(self, "keep_last", check_count(self.keep_last, "keep_last", 1))
        object.__setattr__(self, "keep_best", check_count(self.keep_best, "keep_best", 0))

    @property
    def directions(self) -> tuple[str, ...]:
        """One for each objective. Reported values go by the first."""
        direction = self.direction or "minimize"
        return (direction,) if isinstance(direction, str) else direction

    @property
    def sign(self) -> int:
        """Values times this are better when lower."""
        return -1 if self.directions[0] == "maximize" else 1

    def to_json(self) -> dict[str, Any]:
        """In version 1 where that will do, so that older releases still open the experiment."""
        return {"format": _SETTINGS_VERSION if len(self.directions) > 1 else 1, **asdict(self)}


def _checked_direction(given: Any) -> str | tuple[str, ...] | None:
    if given is None:
        return None
    several = given if isinstance(given, list | tuple) else [given]
    # Optuna's StudyDirection has the same names, in capitals.
    names = tuple(each.name.lower() if isinstance(each, Enum) else each for each in several)
    if not names or any(name not in ("minimize", "maximize") for name in names):
        raise MisuseError(
            f"direction is 'minimize' or 'maximize', not {given!r:.100}. Several objectives take "
            "a list of those."
        )
    return names[0] if len(names) == 1 else names


class ExperimentDir:
    """The arguments after `folder` are this process's choices, and are not recorded."""

    def __init__(
        self,
        folder: Folder,
        allow_pickle: bool = False,
        in_background: bool = False,
        save_every: Duration = 0,
    ) -> None:
        self.folder = folder
        self.bookkeeping = folder.child(OURS)
        self.leases = self.bookkeeping.child(_LEASES)
        self.pool = self.bookkeeping.child(shared.POOL)
        self.allow_pickle = allow_pickle
        self.save_interval = SaveInterval(save_every)
        self.writer = background.Writer(folder.label) if in_background else None

    @property
    def root(self) -> Folder:
        return self.folder.parent().parent()

    def transact(self, body: Callable[[Fence], T]) -> T:
        """Run `body` under the guard. It may be run again, so it only reads and commits."""

        def guarded(guard: Fence) -> T:
            with self._blaming_a_takeover(guard):
                return body(guard)

        with protected_once():
            return self.bookkeeping.transact(_GUARD, guarded)

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Hold the guard for what can't be run twice, such as a call to Optuna."""
        with (
            protected_once(),
            self.bookkeeping.lock(_GUARD) as guard,
            self._blaming_a_takeover(guard),
        ):
            yield

    @contextmanager
    def _blaming_a_takeover(self, guard: Fence) -> Iterator[None]:
        try:
            yield
        except Exception:
            # If another took the guard from us, that is the cause, whatever then went wrong.
            guard.check(self.folder.label)
            raise

    def read_settings(self) -> Settings | None:
        label = f"{self.bookkeeping.label}/{SETTINGS}"
        try:
            if (stored := self.bookkeeping.read_json(SETTINGS, _GUARD)) is None:
                return None
            documents.check_version(stored, label, _SETTINGS_VERSION)
            return Settings(*(stored[field.name] for field in fields(Settings)))
        except CorruptStateError as error:
            fault = str(error)
        except MisuseError as error:
            fault = f"{label} is damaged: {error}"
        except KeyError as error:
            fault = f"{label} is damaged: it has no {error}."
        raise CorruptStateError(
            f"{fault} Delete it, and open the experiment with its direction to make it anew."
        )

    def settings(self) -> Settings:
        if (settings := self.read_settings()) is None:
            raise self._missing_settings()
        return settings

    def _missing_settings(self) -> CorruptStateError:
        return CorruptStateError(
            f"{self.bookkeeping.label}/{SETTINGS} is missing. Open the experiment with its "
            "direction to make it anew."
        )

    def configure(self, **given: Any) -> Settings:
        """Record the settings that aren't None. Writes nothing if they are as recorded."""
        given = {key: value for key, value in given.items() if value is not None}
        new = Settings(os.urandom(8).hex(), **given)

        def updated(recorded: Settings | None) -> Settings:
            if recorded is None:
                return new
            if new.direction is not None and recorded.direction not in (None, new.direction):
                raise MisuseError(
                    f"{self.folder.label} is set to {recorded.direction}, and can't change to "
                    f"{new.direction}: that chose its checkpoints. Use a new experiment."
                )
            return replace(recorded, **given)

        def record(guard: Fence) -> tuple[Settings, bool]:
            settings = updated(recorded := self.read_settings())
            were_lost = recorded is None and self.bookkeeping.stat(change_log.FILE) is not None
            if were_lost and settings.direction is None:  # a guess could cost the best checkpoint
                raise self._missing_settings()
            content = documents.to_bytes(settings.to_json())
            self.bookkeeping.commit([Put(SETTINGS, content)], guard)
            return settings, were_lost

        self.folder.refresh()
        if (recorded := self.read_settings()) is not None and updated(recorded) == recorded:
            return recorded
        settings, were_lost = self.transact(record)
        if were_lost:
            warn(
                f"{self.bookkeeping.label}/{SETTINGS} was lost, and is made anew with keep_last="
                f"{settings.keep_last} and keep_best={settings.keep_best}. Optuna's trials so far "
                f"no longer lead to their folders: delete {JOURNAL} beside it, or use a new study, "
                "and the next search fills that from the trials."
            )
        return settings

    def fix_direction(self, default: str = "minimize") -> Settings:
        if (settings := self.settings()).direction is not None:
            return settings
        return self.transact(
            lambda _: self.configure(direction=self.settings().direction or default)
        )

    def lease_note(self, token: str, note: str, text: str = "") -> Append:
        return Append(f"{OURS}/{_LEASES}/{token}/{note}", text.encode())

    def has_note(self, token: str, note: str) -> bool:
        return self.leases.child(token).stat(note) is not None
