"""Capture tracked objects, and restore them in an order that does not depend on the caller's.

A module, optimizer, scheduler, scaler or generator that is nested in a tracked object is saved and
restored as if it were tracked too, whether or not the outer ``state_dict()`` has it. An object and
those nested in it are its *members*.
"""

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

from trialstore._errors import RestoreError, TrialStoreError, UnsupportedStateError, warn
from trialstore._format.header import KEY
from trialstore._torch import attributes, rng
from trialstore._torch.attribute_changes import Doubt
from trialstore._torch.attributes import has_state_dict
from trialstore._torch.base import naming, references, sharding, trees
from trialstore._torch.base.references import Scope
from trialstore._torch.base.trees import Path
from trialstore._torch.marks import GENERATORS
from trialstore._torch.objects import modules, optimizers, resharding

# An optimizer's state follows its parameters, and a loader draws from generators as it loads.
_ORDER: list[Any] = [nn.Module, Optimizer, LRScheduler, object, DataLoader, GENERATORS]
_DATA = DataLoader, torch.utils.data.Dataset, torch.utils.data.Sampler
_REBUILD = (
    " If its structure changes within the loop, make that change before the loop too, once it is "
    "due: `if run.step >= 5: change()` for one made in step 5."
)


def check_trackable(name: str, obj: Any) -> None:
    if isinstance(obj, type) or not (
        has_state_dict(obj) or isinstance(obj, (*GENERATORS, DataLoader))
    ):
        kind = f"the class {obj.__name__}" if isinstance(obj, type) else type(obj).__name__
        raise UnsupportedStateError(
            f"Cannot track {name}: {kind} is not an object with state_dict() and "
            "load_state_dict(), nor a generator. Keep plain values in run.state, and a lone "
            "parameter in a torch.nn.ParameterList."
        )
    sharding.check_supported(name, obj)


def _loader_generators(loader: Any) -> list[torch.Generator | None]:
    samplers = loader.sampler, getattr(loader.batch_sampler, "sampler", None)
    found = [getattr(holder, "generator", None) for holder in (loader, *samplers)]
    return [each if isinstance(each, torch.Generator) else None for each in found]


def _loader_states(loader: Any) -> list[torch.Tensor | None]:
    return [None if each is None else each.get_state() for each in _loader_generators(loader)]


def _rank(obj: Any) -> int:
    kinds = (i for i, kind in enumerate(_ORDER) if kind is not object and isinstance(obj, kind))
    return next(kinds, _ORDER.index(object))


def in_order(objects: Mapping[Any, Any]) -> list[tuple[Any, Any]]:
    return sorted(objects.items(), key=lambda item: (_rank(item[1]), str(item[0])))


def state_of(obj: Any) -> Any:
    if isinstance(obj, DataLoader):
        return obj.state_dict() if has_state_dict(naming.base_loader(obj)) else {}  # type: ignore[attr-defined]
    if has_state_dict(obj):
        return sharding.zero_state(obj) if sharding.is_zero(obj) else obj.state_dict()
    if isinstance(obj, torch.Generator):
        return obj.get_state()
    if isinstance(obj, np.random.Generator):
        return obj.bit_generator.state
    if isinstance(obj, np.random.RandomState):
        return obj.get_state(legacy=False)
    return rng.python_state(obj)


class _Start:
    """What one object was like as the loop began, as far as a capture needs to know."""

    def __init__(self, obj: Any, is_nested: bool, scope: Scope) -> None:
        is_inner_module = is_nested and isinstance(obj, nn.Module)
        self.is_left_out = modules.left_out(obj) if is_inner_module else lambda: False
        self.module = modules.Start(scope.layout(obj)) if isinstance(obj, nn.Module) else None
        self.groups = len(obj.param_groups) if isinstance(obj, Optimizer) else 0
        state = None
        if not isinstance(obj, (nn.Module, Optimizer, DataLoader, *GENERATORS)):
            state = _lenient(obj.state_dict)()
        elif isinstance(obj, nn.Module) and modules.has_extra_state(scope.layout(obj)):
            state = modules.extra_states(scope.layout(obj).bare(_lenient(obj.state_dict)() or {}))
        self.leaves = references.identities(state)


class Tracked:
    """A tracked object from the start of the loop on. `taken` is as for `attributes.Watch`."""

    def __init__(self, name: str, obj: Any, taken: set[int], scope: Scope) -> None:
        self.name = name
        self.obj = obj
        if isinstance(obj, DataLoader):
            taken.update(map(id, _loader_generators(obj)))
        self.watch = attributes.Watch(obj, taken, scope)
        self._starts = {
            path: _Start(each, bool(path), scope) for path, each in self._members().items()
        }

    def _members(self) -> dict[Path, Any]:
        nested = self.watch.nested.items()
        return {(): self.obj} | {p: o for p, o in nested if attributes.resolve(self.obj, p) is o}

    def members(self) -> dict[str, Any]:
        """By name."""
        return {trees.label(self.name, *path): obj for path, obj in self._members().items()}

    def capture(self, scope: Scope) -> tuple[Any, dict[str, Any]]:
        """Its state, and the extras that its state leaves out but an exact resume needs."""
        members = self._members()
        raw = {path: state_of(obj) for path, obj in members.items()}
        state, extra = self._capture((), self.obj, raw[()], scope)
        nested = {}
        for path, obj in members.items():
            if path:
                own, nested[path] = self._capture(path, obj, raw[path], scope)
                if not self._starts[path].is_left_out():
                    nested[path].update(_unless_within(raw[()], raw[path], own, obj))
        found = {"nested": nested, "attributes": self.watch.capture(raw, scope)}
        return state, {**extra, **{key: value for key, value in found.items() if value}}

    def _capture(self, path: Path, obj: Any, state: Any, scope: Scope) -> tuple[Any, Any]:
        start = self._starts[path]

        def detach(state: Any) -> tuple[Any, dict[str, Any]]:
            ids = self.watch.ids
            return references.detach(
                self.name, state, scope, start.leaves, ids, is_nested=bool(path)
            )

        if start.module is not None:
            names = scope.layout(obj)
            state = names.bare(state)
            own, notes = detach(modules.extra_states(state))
            state = trees.replaced(state, {(key,): value for key, value in own.items()})
            return state, {**modules.modes(names), **start.module.changes(names, state), **notes}
        if isinstance(obj, DataLoader):
            return state, {"generators": _loader_states(obj)}
        if isinstance(obj, Optimizer):
            notes = optimizers.notes(obj, state, start.groups, scope)
            return state if _is_torchs(obj) else detach(state)[0], notes
        return (state, {}) if isinstance(obj, GENERATORS) else detach(state)


def _unless_within(outer: Any, raw: Any, state: Any, inner: Any) -> dict[str, Any]:
    """A nested object's state, or where the outer one has it. A second copy would cost time."""
    if isinstance(inner, nn.Module):
        if _addresses(raw) and _addresses(raw) <= _addresses(outer):
            return {}
    elif optimizers.is_standard(raw) and optimizers.is_standard(outer) and raw["state"]:
        ours, theirs = (list(map(id, each["state"].values())) for each in (raw, outer))
        if ours == theirs and raw.keys() == outer.keys():
            return {"as_outer": True}
    return {"state": state}


def _addresses(state: Any) -> set[int]:
    found = (t for t in trees.tensors(state).values() if not nn.parameter.is_lazy(t))
    return {_address(t) if t.layout is torch.strided else id(t) for t in found}


def _address(tensor: torch.Tensor) -> int:
    if sharding.is_dtensor(tensor):  # an empty shard has none, and all ranks must agree
        return id(sharding.local(tensor).untyped_storage())
    return tensor.data_ptr()


def saved_members(
    objects: Mapping[str, Any], states: Mapping[str, Any], extras: Mapping[str, Any]
) -> dict[str, Any]:
    """The saved states of the members of `objects`, by name."""
    found = {name: states[name] for name in objects}
    for name in objects:
        for path, inner in extras.get(name, {}).get("nested", {}).items():
            if "state" in inner or "as_outer" in inner:
                found[trees.label(name, *path)] = inner.get("state", states[name])
    return found


def restore(
    objects: Mapping[str, Any], states: Mapping[str, Any], extras: Mapping[str, Any], origin: str
) -> None:
    """Load `objects` for use outside a run."""
    resharding.fit(states, resharding.members(objects, states, extras), Scope(objects))
    Restore(objects, extras, origin).load(saved_members(objects, states, extras))


class Restore:
    """`differences` then has what did not come back as it was saved. `running` is a run's."""

    def __init__(
        self,
        objects: Mapping[str, Any],
        extras: Mapping[str, Any],
        origin: str,
        running: Scope | None = None,
    ) -> None:
        self.differences: dict[str, list[str]] = {}
        self.doubts: list[Doubt] = []
        self._objects = objects
        self._extras = extras
        self._origin = origin
        self._hint = _REBUILD if running else ""
        self._scope = Scope({label: obj for label, obj, _ in self._all()}, running)
        self._recast: set[int] = set()

    def _members(self, name: str) -> Iterator[tuple[str, Any, Any]]:
        obj = self._objects[name]
        extra = self._extras.get(name, {})
        yield name, obj, extra
        nested = {path: attributes.resolve(obj, path) for path in extra.get("nested", ())}
        for path, inner in in_order(nested):
            if inner is not None:
                yield trees.label(name, *path), inner, extra["nested"][path]

    def _all(self) -> list[tuple[str, Any, Any]]:
        return [member for name in self._objects for member in self._members(name)]

    def load(self, states: Mapping[str, Any], is_fork: bool = False) -> None:
        """`states` is as from `saved_members`."""
        held = {id(o): optimizers.Held(o) for _, o, _ in self._all() if isinstance(o, Optimizer)}
        for name, obj in in_order(self._objects):
            label = name
            try:
                saved = self._extras.get(name, {}).get("attributes", {})
                set_attributes = attributes.prepare(name, obj, saved, is_fork)
                for label, member, extra in self._members(name):
                    if label in states:
                        self._load(label, member, states[label], extra, held)
                        if not _is_torchs(member):  # it may have rebuilt its parts
                            self._scope = Scope({k: v for k, v, _ in self._all()}, self._scope)
                self.doubts += set_attributes(self._scope)
                self._check(name, obj, states[name])
            except (TrialStoreError, Warning):
                raise
            except Exception as error:
                message = f"Cannot restore {label} from {self._origin}: {str(error).strip()}"
                raise RestoreError(message.removesuffix(".") + "." + self._hint) from error

    def _load(self, label: str, obj: Any, state: Any, extra: Any, held: dict[int, Any]) -> None:
        scope = self._scope
        if isinstance(obj, nn.Module):
            cast = modules.restore(obj, state, extra, scope)
            parameters = scope.layout(obj).parameters
            self._recast.update(id(parameters[key]) for key in cast.keys() & parameters.keys())
            if cast:
                self.differences[label] = [f"{key} was {dtype}" for key, dtype in cast.items()]
        elif isinstance(obj, DataLoader):
            if has_state_dict(naming.base_loader(obj)):
                _restore_loader(label, obj, state)
            saved = extra.get("generators", ())
            for generator, generator_state in zip(_loader_generators(obj), saved, strict=False):
                if generator is not None and generator_state is not None:
                    generator.set_state(generator_state)
        elif isinstance(obj, Optimizer):
            if not _is_torchs(obj):
                state = references.attach(
                    state, {}, _lenient(obj.state_dict), scope, links_only=True
                )
            before = held.get(id(obj)) or optimizers.Held(obj)
            optimizers.restore(label, obj, state, extra, scope, before, self._recast)
        elif isinstance(obj, torch.amp.GradScaler):
            if state:  # one that was disabled, as on a machine without a GPU, has none
                obj.load_state_dict(state)
        elif has_state_dict(obj):
            obj.load_state_dict(references.attach(state, extra, _lenient(obj.state_dict), scope))
        elif isinstance(obj, torch.Generator):
            obj.set_state(state)
        elif isinstance(obj, np.random.Generator):
            obj.bit_generator.state = state
        elif isinstance(obj, np.random.RandomState):
            obj.set_state(state)
        else:
            rng.set_python_state(obj, state)

    def _check(self, name: str, obj: Any, saved: Any) -> None:
        """Compare structure and dtypes, which reads no tensor's values."""
        if isinstance(obj, (nn.Module, torch.amp.GradScaler, *GENERATORS, *_DATA)):
            return  # a module was checked as it loaded, and data take their state only at iter()
        if sharding.is_zero(obj) or (
            isinstance(obj, Optimizer) and optimizers.has_form_of(obj, saved)
        ):
            return
        arrays = torch.Tensor | np.ndarray
        then = {p: x for p, x in trees.leaves(saved).items() if isinstance(x, arrays)}
        now = trees.leaves(state := obj.state_dict())
        are_dicts = isinstance(saved, dict) and isinstance(state, dict)
        found = [f"{key} is missing" for key in saved if key not in state] if are_dicts else []
        for path, array in then.items():
            if isinstance(array, torch.Tensor) and nn.parameter.is_lazy(array):
                continue
            if not isinstance(live := now.get(path), arrays):
                found.append(f"{trees.label(*path)} is missing")
            elif live.shape != array.shape:
                found.append(f"{trees.label(*path)} had the shape {tuple(array.shape)}")
            elif live.dtype != array.dtype and not self._recast:
                found.append(f"{trees.label(*path)} was {array.dtype}")
        if found:
            self.differences[name] = found

    def set_modes(self) -> None:
        for label, obj, extra in self._all():
            if isinstance(obj, nn.Module):
                modules.restore_modes(label, self._scope.layout(obj), extra)


def _is_torchs(obj: Any) -> bool:
    return type(obj).__module__.startswith("torch.optim.")


def _lenient(state_dict: Callable[[], Any]) -> Callable[[], Any]:
    def call() -> Any:
        with suppress(Exception):  # it may have no state before it has loaded one
            return state_dict()
        return None

    return call


def _restore_loader(name: str, loader: Any, state: Any) -> None:
    base = naming.base_loader(loader)
    earlier = getattr(base, "_iterator", None)
    earlier = None if earlier is None else weakref.ref(earlier)
    loader.load_state_dict(state)
    if earlier is not None and earlier() is not None:
        warn(
            f"An iterator over {name} was made before the loop, so it starts its epoch anew and "
            "this resume is not exact. Call iter() inside the loop, or in a generator function."
        )
    # A StatefulDataLoader draws a seed when it next makes an iterator. This has it do so now,
    # before the RNGs are restored, rather than where an uninterrupted run draws nothing.
    base.state_dict()


def generator_names(objects: Mapping[str, Any]) -> list[str]:
    return [name for name, obj in objects.items() if isinstance(obj, (*GENERATORS, DataLoader))]


def generator_states(objects: Mapping[str, Any]) -> dict[Path, Any]:
    """Of the tracked generators and the loaders' own, by their paths in a checkpoint."""
    found: dict[Path, Any] = {}
    for name, obj in objects.items():
        if isinstance(obj, DataLoader):
            found[KEY, "extras", name, "generators"] = _loader_states(obj)
        elif isinstance(obj, GENERATORS):
            found[name,] = state_of(obj)
    return found


def modules_with_tensors_of(nbytes: int, objects: Mapping[str, Any]) -> dict[str, Any]:
    def is_large(tensor: torch.Tensor) -> bool:
        return not nn.parameter.is_lazy(tensor) and tensor.numel() * tensor.itemsize >= nbytes

    return {
        name: obj
        for name, obj in objects.items()
        if isinstance(obj, nn.Module) and any(map(is_large, [*obj.parameters(), *obj.buffers()]))
    }
