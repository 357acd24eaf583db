"""Losses for predicted quantities and distributions."""

from __future__ import annotations

import math

from rillflow._core.annotations import Tensor
from rillflow._core.callers import warn
from rillflow._core.checks import (
    FLOATING,
    check_choice,
    check_kind,
    check_not_negative,
    check_positive,
)
from rillflow._core.dispatch.operator import NN, operator
from rillflow._core.dispatch.primitive import Primitive
from rillflow._core.oneflow_forms import oneflow_form
from rillflow._core.promotion import inexact
from rillflow._ops.loss.common import REDUCTIONS, chosen_reduction, dtype_of, overridden, reduced
from rillflow._ops.pointwise.arithmetic import result_type
from rillflow._ops.pointwise.definition import as_real, pointwise
from rillflow._ops.pointwise.fused import fused
from rillflow._ops.pointwise.selection import at_least_p, where_p


def _difference(input: Tensor, target: Tensor) -> Tensor:
    """`input - target`, upcast. Broadcasting here is usually a mistake, so it warns."""
    if input._spec.shape != target._spec.shape:
        warn(
            f"the target's shape {target._spec.shape} differs from the input's {input._spec.shape},"
            " so the loss broadcasts them"
        )
    return input._upcast() - target._upcast()


def _weighted(losses: Tensor, weight: Tensor, input: Tensor) -> Tensor:
    if weight._spec.shape != input._spec.shape:
        raise ValueError(
            f"weight must have the input's shape, {input._spec.shape}, got {weight._spec.shape}"
        )
    return losses * weight._upcast()


def _weighted_mean(losses: Tensor, weight: Tensor | None, input: Tensor, reduction: str) -> Tensor:
    if weight is None:
        return reduced(losses, reduction)
    return reduced(_weighted(losses, weight, input), reduction, weight._upcast().sum())


@operator(NN)
@oneflow_form("target", "reduction")
def mse_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
) -> Tensor:
    """The squared difference. With `weight`, a mean divides by the weights' sum.

    >>> F.mse_loss(flow.tensor([1.0, 3.0]), flow.zeros(2))
    tensor(5.)
    """
    reduction, dtype = chosen_reduction(reduction, size_average, reduce), dtype_of(input, target)
    return _weighted_mean(_difference(input, target).square(), weight, input, reduction).to(dtype)


@operator(NN)
@oneflow_form("target", "reduction")
def l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
) -> Tensor:
    """The magnitude of the difference. With `weight`, a mean divides by the weights' sum."""
    reduction, dtype = chosen_reduction(reduction, size_average, reduce), result_type(input, target)
    losses = _difference(input, target).abs()
    if reduction == "mean" and weight is None:
        check_kind("input", losses.dtype, FLOATING)
    result = _weighted_mean(losses, weight, input, reduction)
    return result.to(dtype) if dtype._is_half else result


huber_p = fused(
    "huber",
    lambda m, x, delta: m.where(m.abs(x) < delta, 0.5 * x * x, delta * (m.abs(x) - 0.5 * delta)),
    lambda m, grad, x, delta: grad * m.where(m.abs(x) >= delta, delta * m.sign(x), x),
)


@operator(NN)
def huber_loss(
    input: Tensor,
    target: Tensor,
    reduction: str = "mean",
    delta: float = 1.0,
    weight: Tensor | None = None,
) -> Tensor:
    """Half the squared difference up to `delta`, and from there a line of slope `delta`."""
    reduction, dtype = chosen_reduction(reduction), dtype_of(input, target)
    check_kind("input", input.dtype, FLOATING)
    check_positive("delta", delta := as_real("delta", delta))
    losses = huber_p(_difference(input, target), delta)
    losses = losses if weight is None else _weighted(losses, weight, input)
    return reduced(losses, reduction).to(dtype)


@operator(NN)
@oneflow_form("target", "beta reduction", {"logits": "input", "label": "target"})
def smooth_l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    beta: float = 1.0,
) -> Tensor:
    """`l1_loss`, with its corner rounded within `beta` of zero."""
    reduction, dtype = chosen_reduction(reduction, size_average, reduce), dtype_of(input, target)
    check_not_negative("beta", beta := as_real("beta", beta))
    difference = _difference(input, target)
    losses = huber_p(difference, beta) / beta if beta else difference.abs()
    return reduced(losses, reduction).to(dtype)


@operator(NN)
@oneflow_form("target", "log_target reduction")
def kl_div(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    log_target: bool = False,
) -> Tensor:
    """`target * (log(target) - input)`, where `input` holds log-probabilities.

    The Kullback-Leibler divergence is the reduction `"batchmean"`, which divides the sum by the
    size of dimension 0. `"mean"` divides by the number of elements.
    """
    reduction = overridden(reduction, size_average, reduce)
    check_choice("reduction", reduction, (*REDUCTIONS, "batchmean"))
    check_kind("input", input.dtype, FLOATING)
    check_kind("target", target.dtype, FLOATING)
    x, t = input._upcast(), target._upcast()
    losses = t.exp() * (t - x) if log_target else t.xlogy(t) - t * x
    batch = (input.shape or (1,))[0] if reduction == "batchmean" else None
    return reduced(losses, reduction, batch).to(result_type(input, target))


@operator(NN)
def poisson_nll_loss(
    input: Tensor,
    target: Tensor,
    log_input: bool = True,
    full: bool = False,
    size_average: bool | None = None,
    eps: float = 1e-8,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Minus the log-likelihood of counts, given Poisson rates or their logarithms.

    `full` adds the constant term, `log(target!)`, in Stirling's approximation.
    """
    reduction = chosen_reduction(reduction, size_average, reduce)
    x, t = input._upcast(), target._upcast()
    losses = x.exp() - t * x if log_input else x - t * (x + as_real("eps", eps)).log()
    if full:
        stirling = t * t.log() - t + 0.5 * (2 * math.pi * t).log()
        losses = losses + where_p(t <= 1, False, stirling)
    return reduced(losses, reduction).to(inexact(result_type(input, target)))


variances_p: Primitive[Tensor] = pointwise(
    "variances",
    lambda m, x: m.checked(x, ~(x < 0), "var must not be negative", ValueError),
    (lambda g: g,),
)


def _variances(var: Tensor | float, input: Tensor) -> Tensor:
    """One for each element, or shared along one dimension; the last may then be left out."""
    if not isinstance(var, Tensor):
        check_not_negative("var", var := as_real("var", var), ValueError)
        return input.new_full((), var)
    check_kind("var", var.dtype, FLOATING)
    shape, own = input._spec.shape, var._spec.shape
    own = (*own, 1) if shape and own == shape[:-1] else own
    differing = [n for n, size in zip(own, shape, strict=False) if n != size]
    if len(own) != len(shape) or differing not in ([], [1]):
        raise ValueError(
            f"var must have the input's shape, {shape}, but for one size of 1 or without the last"
            f" dimension; got {var._spec.shape}"
        )
    return variances_p(var._upcast().reshape(own))


@operator(NN)
def gaussian_nll_loss(
    input: Tensor,
    target: Tensor,
    var: Tensor | float,
    full: bool = False,
    eps: float = 1e-6,
    reduction: str = "mean",
) -> Tensor:
    """Minus the log-likelihood of `target` under normal distributions with the means `input`.

    Variances count as at least `eps`. `full` adds the constant term.
    """
    reduction, x = chosen_reduction(reduction), input._upcast()
    variances = at_least_p(_variances(var, x), as_real("eps", eps))
    losses = 0.5 * (variances.log() + (x - target._upcast()).square() / variances)
    if full:
        losses = losses + 0.5 * math.log(2 * math.pi)
    dtype = dtype_of(input, target, var if isinstance(var, Tensor) else input)
    return reduced(losses, reduction).to(dtype)
