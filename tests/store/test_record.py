import json
import re
from pathlib import Path

import pytest

from tests.helpers.searching import bowl, experiment_at, search
from tests.helpers.stocked import cli_json
from trialstore import ASHA
from trialstore._store.record import TRANSITIONS, Outcome, Record, Status


def test_the_diagram_in_the_manual_is_the_table_of_transitions():
    page = (Path(__file__).parents[2] / "docs" / "architecture.md").read_text()
    diagram = re.search(r"stateDiagram.*?```", page, re.S)[0]
    drawn = set(re.findall(r"^    (\w+) --> (\w+)", diagram, re.M))
    assert drawn == {(old.value, new.value) for old in TRANSITIONS for new in TRANSITIONS[old]}


def test_a_change_that_is_not_in_the_table_is_refused():
    record = Record(Status.COMPLETE)
    with pytest.raises(AssertionError, match="complete can't become failed"):
        record.become(Outcome(Status.FAILED))
    assert record.status is Status.COMPLETE


def test_users_get_statuses_as_plain_strings(store):
    experiment = store.experiment("t", "e")
    search(bowl, experiment, n_trials=1)
    statuses = [experiment.trial(0).status, *store.usage().by_status]
    assert [(type(each), each) for each in statuses] == [(str, "complete")] * 2


def test_a_record_is_the_same_with_its_keys_in_any_order(tmp_path):
    def reverse(pairs):
        return dict(reversed(pairs))

    experiment = experiment_at(tmp_path)
    search(lambda *both: bowl(*both, steps=11), experiment, n_trials=3, scheduler=ASHA())
    for trial in experiment.trials():
        before, path = cli_json("show", trial.path), trial.path / "meta.json"
        stored = json.loads(path.read_text())
        path.write_text(json.dumps(json.loads(path.read_text(), object_pairs_hook=reverse)))
        assert cli_json("show", trial.path) == before and stored["trialstore"]["last_step"] == 11
        assert list(trial.history) == sorted(trial.history)
        trial.storage.meta.save({})  # which writes the record as it was read
        assert json.loads(path.read_text()) == stored
