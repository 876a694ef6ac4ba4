"""Nonsense under a valid checksum is refused before it costs memory or time."""

import numpy as np
import pytest
import torch

import trialstore
from tests.helpers import forging
from tests.helpers.stocked import cli
from tests.torture.fuzz import every_kind_of_value


def forge(path, state, change):
    trialstore.save(state, path)
    header, data = forging.take_apart(path.read_bytes())
    change(header)
    path.write_bytes(forging.put_together(header, data))


def assert_refused(path):
    with pytest.raises(trialstore.CorruptStateError, match=rf"{path.name} is damaged.*Restore"):
        trialstore.load(path)
    assert path.name in cli("verify", path, code=1).out


@pytest.mark.parametrize(
    "shape",
    [["a", 2**62], [0, 2**70], [True, 4], [0, 2**40, 2**40], [4] + [1] * 100_000, [2.0, 2], "4"],
    ids=lambda shape: f"{shape!s:.20}",
)
def test_a_nonsense_shape(tmp_path, shape):
    path, state = tmp_path / "odd.state", {"w": torch.ones(4 * (shape[0] != 0))}
    forge(path, state, lambda header: header["w"].update(shape=shape))
    assert_refused(path)


@pytest.mark.parametrize(
    ("value", "node"),
    [
        (np.empty(0, "u1"), {"ndarray": "w", "dtype": "'|V0'", "shape": [2**31] * 2, "fortran": 1}),
        (torch.tensor(2**40), {"bytes": {"tensor": "w"}}),
        (torch.ones(1), {"tensor": "other"}),
        (torch.ones(1), {"dict": [[], 1]}),
        (torch.ones(1), {"numpy.dtype": "[" + "0," * 100_000 + "]"}),
    ],
)
def test_a_nonsense_tree(tmp_path, value, node):
    path = tmp_path / "odd.state"
    forge(path, {"w": value}, lambda h: h["__metadata__"].update({"trialstore.tree": node}))
    assert_refused(path)


def test_what_is_beyond_the_limits_is_not_saved(tmp_path):
    with pytest.raises(trialstore.UnsupportedStateError, match=r"save w.*256 dimensions"):
        trialstore.save({"w": torch.empty([1] * 257)}, tmp_path / "a.state")


class Telltale:
    """Loading its pickle makes a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_verify_passes_every_kind_of_value_and_opens_no_pickle(tmp_path):
    state = {**every_kind_of_value(), "object": Telltale(tmp_path / "opened")}
    trialstore.save(state, tmp_path / "a.state", allow_pickle=True)
    (tmp_path / "opened").unlink()  # a save tries its pickles
    assert "No damage" in cli("verify", tmp_path / "a.state").out
    assert not (tmp_path / "opened").exists()
