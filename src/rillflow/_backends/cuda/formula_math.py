"""The `m` of a pointwise formula on a GPU, which has no C library and is slow in float64."""

from __future__ import annotations

import math
from typing import Any

from rillflow._backends.formula_math import DoubleMath, FloatMath, IntegerMath, any_lane
from rillflow._codegen import vector_math
from rillflow._codegen.language import (
    BOOL,
    F32,
    F64,
    I32,
    I64,
    Type,
    Value,
    Variable,
    constant,
    emit,
    loop,
    smaller,
    when,
    where,
)
from rillflow._codegen.vector_math import fma, polynomial, rint

_PI_HEAD = round(math.pi * 2**22) / 2**22
_PI_MIDDLE = round((math.pi - _PI_HEAD) * 2**47) / 2**47
_PI_PARTS = _PI_HEAD, _PI_MIDDLE, math.pi - _PI_HEAD - _PI_MIDDLE + math.sin(math.pi)
"""Three float32 numbers. The sine gives the digits that `pi` lacks."""
_LARGEST_ANGLE = 2.0**17
"""Of those that the three parts reduce exactly enough."""

_DIGIT_BITS, _DIGITS = 28, 7
"""A double holds a float32's product with such a digit exactly."""


def _inverse_pi_digits() -> list[float]:
    """1 / pi in pieces of `_DIGIT_BITS`, from Machin's formula."""
    bits = _DIGIT_BITS * _DIGITS
    one = 1 << bits + 32

    def arccot(n: int) -> int:
        return sum((-1) ** k * (one // n ** (2 * k + 1) // (2 * k + 1)) for k in range(bits // 2))

    inverse = (one << bits) // (16 * arccot(5) - 4 * arccot(239))
    shifts = reversed(range(0, bits, _DIGIT_BITS))
    return [math.ldexp((inverse >> shift) % 2**_DIGIT_BITS, shift - bits) for shift in shifts]


def _reduce_huge(x: Value, half_turns: float) -> tuple[Value, Value]:
    """x + pi half_turns is n pi + r, but for whole turns, which are dropped digit by digit."""
    wide = x.to(F64)
    total = constant(half_turns, wide.type)
    for digit in _inverse_pi_digits():
        total += wide * digit - 2.0 * rint(wide * (digit / 2))
        total -= 2.0 * rint(total * 0.5)
    n = rint(total)
    return n.to(F32), ((total - n) * math.pi).to(F32)


def _sine(x: Value, half_turns: float) -> Value:
    """sin(x + pi half_turns)."""
    whole = rint(fma(x, 1 / math.pi, half_turns))
    rest = x
    for part in _PI_PARTS:
        rest = fma(half_turns - whole, part, rest)
    n, r = Variable(whole), Variable(rest)
    is_huge = vector_math.abs(x) > _LARGEST_ANGLE
    with when(any_lane(is_huge)):
        far_whole, far_rest = _reduce_huge(x, half_turns)
        n.value, r.value = where(is_huge, far_whole, whole), where(is_huge, far_rest, rest)
    whole, rest = n.value, r.value
    series = polynomial(rest * rest, [(-1) ** k / math.factorial(2 * k + 1) for k in range(1, 7)])
    value = fma(rest * rest * rest, series, rest)
    value = vector_math.copysign(smaller(vector_math.abs(value), 1.0), value)
    return where(rint(whole * 0.5) == whole * 0.5, value, -value)


class _FloatMath(FloatMath):
    def sin(self, x: Value) -> Value:
        return where(x == 0.0, x, _sine(x, 0.0))

    def cos(self, x: Value) -> Value:
        return _sine(x, 0.5)

    def any_fmod(self, a: Value, b: Value) -> Value:
        """Long division in doubles, by digits. A quotient of float32 numbers has at most ten."""
        rest, step = Variable(a.to(F64)), Variable(b.to(F64) * 2.0 ** (9 * _DIGIT_BITS))
        for _ in loop(0, 10):
            rest.value -= vector_math.trunc(rest.value / step.value) * step.value
            step.value *= 2.0**-_DIGIT_BITS
        value = vector_math.copysign(rest.value.to(F32), a)
        return where(vector_math.isinf(b) & vector_math.isfinite(a), a, value)


class _DoubleMath(DoubleMath):
    def log1p(self, x: Value) -> Value:
        """The quotient makes up for what rounding the sum has lost."""
        total = 1.0 + x
        return where((total == 1.0) | (x == math.inf), x, self.log(total) * (x / (total - 1.0)))

    def signbit(self, x: Value) -> Value:
        return x.reinterpret(I64) < 0

    def cos_turns(self, x: Value) -> Value:
        angle = (0.25 - vector_math.abs(x - rint(x))) * (2 * math.pi)
        series = [(-1) ** k / math.factorial(2 * k + 1) for k in range(11)]
        return angle * polynomial(angle * angle, series)


class _IntegerMath(IntegerMath):
    """A divisor of zero gives some integer, so the caller must check for it."""

    def _is_shift(self, count: Value) -> Value:
        return (count >= 0) & (count < count.type.bits)

    def left_shift(self, a: Value, b: Value) -> Value:
        return where(self._is_shift(b), a << (b & b.type.bits - 1), 0)

    def right_shift(self, a: Value, b: Value) -> Value:
        return emit(a.type, f"ashr {a}, {where(self._is_shift(b), b, b.type.bits - 1).name}")

    def trunc_divide(self, a: Value, b: Value) -> Value:
        is_trivial = (b == 0) | (b == -1)  # The lowest integer over -1 overflows.
        return where(is_trivial, -a, emit(a.type, f"sdiv {a}, {where(is_trivial, 1, b).name}"))

    def fmod(self, a: Value, b: Value) -> Value:
        return a - self.trunc_divide(a, b) * b

    def floor_divide(self, a: Value, b: Value) -> Value:
        quotient = self.trunc_divide(a, b)
        return where((quotient * b != a) & ((a ^ b) < 0), quotient - 1, quotient)

    def remainder(self, a: Value, b: Value) -> Value:
        return a - self.floor_divide(a, b) * b


MATH: dict[Type, Any] = {
    BOOL: None,
    I32: _IntegerMath(I32),
    I64: _IntegerMath(I64),
    F32: _FloatMath(F32),
    F64: _DoubleMath(F64),
}
