"""RandAugment (Cubuk et al., 2020) and TrivialAugment (Müller and Hutter, 2021).

torchvision and timm each have their own reading of how strong an operation is. Both are here.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import numpy as np
from PIL import Image

from rillflow._core.annotations import Tensor
from rillflow._core.checks import check_not_negative
from rillflow.vision.transforms import _packed_rgb
from rillflow.vision.transforms import functional as F
from rillflow.vision.transforms._base import (
    Transform,
    current_rng,
    follows_torchvision,
    philox_rng,
    transform,
)
from rillflow.vision.transforms._geometry import (
    NEAREST,
    Fill,
    Interpolation,
    inverse_map,
    pillow_filter,
    warp,
)
from rillflow.vision.transforms._memory import PackedRGB, packed_colour, packed_pixels, picture_of
from rillflow.vision.transforms._packed_rgb import LEVELS, look_up

__all__ = ["RandAugment", "TrivialAugmentWide"]

_ENHANCERS: dict[str, Callable[[Any, float], Any]] = {
    "brightness": F.adjust_brightness,
    "colour": F.adjust_saturation,
    "contrast": F.adjust_contrast,
    "sharpness": F.adjust_sharpness,
}
_PLAIN: dict[str, Callable[[Any], Any]] = {
    "autocontrast": F.autocontrast,
    "equalize": F.equalize,
    "invert": F.invert,
    "identity": lambda img: img,
}
_MATRIX_ENTRIES = {"shear x": 1, "shift x": 2, "shear y": 3, "shift y": 5}
_SHARED = (
    "autocontrast",
    "equalize",
    "rotate",
    "posterize",
    "solarize",
    *_ENHANCERS,
    *_MATRIX_ENTRIES,
)
# The same operations, in torchvision's order.
_SIGNED = "shear x", "shear y", "shift x", "shift y", "rotate", *_ENHANCERS
_UNSIGNED, _WITHOUT_STRENGTH = ("posterize", "solarize"), ("autocontrast", "equalize")


def _brighten_shadows(img: Image.Image, amount: float) -> Image.Image:
    table = [min(level + int(amount), 255) if level < 128 else level for level in range(256)]
    return img.point(table * len(img.getbands()))


_TONES: dict[str, Callable[[Any, Any], Any]] = {
    **_ENHANCERS,
    "posterize": F.posterize,
    "solarize": F.solarize,
    "brighten shadows": _brighten_shadows,
}


_ON_PACKED: dict[str, Callable[[PackedRGB, Any], PackedRGB]] = {
    "brightness": _packed_rgb.brighten,
    "colour": _packed_rgb.saturate,
    "contrast": _packed_rgb.add_contrast,
    "sharpness": _packed_rgb.sharpen,
    "autocontrast": lambda pixels, _: _packed_rgb.autocontrast(pixels),
    "equalize": lambda pixels, _: _packed_rgb.equalize(pixels),
    "invert": lambda pixels, _: look_up(pixels, 255 - LEVELS),
    "posterize": lambda pixels, bits: look_up(pixels, LEVELS & -(1 << 8 - bits)),
    "solarize": lambda pixels, level: look_up(
        pixels, np.where(level > LEVELS, LEVELS, 255 - LEVELS)
    ),
    "brighten shadows": lambda pixels, amount: look_up(pixels, LEVELS + amount * (LEVELS < 128)),
}


def _matrix(name: str, amount: float) -> list[float]:
    matrix = [1.0, 0.0, 0.0, 0.0, 1.0, 0.0]
    matrix[_MATRIX_ENTRIES[name]] = amount
    return matrix


def apply(name: str, img: Any, amount: float, interpolation: Interpolation, fill: Fill) -> Any:
    """One operation. `amount` is a factor, an angle, a slope, or pixels, bits or a level."""
    if name in _PLAIN:
        return _PLAIN[name](img)
    if name in _TONES:
        return _TONES[name](img, amount)
    if name == "rotate":
        return F.rotate(img, amount, interpolation, fill=fill)
    return warp(name, img, _matrix(name, amount), interpolation, fill)


def _apply_to_packed(
    name: str, pixels: PackedRGB, amount: float, interpolation: Interpolation, fill: tuple[int, ...]
) -> PackedRGB:
    if name in _ON_PACKED:
        return _ON_PACKED[name](pixels, amount)
    if (filter := pillow_filter(name, interpolation)) not in _packed_rgb.REACHES or len(fill) != 3:
        return packed_pixels(apply(name, picture_of(pixels), amount, interpolation, fill))
    centre = pixels.shape[1] / 2, pixels.shape[0] / 2
    matrix = inverse_map(centre, -amount) if name == "rotate" else _matrix(name, amount)
    return _packed_rgb.warp(pixels, matrix, filter, packed_colour(fill))


class _Binned(Transform):
    """Operations whose strength is one of some even steps from nothing to their `_REACHES`."""

    _REACHES: ClassVar[dict[str, float]]

    def _shift_reach(self, size: int) -> float:
        raise NotImplementedError

    def _amount(self, name: str, img: Any, share: float, sign: int) -> float:
        if name == "posterize":
            return 8 - round(share * self._REACHES[name])
        if name == "solarize":
            return (1 - share) * (1 if isinstance(img, Tensor) and img.is_floating_point() else 255)
        if name.startswith("shift"):
            return sign * int(share * self._shift_reach(F.get_image_size(img)[name == "shift y"]))
        if name in _ENHANCERS:
            return 1 + sign * share * self._REACHES["enhance"]
        return sign * share * self._REACHES.get(name.partition(" ")[0], 0)

    def _draw(self, step: int | None) -> tuple[str, int, int]:
        """An operation, a step of its strength unless that is given, and a sign."""
        if not follows_torchvision():
            step = current_rng().randrange(self.num_magnitude_bins) if step is None else step
            return (
                (rng := current_rng()).choice(("identity", *_SHARED)),
                step,
                rng.choice((-1, 1)),
            )
        name = (rng := current_rng()).choice(("identity", *_SIGNED, *_UNSIGNED, *_WITHOUT_STRENGTH))
        if step is None:
            step = rng.randrange(self.num_magnitude_bins) if name in _SIGNED + _UNSIGNED else 0
        sign = rng.choice((1, -1)) if name in _SIGNED else 1
        return name, step, -sign if name.startswith("shift") else sign

    def _operate(self, img: Any, step: int | None) -> Any:
        name, step, sign = self._draw(step)
        amount = self._amount(name, img, step / max(self.num_magnitude_bins - 1, 1), sign)
        return apply(name, img, amount, self.interpolation, self.fill)


@transform
class RandAugment(_Binned):
    """Applies `num_ops` of fourteen operations, at step `magnitude` of their strengths.

    A tensor must be of uint8. `create_transform` has timm's form of this.
    """

    _REACHES: ClassVar = {"shear": 0.3, "rotate": 30, "enhance": 0.9, "posterize": 4}

    num_ops: int = 2
    magnitude: int = 9
    num_magnitude_bins: int = 31
    interpolation: Interpolation = NEAREST
    fill: Fill = None

    def __post_init__(self) -> None:
        check_not_negative("RandAugment: num_ops", self.num_ops, ValueError)
        if not 0 <= self.magnitude < self.num_magnitude_bins:
            raise ValueError(
                f"RandAugment: magnitude must be from 0 to {self.num_magnitude_bins - 1},"
                f" got {self.magnitude}"
            )

    def _shift_reach(self, size: int) -> float:
        return size * 150 / 331

    def forward(self, img: Any) -> Any:
        for _ in range(self.num_ops):
            img = self._operate(img, self.magnitude)
        return img


@transform
class TrivialAugmentWide(_Binned):
    """Applies one of fourteen operations, at a random strength. A tensor must be of uint8."""

    _REACHES: ClassVar = {"shear": 0.99, "rotate": 135, "enhance": 0.99, "posterize": 6}

    num_magnitude_bins: int = 31
    interpolation: Interpolation = NEAREST
    fill: Fill = None

    def _shift_reach(self, size: int) -> float:
        return 32

    def forward(self, img: Any) -> Any:
        return self._operate(img, None)


@transform
class TimmRandAugment(Transform):
    """Tries `n` of fifteen operations, each with probability `p`, at a strength around `m` of 10.

    The strength has the deviation `mstd`, or is even from 0 if that exceeds 100, and is at most
    `mmax`. With `inc`, every operation does more as the strength grows.
    """

    OPERATIONS: ClassVar = "invert", "brighten shadows", *_SHARED

    interpolations: tuple[Interpolation, ...]
    fill: tuple[int, ...]
    m: float = 10
    n: float = 2
    p: float = 0.5
    mstd: float = 0
    mmax: float = 10
    inc: float = 0

    @staticmethod
    def settings(text: str) -> dict[str, float]:
        """The fields that a text like "rand-m9-mstd0.5-inc1" sets."""
        kind, *parts = text.split("-")
        found = [re.fullmatch(r"(m|n|p|mstd|mmax|inc)(\d+\.?\d*)", part) for part in parts]
        if kind != "rand" or not all(found):
            raise ValueError(
                "create_transform: auto_augment must be 'rand' with any of m, n, p, mstd, mmax and"
                f" inc, such as 'rand-m9-mstd0.5-inc1'; got {text!r}"
            )
        return {match[1]: float(match[2]) for match in found if match}

    def amount(self, name: str, size: tuple[int, int], share: float, sign: int) -> float:
        if name in _ENHANCERS:
            return max(0.1, 1 + sign * share * 0.9) if self.inc else share * 1.8 + 0.1
        if name in ("posterize", "solarize"):
            most, limit = (4, 8) if name == "posterize" else (256, 256)
            steps = min(int(share * most), limit)
            return max(most - steps, 0) if self.inc else steps
        if name == "brighten shadows":
            return min(int(share * 110), 128)
        if name.startswith("shift"):
            return sign * share * 0.45 * size[name == "shift y"]
        return sign * share * (30 if name == "rotate" else 0.3)

    def _draw(self, size: tuple[int, int]) -> Iterator[tuple[str, float, Interpolation]]:
        rng = philox_rng()
        for name in rng.choices(self.OPERATIONS, k=int(self.n)):
            if rng.random() < self.p:
                strength = (
                    rng.uniform(0, self.m) if self.mstd > 100 else rng.gauss(self.m, self.mstd)
                )
                share = min(max(strength, 0), self.mmax) / 10
                amount = self.amount(name, size, share, rng.choice((-1, 1)))
                yield name, amount, rng.choice(self.interpolations)

    def forward(self, img: Image.Image) -> Image.Image:
        if not isinstance(img, Image.Image):
            raise TypeError(f"auto_augment: expected a Pillow picture, not {type(img).__name__}")
        for name, amount, interpolation in self._draw(img.size):
            img = apply(name, img, amount, interpolation, self.fill)
        return img

    def _on_packed(self, pixels: PackedRGB) -> PackedRGB:
        for name, amount, interpolation in self._draw((pixels.shape[1], pixels.shape[0])):
            pixels = _apply_to_packed(name, pixels, amount, interpolation, self.fill)
        return pixels
