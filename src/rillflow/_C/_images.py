"""Convolution, pooling and resizing, for images whose channels may come last."""

from __future__ import annotations

import inspect
from typing import Any

from rillflow import _operators as flow
from rillflow._C._layers import activated
from rillflow._C._registry import low_level
from rillflow._core.annotations import Tensor
from rillflow._core.checks import check_positive, check_rank, check_shape
from rillflow._ops.nn.channel_order import channels_first, in_format
from rillflow.nn import PixelShuffle
from rillflow.nn import functional as F

_REGIONS_AT_ONCE = 64


def _with_format(name: str, public: str, order: str, **defaults: Any) -> None:
    """`order` lists the parameters after the input. The last names the place of the channels."""
    names = ["input", *order.split()]
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    signature = inspect.Signature([inspect.Parameter(each, kind, default=None) for each in names])

    def compute(*args: Any, **kwargs: Any) -> Any:
        given = defaults | signature.bind(*args, **kwargs).arguments
        data_format = given.pop(names[-1], "channels_first")
        for key in {"input", "weight"} & given.keys():
            given[key] = channels_first(given[key], data_format)
        if not given.get("divisor_override", True):
            del given["divisor_override"]
        return in_format(getattr(F, public)(**given), data_format)

    compute.__doc__ = f"`F.{public}`, with the parameters ({', '.join(names)})."
    low_level(compute, name)


def _same(name: str, order: str, **defaults: Any) -> None:
    _with_format(name, name, f"{order} data_format", **defaults)


_TRANSPOSED = "weight bias stride padding output_padding groups dilation data_format"
_WINDOW = "kernel_size stride padding"
for _n in "1d", "2d", "3d":
    _with_format(f"conv{_n}", f"conv{_n}", "weight bias stride padding dilation groups channel_pos")
    _with_format(f"deconv{_n}", f"conv_transpose{_n}", _TRANSPOSED)
    _same(f"max_pool{_n}", f"{_WINDOW} dilation return_indices ceil_mode", return_indices=True)
    _same(f"avg_pool{_n}", f"{_WINDOW} ceil_mode count_include_pad divisor_override")
    _same(f"adaptive_avg_pool{_n}", "output_size")
    _same(f"adaptive_max_pool{_n}", "output_size", return_indices=True)


def _resizing(name: str, mode: str, scales: str) -> None:
    names = ["x", *scales.split(), *["align_corners"] * (mode != "nearest")]
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    parameters = [*names, "output_size", "data_format"]
    signature = inspect.Signature([inspect.Parameter(x, kind, default=None) for x in parameters])

    def resize(*args: Any, **kwargs: Any) -> Tensor:
        given = signature.bind(*args, **kwargs).arguments
        data_format, size = given.get("data_format", "channels_first"), given.get("output_size")
        factors = None if size else [given.get(key, 0.0) for key in scales.split()]
        x = channels_first(given.get("x"), data_format)
        resized = F.interpolate(x, size or None, factors, mode, given.get("align_corners"))
        return in_format(resized, data_format)

    resize.__doc__ = f"`F.interpolate`, with the parameters ({', '.join(parameters)})."
    low_level(resize, name)


for _mode, _ranks in {
    "nearest": (1, 2, 3), "linear": (1,), "bilinear": (2,), "bicubic": (2,), "trilinear": (3,)
}.items():  # fmt: skip
    for _rank in _ranks:
        _scales = " ".join(["depth_scale", "height_scale", "width_scale"][-_rank:])
        _resizing(f"upsample_{_mode}_{_rank}d", _mode, "scale_factor" if _rank == 1 else _scales)


@low_level
def upsample(
    x: Tensor,
    height_scale: float,
    width_scale: float,
    align_corners: bool,
    interpolation: str,
    data_format: str = "channels_first",
) -> Tensor:
    """`F.interpolate` of images, by factors."""
    x, factors = channels_first(x, data_format), (height_scale, width_scale)
    return in_format(
        F.interpolate(x, None, factors, interpolation, align_corners or None), data_format
    )


@low_level
def group_norm(
    x: Tensor,
    gamma: Tensor | None = None,
    beta: Tensor | None = None,
    affine: bool = True,
    num_groups: int = 1,
    epsilon: float = 1e-5,
    data_format: str = "channels_first",
    activation: str = "none",
) -> Tensor:
    """`F.group_norm`, and then an activation. `gamma` and `beta` count only if `affine`."""
    weights = (gamma, beta) if affine else (None, None)
    y = F.group_norm(channels_first(x, data_format), num_groups, *weights, epsilon)
    return activated(in_format(y, data_format), activation)


@low_level
def grid_sample(
    input: Tensor, grid: Tensor, *, interpolation_mode: str, padding_mode: str, align_corners: bool
) -> Tensor:
    """`F.grid_sample`."""
    return F.grid_sample(input, grid, interpolation_mode, padding_mode, align_corners)


@low_level
def pixel_shuffle(input: Tensor, h_upscale_factor: int, w_upscale_factor: int) -> Tensor:
    """`F.pixel_shuffle`, with a factor for the height and one for the width."""
    return PixelShuffle(None, h_upscale_factor, w_upscale_factor)(input)


@low_level
def deform_conv2d(
    input: Tensor,
    weight: Tensor,
    offset: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    stride_h: int,
    stride_w: int,
    pad_h: int,
    pad_w: int,
    dilation_h: int,
    dilation_w: int,
    groups: int,
    offset_groups: int,
    use_mask: bool,
) -> Tensor:
    """`F.deform_conv2d`. The numbers of groups must be those that the shapes imply."""
    geometry = (stride_h, stride_w), (pad_h, pad_w), (dilation_h, dilation_w)
    y = F.deform_conv2d(input, offset, weight, bias, *geometry, mask if use_mask else None)
    implied = input.shape[1] // weight.shape[1], offset.shape[1] // (2 * weight.shape[2:].numel())
    if (groups, offset_groups) != implied:
        raise RuntimeError(
            f"groups and offset_groups must be {implied}, got {(groups, offset_groups)}"
        )
    return y


def _bin_weights(
    start: Tensor, end: Tensor, bins: int, size: int, sampling_ratio: int, aligned: bool
) -> Tensor:
    """Along one axis, each pixel's share of each bin of each region: (regions, bins, size)."""

    def up_to(count: int) -> Tensor:
        return flow.arange(count, dtype=start.dtype, device=start.device)

    width = ((end - start) if aligned else (end - start).clamp(min=1)).view(-1, 1, 1) / bins
    counts = flow.full_like(width, sampling_ratio) if sampling_ratio > 0 else width.ceil()
    samples, divisor = up_to(max(int(counts.max()), 0)), counts.clamp(min=1)
    points = start.view(-1, 1, 1) + width * (up_to(bins)[:, None] + (samples + 0.5) / divisor)
    shares = ((points >= -1) & (points <= size) & (samples < counts)) / divisor
    distances = (points.clamp(0, size - 1).unsqueeze(-1) - up_to(size)).abs()
    return ((1 - distances).relu() * shares.unsqueeze(-1)).sum(2)


@low_level
def roi_align(
    x: Tensor,
    rois: Tensor,
    spatial_scale: float,
    pooled_h: int,
    pooled_w: int,
    sampling_ratio: int,
    aligned: bool,
) -> Tensor:
    """Average bilinear samples in a grid of bins over each region (He et al., 2017).

    A row of `rois` is (image, left, top, right, bottom). A bin has `sampling_ratio` samples each
    way or, if that is not positive, one for each pixel. `aligned` moves them back by half a pixel.
    """
    check_rank("x", x, 4)
    check_shape("rois", rois, (*rois.shape[:1], 5))
    check_positive("pooled_h and pooled_w", (pooled_h, pooled_w))
    owners, wide = rois[:, 0].long(), x._upcast()
    if not rois.isfinite().all() or ((owners < 0) | (owners >= len(x))).any():
        raise IndexError(f"rois must be finite, and name images from 0 to {len(x) - 1}")
    boxes = rois.detach()[:, 1:].to(wide.dtype) * spatial_scale - 0.5 * aligned
    _, channels, height, width = x.shape
    pooled = [wide[:0, :, :1, :1].expand(0, channels, pooled_h, pooled_w)]
    for number, image in enumerate(wide.unbind()):
        own = boxes[owners == number]
        for part in own.split(_REGIONS_AT_ONCE) if len(own) else ():
            left, top, right, bottom = part.unbind(1)
            rows = _bin_weights(top, bottom, pooled_h, height, sampling_ratio, aligned)
            columns = _bin_weights(left, right, pooled_w, width, sampling_ratio, aligned)
            strips = flow.einsum("rph,chw->rcpw", rows, image)
            pooled.append(flow.einsum("rcpw,rqw->rcpq", strips, columns))
    return flow.cat(pooled)[owners.argsort(stable=True).argsort()].to(x.dtype)
