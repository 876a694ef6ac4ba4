"""An experiment's folder and the bookkeeping in it: settings, guard, leases and change log.

The guard is the one lock under which trials change hands: claim, release, pin, fork, retention
and collection take it, briefly, and recheck there. It comes before any other lock.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from msgspec.structs import replace

from trialstore._backends import shared
from trialstore._backends.base import Append, Fence, Folder, Put
from trialstore._checks import OURS, is_name, natural
from trialstore._errors import CorruptStateError, MisuseError, unless_unreadable, warn
from trialstore._format import documents
from trialstore._signals import Protected
from trialstore._storage import background
from trialstore._store.logs import change_log
from trialstore._store.logs.journal_file import JOURNAL
from trialstore._store.settings import SaveInterval, Settings, checked_settings
from trialstore._units import Duration

T = TypeVar("T")

SETTINGS = "experiment.json"
_GUARD = "guard.lock"
_LEASES = "leases"


def subfolders(folder: Folder) -> list[Folder]:
    """The folders that users may have named. A plain file gives a folder that is empty."""
    return [folder.child(name) for name in sorted(folder.names(), key=natural) if is_name(name)]


def is_experiment(folder: Folder) -> bool:
    return bool(folder.child(OURS).names())


def experiment_folders(root: Folder) -> list[Folder]:
    """A root's experiments, without folders that we may not read, such as a disk's lost+found.

    A symlink to an experiment on another disk counts, but not a second name, such as "latest".
    """
    top = f"{root.resolve().label}/"
    found: dict[str, Folder] = {}
    for task in subfolders(root):
        with unless_unreadable(OSError):  # or a symlink that loops
            for folder in subfolders(task):
                folder.refresh()
                real = folder.resolve().label
                is_alias = real.startswith(top) and real != f"{top}{task.name}/{folder.name}"
                with unless_unreadable(OSError):
                    if not is_alias and is_experiment(folder):
                        found.setdefault(real, folder)
    return list(found.values())


def workers_in(root: Folder) -> Iterator[str]:
    """The token of every lease that is held."""
    for folder in experiment_folders(root):
        leases = ExperimentDir(folder).leases
        yield from filter(leases.is_held, leases.names())


class ExperimentDir:
    """One experiment's folder: its recorded settings, its guard and its leases.

    The arguments after `folder` are this process's choices, and are not recorded.
    """

    def __init__(
        self,
        folder: Folder,
        allow_pickle: bool = False,
        in_background: bool = False,
        save_every: Duration = 0,
        is_exact: bool = True,
    ) -> None:
        self.folder = folder
        self.bookkeeping = folder.child(OURS)
        self.leases = self.bookkeeping.child(_LEASES)
        self.pool = self.bookkeeping.child(shared.POOL)
        self.allow_pickle = allow_pickle
        self.is_exact = is_exact
        self.save_interval = SaveInterval(save_every)
        self.writer = background.Writer(folder.label) if in_background else None

    @property
    def root(self) -> Folder:
        return self.folder.parent().parent()

    def transact(self, body: Callable[[Fence], T]) -> T:
        """Run `body` under the guard. It may be run again, so it only reads and commits."""

        def guarded(guard: Fence) -> T:
            with self._noticing_a_takeover(guard):
                return body(guard)

        with Protected():
            return self.bookkeeping.transact(_GUARD, guarded)

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Hold the guard for what can't be run twice, such as a call to Optuna."""
        with (
            Protected(),
            self.bookkeeping.lock(_GUARD) as guard,
            self._noticing_a_takeover(guard),
        ):
            yield

    @contextmanager
    def _noticing_a_takeover(self, guard: Fence) -> Iterator[None]:
        try:
            yield
        except Exception:
            # If another took the guard from us, that is the cause, whatever then went wrong.
            guard.check(self.folder.label)
            raise

    def read_settings(self) -> Settings | None:
        """The recorded settings, or None if there are none. Raises CorruptStateError."""
        label = f"{self.bookkeeping.label}/{SETTINGS}"
        try:
            if (stored := self.bookkeeping.read_json(SETTINGS, _GUARD)) is None:
                return None
            return Settings.from_json(stored, label)
        except CorruptStateError as error:
            fault = str(error)
        except ValueError as error:
            fault = f"{label} is damaged: {error}."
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
        given = checked_settings(**given)
        new = replace(Settings.new(), **given)

        def updated(recorded: Settings | None) -> Settings:
            if recorded is None:
                return new
            if new.direction and recorded.direction and new.directions != recorded.directions:
                raise MisuseError(
                    f"{self.folder.label} is set to {recorded.direction}, and can't change to "
                    f"{new.direction}, because the direction chose which checkpoints were kept. "
                    "Use a new experiment."
                )
            return replace(recorded, **given)

        def record(guard: Fence) -> tuple[Settings, bool]:
            recorded = self.read_settings()
            settings = updated(recorded)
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
                f"{self.bookkeeping.label}/{SETTINGS} was lost, and is made anew with "
                f"keep_last={settings.keep_last} and keep_best={settings.keep_best}. Optuna's "
                f"trials so far no longer lead to their folders: delete {JOURNAL} beside it, or "
                "use a new study, and the next search fills the study from the trials."
            )
        return settings

    def fix_direction(self, default: str = "minimize") -> Settings:
        """The settings, with `default` recorded as the direction if there was none yet."""
        if (settings := self.settings()).direction is not None:
            return settings
        return self.transact(
            lambda _: self.configure(direction=self.settings().direction or default)
        )

    def lease_note(self, token: str, note: str, text: str = "") -> Append:
        """The change that leaves a note in a lease. The note goes when the lease does."""
        return Append(f"{OURS}/{_LEASES}/{token}/{note}", text.encode())

    def has_note(self, token: str, note: str) -> bool:
        return self.leases.child(token).stat(note) is not None
