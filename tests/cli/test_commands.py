import os
import pty
import shutil
import subprocess
import sys
from contextlib import suppress

import pytest

import trialstore
from tests.helpers.stocked import (
    FROZEN_BYTES,
    amend,
    cli,
    cli_json,
    contents,
    du,
    interrupt,
    kept,
    strand,
    train,
)


@pytest.fixture
def root(tmp_path):
    return tmp_path / "runs"


@pytest.fixture
def experiment(root):
    experiment = trialstore.Store(root).experiment("task", "exp")
    train(experiment.trial(9), [3, 1, 2], frozen=True)
    train(experiment.trial(10), [float("inf"), float("nan")], "paused", frozen=True)
    train(experiment.trial("bad"), [5], "failed")
    amend(experiment.trial(9), params={"lr": 0.01})
    return experiment


def test_ls_lists_what_the_path_holds(root, experiment):
    for path in (root, root / "task"):
        (about,) = cli_json("ls", path)["experiments"]
        assert about["best"] == {"trial": "9", "step": 2, "value": 1}
        assert about["statuses"] == {"paused": 1, "complete": 1, "failed": 1}
        assert "task/exp" in cli("ls", path).out
    trials = cli_json("ls", experiment.path)["trials"]
    assert [(t["id"], t["value"]) for t in trials] == [("9", 2), ("10", None), ("bad", 5)]
    row = cli("ls", experiment.path).out.splitlines()[1].split()
    assert row[:5] + row[-1:] == ["9", "complete", "3", "2", "2,3", "lr=0.01"]
    checkpoints = cli_json("ls", experiment.path / "9")["checkpoints"]
    assert [(each["step"], each["best"]) for each in checkpoints] == [(2, True), (3, False)]


def test_du_agrees_with_du(root, experiment):
    for path in (root, root / "task", experiment.path, experiment.path / "9"):
        assert cli_json("du", path)["disk_bytes"] == du(path)
    rows = [line.split()[0] for line in cli("du", experiment.path).out.splitlines()[1:]]
    assert rows == ["9", "10", "bad", "all", "all", "all", "total"]


def test_show_gives_params_curve_checkpoints_tensors_and_traceback(experiment):
    report = cli_json("show", experiment.path)
    assert (report["id"], report["file"]) == ("9", "step-000002.state")
    assert (report["params"], report["history"]) == ({"lr": 0.01}, {"1": 3, "2": 1, "3": 2})
    tensors = [(t["name"], t["shape"], t["shared"]) for t in report["tensors"]]
    assert tensors == [("model.backbone", [65536], True), ("model.weights", [4096], False)]
    text = cli("show", experiment.path / "9").out
    for part in ("lr     0.01", "█▁▅", "best", "step-000003.state holds 2 tensors"):
        assert part in text
    assert "RuntimeError: boom" in cli("show", experiment.path / "bad").out
    assert "nan" in cli("show", experiment.path / "10").out
    assert "only at 2, 3" in cli("show", experiment.path / "9", "--step", 1, code=2).err


def test_a_copied_trial_and_a_lone_file_can_be_read(tmp_path, experiment):
    copy = shutil.copytree(experiment.path / "9", tmp_path / "out" / "copy")
    lone = shutil.copy(experiment.path / "bad" / "step-000001.state", tmp_path / "out" / "a.state")
    before = contents(tmp_path / "out")
    assert cli_json("show", copy)["params"] == {"lr": 0.01}
    assert cli_json("show", lone)["history"] == {"1": 5}
    assert cli_json("du", copy)["disk_bytes"] == du(copy)
    for path in (copy, lone):
        assert "model.weights" in cli("show", path).out
        assert cli_json("verify", path)["ok"]
        assert "Exported" in cli("export", path, tmp_path / "a.pt", "--force").out
        assert "in no experiment" in cli("pin", path, code=2).err
    assert "in no experiment" in cli("gc", copy, "--ttl", "0", code=2).err
    assert contents(tmp_path / "out") == before


def test_gc_takes_sizes_and_durations_and_says_what_it_did(root, experiment):
    assert cli_json("gc", root, "--ttl", "7 days", "--max-bytes", "1.5 GiB")["removed"] == []
    dry = cli_json("gc", root, "--max-bytes", "1k", "--dry-run")
    assert cli_json("gc", root, "--max-bytes", "1k") == {**dry, "dry_run": False}
    assert dry["freed_bytes"] > 0 and not dry["budget_met"]
    assert kept(experiment) == {"9": [2], "10": [2], "bad": []}
    assert "--include-paused" in cli("gc", root).out
    assert "ambiguous" in cli("gc", root, "--ttl", "7", "--include-paused", code=2).err
    assert "Freed" in cli("gc", root / "task", "--ttl", "0s", "--include-paused").out
    assert experiment.trial(10).status == "pruned"


@pytest.mark.parametrize("limit", ["--ttl", "--max-bytes"])
def test_gc_of_a_trial_touches_only_it_and_respects_the_best(root, experiment, limit):
    strand(experiment.path, experiment.path / "bad")
    others, before = contents(experiment.path / "bad"), du(root)
    reclaimable = cli_json("du", experiment.path / "9")["reclaimable_bytes"]
    freed = cli_json("gc", experiment.path / "9", limit, 0)["freed_bytes"]
    freed_too = cli_json("gc", experiment.path / "10", limit, 0, "--include-paused")["freed_bytes"]
    assert kept(experiment) == {"9": [2], "10": [], "bad": [1]}
    assert freed == reclaimable and freed + freed_too == before - du(root) < FROZEN_BYTES
    assert contents(experiment.path / "bad") == others
    assert len(list(root.rglob("*.tmp"))) == 2 and len(list(root.glob("*/*/.*/shared/*"))) == 1


def test_pin_and_unpin_default_to_the_newest_or_the_best(experiment):
    def pinned():
        return [each.step for each in experiment.trial(9).checkpoints() if each.pinned]

    trial = experiment.path / "9"
    cli("pin", experiment.path)
    assert pinned() == [2]
    assert "not pinned. Use --step for those that are: 2." in cli("unpin", trial).out
    cli("pin", trial)
    cli("gc", trial, "--ttl", 0)
    assert pinned() == [2, 3]
    cli("unpin", trial, "--step", 2)
    assert pinned() == [3]
    cli("unpin", trial / "step-000003.state")
    assert pinned() == []
    cli("pin", trial, "--step", 1, code=2)
    cli("pin", experiment.path / "bad" / "exception.state", code=2)
    assert list(experiment.path.rglob("*.pin")) == []


def test_any_folder_in_a_root_can_be_read_but_none_widens_a_deletion(root, experiment):
    inner = experiment.path / "9" / "step-000003.shared"
    assert cli_json("show", inner)["id"] == "9"
    assert cli_json("ls", experiment.path / ".trialstore")["name"] == "exp"
    (root / "task" / "notes").mkdir()
    before = contents(root)
    for path in (inner, root / "task" / "notes"):
        assert "name that folder itself" in cli("gc", path, "--ttl", 0, code=2).err
    assert contents(root) == before


def test_a_task_linked_in_from_another_disk_is_still_in_its_root(tmp_path, root, experiment):
    (root / "task").rename(tmp_path / "elsewhere")
    (root / "task").symlink_to(tmp_path / "elsewhere")
    (root / "latest").symlink_to("task")
    assert cli_json("du", root / "task")["trials"] == cli_json("du", root)["trials"] == 3


def test_a_root_of_several_experiments_has_no_one_best(root, experiment):
    assert cli_json("show", root)["id"] == "9"
    empty = trialstore.Store(root).experiment("task", "more")
    assert "holds 2 experiments" in cli("show", root, code=2).err
    assert "has no best" in cli("pin", empty.path, code=2).err
    assert "no trials" in cli("ls", empty.path).out


@pytest.mark.parametrize(
    "command",
    ["ls", "du", "show", "gc", "verify", "pin", "unpin", "export out.pt", "plot -o out.png"],
)
def test_a_wrong_path_is_one_line_and_creates_nothing(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    trialstore.Store("runs")
    (tmp_path / "plain").mkdir()
    (tmp_path / "notes.txt").write_text("text")
    before, (name, *rest) = contents(tmp_path), command.split()
    for path in ("missing/deep", "runs/typo", "plain", "notes.txt", "gone.state", "two\nlines", ""):
        out, err = cli(name, path, *rest, code=2)
        assert out == "" and err.startswith("error: ") and err.count("\n") == 1
    assert contents(tmp_path) == before


def test_reading_changes_nothing_even_where_there_is_damage_to_repair(root, experiment):
    interrupt(root, "killed")
    strand(experiment.path / "9")
    (experiment.path / "10" / "meta.json").write_text("{")
    before = contents(root)
    for path in (root, experiment.path, experiment.path / "10", experiment.path / "killed"):
        for command in (["ls"], ["du"], ["show"], ["gc", "--dry-run", "--ttl", 0]):
            assert cli(*command, path).err.count("10/meta.json is damaged") == 1
    cli("verify", root, code=1)
    assert contents(root) == before


def test_names_print_as_text(root):
    name = "[bold red]x[red] :smile:"
    trial = train(trialstore.Store(root).experiment(name, name).trial(name), [1])
    amend(trial, params={"[/]": "\x1b[2J"}, reason="\x1b[2J\ud800")
    for command, path in (("ls", root), ("du", root), ("ls", trial.path.parent), ("show", root)):
        out = cli(command, path).out
        assert name in out and "\x1b" not in out
    assert "[/]" in out and r"\x1b[2J" in out
    assert "[/x]" in cli("ls", "[/x]", code=2).err


def test_a_newer_format_is_refused_by_name(root, experiment):
    (root / ".trialstore.json").write_text('{"format": 99}')
    before = contents(root)
    assert "format version 99" in cli("gc", experiment.path, "--ttl", 0, code=2).err
    assert contents(root) == before


def test_only_export_and_plot_import_torch_numpy_or_optuna(root, experiment):
    script = """if True:
        import runpy, sys
        root = sys.argv[1]
        for command in ("ls", "du", "show", "verify", "pin", "unpin", "gc --ttl 0"):
            sys.argv[1:] = [*command.split(), root]
            try:
                runpy.run_module("trialstore", run_name="__main__")
            except SystemExit as end:
                assert end.code == 0
        assert not {"torch", "numpy", "optuna", "matplotlib"} & set(sys.modules)
    """
    subprocess.run([sys.executable, "-c", script, root], check=True, capture_output=True)
    assert kept(experiment) == {"9": [2], "10": [2], "bad": []}


def test_a_terminal_gets_a_progress_bar_and_a_pipe_only_the_report(root, experiment):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "trialstore", "verify", root]
    environment = {**os.environ, "TERM": "xterm"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=theirs, env=environment) as child:
        os.close(theirs)
        shown = b""
        with suppress(OSError), open(ours, "rb", buffering=0) as terminal:
            while chunk := terminal.read(4096):
                shown += chunk
        assert child.stdout.read().decode() == cli("verify", root).out
    assert b"Verifying" in shown and b"100%" in shown
