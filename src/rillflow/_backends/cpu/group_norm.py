"""Group norm in any layout: a reduction over each channel's positions, then a pointwise pass.

In between, NumPy turns the float64 sums into coefficients for each (sample, group, channel).
Small tensors go through layer norm's kernel instead, with each group as a row.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rillflow._backends.cpu.elementwise import evaluate, in_order
from rillflow._backends.cpu.reduction import SUM, Terms, reduce
from rillflow._backends.cpu.registry import FLOAT32, always, bound, is_small, tuned
from rillflow._backends.cpu.row_norms import row_norm
from rillflow._codegen.language import Value
from rillflow._core.dispatch.call import Call, Kernel
from rillflow._core.dtype import float32
from rillflow._core.spec import Spec, stride_order
from rillflow._ops.nn.row_norms import group_norm_backward_p, group_norm_p


def _channel_means(terms: Terms, operands: Sequence[np.ndarray], groups: int) -> np.ndarray:
    """The means of two terms for each operand, as (term, sample, group, channel)."""
    x, count = operands[0], 2 * len(operands)
    sums = reduce(SUM, terms, count, operands, tuple(range(2, x.ndim)))
    return sums.reshape(count, len(x), groups, -1) / x[0, 0].size


def _statistics(means: np.ndarray, eps: float) -> tuple[np.ndarray, np.ndarray]:
    """Each group's mean, and the reciprocal of its standard deviation."""
    mean, square = means[:2].mean(-1, keepdims=True)
    return mean, (np.maximum(square - mean * mean, 0) + eps) ** -0.5


def _applied(
    formula: Any, operands: Sequence[np.ndarray], mean: np.ndarray, *coefficients: np.ndarray
) -> np.ndarray:
    """Evaluate a formula whose last coefficients are a slope and a level in `x - mean`."""
    x, (*others, slope, level) = operands[0], coefficients
    rounded = mean.astype(FLOAT32)  # The level makes up for this, which matters for a large mean.
    values = rounded, *others, slope, level + (rounded - mean) * slope
    table = np.empty((len(values), *mean.shape[:2], x.shape[1] // mean.shape[1]), FLOAT32)
    for row, value in zip(table, values, strict=True):
        row[...] = value
    vectors = table.reshape(-1, *x.shape[:2], *[1] * (x.ndim - 2))
    return evaluate(formula, [*operands, *vectors], x.shape, stride_order(x.strides))[0]


def _grouped(values: np.ndarray | None, groups: int, default: float) -> Any:
    return default if values is None else values.reshape(groups, -1)


def _forward_terms(x: Value) -> list[Value]:
    return [x, x * x]


def _forward_formula(m: Any, x: Value, mean: Value, slope: Value, level: Value) -> Value:
    return (x - mean) * slope + level


@tuned(group_norm_p)
def _group_norm(
    out: Spec,
    x: np.ndarray,
    weight: np.ndarray | None,
    bias: np.ndarray | None,
    *,
    groups: int,
    eps: float,
) -> np.ndarray:
    mean, factor = _statistics(_channel_means(_forward_terms, [x], groups), eps)
    slope = factor * _grouped(weight, groups, 1.0)
    return _applied(_forward_formula, [x], mean, slope, _grouped(bias, groups, 0.0))


def _affine(m: Any, x: Value, weight: Value, bias: Value) -> Value:
    return x * weight + bias


def _small_group_norm(
    out: Spec, x: np.ndarray, *affine: np.ndarray | None, groups: int, eps: float
) -> np.ndarray:
    rows = in_order(x, tuple(range(x.ndim))).reshape(len(x) * groups, -1)
    result = row_norm(out, rows, None, None, eps=eps, centred=True).reshape(x.shape)
    weight, bias = (
        default if values is None else values.reshape(-1, *[1] * (x.ndim - 2))
        for values, default in zip(affine, (1.0, -0.0), strict=True)
    )
    return evaluate(_affine, [result, weight, bias], x.shape, into=[result])[0]


def _bind_small(call: Call) -> Kernel | None:
    if call.operands[0].dtype is not float32 or not is_small(call, call.out.numel):
        return None
    return bound(_small_group_norm, call, always(call), replay=True)


group_norm_p.register("cpu.special", _bind_small)


def _backward_terms(x: Value, g: Value) -> list[Value]:
    return [x, x * x, g, g * x]


def _backward_formula(
    m: Any, x: Value, g: Value, mean: Value, scale: Value, slope: Value, level: Value
) -> Value:
    return g * scale + ((x - mean) * slope + level)


@tuned(group_norm_backward_p)
def _group_norm_backward(
    out: object, g: np.ndarray, x: np.ndarray, weight: np.ndarray | None, *, groups: int, eps: float
) -> tuple[np.ndarray, ...]:
    means = _channel_means(_backward_terms, [x, g], groups)
    mean, factor = _statistics(means, eps)
    mean_g, g_by_standard = means[2], (means[3] - means[2] * mean) * factor
    scale = factor * _grouped(weight, groups, 1.0)
    slope = -factor * (scale * g_by_standard).mean(-1, keepdims=True)
    level = -(scale * mean_g).mean(-1, keepdims=True)
    x_grad = _applied(_backward_formula, [x, g], mean, scale, slope, level)
    return x_grad, *(terms.sum(0).ravel() * x[0, 0].size for terms in (g_by_standard, mean_g))
