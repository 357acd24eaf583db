"""Activations, norms and image operators, with OneFlow's names and order of arguments."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from rillflow import _operators as flow
from rillflow._C._registry import low_level
from rillflow._core.annotations import Ints, Tensor
from rillflow._core.checks import canonical_dim, check_choice
from rillflow._ops.random.generator import Generator
from rillflow.nn import functional as F


def _stored(x: Tensor, result: Tensor, inplace: bool) -> Tensor:
    return x.copy_(result) if inplace else result


@low_level
def fast_gelu(x: Tensor) -> Tensor:
    """`gelu`, approximated with `tanh`."""
    return F.gelu(x, "tanh")


_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "sigmoid": F.sigmoid,
    "relu": F.relu,
    "gelu": F.gelu,
    "fast_gelu": fast_gelu,
    "silu": F.silu,
}


def activated(x: Tensor, activation: str) -> Tensor:
    check_choice("activation", activation, _ACTIVATIONS)
    return _ACTIVATIONS[activation](x)


@low_level
def leaky_relu(x: Tensor, alpha: float, inplace: bool = False) -> Tensor:
    """`F.leaky_relu`."""
    return F.leaky_relu(x, alpha, inplace)


@low_level
def softshrink(x: Tensor, *, alpha: float = 0.5, inplace: bool = False) -> Tensor:
    """`F.softshrink`."""
    return _stored(x, F.softshrink(x.clone() if inplace else x, alpha), inplace)


@low_level
def hardshrink(x: Tensor, *, lambd: float = 0.5, inplace: bool = False) -> Tensor:
    """`F.hardshrink`."""
    return _stored(x, F.hardshrink(x.clone() if inplace else x, lambd), inplace)


@low_level
def dropout(
    input: Tensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    generator: Generator | None = None,
    *,
    addend: Tensor | None = None,
) -> Tensor:
    """`F.dropout`, plus `addend`."""
    dropped = F.dropout(input, p, training, inplace, generator=generator)
    return dropped if addend is None else _stored(input, dropped + addend, inplace)


@low_level
def embedding(
    weight: Tensor,
    indices: Tensor,
    padding_idx: int | None = None,
    scale_grad_by_freq: bool = False,
) -> Tensor:
    """`F.embedding`, with the table first."""
    return F.embedding(indices, weight, padding_idx, scale_grad_by_freq=scale_grad_by_freq)


@low_level
def layer_norm(x: Tensor, begin_norm_axis: int, begin_params_axis: int, epsilon: float) -> Tensor:
    """Standardise over the dimensions from `begin_norm_axis` on. There are no parameters."""
    canonical_dim(begin_params_axis, x.ndim, "begin_params_axis")
    shape = x.shape[canonical_dim(begin_norm_axis, x.ndim, "begin_norm_axis") :]
    return F.layer_norm(x, shape, eps=epsilon)


@low_level
def layer_norm_affine(
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    begin_norm_axis: int,
    begin_params_axis: int,
    epsilon: float,
) -> Tensor:
    """`layer_norm`, scaled and shifted over the dimensions from `begin_params_axis` on."""
    shape = x.shape[canonical_dim(begin_norm_axis, x.ndim, "begin_norm_axis") :]
    affine = x.shape[canonical_dim(begin_params_axis, x.ndim, "begin_params_axis") :]
    if affine == shape:
        return F.layer_norm(x, shape, gamma, beta, epsilon)
    return F.layer_norm(x, shape, eps=epsilon) * gamma.view(affine) + beta.view(affine)


@low_level
def rms_norm(
    x: Tensor, weight: Tensor | None = None, normalized_shape: Ints = (), epsilon: float = 1e-6
) -> Tensor:
    """`F.rms_norm`, with the weight first."""
    return F.rms_norm(x, normalized_shape, weight, epsilon)


@low_level
def rms_layer_norm(hidden_states: Tensor, weight: Tensor, variance_epsilon: float) -> Tensor:
    """`rms_norm` over the last dimension."""
    return F.rms_norm(hidden_states, hidden_states.shape[-1:], weight, variance_epsilon)


def _with_skip(x: Tensor, bias: Tensor | None, skip: Tensor | None, alpha: float) -> Tensor:
    x = x if bias is None else x + bias
    return x if skip is None else x.add(skip, alpha=alpha)


@low_level
def skip_layer_norm(
    x: Tensor,
    *,
    gamma: Tensor | None = None,
    beta: Tensor | None = None,
    bias: Tensor | None = None,
    skip: Tensor | None = None,
    epsilon: float = 1e-5,
    alpha: float = 10.0,
) -> Tensor:
    """`F.layer_norm` of `x + bias + alpha * skip`, over the last dimension."""
    return F.layer_norm(_with_skip(x, bias, skip, alpha), x.shape[-1:], gamma, beta, epsilon)


@low_level
def skip_rms_norm(
    x: Tensor,
    *,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    skip: Tensor | None = None,
    epsilon: float = 1e-5,
    alpha: float = 10.0,
) -> Tensor:
    """`F.rms_norm` of `x + bias + alpha * skip`, over the last dimension."""
    return F.rms_norm(_with_skip(x, bias, skip, alpha), x.shape[-1:], weight, epsilon)


@low_level
def normalization(
    x: Tensor,
    moving_mean: Tensor | None = None,
    moving_variance: Tensor | None = None,
    gamma: Tensor | None = None,
    beta: Tensor | None = None,
    axis: int = 1,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    is_training: bool = False,
) -> Tensor:
    """`F.batch_norm` for channels at `axis`."""
    statistics = moving_mean, moving_variance
    y = F.batch_norm(x.movedim(axis, 1), *statistics, gamma, beta, is_training, momentum, epsilon)
    return y.movedim(1, axis)


@low_level
def normalization_add_relu(
    x: Tensor, addend: Tensor | None = None, *args: Any, **kwargs: Any
) -> Tensor:
    """`relu(normalization(x, ...) + addend)`."""
    y = normalization(x, *args, **kwargs)
    return flow.relu(y if addend is None else y + addend)
