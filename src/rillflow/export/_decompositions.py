"""Tensor code for primitives that have no `decompose`, and that a format has no operator for.

A function may leave out the last results of its primitive, if only a backward pass needs them.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from rillflow._core.annotations import Shape, Tensor
from rillflow._ops.creation.factories import arange
from rillflow._ops.nn import attention
from rillflow._ops.nn.normalization import all_but_channels, per_channel
from rillflow._ops.nn.sliding import Sliding
from rillflow._ops.shape.padding import constant_pad_nd
from rillflow._ops.shape.shaping import cat, stack


def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Any,
    seeds: Any,
    *,
    causal: bool,
    scale: float,
    p: float,
    fused: bool,
) -> tuple[Tensor]:
    """Its second result serves the backward pass only."""
    q, k, v = (x._upcast() for x in (q, k, v))
    return (attention._dropper(seeds, k, p)(attention._weights(q, k, mask, causal, scale)) @ v,)


def _batch_norm(
    x: Tensor, mean: Tensor, variance: Tensor, weight: Any, bias: Any, *, eps: float, own: bool
) -> Tensor:
    scale = (variance + eps).rsqrt()
    y = (x._upcast() - per_channel(mean, x)) * per_channel(
        scale if weight is None else scale * weight, x
    )
    return y if bias is None else y + per_channel(bias, x)


def _distances(a: Tensor, b: Tensor, *, p: float) -> Tensor:
    return (a.unsqueeze(2) - b.unsqueeze(1)).norm(p, -1)


def _searchsorted(sequence: Tensor, values: Tensor, *, right: bool) -> Tensor:
    sequence = sequence.unsqueeze(-2) if sequence.ndim > 1 else sequence
    values = values.unsqueeze(-1)
    stops = sequence > values if right else sequence >= values
    return (~(stops | sequence.isnan())).sum(-1)


def _repeat_indices(repeats: Tensor, *, total: int) -> Tensor:
    return _searchsorted(repeats.cumsum(0), arange(total, device=repeats.device), right=True)


def _channel_sums(a: Tensor, b: Tensor) -> Tensor:
    a, dims = a.double(), all_but_channels(a.ndim)
    return stack([a.sum(dims), (a * b).sum(dims)])


def _moments(sums: Tensor, *, count: int) -> tuple[Tensor, Tensor]:
    mean, square = sums / count
    return mean, (square - mean * mean).clamp(min=0)


def _pick(x: Tensor, positions: Tensor) -> Tensor:
    positions = positions.expand(*x.shape[:2], *positions.shape[2:])
    return x.flatten(2).gather(2, positions.flatten(2)).view(positions.shape)


def _unpool(values: Tensor, positions: Tensor, *, size: Shape, **hints: Any) -> Tensor:
    planes = values.new_zeros(*values.shape[:2], math.prod(size))
    places = positions.expand(values.shape).flatten(2)
    return planes.scatter_add(2, places, values.flatten(2)).view(*values.shape[:2], *size)


def _widths(sliding: Sliding, sign: int) -> list[int]:
    pairs = zip(sliding.before[::-1], sliding.after[::-1], strict=True)
    return [sign * n for pair in pairs for n in pair]


def _taps(x: Tensor, sliding: Sliding, dim: int, count: int) -> Tensor:
    """The padded positions along a spatial dimension, as (kernel, output)."""
    offsets = arange(sliding.kernel[dim], device=x.device) * sliding.dilation[dim]
    return offsets.unsqueeze(1) + arange(count, device=x.device) * sliding.stride[dim]


def _patches(x: Tensor, *, sliding: Sliding) -> Tensor:
    counts, x = sliding.output_size(x.shape[2:]), constant_pad_nd(x, _widths(sliding, 1))
    for dim, count in reversed(list(enumerate(counts))):
        x = x[(*[slice(None)] * (dim + 2), _taps(x, sliding, dim, count))]
    return x.permute(0, 1, *range(2, x.ndim, 2), *range(3, x.ndim, 2))


def _fold(x: Tensor, *, size: Shape, sliding: Sliding) -> Tensor:
    rank = len(size)
    x = x.permute(0, 1, *(d + part for d in range(2, 2 + rank) for part in (0, rank)))
    for dim, n in enumerate(size):
        taps = _taps(x, sliding, dim, x.shape[dim + 3]).flatten()
        padded = n + sliding.before[dim] + sliding.after[dim]
        sums = x.new_zeros(*x.shape[: dim + 2], padded, *x.shape[dim + 4 :])
        x = sums.index_add(dim + 2, taps, x.flatten(dim + 2, dim + 3))
    return constant_pad_nd(x, _widths(sliding, -1))


def _scan(combine: Callable[[Tensor, Tensor], Tensor], x: Tensor, dim: int) -> Tensor:
    """By doubling. The number of steps fixes the length."""
    size = int(x.shape[dim])
    for step in (2**n for n in range(max(size - 1, 0).bit_length())):
        joined = combine(x.narrow(dim, 0, size - step), x.narrow(dim, step, size - step))
        x = cat([x.narrow(dim, 0, step), joined], dim)
    return x


def _linear_scan(factors: Tensor, terms: Tensor, *, dim: int) -> Tensor:
    def composed(earlier: Tensor, later: Tensor) -> Tensor:
        factor, term = (later[0] * earlier).masked_fill(later[0] == 0, 0)
        return stack([factor, term + later[1]])

    return _scan(composed, stack([factors.expand_as(terms), terms]), dim + 1)[1]


def _running_arg_extreme(x: Tensor, *, dim: int, largest: bool) -> Tensor:
    leads = (x == _scan(Tensor.maximum if largest else Tensor.minimum, x, dim)) | x.isnan()
    positions = arange(x.shape[dim], device=x.device).view(-1, *[1] * (x.ndim - dim - 1))
    return _scan(Tensor.maximum, positions * leads, dim)


DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "attention": _attention,
    "batch_norm": _batch_norm,
    "channel_sums": _channel_sums,
    "cumprod": lambda x, dim: _scan(Tensor.mul, x._upcast(), dim),
    "distances": _distances,
    "fold": _fold,
    "linear_scan": _linear_scan,
    "moments": _moments,
    "patches": _patches,
    "pick": _pick,
    "repeat_indices": _repeat_indices,
    "running_arg_extreme": _running_arg_extreme,
    "searchsorted": _searchsorted,
    "unpool": _unpool,
}
"""By the primitives' names."""
