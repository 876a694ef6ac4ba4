"""Frames and bytecode differ between versions of Python, so `make pythons` runs this on each.

It needs only the standard library and pytest. That is why it tests this private package directly.
"""

import gc
import itertools
import sys
import weakref

import pytest

from trialstore._errors import LostStateError
from trialstore._frames import bytecode, self_check, variables
from trialstore._frames.loops import ForStatement, Left
from trialstore._frames.resets import Resets


class Probe:
    """An iterable that notes what this package makes of the code around it."""

    def __init__(self, **changes):
        self._changes = changes

    def __iter__(self):
        self.statement = ForStatement(sys._getframe(1))
        own = variables.Variables(sys._getframe(1))
        self.needed = sorted(own.needed - {"probe"})
        self.wrapper = self.statement.restarting_wrapper()
        self.collects = self.statement.collects_items()
        if self._changes:
            own.write(self._changes)
        del own  # it would keep a generator expression, and so this iterator, alive
        try:
            yield 1
            yield 2
        except GeneratorExit:
            self.left, self.lines_below = self.statement.how_left(sys._getframe(1))
            raise

    def steps(self):
        return self


def test_temporaries_are_not_needed_and_what_is_carried_is():
    best, unused, last = 0, 0, None
    for item in (probe := Probe()):
        batch = unused = item * 2
        if batch > best:
            best, last = batch, item
    assert (last, probe.needed) == (2, ["best", "last"])
    unused = None
    assert unused is None


def test_a_variable_that_only_a_handler_or_a_finally_reads_is_needed():
    def function(probe):
        on_error = at_end = 0
        try:
            try:
                for _ in probe:
                    pass
            except KeyError:
                return on_error
        finally:
            print(at_end)

    function(probe := Probe())
    assert probe.needed == ["at_end", "on_error"]


def test_variables_cells_and_unset_variables_can_be_written():
    def function():
        plain = captured = 0
        for step in Probe(plain=1, captured=2, unset=3):
            if step > 5:
                unset = 0
        return plain, (lambda: captured)(), unset

    assert function() == (1, 2, 3)


def test_a_function_with_hundreds_of_variables_and_a_long_body():
    names = [f"v{index}" for index in range(300)]
    lines = ["def function(probe):", *(f"    {name} = 0" for name in names), "    for _ in probe:"]
    lines += [*(f"        {name} += 1" for name in names), "        break", "    return v299"]
    exec("\n".join(lines), namespace := {})
    assert namespace["function"](probe := Probe(v299=10)) == 11
    assert (probe.needed, probe.left) == (sorted(names), Left.BY_CHOICE)


def test_a_scripts_top_level():
    source = "def f(): return used\nused = total = 0\nfor x in probe:\n    total += x\nf()"
    exec(source, namespace := {"probe": Probe(total=10)})
    assert (namespace["total"], namespace["probe"].needed) == (13, ["f", "total", "used"])


def test_reading_the_variables_keeps_none_alive_and_leaves_the_users_locals_whole():
    class Large:
        pass

    def function():
        large = Large()
        reference = weakref.ref(large)
        variables.read(sys._getframe())
        del large
        gc.collect()
        is_freed = reference() is None
        own = locals()
        variables.read(sys._getframe())
        return is_freed, "reference" in own

    assert function() == (True, True)


def _breaks(probe):
    for _ in probe:
        break


def _returns(probe):
    for item in probe:
        if item:
            return item + 1
    return None


def _raises(probe):
    try:
        for _ in probe:
            raise KeyError
    except KeyError:
        pass


def _is_cut_short(probe):
    for _ in itertools.islice(probe, 1):
        pass


def _breaks_around_a_generator(probe):
    for _ in (item for item in probe):
        break


@pytest.mark.parametrize(
    ("function", "left"),
    [
        (_breaks, Left.BY_CHOICE),
        (_returns, Left.BY_CHOICE),
        (_raises, Left.BY_ERROR),
        (_is_cut_short, Left.UNSURE),
        (_breaks_around_a_generator, Left.BY_CHOICE),
    ],
)
def test_how_a_loop_was_left(function, left):
    function(probe := Probe())
    assert probe.left is left


def test_a_return_that_differs_from_the_code_after_the_loop_is_found():
    _returns(probe := Probe())
    assert "return" in probe.statement.differs_from_running_out(probe.lines_below)
    _breaks(probe := Probe())
    assert probe.statement.differs_from_running_out(probe.lines_below) is None


@pytest.mark.parametrize(
    ("header", "wrapper"),
    [
        ("for i, x in enumerate(probe.steps()): print(i)", "enumerate"),
        ("for i, x in enumerate(probe): print(x)", None),
        ("for i, x in zip('ab', probe): pass", "zip"),
        ("for i, x in iter(enumerate(\n        probe)): print(i)", "enumerate"),
        ("for x in probe.steps() or enumerate(''): print(x)", None),
        ("held = enumerate(probe)\n    for pair in held: print(pair)", "enumerate"),
    ],
)
def test_a_wrapper_that_would_count_anew_is_found(header, wrapper):
    exec(f"def function(probe):\n    {header}", namespace := {})
    namespace["function"](probe := Probe())
    assert probe.wrapper == wrapper


@pytest.mark.parametrize(
    ("statement", "collects"),
    [
        ("[x for x in probe]", True),
        ("{x: 1 for x in probe if x}", True),
        ("sum(x for x in probe)", True),
        ("list(map(abs, probe))", True),
        ("list(probe)", False),
        ("for x in probe: y = [z for z in 'ab']", False),
        ("for x in probe: [print(z) for z in 'ab']", False),
        ("for x in probe: [*'ab', x]", False),
        ("for x in (z for z in probe): pass", False),
    ],
)
def test_a_loop_whose_results_pile_up_out_of_reach_is_found(statement, collects):
    exec(f"def function(probe):\n    {statement}", namespace := {})
    namespace["function"](probe := Probe())
    assert probe.collects is collects


def test_what_a_function_starts_afresh():
    class Objective:
        def __init__(self):
            self.calls, self.state, self.history, self.log = 0, {"total": 0}, [], []

        def prepare(self):
            self.best, self.stale = 0, 0
            self.history.clear()

        def __call__(self):
            self.prepare()
            self.calls += 1
            self.state["seen"] = 0
            self.state["total"] += 1
            self.log.append(None)
            return Resets([variables.Variables(sys._getframe())], lambda obj: True)

    resets = (objective := Objective())()
    assert [name for name in vars(objective) if resets.has(objective, name)] == ["best", "stale"]
    assert [key for key in objective.state if resets.has(objective.state, key)] == ["seen"]
    assert resets.objects == {id(objective.history)}


def test_what_is_assigned_with_a_record_of_all_trials_is_not_started_afresh():
    class Objective:
        def __init__(self):
            self.model = self.calls = self.record = self.record_step = self.done = 0
            self.best = self.best_step = self.last = self.stale = self.worst = self.worst_step = 0

        def __call__(self, losses):
            if self.done:
                return None
            if self.model is not None:
                print(self.model)
            self.model = None
            self.calls += 1
            self.best = 9
            self.stale = 0
            for step, loss in enumerate(losses):
                self.last = loss
                resets = Resets([variables.Variables(sys._getframe())], lambda obj: True)
                if loss < self.best:
                    self.best = loss
                    self.best_step = step
                if self.record is None or loss < self.record:
                    self.record_step = step
                    self.record = loss
                if loss <= self.worst:
                    continue
                self.worst = loss
                self.worst_step = step
            self.done = True
            return resets

    resets = (objective := Objective())([1])
    afresh = {name for name in vars(objective) if resets.has(objective, name)}
    assert afresh == {"best", "best_step", "last", "stale"}


def test_what_a_function_leaves_uninitialized():
    def function(np):
        garbage = np.empty(3)
        zeros = np.zeros(3)
        return garbage, zeros

    assert bytecode.read(function.__code__).uninitialized == {"garbage"}


def test_the_self_check_passes_and_refuses_a_python_that_it_misreads(monkeypatch):
    self_check.check.__wrapped__()
    monkeypatch.setattr(variables, "write", lambda frame, changes: None)
    with pytest.raises(LostStateError, match="does not understand"):
        self_check.check.__wrapped__()
