"""What the library knows about a trial, and its form in ``meta.json``. No I/O."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import xxhash

from trialstore._backends.posix import liveness
from trialstore._format.header import VERSION

KEY = "trialstore"  # ours, in meta.json and in a checkpoint's state
STATUSES = ("new", "running", "paused", "interrupted", "complete", "pruned", "failed")
RESUMABLE = ("paused", "interrupted")
MALFORMED = (LookupError, TypeError, ValueError, AttributeError, OverflowError)


def number_json(value: float) -> float | str:
    return value if math.isfinite(value) else str(value)


def _checksum(fields: dict[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(fields).encode())


@dataclass
class Progress:
    step: int = 0
    history: dict[int, float] = field(default_factory=dict)
    metrics: dict[int, dict[str, float]] = field(default_factory=dict)

    @property
    def value(self) -> float | None:
        return next(reversed(self.history.values()), None)

    def ranked(self, steps: Iterable[int], sign: int) -> list[int]:
        """Those of `steps` that can be best, best first. A later step has to beat an earlier."""
        valued = (s for s in steps if not math.isnan(self.history.get(s, math.nan)))
        return sorted(valued, key=lambda step: (sign * self.history[step], step))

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
        return cls(
            int(fields["step"]),
            {int(step): float(value) for step, value in fields["history"].items()},
            {
                int(step): {name: float(value) for name, value in values.items()}
                for step, values in fields["metrics"].items()
            },
        )


@dataclass
class Record:
    status: str = "new"
    # While a trial has an owner, its newest checkpoint is ahead of these two.
    progress: Progress = field(default_factory=Progress)
    saved: dict[int, float] = field(default_factory=dict)  # when each checkpoint was
    params: dict[str, Any] = field(default_factory=dict)
    result: list[float] | None = None  # what the objective returned
    reason: str | None = None
    traceback: str | None = None
    created: float = 0
    parent: tuple[str, int] | None = None
    concluded: int = 0  # the step at which a run last ended other than by interruption or failure
    owner: str | None = None
    supervisor: str | None = None  # the lease of the process that started the owner
    deaths: int = 0  # owners that died at `died_at`
    died_at: int = 0
    search: dict[str, Any] | None = None  # the search's own notes, if the trial is part of one

    @property
    def value(self) -> Any:
        if self.result is None:
            return self.progress.value
        return self.result[0] if len(self.result) == 1 else tuple(self.result)

    def to_json(self) -> dict[str, Any]:
        fields = {"format": VERSION, **vars(self), **self.progress.to_json()}
        del fields["progress"]
        fields["result"] = self.result and [number_json(value) for value in self.result]
        return {**fields, "checksum": _checksum(fields)}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Record:
        """Raises one of `MALFORMED` for a malformed record."""
        fields = dict(fields)
        # A wrong digit is still JSON. Whoever edits a record by hand deletes its checksum.
        if (checksum := fields.pop("checksum", None)) and checksum != _checksum(fields):
            raise ValueError("its record does not match its checksum")
        if fields["status"] not in STATUSES or (fields["status"] == "running") != isinstance(
            fields["owner"], str
        ):
            raise ValueError(f"unknown status {fields['status']!r}")
        # A takeover deletes the folder of that name.
        for token in (fields["owner"], fields["supervisor"]):
            if token is not None and liveness.holder_of(token) is None:
                raise ValueError(f"{token!r} names no lease")
        result, parent, search = fields["result"], fields["parent"], fields["search"]
        return cls(
            status=fields["status"],
            progress=Progress.from_json(fields),
            saved={int(step): float(time) for step, time in fields["saved"].items()},
            params=dict(fields["params"]),
            result=None if result is None else [float(value) for value in result],
            reason=fields["reason"],
            traceback=fields["traceback"],
            created=float(fields["created"]),
            parent=parent and (str(parent[0]), int(parent[1])),
            concluded=int(fields["concluded"]),
            owner=fields["owner"],
            supervisor=fields["supervisor"],
            deaths=int(fields["deaths"]),
            died_at=int(fields["died_at"]),
            search=None if search is None else dict(search),
        )
