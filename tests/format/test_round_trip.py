"""What people checkpoint comes back exactly; anything else is refused when it is saved."""

import argparse
import dataclasses
import datetime as dt
import enum
import pathlib
import re
import zoneinfo
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as np_st
from torch import nn
from torch.optim import lr_scheduler, swa_utils

import trialstore
from tests.helpers.sameness import exactly
from trialstore import InMemoryStorage, UnsupportedStateError

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(deprecated|experimental|beta state|prototype|reduce_range)"
)

Point = namedtuple("Point", "x y")
Colour = enum.Enum("Colour", "RED", module=__name__)


@dataclasses.dataclass
class Config:
    weights: object = None


def round_trip(state, format="bytes", **options):
    storage = InMemoryStorage(format, **options)
    storage.save("a", state)
    return storage.load("a")


def assert_survives(state):
    # A file holds what the bytes format does; the dict format copies tensors another way.
    for format in ("bytes", "dict"):
        assert exactly(round_trip(state, format)) == exactly(state)


def subclasses(module, base):
    found = (kind for name, kind in vars(module).items() if not name.startswith("_"))
    return {k.__name__: k for k in found if isinstance(k, type) and base in k.__mro__[1:]}


VALUES = {
    "constants": [None, True, False, "", "é漢\0", "\ud83d\ude00", b"", bytearray(b"a")],
    "long bytes": [bytes(range(256)) * 2, bytearray(300)],
    "ints": [0, 2**63 - 1, 2**63, -(2**63) - 1, 7**9000, range(2, 10**30, 3)],
    "floats": [1.0, -0.0, 5e-324, float("nan"), float("-inf"), complex(1, float("nan"))],
    "keys": {"b": 0, 2: 0, "2": 0, (1, ("a", 2.5)): 0, None: 0, b"": 0, frozenset([1]): 0},
    "keys like tags": {"tensor": "x", "dict": [1], "pickle": {"float": "00"}},
    "names that collide": {
        "a.b": torch.ones(1),
        "a": {"b": torch.zeros(1)},
        1: torch.ones(2),
        "1": torch.zeros(2),
        "\ud800": torch.ones(3),
    },
    "containers": [(), (1,), set(), {1, "a"}, deque([1], 3), deque(), Counter("abb"), {}],
    "mappings": [OrderedDict(b=1, a=2), defaultdict(list, a=[1]), defaultdict(None)],
    "paths": [pathlib.Path("/a b/é"), pathlib.PurePosixPath("a"), pathlib.PureWindowsPath("c:/a")],
    "times": [
        dt.datetime(2024, 1, 2, 3, 4, 5, 6),
        dt.datetime(2024, 1, 2, tzinfo=dt.timezone.utc),
        dt.datetime(2024, 10, 27, 2, fold=1, tzinfo=zoneinfo.ZoneInfo("Europe/Paris")),
        dt.time(1, 2, tzinfo=dt.timezone(dt.timedelta(hours=2), "named")),
        *(dt.date.max, dt.timedelta(-1, 2, 3)),
    ],
    "namespace": argparse.Namespace(lr=0.1, inner=argparse.Namespace(w=torch.ones(2))),
    "torch": [torch.bfloat16, torch.device("cuda:3"), torch.Size([2, 0]), torch.__version__],
    "torch rng": torch.get_rng_state(),
    "numpy scalars": [
        *(np.logspace(-3, 0, 4)[1], np.float16("nan"), np.bool_(1), np.uint64(2**64 - 1)),
        *(np.str_(""), np.str_("é"), np.datetime64("2024-01"), np.complex64(1j), np.dtype(">i2")),
    ],
    "numpy arrays": [
        *(np.arange(6).astype(kind) for kind in ("?", "u2", "f2", ">f4", "c16", "m8[s]")),
        *(np.arange(6).astype(kind) for kind in ("U3", "S2", "i2,f8")),
        *(np.array(1.5), np.array("a"), np.zeros((0, 2)), np.zeros((2, 0), "U1")),
        *(np.arange(9)[::-2], np.arange(6.0).reshape(2, 3).T, np.broadcast_to(1, (2, 2))),
    ],
    "numpy rng": [
        np.random.RandomState(0).get_state(),
        np.random.default_rng(0).bit_generator.state,
    ],
    "shapes": [torch.tensor(1.5), torch.zeros(0), torch.zeros(2, 0, 3), torch.zeros(0, 2).t()],
    "views": [
        *(torch.arange(9)[2:5], torch.arange(9)[::2], torch.arange(3).expand(2, 3)),
        *(torch.tensor([1j]).conj(), torch.tensor([1j]).conj().imag),
    ],
    "gradients": [
        *(nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(2), requires_grad=False)),
        torch.ones(2, requires_grad=True) * 2,
    ],
}


@pytest.mark.parametrize("name", VALUES)
def test_values_keep_their_type_order_and_bits(name):
    assert_survives(VALUES[name])


@pytest.mark.parametrize("state", [None, torch.ones(2), {"__metadata__": torch.ones(2)}])
def test_a_state_need_not_be_an_ordinary_dict(state):
    assert_survives(state)


DTYPES = {kind for kind in vars(torch).values() if isinstance(kind, torch.dtype)}


@pytest.mark.parametrize(
    "dtype", sorted((d for d in DTYPES if ".q" not in str(d)), key=str), ids=str
)
def test_every_dtype_survives_in_every_shape(dtype):
    raw = torch.arange(6 * dtype.itemsize, dtype=torch.uint8) % (2 if dtype is torch.bool else 251)
    tensor = raw.view(dtype).view(2, 3)
    assert_survives([tensor, tensor.t(), tensor[:, 1], tensor[1, 1], tensor[:0]])


def test_large_tensors_survive_in_any_layout():
    tensor = torch.arange(2100 * 2100, dtype=torch.float32).view(1, 2100, 2100)
    assert_survives([torch.ones(3, dtype=torch.int8), tensor, tensor.mT])


def test_memory_layouts_come_back():
    weight = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    array = np.asfortranarray(np.ones((2, 3)))
    loaded = round_trip([weight, array])
    assert torch.equal(loaded[0], weight) and loaded[0].stride() == weight.stride()
    assert loaded[1].strides == array.strides


def test_sparse_tensors_keep_their_layout():
    dense = torch.tensor([[0, 1.0], [2, 0]])
    assert_survives(
        [
            *(dense.to_sparse(), dense.to_sparse_csr(), dense.to_sparse_csc()),
            *(dense.to_sparse_bsr((1, 2)), dense.to_sparse_bsc((2, 1)), dense.to_sparse(1)),
            *(torch.zeros(2, 2).to_sparse(), nn.Parameter(dense.to_sparse())),
            torch.sparse_coo_tensor([[1, 1]], [1.0, 2.0], (3,), check_invariants=True),
        ]
    )


def test_tied_weights_are_stored_once_and_tied_again():
    model = nn.Sequential(nn.Embedding(512, 128), nn.Linear(128, 512, bias=False))
    model[1].weight = model[0].weight
    array, storage = np.ones(3), InMemoryStorage("bytes")
    storage.save("a", [model.state_dict(), model[0].weight, array, array])
    weights, parameter, first, second = storage.load("a")
    assert len(storage.read("a", "rb")) < 1.1 * model[0].weight.nbytes
    assert weights["0.weight"].data_ptr() == weights["1.weight"].data_ptr() == parameter.data_ptr()
    assert type(parameter) is nn.Parameter and first is second


def test_equal_tensors_are_not_tied():
    first, second = round_trip([torch.zeros(2), torch.zeros(2)])
    first += 1
    assert second.tolist() == [0, 0]


def test_a_slice_does_not_drag_its_whole_tensor_along():
    storage = InMemoryStorage("bytes")
    storage.save("a", torch.zeros(100_000)[:2])
    assert len(storage.read("a", "rb")) < 1000


def test_quantized_tensors_survive():
    values, scales, zeros = torch.randn(2, 3), torch.tensor([0.1, 0.2]), torch.tensor([0, 3])
    kinds = torch.qint8, torch.quint8, torch.qint32
    assert_survives([torch.quantize_per_tensor(values, 0.1, 2, kind).t() for kind in kinds])
    assert_survives(torch.quantize_per_channel(values, scales, zeros, 0, torch.qint8))
    assert_survives(torch.quantize_per_channel(values, scales, zeros / 2, 0, torch.quint8))


@pytest.mark.parametrize("static", [False, True])
def test_a_quantized_module_gives_the_same_outputs_after_a_load(static):
    from torch.ao import quantization

    def build():
        if not static:
            return quantization.quantize_dynamic(nn.Sequential(nn.Linear(4, 3)))
        layers = quantization.QuantStub(), nn.Conv2d(1, 2, 1), nn.Linear(4, 3)
        model = nn.Sequential(*layers, quantization.DeQuantStub()).eval()
        model.qconfig = quantization.get_default_qconfig(torch.backends.quantized.engine)
        observed = quantization.prepare(model)
        observed(torch.randn(2, 1, 4, 4))
        return quantization.convert(observed)

    saved, other, inputs = build(), build(), torch.randn(2, 1, 4, 4)
    assert_survives(saved.state_dict())
    other.load_state_dict(round_trip(saved.state_dict()))
    assert torch.equal(other(inputs), saved(inputs))


def test_a_state_dict_keeps_its_metadata():
    state = nn.Sequential(nn.BatchNorm1d(2)).state_dict()
    assert round_trip(state)._metadata == state._metadata


OPTIMIZERS = subclasses(torch.optim, torch.optim.Optimizer)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optimizer_continues_exactly(name):
    def build():
        model = nn.Embedding(3, 2, sparse=name == "SparseAdam")
        return model, OPTIMIZERS[name](model.parameters(), lr=np.logspace(-3, -1, 3)[1])

    def step(model, optimizer):
        def loss():
            optimizer.zero_grad()
            (value := model(torch.tensor([0, 2])).pow(4).sum()).backward()
            return value.detach()

        optimizer.step(loss)
        return [model.state_dict(), optimizer.state_dict()]

    first, second = build(), build()
    assert_survives(state := step(*first))
    for obj, loaded in zip(second, round_trip(state), strict=True):
        obj.load_state_dict(loaded)
    assert exactly(step(*second)[0]) == exactly(step(*first)[0])


SCHEDULERS = {**subclasses(lr_scheduler, lr_scheduler.LRScheduler), "SWALR": swa_utils.SWALR}


def build_scheduler(name):
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))], lr=0.1, momentum=0.9)
    if name in ("SequentialLR", "ChainedScheduler"):
        parts = [lr_scheduler.LinearLR(optimizer), lr_scheduler.MultiStepLR(optimizer, [1, 4])]
        if name == "ChainedScheduler":
            return optimizer, lr_scheduler.ChainedScheduler(parts)
        return optimizer, lr_scheduler.SequentialLR(optimizer, parts, [3])
    arguments = {
        "CosineAnnealingLR": [5],
        "CosineAnnealingWarmRestarts": [3],
        "CyclicLR": [0.01, 0.1],
        "ExponentialLR": [0.9],
        "LambdaLR": [lambda epoch: 0.9**epoch],
        "MultiplicativeLR": [lambda epoch: 0.9],
        "MultiStepLR": [[1, 4]],
        "OneCycleLR": [0.1, 20],
        "ReduceLROnPlateau": ["min", 0.5, 1],
        "StepLR": [2],
        "SWALR": [0.01],
    }
    return optimizer, SCHEDULERS[name](optimizer, *arguments.get(name, ()))


@pytest.mark.parametrize("name", SCHEDULERS)
def test_every_lr_scheduler_continues_exactly(name):
    def rates(optimizer, scheduler, count):
        for _ in range(count):
            optimizer.step()
            scheduler.step(*[1.0] * (name == "ReduceLROnPlateau"))
            yield optimizer.param_groups[0]["lr"]

    first, second = build_scheduler(name), build_scheduler(name)
    list(rates(*first, 2))
    if "anneal_func" in first[1].state_dict():
        pytest.skip("this torch keeps a function in SWALR's state")
    assert_survives(state := [obj.state_dict() for obj in first])
    for obj, loaded in zip(second, round_trip(state), strict=True):
        obj.load_state_dict(loaded)
    assert list(rates(*second, 4)) == list(rates(*first, 4))


def freed(offset):
    tensor = torch.ones(8)[offset:]
    tensor.untyped_storage().resize_(0)
    return tensor


NEED_PICKLE = {
    "dataclass": Config(1),
    "namedtuple": Point(1, 2),
    "enum": Colour.RED,
    "function": exactly,
    "class": nn.Linear,
    "defaultdict": defaultdict(Config),
    "masked array": np.ma.masked_array([1, 2]),
}
NEVER = {
    "meta": lambda: torch.ones(2, device="meta"),
    "freed": lambda: freed(0),
    "view of freed": lambda: freed(2),
    "nested": lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]),
    "invalid sparse": lambda: torch.sparse_coo_tensor([[5]], [1.0], (2,), check_invariants=False),
    "lambda": lambda: lambda: 0,
}
PATH = re.escape("Cannot save state['a'][1][(2, 3)]: ")


@pytest.mark.parametrize("name", NEED_PICKLE)
def test_other_types_need_allow_pickle(name):
    state = {"a": [0, {(2, 3): NEED_PICKLE[name]}]}
    with pytest.raises(UnsupportedStateError, match=PATH + ".*allow_pickle=True"):
        round_trip(state)
    assert exactly(round_trip(state, allow_pickle=True)) == exactly(state)


@pytest.mark.parametrize("allow_pickle", [False, True])
@pytest.mark.parametrize("name", NEVER)
def test_what_could_not_be_loaded_is_refused_by_its_key_path(name, allow_pickle):
    with pytest.raises(UnsupportedStateError, match=PATH):
        round_trip({"a": [0, {(2, 3): NEVER[name]()}]}, allow_pickle=allow_pickle)


@pytest.mark.parametrize(
    ("value", "advice"), [(nn.ReLU(), "Save its state_dict"), (np.array([{}]), "Use a list")]
)
def test_a_refusal_says_what_to_do(value, advice):
    with pytest.raises(UnsupportedStateError, match=advice):
        round_trip(value)


def test_a_state_that_contains_itself_is_refused():
    state = {"a": []}
    state["a"].append(state)
    with pytest.raises(UnsupportedStateError, match=re.escape("state['a'][0]: it contains itself")):
        round_trip(state)


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return pathlib.Path.touch, (self.path,)


def test_a_pickle_runs_only_if_the_loader_allows_it(tmp_path):
    path, proof = tmp_path / "a.state", tmp_path / "ran"
    trialstore.save([Touch(proof)], path, allow_pickle=True)
    proof.unlink(missing_ok=True)
    for load in (
        lambda: trialstore.load(path),
        lambda: trialstore.StateStorage(tmp_path).load("a"),
    ):
        with pytest.raises(UnsupportedStateError, match=r"pickled Touch.*allow_pickle=True"):
            load()
    assert not proof.exists()
    trialstore.load(path, allow_pickle=True)
    assert proof.exists()


def test_a_pickled_object_is_a_snapshot_and_keeps_its_ties():
    weights, storage = torch.zeros(2), InMemoryStorage(allow_pickle=True)
    storage.save("a", [Config(weights), weights])
    weights += 1
    config, tied = storage.load("a")
    assert config.weights is tied and tied.tolist() == [0, 0]


KEYS = st.one_of(
    *(st.none(), st.booleans(), st.integers(), st.binary(max_size=4), st.dates()),
    st.text('a.#"\\\0é\ud800\udc00', max_size=4),
)
ARRAYS = np_st.arrays(
    st.sampled_from(["?", "u1", "i2", "f2", "f4", "i8", "c8"]),
    np_st.array_shapes(min_dims=0, min_side=0, max_side=3),
)
TENSORS = ARRAYS.map(torch.tensor)
STATES = st.recursive(
    st.one_of(KEYS, st.floats(), ARRAYS, TENSORS, TENSORS.map(lambda t: t.transpose(0, -1))),
    lambda inner: st.one_of(
        *(st.lists(inner).map(kind) for kind in (list, tuple, deque)),
        *(st.dictionaries(KEYS | st.tuples(KEYS), inner).map(k) for k in (dict, OrderedDict)),
        st.frozensets(KEYS),
    ),
    max_leaves=12,
)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(STATES)
def test_any_plain_state_survives(state):
    assert_survives(state)
