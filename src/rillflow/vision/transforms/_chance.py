"""Transforms that happen or not, and those that change colours by random amounts."""

from __future__ import annotations

import random
from collections.abc import Callable, Sequence
from typing import Any

from rillflow._core.annotations import Ints
from rillflow._core.checks import check_positive, check_probability
from rillflow.vision.transforms import _words
from rillflow.vision.transforms import functional as F
from rillflow.vision.transforms._base import Range, Transform, dice, follows_torchvision, transform
from rillflow.vision.transforms._memory import Words

__all__ = [
    "ColorJitter", "GaussianBlur", "RandomAdjustSharpness", "RandomApply", "RandomAutocontrast",
    "RandomChoice", "RandomEqualize", "RandomGrayscale", "RandomHorizontalFlip", "RandomInvert",
    "RandomOrder", "RandomPosterize", "RandomSolarize", "RandomVerticalFlip",
]  # fmt: skip

Steps = Sequence[Callable[[Any], Any]]


class Sometimes(Transform):
    """Does `_change` with probability `p`."""

    def __post_init__(self) -> None:
        check_probability(f"{self._name}: p", self.p, ValueError)

    def _change(self, img: Any) -> Any:
        raise NotImplementedError

    def _happens(self) -> bool:
        return bool(dice().random() < self.p)

    def forward(self, img: Any) -> Any:
        return self._change(img) if self._happens() else img


@transform
class _Even(Sometimes):
    p: float = 0.5


class RandomHorizontalFlip(_Even):
    """Swaps left and right, with probability `p`."""

    _change = staticmethod(F.hflip)

    def _on_words(self, words: Words) -> Words:
        return _words.copied(words[:, ::-1]) if self._happens() else words


class RandomVerticalFlip(_Even):
    """Swaps top and bottom, with probability `p`."""

    _change = staticmethod(F.vflip)

    def _on_words(self, words: Words) -> Words:
        return _words.copied(words[::-1]) if self._happens() else words


class RandomInvert(_Even):
    """Gives the negative, with probability `p`."""

    _change = staticmethod(F.invert)


class RandomAutocontrast(_Even):
    """Stretches each channel from black to white, with probability `p`."""

    _change = staticmethod(F.autocontrast)


class RandomEqualize(_Even):
    """Flattens each channel's histogram, with probability `p`."""

    _change = staticmethod(F.equalize)


@transform
class RandomGrayscale(Sometimes):
    """Takes the colour out, and keeps the number of channels, with probability `p`."""

    p: float = 0.1

    def _change(self, img: Any) -> Any:
        return F.rgb_to_grayscale(img, F.get_image_num_channels(img))


@transform
class RandomPosterize(Sometimes):
    """Keeps the highest `bits` of each level, with probability `p`."""

    bits: int
    p: float = 0.5

    def _change(self, img: Any) -> Any:
        return F.posterize(img, self.bits)


@transform
class RandomSolarize(Sometimes):
    """Inverts the levels from `threshold` up, with probability `p`."""

    threshold: float
    p: float = 0.5

    def _change(self, img: Any) -> Any:
        return F.solarize(img, self.threshold)


@transform
class RandomAdjustSharpness(Sometimes):
    """Sharpens by a factor, with probability `p`."""

    sharpness_factor: float
    p: float = 0.5

    def _change(self, img: Any) -> Any:
        return F.adjust_sharpness(img, self.sharpness_factor)


def _in_turn(steps: Steps, img: Any) -> Any:
    for step in steps:
        img = step(img)
    return img


@transform
class RandomApply(Sometimes):
    """Applies all the transforms, with probability `p`."""

    transforms: Steps
    p: float = 0.5

    def _change(self, img: Any) -> Any:
        return _in_turn(self.transforms, img)


@transform
class RandomChoice(Transform):
    """Applies one of the transforms, chosen evenly or by the weights `p`."""

    transforms: Steps
    p: Sequence[float] | None = None

    def __post_init__(self) -> None:
        count = len(self.transforms)
        check_positive("RandomChoice: the number of transforms", count, ValueError)
        if self.p is not None and len(self.p) != count:
            raise ValueError(f"RandomChoice: p needs {count} weights, got {self.p}")

    def forward(self, *inputs: Any) -> Any:
        return self._choose()(*inputs)

    def _choose(self) -> Callable[..., Any]:
        luck = random if follows_torchvision() else dice()  # Programs seed `random` for this one.
        return luck.choices(self.transforms, self.p)[0]


@transform
class RandomOrder(Transform):
    """Applies all the transforms, in a random order."""

    transforms: Steps

    def forward(self, img: Any) -> Any:
        return _in_turn(self._shuffled(), img)

    def _shuffled(self) -> Steps:
        steps = list(self.transforms)
        if not follows_torchvision():
            return dice().sample(steps, len(steps))
        random.shuffle(steps)
        return steps


@transform
class ColorJitter(Transform):
    """Changes brightness, contrast, saturation and hue by random amounts, in a random order.

    Each is (low, high), or how far it may stray from no change.
    """

    brightness: Any = 0
    contrast: Any = 0
    saturation: Any = 0
    hue: Any = 0

    def __post_init__(self) -> None:
        for field in "brightness", "contrast", "saturation", "hue":
            neutral, least, most = (0, -0.5, 0.5) if field == "hue" else (1, 0, float("inf"))
            given, (low, high) = getattr(self, field), self._range(field, neutral)
            if neutral and not isinstance(given, Sequence):
                low = max(low, 0.0)
            if low < least or high > most:
                raise ValueError(f"ColorJitter: {field} must be {least} to {most}, got {given}")
            setattr(self, field, None if low == high == neutral else (low, high))

    @staticmethod
    def get_params(
        brightness: Range | None,
        contrast: Range | None,
        saturation: Range | None,
        hue: Range | None,
    ) -> tuple[Any, ...]:
        """An order of the four changes, and the amount of each or None."""
        luck = dice()
        amounts = (span and luck.uniform(*span) for span in (brightness, contrast, saturation, hue))
        return luck.sample(range(4), 4), *amounts

    def forward(self, img: Any) -> Any:
        order, *amounts = self.get_params(self.brightness, self.contrast, self.saturation, self.hue)
        changes = F.adjust_brightness, F.adjust_contrast, F.adjust_saturation, F.adjust_hue
        for i in order:
            img = img if amounts[i] is None else changes[i](img, amounts[i])
        return img


@transform
class GaussianBlur(Transform):
    """Blurs with a deviation that is drawn from `sigma`, if that is (low, high)."""

    kernel_size: Ints
    sigma: Any = (0.1, 2.0)

    def __post_init__(self) -> None:
        self.sigma = self._range("sigma") if isinstance(self.sigma, Sequence) else (self.sigma,) * 2
        check_positive("GaussianBlur: sigma", self.sigma, ValueError)

    @staticmethod
    def get_params(sigma_min: float, sigma_max: float) -> float:
        """A deviation."""
        return dice().uniform(sigma_min, sigma_max)

    def forward(self, img: Any) -> Any:
        return F.gaussian_blur(img, self.kernel_size, self.get_params(*self.sigma))
