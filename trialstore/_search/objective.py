"""The user's objective: which arguments it takes, and which code it is."""

from __future__ import annotations

import dis
import functools
import inspect
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from inspect import Parameter
from types import CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

import xxhash

from trialstore import _leftovers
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
    _leftovers.free()
    run._active.note_objective(objective)  # noqa: SLF001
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
            "The objective is called as objective(trial) or objective(trial, run), but "
            f"{objective!r} takes neither: {error}. Give it other arguments with "
            "functools.partial."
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


def offer_value(run: Run, value: Any) -> None:
    """Give the step under way the value of a ``trial.report``, unless ``run.report`` gives one."""
    run._active.offer_value(float(value))  # noqa: SLF001


def is_replaying(run: Run) -> bool:
    """Whether the objective is in code that it had run before the checkpoint that it resumes."""
    return run._active.is_replaying  # noqa: SLF001


class ObjectiveCode(NamedTuple):
    """Which code an objective is."""

    checksum: str | None  # None if it has no Python code
    source_file: str | None


def code_of(objective: Objective) -> ObjectiveCode:
    """Sum up the objective's code, with that of the functions of its own file that it names.

    It goes by the bytecode that runs, so comments, layout and a later edit of the file don't
    count. Nor does data, such as a global number or an argument of ``functools.partial``.
    """
    first = _functions_in(objective)
    if not first:
        return ObjectiveCode(None, None)
    files = {function.__code__.co_filename for function in first}
    modules = {function.__module__ for function in first}
    digest = xxhash.xxh3_64()
    waiting = deque(first)
    seen = set(first)
    while waiting:
        function = waiting.popleft()
        instructions = list(_instructions(function.__code__))
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        numbers = [value for value in defaults if isinstance(value, int | float)]
        digest.update(ascii((instructions, numbers)).encode())
        for value in _named_by(function, instructions):
            for found in _functions_in(value):
                # Each cell of a notebook is a file of its own, in one module.
                is_own = found.__code__.co_filename in files or found.__module__ in modules
                if is_own and found not in seen:
                    seen.add(found)
                    waiting.append(found)
    return ObjectiveCode(digest.hexdigest(), first[0].__code__.co_filename)


def _functions_in(value: Any) -> list[FunctionType]:
    """The Python functions that a call of `value` runs first. For a class, all of its own."""
    kind = type(value)  # isinstance would ask a lazy proxy for its __class__
    if issubclass(kind, functools.partial):
        return _functions_in(value.func)
    if kind in (MethodType, staticmethod, classmethod):
        return _functions_in(value.__func__)
    if kind is FunctionType:
        inner = inspect.unwrap(value)
        return [inner if type(inner) is FunctionType else value]
    if not callable(value):
        return []
    owner = value if issubclass(kind, type) else kind
    members = [inspect.getattr_static(owner, "__call__", None), *vars(owner).values()]
    kinds = (FunctionType, staticmethod, classmethod)
    return [each for member in members if type(member) in kinds for each in _functions_in(member)]


def _instructions(code: CodeType) -> Iterator[tuple[str, str]]:
    """What the code does, without what depends on its lines, its docstring or its process."""
    for instruction in dis.get_instructions(code):
        argument = instruction.argval
        if isinstance(argument, CodeType):
            yield from _instructions(argument)
        elif isinstance(argument, frozenset):
            yield instruction.opname, ascii(sorted(map(ascii, argument)))
        elif instruction.opcode in dis.hasjrel or instruction.opcode in dis.hasjabs:
            yield instruction.opname, ""
        elif instruction.opname not in ("NOP", "EXTENDED_ARG"):
            yield instruction.opname, argument if isinstance(argument, str) else ascii(argument)


def _named_by(function: FunctionType, instructions: list[tuple[str, str]]) -> Iterator[Any]:
    """The globals that a function reads, and what it has closed over."""
    for operation, name in instructions:
        if operation == "LOAD_GLOBAL" and name in function.__globals__:
            yield function.__globals__[name]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # it is empty
            yield cell.cell_contents
