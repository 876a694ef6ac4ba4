"""Lay a checkpoint out as a trainer's own loader wants it, from what its adapter put in it."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from trialstore._backends.posix.atomic import safe_write
from trialstore._cli import exporting
from trialstore._errors import MisuseError

_FILES = ("config.json", "generation_config.json", "adapter_config.json")
_WEIGHTS = ("model.safetensors", "adapter_model.safetensors")


def _adapters_part(state: Any, label: str, adapter: str, what: str) -> Any:
    run_state = state.get(exporting.RUN_STATE) if isinstance(state, Mapping) else None
    if not isinstance(run_state, Mapping) or (key := adapter.split(".")[0]) not in run_state:
        raise MisuseError(
            f"{label} was not trained with trialstore.{adapter}, so it can't be exported as "
            f"{what}. Export it to a name that ends in .pt or .safetensors."
        )
    return run_state[key]


def for_lightning(state: Any, label: str) -> dict[str, Any]:
    """With the averaged weights, if there are any: validation saw those."""
    checkpoint = _adapters_part(state, label, "lightning.fit", "a .ckpt")["checkpoint"]
    return {**checkpoint, "state_dict": state.get("averaged_model", state["model"])}


def write_pretrained(state: Any, label: str, folder: str) -> list[str]:
    """Returns what `exporting.write` does."""
    layout = _adapters_part(state, label, "transformers.train", "a folder")["pretrained"]
    if layout is None:
        raise MisuseError(
            f"from_pretrained can't read the model of {label} from its weights alone. Restore it "
            "with checkpoint.restore(model=model), or export it to a .safetensors file."
        )
    # The names come from a file, so they must not choose where to write.
    if layout["weights"] not in _WEIGHTS or not set(layout["files"]).issubset(_FILES):
        raise MisuseError(f"{label} names files that are not a pretrained model's.")
    weights = state["model"]
    keys = layout["keys"]
    os.makedirs(folder, exist_ok=True)
    changes = exporting.write(
        weights if keys is None else {new: weights[old] for new, old in keys.items()},
        os.path.join(folder, layout["weights"]),
    )
    for name, text in layout["files"].items():
        safe_write(os.path.join(folder, name), text)
    return changes
