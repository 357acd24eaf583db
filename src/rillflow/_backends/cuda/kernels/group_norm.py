"""Group norm, in three steps that suit any layout.

The first reduces each sample's channels. The second, which is small, combines those of a group into
coefficients for each channel. The third applies them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from rillflow._backends.cuda.buffers import Buffer
from rillflow._backends.cuda.commands import CommandList
from rillflow._backends.cuda.kernels.batch_norm import batch_moments, per_channel
from rillflow._backends.cuda.kernels.elementwise import results_for
from rillflow._backends.cuda.kernels.row_norms import scaled, slices, sum_pair
from rillflow._backends.cuda.mapping import map_elements
from rillflow._backends.cuda.registry import builder
from rillflow._backends.cuda.row_math import centred_moments, pivot, rsqrt, share_of_row
from rillflow._backends.cuda.row_tiling import Rows
from rillflow._backends.cuda.rows import SUM, Array, Row
from rillflow._codegen.language import Value
from rillflow._core.dtype import computing_dtype
from rillflow._core.spec import Spec
from rillflow._ops.nn.row_norms import group_norm_as, group_norm_backward_p, group_norm_p


def _tables(commands: CommandList, x: Buffer, count: int) -> list[Buffer]:
    """Each has a number for every sample and channel."""
    return slices(commands.empty((count, *x.shape[:2]), computing_dtype(x.dtype)))


def _groups(commands: CommandList, groups: int, tables: Sequence[Buffer | None]) -> Rows:
    def grouped(x: Buffer) -> Buffer:
        size, step = x.shape[-1] // groups, x.strides[-1]
        return x.view((*x.shape[:-1], groups, size), (*x.strides[:-1], size * step, step))

    return Rows(commands, [2], [x and grouped(x) for x in tables], most_elements=8)


def _mean_and_factor(row: Row, means: Array, variances: Array, eps: Value) -> tuple[Value, Value]:
    centre, share = pivot(row, means), share_of_row(row, means.register)
    sums = row.reduce(SUM, lambda x, v: (d := x - centre, d * d, v), means, variances)
    shift, variance = centred_moments(sums[0], sums[1], share)
    return centre + shift, rsqrt(variance + sums[2] * share + eps.to(means.register))


def _group_coefficients(
    row: Row, means: Array, variances: Array, weight: Any, centres: Array, scales: Array, eps: Value
) -> None:
    mean, factor = _mean_and_factor(row, means, variances, eps)
    row.fill(centres, lambda: mean)
    row.fill(scales, lambda weight: scaled(factor, weight), weight)


def _normalized(x: Value, centre: Value, scale: Value, bias: Any) -> Value:
    return (x - centre) * scale if bias is None else (x - centre) * scale + bias


@builder(group_norm_p, group_norm_as.primitive)
def _build(
    commands: CommandList,
    out: Spec,
    x: Buffer,
    weight: Any,
    bias: Any,
    *,
    groups: int,
    eps: float,
    **_: Any,
) -> Buffer:
    means, variances, centres, scales = _tables(commands, x, 4)
    channels = Rows(commands, range(2, x.ndim), [x, *per_channel(x, means, variances)])
    channels.reduce(batch_moments, parts=2)
    tables = means, variances, weight, centres, scales
    _groups(commands, groups, tables).launch(_group_coefficients, eps)
    results = results_for(commands, [out], [x])
    map_elements(commands, _normalized, results, x, *per_channel(x, centres, scales, bias))
    return results[0]


def _channel_grad_sums(row: Row, x: Array, g: Array, *results: Array) -> None:
    """The mean and the variance of `x`, and the sums of `g` and of `g * (x - mean)`."""
    centre = pivot(row, x)
    sums = row.reduce(SUM, lambda x, g: (d := x - centre, d * d, g, g * d), x, g)
    shift, variance = centred_moments(sums[0], sums[1], share_of_row(row, x.register))
    values = centre + shift, variance, sums[2], sums[3] - shift * sums[2]
    row.store(*zip(results, values, strict=True))


def _group_grad_coefficients(
    row: Row, means: Array, variances: Array, totals: Array, products: Array, *rest: Any
) -> None:
    weight, weight_terms, centres, scales, slopes, levels, eps, count = rest
    mean, factor = _mean_and_factor(row, means, variances, eps)

    def weight_term(own_mean: Value, total: Value, product: Value) -> Value:
        return (product + (own_mean - mean) * total) * factor

    def terms(weight: Any, *sums: Value) -> tuple[Value, Value]:
        return scaled(weight_term(*sums), weight), scaled(sums[1], weight)

    along, level = row.reduce(SUM, terms, weight, means, totals, products)
    share = factor / count.to(means.register)
    row.fill(weight_terms, weight_term, means, totals, products)
    row.fill(centres, lambda: mean)
    row.fill(scales, lambda weight: scaled(factor, weight), weight)
    row.fill(slopes, lambda: along * share * factor)
    row.fill(levels, lambda: level * share)


def _input_grad(g: Value, x: Value, centre: Value, scale: Value, slope: Value, level: Value) -> Any:
    return g * scale - level - (x - centre) * slope


@builder(group_norm_backward_p)
def _build_backward(
    commands: CommandList,
    out: Sequence[Spec],
    g: Buffer,
    x: Buffer,
    weight: Buffer | None,
    *,
    groups: int,
    eps: float,
) -> Sequence[Buffer]:
    tables = _tables(commands, x, 9)
    sums, weight_terms, coefficients = tables[:4], tables[4], tables[5:]
    channels = Rows(commands, range(2, x.ndim), [x, g, *per_channel(x, *sums)], most_elements=16)
    channels.reduce(_channel_grad_sums, parts=4)
    rows = _groups(commands, groups, [*sums, weight, weight_terms, *coefficients])
    rows.launch(_group_grad_coefficients, eps, math.prod(x.shape[1:]) // groups)
    grads = [commands.empty(spec.shape, spec.dtype) for spec in out[1:]]
    Rows(commands, [0], [weight_terms, sums[2], *grads]).reduce(sum_pair, parts=2)
    results = results_for(commands, out[:1], [x, g])
    map_elements(commands, _input_grad, results, g, x, *per_channel(x, *coefficients))
    return *results, *grads
