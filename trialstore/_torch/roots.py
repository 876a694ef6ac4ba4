"""Make the roots from which a loop's state is reached: tracked objects, variables and globals."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from types import FrameType, FunctionType
from typing import Any

from trialstore._frames import variables
from trialstore._frames.variables import Variables
from trialstore._torch.graph import kinds
from trialstore._torch.graph.baseline import LOOPING, TRACKED, Root
from trialstore._torch.graph.preexisting import Preexisting, Program

_GLOBALS = "<globals>"
_ATTRIBUTES = "<attributes>"


def of_tracked(objects: dict[str, Any]) -> Root:
    def read() -> dict[str, Any]:
        return dict(sorted(objects.items()))  # so that no address depends on the caller's order

    names = objects.keys()
    return Root(TRACKED, read, objects.update, read, names, names)


def running(frames: Sequence[FrameType], preexisting: Preexisting) -> list[Variables]:
    """The variables of the frames between a loop and its run, less those of progress bars."""
    return [
        Variables(frame, preexisting.globals.keys())
        for frame in frames
        if not variables.is_ours(frame) and not kinds.is_handles_module(variables.module_of(frame))
    ]


def of_functions(program: Program) -> list[Root]:
    """A root for each running function, and for the globals and class variables that they name."""
    functions = program.functions
    preexisting = program.preexisting
    roots: list[Root] = []
    for function in functions:
        name = function.function.co_name if roots else LOOPING
        while any(root.name == name for root in roots):
            name += "'"
        if function.is_top_level:
            shared = function.known - function.code.assigned
        elif function.function in preexisting.functions:
            shared = frozenset(function.function.co_freevars)
        else:
            shared = frozenset()
        known = function.known
        read_all = function.read_all
        roots.append(
            Root(name, function.read, function.write, read_all, known, function.needed, shared)
        )
    if not functions:
        return roots
    namespaces = dict(preexisting.globals)
    for function in functions:
        namespaces.update(dict.fromkeys(function.code.globals, function.globals))
    roots.append(_of_globals(dict(sorted(namespaces.items()))))
    if own := program.own_attributes():
        roots.append(_of_attributes(own, program.ignore))
    return roots


def _of_globals(namespaces: Mapping[str, dict[str, Any]]) -> Root:
    """Trials share the globals, but for those in which this call has stored something."""

    def read() -> dict[str, Any]:
        return {name: space[name] for name, space in namespaces.items() if name in space}

    def write(values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            namespaces[name][name] = value

    names = namespaces.keys()
    return Root(_GLOBALS, read, write, read, names, names, names)


def _of_attributes(own: Sequence[tuple[Any, str]], ignore: Sequence[str]) -> Root:
    """The attributes of classes and modules, each under a name such as ``Config.lr``."""
    places = {
        f"{holder.__name__}.{name}": (holder, name)
        for holder, name in own
        if holder.__name__ not in ignore and f"{holder.__name__}.{name}" not in ignore
    }

    def read() -> dict[str, Any]:
        present = (key for key, (holder, name) in places.items() if name in vars(holder))
        values = {key: vars(places[key][0])[places[key][1]] for key in sorted(present)}
        return {key: value for key, value in values.items() if not _is_part_of_a_class(value)}

    def write(values: Mapping[str, Any]) -> None:
        for key, value in values.items():
            setattr(*places[key], value)

    return Root(_ATTRIBUTES, read, write, read, places.keys(), places.keys())


def _is_part_of_a_class(value: Any) -> bool:
    """Whether it is a property or the like, and so no state."""
    return hasattr(type(value), "__get__") and type(value) is not FunctionType
