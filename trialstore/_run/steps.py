"""``trialstore.loop`` and ``run.steps``: ``for`` loops whose items are a run's steps."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Sized
from types import FrameType
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from trialstore._errors import MisuseError
from trialstore._run import current

if TYPE_CHECKING:
    from trialstore._run.run import ActiveRun

T = TypeVar("T")


def loop(iterable: Iterable[T], *, ignore: Iterable[str] = ()) -> Steps[T]:
    """Make each item of a ``for`` loop one step of the trial that is running.

    After each step, trialstore saves all that the loop has changed and still needs: variables,
    models, optimizers and other objects. A resume restores that, and goes on from the next item.
    Outside a run, or inside a step of another loop, it is an ordinary loop.

    Args:
        iterable: The items, such as ``range(epochs)``. It need not have a length.
        ignore: Variables or dotted attributes, such as a cache, to neither save nor compare.

    Raises:
        LostStateError: As the loop runs, if something that it changes can't be saved or put back.
    """
    return Steps(iterable, ignore)


class Steps(Generic[T]):
    """What `loop` and `Run.steps` return. Its length is the number of steps that are left."""

    def __init__(
        self, iterable: Iterable[T], ignore: Iterable[str], run: ActiveRun | None = None
    ) -> None:
        if not (hasattr(iterable, "__iter__") or hasattr(iterable, "__getitem__")):
            raise MisuseError(
                f"trialstore.loop takes an iterable, such as range(n), and not a value of the type "
                f"{type(iterable).__name__}."
            )
        self._iterable = iterable
        self._ignore = _names(ignore)
        self._own_run = run
        self._run: ActiveRun | None = None  # the one in which it has started, until it has ended
        self._plain: Iterator[T] | None = None  # for `next`, while it is an ordinary loop
        self._left_at: int | None = None  # the step at which `break` or an error left it
        self._count: int | None = None
        self._is_used_up = False

    def _free_run(self) -> ActiveRun | None:
        """The run that it would start a loop in. None if it would be an ordinary loop."""
        run: ActiveRun | None = self._own_run or current.innermost()
        return None if run is None or run.is_in_loop else run

    def _length(self) -> int | None:
        try:
            return len(self._iterable) if isinstance(self._iterable, Sized) else None
        except (TypeError, NotImplementedError):  # as for a loader of a stream
            return None

    def __len__(self) -> int:
        length = self._length()
        if length is None:
            raise TypeError(f"The loop's {type(self._iterable).__name__} has no len().")
        if self._count is not None:
            return self._count
        run = self._free_run()
        return length if run is None else run.steps_left(length)

    def __bool__(self) -> bool:
        return self._length() is None or len(self) > 0

    def _advance(self, frame: FrameType | None) -> Any:
        """End the step under way, or start the loop, and give the next item."""
        from trialstore._run.items import END

        if self._run is None:
            run = self._free_run()
            assert run is not None
            length = self._length()
            run.check_open("steps")
            self._count = None if length is None else run.steps_left(length)
            run.start(length, self._iterable, self._ignore, frame, self._own_run is not None)
            self._run = run
        else:
            self._run.unwind()
            self._run.end_step()
        item = self._run.next_item()
        if item is END:
            self._run = None
            raise StopIteration
        return item

    def __next__(self) -> T:
        if self._left_at is not None:
            raise MisuseError(
                f"The loop was left at step {self._left_at}, and can't go on. To train further, "
                "make a new loop."
            )
        if self._is_used_up:
            raise StopIteration
        if self._run is None and (self._plain is not None or self._free_run() is None):
            self._plain = self._plain or iter(self._iterable)
            return next(self._plain)
        try:
            return self._advance(sys._getframe().f_back)  # type: ignore[no-any-return]
        except StopIteration:
            self._is_used_up = True
            raise

    def __iter__(self) -> Iterator[T]:
        # A generator that only the loop refers to, so it closes on `break` even if the caller, or
        # a progress bar, keeps hold of this object.
        if self._run is None and self._free_run() is None:
            yield from self._iterable
            return
        self._left_at = None
        while True:
            try:
                yield self._advance(sys._getframe().f_back)
            except StopIteration:
                return
            except GeneratorExit:
                self._note_leaving(sys._getframe().f_back)
                raise

    def _note_leaving(self, frame: FrameType | None) -> None:
        run = self._run
        if run is not None and not run.leave_loop(frame):
            self._run = None
            self._left_at = run.step


def _names(ignore: Any) -> tuple[str, ...]:
    """A single name may be given by itself."""
    names = tuple(ignore) if isinstance(ignore, list | tuple | set | frozenset) else (ignore,)
    for name in names:
        if not isinstance(name, str):
            raise MisuseError(
                "ignore takes the names of variables, as in ignore=['cache', 'self.memory'], and "
                f"not a value of the type {type(name).__name__}."
            )
    return tuple(name.strip() for name in names)
