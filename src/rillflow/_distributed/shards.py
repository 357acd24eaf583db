"""How a global tensor is held: a spec with the global shape, over the storage of a shard."""

from __future__ import annotations

import functools

from rillflow._core.device import CPU, Device
from rillflow._core.modes import modes
from rillflow._core.sbp import Split
from rillflow._core.spec import Shape, Spec, dense_strides, make_spec, stride_order
from rillflow._core.tensor import Tensor, assemble
from rillflow._distributed.placement import BROADCAST, Placement, Sharding, sharding_of

_IS_LOCAL = "the tensor must be global, but is local; to_global() makes it so"


class GlobalSpec(Spec):
    """Its shape and strides are global, and its device is the placement. `shard` is this rank's."""

    __slots__ = ("shard", "sharding")
    kind = "global"

    def __init__(self, spec: Spec, sharding: Sharding, shard: Spec) -> None:
        super().__init__(spec.shape, spec.dtype, sharding.placement, spec.strides)
        self.sharding, self.shard = sharding, shard

    def __repr__(self) -> str:
        return f"Spec({self.shape}, {self.dtype}, {self.sharding}, {self.strides})"

    def place_for(self, shape: Shape) -> Device:
        """The new tensor is split like this one in the dimensions that they share."""
        shared = [
            Split(d) for d, (a, b) in enumerate(zip(shape, self.shape, strict=False)) if a == b
        ]
        sbp = tuple(one if one in shared else BROADCAST for one in self.sharding.sbp)
        return sharding_of(self.sharding.placement, sbp)

    def to_plain(self, tensor: Tensor) -> Tensor:
        """An all-gather to every rank of the job, also those outside the placement."""
        placement = self.sharding.placement._callers
        return tensor.to_global(placement, placement._replicated.sbp).to_local()

    def stored(self, tensor: Tensor) -> Tensor:
        return tensor.to_local()

    def addressable(self, tensor: Tensor) -> Tensor:
        return tensor._replicated_view()

    def grad_for(self, tensor: Tensor, owner: Spec) -> Tensor:
        """On the owner's placement, and split where the owner is.

        On other axes it keeps its sbp, so that partial sums are reduced once, as late as possible.
        """
        if owner.physical.kind != "global":
            if not isinstance(place := owner.device, Placement):
                return self.to_plain(tensor).to(place)
            # The results of batched and dual calls have no sharding until they run.
            return (
                tensor if place is self.device else tensor.to_global(place, place._replicated.sbp)
            )
        source, target = seen_sharding(tensor._spec), seen_sharding(owner)
        if source.placement is not target.placement:
            return tensor.to_global(target.placement, target.summed.sbp)
        if modes.planner is not None:  # Its plan says where a gradient is converted.
            return tensor
        pairs = zip(source.sbp, target.sbp, strict=True)
        sbp = tuple(wanted if isinstance(wanted, Split) else held for held, wanted in pairs)
        return tensor if sbp == source.sbp else tensor.to_global(sbp=sbp)

    def leaf_grad(self, grad: Tensor) -> Tensor:
        grad = grad.global_to_global(self.sharding.placement, self.sharding.summed.sbp, copy=True)
        return grad if grad.stride() == self.preserved().strides else super().leaf_grad(grad)

    def repr_fields(self, tensor: Tensor) -> list[str]:
        return [f"placement={self.sharding.placement}", f"sbp={self.sharding.sbp}"]


@functools.lru_cache(maxsize=16384)
def make_global_spec(spec: Spec, sharding: Sharding, shard: Spec) -> GlobalSpec:
    return GlobalSpec(spec, sharding, shard)


@functools.lru_cache(maxsize=16384)
def dense_shard(spec: Spec, sharding: Sharding) -> Spec:
    """The spec of a fresh shard for this rank, with its dimensions in the global order."""
    shape = sharding.shard_shape(spec.shape)
    usual = spec.is_contiguous or len(shape) != spec.ndim
    strides = None if usual else dense_strides(shape, stride_order(spec.strides))
    return make_spec(shape, spec.dtype, sharding._local, strides)


def spec_of(tensor: Tensor) -> GlobalSpec:
    if not isinstance(spec := tensor._spec, GlobalSpec):
        raise RuntimeError(_IS_LOCAL)
    return spec


def shifted(sharding: Sharding, count: int) -> Sharding:
    """The sharding with more dimensions in front, or fewer. A split of one that goes is dropped."""
    if not count:
        return sharding
    moved = (Split(x.dim + count) if isinstance(x, Split) else x for x in sharding.sbp)
    sbp = tuple(BROADCAST if isinstance(x, Split) and x.dim < 0 else x for x in moved)
    return sharding_of(sharding.placement, sbp)


def seen_sharding(spec: Spec) -> Sharding:
    """A global tensor's sharding or, under `vmap`, that of one example."""
    if not isinstance(physical := spec.physical, GlobalSpec):
        raise RuntimeError(_IS_LOCAL)
    return shifted(physical.sharding, -len(spec.axes))


def stored_shard(tensor: Tensor) -> Tensor:
    """This rank's shard, outside autograd. Unlike `shard_of`, it refreshes no resharded view."""
    return assemble(spec_of(tensor).shard, tensor._storage, tensor._offset, [0])


def wrap_shard(
    shard: Tensor, spec: Spec, sharding: Sharding, versions: list[int] | None = None
) -> Tensor:
    """The global tensor of which this rank holds `shard`."""
    global_spec = make_global_spec(spec.on(CPU), sharding, shard._spec)
    return assemble(global_spec, shard._storage, shard._offset, versions or [0])
