"""Pooling over regions of interest (RoIs).

Along one axis, a bin of a region reads a few pixels with weights: its taps. Each pooling differs
only in its taps and in how it joins them. The pixels are gathered from a channels-last table, so
the cost follows the regions and not the feature map.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from rillflow import _operators as flow
from rillflow._core.annotations import Ints, Tensor
from rillflow._core.checks import (
    FLOATING,
    check_kind,
    check_positive,
    check_rank,
    check_same_dtype,
    check_shape,
    per_dimension,
)
from rillflow._core.modes import modes
from rillflow.amp import autocast
from rillflow.autograd import no_grad

__all__ = ["ps_roi_align", "ps_roi_pool", "roi_align", "roi_pool"]

Regions = Tensor | Sequence[Tensor]

_GATHERED_AT_ONCE = 2**24


class _Taps(NamedTuple):
    """Along one axis, as (regions, bins, taps). A tap that is not used has the pixel -1."""

    pixels: Tensor
    weights: Tensor


class _Axis(NamedTuple):
    counts: Tensor
    """How many taps each region needs."""
    taps: Callable[[Tensor, int], _Taps]
    """The taps of the chosen regions, which all need the given count."""


def _steps(count: int, like: Tensor) -> Tensor:
    return flow.arange(count, dtype=like.dtype, device=like.device)


def _sampled(start: Tensor, length: Tensor, bins: int, size: int, sampling_ratio: int) -> _Axis:
    """The mean of evenly spaced samples, each interpolated between two pixels."""
    widths = length / bins
    samples = flow.full_like(widths, sampling_ratio) if sampling_ratio > 0 else widths.ceil()

    def taps(chosen: Tensor, count: int) -> _Taps:
        first, width = start[chosen, None, None], widths[chosen, None, None]
        corners = first + _steps(bins, start)[:, None] * width
        points = corners + (_steps(count // 2, start) + 0.5) * width / (count // 2)
        is_used = (points >= -1) & (points <= size) & (samples[chosen, None, None] > 0)
        points = points.clamp(0, size - 1)
        low = points.floor()
        pixels = flow.cat([low, (low + 1).clamp(max=size - 1)], -1).long()
        weights = flow.cat([1 - (points - low), points - low], -1) / (count // 2)
        return _Taps(pixels.masked_fill(~is_used.repeat(1, 1, 2), -1), weights)

    return _Axis(2 * samples.clamp(min=1).long(), taps)


def _covered(start: Tensor, length: Tensor, bins: int, limit: int) -> _Axis:
    """The mean of the whole pixels that a bin touches, below `limit`."""
    edges = _steps(bins + 1, start) * (length.clamp(min=1) / bins)[:, None]
    low = (edges[:, :-1].floor() + start[:, None]).clamp(0, limit).long()
    sizes = (edges[:, 1:].ceil() + start[:, None]).clamp(0, limit).long() - low

    def taps(chosen: Tensor, count: int) -> _Taps:
        steps, size = _steps(count, low), sizes[chosen, :, None]
        weights = (steps < size).to(start.dtype) / size.clamp(min=1)
        return _Taps((low[chosen, :, None] + steps).masked_fill(steps >= size, -1), weights)

    return _Axis(sizes.amax(1).clamp(min=1), taps)


def _rounded(x: Tensor) -> Tensor:
    """To the nearest integer, with halves away from zero."""
    whole = x.trunc()
    return whole + ((x - whole) * 2).trunc()


def as_rois(boxes: Regions) -> Tensor:
    """Rows of (image, left, top, right, bottom), from those or from each image's boxes."""
    if isinstance(boxes, Tensor):
        return boxes
    return flow.cat([flow.cat([x.new_full((len(x), 1), i), x], 1) for i, x in enumerate(boxes)])


class _Pooling:
    """One call's checked operands. With `by_position`, each bin has channels of its own."""

    def __init__(
        self, name: str, input: Tensor, boxes: Regions, size: Ints, *, by_position: bool = False
    ) -> None:
        rois = as_rois(boxes).detach()
        check_rank(f"{name}: input", input, 4)
        check_shape(f"{name}: boxes", rois, (*rois.shape[:1], 5))
        check_kind(f"{name}: input", input.dtype, FLOATING)
        if not modes.autocast:
            check_same_dtype(**{f"{name}: input": input, "boxes": rois})
        self.bins = per_dimension(f"{name}: output_size", size, 2)
        check_positive(f"{name}: output_size", self.bins)
        self.planes = self.bins[0] * self.bins[1] if by_position else 1
        if input.shape[1] % self.planes:
            raise RuntimeError(
                f"{name}: the channels must be a multiple of the {self.planes} bins,"
                f" got {input.shape[1]}"
            )
        self.input, self.channels = input, input.shape[1] // self.planes
        self.owners, self.boxes = rois[:, 0].long(), rois[:, 1:].to(input._upcast().dtype)
        if input.is_meta:
            return
        if not rois.isfinite().all() or ((self.owners < 0) | (self.owners >= len(input))).any():
            raise IndexError(f"{name}: boxes must be finite, in images 0 to {len(input) - 1}")

    def sides(self, corners: Tensor) -> Iterator[tuple[Tensor, Tensor, int, int]]:
        """For rows and then columns: the regions' starts and lengths, the bins and the size."""
        left, top, right, bottom = corners.unbind(1)
        lengths = bottom - top, right - left
        return zip((top, left), lengths, self.bins, self.input.shape[2:], strict=True)

    def _parts(self, rows: _Axis, columns: _Axis) -> Iterator[tuple[Tensor, _Taps, _Taps]]:
        """Regions with equal numbers of taps, few enough to gather at once."""
        counts = flow.stack([rows.counts, columns.counts], 1)
        for down, across in sorted(set(map(tuple, counts.tolist()))):
            alike = ((rows.counts == down) & (columns.counts == across)).nonzero()[:, 0]
            each = self.bins[0] * self.bins[1] * down * across * self.channels
            for chosen in alike.split(max(_GATHERED_AT_ONCE // each, 1)):
                yield chosen, rows.taps(chosen, down), columns.taps(chosen, across)

    def _positions(self, chosen: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
        """The table's rows, as (regions * bins, taps). An unused tap has the first row."""
        height, width = self.input.shape[2:]
        y, x = rows[:, :, None, :, None], columns[:, None, :, None, :]
        pixels = (self.owners[chosen].view(-1, 1, 1, 1, 1) * height + y) * width + x
        if self.planes > 1:
            pixels = pixels * self.planes + _steps(self.planes, pixels).view(*self.bins, 1, 1)
        return (pixels + 1).masked_fill((y < 0) | (x < 0), 0).flatten(3).flatten(0, 2)

    def pool(self, axes: Sequence[_Axis], *, takes_max: bool = False) -> Tensor:
        input, shape = self.input, (len(self.owners), self.channels, *self.bins)
        if input.is_meta or not input.numel() or not len(self.owners):
            return input[:0].sum() + input.new_zeros(shape)  # It keeps the autograd graph.
        pixels = input._upcast().unflatten(1, (self.channels, self.planes)).permute(0, 3, 4, 2, 1)
        table = flow.cat([pixels.new_zeros(1, self.channels), pixels.reshape(-1, self.channels)])
        order, pooled = [], []
        for chosen, rows, columns in self._parts(*axes):
            positions = self._positions(chosen, rows.pixels, columns.pixels)
            order.append(chosen)
            if takes_max:
                pooled.append(table.gather(0, _largest(table, positions)))
                continue
            weights = rows.weights[:, :, None, :, None] * columns.weights[:, None, :, None, :]
            with autocast(input.device.type, enabled=False):
                pooled.append((weights.reshape(len(positions), 1, -1) @ table[positions])[:, 0])
        joined = flow.cat(pooled).view(shape[0], *self.bins, -1)[flow.cat(order).argsort()]
        return joined.permute(0, 3, 1, 2).contiguous().to(input.dtype)


@no_grad()
def _largest(table: Tensor, positions: Tensor) -> Tensor:
    """For each bin and channel, the row of the table with the first maximum. NaN is passed over."""
    values = table[positions]
    values = values.masked_fill(values.isnan() | (positions == 0)[..., None], float("-inf"))
    return positions.gather(1, values.argmax(1))


def roi_align(
    input: Tensor,
    boxes: Regions,
    output_size: Ints,
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
) -> Tensor:
    """Average bilinear samples in a grid of bins over each region (He et al., 2017).

    `boxes` has rows of (image, left, top, right, bottom), or is a list of each image's boxes. A bin
    has `sampling_ratio` samples each way or, if that is not positive, one for each pixel.
    `aligned` moves the regions back by half a pixel, and lets them be smaller than one.

    >>> roi_align(flow.arange(16.0).view(1, 1, 4, 4), [flow.tensor([[0.0, 0, 2, 2]])], 1)
    tensor([[[[5.]]]])
    """
    call = _Pooling("roi_align", input, boxes, output_size)
    sides = call.sides(call.boxes * spatial_scale - 0.5 * aligned)
    return call.pool(
        [
            _sampled(start, length if aligned else length.clamp(min=1), bins, size, sampling_ratio)
            for start, length, bins, size in sides
        ]
    )


def ps_roi_align(
    input: Tensor,
    boxes: Regions,
    output_size: Ints,
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
) -> Tensor:
    """Position-sensitive `roi_align`, aligned: each bin reads its own share of the channels."""
    call = _Pooling("ps_roi_align", input, boxes, output_size, by_position=True)
    sides = call.sides(call.boxes * spatial_scale - 0.5)
    return call.pool([_sampled(*side, sampling_ratio) for side in sides])


def roi_pool(
    input: Tensor, boxes: Regions, output_size: Ints, spatial_scale: float = 1.0
) -> Tensor:
    """The maximum in each bin of each region, rounded to whole pixels (Girshick, 2015)."""
    call = _Pooling("roi_pool", input, boxes, output_size)
    sides = call.sides(_rounded(call.boxes * spatial_scale))
    axes = [_covered(start, length + 1, bins, size) for start, length, bins, size in sides]
    return call.pool(axes, takes_max=True)


def ps_roi_pool(
    input: Tensor, boxes: Regions, output_size: Ints, spatial_scale: float = 1.0
) -> Tensor:
    """The mean of each bin, over its own share of the channels (Dai et al., 2016).

    As in torchvision, the last row and the last column are never read.
    """
    call = _Pooling("ps_roi_pool", input, boxes, output_size, by_position=True)
    sides = call.sides(_rounded(call.boxes * spatial_scale))
    return call.pool([_covered(start, length, bins, n - 1) for start, length, bins, n in sides])
