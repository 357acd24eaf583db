"""Counting values and repeating them. Most results here have a size that depends on the data."""

from __future__ import annotations

from rillflow._core.annotations import Spec, Tensor
from rillflow._core.checks import (
    as_int,
    canonical_dim,
    check_dtype,
    check_kind,
    check_not_negative,
    check_rank,
    check_shape,
)
from rillflow._core.dispatch.operator import FLOW, METHOD, operator
from rillflow._core.dispatch.primitive import primitive
from rillflow._core.dtype import Kind, float32, float64, int32, int64
from rillflow._core.spec import MemoryFormat
from rillflow._ops.index.indexing import index_p
from rillflow._ops.shape.views import detached_view, replaced


@operator(FLOW | METHOD)
def bincount(input: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    """How often each of 0, 1, 2 and so on occurs in a vector, or the sum of its `weights`.

    >>> flow.tensor([1, 1, 3]).bincount()
    tensor([0, 2, 0, 1])
    """
    check_rank("input", input, 1)
    check_kind("input", input.dtype, {Kind.INTEGER})
    check_not_negative("minlength", minlength := as_int("minlength", minlength))
    if not input.numel():
        return input.new_zeros(minlength, dtype=int64)
    check_not_negative("input", int(input.min()))
    if weights is None:
        weights = input.new_ones((), dtype=int64).expand(input.shape)
    else:
        check_shape("weights", weights, input.shape)
        weights = weights if weights.dtype is float32 else weights.to(float64)
    totals = weights.new_zeros(max(int(input.max()) + 1, minlength))
    return totals.index_add(0, input.to(int64), weights)


@primitive(sbp=lambda repeats, total: [])
def repeat_indices_p(repeats: Spec, *, total: int) -> Spec:
    """Each position as often as `repeats` says. The kernel checks that they add up to `total`."""
    check_dtype("repeats", repeats, int64, int32)
    check_rank("repeats", repeats, 1)
    check_not_negative("the number of repeats", total)
    return repeats.new((total,))


def _repeat_indices(repeats: Tensor, output_size: int | None) -> Tensor:
    check_dtype("repeats", repeats, int64, int32)
    total = int(repeats.sum()) if output_size is None else as_int("output_size", output_size)
    return repeat_indices_p(repeats, total=total)


@operator(FLOW | METHOD)
def repeat_interleave(
    input: Tensor,
    repeats: Tensor | int | None = None,
    dim: int | None = None,
    *,
    output_size: int | None = None,
) -> Tensor:
    """Repeat each slice along `dim`, or each element, a number of times or as a vector says.

    A vector alone repeats its own positions. `output_size` saves reading the sum of `repeats`.

    >>> flow.tensor([7, 8]).repeat_interleave(flow.tensor([1, 3]))
    tensor([7, 8, 8, 8])
    """
    if repeats is None:
        return _repeat_indices(input, output_size)
    x, dim = (input.flatten(), 0) if dim is None else (input, canonical_dim(dim, input.ndim))
    size = x.size(dim)
    if isinstance(repeats, Tensor):
        if repeats.shape not in ((), (1,), (size,)):
            raise RuntimeError(
                f"repeats must hold one count or {size} of them, got shape {repeats._spec.shape}"
            )
        return index_p(x, _repeat_indices(repeats.expand(size), output_size), dim=dim, wrap=False)
    check_not_negative("repeats", count := as_int("repeats", repeats))
    if output_size not in (None, size * count):
        raise RuntimeError(f"output_size must be {size * count}, got {output_size}")
    copies = x.unsqueeze(dim + 1).expand(replaced(x.shape, dim, size, count))
    copies = copies.clone(memory_format=MemoryFormat.contiguous_format)
    return detached_view(copies.flatten(dim, dim + 1))
