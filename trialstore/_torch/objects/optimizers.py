"""Restore an optimizer to what was saved, which its ``load_state_dict`` alone does not.

That casts state to its parameter's dtype, matches it by position, takes the old machine's flags,
and replaces groups and tensors that others hold.
"""

import copy
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch.optim import Optimizer

from trialstore._errors import warn
from trialstore._format import encode
from trialstore._torch.base import references, sharding, trees
from trialstore._torch.base.references import Scope

# They choose kernels, so they belong to the machine.
MACHINE_FLAGS = ("capturable", "foreach", "fused")


def is_standard(state: Any) -> bool:
    return (
        isinstance(state, dict)
        and isinstance(state.get("state"), dict)
        and isinstance(state.get("param_groups"), list)
    )


def _parameters(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def notes(optimizer: Optimizer, state: Any, groups_at_start: int, scope: Scope) -> dict[str, Any]:
    names = scope.names
    groups = optimizer.param_groups
    found: dict[str, Any] = {
        "parameters": [[names.get(id(p)) for p in g["params"]] for g in groups]
    }
    if any(None in group for group in found["parameters"]):
        found["has_loose_parameters"] = True  # they are in no module
    if len(groups) > groups_at_start:
        found["grown"] = True
    if is_zero := sharding.is_zero(optimizer):
        optimizer = vars(optimizer)["optim"]
    own = vars(optimizer).get("state", {})
    on_cpu = {
        str(key)
        for parameter, values in own.items()
        if isinstance(parameter, torch.Tensor) and not parameter.is_cpu
        for key, value in values.items()
        if isinstance(value, torch.Tensor) and value.is_cpu and key != "step"
    }
    if on_cpu:
        found["on_cpu"] = sorted(on_cpu)
    if own and not is_zero and type(optimizer).state_dict is not Optimizer.state_dict:
        # A wrapper may hand on the inner optimizer's state dict, and keep state of its own.
        keys = {key for path in trees.leaves(state) for key in path}
        mine = {index: own[p] for index, p in enumerate(_parameters(optimizer)) if p in own}
        is_keyed = any(map(trees.is_keyed_by_tensors, trees.leaves(state).values()))
        if not is_keyed and any(path[-1] not in keys for path in trees.tensors(mine)):
            found.update({"own_state": mine} if encode.is_plain(mine) else {})
    return found


class BeforeRestore:
    """An optimizer's containers and tensors from before the restore, which others may hold."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._list, self._state = (vars(optimizer).get(key) for key in ("param_groups", "state"))
        self.groups = [(group, dict(group)) for group in optimizer.param_groups]
        self._states = {key: copy.copy(own) for key, own in (self._state or {}).items()}
        self._filled: set[int] = set()

    def put_back(self) -> None:
        """Move what the optimizer has loaded into them."""
        optimizer = self._optimizer
        if self._list is not None:
            groups = list(optimizer.param_groups)
            for index, (group, before) in enumerate(self.groups[: len(groups)]):
                loaded = self._keep(groups[index], {**before, "params": None}, 0)
                group.clear()
                group.update(loaded)
                groups[index] = group
            self._list[:] = groups
            optimizer.param_groups = self._list
        if self._state is not None:
            loaded = {
                key: self._keep(own, self._states[key], references.memory_of(key))
                if key in self._states
                else own
                for key, own in optimizer.state.items()
            }
            self._state.clear()
            self._state.update(loaded)
            optimizer.state = self._state

    def _keep(self, loaded: Any, live: Any, parameter: int) -> Any:
        """`loaded`, in the tensors of `live`, but for any at the address `parameter`."""
        if isinstance(live, torch.Tensor) and isinstance(loaded, torch.Tensor):
            if id(live) in self._filled:  # groups share a tensor rate
                is_kept = live.is_meta or torch.equal(live.cpu(), loaded.cpu())
            else:
                is_alias = 0 != parameter == references.memory_of(live)
                is_kept = live is loaded or (not is_alias and references.fill(live, loaded))
            self._filled.add(id(live))
            return live if is_kept else loaded.to(live.device)
        if type(loaded) is dict and isinstance(live, dict):
            return {k: self._keep(v, live.get(k), parameter) for k, v in loaded.items()}
        if isinstance(live, trees.CONTAINERS):
            before = trees.tensors(live)
            now = trees.tensors(loaded).items()
            return trees.replaced(
                loaded, {p: self._keep(t, before.get(p), parameter) for p, t in now}
            )
        return loaded


def restore(
    name: str,
    optimizer: Optimizer,
    state: Any,
    extra: Mapping[str, Any],
    scope: Scope,
    before: BeforeRestore,
    recast: Collection[int],
) -> None:
    """`recast` has the ids of the parameters that are of another dtype now, as their state must."""

    def settings() -> set[str]:
        return {key for group in optimizer.param_groups for key in group}

    own = settings() & set(getattr(optimizer, "defaults", ()))
    if "parameters" in extra:
        _arrange(optimizer, state, extra, scope)
    if sharding.is_zero(optimizer):
        inner = vars(optimizer)["optim"]
        share = sharding.zero_share(optimizer, state)
        notes = {"on_cpu": extra.get("on_cpu", ())}
        restore(name, inner, share, notes, scope, BeforeRestore(inner), recast)
        for group, loaded in zip(optimizer.param_groups, inner.param_groups, strict=True):
            group.update({k: v for k, v in loaded.items() if k not in ("params", "param_names")})
        return
    if is_standard(state):
        for saved, (_, built) in zip(state["param_groups"], before.groups, strict=False):
            saved.update({flag: built[flag] for flag in MACHINE_FLAGS if flag in built})
    optimizer.load_state_dict(state)
    if is_standard(state) and is_standard(now := optimizer.state_dict()):
        for group, packed in zip(optimizer.param_groups, now["param_groups"], strict=False):
            for parameter, index in zip(group["params"], packed["params"], strict=False):
                if id(parameter) not in recast and isinstance(now["state"].get(index), dict):
                    _undo_casts(now["state"][index], state["state"].get(index, {}), group, extra)
    parameters = _parameters(optimizer)
    for index, values in extra.get("own_state", {}).items():
        device = parameters[index].device
        moved = {path: t.to(device) for path, t in trees.tensors(values).items() if t.dim()}
        optimizer.state[parameters[index]] = trees.replaced(values, moved)
    before.put_back()
    # torch takes another class's settings without a word, and fails at the next step.
    if lost := sorted(own - settings()):
        warn(
            f"The saved state of {name} lacks {type(optimizer).__name__}'s settings {lost}. If the "
            "optimizer's class has changed, go back to the old one, or use a new experiment."
        )


def has_form_of(optimizer: Optimizer, saved: Any) -> bool:
    """A quick check of the usual state. If it fails, that of any object finds what differs."""

    def form(state: Any) -> Any:
        return [(key, t.shape, t.dtype) for own in state.values() for key, t in own.items()]

    with suppress(AttributeError):  # it has other things than tensors
        if is_standard(saved) and len(saved) == 2 and is_standard(now := optimizer.state_dict()):
            return bool(form(now["state"]) == form(saved["state"]))
    return False


def _undo_casts(
    loaded: dict[Any, Any], saved: Mapping[Any, Any], group: Mapping[str, Any], extra: Any
) -> None:
    for key in loaded.keys() & saved.keys():
        if loaded[key] is saved[key]:
            continue
        if type(loaded[key]) is not type(saved[key]) or (key == "step" and group.get("fused")):
            continue
        stays = key in extra.get("on_cpu", ()) and not group.get("capturable")
        now = trees.tensors(loaded[key])
        changes = {}
        for path, tensor in trees.tensors(saved[key]).items():
            if path in now and not stays:
                is_right = now[path].dtype == tensor.dtype
                changes[path] = now[path] if is_right else tensor.to(now[path].device)
        # From the saved value, since torch also garbles strings and drops a deque's length.
        loaded[key] = trees.replaced(saved[key], changes)


def _arrange(optimizer: Optimizer, state: Any, extra: Mapping[str, Any], scope: Scope) -> None:
    """Give the optimizer the groups that it had, each with its parameters in the saved order."""
    known = scope.parameters
    groups = optimizer.param_groups
    if any(name and name not in known for names in extra["parameters"] for name in names):
        return  # their module is not restored with it, so positions are all there is
    saved = [[known.get(name) for name in names] for names in extra["parameters"]]
    if extra.get("grown"):
        for parameters in saved[len(groups) :]:
            if all(parameter is not None for parameter in parameters):
                optimizer.add_param_group({"params": parameters})
    if [len(group["params"]) for group in groups] != [len(parameters) for parameters in saved]:
        sizes = [len(group["params"]) for group in groups], [len(each) for each in saved]
        raise ValueError("its groups have {} parameters, and had {}.".format(*sizes))
    named = {id(p) for parameters in saved for p in parameters if p is not None}
    if absent := named - set(map(id, _parameters(optimizer))):
        raise ValueError(f"it had {trees.some(sorted(scope.names[i] for i in absent))}, not now.")
    for group, parameters in zip(groups, saved, strict=True):
        here = set(map(id, group["params"]))
        moved = [scope.names[id(p)] for p in parameters if p is not None and id(p) not in here]
        if moved and not (_are_alike(groups) and _are_alike(state.get("param_groups", ()))):
            raise ValueError(
                f"{trees.some(moved)} had another group's settings. Build its groups in the same "
                "order each time: the order of a set differs between processes."
            )
    others = [p for p in _parameters(optimizer) if id(p) not in named]
    if extra.get("has_loose_parameters"):
        # The loop replaced a layer, and the optimizer kept the old one's parameters.
        others = [copy.deepcopy(p) if id(p) in scope.names else p for p in others]
    unnamed = iter(others)
    for group, parameters in zip(groups, saved, strict=True):
        group["params"][:] = [next(unnamed) if p is None else p for p in parameters]


def _are_alike(groups: Any) -> bool:
    own = ("params", "param_names")
    return len({repr({k: v for k, v in group.items() if k not in own}) for group in groups}) < 2
