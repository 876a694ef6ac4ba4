"""The examples, and the README's and the docs' ```python blocks and commands, run as they stand."""

import os
import re
import runpy
import shlex
import sys
from importlib.util import find_spec
from pathlib import Path

import optuna
import pytest

import trialstore
from tests.helpers import buckets
from tests.helpers.processes import call
from tests.helpers.stocked import cli

REPOSITORY = Path(__file__).parent.parent
PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]
TUTORIAL = REPOSITORY / "docs" / "tutorial.md"


def blocks_of(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.M)


def _run(script, folder):
    os.chdir(folder)
    sys.argv = [str(script)]
    runpy.run_path(str(script), run_name="__main__")


def _run_blocks(blocks, folder):
    if not hasattr(optuna.Trial, "set_constraint"):  # before Optuna 5
        blocks = [block for block in blocks if "set_constraint" not in block]
    script = folder / "search.py"
    script.write_text("\n".join(blocks))
    assert call(_run, script, folder) == 0


def _run_page(page, folder, monkeypatch):
    _run_blocks(blocks_of(page, "python"), folder)
    monkeypatch.chdir(folder)
    for block in blocks_of(page, "sh"):
        for command in re.findall(r"^trialstore (.*)", block, re.M):
            assert cli(*shlex.split(command)).out


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if page != TUTORIAL and blocks_of(page, "python")],
    ids=lambda page: page.name,
)
def test_a_pages_code_runs(page, tmp_path, monkeypatch):
    _run_page(page, tmp_path, monkeypatch)


def test_the_tutorial_ends_with_the_best_model(tmp_path, monkeypatch):
    _run_page(TUTORIAL, tmp_path, monkeypatch)
    (loading,) = blocks_of(TUTORIAL, "py")
    script = tmp_path / "loading.py"
    script.write_text(loading)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "search", None)  # so that the import below is undone
    del sys.modules["search"]
    model = runpy.run_path(str(script))["model"]

    search = sys.modules["search"]
    guesses = model(search.images[1400:]).argmax(1)
    accuracy = (guesses == search.labels[1400:]).float().mean().item()
    assert accuracy == trialstore.Store("runs").experiment("digits", "tutorial").best().value


def test_the_recipe_for_a_bucket_runs_on_one(tmp_path):
    address = buckets.new_address()
    set_up, early_stopping, *others = blocks_of(REPOSITORY / "docs" / "how-to.md", "python")
    (recipe,) = [block for block in others if '"RUNS"' in block]
    _run_blocks([set_up, early_stopping, f"os.environ['RUNS'] = {address!r}", recipe], tmp_path)
    assert "model" in trialstore.Store(address).experiment("sine", "anywhere").best().load()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]


def test_no_two_pages_or_examples_share_an_experiment():
    """A reader runs them all in one folder."""
    files = [*PAGES, *(REPOSITORY / "examples").glob("*.py")]
    names = [n for f in files for n in re.findall(r'experiment\((".*?", ".*?")', f.read_text())]
    assert len(names) == len(set(names)) > 0


def test_the_reference_covers_every_public_name():
    reference = (REPOSITORY / "docs" / "api.md").read_text()
    assert [name for name in trialstore.__all__ if f"`{name}" not in reference] == []


@pytest.mark.parametrize(
    ("script", "experiment", "trials"),
    [("existing_script.py", ("sine", "own-study"), 10), ("pbt.py", ("digits", "pbt"), 14)],
)
def test_an_example_runs(script, experiment, trials, tmp_path):
    assert call(_run, REPOSITORY / "examples" / script, tmp_path) == 0
    experiment = trialstore.Store(tmp_path / "runs").experiment(*experiment)
    assert len(experiment.trials()) == trials
    assert "model" in experiment.best().load()


def _tune_a_head(folder):
    from examples import frozen_backbone

    try:
        frozen_backbone.AutoModel.from_pretrained(frozen_backbone.MODEL)
    except OSError:
        return 77
    os.chdir(folder)
    return frozen_backbone.main(n_trials=3)


@pytest.mark.skipif(not find_spec("transformers"), reason="needs transformers")
def test_a_pretrained_backbone_is_stored_once(tmp_path):
    code = call(_tune_a_head, tmp_path)
    if code == 77:
        pytest.skip("the model can't be downloaded here")
    assert code == 0
    experiment = trialstore.Store(tmp_path / "runs").experiment("nouns", "minilm")
    model = experiment.best().load()["model"]
    usage, size = experiment.usage(), sum(tensor.nbytes for tensor in model.values())
    assert usage.checkpoints >= 6 and size < usage.disk_bytes < 1.1 * size
