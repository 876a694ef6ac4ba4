"""How long a run trains between checkpoints: `save_every`."""

from trialstore._errors import MisuseError
from trialstore._units import Duration, parse_duration

AUTO = "auto"
_SHARE = 0.03  # of the time spent training, under AUTO


class SaveInterval:
    """One for an experiment's handle, so a short run starts from what the last one measured."""

    def __init__(self, save_every: Duration = 0) -> None:
        self._is_auto = isinstance(save_every, str) and save_every.strip().lower() == AUTO
        try:
            self._fixed = 0.0 if self._is_auto else parse_duration(save_every)
        except MisuseError as error:
            raise MisuseError(f"{error} save_every may also be {AUTO!r}.") from None
        self.may_skip = self._is_auto or self._fixed > 0
        self._waited = self._behind = 0.0

    @property
    def seconds(self) -> float:
        """Under AUTO, each checkpoint is paid off before the next is due."""
        return (self._waited + self._behind) / _SHARE if self._is_auto else self._fixed

    def note_save(self, seconds: float) -> None:
        """Training waited that long for a checkpoint."""
        self._waited = seconds

    def note_background_write(self, cpu_seconds: float) -> None:
        """Training does not wait for it, but shares the interpreter and the cores with it."""
        self._behind = cpu_seconds
