"""Formulas on integers, and those that are one floating-point operation."""

from typing import Any

import numpy as np

from rillflow._backends.cpu.elementwise import evaluate, typed_formula
from rillflow._backends.cpu.exact.registry import BINDERS, accepts
from rillflow._backends.formulas import operand_dtype
from rillflow._core.dispatch.call import Call, Kernel
from rillflow._core.dispatch.primitive import PRIMITIVES
from rillflow._core.dtype import DType, bool_, float32, float64, int32
from rillflow._core.spec import stride_order


def number_kind(dtype: DType) -> str:
    """The kind of argument that holds a number for `dtype` with no further rounding."""
    return {float32: "Float", float64: "Double"}.get(dtype, "Int")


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
    if (typed := typed_formula(call.primitive, int32 if dtype is bool_ else dtype, attrs)) is None:
        return None

    def kernel(*operands: Any, into: np.ndarray | None = None) -> np.ndarray:
        return evaluate(
            typed.formula, operands, out.shape, stride_order(out.strides),
            dtypes=(out.dtype._numpy,), attrs=attrs, numbers=number_kind(dtype),
            into=None if into is None else [into],
        )[0]  # fmt: skip

    return kernel


BINDERS.update({primitive: _bind for primitive in PRIMITIVES.values() if primitive.formula})
