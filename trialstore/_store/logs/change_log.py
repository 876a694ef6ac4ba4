"""The ids of the trials whose records changed. It only spares workers from rereading them all."""

import os

from trialstore._backends.base import Append, Folder
from trialstore._checks import OURS, is_name

FILE = "changes.log"
_TAIL = 16


def announcement(trial_id: str) -> Append:
    """The line that goes before each change to a trial's record."""
    # The first newline ends any line that a full disk cut short. The last line is no name: it is
    # there so that no two logs are alike.
    return Append(f"{OURS}/{FILE}", f"\n{trial_id}\n/{os.urandom(4).hex()}\n".encode())


class ChangeReader:
    """Follows the change log, to tell one reader which records it has to read again."""

    def __init__(self, bookkeeping: Folder) -> None:
        self._folder = bookkeeping
        self._offset = 0
        self._tail = b""

    def has_news(self) -> bool:
        """Whether `read` would tell of any change."""
        return self._folder.read_log(FILE, self._offset - len(self._tail)) != self._tail

    def read(self) -> tuple[set[str], bool]:
        """The ids announced since the last call, and whether those are sure to be all.

        If they are not, as when the log was deleted meanwhile, they are those of the whole log.
        """
        start = self._offset - len(self._tail)
        data = self._folder.read_log(FILE, start) if self._tail else None
        if data is not None and data.startswith(self._tail):
            news = data[len(self._tail) :]
            is_all = True
        else:
            start = 0
            data = self._folder.read_log(FILE, 0) or b""
            news = data
            is_all = False
        self._offset = start + len(data)
        self._tail = data[-_TAIL:]
        lines = set(news.decode(errors="replace").split("\n"))
        return {line for line in lines if not line.startswith("/") and is_name(line)}, is_all
