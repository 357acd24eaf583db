"""Optimizers' steps, each as one pass over memory. Hyperparameters are run-time operands."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from rillflow._core.annotations import Tensor
from rillflow._core.checks import INEXACT
from rillflow._core.dispatch.primitive import Primitive
from rillflow._ops.pointwise.definition import pointwise
from rillflow._ops.pointwise.fused import TENSOR_MATH


def _update(name: str, formula: Callable[..., Any], results: int) -> Primitive[tuple[Tensor, ...]]:
    """A primitive that gives the new parameter, and then the new state."""

    def on_tensors(*operands: Any, **attrs: Any) -> tuple[Tensor, ...]:
        # Copies, since the results will overwrite operands that the gradient needs.
        wide = [x._upcast().clone() if isinstance(x, Tensor) else x for x in operands]
        return tuple(x.to(operands[0].dtype) for x in formula(TENSOR_MATH, *wide, **attrs))

    return pointwise(name, formula, kinds=INEXACT, results=results, decompose=on_tensors)


def _sgd_momentum(
    m: Any,
    parameter: Any,
    grad: Any,
    velocity: Any,
    lr: Any,
    momentum: Any,
    grad_share: Any,
    decay: Any,
    *,
    decays: bool,
    nesterov: bool,
) -> tuple[Any, Any]:
    if decays:
        grad = grad + decay * parameter
    velocity = momentum * velocity + grad_share * grad
    return parameter - lr * (grad + momentum * velocity if nesterov else velocity), velocity


def _moments(grad: Any, mean: Any, square: Any, share1: Any, share2: Any) -> tuple[Any, Any]:
    """Adam's moments. Each share is `1 - beta`, which float32 could not compute precisely."""
    return mean + share1 * (grad - mean), (1.0 - share2) * square + share2 * grad * grad


def _adam(
    m: Any,
    parameter: Any,
    grad: Any,
    mean: Any,
    square: Any,
    share1: Any,
    share2: Any,
    lr: Any,
    correction: Any,
    eps: Any,
    shrink: Any,
) -> tuple[Any, ...]:
    mean, square = _moments(grad, mean, square, share1, share2)
    return shrink * parameter - lr * (mean / (m.sqrt(square) * correction + eps)), mean, square


def _amsgrad(
    m: Any,
    parameter: Any,
    grad: Any,
    mean: Any,
    square: Any,
    peak: Any,
    share1: Any,
    share2: Any,
    lr: Any,
    correction: Any,
    eps: Any,
    shrink: Any,
) -> tuple[Any, ...]:
    mean, square = _moments(grad, mean, square, share1, share2)
    peak = m.maximum(peak, square)
    return shrink * parameter - lr * (mean / (m.sqrt(peak) * correction + eps)), mean, square, peak


sgd_momentum_p = _update("sgd_momentum", _sgd_momentum, results=2)
adam_p = _update("adam", _adam, results=3)
amsgrad_p = _update("amsgrad", _amsgrad, results=4)
