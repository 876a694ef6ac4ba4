"""What a run tells a loop that it does not own."""

from enum import Enum, auto


class Verdict(Enum):
    """The answer of `Run.start` and `Run.end_step`. After any but CONTINUE, no step follows.

    Attributes:
        CONTINUE: Train the next step.
        DONE: The last step is trained and saved.
        PAUSE: The trial paused itself, or its scheduler paused it.
        PRUNE: The trial was pruned.
        STOP: A signal, a timeout or another worker's error asked it to stop.
    """

    CONTINUE = auto()
    DONE = auto()
    PAUSE = auto()
    PRUNE = auto()
    STOP = auto()
