"""Read and write the variables of functions that are running."""

from __future__ import annotations

import ctypes
import inspect
import sys
from collections.abc import Collection, Iterator, Mapping
from types import FrameType
from typing import Any

from trialstore._frames import bytecode

# Before Python 3.13, ``f_locals`` is a copy that the frame keeps.
_HAS_COPY = sys.version_info < (3, 13)


def stack(frame: FrameType | None) -> Iterator[FrameType]:
    """A frame and its callers."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def up_to(frame: FrameType, outer: Collection[FrameType]) -> list[FrameType]:
    """A frame and its callers, up to the first that is among `outer`.

    If none is, as on another thread, it is that frame alone.
    """
    found = []
    for each in stack(frame):
        if not is_expression(each):
            found.append(each)
        if each in outer:
            return found
    return found[:1]


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def is_ours(frame: FrameType) -> bool:
    return module_of(frame).startswith("trialstore.")


def is_generator(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & inspect.CO_GENERATOR)


def is_expression(frame: FrameType) -> bool:
    """Whether it runs a generator expression.

    Such a frame must not be kept, or the iterator in it would outlive a ``break``.
    """
    return frame.f_code.co_name == "<genexpr>"


def is_top_level(frame: FrameType) -> bool:
    """Whether it runs a script, a notebook's cell or a class body, and not a function."""
    return not frame.f_code.co_flags & inspect.CO_OPTIMIZED


def read(frame: FrameType, names: Collection[str] | None = None) -> dict[str, Any]:
    """Those of `names` that are set, or by default every variable."""
    found = _pick(frame.f_locals, names)
    _empty_copy(frame)
    return found


def _pick(values: Mapping[str, Any], names: Collection[str] | None) -> dict[str, Any]:
    return dict(values) if names is None else {k: values[k] for k in names if k in values}


def write(frame: FrameType, changes: Mapping[str, Any]) -> None:
    frame.f_locals.update(changes)
    if _HAS_COPY and not is_top_level(frame):
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
    _empty_copy(frame)


def _empty_copy(frame: FrameType) -> None:
    """Keep the frame's copy from holding the last batch, or the last model, for another step."""
    # A debugger writes the copy back, so then it must stay whole.
    if _HAS_COPY and not is_top_level(frame) and frame.f_trace is None:
        values = frame.f_locals
        # The frame, this function and the call refer to it. One more is the user's ``locals()``.
        if sys.getrefcount(values) <= 3:
            values.clear()


class Variables:
    """The variables of one running function that matter after the point that it has reached.

    Attributes:
        needed: Those that its code may read before it assigns them.
        names: Those, and the ones that other code may read, such as a closure or a later cell.
    """

    def __init__(self, frame: FrameType, read_by_functions: Collection[str] = ()) -> None:
        self._frame = frame
        code, index = bytecode.at(frame)
        self.code = code
        self.index = index
        self.function = frame.f_code
        self.is_top_level = is_top_level(frame)
        self.needed = code.live_after(index)
        if self.is_top_level:
            self.needed |= code.globals.union(read_by_functions)
            self.known = self.needed | code.assigned | code.loaded
            # A notebook runs each statement of a cell as code of its own.
            is_cell = frame.f_globals.get("__file__") != frame.f_code.co_filename
            others = code.assigned if is_cell else frozenset()
        else:
            others = frozenset(frame.f_code.co_cellvars)
            self.known = others.union(frame.f_code.co_varnames, frame.f_code.co_freevars)
            self.needed &= self.known
        self.names = sorted(self.known if code.reads_every_variable else self.needed | others)

    def read(self) -> dict[str, Any]:
        return read(self._frame, self.names)

    def read_all(self) -> dict[str, Any]:
        """Every variable that its code names, needed or not."""
        return read(self._frame, self.known)

    def write(self, changes: Mapping[str, Any]) -> None:
        write(self._frame, changes)

    @property
    def globals(self) -> dict[str, Any]:
        return self._frame.f_globals
