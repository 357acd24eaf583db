"""Normalisations that also give their statistics: the mean, and one over the deviation.

As in PyTorch, only those of group norm have gradients.
"""

from __future__ import annotations

import math

from rillflow._core.annotations import Ints, Tensor
from rillflow._core.checks import as_int, as_ints, check_not_negative, check_positive
from rillflow._core.dispatch.operator import FLOW, operator
from rillflow._ops.nn.normalization import batch_moments, batch_norm, batch_norm_p, check_vectors
from rillflow._ops.nn.row_norms import checked_affine, group_norm, group_norm_p, layer_norm
from rillflow._ops.pointwise.definition import as_real
from rillflow._ops.shape.views import detached_view


def _statistics(
    mean: Tensor, variance: Tensor, eps: float, input: Tensor, *vectors: Tensor | None
) -> tuple[Tensor, Tensor]:
    """They have the dtype of the weights, which may be wider than the input's."""
    dtype = next((x.dtype for x in vectors if x is not None), input.dtype)
    return mean.to(dtype), (variance + eps).rsqrt().to(dtype)


def _row_moments(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Over the last dimension. The mean is 0 for an empty row, and NaN for one with an infinity."""
    rows = rows._upcast()
    mean = rows.sum(-1) / max(rows.shape[-1], 1)
    mean = mean.where(mean.isfinite(), math.nan)
    return mean, (rows - mean.unsqueeze(-1)).square().mean(-1)


@operator(FLOW)
def native_layer_norm(
    input: Tensor, normalized_shape: Ints, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """`layer_norm`, with each row's mean and inverse deviation, shaped to broadcast.

    >>> flow.native_layer_norm(flow.tensor([0.0, 4.0]), [2], None, None, 0.0)
    (tensor([-1.,  1.]), tensor([2.]), tensor([0.5000]))
    """
    result = layer_norm(input, normalized_shape, weight, bias, eps := as_real("eps", eps))
    rank = len(as_ints("normalized_shape", normalized_shape))
    rows = input.reshape(*input.shape[:-rank], *[1] * rank, math.prod(input.shape[-rank:]))
    return result, *_statistics(*_row_moments(rows.detach().contiguous()), eps, input, weight, bias)


@operator(FLOW)
def native_group_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    N: int,
    C: int,
    HxW: int,
    group: int,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """`group_norm` of `N` samples with `C` channels of `HxW` positions, in `group` groups.

    The mean and the inverse deviation follow, with the shape (N, group).
    """
    shape, groups = as_ints("N, C and HxW", (N, C, HxW)), as_int("group", group)
    check_not_negative("N, C and HxW", shape)
    check_positive("group", groups)
    if math.prod(shape) != input.numel() or shape[1] % groups:
        raise RuntimeError(
            f"N, C and HxW must hold the input's {input.numel()} elements, and group must divide C;"
            f" got {shape} and {groups}"
        )
    x, eps = input.reshape(shape), float(as_real("eps", eps))
    if x.numel():  # Unlike `group_norm`, this takes groups of one value.
        affine = checked_affine(x, shape[1:2], weight=weight, bias=bias)
        result = group_norm_p(x, *affine, groups=groups, eps=eps)
    else:
        result = group_norm(x, groups, weight, bias, eps)
    moments = _row_moments(x.reshape(shape[0], groups, shape[1] // groups * shape[2]))
    statistics = _statistics(*moments, eps, input, weight, bias)
    return detached_view(result.reshape(input.shape)), *statistics


@operator(FLOW)
def native_batch_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """`batch_norm`, with the batch's mean and inverse deviation, or empty ones if not training."""
    running, eps = (running_mean, running_var), float(as_real("eps", eps))
    check_vectors(input, *running, weight, bias)
    if training:
        check_positive("the input's size", input.numel())
        mean, variance = batch_moments(input, running, momentum)
        result = batch_norm_p(input, mean, variance, weight, bias, eps=eps, own=True)
    else:
        affine = (weight, bias) if input.shape[1] else (None, None)
        result = batch_norm(input, *running, *affine, eps=eps)
        mean, variance = input.new_zeros(0), input.new_zeros(0)
    return result, *_statistics(mean, variance, eps, input, weight, bias, *running)
