"""Read and rebuild a set's hash table, which decides the order of its items.

That order depends on all that was ever added and removed. A loop that trains on ``list(labelled)``
would get other batches after a resume, unless the table came back slot for slot.
"""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from numbers import Number
from typing import Any, NamedTuple

_SMALLEST = 8  # slots
_FILLER = 1 << 60  # plus a slot's number, it is an int that goes into that slot


class SetLayout(NamedTuple):
    """Where the items of a set lie in its table. It is stored as a tuple."""

    size: int
    slots: list[int]  # one for each item
    vacated: list[int]  # the slots whose items were removed, which later insertions step over
    finger: int  # the slot at which `pop` starts to look


class _Fields(ctypes.Structure):
    """CPython's ``PySetObject``, after the header that every object has."""

    _fields_ = (
        ("fill", ctypes.c_ssize_t),
        ("used", ctypes.c_ssize_t),
        ("mask", ctypes.c_ssize_t),
        ("table", ctypes.c_void_p),
        ("hash", ctypes.c_ssize_t),
        ("finger", ctypes.c_ssize_t),
    )


def _fields_of(container: set[Any]) -> _Fields | None:
    """None on a Python that lays a set out otherwise."""
    fields = _Fields.from_address(id(container) + object.__basicsize__)
    size = fields.mask + 1
    is_power_of_two = size >= _SMALLEST and size.bit_count() == 1
    is_right = is_power_of_two and set.__len__(container) == fields.used <= fields.fill < size
    return fields if is_right else None


def _has_fixed_hash(item: Any) -> bool:
    """Whether every process hashes it alike, as it does numbers and does not strings."""
    if isinstance(item, tuple):
        return all(map(_has_fixed_hash, item))
    return isinstance(item, Number) and item == item  # NaN is hashed by its address


def layout_of(container: Any, items: Sequence[Any]) -> tuple[Any, ...] | None:
    """The `SetLayout` of a set of those items, or None if another process could not have it."""
    if not isinstance(container, set) or not all(map(_has_fixed_hash, items)):
        return None
    fields = _fields_of(container)
    if fields is None:
        return None
    size = fields.mask + 1
    keys_and_hashes = (ctypes.c_size_t * (2 * size)).from_address(fields.table)
    keys = keys_and_hashes[::2]
    slot_of = {key: slot for slot, key in enumerate(keys) if key}
    slots = [slot_of[id(item)] for item in items]
    taken = set(slots)
    vacated = [slot for slot, key in enumerate(keys) if key and slot not in taken]
    return tuple(SetLayout(size, slots, vacated, fields.finger))


def fill(container: set[Any], items: Sequence[Any], saved: Sequence[Any]) -> None:
    """Make `items` the set's own, each in the slot that the saved `SetLayout` has for it."""
    layout = SetLayout(*saved)
    set.clear(container)
    _reserve(container, layout)
    # With every other slot on its way taken, an item can only go where its filler was.
    for slot, item in zip(layout.slots, items, strict=True):
        set.remove(container, _FILLER + slot)
        set.add(container, item)
    for slot in layout.vacated:
        set.remove(container, _FILLER + slot)
    if (fields := _fields_of(container)) is not None:
        fields.finger = layout.finger


def _reserve(container: set[Any], layout: SetLayout) -> None:
    """Give an empty set a table of the layout's size, with a filler in each slot that is in use."""
    fillers = [_FILLER + slot for slot in (*layout.slots, *layout.vacated)]
    if layout.size > _SMALLEST:
        # An update from a set makes room for twice the items of both, even if they are the same.
        # So an eighth of the slots, which is the least that is ever in use, gives the whole size.
        eighth = fillers[: layout.size // 8]
        set.update(container, set(eighth[: len(eighth) // 2 + 1]))
        set.update(container, eighth)
        if layout.size == 2 * _SMALLEST:  # two items are too few to make the smallest table grow
            set.add(container, None)
            set.remove(container, None)
        set.update(container, set(eighth))
    set.update(container, fillers)
