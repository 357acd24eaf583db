"""Batch and instance normalisation.

In each direction, batch norm is a pass that sums over the batch and a pass that applies the
sums. The sums are linear, so ranks that each hold part of a batch can add theirs up in between.
A GPU fuses the sums with the small steps that follow them, since each launch costs the host's time.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from rillflow._core import folds, sbp
from rillflow._core.annotations import Shape, Spec, Tensor
from rillflow._core.checks import (
    FLOATING,
    OutOfRange,
    as_number,
    check_kind,
    check_min_rank,
    check_not_negative,
    check_positive,
    check_shape,
)
from rillflow._core.dispatch.operator import FLOW, NN, operator
from rillflow._core.dispatch.primitive import Primitive, primitive
from rillflow._core.dtype import computing_dtype, float32, float64
from rillflow._core.duals import has_tangent, is_differentiated
from rillflow._core.modes import is_grad_enabled
from rillflow._ops.nn.row_norms import group_norm_p
from rillflow._ops.nn.sliding import image_spec
from rillflow._ops.pointwise.definition import pointwise

_CHANNEL, _SUMS = (1,), (None, 1)


def all_but_channels(ndim: int) -> Shape:
    return (0, *range(2, ndim))


def per_channel(values: Tensor, x: Tensor) -> Tensor:
    return values.view(-1, *[1] * (x.ndim - 2))


@primitive(sbp=lambda a, b: sbp.signatures([sbp.labels(a.ndim)] * 2, _SUMS))
def channel_sums_p(a: Spec, b: Spec) -> Spec:
    """The sums of `a` and of `a * b` in each channel. Float64 makes them safe to subtract."""
    return a.new((2, a.shape[1]), float64)


# Statistics are small, and the next pass needs them whole. So ranks do not share these two out.


@primitive(sbp=lambda sums, count: [], batch=lambda call: folds.merged(call, (1,), (0, 0)))
def moments_p(sums: Spec, *, count: int) -> tuple[Spec, Spec]:
    """The mean and the biased variance, from `channel_sums(x, x)`."""
    return (sums.new(sums.shape[1:], float32),) * 2


@primitive(
    sbp=lambda sums, mean, variance, eps: [],
    batch=lambda call: folds.merged(call, (1, 0, 0), (0, 0)),
)
def affine_grads_p(sums: Spec, mean: Spec, variance: Spec, *, eps: float) -> tuple[Spec, Spec]:
    """The gradients of batch norm's weight and bias, from `channel_sums(g, x)`."""
    return (mean.new(),) * 2


@primitive(
    decompose=lambda g, x, mean, variance, eps: affine_grads_p(
        channel_sums_p(g, x), mean, variance, eps=eps
    ),
    sbp=lambda *operands, eps: [],
)
def batch_affine_grads_p(
    g: Spec, x: Spec, mean: Spec, variance: Spec, *, eps: float
) -> tuple[Spec, Spec]:
    """`channel_sums` and `affine_grads` in one, for back ends that fuse them."""
    return (mean.new(),) * 2


def _applying(*operands: Spec | None, **attrs: Any) -> list[sbp.Signature]:
    labels = [() if x is None else sbp.labels(x.ndim) if x.ndim > 1 else _CHANNEL for x in operands]
    return sbp.signatures(labels, labels[0])


@primitive(sbp=_applying)
def batch_norm_input_grad_p(
    g: Spec,
    x: Spec,
    mean: Spec,
    variance: Spec,
    weight: Spec | None,
    weight_grad: Spec,
    bias_grad: Spec,
    *,
    eps: float,
    count: int,
) -> Spec:
    """The gradient for `x`, when the statistics are its own."""
    return image_spec(x.shape, x)


def _batch_norm_grad(
    g: Tensor,
    x: Tensor,
    mean: Tensor,
    variance: Tensor,
    weight: Tensor | None,
    needs: Sequence[bool],
    eps: float,
    own: bool,
) -> list[Tensor | None]:
    if is_grad_enabled() or any(map(has_tangent, (g, x, weight))):
        return _differentiable_grad(g, x, mean, variance, weight, eps, own)
    weight_grad = bias_grad = x_grad = None
    if own or needs[3] or needs[4]:
        is_fused = batch_affine_grads_p.is_fused(g, x, mean, variance)
        steps: Any = batch_affine_grads_p if is_fused else batch_affine_grads_p.decompose
        weight_grad, bias_grad = steps(g, x, mean, variance, eps=eps)
    if needs[0] and own:
        count = x.numel() // x.shape[1]
        x_grad = batch_norm_input_grad_p(
            g, x, mean, variance, weight, weight_grad, bias_grad, eps=eps, count=count
        )
    elif needs[0]:
        x_grad = batch_norm_p(
            g, mean.new_zeros(mean.shape), variance, weight, None, eps=eps, own=False
        )
    return [x_grad, None, None, weight_grad, bias_grad]


def _differentiable_grad(
    g: Tensor,
    x: Tensor,
    mean: Tensor,
    variance: Tensor,
    weight: Tensor | None,
    eps: float,
    own: bool,
) -> list[Tensor | None]:
    """The same gradients in plain operators, with the statistics as functions of `x`."""
    g, x, dims = g._upcast(), x._upcast(), all_but_channels(x.ndim)
    if own:
        mean, variance = x.mean(dims), x.var(dims, correction=0)
    scale = per_channel((variance + eps).rsqrt(), x)
    normalized = (x - per_channel(mean, x)) * scale
    direction = g
    if own:
        direction = (
            g - g.mean(dims, keepdim=True) - normalized * (g * normalized).mean(dims, keepdim=True)
        )
    x_grad = direction * (scale if weight is None else scale * per_channel(weight, x))
    return [x_grad, None, None, (g * normalized).sum(dims), g.sum(dims)]


@primitive(grad=_batch_norm_grad, sbp=_applying)
def batch_norm_p(
    x: Spec,
    mean: Spec,
    variance: Spec,
    weight: Spec | None,
    bias: Spec | None,
    *,
    eps: float,
    own: bool,
) -> Spec:
    """`own` says that the statistics are those of `x`, so that its gradient flows through them.

    With `x` in half precision, the statistics are float32.
    """
    return image_spec(x.shape, x)


def check_vectors(input: Tensor, *vectors: Tensor | None) -> None:
    """Check the running mean and variance, the weight and the bias."""
    check_min_rank("input", input, 2)
    check_kind("input", input.dtype, FLOATING)
    names = "running_mean", "running_var", "weight", "bias"
    for name, vector in zip(names, vectors, strict=True):
        if vector is not None:
            check_shape(name, vector, input._spec.shape[1:2])
            if vector.dtype not in (input.dtype, computing_dtype(input.dtype)):
                raise RuntimeError(
                    f"{name} must have the input's dtype, {input.dtype}, got {vector.dtype}"
                )
    for statistic in vectors[:2]:
        if has_tangent(statistic) or (is_differentiated(statistic) and is_grad_enabled()):
            raise RuntimeError(
                "running_mean and running_var must not require gradients or have tangents"
            )


running_averages_p: Primitive[tuple[Tensor, ...]] = pointwise(
    "running_averages",
    lambda m, old_mean, old_variance, mean, variance, kept, momentum, correction: (
        kept * old_mean + momentum * mean,
        kept * old_variance + momentum * (variance * correction),
    ),
    results=2,
)


def _tracked(running: Sequence[Tensor | None]) -> tuple[Tensor, ...]:
    """The running mean and variance, if there are any. Writing them spoils no recorded graph."""
    if running[0] is None and running[1] is None:
        return ()
    if running[0] is None or running[1] is None:
        raise ValueError("running_mean and running_var must be given together")
    return running[0].data, running[1].data


def _averaging(momentum: float, count: int) -> tuple[float, float, float]:
    return 1 - momentum, momentum, count / (count - 1) if count > 1 else math.nan


def _track(
    running: Sequence[Tensor | None], mean: Tensor, variance: Tensor, momentum: float, count: int
) -> None:
    """Move the running mean and variance towards these. `variance` is biased, over `count`."""
    if old := _tracked(running):
        shares = _averaging(float(as_number("momentum", momentum)), count)
        running_averages_p(*old, mean, variance, *shares, out=old)


def _moments(x: Tensor, count: int) -> tuple[Tensor, ...]:
    if x.dtype is not float64:
        return moments_p(channel_sums_p(x, x), count=count)
    values, dims = x.detach(), all_but_channels(x.ndim)  # It has no wider type for its squares.
    return values.mean(dims), values.var(dims, correction=0)


def _decomposed_batch_moments(
    x: Tensor, running_mean: Tensor | None, running_var: Tensor | None, momentum: float
) -> tuple[Tensor, ...]:
    own = _moments(x, count := x.numel() // x.shape[1])
    if running_mean is None or running_var is None:
        return own
    new = running_averages_p(running_mean, running_var, *own, *_averaging(momentum, count))
    return *own, new[0].to(running_mean.dtype), new[1].to(running_var.dtype)


@primitive(decompose=_decomposed_batch_moments, sbp=lambda *operands: [], writes_in_place=True)
def batch_moments_p(
    x: Spec, running_mean: Spec | None, running_var: Spec | None, momentum: Spec | None
) -> tuple[Spec, ...]:
    """The mean, the biased variance and any new running ones, for back ends that fuse them."""
    own = x.new(x.shape[1:2], computing_dtype(x.dtype))
    return own, own, *(old.new() for old in (running_mean, running_var) if old)


def _fused_moments(x: Tensor, old: Sequence[Tensor], momentum: float) -> tuple[Tensor, ...]:
    if not old:
        return batch_moments_p(x, None, None, None)
    own = tuple(x.new_empty(x.shape[1], dtype=computing_dtype(x.dtype)) for _ in old)
    batch_moments_p(x, *old, float(as_number("momentum", momentum)), out=(*own, *old))
    return own


def batch_moments(
    x: Tensor, running: Sequence[Tensor | None], momentum: float
) -> tuple[Tensor, Tensor]:
    """Each channel's mean and biased variance, which the running ones are moved towards."""
    if batch_moments_p.is_fused(x, *running):
        mean, variance = _fused_moments(x._alias(), _tracked(running), momentum)
    else:
        mean, variance = _moments(x, count := x._spec.numel // x._spec.shape[1])
        _track(running, mean, variance, momentum, count)
    return mean, variance


def _check_something_to_scale(channels: int, weight: Tensor | None, bias: Tensor | None) -> None:
    if not channels and (weight is not None or bias is not None):
        raise OutOfRange("weight and bias need an input with at least one channel to apply to")


def _scaled_and_shifted(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if weight is None else x * per_channel(weight, x)
    return x if bias is None else x + per_channel(bias, x)


@operator(NN)
def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Standardise each channel (dimension 1), then scale and shift it.

    In training the batch's statistics are used, and the running ones move towards them by
    `momentum`. Otherwise the running ones are used.

    >>> F.batch_norm(flow.tensor([[1.0], [3.0]]), None, None, training=True).round().flatten()
    tensor([-1.,  1.])
    """
    (check_positive if training else check_not_negative)("eps", eps, ValueError)
    if input._spec.shape == (0,):  # It stands for an empty batch of any shape.
        return input.clone()
    check_vectors(input, running_mean, running_var, weight, bias)
    x, count = input, input._spec.numel // (input._spec.shape[1] or 1)
    if not training:
        if running_mean is None or running_var is None:
            raise RuntimeError("running_mean and running_var are needed when not training")
        mean, variance = running_mean._upcast(), running_var._upcast()
    elif count == 1:
        raise ValueError(
            f"training needs more than one value in each channel, got shape {input._spec.shape}"
        )
    if not count:
        _check_something_to_scale(input._spec.shape[1], weight, bias)
        return _scaled_and_shifted(x.clone(), weight, bias).to(input.dtype)
    if training:
        mean, variance = batch_moments(x, (running_mean, running_var), momentum)
    return batch_norm_p(x, mean, variance, weight, bias, eps=float(eps), own=bool(training))


@operator(NN)
def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """`batch_norm`, with each image standardised by its own statistics."""
    check_vectors(input, running_mean, running_var, weight, bias)
    _check_something_to_scale(input.shape[:2].numel(), weight, bias)
    if not use_input_stats:
        return batch_norm(input, running_mean, running_var, weight, bias, eps=eps).contiguous()
    if input.shape[2:].numel() == 1:
        raise ValueError(
            f"each channel needs more than one position, got shape {input._spec.shape}"
        )
    x, eps = input, float(as_number("eps", eps))
    if not x.numel():
        return _scaled_and_shifted(x.clone(), weight, bias).to(input.dtype)
    if running_mean is not None or running_var is not None:
        values, dims, count = x.detach()._upcast(), range(2, x.ndim), x.shape[2:].numel()
        statistics = values.mean(dims).mean(0), values.var(dims, correction=0).mean(0)
        _track((running_mean, running_var), *statistics, momentum, count)
    return group_norm_p(x, weight, bias, groups=x.shape[1], eps=eps).contiguous()


@operator(FLOW, name="batch_norm")
def _batch_norm_in_full(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Tensor:
    """`functional.batch_norm` in another order. `cudnn_enabled` is a hint, and does nothing."""
    return batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)


@operator(FLOW, name="instance_norm")
def _instance_norm_in_full(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    use_input_stats: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Tensor:
    """`functional.instance_norm` in another order. `cudnn_enabled` is a hint, and does nothing."""
    statistics = running_mean, running_var
    return instance_norm(input, *statistics, weight, bias, use_input_stats, momentum, eps)
