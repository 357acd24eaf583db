"""Between local and global tensors, and between spreads. All of it is differentiable."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Sequence
from typing import Any

from rillflow._core.annotations import Device, Shape, Spec, Tensor
from rillflow._core.autograd import engine
from rillflow._core.autograd.graph import Grads, Node, attach
from rillflow._core.checks import describe
from rillflow._core.device import CPU
from rillflow._core.dispatch.operator import METHOD, PROPERTY, operator
from rillflow._core.dtype import Kind
from rillflow._core.modes import modes
from rillflow._core.sbp import Sbp, Split
from rillflow._core.spec import make_spec
from rillflow._core.tensor import assemble
from rillflow._distributed import world
from rillflow._distributed.group import everyone, group_of
from rillflow._distributed.pieces import joined, spec_of, spread_in
from rillflow._distributed.placement import BROADCAST, Placement, SbpLike, Spread, spread_of
from rillflow._distributed.redistribution import redistributed
from rillflow._distributed.stand_ins import copied, piece_of, stand_in
from rillflow._ops.creation.factories import empty


class _Conversion(Node):
    """The value stays the same, and so does its gradient. Only the form changes."""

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
    return placement


def respread(input: Tensor, target: Spread, grad_spread: Spread | None = None) -> Tensor:
    def undo(grad: Tensor) -> Tensor:  # The engine sends it on to the input's placement.
        return grad if grad_spread is None else _as(grad, grad_spread)

    target.check_fits(input._spec.shape)
    return _recorded("ToGlobalBackward", input, copied(input, target), undo, input.requires_grad)


def _as(input: Tensor, spread: Spread) -> Tensor:
    return input if spec_of(input).spread is spread else respread(input, spread)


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
    source = spec_of(input).spread
    mesh = source.placement if placement is None else checked_placement(placement)
    target = mesh._spread(source.sbp if sbp is None else sbp)
    grad_spread = source.placement._spread(grad_sbp) if grad_sbp else None
    if check_meta:
        details = f"of {input.dtype} of shape {input._spec.shape} from {source} to {target}"
        everyone().barrier("to_global", details)
    if target is source and grad_spread is None and not copy:
        return input
    return respread(input, target, grad_spread)


def _whole_shape(spread: Spread, shapes: dict[int, Shape]) -> Shape:
    """The shape that the pieces along the mesh's first rows and columns add up to."""
    mesh, first = spread.placement, spread.placement._members[0]
    spread.check_fits(shapes[first])

    def size(dim: int) -> int:
        axes = [axis for axis, sbp in enumerate(spread.sbp) if sbp == Split(dim)]
        return sum((*shapes[rank], *[0] * (dim + 1))[dim] for rank in mesh._along(axes, first))

    return tuple(map(size, range(len(shapes[first]))))


def _agreed_whole(input: Tensor, spread: Spread) -> tuple[Spec, bool]:
    """The whole's spec, and whether it requires gradients. Every rank finds the same faults."""
    own = input._spec.shape, input.dtype, input.requires_grad
    facts, members = everyone().share("to_global", own, f"to {spread}"), spread.placement._members
    whole = _whole_shape(spread, {rank: facts[rank][0] for rank in members})
    dtype = facts[members[0]][1]
    for rank in members:
        due = tuple(map(len, spread.box(whole, rank) or ()))
        if facts[rank][1] is not dtype:
            raise RuntimeError(
                f"the ranks' pieces must have one dtype; rank {members[0]} has {dtype} and rank"
                f" {rank} has {facts[rank][1]}"
            )
        if facts[rank][0] != due:
            raise RuntimeError(
                f"as {spread}, rank {rank}'s piece must have shape {due}, got {facts[rank][0]};"
                f" the pieces' shapes are {[facts[rank][0] for rank in members]}"
            )
    return make_spec(whole, dtype), any(facts[rank][2] for rank in members)


def own_piece(input: Tensor, whole: Spec, spread: Spread) -> Tensor:
    if world.rank() not in spread.placement._coordinates:
        return empty(0, dtype=whole.dtype, device=CPU)
    return input.detach().contiguous()


def _from_first_replica(piece: Tensor, spread: Spread) -> Tensor:
    mesh, me, axes = spread.placement, world.rank(), spread.axes(BROADCAST)
    if me not in mesh._coordinates or len(ranks := mesh._along(axes, me)) == 1:
        return piece
    source, target = (Placement(mesh.type, some)._replicated for some in (ranks[:1], ranks))
    return redistributed(piece, piece._spec, source, target)


def from_pieces(input: Tensor, piece: Tensor, whole: Spec, spread: Spread, grad: bool) -> Tensor:
    """The global tensor of pieces that are known to fit together. `piece` came from `input`."""
    local = input._spec

    def undo(grad: Tensor) -> Tensor:
        own = to_local(_as(grad, spread.summed))
        inside = world.rank() in spread.placement._coordinates
        return own if inside else own.sum().expand(local.shape)  # Zeros, with the same history.

    result = joined(piece, whole, spread, piece._versions)
    return _recorded("LocalToGlobalBackward", input, result, undo, grad)


@operator(METHOD)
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
    if input.is_meta or input.is_sparse:
        raise RuntimeError("a meta or sparse tensor cannot become global")
    if input.is_cuda:
        raise RuntimeError(f"global tensors are in main memory, but this one is on {input.device}")
    spread = checked_placement(placement)._spread(sbp)
    if check_meta:
        whole, grad = _agreed_whole(input, spread)
    else:
        shapes = dict.fromkeys(spread.placement._members, input._spec.shape)
        whole, grad = make_spec(_whole_shape(spread, shapes), input.dtype), input.requires_grad
    piece = _from_first_replica(own_piece(input, whole, spread), spread)
    if piece._storage is input._storage and (copy or piece._storage.nbytes != piece.nbytes):
        piece = piece.clone()
    return from_pieces(input, piece, whole, spread, grad)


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

    A local tensor is this rank's piece: splits are joined, partial sums are added, and a broadcast
    takes the first rank's data. The ranks compare shapes and dtypes unless `check_meta` is false,
    in which case all pieces must be alike. Only `copy` guarantees memory of its own.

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
def to_local(input: Tensor, *, copy: bool = False) -> Tensor:
    """This rank's piece of a global tensor. Outside the placement it is empty."""
    spec, piece = spec_of(input), piece_of(input)

    def undo(grad: Tensor) -> Tensor:
        whole, spread = spec.new(), spec.spread.summed
        return from_pieces(grad, own_piece(grad, whole, spread), whole, spread, grad.requires_grad)

    result: Tensor = assemble(piece._spec, piece._storage, piece._offset, input._versions)
    result = result.clone() if copy else result
    return _recorded("ToLocalBackward", input, result, undo, input.requires_grad)


@operator(PROPERTY)
def placement(input: Tensor) -> Placement:
    """The ranks that hold a global tensor."""
    return spec_of(input).spread.placement


@operator(PROPERTY)
def sbp(input: Tensor) -> tuple[Sbp, ...]:
    """How a global tensor lies along each axis of its placement."""
    return spec_of(input).spread.sbp


# What the layers below need of global tensors.


@operator(METHOD)
def _gathered(input: Tensor) -> Tensor:
    """The whole value as a local tensor, on every rank of the job."""
    spread = spec_of(input).spread
    if len(spread.placement._members) < world.size():
        return to_local(_as(input, Placement.all(spread.type)._replicated))
    return to_local(_as(input, spread.placement._replicated))


@operator(METHOD)
def _whole_on_every_rank(input: Tensor) -> Tensor:
    """A view that has the whole's strides in memory too."""
    spec = spec_of(input)
    if spec.spread is spec.spread.placement._replicated:
        return input
    view = stand_in(input, spec.spread.placement._replicated)
    return _recorded("ToGlobalBackward", input, view, lambda grad: grad, input.requires_grad)


@operator(METHOD)
def _moved_to(input: Tensor, device: Device) -> Tensor:
    return to_global(input, device, checked_placement(device)._replicated.sbp)


@operator(METHOD)
def _known_to_all(input: Tensor, device: Device) -> Tensor:
    """A local tensor that every rank has made from the same data, as a broadcast one."""
    spread = checked_placement(device)._replicated
    if (group := group_of(spread.placement._members)).position >= 0:
        checksum = zlib.crc32(input._array().tobytes())
        group.barrier("tensor", f"of shape {input._spec.shape} with checksum {checksum:08x}")
    return joined(own_piece(input, input._spec, spread), input._spec, spread)


@operator(METHOD)
def _sent_back_to(input: Tensor, owner: Spec) -> Tensor:
    """A gradient on its owner's placement, and split where its owner is.

    Elsewhere it stays as it is, so that partial sums are added up once, as late as possible.
    """
    if not owner.is_global:
        return _gathered(input)
    source, target = spec_of(input).spread, spread_in(owner)
    if source.placement is not target.placement:
        return respread(input, target.summed)
    pairs = zip(source.sbp, target.sbp, strict=True)
    sbp = tuple(wanted if isinstance(wanted, Split) else held for held, wanted in pairs)
    return _as(input, spread_of(target.placement, sbp))


@operator(METHOD)
def _settled_as(input: Tensor, owner: Spec) -> Tensor:
    """A gradient to keep: laid out like its owner, in memory of its own."""
    grad, strides = respread(input, spread_in(owner).summed), owner.preserved().strides
    return grad if grad.stride() == strides else grad._copy_strided(strides)
