"""Batch norm: in each direction, a reduction over each channel and then a pointwise formula."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from rillflow._backends.array import normalization as formulas
from rillflow._backends.cuda.buffers import Buffer, Number
from rillflow._backends.cuda.commands import CommandList
from rillflow._backends.cuda.kernels.elementwise import results_for
from rillflow._backends.cuda.mapping import map_elements
from rillflow._backends.cuda.registry import builder
from rillflow._backends.cuda.row_math import moments, pivot, rsqrt
from rillflow._backends.cuda.row_tiling import Rows
from rillflow._backends.cuda.rows import SUM, Array, Row
from rillflow._codegen import vector_math
from rillflow._codegen.language import F64, Value
from rillflow._core.spec import Spec
from rillflow._ops.nn.normalization import (
    affine_grads_p,
    all_but_channels,
    batch_affine_grads_p,
    batch_moments_p,
    batch_norm_input_grad_p,
    batch_norm_p,
    channel_sums_p,
    moments_p,
)


def per_channel(x: Buffer, *vectors: Buffer | None) -> list[Any]:
    """Views that broadcast against `x`."""
    rest = x.ndim - 2
    return [v and v.view((*v.shape, *[1] * rest), (*v.strides, *[0] * rest)) for v in vectors]


def _channels(commands: CommandList, batches: Sequence[Buffer], vectors: Sequence[Any]) -> Rows:
    x = batches[0]
    return Rows(commands, all_but_channels(x.ndim), [*batches, *per_channel(x, *vectors)])


def _vectors(commands: CommandList, specs: Sequence[Spec]) -> list[Buffer]:
    return [commands.empty(spec.shape, spec.dtype) for spec in specs]


def batch_moments(row: Row, x: Array, mean: Array, variance: Array, *running: Any) -> Any:
    """`running` is nothing, or the new mean and variance, the old ones, and the momentum."""
    old = [*map(row.load, running[2:4])]
    own = moments(row, x)
    results = [(mean, own[0]), (variance, own[1])]
    if running:
        momentum, kept = (share.to(x.register) for share in (running[4], 1.0 - running[4]))
        correction = row.length.to(x.register) / (row.length - 1).to(x.register)
        results.append((running[0], kept * old[0] + momentum * own[0]))
        results.append((running[1], kept * old[1] + momentum * (own[1] * correction)))
    row.store(*results)
    return own


@builder(batch_moments_p)
def _build_batch_moments(
    commands: CommandList,
    out: Sequence[Spec],
    x: Buffer,
    running_mean: Buffer | None,
    running_var: Buffer | None,
    momentum: Number | None,
    into: Sequence[Buffer] = (),
) -> Sequence[Buffer]:
    results = into or _vectors(commands, out)
    if momentum is None:
        _channels(commands, [x], results).reduce(batch_moments, parts=2)
    else:
        rows = _channels(commands, [x], [*results, running_mean, running_var])
        rows.reduce(batch_moments, momentum, parts=2)
    return results


def _batch_affine_grads(
    row: Row,
    x: Array,
    g: Array,
    mean: Array,
    variance: Array,
    weight_grad: Array,
    bias_grad: Array,
    eps: Value,
) -> None:
    centre, factor = row.load(mean), rsqrt(row.load(variance) + eps.to(x.register))
    products, total = row.reduce(SUM, lambda x, g: (g * (x - centre), g), x, g)
    row.store((weight_grad, products * factor), (bias_grad, total))


@builder(batch_affine_grads_p)
def _build_batch_affine_grads(
    commands: CommandList, out: Sequence[Spec], g: Buffer, x: Buffer, *moments: Buffer, eps: float
) -> Sequence[Buffer]:
    results = _vectors(commands, out)
    _channels(commands, [x, g], [*moments, *results]).reduce(_batch_affine_grads, eps, parts=2)
    return results


# The pointwise parts. A graph may fuse these formulas with their neighbours.


def normalized(
    m: Any, x: Value, mean: Value, variance: Value, weight: Any, bias: Any, eps: Value
) -> Value:
    """`batch_norm_p`, on vectors that broadcast. The weight and the bias may be None."""
    factor = rsqrt(variance + eps.to(x.type * 1))
    scaled = (x - mean) * (factor if weight is None else factor * weight)
    return scaled if bias is None else scaled + bias


def input_grad(
    m: Any,
    g: Value,
    x: Value,
    mean: Value,
    variance: Value,
    weight: Any,
    weight_grad: Value,
    bias_grad: Value,
    eps: Value,
    share: Value,
) -> Value:
    """`batch_norm_input_grad_p` likewise. `share` is one over its `count`."""
    factor, share = rsqrt(variance + eps.to(x.type * 1)), share.to(x.type * 1)
    line = weight_grad * factor * share, bias_grad * share
    return formulas.backward(m, g, x, mean, factor if weight is None else factor * weight, *line)


_NORMALIZED, _INPUT_GRAD = (functools.partial(f, vector_math) for f in (normalized, input_grad))


@builder(batch_norm_p)
def _build_batch_norm(
    commands: CommandList, out: Spec, x: Buffer, *vectors: Any, eps: float, own: bool
) -> Buffer:
    results = results_for(commands, [out], [x])
    map_elements(commands, _NORMALIZED, results, x, *per_channel(x, *vectors), eps)
    return results[0]


@builder(batch_norm_input_grad_p)
def _build_input_grad(
    commands: CommandList, out: Spec, g: Buffer, x: Buffer, *vectors: Any, eps: float, count: int
) -> Buffer:
    results = results_for(commands, [out], [x, g])
    map_elements(commands, _INPUT_GRAD, results, g, x, *per_channel(x, *vectors), eps, 1 / count)
    return results[0]


# The steps that global and batched tensors take.


def _channel_sums(row: Row, a: Array, b: Array, totals: Array, products: Array) -> None:
    """The elements are summed around pivots, which float64 then adds back."""
    centres = pivot(row, a), pivot(row, b)

    def terms(a: Value, b: Value) -> tuple[Value, ...]:
        a, b = a - centres[0], b - centres[1]
        return a, b, a * b

    p, q, of_a, of_b, of_both = (x.to(F64) for x in (*centres, *row.reduce(SUM, terms, a, b)))
    total = of_a + row.length.to(F64) * p
    row.store((totals, total), (products, of_both + p * of_b + q * total))


def _halves(sums: Buffer) -> list[Buffer]:
    return [sums.view(sums.shape[1:], sums.strides[1:], i * sums.strides[0]) for i in range(2)]


@builder(channel_sums_p)
def _build_channel_sums(commands: CommandList, out: Spec, a: Buffer, b: Buffer) -> Buffer:
    sums = commands.empty(out.shape, out.dtype)
    _channels(commands, [a, b], _halves(sums)).reduce(_channel_sums, parts=3)
    return sums


def _moments(total: Value, squares: Value, count: Value) -> Any:
    return formulas.moments(vector_math, total, squares, count)


@builder(moments_p)
def _build_moments(commands: CommandList, out: Sequence[Spec], sums: Buffer, *, count: int) -> Any:
    map_elements(
        commands, _moments, results := _vectors(commands, out), *_halves(sums), float(count)
    )
    return results


def _affine_grads(total: Value, products: Value, mean: Value, variance: Value, eps: Value) -> Any:
    return (products - mean.to(F64) * total) * rsqrt(variance.to(F64) + eps), total


@builder(affine_grads_p)
def _build_affine_grads(
    commands: CommandList, out: Sequence[Spec], sums: Buffer, *moments: Buffer, eps: float
) -> Any:
    results = _vectors(commands, out)
    map_elements(commands, _affine_grads, results, *_halves(sums), *moments, eps)
    return results
