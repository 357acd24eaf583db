"""Transforms that cut, move or erase at random places."""

from __future__ import annotations

import math
import random
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from rillflow._core.annotations import Ints, Tensor
from rillflow._core.checks import check_positive, check_probability, describe
from rillflow._ops.random.draws import randn
from rillflow.vision.transforms import _packed_rgb
from rillflow.vision.transforms import functional as F
from rillflow.vision.transforms._base import (
    Range,
    Transform,
    current_rng,
    follows_torchvision,
    transform,
)
from rillflow.vision.transforms._conversion import dimensions
from rillflow.vision.transforms._fixed import Sized
from rillflow.vision.transforms._geometry import (
    BILINEAR,
    NEAREST,
    Fill,
    Interpolation,
    height_and_width,
    pillow_filter,
)
from rillflow.vision.transforms._memory import PackedRGB
from rillflow.vision.transforms._random_apply import RandomlyApplied

__all__ = [
    "RandomAffine", "RandomCrop", "RandomErasing", "RandomPerspective", "RandomResizedCrop",
    "RandomRotation",
]  # fmt: skip

Box = tuple[int, int, int, int]
"""Top, left, height and width."""

_ATTEMPTS = 10


def _sides(rng: random.Random, area: int, scale: Range, ratio: Range) -> Iterator[tuple[int, int]]:
    """Random candidates for two sides, with an area within `scale` and an aspect within `ratio`."""
    for _ in range(_ATTEMPTS):
        size = area * rng.uniform(*scale)
        aspect = ratio[0] * (ratio[1] / ratio[0]) ** rng.random()
        yield round(math.sqrt(size * aspect)), round(math.sqrt(size / aspect))


def _anywhere(rng: random.Random, rows: int, columns: int, height: int, width: int) -> Box:
    return rng.randint(0, rows - height), rng.randint(0, columns - width), height, width


def _part(rows: int, columns: int, scale: Range, ratio: Range) -> Box:
    for width, height in _sides(rng := current_rng(), rows * columns, scale, ratio):
        if 0 < width <= columns and 0 < height <= rows:
            return _anywhere(rng, rows, columns, height, width)
    # No attempt fitted, so take the largest central part of an allowed aspect.
    width, height = min(columns, round(rows * max(ratio))), min(rows, round(columns / min(ratio)))
    return (rows - height) // 2, (columns - width) // 2, height, width


def _patch_size(
    rng: random.Random, rows: int, columns: int, scale: Range, ratio: Range
) -> tuple[int, int] | None:
    attempts = _sides(rng, rows * columns, scale, ratio)
    return next(((tall, wide) for tall, wide in attempts if tall < rows and wide < columns), None)


def patch(rng: random.Random, rows: int, columns: int, scale: Range, ratio: Range) -> Box | None:
    """A rectangle to erase, if one is found that fits."""
    size = _patch_size(rng, rows, columns, scale, ratio)
    return size and _anywhere(rng, rows, columns, *size)


@transform
class RandomCrop(Sized):
    """Cuts out a random part, after any `padding`."""

    padding: Ints | None = None
    pad_if_needed: bool = False
    fill: Fill = 0
    padding_mode: str = "constant"

    @staticmethod
    def get_params(img: Any, output_size: tuple[int, int]) -> Box:
        """The part's top, left, height and width."""
        size = dimensions("RandomCrop", img)[1:]
        if size[0] < output_size[0] or size[1] < output_size[1]:
            raise ValueError(f"RandomCrop: size {output_size} must fit in the picture's {size}")
        if follows_torchvision() and tuple(size) == tuple(output_size):
            return 0, 0, *output_size
        return _anywhere(current_rng(), *size, *output_size)

    def forward(self, img: Any) -> Any:
        if self.padding is not None:
            img = F.pad(img, self.padding, self.fill, self.padding_mode)
        _, rows, columns = dimensions(self._name, img)
        lacking = max(self.size[1] - columns, 0), max(self.size[0] - rows, 0)
        if self.pad_if_needed and any(lacking):
            img = F.pad(img, lacking, self.fill, self.padding_mode)
        return F.crop(img, *self.get_params(img, self.size))


@transform
class RandomResizedCrop(Sized):
    """Resizes a random part, with a share of the area in `scale` and an aspect in `ratio`."""

    scale: Range = (0.08, 1.0)
    ratio: Range = (3 / 4, 4 / 3)
    interpolation: Interpolation = BILINEAR
    antialias: bool | None = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_positive(f"{self._name}: ratio", self._range("ratio")[0], ValueError)
        if self._range("scale")[0] < 0:
            raise ValueError(f"{self._name}: scale must be two shares, got {self.scale}")

    @staticmethod
    def get_params(img: Any, scale: Range, ratio: Range) -> Box:
        """The part's top, left, height and width."""
        return _part(*dimensions("RandomResizedCrop", img)[1:], scale, ratio)

    def forward(self, img: Any) -> Any:
        box = self.get_params(img, self.scale, self.ratio)
        return F.resized_crop(img, *box, self.size, self.interpolation, self.antialias)

    def _on_packed(self, pixels: PackedRGB) -> PackedRGB:
        rows, columns = pixels.shape
        top, left, height, width = _part(rows, columns, self.scale, self.ratio)
        size = height_and_width("resized_crop", self.size)
        filter = pillow_filter("resized_crop", self.interpolation)
        return _packed_rgb.resize(pixels, *size, filter, (left, top, left + width, top + height))


@transform
class RandomRotation(Transform):
    """Turns by an angle from `degrees`, which is (low, high) or the most in either direction."""

    degrees: Any
    interpolation: Interpolation = NEAREST
    expand: bool = False
    center: Sequence[float] | None = None
    fill: Fill = 0

    def __post_init__(self) -> None:
        self.degrees = self._range("degrees")

    @staticmethod
    def get_params(degrees: Range) -> float:
        """An angle."""
        return current_rng().uniform(*degrees)

    def forward(self, img: Any) -> Any:
        angle = self.get_params(self.degrees)
        return F.rotate(img, angle, self.interpolation, self.expand, self.center, self.fill)


@transform
class RandomAffine(Transform):
    """Turns, shifts by up to shares of (width, height), scales and shears, by random amounts.

    `shear` is the most degrees along x, or their range, or the ranges along x and along y in one.
    """

    degrees: Any
    translate: Range | None = None
    scale: Range | None = None
    shear: Any = None
    interpolation: Interpolation = NEAREST
    fill: Fill = 0
    center: Sequence[float] | None = None

    def __post_init__(self) -> None:
        self.degrees = self._range("degrees")
        for share in self.translate or ():
            check_probability("RandomAffine: translate", share, ValueError)
        if self.scale is not None:
            check_positive("RandomAffine: scale", self._range("scale")[0], ValueError)
        if self.shear is not None and np.size(self.shear) != 4:
            self.shear = self._range("shear")

    @staticmethod
    def get_params(
        degrees: Range,
        translate: Range | None,
        scale_ranges: Range | None,
        shears: Sequence[float] | None,
        img_size: Sequence[int],
    ) -> tuple[float, tuple[int, ...], float, Range]:
        """An angle, a shift, a scale and two angles of shear, for a (width, height)."""
        draw, leans = current_rng().uniform, [*(shears or ()), 0, 0, 0, 0]
        reaches = np.multiply(translate or 0, img_size).tolist()
        if follows_torchvision():  # It draws the angle first, and nothing for what is not given.
            angle = draw(*degrees)
            shift = tuple(round(draw(-reach, reach)) if translate else 0 for reach in reaches)
            scale = draw(*scale_ranges) if scale_ranges else 1.0
            across, down = (draw(*x) if (x := (shears or ())[i : i + 2]) else 0.0 for i in (0, 2))
            return angle, shift, scale, (across, down)
        shift = tuple(round(draw(-reach, reach)) for reach in reaches)
        shear = draw(*leans[:2]), draw(*leans[2:4])
        return draw(*degrees), shift, draw(*scale_ranges or (1, 1)), shear

    def forward(self, img: Any) -> Any:
        size = F.get_image_size(img)
        amounts = self.get_params(self.degrees, self.translate, self.scale, self.shear, size)
        return F.affine(img, *amounts, self.interpolation, self.fill, self.center)


@transform
class RandomPerspective(RandomlyApplied):
    """Pulls each corner inwards by up to a share of the way to the middle, with probability `p`."""

    distortion_scale: float = 0.5
    p: float = 0.5
    interpolation: Interpolation = BILINEAR
    fill: Fill = 0

    @staticmethod
    def get_params(width: int, height: int, distortion_scale: float) -> tuple[Any, Any]:
        """The four corners, and where they move to."""
        draw, last = current_rng().randint, np.array([width - 1, height - 1])
        corners = np.array([(0, 0), (1, 0), (1, 1), (0, 1)])
        reaches = [int(distortion_scale * (size // 2)) for size in (width, height)]
        pulls = np.array([[draw(0, reach) for reach in reaches] for _ in corners])
        if follows_torchvision():  # It counts from the left and the top at every corner.
            pulls = np.where(corners, reaches - pulls, pulls)
        return (corners * last).tolist(), (corners * last + pulls * (1 - 2 * corners)).tolist()

    def _change(self, img: Any) -> Any:
        width, height = F.get_image_size(img)
        points = self.get_params(width, height, self.distortion_scale)
        return F.perspective(img, *points, self.interpolation, self.fill)


@transform
class RandomErasing(RandomlyApplied):
    """Covers a random rectangle of a tensor, with probability `p` (Zhong et al., 2020).

    `value` is a level, one for each channel, or "random" for standard normal noise.
    """

    p: float = 0.5
    scale: Range = (0.02, 0.33)
    ratio: Range = (0.3, 3.3)
    value: Any = 0
    inplace: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_positive("RandomErasing: ratio", self._range("ratio")[0], ValueError)
        for share in self._range("scale"):
            check_probability("RandomErasing: scale", share, ValueError)
        if isinstance(self.value, str) and self.value != "random":
            raise ValueError(f"RandomErasing: value must be levels or 'random', got {self.value!r}")

    @staticmethod
    def get_params(
        img: Tensor, scale: Range, ratio: Range, value: Sequence[float] | None = None
    ) -> tuple[int, int, int, int, Tensor]:
        """The arguments for `functional.erase`. No `value` means noise."""
        channels, rows, columns = dimensions("RandomErasing", img)
        if value is not None and len(value) not in (1, channels):
            raise ValueError(f"RandomErasing: value needs 1 or {channels} levels, got {value}")
        if (size := _patch_size(rng := current_rng(), rows, columns, scale, ratio)) is None:
            return 0, 0, rows, columns, img
        if value is None:
            cover = randn(channels, *size, device=img.device)
        else:
            cover = img.new_tensor(value).view(-1, 1, 1)
        return *_anywhere(rng, rows, columns, *size), cover

    def _change(self, img: Tensor) -> Tensor:
        value = None if isinstance(self.value, str) else np.ravel(self.value).tolist()
        return F.erase(img, *self.get_params(img, self.scale, self.ratio, value), self.inplace)

    def forward(self, img: Any) -> Any:
        if not isinstance(img, Tensor):
            raise TypeError(f"RandomErasing: expected a tensor, got {describe(img)}")
        return super().forward(img)
