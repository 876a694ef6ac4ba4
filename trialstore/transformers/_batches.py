"""An epoch's batches, which a resume can enter in the middle.

The loader collates one batch ahead, with the random numbers of that moment. So a resume goes over
the epoch's start again, with the state that each fetch that matters had the first time.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import xxhash
from accelerate import skip_first_batches
from torch.utils.data import IterableDataset
from transformers.trainer_utils import has_length

from trialstore._adapters import data
from trialstore._errors import warn

# The last fetch collated the next batch. The one before it collated the last, which is checked.
_KEPT = 2

Moment = tuple[Any, Any]  # the states of the global RNGs, and of the sources


def _checksum(batch: Any) -> int:
    if isinstance(batch, torch.Tensor) and batch.layout is torch.strided:
        content = batch.detach().cpu().contiguous().flatten().view(torch.uint8)
        return xxhash.xxh3_64_intdigest(content.numpy().tobytes())
    if not isinstance(batch, Mapping | list | tuple):
        return 0
    parts = batch.values() if isinstance(batch, Mapping) else batch
    return xxhash.xxh3_64_intdigest(repr([_checksum(part) for part in parts]).encode())


class Batches:
    """An iterator over one epoch's batches. Make it as the epoch begins.

    Args:
        saved: A `state` from within this epoch, to go on from.
        may_end_within: Says whether a step may end within that many updates.
    """

    def __init__(
        self,
        loader: Any,
        epoch: int,
        sources: data.Sources,
        saved: Mapping[str, Any] | None,
        may_end_within: Callable[[int], bool],
    ) -> None:
        self.epoch = epoch
        self.taken: int = saved["taken"] if saved else 0
        self._loader = loader
        self._length = len(loader) if has_length(loader) else math.inf
        self._sources = sources
        self._may_end_within = may_end_within
        self._began = self._now()
        self._moments: dict[int, Moment | None] = dict(saved["moments"]) if saved else {}
        self._expected: int | None = saved["checksum"] if saved else None
        self._iterator: Iterator[Any] | None = None
        self._last: Any = None

    @property
    def is_exhausted(self) -> bool:
        return self.taken >= self._length

    def _now(self) -> Moment:
        return data.global_rngs(), self._sources.state()

    def _go_to(self, moment: Moment | None) -> None:
        if moment is not None:
            data.set_global_rngs(moment[0])
            self._sources.restore(moment[1])

    def open(self, trainers_iterator: Iterator[Any]) -> None:
        """Before each fetch. In an epoch that is resumed, the trainer's iterator is not exact."""
        if self._iterator is not None:
            return
        if self.taken:
            self._iterator = self._replay()
            return
        self._iterator = trainers_iterator
        # Accelerate's loaders start at the first fetch. Torch's have drawn their seed by now.
        self._moments[0] = self._now() if inspect.isgenerator(trainers_iterator) else self._began

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        assert self._iterator is not None
        if self.is_exhausted:
            raise StopIteration
        moment = self._now() if self.taken and self._may_end_within(_KEPT) else None
        self._last = next(self._iterator)
        self._moments.setdefault(self.taken, moment)
        if self.taken > _KEPT:
            self._moments.pop(self.taken - _KEPT, None)
        self.taken += 1
        return self._last

    def _replay(self) -> Iterator[Any]:
        """An iterator that has given the batches that were taken."""
        loader = self._loader
        self._go_to(self._moments.get(0))
        if hasattr(loader, "set_epoch"):
            loader.set_epoch(self.epoch)
        skipped = max(0, self.taken - _KEPT - 1)
        # Workers and streams have a state of their own, which only running them brings back.
        if loader.num_workers or isinstance(loader.dataset, IterableDataset):
            skipped = 0
        if skipped:
            loader = skip_first_batches(loader, skipped)
            if hasattr(loader, "set_epoch"):
                loader.set_epoch(self.epoch)
        iterator: Iterator[Any] = iter(loader)
        for fetch in range(skipped, self.taken):
            if fetch:
                self._go_to(self._moments.get(fetch))
            self._last = next(iterator, None)
        self._go_to(self._began)
        if self._expected not in (None, _checksum(self._last)):
            warn(
                f"The train_dataset gave another batch {self.taken} of this epoch than before the "
                "pause, so this resume is not exact. Give its sampler or its shuffling a "
                "generator of its own, or evaluate by epochs."
            )
        return iterator

    def state(self) -> dict[str, Any]:
        moments = dict(self._moments)
        return {"taken": self.taken, "moments": moments, "checksum": _checksum(self._last)}
