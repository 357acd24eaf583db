"""Formulas on integers, and those that are one floating-point operation."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from rillflow._backends.cpu.elementwise import evaluate, typed_formula
from rillflow._backends.cpu.exact.registry import BINDERS, accepts
from rillflow._backends.cpu.runtime.kernel import decline_if
from rillflow._backends.formula_math import IntegerMath, any_lane
from rillflow._backends.formulas import Formula, operand_dtype
from rillflow._codegen.language import I64, Value, emit
from rillflow._core.dispatch.call import Call, Kernel
from rillflow._core.dispatch.primitive import PRIMITIVES
from rillflow._core.dtype import DType, bool_, float32, float64, int32, int64
from rillflow._core.spec import stride_order
from rillflow._ops.loss.common import class_indices_p


def number_kind(dtype: DType) -> str:
    """The kind of argument that holds a number for `dtype` with no further rounding."""
    return {float32: "Float", float64: "Double"}.get(dtype, "Int")


class _CheckingMath(IntegerMath):
    """The functions on int64 that may refuse their operands. Here they decline the call."""

    def checked(self, x: Value, valid: Value, *error: Any) -> Value:
        decline_if(any_lane(~valid))
        return x

    def trunc_divide(self, a: Value, b: Value) -> Value:
        return emit(a.type, f"sdiv {a}, {self.checked(b, b > 0).name}")

    def floor_divide(self, a: Value, b: Value) -> Value:
        quotient = self.trunc_divide(a, b)
        return self.where(quotient * b > a, quotient - 1, quotient)

    def remainder(self, a: Value, b: Value) -> Value:
        return a - self.floor_divide(a, b) * b


@functools.cache
def _checking(formula: Formula) -> Formula:
    return lambda m, *operands, **attrs: formula(_CheckingMath(I64), *operands, **attrs)


def _checking_formula(call: Call) -> Formula | None:
    """A divisor must be a number: that declines before the first write, and fills idle lanes."""
    primitive, operands = call.primitive, call.operands
    if primitive.formula is None or operands[0].is_number or operands[0].dtype is not int64:
        return None
    if primitive is class_indices_p:
        fits = all(type(x) is int and abs(x) < 2**63 for x in call.attrs.values())
    else:
        fits = (
            primitive.name in ("floor_divide", "remainder", "trunc_divide")
            and operands[1].is_number
        )
    return _checking(primitive.formula) if fits and call.out.dtype is int64 else None


def _is_exact(call: Call, dtype: DType) -> bool:
    """Booleans compute as 0 and 1, which suits all but `~`. Narrow integers would not wrap."""
    if dtype.is_floating_point:
        typed = typed_formula(call.primitive, float32, tuple(call.attrs.items()))
        return typed is not None and typed.instructions <= 1
    is_wide = len(call.operands) > 1 if dtype is bool_ else dtype.itemsize >= 4
    return is_wide and not call.out.dtype.is_floating_point


def _bind(call: Call) -> Kernel | None:
    out, attrs = call.out, tuple(call.attrs.items())
    dtype = operand_dtype(call.primitive, call.operands)
    if dtype is None or dtype.is_complex or not accepts(call, out.numel):
        return None
    if not _is_exact(call, dtype):
        return None
    if (formula := _checking_formula(call)) is None:
        typed = typed_formula(call.primitive, int32 if dtype is bool_ else dtype, attrs)
        if typed is None:
            return None
        formula = typed.formula

    def kernel(*operands: Any, into: np.ndarray | None = None) -> np.ndarray:
        return evaluate(
            formula, operands, out.shape, stride_order(out.strides),
            dtypes=(out.dtype._numpy,), attrs=attrs, numbers=number_kind(dtype),
            into=None if into is None else [into],
        )[0]  # fmt: skip

    return kernel


BINDERS.update({primitive: _bind for primitive in PRIMITIVES.values() if primitive.formula})
