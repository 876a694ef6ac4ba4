"""Work out the rate that a fork's scheduler would have set, had it always had its settings.

A copy of the scheduler is asked for the parent's rate first. Only if it gives the saved one is it
trusted with the fork's.
"""

import copy
import math
from bisect import bisect_right
from types import SimpleNamespace
from typing import Any

import torch
from torch.optim import Optimizer, lr_scheduler
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, SequentialLR

from trialstore._format import encode
from trialstore._torch.base import attributes
from trialstore._torch.objects import settings
from trialstore._torch.objects.settings import ATTRIBUTE, BuiltSettings

# Their get_lr does not depend on the present rate.
_FORMULAS = (
    LambdaLR,
    lr_scheduler.CosineAnnealingWarmRestarts,
    lr_scheduler.CyclicLR,
    lr_scheduler.OneCycleLR,
)


def is_torchs(scheduler: Any) -> bool:
    """Whether its rates are those of one of torch's own classes."""
    methods = (getattr(type(scheduler), name, None) for name in ("get_lr", "step"))
    return all(getattr(m, "__module__", "").startswith("torch.optim.") for m in methods)


def optimizer_of(scheduler: Any) -> Optimizer | None:
    """The one that it drives itself. A wrapper leaves that to the scheduler inside it."""
    held = attributes.of(scheduler).values()
    if not isinstance(scheduler, LRScheduler) and any(isinstance(x, LRScheduler) for x in held):
        return None
    return next((each for each in held if isinstance(each, Optimizer)), None)


def follow(scheduler: LRScheduler, saved: Any, state: Any, before: list[BuiltSettings]) -> bool:
    """Put the rates on the curve. `saved` and `before` are the parent's state and groups."""
    groups = scheduler.optimizer.param_groups
    try:
        thens = _curve(scheduler, saved, before, is_saved=True)
        nows = _curve(scheduler, state, groups, is_saved=False)
    except Exception:  # a function of the user's that only works within a step
        return False
    found = [i for i, then in enumerate(thens) if _agree([then], before[i : i + 1])]
    for index in found:
        _set(groups[index], nows[index])
        vars(scheduler).get("_last_lr", {})[index] = copy.deepcopy(groups[index]["lr"])
    return len(found) == len(groups)


def _curve(
    scheduler: Any, state: dict[str, Any], groups: list[BuiltSettings], is_saved: bool
) -> list[BuiltSettings]:
    """`groups` as the scheduler's formula sets them in `state`; none if it has no formula."""
    if isinstance(scheduler, SequentialLR):
        active = bisect_right(state["_milestones"], state["last_epoch"])
        return _curve(scheduler._schedulers[active], state["_schedulers"][active], groups, is_saved)
    if isinstance(scheduler, LambdaLR) and "_last_lr" in state and is_saved:
        return [{"lr": float(rate)} for rate in state["_last_lr"]]  # its function may be another
    is_formula = isinstance(scheduler, _FORMULAS) or not is_torchs(scheduler)
    if not hasattr(scheduler, formula := "get_lr" if is_formula else "_get_closed_form_lr"):
        return []
    probe = copy.copy(scheduler)
    groups = _without_rates(groups)
    # A state has only placeholders for the user's functions.
    functions = {"lr_lambdas", *(key for key, value in vars(probe).items() if callable(value))}
    vars(probe).update({key: value for key, value in state.items() if key not in functions})
    probe.optimizer = SimpleNamespace(param_groups=groups)
    probe._get_lr_called_within_step = True
    rates = getattr(probe, formula)()  # which may also set the groups' momentum
    return [{**group, "lr": float(rate)} for group, rate in zip(groups, rates, strict=False)]


def replay(
    scheduler: Any,
    optimizer: Optimizer,
    old: BuiltSettings,
    new: BuiltSettings,
    before: list[BuiltSettings],
    step: int,
) -> bool:
    """As `follow`, for one that is no LRScheduler: a copy repeats its last ``step``."""
    own = {k: v for k, v in attributes.of(scheduler).items() if v is not optimizer}
    if not all(callable(value) or encode.is_plain(value) for value in own.values()):
        return False

    def rates(built: BuiltSettings, groups: list[BuiltSettings], arguments: tuple[int, ...]) -> Any:
        def change(path: str, value: Any) -> Any:
            if path in built and path in new and value == new[path]:
                return built[path]
            is_counter = type(value) is type(new.get(path)) is int and value > new[path]
            return value - 1 if is_counter and not arguments else value

        stand_in = SimpleNamespace(param_groups=_without_rates(groups))
        try:
            probe = copy.deepcopy(scheduler, {id(optimizer): stand_in})
            changed = settings.map_settings({ATTRIBUTE: dict(attributes.of(probe))}, change)
            for name, value in changed[ATTRIBUTE].items():
                attributes.put(probe, name, value)
            probe.step(*arguments)
        except Exception:  # it is not called that way
            return []
        return stand_in.param_groups

    # It counts for itself, or is told the step, from 0 or from 1, that has ended or is to come.
    calls = [
        call
        for call in [(), (step,), (step - 1,), (step + 1,)]
        if _agree(rates(old, before, call), before)
    ]
    found = [rates(new, optimizer.param_groups, call) for call in calls]
    if not found or not all(_agree(each, found[0]) for each in found):
        return False
    for group, values in zip(optimizer.param_groups, found[0], strict=True):
        _set(group, values)
    return True


def _without_rates(groups: list[BuiltSettings]) -> list[BuiltSettings]:
    """So that only a rate that is worked out from the step can come out right."""
    return [{**group, "lr": math.nan} for group in groups]


def _agree(ones: list[BuiltSettings], others: list[BuiltSettings]) -> bool:
    pairs = zip(ones, others, strict=False)
    return len(ones) == len(others) > 0 and all(
        math.isclose(one["lr"], other["lr"], abs_tol=1e-15) for one, other in pairs
    )


def _set(group: BuiltSettings, values: BuiltSettings) -> None:
    rate = group["lr"]
    now = values["lr"]
    if not math.isnan(now):
        group.update(values, lr=rate.fill_(now) if isinstance(rate, torch.Tensor) else now)
