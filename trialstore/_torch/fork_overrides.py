"""Let a fork train with the settings that it was built with.

Restoring would overwrite them with the parent's. So checkpoints record each object's settings as
it was built, and whatever the fork built differently is carried over into the saved state.
"""

import copy
import math
import numbers
import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch.optim import Optimizer, lr_scheduler
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, SequentialLR

from trialstore._torch import optimizers, settings, trees
from trialstore._torch.pace import Pace, Place, keep_pace
from trialstore._torch.settings import Settings, is_number

_TORCHS = Optimizer, LRScheduler
_CLOCK = re.compile("time|elapsed|second", re.IGNORECASE)
# Their get_lr does not depend on the present rate.
_FORMULAS = (
    LambdaLR,
    lr_scheduler.CosineAnnealingWarmRestarts,
    lr_scheduler.CyclicLR,
    lr_scheduler.OneCycleLR,
)
# What an optimizer makes, as zeros, only at its first step and only if the setting is on.
_BUFFERS = {
    torch.optim.Adam: {"amsgrad": "max_exp_avg_sq"},
    torch.optim.AdamW: {"amsgrad": "max_exp_avg_sq"},
    torch.optim.RMSprop: {"momentum": "momentum_buffer", "centered": "grad_avg"},
}


class Overrides:
    """`states` is `saved`, as if its objects had been built with `new` instead of `old`.

    `problems` says, by object, where that can't be had.
    """

    def __init__(
        self,
        objects: Mapping[str, Any],
        saved: Mapping[str, Any],
        old: Mapping[str, Settings],
        new: Mapping[str, Settings],
        place: Place,
    ) -> None:
        self.states = dict(saved)
        self.problems: dict[str, str] = {}
        self.paces: dict[str, Pace] = {}
        self._objects, self._saved = objects, saved
        known = saved.keys() & objects.keys() & old.keys() & new.keys()
        self._changed = {name for name in known if old[name] != new[name]}
        self._unrecorded = {name: new[name] for name in new.keys() - old.keys()}
        self._ratios = {
            now / then
            for name in self._changed
            if isinstance(objects[name], _TORCHS)
            for then, now in settings.differences(old[name], new[name]).values()
            if type(then) is type(now) is float and then
        }
        for name in sorted(self._changed):
            obj = objects[name]
            is_known = isinstance(obj, Optimizer) or settings.is_scheduler(obj)
            self.states[name] = self._carry_over(name, old[name], new[name], is_known)
            if isinstance(obj, Optimizer):
                if optimizers.is_standard(saved[name]):
                    _add_buffers(obj, self.states[name])
                else:
                    self._unrecorded[name] = new[name]
            elif is_known:
                self.states[name], pace = keep_pace(self.states[name], old[name], new[name], place)
                self.paces.update({name: pace} if pace else {})

    def _carry_over(self, name: str, old: Settings, new: Settings, may_scale: bool) -> Any:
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
            if not (may_scale or any(math.isclose(ratio, other) for other in self._ratios)):
                if type(new[key]) is float and not _CLOCK.search(path):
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
        for name, obj in self._objects.items():
            optimizer = names.get(id(getattr(obj, "optimizer", None)))
            if isinstance(obj, LRScheduler) and optimizer and name in self._saved:
                before: Any = self._saved.get(optimizer)
                is_changed = isinstance(obj, LambdaLR) or {name, optimizer} & self._changed
                if is_changed and optimizers.is_standard(before):
                    self._follow_curve(name, obj, before["param_groups"])
        for name, built in self._unrecorded.items():
            if isinstance(obj := self._objects.get(name), Optimizer):
                now = settings.flat({"param_groups": obj.param_groups})
                if lost := settings.differences(built, now):
                    self.problems[name] = (
                        f"has its parent's {trees.some(lost)}, since the checkpoint does not say "
                        "what that was built with. Set it in the loop."
                    )

    def _follow_curve(self, name: str, scheduler: LRScheduler, before: list[Settings]) -> None:
        groups = scheduler.optimizer.param_groups
        try:
            thens = _curve(scheduler, self._saved[name], before, is_saved=True)
            nows = _curve(scheduler, self.states[name], groups, is_saved=False)
        except Exception:  # a function of the user's that only works within a step
            return
        for index, (then, now) in enumerate(zip(thens, nows, strict=False)):
            if math.isclose(before[index]["lr"], then["lr"], abs_tol=1e-15):
                rate = groups[index]["lr"]
                if isinstance(rate, torch.Tensor):
                    groups[index].update(now, lr=rate.fill_(now["lr"]))
                else:
                    groups[index].update(now, lr=rate if rate == now["lr"] else now["lr"])
                scheduler.get_last_lr()[index] = copy.deepcopy(groups[index]["lr"])


def _like(model: Any, value: Any) -> Any:
    return torch.full_like(model, value) if isinstance(model, torch.Tensor) else value


def _curve(
    scheduler: Any, state: dict[str, Any], groups: list[Settings], is_saved: bool
) -> list[Settings]:
    """`groups` as the scheduler's formula sets them in `state`; none if it has no formula."""
    if isinstance(scheduler, SequentialLR):
        active = bisect_right(state["_milestones"], state["last_epoch"])
        return _curve(scheduler._schedulers[active], state["_schedulers"][active], groups, is_saved)
    if isinstance(scheduler, LambdaLR) and "_last_lr" in state and is_saved:
        return [{"lr": float(rate)} for rate in state["_last_lr"]]  # its function may be another
    formula = "get_lr" if isinstance(scheduler, _FORMULAS) else "_get_closed_form_lr"
    if not hasattr(scheduler, formula):
        return []
    probe, groups = copy.copy(scheduler), [dict(group) for group in groups]
    # A state has only placeholders for the user's functions.
    functions = {"lr_lambdas", *(key for key, value in vars(probe).items() if callable(value))}
    vars(probe).update({key: value for key, value in state.items() if key not in functions})
    probe.optimizer, probe._get_lr_called_within_step = SimpleNamespace(param_groups=groups), True
    rates = getattr(probe, formula)()  # which may also set the groups' momentum
    return [{**group, "lr": float(rate)} for group, rate in zip(groups, rates, strict=False)]


def _add_buffers(optimizer: Optimizer, state: dict[str, Any]) -> None:
    for setting, buffer in _BUFFERS.get(type(optimizer), {}).items():
        for group in state["param_groups"]:
            for own in (state["state"].get(index) for index in group["params"]):
                if own and group[setting] and buffer not in own:
                    own[buffer] = torch.zeros_like(own.get("exp_avg_sq", own.get("square_avg")))
