"""A root that was damaged, cluttered, copied, or written by a newer version."""

import json
import re
import shutil

import pytest
import xxhash

import trialstore
from tests.helpers.backbone import FrozenBackbone
from tests.helpers.searching import Logged, assert_agree, bowl, experiment_at, search
from tests.helpers.stocked import cli_json, contents, kept, train
from trialstore import CorruptStateError, FormatVersionError, TrialStoreWarning

SETTINGS, JOURNAL = ".trialstore/experiment.json", ".trialstore/study.journal"


@pytest.fixture
def experiment(tmp_path):
    experiment = experiment_at(tmp_path, direction="maximize")
    search(Logged(tmp_path, steps=3), experiment, n_trials=4, scheduler=trialstore.ASHA(), seed=0)
    return experiment


def summary(experiment):
    return [(trial.id, trial.step, trial.params, trial.history) for trial in experiment.trials()]


def test_no_changed_character_of_a_record_is_believed(experiment):
    trial = experiment.best().trial
    path, expected = trial.path / "meta.json", (trial.params, trial.history, trial.value)
    sound = path.read_bytes()
    with pytest.warns(TrialStoreWarning, match="rebuilt"):
        for at in range(0, len(sound), 11):
            path.write_bytes(sound[:at] + bytes([sound[at] ^ 1]) + sound[at + 1 :])
            assert (trial.params, trial.history, trial.value) == expected


def test_one_damaged_record_is_named_kept_and_rebuilt_and_hides_no_trial(experiment, tmp_path):
    before, trial = summary(experiment), experiment.best().trial
    trial.storage.meta.save({"mine": 1})
    path = trial.path / "meta.json"
    path.write_text(damaged := path.read_text().replace("FloatDist", "FloatDisk"))
    findings = cli_json("verify", experiment.path, code=1)["damaged"]
    assert [finding["path"] for finding in findings] == [str(path)]
    with pytest.warns(TrialStoreWarning, match="match its checksum. It is rebuilt.*Lost") as caught:
        assert summary(experiment) == before
    assert len(caught) == 1 and (trial.path / "meta.json.damaged").read_text() == damaged
    objective = Logged(tmp_path, steps=3)
    assert_agree(experiment, search(objective, experiment, n_trials=4, scheduler=trialstore.ASHA()))
    assert (trial.status, trial.storage.meta.load()) == ("complete", {"mine": 1})
    assert not objective.repeated()


def edit(path, change):
    fields = json.loads(path.read_text())
    change(fields)
    path.write_text(json.dumps(fields, indent=2))


def test_a_record_can_be_reformatted_and_without_its_checksum_edited(experiment):
    trial = experiment.best().trial
    edit(trial.path / "meta.json", lambda fields: fields.update(mine=1))
    assert trial.status == "complete"
    edit(trial.path / "meta.json", lambda fields: fields["trialstore"].pop("checksum"))
    edit(trial.path / "meta.json", lambda fields: fields["trialstore"].update(status="pruned"))
    assert trial.status == "pruned"


@pytest.mark.parametrize(
    "content",
    [
        "{",
        "{}",
        '{"format": 1, "uid": "a", "keep_last": 2, "keep_best": 1}',
        '{"format": 1, "uid": "a", "direction": "up", "keep_last": 2, "keep_best": 1}',
    ],
)
def test_damaged_settings_are_named_once_with_the_way_out(tmp_path, content):
    (experiment_at(tmp_path).path / SETTINGS).write_text(content)
    with pytest.raises(CorruptStateError, match=r"json is damaged: .*\. Delete it") as raised:
        experiment_at(tmp_path)
    assert str(raised.value).count("is damaged") == 1


def test_a_lost_direction_is_never_guessed(experiment, tmp_path):
    best = experiment.best()
    (experiment.path / SETTINGS).unlink()
    with pytest.raises(CorruptStateError, match=r"is missing.*with its direction"):
        experiment_at(tmp_path)
    with pytest.warns(TrialStoreWarning, match="made anew.*delete study.journal"):
        experiment = experiment_at(tmp_path, direction="maximize")
    (experiment.path / JOURNAL).unlink()
    study = search(bowl, experiment, n_trials=4, scheduler=trialstore.ASHA())
    assert experiment.best() == best
    assert_agree(experiment, study)


@pytest.mark.parametrize(
    "fields",
    ['"locks": "native", "lease": NaN', '"locks": "soft", "lease": 0', '"locks": "native"'],
)
def test_a_damaged_marker_is_named_and_can_be_made_anew(tmp_path, fields):
    train(experiment_at(tmp_path).trial(0), [1])
    (marker := tmp_path / "root" / ".trialstore.json").write_text(f'{{"format": 1, {fields}}}')
    with pytest.raises(CorruptStateError, match=r"trialstore\.json is damaged.*delete it"):
        experiment_at(tmp_path)
    marker.unlink()
    assert experiment_at(tmp_path).best().value == 1


@pytest.mark.parametrize(
    ("tail", "is_torn"),
    [
        (b'{"op_code":4,"wor', True),
        (b'{"op_c\0\0\0\0}\n', True),
        (b'{"op_code":4,"wor\n', False),
        (b'{"op_c\0\0\0\0}\n{"op', False),
    ],
)
def test_verify_tells_a_torn_last_record_from_a_damaged_one(tmp_path, tail, is_torn):
    trialstore.open_study(experiment := experiment_at(tmp_path))
    with (experiment.path / JOURNAL).open("ab") as file:
        file.write(tail)
    assert cli_json("verify", experiment.path, code=0 if is_torn else 1)["ok"] == is_torn


@pytest.mark.parametrize("journal", ["another's", "an older one"])
def test_a_swapped_journal_gives_no_trial_other_parameters(experiment, tmp_path, journal):
    other = experiment_at(tmp_path / "other", direction="maximize")
    search(bowl, other, n_trials=7, scheduler=trialstore.ASHA())
    swapped = ((other if journal == "another's" else experiment).path / JOURNAL).read_bytes()
    logged = Logged(tmp_path, steps=3)

    def objective(trial, run):
        value = logged(trial, run)
        assert run.trial.history[1] == trial.params["x"] ** 2 + 1
        return value

    search(objective, experiment, n_trials=6, scheduler=trialstore.ASHA())
    (experiment.path / JOURNAL).write_bytes(swapped)
    search(objective, experiment, n_trials=12, scheduler=trialstore.ASHA())
    assert not logged.repeated()
    assert [logged.trained()[trial.id, 1] for trial in experiment.trials()] == [1] * 12


def make_newer(path):
    if path.suffix == ".json":
        path.write_text(re.sub(r'"format": \d', '"format": 4', path.read_text()))
        return
    raw = bytearray(path.read_bytes())
    raw[48:80], raw[104:105] = b"0" * 32, b"4"
    raw[48:80] = xxhash.xxh3_128_hexdigest(raw[: 8 + int.from_bytes(raw[:8], "little")]).encode()
    path.write_bytes(raw)


@pytest.mark.parametrize(
    "name", ["../../.trialstore.json", SETTINGS, "0/meta.json", "0/step-000002.state"]
)
def test_a_newer_version_is_refused_by_name_and_left_as_it_is(tmp_path, name):
    trial = train(experiment_at(tmp_path).trial(0), [2, 1], "paused")
    make_newer(path := (trial.path.parent / name).resolve())
    before = {each: each.read_bytes() for each in [path, *trial.path.iterdir()]}
    with pytest.raises(FormatVersionError, match=f"{path} has format version 4.*Upgrade"):
        train(experiment_at(tmp_path).trial(0), [2, 1, 0])
    assert {each: each.read_bytes() for each in [path, *trial.path.iterdir()]} == before


@pytest.mark.parametrize("locks", ["native", "soft"])
def test_a_search_ignores_stray_files_and_leaves_them(tmp_path, locks):
    store = trialstore.Store(tmp_path, locks=locks)
    experiment = store.experiment("task", "exp", keep_last=1, keep_best=0)
    search(FrozenBackbone(), experiment, n_trials=3, scheduler=trialstore.ASHA())
    folders = [tmp_path, *(path for path in tmp_path.rglob("*") if path.is_dir())]
    names = (".DS_Store", ".nfs0001", "notes.txt", "._step-000009.state", "plots/loss.png")
    # What lies in a free soft lock moves with it.
    folders = [each for each in folders if not any("free-" in part for part in each.parts)]
    strays = [folder / name for folder in folders for name in names]
    for path in strays:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    (experiment.path / ".#notes.txt").symlink_to("nowhere")
    study = search(FrozenBackbone(), experiment, n_trials=6, scheduler=trialstore.ASHA())
    assert_agree(experiment, study)
    assert kept(experiment) == {str(n): [experiment.trial(n).step] for n in range(6)}
    assert [each.path for each in store.experiments()] == [experiment.path]
    assert cli_json("verify", tmp_path)["ok"]
    assert all(path.read_text() == "mine" for path in strays)


@pytest.mark.parametrize("locks", ["native", "soft"])
def test_a_root_copied_in_mid_search_goes_on_by_itself(tmp_path, locks):
    def copy(trial, step):
        if (trial, step) == ("1", 3):
            shutil.copytree(tmp_path / "a", tmp_path / "b")  # which makes each link a file

    options = {"locks": locks, "lease": 0.5 if locks == "soft" else None}
    original = trialstore.Store(tmp_path / "a", **options).experiment("task", "exp")
    search(FrozenBackbone(copy), original, n_trials=2)
    before, trained = contents(tmp_path / "a"), []
    store = trialstore.Store(tmp_path / "b")
    experiment = store.experiment("task", "exp")
    study = search(FrozenBackbone(lambda *at: trained.append(at)), experiment, n_trials=2)
    assert trained == [("1", 3)] and summary(experiment) == summary(original)
    assert_agree(experiment, study)
    store.gc(ttl=0)
    assert experiment.best().load()["model"]["backbone"][-1] > 0
    assert contents(tmp_path / "a") == before


def test_a_trial_copied_into_another_search_joins_it_with_its_own_parameters(tmp_path):
    source, target = experiment_at(tmp_path / "a"), experiment_at(tmp_path / "b")
    search(FrozenBackbone(lambda _, step: 1 / (2 - step)), source, n_trials=1, catch=Exception)
    search(FrozenBackbone(), target, n_trials=2)
    params, trained = source.trial(0).params, []
    shutil.copytree(source.trial(0).path, target.path / "guest")
    shutil.rmtree(tmp_path / "a")
    assert trialstore.load(target.path / "guest" / "step-000001.state")["model"]["backbone"][-1] > 0
    objective = FrozenBackbone(lambda *at: trained.append(at))
    study = search(objective, target, n_trials=3, retry_failed=True)
    assert trained == [("guest", 2), ("guest", 3)] and target.trial("guest").params == params
    assert_agree(target, study)


def test_a_complete_trial_rebuilt_in_mid_search_is_not_run_again(tmp_path):
    experiment, ran = experiment_at(tmp_path), []

    def objective(trial, run):
        ran.append(run.trial.id)
        if run.trial.id == "1":
            (experiment.trial(0).path / "meta.json").write_text("{")
            with pytest.warns(TrialStoreWarning, match="rebuilt"):
                assert experiment.trial(0).status == "interrupted"
        return bowl(trial, run, steps=2)

    assert_agree(experiment, search(objective, experiment, n_trials=3))
    assert ran == ["0", "1", "2"]
