"""Take a state apart into a tagged JSON tree and its tensors.

Types are matched exactly, because a subclass would come back as its base. Whatever `decode` could
not give back is refused here, by its key path.
"""

import argparse
import io
import pickle
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import torch

from trialstore._errors import UnsupportedStateError
from trialstore._format import header, scalars, tensors
from trialstore._format.container import Piece, Snapshot
from trialstore._format.tree import FACTORIES

_SCALARS = scalars.PLAIN.encoders | tensors.TORCH_SCALARS.encoders
SPARSE_PARTS = {
    torch.sparse_csr: ("crow_indices", "col_indices", "values"),
    torch.sparse_bsr: ("crow_indices", "col_indices", "values"),
    torch.sparse_csc: ("ccol_indices", "row_indices", "values"),
    torch.sparse_bsc: ("ccol_indices", "row_indices", "values"),
}
_NATIVE_ARRAYS = frozenset(map(np.dtype, "? u1 i1 u2 i2 f2 u4 i4 f4 u8 i8 f8".split()))  # noqa: SIM905
LONGEST_DTYPE = 100_000  # parsing one takes hundreds of times its length in memory
_LONGEST_INLINE_BYTES = 256
_NOT_NAMES = frozenset({"", "__metadata__"})
_INFINITY = float("inf")
_SHARDED = (
    "a {} is spread over several ranks. A run saves the DTensors in what it tracks, outside any "
    "pickle. Otherwise, save the whole tensor"
)


class _NotPlain(Exception):
    """Only pickle can store this value."""


StandIn = Callable[[Any], Any]  # gives what to save in place of a DTensor


def encode(
    state: Any,
    *,
    allow_pickle: bool,
    info: dict[str, Any] | None = None,
    stand_in: StandIn | None = None,
) -> Snapshot:
    """Take `state` apart without copying a tensor. Raises UnsupportedStateError."""
    encoder = _Encoder(allow_pickle, stand_in)
    tree = partial(header.dumps, encoder.node(state))
    return Snapshot(tree, list(encoder.pieces.values()), info or {})


def is_plain(value: Any) -> bool:
    """Whether a run can save it without pickle."""
    try:
        _Encoder(allow_pickle=False, stand_in=lambda tensor: None).node(value)
    except UnsupportedStateError:
        return False
    return True


class _Encoder:
    """One walk over a state. It gives the tree's nodes, and gathers the tensors in `pieces`."""

    def __init__(self, allow_pickle: bool, stand_in: StandIn | None) -> None:
        self._stand_in = stand_in
        self.pieces: dict[str, Piece] = {}
        self._allow_pickle = allow_pickle
        self._path: list[Any] = []
        self._prefix: str | None = None  # the label of all but the last key of the path
        self._parents: list[Any] = []
        # By where a tensor lies, which finds tied weights. The first flat one goes by its address.
        self._by_memory: dict[Any, Piece] = {}
        self._arrays: dict[int, tuple[Any, dict[str, Any]]] = {}

    def node(self, value: Any) -> Any:
        """The tree's node for any value. JSON's own values stand for themselves."""
        kind = type(value)
        if (
            value is None
            or kind is bool
            or (kind is str and (value.isascii() or _is_unicode(value)))
            or (kind is int and -(2**63) <= value < 2**63)
            or (kind is float and -_INFINITY < value < _INFINITY)
        ):
            return value
        try:
            if (method := _METHODS.get(kind)) is not None:
                return method(self, value)
            return self._other(value)
        except _NotPlain as reason:
            return self._pickle(value, str(reason))

    def _other(self, value: Any) -> Any:
        """The node of a value whose type has no method: a scalar, or a DTensor's stand-in."""
        kind = type(value)
        if kind in _SCALARS:
            tag, convert = _SCALARS[kind]
            try:
                return {tag: convert(value)}
            except ValueError as error:
                raise _NotPlain(f"{error}. Convert it") from None
        if kind.__name__ == "DTensor" and self._stand_in is not None:
            try:
                other = self._stand_in(value)
            except UnsupportedStateError as error:
                raise self._refuse(str(error)) from None
            return self.node(other)
        if _is_sharded(value):
            raise self._refuse(_SHARDED.format(kind.__name__))
        if isinstance(value, np.generic) and kind.__module__ == "numpy":
            array = np.asarray(value)
            data = array.tobytes().hex()
            return {"numpy.scalar": data, "dtype": _descr(array.dtype)}
        if isinstance(value, np.dtype):
            return {"numpy.dtype": _descr(value)}
        if callable(getattr(kind, "state_dict", None)):
            why = f"{kind.__name__} is not plain data. Save its state_dict()"
            # Pickled, it would come back as a copy, which is seldom what goes on being trained.
            raise _NotPlain(why) if self._allow_pickle else self._refuse(f"{why}, or track it")
        raise _NotPlain(
            f"{kind.__name__} is not plain data. Turn it into dicts, lists, numbers and tensors"
        )

    def _refuse(self, why: str) -> UnsupportedStateError:
        keys = [f"[{key!r}]" for key in self._path]
        path = "".join(keys if len(keys) <= 12 else [*keys[:8], "...", *keys[-2:]])
        return UnsupportedStateError(f"Cannot save state{path}: {why}.")

    def _children(self, parent: Any, items: Iterable[tuple[Any, Any]], keyed: bool) -> list[Any]:
        """The nodes of a container's items. With `keyed`, each key comes before its value."""
        if len(self._parents) >= header.MAX_DEPTH:
            ids = [id(ancestor) for ancestor in self._parents]
            for depth, ancestor in enumerate(ids):
                if ancestor in ids[:depth]:
                    del self._path[depth:]
                    raise self._refuse(
                        "it contains itself. Leave out the reference that leads back"
                    )
            raise self._refuse(f"it is nested more than {header.MAX_DEPTH} levels deep. Flatten it")
        nodes: list[Any] = []
        path = self._path
        node = self.node
        by_memory = self._by_memory
        pieces = self.pieces
        codes = tensors.CODES
        sizes = header.ITEM_SIZES
        self._parents.append(parent)
        path.append(None)
        prefix = self._prefix
        self._prefix = None
        for key, value in items:
            path[-1] = key
            is_name = type(key) is str and key.isascii()
            if keyed:
                nodes.append(key if is_name else node(key))
            # `_tensor` for the usual one, with no call of ours: this is most of a save's stall.
            if (
                type(value) is torch.Tensor
                and (code := codes.get(value.dtype))
                and value.is_cpu
                and value.layout is torch.strided
                and not (value.is_nested or value.requires_grad or value.is_neg())
                and value.is_contiguous()
                and (address := value.data_ptr()) > value.storage_offset() * sizes[code]
                and address not in by_memory
            ):
                if self._prefix is None:
                    self._prefix = self._label_of_parent()
                name = self._prefix + (key if is_name else _label(key))
                if name in pieces or name in _NOT_NAMES:
                    name = self._new_name()
                piece = Piece(name, code, value.shape, value.nbytes, address, value)
                by_memory[address] = piece
                pieces[name] = piece
                nodes.append({"tensor": name})
            else:
                nodes.append(node(value))
        path.pop()
        self._parents.pop()
        self._prefix = prefix
        return nodes

    def _list(self, value: Any) -> list[Any]:
        return self._children(value, enumerate(value), keyed=False)

    def _collection(self, value: Any) -> Any:
        return {type(value).__name__: self._list(value)}

    def _deque(self, value: deque[Any]) -> Any:
        return {"deque": self._list(value), "maxlen": value.maxlen}

    def _mapping(self, value: Any) -> Any:
        node: dict[str, Any] = {type(value).__name__: None}
        if type(value) is defaultdict:
            factory = value.default_factory
            node["factory"] = name = getattr(factory, "__name__", None)
            if factory is not FACTORIES.get(name or ""):
                raise _NotPlain("this defaultdict's factory is not a builtin. Make it a dict")
        node[type(value).__name__] = self._children(value, value.items(), keyed=True)
        # A state_dict keeps its `_metadata` here.
        if attributes := getattr(value, "__dict__", None):
            node["attributes"] = self._children(value, attributes.items(), keyed=True)
        return node

    def _namespace(self, value: argparse.Namespace) -> Any:
        return {"Namespace": self._children(value, vars(value).items(), keyed=True)}

    def _bytes(self, value: bytes | bytearray) -> Any:
        if len(value) <= _LONGEST_INLINE_BYTES:
            return {type(value).__name__: value.hex()}
        return {type(value).__name__: {"tensor": self._raw(np.frombuffer(value, np.uint8))}}

    def _label_of_parent(self) -> str:
        return "".join([f"{_label(key)}." for key in self._path[:-1]])

    def _new_name(self, part: str = "") -> str:
        """A name for the tensor at the present path, which no other tensor has."""
        base = part
        if self._path:
            if self._prefix is None:
                self._prefix = self._label_of_parent()
            base = self._prefix + _label(self._path[-1]) + (part and f".{part}")
        name = base = base or "state"
        while name in self.pieces or name in _NOT_NAMES:
            name = f"{base}#{len(self.pieces)}" if name == base else f"{name}#"
        return name

    def _raw(self, array: Any) -> str:
        """Add a C-contiguous array of a native dtype, without copying it."""
        code = tensors.CODES[getattr(torch, array.dtype.name)]
        name = self._new_name()
        self.pieces[name] = Piece(name, code, array.shape, array.nbytes, array.ctypes.data, array)
        return name

    def _array(self, value: Any) -> Any:
        if id(value) in self._arrays:
            return self._arrays[id(value)][1]
        node: dict[str, Any] = {"ndarray": None}
        dense = value if value.flags.c_contiguous else value.copy(order="C")
        if value.dtype not in _NATIVE_ARRAYS or value.dtype.metadata:
            node["dtype"] = _descr(value.dtype)
            node["shape"] = list(value.shape)
            dense = dense.reshape(-1).view(np.uint8) if dense.nbytes else np.empty(0, np.uint8)
        if value.flags.f_contiguous and not value.flags.c_contiguous and value.nbytes:
            node["fortran"] = True
        node["ndarray"] = self._raw(dense)
        self._arrays[id(value)] = value, node
        return node

    def _tensor(self, value: torch.Tensor) -> Any:
        if value.is_nested:
            raise self._refuse("a nested tensor can't be stored. Save its unbind()")
        if value.is_meta:
            raise self._refuse(
                "a tensor on the meta device has no values. Move it to a real device, or leave "
                "it out"
            )
        if value.layout is not torch.strided:
            node = self._sparse(value.detach())
        elif value.is_quantized:
            node = self._quantized(value)
        else:
            node = self._dense(value)
        if value.requires_grad:
            node["requires_grad"] = True
        if type(value) is not torch.Tensor:
            node["parameter"] = True
        return node

    def _lazy(self, value: torch.Tensor) -> Any:
        """A tensor of a lazy layer that has not run yet, so it has no shape or values."""
        return {
            "lazy": "parameter" if isinstance(value, torch.nn.Parameter) else "buffer",
            "dtype": tensors.torch_name(value.dtype),
            "requires_grad": value.requires_grad,
        }

    def _dense(self, value: torch.Tensor, part: str = "") -> dict[str, Any]:
        """The node of a strided tensor. Tensors that are tied share one piece."""
        address = value.data_ptr()
        dtype = value.dtype
        stride = value.stride()
        # A view of freed memory lies at its offset from address 0.
        if address == value.storage_offset() * dtype.itemsize and value.numel():
            raise self._refuse(
                "this tensor's memory has been freed. Save it while it has its values"
            )
        memory: Any = address, dtype, value.shape
        if tensors.is_flat(value) and (code := tensors.CODES.get(dtype)):
            first = self._by_memory.get(address)
            if first is None or (first.dtype, first.shape) == (code, value.shape):
                memory = address
        else:
            memory += stride, value.device, value.is_conj(), value.is_neg()
        if not address or (piece := self._by_memory.get(memory)) is None:
            name = self._new_name(part)
            piece = tensors.piece_of(name, value)
            self._by_memory[memory] = piece
            self.pieces[name] = piece
        node: dict[str, Any] = {"tensor": piece.name}
        if dtype not in tensors.CODES:
            node["dtype"] = tensors.torch_name(dtype)
        if not value.is_contiguous() and 0 not in stride:
            # Kernels pick their order of summation by layout, so channels_last must come back.
            order = sorted(range(value.dim()), key=lambda dim: -stride[dim])
            if value.permute(order).is_contiguous():
                node["stride"] = list(stride)
        return node

    def _sparse(self, value: torch.Tensor) -> dict[str, Any]:
        shape = list(value.shape)
        node: dict[str, Any] = {"sparse": tensors.torch_name(value.layout), "shape": shape}
        if value.layout is torch.sparse_coo:
            # The public accessors refuse a tensor that has duplicate indices.
            parts = {"indices": value._indices(), "values": value._values()}
            node["coalesced"] = value.is_coalesced()
        elif value.layout in SPARSE_PARTS:
            parts = {name: getattr(value, name)() for name in SPARSE_PARTS[value.layout]}
        else:
            raise self._refuse(f"the layout {value.layout} can't be stored. Save its to_dense()")
        try:
            tensors.checked_sparse(value.layout, [*parts.values()], shape, node.get("coalesced"))
        except RuntimeError as error:
            raise self._refuse(f"this sparse tensor's indices are invalid ({error})") from None
        return {**node, "parts": [self._dense(part, name) for name, part in parts.items()]}

    def _quantized(self, value: torch.Tensor) -> dict[str, Any]:
        if value.dtype not in (torch.qint8, torch.quint8, torch.qint32):
            raise self._refuse(f"{value.dtype} can't be stored. Save its dequantize()")
        node: dict[str, Any] = {"quantized": self._dense(value.int_repr().contiguous())}
        node["dtype"] = tensors.torch_name(value.dtype)
        if value.qscheme() == torch.per_tensor_affine:
            return {**node, "scale": value.q_scale(), "zero_point": value.q_zero_point()}
        node["scale"] = self._dense(value.q_per_channel_scales(), "scale")
        node["zero_point"] = self._dense(value.q_per_channel_zero_points(), "zero_point")
        return {**node, "axis": value.q_per_channel_axis()}

    def _pickle(self, value: Any, why: str) -> Any:
        """The node of a value that is not plain data, or else an error that says `why`."""
        if not self._allow_pickle:
            raise self._refuse(f"{why}, or pass allow_pickle=True") from None
        # Tensors stay outside the pickle, so that they load without the device they were on.
        inside: dict[int, torch.Tensor] = {}

        class TensorlessPickler(pickle.Pickler):
            """Writes a tensor's position in `inside` in its stead."""

            def persistent_id(self, obj: Any) -> int | None:
                if _is_sharded(obj):
                    raise TypeError(_SHARDED.format(type(obj).__name__))
                if type(obj) not in (torch.Tensor, torch.nn.Parameter):
                    return None
                inside.setdefault(id(obj), obj)
                return positions.setdefault(id(obj), len(positions))

        positions: dict[int, int] = {}
        stream = io.BytesIO()
        try:
            TensorlessPickler(stream, protocol=4).dump(value)
            unpickle(stream.getvalue(), list(inside.values()))
        except Exception as error:
            why = f"{type(value).__name__} does not survive pickling ({error})"
            raise self._refuse(why) from error
        return {
            "pickle": self._bytes(stream.getvalue()),
            "type": type(value).__name__,
            "tensors": self._list(list(inside.values())),
        }


def unpickle(data: bytes, inside: list[torch.Tensor]) -> Any:
    """Load a pickle whose tensors were stored beside it, as `inside`."""

    class Unpickler(pickle.Unpickler):
        """Puts each tensor back for its position."""

        def persistent_load(self, position: Any) -> Any:
            return inside[position]

    return Unpickler(io.BytesIO(data)).load()


def _is_sharded(value: Any) -> bool:
    # By name, because torch.distributed.tensor is slow to import.
    homes = (kind.__module__ for kind in type(value).__mro__)
    return isinstance(value, torch.Tensor) and any(
        h.startswith("torch.distributed.") for h in homes
    )


def _is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def _label(key: Any) -> str:
    """A key as one part of a tensor's name."""
    if type(key) is str:
        return key if key.isascii() else key.encode(errors="replace").decode()
    if isinstance(key, tuple):
        return ",".join(map(_label, key))
    return str(key) if isinstance(key, int) and abs(key) < 2**64 else type(key).__name__


def _descr(dtype: Any) -> Any:
    """A NumPy dtype as text that gives the same dtype back."""
    if not dtype.hasobject and not dtype.metadata and dtype.kind != "T":
        descr = np.lib.format.dtype_to_descr(dtype)
        if np.lib.format.descr_to_dtype(descr) == dtype and len(repr(descr)) <= LONGEST_DTYPE:
            return repr(descr)
    raise _NotPlain(f"NumPy's dtype {dtype!s:.200} is not plain data. Use a list")


_METHODS: dict[type, Callable[[_Encoder, Any], Any]] = {
    torch.Tensor: _Encoder._tensor,
    torch.nn.Parameter: _Encoder._tensor,
    torch.nn.UninitializedParameter: _Encoder._lazy,
    torch.nn.UninitializedBuffer: _Encoder._lazy,
    np.ndarray: _Encoder._array,
    list: _Encoder._list,
    deque: _Encoder._deque,
    argparse.Namespace: _Encoder._namespace,
    **dict.fromkeys((tuple, set, frozenset), _Encoder._collection),
    **dict.fromkeys((dict, OrderedDict, Counter, defaultdict), _Encoder._mapping),
    **dict.fromkeys((bytes, bytearray), _Encoder._bytes),
}
