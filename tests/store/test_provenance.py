"""What ran a trial."""

import os
import platform
import subprocess

import torch

from tests.helpers.processes import call
from tests.helpers.searching import experiment_at
from tests.helpers.stocked import cli, cli_json, train


def git(folder, *arguments):
    who = ["-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    command = ["git", "-C", folder, *who, *arguments]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def _train_from(project, folder, *lengths):
    os.chdir(project)
    os.environ["MADE_UP_TOKEN"] = "a secret"
    for length in lengths:
        train(experiment_at(folder).trial(0), [1] * length, "paused")
        os.environ["PATH"] = ""  # a later run that started git would record no commit


def test_each_change_of_what_runs_a_trial_is_recorded_and_no_secret(tmp_path):
    project = tmp_path / "project"
    project.mkdir()
    (project / "train.py").write_text("rate = 1\n")
    git(project, "init")
    git(project, "add", ".")
    git(project, "commit", "-m", "First")
    (project / "untracked.log").touch()
    commit = git(project, "rev-parse", "HEAD")
    assert call(_train_from, project, tmp_path, 1, 2) == 0
    (project / "train.py").write_text("rate = 'a secret'\n")
    assert call(_train_from, project, tmp_path, 3) == 0

    experiment = experiment_at(tmp_path)
    runs = cli_json("show", experiment.path / "0")["runs"]
    assert [(run["after_step"], run["git_commit"], run["git_changed"]) for run in runs] == [
        (0, commit, False),
        (2, commit, True),
    ]
    assert f"{commit} (changed)" in cli("show", experiment.path / "0").out
    columns = ["git_commit", "git_changed", "python_version", "torch_version"]
    expected = [commit, True, platform.python_version(), torch.__version__]
    assert list(experiment.dataframe().loc[0, columns]) == expected
    files = [path for path in experiment.path.rglob("*") if path.is_file()]
    assert not any(b"a secret" in path.read_bytes() for path in files)


def test_outside_a_repository_no_commit_is_recorded(tmp_path):
    assert call(_train_from, "/", tmp_path, 1) == 0
    (run,) = cli_json("show", experiment_at(tmp_path).path / "0")["runs"]
    assert (run["git_commit"], run["git_changed"]) == (None, None)
    assert run["torch_version"] == torch.__version__
