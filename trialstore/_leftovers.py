"""Free the model that a trainer's trial leaves, before the next trial builds its own.

A trainer and its model refer to each other, so they outlive the objective until Python next
collects garbage. On a GPU, two models and two optimizers would then lie side by side.
"""

import gc
from weakref import WeakSet

_models: WeakSet[object] = WeakSet()


def note(model: object) -> None:
    _models.add(model)


def free() -> None:
    """Collect garbage if a noted model is still alive. A collection is too slow to do always."""
    if _models:
        _models.clear()
        gc.collect()
