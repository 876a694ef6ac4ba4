"""Draw a loop's items, and on a resume draw again those that it has already trained on.

They are drawn again before the restore, when the RNGs are as they were at the loop's first start.
A draw that took random numbers later on, such as a reshuffle, gets the RNGs that it had then.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from trialstore._frames import variables
from trialstore._torch import rng
from trialstore._torch.forks.rebasing import is_time
from trialstore._torch.graph import fingerprints
from trialstore._torch.graph.fingerprints import Fingerprint
from trialstore._torch.graph.kinds import is_handles_module

END: Any = object()  # in place of an item, when there are no more
_RANDOM_DRAWS_KEPT = 16


class Items:
    """The items of one loop.

    Attributes:
        iterator: What they are drawn from.
    """

    def __init__(self, iterable: Iterable[Any]) -> None:
        self.iterator = iter(iterable)
        self._is_range = isinstance(iterable, range)
        self._may_be_random = not isinstance(iterable, range | list | tuple | itertools.count)
        self._count = 0
        self._last = Fingerprint()
        self._random_draws: deque[tuple[int, Any]] = deque(maxlen=_RANDOM_DRAWS_KEPT)

    def draw(self) -> Any:
        """The next item, or END."""
        before = rng.capture_host() if self._may_be_random else {}
        item = next(self.iterator, END)
        if item is END:
            return END
        if used := before and rng.used_since(before):
            self._random_draws.append((self._count, used))
        self._count += 1
        if not self._is_range:
            self._last = self._fingerprint(item)
        return item

    def _fingerprint(self, item: Any) -> Fingerprint:
        """A generator's own numbers count too, since they may follow from what was trained."""
        frame = getattr(self.iterator, "gi_frame", None)
        if frame is None or is_handles_module(variables.module_of(frame)):
            return fingerprints.of_item(item)
        numbers = [
            np.array([value], np.float64)
            for name, value in variables.Variables(frame).read().items()
            if type(value) in (int, float) and abs(value) < 1e300 and not is_time(name, value)
        ]
        return fingerprints.of_item([item, numbers])

    def saved(self) -> dict[str, Any]:
        """What a checkpoint needs, for `skip`."""
        if self._is_range:
            return {}
        return {"last": tuple(self._last), "random_draws": dict(self._random_draws)}

    def skip(self, count: int, saved: Mapping[str, Any]) -> bool | None:
        """Draw `count` items again.

        Returns:
            Whether the last of them is the one that was trained on, or None if there are fewer.
        """
        random_draws = saved.get("random_draws", {})
        self._random_draws.extend(random_draws.items())
        item = END
        for index in range(count):
            rng.restore_host(random_draws.get(index, {}))
            item = next(self.iterator, END)
            if item is END:
                return None
        self._count = count
        if "last" not in saved:
            return True
        self._last = self._fingerprint(item)
        return Fingerprint(*saved["last"]).matches(self._last)
