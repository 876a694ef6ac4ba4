"""Keep a schedule that counts batches in its place, in a fork whose steps have more or fewer."""

from typing import Any, NamedTuple

from trialstore._torch.objects import settings
from trialstore._torch.objects.settings import BuiltSettings


class ForkPoint(NamedTuple):
    """The step of a fork, and the last steps of its parent and of itself, where they are known."""

    step: int
    parents_last: int | None
    last: int | None


class Pace(NamedTuple):
    """How a scheduler's counter is taken to go on. The fork's first step shows if that is so."""

    path: str
    reached: int
    per_step: float

    def fault(self, scheduler: Any) -> str | None:
        moved = settings.flat(scheduler.state_dict()).get(self.path, self.reached) - self.reached
        if not moved or abs(moved - self.per_step) <= max(1, self.per_step / 20):
            return None
        return (
            f"was taken to advance {self.per_step:g} times a step, but advanced {moved} times, so "
            "the fork is at the wrong place in its schedule. Advance it once a step, or set the "
            "rate from the share of training that is done."
        )


def keep_pace(
    state: Any, old: BuiltSettings, new: BuiltSettings, point: ForkPoint
) -> tuple[Any, Pace | None]:
    """If a schedule spanned the parent's training, put it as far through its new length."""
    saved = settings.flat(state)
    starts = {
        path: max(0, old[path])
        for path, value in saved.items()
        if type(value) is type(old.get(path)) is int
        if value > old[path] == new.get(path) and old[path] <= 1 and value > 0
    }
    lengths = {
        pair
        for pair in settings.differences(old, new).values()
        if type(pair[0]) is type(pair[1]) is int and min(pair) > 0
    }
    if not starts or not lengths:
        return state, None
    counter = max(starts, key=lambda path: saved[path] - starts[path])
    if (per_step := (saved[counter] - starts[counter]) / point.step) <= 1:
        return state, None

    def spans(length: int, last: int | None) -> bool:
        return last is not None and abs(length - per_step * last) <= 1

    # The longest spans it, or else phases that follow each other do together.
    longest = max(lengths)
    total = tuple(map(sum, zip(*lengths, strict=True)))
    ratio = 1.0
    for then, now in (total, longest):
        if spans(now, point.last):
            ratio = 1.0  # it is the number of steps that has changed
        elif point.last and (spans(then, point.parents_last) or spans(then, point.last)):
            ratio = now / point.last / per_step

    def move(path: str, value: Any) -> Any:
        return starts[path] + round((value - starts[path]) * ratio) if path in starts else value

    pace = Pace(counter, move(counter, saved[counter]), per_step * ratio)
    return settings.map_settings(state, move), pace
