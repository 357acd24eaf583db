"""Reading elements at positions that tensors give, and the primitives that write them there."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from rillflow._core import folds, sbp
from rillflow._core.annotations import DType, Ints, Shape, Spec, Tensor
from rillflow._core.checks import (
    as_ints,
    canonical_dim,
    check_choice,
    check_dtype,
    check_kind,
    check_min_rank,
    check_not_negative,
    check_positive,
    check_rank,
    check_same_dtype,
    check_shape,
)
from rillflow._core.dispatch.operator import FLOW, METHOD, operator
from rillflow._core.dispatch.primitive import Primitive, primitive
from rillflow._core.dtype import Kind, bool_, int32, int64
from rillflow._core.modes import is_grad_enabled
from rillflow._core.oneflow_forms import oneflow_form
from rillflow._core.spec import broadcast_shapes, dense_strides
from rillflow._ops.creation.factories import arange, zeros
from rillflow._ops.oneflow_operands import as_mask
from rillflow._ops.shape.shaping import broadcast_tensors
from rillflow._ops.shape.views import detached_view, replaced


def _picked_shape(x: Spec, indices: Sequence[Spec], dim: int) -> Shape:
    for index in indices:
        check_dtype("index", index, int64, int32)
    try:
        shared = broadcast_shapes(*(index.shape for index in indices))
    except RuntimeError as error:
        raise IndexError(f"the index tensors' {error}") from None
    return (*x.shape[:dim], *shared, *x.shape[dim + len(indices) :])


def _index_signatures(x: Spec, *indices: Spec, dim: int, wrap: bool) -> list[sbp.Signature]:
    """The dimensions that the indices span are labelled after those of `x`."""
    shared, end = broadcast_shapes(*(index.shape for index in indices)), dim + len(indices)
    source, spanned = sbp.labels(x.ndim, range(dim, end)), range(x.ndim, x.ndim + len(shared))
    labelled = [
        [None if d is None else spanned[d] for d in sbp.broadcast_labels(index.shape, shared)]
        for index in indices
    ]
    result = [*source[:dim], *spanned, *source[end:]]
    return sbp.signatures([source, *labelled], result, linear=[(0,)])


def _index_grad(g: Tensor, x_spec: Spec, indices: Sequence[Tensor], dim: int, wrap: bool) -> Tensor:
    grad = g.new_zeros(x_spec.shape)
    return index_put_p(grad, g, *indices, dim=dim, wrap=wrap, accumulate=True, out=grad)


def _with_examples(
    primitive: Primitive[Tensor], count: int, *operands: Tensor, dim: int, **attrs: Any
) -> Tensor:
    """Index the batch too. It is dimension `dim`, and the first of some of the `count` indices."""
    rank, x = max(index.ndim for index in operands[-count:]), operands[0]
    examples = arange(x.shape[dim], device=x.device).view(-1, *[1] * (rank - 1))
    return primitive(*operands[:-count], examples, *operands[-count:], dim=dim, **attrs)


def _index_places(call: folds.Examples, count: int) -> list[folds.Place | None]:
    indices, batched = call.operands[-count:], call.batched[-count:]
    rank = max(index.ndim for index in indices)
    return [
        folds.aligned(x, rank) if own else None for x, own in zip(indices, batched, strict=True)
    ]


def index_fold(call: folds.Examples) -> folds.Fold:
    x, dim, count = call.operands[0], call.attrs["dim"], len(call.operands) - 1
    places = _index_places(call, count)
    if not any(places):
        return call.fold([folds.Place(x.shape), *places], dim=dim + 1)
    result = [folds.Place(call.results[0].shape, dim)]
    if not call.batched[0]:
        return call.fold([None, *places], result)
    function = functools.partial(_with_examples, index_p, count)
    return call.fold([folds.Place(x.shape, dim), *places], result, function)


@primitive(grad=(_index_grad, None), sbp=_index_signatures, batch=index_fold)
def index_p(x: Spec, *indices: Spec, dim: int, wrap: bool) -> Spec:
    """Index consecutive dimensions from `dim`. With `wrap`, positions may be negative."""
    return x.new(_picked_shape(x, indices, dim))


def _index_put_signatures(
    x: Spec, values: Spec, *indices: Spec, dim: int, wrap: bool, accumulate: bool
) -> list[sbp.Signature]:
    """Where it accumulates, ranks may also share out the places, each adding to a term of `x`."""
    read = _index_signatures(x, *indices, dim=dim, wrap=wrap)
    lined_up = sbp.broadcast_labels(values.shape, _picked_shape(x, indices, dim))
    found = sbp.signatures([()] * (2 + len(indices)), (), linear=[(0, 1)])
    for (whole, *places), (part,) in ((one.operands, one.results) for one in read):
        if isinstance(part, sbp.Split) and (accumulate or isinstance(whole, sbp.Split)):
            target = whole if isinstance(whole, sbp.Split) else sbp.Unsplit.PARTIAL_SUM
            source = sbp.Split(lined_up.index(part.dim)) if part.dim in lined_up else None
            found.append(
                sbp.Signature((target, source or sbp.Unsplit.BROADCAST, *places), (target,))
            )
    return found


def _overwritten_grad(
    g: Tensor, indices: Sequence[Tensor], dim: int, wrap: bool, accumulate: bool
) -> Tensor:
    if accumulate:
        return g
    return index_put_p(g, g.new_zeros(()), *indices, dim=dim, wrap=wrap, accumulate=False)


def _landing(
    tangent: Tensor, x: Spec, read: Callable[[Tensor], Tensor], write: Callable[..., Tensor]
) -> Tensor:
    """The tangent of written values, with zeros for those that a later one overwrites.

    As in PyTorch, values that meet in one place all get its gradient. So only with the zeros is
    the gradient of a tangent exact, as `linearize` needs.
    """
    if not (tangent.requires_grad and is_grad_enabled()):
        return tangent
    marks = zeros(x.shape, dtype=int64, device=x.device)
    shape = read(marks).shape
    numbers = arange(1, shape.numel() + 1, device=x.device).view(shape)
    return tangent.where(read(write(marks, numbers)) == numbers, 0)


def _write_jvp(
    t: Sequence[Tensor | None],
    specs: Sequence[Spec],
    accumulate: bool,
    read: Callable[[Tensor], Tensor],
    write: Callable[..., Tensor],
) -> Tensor:
    x, values = (
        zeros((), dtype=spec.dtype, device=spec.device).expand(spec.shape) if x is None else x
        for x, spec in zip(t, specs, strict=True)
    )
    return write(x, values if accumulate else _landing(values, specs[0], read, write))


def _index_put_jvp(
    t: Sequence[Tensor | None],
    x_spec: Spec,
    values_spec: Spec,
    indices: Sequence[Tensor],
    dim: int,
    wrap: bool,
    accumulate: bool,
) -> Tensor:
    return _write_jvp(
        t[:2],
        (x_spec, values_spec),
        accumulate,
        lambda x: index_p(x, *indices, dim=dim, wrap=wrap),
        lambda *pair: index_put_p(*pair, *indices, dim=dim, wrap=wrap, accumulate=accumulate),
    )


def _index_put_fold(call: folds.Examples) -> folds.Fold:
    (x, values, *indices), dim = call.operands, call.attrs["dim"]
    places, rank = _index_places(call, len(indices)), len(_picked_shape(x, indices, dim))
    if not any(places):
        written = folds.aligned(values, rank) if call.batched[1] else None
        return call.fold([folds.Place(x.shape), written, *places], dim=dim + 1)
    whole = folds.Place(x.shape, dim)
    function = functools.partial(_with_examples, index_put_p, len(indices))
    return call.fold([whole, folds.aligned(values, rank, dim), *places], [whole], function)


@primitive(
    grad=(
        _overwritten_grad,
        lambda g, indices, dim, wrap: index_p(g, *indices, dim=dim, wrap=wrap),
        None,
    ),
    jvp=_index_put_jvp,
    batch=_index_put_fold,
    sbp=_index_put_signatures,
    writes_in_place=True,
)
def index_put_p(
    x: Spec, values: Spec, *indices: Spec, dim: int, wrap: bool, accumulate: bool
) -> Spec:
    """`x` with `values` written or added at the places that `index` would read."""
    check_same_dtype(input=x, values=values)
    picked = _picked_shape(x, indices, dim)
    trailing = zip(reversed(values.shape), reversed(picked), strict=False)
    if values.ndim > len(picked) or any(n not in (1, size) for n, size in trailing):
        raise RuntimeError(f"values of shape {values.shape} do not fit the indexed shape, {picked}")
    return x.preserved()


def check_gather(x: Spec, index: Spec, dim: int) -> None:
    check_dtype("index", index, int64, int32)
    check_rank("index", index, x.ndim)
    if any(index.shape[d] > x.shape[d] for d in range(x.ndim) if d != dim):
        raise RuntimeError(
            f"index of shape {index.shape} must fit within the input's {x.shape}, but for"
            f" dimension {dim}"
        )


def gather_labels(x: Spec, index: Spec, dim: int) -> list[int | None]:
    unequal = [d for d in range(x.ndim) if x.shape[d] != index.shape[d]]
    return sbp.labels(x.ndim, [dim, *unequal])


def _gather_grad(g: Tensor, x_spec: Spec, index: Tensor, dim: int) -> Tensor:
    grad = g.new_zeros(x_spec.shape)
    return scatter_p(grad, index, g, dim=dim, accumulate=True, out=grad)


@primitive(
    grad=(_gather_grad, None),
    sbp=lambda x, index, dim: sbp.signatures(
        [labels := gather_labels(x, index, dim), labels], labels, linear=[(0,)]
    ),
)
def gather_p(x: Spec, index: Spec, *, dim: int) -> Spec:
    check_gather(x, index, dim)
    return x.new(index.shape)


def _scattered_grad(g: Tensor, index: Tensor, dim: int, accumulate: bool) -> Tensor:
    if accumulate:
        return g
    return scatter_p(g, index, g.new_zeros(()).expand(index.shape), dim=dim, accumulate=False)


def _scatter_jvp(
    t: Sequence[Tensor | None],
    x_spec: Spec,
    index: Tensor,
    source_spec: Spec,
    dim: int,
    accumulate: bool,
) -> Tensor:
    return _write_jvp(
        t[::2],
        (x_spec, source_spec),
        accumulate,
        lambda x: gather_p(x, index, dim=dim),
        lambda x, source: scatter_p(x, index, source, dim=dim, accumulate=accumulate),
    )


@primitive(
    grad=(_scattered_grad, None, lambda g, index, dim: gather_p(g, index, dim=dim)),
    jvp=_scatter_jvp,
    sbp=lambda x, index, source, dim, accumulate: sbp.signatures(
        [labels := gather_labels(x, index, dim), labels, labels], labels, linear=[(0, 2)]
    ),
    writes_in_place=True,
)
def scatter_p(x: Spec, index: Spec, source: Spec, *, dim: int, accumulate: bool) -> Spec:
    """`x` with `source` written or added at the places that `gather` would read."""
    check_gather(x, index, dim)
    check_same_dtype(input=x, src=source)
    check_shape("src", source, index.shape)
    return x.preserved()


def at_least_1d(x: Tensor) -> Tensor:
    return x if x._spec.ndim else x.unsqueeze(0)


def with_rank_of(input: Tensor, result: Tensor) -> Tensor:
    """Undo `at_least_1d` on a fresh result."""
    return result if input._spec.ndim else detached_view(result.squeeze(0))


@operator(FLOW | METHOD)
def gather(input: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Tensor:
    """Pick elements along a dimension: in a matrix, `out[i, j] = input[i, index[i, j]]` for dim 1.

    >>> flow.tensor([[1, 2], [3, 4]]).gather(1, flow.tensor([[1], [0]]))
    tensor([[2],
            [3]])
    """
    if sparse_grad:
        raise NotImplementedError("sparse_grad must be false; only embeddings have such gradients")
    dim = canonical_dim(dim, input.ndim)
    if not index.numel():  # Any rank and dtype will do, such as those of `tensor([])`.
        return index_p(input.flatten(), index.to(int64), dim=0, wrap=False)
    return with_rank_of(index, gather_p(at_least_1d(input), at_least_1d(index), dim=dim))


def slice_positions(input: Tensor, dim: int, index: Tensor) -> tuple[Tensor, int, Tensor]:
    """The arguments of an `index_*` operator, checked, and with 0-d tensors as vectors."""
    check_rank("index", index, 0, 1)
    return at_least_1d(input), canonical_dim(dim, input.ndim), at_least_1d(index)


@operator(FLOW | METHOD)
def index_select(input: Tensor, dim: int, index: Tensor) -> Tensor:
    """The slices at the given positions along a dimension.

    >>> flow.tensor([10, 20, 30]).index_select(0, flow.tensor([2, 0]))
    tensor([30, 10])
    """
    x, dim, positions = slice_positions(input, dim, index)
    if not input.ndim:
        check_shape("the index of a 0-d tensor", positions, (1,))
    return with_rank_of(input, index_p(x, positions, dim=dim, wrap=False))


@operator(FLOW | METHOD)
def take(input: Tensor, index: Tensor) -> Tensor:
    """The elements at the given positions of the flattened input, in the shape of `index`.

    >>> flow.tensor([[1, 2], [3, 4]]).take(flow.tensor([2, -1]))
    tensor([3, 4])
    """
    check_dtype("index", index, int64)
    return index_p(input.flatten(), index, dim=0, wrap=True)


@operator(FLOW | METHOD)
def take_along_dim(input: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
    """Like `gather`, but the other dimensions broadcast, and positions may count from the end.

    Without `dim`, it gathers from the flattened input.
    """
    check_dtype("indices", indices, int64)
    if dim is None:
        return gather(input.flatten(), 0, indices.flatten())
    check_min_rank("input", input, 1)
    check_rank("indices", indices, input.ndim)
    dim = canonical_dim(dim, input.ndim)
    shape = broadcast_shapes(*(replaced(x._spec.shape, dim, 1) for x in (input, indices)))
    indices = indices.where(indices >= 0, indices + input.shape[dim])
    x, index = (t.expand(replaced(shape, dim, t.shape[dim])) for t in (input, indices))
    return gather_p(x, index, dim=dim)


@primitive(sbp=lambda x, count: [])
def nonzero_p(x: Spec, *, count: int) -> Spec:
    """The caller counts first, so that no result's shape depends on data."""
    return x.new((count, x.ndim), int64, order=(1, 0))


@operator(FLOW | METHOD)
@oneflow_form("input", "as_tuple")
def nonzero(input: Tensor, *, as_tuple: bool = False) -> Any:
    """The positions of the non-zero elements: one to a row, or a tensor for each dimension.

    >>> flow.tensor([0, 3, 0, 1]).nonzero()
    tensor([[1],
            [3]])
    """
    mask = (at_least_1d(input) if as_tuple else input).to(bool_)
    positions = nonzero_p(mask, count=int(mask.sum()))
    return positions.unbind(1) if as_tuple else positions


@operator(FLOW | METHOD)
def argwhere(input: Tensor, dtype: DType = int64) -> Tensor:
    """The position of each non-zero element, one to a row."""
    check_choice("dtype", dtype, (int64, int32), RuntimeError)
    return nonzero(input).to(dtype)


@operator(FLOW | METHOD)
def masked_select(input: Tensor, mask: Tensor) -> Tensor:
    """A vector of the elements where the mask is true."""
    check_dtype("mask", mask := as_mask(mask), bool_)
    values, mask = broadcast_tensors(at_least_1d(input), mask)
    return index_p(values, *nonzero(mask, as_tuple=True), dim=0, wrap=False)


@operator(FLOW)
def unravel_index(indices: Tensor, shape: Ints) -> tuple[Tensor, ...]:
    """The coordinates of flat positions in a shape. Positions wrap around at its end.

    >>> flow.unravel_index(flow.tensor([1, 5]), (2, 3))
    (tensor([0, 1]), tensor([1, 2]))
    """
    check_kind("indices", indices.dtype, {Kind.INTEGER})
    sizes = as_ints("shape", shape)
    (check_positive if indices.numel() else check_not_negative)("shape", sizes)
    if math.prod(n or 1 for n in sizes) >= 2**63:
        raise RuntimeError(f"shape must have fewer than 2**63 elements, got {sizes}")
    flat, steps = indices.to(int64), dense_strides(sizes, range(len(sizes)))
    return tuple(flat // step % n for n, step in zip(sizes, steps, strict=True))
