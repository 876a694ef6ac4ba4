"""Read from a function's bytecode which names it uses, and which it will still need."""

from __future__ import annotations

import dis
import re
from bisect import bisect_right
from collections.abc import Iterator
from functools import cached_property, lru_cache
from types import CodeType, FrameType
from typing import NamedTuple

# One instruction may do two of these, as STORE_FAST_LOAD_FAST does.
_ACCESS = re.compile("(LOAD|STORE|DELETE)_(?:FROM_DICT_OR_|CLASS)?(FAST|NAME|DEREF|CLOSURE|GLOBAL)")
_NO_NEXT = (
    "RETURN_VALUE",
    "RETURN_CONST",
    "RAISE_VARARGS",
    "RERAISE",
    "JUMP_FORWARD",
    "JUMP_BACKWARD",
    "JUMP_ABSOLUTE",
)
_JUMPS = frozenset(dis.hasjrel) | frozenset(dis.hasjabs)
_KEEPING_THE_TOP = ("COPY", "DUP_TOP", "EXTENDED_ARG", "BINARY_SUBSCR", "NOP")
_UNINITIALIZED = frozenset({"empty", "empty_like", "new_empty"})
_READS_EVERY_VARIABLE = frozenset({"locals", "eval", "exec"})


class Access(NamedTuple):
    """One instruction's use of a variable."""

    name: str
    is_store: bool
    is_global: bool


class Mention(NamedTuple):
    """One instruction's use of an expression such as ``self.state["best"]``."""

    instruction: int
    chain: tuple[str, ...]  # the variable, and then each attribute or key
    is_store: bool


def _accesses(instruction: dis.Instruction) -> list[Access]:
    found = _ACCESS.findall(instruction.opname)
    names = instruction.argval if len(found) > 1 else [instruction.argval]
    return [
        Access(name, verb == "STORE", scope == "GLOBAL")
        for (verb, scope), name in zip(found, names, strict=False)
    ]


def _constant_text(constant: object) -> str:
    if isinstance(constant, CodeType):
        return read(constant).signature
    if isinstance(constant, frozenset):  # its order differs between processes
        return repr(sorted(map(repr, constant)))
    return repr(constant)


class Code:
    """The instructions of one function, class body or module. Get one from `read`."""

    def __init__(self, code: CodeType) -> None:
        self.source = code
        self.name = code.co_name
        self.instructions = list(dis.get_instructions(code))
        self.accesses = [_accesses(instruction) for instruction in self.instructions]
        self._offsets = [instruction.offset for instruction in self.instructions]

    def index_of(self, frame: FrameType) -> int:
        """The instruction that a frame of this code is at."""
        index = max(0, bisect_right(self._offsets, frame.f_lasti) - 1)
        while self.instructions[index].opname == "EXTENDED_ARG":
            index += 1
        return index

    @cached_property
    def lines(self) -> list[int]:
        """Each instruction's line. One that has none gets that of the instruction before."""
        ranges = [(start, line) for start, _, line in self.source.co_lines() if line is not None]
        starts = [start for start, _ in ranges]
        return [ranges[max(0, bisect_right(starts, offset) - 1)][1] for offset in self._offsets]

    def inner(self) -> Iterator[Code]:
        """The functions that it defines."""
        return (read(each) for each in self.source.co_consts if isinstance(each, CodeType))

    @cached_property
    def all_inner(self) -> list[Code]:
        """The functions that it defines, at any depth."""
        return [each for inner in self.inner() for each in (inner, *inner.all_inner)]

    @cached_property
    def signature(self) -> str:
        """What tells it from other code, in any process and wherever it stands in its file."""
        code = self.source
        names = code.co_name, code.co_names, code.co_varnames, code.co_freevars
        constants = [_constant_text(each) for each in code.co_consts]
        return repr((names, constants, code.co_code))

    def _all_accesses(self) -> Iterator[Access]:
        return (access for accesses in self.accesses for access in accesses)

    @cached_property
    def names(self) -> frozenset[str]:
        """The globals and attributes that it or a function inside it names."""
        return frozenset(self.source.co_names).union(*(inner.names for inner in self.inner()))

    @cached_property
    def globals(self) -> frozenset[str]:
        """The globals that it or a function inside it uses, apart from a module's own code."""
        own = frozenset(access.name for access in self._all_accesses() if access.is_global)
        return own.union(*(inner.globals for inner in self.inner()))

    @cached_property
    def assigned(self) -> frozenset[str]:
        """The variables that it assigns."""
        return frozenset(access.name for access in self._all_accesses() if access.is_store)

    @cached_property
    def loaded(self) -> frozenset[str]:
        """The variables that it reads."""
        return frozenset(access.name for access in self._all_accesses() if not access.is_store)

    @cached_property
    def outer_variables(self) -> frozenset[str]:
        """Its globals, and the variables that it has from the functions around it."""
        return self.globals.union(self.source.co_freevars)

    @cached_property
    def mentions(self) -> list[Mention]:
        """Each read or assignment of a variable, or of an attribute or a constant key in one."""
        found = []
        chain: tuple[str, ...] = ()
        for index, instruction in enumerate(self.instructions):
            name = instruction.argval
            if self.accesses[index]:
                found += [
                    Mention(index, (each.name,), each.is_store) for each in self.accesses[index]
                ]
                chain = () if found[-1].is_store else found[-1].chain
            elif chain and instruction.opname.endswith(("_ATTR", "_METHOD")):
                is_store = instruction.opname == "STORE_ATTR"
                found.append(Mention(index, (*chain, name), is_store))
                chain = () if is_store else (*chain, name)
            elif chain and instruction.opname == "LOAD_CONST" and isinstance(name, str):
                following = self.instructions[index + 1]
                found.append(Mention(index, (*chain, name), following.opname == "STORE_SUBSCR"))
                is_read = following.opname == "BINARY_SUBSCR" or following.argrepr == "[]"
                chain = (*chain, name) if is_read else ()
            elif (
                not instruction.opname.startswith(_KEEPING_THE_TOP) and instruction.argrepr != "[]"
            ):
                chain = ()
        return found

    @cached_property
    def guarded_updates(self) -> dict[int, frozenset[int]]:
        """The branches that assign what their condition has read, as ``if loss < best:`` does.

        Each has the instructions that run only on that branch, by the instruction that reads.
        """
        stores: dict[tuple[str, ...], set[int]] = {}
        for index, chain, is_store in self.mentions:
            before = self.instructions[index - 1]
            is_augmented = before.opname.startswith("INPLACE") or before.argrepr.endswith("=")
            if is_store and not is_augmented:
                stores.setdefault(chain, set()).add(index)
        return {
            index: branch
            for index, chain, is_store in self.mentions
            if chain in stores and not is_store and (chain[1:] or chain[0] in self.outer_variables)
            for branch in self._branches_after(index)
            if branch & stores[chain]
        }

    def _branches_after(self, index: int) -> list[frozenset[int]]:
        """What runs on only one side of the next condition, until a loop goes round."""
        jumps = (each for each in self.instructions[index:] if each.opcode in _JUMPS)
        jump = next(jumps, None)
        if jump is None or not jump.opname.startswith("POP_JUMP"):
            return []
        at = self._offsets.index(jump.offset)
        sides = [at + 1, self._offsets.index(jump.argval)]
        one, other = (self._reached_from(side, beyond=at) for side in sides)
        return [frozenset(one - other), frozenset(other - one)]

    def names_in_loop(self, index: int) -> set[str]:
        """The variables in the body of the ``for`` at that instruction, or else all of them."""
        if self.instructions[index].opname != "FOR_ITER":
            return set(self.loaded)
        end = self._offsets.index(self.instructions[index].argval)
        return {access.name for accesses in self.accesses[index:end] for access in accesses}

    @cached_property
    def uninitialized(self) -> frozenset[str]:
        """The variables and attributes that get the result of a call such as ``np.empty``."""
        found = set()
        is_empty = False
        for instruction, accesses in zip(self.instructions, self.accesses, strict=True):
            if instruction.opname == "STORE_ATTR" or (accesses and accesses[0].is_store):
                if is_empty:
                    found.add(accesses[0].name if accesses else instruction.argval)
                is_empty = False
            elif instruction.opname.startswith("LOAD_") and isinstance(instruction.argval, str):
                is_empty |= instruction.argval in _UNINITIALIZED
        return frozenset(found)

    @cached_property
    def reads_every_variable(self) -> bool:
        return not _READS_EVERY_VARIABLE.isdisjoint(self.loaded)

    def live_after(self, index: int) -> frozenset[str]:
        """The variables that may be read after that instruction, before they are assigned."""
        return frozenset().union(*(self._live[later] for later in self._successors[index]))

    def names_after(self, index: int) -> set[str]:
        """The names in the code that may run after that instruction, or after the loop there."""
        instruction = self.instructions[index]
        is_loop = instruction.opname == "FOR_ITER"
        first = self._offsets.index(instruction.argval) if is_loop else index + 1
        values = (self.instructions[each].argval for each in self._reached_from(first))
        return {value for value in values if isinstance(value, str)}

    def assigned_after(self, index: int) -> set[str]:
        """The variables that it or a function inside it may assign from that instruction on."""
        later = (access for each in self._reached_from(index) for access in self.accesses[each])
        own = {access.name for access in later if access.is_store}
        return own.union(*(inner.assigned & inner.outer_variables for inner in self.all_inner))

    def _reached_from(self, index: int, beyond: int = -1) -> set[int]:
        """The instructions that may run from that one on, without going back to `beyond`."""
        pending = [index] if index > beyond else []
        reached = set(pending)
        while pending:
            later = {each for each in self._successors[pending.pop()] if each > beyond} - reached
            reached |= later
            pending += later
        return reached

    @cached_property
    def _successors(self) -> list[set[int]]:
        index_at = {offset: index for index, offset in enumerate(self._offsets)}
        successors: list[set[int]] = [set() for _ in self.instructions]
        for index, instruction in enumerate(self.instructions):
            if not instruction.opname.startswith(_NO_NEXT) and index + 1 < len(successors):
                successors[index].add(index + 1)
            if instruction.opcode in _JUMPS:
                successors[index].add(index_at[instruction.argval])
        for start, end, handler in self._handlers():
            for index in range(index_at[start], bisect_right(self._offsets, end - 1)):
                successors[index].add(index_at[handler])
        return successors

    def _handlers(self) -> Iterator[tuple[int, int, int]]:
        """The offsets of each ``try`` or ``with`` block's start, its end and its handler."""
        for entry in getattr(dis.Bytecode(self.source), "exception_entries", ()):
            yield entry.start, entry.end, entry.target
        for instruction in self.instructions:  # Python 3.10 has no table
            if instruction.opname.startswith("SETUP_") and instruction.opcode in _JUMPS:
                yield instruction.offset, instruction.argval, instruction.argval

    @cached_property
    def _live(self) -> list[frozenset[str]]:
        """The variables that are live just before each instruction."""
        live = [frozenset[str]()] * len(self.instructions)
        has_grown = True
        while has_grown:
            has_grown = False
            for index in reversed(range(len(live))):
                names = frozenset().union(*(live[later] for later in self._successors[index]))
                for access in reversed(self.accesses[index]):
                    names = names - {access.name} if access.is_store else names | {access.name}
                if names != live[index]:
                    live[index] = names
                    has_grown = True
        return live


@lru_cache(maxsize=4096)
def read(code: CodeType) -> Code:
    """The analysis of a code object, which is made once."""
    return Code(code)


def at(frame: FrameType) -> tuple[Code, int]:
    """A frame's code, and the index of the instruction that it is at."""
    code = read(frame.f_code)
    return code, code.index_of(frame)


def doing(frame: FrameType) -> str:
    """The name of the instruction that a frame is at."""
    code, index = at(frame)
    return code.instructions[index].opname
