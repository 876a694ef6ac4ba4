import subprocess
import sys

import pytest
from matplotlib.figure import Figure

import trialstore
from tests.helpers.stocked import amend, cli, train


@pytest.fixture
def experiment(tmp_path):
    experiment = trialstore.Store(tmp_path / "runs").experiment("task", "$x_$")
    trial = train(experiment.trial("resumed"), [9], "paused")
    train(trial, [9, 8, 7], "paused")
    train(trial, [9, 8, 7, 6])
    amend(trial, search={"rungs": [1, 3]})
    train(experiment.trial("diverged"), [5, 1e30, float("nan")], "failed")
    return experiment


def test_a_trial_is_one_curve_across_its_pauses_with_the_rungs_marked(
    experiment, tmp_path, monkeypatch
):
    drawn = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: drawn.append(figure))
    cli("plot", experiment.path, "-o", tmp_path / "a.png")
    curves, disk = drawn[0].axes
    lines = {line.get_label(): line.get_xydata().tolist() for line in curves.lines}
    assert lines["resumed"] == [[1, 9], [2, 8], [3, 7], [4, 6]]
    assert [line.get_xdata()[0] for line in curves.lines if line.is_dashed()] == [1, 3]
    assert curves.get_ylim()[1] < 1e5
    assert [label.get_text() for label in disk.get_yticklabels()] == ["complete", "failed"]
    by_status = experiment.usage().by_status.values()
    assert sum(bar.get_width() for bar in disk.patches) == sum(p.disk_bytes for p in by_status)


def test_plot_writes_a_picture_whatever_the_names_and_values(tmp_path, experiment):
    train(trialstore.Store(tmp_path / "runs").experiment("task", "silent").trial("a"), [None])
    cli("plot", tmp_path / "runs", "-o", tmp_path / "a.png")
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


def test_plot_without_matplotlib_says_what_to_install(tmp_path, experiment):
    script = """if True:
        import runpy, sys
        sys.modules["matplotlib"] = None
        runpy.run_module("trialstore", run_name="__main__")
    """
    command = [sys.executable, "-c", script, "plot", experiment.path, "-o", tmp_path / "a.png"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2 and "pip install matplotlib" in done.stderr


@pytest.mark.parametrize("values", [[1.7e308, -1.7e308], [5e-324, 1, 1e308], [1e308, 1e308]])
def test_plot_takes_the_largest_values(tmp_path, values):
    train(trialstore.Store(tmp_path / "runs").experiment("task", "wide").trial(0), values)
    cli("plot", tmp_path / "runs", "-o", tmp_path / "a.svg")
    assert f"best: {min(values):.4g}" in (tmp_path / "a.svg").read_text()
