"""Batch norm. Its steps are formulas, which the tuned kernels share."""

from typing import Any

from rillflow._backends.array.reduction import total
from rillflow._backends.array.registry import Array, Namespace, array_kernel
from rillflow._core.spec import Spec
from rillflow._ops.nn.normalization import (
    affine_grads_p,
    all_but_channels,
    batch_norm_input_grad_p,
    batch_norm_p,
    channel_sums_p,
    moments_p,
)


def moments(m: Any, total: Any, squares: Any, count: Any) -> tuple[Any, Any]:
    mean = total / count
    return mean, m.maximum(squares / count - mean * mean, 0)


def scale(m: Any, variance: Any, weight: Any, eps: Any) -> Any:
    return weight / m.sqrt(variance + eps)


def slope_and_level(
    m: Any, variance: Any, weight_grad: Any, bias_grad: Any, eps: Any, count: Any
) -> tuple[Any, Any]:
    """The line through a channel's gradients, as a function of its centred inputs."""
    return weight_grad / (m.sqrt(variance + eps) * count), bias_grad / count


def forward(m: Any, x: Any, mean: Any, scale: Any, shift: Any) -> Any:
    return (x - mean) * scale + shift


def backward(m: Any, g: Any, x: Any, mean: Any, scale: Any, slope: Any, level: Any) -> Any:
    return (g - level - (x - mean) * slope) * scale


def aligned(x: Array, *vectors: Any) -> list[Any]:
    """Views of per-channel vectors that broadcast against `x`. Numbers stay as they are."""
    spread = (slice(None), *[None] * (x.ndim - 2))
    return [vector if isinstance(vector, float) else vector[spread] for vector in vectors]


def or_else(vector: Array | None, neutral: float) -> Any:
    return neutral if vector is None else vector


@array_kernel(channel_sums_p)
def _channel_sums(xp: Namespace, out: Spec, a: Array, b: Array) -> Array:
    dims = all_but_channels(a.ndim)
    return xp.stack([total(a, dims), total(a.astype("float64") * b, dims)])


@array_kernel(moments_p)
def _moments(xp: Namespace, out: Any, sums: Array, *, count: int) -> tuple[Array, Array]:
    return moments(xp, sums[0], sums[1], count)


@array_kernel(affine_grads_p)
def _affine_grads(
    xp: Namespace, out: Any, sums: Array, mean: Array, variance: Array, *, eps: float
) -> tuple[Array, Array]:
    return scale(xp, variance, sums[1] - mean * sums[0], eps), sums[0].copy()


@array_kernel(batch_norm_p)
def _batch_norm(xp: Namespace, out: Spec, *operands: Array, eps: float, own: bool) -> Array:
    x, mean, variance, weight, bias = operands
    factor = scale(xp, variance, or_else(weight, 1.0), eps)
    return forward(xp, x, *aligned(x, mean, factor, or_else(bias, 0.0)))


@array_kernel(batch_norm_input_grad_p)
def _batch_norm_input_grad(
    xp: Namespace, out: Spec, *operands: Array, eps: float, count: int
) -> Array:
    g, x, mean, variance, weight, weight_grad, bias_grad = operands
    factor = scale(xp, variance, or_else(weight, 1.0), eps)
    line = slope_and_level(xp, variance, weight_grad, bias_grad, eps, count)
    return backward(xp, g, x, *aligned(x, mean, factor, *line))
