"""The `m` of a pointwise formula, for each type that kernels compute in.

A formula that asks for a function which its type lacks stays on NumPy.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from rillflow._codegen import language, vector_math
from rillflow._codegen.language import (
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
from rillflow._codegen.vector_math import polynomial

# ln 2 in two parts, the first short enough that multiples of it are exact in float64.
_LN2_HEAD, _LN2_TAIL = 0.6931471803691238, 1.9082149292705877e-10
_MANTISSA_BITS, _EXPONENT_BIAS = 52, 1023
_PI_HEAD = round(math.pi * 2**27) / 2**27  # Likewise. The sine gives the digits that `pi` lacks.
_PI_TAIL = math.pi - _PI_HEAD + math.sin(math.pi)
_FAR = 1e100  # Stands for infinity beside any float32.


def any_lane(condition: Value) -> Value:
    if condition.type.lanes == 1:
        return condition
    return call(BOOL, f"llvm.vector.reduce.or.{condition.type.suffix}", condition)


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


class IntegerMath(_Math):
    def abs(self, x: Value) -> Value:
        return self.where(x < 0, -x, x)


class DoubleMath(_Math):
    shared = _Math.shared | {
        "abs", "ceil", "copysign", "floor", "isfinite", "isinf", "isnan", "rint", "sqrt", "trunc",
        "trunc_divide",
    }  # fmt: skip

    def exp(self, x: Value) -> Value:
        """Like `log`, it works as in `vector_math`, with a longer series."""
        clamped = smaller(larger(x, -746.0), 710.0)
        n = self.where(x != x, 0.0, vector_math.rint(clamped * (1 / math.log(2))))
        r = clamped - n * _LN2_HEAD - n * _LN2_TAIL
        power = 1.0 + (r + r * r * polynomial(r, [1 / math.factorial(k) for k in range(2, 14)]))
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
        series = s * s * s * polynomial(s * s, [2 / k for k in range(3, 23, 2)])
        value = n * _LN2_HEAD + (2.0 * s + (series + n * _LN2_TAIL))
        special = self.where(x == 0.0, -math.inf, self.where(x < 0.0, math.nan, x))
        return self.where((x > 0.0) & (x < math.inf), value, special)

    def sigmoid(self, x: Value) -> Value:
        return 1.0 / (1.0 + self.exp(-x))


_WIDE = DoubleMath(F64)


def _odd_function(x: Value, of_size: Callable[[Value], Value]) -> Value:
    """One with a slope of 1 at zero, from its values for positive doubles."""
    size = vector_math.abs(x)
    value = language.where(size < 2.0**-13, size, of_size(size.to(F64)).to(F32))
    return vector_math.copysign(value, x)


def _sine_or_cosine(name: str, x: Value, half_turns: float) -> Value:
    """sin(x + pi half_turns). Doubles reduce x exactly enough, unless it is huge. Then C does."""
    wide = x.to(F64)
    n = vector_math.rint(wide * (1 / math.pi) + half_turns)
    r = wide - (n - half_turns) * _PI_HEAD - (n - half_turns) * _PI_TAIL
    series = [(-1) ** k / math.factorial(2 * k + 1) for k in range(7)]
    value, is_even = r * polynomial(r * r, series), vector_math.rint(n * 0.5) == n * 0.5
    result = Variable(language.where(is_even, value, -value).to(F32))
    is_huge = vector_math.abs(x) > 2.0**22
    with when(any_lane(is_huge)):
        from_c = call(x.type, f"llvm.{name}.{x.type.suffix}", x)
        result.value = language.where(is_huge, from_c, result.value)
    return result.value


def _angle(y: Value, x: Value) -> Value:
    """That of a point of doubles, to float32's precision. The series spans 1/16 of a turn."""
    where = language.where
    height, width = (smaller(vector_math.abs(side), _FAR) for side in (y, x))
    is_steep = height > width
    low, high = where(is_steep, width, height), where(is_steep, height, width)
    is_diagonal = low > high * math.tan(math.pi / 8)
    t = where(is_diagonal, low - high, low) / larger(where(is_diagonal, low + high, high), 1 / _FAR)
    angle = t * polynomial(t * t, [(-1) ** k / (2 * k + 1) for k in range(10)])
    angle = where(is_diagonal, angle + math.pi / 4, angle)
    angle = where(is_steep, math.pi / 2 - angle, angle)
    return vector_math.copysign(where(x.reinterpret(I64) < 0, math.pi - angle, angle), y)


def _other_side(x: Value) -> Value:
    """Of a right triangle whose longest side is 1."""
    return vector_math.sqrt(1.0 - x.to(F64) * x.to(F64))


class FloatMath(_Math):
    """What float32 has beyond `vector_math` works in doubles."""

    shared = frozenset(vector_math.__all__)

    def fmod(self, a: Value, b: Value) -> Value:
        """Doubles hold every step exactly, unless the quotient is huge. Then `any_fmod` runs."""
        wide_a, wide_b = a.to(F64), b.to(F64)
        quotient = vector_math.trunc(wide_a / wide_b)
        result = Variable(vector_math.copysign((wide_a - quotient * wide_b).to(F32), a))
        is_easy = (vector_math.abs(quotient) < 2.0**28) & (vector_math.abs(b) < math.inf)
        with when(any_lane(~is_easy)):
            result.value = self.any_fmod(a, b)
        return result.value

    def any_fmod(self, a: Value, b: Value) -> Value:
        return emit(a.type, f"frem {a}, {b.name}")

    def sin(self, x: Value) -> Value:
        return self.where(x == 0.0, x, _sine_or_cosine("sin", x, 0.0))

    def cos(self, x: Value) -> Value:
        return _sine_or_cosine("cos", x, 0.5)

    def tan(self, x: Value) -> Value:
        return self.sin(x) / self.cos(x)

    def arctan2(self, y: Value, x: Value) -> Value:
        return _angle(y.to(F64), x.to(F64)).to(F32)

    def arctan(self, x: Value) -> Value:
        return self.arctan2(x, constant(1.0, x.type))

    def arcsin(self, x: Value) -> Value:
        return _angle(x.to(F64), _other_side(x)).to(F32)

    def arccos(self, x: Value) -> Value:
        return _angle(_other_side(x), x.to(F64)).to(F32)

    def sinh(self, x: Value) -> Value:
        return _odd_function(x, lambda size: 0.5 * ((grown := _WIDE.exp(size)) - 1.0 / grown))

    def cosh(self, x: Value) -> Value:
        grown = _WIDE.exp(vector_math.abs(x).to(F64))
        return (0.5 * (grown + 1.0 / grown)).to(F32)

    def arcsinh(self, x: Value) -> Value:
        return _odd_function(x, lambda size: _WIDE.log(size + _WIDE.sqrt(size * size + 1.0)))

    def arctanh(self, x: Value) -> Value:
        return _odd_function(x, lambda size: 0.5 * _WIDE.log((1.0 + size) / (1.0 - size)))

    def log10(self, x: Value) -> Value:
        return (_WIDE.log(x.to(F64)) * (1 / math.log(10))).to(F32)

    def hypot(self, a: Value, b: Value) -> Value:
        length = _WIDE.sqrt(a.to(F64) * a.to(F64) + b.to(F64) * b.to(F64)).to(F32)
        return self.where(vector_math.isinf(a) | vector_math.isinf(b), math.inf, length)

    def logaddexp(self, a: Value, b: Value) -> Value:
        gap = self.where(a == b, 0.0, vector_math.abs(a - b))  # Equal infinities have none.
        return vector_math.maximum(a, b) + vector_math.log1p(vector_math.exp(-gap))

    def power(self, a: Value, b: Value) -> Value:
        size = vector_math.abs(a)
        magnitude = _WIDE.exp(b.to(F64) * _WIDE.log(size.to(F64))).to(F32)
        magnitude = self.where((size == 1.0) | (b == 0.0), 1.0, magnitude)
        is_whole = vector_math.rint(b) == b
        is_odd = is_whole & (vector_math.rint(b * 0.5) != b * 0.5)
        signed = self.where(is_odd, vector_math.copysign(magnitude, a), magnitude)
        return self.where((a < 0.0) & (size < math.inf) & ~is_whole, math.nan, signed)

    def floor_divide(self, a: Value, b: Value) -> Value:
        """The quotient that goes with `remainder`. Flooring `a / b` may give one more."""
        rest = self.fmod(a, b)
        whole = (a - rest) / b - self.where((rest != 0.0) & ((rest < 0.0) ^ (b < 0.0)), 1.0, 0.0)
        below = vector_math.floor(whole)
        nearest = vector_math.copysign(self.where(whole - below > 0.5, below + 1.0, below), a / b)
        return self.where(b == 0.0, a / b, nearest)

    def remainder(self, a: Value, b: Value) -> Value:
        rest = self.fmod(a, b)
        signed = self.where((rest < 0.0) ^ (b < 0.0), rest + b, rest)
        return self.where(rest == 0.0, vector_math.copysign(0.0, b), signed)


MATH: dict[Type, _Math] = {
    I32: IntegerMath(I32),
    I64: IntegerMath(I64),
    F32: FloatMath(F32),
    F64: _WIDE,
}
