"""Let a fork train with the settings that it was built with.

Restoring would overwrite them with the parent's. So checkpoints record each object's settings as
it was built, and whatever the fork built differently is carried over into the saved state.
"""

import math
import numbers
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler

from trialstore._torch.base import trees
from trialstore._torch.base.naming import Names
from trialstore._torch.forks import curves
from trialstore._torch.forks.pace import ForkPoint, Pace, keep_pace
from trialstore._torch.forks.rebasing import CLOCK
from trialstore._torch.objects import optimizers, settings
from trialstore._torch.objects.settings import ATTRIBUTE, BuiltSettings, is_number

_TORCHS = Optimizer, LRScheduler
# What an optimizer makes, as zeros, only at its first step and only if the setting is on.
_BUFFERS = {
    torch.optim.Adam: {"amsgrad": "max_exp_avg_sq"},
    torch.optim.AdamW: {"amsgrad": "max_exp_avg_sq"},
    torch.optim.RMSprop: {"momentum": "momentum_buffer", "centered": "grad_avg"},
}


class Overrides:
    """A parent's saved states, changed as if it had been built with the fork's settings.

    `old` has the parent's settings and `new` the fork's, by object.

    Attributes:
        states: The changed states.
        problems: By object, what could not be carried over.
        paces: By scheduler, how its counter is taken to go on.
        rate_ratios: By what factors the fork's learning rates differ from the parent's.
    """

    def __init__(
        self,
        objects: Mapping[str, Any],
        saved: Mapping[str, Any],
        old: Mapping[str, BuiltSettings],
        new: Mapping[str, BuiltSettings],
        point: ForkPoint,
    ) -> None:
        self.states = dict(saved)
        self.problems: dict[str, str] = {}
        self.paces: dict[str, Pace] = {}
        self._objects = objects
        self._saved = saved
        self._old = old
        self._new = new
        self._step = point.step
        known = saved.keys() & objects.keys() & old.keys() & new.keys()
        self._changed = {name for name in known if old[name] != new[name]}
        self._unrecorded = {name: new[name] for name in new.keys() - old.keys()}
        self.rate_ratios = {
            now / then
            for name in self._changed
            if isinstance(objects[name], Optimizer)
            or (isinstance(objects[name], LRScheduler) and curves.is_torchs(objects[name]))
            for then, now in settings.differences(old[name], new[name]).values()
            if type(then) is type(now) is float and then
        }
        for name in sorted(self._changed):
            obj = objects[name]
            if isinstance(obj, torch.nn.Module):
                self._keep_buffers(name, obj)
                continue
            is_known = isinstance(obj, Optimizer) or settings.is_scheduler(obj)
            self.states[name] = self._carry_over(name, old[name], new[name], is_known)
            if isinstance(obj, Optimizer):
                if optimizers.is_standard(saved[name]):
                    _add_buffers(obj, self.states[name])
                else:
                    self._unrecorded[name] = new[name]
            elif is_known:
                self.states[name], pace = keep_pace(self.states[name], old[name], new[name], point)
                self.paces.update({name: pace} if pace else {})

    def _keep_buffers(self, name: str, module: torch.nn.Module) -> None:
        """Those that the parent never changed. Outside a loss, the weights may depend on them."""
        saved = self._saved[name]
        old = self._old[name]
        new = self._new[name]
        for key, (buffer, is_loss) in settings.buffers(Names(module)).items():
            if key in saved and new.get(key) != old.get(key) == settings.digest(saved[key]):
                if is_loss:
                    self.states[name] = trees.replaced(self.states[name], {(key,): buffer.clone()})
                else:
                    self.problems[name] = (
                        f"was built with {key}={buffer.item():g}, but that is a buffer, so it has "
                        f"its parent's {saved[key].item():g}. Register it with persistent=False."
                    )

    def _carry_over(
        self, name: str, old: BuiltSettings, new: BuiltSettings, may_scale: bool
    ) -> Any:
        def change(path: str, value: Any) -> Any:
            # A scheduled rate follows its base, since under a warm-up it is built as 0 either way.
            base = path.replace("_last_lr/", "base_lrs/")
            base = base.removesuffix("/lr") + "/initial_lr" if base.endswith("/lr") else base
            key = base if base in old and base in new else path
            if key not in old or key not in new or old[key] == new[key]:
                return value
            if isinstance(value, Counter):
                return Counter(new[key])
            if not all(map(is_number, (value, old[key], new[key]))):
                return new[key]
            if value == old[key]:
                return _like(value, new[key])
            if key == path and value == new[key] and not isinstance(self._objects[name], _TORCHS):
                return value  # it was built from where the parent had come to
            # In a wrapper's state, what changed just as the optimizer's rate did is a rate too.
            ratio = new[key] / old[key] if old[key] else math.nan
            if not (may_scale or self._is_like_a_rate(ratio)):
                if type(new[key]) is float and not CLOCK.search(path):
                    self.problems[name] = (
                        f"was built with {path}={new[key]}, but training has changed that from its "
                        f"parent's {old[key]} to {value}, and it goes on from there. Set it in "
                        "the loop, from the step."
                    )
                return value
            if not old[key]:
                return _like(value, new[key])
            scaled = float(value) * new[key] / old[key]
            return _like(value, round(scaled) if isinstance(value, numbers.Integral) else scaled)

        return settings.map_settings(self._saved[name], change)

    def finish(self) -> None:
        """Once the objects are restored, put each rate on its scheduler's new curve.

        The scheduler itself would get there a step late, or from the present rate never.
        """
        names = {id(obj): name for name, obj in self._objects.items()}
        for name in sorted(self._objects.keys() & self._saved.keys()):
            if not settings.is_scheduler(obj := self._objects[name]):
                continue
            optimizer = curves.optimizer_of(obj)
            before: Any = self._saved.get(label := names.get(id(optimizer), ""))
            is_changed = isinstance(obj, LambdaLR) or {name, label} & self._changed
            if optimizer is not None and is_changed and optimizers.is_standard(before):
                self._follow_curve(name, optimizer, before["param_groups"])
        for name, built in self._unrecorded.items():
            if isinstance(obj := self._objects.get(name), Optimizer):
                now = settings.flat({"param_groups": obj.param_groups})
                if lost := settings.differences(built, now):
                    self.problems[name] = (
                        f"has its parent's {trees.some(lost)}, since the checkpoint does not say "
                        "what that was built with. Set it in the loop."
                    )

    def _follow_curve(self, name: str, optimizer: Optimizer, before: list[BuiltSettings]) -> None:
        obj = self._objects[name]
        old = self._old.get(name, {})
        new = self._new.get(name, {})
        if isinstance(obj, LRScheduler):
            is_on_it = curves.follow(obj, self._saved[name], self.states[name], before)
        else:
            is_on_it = curves.replay(obj, optimizer, old, new, before, self._step)
        if is_on_it or curves.is_torchs(obj):
            return
        for path, (then, now) in settings.differences(old, new).items():
            is_rate = type(then) is type(now) is float and then and self._is_like_a_rate(now / then)
            if is_number(now) and not (is_rate or CLOCK.search(path)):
                self.problems[name] = (
                    f"was built with {path.removeprefix(f'{ATTRIBUTE}/')}={now}, not {then}, but "
                    "its rate for this step can't be worked out, so it goes on from its parent's. "
                    "Have it set the rate from the step, as each step begins."
                )

    def _is_like_a_rate(self, ratio: float) -> bool:
        return any(math.isclose(ratio, other) for other in self.rate_ratios)


def _like(model: Any, value: Any) -> Any:
    return torch.full_like(model, value) if isinstance(model, torch.Tensor) else value


def _add_buffers(optimizer: Optimizer, state: dict[str, Any]) -> None:
    for setting, buffer in _BUFFERS.get(type(optimizer), {}).items():
        for group in state["param_groups"]:
            for own in (state["state"].get(index) for index in group["params"]):
                if own and group[setting] and buffer not in own:
                    own[buffer] = torch.zeros_like(own.get("exp_avg_sq", own.get("square_avg")))
