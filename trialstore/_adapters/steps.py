"""Drive a run's steps from a trainer's hooks."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any

import torch

from trialstore import LostStateError, MisuseError, Run, Verdict
from trialstore._adapters.patches import Patches


class TrainerUnfitError(MisuseError, LostStateError):
    """The installed trainer, or its device, can't run any trial. The trial stays as it was."""


def never_logged(monitor: str, logged: Iterable[str], why: str = "") -> MisuseError:
    return MisuseError(
        f"monitor={monitor!r} is not logged{why}. Choose one of the metrics that are logged: "
        f"{sorted(logged)}."
    )


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) or (isinstance(value, torch.Tensor) and value.numel() == 1)


class Stepper:
    """The steps of one call of a trainer, whose position is kept in ``run.state[key]``.

    A trainer also calls the user's hooks outside any step: in a sanity check, and as it winds down
    after a pause. There `run.report` and `run.pause` do nothing, where they would raise.

    Attributes:
        name: This call's name in the trial's storage.
        saved: What `end` was given at the step that this call resumes from. Empty if it is new.
        count: The steps that this call has begun, in this run and before it.
        verdict: What the start or the last step's end said. None before the start.
    """

    def __init__(self, run: Run, key: str, ignore: Iterable[str]) -> None:
        if not isinstance(run, Run):
            raise MisuseError(
                "The first argument must be the run, as in objective(trial, run) or `with "
                f"trial.run() as run`, not a {type(run).__name__}."
            )
        self.run = run
        self.saved: dict[str, Any] = run.saved_state().get(key, {})
        self.count: int = self.saved.get("steps", run.step) if self.saved else 0
        self.verdict: Verdict | None = None
        self.in_step = False
        # An earlier call of this run, such as for another fold, has left its state there.
        earlier = run.state.pop(key, {"call": 0})
        self._call: int = earlier.get("call", 1) + 1
        self.name = key if self._call == 1 else f"{key}-{self._call}"
        self._key = key
        self._ignore = [ignore] if isinstance(ignore, str) else list(ignore)
        self._last: int | None = None
        self._muting = Patches()

    def __enter__(self) -> Stepper:
        self._mute()
        return self

    def __exit__(self, *error: object) -> None:
        self._muting.close()

    def _mute(self) -> None:
        self._muting.disable(self.run, "report")
        self._muting.disable(self.run, "pause")

    @property
    def goes_on(self) -> bool:
        return self.verdict is Verdict.CONTINUE

    @property
    def may_end(self) -> bool:
        """Whether a step is under way that is not the last, which lasts until the trainer ends."""
        return self.in_step and self.count != self._last

    def start(self, last: int | None, machinery: Iterable[Any]) -> None:
        """Restore the tracked objects.

        Args:
            last: This call's last step, if that is known.
            machinery: What the run is to ignore in them, beside what the user has named.
        """
        self._last = last
        self.verdict = self.run.start(last, ignore=[*self._ignore, *machinery])

    def begin(self) -> None:
        """Begin a step, if one is due."""
        if self.goes_on and not self.in_step:
            self._muting.close()
            self.run.begin_step()
            self.count += 1
            self.in_step = True

    def report_metrics(self, metrics: Mapping[str, Any]) -> None:
        """Record those of a trainer's metrics that are single numbers."""
        numbers = {name: value for name, value in metrics.items() if _is_number(value)}
        numbers.pop("value", None)  # that is the name of `run.report`'s first parameter
        self.run.report(**numbers)

    def end(self, state: dict[str, Any], last: bool) -> None:
        self.run.state[self._key] = {**state, "steps": self.count, "call": self._call}
        self.in_step = False
        self.verdict = self.run.end_step(last=last)
        self._mute()
