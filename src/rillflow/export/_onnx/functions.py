"""What a pointwise primitive's formula calls, on ONNX's operators."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from rillflow._core.dtype import bool_, float64, int64
from rillflow.export._onnx import graph
from rillflow.export._onnx.graph import Term, alike, cast, constant, emit, has_opset, integers

where = graph.where


def _native(op: str) -> Callable[[Term], Term]:
    return functools.partial(emit, op)


def _rounding(op: str) -> Callable[[Term], Term]:
    return lambda x: emit(op, x) if x.is_float else x


exp, log, sqrt, tanh, erf = map(_native, ("Exp", "Log", "Sqrt", "Tanh", "Erf"))
sin, cos, sinh, cosh = map(_native, ("Sin", "Cos", "Sinh", "Cosh"))
arcsin, arccos, arctan = map(_native, ("Asin", "Acos", "Atan"))
arcsinh, arccosh, arctanh = map(_native, ("Asinh", "Acosh", "Atanh"))
floor, ceil, rint = map(_rounding, ("Floor", "Ceil", "Round"))
sigmoid = _native("Sigmoid")


def tan(x: Term) -> Term:
    """ONNX Runtime has it only in single precision."""
    return sin(x) / cos(x) if x.dtype is float64 else emit("Tan", x)


def abs(x: Term) -> Term:
    return x if x.dtype is bool_ else emit("Abs", x)


def conj(x: Term) -> Term:
    return x


def zeros_like(x: Term) -> Term:
    return emit("Expand", constant(0, x.dtype), emit("Shape", x, dtype=int64))


def checked(x: Term, holds: Term, *message: Any) -> Term:
    """ONNX cannot raise."""
    return x


def _extreme(op: str, a: Any, b: Any) -> Term:
    a, b = alike(a, b)
    if a.dtype is bool_:
        return a | b if op == "Max" else a & b
    if not a.is_float and not has_opset(12):
        return where(a > b if op == "Max" else a < b, a, b)
    return emit(op, a, b)


maximum, minimum = (functools.partial(_extreme, op) for op in ("Max", "Min"))


def clip(x: Term, low: Any, high: Any) -> Term:
    return minimum(maximum(x, low), high)


# Signs and special values.


def isinf(x: Term) -> Term:
    return abs(x) == math.inf if x.is_float else x != x


def isfinite(x: Term) -> Term:
    return abs(x) < math.inf if x.is_float else x == x


def sign(x: Term) -> Term:
    return x if x.dtype is bool_ else cast(x > 0, x.dtype) - cast(x < 0, x.dtype)


def signbit(x: Term) -> Term:
    """A zero's reciprocal shows its sign."""
    return (x < 0) | (1 / x < 0) if x.is_float else x < 0


def copysign(magnitude: Any, x: Term) -> Term:
    magnitude, x = alike(magnitude, x)
    return abs(magnitude) * where(signbit(x), constant(-1, x.dtype), 1)


def trunc(x: Term) -> Term:
    return where(x < 0, ceil(x), floor(x)) if x.is_float else x


# Division with a remainder.


def trunc_divide(a: Term, b: Term) -> Term:
    return trunc(a / b) if a.is_float else a / b


def fmod(a: Term, b: Term) -> Term:
    return emit("Mod", a, b, fmod=1) if a.is_float else a - a / b * b


def _overshoots(left: Term, b: Term) -> Term:
    return (left != 0) & ((left < 0) ^ (b < 0))


def remainder(a: Any, b: Any) -> Term:
    a, b = alike(a, b)
    if not a.is_float:
        return emit("Mod", a, b)
    return where(_overshoots(left := fmod(a, b), b), left + b, left)


def floor_divide(a: Any, b: Any) -> Term:
    a, b = alike(a, b)
    if not a.is_float:
        return (a - remainder(a, b)) / b
    quotient = (a - (left := fmod(a, b))) / b
    return where(b == 0, a / b, rint(where(_overshoots(left, b), quotient - 1, quotient)))


def _power_of_two(count: Term, last: int) -> Term:
    return cast(
        emit("Gather", integers(1 << np.arange(last + 1)), clip(count, 0, last)), count.dtype
    )


def left_shift(a: Term, b: Term) -> Term:
    """ONNX shifts only unsigned integers. A count outside the width shifts every bit out."""
    last = 8 * a.dtype.itemsize - 1
    return where((b >= 0) & (b <= last), a * _power_of_two(b, last), 0)


def right_shift(a: Term, b: Term) -> Term:
    last = 8 * a.dtype.itemsize - 2
    shifted = floor_divide(a, _power_of_two(b, last))
    return where((b >= 0) & (b <= last), shifted, -cast(a < 0, a.dtype))


# Powers and logarithms.


def hypot(a: Term, b: Term) -> Term:
    high, low = maximum(abs(a), abs(b)), minimum(abs(a), abs(b))
    ratio = where(high == 0, 0, low / high)
    return where(isinf(a) | isinf(b), math.inf, high * sqrt(1 + ratio * ratio))


def power(a: Any, b: Any) -> Term:
    """Integers are raised by squaring, since runtimes take them through floats."""
    a, b = alike(a, b)
    if a.is_float:
        return emit("Pow", a, b)
    bits = 8 * b.dtype.itemsize - 1 if b.array is None else int(b.array.max(initial=1)).bit_length()
    result, square, rest = constant(1, a.dtype), a, b
    for _ in range(bits):
        result = result * where(remainder(rest, 2) == 1, square, 1)
        square, rest = square * square, rest / 2
    inverse = where(a == 1, 1, where(a == -1, 1 - 2 * remainder(b, 2), 0))
    return where(b < 0, inverse, result)


def exp2(x: Term) -> Term:
    return power(2.0, x)


def expm1(x: Term) -> Term:
    """Near zero, `tanh` keeps the digits that subtracting 1 would lose."""
    half = tanh(x * 0.5)
    return where(abs(x) < 0.5, 2 * half / (1 - half), exp(x) - 1)


def log1p(x: Term) -> Term:
    """The quotient makes up for the rounding of the sum."""
    total = 1 + x
    near = where(total == 1, x, log(total) * (x / (total - 1)))
    return where(x > 1, log(total), near)


def _logarithm(x: Term, base: float) -> Term:
    """It is exact at the base's powers, so that rounding it up or down is safe."""
    whole = rint(rough := log(x) / math.log(base))
    return where(power(base, whole) == x, whole, rough)


log2, log10 = (functools.partial(_logarithm, base=base) for base in (2.0, 10.0))


def logaddexp(a: Term, b: Term) -> Term:
    return where(a == b, a + math.log(2), maximum(a, b) + log1p(exp(-abs(a - b))))


def logaddexp2(a: Term, b: Term) -> Term:
    return where(a == b, a + 1, maximum(a, b) + log1p(exp2(-abs(a - b))) * math.log2(math.e))


def erfc(x: Term) -> Term:
    return 1 - erf(x)


def ndtr(x: Term) -> Term:
    return 0.5 * (1 + erf(x * math.sqrt(0.5)))


def cos_turns(x: Term) -> Term:
    return cos(x * (2 * math.pi))


def arctan2(y: Term, x: Term) -> Term:
    """Of the magnitudes, and then mirrored into the right quadrant."""
    ratio = where(y == 0, 0, where(abs(y) == abs(x), 1, abs(y) / abs(x)))
    angle = where(x != x, x, arctan(ratio))
    return copysign(where(signbit(x), math.pi - angle, angle), y)
