"""Long runs, whose older values lie in segments beside the checkpoints."""

import math
import shutil

import pytest

from tests.helpers.stocked import cli, cli_json, du, flip
from tests.helpers.training import experiment_at
from trialstore import TrialStoreWarning
from trialstore._store import history


@pytest.fixture(autouse=True)
def short_tails(monkeypatch):
    monkeypatch.setattr(history, "LONGEST_TAIL", 4)


def train(trial, n, offset=0):
    with trial.run() as run:
        for step in run.steps(n):
            run.report(None if step % 5 == 0 else step + offset, twice=2 * step)
    return trial


def curve(steps, offset=0):
    return {step: step + offset for step in steps if step % 5}


def segments(trial):
    return sorted(int(path.stem) for path in trial.path.glob("steps.history/*"))


def lose_record(trial):
    (trial.path / "meta.json").unlink()
    with pytest.warns(TrialStoreWarning, match="rebuilt"):
        return trial.history


def test_the_history_is_whole_during_a_run_after_it_and_over_resumes(store):
    trial = store.experiment("t", "e", background=True).trial(0)
    for n in (3, 4, 5, 6, 14):
        with trial.run() as run:
            for step in run.steps(n):
                assert trial.history == curve(range(1, step))
                run.report(None if step % 5 == 0 else step, twice=2 * step)
    assert list(trial.history.items()) == list(curve(range(1, 15)).items())
    assert trial.metrics == {step: {"twice": 2 * step} for step in range(1, 15)}


def test_a_checkpoint_does_not_grow_with_the_history(tmp_path):
    trial = experiment_at(tmp_path).trial(0)
    early, late = (train(trial, n).checkpoints()[-1].path.stat().st_size for n in (12, 120))
    assert late <= early + 64  # a header is padded to that


def test_steps_that_were_not_saved_fold_into_one_segment(tmp_path):
    trial = train(experiment_at(tmp_path, save_every=3600).trial(0), 30)
    assert (segments(trial), lose_record(trial)) == ([29], curve(range(1, 31)))


def test_values_that_are_not_finite_survive_a_segment(tmp_path):
    with experiment_at(tmp_path).trial(0).run() as run:
        for _ in run.steps(6):
            run.report(math.nan, low=-math.inf)
    assert all(map(math.isnan, lose_record(run.trial).values()))
    assert run.trial.metrics[1] == {"low": -math.inf}


def test_a_fork_has_the_history_up_to_its_step_and_outlives_its_parent(tmp_path):
    parent = train(experiment_at(tmp_path, keep_last=99).trial("a"), 14)
    fork = parent.fork("b", 7)
    shutil.rmtree(parent.path)
    train(fork, 14, offset=100)
    assert lose_record(fork) == curve(range(1, 8)) | curve(range(8, 15), 100)
    assert cli_json("verify", tmp_path)["ok"]


def line_of_forks(experiment, generations):
    """Each trains six steps on from the one before, and reports its own offset."""
    trials = [train(experiment.trial(0), 6)]
    for count in range(1, generations):
        trials.append(train(trials[-1].fork(count), 6 * count + 6, offset=100 * count))
    steps = range(1, 6 * generations + 1)
    return trials, {step: step + 100 * ((step - 1) // 6) for step in steps if step % 5}


def test_a_forks_record_does_not_grow_with_what_it_inherits(tmp_path):
    experiment = experiment_at(tmp_path)
    trials, expected = line_of_forks(experiment, 12)
    sizes = [(trial.path / "meta.json").stat().st_size for trial in trials]
    assert sizes[-1] < 1.1 * sizes[3]
    for trial in trials[1:-1]:
        shutil.rmtree(trial.path)
    reclaimable = experiment.usage().reclaimable_bytes
    assert experiment.gc(ttl=0).freed_bytes == reclaimable and not trials[-1].checkpoints()
    assert list(trials[-1].history.items()) == list(expected.items())
    assert trials[-1].metrics[1] == {"twice": 2} and cli_json("verify", tmp_path)["ok"]


def test_a_damaged_segment_that_forks_share_is_made_up_from_their_ancestors(tmp_path):
    def history_in_a_copy(name):
        """A copy, since this process remembers what it has read."""
        return experiment_at(shutil.copytree(tmp_path / "root", tmp_path / name)).trial(3).history

    trials, expected = line_of_forks(experiment_at(tmp_path / "root"), 4)
    for name in ("000004.json", "000012.json"):
        flip(trials[-1].path / "steps.history" / name, 12)
    assert history_in_a_copy("damaged") == expected
    trials[0].delete()
    with pytest.warns(TrialStoreWarning, match="inherited are lost"):
        assert history_in_a_copy("orphaned") == {s: expected[s] for s in expected if s > 4}


def test_a_fork_that_starts_over_has_only_its_own_values(tmp_path):
    fork = train(experiment_at(tmp_path).trial("a"), 14).fork("b")
    fork.checkpoints()[0].path.unlink()
    with pytest.warns(TrialStoreWarning, match="that checkpoint is gone"):
        train(fork, 7, offset=100)
    assert fork.history == curve(range(1, 8), 100)


def test_steps_that_are_trained_again_replace_what_they_reported(tmp_path):
    trial = train(experiment_at(tmp_path, keep_last=1).trial(0), 2)
    trial.checkpoints()[-1].pin()
    flip(train(trial, 14).checkpoints()[-1].path)
    trial = experiment_at(tmp_path, save_every=3600).trial(0)
    with pytest.warns(TrialStoreWarning, match="falls back to step 2"):
        train(trial, 14, offset=100)
    assert (segments(trial), lose_record(trial)) == ([13], {1: 1, 2: 2} | curve(range(3, 15), 100))


@pytest.mark.parametrize("damage", [lambda path: flip(path, 12), lambda path: path.unlink()])
@pytest.mark.parametrize("last", [4, 8, 12])
def test_a_damaged_segment_is_found_and_a_resume_makes_it_anew(tmp_path, damage, last):
    trial = train(experiment_at(tmp_path).trial(0), 14)
    damage(path := trial.path / "steps.history" / f"{last:06d}.json")
    assert str(path) in cli_json("verify", tmp_path, code=1)["damaged"][0]["reason"]
    for each in (train(trial.fork("fork"), 15), train(trial, 15)):
        assert lose_record(each) == curve(range(1, 16))
    assert cli_json("verify", tmp_path)["ok"]


def test_values_that_only_a_lost_segment_held_are_named_and_the_trial_goes_on(tmp_path):
    trial = train(experiment_at(tmp_path).trial(0), 14)
    (trial.path / "steps.history" / "000008.json").unlink()
    (trial.path / "meta.json").unlink()
    with pytest.warns(TrialStoreWarning) as caught:
        train(trial, 16)
    assert any("steps 5 to 8 reported is lost" in str(each.message) for each in caught)
    assert trial.history == curve([*range(1, 5), *range(9, 17)])


def test_show_gives_a_checkpoint_its_whole_curve(tmp_path):
    path = train(experiment_at(tmp_path).trial(0), 14).checkpoints()[-1].path
    assert list(map(int, cli_json("show", path)["history"])) == list(curve(range(1, 15)))
    assert "lacks steps from 1 to 12" in cli("show", shutil.copy(path, tmp_path)).err


def test_segments_are_collected_with_the_last_checkpoint_and_the_history_stays(tmp_path):
    experiment = experiment_at(tmp_path)
    best, other = train(experiment.trial("best"), 14), train(experiment.trial("other"), 14, 9)
    before, reclaimable = du(experiment.path), experiment.usage().reclaimable_bytes
    assert experiment.gc(ttl=0).freed_bytes == before - du(experiment.path) == reclaimable
    assert (segments(best), segments(other)) == ([4, 8, 12], [])
    assert other.history == curve(range(1, 15), 9) and cli_json("verify", tmp_path)["ok"]
