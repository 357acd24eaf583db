"""Normalisations that treat each sample apart: layer, RMS and group norm.

No statistics are saved. The gradient has to sum over `x` anyway, and finds them in the same pass.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rillflow._core import folds, sbp
from rillflow._core.annotations import DType, Ints, Shape, Spec, Tensor
from rillflow._core.checks import (
    FLOATING,
    INEXACT,
    as_int,
    as_ints,
    as_number,
    check_kind,
    check_min_rank,
    check_positive,
    check_same_dtype,
    check_shape,
)
from rillflow._core.dispatch import autocast
from rillflow._core.dispatch.operator import FLOW, NN, operator
from rillflow._core.dispatch.primitive import primitive
from rillflow._core.dtype import computing_dtype
from rillflow._ops.nn.retyping import Retyped
from rillflow._ops.nn.sliding import image_spec
from rillflow._ops.shape.views import detached_view


def _standardized(rows: Tensor, eps: float, centred: bool) -> tuple[Tensor, Tensor]:
    """Rows scaled to a mean square of one, and the factor that each was scaled by."""
    if centred:
        rows = rows - rows.mean(-1, keepdim=True)
    factor = ((rows * rows).mean(-1, keepdim=True) + eps).rsqrt()
    return rows * factor, factor


def _unstandardized_grad(g: Tensor, standard: Tensor, factor: Tensor, centred: bool) -> Tensor:
    along = standard * (g * standard).mean(-1, keepdim=True)
    return factor * (g - along - g.mean(-1, keepdim=True) if centred else g - along)


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None = None) -> Tensor:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _row_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, *, eps: float, centred: bool
) -> Tensor:
    return _affine(_standardized(x._upcast(), eps, centred)[0], weight, bias).to(x.dtype)


def _row_norm_grads(
    g: Tensor, x: Tensor, weight: Tensor | None, *, eps: float, centred: bool
) -> tuple[Tensor, ...]:
    g, (standard, factor) = g._upcast(), _standardized(x._upcast(), eps, centred)
    x_grad = _unstandardized_grad(_affine(g, weight), standard, factor, centred)
    return x_grad.to(x.dtype), (g * standard).sum_to_size(x.shape[-1]), g.sum_to_size(x.shape[-1])


def _row_labels(x: Spec) -> sbp.Labels:
    return sbp.labels(x.ndim, [x.ndim - 1])


@primitive(
    decompose=_row_norm_grads,
    sbp=lambda g, x, weight, eps, centred: sbp.signatures(
        [rows := _row_labels(x), rows, ()], rows, (), (), linear=[(0,)]
    ),
)
def row_norm_backward_p(
    g: Spec, x: Spec, weight: Spec | None, *, eps: float, centred: bool
) -> tuple[Spec, ...]:
    """The gradients for `x`, and for the weight and the bias in at least single precision."""
    return x.new(), *[x.new(x.shape[-1:], computing_dtype(x.dtype))] * 2


@primitive(
    grad=lambda g, x, weight, eps, centred: row_norm_backward_p(
        g, x, weight, eps=eps, centred=centred
    ),
    decompose=_row_norm,
    sbp=lambda x, weight, bias, eps, centred: sbp.signatures(
        [rows := _row_labels(x), (), ()], rows
    ),
    batch=folds.leading_in_first,
)
def row_norm_p(
    x: Spec, weight: Spec | None, bias: Spec | None, *, eps: float, centred: bool
) -> Spec:
    """Over the last dimension: layer norm if `centred`, and else RMS norm."""
    return x.new()


def _group_rows(x: Tensor, groups: int) -> Tensor:
    return x._upcast().reshape(x.shape[0], groups, math.prod(x.shape[1:]) // groups)


def _per_channel(values: Tensor | None, x: Tensor) -> Tensor | None:
    return None if values is None else values.view(x.shape[1], *[1] * (x.ndim - 2))


def _group_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, *, groups: int, eps: float
) -> Tensor:
    standard = _standardized(_group_rows(x, groups), eps, centred=True)[0]
    result = _affine(standard.reshape(x.shape), _per_channel(weight, x), _per_channel(bias, x))
    return result.to(x.dtype)


def _group_norm_grads(
    g: Tensor, x: Tensor, weight: Tensor | None, *, groups: int, eps: float
) -> tuple[Tensor, ...]:
    g, (standard, factor) = g._upcast(), _standardized(_group_rows(x, groups), eps, centred=True)
    weighted = _group_rows(_affine(g, _per_channel(weight, x)), groups)
    x_grad = _unstandardized_grad(weighted, standard, factor, centred=True)
    dims = (0, *range(2, x.ndim))
    return (
        x_grad.reshape(x.shape).to(x.dtype),
        (g * standard.reshape(x.shape)).sum(dims),
        g.sum(dims),
    )


_BATCH = ("batch",)


@primitive(
    decompose=_group_norm_grads,
    sbp=lambda g, x, weight, groups, eps: sbp.signatures(
        [_BATCH, _BATCH, ()], _BATCH, (), (), linear=[(0,)]
    ),
)
def group_norm_backward_p(
    g: Spec, x: Spec, weight: Spec | None, *, groups: int, eps: float
) -> tuple[Spec, ...]:
    """The gradients for `x`, and for the weight and the bias in at least single precision."""
    return image_spec(x.shape, x), *[x.new(x.shape[1:2], computing_dtype(x.dtype))] * 2


@primitive(
    grad=lambda g, x, weight, groups, eps: group_norm_backward_p(
        g, x, weight, groups=groups, eps=eps
    ),
    decompose=_group_norm,
    sbp=lambda x, weight, bias, groups, eps: sbp.signatures([_BATCH, (), ()], _BATCH),
)
def group_norm_p(
    x: Spec, weight: Spec | None, bias: Spec | None, *, groups: int, eps: float
) -> Spec:
    return image_spec(x.shape, x)


row_norm_as, group_norm_as = (Retyped(x, x.grad) for x in (row_norm_p, group_norm_p))


def checked_affine(input: Tensor, shape: Shape, **affine: Tensor | None) -> list[Tensor | None]:
    """The weight and the bias as vectors. With an input in half precision, they may be float32."""
    check_kind("input", input.dtype, FLOATING)
    given = {name: x for name, x in affine.items() if x is not None}
    for name, x in given.items():
        check_shape(name, x, shape)
        if x.dtype not in (input.dtype, computing_dtype(input.dtype)):
            raise RuntimeError(f"{name} must have the input's dtype, {input.dtype}, got {x.dtype}")
    if len(given) > 1:
        check_same_dtype(**given)
    return [None if x is None else x.flatten() for x in affine.values()]


def _checked_row_shape(input: Tensor, normalized_shape: Ints) -> Shape:
    shape = as_ints("normalized_shape", normalized_shape)
    if not shape or input._spec.shape[-len(shape) :] != shape:
        raise RuntimeError(
            f"normalized_shape must be the last one or more sizes of the input's shape,"
            f" {input._spec.shape}, got {shape}"
        )
    return shape


def _over_rows(
    input: Tensor, rank: int, affine: Sequence[Tensor | None], eps: Any, centred: bool, dtype: DType
) -> Tensor:
    rows = input.flatten(-rank)
    eps = float(as_number("eps", eps))
    if rows.dtype.is_complex or not rows.numel():  # The kernels are for real rows that have a mean.
        result = _row_norm(rows, *affine, eps=eps, centred=centred)
    else:
        result = row_norm_as(rows, *affine, dtype=dtype, eps=eps, centred=centred)
    return result if rank == 1 else detached_view(result.view(input.shape))


@operator(FLOW | NN)
@autocast.widens
def layer_norm(
    input: Tensor,
    normalized_shape: Ints,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor:
    """Standardise over the last dimensions, then scale and shift each element.

    `normalized_shape` is the shape of those dimensions, and of `weight` and `bias`.
    `cudnn_enable` is a speed hint that does nothing.

    >>> F.layer_norm(flow.tensor([[0.0, 2.0], [10.0, 50.0]]), [2], eps=0)
    tensor([[-1.,  1.],
            [-1.,  1.]])
    """
    input, dtype = autocast.unwrapped(input)
    shape = _checked_row_shape(input, normalized_shape)
    affine = checked_affine(input, shape, weight=weight, bias=bias)
    return _over_rows(input, len(shape), affine, eps, True, dtype)


@operator(FLOW | NN)
@autocast.widens
def rms_norm(
    input: Tensor, normalized_shape: Ints, weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    """Divide by the root mean square over the last dimensions, then scale each element.

    `eps` defaults to the machine epsilon of float32, or of float64 for double precision.

    >>> F.rms_norm(flow.tensor([1.0, 7.0]), [2])
    tensor([0.2000, 1.4000])
    """
    input, goal = autocast.unwrapped(input)
    shape = _checked_row_shape(input, normalized_shape)
    check_kind("input", input.dtype, INEXACT)
    dtype = computing_dtype(input.dtype)
    if weight is not None:
        check_shape("weight", weight, shape)
        weight = (weight if weight.dtype is input.dtype else weight.to(dtype)).flatten()
    epsilon = np.finfo(dtype._numpy).eps if eps is None else eps
    return _over_rows(input, len(shape), (weight, None), epsilon, False, goal)


@operator(FLOW | NN)
@autocast.widens
def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Tensor:
    """Standardise each sample's groups of channels, then scale and shift each channel.

    Channels are dimension 1. `cudnn_enabled` is a speed hint that does nothing.

    >>> F.group_norm(flow.tensor([[0.0, 2.0, 10.0, 50.0]]), 2, eps=0)
    tensor([[-1.,  1., -1.,  1.]])
    """
    input, dtype = autocast.unwrapped(input)
    check_min_rank("input", input, 2)
    groups, shape = as_int("num_groups", num_groups), input._spec.shape
    check_positive("num_groups", groups)
    if shape[1] % groups:
        raise RuntimeError(f"num_groups must divide the input's {shape[1]} channels, got {groups}")
    if input.numel() == groups:
        raise ValueError(f"each group needs more than one value, got {groups} groups of {shape}")
    affine = checked_affine(input, shape[1:2], weight=weight, bias=bias)
    eps = float(as_number("eps", eps))
    if not input.numel():
        return _affine(input.clone(), *(_per_channel(x, input) for x in affine)).to(input.dtype)
    return group_norm_as(input, *affine, dtype=dtype, groups=groups, eps=eps)
