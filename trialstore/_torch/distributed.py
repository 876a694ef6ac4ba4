"""Keep the ranks of a torch.distributed job in step. Alone, every call is trivial."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from trialstore._errors import RemoteError

T = TypeVar("T")

_groups: dict[str, Any] = {}


class Ranks:
    def __init__(self, together: bool) -> None:
        self.rank, self.size, self._group = 0, 1, None
        if together and dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
            self.rank, self.size = dist.get_rank(), dist.get_world_size()
            # A group of our own, on the CPU, so that our messages never pair with the model's.
            if _groups.get("world") is not dist.group.WORLD:
                _groups.update(world=dist.group.WORLD, ours=dist.new_group(backend="gloo"))
            self._group = _groups["ours"]

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self._group)
        return values

    def lead(self, action: Callable[[], T]) -> T:
        """Run `action` on rank 0. Every rank gets its result, or its error."""
        if self.rank:
            result: T
            result, failure = self.gather((None, None))[0]  # type: ignore[assignment]
            if failure is not None:
                failure.reraise()
            return result
        try:
            result = action()
        except Exception as error:
            if self.size > 1:
                self.gather((None, RemoteError(error)))
            raise
        self.gather((result, None))
        return result
