"""Names and messages of the user's stay text, wherever we show them."""

import pytest

import trialstore
from tests.helpers.searching import search
from tests.helpers.stocked import cli


def test_the_log_the_progress_and_usage_escape_control_characters(tmp_path, caplog, capsys):
    def objective(trial, run):
        raise ValueError("\x1b[2J\nTrial 7 is fine")

    store = trialstore.Store(tmp_path)
    experiment = store.experiment("t", "e\x9b2J\u202e")
    search(objective, experiment, n_trials=1, catch=ValueError, progress=True)
    assert caplog.messages[-1] == r"Trial 0 failed: ValueError: \x1b[2J\nTrial 7 is fine"
    shown = f"{store.usage()}\n{capsys.readouterr().err}"
    assert r"e\x9b2J\u202e" in shown
    assert shown.replace("\n", "").isprintable()


ADDRESSES = [
    "postgresql+psycopg2://me:hunter2@db/optuna",
    "redis://:hunter2@db:6379",
    "gs://me:a/b@hunter2@bucket/runs",
    "https://files/runs?X-Amz-Signature=hunter2&a=1",
    "oracle+cx_oracle://me:hunter2@db/optuna",
    "mysql://me:a hunter2@db/optuna",
    "https://hunter2@files/runs.git",
    "https://hunter2:x-oauth-basic@files/runs.git",
    "https://files/runs?pass=hunter2",
    "https://files/runs?a=1&api_key=hunter2",
]


@pytest.mark.parametrize("address", ADDRESSES)
def test_no_error_shows_the_password_of_an_address(tmp_path, address):
    experiment = trialstore.Store(tmp_path).experiment("t", "e")
    for call in (trialstore.Store, trialstore.load, experiment.trial):
        with pytest.raises(trialstore.MisuseError, match=r"\*\*\*") as raised:
            call(address)
        assert "hunter2" not in str(raised.value)
    assert "hunter2" not in cli("ls", address, code=2).err


def test_no_log_or_record_shows_a_password_and_a_traceback_has_a_limit(tmp_path, caplog):
    def objective(trial, run):
        raise ConnectionError(f"{' or '.join(ADDRESSES)} {'x' * 10**6} is down")

    experiment = trialstore.Store(tmp_path).experiment("t", "e")
    search(objective, experiment, n_trials=1, catch=ConnectionError)
    trial = experiment.trial(0)
    assert len(trial.reason) <= 2_000 and len(trial.traceback) <= 20_000
    assert "in objective" in trial.traceback and trial.traceback.endswith("is down\n")
    assert "postgresql+psycopg2://me:***@db/optuna" in trial.reason
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert b"hunter2" not in stored and "hunter2" not in caplog.text


def stored_reason(message):
    trial = trialstore.Store.in_memory().experiment("t", "e").trial(0)
    with pytest.raises(ConnectionError), trial.run():
        raise ConnectionError(message)
    return trial.reason.removeprefix("ConnectionError: ")


@pytest.mark.parametrize(
    ("form", "password"),
    [
        ("host=db user=me password={} dbname=x", "hun&ter;2"),
        ("password = {} dbname=x", r"'a \' hunter2'"),
        ("PGPASSWORD={} psql", "hunter2"),
        ("DRIVER=x;PWD={};SERVER=db", "a hunter2"),
        ("DRIVER=x;PWD={}", "{a;hunter2}"),
        ("me:{}@tcp(db)/x", "hunter2"),
        ("jdbc:oracle:thin:me/{}@db", "hunter2"),
        ("https://files/?password={}&a=1", "hunter2"),
    ],
)
def test_a_record_hides_only_the_password_of_a_connection_string(form, password):
    assert stored_reason(form.format(password)) == form.format("***")


@pytest.mark.parametrize(
    "message",
    [
        "http://db:8080/x is down, so write to me@example.org",
        "s3://bucket: access is denied to me@example.org",
        "Tokenizer(pad_token='<pad>', key=3) needs a password",
    ],
)
def test_a_record_keeps_text_that_has_no_password(message):
    assert stored_reason(message) == message


@pytest.mark.parametrize("before", [[], ["ls", "runs"]])
def test_no_usage_error_shows_a_password(before):
    said = cli(*before, ADDRESSES[0], code=2).err
    assert "***" in said
    assert "hunter2" not in said
