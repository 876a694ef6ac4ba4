"""An experiment's folder and the bookkeeping in it: settings, guard, leases and change feed.

The guard is the one lock under which trials change hands: claim, release, pin, fork, retention
and collection take it, briefly, and recheck there. It comes before any other lock.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

from trialstore._backends.base import Folder
from trialstore._checks import OURS, check_count, is_name
from trialstore._errors import CorruptStateError, MisuseError, warn
from trialstore._format.header import VERSION
from trialstore._signals import Protected
from trialstore._storage import background, meta

SETTINGS = "experiment.json"
JOURNAL = "study.journal"
_GUARD = "guard.lock"
_FEED = "changes.log"


def natural(name: str) -> tuple[list[Any], str]:
    """A sort key that puts "9" before "10"."""
    parts = re.split(r"([0-9]+)", name)
    return [int(part) if i % 2 else part for i, part in enumerate(parts)], name


def subfolders(folder: Folder) -> list[Folder]:
    """By name alone: a plain file gives a folder that is empty."""
    return [folder.child(name) for name in sorted(folder.names(), key=natural) if is_name(name)]


def is_experiment(folder: Folder) -> bool:
    return bool(folder.child(OURS).names())


def experiment_folders(root: Folder) -> list[Folder]:
    """Without those that we may not read, such as a disk's lost+found."""
    found = []
    for task in subfolders(root):
        with suppress(PermissionError):
            for folder in subfolders(task):
                with suppress(PermissionError):
                    found += [folder] if is_experiment(folder) else []
    return found


def leases_of(experiment: Folder) -> Folder:
    return experiment.child(OURS).child("leases")


@dataclass(frozen=True)
class Settings:
    uid: str  # tells this experiment's Optuna trials from those of any other
    direction: str | None = None  # None until something depends on it
    keep_last: int = 2
    keep_best: int = 1

    def __post_init__(self) -> None:
        if self.direction not in (None, "minimize", "maximize"):
            raise MisuseError(f"direction is 'minimize' or 'maximize', not {self.direction!r}.")
        # The last checkpoint is where a trial resumes, so one must stay.
        object.__setattr__(self, "keep_last", check_count(self.keep_last, "keep_last", 1))
        object.__setattr__(self, "keep_best", check_count(self.keep_best, "keep_best", 0))

    @property
    def sign(self) -> int:
        """Values times this are better when lower."""
        return -1 if self.direction == "maximize" else 1


class Home:
    def __init__(
        self,
        folder: Folder,
        allow_pickle: bool = False,
        in_background: bool = False,
        save_every: float = 0,
    ) -> None:
        self.folder = folder
        self.books = folder.child(OURS)
        self.leases = leases_of(folder)
        self.pool = self.books.child("shared")
        self.allow_pickle, self.save_every = allow_pickle, save_every
        self.writer = background.Writer(folder.label) if in_background and folder.path else None

    @contextmanager
    def guard(self) -> Iterator[Folder | None]:
        with Protected(), self.books.lock(_GUARD, keep=True) as via:
            try:
                yield via
            except Exception:
                # If another took the guard from us, that is the cause, whatever then went wrong.
                if via is not None:
                    via.check_held(self.folder.label)
                raise

    def read_settings(self) -> Settings | None:
        label = f"{self.books.label}/{SETTINGS}"
        try:
            if (stored := meta.read_json(self.books, SETTINGS, _GUARD)) is None:
                return None
            meta.check_version(stored, label)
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
            f"{self.books.label}/{SETTINGS} is missing. Open the experiment with its direction "
            "to make it anew."
        )

    def configure(self, **given: Any) -> Settings:
        """Record the settings that aren't None. Writes nothing if they are as recorded."""
        given = {key: value for key, value in given.items() if value is not None}
        fresh = Settings(os.urandom(8).hex(), **given)

        def updated(recorded: Settings | None) -> Settings:
            if recorded is None:
                return fresh
            if recorded.direction not in (None, given.get("direction", recorded.direction)):
                raise MisuseError(
                    f"{self.folder.label} is set to {recorded.direction}, and can't change to "
                    f"{given['direction']}: that chose its checkpoints. Use a new experiment."
                )
            return replace(recorded, **given)

        if (recorded := self.read_settings()) is not None and updated(recorded) == recorded:
            return recorded
        with self.guard() as via:
            settings = updated(recorded := self.read_settings())
            were_lost = recorded is None and self.books.stat(_FEED) is not None
            if were_lost and settings.direction is None:  # a guess could cost the best checkpoint
                raise self._missing_settings()
            meta.write_json(self.books, SETTINGS, {"format": VERSION, **asdict(settings)}, via)
        if were_lost:
            warn(
                f"{self.books.label}/{SETTINGS} was lost, and is made anew with keep_last="
                f"{settings.keep_last} and keep_best={settings.keep_best}. Optuna's trials so far "
                f"no longer lead to their folders: delete {JOURNAL} beside it, or use a new study, "
                "and the next search fills that from the trials."
            )
        return settings

    def fix_direction(self, default: str = "minimize") -> Settings:
        if (settings := self.settings()).direction is not None:
            return settings
        with self.guard():
            return self.configure(direction=self.settings().direction or default)

    def announce(self, trial_id: str) -> None:
        """Say, under the guard and before the change, that a trial's record is about to change.

        The feed only spares workers from rereading every record, so it need not be durable.
        """
        # The first newline ends any line that a full disk cut short.
        self.books.append_log(_FEED, f"\n{trial_id}\n".encode(), end=None, durable=False)

    def changes_since(self, offset: int) -> tuple[set[str] | None, int]:
        """The ids announced after `offset`, or None if that is unknown, and the new offset."""
        data = self.books.read_log(_FEED, offset)
        if data is None:
            return None, 0
        return set(filter(is_name, data.decode(errors="replace").split("\n"))), offset + len(data)
