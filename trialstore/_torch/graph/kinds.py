"""Sort objects into the kinds that are watched in different ways, and see what each holds."""

from __future__ import annotations

import array
import datetime
import enum
import functools
import gc
import io
import pathlib
import random
import sys
import types
import weakref
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from enum import Enum, auto
from itertools import filterfalse
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

from trialstore._format import scalars, tensors
from trialstore._frames import variables
from trialstore._torch.base import attributes, naming
from trialstore._torch.rng import GENERATORS


class Kind(Enum):
    """How an object is watched and saved."""

    CONSTANT = auto()  # a value that can't change, and is stored as it is
    TEXT = auto()  # the same, but it may be a secret, so it is stored only if the loop made it
    FIXED = auto()  # a class, a module or the like, which is only ever referred to
    HANDLE = auto()  # a file, a lock, a logger or the like, which is left alone
    TENSOR = auto()
    ARRAY = auto()
    TABLE = auto()  # a data frame or a series
    RANDOM = auto()  # a generator of random numbers
    ITERATOR = auto()  # one that keeps its position where Python code can't see it
    OPAQUE = auto()  # an object of a compiled class
    CALLABLE = auto()  # a function, a method, a partial, a closure's cell, or a mapping's view
    LAYER = auto()  # a torch module
    OBJECT = auto()  # a container, or an instance of a Python class


class Contents(NamedTuple):
    """What an object holds. A subclass of dict or list may have attributes too."""

    attributes: Mapping[str, Any]
    entries: Mapping[Any, Any] | None = None
    items: Sequence[Any] | None = None


ABSENT: Any = object()  # in place of an attribute or an entry that is not there
INSIDE = ""  # the attribute for the layer in a wrapper, and for the value in a closure's cell
HOOKS = "hooks"  # a layer's hooks are its attributes "hooks.0", "hooks.1" and so on
REQUIRES_GRAD = "requires_grad"  # a tensor has this attribute, and its number of HOOKS
VALUES = (Kind.CONSTANT, Kind.TEXT)
NUMBERS = frozenset({type(None), bool, int, float})
SEQUENCES = (list, tuple, deque, set, frozenset)
BUFFERS = (bytearray, array.array)
IN_MEMORY_FILES = (io.BytesIO, io.StringIO)
# A class whose instances are laid out as one of these keeps nothing out of sight.
PLAIN_BASES = (object, dict, types.SimpleNamespace, *SEQUENCES)

_NOTHING = Contents({})
_SCALARS = scalars.PLAIN.encoders.keys() | tensors.TORCH_SCALARS.encoders.keys()
_OF_BUILTINS: dict[type, Kind] = {
    **dict.fromkeys(NUMBERS, Kind.CONSTANT),
    **dict.fromkeys((dict, *SEQUENCES), Kind.OBJECT),
    **dict.fromkeys((torch.Tensor, nn.Parameter), Kind.TENSOR),
    str: Kind.TEXT,
}
# Weakly, since a class that an objective defines may hold on to that trial's model.
_of_classes: weakref.WeakKeyDictionary[type, Kind] = weakref.WeakKeyDictionary()
_CAN_BE_SUBCLASSED = 1 << 10  # a flag of a class
_HANDLE_MODULES = frozenset(
    """
    _asyncio _csv _io _multiprocessing _queue _socket _sqlite3 _ssl _thread _weakrefset asyncio
    concurrent csv dbm ftplib gzip http logging mmap multiprocessing queue sched select selectors
    shelve smtplib socket sqlite3 ssl subprocess tarfile tempfile threading weakref zipfile
    aim aiohttp alive_progress boto3 botocore clearml codecarbon comet_ml distributed dvclive
    fastprogress filelock fsspec grpc h5py httpx imageio ipykernel IPython ipywidgets lmdb loguru
    matplotlib mlflow neptune plotly progressbar psutil psycopg psycopg2 pymongo redis requests rich
    sacred sqlalchemy structlog swanlab tensorboard tensorboardX tqdm trackio urllib3 visdom wandb
    optuna joblib accelerate.state accelerate.tracking lightning.fabric.loggers
    lightning.pytorch.loggers lightning_fabric.loggers pytorch_lightning.loggers
    torch._C._distributed_c10d torch._dynamo torch._functorch torch._inductor torch.autograd
    torch.cuda.graphs torch.cuda.streams torch.distributed torch.profiler torch.utils.hooks
    torch.utils.tensorboard
    trialstore._backends trialstore._check trialstore._handles trialstore._run trialstore._search
    trialstore._storage trialstore._store
    """.split()  # noqa: SIM905
)
# Their objects are data or rules that never change in place, though some fill caches.
_FIXED_MODULES = frozenset({"pandas", "pyarrow", "re", "sentencepiece", "tiktoken", "tokenizers"})
_FIXED = (
    type,
    enum.Enum,
    random.SystemRandom,
    np.ufunc,
    weakref.ReferenceType,
    *weakref.ProxyTypes,
    types.ModuleType,
    types.BuiltinFunctionType,
    types.CodeType,
    types.FrameType,
    types.TracebackType,
    datetime.tzinfo,
)
_CALLABLES = (
    types.FunctionType,
    types.MethodType,
    types.CellType,
    functools.partial,
    types.MappingProxyType,
)
_LAYERS_OWN = frozenset(vars(nn.Module()))
_HOOK_TABLES = tuple(name for name in vars(nn.Module()) if name.endswith("_hooks"))
# What their state dicts have, what a scheduler adds to its optimizer, and a loader's iterator.
_UNSEEN: dict[type, frozenset[str]] = {
    Optimizer: frozenset({"state", "step", "_opt_called"}),
    DataLoader: frozenset(
        {"_iterator", "next_iter_state", "_initial_iter_for_state_dict", "_num_yielded"}
        | {"dl_state_dict", "end_of_dataloader", "remainder"}  # accelerate's
    ),
}


def is_in(module: str, packages: frozenset[str]) -> bool:
    """Whether a module is one of `packages`, or inside one."""
    while module and module not in packages:
        module = module.rpartition(".")[0]
    return bool(module)


def is_handles_module(module: str) -> bool:
    # `torch.no_grad` is plain, and a function that it decorates holds one.
    return is_in(module, _HANDLE_MODULES) and module != "torch.autograd.grad_mode"


def native_base(kind: type) -> type:
    """The compiled class that lays out the instances of `kind`."""
    for base in kind.__mro__:
        if isinstance(vars(base).get("__new__"), types.BuiltinFunctionType):
            return base
    return object


def kind_of(obj: Any) -> Kind:
    return _OF_BUILTINS.get(type(obj)) or kind_of_class(type(obj))


def kind_of_class(kind: type) -> Kind:
    """The `Kind` of a class's instances."""
    found = _of_classes.get(kind)
    if found is None:
        found = _of_classes[kind] = _classify(kind)
    return found


def _classify(kind: type) -> Kind:
    if kind in (str, bytes) or (kind in _SCALARS and issubclass(kind, pathlib.PurePath)):
        return Kind.TEXT
    if kind in NUMBERS or kind in _SCALARS or issubclass(kind, np.generic | np.dtype):
        return Kind.CONSTANT
    if issubclass(kind, torch.Tensor):
        return Kind.TENSOR
    if issubclass(kind, nn.Module):
        return Kind.LAYER
    if issubclass(kind, _FIXED):
        return Kind.FIXED
    if issubclass(kind, GENERATORS):
        return Kind.RANDOM
    if issubclass(kind, Optimizer | LRScheduler):
        return Kind.OBJECT
    if issubclass(kind, _CALLABLES):
        return Kind.CALLABLE
    if issubclass(kind, np.ndarray):
        return Kind.ARRAY
    return _kind_by_ancestry(kind)


def _kind_by_ancestry(kind: type) -> Kind:
    homes = [str(base.__module__) for base in kind.__mro__]
    names = {base.__name__ for base in kind.__mro__}
    if kind in IN_MEMORY_FILES:
        return Kind.OPAQUE
    if issubclass(kind, io.IOBase) or any(map(is_handles_module, homes)):
        return Kind.HANDLE
    if any(is_in(home, _FIXED_MODULES) for home in homes):
        return Kind.TABLE if "NDFrame" in names else Kind.FIXED
    is_plain = native_base(kind) in PLAIN_BASES and kind.__flags__ & _CAN_BE_SUBCLASSED
    if hasattr(kind, "__next__") and (not is_plain or "_BaseDataLoaderIter" in names):
        return Kind.ITERATOR
    is_record = issubclass(kind, tuple)  # such as what torch.max returns
    return Kind.OBJECT if is_plain or is_record else Kind.OPAQUE


def is_value(value: Any) -> bool:
    """Whether it is a constant or a text, which has no identity to keep."""
    return kind_of(value) in VALUES


def is_same(one: Any, other: Any) -> bool:
    """Whether they are one object, or equal values."""
    if one is other:
        return True
    return type(one) is type(other) and is_value(one) and bool(one == other)


def contents(obj: Any, kind: Kind) -> Contents:
    """What an object holds now. The result may be a live view."""
    if kind is Kind.LAYER:
        return Contents(_of_layer(obj))
    if kind is Kind.OBJECT:
        own = _attributes(obj)
        if isinstance(obj, dict):
            return Contents({} if own is obj else own, entries=_entries(obj))
        if isinstance(obj, set | frozenset):
            return Contents(own, items=in_fixed_order(obj))
        return Contents(own, items=_items(obj) if isinstance(obj, SEQUENCES) else None)
    if kind is Kind.TENSOR:
        return Contents(_of_tensor(obj))
    if kind is Kind.CALLABLE:
        return Contents(_of_callable(obj))
    if kind is Kind.ARRAY and obj.dtype == object:
        return Contents({}, items=obj.ravel().tolist())
    if kind is Kind.OPAQUE:
        return Contents(attributes.of(obj))
    if isinstance(obj, np.random.Generator):  # its seed counts the generators that it has spawned
        return Contents({"seed_seq": obj.bit_generator.seed_seq})
    if isinstance(obj, types.GeneratorType) and obj.gi_frame is not None:
        return Contents(variables.read(obj.gi_frame))
    return _NOTHING


def _entries(mapping: dict[Any, Any]) -> Mapping[Any, Any]:
    """The entries that a dict stores, whatever its own methods make of them."""
    if type(mapping) is dict:
        return mapping
    return dict(attributes.dict_base(mapping).items(mapping))


def _items(sequence: Any) -> Sequence[Any]:
    if type(sequence) in (list, tuple):
        return sequence  # type: ignore[no-any-return]
    base: Any = native_base(type(sequence))
    return list(base.__iter__(sequence))


def in_fixed_order(items: Any) -> list[Any]:
    """A set's items, in an order that is the same in every process if they are plain."""
    if set(map(type, items)) in ({str}, {int}):
        return sorted(items)
    return sorted(items, key=lambda item: repr(item) if is_value(item) else type(item).__name__)


def _attributes(obj: Any) -> Mapping[str, Any]:
    own = attributes.of(obj)
    if isinstance(obj, Optimizer) and type(obj).__module__.startswith("torch.distributed"):
        return {"param_groups": own["param_groups"]}  # the rest depends on the ranks
    if isinstance(obj, Optimizer) and type(obj).__module__.startswith("torch."):
        own = {name: value for name, value in own.items() if name[0] != "_"}  # those are caches
    if isinstance(obj, torch.amp.GradScaler):
        return {}  # between steps, its state dict has it all
    for kind, unseen in _UNSEEN.items():
        if isinstance(obj, kind):
            return {k: v for k, v in own.items() if k not in unseen and not k.endswith("_hooks")}
    return own


def _of_tensor(tensor: torch.Tensor) -> dict[str, Any]:
    """What the user may have hung on it. A private attribute is a library's note to itself."""
    if type(tensor) not in (torch.Tensor, nn.Parameter) and not nn.parameter.is_lazy(tensor):
        return {}
    found = {name: value for name, value in vars(tensor).items() if name[0] != "_"}
    found[REQUIRES_GRAD] = tensor.requires_grad
    found[HOOKS] = len(tensor._backward_hooks or ())
    return found


def is_read_only_map(obj: Any) -> bool:
    return isinstance(obj, np.memmap) and not obj.flags.writeable


def _of_layer(layer: nn.Module) -> dict[str, Any]:
    inner = naming.unwrapped(layer)
    if inner is not layer:
        return {INSIDE: inner}
    own = vars(layer)
    found = {name: value for name, value in own.items() if name not in _LAYERS_OWN}
    for name, parameter in naming.parameters(layer).items():
        found[name] = parameter
        # Pruning, and the spectral and weight norms, compute the weight anew at each call.
        if name.endswith(("_orig", "_v")) and name.rpartition("_")[0] in own:
            found.pop(name.rpartition("_")[0], None)
    found.update(naming.buffers(layer).items())
    found.update(naming.children(layer).items())
    hooks = [hook for table in _HOOK_TABLES if own.get(table) for hook in own[table].values()]
    for index, hook in enumerate(filterfalse(_is_handles_hook, hooks)):
        found[f"{HOOKS}.{index}"] = hook
    return found


def _is_handles_hook(hook: Any) -> bool:
    """Whether FSDP, a tracker or the like has added it, as each does again for itself."""
    inner = getattr(hook, "hook", hook)  # torch wraps those of loading
    return is_handles_module(str(getattr(getattr(inner, "func", inner), "__module__", "")))


def _of_callable(obj: Any) -> dict[str, Any]:
    if isinstance(obj, types.CellType):
        with suppress(ValueError):  # it is empty
            return {INSIDE: obj.cell_contents}
        return {}
    if isinstance(obj, types.MappingProxyType):
        return {INSIDE: gc.get_referents(obj)[0]}
    if isinstance(obj, types.MethodType):
        return {"__self__": obj.__self__}
    if isinstance(obj, functools.partial):
        return {"func": obj.func, "args": obj.args, "keywords": obj.keywords}
    if is_handles_module(str(obj.__globals__.get("__name__"))):  # such as torch.compile's wrapper
        return {"__wrapped__": vars(obj).get("__wrapped__")}
    cells = dict(zip(obj.__code__.co_freevars, obj.__closure__ or (), strict=True))
    defaults = {"__defaults__": obj.__defaults__, "__kwdefaults__": obj.__kwdefaults__}
    return {**vars(obj), **cells, **defaults}


def standard_stream(value: Any) -> str | None:
    """The name in `sys` of the stream that `value` is, if any."""
    return next((name for name in ("stdout", "stderr") if value is getattr(sys, name)), None)
