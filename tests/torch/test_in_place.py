"""A large model is read straight into its parameters, and ends as ``load_state_dict`` leaves it."""

import os
import resource
import shutil
from collections import OrderedDict

import pytest
import torch
from torch import nn

from tests.helpers.training import experiment_at, flip_last_byte
from trialstore import CorruptStateError, RestoreError
from trialstore._torch.objects import in_place

WIDTH = 768  # two layers make over 4 MiB


def plain():
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.Linear(WIDTH, WIDTH))


def tied():
    model = plain()
    model[2].weight = model[0].weight
    return model


def overlapping():
    model, memory = plain(), torch.zeros(WIDTH + 8, WIDTH)
    model[0].weight.data, model[2].weight.data = memory[8:], memory[:WIDTH]
    return model


def transposed():
    model = plain()
    model[0].weight.data = model[0].weight.data.t()
    return model


def blending():
    def blend(layer, state, prefix, *_):
        state[f"{prefix}weight"] = state[f"{prefix}weight"] + layer.weight

    model = plain()
    model[0].register_load_state_dict_pre_hook(blend)
    return model


def meddling():
    def clear(*_):
        model[2].weight.data.zero_()

    model = plain()
    model[0].register_load_state_dict_post_hook(clear)
    return model


def keeping():
    class Keeps(nn.Sequential):
        def load_state_dict(self, state):
            return super().load_state_dict(
                {**state, "0.weight": self[0].weight + state["2.weight"]}
            )

    return Keeps(*plain())


def save(trial, model, frozen=False, **others):
    with trial.run() as run:
        run.track(model=model, **others)
        for _ in run.steps(1):
            for parameter in () if frozen else model.parameters():
                parameter.data += 1
    return trial.checkpoints()[0]


def resume(checkpoint, **objects):
    with checkpoint.trial.run() as run:
        run.track(**objects)
        assert list(run.steps(1)) == []


def restore(checkpoint, **objects):
    checkpoint.restore(**objects)


def built(build):
    torch.manual_seed(1)
    return build()


def assert_equal(model, other):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("how", [restore, resume])
@pytest.mark.parametrize(
    ("saved", "live"),
    [(plain, live) for live in (plain, tied, overlapping, transposed, blending, keeping)]
    + [(plain, meddling), (tied, tied), (tied, plain), (tied, blending), (transposed, plain)],
)
def test_it_ends_as_torchs_own_loading_leaves_it(tmp_path, saved, live, how, frozen):
    checkpoint = save(experiment_at(tmp_path).trial(0), saved(), frozen)
    expected, model = built(live), built(live)
    expected.load_state_dict(checkpoint.load()["model"])
    addresses = [p.data_ptr() for p in model.parameters()]
    how(checkpoint, model=model)
    assert_equal(model, expected)
    assert [p.data_ptr() for p in model.parameters()] == addresses


@pytest.mark.parametrize("how", [restore, resume])
def test_the_parameters_are_what_is_read_into_and_no_file_stays_open(tmp_path, monkeypatch, how):
    checkpoint, model, found = save(experiment_at(tmp_path).trial(0), plain()), plain(), {}
    places = in_place.targets
    monkeypatch.setattr(in_place, "targets", lambda *given: found.update(places(*given)) or found)
    how(checkpoint, model=model)
    assert {id(model[0].weight), id(model[2].weight)} <= set(map(id, found.values()))
    held = [os.path.realpath(f"/dev/fd/{fd}") for fd in os.listdir("/dev/fd")]
    assert not [path for path in held if path.endswith((".state", ".safetensors"))]


def test_other_dtypes_wrappers_and_inference_mode(tmp_path):
    checkpoint = save(experiment_at(tmp_path).trial(0), expected := plain())
    with torch.inference_mode():
        checkpoint.restore(model=(inner := plain()))
    model = plain()
    with torch.inference_mode():
        checkpoint.restore(model=nn.DataParallel(model))
    checkpoint.restore(model=(wide := plain().double()))
    for each in (inner, model, wide.float()):
        assert_equal(each, expected)


def test_an_object_that_keeps_what_it_is_given_does_not_get_the_models_memory(tmp_path):
    class Holder:
        def __init__(self, state):
            self.state = state

        def state_dict(self):
            return OrderedDict(self.state)

        def load_state_dict(self, state):
            self.state = state

    first = plain()
    checkpoint = save(experiment_at(tmp_path).trial(0), first, holder=Holder(first.state_dict()))
    checkpoint.restore(model=(model := plain()), holder=(holder := Holder({})))
    model[0].weight.data += 1
    assert torch.equal(holder.state["0.weight"], first[0].weight)


@pytest.mark.parametrize("how", [restore, resume])
def test_an_average_that_loads_into_the_model_does_not_outlast_the_models_own(tmp_path, how):
    class Average(nn.Linear):
        def __init__(self, model):
            super().__init__(1, 1)
            self.clear = lambda: model[0].weight.data.zero_()

        def load_state_dict(self, state):
            self.clear()

    first, model = plain(), plain()
    checkpoint = save(experiment_at(tmp_path).trial(0), first, average=Average(first))
    how(checkpoint, model=model, average=Average(model))
    assert_equal(model, first)


def test_many_shared_files_need_few_open_ones(tmp_path):
    def layers():
        return nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(30)))

    checkpoint = save(experiment_at(tmp_path).trial(0), first := layers(), frozen=True)
    assert len(os.listdir(checkpoint.path.with_suffix(".shared"))) == 30
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 20, limits[1]))
    try:
        checkpoint.restore(model=(model := layers()))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert_equal(model, first)


@pytest.mark.parametrize("frozen", [False, True])
def test_damage_or_a_wrong_name_leaves_the_model_unchanged(tmp_path, frozen):
    checkpoint, model = save(experiment_at(tmp_path).trial(0), plain(), frozen), built(plain)
    with pytest.raises(RestoreError, match="There is no other"):
        checkpoint.restore(model=model, other=nn.Linear(1, 1))
    flip_last_byte(max(tmp_path.rglob("*.safetensors")) if frozen else checkpoint.path)
    with pytest.raises(CorruptStateError):
        checkpoint.restore(model=model)
    assert_equal(model, built(plain))


def test_damage_between_a_runs_entry_and_its_loop_leaves_the_model_unchanged(tmp_path):
    checkpoint, model = save(experiment_at(tmp_path).trial(0), plain(), True), built(plain)
    file = max(tmp_path.rglob("*.safetensors"))
    os.utime(file, (0, 0))  # the clock's ticks are coarse

    def train():
        with checkpoint.trial.run() as run:
            run.track(model=model)
            flip_last_byte(file)
            list(run.steps(1))

    with pytest.raises(CorruptStateError, match=r"sound a moment ago\.$"):
        train()
    assert_equal(model, built(plain))


def test_a_checkpoint_that_is_deleted_after_a_runs_entry_still_resumes(tmp_path):
    checkpoint, model = save(experiment_at(tmp_path).trial(0), first := plain(), True), plain()
    with checkpoint.trial.run() as run:
        run.track(model=model)
        checkpoint.path.unlink()
        shutil.rmtree(checkpoint.path.with_suffix(".shared"))
        assert list(run.steps(1)) == []
    assert_equal(model, first)
