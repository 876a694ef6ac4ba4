"""Compare states exactly: types, order and bits."""

import argparse
import datetime as dt
import struct
from collections import deque

import numpy as np
import torch


def _bits(tensor):
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    if tensor.dtype is torch.complex128:
        tensor = torch.view_as_real(tensor)
    integers = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    return tensor.view(integers[tensor.element_size()]).numpy().tobytes()


def _tensor(value):
    if torch.nn.parameter.is_lazy(value):
        return value.dtype, value.requires_grad
    about = value.dtype, value.shape, value.layout, value.requires_grad
    if value.layout is torch.sparse_coo:
        return about, value.is_coalesced(), _bits(value._indices()), _bits(value._values())
    if value.layout is not torch.strided:
        return about, _bits(value.values()), _bits(value.to_dense())
    if value.is_quantized:
        return about, value.qscheme(), _bits(value.int_repr()), _bits(value.dequantize())
    return about, _bits(value)


def _content(value):
    if isinstance(value, torch.Tensor):
        return _tensor(value)
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype, value.shape, value.tobytes()
    if isinstance(value, dict):
        factory, attributes = getattr(value, "default_factory", 0), getattr(value, "__dict__", 0)
        return [exactly(item) for item in value.items()], factory, exactly(attributes)
    if isinstance(value, argparse.Namespace):
        return exactly(vars(value))
    if isinstance(value, list | tuple | deque):
        return [exactly(item) for item in value], getattr(value, "maxlen", None)
    if isinstance(value, set | frozenset):
        return sorted(repr(exactly(item)) for item in value)
    if isinstance(value, float | complex):
        return struct.pack("dd", value.real, value.imag)
    return repr(value) if isinstance(value, dt.datetime | dt.time | range) else value


def exactly(value):
    """Something that is equal only for states that nothing can tell apart."""
    return type(value), _content(value)
