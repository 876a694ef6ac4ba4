"""Put a state together from its tagged tree and its tensors: the inverse of `encode`.

`tree` decodes the containers and plain values. This adds all that takes torch or NumPy.
"""

import ast
import json
import struct
import zoneinfo
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np
import torch

from trialstore._errors import CorruptStateError, TrialStoreError, UnsupportedStateError
from trialstore._format import blocks, documents, encode, header, scalars
from trialstore._format.tensors import CPU, TORCH_SCALARS, checked_sparse, copyable, torch_constant
from trialstore._format.tree import TreeDecoder, pairs_in

_MALFORMED = (*documents.MALFORMED, SyntaxError, StopIteration, struct.error)
_NOT_HERE = (scalars.UnknownName, zoneinfo.ZoneInfoNotFoundError)
_torch_dtype = torch_constant(torch.dtype)


def parse_tree(label: str, text: str, only: Collection[str] | None = None) -> Any:
    """The tree, cut down to the top-level keys in `only`."""
    try:
        tree = json.loads(text)
        if only is not None:
            pairs = pairs_in(tree["dict"])
            tree = {"dict": [x for pair in pairs if pair[0] in only for x in pair]}
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise CorruptStateError(f"{label} is damaged: its tree is malformed.") from error
    return tree


def tensor_names(tree: Any) -> Iterator[str]:
    """The name of each stored tensor that a tree uses, in no order."""
    nodes = [tree]
    while nodes:
        node = nodes.pop()
        if type(node) is dict:
            name = node.get("tensor", node.get("ndarray"))
            if type(name) is str:
                yield name
            nodes += node.values()
        elif type(node) is list:
            nodes += node


def decode(label: str, tree: Any, tensors: dict[str, torch.Tensor], allow_pickle: bool) -> Any:
    """Build the state. It empties `tensors`, so that one which is rearranged isn't held twice."""
    return _run(_Decoder(label, tensors, encode.unpickle if allow_pickle else None), label, tree)


def rehearse(label: str, tree: Any, tensors: dict[str, torch.Tensor]) -> None:
    """Raise what `decode` would, short of opening any pickle."""
    _run(_Decoder(label, tensors, lambda data, inside: object()), label, tree)


def _run(decoder: "_Decoder", label: str, tree: Any) -> Any:
    """Decode, and tell a malformed tree from one that only this machine can't load."""
    try:
        return decoder.value(tree)
    except (TrialStoreError, MemoryError):
        raise
    except Exception as error:
        if isinstance(error, _MALFORMED) and not isinstance(error, _NOT_HERE):
            why = f"its tree is malformed ({error!r:.200})"
            raise CorruptStateError(f"{label} is damaged: {why}.") from error
        raise _not_here(label, error) from error


def _not_here(label: str, error: Exception) -> UnsupportedStateError:
    """The error for what another machine may load. A run must not set that file aside."""
    return UnsupportedStateError(f"Cannot load {label} here: {error!r:.300}.")


def _numpy_dtype(text: str) -> Any:
    if len(text) > encode.LONGEST_DTYPE:
        raise ValueError(f"a dtype of over {encode.LONGEST_DTYPE} characters")
    descr = ast.literal_eval(text)
    try:
        dtype = np.lib.format.descr_to_dtype(descr)
    except TypeError as error:  # such as a float128, which not every processor has
        raise scalars.UnknownName(error) from error
    if dtype.hasobject:
        raise ValueError("an array of pointers")
    return dtype


def _in_fortran_order(array: Any) -> Any:
    # NumPy visits every item and field, even if they hold no bytes and so may be countless.
    if not array.nbytes:
        raise ValueError("an array in Fortran's order that holds no bytes")
    if array.dtype.fields is None:
        return np.asfortranarray(array)
    return np.asfortranarray(array.view(f"V{array.itemsize}")).view(array.dtype)


class _Decoder(TreeDecoder):
    """Decodes every kind of node. Without `unpickle`, it refuses a pickle."""

    def __init__(
        self, label: str, tensors: dict[str, torch.Tensor], unpickle: Callable[..., Any] | None
    ) -> None:
        super().__init__(label)
        self._raw = tensors
        self._unpickle = unpickle
        self._made: dict[Any, Any] = {}  # so that tied tensors come back as one

    def _other(self, node: Any, tag: str) -> Any:
        if (method := _METHODS.get(tag)) is not None:
            return method(self, node, tag)
        if tag not in TORCH_SCALARS.decoders:
            raise ValueError(f"an unknown tag, {tag}")
        return TORCH_SCALARS.decoders[tag](node[tag])

    def _row_of_bytes(self, name: str) -> Any:
        tensor = self._raw.pop(name)
        if tensor.dtype is not torch.uint8 or tensor.dim() != 1:
            raise ValueError(f"tensor {name} is not a row of bytes")
        return tensor.numpy()

    def _numpy_value(self, node: Any, tag: str) -> Any:
        if tag == "numpy.dtype":
            return _numpy_dtype(node[tag])
        return np.ndarray((), _numpy_dtype(node["dtype"]), bytearray.fromhex(node[tag]))[()]

    def _array(self, node: Any, tag: str) -> Any:
        name = node[tag]
        if (tag, name) not in self._made:
            array = self._typed_array(node) if "dtype" in node else self._raw.pop(name).numpy()
            self._made[tag, name] = _in_fortran_order(array) if "fortran" in node else array
        return self._made[tag, name]

    def _typed_array(self, node: Any) -> Any:
        data = self._row_of_bytes(node["ndarray"])
        shape = node["shape"]
        if not header.is_shape(shape):
            raise ValueError("an array's shape is not sizes within the limits")
        array = np.ndarray(shape, _numpy_dtype(node["dtype"]), data)
        if array.nbytes != data.nbytes:
            raise ValueError("an array does not fit its bytes")
        return array

    def _tensor(self, node: Any, tag: str) -> Any:
        """A tensor of any layout. Nodes that name one stored tensor give one object."""
        if tag == "tensor":
            if (tensor := self._made.get(node[tag])) is None:
                tensor = self._made[node[tag]] = self._dense(node)
        else:
            tensor = self._sparse(node) if tag == "sparse" else self._quantized(node)
        if "parameter" not in node and "requires_grad" not in node:
            return tensor
        # Each keeps the plain tensor too, so that its id is not used again.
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
        layout = torch_constant(torch.layout)(node["sparse"])
        parts = [self.value(part) for part in node["parts"]]
        return checked_sparse(layout, parts, node["shape"], node.get("coalesced"))

    def _quantized(self, node: Any) -> torch.Tensor:
        # Never a tied tensor, so that a short tree can't ask for many copies of a large one.
        integers = self._dense(node["quantized"])
        dtype = _torch_dtype(node["dtype"])
        if dtype not in (torch.qint8, torch.quint8, torch.qint32):
            raise ValueError(f"quantized values of type {dtype}")
        zeros = torch.zeros(integers.shape, dtype=torch.float32, device=CPU)
        scale = self.value(node["scale"])
        zero_point = self.value(node["zero_point"])
        if "axis" in node:
            tensor = torch.quantize_per_channel(zeros, scale, zero_point, node["axis"], dtype)
        else:
            tensor = torch.quantize_per_tensor(zeros, scale, zero_point, dtype)
        if tensor.element_size() != integers.element_size():
            raise ValueError("quantized values of the wrong width")
        blocks.copy(tensor.data_ptr(), integers.contiguous().data_ptr(), integers.nbytes)
        return tensor

    def _pickle(self, node: Any, tag: str) -> Any:
        if self._unpickle is None:
            raise UnsupportedStateError(
                f"{self._label} holds a pickled {node.get('type')}, and loading that can run any "
                "code. If you trust the file, pass allow_pickle=True."
            )
        data = self.value(node[tag])
        inside = self._values(node["tensors"])
        try:
            return self._unpickle(data, inside)
        except MemoryError:
            raise
        except Exception as error:
            raise _not_here(self._label, error) from error


_METHODS: dict[str, Callable[[_Decoder, Any, str], Any]] = {
    "ndarray": _Decoder._array,
    "lazy": _Decoder._lazy,
    "pickle": _Decoder._pickle,
    **dict.fromkeys(("tensor", "sparse", "quantized"), _Decoder._tensor),
    **dict.fromkeys(("numpy.scalar", "numpy.dtype"), _Decoder._numpy_value),
}
