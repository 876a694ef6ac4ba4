"""Hook into a trainer, and drive a run's steps from there."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

from trialstore import MisuseError, Run, TrialStoreWarning, Verdict


def warn(message: str) -> None:
    warnings.warn(message, TrialStoreWarning, stacklevel=2)


def check_version(name: str, version: str, tested: str) -> None:
    if not version.startswith(f"{tested}."):
        warn(
            f"{name} {version} is outside the tested range, {tested}.x. Before you rely on it, "
            "see that trialstore.check_resume(objective) finds it exact."
        )


def never_logged(monitor: str, logged: Iterable[str], why: str = "") -> MisuseError:
    return MisuseError(
        f"monitor={monitor!r} is not logged{why}. The metrics that are: {sorted(logged)}."
    )


class Patches(ExitStack):
    """Attributes of single objects, changed until it is closed."""

    def set(self, obj: Any, name: str, value: Any) -> None:
        if name in vars(obj):
            self.callback(setattr, obj, name, vars(obj)[name])
        else:
            self.callback(delattr, obj, name)
        setattr(obj, name, value)

    def wrap(self, obj: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Have a method call `wrapper` instead, with the method as its first argument."""
        self.set(obj, name, partial(wrapper, getattr(obj, name)))

    def disable(self, obj: Any, name: str) -> None:
        self.set(obj, name, lambda *arguments, **options: None)


class Stepper:
    """A run's steps, from entering it until the trainer has ended.

    A trainer also calls the user's hooks outside any step: in a sanity check, and as it winds down
    after a pause. There `run.report` and `run.pause` do nothing, where they would raise.
    """

    def __init__(self, run: Run) -> None:
        if not isinstance(run, Run):
            raise MisuseError(
                "The first argument is the run, as in objective(trial, run) or `with trial.run() "
                f"as run`, not a {type(run).__name__}."
            )
        self.verdict: Verdict | None = None  # None before the start
        self.in_step = False
        self._run = run
        self._muted = Patches()
        self._last: int | None = None

    def __enter__(self) -> Stepper:
        self._mute()
        return self

    def __exit__(self, *error: object) -> None:
        self._muted.close()

    def _mute(self) -> None:
        self._muted.disable(self._run, "report")
        self._muted.disable(self._run, "pause")

    @property
    def goes_on(self) -> bool:
        return self.verdict is Verdict.CONTINUE

    def start(self, last: int | None) -> None:
        self._last = last
        self.verdict = self._run.start(last)

    def begin(self) -> None:
        if self.goes_on and not self.in_step:
            self._muted.close()
            self._run.begin_step()
            self.in_step = True

    @property
    def may_end_early(self) -> bool:
        """The last step lasts until the trainer ends, even if that is later than foreseen."""
        return self.in_step and self._run.step != self._last

    def end(self, last: bool) -> None:
        self.in_step = False
        self.verdict = self._run.end_step(last=last)
        self._mute()
