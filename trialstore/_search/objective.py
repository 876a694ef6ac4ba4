"""The user's objective: which arguments it takes."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from inspect import Parameter
from typing import Any

from trialstore._errors import MisuseError
from trialstore._handles.trial import Run

Objective = Callable[..., Any]  # objective(trial), or objective(trial, run)

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)


def takes_run(objective: Objective) -> bool:
    """Whether the objective is called with the `Run` as its second argument.

    It is if its second positional parameter has no default, or is named ``run``.
    """
    signature = _signature(objective)
    if signature is None:
        return True
    parameters = signature.parameters.values()
    positional = [each for each in parameters if each.kind in _POSITIONAL]
    if len(positional) < 2:
        # A wrapper that takes ``*args`` shows nothing of what it wraps, and may need the run.
        return any(each.kind is Parameter.VAR_POSITIONAL for each in parameters)
    second = positional[1]
    return second.default is Parameter.empty or second.name == "run"


def call_objective(objective: Objective, trial: Any, run: Run) -> Any:
    """Call the objective with the arguments that it takes."""
    if takes_run(objective):
        return objective(trial, run)
    return objective(trial)


def check_objective(objective: Any) -> None:
    """Raise `MisuseError` unless `call_objective` can call it."""
    try:
        signature = _signature(objective)
        if signature is not None:
            arguments = ("trial", "run") if takes_run(objective) else ("trial",)
            signature.bind(*arguments)
    except TypeError as error:
        raise MisuseError(
            "The objective is called as objective(trial) or objective(trial, run), which "
            f"{objective!r} can't be: {error}. Give it other arguments with functools.partial."
        ) from None


def _signature(objective: Objective) -> inspect.Signature | None:
    """The parameters that a call must fit, or None for a builtin that does not say."""
    try:
        own = inspect.signature(objective, follow_wrapped=False)
        # A decorator that passes ``*args`` on takes what the function inside it takes.
        if any(each.kind is Parameter.VAR_POSITIONAL for each in own.parameters.values()):
            return inspect.signature(objective)
    except ValueError:
        return None
    return own
