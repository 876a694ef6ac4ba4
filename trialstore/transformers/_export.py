"""Describe the folder that `from_pretrained` reads, so that `trialstore export` can write it.

The description has every file but the weights. For those it has only their keys in the model.
"""

from __future__ import annotations

import inspect
import json
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors.torch import load
from transformers import PreTrainedModel

from trialstore._adapters.patches import Patches
from trialstore._adapters.tracking import package_of

# Checkpoints share a value of this size, so the experiment stores it once.
_SHARED_SIZE = 256 * 1024
# Their save_pretrained is called before training. Anyone else's might change the model.
_HARMLESS_SAVERS = "sentence_transformers", "huggingface_hub"


def describe_folder(model: torch.nn.Module, processor: Any) -> dict[str, Any] | None:
    """The folder's `files`, `weights` and `processor`. None if weights alone can't make one."""
    folder = _ModelFolder(model)
    own: dict[str, bytes] = {}
    try:
        if _is_pretrained(model):
            folder.add_pretrained(model, "")
        elif package_of(getattr(model, "save_pretrained", None)) in _HARMLESS_SAVERS:
            folder.add_wrapper()
        else:
            return None
        if hasattr(processor, "save_pretrained"):
            own = _written_by(processor.save_pretrained)
    except Exception:  # training does not depend on an export, which says that it has no folder
        return None
    return {
        "files": {name: content for name, content in folder.files.items() if name not in own},
        "weights": folder.weights,
        "processor": {
            "sizes": {name: len(content) for name, content in own.items()},
            "joined": b"".join(own.values()).ljust(_SHARED_SIZE if own else 0),
        },
    }


def _is_pretrained(module: torch.nn.Module) -> bool:
    return isinstance(module, PreTrainedModel) or package_of(type(module)) == "peft"


def _outermost_pretrained(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    for child in module.children():
        if _is_pretrained(child):
            yield child
        else:
            yield from _outermost_pretrained(child)


def _written_by(save: Callable[[str], object]) -> dict[str, bytes]:
    """The files that `save` writes to an empty folder, by their paths in it."""
    with TemporaryDirectory() as folder:
        save(folder)
        files = sorted(path for path in Path(folder).rglob("*") if path.is_file())
        return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def _to_json(config: dict[str, Any]) -> str:
    return json.dumps(config, indent=2, default=lambda x: sorted(x) if type(x) is set else str(x))


class _ModelFolder:
    """A model's folder, as far as it is known.

    Attributes:
        files: The content of each file that has no weights.
        weights: For each other file, its keys and what the whole model calls them. None stands for
            the whole model under its own keys.
    """

    def __init__(self, model: Any) -> None:
        self.files: dict[str, str | bytes] = {}
        self.weights: dict[str, dict[str, str] | None] = {}
        self._model = model
        self._prefixes = {module: name and f"{name}." for name, module in model.named_modules()}

    def _keys(self, module: torch.nn.Module, keys: dict[str, str]) -> dict[str, str]:
        return {key: self._prefixes[module] + own for key, own in keys.items()}

    def add_pretrained(self, model: Any, place: str) -> None:
        """Add what ``model.save_pretrained`` would write in the subfolder `place`."""
        if getattr(model, "peft_config", None):
            self._add_adapter(model, place)
            return
        config = json.loads(model.config.to_json_string())
        config["architectures"] = [type(model).__name__]
        config["dtype"] = str(model.dtype).removeprefix("torch.")
        self.files[str(Path(place, "config.json"))] = _to_json(config)
        if model.can_generate():
            generation = model.generation_config.to_json_string()
            self.files[str(Path(place, "generation_config.json"))] = generation
        keys = self._keys(model, {key: key for key in model.state_dict()})
        self.weights[str(Path(place, "model.safetensors"))] = None if model is self._model else keys

    def _add_adapter(self, model: Any, place: str) -> None:
        from peft import get_peft_model_state_dict

        active = model.active_adapters
        name = (active() if callable(active) else active)[0]
        state = model.state_dict()
        adapter = get_peft_model_state_dict(model, state, name, save_embedding_layers=False)
        # A tensor that is computed, as a prompt encoder's output is, raises KeyError here.
        by_address = {tensor.data_ptr(): key for key, tensor in state.items()}
        keys = {key: by_address[tensor.data_ptr()] for key, tensor in adapter.items()}
        if isinstance(model, PreTrainedModel):  # it was adapted by add_adapter
            keys = {f"base_model.model.{key}": own for key, own in keys.items()}
        config = {**model.peft_config[name].to_dict(), "inference_mode": True}
        self.files[str(Path(place, "adapter_config.json"))] = _to_json(config)
        self.weights[str(Path(place, "adapter_model.safetensors"))] = self._keys(model, keys)

    def add_wrapper(self) -> None:
        """Add what a model writes that has pretrained ones inside, as a SentenceTransformer has."""
        layers = list(self._prefixes)
        for name, content in _written_by(self._save_without_pretrained).items():
            if name.endswith((".bin", ".pt", ".pth")):
                raise LookupError(f"{name} has weights that are not known by their keys")
            if not name.endswith(".safetensors"):
                self.files[name] = content
                continue
            written = load(content)
            layer = next(each for each in layers if _has_weights(each, written))
            layers.remove(layer)
            self.weights[name] = self._keys(layer, {key: key for key in written})
        if not self.weights:
            raise LookupError("no file has the weights")

    def _save_without_pretrained(self, folder: str) -> None:
        """The pretrained models inside are large, so they only say where they would write."""

        def note(model: Any, target: str, *arguments: Any, **options: Any) -> None:
            self.add_pretrained(model, str(Path(target).relative_to(folder)))

        save = self._model.save_pretrained
        if "create_model_card" in inspect.signature(save).parameters:
            save = partial(save, create_model_card=False)  # it would tell of no training
        with Patches() as patches:
            for model in _outermost_pretrained(self._model):
                patches.set(model, "save_pretrained", partial(note, model))
            save(folder)


def _has_weights(layer: torch.nn.Module, weights: dict[str, torch.Tensor]) -> bool:
    own = layer.state_dict()
    return all(key in own and torch.equal(own[key].cpu(), weights[key]) for key in weights)
