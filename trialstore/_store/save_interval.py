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
            self.seconds = 0.0 if self._is_auto else parse_duration(save_every)
        except MisuseError as error:
            raise MisuseError(f"{error} save_every may also be {AUTO!r}.") from None
        self.may_skip = self._is_auto or self.seconds > 0

    def note_save(self, seconds: float) -> None:
        """Training waited that long for a checkpoint. Each is paid off before the next is due."""
        if self._is_auto:
            self.seconds = seconds / _SHARE
