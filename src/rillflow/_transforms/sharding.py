"""The handler of global tensors: reshard the operands, then call the primitive on the shards.

It works below autograd, so gradient rules see global tensors and need not know of ranks. Which
shardings the operands get is decided in `_distributed/propagation.py`.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rillflow._comm import world
from rillflow._core.autograd.views import link_to
from rillflow._core.device import CPU, Device
from rillflow._core.dispatch.call import Call, handler
from rillflow._core.dispatch.primitive import Primitive
from rillflow._core.modes import modes, switched
from rillflow._core.sbp import Split
from rillflow._core.spec import Spec
from rillflow._core.tensor import Tensor
from rillflow._distributed.placement import PARTIAL_SUM, Placement, Sharding
from rillflow._distributed.propagation import Strategies, Strategy, strategies
from rillflow._distributed.reshard import reshard
from rillflow._distributed.resharded_views import overwrite, resharded_view, shard_of, write_back
from rillflow._distributed.shards import (
    GlobalSpec,
    dense_shard,
    make_global_spec,
    spec_of,
    stored_shard,
    wrap_shard,
)
from rillflow._ops.creation.factories import zeros
from rillflow._ops.shape.conversion import transfer_p


class _LocalCall:
    """This rank's part of a global call: its attributes and its results' specs."""

    def __init__(self, call: GlobalCall, strategy: Strategy, results: Sequence[Spec]) -> None:
        self.strategy = strategy
        self.results = list(map(dense_shard, results, strategy.results))
        specs, shardings = (*call.operands, *results), (*strategy.operands, *strategy.results)
        box = strategy.results[0].box(results[0].shape, world.rank())
        # Along an axis on which an operand is a partial sum, empty slices still leave a term.
        axes = set(range(len(strategy.results[0].sbp)))
        axes -= {axis for sharding in strategy.operands for axis in sharding.axes(PARTIAL_SUM)}
        self.is_idle = box is None or any(
            _is_left_empty(x, at, axes) for x, at in zip(specs, shardings, strict=True) if x
        )
        """Whether this rank is outside the placement, or a split leaves it nothing."""
        local = {"device": self.results[0].device, "shape": self.results[0].shape}
        if box:
            local["first"] = box[0].start * math.prod(results[0].shape[1:])
        self.attrs = {name: local.get(name, value) for name, value in call.attrs.items()}


def _is_left_empty(spec: Spec, sharding: Sharding, axes: Iterable[int]) -> bool:
    shape, along = sharding.shard_shape(spec.shape), (sharding.sbp[axis] for axis in axes)
    return any(isinstance(sbp, Split) and not shape[sbp.dim] for sbp in along)


def _transfer(x: Tensor, *, device: Device) -> Tensor:
    """A move to a placement broadcasts. One to the CPU or a GPU keeps the ranks and the sbp."""
    if device._kind is None:
        held = spec_of(x).sharding
        return x if held.type == device.type else x.to_global(held.placement._on(device))
    placement = _placement_of(device)
    return x.to_global(placement, placement._replicated.sbp)


def _is_gpu(spec: Spec) -> bool:
    return spec.device._backend.has_device_memory


def _placement_of(device: Device) -> Placement:
    placement = device.placement if isinstance(device, Sharding) else device
    assert isinstance(placement, Placement)
    return placement


@handler("global")
class GlobalCall(Call):
    device_advice = "; to_global() moves them"

    def __init__(
        self, primitive: Primitive[Any], operands: Sequence[Any], attrs: dict[str, Any]
    ) -> None:
        if primitive is transfer_p:
            self.redispatch = lambda operands, out: _transfer(*operands, **attrs)
        else:
            super().__init__(primitive, operands, attrs)

    def _conversions(self, operands: Sequence[Any]) -> Mapping[int, Any]:
        """In a graph, a local tensor beside global ones is the first rank's, broadcast."""
        place = next((x.device for x in self.operands if isinstance(x, GlobalSpec)), None)
        local = [i for i, x in enumerate(self.operands) if x and x.ndim and not x.device._kind]
        if place and local and modes.tracer is not None and modes.tracer.kind == "traced":
            return dict.fromkeys(local, place)
        if place:  # A local 0-d tensor goes along with global ones, from a GPU too.
            on_gpu = (i for i, x in enumerate(self.operands) if x and not x.ndim and _is_gpu(x))
            if moves := dict.fromkeys(on_gpu, CPU):
                return moves
        return super()._conversions(operands)

    def _placed(self, results: Sequence[Spec]) -> tuple[Spec, ...]:
        placement = _placement_of(place := results[0].device)
        self._replicated, self._specs = placement._replicated, [x.on(CPU) for x in results]
        given = [
            x.sharding if isinstance(x, GlobalSpec) else self._replicated for x in self.operands
        ]
        signatures = self.signatures = self.primitive.sbp(*self.operands, **self.attrs)
        self._strategies = Strategies(placement, signatures, self.operands, given, results)
        if isinstance(place, Sharding):  # A factory was asked for this sharding.
            place.check_fits(results[0].shape)
            strategy = self._strategies.nearest(place)
        else:
            strategy = self._strategies.cheapest()
        self._local = _LocalCall(self, strategy, self._specs)
        self._writes: dict[tuple[Sharding, ...], _LocalCall] = {}  # By the targets' shardings.
        return tuple(map(make_global_spec, self._specs, strategy.results, self._local.results))

    def _bind(self) -> None:
        return None

    def _shards(self, operands: Sequence[Any], strategy: Strategy) -> list[Any]:
        def shard(x: Any, sharding: Sharding) -> Any:
            if not isinstance(x, Tensor):
                return x
            if isinstance(x._spec, GlobalSpec):
                return shard_of(x, sharding)
            return reshard(x._alias(), x._spec, self._replicated, sharding)  # A local 0-d one.

        return list(map(shard, operands, strategy.operands))

    def _results(self, local: _LocalCall, shards: Sequence[Any]) -> Sequence[Tensor]:
        if local.is_idle:  # Its slices are empty, and its terms of partial sums are zero.
            results = [zeros(x.shape, dtype=x.dtype, device=x.device) for x in local.results]
        else:
            results = self.primitive(*shards, **local.attrs)
            results = [results] if self.single else results
        return list(map(_with_strides, results, local.results))

    def allows(self, strategy: Strategy) -> bool:
        placement = _placement_of(self.out.device)
        axes = [self.signatures] * len(placement._shape)
        return strategy in strategies(placement, axes, len(self.operands), len(self.results))

    def _planned(self, operands: Sequence[Any]) -> tuple[_LocalCall | None, Sequence[Any]]:
        """What automatic parallelism has chosen, and the operands to take the shards from."""
        if modes.planner is None:
            return None, operands
        strategy, sources = modes.planner.choose(self, operands)
        return strategy and _LocalCall(self, strategy, self._specs), sources

    def run(self, operands: Sequence[Any]) -> Any:
        planned, sources = self._planned(operands)
        local = planned or self._local
        if self.window is None:
            shards = self._results(local, self._shards(sources, local.strategy))
            results = tuple(map(wrap_shard, shards, self._specs, local.strategy.results))
        else:
            results = (self._global_view(sources[0], local),)
            if self.primitive.grad is not None:
                results[0]._view = link_to(operands[0], ((self.primitive, self.attrs),), modes.grad)
        if modes.planner is not None:
            modes.planner.note(self, operands, results, writes=False)
        return results[0] if self.single else results

    def _global_view(self, parent: Tensor, local: _LocalCall) -> Tensor:
        if (sharding := local.strategy.operands[0]) is not spec_of(parent).sharding:
            with switched(planner=None):
                return self.primitive(resharded_view(parent, sharding), **self.attrs)
        shard = stored_shard(parent)
        if local.is_idle:
            nothing, wanted = shard.as_strided((0,), (1,), 0), local.results[0]
            shard = nothing.view(wanted.dtype).as_strided(wanted.shape, wanted.strides)
        else:
            shard = self.primitive(shard, **local.attrs)
        return wrap_shard(shard, self._specs[0], local.strategy.results[0], parent._versions)

    def run_into(self, targets: Sequence[Tensor], operands: Sequence[Any]) -> None:
        """Each target keeps its sharding."""
        if any(target._spec.device is not self.out.device for target in targets):
            raise RuntimeError(
                f"a result on {self.out.device} cannot be written into a tensor on"
                f" {targets[0].device}; to_global() and to_local() convert between them"
            )
        shardings = tuple([spec_of(target).sharding for target in targets])
        planned, sources = self._planned(operands)
        if modes.planner is not None:
            modes.planner.note(self, operands, targets, writes=True)
        if (local := planned or self._writes.get(shardings)) is None:
            strategy = self._strategies.cheapest(shardings)
            local = self._writes[shardings] = _LocalCall(self, strategy, self._specs)
        shards = self._shards(sources, local.strategy)
        if shardings != tuple(local.strategy.results) or local.is_idle:
            results = self._results(local, shards)
            moved = map(reshard, results, self._specs, local.strategy.results, shardings)
            for target, shard in zip(targets, moved, strict=True):
                overwrite(target, shard)
            return
        own = tuple(map(shard_of, targets))
        self.primitive(*shards, out=own[0] if self.single else own, **local.attrs)
        for target in targets:
            write_back(target)


def _with_strides(shard: Tensor, wanted: Spec) -> Tensor:
    """Copy a shard if need be, so that it allows every view that the global strides allow."""
    if shard._spec is wanted or shard._spec.lies_as(wanted):
        return shard
    return shard._copy_strided(wanted.strides)
