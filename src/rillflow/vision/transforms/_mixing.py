"""Mixing pictures and their labels: mixup (Zhang et al., 2018) and CutMix (Yun et al., 2019)."""

from __future__ import annotations

import math
import random
from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Any

from rillflow._core.annotations import Tensor
from rillflow._core.checks import check_choice, check_positive, check_probability, describe
from rillflow.nn.functional import one_hot
from rillflow.vision.transforms._base import (
    Transform,
    current_rng,
    follows_torchvision,
    philox_rng,
    transform,
)

__all__ = ["CutMix", "MixUp", "Mixup"]

Window = tuple[slice, slice]


def _check_batch(name: str, images: Any, labels: Any, classes: int | None) -> None:
    if not isinstance(images, Tensor) or not isinstance(labels, Tensor):
        raise TypeError(f"{name}: expected two tensors, got {describe(images)}, {describe(labels)}")
    if images.ndim != 4 or labels.ndim not in (1, 2) or len(images) != len(labels):
        raise ValueError(
            f"{name}: expected (batch, channels, height, width) and (batch,) or (batch, classes),"
            f" got {tuple(images.shape)} and {tuple(labels.shape)}"
        )
    if labels.ndim == 1 and classes is None:
        raise ValueError(f"{name}: labels that are class numbers need num_classes")
    if labels.ndim == 2 and classes not in (None, labels.shape[1]):
        raise ValueError(f"{name}: labels must have {classes} columns, got {labels.shape[1]}")


def _window(rng: random.Random, size: Sequence[int], kept: float, *, even: bool) -> Window:
    """A rectangle around a random point, which leaves `kept` of the area unless an edge cuts it."""

    def span(length: int) -> slice:
        side, centre = int(length * math.sqrt(1 - kept)), rng.randrange(length)
        return slice(max(centre - side // 2, 0), min(centre + (side + (not even)) // 2, length))

    return span(size[0]), span(size[1])


def _outside(window: Window, size: Sequence[int]) -> float:
    return 1 - math.prod(span.stop - span.start for span in window) / math.prod(size)


@transform
class _Rolling(Transform):
    _: KW_ONLY
    alpha: float = 1.0
    num_classes: int | None = None

    def __post_init__(self) -> None:
        check_positive(f"{self._name}: alpha", self.alpha, ValueError)

    def _mix(self, images: Tensor, kept: float) -> tuple[Tensor, float]:
        raise NotImplementedError

    def forward(self, *batch: Any) -> Any:
        pair = batch[0] if len(batch) == 1 else batch
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise TypeError(f"{self._name}: expected images and labels, got {describe(pair)}")
        images, labels = pair
        _check_batch(self._name, images, labels, self.num_classes)
        images, kept = self._mix(images, current_rng().betavariate(self.alpha, self.alpha))
        labels = one_hot(labels, self.num_classes or -1) if labels.ndim == 1 else labels
        mixed = images, labels * kept + labels.roll(1, 0) * (1 - kept)
        return list(mixed) if isinstance(pair, list) else mixed


class MixUp(_Rolling):
    """Blends each picture and label with the one before, by a share from Beta(alpha, alpha).

    >>> images, labels = MixUp(num_classes=3)(flow.rand(2, 3, 4, 4), flow.tensor([0, 2]))
    >>> labels.shape
    rillflow.Size([2, 3])
    """

    def _mix(self, images: Tensor, kept: float) -> tuple[Tensor, float]:
        return images * kept + images.roll(1, 0) * (1 - kept), kept


class CutMix(_Rolling):
    """Pastes in a rectangle of the picture before, and blends the labels by area."""

    def _mix(self, images: Tensor, kept: float) -> tuple[Tensor, float]:
        step = -1 if follows_torchvision() else 1  # It draws the column first.
        rows, columns = _window(current_rng(), images.shape[-2:][::step], kept, even=True)[::step]
        window, result = (rows, columns), images.clone()
        result[..., *window] = images[..., *window].roll(1, 0)
        return result, _outside(window, images.shape[-2:])


@transform
class Mixup(Transform):
    """timm's mixup and CutMix, in place, of each picture with its opposite in the batch.

    It mixes with probability `prob`, while `mixup_enabled`. If both alphas are set, it cuts with
    `switch_prob`. `cutmix_minmax` bounds the rectangle's sides instead of an alpha. `mode` draws
    all this once for the "batch", for each "pair", or for each "elem". Labels come back smoothed.
    """

    mixup_alpha: float = 1.0
    cutmix_alpha: float = 0.0
    cutmix_minmax: Sequence[float] | None = None
    prob: float = 1.0
    switch_prob: float = 0.5
    mode: str = "batch"
    correct_lam: bool = True
    label_smoothing: float = 0.1
    num_classes: int = 1000

    def __post_init__(self) -> None:
        check_choice("Mixup: mode", self.mode, ("batch", "pair", "elem"))
        for field in "prob", "switch_prob", "label_smoothing":
            check_probability(f"Mixup: {field}", getattr(self, field), ValueError)
        if self.cutmix_minmax is not None:
            for share in self._range("cutmix_minmax"):
                check_probability("Mixup: cutmix_minmax", share, ValueError)
            self.cutmix_alpha = 1.0
        check_positive("Mixup: an alpha", max(self.mixup_alpha, self.cutmix_alpha), ValueError)
        self.mixup_enabled = True

    def _draw(self, size: Sequence[int]) -> tuple[float, Window | None]:
        """The share that a picture keeps, and what it loses if that is a rectangle."""
        rng = philox_rng()
        if not self.mixup_enabled or rng.random() >= self.prob:
            return 1.0, None
        cuts = self.cutmix_alpha > 0 and (self.mixup_alpha <= 0 or rng.random() < self.switch_prob)
        kept = rng.betavariate(*[self.cutmix_alpha if cuts else self.mixup_alpha] * 2)
        if not cuts:
            return kept, None
        if (bounds := self.cutmix_minmax) is None:
            window = _window(rng, size, kept, even=False)
            return _outside(window, size) if self.correct_lam else kept, window

        def span(length: int) -> slice:
            least, most = (int(length * share) for share in bounds)
            side = rng.randrange(least, max(most, least + 1))
            return slice(start := rng.randint(0, length - side), start + side)

        return _outside(window := (span(size[0]), span(size[1])), size), window

    def forward(self, x: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        _check_batch("Mixup", x, target, self.num_classes)
        if (count := len(x)) % 2:
            raise ValueError(f"Mixup: the batch size must be even, got {count}")
        draws = {"batch": 1, "pair": count // 2, "elem": count}[self.mode]
        plans = [self._draw(x.shape[-2:]) for _ in range(draws)]
        plans += plans[::-1] * (self.mode == "pair")
        parts = (tensor.chunk(len(plans)) for tensor in (x, x.flip(0)))
        for own, other, (kept, window) in zip(*parts, plans, strict=True):
            if window is not None:
                own[..., *window] = other[..., *window]
            elif kept < 1:
                own.mul_(kept).add_(other, alpha=1 - kept)
        labels = one_hot(target.long(), self.num_classes) if target.ndim == 1 else target
        labels = labels * (1.0 - self.label_smoothing) + self.label_smoothing / self.num_classes
        shares = labels.new_tensor([[kept] for kept, _ in plans])
        return x, labels * shares + labels.flip(0) * (1 - shares)
