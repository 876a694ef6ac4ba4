"""A load of what is not one state says what it is, and what to do."""

import json

import pytest

import trialstore
from tests.helpers.training import count, experiment_at

INDEX = {"metadata": {}, "weight_map": {"a": "model-1.safetensors", "b": "model-2.safetensors"}}


@pytest.mark.parametrize(
    ("path", "advice"),
    [
        ("", "a store's root"),
        ("task/experiment", r"an experiment's folder.*best\(\)"),
        ("task/experiment/0", "a trial's folder.*0/step-000002.state"),
    ],
)
def test_a_folder_of_a_store_is_named_for_what_it_is(tmp_path, path, advice):
    count(experiment_at(tmp_path).trial(0), 2)
    with pytest.raises(IsADirectoryError, match=advice):
        trialstore.load(tmp_path / path)


@pytest.mark.parametrize(
    ("files", "advice"),
    [
        (["config.json", "model.safetensors"], "such as .*/model.safetensors"),
        (["model-1.safetensors", "model.safetensors.index.json"], "shards.*from_pretrained"),
        ([".metadata", "__0_0.distcp"], "torch.distributed.checkpoint.load"),
        ([], "Name the file itself"),
    ],
)
def test_another_tools_folder_is_named_for_what_it_is(tmp_path, files, advice):
    for file in files:
        (tmp_path / file).touch()
    with pytest.raises(trialstore.TrialStoreError, match=advice):
        trialstore.load(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_shard_index_is_not_taken_for_damage(tmp_path, encoding):
    (tmp_path / "index.json").write_text(json.dumps(INDEX, indent=2), encoding, newline="\r\n")
    with pytest.raises(trialstore.CorruptStateError, match=r"shard index.*model-1") as raised:
        trialstore.load(tmp_path / "index.json")
    assert "Restore" not in str(raised.value)
