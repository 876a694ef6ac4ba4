"""Tell the user's classes and attributes from a framework's bookkeeping."""

import argparse
import inspect
import sys
import sysconfig
from collections.abc import Iterator, MutableMapping
from types import CodeType, MemberDescriptorType, SimpleNamespace
from typing import Any, cast
from weakref import WeakKeyDictionary

# Their private attributes are caches, hooks and handles, which each process makes for itself.
_FRAMEWORKS = frozenset(
    {"torch", "torchdata", "accelerate", "transformers", "peft", "trialstore"}
    | {"lightning", "lightning_fabric", "pytorch_lightning"}
)
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_names: WeakKeyDictionary[type, frozenset[str]] = WeakKeyDictionary()


def package_of(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


def is_framework(kind: type) -> bool:
    return package_of(kind) in _FRAMEWORKS


def is_users(kind: type) -> bool:
    """Whether it is from the user's own code. An installed one may be a logger, or a client."""
    if kind in (SimpleNamespace, argparse.Namespace):
        return True
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    if is_framework(kind) or file is None:
        return not is_framework(kind) and package_of(kind) not in sys.stdlib_module_names
    is_installed = "site-packages" in file or "dist-packages" in file
    return kind.__module__ == "__main__" or not (is_installed or file.startswith(_STANDARD_LIBRARY))


class _Slots(MutableMapping[str, Any]):
    def __init__(self, obj: Any) -> None:
        members = (item for base in type(obj).__mro__ for item in vars(base).items())
        self._obj = obj
        self._slots = {name: slot for name, slot in members if type(slot) is MemberDescriptorType}

    def __getitem__(self, name: str) -> Any:
        try:
            return self._slots[name].__get__(self._obj)
        except AttributeError:
            raise KeyError(name) from None

    def __setitem__(self, name: str, value: Any) -> None:
        self._slots[name].__set__(self._obj, value)

    def __delitem__(self, name: str) -> None:
        self._slots[name].__delete__(self._obj)

    def __iter__(self) -> Iterator[str]:
        return (name for name in self._slots if name in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)


def attributes(obj: Any) -> MutableMapping[str, Any]:
    """As ``vars``, for any object. It never runs a ``__getattr__``."""
    if type(obj).__dictoffset__:
        return cast(dict[str, Any], vars(obj))
    return _Slots(obj) if hasattr(type(obj), "__slots__") else {}


def private_names(kind: type) -> frozenset[str]:
    """The names that its methods use, other than the methods that it has from a framework."""
    if (names := _names.get(kind)) is None:
        own = [vars(base) for base in kind.__mro__ if not is_framework(base)]
        members = (member for namespace in own for member in namespace.values())
        functions = (m.fset or m.fget if isinstance(m, property) else m for m in members)
        codes = (inspect.unwrap(f) for f in functions if inspect.isfunction(f))
        used = (_used(f.__code__) for f in codes if inspect.isfunction(f))
        names = _names[kind] = frozenset().union(*used)
    return names


def _used(code: CodeType) -> set[str]:
    names = {name for name in (*code.co_names, *code.co_consts) if isinstance(name, str)}
    return names.union(*(_used(inner) for inner in code.co_consts if isinstance(inner, CodeType)))
