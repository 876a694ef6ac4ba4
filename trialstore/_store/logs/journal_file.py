"""The embedded study's file: an Optuna journal that a killed writer can't block or break.

It is in Optuna's own format, with a checksum on each line. Its lock dies with its holder, and a
torn last line, which no reader has believed, is cut off by the next writer.

No operation of Optuna's changes a finished trial. So one that is no longer complete is *withdrawn*:
the file is replaced by one in which that line says PRUNED. Every line keeps its number, and that
one grows, so a reader who had got past it finds its position gone, and looks for the cause.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from trialstore._backends.base import Append, Fence, Folder, Put
from trialstore._errors import JournalError
from trialstore._format import documents
from trialstore._signals import Protected

Line = dict[str, Any]

JOURNAL = "study.journal"
ATTEMPT_ATTR = "trialstore_link"  # the user attribute that ties an Optuna trial to its folder
# Optuna's codes for the operations and the states that we look at.
_CREATE_TRIAL = 4
_SET_STATE = 6
_REPORT = 7
_SET_USER_ATTR = 8
_COMPLETE = 1
_PRUNED = 2

_LOCK = "study.lock"
_WITHDRAWN = "trialstore_withdrawn"
_ENDING = 18  # the bytes at the end of a line that hold its checksum


_writers_check: ContextVar[Callable[[], None]] = ContextVar("check", default=lambda: None)


@contextmanager
def appending_only_after(check: Callable[[], None]) -> Iterator[None]:
    """In this block, each append calls `check` once it has the journal's lock."""
    token = _writers_check.set(check)
    try:
        yield
    finally:
        _writers_check.reset(token)


class _Completion(NamedTuple):
    """A line that makes an Optuna trial of ours COMPLETE."""

    position: int  # among the lines
    optuna_id: int
    trial: str
    values: list[float]


def _completions(lines: list[Line]) -> Iterator[_Completion]:
    """Follow the lines far enough to tell which complete a trial of ours."""
    ours: list[str | None] = []  # by Optuna's id
    for position, line in enumerate(lines):
        code = line["op_code"]
        if code == _CREATE_TRIAL:
            optuna_id = len(ours)
            ours.append(None)
        elif code in (_SET_STATE, _SET_USER_ATTR) and line["trial_id"] in range(len(ours)):
            optuna_id = line["trial_id"]
        else:
            continue
        attributes = line.get("user_attrs") or line.get("user_attr") or {}
        if ATTEMPT_ATTR in attributes:
            ours[optuna_id] = attributes[ATTEMPT_ATTR]["trial"]
        trial = ours[optuna_id]
        if line.get("state") == _COMPLETE and trial is not None:
            yield _Completion(position, optuna_id, trial, line.get("values") or [line["value"]])


class JournalFile:
    """One process's reader and writer of the journal in `folder`.

    It checks each line's checksum. Whether the lines make sense is for Optuna's replay to say.
    """

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.withdrawn: set[int] = set()  # Optuna's ids, of trials that were read as COMPLETE
        # Where each line ends, and with what. A journal that was made anew has other bytes there.
        self._ends = [(0, b"")]

    def error(self, what: str) -> JournalError:
        """The error that says `what` is wrong with the file, and the way out."""
        return JournalError(
            f"{self.folder.label}/{JOURNAL} {what}. Stop all workers and delete it: the next "
            "search rebuilds it from the trials."
        )

    def _lines_from(self, number: int) -> list[Line]:
        """The lines that follow the first `number`, which have been read before."""
        end, ending = self._ends[number]
        data = self.folder.read_log(JOURNAL, end - len(ending))
        if data is None or not data.startswith(ending):
            self._find_lines_again()
            return self._lines_from(number)
        lines: list[Line] = []
        for raw in documents.whole_lines(data[len(ending) :]):
            number += 1
            end += len(raw) + 1
            line = documents.parse_line(raw)
            if line is None:
                why = "it is no record, or does not match its checksum"
                raise self.error(f"is damaged at line {number}: {why}")
            lines.append(line)
            if number == len(self._ends):
                self._ends.append((end, raw[-_ENDING:] + b"\n"))
        return lines

    def _find_lines_again(self) -> None:
        """Find where the lines that were read now end. Only withdrawals may have moved them."""
        raws = documents.whole_lines(self.folder.read_log(JOURNAL, 0) or b"")
        ends = [(0, b"")]
        withdrawn = set()
        for raw, (_, ending) in zip(raws, self._ends[1:], strict=False):
            ends.append((ends[-1][0] + len(raw) + 1, raw[-_ENDING:] + b"\n"))
            if ends[-1][1] != ending:
                withdrawn.add((documents.parse_line(raw) or {}).get(_WITHDRAWN, [None])[0])
        if len(ends) < len(self._ends) or None in withdrawn or not withdrawn:
            raise self.error("was deleted or cut short while in use, or replaced")
        self._ends = ends
        self.withdrawn |= withdrawn

    def withdraw(self, trials: Mapping[str, list[float] | None]) -> None:
        """Leave each of our `trials` COMPLETE once at most, and only with the values given."""
        if not trials or self.folder.stat(JOURNAL) is None:
            return

        def write(fence: Fence) -> None:
            lines = JournalFile(self.folder).read(0)
            try:
                completions = list(_completions(lines))
            except documents.MALFORMED as error:
                raise self.error(f"is damaged: a line is malformed ({error!r:.200})") from error
            raws = documents.whole_lines(self.folder.read(JOURNAL))
            changed = list(raws)
            kept = set()
            for position, optuna_id, trial, values in reversed(completions):
                if trial in trials and (values != trials[trial] or trial in kept):
                    line = {**lines[position], "state": _PRUNED, _WITHDRAWN: [optuna_id, values]}
                    changed[position] = documents.format_line(line)[:-1]
                else:
                    kept.add(trial)
            if changed != raws:
                self.folder.commit([Put(JOURNAL, b"\n".join(changed) + b"\n")], fence)

        with Protected():
            self.folder.transact(_LOCK, write)

    def read(self, start: int) -> list[Line]:
        """The lines that follow the first `start`. Raises JournalError."""
        known = min(start, len(self._ends) - 1)
        lines = self.folder.read_consistently(_LOCK, lambda: self._lines_from(known))
        return lines[start - known :]

    def append(self, lines: list[Line]) -> None:
        """Add lines, after cutting off a torn last one."""
        data = b"".join(map(documents.format_line, lines))

        def write(lock: Fence) -> None:
            _writers_check.get()()
            self._lines_from(len(self._ends) - 1)
            self.folder.commit([Append(JOURNAL, data, self._ends[-1][0], durable=True)])

        # The checkpoints have the reported values too, and Optuna's trial keeps its own copy.
        are_reports = all(line.get("op_code") == _REPORT for line in lines)
        if are_reports and self.folder.append_later(JOURNAL, data):
            return
        with Protected():
            self.folder.transact(_LOCK, write)
