"""The states that the contenders save and load."""

import torch
from torch import nn

from benchmarks.harness import MIB

SMALL = "1 MiB"
MEDIUM = "54 MiB"
LARGE = "289 MiB"
MANY = "10,000 tensors"
TRANSFORMERS = {SMALL: (64, 2), MEDIUM: (256, 6), LARGE: (512, 8)}  # width and depth
ROUNDS = {SMALL: 41, MEDIUM: 15, LARGE: 9, MANY: 5}


def layers(width, depth):
    return nn.Sequential(*(nn.TransformerEncoderLayer(width, 4, 4 * width) for _ in range(depth)))


def transformer(size, device="cpu"):
    """A model and its AdamW, one step into training."""
    model = layers(*TRANSFORMERS[size]).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    train_a_step(model, optimizer)
    return model, optimizer


def train_a_step(model, optimizer):
    """Change every tensor of both."""
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    optimizer.step()
    optimizer.zero_grad()  # or a checkpoint would hold the gradients too


def state_of(model, optimizer):
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}


def build(size):
    if size == MANY:
        return {f"tensor{index}": torch.randn(16) for index in range(10_000)}
    return state_of(*transformer(size))


def flat(state, prefix=""):
    """The tensors alone, by dotted name, which is all that safetensors can store."""
    found = {}
    for key, value in state.items():
        if isinstance(value, dict):
            found |= flat(value, f"{prefix}{key}.")
        elif isinstance(value, torch.Tensor):
            found[f"{prefix}{key}"] = value
    return found


def mebibytes(state):
    return sum(tensor.nbytes for tensor in flat(state).values()) / MIB
