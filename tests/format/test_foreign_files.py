"""Files of torch.save and safetensors load by their content, and run no code."""

import argparse
import datetime as dt
import io
import pathlib
import pickle
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch

import trialstore
from tests.helpers.sameness import exactly
from trialstore import CorruptStateError, UnsupportedStateError

both_torch_formats = pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])
WEIGHTS = {"b": torch.full((16,), 7.0), "a": torch.zeros(0, dtype=torch.int8)}


def torch_file(state, zipped=True):
    torch.save(state, stream := io.BytesIO(), _use_new_zipfile_serialization=zipped)
    return stream.getvalue()


def zip_file():
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        archive.writestr("notes.txt", "hello")
    return stream.getvalue()


@pytest.fixture(params=["function", "storage", "storage with extension"])
def load(request, tmp_path):
    def load(data, **options):
        path = tmp_path / ("a.state" if request.param == "storage" else "a.ckpt")
        path.write_bytes(data)
        if request.param == "function":
            return trialstore.load(path, **options)
        storage = trialstore.FileStateStorage(tmp_path, **options)
        return storage.safe_load(path.name.removesuffix(".state"))

    return load


@both_torch_formats
def test_a_torch_file_loads_with_the_plain_values_that_people_put_in_it(load, zipped):
    state = {
        "model": torch.nn.BatchNorm1d(2).state_dict(),
        "args": argparse.Namespace(lr=np.logspace(-3, 0, 4)[1], out=pathlib.Path("runs")),
        "numpy": [np.random.RandomState(0).get_state(), np.eye(2), np.int64(3), np.array(["a"])],
        "others": [dt.datetime(2024, 1, 2, tzinfo=dt.timezone.utc), torch.__version__, {1}, b""],
    }
    assert exactly(load(torch_file(state, zipped))) == exactly(state)


@both_torch_formats
@pytest.mark.parametrize("tag", ["cuda:3", "mps"])
def test_a_torch_file_from_another_device_loads_on_the_cpu(load, monkeypatch, zipped, tag):
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: tag)
        data = torch_file(WEIGHTS, zipped)
    assert tag.encode() in data
    for allow_pickle in (False, True):
        loaded = load(data, allow_pickle=allow_pickle)
        assert exactly(loaded) == exactly(WEIGHTS) and loaded["b"].is_cpu


def test_plain_safetensors_loads_as_a_copy_that_outlives_its_file(load):
    loaded = load(safetensors.torch.save(WEIGHTS, {"format": "pt"}))
    assert load(safetensors.torch.save({})) == {}
    assert exactly(loaded) == exactly(WEIGHTS)


class Touch:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return eval, (f"open({self.path!r}, 'w').close()",)


@both_torch_formats
def test_code_in_a_torch_file_runs_only_with_allow_pickle(load, tmp_path, zipped):
    data = torch_file([Touch(tmp_path / "ran")], zipped)
    with pytest.raises(UnsupportedStateError, match=r"eval.*allow_pickle=True"):
        load(data)
    assert not (tmp_path / "ran").exists()
    assert load(data, allow_pickle=True) == [None] and (tmp_path / "ran").exists()


def test_loading_leaves_torchs_own_list_of_safe_types_as_it_was(load):
    with torch.serialization.safe_globals([argparse.Namespace]):
        before = set(torch.serialization.get_safe_globals())
        load(torch_file(WEIGHTS))
        assert set(torch.serialization.get_safe_globals()) == before


def test_torchs_own_default_of_mapping_files_changes_nothing(load):
    config = pytest.importorskip("torch.utils.serialization.config")
    with config.patch("load.mmap", True):
        assert exactly(load(torch_file(WEIGHTS))) == exactly(WEIGHTS)


def test_a_zips_crcs_are_checked(load):
    data = bytearray(torch_file(WEIGHTS))
    data[data.index(WEIGHTS["b"].numpy().tobytes())] ^= 1
    with pytest.raises(CorruptStateError, match="CRC"):
        load(data, allow_pickle=True)


def test_no_damaged_byte_in_a_zip_gives_a_wrong_value(tmp_path):
    data, path = torch_file(WEIGHTS), tmp_path / "a"
    for index in range(0, len(data), 3):
        path.write_bytes(data[:index] + bytes([data[index] ^ 1 << index % 8]) + data[index + 1 :])
        try:
            loaded = trialstore.load(path)
        except CorruptStateError:
            continue
        assert exactly(loaded) == exactly(WEIGHTS), index


@pytest.mark.parametrize("kind", ["zip", "legacy", "safetensors"])
def test_a_file_cut_anywhere_is_called_truncated(tmp_path, kind):
    data = torch_file(WEIGHTS, kind == "zip")
    data = safetensors.torch.save(WEIGHTS) if kind == "safetensors" else data
    for size in range(2, len(data), 7):
        (tmp_path / "a").write_bytes(data[:size])
        with pytest.raises(CorruptStateError, match="is truncated"):
            trialstore.load(tmp_path / "a")


NO_CHECKPOINTS = {
    "empty": (b"", "is empty"),
    "pointer": (b"version https://git-lfs.github.com/spec/v1\noid sha256:ab\n", "Git LFS pointer"),
    "page": (b"<!DOCTYPE html><html>Not found", "unrelated file.*DOCTYPE"),
    "json": (b'{"model":{"weights": 1}}', "unrelated file"),
    "pickle": (pickle.dumps(list(range(20))), "unrelated file"),
    "zip": (zip_file(), "unrelated file"),
}


@pytest.mark.parametrize("name", NO_CHECKPOINTS)
def test_a_file_that_is_no_checkpoint_is_called_what_it_is(load, name):
    data, message = NO_CHECKPOINTS[name]
    with pytest.raises(CorruptStateError, match=message):
        load(data, allow_pickle=True)


def test_a_checkpoint_never_goes_through_the_foreign_loaders(tmp_path):
    trial = trialstore.Store(tmp_path).experiment("a", "b").trial("c")
    trial.storage.write("other", torch_file(WEIGHTS))
    assert exactly(trial.storage.load("other")) == exactly(WEIGHTS)
    (trial.path / "other.state").rename(trial.path / "step-000001.state")
    with pytest.raises(CorruptStateError):
        trial.storage.load("step-000001")
    assert trial.storage.safe_load("step-000001.state") is None


@pytest.mark.parametrize("second_is_zip", [False, True])
@pytest.mark.parametrize("first_is_zip", [False, True])
def test_a_file_of_several_saves_is_not_read_as_its_first(tmp_path, first_is_zip, second_is_zip):
    def saved(value, is_zip):
        torch.save(torch.full((3,), value), tmp_path / "one", _use_new_zipfile_serialization=is_zip)
        return (tmp_path / "one").read_bytes()

    (path := tmp_path / "file").write_bytes(saved(0, first_is_zip) + saved(1, second_is_zip))
    with pytest.raises(trialstore.UnsupportedStateError, match="several saves"):
        trialstore.load(path)
    path.write_bytes(saved(7, first_is_zip) + bytes(100))
    assert trialstore.load(path).tolist() == [7, 7, 7]


def test_two_of_our_own_files_in_one_are_refused(tmp_path):
    trialstore.save(torch.ones(3), path := tmp_path / "file")
    path.write_bytes(path.read_bytes() * 2)
    with pytest.raises(trialstore.CorruptStateError):
        trialstore.load(path)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distcp_shard_is_not_taken_for_one_tensor(tmp_path):
    from torch.distributed import checkpoint

    checkpoint.save({"a": torch.zeros(3), "b": torch.ones(3)}, checkpoint_id=tmp_path)
    with pytest.raises(trialstore.UnsupportedStateError, match=r"torch\.distributed\.checkpoint"):
        trialstore.load(*tmp_path.glob("*.distcp"))
