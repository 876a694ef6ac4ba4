"""DistributedDataParallel: find a run's wrappers, and have a resumed one sum as the first did.

DDP groups gradients into buckets anew after its first iteration, by the order in which they came,
and from three ranks on the buckets decide the order of each sum. A resume is a first iteration
again. So that order is saved, and shown to the new wrapper by a backward pass of zeros.
"""

from __future__ import annotations

import gc
import weakref
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from trialstore._errors import RanksApartError, warn
from trialstore._ranks import messages
from trialstore._torch.base import sharding
from trialstore._torch.base.references import Scope

_APART = "trialstore/apart/{}"


def _reduced(wrapper: Any) -> dict[str, Any]:
    named = wrapper.module.named_parameters()
    return {k: p for k, p in named if p.requires_grad and k not in wrapper.parameters_to_ignore}


def _note(order: dict[str, None], wrapper: weakref.ref[Any], name: str, _: Any) -> None:
    if getattr(wrapper(), "require_backward_grad_sync", False):
        order[name] = None


class DdpWrappers:
    """The DistributedDataParallel wrappers of one run, and the order of their gradients."""

    def __init__(self, is_alone: bool) -> None:
        """`is_alone` says that no other rank takes part in the run."""
        self._is_alone = is_alone
        self._is_refused = False
        self._has_told = False
        self._made: list[weakref.ref[nn.Module]] = []
        self._orders: dict[str, tuple[dict[str, None], int]] = {}
        self._peers: dict[int, str] = {}  # the other ranks of each wrapper, and what it wraps
        self._watching = ExitStack()
        self._hooks = ExitStack()
        # A bare model may be what is saved, so its wrapper is noted as it is made.
        hook = nn.modules.module.register_module_module_registration_hook(self._see)
        self._watching.callback(hook.remove)
        self._tell()

    def _see(self, outer: nn.Module, name: str, inner: nn.Module) -> None:
        if isinstance(outer, DistributedDataParallel):
            self._made.append(weakref.ref(outer))
            self._tell()  # before the wrapper's first collective, so no rank can look too early

    def _tell(self) -> None:
        if self._is_alone and not self._has_told and messages.is_distributed():
            messages.world_store().set(_APART.format(dist.get_rank()), "")
            self._has_told = True

    def _around(self, scope: Scope) -> Iterator[tuple[str, Any]]:
        """Each wrapper of tracked parameters, under the name of the first of those."""
        tracked = [obj for obj in scope.objects.values() if isinstance(obj, nn.Module)]
        found = [*(ref() for ref in self._made), *(m for each in tracked for m in each.modules())]
        for wrapper in found:
            if isinstance(wrapper, DistributedDataParallel):
                names = (scope.names[id(p)] for p in wrapper.parameters() if id(p) in scope.names)
                if (name := next(names, None)) is not None:
                    yield name, wrapper

    def start(self, scope: Scope, saved: Mapping[str, list[str]]) -> None:
        """Before the restore, which undoes whatever the user's hooks make of the zeros."""
        self._watching.close()
        self._hooks.close()
        self._orders.clear()
        if not messages.is_distributed():
            return
        self._tell()
        if not self._is_alone and dist.get_world_size() > 2 and not any(self._around(scope)):
            self._look_for_older(scope)
        for name, wrapper in sorted(dict(self._around(scope)).items()):
            ranks = dist.get_process_group_ranks(wrapper.process_group)
            if self._is_alone:
                self._peers.update({r: name for r in ranks if r != dist.get_rank()})
            elif len(ranks) > 2 and (wrapper.static_graph or not wrapper.find_unused_parameters):
                self._follow(name, wrapper, saved.get(name, []))
        if self._is_alone:
            self._refuse_shards(scope)
            self.check_apart()

    def _look_for_older(self, scope: Scope) -> None:
        """One that was made before the run, of which only the inner model is tracked."""
        if any(type(p) is nn.Parameter and p.requires_grad for p in scope.parameters.values()):
            gc.collect()  # or one rank might find a dead one that another doesn't
            found = (
                obj for obj in gc.get_objects() if issubclass(type(obj), DistributedDataParallel)
            )
            self._made += map(weakref.ref, found)

    def _refuse_shards(self, scope: Scope) -> None:
        for name, obj in {**scope.objects, **scope.parameters}.items():
            if (sharding.is_zero(obj) and obj.world_size > 1) or (
                sharding.is_dtensor(obj) and obj.device_mesh.size() > 1
            ):
                raise RanksApartError.of_shards(name)

    def check_apart(self) -> None:
        for rank, name in self._peers.items():
            if messages.world_store().check([_APART.format(rank)]):
                self._is_refused = True
                raise RanksApartError(
                    f"DistributedDataParallel would average the gradients of {name} with those of "
                    f"rank {rank}, which runs another trial. {RanksApartError.HINT}"
                )

    def _follow(self, name: str, wrapper: Any, saved: list[str]) -> None:
        parameters = _reduced(wrapper)
        order = dict[str, None]()
        self._orders[name] = order, len(parameters)
        is_sparse = any(getattr(layer, "sparse", False) is True for layer in wrapper.modules())
        if saved and (wrapper.static_graph or is_sparse):
            warn(
                f"With {'sparse gradients' if is_sparse else 'static_graph=True'} on three or "
                "more ranks, DistributedDataParallel sums its first iterations in another order, "
                "so this resume can differ in the last bits. For an exact resume, turn that "
                "option off."
            )
        elif saved and set(saved) == parameters.keys():
            order.update(dict.fromkeys(saved))
            _rehearse(wrapper, [parameters[key] for key in saved])
            return
        for key, parameter in parameters.items():
            note = partial(_note, order, weakref.ref(wrapper), key)
            self._hooks.callback(parameter.register_post_accumulate_grad_hook(note).remove)

    def orders(self) -> dict[str, list[str]]:
        """For a checkpoint."""
        if not self._orders:
            return {}
        if all(len(order) == count for order, count in self._orders.values()):
            self._hooks.close()
        return {name: list(order) for name, (order, _) in self._orders.items() if order}

    def close(self) -> None:
        self._watching.close()
        self._hooks.close()
        # After a refusal it stays, for the ranks that have yet to look.
        if self._has_told and not self._is_refused and messages.is_distributed():
            with suppress(RuntimeError):
                messages.world_store().delete_key(_APART.format(dist.get_rank()))


def _rehearse(wrapper: Any, parameters: list[nn.Parameter]) -> None:
    kept = [parameter.grad for parameter in parameters]
    with torch.enable_grad():
        wrapper.reducer.prepare_for_forward()
        wrapper.reducer.prepare_for_backward([])
        for parameter in parameters:
            parameter.grad = None
            torch.autograd.backward(parameter, torch.zeros_like(parameter))
    # The wrapper's next forward pass rebuilds its buckets.
    for parameter, gradient in zip(parameters, kept, strict=True):
        parameter.grad = gradient
