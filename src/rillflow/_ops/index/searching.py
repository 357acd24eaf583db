"""Finding where values belong in a sorted sequence, or whether they occur in a set."""

from __future__ import annotations

from rillflow._core import folds, sbp
from rillflow._core.annotations import Operand, Spec, Tensor
from rillflow._core.checks import (
    REAL_NUMERIC,
    as_int,
    as_number,
    check_choice,
    check_dtype,
    check_fits,
    check_kind,
    check_min_rank,
    check_not_negative,
    check_rank,
    check_shape,
)
from rillflow._core.dispatch.operator import FLOW, METHOD, operator
from rillflow._core.dispatch.primitive import primitive
from rillflow._core.dtype import bool_, int32, int64
from rillflow._ops.creation.factories import arange
from rillflow._ops.index.indexing import unravel_index
from rillflow._ops.pointwise.arithmetic import result_type
from rillflow._ops.shape.shaping import stack


def _search_signatures(sequence: Spec, values: Spec, *, right: bool) -> list[sbp.Signature]:
    labels = sbp.labels(values.ndim)
    return sbp.signatures([sbp.labels(sequence.ndim, [sequence.ndim - 1]), labels], labels)


def _fold(call: folds.Examples) -> folds.Fold:
    sequence, values = call.operands
    if sequence.ndim > 1:
        return folds.leading(call)
    row = folds.Place((values.numel,))
    return call.fold([folds.Place(sequence.shape) if call.batched[0] else None, row], [row])


@primitive(sbp=_search_signatures, batch=_fold)
def searchsorted_p(sequence: Spec, values: Spec, *, right: bool) -> Spec:
    check_min_rank("sorted_sequence", sequence, 1)
    check_kind("input", values.dtype, REAL_NUMERIC)
    if sequence.ndim > 1 and sequence.shape[:-1] != values.shape[:-1]:
        raise RuntimeError(
            "sorted_sequence must be a vector, or match the input in all but the last dimension;"
            f" got shapes {sequence.shape} and {values.shape}"
        )
    return values.new(dtype=int64)


def _in_common_dtype(tensor: Tensor, name: str, other: Operand) -> tuple[Tensor, Tensor]:
    """Both as tensors of one dtype, without history."""
    if isinstance(other, Tensor):
        dtype = result_type(tensor, other)
        return tensor.detach().to(dtype), other.detach().to(dtype)
    number = as_number(name, other)
    tensor = tensor.detach().to(result_type(tensor, number))
    return tensor, tensor.new_full((), number)


@operator(FLOW)
def searchsorted(
    sorted_sequence: Tensor,
    input: Operand,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    """Where to insert each value to keep the last dimension sorted: before its equals, or `right`.

    `sorter` holds the positions that would sort the sequence, if it is not in order itself.

    >>> flow.searchsorted(flow.tensor([1, 3, 5]), flow.tensor([3, 6]))
    tensor([1, 3])
    """
    if side is not None:
        check_choice("side", side, ("left", "right"), RuntimeError)
        if right and side == "left":
            raise RuntimeError("right=True contradicts side='left'")
    sequence, values = _in_common_dtype(sorted_sequence, "input", input)
    if sorter is not None:
        check_dtype("sorter", sorter, int64)
        check_shape("sorter", sorter, sequence.shape)
        sequence = sequence.gather(-1, sorter)
    positions = searchsorted_p(sequence, values, right=bool(right) or side == "right")
    return positions.to(int32) if out_int32 else positions


@operator(FLOW)
def bucketize(
    input: Operand, boundaries: Tensor, *, out_int32: bool = False, right: bool = False
) -> Tensor:
    """The bucket of each value. One on a boundary goes in the lower, or with `right` the upper.

    >>> flow.bucketize(flow.tensor([0.5, 2.0, 9.0]), flow.tensor([1.0, 2.0]))
    tensor([0, 1, 2])
    """
    check_rank("boundaries", boundaries, 1)
    return searchsorted(boundaries, input, out_int32=out_int32, right=right)


@operator(FLOW)
def isin(
    elements: Operand, test_elements: Operand, *, assume_unique: bool = False, invert: bool = False
) -> Tensor:
    """Whether each element occurs among `test_elements`. `assume_unique` is only a hint.

    >>> flow.isin(flow.tensor([1, 2, 3]), flow.tensor([3, 1]))
    tensor([ True, False,  True])
    """
    for name, operand in {"elements": elements, "test_elements": test_elements}.items():
        if isinstance(operand, Tensor):
            check_kind(name, operand.dtype, REAL_NUMERIC)
    if isinstance(elements, Tensor):
        values, pool = _in_common_dtype(elements, "test_elements", test_elements)
    elif isinstance(test_elements, Tensor):
        pool, values = _in_common_dtype(test_elements, "elements", elements)
    else:
        raise TypeError("elements or test_elements must be a tensor")
    if not pool.numel():
        return values.new_full(values.shape, bool(invert), dtype=bool_)
    pool = pool.flatten().sort().values
    nearest = pool.take(searchsorted_p(pool, values, right=False).clamp_max(pool.shape[0] - 1))
    return nearest != values if invert else nearest == values


@operator(FLOW | METHOD)
def nonzero_static(input: Tensor, *, size: int, fill_value: int = -1) -> Tensor:
    """The first `size` rows of `nonzero`, with rows of `fill_value` if there are too few.

    Its shape does not depend on the values, so a graph can hold it.

    >>> flow.tensor([0, 3, 0, 1]).nonzero_static(size=3).flatten()
    tensor([ 1,  3, -1])
    """
    check_not_negative("size", size := as_int("size", size))
    check_fits("fill_value", fill := as_int("fill_value", fill_value), int64)
    if not (input.ndim and input.numel()):
        return input.new_full((size, input.ndim), fill, dtype=int64)
    so_far = input.to(bool_).flatten().cumsum(0)
    flat = searchsorted_p(so_far, arange(size, device=input.device), right=True)
    rows = stack(unravel_index(flat, input.shape), 1)
    return rows.where((flat < input.numel()).unsqueeze(1), fill)
