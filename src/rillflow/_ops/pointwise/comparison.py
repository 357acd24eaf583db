"""Comparisons and tests, which give booleans."""

from __future__ import annotations

import functools
import math

from rillflow._core.annotations import Tensor
from rillflow._core.checks import REAL, check_not_negative, check_same_dtype
from rillflow._core.dispatch.operator import EVERYWHERE, FLOW, METHOD, operator
from rillflow._core.dispatch.plans import Plans
from rillflow._core.dtype import Kind, bool_
from rillflow._core.oneflow_forms import oneflow_form
from rillflow._ops.creation.data import elements
from rillflow._ops.oneflow_operands import truth
from rillflow._ops.pointwise.definition import TO_BOOL, as_real, binary, check_tensors, unary

_comparison = functools.partial(binary, numbers="other", promotion=TO_BOOL, storage_dtypes=True)
_ordering = functools.partial(_comparison, kinds=REAL)
_test = functools.partial(unary, promotion=TO_BOOL, forms=FLOW | METHOD, storage_dtypes=True)

eq = _comparison("eq", "Whether each pair of elements is equal.", lambda m, a, b: a == b)
ne = _comparison(
    "ne", "Whether each pair of elements differs.", lambda m, a, b: a != b, aliases=["not_equal"]
)
lt = _ordering("lt", "`input < other`, for each element.", lambda m, a, b: a < b, aliases=["less"])
le = _ordering(
    "le", "`input <= other`, for each element.", lambda m, a, b: a <= b, aliases=["less_equal"]
)
gt = _ordering(
    "gt", "`input > other`, for each element.", lambda m, a, b: a > b, aliases=["greater"]
)
ge = _ordering(
    "ge", "`input >= other`, for each element.", lambda m, a, b: a >= b, aliases=["greater_equal"]
)

isnan = _test("isnan", "Whether each element is NaN.", lambda m, x: x != x)
isinf = _test("isinf", "Whether each element is infinite.", lambda m, x: m.isinf(x))
isfinite = _test(
    "isfinite", "Whether each element is neither infinite nor NaN.", lambda m, x: m.isfinite(x)
)
isposinf = _test(
    "isposinf", "Whether each element is infinity.", lambda m, x: m.isinf(x) & (x > 0), kinds=REAL
)
isneginf = _test(
    "isneginf",
    "Whether each element is minus infinity.",
    lambda m, x: m.isinf(x) & (x < 0),
    kinds=REAL,
)
signbit = _test(
    "signbit",
    "Whether each element has its sign bit set, as -0.0 does.",
    lambda m, x: m.signbit(x),
    kinds=REAL,
)


@operator(FLOW | METHOD)
def isreal(input: Tensor) -> Tensor:
    """Whether each element has no imaginary part."""
    if input.dtype.is_complex:
        return eq(input.imag, 0)
    return input.new_ones(input.shape, dtype=bool_)


@operator(EVERYWHERE)
def logical_not(input: Tensor) -> Tensor:
    """Whether each element is zero."""
    check_tensors(input=input)
    return eq(input, False)


@operator(EVERYWHERE)
def logical_and(input: Tensor, other: Tensor) -> Tensor:
    """Whether both elements are non-zero."""
    return truth(input) & truth(other)


@operator(EVERYWHERE)
def logical_or(input: Tensor, other: Tensor) -> Tensor:
    """Whether either element is non-zero."""
    return truth(input) | truth(other)


@operator(EVERYWHERE)
def logical_xor(input: Tensor, other: Tensor) -> Tensor:
    """Whether exactly one of the elements is non-zero."""
    return truth(input) ^ truth(other)


@operator(FLOW | METHOD)
@oneflow_form("other", "atol rtol equal_nan")
def isclose(
    input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Tensor:
    """Whether `|input - other| <= atol + rtol * |other|`, for each element."""
    check_same_dtype(input=input, other=other)
    check_not_negative("rtol", as_real("rtol", rtol))
    check_not_negative("atol", as_real("atol", atol))
    close = eq(input, other)
    if equal_nan:
        close = close | (isnan(input) & isnan(other))
    a, b = (x.detach() if x.dtype._kind >= Kind.FLOAT else x.double() for x in (input, other))
    distance = (a - b).abs()
    return close | ((distance < math.inf) & (distance <= atol + rtol * b.abs()))


@operator(FLOW | METHOD)
@oneflow_form("other", "atol rtol equal_nan")
def allclose(
    input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> bool:
    """Whether `isclose` holds for every element.

    >>> flow.allclose(flow.tensor([1.0]), flow.tensor([1.000001]))
    True
    """
    return bool(isclose(input, other, rtol=rtol, atol=atol, equal_nan=equal_nan).all())


_differ = Plans("equal", lambda tensors, _: ne(*tensors).any())


@operator(FLOW | METHOD)
def equal(input: Tensor, other: Tensor) -> bool:
    """Whether two tensors have the same shape and elements."""
    return input._spec.shape == other._spec.shape and not elements(_differ.run((input, other)))
