"""Transforms that are applied with some probability, or change colours by random amounts."""

from __future__ import annotations

import random
from collections.abc import Callable, Sequence
from typing import Any

from rillflow._core.annotations import Ints
from rillflow._core.checks import check_positive, check_probability
from rillflow.vision.transforms import _packed_rgb
from rillflow.vision.transforms import functional as F
from rillflow.vision.transforms._base import (
    Range,
    Transform,
    current_rng,
    follows_torchvision,
    transform,
)
from rillflow.vision.transforms._memory import PackedRGB

__all__ = [
    "ColorJitter", "GaussianBlur", "RandomAdjustSharpness", "RandomApply", "RandomAutocontrast",
    "RandomChoice", "RandomEqualize", "RandomGrayscale", "RandomHorizontalFlip", "RandomInvert",
    "RandomOrder", "RandomPosterize", "RandomSolarize", "RandomVerticalFlip",
]  # fmt: skip

Steps = Sequence[Callable[[Any], Any]]


class RandomlyApplied(Transform):
    """Does `_change` with probability `p`."""

    def __post_init__(self) -> None:
        check_probability(f"{self._name}: p", self.p, ValueError)

    def _change(self, img: Any) -> Any:
        raise NotImplementedError

    def _happens(self) -> bool:
        return bool(current_rng().random() < self.p)

    def forward(self, img: Any) -> Any:
        return self._change(img) if self._happens() else img


@transform
class _AppliedToHalf(RandomlyApplied):
    p: float = 0.5


class RandomHorizontalFlip(_AppliedToHalf):
    """Swaps left and right, with probability `p`."""

    _change = staticmethod(F.hflip)

    def _on_packed(self, pixels: PackedRGB) -> PackedRGB:
        return _packed_rgb.copied(pixels[:, ::-1]) if self._happens() else pixels


class RandomVerticalFlip(_AppliedToHalf):
    """Swaps top and bottom, with probability `p`."""

    _change = staticmethod(F.vflip)

    def _on_packed(self, pixels: PackedRGB) -> PackedRGB:
        return _packed_rgb.copied(pixels[::-1]) if self._happens() else pixels


class RandomInvert(_AppliedToHalf):
    """Gives the negative, with probability `p`."""

    _change = staticmethod(F.invert)


class RandomAutocontrast(_AppliedToHalf):
    """Stretches each channel from black to white, with probability `p`."""

    _change = staticmethod(F.autocontrast)


class RandomEqualize(_AppliedToHalf):
    """Flattens each channel's histogram, with probability `p`."""

    _change = staticmethod(F.equalize)


@transform
class RandomGrayscale(RandomlyApplied):
    """Takes the colour out, and keeps the number of channels, with probability `p`."""

    p: float = 0.1

    def _change(self, img: Any) -> Any:
        return F.rgb_to_grayscale(img, F.get_image_num_channels(img))


@transform
class RandomPosterize(RandomlyApplied):
    """Keeps the highest `bits` of each level, with probability `p`."""

    bits: int
    p: float = 0.5

    def _change(self, img: Any) -> Any:
        return F.posterize(img, self.bits)


@transform
class RandomSolarize(RandomlyApplied):
    """Inverts the levels from `threshold` up, with probability `p`."""

    threshold: float
    p: float = 0.5

    def _change(self, img: Any) -> Any:
        return F.solarize(img, self.threshold)


@transform
class RandomAdjustSharpness(RandomlyApplied):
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
class RandomApply(RandomlyApplied):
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
        rng = (
            random if follows_torchvision() else current_rng()
        )  # Programs seed `random` for this one.
        return rng.choices(self.transforms, self.p)[0]


@transform
class RandomOrder(Transform):
    """Applies all the transforms, in a random order."""

    transforms: Steps

    def forward(self, img: Any) -> Any:
        return _in_turn(self._shuffled(), img)

    def _shuffled(self) -> Steps:
        steps = list(self.transforms)
        if not follows_torchvision():
            return current_rng().sample(steps, len(steps))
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
        rng = current_rng()
        amounts = (span and rng.uniform(*span) for span in (brightness, contrast, saturation, hue))
        return rng.sample(range(4), 4), *amounts

    def forward(self, img: Any) -> Any:
        params = self.get_params(self.brightness, self.contrast, self.saturation, self.hue)
        return self._jitter(img, *params)

    @staticmethod
    def _jitter(img: Any, order: Sequence[int], *amounts: Any) -> Any:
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
        return current_rng().uniform(sigma_min, sigma_max)

    def forward(self, img: Any) -> Any:
        return F.gaussian_blur(img, self.kernel_size, self.get_params(*self.sigma))
