"""The linear layer on int8 weights: its primitive and its array kernel."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from rillflow._backends.array.registry import Array, Namespace, array_kernel, wide
from rillflow._core import folds, sbp
from rillflow._core.annotations import Spec, Tensor
from rillflow._core.checks import check_dtype, check_min_rank, check_rank, check_shape
from rillflow._core.dispatch.entry import entry
from rillflow._core.dispatch.primitive import primitive
from rillflow._core.dtype import bfloat16, float16, float32, float64, int8
from rillflow._ops.linalg.matmul import linear_p
from rillflow.quantization._packing import (
    LONGEST_GROUP,
    PANEL,
    QUAD,
    SMALLEST_SCALE,
    TOP,
    Packed,
    dequantized,
    in_groups,
    rounded,
    scaled,
)

DTYPES = float32, float16, bfloat16, float64
"""What an input may be."""

Features: TypeAlias = tuple[int, int]
"""The numbers of outputs and inputs."""


def _signatures(x: Spec, *weights: Spec | None, features: Features) -> list[sbp.Signature]:
    """Rows are rounded one by one, so they can be split. Rounding is not linear."""
    rows = sbp.labels(x.ndim, without=[x.ndim - 1])
    return sbp.signatures([rows, (), (), (), ()], rows)


def _product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """In float32 or float64."""
    x = x._upcast()
    return linear_p(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype))


def _decomposed(
    x: Tensor, levels: Tensor, scales: Tensor, columns: Tensor, bias: Tensor | None, *,
    features: Features,
) -> Tensor:  # fmt: skip
    """Here too, derivatives pass through the rounding."""
    upcast = x._upcast()
    groups = in_groups(upcast * columns[1], levels.shape)
    steps, sizes = rounded(groups.detach())
    near = (steps * sizes + (groups - groups.detach())).flatten(-2)[..., : features[1]]
    product = _product(near, scaled(levels, scales, *features), bias)
    return (product + _product(upcast, columns[:1], None)).to(x.dtype)


def _input_grad(
    g: Tensor, levels: Tensor, scales: Tensor, columns: Tensor, features: Features
) -> Tensor:
    """As if the input had not been rounded."""
    weight = dequantized(Packed(levels, scales, columns), *features)
    return _product(g, weight.mT, None).to(g.dtype)


def _no_derivative(g: Tensor) -> Tensor:
    raise NotImplementedError("int8_linear: int8 weights have no derivative")


def _jvp(
    t: Sequence[Tensor | None], x: Tensor, levels: Tensor, scales: Tensor, columns: Tensor,
    features: Features,
) -> Tensor:  # fmt: skip
    if t[2] is not None or t[3] is not None:
        _no_derivative(x)
    along = x.new_zeros(x.shape) if t[0] is None else t[0]
    weight = dequantized(Packed(levels, scales, columns), *features)
    return _product(along, weight, t[4]).to(x.dtype)


@primitive(
    grad=(_input_grad, None, _no_derivative, _no_derivative, lambda g: g._upcast()),
    jvp=_jvp,
    sbp=_signatures,
    batch=folds.leading_in_first,
    decompose=_decomposed,
)
def int8_linear_p(
    x: Spec, levels: Spec, scales: Spec, columns: Spec, bias: Spec | None, *, features: Features
) -> Spec:
    """`x @ weight.T + bias`, after each row of `x` is rounded to int8 in the weight's groups.

    A row that is not finite gives NaN. The sums of groups are exact, and are added in float32.
    """
    outputs, inputs = features
    check_min_rank("input", x, 1)
    check_dtype("input", x, *DTYPES)
    if x.shape[-1] != inputs:
        raise RuntimeError(f"input must end in the weight's {inputs} features, got shape {x.shape}")
    check_dtype("the weight's levels", levels, int8)
    check_rank("the weight's levels", levels, 5)
    panels, (groups, quads) = -(-outputs // PANEL), levels.shape[1:3]
    check_shape("the weight's levels", levels, (panels, groups, quads, PANEL, QUAD))
    length = quads * QUAD
    if not (0 < length <= LONGEST_GROUP and groups == max(-(-inputs // length), 1)):
        raise RuntimeError(f"the weight's {groups} groups of {length} do not fit {inputs} features")
    check_dtype("the weight's scales", scales, float32)
    check_shape("the weight's scales", scales, (panels, groups, PANEL))
    check_dtype("the weight's columns", columns, float32)
    check_shape("the weight's columns", columns, (2, inputs))
    if bias is not None:
        check_dtype("bias", bias, float32)
        check_shape("bias", bias, (outputs,))
    return x.new((*x.shape[:-1], outputs))


@array_kernel(int8_linear_p)
def _on_arrays(
    xp: Namespace,
    out: Spec,
    x: Array,
    levels: Array,
    scales: Array,
    columns: Array,
    bias: Array | None,
    *,
    features: Features,
) -> Array:
    (outputs, inputs), rows = features, math.prod(x.shape[:-1])
    panels, groups, quads, *_ = levels.shape
    depth = groups * quads * QUAD
    x = wide(x).reshape(rows, inputs)
    padded = xp.zeros((rows, depth), x.dtype)
    padded[:, :inputs] = x * columns[1]
    grouped = padded.reshape(rows, groups, quads * QUAD)
    largest = xp.max(xp.abs(grouped), axis=-1, keepdims=True)
    sizes = xp.maximum(largest * (1 / TOP), SMALLEST_SCALE)
    near = xp.rint(grouped * (1 / sizes)) * sizes
    weight = (levels.astype(np.float32) * scales[:, :, None, :, None]).transpose(0, 3, 1, 2, 4)
    weight = weight.reshape(panels * PANEL, depth)[:outputs]
    product = xp.matmul(near.reshape(rows, depth), weight.T) + xp.matmul(x, columns[:1].T)
    return (product if bias is None else product + bias).reshape(out.shape)


def int8_linear(
    input: Tensor, levels: Tensor, scales: Tensor, columns: Tensor, bias: Tensor | None,
    outputs: int, inputs: int,
) -> Tensor:  # fmt: skip
    if not isinstance(input, Tensor):
        raise TypeError(f"input must be a tensor, not {type(input).__name__}")
    bias = None if bias is None else bias.to(float32)
    return int8_linear_p(input, levels, scales, columns, bias, features=(outputs, inputs))


int8_linear = entry("int8_linear", int8_linear)
