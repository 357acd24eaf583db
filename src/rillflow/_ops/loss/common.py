"""What losses share. A mean is a sum and a count, so that both can be partial sums across ranks."""

from __future__ import annotations

from typing import Any

from rillflow._core.annotations import DType, Tensor
from rillflow._core.checks import FLOATING, OutOfRange, check_choice, check_kind
from rillflow._core.dispatch.primitive import Primitive
from rillflow._core.promotion import common_dtype
from rillflow._ops.pointwise.definition import pointwise

REDUCTIONS = ("none", "mean", "sum")


def overridden(reduction: str, size_average: bool | None, reduce: bool | None) -> str:
    """`reduction`, unless the older pair of flags is given."""
    if size_average is None and reduce is None:
        return reduction
    if not (reduce is None or reduce):
        return "none"
    return "mean" if size_average is None or size_average else "sum"


def chosen_reduction(
    reduction: str, size_average: bool | None = None, reduce: bool | None = None
) -> str:
    """The reduction to use, after checking that it is a known one."""
    reduction = overridden(reduction, size_average, reduce)
    check_choice("reduction", reduction, REDUCTIONS)
    return reduction


def reduced(losses: Tensor, reduction: str, count: Tensor | int | None = None) -> Tensor:
    """The losses, their sum, or their sum over `count`, which by default is their number."""
    if reduction == "none":
        return losses
    total = losses.sum()
    return total if reduction == "sum" else total / (losses.numel() if count is None else count)


def dtype_of(*tensors: Tensor) -> DType:
    """The dtype of a loss between some tensors, which must come out floating-point."""
    dtype = common_dtype(x._spec for x in tensors)
    check_kind("input", dtype, FLOATING)
    return dtype


def class_indices(m: Any, target: Any, *, classes: int, ignored: int | None) -> Any:
    counted = target == target if ignored is None else target != ignored
    valid = ~counted | ((target >= 0) & (target < classes))
    requirement = f"the target is out of bounds: classes must be from 0 to {classes - 1}"
    return m.where(counted, m.checked(target, valid, requirement, OutOfRange), 0)


class_indices_p: Primitive[Tensor] = pointwise("class_indices", class_indices)
"""Targets, checked so that they can serve as indices. The one value that is `ignored` gives 0."""
