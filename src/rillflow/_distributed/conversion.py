"""Between local and global tensors, and between shardings. All of it is differentiable."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Sequence
from typing import Any

from rillflow._comm import world
from rillflow._comm.buffers import row_major
from rillflow._comm.process_group import communicator_of, world_communicator
from rillflow._core.annotations import Device, Shape, Spec, Tensor
from rillflow._core.autograd import engine
from rillflow._core.autograd.graph import Grads, Node, attach
from rillflow._core.autograd.views import link_to
from rillflow._core.batching import all_examples, mapped_like, sizes_of
from rillflow._core.checks import describe
from rillflow._core.dispatch.operator import METHOD, PROPERTY, operator
from rillflow._core.dtype import Kind
from rillflow._core.duals import linear_map
from rillflow._core.modes import modes
from rillflow._core.sbp import Sbp, Split
from rillflow._core.spec import make_spec
from rillflow._core.tensor import assemble
from rillflow._distributed.placement import BROADCAST, Placement, SbpLike, Sharding, on_device
from rillflow._distributed.planning.survey import Request
from rillflow._distributed.reshard import reshard
from rillflow._distributed.resharded_views import resharded_copy, resharded_view, shard_of
from rillflow._distributed.shards import seen_sharding, shifted, spec_of, wrap_shard
from rillflow._ops.creation.factories import empty
from rillflow._ops.sparse.storage import is_sparse


class _Conversion(Node):
    """The autograd node of a conversion. `undo` converts the gradient back."""

    __slots__ = ("_name", "_undo")

    def __init__(
        self, name: str, source: Tensor, result: Tensor, undo: Callable[[Tensor], Tensor]
    ) -> None:
        super().__init__([engine.current_edge(source)], [result._spec])
        self._name, self._undo = name, undo

    def name(self) -> str:
        return self._name

    def backward(self, grads: Grads, needs: Sequence[bool]) -> Sequence[Tensor | None]:
        return [None if grad is None else self._undo(grad) for grad in grads]


def _recorded(
    name: str, source: Tensor, result: Tensor, undo: Callable[[Tensor], Tensor], wanted: bool
) -> Tensor:
    if wanted and modes.grad and result.dtype._kind >= Kind.FLOAT:
        attach(result, (_Conversion(name, source, result, undo), 0))
    return result


def checked_placement(placement: Any) -> Placement:
    if not isinstance(placement, Placement):
        raise TypeError(f"placement must be a placement, not {describe(placement)}")
    if modes.planner is not None and modes.planner.imagined not in (None, placement):
        raise RuntimeError(f"plan: with a mesh, build must not name {placement}")
    return placement


@linear_map
def _to_sharding(input: Tensor, request: Request, grad_sharding: Sharding | None = None) -> Tensor:
    def undo(grad: Tensor) -> Tensor:  # `grad_for` moves it to the input's placement.
        return grad if grad_sharding is None else _ensure_sharding(grad, grad_sharding, True)

    request.target.check_fits(input._spec.shape)
    source, target = all_examples(input), shifted(request.target, len(input._spec.axes))
    if modes.planner is None:
        whole, is_alias = resharded_copy(source, target), False
    else:
        whole, is_alias = modes.planner.convert(source, request._replace(target=target))
    result = mapped_like(input, whole)
    result = _recorded("ToGlobalBackward", input, result, undo, input.requires_grad)
    if is_alias and source is input:
        result._view = link_to(input, (), modes.grad)
    return result


def _ensure_sharding(input: Tensor, sharding: Sharding, is_grad_sbp: bool = False) -> Tensor:
    is_there = seen_sharding(input._spec) is sharding and modes.planner is None
    return input if is_there else _to_sharding(input, Request(sharding, is_grad_sbp=is_grad_sbp))


@operator(METHOD)
def global_to_global(
    input: Tensor,
    placement: Device | None = None,
    sbp: SbpLike | None = None,
    *,
    grad_sbp: SbpLike | None = None,
    check_meta: bool = False,
    copy: bool = False,
) -> Tensor:
    """`to_global`, for a tensor that is global already."""
    source = seen_sharding(input._spec)
    mesh = source.placement if placement is None else checked_placement(placement)
    target = mesh._sharding(source.sbp if sbp is None else sbp)
    grad_sharding = source.placement._sharding(grad_sbp) if grad_sbp else None
    if check_meta:
        details = f"of {input.dtype} of shape {input._spec.shape} from {source} to {target}"
        world_communicator().barrier("to_global", details)
    may_alias = grad_sharding is None and not copy
    if target is source and may_alias and (modes.planner is None or sbp is None):
        return input
    return _to_sharding(input, Request(target, sbp is not None, may_alias), grad_sharding)


def _global_shape(sharding: Sharding, shapes: dict[int, Shape]) -> Shape:
    """The shape that the shards along the mesh's first rows and columns add up to."""
    mesh, first = sharding.placement, sharding.placement._members[0]
    sharding.check_fits(shapes[first])

    def size(dim: int) -> int:
        axes = [axis for axis, sbp in enumerate(sharding.sbp) if sbp == Split(dim)]
        return sum((*shapes[rank], *[0] * (dim + 1))[dim] for rank in mesh._along(axes, first))

    return tuple(map(size, range(len(shapes[first]))))


def _all_gather_spec(input: Tensor, sharding: Sharding) -> tuple[Spec, bool]:
    """The global spec, and whether any shard requires gradients. All ranks raise alike."""
    own = input._spec.shape, input.dtype, input.requires_grad
    members = sharding.placement._members
    callers = tuple(sorted(sharding.placement._callers._members))
    gathered = communicator_of(callers).all_gather_object("to_global", own, f"to {sharding}")
    columns = zip(*gathered, strict=True)
    shapes, dtypes, grads = (dict(zip(callers, column, strict=True)) for column in columns)
    shape, dtype = _global_shape(sharding, shapes), dtypes[members[0]]
    for rank in members:
        if dtypes[rank] is not dtype:
            raise RuntimeError(
                f"the ranks' shards must have one dtype; rank {members[0]} has {dtype} and rank"
                f" {rank} has {dtypes[rank]}"
            )
        if shapes[rank] != (due := tuple(map(len, sharding.box(shape, rank) or ()))):
            raise RuntimeError(
                f"as {sharding}, rank {rank}'s shard must have shape {due}, got {shapes[rank]};"
                f" the shards' shapes are {[shapes[rank] for rank in members]}"
            )
    return make_spec(shape, dtype), any(grads[rank] for rank in members)


def own_shard(input: Tensor, spec: Spec, sharding: Sharding) -> Tensor:
    """Under `vmap`, that of all examples."""
    if world.rank() not in sharding.placement._coordinates:
        return empty(0, dtype=spec.dtype, device=sharding._local)
    return all_examples(input).detach().contiguous().to(sharding._local)


def _from_first_replica(shard: Tensor, sharding: Sharding) -> Tensor:
    mesh, me, axes = sharding.placement, world.rank(), sharding.axes(BROADCAST)
    if me not in mesh._coordinates or len(ranks := mesh._along(axes, me)) == 1:
        return shard
    source, target = (on_device(mesh._local, some)._replicated for some in (ranks[:1], ranks))
    return reshard(shard, shard._spec, source, target)


def from_shards(input: Tensor, shard: Tensor, spec: Spec, sharding: Sharding, grad: bool) -> Tensor:
    """The global tensor of shards that are known to fit together. `shard` came from `input`."""
    local = input._spec

    def undo(grad: Tensor) -> Tensor:
        own = to_local(_ensure_sharding(grad, sharding.summed))
        inside = world.rank() in sharding.placement._coordinates
        own = own if inside else own.sum().expand(local.shape)  # Zeros, still in the graph.
        return own.to(local.device)

    sizes = sizes_of([local]).values()
    whole = spec.new((*sizes, *spec.shape)) if sizes else spec
    result = wrap_shard(shard, whole, shifted(sharding, len(sizes)), shard._versions)
    result = mapped_like(input, result)
    return _recorded("LocalToGlobalBackward", input, result, undo, grad)


@operator(METHOD)
@linear_map
def local_to_global(
    input: Tensor,
    placement: Device | None = None,
    sbp: SbpLike | None = None,
    *,
    check_meta: bool = True,
    copy: bool = False,
) -> Tensor:
    """`to_global`, for a local tensor."""
    if input.is_global:
        raise RuntimeError("the tensor must be local, but is global already")
    if placement is None or sbp is None:
        raise ValueError("a local tensor needs both placement and sbp")
    if input.is_meta or is_sparse(input):
        raise RuntimeError("a meta or sparse tensor cannot become global")
    sharding = checked_placement(placement)._sharding(sbp)
    if check_meta and not (modes.planner and modes.planner.imagined):
        spec, grad = _all_gather_spec(input, sharding)
    else:
        shapes = dict.fromkeys(sharding.placement._members, input._spec.shape)
        spec, grad = make_spec(_global_shape(sharding, shapes), input.dtype), input.requires_grad
    shard = _from_first_replica(own_shard(input, spec, sharding), sharding)
    if shard._storage is input._storage and (copy or shard._storage.nbytes != shard.nbytes):
        shard = shard.clone()
    return from_shards(input, shard, spec, sharding, grad)


@operator(METHOD)
def to_global(
    input: Tensor,
    placement: Device | None = None,
    sbp: SbpLike | None = None,
    *,
    grad_sbp: SbpLike | None = None,
    check_meta: bool | None = None,
    copy: bool = False,
) -> Tensor:
    """The tensor on a placement, with one sbp for each of its axes. Every rank must call this.

    A global tensor keeps its value, and whichever of the two is left out. `grad_sbp` fixes the
    layout in which its gradient comes back.

    A local tensor is this rank's shard: splits are joined, partial sums are added, and a broadcast
    takes the first rank's data. The ranks compare shapes and dtypes unless `check_meta` is false,
    in which case all shards must be alike. It moves to the placement's device. Only `copy`
    guarantees memory of its own.

    >>> x = flow.ones(2).to_global(flow.placement.all("cpu"), flow.sbp.split(0))
    >>> x.sum().sbp
    (rillflow.sbp.partial_sum,)
    """
    if input.is_global:
        return global_to_global(
            input, placement, sbp, grad_sbp=grad_sbp, check_meta=bool(check_meta), copy=copy
        )
    return local_to_global(input, placement, sbp, check_meta=check_meta is not False, copy=copy)


@operator(METHOD)
@linear_map
def to_local(input: Tensor, *, copy: bool = False) -> Tensor:
    """This rank's shard of a global tensor. Outside the placement it is empty."""
    spec, seen, sizes = input._spec, seen_sharding(input._spec), sizes_of([input._spec]).values()
    if modes.planner is not None:
        seen = shifted(modes.planner.local_sharding(all_examples(input)), -len(sizes))
    shard = shard_of(all_examples(input), shifted(seen, len(sizes)))
    if sizes and world.rank() not in seen.placement._coordinates:
        shard = shard.view(*sizes, 0)

    @linear_map
    def undo(grad: Tensor) -> Tensor:
        dense, sharding = spec.new(), seen.summed
        own = own_shard(grad, dense, sharding)
        return from_shards(grad, own, dense, sharding, grad.requires_grad)

    result: Tensor = assemble(shard._spec, shard._storage, shard._offset, input._versions)
    result = mapped_like(input, result.clone() if copy else result)
    return _recorded("ToLocalBackward", input, result, undo, input.requires_grad)


@operator(METHOD, planned=False)
def to_consistent(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Raises, as it does in OneFlow, where `to_global` took its place."""
    raise RuntimeError("OneFlow removed this name; use to_global")


@operator(PROPERTY)
def placement(input: Tensor) -> Placement:
    """The ranks that hold a global tensor."""
    return seen_sharding(input._spec).placement


@operator(PROPERTY)
def sbp(input: Tensor) -> tuple[Sbp, ...]:
    """How a global tensor lies along each axis of its placement."""
    held = seen_sharding(input._spec)
    return (modes.planner.visible_sharding(input, held) if modes.planner else held).sbp


@operator(METHOD)
def _replicated_view(input: Tensor) -> Tensor:
    """A broadcast view, whose strides therefore describe its memory."""
    spec = spec_of(input)
    if spec.sharding is spec.sharding.placement._replicated:
        return input
    view = resharded_view(input, spec.sharding.placement._replicated)
    return _recorded("ToGlobalBackward", input, view, lambda grad: grad, input.requires_grad)


@operator(METHOD)
def _replicate(input: Tensor, device: Device) -> Tensor:
    """A local tensor that every rank has made from the same data, as a broadcast one."""
    sharding = checked_placement(device)._replicated
    if (group := communicator_of(sharding.placement._members)).position >= 0:
        checksum = zlib.crc32(row_major(input).tobytes())
        group.barrier("tensor", f"of shape {input._spec.shape} with checksum {checksum:08x}")
    return wrap_shard(own_shard(input, input._spec, sharding), input._spec, sharding)
