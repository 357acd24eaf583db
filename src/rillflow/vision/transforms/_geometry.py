"""Resizing, cutting, padding and warping, of pictures and of tensors."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from rillflow import _operators as flow
from rillflow._core.annotations import Ints, Tensor
from rillflow._core.checks import as_ints, check_choice, check_positive, describe
from rillflow._core.dtype import float32, float64, uint8
from rillflow.nn import functional as F
from rillflow.vision.transforms import _pillow
from rillflow.vision.transforms._conversion import Picture, dimensions

Fill = float | Sequence[float] | None
Points = Sequence[Sequence[float]]

_PADDING_MODES = ("constant", "edge", "reflect", "symmetric")


class InterpolationMode(Enum):
    """How neighbouring pixels are weighed."""

    NEAREST = "nearest"
    NEAREST_EXACT = "nearest-exact"
    BILINEAR = "bilinear"
    BICUBIC = "bicubic"
    BOX = "box"
    HAMMING = "hamming"
    LANCZOS = "lanczos"


NEAREST, BILINEAR = InterpolationMode.NEAREST, InterpolationMode.BILINEAR
Interpolation = InterpolationMode | int
"""A mode, or Pillow's number for one."""


def mode_of(name: str, interpolation: Any) -> InterpolationMode:
    if isinstance(interpolation, InterpolationMode):
        return interpolation
    if interpolation in [mode.value for mode in InterpolationMode]:
        return InterpolationMode(interpolation)
    if isinstance(interpolation, int) and interpolation in list(Image.Resampling):
        return InterpolationMode[Image.Resampling(interpolation).name]
    raise TypeError(f"{name}: interpolation must be an InterpolationMode, got {interpolation!r}")


def pillow_filter(name: str, interpolation: Interpolation) -> Image.Resampling:
    return Image.Resampling[mode_of(name, interpolation).name.removesuffix("_EXACT")]


def _sizes(name: str, size: Ints) -> tuple[int, ...]:
    sizes = as_ints(f"{name}: size", int(size) if isinstance(size, float) else size)
    if len(sizes) not in (1, 2):
        raise ValueError(f"{name}: size must be one number or (height, width), got {size}")
    check_positive(f"{name}: size", sizes, ValueError)
    return sizes


def height_and_width(name: str, size: Ints) -> tuple[int, int]:
    sizes = _sizes(name, size)
    return sizes[0], sizes[-1]


def _levels(name: str, fill: Fill, channels: int) -> list[float]:
    given: Any = 0 if fill is None else fill
    levels = [given] if isinstance(given, numbers.Real) else given
    if not isinstance(levels, list | tuple):
        raise TypeError(f"{name}: fill must be a number or a sequence, got {describe(fill)}")
    if len(levels) not in (1, channels):
        raise ValueError(f"{name}: fill needs 1 or {channels} numbers for this picture, got {fill}")
    return list(levels) * (channels // len(levels))


def colour(name: str, fill: Fill, img: Image.Image) -> Any:
    """A fill as Pillow wants it."""
    kind = float if img.mode == "F" else int
    levels = tuple(map(kind, _levels(name, fill, len(img.getbands()))))
    return levels if len(levels) > 1 else levels[0]


def on_float_batch(function: Callable[[Tensor], Tensor], img: Tensor) -> Tensor:
    """Apply a function of (batch, channels, height, width) floats to a tensor of any type."""
    batch = img.reshape(-1, *dimensions("", img))
    result = function(batch if img.dtype in (float32, float64) else batch.float())
    if not img.is_floating_point():
        result = (result.clamp(0, 255) if img.dtype is uint8 else result).round()
    return result.to(img.dtype).reshape(*img.shape[:-2], *result.shape[-2:])


def _scaled(height: int, width: int, shorter: int, limit: int | None) -> tuple[int, int]:
    longer = int(shorter * max(height, width) / min(height, width))
    if limit is not None and limit <= shorter:
        raise ValueError(f"resize: max_size must exceed the size, {shorter}, got {limit}")
    if limit is not None and longer > limit:
        shorter, longer = int(limit * shorter / longer), limit
    return (longer, shorter) if width <= height else (shorter, longer)


def new_size(img: Any, size: Ints, max_size: int | None) -> tuple[int, ...]:
    old, new = dimensions("resize", img)[1:], _sizes("resize", size)
    check_positive("resize: the picture's size", old, ValueError)
    if len(new) == 2 and max_size is not None:
        raise ValueError(f"resize: max_size goes with the size of one side, got size {size}")
    return new if len(new) == 2 else _scaled(*old, new[0], max_size)


def resize(
    img: Picture,
    size: Ints,
    interpolation: Interpolation = BILINEAR,
    max_size: int | None = None,
    antialias: bool | None = True,
) -> Picture:
    """Resize to (height, width), or the shorter side to one size and the longer to `max_size`.

    Pillow pictures are always antialiased.

    >>> resize(Image.new("RGB", (500, 375)), 224).size
    (298, 224)
    """
    new, mode = new_size(img, size, max_size), mode_of("resize", interpolation).value
    if new == dimensions("resize", img)[1:]:
        return img
    if isinstance(img, Image.Image):
        return _pillow.resize(img, new[0], new[1], pillow_filter("resize", interpolation))
    smooth = bool(antialias) and not mode.startswith("nearest")
    return on_float_batch(lambda x: F.interpolate(x, new, mode=mode, antialias=smooth), img)


def crop(img: Picture, top: int, left: int, height: int, width: int) -> Picture:
    """Cut out a rectangle. What lies outside the picture is black."""
    _, rows, columns = dimensions("crop", img)
    if min(height, width) < 0:
        raise ValueError(f"crop: height and width must not be negative, got {height} and {width}")
    if isinstance(img, Image.Image):
        return img.crop((left, top, left + width, top + height))
    beyond = [max(0, n) for n in (-left, left + width - columns, -top, top + height - rows)]
    if any(beyond):
        img, left, top = F.pad(img, beyond), max(left, 0), max(top, 0)
    return img[..., top : top + height, left : left + width]


def central_part(img: Any, output_size: Ints) -> tuple[int, int, int, int]:
    height, width = height_and_width("center_crop", output_size)
    _, rows, columns = dimensions("center_crop", img)
    top, left = (round(n / 2) if n >= 0 else -(-n // 2) for n in (rows - height, columns - width))
    return top, left, height, width


def center_crop(img: Picture, output_size: Ints) -> Picture:
    """Cut out the middle. A picture that is too small is padded with black."""
    return crop(img, *central_part(img, output_size))


def resized_crop(
    img: Picture,
    top: int,
    left: int,
    height: int,
    width: int,
    size: Ints,
    interpolation: Interpolation = BILINEAR,
    antialias: bool | None = True,
) -> Picture:
    """`crop`, and then `resize`."""
    _, rows, columns = dimensions("resized_crop", img)
    new, box = _sizes("resized_crop", size), (left, top, left + width, top + height)
    inside = 0 <= left < box[2] <= columns and 0 <= top < box[3] <= rows
    if isinstance(img, Image.Image) and inside and len(new) == 2 and type(sum(box)) is int:
        filter = pillow_filter("resized_crop", interpolation)
        return _pillow.resize(img, new[0], new[1], filter, box)
    return resize(crop(img, top, left, height, width), size, interpolation, antialias=antialias)


def five_crop(img: Picture, size: Ints) -> tuple[Picture, ...]:
    """The four corners, row by row, and the middle."""
    height, width = height_and_width("five_crop", size)
    _, rows, columns = dimensions("five_crop", img)
    if height > rows or width > columns:
        raise ValueError(f"five_crop: size {size} must fit in the picture's {(rows, columns)}")
    corners = [
        crop(img, y, x, height, width) for y in (0, rows - height) for x in (0, columns - width)
    ]
    return tuple(corners) + (center_crop(img, size),)  # noqa: RUF005  # mypy fails on a star here.


def ten_crop(img: Picture, size: Ints, vertical_flip: bool = False) -> tuple[Picture, ...]:
    """`five_crop` of the picture, and of its mirror image."""
    return five_crop(img, size) + five_crop(vflip(img) if vertical_flip else hflip(img), size)


def hflip(img: Picture) -> Picture:
    """Swap left and right."""
    dimensions("hflip", img)
    return ImageOps.mirror(img) if isinstance(img, Image.Image) else img.flip(-1)


def vflip(img: Picture) -> Picture:
    """Swap top and bottom."""
    dimensions("vflip", img)
    return ImageOps.flip(img) if isinstance(img, Image.Image) else img.flip(-2)


def margins(padding: Ints) -> tuple[int, ...]:
    """Left, top, right and bottom."""
    if len(amounts := as_ints("pad: padding", padding)) not in (1, 2, 4):
        raise ValueError(f"pad: padding must have 1, 2 or 4 numbers, got {padding}")
    return amounts * (4 // len(amounts))


def pad(img: Picture, padding: Ints, fill: Fill = 0, padding_mode: str = "constant") -> Picture:
    """Pad all sides alike, by (sideways, up and down), or by (left, top, right, bottom).

    `padding_mode` is "constant", "edge", "reflect" or "symmetric". Negative amounts cut.
    """
    channels, rows, columns = dimensions("pad", img)
    check_choice("pad: padding_mode", padding_mode, _PADDING_MODES)
    left, top, right, bottom = margins(padding)
    if padding_mode != "constant":
        down = _padded_positions(rows, top, bottom, padding_mode)
        across = _padded_positions(columns, left, right, padding_mode)
        if isinstance(img, Tensor):
            return img[..., down.tolist(), :][..., across.tolist()]
        pixels = np.asarray(img)[down][:, across]
        result = img.crop((0, 0, len(across), len(down)))  # It has the mode and the palette.
        result.frombytes(Image.fromarray(pixels).tobytes())
        return result
    if isinstance(img, Image.Image):
        return ImageOps.expand(img, (left, top, right, bottom), colour("pad", fill, img))
    sides, levels = (left, right, top, bottom), _levels("pad", fill, channels)
    if len(set(levels)) == 1:
        return F.pad(img, sides, value=levels[0])
    planes = zip(img.unbind(-3), levels, strict=True)
    return flow.stack([F.pad(plane, sides, value=level) for plane, level in planes], -3)


def _padded_positions(size: int, before: int, after: int, mode: Any) -> np.ndarray:
    kept = np.arange(max(-before, 0), size - max(-after, 0))
    if not kept.size:
        raise ValueError(f"pad: padding of {before} and {after} leaves nothing of {size} pixels")
    return np.pad(kept, (max(before, 0), max(after, 0)), mode)


def erase(img: Tensor, i: int, j: int, h: int, w: int, v: Any, inplace: bool = False) -> Tensor:
    """Put `v` in the rectangle of `h` by `w` whose top left corner is at row `i`, column `j`."""
    if not isinstance(img, Tensor):
        raise TypeError(f"erase: expected a tensor, got {describe(img)}")
    result = img if inplace else img.clone()
    result[..., i : i + h, j : j + w] = v
    return result


def warp(
    name: str,
    img: Picture,
    matrix: Sequence[float],
    interpolation: Interpolation,
    fill: Fill,
    size: tuple[int, int] | None = None,
) -> Picture:
    """Read each pixel from where a map sends it: six numbers, or eight for a perspective.

    Only tensors take a `size` of their own.
    """
    channels, rows, columns = dimensions(name, img)
    mode = mode_of(name, interpolation).value
    modes = ("nearest", "bilinear", "bicubic")
    check_choice(f"{name}: interpolation", mode, modes[:2] if isinstance(img, Tensor) else modes)
    if isinstance(img, Image.Image):
        filter, paint = pillow_filter(name, interpolation), colour(name, fill, img)
        if len(matrix) == 6:
            return _pillow.warp(img, matrix, filter, paint)
        return img.transform(img.size, Image.Transform.PERSPECTIVE, matrix, filter, fillcolor=paint)
    y, x = np.indices(size or (rows, columns)) + 0.5
    projection = np.reshape([*matrix, 0, 0][:8] + [1], (3, 3))  # noqa: RUF005
    places = np.stack([x, y, np.ones_like(x)], -1) @ projection.T
    places = places[..., :2] / places[..., 2:] / (columns / 2, rows / 2) - 1

    def sample(batch: Tensor) -> Tensor:
        grid = batch.new_tensor(places).expand(len(batch), -1, -1, -1)
        result = F.grid_sample(batch, grid, mode, align_corners=False)
        if fill is None:
            return result
        cover = F.grid_sample(flow.ones_like(batch[:, :1]), grid, mode, align_corners=False)
        background = batch.new_tensor(_levels(name, fill, channels)).view(-1, 1, 1)
        return result * cover + (1 - cover) * background

    return on_float_batch(sample, img)


def inverse_map(
    centre: Sequence[float],
    angle: float,
    shift: Sequence[float] = (0, 0),
    scale: float = 1,
    shear: Sequence[float] = (0, 0),
) -> list[float]:
    """What undoes shearing, scaling and turning clockwise about a centre, and then shifting."""
    turn, lean_x, lean_y = map(math.radians, (angle, *shear))
    # Rounded, so that a quarter turn is exact.
    cos, sin = round(math.cos(turn), 15), round(math.sin(turn), 15)
    tan_x, tan_y = math.tan(lean_x), math.tan(lean_y)
    (x, y), matrix = (centre[0] + shift[0], centre[1] + shift[1]), []
    for (p, q), middle in zip([(1 + tan_x * tan_y, tan_x), (tan_y, 1)], centre, strict=True):
        a, b = (p * cos - q * sin) / scale, (p * sin + q * cos) / scale
        matrix += [float(a), float(b), float(middle - (a * x + b * y))]
    return matrix


def _pair(name: str, value: Any) -> Sequence[float]:
    if not isinstance(value, list | tuple):
        raise TypeError(f"{name} must be a pair of numbers, got {describe(value)}")
    if len(value) != 2:
        raise ValueError(f"{name} must be a pair of numbers, got {value}")
    return value


def _centre(name: str, img: Any, center: Sequence[float] | None) -> Sequence[float]:
    _, rows, columns = dimensions(name, img)
    return (columns / 2, rows / 2) if center is None else _pair(f"{name}: center", center)


def affine_map(
    img: Any, angle: float, translate: Any, scale: float, shear: Any, center: Sequence[float] | None
) -> list[float]:
    check_positive("affine: scale", scale, ValueError)
    leans = (shear, 0) if isinstance(shear, int | float) else tuple(shear) * (1 + (len(shear) == 1))
    shift, centre = _pair("affine: translate", translate), _centre("affine", img, center)
    return inverse_map(centre, angle, shift, scale, _pair("affine: shear", leans))


def affine(
    img: Picture,
    angle: float,
    translate: Sequence[float],
    scale: float,
    shear: float | Sequence[float],
    interpolation: Interpolation = NEAREST,
    fill: Fill = None,
    center: Sequence[float] | None = None,
) -> Picture:
    """Shear, scale and turn clockwise about `center`, and shift. Angles are in degrees."""
    matrix = affine_map(img, angle, translate, scale, shear, center)
    return warp("affine", img, matrix, interpolation, fill)


def rotation_map(
    img: Any, angle: float, expand: bool, center: Sequence[float] | None
) -> tuple[list[float], tuple[int, int] | None]:
    """The inverse map, and with `expand` the result's size."""
    matrix, size = inverse_map(_centre("rotate", img, center), -angle), None
    if expand:
        old, inverse = np.array(dimensions("rotate", img)[:0:-1]), np.reshape(matrix, (2, 3))
        corners = (old * [(0, 0), (0, 1), (1, 0), (1, 1)] @ inverse[:, :2].T + inverse[:, 2]).round(
            4
        )
        new = (np.ceil(corners.max(0)) - np.floor(corners.min(0))).astype(int)
        inverse[:, 2] -= inverse[:, :2] @ (new - old) / 2
        matrix, size = inverse.ravel().tolist(), (int(new[1]), int(new[0]))
    return matrix, size


def rotate(
    img: Picture,
    angle: float,
    interpolation: Interpolation = NEAREST,
    expand: bool = False,
    center: Sequence[float] | None = None,
    fill: Fill = None,
) -> Picture:
    """Turn anticlockwise by degrees. `expand` enlarges the result, to hold all of the picture."""
    if not isinstance(angle, numbers.Real):
        raise TypeError(f"rotate: angle must be a number, got {describe(angle)}")
    matrix, size = rotation_map(img, angle, expand, center)
    if isinstance(img, Image.Image) and (expand or mode_of("rotate", interpolation) is NEAREST):
        middle: Any = center and tuple(center)
        filter, paint = pillow_filter("rotate", interpolation), colour("rotate", fill, img)
        return img.rotate(angle, filter, expand, middle, fillcolor=paint)
    return warp("rotate", img, matrix, interpolation, fill, size)


def perspective_map(startpoints: Points, endpoints: Points) -> list[float]:
    if np.shape(startpoints) != (4, 2) or np.shape(endpoints) != (4, 2):
        raise ValueError(f"perspective: expected four points twice, got {startpoints}, {endpoints}")
    equations = []
    for (u, v), (x, y) in zip(startpoints, endpoints, strict=True):
        equations += [[x, y, 1, 0, 0, 0, -u * x, -u * y], [0, 0, 0, x, y, 1, -v * x, -v * y]]
    solution = np.linalg.lstsq(np.array(equations, float), np.ravel(startpoints).astype(float))[0]
    return [float(x) for x in solution.astype(np.float32)]


def perspective(
    img: Picture,
    startpoints: Points,
    endpoints: Points,
    interpolation: Interpolation = BILINEAR,
    fill: Fill = None,
) -> Picture:
    """Warp so that four (x, y) points move to four others."""
    return warp("perspective", img, perspective_map(startpoints, endpoints), interpolation, fill)
