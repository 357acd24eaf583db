"""Operators on the representation of floating-point numbers."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from rillflow._core.annotations import Tensor
from rillflow._core.checks import FLOATING, REAL, check_kind
from rillflow._core.dispatch.operator import EVERYWHERE, FLOW, METHOD, operator
from rillflow._core.dispatch.primitive import Primitive
from rillflow._core.dtype import Kind, int32
from rillflow._core.promotion import inexact
from rillflow._ops.limits import finfo
from rillflow._ops.pointwise.arithmetic import result_type
from rillflow._ops.pointwise.complex_numbers import complex
from rillflow._ops.pointwise.definition import (
    INT_TO_FLOAT,
    as_real,
    binary,
    check_tensors,
    pointwise,
    zero_gradient,
)
from rillflow._ops.pointwise.selection import where_p


def _nan_to_num(m: Any, x: Any, nan: Any, high: Any, low: Any) -> Any:
    return m.where(x != x, nan, m.where(x == math.inf, high, m.where(x == -math.inf, low, x)))


nan_to_num_p: Primitive[Tensor] = pointwise(
    "nan_to_num", _nan_to_num, (lambda g, x: g * x.isfinite(), None), kinds=FLOATING
)


@operator(EVERYWHERE)
def nan_to_num(
    input: Tensor, nan: float | None = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Tensor:
    """Replace NaN and the infinities; those by default with the dtype's limits.

    >>> flow.tensor([1.0, float("nan"), float("inf")]).nan_to_num(posinf=9)
    tensor([1., 0., 9.])
    """
    if input.dtype.is_complex:
        return complex(*(nan_to_num(x, nan, posinf, neginf) for x in (input.real, input.imag)))
    if not input.dtype.is_floating_point:
        return input.clone()
    largest = finfo(input.dtype).max
    return nan_to_num_p(
        input,
        0 if nan is None else as_real("nan", nan),
        largest if posinf is None else as_real("posinf", posinf),
        -largest if neginf is None else as_real("neginf", neginf),
    )


copysign = binary(
    "copysign",
    "The magnitudes of `input` with the signs of `other`.",
    lambda m, a, b: m.copysign(a, b),
    (lambda g, a, out: g * (a.sign() * out.sign()), zero_gradient),
    numbers="other",
    promotion=INT_TO_FLOAT,
    kinds=REAL,
)

# A step in float32, where half types compute, would be rounded away.
nextafter_p: Primitive[Tensor] = pointwise(
    "nextafter",
    lambda m, a, b, *, dtype: m.nextafter(a.astype(dtype._numpy), b.astype(dtype._numpy)),
    (lambda g, a, b: where_p(a != b, g, False), zero_gradient),
    kinds=FLOATING,
)


@operator(EVERYWHERE)
def nextafter(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The nearest number to `input`, in the direction of `other`, that the dtype can hold."""
    check_tensors(input=input, other=other)
    return nextafter_p(input, other, dtype=result_type(input, other), out=out)


# No float has an exponent beyond 4096, and the clamp keeps the cast from wrapping.
ldexp_p: Primitive[Tensor] = pointwise(
    "ldexp",
    lambda m, x, n: m.ldexp(x, m.clip(n, -4096, 4096).astype("int32")),
    (lambda g, n: ldexp_p(g, n), None),
    kinds=FLOATING,
)


@operator(EVERYWHERE)
def ldexp(input: Tensor, other: Tensor) -> Tensor:
    """`input * 2 ** other`. Whole exponents are exact, even if the power alone would overflow."""
    if input.dtype.is_floating_point and other.dtype._kind < Kind.FLOAT:
        return ldexp_p(input._upcast(), other).to(input.dtype)
    return input * 2.0 ** other.to(inexact(other.dtype))


class MantissaAndExponent(NamedTuple):
    """The parts of numbers, which are `mantissa * 2 ** exponent`."""

    mantissa: Tensor
    exponent: Tensor


exponent_p: Primitive[Tensor] = pointwise("exponent", lambda m, x: m.frexp(x)[1], kinds=FLOATING)


@operator(FLOW | METHOD)
def frexp(input: Tensor) -> MantissaAndExponent:
    """Each element as a mantissa, of magnitude from 0.5 up to 1, and a power of two.

    >>> mantissa, exponent = flow.tensor([6.0]).frexp()
    >>> mantissa, exponent
    (tensor([0.7500]), tensor([3], dtype=rillflow.int32))
    """
    check_kind("input", input.dtype, FLOATING)
    exponent = exponent_p(input._upcast()).to(int32)
    return MantissaAndExponent(ldexp(input, -exponent), exponent)
