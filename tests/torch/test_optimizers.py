"""What an optimizer saved comes back: its dtypes, its parameters, and what others hold of it."""

from collections import deque

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.optim import lr_scheduler as lrs

from tests.helpers.resuming import assert_resumes_exactly, descend, new_trials, small_model, train
from trialstore import RestoreError, TrialStoreWarning

TORCHS = [
    kind
    for kind in vars(torch.optim).values()
    if isinstance(kind, type) and issubclass(kind, torch.optim.Optimizer)
    if kind.__name__ not in ("Optimizer", "SparseAdam")
]


class WideMomentum(torch.optim.Optimizer):
    """Keeps state of other types than its parameter's, all of which torch's own load changes."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                if not (state := self.state[p]):
                    state.update(wide=p.float().clone(), last=deque(maxlen=2), rule="mean")
                    state.update(count=torch.tensor(2**24 + 1), mask=p > -1)
                state["last"].append(p.grad.float().clone())
                speed = getattr(torch.stack(list(state["last"])), state["rule"])(0)
                p.copy_(state["wide"].sub_(speed.where(state["mask"], 0), alpha=group["lr"]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
@pytest.mark.parametrize("kind", [*TORCHS, WideMomentum])
def test_every_optimizer_resumes_exactly_in_any_dtype(kind, dtype):
    def script(run):
        model = small_model(dtype)
        optimizer = kind([p for p in model.parameters() if p.dim() == 2], lr=0.01)
        run.track(model=model, optimizer=optimizer)
        return lambda step: descend(model, optimizer)

    assert_resumes_exactly(script, [3])


def test_sparse_state_resumes_exactly():
    def script(run):
        model = nn.ModuleList([nn.Embedding(9, 2, sparse=True) for _ in range(2)])
        adam = torch.optim.SparseAdam(model[0].parameters())
        sgd = torch.optim.SGD(model[1].parameters(), 0.1, momentum=0.9)
        run.track(model=model, adam=adam, sgd=sgd)

        def one_step(step):
            model.zero_grad()
            (loss := sum(each(torch.randint(9, (3,))).square().sum() for each in model)).backward()
            adam.step(), sgd.step()
            return loss

        return one_step

    assert_resumes_exactly(script, [3])


def _adam(run, dtype=torch.float32, **settings):
    model = small_model(dtype)
    optimizer = torch.optim.Adam(model.parameters(), **settings)
    run.track(model=model, optimizer=optimizer)
    return lambda step: descend(model, optimizer)


def test_a_model_of_another_dtype_warns_unless_it_is_a_fork_and_takes_its_moments_along():
    trial = train(new_trials()(0), _adam, [3])
    fork = train(trial.fork("wide"), _adam, dtype=torch.float64)
    assert fork.load()["optimizer"]["state"][0]["exp_avg"].dtype is torch.float64
    with pytest.warns(TrialStoreWarning, match=r"model did not come back.*0.weight was torch.f"):
        assert train(trial, _adam, dtype=torch.float64).step == 6


def test_the_flags_that_choose_kernels_are_this_machines():
    trial = train(new_trials()(0), _adam, [3], fused=True)
    assert not train(trial, _adam).load()["optimizer"]["param_groups"][0]["fused"]


def test_a_scaler_that_was_disabled_resumes_enabled():
    def script(run, enabled):
        run.track(scaler=(scaler := torch.amp.GradScaler("cpu", 8.0, enabled=enabled)))
        return lambda step: scaler.get_scale()

    trial = new_trials()(0)
    for enabled in (False, True, False):
        train(trial, script, [2, 4], enabled=enabled)
    assert list(trial.history.values()) == [1, 1, 8, 8, 1, 1]


@pytest.mark.parametrize("groups", ["one", "one each"])
def test_layers_built_in_another_order_keep_their_own_moments(groups):
    def script(run):
        layers = {"left": nn.Linear(4, 4), "right": nn.Linear(4, 4)}
        model = nn.ModuleDict(sorted(layers.items(), reverse=run.step == 3))
        each = [{"params": layer.parameters()} for layer in model.values()]
        optimizer = torch.optim.Adam(model.parameters() if groups == "one" else each, 0.05)
        run.track(model=model, optimizer=optimizer)
        return lambda step: descend(nn.Sequential(model.left, model.right), optimizer)

    assert_resumes_exactly(script)


def test_groups_with_settings_of_their_own_in_another_order_are_refused():
    def script(run):
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        groups = [{"params": layer.parameters(), "lr": 0.1**i} for i, layer in enumerate(model)]
        run.track(model=model, adam=torch.optim.Adam(groups[:: -1 if run.resumed else 1]))
        return float

    with pytest.raises(RestoreError, match=r"adam.*model.0.weight.*another group's settings"):
        assert_resumes_exactly(script)


def test_a_tensor_rate_a_group_and_state_that_the_user_holds_stay_live():
    def script(run):
        model, rate = small_model(), torch.tensor(0.1)
        groups = [{"params": model[i].parameters()} for i in (0, 2)]
        optimizer = torch.optim.Adagrad(groups, rate)
        group, total = optimizer.param_groups[1], optimizer.state[model[0].bias]["sum"]
        run.track(model=model, optimizer=optimizer)

        def one_step(step):
            rate.mul_(0.5)
            group["weight_decay"] += 0.1
            return descend(model, optimizer) + total.sum()

        return one_step

    assert_resumes_exactly(script)


def test_a_tensor_in_run_state_stays_the_one_that_its_optimizer_trains():
    def script(run):
        run.state["alpha"] = alpha = torch.zeros(1, requires_grad=True)
        run.track(optimizer=(optimizer := torch.optim.Adam([alpha], 0.1)))

        def one_step(step):
            (alpha - 1).square().sum().backward()
            optimizer.step(), optimizer.zero_grad()
            return alpha

        return one_step

    assert_resumes_exactly(script)


def test_a_group_that_was_added_in_the_loop_comes_back():
    def script(run):
        model = small_model()
        model[0].requires_grad_(False)
        optimizer = torch.optim.Adam(model[2].parameters(), 0.05)
        run.track(model=model, optimizer=optimizer)

        def one_step(step):
            if step == 2:
                model[0].requires_grad_(True)
                optimizer.add_param_group({"params": model[0].parameters(), "lr": 0.01})
            return descend(model, optimizer)

        return one_step

    assert_resumes_exactly(script)


def test_a_pruned_layer_resumes_in_the_way_that_the_error_shows():
    def script(run, rebuilds=True):
        model = small_model()
        if rebuilds and run.step >= 2:  # before the optimizer, which reorders its parameters
            prune.identity(model[0], "weight")
        optimizer = torch.optim.Adam(model.parameters(), 0.05)
        run.track(model=model, optimizer=optimizer)

        def one_step(step):
            if step == 2:
                prune.l1_unstructured(model[0], "weight", 0.5)
            return descend(model, optimizer)

        return one_step

    trial = train(new_trials()(0), script, [3])
    with pytest.raises(RestoreError, match=r"(?s)model.*weight_orig.*if run.step >= "):
        train(trial, script, rebuilds=False)
    assert_resumes_exactly(script)


class Delegating(torch.optim.Optimizer):
    """Shaped like SAM: an inner optimizer, which state_dict() omits, has the moments."""

    def __init__(self, parameters, lr):
        self.inner = torch.optim.Adam(parameters, lr)
        super().__init__(self.inner.param_groups, self.inner.defaults)

    def step(self):
        self.inner.step()


class Lookahead(Delegating):
    """The reverse: state_dict() is the inner one's, and omits the slow weights and the count."""

    count = 0

    @torch.no_grad()
    def step(self):
        self.inner.step()
        self.count += 1
        for p in self.param_groups[0]["params"]:
            slow = self.state[p].setdefault("slow", p.clone())
            if self.count % 2 == 0:
                p.copy_(slow.lerp_(p, 0.5))

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)


@pytest.mark.parametrize("kind", [Delegating, Lookahead])
def test_an_optimizer_around_another_resumes_exactly(kind):
    def script(run):
        optimizer = kind((model := small_model()).parameters(), lr=0.05)
        scheduler = lrs.ExponentialLR(optimizer, 0.5)
        run.track(model=model, optimizer=optimizer, scheduler=scheduler)
        return lambda step: (descend(model, optimizer), scheduler.step())[0]

    assert_resumes_exactly(script)
