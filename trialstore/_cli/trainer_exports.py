"""Lay a checkpoint out as a trainer's own loader wants it, from what its adapter put in it."""

from __future__ import annotations

import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trialstore._backends.posix.atomic import safe_write
from trialstore._cli import exporting
from trialstore._errors import MisuseError


def _adapters_part(state: Any, label: str, adapter: str, what: str) -> Any:
    run_state = state.get(exporting.RUN_STATE) if isinstance(state, Mapping) else None
    if not isinstance(run_state, Mapping) or (key := adapter.split(".")[0]) not in run_state:
        raise MisuseError(
            f"{label} was not trained with trialstore.{adapter}, so it can't be exported as "
            f"{what}. Export it to a name that ends in .pt or .safetensors."
        )
    return run_state[key]


def for_lightning(state: Any, label: str) -> dict[str, Any]:
    """The content of a ``.ckpt``. It has the averaged weights, if any: validation saw those.

    A module with checkpoint hooks has a whole checkpoint there, as its hooks left it.
    """
    checkpoint = _adapters_part(state, label, "lightning.fit", "a .ckpt")["checkpoint"]
    return {"state_dict": state.get("averaged_model", state["model"]), **checkpoint}


def write_pretrained(state: Any, label: str, folder: str) -> list[str]:
    """Write the folder that ``from_pretrained`` reads. Returns what `exporting.write` does."""
    described = _adapters_part(state, label, "transformers.train", "a folder")["pretrained"]
    if described is None:
        raise MisuseError(
            f"from_pretrained can't read the model of {label} from its weights alone. Restore it "
            "with checkpoint.restore(model=model), or export it to a .safetensors file."
        )
    files = {**described["files"], **_processors_files(described)}
    weights = described["weights"]
    if isinstance(weights, str):  # format 2 had one such file
        weights = {weights: described["keys"]}
    # The names come from a file, so they must not choose where to write.
    paths = {name: Path(folder, name) for name in (*files, *weights)}
    if any(Path(name).is_absolute() or ".." in Path(name).parts for name in paths):
        raise MisuseError(f"{label} names files that lie outside a pretrained model's folder.")
    for path in paths.values():
        path.parent.mkdir(parents=True, exist_ok=True)
    model = state["model"]
    changes = []
    for name, keys in weights.items():
        tensors = model if keys is None else {new: model[old] for new, old in keys.items()}
        changes += exporting.write(tensors, str(paths[name]))
    for name, content in files.items():
        safe_write(paths[name], content)
    return changes


def _processors_files(described: Mapping[str, Any]) -> dict[str, bytes]:
    """The files of the tokenizer or processor, which are stored as one value."""
    if "processor" not in described:
        return {}
    joined = io.BytesIO(described["processor"]["joined"])
    return {name: joined.read(size) for name, size in described["processor"]["sizes"].items()}
