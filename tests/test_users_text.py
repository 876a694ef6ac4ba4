"""Names and messages of the user's stay text, wherever we show them."""

import trialstore
from tests.helpers.searching import search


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
