"""Losses for a choice of one class among several."""

from __future__ import annotations

from rillflow._core.annotations import Spec, Tensor
from rillflow._core.autograd.vjp import piecewise_linear
from rillflow._core.checks import (
    FLOATING,
    as_int,
    check_dtype,
    check_kind,
    check_min_rank,
    check_probability,
    check_rank,
    check_same_dtype,
    check_shape,
)
from rillflow._core.dispatch import autocast
from rillflow._core.dispatch.operator import NN, operator
from rillflow._core.dispatch.primitive import primitive
from rillflow._core.dtype import float32, int32, int64, uint8
from rillflow._core.oneflow_forms import oneflow_form
from rillflow._ops.creation.factories import arange
from rillflow._ops.loss.common import chosen_reduction, class_indices_p, reduced
from rillflow._ops.loss.fused_classes import class_losses_p
from rillflow._ops.oneflow_operands import as_classes
from rillflow._ops.pointwise.arithmetic import result_type
from rillflow._ops.pointwise.definition import as_real
from rillflow._ops.pointwise.selection import where_p

_FEW_SCORES = 2**14


def _class_dim(input: Tensor, weight: Tensor | None) -> int:
    check_min_rank("input", input, 1)
    check_kind("input", input.dtype, FLOATING)
    dim = min(1, input.ndim - 1)
    if weight is not None:
        check_shape("weight", weight, (input.shape[dim],))
    return dim


def _weighted(log_probs: Tensor, weight: Tensor | None) -> Tensor:
    if weight is None:
        return log_probs
    return log_probs * weight._upcast().view(len(weight), *[1] * (log_probs.ndim - 2))


def _check_labels(input: Tensor, dim: int, target: Tensor, weight: Tensor | None) -> Tensor:
    """Class indices as int64, in the input's shape without its dimension of classes."""
    shape = input._spec.shape
    if len(shape) == 1 and target.shape == (1,):
        target = target.squeeze(0)
    if target.shape != (expected := shape[:dim] + shape[dim + 1 :]):
        error = ValueError if target.shape[:1] != expected[:1] else RuntimeError
        raise error(
            f"target must have shape {expected} for an input of shape {shape},"
            f" got {target._spec.shape}"
        )
    check_dtype("target", target := as_classes(target), int64, uint8)
    check_same_dtype(input=input, weight=weight)
    return target.to(int64)


def _picked(log_probs: Tensor, dim: int, labels: Tensor) -> Tensor:
    """Each sample's element at its label. A graph fuses comparisons, so few classes use those."""
    classes = log_probs.shape[dim]
    is_graph = log_probs.is_lazy and log_probs._spec.example is None
    if classes and not (is_graph and log_probs.numel() <= _FEW_SCORES):
        return log_probs.gather(dim, labels.unsqueeze(dim)).squeeze(dim)
    numbers = arange(classes, dtype=float32, device=log_probs.device)
    numbers = numbers.view(classes, *[1] * (log_probs.ndim - dim - 1))
    return where_p(labels.to(float32).unsqueeze(dim) == numbers, log_probs, False).sum(dim)


def _label_loss_in_steps(
    log_probs: Tensor,
    dim: int,
    target: Tensor,
    weight: Tensor | None,
    ignored: int,
    reduction: str,
    smoothing: float,
) -> Tensor:
    classes = log_probs.shape[dim]
    labels = class_indices_p(target, classes=classes, ignored=ignored)
    losses, counted = -_picked(log_probs, dim, labels), target != ignored
    if weight is None:
        weights = counted.to(losses.dtype)
    else:
        weights = where_p(counted, weight._upcast()[labels], False)
        losses = losses * weights
    if smoothing:
        losses = (1 - smoothing) * losses - smoothing * _weighted(log_probs, weight).mean(dim)
    return reduced(where_p(counted, losses, False), reduction, weights.sum())


def _decomposed_nll_backward(
    g: Tensor, target: Tensor, *, classes: int, ignored: int, mean: bool
) -> Tensor:
    counted, labels = target != ignored, class_indices_p(target, classes=classes, ignored=ignored)
    slope = -g._upcast() / counted.sum().clamp(min=1) if mean else -g
    slopes = where_p(counted, slope.to(g.dtype), False)
    return g.new_zeros(len(target), classes).scatter(1, labels[:, None], slopes[:, None])


@primitive(
    decompose=_decomposed_nll_backward,
    decomposed_by=("global", "traced"),
    sbp=lambda g, target, **attrs: [],
)
def nll_backward_p(g: Spec, target: Spec, *, classes: int, ignored: int, mean: bool) -> Spec:
    return g.new((*target.shape, classes))


def _decomposed_nll(log_probs: Tensor, target: Tensor, *, ignored: int, mean: bool) -> Tensor:
    reduction = "mean" if mean else "sum"
    loss = _label_loss_in_steps(log_probs._upcast(), 1, target, None, ignored, reduction, 0.0)
    return loss.to(log_probs.dtype)


@primitive(
    grad=(
        lambda g, target, log_probs_spec, ignored, mean: nll_backward_p(
            g, target, classes=log_probs_spec.shape[1], ignored=ignored, mean=mean
        ),
        None,
    ),
    decompose=_decomposed_nll,
    decomposed_by=("global", "traced"),
    sbp=lambda log_probs, target, **attrs: [],
    jvp=lambda t, target, ignored, mean: nll_p(t[0], target, ignored=ignored, mean=mean),
)
def nll_p(log_probs: Spec, target: Spec, *, ignored: int, mean: bool) -> Spec:
    """Minus the sum, or the mean, of each row's element at its target."""
    check_rank("input", log_probs, 2)
    check_kind("input", log_probs.dtype, FLOATING)
    check_shape("target", target, log_probs.shape[:1])
    check_dtype("target", target, int64)
    return log_probs.new(())


def _label_loss(
    log_probs: Tensor,
    dim: int,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    smoothing: float = 0.0,
) -> Tensor:
    """The negative log-likelihood of class indices."""
    ignored = as_int("ignore_index", ignore_index)
    if log_probs.ndim == 2 and weight is None and not smoothing and reduction != "none":
        return nll_p(log_probs, target, ignored=ignored, mean=reduction == "mean")
    return _label_loss_in_steps(
        log_probs._upcast(), dim, target, weight, ignored, reduction, smoothing
    )


def _logit_loss(
    logits: Tensor,
    dim: int,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    smoothing: float = 0.0,
) -> Tensor:
    """The cross entropy of class indices, in at least single precision."""
    is_fused = class_losses_p.is_fused(logits, target, weight) and dim and logits.numel()
    if not is_fused or (weight is not None and weight.requires_grad):
        log_probs = logits._upcast().log_softmax(dim)
        return _label_loss(log_probs, dim, target, weight, ignore_index, reduction, smoothing)
    ignored = as_int("ignore_index", ignore_index)
    losses, weights, *_ = class_losses_p(
        logits, target, weight, ignored=ignored, smoothing=float(smoothing)
    )
    return reduced(losses, reduction, weights.detach().sum() if reduction == "mean" else None)


@operator(NN)
def nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Minus the log-probability, in dimension 1 of `input`, of each target class.

    A mean divides by the sum of the targets' weights, without those that are ignored.
    """
    reduction, dim = chosen_reduction(reduction, size_average, reduce), _class_dim(input, weight)
    labels = _check_labels(input, dim, target, weight)
    loss = _label_loss(input, dim, labels, weight, ignore_index, reduction)
    return piecewise_linear(loss).to(input.dtype)


@operator(NN)
@autocast.widens
@oneflow_form("weight", "ignore_index reduction label_smoothing")
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """The cross entropy between logits, in dimension 1, and class indices or probabilities.

    >>> F.cross_entropy(flow.zeros(1, 2), flow.tensor([1]))
    tensor(0.6931)
    """
    input, dtype = autocast.unwrapped(input)
    reduction, dim = chosen_reduction(reduction, size_average, reduce), _class_dim(input, weight)
    check_probability("label_smoothing", smoothing := as_real("label_smoothing", label_smoothing))
    if target.shape != input.shape:
        suits = weight is not None and weight.dtype is dtype
        labels = _check_labels(input, dim, target, None if suits else weight)
        loss = _logit_loss(input, dim, labels, weight, ignore_index, reduction, smoothing)
        return loss.to(dtype)
    log_probs = (input := input.to(dtype))._upcast().log_softmax(dim)
    check_kind("a target of the input's shape", target.dtype, FLOATING)
    if as_int("ignore_index", ignore_index) >= 0:
        raise RuntimeError("ignore_index applies to class numbers, not to probabilities")
    probabilities = target._upcast()
    if smoothing and input.numel():
        probabilities = probabilities * (1 - smoothing) + smoothing / input.shape[dim]
    losses = -(_weighted(log_probs, weight) * probabilities).sum(dim)
    count = losses.numel() if input.numel() else 0
    return reduced(losses, reduction, count).to(result_type(input, target))


@operator(NN)
def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    options: object = None,
) -> Tensor:
    """`cross_entropy` of a linear map of the input. `options` is a hint that does nothing.

    `linear_weight` has the shape (classes, *positions, features).
    """
    check_rank("input", input, *((1, 2) if linear_weight.ndim == 2 else (2,)))
    check_min_rank("linear_weight", linear_weight, 2)
    *outputs, _ = linear_weight.shape
    logits = (input @ linear_weight.flatten(0, -2).T).unflatten(-1, outputs)
    if linear_bias is not None:
        check_shape("linear_bias", linear_bias, outputs)
        check_same_dtype(input=input, linear_bias=linear_bias)
        logits = logits + linear_bias
    ignored = -100 if ignore_index is None else ignore_index
    return cross_entropy(logits, target, weight, None, ignored, None, reduction, label_smoothing)


@operator(NN)
def sparse_softmax_cross_entropy(labels: Tensor, logits: Tensor) -> Tensor:
    """The cross entropy of each class index in `labels`, with logits in the last dimension."""
    check_min_rank("logits", logits, 1)
    check_kind("logits", logits.dtype, FLOATING)
    check_dtype("labels", labels, int32, int64)
    check_shape("labels", labels, logits.shape[:-1])
    index = class_indices_p(labels.to(int64), classes=logits.shape[-1], ignored=None)
    log_probs = logits._upcast().log_softmax(-1)
    return (-log_probs.gather(-1, index.unsqueeze(-1)).squeeze(-1)).to(logits.dtype)
