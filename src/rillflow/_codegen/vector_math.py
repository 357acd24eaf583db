"""Elementary functions on float32 vectors, under NumPy's names, for pointwise formulas.

Each reduces its argument to a short interval and sums a polynomial there. The error stays
within 4 units in the last place; infinities, NaN and subnormals behave as in the C library.
"""

import math
from collections.abc import Callable, Sequence

from rillflow._codegen.language import (
    F32,
    I32,
    Value,
    call,
    larger,
    rounded,
    smaller,
    target,
    unify,
    where,
)

__all__ = [
    "abs", "ceil", "copysign", "cos_turns", "erf", "exp", "exp2", "expm1", "floor", "isfinite",
    "isinf", "isnan", "log", "log1p", "log2", "maximum", "minimum", "rint", "sigmoid", "sign",
    "signbit", "sqrt", "tanh", "trunc", "trunc_divide", "where",
]  # fmt: skip

# ln 2 in two parts, the first short enough that multiples of it are exact in float32.
_LN2_HEAD = round(math.log(2) * 2**12) / 2**12
_LN2_TAIL = math.log(2) - _LN2_HEAD
_LOG2E_HEAD = math.floor(2**23 / math.log(2)) / 2**23
_LOG2E_TAIL = 1 / math.log(2) - _LOG2E_HEAD
_MANTISSA_BITS, _EXPONENT_BIAS = 23, 127

# A polynomial P with erfc t = exp(-t P(t)) from 0 to 4: the minimax fit for erf's relative error.
_ERFC_EXPONENT = (
    1.12837921, 0.636616495, 0.102814426, -0.0193217651, 0.000205788752, 0.00125169281,
    -0.000380981442, 4.07053131e-05,
)  # fmt: skip


def _intrinsic(name: str, *operands: Value | float) -> Value:
    values = unify(*operands)
    return call(values[0].type, f"llvm.{name}.{values[0].type.suffix}", *values)


def abs(x: Value) -> Value:
    return _intrinsic("fabs", x)


def sqrt(x: Value) -> Value:
    return _intrinsic("sqrt", x)


def floor(x: Value) -> Value:
    return _intrinsic("floor", x)


def ceil(x: Value) -> Value:
    return _intrinsic("ceil", x)


def trunc(x: Value) -> Value:
    return _intrinsic("trunc", x)


def rint(x: Value) -> Value:
    return _intrinsic("rint", x)


def copysign(magnitude: Value | float, sign: Value) -> Value:
    return _intrinsic("copysign", magnitude, sign)


def isnan(x: Value) -> Value:
    return x != x


def isinf(x: Value) -> Value:
    return abs(x) == math.inf


def isfinite(x: Value) -> Value:
    return abs(x) < math.inf


def signbit(x: Value) -> Value:
    return x.reinterpret(I32) < 0


def sign(x: Value) -> Value:
    """-1, 0 or 1. NaN gives 0."""
    return where(x > 0.0, 1.0, where(x < 0.0, -1.0, 0.0))


def trunc_divide(a: Value, b: Value) -> Value:
    return trunc(a / b)


def maximum(a: Value, b: Value | float) -> Value:
    """The greater operand, or NaN if there is one."""
    return where(isnan(b), b, larger(a, b)) if isinstance(b, Value) else larger(a, b)


def minimum(a: Value, b: Value | float) -> Value:
    """The lesser operand, or NaN if there is one."""
    return where(isnan(b), b, smaller(a, b)) if isinstance(b, Value) else smaller(a, b)


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Horner's rule; the constant term comes first."""
    total = x * coefficients[-1] + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        total = total * x + coefficient
    return total


def _small_expm1(x: Value) -> Value:
    """e^x - 1, within half of ln 2 from zero."""
    return x + x * x * polynomial(x, [1 / math.factorial(k) for k in range(2, 8)])


def _reduce_exponential(x: Value) -> tuple[Value, Value]:
    """`n` and `p` such that e^x = 2^n (1 + p)."""
    n = rint(x * (1 / math.log(2)))
    r = x - n * _LN2_HEAD - n * _LN2_TAIL
    return where(isnan(n), 0.0, n), _small_expm1(r)


def _split_exponential(x: Value) -> tuple[Value, Value]:
    """The same for any x, clamped to where e^x is 0 or infinite."""
    return _reduce_exponential(smaller(larger(x, -104.0), 89.0))


def _power_of_two(n: Value) -> Value:
    return ((n.to(I32) + _EXPONENT_BIAS) << _MANTISSA_BITS).reinterpret(F32)


def _scale(x: Value, n: Value) -> Value:
    """x 2^n, in two steps so that n may pass the range of a float32's exponent."""
    half = floor(n * 0.5)
    return x * _power_of_two(half) * _power_of_two(n - half)


def fma(a: Value, b: Value | float, c: Value | float) -> Value:
    """`a * b + c`, rounded once."""
    return _intrinsic("fma", a, b, c)


def _exp_on_gpu(x: Value) -> Value:
    """The hardware's power of two, corrected for the rounding of its exponent."""
    x = smaller(larger(x, -105.0), 89.0)
    exponent = rounded(x * _LOG2E_HEAD)
    lost = fma(x, _LOG2E_TAIL, fma(x, _LOG2E_HEAD, -exponent))
    return _intrinsic("exp2", exponent) * fma(lost, math.log(2), 1.0)


def exp(x: Value) -> Value:
    if target().is_gpu:
        return _exp_on_gpu(x)
    n, p = _split_exponential(x)
    # A product that underflows is slow, and masked scores would make many.
    return _scale(where(x < -104.0, 0.0, p + 1.0), n)


def exp2(x: Value) -> Value:
    x = smaller(larger(x, -151.0), 129.0)
    n = where(isnan(x), 0.0, rint(x))
    return _scale(_small_expm1((x - n) * math.log(2)) + 1.0, n)


def expm1(x: Value) -> Value:
    n, p = _split_exponential(larger(x, -20.0))
    power = _power_of_two(smaller(n, 30.0))
    return where(x == 0.0, x, where(n > 30.0, _scale(p + 1.0, n), power * p + (power - 1.0)))


def _moderate_expm1(x: Value) -> Value:
    """e^x - 1, for x from -20 to 20."""
    n, p = _reduce_exponential(x)
    power = _power_of_two(n)
    return power * p + (power - 1.0)


def tanh(x: Value) -> Value:
    grown = _moderate_expm1(2.0 * smaller(abs(x), 10.0))
    return copysign(grown / (grown + 2.0), x)


def sigmoid(x: Value) -> Value:
    return 1.0 / (1.0 + exp(-x))


def erf(x: Value) -> Value:
    t = smaller(abs(x), 4.0)
    return copysign(_moderate_expm1(-t * polynomial(t, _ERFC_EXPONENT)), x)


def _logarithm(x: Value, combine: Callable[[Value, Value, Value], Value]) -> Value:
    """`combine(n, head, tail)`, where x = 2^n m and ln m = head + tail, or else a special value."""
    subnormal = x < 2.0**-126
    bits = where(subnormal, x * 2.0**24, x).reinterpret(I32)
    # Split x into 2^n m with m between the square roots of 1/2 and 2.
    root_of_half = ((_EXPONENT_BIAS - 2) << _MANTISSA_BITS) + round(2 ** (_MANTISSA_BITS + 0.5))
    shifted = bits + ((_EXPONENT_BIAS << _MANTISSA_BITS) - root_of_half)
    n = ((shifted >> _MANTISSA_BITS) - _EXPONENT_BIAS).to(F32) - where(subnormal, 24.0, 0.0)
    m = ((shifted & (2**_MANTISSA_BITS - 1)) + root_of_half).reinterpret(F32)
    s = (m - 1.0) / (m + 1.0)  # log m = 2 artanh s
    series = s * s * s * polynomial(s * s, [2 / k for k in (3, 5, 7, 9)])
    special = where(x == 0.0, -math.inf, where(x < 0.0, math.nan, x))
    return where((x > 0.0) & (x < math.inf), combine(n, 2.0 * s, series), special)


def log(x: Value) -> Value:
    return _logarithm(x, lambda n, head, tail: n * _LN2_HEAD + (head + (tail + n * _LN2_TAIL)))


def log2(x: Value) -> Value:
    """Exact at powers of two."""
    return _logarithm(x, lambda n, head, tail: n + (head + tail) * (1 / math.log(2)))


def log1p(x: Value) -> Value:
    total = x + 1.0
    corrected = log(total) * (x / (total - 1.0))  # The quotient undoes the sum's rounding.
    return where((total == 1.0) | (x == math.inf), x, corrected)


def cos_turns(x: Value) -> Value:
    """cos(2 pi x), to an absolute error of 3e-7."""
    angle = (0.25 - abs(x - rint(x))) * (2 * math.pi)
    series = [(-1) ** k / math.factorial(2 * k + 1) for k in range(7)]
    return angle * polynomial(angle * angle, series)
