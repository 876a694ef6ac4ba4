"""Write a state as a file that needs no trialstore, and say what that changed."""

from __future__ import annotations

import argparse
import datetime
import io
import json
import os
import pathlib
import pickle
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch

from trialstore._backends.addresses import absolute
from trialstore._backends.posix import atomic
from trialstore._cli import output
from trialstore._cli.paths import ChosenFile, Location
from trialstore._errors import MisuseError
from trialstore._format import container, tensors
from trialstore._format.header import KEY, is_state, read_header
from trialstore._storage import states

RUN_STATE = "run_state"
_LEFT_OUT = object()
_Path = tuple[Any, ...]


def load(
    location: Location, choice: ChosenFile, step: int | None, key: str | None, allow_pickle: bool
) -> tuple[ChosenFile, Any]:
    """Return the choice that was loaded in the end, and its state: retention may move on."""
    while True:
        try:
            return choice, _load(choice, key, allow_pickle)
        except FileNotFoundError:
            tried = choice
            choice = location.checkpoint(step)
            if choice.label == tried.label:
                raise


def _load(choice: ChosenFile, key: str | None, allow_pickle: bool) -> Any:
    """Load what an export holds: the state without our own entries, or one `key` of it."""
    folder = choice.folder
    file = choice.file
    only = None
    with folder.open(file) as source:
        header = read_header(source) if is_state(source) or choice.trial else None
    is_checkpoint = header is not None and "step" in header.info
    if header is not None and is_checkpoint and key in json.loads(header.tree)["dict"][::2]:
        only = None if key is None else [key]  # the rest may be large, or pickled
    state = states.load(
        folder, file, allow_pickle=allow_pickle, foreign=not header, only=only
    ).state
    if is_checkpoint:
        run_state = state.get(KEY, {}).get("state")
        state = {k: v for k, v in state.items() if k != KEY and not k.startswith(f"{KEY}.")}
        if run_state:
            state.setdefault(RUN_STATE, run_state)
    if key is None:
        return state
    by_name = {str(k): v for k, v in state.items()} if isinstance(state, Mapping) else {}
    if key not in by_name:
        raise MisuseError(f"{choice.label} has no {key!r}. Its keys are {list(by_name)}.")
    return by_name[key]


def refuse_to_replace(paths: Iterable[str | os.PathLike[str]]) -> None:
    """Raise if any of the files that an export would write exists."""
    # A write goes to the real path, which exists for "gone/../a.pt" though the typed one does not.
    existing = [
        str(path)
        for path in paths
        if os.path.lexists(path) or os.path.lexists(os.path.realpath(path))
    ]
    if existing:
        raise MisuseError(
            f"The export would replace {', '.join(existing)}, so nothing was written. "
            "Choose another OUT, or use --force."
        )


@contextmanager
def filling(folder: str, force: bool) -> Iterator[str]:
    """Yield an empty folder, whose files go into `folder` once they are all written."""
    home = absolute(folder)
    staging = atomic.staging_path(home if os.path.isdir(home) else os.path.dirname(home), 0)
    try:
        yield staging
        staged = sorted(path for path in pathlib.Path(staging).rglob("*") if path.is_file())
        targets = {path: pathlib.Path(home, path.relative_to(staging)) for path in staged}
        if not force:
            refuse_to_replace(targets.values())
        for path, target in targets.items():
            atomic.make_folder(str(target.parent))
            atomic.rename(str(path), str(target))
    finally:
        atomic.discard(staging)


def write(state: Any, target: str) -> list[str]:
    """Write one file. Returns a line for each kind of value that was converted or left out."""
    changes = _Changes()
    if target.lower().endswith(".safetensors"):
        _write_safetensors(state, target, changes)
    else:
        plain = _for_torch(state, (), changes)
        if plain is _LEFT_OUT:
            raise MisuseError(
                f"Cannot export a {type(state).__name__}: torch.load would refuse it. Load it in "
                "Python, and save the parts that you need."
            )
        with atomic.replacing(target) as fd, open(fd, "wb", closefd=False) as file:
            try:
                torch.save(plain, file)
            except RuntimeError as error:  # torch's writer fails again as it closes
                raise error.__context__ or error from None
    return changes.lines()


def _name(path: _Path) -> str:
    return ".".join(map(str, path)) or "state"


class _Changes:
    """What an export had to convert or leave out, with the key paths of each kind."""

    def __init__(self) -> None:
        self._paths: dict[str, list[str]] = defaultdict(list)

    def add(self, what: str, path: _Path) -> None:
        self._paths[what].append(_name(path))

    def lines(self) -> list[str]:
        return [
            output.plain(f"{what}: {', '.join(paths[:5])}")
            + (f" and {len(paths) - 5} more." if len(paths) > 5 else ".")
            for what, paths in self._paths.items()
        ]


def _torch_loads(value: Any) -> bool:
    """Whether torch.load takes `value` by default. We ask torch, whose list keeps growing."""
    stream = io.BytesIO()
    try:
        torch.save(value, stream)
        stream.seek(0)
        torch.load(stream, weights_only=True)
    except (pickle.PickleError, AttributeError, TypeError, RuntimeError, ValueError):
        return False
    return True


def _from_numpy(array: Any) -> torch.Tensor | None:
    with suppress(TypeError, ValueError):
        return torch.from_numpy(array.astype(array.dtype.newbyteorder("=")))
    return None


def _nearest(value: Any) -> Any:
    """Return the closest thing to `value` among the plainer types."""
    if isinstance(value, np.ndarray):
        tensor = _from_numpy(value)
        return value.tolist() if tensor is None else tensor
    if isinstance(value, np.generic):
        return value.item() if type(value.item()) is not type(value) else _LEFT_OUT
    if isinstance(value, argparse.Namespace):
        return vars(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, tuple | frozenset):
        return tuple(value)
    if isinstance(value, list | set | deque | range):
        return list(value)
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, datetime.timedelta):
        return value.total_seconds()
    if isinstance(value, str | pathlib.PurePath | np.dtype):
        return "".join(str(value))  # str() alone would keep a subclass
    return _LEFT_OUT


def _for_torch(value: Any, path: _Path, changes: _Changes) -> Any:
    """Return `value` in the types that torch.load takes by default, or `_LEFT_OUT`."""
    kind = type(value)
    if value is None or kind in (bool, float, str, torch.Tensor, torch.nn.Parameter):
        return value
    if kind is int and abs(value) < 2**63:
        return value
    if kind in (dict, OrderedDict):
        mapping = kind()
        for key, item in value.items():
            new_key = _for_torch(key, (*path, key), changes)
            if new_key is not _LEFT_OUT:
                new_key = tuple(new_key) if type(new_key) is list else new_key
                if (new := _for_torch(item, (*path, key), changes)) is not _LEFT_OUT:
                    mapping[new_key] = new
        if kind is OrderedDict:  # a state_dict keeps its `_metadata` here
            vars(mapping).update(_for_torch(vars(value), path, changes))
        return mapping
    if kind in (list, tuple):
        items = (_for_torch(item, (*path, i), changes) for i, item in enumerate(value))
        return kind(None if item is _LEFT_OUT else item for item in items)
    if not isinstance(value, np.ndarray | np.generic) and _torch_loads(value):
        return value
    nearest = _nearest(value)
    if nearest is _LEFT_OUT or type(nearest) is kind:
        changes.add(f"Left out {kind.__name__}, which torch.load refuses", path)
        return _LEFT_OUT
    changes.add(f"Converted {kind.__name__} to {type(nearest).__name__}", path)
    return _for_torch(nearest, path, changes)


def _flatten(value: Any, path: _Path, changes: _Changes) -> Iterator[tuple[_Path, torch.Tensor]]:
    """Yield each tensor and array in `value`, with its key path."""
    if isinstance(value, np.ndarray) and (tensor := _from_numpy(value)) is not None:
        value = tensor
    if torch.nn.parameter.is_lazy(value):
        changes.add("Left out a lazy layer's tensor, which has no values yet", path)
    elif isinstance(value, torch.Tensor):
        if (storable := _storable(value.detach(), path, changes)) is not None:
            yield path, storable
    elif isinstance(value, Mapping | argparse.Namespace):
        for key, item in (value if isinstance(value, Mapping) else vars(value)).items():
            yield from _flatten(item, (*path, key), changes)
    elif isinstance(value, list | tuple | deque):
        for index, item in enumerate(value):
            yield from _flatten(item, (*path, index), changes)
    else:
        changes.add("Left out what is not a tensor", path)


def _storable(tensor: torch.Tensor, path: _Path, changes: _Changes) -> torch.Tensor | None:
    """Return `tensor` in a layout and a type that safetensors has, if there is one."""
    if tensor.layout is not torch.strided:
        changes.add("Converted sparse to dense", path)
        tensor = tensor.to_dense()
    if tensor.is_quantized:
        changes.add("Converted quantized to float32", path)
        tensor = tensor.dequantize()
    if tensor.is_complex():
        changes.add("Converted complex to pairs of reals", path)
        tensor = torch.view_as_real(tensor.resolve_conj())
    if tensor.dtype in tensors.CODES:
        return tensor
    with suppress(RuntimeError):
        wider = tensor.float()
        changes.add(f"Converted {tensor.dtype} to float32", path)
        return wider
    changes.add(f"Left out {tensor.dtype}, which safetensors lacks", path)
    return None


def _write_safetensors(state: Any, target: str, changes: _Changes) -> None:
    """Write safetensors ourselves: the library refuses tied tensors, and ignores the umask."""
    pieces: dict[str, container.Piece] = {}
    for path, tensor in _flatten(state, (), changes):
        name = _name(path).encode(errors="replace").decode()
        while name in pieces or name == "__metadata__":
            name += "#"
        if name != _name(path):
            changes.add("Renamed, because the name was taken or is not Unicode", (name,))
        pieces[name] = tensors.piece_of(name, tensor)
    if not pieces:
        raise MisuseError(f"There is no tensor to write to {target}. Export to a .pt file instead.")
    with atomic.replacing(target) as fd:
        # transformers asks for this metadata.
        container.write_plain(pieces.values(), {"format": "pt"}, atomic.sink(fd))


# The layouts that the trainers' own loaders want


def _adapters_part(state: Any, label: str, adapter: str, what: str) -> Any:
    """Return what a trainer's adapter put in the checkpoint, to export it as `what`."""
    key = adapter.split(".")[0]
    run_state = state.get(RUN_STATE) if isinstance(state, Mapping) else None
    if not isinstance(run_state, Mapping) or key not in run_state:
        raise MisuseError(
            f"{label} was not trained with trialstore.{adapter}, so it can't be exported as "
            f"{what}. Export it to a name that ends in .pt or .safetensors."
        )
    return run_state[key]


def for_lightning(state: Any, label: str) -> dict[str, Any]:
    """Return the content of a ``.ckpt``. It has any averaged weights, as validation saw those.

    A module with checkpoint hooks has a whole checkpoint there, as its hooks left it.
    """
    checkpoint = _adapters_part(state, label, "lightning.fit", "a .ckpt")["checkpoint"]
    return {"state_dict": state.get("averaged_model", state["model"]), **checkpoint}


def write_pretrained(state: Any, label: str, folder: str) -> list[str]:
    """Write the folder that ``from_pretrained`` reads. Returns what `write` does."""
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
    paths = {name: pathlib.Path(folder, name) for name in (*files, *weights)}
    if any(pathlib.Path(name).is_absolute() or ".." in pathlib.Path(name).parts for name in paths):
        raise MisuseError(
            f"{label} names files that lie outside a pretrained model's folder. Export it to a "
            ".safetensors file instead."
        )
    for path in paths.values():
        path.parent.mkdir(parents=True, exist_ok=True)
    model = state["model"]
    changes = []
    for name, keys in weights.items():
        tensors = model if keys is None else {new: model[old] for new, old in keys.items()}
        changes += write(tensors, str(paths[name]))
    for name, content in files.items():
        atomic.safe_write(paths[name], content)
    return changes


def _processors_files(described: Mapping[str, Any]) -> dict[str, bytes]:
    """Return the files of the tokenizer or processor, which are stored as one value."""
    if "processor" not in described:
        return {}
    joined = io.BytesIO(described["processor"]["joined"])
    return {name: joined.read(size) for name, size in described["processor"]["sizes"].items()}
