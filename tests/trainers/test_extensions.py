"""Paused at every step, the libraries that extend Transformers end as they do by themselves."""

import pytest

from tests.helpers import extensions, hugging
from tests.helpers.resuming import new_trials
from tests.helpers.sameness import exactly

pytestmark = pytest.mark.filterwarnings("ignore", "error::trialstore.TrialStoreWarning")

MONITORS = {
    extensions.sentence_encoder: "pairs_loss",
    extensions.sft: "loss",
    extensions.dpo: "loss",
    extensions.grpo: "loss",
    extensions.adalora: "loss",
    extensions.qlora: "loss",
}


@pytest.mark.parametrize("make", MONITORS)
@pytest.mark.usefixtures("offline")
def test_paused_at_every_step(make, tmp_path):
    plain = make(tmp_path / "plain")
    plain.train()
    trial = new_trials()("a")
    trainer = hugging.finish(trial, tmp_path, make=make, monitor=MONITORS[make])
    assert trial.step >= 3
    assert hugging.outcome(trainer)[0] == hugging.outcome(plain)[0]
    assert exactly(hugging.outcome(trainer)[1:]) == exactly(hugging.outcome(plain)[1:])
