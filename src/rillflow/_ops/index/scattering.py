"""Writing and adding elements at positions that tensors give."""

from __future__ import annotations

from rillflow._core.annotations import Number, Operand, Tensor
from rillflow._core.checks import (
    as_number,
    canonical_dim,
    check_choice,
    check_dtype,
    check_rank,
    check_same_dtype,
    check_shape,
)
from rillflow._core.dispatch.operator import EVERYWHERE, operator
from rillflow._core.dtype import bool_, int64
from rillflow._core.duals import may_be_differentiated
from rillflow._ops.index.indexing import (
    at_least_1d,
    index_put_p,
    scatter_p,
    slice_positions,
    with_rank_of,
)
from rillflow._ops.pointwise.requirements import required
from rillflow._ops.shape.shaping import broadcast_tensors, cat
from rillflow._ops.shape.views import detached_view, replaced


def scatter_operands(
    input: Tensor, dim: int, index: Tensor, src: Operand
) -> tuple[Tensor, int, Tensor, Tensor]:
    """A scatter's arguments, with 0-d tensors as vectors and the source shaped like `index`."""
    x, dim, index = at_least_1d(input), canonical_dim(dim, input.ndim), at_least_1d(index)
    source = (
        at_least_1d(src) if isinstance(src, Tensor) else x.new_full((), src).expand(index.shape)
    )
    check_same_dtype(input=x, src=source)
    if not index.numel():  # Any rank and dtype will do, such as those of `tensor([])`.
        nothing = replaced(x.shape, dim, 0)
        return x, dim, index.to(int64).reshape(nothing), source.flatten()[:0].view(nothing)
    check_rank("src", source, index.ndim)
    if any(n > size for n, size in zip(index.shape, source.shape, strict=True)):
        raise RuntimeError(
            f"index of shape {index._spec.shape} must fit within src's {source._spec.shape}"
        )
    return x, dim, index, source[tuple(map(slice, index.shape))]


def _scatter(
    input: Tensor, dim: int, index: Tensor, src: Operand, accumulate: bool, out: Tensor | None
) -> Tensor:
    x, dim, index, source = scatter_operands(input, dim, index, src)
    target = None if out is None else x
    result = scatter_p(x, index, source, dim=dim, accumulate=accumulate, out=target)
    return with_rank_of(input, result) if out is None else out


@operator(EVERYWHERE)
def scatter(
    input: Tensor,
    dim: int,
    index: Tensor,
    src: Operand | None = None,
    *,
    value: Number | None = None,
    reduce: str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`input` with `src`, or one `value`, written at the places that `gather` would read.

    With `reduce`, they `"add"` to what is there, or `"multiply"` it.

    >>> flow.zeros(4).scatter(0, flow.tensor([1, 3]), 7.0)
    tensor([0., 7., 0., 7.])
    """
    source = value if src is None else src
    if source is None or (src is not None and value is not None):
        raise TypeError("exactly one of src and value must be given")
    check_choice("reduce", reduce, (None, "add", "multiply"), RuntimeError)
    if reduce != "multiply":
        return _scatter(input, dim, index, source, reduce == "add", out)
    if not isinstance(source, Tensor):
        source = input.new_full((), source).expand(index.shape)
    return (input.scatter_reduce if out is None else out.scatter_reduce_)(
        dim, index, source, "prod"
    )


@operator(EVERYWHERE)
def scatter_add(
    input: Tensor, dim: int, index: Tensor, src: Tensor, *, out: Tensor | None = None
) -> Tensor:
    """Like `scatter`, but adds, also where positions repeat."""
    return _scatter(input, dim, index, src, True, out)


def slice_operands(
    input: Tensor, dim: int, index: Tensor, source: Tensor
) -> tuple[Tensor, int, Tensor, Tensor]:
    """Like `slice_positions`, with a source that has one slice for each position."""
    x, dim, positions = slice_positions(input, dim, index)
    check_same_dtype(input=input, source=source)
    if input.ndim:
        check_shape("source", source, replaced(x.shape, dim, positions.shape[0]))
    else:
        check_shape("source", source, ())
        check_shape("the index of a 0-d tensor", positions, (1,))
    return x, dim, positions, at_least_1d(source)


def _put_slices(
    input: Tensor, dim: int, positions: Tensor, values: Tensor, out: Tensor | None, **how: bool
) -> Tensor:
    x = at_least_1d(input)
    result = index_put_p(x, values, positions, dim=dim, out=None if out is None else x, **how)
    return with_rank_of(input, result) if out is None else out


@operator(EVERYWHERE)
def index_add(
    input: Tensor,
    dim: int,
    index: Tensor,
    source: Tensor,
    *,
    alpha: Number = 1,
    out: Tensor | None = None,
) -> Tensor:
    """`input` with `alpha` times each slice of `source` added at the position that `index` gives.

    >>> flow.zeros(3).index_add(0, flow.tensor([2, 2]), flow.ones(2))
    tensor([0., 0., 2.])
    """
    _, dim, positions, values = slice_operands(input, dim, index, source)
    if as_number("alpha", alpha) != 1:
        values = values * values.new_full((), alpha)
    return _put_slices(input, dim, positions, values, out, wrap=False, accumulate=True)


@operator(EVERYWHERE)
def index_copy(
    input: Tensor, dim: int, index: Tensor, source: Tensor, *, out: Tensor | None = None
) -> Tensor:
    """`input` with each slice of `source` written at the position that `index` gives."""
    check_dtype("index", index, int64)
    if source.numel() == 1 and max(input.ndim, source.ndim) == 1:  # A number will do for a slice.
        source = source.view([1] * input.ndim)
    _, dim, positions, values = slice_operands(input, dim, index, source)
    return _put_slices(input, dim, positions, values, out, wrap=False, accumulate=False)


@operator(EVERYWHERE)
def index_fill(
    input: Tensor, dim: int, index: Tensor, value: Operand, *, out: Tensor | None = None
) -> Tensor:
    """`input` with `value` throughout the slices at the given positions.

    >>> flow.zeros(3).index_fill(0, flow.tensor([0, -1]), 5)
    tensor([5., 0., 5.])
    """
    check_dtype("index", index, int64)
    _, dim, positions = slice_positions(input, dim, index)
    if not isinstance(value, Tensor):
        value = input.new_full((), value)
    check_rank("value", value, 0)
    if value.dtype.is_complex and not input.dtype.is_complex:
        raise RuntimeError(f"value must be real for a tensor of {input.dtype}, got {value.dtype}")
    if may_be_differentiated(value):  # A position that is named twice passes its gradient once.
        chosen = positions.new_zeros(at_least_1d(input).shape[dim], dtype=bool_)
        mask = index_fill(chosen, 0, positions, True).view(
            [-1, *[1] * input.ndim][: input.ndim - dim]
        )
        return (input.masked_fill if out is None else out.masked_fill_)(mask, value)
    return _put_slices(
        input, dim, positions, value.to(input.dtype), out, wrap=True, accumulate=False
    )


@operator(EVERYWHERE)
def put(
    input: Tensor,
    index: Tensor,
    source: Tensor,
    accumulate: bool = False,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """`input` with `source` written, or added, at the places that `take` would read."""
    check_dtype("index", index, int64)
    check_same_dtype(input=input, source=source)
    if index.numel() != source.numel():
        raise IndexError(
            f"index and source must have as many elements, got {index.numel()} and {source.numel()}"
        )
    values, positions = source.flatten(), index.flatten()
    how = {"dim": 0, "wrap": True, "accumulate": bool(accumulate)}
    if out is not None and out.is_contiguous():
        index_put_p(flat := out.view(-1), values, positions, out=flat, **how)
        return out
    result = index_put_p(input.flatten(), values, positions, **how).view(input.shape)
    return detached_view(result) if out is None else out.copy_(result)


@operator(EVERYWHERE)
def masked_scatter(input: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    """`input` with the elements of `source`, one after another, wherever the mask is true.

    >>> flow.zeros(3).masked_scatter(flow.tensor([True, False, True]), flow.tensor([1.0, 2.0]))
    tensor([1., 0., 2.])
    """
    check_dtype("mask", mask, bool_)
    check_same_dtype(input=input, source=source)
    (x, mask), supply = broadcast_tensors(input, mask), source.flatten()
    needed = mask.sum()
    message = f"source has {supply.shape[0]} elements, but the mask asks for {{}}"
    needed = required(needed, needed <= supply.shape[0], message)
    # The count of true elements so far picks from the source, behind one unused element.
    taken = mask.flatten().cumsum(0).minimum(needed).view(mask.shape)
    return cat([supply.new_zeros(1), supply]).take(taken).where(mask, x).contiguous()
