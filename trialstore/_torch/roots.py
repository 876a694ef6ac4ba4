"""Make the roots from which a loop's state is reached: tracked objects, variables and globals."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from types import FrameType
from typing import Any

from trialstore._frames import variables
from trialstore._frames.variables import Variables
from trialstore._torch.graph import kinds
from trialstore._torch.graph.baseline import LOOPING, TRACKED, Root
from trialstore._torch.graph.preexisting import Preexisting, Program

_GLOBALS = "<globals>"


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
    """A root for each of the running functions, and one for the globals that they name."""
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
    return [*roots, _of_globals(dict(sorted(namespaces.items())))]


def _of_globals(namespaces: Mapping[str, dict[str, Any]]) -> Root:
    """Trials share the globals, but for those in which this call has stored something."""

    def read() -> dict[str, Any]:
        return {name: space[name] for name, space in namespaces.items() if name in space}

    def write(values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            namespaces[name][name] = value

    names = namespaces.keys()
    return Root(_GLOBALS, read, write, read, names, names, names)
