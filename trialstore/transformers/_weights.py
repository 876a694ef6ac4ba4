"""The model's best weights, and what `from_pretrained` needs beside them."""

from __future__ import annotations

import json
from typing import Any

import torch


def trained_weights(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """A copy of all that training can change, which leaves out a frozen base."""
    updated = {id(each) for group in optimizer.param_groups for each in group["params"]}
    frozen = {id(p) for p in model.parameters() if not p.requires_grad} - updated
    copies: dict[int, torch.Tensor] = {}  # tied weights stay one
    found = {}
    for key, value in model.state_dict(keep_vars=True).items():
        if isinstance(value, torch.Tensor) and id(value) not in frozen:
            if id(value) not in copies:
                copies[id(value)] = value.detach().to("cpu", copy=True)
            found[key] = copies[id(value)]
    return found


def _plain(value: Any) -> Any:
    return sorted(value) if isinstance(value, set) else str(value)


def pretrained_layout(model: Any) -> dict[str, Any] | None:
    """For `trialstore export`: the folder's text files, and its weights' file and keys."""
    if hasattr(model, "peft_config"):
        from peft import get_peft_model_state_dict

        name = model.active_adapters
        state = model.state_dict()
        name = (name() if callable(name) else name)[0]
        own = get_peft_model_state_dict(model, state, name, save_embedding_layers=False)
        keys = {tensor.data_ptr(): key for key, tensor in state.items()}
        if not all(tensor.data_ptr() in keys for tensor in own.values()):
            return None  # it is computed from the weights, as a prompt encoder's output is
        config = {**model.peft_config[name].to_dict(), "inference_mode": True}
        return {
            "files": {"adapter_config.json": json.dumps(config, indent=2, default=_plain)},
            "weights": "adapter_model.safetensors",
            "keys": {key: keys[tensor.data_ptr()] for key, tensor in own.items()},
        }
    if not hasattr(model, "save_pretrained") or not hasattr(model, "config"):
        return None
    config = json.loads(model.config.to_json_string())
    config.update(architectures=[type(model).__name__], dtype=str(model.dtype).split(".")[1])
    files = {"config.json": json.dumps(config, indent=2)}
    if model.can_generate():
        files["generation_config.json"] = model.generation_config.to_json_string()
    return {"files": files, "weights": "model.safetensors", "keys": None}
