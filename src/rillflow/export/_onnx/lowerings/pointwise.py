"""Pointwise primitives: ONNX's own operator where it has one, and else the primitive's formula."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from rillflow._core.dispatch.primitive import PRIMITIVES
from rillflow._core.dtype import DType, bool_, computing_dtype, float16
from rillflow._core.promotion import common_dtype, number_spec
from rillflow._core.spec import make_spec
from rillflow._ops.pointwise.definition import MASK
from rillflow.export._capture.expressions import Expr
from rillflow.export._capture.ir import Node
from rillflow.export._onnx import functions as m
from rillflow.export._onnx.graph import Term, cast, constant, emit, has_opset, working_dtype
from rillflow.export._onnx.lowerings.table import lowering
from rillflow.export._onnx.sizes import scalar


def _number(x: Term) -> float | None:
    return float(x.array) if x.array is not None and not x.array.ndim else None


def _gelu(x: Term) -> Term:
    """Before opset 20, in the order of operators that runtimes recognise."""
    return emit("Gelu", x) if has_opset(20) else x * (m.erf(x / math.sqrt(2)) + 1) * 0.5


def _tanh_gelu(x: Term) -> Term:
    if has_opset(20):
        return emit("Gelu", x, approximate="tanh")
    return x * 0.5 * (m.tanh((x + m.power(x, 3.0) * 0.044715) * math.sqrt(2 / math.pi)) + 1)


def _hardsigmoid(x: Term) -> Term:
    return emit("HardSigmoid", x, alpha=1 / 6, beta=0.5)


def _clip(x: Term, low: Term, high: Term) -> Term | None:
    least, most = _number(low), _number(high)
    is_plain = least is not None and most is not None and least <= most
    return emit("Clip", x, low, high) if is_plain else None


def _leaky_relu(x: Term, slope: Term) -> Term:
    alpha = _number(slope)
    return emit("PRelu", x, slope) if alpha is None else emit("LeakyRelu", x, alpha=alpha)


def _simple_power(x: Term, *, exponent: float) -> Term | None:
    return m.power(x, float(exponent)) if exponent in (2, 3) else None


_NATIVE: dict[str, Callable[..., Term | None]] = {
    "clamp": _clip,
    "elu": lambda x, alpha, scale: (
        emit("Elu", x, alpha=_number(alpha)) if _number(scale) == 1 and _number(alpha) else None
    ),
    "gelu": _gelu,
    "hardsigmoid": _hardsigmoid,
    "hardswish": lambda x: x * _hardsigmoid(x),
    "hardtanh": _clip,
    "leaky_relu": _leaky_relu,
    "quick_gelu": lambda x: x * m.sigmoid(x * 1.702),
    "reciprocal": lambda x: emit("Reciprocal", x),
    "relu": lambda x: emit("Relu", x),
    "sigmoid": m.sigmoid,
    "silu": lambda x: x * m.sigmoid(x),
    "simple_power": _simple_power,
    "tanh_gelu": _tanh_gelu,
}
"""For floats. None leaves a call to the formula."""

_STAY_HALF = {*_NATIVE, "add", "sub", "mul", "div", "neg", "where", "tanh", "maximum", "minimum"}


def _spec(x: Any) -> Any:
    if isinstance(x, Term):
        return make_spec((1,) * len(x.shape), x.dtype)
    return number_spec((int, float)[x.is_float] if type(x) is Expr else type(x))


def _fits_half(x: Any) -> bool:
    if isinstance(x, Term):
        return x.dtype in (float16, bool_)
    return type(x) is not Expr and (not x or 1e-4 < abs(x) < 6e4)


def of_formula(node: Node, *operands: Any, **attrs: Any) -> list[Term]:
    """The operands are promoted as in eager mode."""
    primitive, out = PRIMITIVES[node.op], node.results[0].dtype
    masks = [name == MASK for name in primitive.operand_names]
    common = common_dtype(_spec(x) for x, mask in zip(operands, masks, strict=True) if not mask)
    # A comparison rounds a number to the tensor's precision.
    stays = common is float16 and node.op in _STAY_HALF and all(map(_fits_half, operands))
    dtype: DType = common if out is bool_ or stays else computing_dtype(common)
    if out.is_floating_point and not dtype.is_floating_point:
        dtype = computing_dtype(out)

    def term(x: Any, is_mask: bool) -> Term:
        x = x if isinstance(x, Term) else scalar(x, bool_ if is_mask else dtype)
        return x if is_mask else cast(x, working_dtype(dtype))

    terms = list(map(term, operands, masks))
    native = _NATIVE.get(node.op) if dtype.is_floating_point else None
    assert primitive.formula is not None
    results = (native and native(*terms, **attrs)) or primitive.formula(m, *terms, **attrs)
    results = results if isinstance(results, tuple) else [results]
    return [x if isinstance(x, Term) else constant(x, dtype) for x in results]


@lowering("class_indices")
def _class_indices(node: Node, target: Term, *, classes: Any, ignored: int | None) -> Term:
    return target if ignored is None else m.where(target == ignored, 0, target)


@lowering("required", "durations", widens=False)
def _checked(node: Node, x: Term, *holds: Term, **attrs: Any) -> Term:
    return x
