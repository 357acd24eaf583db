"""Losses for independent yes-or-no decisions."""

from __future__ import annotations

from typing import Any

from rillflow._core.annotations import Tensor
from rillflow._core.checks import FLOATING, REAL, check_kind, check_min_rank, check_same_dtype
from rillflow._core.dispatch.operator import NN, operator
from rillflow._core.dispatch.primitive import Primitive
from rillflow._core.oneflow_forms import oneflow_form
from rillflow._core.spec import broadcast_shapes
from rillflow._ops.loss.common import chosen_reduction, dtype_of, reduced
from rillflow._ops.nn.activation import log_of_sigmoid, logsigmoid_p
from rillflow._ops.pointwise.definition import pointwise
from rillflow._ops.pointwise.fused import fused_backward


def _check_same_shape(input: Tensor, target: Tensor) -> None:
    if target.shape != input.shape:
        raise ValueError(
            f"target must have the input's shape, {input._spec.shape}, got {target._spec.shape}"
        )


def _factor(name: str, weight: Tensor, input: Tensor) -> Tensor:
    """A weight for each element, which may broadcast to the input but not enlarge it."""
    check_kind(name, weight.dtype, REAL)
    if broadcast_shapes(weight._spec.shape, input._spec.shape) != input._spec.shape:
        raise RuntimeError(
            f"{name} must broadcast to the input's shape, {input._spec.shape},"
            f" got {weight._spec.shape}"
        )
    return weight._upcast()


def _binary_cross_entropy(m: Any, p: Any, t: Any) -> Any:
    p = m.checked(p, (p >= 0) & (p <= 1), "input must hold probabilities, from 0 to 1")
    t = m.checked(t, (t >= 0) & (t <= 1), "target must hold probabilities, from 0 to 1")
    return (t - 1.0) * m.maximum(m.log1p(-p), -100.0) - t * m.maximum(m.log(p), -100.0)


def _probability_grad(g: Tensor, p: Tensor, t: Tensor) -> Tensor:
    return g * (p - t) / (p * (1 - p)).clamp_min(1e-12)


binary_cross_entropy_p: Primitive[Tensor] = pointwise(
    "binary_cross_entropy",
    _binary_cross_entropy,
    (_probability_grad, lambda g, p: g * ((-p).log1p() - p.log())),
    kinds=FLOATING,
)


@operator(NN)
@oneflow_form("weight", "reduction")
def binary_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """The cross entropy between probabilities. Logarithms stop at -100, so that it is finite.

    >>> F.binary_cross_entropy(flow.tensor([0.5]), flow.tensor([1.0]))
    tensor(0.6931)
    """
    reduction = chosen_reduction(reduction, size_average, reduce)
    _check_same_shape(input, target)
    check_same_dtype(input=input, target=target)
    losses = binary_cross_entropy_p(input._upcast(), target._upcast())
    if weight is not None:
        losses = losses * _factor("weight", weight, input)
    return reduced(losses, reduction).to(input.dtype)


# `w` weighs the positive term.
logistic_loss_backward_p = fused_backward(
    "logistic_loss", lambda m, grad, x, t, w: grad * ((1.0 + (w - 1.0) * t) * m.sigmoid(x) - w * t)
)
logistic_loss_p: Primitive[Tensor] = pointwise(
    "logistic_loss",
    lambda m, x, t, w: (1.0 - t) * x - (1.0 + (w - 1.0) * t) * log_of_sigmoid(m, x),
    (
        lambda g, x, t, w: logistic_loss_backward_p(g, x, t, w),
        lambda g, x, w: g * ((1 - w) * logsigmoid_p(x) - x),
        lambda g, x, t: -g * t * logsigmoid_p(x),
    ),
    kinds=FLOATING,
)


@operator(NN)
@oneflow_form("weight", "pos_weight reduction")
def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    """`binary_cross_entropy` of `sigmoid(input)`, exact for large logits too.

    `pos_weight` multiplies the term of the positive class.
    """
    reduction = chosen_reduction(reduction, size_average, reduce)
    _check_same_shape(input, target)
    check_kind("input", input.dtype, FLOATING)
    check_kind("target", target.dtype, FLOATING)
    positive = 1 if pos_weight is None else _factor("pos_weight", pos_weight, input)
    losses = logistic_loss_p(input._upcast(), target._upcast(), positive)
    if weight is not None:
        losses = losses * _factor("weight", weight, input)
    return reduced(losses, reduction).to(target.dtype)


@operator(NN)
def soft_margin_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """`log(1 + exp(-target * input))`: the logistic loss for targets of 1 and -1."""
    reduction = chosen_reduction(reduction, size_average, reduce)
    check_kind("input", input.dtype, FLOATING)
    losses = -logsigmoid_p(input._upcast() * _factor("target", target, input))
    return reduced(losses, reduction).to(input.dtype)


@operator(NN)
def multilabel_soft_margin_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """`binary_cross_entropy_with_logits`, averaged over the labels in the last dimension."""
    reduction = chosen_reduction(reduction, size_average, reduce)
    check_kind("input", input.dtype, FLOATING)
    check_min_rank("input", input, 1)
    x, t = input._upcast(), target._upcast()
    losses = (t - 1) * logsigmoid_p(-x) - t * logsigmoid_p(x)
    if weight is not None:
        losses = losses * weight._upcast()
    losses = losses.sum(input.ndim - 1) / input.shape[-1]
    return reduced(losses, reduction).to(dtype_of(input, target))
