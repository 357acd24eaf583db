"""Reading images between their pixels, at places that tensors give.

A sample is a weighted sum of gathered neighbours, so it is differentiable in the image and the
place, to any order.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from rillflow._core.annotations import Tensor
from rillflow._core.checks import (
    FLOATING,
    as_ints,
    check_choice,
    check_kind,
    check_positive,
    check_rank,
    check_same_dtype,
    check_shape,
)
from rillflow._core.dispatch.operator import NN, operator
from rillflow._core.dtype import int64
from rillflow._ops.creation.factories import arange
from rillflow._ops.nn.pooling import pick_p
from rillflow._ops.nn.sliding import check_has_pixels

_Padding: TypeAlias = Callable[[Tensor], Tensor]

_CUBIC_SLOPE = -0.75


class _Tap(NamedTuple):
    """A neighbour of every sample. One outside the image has a harmless position inside."""

    position: Tensor
    inside: Tensor
    weight: Tensor


def _tap(place: Tensor, size: int, weight: Tensor) -> _Tap:
    inside = (place >= 0) & (place < size)
    return _Tap(place.where(inside, 0).to(int64), inside, weight)


def _clipped(place: Tensor, size: int) -> Tensor:
    """Clamp coordinates to the image, with no gradient at or past its edges. NaN becomes 0."""
    return place.where(place > 0, 0).masked_fill(place >= size - 1, size - 1)


def _reflected(place: Tensor, size: int, align_corners: bool) -> Tensor:
    """Mirrored at the centres of the edge pixels, or at their outer sides."""
    low, span = (0.0, size - 1) if align_corners else (-0.5, size)
    within = (place - low).abs().fmod(2 * span or 1)
    return _clipped(within.where(within <= span, 2 * span - within) + low, size)


_PADDINGS: dict[str, Callable[..., Tensor]] = {
    "zeros": lambda place, size, align_corners: place,
    "border": lambda place, size, align_corners: _clipped(place, size),
    "reflection": _reflected,
}


def _nearest_taps(place: Tensor, size: int, pad: _Padding) -> list[_Tap]:
    # The weight ties the result to the place, whose gradient is then zero and not missing.
    return [_tap(pad(place.detach()).round(), size, place.sign() * 0 + 1)]


def linear_taps(place: Tensor, size: int, pad: _Padding | None = None) -> list[_Tap]:
    place = pad(place) if pad else place
    floor = place.detach().floor()
    fraction = place - floor
    return [_tap(floor, size, 1 - fraction), _tap(floor + 1, size, fraction)]


def _cubic_taps(place: Tensor, size: int, pad: _Padding) -> list[_Tap]:
    """The four bicubic taps. The padding mode applies to each tap, not to the coordinate."""

    def near(distance: Tensor) -> Tensor:
        return ((_CUBIC_SLOPE + 2) * distance - (_CUBIC_SLOPE + 3)) * distance * distance + 1

    floor = place.detach().floor()
    past = place - floor
    short, far = 1 - past, _CUBIC_SLOPE * past * (1 - past)
    weights = far * short, near(past), near(short), far * past
    return [_tap(pad(floor + step), size, weight) for step, weight in enumerate(weights, -1)]


_MODES: dict[str, Callable[[Tensor, int, _Padding], list[_Tap]]] = {
    "bilinear": linear_taps,
    "nearest": _nearest_taps,
    "bicubic": _cubic_taps,
}


def sampled(x: Tensor, taps: Sequence[Sequence[_Tap]]) -> Tensor:
    """Sum over every way to choose one tap in each dimension. Taps are (batch, 1, *output)."""

    def term(first: _Tap, *others: _Tap) -> Tensor:
        position, inside, weight = first
        for size, tap in zip(x.shape[3:], others, strict=True):
            position, inside = position * size + tap.position, inside & tap.inside
            weight = weight * tap.weight
        return pick_p(x, position).where(inside, 0) * weight

    return functools.reduce(Tensor.add, itertools.starmap(term, itertools.product(*taps)))


@operator(NN)
def grid_sample(
    input: Tensor,
    grid: Tensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Tensor:
    """Sample images or volumes at the places in a grid of (batch, *output size, 2 or 3).

    A place is (x, y) or (x, y, z), each from -1 to 1 across the image: between the centres of the
    corner pixels with `align_corners`, and else between their outer sides. `mode` is "bilinear",
    "nearest" or, for images, "bicubic". Outside lie "zeros", the "border" or a "reflection".

    >>> image = flow.tensor([[[[0.0, 4.0]]]])
    >>> F.grid_sample(image, flow.tensor([[[[0.5, 0.0]]]]), align_corners=True).item()
    3.0
    """
    check_choice("mode", mode, _MODES)
    check_choice("padding_mode", padding_mode, _PADDINGS)
    check_rank("input", input, *(4,) if mode == "bicubic" else (4, 5))
    check_rank("grid", grid, input.ndim)
    check_shape("grid", grid, (input.shape[0], *grid.shape[1:-1], input.ndim - 2))
    check_same_dtype(input=input, grid=grid)
    check_kind("input", input.dtype, FLOATING)
    check_has_pixels(input)
    aligned, taps = bool(align_corners), []
    coordinates = grid._upcast().unsqueeze(1).unbind(-1)
    for size, coordinate in zip(input.shape[2:], reversed(coordinates), strict=True):
        place = (coordinate + 1) * ((size - aligned) / 2) - (0 if aligned else 0.5)
        pad = functools.partial(_PADDINGS[padding_mode], size=size, align_corners=aligned)
        taps.append(_MODES[mode](place, size, pad))
    return sampled(input._upcast(), taps).to(input.dtype).contiguous()


def _centres(like: Tensor, size: int, align_corners: bool) -> Tensor:
    """Where the pixels along one dimension lie, from -1 to 1."""
    doubled = arange(1 - size, size, 2, device=like.device).to(like.dtype)
    return doubled / max(size - align_corners, 1)


@operator(NN)
def affine_grid(theta: Tensor, size: Sequence[int], align_corners: bool | None = None) -> Tensor:
    """The grid for `grid_sample` that maps an output of `size` by a batch of affine matrices.

    `theta` is (batch, 2, 3) for a size of (batch, channels, height, width), and (batch, 3, 4) for
    volumes.

    >>> shift = flow.tensor([[[1.0, 0.0, 0.25], [0.0, 1.0, 0.0]]])
    >>> F.affine_grid(shift, (1, 1, 1, 2)).flatten()
    tensor([-0.2500,  0.0000,  0.7500,  0.0000])
    """
    shape = as_ints("size", size)
    rank = len(shape) - 2
    if not theta.is_floating_point():
        raise ValueError(f"theta must be floating-point, got {theta.dtype}")
    if rank not in (2, 3):
        raise NotImplementedError(f"size must have 4 or 5 entries, got {shape}")
    if theta.shape != (shape[0], rank, rank + 1):
        raise ValueError(
            f"theta must have shape {shape[0], rank, rank + 1} for size {shape}, got"
            f" {theta._spec.shape}"
        )
    check_positive("size", shape, ValueError)
    wide = theta._upcast()
    wide.new_empty(shape[0], *shape[2:], rank)  # Too large a grid is refused before any work.
    *columns, grid = wide.view(shape[0], *[1] * rank, rank, rank + 1).unbind(-1)
    for dim, column in enumerate(columns):  # x comes first, and runs along the last dimension.
        centres = _centres(wide, shape[-1 - dim], bool(align_corners))
        grid = grid + column * centres.view(-1, *[1] * (dim + 1))
    return grid.to(theta.dtype).contiguous()
