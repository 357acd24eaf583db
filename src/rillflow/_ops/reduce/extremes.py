"""The largest and smallest elements, and where they are."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from rillflow._core.annotations import Ints, Shape, Spec, Tensor
from rillflow._core.checks import REAL, REAL_NUMERIC, canonical_dim, check_kind
from rillflow._core.dispatch.operator import FLOW, METHOD, operator
from rillflow._core.dispatch.primitive import primitive
from rillflow._core.dtype import DType, as_dtype, int64
from rillflow._ops.index.indexing import at_least_1d
from rillflow._ops.pointwise.selection import maximum, minimum
from rillflow._ops.reduce.reduction import (
    check_not_empty,
    extreme_p,
    pick,
    reduced_dims,
    reduced_shape,
    reduction_signatures,
)
from rillflow._ops.shape.views import detached_view


class MinAndMax(NamedTuple):
    """Both extremes."""

    min: Tensor
    max: Tensor


@primitive(sbp=reduction_signatures)
def arg_extreme_p(x: Spec, *, dims: Shape, keepdim: bool, largest: bool) -> Spec:
    """Over one dimension. The first NaN wins, and else the first of a tie."""
    check_kind("input", x.dtype, REAL)
    check_not_empty(x, dims)
    return x.new(reduced_shape(x.shape, dims, keepdim), int64)


def _extremes(name: str, word: str, largest: bool, pairwise: Callable[..., Tensor]) -> None:
    """Publish `amax`, `argmax` and `max`, or their opposites."""

    def values(input: Tensor, dim: Ints | None = None, keepdim: bool = False) -> Tensor:
        dims = reduced_dims(input, dim)
        return extreme_p(input, dims=dims, keepdim=bool(keepdim), largest=largest)

    def positions(
        input: Tensor, dim: int | None = None, keepdim: bool = False, *, dtype: DType | None = None
    ) -> Tensor:
        if dtype is not None:
            return positions(input, dim, keepdim).to(as_dtype(dtype))
        check_kind("input", input.dtype, REAL_NUMERIC)
        dims = () if dim is None else (canonical_dim(dim, input.ndim),)
        if dims and input.ndim:
            return arg_extreme_p(input, dims=dims, keepdim=bool(keepdim), largest=largest)
        position = arg_extreme_p(input.flatten(), dims=(0,), keepdim=False, largest=largest)
        return detached_view(position.view([1] * input.ndim)) if keepdim else position

    def either(
        input: Tensor,
        dim: int | Tensor | None = None,
        keepdim: bool = False,
        *,
        other: Tensor | None = None,
    ) -> Any:
        if isinstance(dim, Tensor) or other is not None:
            return pairwise(input, dim if other is None else other)
        if dim is None:
            return values(input, keepdim=keepdim)
        x, dim = at_least_1d(input), canonical_dim(dim, input.ndim)
        index = arg_extreme_p(x, dims=(dim,), keepdim=True, largest=largest)
        return pick(x, index, dim, keepdim and input.ndim > 0)

    values.__doc__ = f"The {word} element over some dimensions, or all. Ties share the gradient."
    positions.__doc__ = f"The position of the first {word} element, along a dimension or overall."
    either.__doc__ = (
        f"The {word} element; along `dim`, with its position; or of each pair with `other`."
    )
    functions: dict[str, Callable[..., Any]] = {"a": values, "arg": positions, "": either}
    for prefix, function in functions.items():
        operator(FLOW | METHOD, name=prefix + name)(function)


_extremes("max", "largest", True, maximum)
_extremes("min", "smallest", False, minimum)


@operator(FLOW | METHOD)
def aminmax(input: Tensor, *, dim: int | None = None, keepdim: bool = False) -> MinAndMax:
    """The smallest and the largest element, along a dimension or overall.

    >>> flow.tensor([3, 1, 2]).aminmax()
    MinAndMax(min=tensor(1), max=tensor(3))
    """
    return MinAndMax(input.amin(dim, keepdim), input.amax(dim, keepdim))
