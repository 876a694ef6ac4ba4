"""A trial's reported values, stored so that a late step costs what an early one does.

A checkpoint carries only the values after step `folded`. Those before lie in segments, each named
by its last step, which are written before any checkpoint that counts on them.
"""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct, field

from trialstore._backends.base import Folder
from trialstore._errors import CorruptStateError
from trialstore._format import documents
from trialstore._format.records import Count

FOLDER = "steps.history"
LONGEST_TAIL = 50
_VERSION = 1
_SEGMENT = re.compile(r"([0-9]{6}|[1-9][0-9]{6,})\.json")


def number_json(value: float) -> float | str:
    """A reported number as it is stored: text stands for one that strict JSON lacks."""
    return value if math.isfinite(value) else str(value)


class Progress(Struct):
    """How far a trial has come, and what it reported. Both dicts are in the order of steps."""

    step: Count = 0
    history: dict[Count, float] = field(default_factory=dict)
    metrics: dict[Count, dict[str, float]] = field(default_factory=dict)

    @property
    def value(self) -> float | None:
        """The last value reported."""
        return next(reversed(self.history.values()), None)

    def ranked(self, steps: Iterable[int], sign: int) -> list[int]:
        """Those of `steps` that can be best, best first. A later step has to beat an earlier."""
        valued = (s for s in steps if not math.isnan(self.history.get(s, math.nan)))
        return sorted(valued, key=lambda step: (sign * self.history[step], step))

    def between(self, after: int, last: int) -> Progress:
        """A copy of the steps from `after` + 1 to `last`.

        No loop runs over the dicts themselves, so another thread may be adding later steps.
        """
        steps: Sequence[int] = range(after + 1, last + 1)
        if len(steps) > len(self.history) + len(self.metrics):
            steps = sorted(step for step in {*self.history, *self.metrics} if step in steps)
        return Progress(
            last,
            {step: self.history[step] for step in steps if step in self.history},
            {step: self.metrics[step] for step in steps if step in self.metrics},
        )

    def to_json(self) -> dict[str, Any]:
        return {
            "step": self.step,
            "history": {str(step): number_json(value) for step, value in self.history.items()},
            "metrics": {
                str(step): {name: number_json(value) for name, value in values.items()}
                for step, values in self.metrics.items()
            },
        }

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Progress:
        """Read its fields from among a record's, a segment's or a checkpoint's."""
        progress = msgspec.convert(fields, cls, strict=False, str_keys=True)  # "nan" is a float
        # A tool may have sorted the keys as text.
        progress.history = dict(sorted(progress.history.items()))
        progress.metrics = dict(sorted(progress.metrics.items()))
        return progress


def folded(info: dict[str, Any]) -> int:
    """The last step that a checkpoint leaves to segments. One of format 1 leaves none."""
    return int(info.get("folded", 0))


def segment_file(last: int) -> str:
    return f"{last:06d}.json"


def segments_of(trial: Folder) -> list[int]:
    """The last step of each of a trial's segments, in order."""
    matches = map(_SEGMENT.fullmatch, trial.child(FOLDER).names())
    return sorted(int(match[1]) for match in matches if match)


def pack_segment(progress: Progress, after: int, last: int) -> bytes:
    fields = {"format": _VERSION, "after": after, **progress.between(after, last).to_json()}
    return documents.to_bytes(documents.with_checksum(fields))


def read_segment(trial: Folder, last: int) -> tuple[int, Progress]:
    """The step that a segment follows, and its values. Raises CorruptStateError."""
    folder = trial.child(FOLDER)
    name = segment_file(last)
    raw = folder.read(name)
    try:
        fields, part = _parse_segment(raw)
        documents.check_version(fields, f"{folder.label}/{name}", _VERSION)
        after = msgspec.convert(fields["after"], Count)
        if not 0 <= after < part.step == last:
            raise ValueError("it holds other steps than its name says")
    except documents.MALFORMED as error:
        raise CorruptStateError(f"{folder.label}/{name} is damaged: {error}.") from error
    return after, part


@lru_cache(maxsize=128)
def _parse_segment(raw: bytes) -> tuple[dict[str, Any], Progress]:
    """A segment's version and start, and its values. Every run reads them all again."""
    fields = json.loads(raw)
    # First, so that a damaged version number is not taken for a newer one.
    if fields["checksum"] != documents.checksum(fields):
        raise ValueError("it does not match its checksum")
    is_known = fields.get("format") == _VERSION
    about = {"format": fields.get("format"), "after": fields.get("after")}
    return about, Progress.from_json(fields) if is_known else Progress()


class Gap(NamedTuple):
    """The steps of a segment that is missing or damaged."""

    after: int
    last: int


def read(trial: Folder, info: dict[str, Any], known: Progress) -> tuple[Progress, list[Gap]]:
    """The whole history up to a checkpoint. What `known` has fills the gaps."""
    older, gaps = read_segments(trial, folded(info), known)
    return joined([older, Progress.from_json(info)]), gaps


def read_segments(trial: Folder, last: int, known: Progress) -> tuple[Progress, list[Gap]]:
    """The history up to the end of a segment, and its gaps, latest first. `known` fills those."""
    parts = [Progress(last)]
    gaps = []
    while last > 0:
        try:
            after, part = read_segment(trial, last)
        except (FileNotFoundError, CorruptStateError):
            after = max((each for each in segments_of(trial) if each < last), default=0)
            part = known.between(after, last)
            gaps.append(Gap(after, last))
        parts.append(part)
        last = after
    return joined(parts[::-1]), gaps


def joined(parts: Sequence[Progress]) -> Progress:
    """A new history of stretches that follow each other."""
    whole = Progress(parts[-1].step)
    for part in parts:
        whole.history.update(part.history)
        # Copied, since the user may change what we hand out, and a segment's are cached.
        whole.metrics.update({step: dict(values) for step, values in part.metrics.items()})
    return whole
