"""The user's objective: which arguments it takes, and which code it is."""

from __future__ import annotations

import dis
import functools
import inspect
from bisect import bisect_left
from collections.abc import Callable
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

_Instruction = tuple[str, Any]  # an operation's name, and its argument
_SET_BY_LAYOUT = ("__doc__", "__firstlineno__")  # in the body of a class
_SCALARS = (type(None), bool, int, float, complex, str, bytes)
_CONTAINERS: tuple[Any, ...] = (dict, list, tuple, set, frozenset)
# A larger or deeper container is taken for data, and is not searched for functions.
_LARGEST_CONTAINER = 100
_DEEPEST_CONTAINER = 2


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
    """Sum up the objective's code, with that of the functions of its own file that it can reach.

    It goes by the bytecode that runs, so comments, layout and a later edit of the file don't
    count. Nor does data, such as a global number or an argument of ``functools.partial``.
    """
    first = _first_functions(objective)
    if not first:
        return ObjectiveCode(None, None)
    descriptions = _OwnCode(first).reached_from(objective)
    # Sorted, since the order in which a set gives its functions differs between processes.
    checksum = xxhash.xxh3_64_hexdigest("\n".join(sorted(descriptions)).encode())
    return ObjectiveCode(checksum, first[0].__code__.co_filename)


def _first_functions(value: Any) -> list[FunctionType]:
    """The Python functions that a call of `value` runs first. For a class, all of its own."""
    kind = type(value)  # isinstance would ask a lazy proxy for its __class__
    if issubclass(kind, functools.partial):
        return _first_functions(value.func)
    if kind in (MethodType, staticmethod, classmethod):
        return _first_functions(value.__func__)
    if kind is FunctionType:
        inner = inspect.unwrap(value)
        return [inner if type(inner) is FunctionType else value]
    if not callable(value):
        return []
    owner = value if issubclass(kind, type) else kind
    members = [inspect.getattr_static(owner, "__call__", None), *vars(owner).values()]
    methods = [each for each in members if type(each) in (FunctionType, staticmethod, classmethod)]
    return [each for method in methods for each in _first_functions(method)]


class _OwnCode:
    """The code of the files and modules in which an objective's `first` functions are written."""

    def __init__(self, first: list[FunctionType]) -> None:
        self._first = first
        self._files = {function.__code__.co_filename for function in first}
        self._modules = {function.__globals__.get("__name__") for function in first}

    def reached_from(self, objective: Objective) -> set[str]:
        """Describe each function of this code that the objective can reach."""
        descriptions = set()
        seen: dict[int, Any] = {}  # it holds the values, so that no id is used again
        waiting: list[Any] = [objective]
        while waiting:
            value = waiting.pop()
            if id(value) in seen:
                continue
            seen[id(value)] = value
            if self._is_own_function(value):
                instructions = _instructions(value.__code__)
                descriptions.add(self._describe(value, instructions))
                parts = _used_by(value, instructions)
            elif issubclass(type(value), type):
                parts = self._own_members(value)
            else:
                parts = _code_behind(value)
            for part in parts:
                waiting += _unpacked(part, _DEEPEST_CONTAINER)
        return descriptions

    def _is_own_function(self, value: Any) -> bool:
        if type(value) is not FunctionType:
            return False
        # Each cell of a notebook is a file of its own, in one module. The function's __module__
        # won't do, since functools.wraps copies it to a library's wrapper.
        module = value.__globals__.get("__name__")
        return value.__code__.co_filename in self._files or module in self._modules

    def _own_members(self, kind: type) -> list[Any]:
        """The attributes of a class and of its bases, without those of a library's classes."""
        members: list[Any] = []
        for base in kind.__mro__:
            values = list(vars(base).values())
            if base.__module__ in self._modules or any(map(self._is_own_function, values)):
                members += values
        return members

    def _describe(self, function: FunctionType, instructions: list[_Instruction]) -> str:
        name = None if function in self._first else function.__code__.co_name
        defaults = [value if _is_literal(value) else ... for value in _defaults(function)]
        return ascii((name, instructions, defaults))


def _defaults(function: FunctionType) -> list[Any]:
    return [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]


def _is_literal(value: Any) -> bool:
    """Whether a value can't change, and is written the same way in every process."""
    if type(value) is tuple:
        return all(map(_is_literal, value))
    return issubclass(type(value), _SCALARS)


def _closed_over(function: FunctionType) -> list[Any]:
    values = []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # it is empty
            values.append(cell.cell_contents)
    return values


def _used_by(function: FunctionType, instructions: list[_Instruction]) -> list[Any]:
    """The globals that a function reads, its defaults, and what it has closed over or wraps."""
    names = [name for operation, name in instructions if operation in ("LOAD_GLOBAL", "LOAD_NAME")]
    named = [function.__globals__.get(name) for name in names]
    wrapped = vars(function).get("__wrapped__")
    return [*named, *_defaults(function), *_closed_over(function), wrapped]


def _code_behind(value: Any) -> list[Any]:
    """An object's class, and what the object calls if it is a wrapper."""
    kind = type(value)
    parts: list[Any] = [kind]
    if issubclass(kind, functools.partial | functools.partialmethod):
        parts += [value.func, *value.args, *value.keywords.values()]
    elif issubclass(kind, functools.cached_property):
        parts.append(value.func)
    elif issubclass(kind, property):
        parts += [value.fget, value.fset, value.fdel]
    elif kind is MethodType:
        parts += [value.__func__, value.__self__]
    elif issubclass(kind, staticmethod | classmethod):
        parts.append(value.__func__)
    elif callable(value):
        parts.append(inspect.getattr_static(value, "__wrapped__", None))
    if kind is FunctionType:  # a library's decorator need not use functools.wraps
        parts += [each for each in _closed_over(value) if type(each) is FunctionType]
    return parts


def _unpacked(value: Any, depth: int) -> list[Any]:
    """The value, or for a small container its items, as far as they may lead to code."""
    kind = type(value)
    if kind in _SCALARS:
        return []
    base = next((each for each in _CONTAINERS if issubclass(kind, each)), None)
    if base is None:
        return [value]
    found: list[Any] = [kind]
    # The base's methods, so that none of a subclass's code runs.
    if depth > 0 and base.__len__(value) <= _LARGEST_CONTAINER:
        for item in list(dict.values(value) if base is dict else base.__iter__(value)):
            found += _unpacked(item, depth - 1)
    return found


def _instructions(code: CodeType) -> list[_Instruction]:
    """What the code does, without what depends on its lines, its docstring or its process."""
    bytecode = dis.Bytecode(code)
    kept: list[dis.Instruction] = []
    for instruction in bytecode:
        if instruction.opname == "STORE_NAME" and instruction.argval in _SET_BY_LAYOUT:
            kept.pop()  # the constant that it stores
        elif instruction.opname not in ("NOP", "EXTENDED_ARG"):
            kept.append(instruction)
    offsets = [instruction.offset for instruction in kept]

    def position(offset: int) -> int:
        """An offset in bytes would also count the instructions that are left out."""
        return bisect_left(offsets, offset)

    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    described: list[_Instruction] = [("parameters", parameters)]
    for instruction in kept:
        argument = instruction.argval
        if instruction.opcode in dis.hasconst and instruction.arg is not None:
            argument = code.co_consts[instruction.arg]  # Python 3.11 leaves out keywords' names
        if isinstance(argument, CodeType):
            described += _instructions(argument)
        elif isinstance(argument, frozenset):
            described.append((instruction.opname, sorted(map(ascii, argument))))
        elif instruction.opcode in dis.hasjrel or instruction.opcode in dis.hasjabs:
            described.append((instruction.opname, position(argument)))
        else:
            described.append((instruction.opname, argument))
    # Since Python 3.11, only this table says which statements a `try` or a `with` covers.
    for entry in getattr(bytecode, "exception_entries", ()):
        covered = (position(entry.start), position(entry.end), position(entry.target))
        described.append(("handler", covered))
    return described
