"""Exponentials, logarithms, roots, trigonometry, signs and rounding."""

from __future__ import annotations

import functools
import math

from rillflow._core.annotations import Tensor
from rillflow._core.checks import FLOATING, NUMERIC, REAL, REAL_NUMERIC, as_int, check_kind
from rillflow._core.dispatch.operator import EVERYWHERE, NN, operator
from rillflow._core.dispatch.primitive import Primitive
from rillflow._ops.pointwise.definition import (
    COMPLEX_TO_REAL,
    INT_TO_FLOAT,
    binary,
    pointwise,
    unary,
    zero_gradient,
)
from rillflow._ops.pointwise.selection import where_p

smooth = functools.partial(unary, promotion=INT_TO_FLOAT)
"""`unary` for a function whose values are not integers."""

exp = smooth(
    "exp", "e to the power of each element.", lambda m, x: m.exp(x), lambda g, out: g * out
)
exp2 = smooth(
    "exp2",
    "2 to the power of each element.",
    lambda m, x: m.exp2(x),
    lambda g, out: g * out * math.log(2),
)
expm1 = smooth(
    "expm1",
    "`exp(x) - 1`, accurate near zero.",
    lambda m, x: m.expm1(x),
    lambda g, out: g * (out + 1),
)
log = smooth(
    "log", "The natural logarithm of each element.", lambda m, x: m.log(x), lambda g, x: g / x
)
log2 = smooth(
    "log2", "The logarithm to base 2.", lambda m, x: m.log2(x), lambda g, x: g / (x * math.log(2))
)
log10 = smooth(
    "log10",
    "The logarithm to base 10.",
    lambda m, x: m.log10(x),
    lambda g, x: g / (x * math.log(10)),
)
log1p = smooth(
    "log1p", "`log(1 + x)`, accurate near zero.", lambda m, x: m.log1p(x), lambda g, x: g / (x + 1)
)
sqrt = smooth(
    "sqrt", "The square root of each element.", lambda m, x: m.sqrt(x), lambda g, out: g / (2 * out)
)
rsqrt = smooth(
    "rsqrt",
    "One over the square root.",
    lambda m, x: 1.0 / m.sqrt(x),
    lambda g, out: -0.5 * g * out**3,
)

sin = smooth("sin", "The sine of each element.", lambda m, x: m.sin(x), lambda g, x: g * x.cos())
cos = smooth("cos", "The cosine of each element.", lambda m, x: m.cos(x), lambda g, x: -g * x.sin())
tan = smooth(
    "tan", "The tangent of each element.", lambda m, x: m.tan(x), lambda g, out: g * (1 + out * out)
)
asin = smooth(
    "asin",
    "The inverse sine.",
    lambda m, x: m.arcsin(x),
    lambda g, x: g * (1 - x * x).rsqrt(),
    aliases=["arcsin"],
)
acos = smooth(
    "acos",
    "The inverse cosine.",
    lambda m, x: m.arccos(x),
    lambda g, x: -g * (1 - x * x).rsqrt(),
    aliases=["arccos"],
)
atan = smooth(
    "atan",
    "The inverse tangent.",
    lambda m, x: m.arctan(x),
    lambda g, x: g / (1 + x * x),
    aliases=["arctan"],
)
sinh = smooth("sinh", "The hyperbolic sine.", lambda m, x: m.sinh(x), lambda g, x: g * x.cosh())
cosh = smooth("cosh", "The hyperbolic cosine.", lambda m, x: m.cosh(x), lambda g, x: g * x.sinh())
asinh = smooth(
    "asinh",
    "The inverse hyperbolic sine.",
    lambda m, x: m.arcsinh(x),
    lambda g, x: g * (x * x + 1).rsqrt(),
    aliases=["arcsinh"],
)


def _acosh_grad(g: Tensor, x: Tensor) -> Tensor:
    """Two roots put the branch cut where the complex function has its own."""
    return g * ((x + 1).rsqrt() * (x - 1).rsqrt() if x.dtype.is_complex else (x * x - 1).rsqrt())


acosh = smooth(
    "acosh",
    "The inverse hyperbolic cosine.",
    lambda m, x: m.arccosh(x),
    _acosh_grad,
    aliases=["arccosh"],
)
atanh = smooth(
    "atanh",
    "The inverse hyperbolic tangent.",
    lambda m, x: m.arctanh(x),
    lambda g, x: g / (1 - x * x),
    aliases=["arctanh"],
)

tanh_backward_p: Primitive[Tensor] = pointwise(
    "tanh_backward",
    lambda m, grad, y: grad * (1.0 - y * y),
    (lambda g, y: tanh_backward_p(g, y), lambda g, grad, y: -2 * g * grad * y),
    linear=[(0,)],
)
tanh = smooth(
    "tanh",
    "The hyperbolic tangent of each element.",
    lambda m, x: m.tanh(x),
    lambda g, out: tanh_backward_p(g, out),
    forms=EVERYWHERE | NN,
)

atan2 = binary(
    "atan2",
    "The angle of the point whose y is `input` and whose x is `other`.",
    lambda m, y, x: m.arctan2(y, x),
    (
        lambda g, y, x: g * x * _inverse_square_radius(y, x),
        lambda g, y, x: -g * y * _inverse_square_radius(y, x),
    ),
    aliases=["arctan2"],
    numbers=False,
    promotion=INT_TO_FLOAT,
    kinds=REAL,
)


def _inverse_square_radius(y: Tensor, x: Tensor) -> Tensor:
    square = x * x + y * y
    return where_p(square == 0, False, square.reciprocal())


hypot = binary(
    "hypot",
    "`sqrt(input ** 2 + other ** 2)`, without overflow.",
    lambda m, a, b: m.hypot(a, b),
    (lambda g, a, out: g * (a / out), lambda g, b, out: g * (b / out)),
    kinds=FLOATING,
    numbers=False,
)


def _sinc_grad(g: Tensor, x: Tensor) -> Tensor:
    at_zero = x == 0
    slope = ((math.pi * x).cos() - sinc(x)) / where_p(at_zero, True, x)
    return g * where_p(at_zero, x * (-(math.pi**2) / 3), slope)


sinc = smooth(
    "sinc",
    "`sin(pi * x) / (pi * x)`, and 1 at zero.",
    lambda m, x: m.where(x == 0.0, 1.0, m.sin(math.pi * x) / (math.pi * x)),
    _sinc_grad,
)
deg2rad = smooth(
    "deg2rad",
    "Degrees as radians.",
    lambda m, x: x * (math.pi / 180),
    lambda g: deg2rad(g),
    kinds=REAL,
    linear=[(0,)],
)
rad2deg = smooth(
    "rad2deg",
    "Radians as degrees.",
    lambda m, x: x * (180 / math.pi),
    lambda g: rad2deg(g),
    kinds=REAL,
    linear=[(0,)],
)

erf = smooth(
    "erf",
    "The error function.",
    lambda m, x: m.erf(x),
    lambda g, x: 2 / math.sqrt(math.pi) * g * (-x * x).exp(),
    kinds=REAL,
)
erfc = smooth(
    "erfc",
    "`1 - erf(x)`, accurate for large x.",
    lambda m, x: m.erfc(x),
    lambda g, x: -2 / math.sqrt(math.pi) * g * (-x * x).exp(),
    kinds=REAL,
)
erfinv = smooth(
    "erfinv",
    "The inverse of the error function.",
    lambda m, x: m.erfinv(x),
    lambda g, out: math.sqrt(math.pi) / 2 * g * (out * out).exp(),
    kinds=REAL,
)

sign = unary(
    "sign",
    "-1, 0 or 1, by each element's sign. NaN gives 0.",
    lambda m, x: m.sign(x),
    zero_gradient,
    kinds=REAL,
)


@operator(EVERYWHERE)
def sgn(input: Tensor) -> Tensor:
    """`sign`, extended to complex numbers as the point on the unit circle."""
    if not input.dtype.is_complex:
        return sign(input)
    is_zero = input == 0
    return where_p(is_zero, False, input / where_p(is_zero, True, abs(input)))


abs = unary(
    "abs",
    "The magnitude of each element.",
    lambda m, x: m.abs(x),
    lambda g, x: g * sgn(x),
    aliases=["absolute"],
    promotion=COMPLEX_TO_REAL,
    kinds=NUMERIC,
)

_rounding = functools.partial(unary, grad=zero_gradient, kinds=REAL_NUMERIC)
floor = _rounding("floor", "Each element rounded down.", lambda m, x: m.floor(x))
ceil = _rounding("ceil", "Each element rounded up.", lambda m, x: m.ceil(x))
trunc = _rounding(
    "trunc", "Each element rounded towards zero.", lambda m, x: m.trunc(x), aliases=["fix"]
)
frac = unary(
    "frac", "What `trunc` takes away.", lambda m, x: x - m.trunc(x), lambda g: g, kinds=FLOATING
)
round_p: Primitive[Tensor] = pointwise(
    "round", lambda m, x: m.rint(x), (zero_gradient,), kinds=REAL_NUMERIC
)


@operator(EVERYWHERE)
def round(input: Tensor, *, decimals: int = 0) -> Tensor:
    """Each element rounded to `decimals` places. Halves go to the even neighbour.

    >>> flow.tensor([0.5, 1.5, 2.5]).round()
    tensor([0., 2., 2.])
    """
    check_kind("input", input.dtype, REAL_NUMERIC)
    if as_int("decimals", decimals) == 0:
        return round_p(input)
    check_kind("input", input.dtype, FLOATING)
    x, scale = input._upcast(), 10.0 ** min(max(decimals, -decimals), 308)
    rounded = round_p(x * scale) / scale if decimals > 0 else round_p(x / scale) * scale
    return rounded.to(input.dtype)
