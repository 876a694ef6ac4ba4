"""Random sequences of calls, which stores on disk and in memory must answer as one model does."""

import shutil
import tempfile
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field

import hypothesis
import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

import trialstore
from tests.torture.harness import Row, scaled
from tests.torture.subjects import Model, state_of, version_of

KEEP_LAST, KEEP_BEST = 2, 1
ids, names = st.sampled_from("abc"), st.sampled_from("xy")
values = st.none() | st.integers(0, 9)


@dataclass
class Expected:
    status: str = "new"
    step: int = 0
    has_folder: bool = False
    born: int | None = None  # the order of first writes, which settles ties for the best
    history: dict = field(default_factory=dict)
    kept: set = field(default_factory=set)
    pinned: set = field(default_factory=set)
    states: dict = field(default_factory=dict)
    meta: dict = field(default_factory=dict)

    def ranked(self):
        return sorted(self.kept & self.history.keys(), key=lambda s: (self.history[s], s))


class Failure(Exception):
    pass


class Stores(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = tempfile.mkdtemp()
        self.stores = [
            trialstore.Store(f"{self.folder}/native"),
            trialstore.Store(f"{self.folder}/soft", locks="soft"),
            trialstore.Store.in_memory("dict"),
            trialstore.Store.in_memory("bytes"),
        ]
        self.expected = {id: Expected() for id in "abc"}
        self.reopen(background=False)

    def teardown(self):
        shutil.rmtree(self.folder)

    def trials(self, id):
        return [experiment.trial(id) for experiment in self.experiments]

    def written(self, id):
        if (expected := self.expected[id]).born is None:
            expected.born = sum(each.born is not None for each in self.expected.values())
        return expected

    def best(self):
        found = [
            (each.history[step], each.born, step, id)
            for id, each in self.expected.items()
            for step in each.ranked()
        ]
        return min(found)[2:] if found else None

    @rule(background=st.booleans())
    def reopen(self, background):
        options = {"keep_last": KEEP_LAST, "keep_best": KEEP_BEST, "background": background}
        self.experiments = [store.experiment("task", "model", **options) for store in self.stores]

    @rule(
        id=ids,
        reports=st.lists(values, min_size=1, max_size=4),
        ending=st.sampled_from(["complete", "paused", "failed"]),
    )
    def train(self, id, reports, ending):
        expected = self.expected[id]
        if expected.step != max(expected.kept, default=0):
            return  # its last checkpoint was collected
        planned = dict(enumerate(reports, self.written(id).step + 1))
        for trial in self.trials(id):
            with suppress(Failure), trial.run() as run:
                run.track(model=(model := Model()))
                for step in run.steps(max(planned) + (ending != "complete")):
                    if step not in planned:
                        raise Failure
                    model.train_a_step()
                    run.report(planned[step])
                    if step == max(planned) and ending == "paused":
                        run.pause()
            trial.storage.remove("exception")
        expected.status, expected.step = ending, max(planned)
        for step, value in planned.items():
            expected.kept.add(step)
            expected.history.update({} if value is None else {step: value})
            last = sorted(expected.kept)[-KEEP_LAST:]
            expected.kept = {*last, *expected.ranked()[:KEEP_BEST], *expected.pinned}

    @rule(id=ids, index=st.integers(0, 3), pin=st.booleans())
    def pin(self, id, index, pin):
        if index < len((expected := self.expected[id]).kept):
            for trial in self.trials(id):
                checkpoint = trial.checkpoints()[index]
                checkpoint.pin() if pin else checkpoint.unpin()
            (expected.pinned.add if pin else expected.pinned.discard)(sorted(expected.kept)[index])

    @rule(id=ids, new_id=ids, index=st.integers(0, 3))
    def fork(self, id, new_id, index):
        parent, child = self.expected[id], self.expected[new_id]
        if not parent.kept:
            return
        step = sorted(parent.kept)[index % len(parent.kept)]
        if child.born is not None:
            for trial in self.trials(id):
                with pytest.raises(trialstore.MisuseError):
                    trial.fork(new_id, step)
        elif not child.has_folder:
            for trial in self.trials(id):
                trial.fork(new_id, step)
            self.written(new_id).status, child.step, child.kept = "paused", step, {step}
            child.history = {s: value for s, value in parent.history.items() if s <= step}

    @rule(include_paused=st.booleans())
    def collect(self, include_paused):
        for store in self.stores:
            store.gc(ttl=0, include_paused=include_paused)
        best = self.best()
        for id, each in self.expected.items():
            last = max(each.kept, default=None)
            each.kept = {step for step in each.kept if step in each.pinned or (step, id) == best}
            if each.status == "paused" and last not in each.kept:
                if include_paused:
                    each.status = "pruned"
                else:
                    each.kept.add(last)

    @rule(id=ids, name=names, version=st.integers(0, 9), background=st.booleans())
    def save(self, id, name, version, background):
        for trial in self.trials(id):
            state = state_of(version)
            (trial.storage.save_async if background else trial.storage.save)(name, state)
            state["weights"].zero_()
        self.expected[id].states[name], self.expected[id].has_folder = version, True

    @rule(id=ids, name=names)
    def remove(self, id, name):
        was_there = self.expected[id].states.pop(name, None) is not None
        assert {trial.storage.remove(name) for trial in self.trials(id)} == {was_there}

    @rule(id=ids, old=names, new=names, call=st.sampled_from(["rename", "copyfile"]))
    def rename_or_copy(self, id, old, new, call):
        states = self.expected[id].states
        for trial in self.trials(id):
            with nullcontext() if old in states else pytest.raises(FileNotFoundError):
                getattr(trial.storage, call)(old, new)
        if old in states:
            states[new] = states.pop(old) if call == "rename" else states[old]

    @rule(id=ids, mapping=st.dictionaries(names, values | st.text(max_size=3)))
    def save_meta(self, id, mapping):
        for trial in self.trials(id):
            trial.storage.meta.save(mapping)
        self.written(id).meta.update(mapping)

    @invariant()
    def every_store_is_as_the_model_says(self):
        for id, expected in self.expected.items():
            for trial in self.trials(id):
                assert (trial.status, trial.step) == (expected.status, expected.step)
                assert trial.history == expected.history
                assert trial.storage.meta.load() == expected.meta
                found = {
                    c.step: (version_of(c.load()["model"]), c.pinned) for c in trial.checkpoints()
                }
                assert found == {step: (step, step in expected.pinned) for step in expected.kept}
                named = [name for name in trial.storage.names() if not name.startswith("step-")]
                assert {n: version_of(trial.storage.load(n)) for n in named} == expected.states
        for experiment in self.experiments:
            with nullcontext() if self.best() else pytest.raises(trialstore.StateNotFoundError):
                assert ((best := experiment.best()).step, best.trial.id) == self.best()


def run(folder, scale, seed):
    row, count = Row("random calls", "sequences of 25, on disk and in memory"), scaled(60, scale)
    settings = hypothesis.settings(
        max_examples=count,
        stateful_step_count=25,
        deadline=None,
        database=None,
        suppress_health_check=list(hypothesis.HealthCheck),
        phases=[hypothesis.Phase.generate],  # shrinking has no bound in time
    )
    with row.judging():
        try:
            run_state_machine_as_test(hypothesis.seed(seed)(Stores), settings=settings)
        except Exception as error:
            row.details += getattr(error, "__notes__", [])[-4:]
            raise
    row.runs = count
    yield row
