"""The payload of a global tensor: the whole's metadata over the memory of this rank's shard."""

from __future__ import annotations

import functools

from rillflow._core.device import CPU, Device
from rillflow._core.sbp import Split
from rillflow._core.spec import Shape, Spec, dense_strides, make_spec, stride_order
from rillflow._core.tensor import Tensor, assemble
from rillflow._distributed.placement import BROADCAST, Sharding, sharding_of


class GlobalSpec(Spec):
    """Its shape and strides are those of the whole, and its device is the placement."""

    __slots__ = ("shard", "sharding")
    kind = "global"
    is_global = True

    def __init__(self, whole: Spec, sharding: Sharding, shard: Spec) -> None:
        super().__init__(whole.shape, whole.dtype, sharding.placement, whole.strides)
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


@functools.lru_cache(maxsize=16384)
def global_spec(whole: Spec, sharding: Sharding, shard: Spec) -> GlobalSpec:
    return GlobalSpec(whole, sharding, shard)


@functools.lru_cache(maxsize=16384)
def dense_shard(whole: Spec, sharding: Sharding) -> Spec:
    """Fresh memory for this rank's shard, with its dimensions in the whole's order."""
    shape = sharding.shard_shape(whole.shape)
    usual = whole.is_contiguous or len(shape) != whole.ndim
    strides = None if usual else dense_strides(shape, stride_order(whole.strides))
    return make_spec(shape, whole.dtype, CPU, strides)


def spec_of(tensor: Tensor) -> GlobalSpec:
    if not isinstance(spec := tensor._spec, GlobalSpec):
        raise RuntimeError("the tensor must be global, but is local; to_global() makes it so")
    return spec


def bare_shard(tensor: Tensor) -> Tensor:
    """This rank's part as a local tensor, unknown to autograd."""
    return assemble(spec_of(tensor).shard, tensor._storage, tensor._offset, [0])


def wrap_shard(
    shard: Tensor, whole: Spec, sharding: Sharding, versions: list[int] | None = None
) -> Tensor:
    """The global tensor of which this rank holds `shard`."""
    spec = global_spec(whole.on(CPU), sharding, shard._spec)
    return assemble(spec, shard._storage, shard._offset, versions or [0])


def sharding_in(spec: Spec) -> Sharding:
    assert isinstance(spec, GlobalSpec)
    return spec.sharding
