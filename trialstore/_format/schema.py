"""Say what shape a JSON value must have. A schema is a function that says whether one has it."""

import math
from collections.abc import Callable, Iterable
from typing import Any

Schema = Callable[[Any], bool]

MAX_DEPTH = 100
MAX_COUNT = 2**53
_NESTING = frozenset({list, dict})


def _passing(schema: Schema, kinds: Iterable[type]) -> Schema:
    """Note the types of which every value passes, so that a large store is spared most calls."""
    vars(schema)["passes"] = frozenset(kinds)
    return schema


def _passes(schema: Schema) -> frozenset[type]:
    return getattr(schema, "passes", frozenset())


def of_type(*kinds: type) -> Schema:
    """Exactly, so that True is no int."""
    return _passing(lambda value: type(value) in kinds, kinds)


text = of_type(str)
flag = of_type(bool)
mapping = of_type(dict)


def count(value: Any) -> bool:
    return type(value) is int and 0 <= value <= MAX_COUNT


def number(value: Any) -> bool:
    """One that fits a float."""
    return type(value) is float or (type(value) is int and abs(value) < 2**1023)


def finite(value: Any) -> bool:
    return number(value) and math.isfinite(value)


def shallow(value: Any, depth: int = MAX_DEPTH) -> bool:
    """Whether any code can walk it without running out of stack."""
    if type(value) not in _NESTING:
        return True
    items = value if type(value) is list else value.values()
    if depth <= 0 or _NESTING.isdisjoint(map(type, items)):
        return depth > 0
    return all(shallow(item, depth - 1) for item in items)


def nullable(schema: Schema) -> Schema:
    return _passing(lambda value: value is None or schema(value), {type(None), *_passes(schema)})


def list_of(schema: Schema) -> Schema:
    return lambda value: type(value) is list and all(map(schema, value))


def dict_of(schema: Schema, keys: Callable[[str], object] = text) -> Schema:
    return lambda value: (
        type(value) is dict
        and (not value or (all(map(keys, value)) and all(map(schema, value.values()))))
    )


class Fields:
    """An object with these fields. One whose name ends in "?" may be absent; others are ignored."""

    def __init__(self, schemas: dict[str, Schema]) -> None:
        self._fields = [(k.rstrip("?"), k.endswith("?"), v, _passes(v)) for k, v in schemas.items()]

    def _fault(self, value: Any) -> str | None:
        if type(value) is not dict:
            return "it is not a JSON object"
        for name, is_optional, schema, passes in self._fields:
            if name not in value:
                if not is_optional:
                    return f"it has no {name!r}"
            elif type(field := value[name]) not in passes and not schema(field):
                inner = schema._fault(field) if isinstance(schema, Fields) else None  # noqa: SLF001
                return f"in its {name!r}, {inner}" if inner else f"its {name!r} is malformed"
        return None

    def __call__(self, value: Any) -> bool:
        return self._fault(value) is None

    def check(self, value: Any) -> None:
        """Raises ValueError, which names the field."""
        if fault := self._fault(value):
            raise ValueError(fault)
