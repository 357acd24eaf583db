"""Checksums of elements."""

from __future__ import annotations

from rillflow._core.annotations import Ints, Tensor
from rillflow._core.checks import REAL, as_int, check_choice, check_kind
from rillflow._core.dispatch.operator import FLOW, METHOD, operator
from rillflow._core.dtype import float64, int64, uint64
from rillflow._ops.reduce.reduction import (
    check_not_empty,
    reduced_count,
    reduced_dims,
    reduced_shape,
)
from rillflow._ops.shape.shaping import cat


@operator(FLOW | METHOD)
def hash_tensor(input: Tensor, dim: Ints = (), *, keepdim: bool = False, mode: int = 0) -> Tensor:
    """The exclusive or of the elements' bits as int64 or float64, over some dimensions, or all.

    That is `mode` 0, the only one. It does not see the elements' order, and equal pairs cancel.

    >>> flow.tensor([1, 2, 4, 1]).hash_tensor().item()
    6
    """
    check_kind("input", input.dtype, REAL)
    check_choice("mode", as_int("mode", mode), (0,), RuntimeError)
    check_not_empty(input._spec, dims := reduced_dims(input, dim))
    shape, x = reduced_shape(input.shape, dims, keepdim), input.detach()
    bits = x.to(float64).view(int64) if x.is_floating_point() else x.to(int64)
    rows = bits.movedim(dims, tuple(range(len(dims)))).reshape(reduced_count(x, dims), *shape)
    while half := len(rows) // 2:
        folded = rows[:half] ^ rows[half : 2 * half]
        rows = cat([folded, rows[-1:]]) if len(rows) % 2 else folded
    return rows[0].contiguous().to(uint64)
