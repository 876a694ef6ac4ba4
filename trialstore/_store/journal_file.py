"""The embedded study's file: an Optuna journal that a killed writer can't block or break.

It is in Optuna's own format, with a checksum on each line. Its lock dies with its holder, and a
torn last line, which no reader has believed, is cut off by the next writer.

No operation of Optuna's changes a finished trial. So one that is no longer complete is *withdrawn*:
the file is replaced by one in which that line says PRUNED. Every line keeps its number, and that
one grows, so a reader who had got past it finds its place gone, and looks for the cause.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from trialstore._backends.base import Append, Fence, Folder, Put
from trialstore._errors import JournalError
from trialstore._format import documents, journal_lines
from trialstore._format.journal_lines import LineChecker
from trialstore._signals import protected_once
from trialstore._store.experiment_dir import JOURNAL

Line = dict[str, Any]

_LOCK = "study.lock"
_WITHDRAWN = "trialstore_withdrawn"
_ENDING = 18  # the bytes at the end of a line that hold its checksum


class JournalFile:
    def __init__(self, folder: Folder, checker: LineChecker | None = None) -> None:
        self.folder = folder
        self._checker = checker
        self.withdrawn: set[int] = set()  # Optuna's ids, of trials that were read as COMPLETE
        # Where each line ends, and with what. A journal that was made anew has other bytes there.
        self._ends = [(0, b"")]

    def _fault(self, what: str) -> JournalError:
        return JournalError(
            f"{self.folder.label}/{JOURNAL} {what}. Stop all workers and delete it: the next "
            "search rebuilds it from the trials."
        )

    def _lines_from(self, number: int) -> list[Line]:
        end, ending = self._ends[number]
        data = self.folder.read_log(JOURNAL, end - len(ending))
        if data is None or not data.startswith(ending):
            self._find_places()
            return self._lines_from(number)
        lines: list[Line] = []
        for raw in documents.whole_lines(data[len(ending) :]):
            number = number + 1
            end = end + len(raw) + 1
            try:
                if (line := documents.parse_line(raw)) is None:
                    raise ValueError("it is no record, or does not match its checksum")
                if number == len(self._ends) and self._checker is not None:
                    self._checker.check(line)
            except ValueError as error:
                raise self._fault(f"is damaged at line {number}: {error}") from None
            lines.append(line)
            if number == len(self._ends):
                self._ends.append((end, raw[-_ENDING:] + b"\n"))
        return lines

    def _find_places(self) -> None:
        """Of the lines that were read, in a file that must differ only by withdrawals."""
        raws = documents.whole_lines(self.folder.read_log(JOURNAL, 0) or b"")
        ends = [(0, b"")]
        withdrawn = set()
        for raw, (_, ending) in zip(raws, self._ends[1:], strict=False):
            ends.append((ends[-1][0] + len(raw) + 1, raw[-_ENDING:] + b"\n"))
            if ends[-1][1] != ending:
                withdrawn.add((documents.parse_line(raw) or {}).get(_WITHDRAWN, [None])[0])
        if len(ends) < len(self._ends) or None in withdrawn or not withdrawn:
            raise self._fault("was deleted or cut short while in use, or replaced")
        self._ends = ends
        self.withdrawn |= withdrawn

    def withdraw(self, trials: Mapping[str, list[float] | None]) -> None:
        """Leave each of our `trials` COMPLETE once at most, and only with the values given."""
        if not trials or self.folder.stat(JOURNAL) is None:
            return

        def write(fence: Fence) -> None:
            lines = JournalFile(self.folder, LineChecker()).read(0)
            kept = set()
            raws = documents.whole_lines(self.folder.read(JOURNAL))
            changed = list(raws)
            for at, number, trial, values in reversed(journal_lines.completions(lines)):
                if trial in trials and (values != trials[trial] or trial in kept):
                    line = {**lines[at], "state": journal_lines.PRUNED, "values": None}
                    line.update({"value": None, _WITHDRAWN: [number, values]})
                    changed[at] = documents.format_line(line)[:-1]
                else:
                    kept.add(trial)
            if changed != raws:
                self.folder.commit([Put(JOURNAL, b"\n".join(changed) + b"\n")], fence)

        with protected_once():
            self.folder.transact(_LOCK, write)

    def read(self, start: int) -> list[Line]:
        known = min(start, len(self._ends) - 1)
        lines = self.folder.read_consistently(_LOCK, lambda: self._lines_from(known))
        return lines[start - known :]

    def append(self, lines: list[Line]) -> None:
        data = b"".join(map(documents.format_line, lines))

        def write(lock: Fence) -> None:
            self._lines_from(len(self._ends) - 1)
            self.folder.commit([Append(JOURNAL, data, self._ends[-1][0], durable=True)])

        # The checkpoints have the reported values too, and Optuna's trial keeps its own copy.
        if all(map(journal_lines.is_report, lines)) and self.folder.append_later(JOURNAL, data):
            return
        with protected_once():
            self.folder.transact(_LOCK, write)
