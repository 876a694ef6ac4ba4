"""Put a state together from its tagged tree and its tensors: the inverse of `encode`."""

import argparse
import ast
import json
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np
import torch

from trialstore._errors import CorruptStateError, TrialStoreError, UnsupportedStateError
from trialstore._format import blocks, encode, header, scalars
from trialstore._format.tensors import CPU, checked_sparse, copyable

_torch_dtype = scalars.torch_constant(torch.dtype)


def parse_tree(label: str, text: str, only: Collection[str] | None = None) -> Any:
    """The tree, cut down to the top-level keys in `only`."""
    try:
        tree = json.loads(text)
        if only is not None:
            pairs = _pairs(tree["dict"])
            tree = {"dict": [x for pair in pairs if pair[0] in only for x in pair]}
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise CorruptStateError(f"{label} is damaged: its tree is malformed.") from error
    return tree


def tensor_names(node: Any) -> Iterator[str]:
    if type(node) is dict:
        if (name := node.get("tensor", node.get("ndarray"))) is not None:
            yield name
        node = list(node.values())
    if type(node) is list:
        for child in node:
            yield from tensor_names(child)


def decode(label: str, tree: Any, tensors: dict[str, torch.Tensor], allow_pickle: bool) -> Any:
    """Takes the tensors out of `tensors`, so that one which needs rearranging isn't held twice."""
    try:
        return _Decoder(label, tensors, allow_pickle).value(tree)
    except (TrialStoreError, MemoryError):
        raise
    except Exception as error:
        # The checksums have passed, so this is no damage: a run must not set the file aside.
        raise UnsupportedStateError(f"Cannot load {label} here: {error!r}.") from error


def _pairs(flat: list[Any]) -> Iterator[tuple[Any, Any]]:
    return zip(flat[::2], flat[1::2], strict=True)


def _numpy_dtype(text: str) -> Any:
    dtype = np.lib.format.descr_to_dtype(ast.literal_eval(text))
    if dtype.hasobject:
        raise ValueError("an array of pointers")
    return dtype


class _Decoder:
    def __init__(self, label: str, tensors: dict[str, torch.Tensor], allow_pickle: bool) -> None:
        self._label, self._raw, self._allow_pickle = label, tensors, allow_pickle
        self._made: dict[Any, Any] = {}  # so that tied tensors come back as one
        self._depth = 0

    def value(self, node: Any) -> Any:
        kind = type(node)
        if kind is list:
            return self._values(node)
        if kind is not dict:
            return node
        tag = next(iter(node))
        if (method := _METHODS.get(tag)) is not None:
            return method(self, node, tag)
        return scalars.DECODERS[tag](node[tag])

    def _values(self, nodes: list[Any]) -> list[Any]:
        self._depth += 1
        if self._depth > header.MAX_DEPTH:
            raise CorruptStateError(
                f"{self._label} is nested more than {header.MAX_DEPTH} levels deep."
            )
        values = [self.value(n) if type(n) in (dict, list) else n for n in nodes]
        self._depth -= 1
        return values

    def _collection(self, node: Any, tag: str) -> Any:
        items = self._values(node[tag])
        return deque(items, node["maxlen"]) if tag == "deque" else encode.FACTORIES[tag](items)

    def _mapping(self, node: Any, tag: str) -> Any:
        items = dict(_pairs(self._values(node[tag])))
        if tag == "dict":
            return items
        if tag == "defaultdict":
            return defaultdict(node["factory"] and encode.FACTORIES[node["factory"]], items)
        if tag == "Namespace":
            namespace = argparse.Namespace()
            vars(namespace).update(items)
            return namespace
        mapping = Counter(items) if tag == "Counter" else OrderedDict(items)
        if "attributes" in node:
            vars(mapping).update(_pairs(self._values(node["attributes"])))
        return mapping

    def _bytes(self, node: Any, tag: str) -> Any:
        data = node[tag]
        data = bytes.fromhex(data) if type(data) is str else self._raw.pop(data["tensor"]).numpy()
        return encode.FACTORIES[tag](data)

    def _numpy_value(self, node: Any, tag: str) -> Any:
        if tag == "numpy.dtype":
            return _numpy_dtype(node[tag])
        return np.ndarray((), _numpy_dtype(node["dtype"]), bytearray.fromhex(node[tag]))[()]

    def _array(self, node: Any, tag: str) -> Any:
        name = node[tag]
        if name not in self._made:
            array = self._raw.pop(name).numpy()
            if "dtype" in node:
                array = np.ndarray(node["shape"], _numpy_dtype(node["dtype"]), array)
            self._made[name] = np.asfortranarray(array) if "fortran" in node else array
        return self._made[name]

    def _tensor(self, node: Any, tag: str) -> Any:
        if tag == "tensor":
            if (tensor := self._made.get(node[tag])) is None:
                tensor = self._made[node[tag]] = self._dense(node)
        else:
            tensor = self._sparse(node) if tag == "sparse" else self._quantized(node)
        if "parameter" not in node and "requires_grad" not in node:
            return tensor
        key = id(tensor), "parameter" in node, "requires_grad" in node
        if key not in self._made:
            if "parameter" in node:
                self._made[key] = torch.nn.Parameter(tensor, "requires_grad" in node), tensor
            else:
                self._made[key] = tensor.detach().requires_grad_(), tensor
        return self._made[key][0]

    def _lazy(self, node: Any, tag: str) -> Any:
        is_parameter = node[tag] == "parameter"
        kind: Any = (
            torch.nn.UninitializedParameter if is_parameter else torch.nn.UninitializedBuffer
        )
        return kind(node["requires_grad"], CPU, _torch_dtype(node["dtype"]))

    def _dense(self, node: Any) -> torch.Tensor:
        tensor = self._raw.pop(node["tensor"])
        if "dtype" in node:
            dtype = _torch_dtype(node["dtype"])
            if not tensor.numel():
                return tensor.new_empty(0).view(dtype).view(tensor.shape[:-1])
            tensor = tensor.view(dtype).squeeze(-1)
        if "stride" in node:
            order = sorted(range(tensor.dim()), key=lambda dim: -node["stride"][dim])
            laid_out = copyable(tensor).permute(order).contiguous().view(tensor.dtype)
            tensor = laid_out.as_strided(tensor.shape, node["stride"])
        return tensor

    def _sparse(self, node: Any) -> torch.Tensor:
        layout = scalars.torch_constant(torch.layout)(node["sparse"])
        parts = [self.value(part) for part in node["parts"]]
        return checked_sparse(layout, parts, node["shape"], node.get("coalesced"))

    def _quantized(self, node: Any) -> torch.Tensor:
        integers, dtype = self.value(node["quantized"]), _torch_dtype(node["dtype"])
        zeros = torch.zeros(integers.shape, dtype=torch.float32, device=CPU)
        scale, zero_point = self.value(node["scale"]), self.value(node["zero_point"])
        if "axis" in node:
            tensor = torch.quantize_per_channel(zeros, scale, zero_point, node["axis"], dtype)
        else:
            tensor = torch.quantize_per_tensor(zeros, scale, zero_point, dtype)
        if tensor.element_size() != integers.element_size():
            raise ValueError("quantized values of the wrong width")
        blocks.copy(tensor.data_ptr(), integers.contiguous().data_ptr(), integers.nbytes)
        return tensor

    def _pickle(self, node: Any, tag: str) -> Any:
        if not self._allow_pickle:
            raise UnsupportedStateError(
                f"{self._label} holds a pickled {node['type']}, and loading that can run any code. "
                "If you trust the file, pass allow_pickle=True."
            )
        return encode.unpickle(self.value(node[tag]), self._values(node["tensors"]))


_METHODS: dict[str, Callable[[_Decoder, Any, str], Any]] = {
    "ndarray": _Decoder._array,
    "lazy": _Decoder._lazy,
    "pickle": _Decoder._pickle,
    **dict.fromkeys(("tensor", "sparse", "quantized"), _Decoder._tensor),
    **dict.fromkeys(("tuple", "set", "frozenset", "deque"), _Decoder._collection),
    **dict.fromkeys(
        ("dict", "OrderedDict", "Counter", "defaultdict", "Namespace"), _Decoder._mapping
    ),
    **dict.fromkeys(("bytes", "bytearray"), _Decoder._bytes),
    **dict.fromkeys(("numpy.scalar", "numpy.dtype"), _Decoder._numpy_value),
}
