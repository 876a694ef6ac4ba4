"""Watch the iterators that keep their position out of sight, such as generators.

A few kinds can be advanced to a saved position. Any other that has moved is lost state, unless it
only passes on the batches of a ``StatefulDataLoader``, whose state has the position.
"""

from __future__ import annotations

import gc
import itertools
import operator
import re
from collections import deque
from types import FrameType, GeneratorType
from typing import Any

from trialstore._frames import bytecode
from trialstore._torch.graph.kinds import Kind, kind_of

_DEEPEST = 6
_COUNT = re.compile(r"count\((-?\d+)(?:, (-?\d+))?\)")
_OVER_SEQUENCES = frozenset(map(type, map(iter, ([0], (0,), range(0), "", "é"))))


def _held(iterator: Any) -> list[Any]:
    """The objects that an iterator holds. A generator's are its variables and its open loops."""
    if hasattr(iterator, "__dict__"):
        return list(vars(iterator).values())
    held = gc.get_referents(iterator)
    # In Python 3.10 a generator holds a frame, and zip holds a tuple of iterators.
    boxes = FrameType if isinstance(iterator, GeneratorType) else tuple
    return [*held, *gc.get_referents(*(each for each in held if isinstance(each, boxes)))]


def _inner(iterator: Any) -> list[Any]:
    return [each for each in _held(iterator) if kind_of(each) is Kind.ITERATOR]


def position(iterator: Any, depth: int = _DEEPEST) -> tuple[Any, ...]:
    """A value that changes when the iterator moves. It means nothing in another process."""
    own: list[Any] = [operator.length_hint(iterator, -1)]
    if isinstance(iterator, itertools.count):
        own.append(repr(iterator))
    if isinstance(iterator, GeneratorType):
        own.append(iterator.gi_frame and iterator.gi_frame.f_lasti)
    for each in _held(iterator):
        if kind_of(each) is Kind.ITERATOR and depth:
            own.append(position(each, depth - 1))
        elif not isinstance(each, FrameType | dict):
            own.append(each if type(each) in (int, str) else id(each))
    return tuple(own)


def place(iterator: Any) -> int | None:
    """A number that grows by 1 with each item, for the kinds that `advance` takes."""
    if type(iterator) in _OVER_SEQUENCES:
        return -operator.length_hint(iterator)
    if type(iterator) is itertools.count and (match := _COUNT.fullmatch(repr(iterator))):
        return int(match[1]) // (int(match[2] or 1) or 1)
    return None


def advance(iterator: Any, saved: int) -> bool:
    """Draw items until its `place` is the saved one. Returns whether that could be done."""
    now = place(iterator)
    if now is None or now > saved:
        return False
    deque(itertools.islice(iterator, saved - now), maxlen=0)
    return True


def passed_on(iterator: Any, depth: int = _DEEPEST) -> list[Any]:
    """The iterators of stateful loaders whose batches it passes on, if that is all that it does."""
    if hasattr(iterator, "state_dict"):
        return [iterator]
    if not depth or not _has_no_state_of_its_own(iterator):
        return []
    found = []
    for inner in _inner(iterator):
        if not _only_repeats(inner, iterator):
            more = passed_on(inner, depth - 1)
            if not more:
                return []
            found += more
    return found


def _has_no_state_of_its_own(iterator: Any) -> bool:
    if not isinstance(iterator, GeneratorType):
        return isinstance(iterator, itertools.chain | map)
    if iterator.gi_frame is None:
        return False
    code, index = bytecode.at(iterator.gi_frame)
    return code.live_after(index).isdisjoint(code.assigned)


def _only_repeats(inner: Any, outer: Any) -> bool:
    """Whether it is what makes `outer` go on for ever, as in ``for _ in itertools.count()``."""
    if isinstance(inner, itertools.count) and isinstance(outer, GeneratorType):
        code = bytecode.read(outer.gi_code)
        return bool(code.assigned - code.loaded)
    return isinstance(inner, itertools.repeat) and operator.length_hint(inner, -1) < 0
