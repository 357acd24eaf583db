"""The `m` of a pointwise formula, for each type that kernels compute in.

A formula that asks for a function which its type lacks stays on NumPy.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

from rillflow._jit import language, vector_math
from rillflow._jit.language import (
    BOOL,
    F32,
    F64,
    I32,
    I64,
    Type,
    Value,
    Variable,
    call,
    constant,
    emit,
    larger,
    smaller,
    when,
)

# ln 2 in two parts, the first short enough that multiples of it are exact in float64.
_LN2_HEAD, _LN2_TAIL = 0.6931471803691238, 1.9082149292705877e-10
_MANTISSA_BITS, _EXPONENT_BIAS = 52, 1023


def any_lane(condition: Value) -> Value:
    return call(BOOL, f"llvm.vector.reduce.or.{condition.type.suffix}", condition)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    *lower, top = coefficients
    return functools.reduce(lambda total, c: total * x + c, lower[::-1], constant(top, x.type))


def _power_of_two(n: Value) -> Value:
    return ((n.to(I32).to(I64) + _EXPONENT_BIAS) << _MANTISSA_BITS).reinterpret(F64)


class _Math:
    """What every type has. `shared` names the functions of `vector_math` that suit it too."""

    shared = frozenset({"maximum", "minimum"})

    def __init__(self, element: Type) -> None:
        self._element = element

    def __getattr__(self, name: str) -> Any:
        if name not in self.shared:
            raise AttributeError(f"{name} has no vector form for {self._element}")
        return getattr(vector_math, name)

    def where(self, condition: Value, a: Value | float, b: Value | float) -> Value:
        if not isinstance(a, Value):
            a = constant(a, self._element)
        return language.where(condition, a, b)

    def sign(self, x: Value) -> Value:
        return self.where(x > 0, 1, self.where(x < 0, -1, 0))


class _IntegerMath(_Math):
    def abs(self, x: Value) -> Value:
        return self.where(x < 0, -x, x)


class _DoubleMath(_Math):
    shared = _Math.shared | {
        "abs", "ceil", "copysign", "floor", "isfinite", "isinf", "isnan", "rint", "sqrt", "trunc",
        "trunc_divide",
    }  # fmt: skip

    def exp(self, x: Value) -> Value:
        """Like `log`, it works as in `vector_math`, with a longer series."""
        clamped = smaller(larger(x, -746.0), 710.0)
        n = self.where(x != x, 0.0, vector_math.rint(clamped * (1 / math.log(2))))
        r = clamped - n * _LN2_HEAD - n * _LN2_TAIL
        power = 1.0 + (r + r * r * _polynomial(r, [1 / math.factorial(k) for k in range(2, 14)]))
        half = vector_math.floor(n * 0.5)
        return self.where(x < -746.0, 0.0, power) * _power_of_two(half) * _power_of_two(n - half)

    def log(self, x: Value) -> Value:
        subnormal = x < 2.0**-1022
        bits = self.where(subnormal, x * 2.0**54, x).reinterpret(I64)
        root_of_half = ((_EXPONENT_BIAS - 2) << _MANTISSA_BITS) + round(2 ** (_MANTISSA_BITS + 0.5))
        shifted = bits + ((_EXPONENT_BIAS << _MANTISSA_BITS) - root_of_half)
        n = ((shifted >> _MANTISSA_BITS).to(I32) - _EXPONENT_BIAS).to(F64)
        n -= self.where(subnormal, 54.0, 0.0)
        m = ((shifted & (2**_MANTISSA_BITS - 1)) + root_of_half).reinterpret(F64)
        s = (m - 1.0) / (m + 1.0)
        series = s * s * s * _polynomial(s * s, [2 / k for k in range(3, 23, 2)])
        value = n * _LN2_HEAD + (2.0 * s + (series + n * _LN2_TAIL))
        special = self.where(x == 0.0, -math.inf, self.where(x < 0.0, math.nan, x))
        return self.where((x > 0.0) & (x < math.inf), value, special)

    def sigmoid(self, x: Value) -> Value:
        return 1.0 / (1.0 + self.exp(-x))


class _FloatMath(_Math):
    shared = frozenset(vector_math.__all__)

    def fmod(self, a: Value, b: Value) -> Value:
        """Doubles hold every step exactly, unless the quotient is huge. Then C's `fmod` runs."""
        wide_a, wide_b = a.to(F64), b.to(F64)
        quotient = vector_math.trunc(wide_a / wide_b)
        result = Variable(vector_math.copysign((wide_a - quotient * wide_b).to(F32), a))
        is_easy = (vector_math.abs(quotient) < 2.0**28) & (vector_math.abs(b) < math.inf)
        with when(any_lane(~is_easy)):
            result.value = emit(a.type, f"frem {a}, {b.name}")
        return result.value

    def remainder(self, a: Value, b: Value) -> Value:
        rest = self.fmod(a, b)
        signed = self.where((rest < 0.0) ^ (b < 0.0), rest + b, rest)
        return self.where(rest == 0.0, vector_math.copysign(0.0, b), signed)


MATH: dict[Type, _Math] = {
    I32: _IntegerMath(I32),
    I64: _IntegerMath(I64),
    F32: _FloatMath(F32),
    F64: _DoubleMath(F64),
}
