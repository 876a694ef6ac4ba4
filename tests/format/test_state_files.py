"""The bytes of a .state file: as docs/format.md specifies them, and never believed unchecked."""

import argparse
import datetime as dt
import json
import subprocess
import sys
import tracemalloc
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import xxhash

import trialstore
from tests.helpers.sameness import exactly
from tests.helpers.stocked import amend, flip, train
from tests.helpers.training import Box
from trialstore import CorruptStateError, FormatVersionError, UnsupportedStateError

CHECKSUM = slice(48, 80)


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "a.state"
    trialstore.save({"w": torch.arange(4.0), "step": 3}, path)
    return path


def split(raw):
    end = 8 + int.from_bytes(raw[:8], "little")
    return json.loads(raw[8:end]), raw[end:]


def seal(fields, data):
    """Write a file from the specification alone."""
    blocks = (data[start : start + 2**20] for start in range(0, len(data), 2**20))
    digest = xxhash.xxh3_128_hexdigest(b"".join(map(xxhash.xxh3_128_digest, blocks)))
    fields["__metadata__"].update({"trialstore.checksum": "0" * 32, "trialstore.data": digest})
    text = json.dumps(fields, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % 64)
    head = bytearray(len(text).to_bytes(8, "little") + text)
    head[CHECKSUM] = xxhash.xxh3_128_hexdigest(head).encode()
    return bytes(head) + data


def rewrite(path, tensor=(), **metadata):
    fields, data = split(path.read_bytes())
    fields["__metadata__"].update({f"trialstore.{key}": text for key, text in metadata.items()})
    fields["w"].update(tensor)
    path.write_bytes(seal(fields, data))


def test_a_file_is_byte_for_byte_what_the_specification_says(path):
    trialstore.save({"w": torch.arange(600_000.0)}, path)
    assert seal(*split(path.read_bytes())) == path.read_bytes()


VERSION_1 = {
    "model": OrderedDict(weight=torch.arange(6.0).view(2, 3).t(), z=torch.tensor([1j])),
    (1, 2): [2**70, float("nan"), b"ab", {3}, Path("a/b"), dt.date(2024, 1, 2), torch.float16],
    "args": argparse.Namespace(lr=np.float32(0.5), rows=np.array(["a", "bc"])),
}


def test_a_file_of_version_1_still_loads():
    loaded = trialstore.load(Path(__file__).parents[1] / "fixtures" / "version-1.state")
    assert exactly(loaded) == exactly(VERSION_1)


def test_the_safetensors_library_reads_the_tensors_by_readable_names(path):
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3)).state_dict()
    others = {"mask": torch.ones(3, dtype=torch.bool), "é": torch.ones(2, 3).bfloat16().t()}
    trialstore.save({"model": model, **others, "none": [torch.zeros(0)], "step": 1}, path)
    expected = {f"model.{k}": v for k, v in model.items()} | others | {"none.0": torch.zeros(0)}
    read = safetensors.torch.load_file(path)
    assert exactly(sorted(read.items())) == exactly(sorted(expected.items()))


def damaged_copies(raw):
    for index in range(len(raw)):
        yield raw[:index]
        for bit in range(8):
            yield raw[:index] + bytes([raw[index] ^ 1 << bit]) + raw[index + 1 :]
    yield raw + b"\0"


def test_every_bit_flip_and_truncation_is_caught(path):
    raw, storage = path.read_bytes(), trialstore.InMemoryStorage("bytes")
    with path.open("r+b", buffering=0) as file:
        for copy in damaged_copies(raw):
            file.seek(0), file.write(copy), file.truncate()
            with pytest.raises(CorruptStateError, match=r"a\.state"):
                trialstore.load(path)
            storage.write("a", copy)
            with pytest.raises(CorruptStateError):
                storage.safe_load("a")


@pytest.mark.parametrize("place", [0.01, 0.5, 0.9999999])
def test_damage_is_caught_anywhere_in_a_large_file(tmp_path, place):
    storage = trialstore.InMemoryStorage("bytes")
    storage.save("a", torch.zeros(2_400_000))
    raw = bytearray(storage.read("a", "rb"))
    raw[int(place * len(raw))] ^= 1
    (tmp_path / "a").write_bytes(raw)
    with pytest.raises(CorruptStateError, match="checksum"):
        trialstore.load(tmp_path / "a")


def test_a_file_that_another_tool_rewrote_is_not_taken_for_plain_safetensors(path):
    metadata = split(path.read_bytes())[0]["__metadata__"]
    path.write_bytes(safetensors.torch.save({"w": torch.ones(4)}, metadata))
    with pytest.raises(CorruptStateError):
        trialstore.load(path)


def test_a_newer_version_is_refused_by_name(path):
    rewrite(path, version="4")
    with pytest.raises(FormatVersionError, match=r"a\.state has format version 4.*Upgrade"):
        trialstore.load(path)


def test_a_sound_file_that_cannot_be_loaded_here_is_not_called_damaged(path):
    rewrite(path, tree='{"torch.dtype":"float3"}')
    with pytest.raises(UnsupportedStateError, match="has no dtype float3"):
        trialstore.load(path)


@pytest.mark.parametrize(
    "claim",
    [
        {"tensor": {"shape": [2**50], "data_offsets": [0, 2**52]}},
        {"tensor": {"shape": [2**50]}},
        {"tensor": {"shape": [-2, -2]}},
        {"tensor": {"dtype": "F33"}},
        {"tree": "[" * 101 + "]" * 101},
        {"tree": "[" * 100_000 + "]" * 100_000},
        {"sections": "[8]"},
        {"sections": "[20,-4]"},
        {"shared": '{"folder":"..","tensors":{"v":"a"}}'},
    ],
)
def test_a_false_header_is_refused_even_with_a_right_checksum(path, claim):
    rewrite(path, **claim)
    with pytest.raises(CorruptStateError):
        trialstore.load(path)


@pytest.mark.parametrize(
    ("length", "size"), [(9 * 10**7, 999), (2**63, 999), (10**8 + 1, 2 * 10**8)]
)
def test_a_header_that_is_too_long_is_refused_before_it_is_read(path, length, size):
    with path.open("r+b") as file:
        file.write(length.to_bytes(8, "little"))
        file.truncate(size)
    tracemalloc.start()
    try:
        with pytest.raises(CorruptStateError, match=str(length)):
            trialstore.load(path)
        assert tracemalloc.get_traced_memory()[1] < 10**7
    finally:
        tracemalloc.stop()


def test_a_header_over_the_limit_is_refused_at_save_and_the_old_file_stays(path):
    with pytest.raises(UnsupportedStateError, match="limit is 100,000,000"):
        trialstore.save("x" * 100_000_000, path)
    assert trialstore.load(path)["step"] == 3 and list(path.parent.iterdir()) == [path]


def test_states_nest_up_to_100_levels(path):
    state = torch.ones(1)
    for _ in range(100):
        state = {"a": state}
    trialstore.save(state, path)
    assert repr(trialstore.load(path)) == repr(state)
    with pytest.raises(UnsupportedStateError, match="more than 100 levels"):
        trialstore.save([state], path)


def test_a_missing_file_is_a_file_not_found_error(tmp_path):
    with pytest.raises(FileNotFoundError) as caught:
        trialstore.load(tmp_path / "no" / "a.state")
    assert caught.value.filename == str(tmp_path / "no" / "a.state")
    assert not list(tmp_path.iterdir())


def test_importing_listing_and_collecting_need_neither_torch_nor_optuna(path):
    script = (
        "import sys, trialstore; storage = trialstore.FileStateStorage(sys.argv[1]);"
        "storage.last_save(), storage.show_memory_usage(), storage.meta.save({'a': 1});"
        "print(storage.names(), storage.garbage_collect(0) > 0,"
        " {'torch', 'optuna', 'numpy'} & {*sys.modules})"
    )
    output = subprocess.check_output([sys.executable, "-c", script, path.parent], text=True)
    assert output == "['a'] True set()\n"


def test_a_checkpoints_info_may_hold_an_infinite_parameter(tmp_path):
    trial = trialstore.Store(tmp_path).experiment("t", "e").trial(0)
    trial.storage.meta.save({})  # which makes its record
    amend(trial, params={"clip": float("inf")})
    data = train(trial, [1]).checkpoints()[0].path.read_bytes()
    info = json.loads(split(data)[0]["__metadata__"]["trialstore.info"])
    assert info["params"] == trial.params == {"clip": float("inf")}
    assert trial.load()["model"]["weights"][0] == 1


def _checkpoint_of_two_objects(root):
    with trialstore.Store(root).experiment("t", "e").trial(0).run() as run:
        run.track(a=Box([torch.ones(300_000), torch.ones(3).bool()]), b=Box(torch.arange(9.0)))
        list(run.steps(1))
    return run.trial.checkpoints()[0]


def test_a_checkpoint_has_a_checksum_for_each_section_and_is_still_safetensors(tmp_path):
    path = _checkpoint_of_two_objects(tmp_path).path
    fields, data = split(path.read_bytes())
    ours, digits = fields["__metadata__"], ""
    for size in json.loads(ours["trialstore.sections"]):
        blocks = (data[start : min(size, start + 2**20)] for start in range(0, size, 2**20))
        digits += xxhash.xxh3_128_hexdigest(b"".join(map(xxhash.xxh3_128_digest, blocks)))
        data = data[size:]
    assert (ours["trialstore.version"], ours["trialstore.data"], data) == ("3", digits, b"")
    assert safetensors.torch.load_file(path)["b.value"].tolist() == list(range(9))


def test_a_restore_reads_and_checks_only_the_objects_that_it_is_asked_for(tmp_path):
    checkpoint, box = _checkpoint_of_two_objects(tmp_path), Box()
    fields, data = split(checkpoint.path.read_bytes())
    flip(checkpoint.path, fields["a.value.1"]["data_offsets"][0] - len(data))
    checkpoint.restore(b=box)
    for read in (checkpoint.load, lambda: checkpoint.restore(a=box)):
        with pytest.raises(CorruptStateError, match="checksum"):
            read()
    assert box.value.tolist() == list(range(9))


def test_a_plain_state_stays_version_1(path):
    assert split(path.read_bytes())[0]["__metadata__"]["trialstore.version"] == "1"
