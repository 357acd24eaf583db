"""The global step of dispatch: redistribute the operands, then run the primitive on the shards.

It lies below autograd, so gradient rules see global tensors, and need not know of ranks.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

from rillflow._comm import world
from rillflow._core.autograd.views import ViewLink
from rillflow._core.device import CPU, Device
from rillflow._core.dispatch.call import Call, handler
from rillflow._core.dispatch.primitive import Primitive
from rillflow._core.sbp import Split
from rillflow._core.spec import Spec
from rillflow._core.tensor import Tensor
from rillflow._distributed import resharded_views
from rillflow._distributed.placement import PARTIAL_SUM, Placement, Sharding
from rillflow._distributed.propagation import Options, Strategy
from rillflow._distributed.reshard import reshard
from rillflow._distributed.resharded_views import shard_of
from rillflow._distributed.shards import GlobalSpec, dense_shard, global_spec, spec_of, wrap_shard
from rillflow._ops.creation.factories import zeros
from rillflow._ops.shape.conversion import transfer_p


class _Share:
    """What this rank does under a strategy."""

    def __init__(self, call: GlobalCall, strategy: Strategy, results: Sequence[Spec]) -> None:
        self.strategy = strategy
        self.results = list(map(dense_shard, results, strategy.results))
        pairs = zip(
            (*call.operands, *results), (*strategy.operands, *strategy.results), strict=True
        )
        box = strategy.results[0].box(results[0].shape, world.rank())
        # Along an axis on which an operand is a partial sum, empty slices still leave a term.
        axes = set(range(len(strategy.results[0].sbp)))
        axes -= {axis for sharding in strategy.operands for axis in sharding.axes(PARTIAL_SUM)}
        self.is_idle = box is None or any(_is_left_empty(x, at, axes) for x, at in pairs if x)
        local = {"device": CPU, "shape": self.results[0].shape}
        if box:
            local["first"] = box[0].start * math.prod(results[0].shape[1:])
        self.attrs = {name: local.get(name, value) for name, value in call.attrs.items()}


def _is_left_empty(spec: Spec, sharding: Sharding, axes: Iterable[int]) -> bool:
    shape, along = sharding.shard_shape(spec.shape), (sharding.sbp[axis] for axis in axes)
    return any(isinstance(sbp, Split) and not shape[sbp.dim] for sbp in along)


def _transfer(x: Tensor, *, device: Device) -> Tensor:
    """A move to a placement broadcasts. One to the CPU does nothing: the shards are there."""
    if x.device._backend.has_device_memory or device._backend.has_device_memory:
        raise RuntimeError(
            f"global tensors are in main memory, so {x.device} cannot move to {device}"
        )
    if device is CPU:
        return x
    placement = _placement_of(device)
    return x.to_global(placement, placement._replicated.sbp)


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

    def _placed(self, results: Sequence[Spec]) -> tuple[Spec, ...]:
        placement = _placement_of(place := results[0].device)
        self._replicated, self._wholes = placement._replicated, [x.on(CPU) for x in results]
        held = [
            x.sharding if isinstance(x, GlobalSpec) else self._replicated for x in self.operands
        ]
        signatures = self.primitive.sbp(*self.operands, **self.attrs)
        self._options = Options(placement, signatures, self.operands, held, results)
        if isinstance(place, Sharding):
            place.check_fits(results[0].shape)
        strategy = (
            self._options.nearest(place) if isinstance(place, Sharding) else self._options.best()
        )
        self._share = _Share(self, strategy, self._wholes)
        self._writes: dict[tuple[Sharding, ...], _Share] = {}
        return tuple(map(global_spec, self._wholes, strategy.results, self._share.results))

    def _bind(self) -> None:
        return None

    def _shards(self, operands: Sequence[Any], strategy: Strategy) -> list[Any]:
        def shard(x: Any, sharding: Sharding) -> Any:
            if not isinstance(x, Tensor):
                return x
            if x._spec.is_global:
                return shard_of(x, sharding)
            return reshard(x._alias(), x._spec, self._replicated, sharding)  # It is 0-d.

        return list(map(shard, operands, strategy.operands))

    def _results(self, share: _Share, shards: Sequence[Any]) -> Sequence[Tensor]:
        if share.is_idle:  # Its slices are empty, and its terms are zero.
            results = [zeros(x.shape, dtype=x.dtype, device=CPU) for x in share.results]
        else:
            results = (self.primitive.on_shards or self.primitive)(*shards, **share.attrs)
            results = [results] if self.single else results
        return list(map(_ordered, results, share.results))

    def run(self, operands: Sequence[Any]) -> Any:
        share = self._share
        if self.window is not None:
            return self._global_view(operands[0], share)
        shards = self._results(share, self._shards(operands, share.strategy))
        results = tuple(map(wrap_shard, shards, self._wholes, share.strategy.results))
        return results[0] if self.single else results

    def _global_view(self, parent: Tensor, share: _Share) -> Tensor:
        view: Tensor
        if (sharding := share.strategy.operands[0]) is not spec_of(parent).sharding:
            view = self.primitive(resharded_views.resharded_view(parent, sharding), **self.attrs)
        else:
            shard = resharded_views.bare_shard(parent)
            if share.is_idle:
                nothing, wanted = shard.as_strided((0,), (1,), 0), share.results[0]
                shard = nothing.view(wanted.dtype).as_strided(wanted.shape, wanted.strides)
            else:
                shard = self.primitive(shard, **share.attrs)
            view = wrap_shard(shard, self._wholes[0], share.strategy.results[0], parent._versions)
        if self.derivative is not None:
            view._view = ViewLink(parent, self.primitive, self.attrs)
        return view

    def run_into(self, targets: Sequence[Tensor], operands: Sequence[Any]) -> None:
        """Each target keeps its sharding."""
        if any(target.device is not self.out.device for target in targets):
            raise RuntimeError(
                f"a result on {self.out.device} cannot be written into a tensor on"
                f" {targets[0].device}; to_global() and to_local() convert between them"
            )
        shardings = tuple([spec_of(target).sharding for target in targets])
        if (share := self._writes.get(shardings)) is None:
            share = self._writes[shardings] = _Share(
                self, self._options.best(shardings), self._wholes
            )
        shards = self._shards(operands, share.strategy)
        if shardings != tuple(share.strategy.results) or share.is_idle:
            results = self._results(share, shards)
            moved = map(reshard, results, self._wholes, share.strategy.results, shardings)
            for target, shard in zip(targets, moved, strict=True):
                resharded_views.overwrite(target, shard)
            return
        own = tuple(map(shard_of, targets))
        self.primitive(*shards, out=own[0] if self.single else own, **share.attrs)
        for target in targets:
            resharded_views.write_back(target)


def _ordered(shard: Tensor, wanted: Spec) -> Tensor:
    """A view that the whole's strides allow must be possible on the shard too."""
    spec = shard._spec
    steps = zip(spec.shape, spec.strides, wanted.strides, strict=True)
    if spec is wanted or not spec.numel or all(size == 1 or a == b for size, a, b in steps):
        return shard
    return shard._copy_strided(wanted.strides)
