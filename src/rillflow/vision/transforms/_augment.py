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
from rillflow.vision.transforms import _words
from rillflow.vision.transforms import functional as F
from rillflow.vision.transforms._base import (
    Transform,
    dice,
    follows_torchvision,
    philox_dice,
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
from rillflow.vision.transforms._memory import Words, picture_of, word_of, words_of
from rillflow.vision.transforms._words import LEVELS, look_up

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


_ON_WORDS: dict[str, Callable[[Words, Any], Words]] = {
    "brightness": _words.brighten,
    "colour": _words.saturate,
    "contrast": _words.add_contrast,
    "sharpness": _words.sharpen,
    "autocontrast": lambda words, _: _words.autocontrast(words),
    "equalize": lambda words, _: _words.equalize(words),
    "invert": lambda words, _: look_up(words, 255 - LEVELS),
    "posterize": lambda words, bits: look_up(words, LEVELS & -(1 << 8 - bits)),
    "solarize": lambda words, level: look_up(words, np.where(level > LEVELS, LEVELS, 255 - LEVELS)),
    "brighten shadows": lambda words, amount: look_up(words, LEVELS + amount * (LEVELS < 128)),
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


def _apply_to_words(
    name: str, words: Words, amount: float, interpolation: Interpolation, fill: tuple[int, ...]
) -> Words:
    if name in _ON_WORDS:
        return _ON_WORDS[name](words, amount)
    if (filter := pillow_filter(name, interpolation)) not in _words.REACHES or len(fill) != 3:
        return words_of(apply(name, picture_of(words), amount, interpolation, fill))
    centre = words.shape[1] / 2, words.shape[0] / 2
    matrix = inverse_map(centre, -amount) if name == "rotate" else _matrix(name, amount)
    return _words.warp(words, matrix, filter, word_of(fill))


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
            step = dice().randrange(self.num_magnitude_bins) if step is None else step
            return (luck := dice()).choice(("identity", *_SHARED)), step, luck.choice((-1, 1))
        name = (luck := dice()).choice(("identity", *_SIGNED, *_UNSIGNED, *_WITHOUT_STRENGTH))
        if step is None:
            step = luck.randrange(self.num_magnitude_bins) if name in _SIGNED + _UNSIGNED else 0
        sign = luck.choice((1, -1)) if name in _SIGNED else 1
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
        luck = philox_dice()
        for name in luck.choices(self.OPERATIONS, k=int(self.n)):
            if luck.random() < self.p:
                strength = (
                    luck.uniform(0, self.m) if self.mstd > 100 else luck.gauss(self.m, self.mstd)
                )
                share = min(max(strength, 0), self.mmax) / 10
                amount = self.amount(name, size, share, luck.choice((-1, 1)))
                yield name, amount, luck.choice(self.interpolations)

    def forward(self, img: Image.Image) -> Image.Image:
        if not isinstance(img, Image.Image):
            raise TypeError(f"auto_augment: expected a Pillow picture, not {type(img).__name__}")
        for name, amount, interpolation in self._draw(img.size):
            img = apply(name, img, amount, interpolation, self.fill)
        return img

    def _on_words(self, words: Words) -> Words:
        for name, amount, interpolation in self._draw((words.shape[1], words.shape[0])):
            words = _apply_to_words(name, words, amount, interpolation, self.fill)
        return words
