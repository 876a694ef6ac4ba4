"""The ranks meet as their loop starts, at each step's end, and as they leave the run."""

from __future__ import annotations

from typing import NamedTuple

from trialstore._errors import MisuseError, RemoteError
from trialstore._ranks.messages import Ranks


class Place(NamedTuple):
    """Where a rank is, and what it knows that the others may not."""

    step: int
    is_leaving: bool = False
    is_last: bool = False
    is_due: bool = False  # a checkpoint
    prune: RemoteError | None = None


def meet(ranks: Ranks, own: Place) -> Place:
    """What they go by: any rank's prune or last step, and rank 0's clock."""
    if ranks.size == 1:
        return own
    places = ranks.gather(own, "meet")
    prune = next((place.prune for place in places if place.prune is not None), None)
    for rank, place in enumerate(places):
        first = places[0]
        if place.step != first.step or (place.is_leaving != first.is_leaving and prune is None):
            raise MisuseError(
                f"Rank 0 {_doing(first)}, and rank {rank} {_doing(place)}. A `break` must happen "
                "on every rank, in the same step: decide it by a value that they all have."
            )
    is_last = any(place.is_last for place in places)
    return own._replace(is_last=is_last, is_due=places[0].is_due, prune=prune)


def _doing(place: Place) -> str:
    return f"{'left its loop at' if place.is_leaving else 'goes on after'} step {place.step}"
