"""A set that is rebuilt from its layout goes on as the original does."""

import random

import pytest

from trialstore._frames import sets


def change(container, chance, most):
    numbers = [chance.randrange(-most, 20 * most) for _ in range(chance.randrange(most))]
    some = chance.sample(list(container), chance.randrange(len(container) + 1))
    match chance.randrange(7):
        case 0:
            container.update(numbers)
        case 1:
            container |= set(numbers)
        case 2:
            container |= set(some)
        case 3:
            container -= set(some)
        case 4:
            container.update((number, number / 2) for number in numbers)
        case 5:
            for item in some:
                container.remove(item)
        case 6:
            for _ in some:
                container.pop()


@pytest.mark.parametrize("most", [3, 10, 100, 2000])
def test_a_rebuilt_set_keeps_the_originals_order_through_later_changes(most):
    for seed in range(3000 // most + 2):
        original = set()
        rebuilt = set()
        for turn in range(12):
            change(original, random.Random(f"{seed} {turn}"), most)
            change(rebuilt, random.Random(f"{seed} {turn}"), most)
            assert list(rebuilt) == list(original)
            items = sorted(original, key=repr)
            rebuilt = {"what", "it", "held"}
            sets.fill(rebuilt, items, sets.layout_of(original, items))
            assert sets.layout_of(rebuilt, items) == sets.layout_of(original, items)


def test_a_set_of_strings_has_no_layout_that_another_process_could_use():
    assert sets.layout_of({1, "a"}, [1, "a"]) is None
