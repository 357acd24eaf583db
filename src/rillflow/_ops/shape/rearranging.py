"""Copies with the elements reversed, rotated or repeated."""

from __future__ import annotations

from rillflow._core import sbp
from rillflow._core.annotations import Ints, MemoryFormat, Shape, Spec, Tensor
from rillflow._core.checks import (
    as_int,
    as_ints,
    canonical_dims,
    check_min_rank,
    check_not_negative,
    spread_ints,
)
from rillflow._core.dispatch.operator import FLOW, METHOD, operator
from rillflow._core.dispatch.primitive import primitive
from rillflow._ops.shape.shaping import cat, split
from rillflow._ops.shape.views import detached_view, view_p


@primitive(
    grad=(lambda g, dims: flip_p(g, dims=dims),),
    sbp=lambda x, dims: sbp.signatures([labels := sbp.labels(x.ndim, dims)], labels, linear=[(0,)]),
)
def flip_p(x: Spec, *, dims: Shape) -> Spec:
    return x.preserved()


@operator(FLOW | METHOD)
def flip(input: Tensor, *which: Ints, dims: Ints | None = None) -> Tensor:
    """A copy with the order reversed along some dimensions.

    >>> flow.arange(3).flip(0)
    tensor([2, 1, 0])
    """
    chosen = canonical_dims(spread_ints("dims", which, dims), input.ndim, "dims")
    return flip_p(input, dims=chosen if input.ndim else ())


@operator(FLOW | METHOD)
def fliplr(input: Tensor) -> Tensor:
    """A copy with the columns, dimension 1, reversed."""
    check_min_rank("input", input, 2)
    return flip_p(input, dims=(1,))


@operator(FLOW | METHOD)
def flipud(input: Tensor) -> Tensor:
    """A copy with the rows, dimension 0, reversed."""
    check_min_rank("input", input, 1)
    return flip_p(input, dims=(0,))


@operator(FLOW | METHOD)
def rot90(input: Tensor, k: int = 1, dims: Ints = (0, 1)) -> Tensor:
    """A copy turned by `k` right angles, from the first of `dims` towards the second.

    >>> flow.tensor([[1, 2], [3, 4]]).rot90()
    tensor([[2, 4],
            [1, 3]])
    """
    check_min_rank("input", input, 2)
    plane, turns = canonical_dims(dims, input.ndim, "dims"), as_int("k", k) % 4
    if len(plane) != 2:
        raise RuntimeError(f"dims must name two dimensions, got {dims}")
    flipped = flip_p(input, dims=((), plane[1:], plane, plane[:1])[turns])
    turned = flipped.transpose(*plane) if turns % 2 else flipped
    return detached_view(turned) if turns else turned.contiguous()


@operator(METHOD | FLOW)
def repeat(input: Tensor, *sizes: Ints, repeats: Ints | None = None) -> Tensor:
    """Copies of the whole tensor side by side, so many along each dimension.

    >>> flow.tensor([1, 2]).repeat(2)
    tensor([1, 2, 1, 2])
    """
    counts = spread_ints("repeats", sizes, repeats)
    if len(counts) < input.ndim:
        raise RuntimeError(f"repeats must cover all {input.ndim} dimensions, got {counts}")
    check_not_negative("repeats", counts)
    pairs = list(zip(counts, (1,) * (len(counts) - input.ndim) + input._spec.shape, strict=True))
    spaced = input.reshape([n for _, size in pairs for n in (1, size)])
    copies = spaced.expand([n for pair in pairs for n in pair])
    fresh = copies.clone(memory_format=MemoryFormat.contiguous_format)
    return detached_view(view_p(fresh, shape=tuple(count * size for count, size in pairs)))


@operator(FLOW | METHOD)
def tile(input: Tensor, *counts: Ints, dims: Ints | None = None) -> Tensor:
    """Like `repeat`, but too few counts apply to the last dimensions."""
    given = spread_ints("dims", counts, dims)
    return repeat(input, (1,) * (input.ndim - len(given)) + given)


@operator(FLOW | METHOD)
def roll(input: Tensor, shifts: Ints, dims: Ints | None = None) -> Tensor:
    """Shift elements along dimensions, wrapping around. With no `dims`, in row-major order.

    >>> flow.arange(5).roll(2)
    tensor([3, 4, 0, 1, 2])
    """
    steps, chosen = as_ints("shifts", shifts), as_ints("dims", () if dims is None else dims)
    if len(steps) != (len(chosen) or 1):
        raise RuntimeError(f"shifts and dims must be equally long, got {steps} and {chosen}")
    if not chosen:
        return detached_view(roll(input.reshape(-1), steps, 0).view(input.shape))
    for step, dim in zip(steps, chosen, strict=True):
        size = input.size(dim)
        wrapped = step % size if size else 0
        input = cat(split(input, [size - wrapped, wrapped], dim)[::-1], dim)
    return input
