"""timm's transforms for training and evaluating on ImageNet."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from rillflow._core.annotations import Ints, Tensor
from rillflow._core.checks import as_ints, check_choice, check_positive
from rillflow.vision.transforms import functional as F
from rillflow.vision.transforms._augment import TimmRandAugment
from rillflow.vision.transforms._base import Range, Transform, philox_rng, transform
from rillflow.vision.transforms._fixed import (
    CenterCrop,
    Compose,
    Normalize,
    PILToTensor,
    Resize,
    Sized,
    ToTensor,
)
from rillflow.vision.transforms._geometry import BILINEAR, InterpolationMode, height_and_width
from rillflow.vision.transforms._noise import noise
from rillflow.vision.transforms._random_apply import (
    ColorJitter,
    GaussianBlur,
    RandomApply,
    RandomChoice,
    RandomGrayscale,
    RandomHorizontalFlip,
    RandomlyApplied,
    RandomVerticalFlip,
)
from rillflow.vision.transforms._random_geometry import RandomResizedCrop, patch

__all__ = ["create_transform"]

_INTERPOLATIONS = {mode.value: (mode,) for mode in InterpolationMode}
_INTERPOLATIONS["random"] = BILINEAR, InterpolationMode.BICUBIC  # type: ignore[assignment]


@transform
class _Erase(RandomlyApplied):
    """Covers up to `count` rectangles in place: with zero, a random colour, or noise."""

    p: float
    mode: str
    count: int

    def _happens(self) -> bool:
        return philox_rng().random() < self.p

    def _change(self, img: Tensor) -> Tensor:
        (channels, rows, columns), count = img.shape, philox_rng().randint(1, self.count)
        for _ in range(count):
            if box := patch(
                philox_rng(), rows, columns, (0.02 / count, 1 / 3 / count), (0.3, 1 / 0.3)
            ):
                top, left, height, width = box
                grain = (height, width) if self.mode == "pixel" else (1, 1)
                patches = 0 if self.mode == "const" else noise((channels, *grain))
                # Through NumPy, so that a worker has no kernel to load for each shape of copy.
                img.numpy()[:, top : top + height, left : left + width] = patches
        return img


@transform
class _Cover(Sized):
    """Resizes, in proportion, until the picture just covers `size`."""

    interpolation: InterpolationMode

    def forward(self, img: Any) -> Any:
        _, rows, columns = F.get_dimensions(img)
        shrink = min(rows / self.size[0], columns / self.size[1])
        return F.resize(img, (round(rows / shrink), round(columns / shrink)), self.interpolation)


def _central(
    size: tuple[int, int], share: float, squash: bool, mode: InterpolationMode
) -> list[Any]:
    check_positive("create_transform: crop_pct", share, ValueError)
    height, width = (math.floor(side / share) for side in size)
    resize: Transform = _Cover((height, width), mode)
    if squash or height == width:
        resize = Resize((height, width) if squash else height, mode)
    return [resize, CenterCrop(size)]


def create_transform(
    input_size: Ints = 224,
    is_training: bool = False,
    no_aug: bool = False,
    train_crop_mode: str | None = None,
    scale: Range | None = None,
    ratio: Range | None = None,
    hflip: float = 0.5,
    vflip: float = 0.0,
    color_jitter: float | Sequence[float] | None = 0.4,
    color_jitter_prob: float | None = None,
    grayscale_prob: float = 0.0,
    gaussian_blur_prob: float = 0.0,
    auto_augment: str | None = None,
    interpolation: str = "bilinear",
    mean: Sequence[float] = (0.485, 0.456, 0.406),
    std: Sequence[float] = (0.229, 0.224, 0.225),
    re_prob: float = 0.0,
    re_mode: str = "const",
    re_count: int = 1,
    re_num_splits: int = 0,
    crop_pct: float | None = None,
    crop_mode: str | None = None,
    *,
    use_prefetcher: bool = False,
    normalize: bool = True,
    separate: bool = False,
) -> Any:
    """A `Compose` from a picture to a normalised tensor, as timm's function of this name makes.

    Training takes a random crop, flips, then RandAugment if `auto_augment` asks for it or else
    colour jitter, and erases with probability `re_prob`. `separate` gives three `Compose`s: of the
    geometry, of the colours and of the rest. Evaluation takes the central `crop_pct`. Without
    `normalize`, or with `use_prefetcher`, the result is bytes. `re_num_splits` concerns batches,
    so it changes nothing here.

    >>> from PIL import Image
    >>> train = create_transform(32, is_training=True, auto_augment="rand-m9-mstd0.5-inc1")
    >>> train(Image.new("RGB", (50, 40))).shape
    rillflow.Size([3, 32, 32])
    """
    name = "create_transform"
    check_choice(f"{name}: interpolation", interpolation, _INTERPOLATIONS)
    check_choice(f"{name}: train_crop_mode", train_crop_mode, (None, "rrc"))
    check_choice(f"{name}: crop_mode", crop_mode, (None, "center", "squash"))
    check_choice(
        f"{name}: re_mode", re_mode := re_mode.lower() or "const", ("const", "rand", "pixel")
    )
    size = height_and_width(name, as_ints(f"{name}: input_size", input_size)[-2:])
    modes, floats = _INTERPOLATIONS[interpolation], normalize and not use_prefetcher
    last: list[Any] = [ToTensor(), Normalize(mean, std)] if floats else [PILToTensor()]
    if no_aug or not is_training:
        if separate:
            raise ValueError(f"{name}: separate needs is_training, without no_aug")
        if is_training:
            whole = input_size if isinstance(input_size, int) else size
            return Compose([Resize(whole, modes[0]), CenterCrop(size), *last])
        return Compose(_central(size, crop_pct or 0.875, crop_mode == "squash", modes[0]) + last)

    crops = [RandomResizedCrop(size, scale or (0.08, 1), ratio or (3 / 4, 4 / 3), x) for x in modes]
    geometry: list[Any] = [crops[0] if len(crops) == 1 else RandomChoice(crops)]
    geometry += [RandomHorizontalFlip(hflip)] * (hflip > 0) + [RandomVerticalFlip(vflip)] * (
        vflip > 0
    )
    colours: list[Any] = []
    if auto_augment:
        fill = tuple(min(255, round(255 * level)) for level in mean)
        colours.append(TimmRandAugment(modes, fill, **TimmRandAugment.settings(auto_augment)))
    elif color_jitter is not None:
        amounts = color_jitter if isinstance(color_jitter, Sequence) else [color_jitter] * 3
        check_choice(f"{name}: the length of color_jitter", len(amounts), (3, 4))
        jitter = ColorJitter(*amounts)
        colours.append(
            jitter if color_jitter_prob is None else RandomApply([jitter], color_jitter_prob)
        )
    if grayscale_prob:
        colours.append(RandomGrayscale(grayscale_prob))
    if gaussian_blur_prob:
        colours.append(RandomApply([GaussianBlur(23)], gaussian_blur_prob))
    if floats and re_prob:
        last.append(_Erase(re_prob, re_mode, max(re_count, 1)))
    stages = geometry, colours, last
    return tuple(map(Compose, stages)) if separate else Compose(geometry + colours + last)
