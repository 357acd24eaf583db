"""Between a rank's shard and a global tensor on a mesh. These take and give any class of tensor.

They must run with the overrides of subclasses disabled.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from rillflow._comm import world
from rillflow._core.annotations import Shape, Tensor
from rillflow._core.device import META
from rillflow._core.sbp import Split
from rillflow._core.spec import Layout, make_spec
from rillflow._distributed import conversion
from rillflow._distributed.placement import BROADCAST, Sharding
from rillflow._distributed.shards import seen_sharding
from rillflow._ops.creation.factories import empty
from rillflow.distributed.device_mesh import DeviceMesh
from rillflow.distributed.tensor._layout import MetaSpec, sharding_for
from rillflow.distributed.tensor.placement_types import Partial, Placement, Replicate, Shard

_REDUCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "max": lambda x: x.amax(0),
    "min": lambda x: x.amin(0),
    "product": lambda x: x.prod(0),
}


def meta_like(model: Tensor, sharding: Sharding, shape: Shape | None = None) -> Tensor:
    """A meta tensor that remembers a layout."""
    result = empty(model.shape if shape is None else shape, dtype=model.dtype, device=META)
    result._spec = MetaSpec(result._spec, sharding)
    return result.requires_grad_(model.requires_grad)


def resharded(tensor: Tensor, sharding: Sharding) -> Tensor:
    """A tensor under another sharding, or itself. Its gradient comes back differentiably."""
    if isinstance(tensor._spec, MetaSpec):
        return meta_like(tensor, sharding)
    return conversion._ensure_sharding(tensor, sharding)


def check_local(tensor: Tensor) -> None:
    if tensor._spec.device._kind or tensor.layout is not Layout.strided:
        raise RuntimeError("the tensor must be a dense, local one; a DTensor has redistribute()")


def _even_shape(local: Tensor, sharding: Sharding) -> Shape:
    shapes = dict.fromkeys(sharding.placement._members, local._spec.shape)
    return conversion._global_shape(sharding, shapes)


def joined(
    local: Tensor, sharding: Sharding, shape: Sequence[int] | None = None, check: bool = False
) -> Tensor:
    """The tensor whose shard this is. Without `shape`, the ranks tell each other their sizes."""
    check_local(local)
    if local.is_meta:
        return meta_like(local, sharding, tuple(shape or _even_shape(local, sharding)))
    is_member = world.rank() in sharding.placement._coordinates
    is_split = any(isinstance(sbp, Split) for sbp in sharding.sbp)
    if is_member and (check or (shape is None and is_split)):
        found = conversion._all_gather_spec(local, sharding)[0].shape
        shape = found if shape is None else shape
    spec = make_spec(_even_shape(local, sharding) if shape is None else tuple(shape), local.dtype)
    if is_member and local._spec.shape != (due := sharding.shard_shape(spec.shape)):
        raise RuntimeError(
            f"rank {world.rank()}'s shard of shape {spec.shape} as {sharding} must have shape"
            f" {due}, got {local._spec.shape}"
        )
    shard = conversion.own_shard(local, spec, sharding)
    if check:
        shard = conversion._from_first_replica(shard, sharding)
    return conversion.from_shards(local, shard, spec, sharding, local.requires_grad)


def from_local(
    local: Tensor,
    mesh: DeviceMesh,
    placements: Sequence[Placement] | None,
    shape: Sequence[int] | None = None,
    check: bool = False,
) -> Tensor:
    """`joined`, for placements that may name any reduction."""
    given = list(placements) if isinstance(placements, Sequence) else placements
    for axis, one in enumerate(given) if isinstance(given, list) else ():
        if not isinstance(one, Partial) or one.reduce_op == "sum":
            continue
        assert given is not None
        if one.reduce_op == "avg":
            local, given[axis] = local / mesh.size(axis), Partial()
        else:
            terms = joined(local[None], sharding_for(mesh._along(axis), [Shard(0)], local.ndim + 1))
            local, given[axis] = _REDUCTIONS[one.reduce_op](whole(terms)), Replicate()
    return joined(local, sharding_for(mesh, given, local.ndim), shape, check)


def to_local(tensor: Tensor, grad_sharding: Sharding | None = None) -> Tensor:
    """This rank's shard. Its gradient is taken as a shard under `grad_sharding`, if given."""
    spec = tensor._spec
    if isinstance(spec, MetaSpec):
        shard = empty(spec.sharding.shard_shape(spec.shape), dtype=spec.dtype, device=META)
        return shard.requires_grad_(tensor.requires_grad)
    if grad_sharding is None:
        return conversion.to_local(tensor)
    shard = conversion.to_local(tensor.detach())

    def undo(grad: Tensor) -> Tensor:
        return resharded(joined(grad, grad_sharding, spec.shape), seen_sharding(spec).summed)

    return conversion._recorded("ToLocalBackward", tensor, shard, undo, tensor.requires_grad)


def whole(tensor: Tensor, grad_sharding: Sharding | None = None) -> Tensor:
    """All of a tensor's values, on each rank of its mesh."""
    spec = tensor._spec
    sharding = spec.sharding if isinstance(spec, MetaSpec) else seen_sharding(spec)
    replicated = sharding.with_sbp(range(len(sharding.sbp)), BROADCAST)
    return to_local(resharded(tensor, replicated), grad_sharding)


def cut(full: Tensor, sharding: Sharding) -> Tensor:
    """A new tensor, of which each rank takes its shard from its own copy of the whole."""
    replicated = joined(full.detach(), sharding.placement._replicated)
    if full.is_meta or sharding is sharding.placement._replicated:
        return resharded(replicated, sharding) if full.is_meta else replicated.clone()
    return resharded(replicated, sharding)
