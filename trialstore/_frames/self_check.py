"""Try this package on loops of its own, so that it refuses a Python that it would misread."""

import platform
import sys
from collections.abc import Iterator
from functools import cache
from typing import Any

from trialstore._errors import LostStateError
from trialstore._frames.loops import ForStatement, Left
from trialstore._frames.variables import Variables


@cache
def check() -> None:
    """Raise `LostStateError` unless frames and bytecode work here as this package expects."""
    try:
        is_right = _observe() == _EXPECTED
    except Exception as error:
        raise _refusal() from error
    if not is_right:
        raise _refusal()


def _refusal() -> LostStateError:
    return LostStateError(
        f"This trialstore can't keep a loop's variables on {platform.python_implementation()} "
        f"{platform.python_version()}, whose frames or bytecode it does not understand. Use "
        "CPython 3.10 to 3.14, or upgrade trialstore."
    )


_EXPECTED = [
    (["captured", "on_error", "seen", "total"], None),
    Left.BY_CHOICE,
    (11, 20),
    (["on_error", "seen"], "enumerate"),
    Left.BY_ERROR,
]


def _observe() -> list[Any]:
    seen: list[Any] = []
    total = 0
    captured = 0
    on_error = 0
    try:
        for item in _probe(seen, {"total": 10, "captured": 20}):
            temporary = item + 1
            total += temporary
            break
        seen.append((total, (lambda: captured)()))
    except KeyError:
        seen.append(on_error)
    try:
        for index, _ in enumerate(_probe(seen, {})):
            raise KeyError(index)
    except KeyError:
        return seen[on_error:]
    return []


def _probe(seen: list[Any], changes: dict[str, int]) -> Iterator[int]:
    statement = ForStatement(sys._getframe(1))
    variables = Variables(sys._getframe(1))
    seen.append((sorted(variables.needed), statement.restarting_wrapper()))
    variables.write(changes)
    try:
        yield 0
    except GeneratorExit:
        seen.append(statement.how_left(sys._getframe(1))[0])
