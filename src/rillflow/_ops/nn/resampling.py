"""Resizing images: interpolation in every mode, as one separable linear map.

Along each dimension an output position is a weighted sum of a few neighbouring input positions.
An `Axis` says which; the gradient is the same map, transposed.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from rillflow._core import sbp
from rillflow._core.annotations import Ints, Shape, Spec, Tensor
from rillflow._core.checks import (
    FLOATING,
    as_int,
    as_number,
    check_kind,
    check_not_negative,
    check_positive,
    either,
)
from rillflow._core.dispatch.operator import NN, operator
from rillflow._core.dispatch.primitive import primitive
from rillflow._core.dtype import uint8
from rillflow._ops.nn.sliding import (
    PLANES,
    check_has_pixels,
    check_one_for_each,
    check_planes,
    image_spec,
)

Factors: TypeAlias = float | Sequence[float]

_RANKS = {
    "nearest": (3, 4, 5), "nearest-exact": (3, 4, 5), "area": (3, 4, 5),
    "linear": (3,), "bilinear": (4,), "trilinear": (5,), "bicubic": (4,), "lanczos": (4,),
}  # fmt: skip
_FILTERS = {
    "linear": "linear", "bilinear": "linear", "trilinear": "linear",
    "bicubic": "cubic", "lanczos": "lanczos",
}  # fmt: skip
"""The modes that blend neighbours by their distance."""


class Box(NamedTuple):
    """Evenly spaced windows, for the filter "box". Each gives its sum over a count."""

    kernel: int
    stride: int
    before: int
    margin: int
    """How much of the padding on each side is counted."""
    divisor: int
    """It replaces the count, unless it is zero."""


class Axis(NamedTuple):
    """How `source` positions along one dimension give `target` of them."""

    filter: str
    source: int
    target: int
    factor: float | None = None
    """The magnification, where it is not the ratio of the two sizes."""
    align_corners: bool = False
    antialias: bool = False
    box: Box | None = None


@primitive(
    grad=(lambda g, axes, transposed: resample_p(g, axes=axes, transposed=not transposed),),
    sbp=lambda x, **attrs: sbp.signatures([PLANES], PLANES, linear=[(0,)] * (x.dtype is not uint8)),
)
def resample_p(x: Spec, *, axes: tuple[Axis, ...], transposed: bool) -> Spec:
    """Resample each spatial dimension. Bytes are rounded and saturated after each."""
    size = [axis.source if transposed else axis.target for axis in axes]
    return image_spec((*x.shape[:2], *size), x)


def resampled(x: Tensor, axes: Sequence[Axis]) -> Tensor:
    return resample_p(x, axes=tuple(axes), transposed=False)


def _check_mode(x: Tensor, mode: str, align_corners: bool | None, antialias: bool) -> None:
    if align_corners is not None and mode in _RANKS and mode not in _FILTERS:
        raise ValueError(f"align_corners is for the modes {either(_FILTERS)}, not {mode!r}")
    if antialias and not (mode in _FILTERS and _RANKS[mode] == (x.ndim,) == (4,)):
        raise ValueError(
            f"antialias is for bilinear, bicubic or lanczos on 4 dimensions, not {mode!r} on"
            f" {x.ndim}"
        )
    if mode not in _RANKS:
        raise NotImplementedError(f"mode must be {either(map(repr, _RANKS))}, got {mode!r}")
    if x.ndim not in _RANKS[mode]:
        raise NotImplementedError(
            f"mode {mode!r} needs an input of {either(_RANKS[mode])} dimensions, got shape"
            f" {x._spec.shape}"
        )
    if mode == "lanczos" and (align_corners or not antialias):
        raise ValueError("mode 'lanczos' needs antialias=True, and cannot align corners")


def _for_each(name: str, value: Factors, rank: int) -> Sequence[float]:
    check_one_for_each(name, value, rank)
    return value if isinstance(value, Sequence) else [value] * rank


def _targets(
    source: Shape, size: Ints | None, scale_factor: Factors | None, recompute: bool | None
) -> tuple[Shape, Sequence[float | None]]:
    """The output's size, and the factors that place its samples."""
    rank = len(source)
    if size is not None and scale_factor is None:
        if recompute:
            raise ValueError("recompute_scale_factor needs a scale_factor, not a size")
        return tuple(as_int("size", n) for n in _for_each("size", size, rank)), [None] * rank
    if size is not None or scale_factor is None:
        raise ValueError("exactly one of size and scale_factor must be given")
    factors = [as_number("scale_factor", f) for f in _for_each("scale_factor", scale_factor, rank)]
    if not all(0 < factor < 2**63 for factor in factors):
        raise RuntimeError(f"scale_factor must be positive and below 2**63, got {scale_factor}")
    target = tuple(math.floor(n * float(f)) for n, f in zip(source, factors, strict=True))
    return target, [None] * rank if recompute else factors


def _ignores_factor(axis: Axis, x: Tensor) -> bool:
    """Where PyTorch places samples by the sizes alone, though a factor was given."""
    if axis.filter == "nearest":
        return x.ndim == 4 and axis.target in (axis.source, 2 * axis.source)
    rounds_to_bytes = axis.filter == "cubic" and x.dtype is uint8
    skippable = axis.filter == "linear" or axis.antialias or rounds_to_bytes
    return skippable and axis.target == axis.source


@operator(NN)
def interpolate(
    input: Tensor,
    size: Ints | None = None,
    scale_factor: Factors | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """Resize a batch of (batch, channels, *size), to a `size` or by a `scale_factor`.

    "nearest", "nearest-exact" and "area" take one to three spatial dimensions, "linear" one,
    "bilinear", "bicubic" and "lanczos" two, and "trilinear" three. `align_corners` lines up the
    centres of the corner pixels, and not their outer edges. `antialias` widens the filter when
    shrinking, as Pillow does. `recompute_scale_factor` places the samples by the rounded size.

    >>> x = flow.tensor([[[0.0, 4.0]]])
    >>> F.interpolate(x, scale_factor=2), F.interpolate(x, 4, mode="linear")
    (tensor([[[0., 0., 4., 4.]]]), tensor([[[0., 1., 3., 4.]]]))
    """
    source = input._spec.shape[2:]
    target, factors = _targets(source, size, scale_factor, recompute_scale_factor)
    _check_mode(input, mode, align_corners, antialias)
    if input.dtype is not uint8 or mode in ("area", "linear", "trilinear"):
        check_kind("input", input.dtype, FLOATING)
    (check_has_pixels if mode == "area" else check_planes)(input)
    (check_not_negative if mode == "area" else check_positive)("the output's size", target)
    axes = [
        Axis(_FILTERS.get(mode, mode), *sizes, bool(align_corners), bool(antialias))
        for sizes in zip(source, target, factors, strict=True)
    ]
    axes = [a._replace(factor=None) if a.factor and _ignores_factor(a, input) else a for a in axes]
    return resampled(input, axes)


@operator(NN)
def upsample(
    input: Tensor,
    size: Ints | None = None,
    scale_factor: Factors | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
) -> Tensor:
    """An older name for `interpolate`."""
    return interpolate(input, size, scale_factor, mode, align_corners)


@operator(NN)
def interpolate_like(
    input: Tensor, like: Tensor, mode: str = "nearest", align_corners: bool | None = None
) -> Tensor:
    """OneFlow's `interpolate` to the size of another batch."""
    return interpolate(input, like.shape[2:], None, mode, align_corners)


@operator(NN)
def upsample_nearest(
    input: Tensor, size: Ints | None = None, scale_factor: Factors | None = None
) -> Tensor:
    """`interpolate` in the mode "nearest"."""
    return interpolate(input, size, scale_factor)


@operator(NN)
def upsample_bilinear(
    input: Tensor, size: Ints | None = None, scale_factor: Factors | None = None
) -> Tensor:
    """`interpolate` in the mode "bilinear", with corners aligned."""
    return interpolate(input, size, scale_factor, "bilinear", align_corners=True)
