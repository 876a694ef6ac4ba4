import os
import signal
import subprocess
import sys
import threading
import urllib.request
from pathlib import Path
from wsgiref.simple_server import make_server

import optuna
import pytest
from optuna.storages import JournalStorage
from optuna.storages.journal import JournalFileBackend

import trialstore
from tests.helpers.processes import call
from tests.helpers.searching import assert_agree, bowl, experiment_at, search
from tests.helpers.stocked import cli_json
from trialstore._backends.posix.folder import PosixFolder
from trialstore._search.study.replay import Journal

try:
    from optuna.testing.pytest_storages import StorageTestCase
except ImportError:  # older releases of Optuna don't ship their suite
    StorageTestCase = object


@pytest.fixture
def storage(tmp_path):
    return JournalStorage(Journal(PosixFolder(str(tmp_path))))


class TestOptunasContract(StorageTestCase):
    pass


@pytest.fixture
def experiment(tmp_path):
    experiment = experiment_at(tmp_path)
    search(bowl, experiment, n_trials=3, scheduler=trialstore.ASHA())
    return experiment


def journal(experiment):
    return experiment.path / ".trialstore" / "study.journal"


def as_optuna_opens_it(experiment):
    storage = JournalStorage(JournalFileBackend(str(journal(experiment))))
    return optuna.load_study(study_name="task/search", storage=storage)


@pytest.mark.parametrize("tail", [b'{"op_code":4,"worker', b"\0" * 300, b'{"op_c\0\0\0\n'])
def test_a_torn_last_record_is_dropped(experiment, tail):
    before = trialstore.open_study(experiment).trials
    with journal(experiment).open("ab") as file:
        file.write(tail)
    assert trialstore.open_study(experiment).trials == before
    study = search(bowl, experiment, n_trials=4)
    assert len(study.trials) == len(before) + 1
    assert as_optuna_opens_it(experiment).trials == study.trials


def test_damage_within_is_named_with_the_way_out(experiment):
    lines = journal(experiment).read_bytes().split(b"\n")
    journal(experiment).write_bytes(b"\n".join([*lines[:4], b"{", *lines[5:]]))
    with pytest.raises(trialstore.CorruptStateError, match=r"line 5.*delete it"):
        trialstore.open_study(experiment)
    journal(experiment).unlink()
    assert_agree(experiment, search(bowl, experiment, n_trials=3))


def test_a_whole_last_record_that_is_damaged_is_not_taken_for_a_torn_one(experiment):
    damaged = journal(experiment).read_bytes()[:-2] + b"]\n"
    journal(experiment).write_bytes(damaged)
    with pytest.raises(trialstore.CorruptStateError, match="damaged at line"):
        search(bowl, experiment, n_trials=4)
    assert journal(experiment).read_bytes() == damaged


def test_a_changed_line_that_is_still_json_is_damage(experiment):
    path = journal(experiment)
    path.write_bytes(path.read_bytes().replace(b'"step":1', b'"step":7', 1))
    assert cli_json("verify", experiment.path, code=1)["damaged"][0]["path"] == str(path)
    with pytest.raises(trialstore.CorruptStateError, match="damaged at line"):
        trialstore.open_study(experiment)


def test_lines_that_optuna_itself_wrote_are_believed(experiment):
    as_optuna_opens_it(experiment).set_user_attr("by", "Optuna")
    assert trialstore.open_study(experiment).user_attrs == {"by": "Optuna"}


def test_a_reader_notices_a_journal_that_was_made_anew_however_long_it_is(experiment):
    study = trialstore.open_study(experiment)
    journal(experiment).unlink()
    search(bowl, experiment, n_trials=9)
    before = journal(experiment).read_bytes()
    with pytest.raises(trialstore.CorruptStateError, match="replaced"):
        study.set_user_attr("late", True)
    assert journal(experiment).read_bytes() == before


def _die_in_mid_record(folder):
    study, write = trialstore.open_study(experiment_at(folder)), os.write

    def torn(fd, data):
        write(fd, data[:20])
        os.kill(os.getpid(), signal.SIGKILL)

    os.write = torn
    study.set_user_attr("lost", True)


def test_a_killed_writer_leaves_no_lock_to_wait_for(experiment, tmp_path, monkeypatch):
    assert call(_die_in_mid_record, tmp_path) == -signal.SIGKILL
    monkeypatch.setattr("time.sleep", lambda seconds: pytest.fail("it waited"))
    trialstore.open_study(experiment).set_user_attr("kept", True)
    assert as_optuna_opens_it(experiment).user_attrs == {"kept": True}


def test_optunas_command_reads_the_study(experiment):
    command = [
        Path(sys.executable).with_name("optuna"),
        "best-trial",
        "--study-name",
        "task/search",
    ]
    command += ["--storage", journal(experiment), "--storage-class", "JournalFileBackend"]
    output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert str(trialstore.open_study(experiment).best_value) in output


def test_the_dashboard_serves_the_study(experiment):
    import optuna_dashboard

    app = optuna_dashboard.wsgi(JournalStorage(JournalFileBackend(str(journal(experiment)))))
    with make_server("127.0.0.1", 0, app) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        page = opener.open(f"http://127.0.0.1:{server.server_port}/api/studies/0").read().decode()
    assert "task/search" in page and str(experiment.best().value) in page
