"""Whatever a loop changes comes back: a pause after every step changes no function's result."""

import collections
import copy
import dataclasses
import enum
import functools
import heapq
import io
import itertools
import queue
import random
from array import array
from types import MappingProxyType, SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.optim import swa_utils
from torch.utils.data import DataLoader, Dataset, TensorDataset
from torchdata.stateful_dataloader import StatefulDataLoader

from tests.helpers.looping import X, Y, assert_pauses_change_nothing, one_epoch, score
from trialstore import loop

CASES = []
Transition = collections.namedtuple("Transition", "state reward")


def case(function):
    CASES.append(function)
    return function


def built(lr=0.05):
    model = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Linear(8, 1))
    return model, torch.optim.Adam(model.parameters(), lr)


class Stage(enum.Enum):
    WARM = 1
    MAIN = 2


@dataclasses.dataclass(frozen=True, slots=True)
class Result:
    epoch: int
    loss: float


@case
def containers_of_every_kind(pause):
    recent, seen, counts = collections.deque(maxlen=2), {"a"}, collections.Counter()
    groups, order = collections.defaultdict(list), collections.OrderedDict(a=1, b=2, c=3)
    heap, raw, numbers, sizes = [], bytearray(2), array("i"), list(range(100))
    for step in loop(range(4)):
        pause()
        recent.append(step)
        seen.add(str(step))
        counts[step % 2] += 1
        groups[Stage.MAIN if step else Stage.WARM].append(Result(step, random.random()))
        order.move_to_end(next(iter(order)))
        heapq.heappush(heap, (random.random(), f"step {step}"))
        raw[0] += 1
        numbers.append(step)
        random.shuffle(sizes)
    return repr((recent, sorted(seen), counts, groups, order, heap, raw, numbers, sizes))


@case
def two_names_for_what_the_loop_made(pause):
    first = second = None
    for step in loop(range(3)):
        pause()
        if first is None:
            first = {"items": []}
            second = [first, first["items"]]
            first["cycle"] = second
        second[1].append(step)
    return first["items"], first["cycle"] is second


@case
def a_state_dict_that_was_not_copied_follows_the_model(pause):
    model, optimizer = built()
    for epoch in loop(range(3)):
        pause()
        one_epoch(model, optimizer)
        if epoch == 0:
            kept, row = model.state_dict(), model[0].weight.detach().numpy()[1]
    return kept["0.weight"], row.copy()


@case
def a_few_writes_to_a_large_array(pause):
    buffer, tensor = np.zeros(3_000_000), torch.zeros(100_000)
    for step in loop(range(3)):
        pause()
        buffer[1_234_567 + step] = step + 1
        tensor.data[54_321 + step] = step + 1
    return buffer.sum(), tensor.sum()


@case
def an_average_that_is_written_through_data(pause):
    model, optimizer = built()
    average = copy.deepcopy(model).requires_grad_(False)
    for _ in loop(range(3)):
        pause()
        one_epoch(model, optimizer)
        for mean, parameter in zip(average.parameters(), model.parameters(), strict=True):
            mean.data.lerp_(parameter.data, 0.5)
    return score(average)


@case
def a_replay_memory(pause):
    memory = collections.deque(maxlen=5)
    for _ in loop(range(4)):
        pause()
        memory.extend(Transition(torch.randn(2), np.float32(random.random())) for _ in range(2))
    return [(each.state, each.reward) for each in memory]


@case
def gradients_that_pile_up_over_steps(pause):
    model, optimizer = built()
    for step in loop(range(7)):
        pause()
        (model(X[step::7]) - Y[step::7]).square().mean().backward()
        if step % 3 == 2:
            optimizer.step()
            optimizer.zero_grad()
    return score(model), model[0].weight.grad


@case
def gradients_that_are_cleared_only_at_times(pause):
    model, optimizer = built()
    for step in loop(range(4)):
        pause()
        if step == 3:
            optimizer.zero_grad()
        for rows in slice(8), slice(8, 16):
            (model(X[rows]) - Y[rows]).square().mean().backward()
            optimizer.step()
    return score(model)


@case
def gradients_that_a_later_phase_steps_with(pause):
    def phase(parameters):
        optimizer = torch.optim.SGD(parameters, 0.01)
        for _ in loop(range(2)):
            pause()
            (model(X) - Y).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    model, _ = built()
    phase(model[2].parameters())
    phase(model.parameters())
    return score(model)


@case
def a_lone_parameter_and_a_sum_with_a_graph(pause):
    weight = torch.zeros(6, requires_grad=True)
    optimizer, total = torch.optim.SGD([weight], 0.1, momentum=0.9), 0
    for _ in loop(range(3)):
        pause()
        loss = (X @ weight - Y[:, 0]).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total += loss
    return total.item(), total.requires_grad


@case
def an_optimizer_and_a_scheduler_that_the_loop_makes(pause):
    model, optimizer = built()
    scheduler = None
    for epoch in loop(range(5)):
        pause()
        if epoch == 1:
            optimizer = torch.optim.SGD(model.parameters(), 0.02, momentum=0.9)
            scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        one_epoch(model, optimizer)
        if scheduler is not None:
            scheduler.optimizer = optimizer
            scheduler.last_epoch += 1
            optimizer.param_groups[0]["lr"] /= scheduler.last_epoch
    return score(model)


@case
def a_schedule_that_the_loop_makes_of_a_lambda(pause):
    model, optimizer = built()
    decay = 0.5
    scheduler = None
    for epoch in loop(range(5)):
        pause()
        if epoch == 1:
            scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: decay**done)
        one_epoch(model, optimizer)
        if scheduler:
            scheduler.step()
    return score(model)


@case
def the_order_of_sets_of_numbers(pause):
    labelled = set()
    pool = set(range(0, 900, 7))
    pairs = set()
    orders = []
    for epoch in loop(range(5)):
        pause()
        picked = random.sample(list(pool), 15)
        pool -= set(picked)
        labelled.update(picked, [pool.pop()])
        pairs = pairs | {(index, epoch) for index in picked}
        orders.append([list(labelled), list(pairs)])
    return orders


@case
def a_target_that_comes_to_share_the_models_memory(pause):
    model, optimizer = built()
    target = copy.deepcopy(model)
    for epoch in loop(range(4)):
        pause()
        one_epoch(model, optimizer)
        if epoch == 1:
            for own, other in zip(target.parameters(), model.parameters(), strict=True):
                own.data = other.data
    return score(target)


@case
def weights_that_stop_sharing_their_memory(pause):
    model, _ = built()
    first = model.state_dict()
    for _ in loop(range(3)):
        pause()
        for parameter in model.parameters():
            parameter.data = parameter.data / 2
    return first, model.state_dict()


@case
def an_average_that_the_loop_starts(pause):
    model, optimizer = built()
    average = None
    for epoch in loop(range(4)):
        pause()
        one_epoch(model, optimizer)
        if epoch == 1:
            update = swa_utils.get_ema_multi_avg_fn(0.5)
            average = swa_utils.AveragedModel(model, multi_avg_fn=update)
        if average:
            average.update_parameters(model)
    return score(average)


@case
def seeds_that_are_spawned(pause):
    generator = np.random.default_rng(0)
    seeds = np.random.SeedSequence(1)
    heir = np.random.default_rng(2)
    draws = []
    for _ in loop(range(3)):
        pause()
        draws.append(generator.spawn(1)[0].random())
        draws.append(np.random.default_rng(seeds.spawn(1)[0]).random())
        heir = heir.spawn(2)[1]
        draws.append(heir.random())
    return draws


@case
def functions_that_share_a_closure(pause):
    def counter(step):
        total = 0

        def add(*, times=2):
            nonlocal total
            total += times * step

        return add, lambda: total

    counters = []
    tallies = collections.defaultdict(lambda: collections.defaultdict(lambda: 0.5))
    for epoch in loop(range(4)):
        pause()
        counters.append(counter(epoch))
        tallies[epoch % 2][epoch] += 1
        for add, _ in counters:
            add()
    return [read() for _, read in counters], [dict(each) for each in tallies.values()]


@case
def a_method_that_a_subclass_hides_and_a_view_of_a_dict(pause):
    class Plain:
        def rate(self):
            return 1

    class Doubled(Plain):
        def rate(self):
            return 2

    schedule = Doubled()
    rates = {}
    for epoch in loop(range(3)):
        pause()
        if epoch == 0:
            rate = super(Doubled, schedule).rate
            view = MappingProxyType(rates)
        rates[epoch] = rate()
    return dict(view)


@case
def copies_of_a_recurrent_model_and_of_its_optimizers_state(pause):
    model = nn.LSTM(6, 2)
    optimizer, copies = torch.optim.Adam(model.parameters()), []
    for _ in loop(range(3)):
        pause()
        optimizer.zero_grad()
        model(X)[0].sum().backward()
        optimizer.step()
        copies.append((copy.deepcopy(model), copy.deepcopy(optimizer.state_dict())))
    return [(each(X)[0].detach(), state["state"]) for each, state in copies]


@case
def models_that_trade_places(pause):
    (one, first), (other, second) = built(), built(0.01)
    for _ in loop(range(3)):
        pause()
        one_epoch(one, first)
        one, first, other, second = other, second, one, first
    return score(one), score(other)


class Curriculum(Dataset):
    def __init__(self):
        self.reach, self.rng = 4, np.random.default_rng(0)

    def __len__(self):
        return self.reach

    def __getitem__(self, index):
        return index + self.rng.normal()


@case
def a_data_sets_attributes(pause):
    loader = DataLoader(Curriculum(), 2, shuffle=True, generator=torch.Generator().manual_seed(0))
    sums = []
    for epoch in loop(range(4)):
        pause()
        sums.append([batch.sum().item() for batch in loader])
        if epoch == 1:
            loader.dataset.reach = 6
    return sums


@case
def a_closures_counter(pause):
    def counter():
        count = 0

        def advance():
            nonlocal count
            count += 1
            return count

        return advance

    advance = counter()
    scale = functools.partial(pow, 2)
    for _ in loop(range(3)):
        pause()
        scale = functools.partial(pow, advance())
    return advance(), scale(2)


@case
def counters_and_iterators_over_lists(pause):
    numbers, rates = itertools.count(5, 2), iter([0.1, 0.2, 0.3, 0.4])
    for _ in loop(range(3)):
        pause()
        last = next(numbers), next(rates)
    return last, next(rates)


@case
def data_frames(pause):
    log, history = pd.DataFrame(columns=["epoch", "loss", "note"]), pd.DataFrame()
    data = pd.DataFrame({"text": list("abcd"), "guess": 0.0, "kind": pd.Categorical(list("xyxy"))})
    for epoch in loop(range(3)):
        pause()
        log.loc[len(log)] = [epoch, random.random(), f"note {epoch}"]
        history = pd.concat([history, data.iloc[epoch : epoch + 1]])
        data.loc[epoch, "guess"] = epoch + 0.5
    return [(each.to_dict(), str(each.dtypes)) for each in (log, history, data)]


@case
def generators_that_the_loop_makes(pause):
    for step in loop(range(4)):
        pause()
        if step == 1:
            made = np.random.default_rng(1), random.Random(2), torch.Generator().manual_seed(3)
        if step:
            drawn = made[0].normal(), made[1].random(), torch.rand(1, generator=made[2])
    return drawn


@case
def a_shuffled_loader_as_the_iterable(pause):
    total = 0.0
    for step, (x, _) in loop(enumerate(DataLoader(TensorDataset(X, Y), 24, shuffle=True))):
        pause()
        total += step * x.sum().item() + torch.rand(()).item()
    return total


def _epochs(loader, count):
    for _ in range(count):
        yield from loader


@case
def a_loader_that_is_shuffled_again_within_the_iterable(pause):
    total = 0.0
    for x, _ in loop(_epochs(DataLoader(TensorDataset(X, Y), 48, shuffle=True), 3)):
        pause()
        total = total / 2 + x[0, 0].item() + torch.rand(()).item()
    return total


def _forever(loader):
    while True:
        yield from loader


@case
def a_stateful_loader_that_is_not_tracked(pause):
    batches, seen = _forever(StatefulDataLoader(range(6), 2, shuffle=True)), []
    for _ in loop(range(5)):
        pause()
        seen.append(next(batches))
    return seen


@case
def a_stateful_loaders_iterator_that_the_loop_makes(pause):
    loader, batches, seen = StatefulDataLoader(range(8), 2, shuffle=True), None, []
    for _ in loop(range(3)):
        pause()
        if batches is None:
            batches = iter(loader)
        seen.append(next(batches))
    return seen


@case
def folds_that_each_stop_early(pause):
    def fit(limit):
        model, optimizer = built()
        best = float("inf")
        for epoch in loop(range(9)):
            best = min(best, one_epoch(model, optimizer))
            if epoch == limit:
                return best
            pause()
        return best

    predictions = np.empty(3)
    for fold in range(3):
        predictions[fold] = fit(fold + 1) + random.random()
    return predictions


@case
def a_loop_without_items_between_two_others(pause):
    log = []
    for count in 2, 0, 2:
        for step in loop(range(count)):
            pause()
            log.append((count, step, random.random()))
    return log


@case
def a_list_that_grows_as_the_loop_goes_through_it(pause):
    class Longer(SimpleNamespace):
        def __len__(self):
            return 1

        def __iter__(self):
            return iter(range(3))

    total = 0
    for step in loop(Longer()):
        pause()
        total += step + 1
    return total


@case
def a_generator_around_the_loop_with_a_count_of_its_own(pause):
    def numbered(items):
        number = 0
        for item in loop(items):
            number += 10
            yield number, item

    pairs = []
    for pair in numbered("abc"):
        pause()
        pairs.append(pair)
    return pairs


@case
def a_variable_that_only_a_handler_reads(pause):
    best = -1
    try:
        for step in loop(range(4)):
            pause()
            if step == 0:
                best = 7
            if step == 3:
                raise KeyError
    except KeyError:
        return best


@case
def gradients_that_are_zeroed_every_third_step(pause):
    model, optimizer = built()
    for step in loop(range(5)):
        pause()
        nn.functional.mse_loss(model(X), Y).backward()
        optimizer.step()
        if step % 3 == 2:
            optimizer.zero_grad()
    return model.state_dict()


@case
def a_head_that_rests_on_gradients_zeroed_in_place(pause):
    heads = nn.ModuleList([nn.Linear(6, 1), nn.Linear(6, 1)])
    optimizer = torch.optim.Adam(heads.parameters(), 0.05)
    for step in loop(range(4)):
        optimizer.zero_grad(set_to_none=False)
        nn.functional.mse_loss(heads[step % 2](X), Y).backward()
        optimizer.step()
        pause()
    return heads.state_dict()


@case
def spent_gradients_that_the_next_step_reads(pause):
    model, optimizer = built()
    norms = []
    for step in loop(range(4)):
        pause()
        if step:
            norms.append(model[0].weight.grad.norm().item())
        one_epoch(model, optimizer)
    return norms


@case
def attributes_of_an_optimizer_and_of_a_parameter(pause):
    model, optimizer = built()
    optimizer.updates = 0
    weight = model[0].weight
    weight.average = weight.detach().clone()
    for _ in loop(range(3)):
        pause()
        one_epoch(model, optimizer)
        optimizer.updates += 1
        weight.average.lerp_(weight.detach(), 0.5)
    return optimizer.updates, weight.average


@case
def files_in_memory_and_a_queue(pause):
    log = io.StringIO()
    best = None
    ranking = queue.PriorityQueue()
    for step in loop(range(3)):
        pause()
        print(step, file=log)
        ranking.put(-step)
        if step == 1:
            best = io.BytesIO(b"weights")
    return log.getvalue(), best.getvalue(), ranking.qsize(), ranking.get()


@case
def a_layer_that_holds_one_of_torchs_functions(pause):
    copies = []
    for _ in loop(range(2)):
        pause()
        copies.append(nn.TransformerEncoderLayer(6, 1, 4).eval())
    return [layer(X[:2]).detach() for layer in copies]


@pytest.mark.filterwarnings("ignore:.*set_vital.*", "ignore::FutureWarning")
@pytest.mark.parametrize("function", CASES, ids=lambda function: function.__name__)
def test_a_pause_changes_nothing(function):
    assert_pauses_change_nothing(function)
