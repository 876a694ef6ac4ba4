"""Where parameters and their optimizers' states lie in memory, to know them in a snapshot."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from trialstore._torch.base import sharding, trees


def has_tensor_of(nbytes: int, obj: Any) -> bool:
    """Whether it is a module with a parameter or a buffer of at least that size."""
    if not isinstance(obj, nn.Module):
        return False
    tensors = [each for each in (*obj.parameters(), *obj.buffers()) if not is_lazy(each)]
    return any(tensor.numel() * tensor.itemsize >= nbytes for tensor in tensors)


def memory_of(objects: Mapping[str, Any]) -> set[int]:
    """Where the tensors lie that training is sure to change."""
    found: list[Any] = []
    for obj in objects.values():
        if isinstance(obj, nn.Module):
            found += [p for p in obj.parameters() if p.is_leaf and p.grad is not None]
        elif isinstance(obj, Optimizer):
            if sharding.is_zero(obj):
                found += [p for g in obj.param_groups for p in g["params"] if p.requires_grad]
                obj = vars(obj)["optim"]
            found += [p for p, state in obj.state.items() if state]
            found += trees.tensors(list(obj.state.values())).values()
    shards = (sharding.local(t) for t in found if isinstance(t, torch.Tensor))
    return {tensor.data_ptr() for tensor in shards if tensor.layout is torch.strided}
