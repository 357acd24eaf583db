"""The `m` of a pointwise formula, for each type that kernels compute in.

A formula that asks for a function which its type lacks stays on NumPy.
"""

from __future__ import annotations

import math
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
    when,
)


def any_lane(condition: Value) -> Value:
    return call(BOOL, f"llvm.vector.reduce.or.{condition.type.suffix}", condition)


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
