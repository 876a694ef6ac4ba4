import math

import pytest

from trialstore._store.ranking import Standing, finalist
from trialstore._store.record import Status


@pytest.mark.parametrize(
    ("trials", "expected"),
    [
        ([("paused", 1, 0), ("paused", 3, 5), ("interrupted", 3, 4)], "2"),
        ([("paused", 1, 7), ("paused", 9, math.nan), ("failed", 9, 0), ("paused", 9, None)], "0"),
        ([("paused", 1, 2), ("paused", 1, 2)], "0"),
        ([("paused", 3, 0), ("complete", 1, 9)], None),
        ([("interrupted", 0, None), ("running", 3, 1)], None),
    ],
)
def test_the_finalist_is_the_best_of_those_that_came_furthest(trials, expected):
    standings = [Standing(str(n), Status(s), *rest) for n, (s, *rest) in enumerate(trials)]
    assert finalist(standings, 1) == expected
