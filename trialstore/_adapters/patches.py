"""Change single objects of a trainer for as long as it trains."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial, reduce
from typing import Any

Method = Callable[..., Any]


def missing(obj: Any, *names: str) -> list[str]:
    """Those of the dotted `names` that `obj` lacks."""
    absent = object()

    def find(name: str) -> Any:
        return reduce(lambda inner, part: getattr(inner, part, absent), name.split("."), obj)

    return [name for name in names if find(name) is absent]


class Patches(ExitStack):
    """Changes to the attributes of single objects, which are undone when this is closed."""

    def set(self, obj: Any, name: str, value: Any) -> None:
        if name in vars(obj):
            self.callback(setattr, obj, name, vars(obj)[name])
        else:
            self.callback(delattr, obj, name)
        setattr(obj, name, value)

    def wrap(self, obj: Any, name: str, wrapper: Method) -> None:
        """Have a method call `wrapper` instead, with the method as its first argument."""
        self.set(obj, name, partial(wrapper, getattr(obj, name)))

    def disable(self, obj: Any, name: str) -> None:
        """Have a method do nothing."""
        self.set(obj, name, lambda *arguments, **options: None)
