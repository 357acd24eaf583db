"""Choosing between values: `where`, masks, extremes and clamping."""

from __future__ import annotations

import functools
from typing import Any

from rillflow._core.annotations import Operand, Tensor
from rillflow._core.checks import (
    REAL,
    REAL_NUMERIC,
    as_number,
    check_fits,
    check_rank,
    check_same_dtype,
)
from rillflow._core.dispatch.operator import EVERYWHERE, FLOW, METHOD, operator
from rillflow._core.dispatch.primitive import Primitive
from rillflow._core.dtype import Kind, uint8
from rillflow._core.oneflow_forms import oneflow_form
from rillflow._ops.oneflow_operands import as_mask
from rillflow._ops.pointwise.definition import binary, check_tensors, pointwise

where_p: Primitive[Tensor] = pointwise(
    "where",
    lambda m, mask, a, b: m.where(mask, a, b),
    (None, lambda g, mask: where_p(mask, g, False), lambda g, mask: where_p(mask, False, g)),
    linear=[(1, 2)],
    storage_dtypes=True,
)


@operator(FLOW)
@oneflow_form(renamed={"x": "input", "y": "other"})
def where(condition: Tensor, input: Operand | None = None, other: Operand | None = None) -> Any:
    """`input` where the condition holds, else `other`. Alone, the condition's true positions.

    >>> flow.where(flow.tensor([True, False]), 1.0, -1.0)
    tensor([ 1., -1.])
    """
    if input is None and other is None:
        return condition.nonzero(as_tuple=True)
    for name, value, partner in ("input", input, other), ("other", other, input):
        if (
            type(value) is int
            and isinstance(partner, Tensor)
            and partner.dtype._kind is Kind.INTEGER
        ):
            check_fits(name, value, partner.dtype)
    return where_p(
        condition.bool() if condition.dtype is uint8 else as_mask(condition), input, other
    )


@operator(METHOD, name="where")
def _where_method(input: Tensor, condition: Tensor, other: Operand) -> Tensor:
    """This tensor where the condition holds, else `other`."""
    return where(condition, input, other)


@operator(EVERYWHERE)
def masked_fill(
    input: Tensor, mask: Tensor, value: Operand, *, out: Tensor | None = None
) -> Tensor:
    """`input` with `value` wherever the mask is true.

    >>> flow.ones(3).masked_fill(flow.tensor([True, False, True]), 0)
    tensor([0., 1., 0.])
    """
    check_tensors(mask=mask)
    if isinstance(value, Tensor):
        check_rank("value", value, 0)
        if value.dtype.is_complex and not input.dtype.is_complex:
            raise RuntimeError(f"value must be real for a real input, got {value.dtype}")
        value = value.to(input.dtype)
    else:
        check_fits("value", as_number("value", value), input.dtype)
        value = input.new_full((), value)
    result = where_p(as_mask(mask), value, input, out=out)
    return result if out is not None else result.contiguous()


def _share(g: Tensor, loses: Tensor, ties: Tensor) -> Tensor:
    """The gradient of an extreme: none for the loser, and half each in a tie."""
    return where_p(loses, False, where_p(ties, g / 2, g))


_extreme = functools.partial(binary, forms=FLOW | METHOD, kinds=REAL, numbers=False)

maximum = _extreme(
    "maximum",
    "The greater of each pair of elements. NaN wins.",
    lambda m, a, b: m.maximum(a, b),
    (lambda g, a, b: _share(g, a < b, a == b), lambda g, a, b: _share(g, b < a, a == b)),
)
minimum = _extreme(
    "minimum",
    "The lesser of each pair of elements. NaN wins.",
    lambda m, a, b: m.minimum(a, b),
    (lambda g, a, b: _share(g, a > b, a == b), lambda g, a, b: _share(g, b > a, a == b)),
)
fmax = _extreme(
    "fmax",
    "The greater of each pair of elements. NaN loses.",
    lambda m, a, b: m.where((a >= b) | (b != b), a, b),
    (
        lambda g, a, b: where_p((a >= b) | b.isnan(), g, False),
        lambda g, a, b: where_p((a >= b) | b.isnan(), False, g),
    ),
)
fmin = _extreme(
    "fmin",
    "The lesser of each pair of elements. NaN loses.",
    lambda m, a, b: m.where((a <= b) | (b != b), a, b),
    (
        lambda g, a, b: where_p((a <= b) | b.isnan(), g, False),
        lambda g, a, b: where_p((a <= b) | b.isnan(), False, g),
    ),
)


@operator(EVERYWHERE)
def heaviside(input: Tensor, values: Tensor) -> Tensor:
    """A step: 0 below zero, 1 above it, and `values` at zero."""
    check_same_dtype(input=input, values=values)
    return where_p(input == 0, values, input > 0)


clamp_min_p: Primitive[Tensor] = pointwise(
    "clamp_min",
    lambda m, x, low: m.maximum(x, low),
    (lambda g, x, low: where_p(x >= low, g, False), lambda g, x, low: where_p(x < low, g, False)),
    kinds=REAL,
)
clamp_max_p: Primitive[Tensor] = pointwise(
    "clamp_max",
    lambda m, x, high: m.minimum(x, high),
    (
        lambda g, x, high: where_p(x <= high, g, False),
        lambda g, x, high: where_p(x > high, g, False),
    ),
    kinds=REAL,
)
clamp_p: Primitive[Tensor] = pointwise(
    "clamp",
    lambda m, x, low, high: m.minimum(m.maximum(x, low), high),
    (
        lambda g, x, low, high: where_p((x >= low) & (x <= high), g, False),
        lambda g, x, low, high: where_p((x < low) & (low < high), g, False),
        lambda g, x, low, high: where_p((x > high) | (high < low), g, False),
    ),
    kinds=REAL_NUMERIC,
)
at_least_p: Primitive[Tensor] = pointwise(
    "at_least",
    lambda m, x, low: m.maximum(x, low),
    (lambda g: g, None),
    jvp=lambda t, x, low: where_p(x >= low, t[0], False),
    kinds=REAL,
)
"""`clamp_min` that lets every gradient through, for a floor that only guards a division."""


def _check_bounds(input: Tensor, **bounds: Operand | None) -> None:
    """A number that does not promote the input must fit its dtype, or it would wrap or overflow."""
    dtype = input.dtype
    if dtype.is_floating_point or not any(isinstance(x, float) for x in bounds.values()):
        for name, bound in bounds.items():
            if isinstance(bound, int | float):
                check_fits(name, bound, dtype)


@operator(EVERYWHERE, aliases=["clip"])
def clamp(
    input: Tensor,
    min: Operand | None = None,
    max: Operand | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """Limit each element to lie from `min` to `max`.

    >>> flow.tensor([-2, 0, 5]).clamp(-1, 1)
    tensor([-1,  0,  1])
    """
    if min is None and max is None:
        raise RuntimeError("min or max must be given")
    _check_bounds(input, min=min, max=max)
    if max is None:
        return clamp_min_p(input, min, out=out)
    return clamp_max_p(input, max, out=out) if min is None else clamp_p(input, min, max, out=out)


@operator(EVERYWHERE)
def clamp_min(input: Tensor, min: Operand, *, out: Tensor | None = None) -> Tensor:
    """Raise each element to at least `min`."""
    _check_bounds(input, min=min)
    return clamp_min_p(input, min, out=out)


@operator(EVERYWHERE)
def clamp_max(input: Tensor, max: Operand, *, out: Tensor | None = None) -> Tensor:
    """Lower each element to at most `max`."""
    _check_bounds(input, max=max)
    return clamp_max_p(input, max, out=out)
