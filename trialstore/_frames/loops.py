"""Tell from the code around a loop how it was left, and whether it can be entered in the middle.

Python drops a loop's iterator in the same way for ``break`` and for an exception. Only the
instruction that the looping frame is at tells them apart, and what it can't tell is `UNSURE`.
"""

from __future__ import annotations

import ast
import linecache
from enum import Enum, auto
from types import FrameType

from trialstore._frames import bytecode, variables

_BREAKING = ("POP_TOP", "POP_ITER")  # neither can raise
_LETTING_GO = ("RETURN_", "END_FOR", "STORE_FAST", "DELETE_FAST")
_SUSPENDED = ("YIELD_", "RESUME")
_COLLECTING = ("LIST_APPEND", "SET_ADD", "MAP_ADD")
_COMPREHENSIONS = ("<listcomp>", "<setcomp>", "<dictcomp>")
# These iterators have a position of their own.
_COUNTING = ("enumerate", "zip", "zip_longest", "islice", "accumulate", "pairwise", "batched")
_LISTING = frozenset({"list", "tuple", "sorted", "set"})
_HANDING_ON = ("tqdm", "itertools", "iter", "track")


class Left(Enum):
    """How a loop was left within a step."""

    BY_CHOICE = auto()  # `break` or `return`
    BY_ERROR = auto()
    UNSURE = auto()


class ForStatement:
    """The code that takes a loop's items: a function, and any generators on the way to it.

    Make it while the loop is being asked for its first item. `frame` is the one that asks.
    """

    def __init__(self, frame: FrameType | None) -> None:
        frames = []
        for each in variables.stack(frame):
            frames.append(each)
            if not variables.is_generator(each):
                break
        at_for = [each for each in frames if bytecode.doing(each) == "FOR_ITER"]
        self._starts = {id(each): bytecode.at(each)[1] for each in at_for}
        self._has_expression = any(map(variables.is_expression, frames))
        self._frames = [each for each in frames if not variables.is_expression(each)]
        self._line = self._frames[-1].f_lineno if self._frames else 0

    def how_left(self, frame: FrameType | None) -> tuple[Left, int]:
        """How `frame` is dropping the iterator, and how many lines below the ``for`` it does so."""
        # A generator that is being closed only passes on what its own consumer did.
        while frame is not None and _is_suspended(frame):
            frame = frame.f_back
        if frame is None or id(frame) not in self._starts:
            return Left.UNSURE, 0
        doing = bytecode.doing(frame)
        if doing in _BREAKING:
            return Left.BY_CHOICE, frame.f_lineno - self._line
        # At the loop's own `for`, something like zip or islice has either run out or raised.
        if bytecode.at(frame)[1] == self._starts[id(frame)] or doing.startswith(_LETTING_GO):
            return Left.UNSURE, 0
        return Left.BY_ERROR, 0

    def restarting_wrapper(self) -> str | None:
        """The name of an iterator around the loop that would count from the start again."""
        for frame in self._frames:
            if id(frame) in self._starts or variables.is_generator(frame):
                wrapper = _wrapper_in(frame, bytecode.at(frame)[1])
                if wrapper is not None:
                    return wrapper
        return None

    def collects_items(self) -> bool:
        """Whether the steps' results pile up out of reach, as in a comprehension or ``sum``."""
        if not self._frames:
            return False
        last = self._frames[-1]
        code, index = bytecode.at(last)
        if id(last) in self._starts:
            return last.f_code.co_name in _COMPREHENSIONS or _is_inlined_comprehension(code, index)
        names = _names_before(code, index)
        return "next" not in names and (self._has_expression or "map" in names)

    def is_listed_ahead(self) -> bool:
        """Whether a call such as ``list`` takes all the items at once, for later use."""
        if not self._frames or id(self._frames[-1]) in self._starts:
            return False
        code, index = bytecode.at(self._frames[-1])
        later = (each.opname for each in code.instructions[index:] if "CALL" not in each.opname)
        return next(later) != "POP_TOP" and not _LISTING.isdisjoint(_names_before(code, index))

    def differs_from_running_out(self, lines_below: int) -> str | None:
        """Why the code would go another way if the loop ran out, in place of being left early.

        `lines_below` is from `how_left`. Without the source there is no telling.
        """
        found = _find_statement(self._frames[-1], self._line) if self._frames else None
        if found is None:
            return None
        loop, following = found
        line = self._line + lines_below
        for node in ast.walk(loop):
            if isinstance(node, ast.Return) and node.lineno <= line <= (node.end_lineno or 0):
                if not _only_returns([*loop.orelse, *following], node):
                    return "it was left by a `return` that differs from the code after it"
                return None
        if not all(map(_only_prints, loop.orelse)):
            return "it was left by `break`, and has an `else` clause"
        return None


def _is_suspended(frame: FrameType) -> bool:
    return variables.is_generator(frame) and bytecode.doing(frame).startswith(_SUSPENDED)


def _names_before(code: bytecode.Code, index: int) -> list[str]:
    """The names in the statement that ends with that instruction, in their order."""
    start = index
    while start and code.lines[start - 1] >= code.lines[index]:
        start -= 1
    names = []
    for each in range(start, index):
        instruction = code.instructions[each]
        names += [access.name for access in code.accesses[each] if not access.is_store]
        if instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            names.append(instruction.argval)
    return names


def _wrapper_in(frame: FrameType, index: int) -> str | None:
    code = bytecode.read(frame.f_code)
    names = [name for name in _names_before(code, index) if name not in _HANDING_ON]
    if not names:
        return None
    ours = next((at for at, name in enumerate(names) if name in ("loop", "steps")), 0)
    # A variable may hold the wrapper.
    held = type(variables.read(frame, names[:1]).get(names[0])).__name__
    wrappers = [name for name in (held, *names[: max(ours, 1)]) if name in _COUNTING]
    if wrappers == ["enumerate"] and not _uses_first_target(code, index):
        return None
    return wrappers[0] if wrappers else None


def _uses_first_target(code: bytecode.Code, index: int) -> bool:
    """Whether the ``i`` of ``for i, item in`` is read."""
    if code.instructions[index + 1].opname != "UNPACK_SEQUENCE" or not code.accesses[index + 2]:
        return True
    name = code.accesses[index + 2][0].name
    return name in code.loaded or name in code.globals


def _is_inlined_comprehension(code: bytecode.Code, index: int) -> bool:
    """From Python 3.12 a comprehension has no frame. Its last act in each turn is to collect."""
    end = code.instructions[index].argval
    body = [each.opname for each in code.instructions[index + 1 :] if each.offset < end]
    acts = [name for name in body if not name.startswith(("JUMP", "END_FOR", "POP_", "EXTENDED"))]
    is_statement = "POP_TOP" in body[-2:] and "END_FOR" not in body[-3:]
    return bool(acts) and acts[-1] in _COLLECTING and not is_statement


def _find_statement(frame: FrameType, line: int) -> tuple[ast.For, list[ast.stmt]] | None:
    """The ``for`` statement at that line, and the statements that follow it in its function."""
    source = "".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals))
    try:
        tree = ast.parse(source)
    except SyntaxError:
        return None
    return _search(tree, line, [])


def _search(
    parent: ast.AST, line: int, after: list[ast.stmt]
) -> tuple[ast.For, list[ast.stmt]] | None:
    if isinstance(parent, ast.FunctionDef):
        after = []
    elif isinstance(parent, ast.For | ast.While):
        after = [parent]  # its next turn follows
    for _, block in ast.iter_fields(parent):
        if not isinstance(block, list):
            continue
        for index, node in enumerate(block):
            if not getattr(node, "lineno", line + 1) <= line <= node.end_lineno:
                continue
            following = [*block[index + 1 :], *after]
            if isinstance(node, ast.For) and line <= (node.iter.end_lineno or 0):
                return node, following
            return _search(node, line, following)
    return None


def _only_prints(statement: ast.stmt) -> bool:
    if not (isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call)):
        return isinstance(statement, ast.Pass)
    called = ast.unparse(statement.value.func)
    return called == "print" or called.endswith((".info", ".debug", ".warning"))


def _only_returns(statements: list[ast.stmt], model: ast.Return) -> bool:
    """Whether those statements do no more than that ``return`` does."""
    first = next((each for each in statements if not _only_prints(each)), ast.Return(None))
    return ast.dump(first) == ast.dump(model)
