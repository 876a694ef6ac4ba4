"""An epoch's batches, which a resume can enter in the middle.

The loader collates one batch ahead, with the random numbers of that moment. So a resume goes over
the epoch's start again, with the state that each fetch that matters had the first time.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import xxhash
from accelerate import skip_first_batches
from torch.utils.data import IterableDataset

from trialstore._adapters import data
from trialstore._adapters.hooks import warn

# The last fetch collated the next batch. The one before it collated the last, which is checked.
_KEPT = 2


def _checksum(batch: Any) -> int:
    if isinstance(batch, torch.Tensor) and batch.layout is torch.strided:
        content = batch.detach().cpu().contiguous().flatten().view(torch.uint8)
        return xxhash.xxh3_64_intdigest(content.numpy().tobytes())
    parts = batch.values() if isinstance(batch, Mapping) else batch
    if not isinstance(batch, Mapping | list | tuple):
        return 0
    return xxhash.xxh3_64_intdigest(repr([_checksum(part) for part in parts]).encode())


class Batches:
    """Stands in for `loader` for one epoch. `saved` is a `state` from within that epoch.

    `may_end_within` says whether a step may end within that many updates.
    """

    def __init__(
        self,
        loader: Any,
        sources: data.Sources,
        saved: Mapping[str, Any] | None,
        may_end_within: Callable[[int], bool],
    ) -> None:
        self._may_end_within = may_end_within
        self.taken: int = saved["taken"] if saved else 0
        self._loader = loader
        self._sources = sources
        self._moments: dict[int, Any] = dict(saved["moments"]) if saved else {}  # by fetch
        self._expected: int | None = saved["checksum"] if saved else None
        self._last: Any = None
        self._skipped = 0
        # Workers and streams have a state of their own, which only running them brings back.
        is_stream = isinstance(loader.dataset, IterableDataset)
        if self.taken > _KEPT + 1 and not loader.num_workers and not is_stream:
            self._skipped = self.taken - _KEPT - 1
            self._loader = skip_first_batches(loader, self._skipped)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def _now(self) -> tuple[Any, Any]:
        return data.global_rngs(), self._sources.state()

    def _go_to(self, moment: tuple[Any, Any] | None) -> None:
        if moment is not None:
            data.set_global_rngs(moment[0])
            self._sources.restore(moment[1])

    def __iter__(self) -> Iterator[Any]:
        batches = self._replay() if self.taken else None
        while True:
            moment = self._now() if not self.taken or self._may_end_within(_KEPT) else None
            batches = batches or iter(self._loader)
            try:
                self._last = next(batches)
            except StopIteration:
                return
            self._moments[self.taken] = moment
            if self.taken > _KEPT:
                self._moments.pop(self.taken - _KEPT, None)
            self.taken += 1
            yield self._last

    def _replay(self) -> Iterator[Any]:
        now = self._now()
        self._go_to(self._moments.get(0))
        batches: Iterator[Any] = iter(self._loader)
        for fetch in range(self._skipped, self.taken):
            self._go_to(self._moments.get(fetch) if fetch else None)
            self._last = next(batches, None)
        self._go_to(now)
        if self._expected not in (None, _checksum(self._last)):
            warn(
                f"The train_dataset gave another batch {self.taken} of this epoch than before the "
                "pause, so this resume is not exact. Give its sampler or its shuffling a "
                "generator of its own, or evaluate by epochs."
            )
        return batches

    def state(self) -> dict[str, Any]:
        moments = dict(self._moments)
        return {"taken": self.taken, "moments": moments, "checksum": _checksum(self._last)}
