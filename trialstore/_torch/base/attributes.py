"""Read and set any object's attributes, without running its own ``__getattr__`` or the like."""

from collections import OrderedDict
from collections.abc import Mapping
from contextlib import suppress
from types import CellType, MemberDescriptorType
from typing import Any

from torch import nn

from trialstore._torch.base import naming


def _slots(kind: type) -> dict[str, Any]:
    if not hasattr(kind, "__slots__"):
        return {}
    declaring = [base for base in kind.__mro__ if "__slots__" in vars(base)]
    members = (item for base in declaring for item in vars(base).items())
    return {name: slot for name, slot in members if type(slot) is MemberDescriptorType}


def _dict_of(obj: Any) -> dict[str, Any]:
    if not type(obj).__dictoffset__:
        return {}
    try:
        return object.__getattribute__(obj, "__dict__")  # type: ignore[no-any-return]
    except AttributeError:
        return {}


def of(obj: Any) -> Mapping[str, Any]:
    """As ``vars``, for any object, and with its slots."""
    slots = _slots(type(obj))
    if not slots:
        return _dict_of(obj)
    found = dict(_dict_of(obj))
    for name, slot in slots.items():
        with suppress(AttributeError):  # it is not set
            found[name] = slot.__get__(obj)
    return found


def put(obj: Any, name: str, value: Any) -> None:
    """Set an attribute, a layer's buffer or child, or the value in a closure's cell."""
    if isinstance(obj, CellType):
        obj.cell_contents = value
    elif name in _slots(type(obj)):
        _slots(type(obj))[name].__set__(obj, value)
    elif isinstance(obj, nn.Module) and _is_registered(obj, name, value):
        nn.Module.__setattr__(obj, name, value)
    else:
        _dict_of(obj)[name] = value


def _is_registered(layer: nn.Module, name: str, value: Any) -> bool:
    tables = naming.buffers(layer), naming.parameters(layer), naming.children(layer)
    return isinstance(value, nn.Module | nn.Parameter) or any(name in table for table in tables)


def remove(obj: Any, name: str) -> None:
    """Delete an attribute, if it is there."""
    if name in _slots(type(obj)):
        with suppress(AttributeError):
            _slots(type(obj))[name].__delete__(obj)
    elif isinstance(obj, nn.Module) and name in naming.children(obj):
        nn.Module.__delattr__(obj, name)
    else:
        _dict_of(obj).pop(name, None)


def dict_base(mapping: dict[Any, Any]) -> Any:
    """The class whose methods reach a dict's entries, past those of a subclass."""
    return OrderedDict if isinstance(mapping, OrderedDict) else dict


def has_state_dict(obj: Any) -> bool:
    """Whether it has ``state_dict`` and ``load_state_dict``."""
    try:
        return all(callable(getattr(obj, name)) for name in ("state_dict", "load_state_dict"))
    except (AttributeError, KeyError):  # a dict whose keys are attributes raises the second
        return False
