"""Pooling to a chosen size, over windows that are not evenly spaced.

Of `count` adaptive windows over `size` positions, window i spans floor(i size / count) to
ceil((i + 1) size / count). Fractional windows have one size, and random spacing.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

from rillflow._core.annotations import Ints, Shape, Tensor
from rillflow._core.autograd.vjp import piecewise_linear
from rillflow._core.checks import (
    FLOATING,
    as_int,
    as_number,
    check_kind,
    check_not_negative,
    check_positive,
    check_same_dtype,
    check_shape,
    per_dimension,
)
from rillflow._core.dispatch.operator import FLOW, NN, operator
from rillflow._core.dtype import computing_dtype, int64
from rillflow._ops.creation.factories import arange
from rillflow._ops.nn.channel_order import with_batch_first
from rillflow._ops.nn.pooling import largest, pick_p, publish_max_pool
from rillflow._ops.nn.resampling import Axis, resampled
from rillflow._ops.nn.sliding import (
    Sliding,
    check_has_pixels,
    check_one_for_each,
    check_planes,
    laid_out_like,
    window_sizes,
    with_batch,
)
from rillflow._ops.random.draws import draw_uniform

OutputSize: TypeAlias = int | Sequence[int | None] | None


def wanted_size(name: str, output_size: OutputSize, size: Shape) -> Shape:
    """The size that an adaptive pooling is asked for, where None keeps the input's."""
    given = output_size if isinstance(output_size, Sequence) else [output_size] * len(size)
    if len(given) != len(size):
        raise RuntimeError(f"{name} must be one size or {len(size)} of them, got {given}")
    pairs = zip(size, given, strict=True)
    output = tuple(old if new is None else as_int(name, new) for old, new in pairs)
    check_not_negative(name, output)
    return output


def _adaptive_size(x: Tensor, output_size: OutputSize) -> Shape:
    check_has_pixels(x)
    return wanted_size("output_size", output_size, x._spec.shape[2:])


def _adaptive_average(x: Tensor, output: Shape) -> Tensor:
    if math.prod(output) == 1:
        return x.mean(range(2, x.ndim), keepdim=True)
    check_kind("input", x.dtype, FLOATING)
    sizes = zip(x._spec.shape[2:], output, strict=True)
    return piecewise_linear(resampled(x, [Axis("area", *pair) for pair in sizes]))


def _largest_among(x: Tensor, members: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Max pooling over any windows, by laying them side by side.

    `members` has a tensor for each spatial dimension: the positions along it, as
    (batch or 1, channels or 1, window, member).
    """
    places, *others = members
    for size, along in zip(x.shape[3:], others, strict=True):
        ahead = [1] * (places.ndim - 2)
        places = places[..., None, None] * size + along.unflatten(2, (*ahead, along.shape[2]))
    places = places.view(*places.shape[:2], *(m.shape[2] * m.shape[3] for m in members))
    places = places.expand(x.shape[0], *places.shape[1:])
    kernel = [along.shape[3] for along in members]
    tiles = Sliding.checked(len(kernel), kernel, kernel, 0, 1)
    _, winners = largest(pick_p(x.detach(), places), tiles)
    positions = pick_p(places.expand(*x.shape[:2], *places.shape[2:]), winners)
    return piecewise_linear(pick_p(x, positions)), positions


def _adaptive_members(x: Tensor, size: int, count: int) -> Tensor:
    """A window that is narrower than the widest repeats its last member."""
    window = arange(count, device=x.device).view(1, 1, count, 1)
    first, last = window * size // count, ((window + 1) * size - 1) // count
    widest = (size + count - math.gcd(size, count) - 1) // count + 1
    return (first + arange(widest, device=x.device)).minimum(last)


def _adaptive_maximum(x: Tensor, output: Shape) -> tuple[Tensor, Tensor]:
    check_kind("input", x.dtype, FLOATING)
    sizes = list(zip(x._spec.shape[2:], output, strict=True))
    # Made first, so that a result too large for memory is refused before any work.
    unset = x.new_empty((*x.shape[:2], *output), dtype=int64)
    if not unset.numel():
        return pick_p(x, unset), unset
    if any(size % count for size, count in sizes):
        values, positions = _largest_among(x, [_adaptive_members(x, *pair) for pair in sizes])
        return laid_out_like(values, x), laid_out_like(positions, x)
    kernel = [size // count for size, count in sizes]
    return largest(x, Sliding.checked(len(kernel), kernel, kernel, 0, 1))


def fractional_ratios(name: str, output_ratio: float | Sequence[float], rank: int) -> list[float]:
    given = output_ratio if isinstance(output_ratio, Sequence) else [output_ratio] * rank
    ratios = [as_number(name, ratio) for ratio in given]
    if len(ratios) != rank or not all(0 < ratio <= 1 for ratio in ratios):
        raise ValueError(f"{name} must be one or {rank} numbers in (0, 1], got {output_ratio}")
    return ratios


def _fractional_members(shift: Tensor, size: int, kernel: int, count: int) -> Tensor:
    """Windows a fractional step apart, from `shift` of a step in. They reach both ends."""
    room, window = size - kernel, arange(count, device=shift.device)
    step = room / max(count - 1, 1)
    starts = ((window + shift) * step).long() - (shift * step).long()
    starts = starts.masked_fill(window == count - 1, room).clamp(0, room)
    return starts.unsqueeze(3) + arange(kernel, device=shift.device)


def _fractional_maximum(
    x: Tensor, kernel: Shape, output: Shape, samples: Tensor | None
) -> tuple[Tensor, Tensor]:
    size, shape = x._spec.shape[2:], (*x._spec.shape[:2], len(kernel))
    check_positive("output_size", output)
    if any(count + k - 1 > n for n, k, count in zip(size, kernel, output, strict=True)):
        raise RuntimeError(
            f"the input's size, {size}, has no room for {output} different windows of {kernel}"
        )
    if samples is None:
        samples = draw_uniform(shape, computing_dtype(x.dtype), x.device, None)
    else:
        check_same_dtype(input=x, _random_samples=samples)
        samples = samples[: len(x)] if samples.ndim == 3 else samples  # A larger batch's will do.
        check_shape("_random_samples", samples, shape)
    shifts = samples.detach()._upcast().split(1, 2)
    shifts = shifts[::-1] if len(kernel) == 2 else shifts  # Images have the width's first.
    return _largest_among(x, list(map(_fractional_members, shifts, size, kernel, output)))


def _adaptive_poolings(rank: int) -> None:
    def adaptive_avg_pool(
        input: Tensor, output_size: OutputSize, data_format: str | None = None
    ) -> Tensor:
        x, unbatch = with_batch_first(input, rank, data_format or "channels_first")
        return unbatch(_adaptive_average(x, _adaptive_size(x, output_size)))

    def adaptive_max_pool(
        input: Tensor,
        output_size: OutputSize,
        return_indices: bool = False,
        data_format: str | None = None,
    ) -> Any:
        x, unbatch = with_batch_first(input, rank, data_format or "channels_first")
        check_planes(x if data_format == "channels_last" else input)
        values, positions = map(unbatch, _adaptive_maximum(x, _adaptive_size(x, output_size)))
        return (values, positions) if return_indices else values

    example = f"flow.arange(5.0).view({'1, ' * rank}5), ({'None, ' * (rank - 1)}2,)"
    adaptive_avg_pool.__doc__ = f"""Average {rank}-d images to `output_size`; None keeps a size.

    >>> F.adaptive_avg_pool{rank}d({example}).flatten()
    tensor([1., 3.])
    """
    adaptive_max_pool.__doc__ = f"""Max-pool {rank}-d images to `output_size`; None keeps a size.

    >>> F.adaptive_max_pool{rank}d({example}).flatten()
    tensor([2., 4.])
    """
    operator(FLOW | NN, name=f"adaptive_avg_pool{rank}d")(adaptive_avg_pool)
    publish_max_pool(NN, f"adaptive_max_pool{rank}d", adaptive_max_pool)


def _fractional_pooling(rank: int) -> None:
    def fractional_max_pool(
        input: Tensor,
        kernel_size: Ints,
        output_size: Ints | None = None,
        output_ratio: float | Sequence[float] | None = None,
        return_indices: bool = False,
        _random_samples: Tensor | None = None,
    ) -> Any:
        x, unbatch = with_batch(input, rank)
        check_kind("input", x.dtype, FLOATING)
        check_planes(input)
        check_one_for_each("kernel_size", kernel_size, rank)
        check_one_for_each("output_size", output_size, rank)
        if output_size is not None and output_ratio is None:
            output = per_dimension("output_size", output_size, rank)
        elif output_size is None and output_ratio is not None:
            ratios = fractional_ratios("output_ratio", output_ratio, rank)
            output = tuple(int(n * ratio) for n, ratio in zip(x.shape[2:], ratios, strict=True))
        else:
            raise ValueError("exactly one of output_size and output_ratio must be given")
        kernel = window_sizes("kernel_size", kernel_size, rank)
        values, positions = map(unbatch, _fractional_maximum(x, kernel, output, _random_samples))
        return (values, positions) if return_indices else values

    fractional_max_pool.__doc__ = f"""Max-pool {rank}-d images to a size, or by a ratio, at random.

    The windows of each plane are spaced by its own {rank} numbers from 0 to 1. They are drawn,
    unless `_random_samples` gives them as (batch, channels, {rank}).
    """
    publish_max_pool(NN, f"fractional_max_pool{rank}d", fractional_max_pool)


for _rank in (1, 2, 3):
    _adaptive_poolings(_rank)
for _rank in (2, 3):
    _fractional_pooling(_rank)


@operator(FLOW, name="adaptive_max_pool1d")
def _adaptive_max_pool1d(input: Tensor, output_size: Ints) -> tuple[Tensor, ...]:
    """Both the values and the positions of `functional.adaptive_max_pool1d`."""
    x, unbatch = with_batch(input, 1)
    check_planes(input)
    return tuple(map(unbatch, _adaptive_maximum(x, _adaptive_size(x, output_size))))
