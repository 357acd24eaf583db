"""Batch norm as pointwise kernels: short ones over the channels, then one over the batch."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rillflow._backends.array import normalization as formulas
from rillflow._backends.array.normalization import aligned, or_else
from rillflow._backends.cpu.elementwise import evaluate
from rillflow._backends.cpu.registry import (
    FLOAT32,
    FUSED_WEIGHT,
    always,
    bound,
    tuned_for_real,
)
from rillflow._backends.cpu.runtime import replay
from rillflow._codegen.language import F32, F64, Value
from rillflow._core.dispatch.call import Call, Kernel
from rillflow._core.dtype import computing_dtype, float32
from rillflow._core.spec import Spec, stride_order
from rillflow._ops.nn.normalization import (
    affine_grads_p,
    batch_norm_input_grad_p,
    batch_norm_p,
    moments_p,
)


def _over_channels(formula: Callable[..., Any], *operands: Any, results: int = 1) -> Sequence[Any]:
    return evaluate(formula, operands, operands[0].shape, (0,), dtypes=(FLOAT32,) * results)


def _work(call: Call) -> float:
    """Half precision is converted as it is loaded. Float64 is left to the array kernels."""
    return always(call) if computing_dtype(call.out.dtype) is float32 else 0


def _over_batch(formula: Callable[..., Any], out: Spec, *operands: Any) -> Sequence[Any]:
    order = stride_order(out.strides)
    return evaluate(formula, operands, out.shape, order, dtypes=(out.dtype._numpy,))


@tuned_for_real(batch_norm_p, _work, replay=True)
def _batch_norm(out: Spec, *operands: np.ndarray, eps: float, own: bool) -> Any:
    x, mean, variance, weight, bias = operands
    (scale,) = _over_channels(formulas.scale, variance, or_else(weight, 1.0), eps)
    vectors = aligned(x, mean, scale, or_else(bias, 0.0))
    return _over_batch(formulas.forward, out, x, *vectors)


def _coefficients(m: Any, variance: Value, weight: Value, *others: Value) -> tuple[Value, ...]:
    line = formulas.slope_and_level(m, variance, *others)
    return formulas.scale(m, variance, weight, eps=others[2]), *line


@tuned_for_real(batch_norm_input_grad_p, _work, replay=True)
def _batch_norm_input_grad(out: Spec, *operands: np.ndarray, eps: float, count: int) -> Any:
    g, x, mean, variance, weight, *grads = operands
    known = variance, or_else(weight, 1.0), *grads, eps, count
    vectors = aligned(x, mean, *_over_channels(_coefficients, *known, results=3))
    return _over_batch(formulas.backward, out, g, x, *vectors)


def _moments(out: Any, sums: np.ndarray, *, count: int) -> Sequence[np.ndarray]:
    exact = replay.constant(np.array(count, np.float64))  # Plain numbers arrive as float32.
    return _over_channels(formulas.moments, *sums, exact, results=2)


def _affine_formula(
    m: Any, total: Value, products: Value, mean: Value, variance: Value, eps: Value
) -> tuple[Value, Value]:
    return formulas.scale(m, variance, (products - mean.to(F64) * total).to(F32), eps), total


def _affine_grads(out: Any, sums: np.ndarray, *statistics: np.ndarray, eps: float) -> Any:
    return _over_channels(_affine_formula, *sums, *statistics, eps, results=2)


def _bind_statistics(call: Call) -> Kernel | None:
    """These take float64 sums, and give float32."""
    kernel = _moments if call.primitive is moments_p else _affine_grads
    work = FUSED_WEIGHT * call.out.numel
    return bound(kernel, call, work, replay=True) if call.out.dtype is float32 else None


moments_p.register("cpu", _bind_statistics)
affine_grads_p.register("cpu", _bind_statistics)
