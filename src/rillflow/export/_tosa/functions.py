"""The `m` of pointwise formulas: NumPy's and SciPy's functions, from the few that TOSA has."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from rillflow._core.dtype import float32
from rillflow.export._tosa import arithmetic, precision
from rillflow.export._tosa.arithmetic import Term, elementwise, halves, moderation, select
from rillflow.export._tosa.ir import constant, sole_element
from rillflow.export._tosa.precision import series


def _native(op: str) -> Callable[[Any], Term]:
    return functools.partial(elementwise, op, least=float32)


def _rounding(function: Callable[[Term], Term]) -> Callable[[Term], Term]:
    return lambda x: function(x) if x.is_float else x


exp, log, tanh = map(_native, ("exp", "log", "tanh"))
erf, sigmoid, rsqrt = map(_native, ("erf", "sigmoid", "rsqrt"))
floor, ceil, trunc = map(_rounding, (_native("floor"), _native("ceil"), Term.truncated))
abs, maximum, minimum = (functools.partial(elementwise, op) for op in ("abs", "maximum", "minimum"))
where, checked = select, arithmetic.checked
sqrt, exp2 = precision.sqrt, precision.exp2


def conj(x: Term) -> Term:
    return x


def zeros_like(x: Term) -> Term:
    return Term(constant(0, x.value.dtype))


def clip(x: Term, low: Any, high: Any) -> Term:
    return minimum(maximum(x, low), high)


# Signs and special values.


def isinf(x: Term) -> Term:
    return abs(x) == math.inf


def isfinite(x: Term) -> Term:
    return abs(x) < math.inf


def sign(x: Term) -> Term:
    return select(x > 0, 1, select(x < 0, -1, zeros_like(x)))


def signbit(x: Term) -> Term:
    """TOSA cannot read a float's bits, but a zero's reciprocal shows its sign."""
    return (x < 0) | (1 / x < 0) if x.is_float else x < 0


def copysign(magnitude: Any, x: Term) -> Term:
    return select(signbit(x), -abs(magnitude), abs(magnitude))


@_rounding
def rint(x: Term) -> Term:
    """Halves go to the even neighbour."""
    low = floor(x)
    is_odd = floor(low * 0.5) * 2 != low
    return select((x - low > 0.5) | ((x - low == 0.5) & is_odd), low + 1, low)


# Division with a remainder.


def _divided(a: Term, b: Term) -> tuple[Term, Term]:
    """The quotient of integers, rounded towards zero, and what is left."""
    # Dividing by 0, or the lowest integer by -1, would end the process that runs the program.
    b = checked(b, b != 0, "an integer must not be divided by zero")
    is_trivial = (b == 0) | (b == -1)
    plain = elementwise("intdiv", a, select(is_trivial, 1, b))
    quotient = plain * select(is_trivial, b, 1)
    return quotient, a - quotient * b


def _overshoots(left: Term, b: Term) -> Term:
    return (left != 0) & ((left < 0) ^ (b < 0))


def trunc_divide(a: Term, b: Term) -> Term:
    return trunc(a / b) if a.is_float else _divided(a, b)[0]


def _float_fmod(a: Term, b: Term) -> tuple[Term, Term]:
    """The remainder, and a mask of where the quotient overflows, which makes it NaN."""
    is_beyond = (abs(a) * 2.0**-64 * 2.0**-64 > abs(b)) & isfinite(a) & (b != 0)
    left = copysign(precision.modulus(abs(a), abs(b)), a)
    return select(is_beyond, math.nan, left), is_beyond


def fmod(a: Term, b: Term) -> Term:
    if not a.is_float:
        return _divided(a, b)[1]
    left, is_beyond = _float_fmod(a, b)
    return checked(left, ~is_beyond, "in TOSA, the quotient must not overflow float32")


def floor_divide(a: Term, b: Term) -> Term:
    if not a.is_float:
        quotient, left = _divided(a, b)
        return select(_overshoots(left, b), quotient - 1, quotient)
    left, is_beyond = _float_fmod(a, b)
    quotient = (a - left) / b
    quotient = select(_overshoots(left, b), quotient - 1, quotient)
    low, rough = floor(quotient), a * (1 / b)
    whole = select(
        quotient == 0, copysign(quotient, rough), select(quotient - low > 0.5, low + 1, low)
    )
    return select((b == 0) | is_beyond, rough, whole)


def remainder(a: Term, b: Term) -> Term:
    left = fmod(a, b)
    return (
        select(_overshoots(left, b), left + b, left)
        if a.is_float
        else left + select(_overshoots(left, b), b, 0)
    )


# Shifts. TOSA leaves counts outside the width undefined, where PyTorch shifts every bit out.


def _shift_count(count: Term) -> tuple[Term | None, Term]:
    """A mask of the counts that are in range (None if all are), and counts safe to shift by."""
    last, known = 8 * count.value.dtype.itemsize - 1, count.value.array
    if known is not None and 0 <= known.min() <= known.max() <= last:
        return None, count
    fits = (count >= 0) & (count <= last)
    return fits, select(fits, count, last)


def left_shift(a: Term, b: Term) -> Term:
    fits, count = _shift_count(b)
    shifted = elementwise("logical_left_shift", a, count)
    return shifted if fits is None else select(fits, shifted, 0)


def right_shift(a: Term, b: Term) -> Term:
    return elementwise("arithmetic_right_shift", a, _shift_count(b)[1], round=False)


# Powers and logarithms.


def hypot(a: Term, b: Term) -> Term:
    scale = moderation(maximum(abs(a), abs(b)))
    x, y = a * scale * scale, b * scale * scale
    return select(isinf(a) | isinf(b), math.inf, sqrt(x * x + y * y) * (1 / scale) * (1 / scale))


def _integer_power(a: Term, b: Term) -> Term:
    """By squaring. No square is taken that the result does not need, as it might overflow."""
    known = b.value.array
    bits = 8 * b.value.dtype.itemsize - 1 if known is None else int(known.max()).bit_length()
    result, square = select((b & 1) != 0, a, 1), a
    for bit in range(1, bits):
        rest = elementwise("arithmetic_right_shift", b, bit, round=False)
        square = select(rest > 0, square, 1)
        square *= square
        result *= select((rest & 1) != 0, square, 1)
    return select((b < 0) & (a != 1) & (a != -1), 0, result)


def power(a: Term, b: Term) -> Term:
    if not a.is_float:
        return _integer_power(a, b)
    if (known := sole_element(b.value)) is not None and float(known) in range(1, 9):
        return functools.reduce(operator.mul, [a] * int(known))
    size, is_whole = precision.power(abs(a), b), floor(b) == b
    signed = select(signbit(a) & is_whole & (floor(b * 0.5) * 2 != b), -size, size)
    return select((a < 0) & isfinite(a) & ~is_whole, math.nan, signed)


def expm1(x: Term) -> Term:
    small = x * series(x, [1 / math.factorial(k) for k in range(1, 8)])
    return select(abs(x) < 0.35, small, exp(x) - 1)


def log2(x: Term) -> Term:
    return precision.logarithm(x, 2)


def log10(x: Term) -> Term:
    return precision.logarithm(x, 10)


def log1p(x: Term) -> Term:
    s = x * (1 / (x + 2))  # log(1 + x) = 2 artanh s
    return select(abs(x) < 0.25, s * series(s * s, [2 / k for k in (1, 3, 5, 7)]), log(x + 1))


def logaddexp(a: Term, b: Term) -> Term:
    return select(a == b, a + math.log(2), maximum(a, b) + log1p(exp(-abs(a - b))))


def logaddexp2(a: Term, b: Term) -> Term:
    return select(a == b, a + 1, maximum(a, b) + log1p(exp2(-abs(a - b))) * math.log2(math.e))


@functools.cache
def _erfc_series() -> list[float]:
    """The series of exp(x²) erfc(x) / t in 2t - 1, where t = 2 / (2 + x), for x from 0 to 11."""
    t = np.polynomial.chebyshev.chebpts1(64) * 11 / 26 + 15 / 26
    scaled = [math.exp(x * x) * math.erfc(x) for x in 2 / t - 2]
    return list(map(float, np.polynomial.polynomial.polyfit(2 * t - 1, scaled / t, 10)))


def erfc(x: Term) -> Term:
    """Far from zero, `1 - erf(x)` would lose every digit, and rounding x² would lose some."""
    size = minimum(abs(x), 11)
    t, (high, low) = 1 / (size * 0.5 + 1), halves(size)
    tail = t * series(t * 2 - 1, _erfc_series()) * exp(-low * (size + high)) * exp(-high * high)
    return select(x > 0.5, tail, 1 - erf(x))


def ndtr(x: Term) -> Term:
    return 0.5 * erfc(x * -math.sqrt(0.5))


# Circular and hyperbolic functions.


def sin(x: Term) -> Term:
    return elementwise("sin", precision.within_a_turn(x))


def cos(x: Term) -> Term:
    return elementwise("cos", precision.within_a_turn(x))


def tan(x: Term) -> Term:
    return sin(x) * (1 / cos(x))


def cos_turns(x: Term) -> Term:
    return cos(x * (2 * math.pi))


def arctan2(y: Term, x: Term) -> Term:
    """Symmetries bring the angle within π/8 of zero, where Taylor's series is short."""
    high, low = maximum(abs(x), abs(y)), minimum(abs(x), abs(y))
    ratio = select(high == 0, 0, select(high == low, 1, low / high))
    is_wide = ratio > math.tan(math.pi / 8)
    t = select(is_wide, (ratio - 1) * (1 / (ratio + 1)), ratio)
    angle = t * series(t * t, [(-1) ** k / (2 * k + 1) for k in range(8)])
    angle = select(is_wide, angle + math.pi / 4, angle)
    angle = select(abs(y) > abs(x), math.pi / 2 - angle, angle)
    return copysign(select(signbit(x), math.pi - angle, angle), y)


def arctan(x: Term) -> Term:
    return arctan2(x, Term(constant(1, float32)))


def arcsin(x: Term) -> Term:
    return arctan2(x, sqrt((1 - x) * (1 + x)))


def arccos(x: Term) -> Term:
    return arctan2(sqrt((1 - x) * (1 + x)), x)


def _half_exp(x: Term) -> Term:
    """exp(x) / 2, which stays finite a little further than `exp` does."""
    root = exp(x * 0.5)
    return 0.5 * root * root


def cosh(x: Term) -> Term:
    return _half_exp(x) + _half_exp(-x)


def sinh(x: Term) -> Term:
    return select(abs(x) > 88, _half_exp(x) - _half_exp(-x), 0.5 * (expm1(x) - expm1(-x)))


def arcsinh(x: Term) -> Term:
    size = abs(x)
    moderate = log1p(size + size * size * (1 / (1 + sqrt(1 + size * size))))
    return copysign(select(size > 1e4, log(size) + math.log(2), moderate), x)


def arccosh(x: Term) -> Term:
    moderate = log1p(x - 1 + sqrt(x - 1) * sqrt(x + 1))
    return select(x > 1e4, log(x) + math.log(2), moderate)


def arctanh(x: Term) -> Term:
    return 0.5 * (log1p(x) - log1p(-x))
