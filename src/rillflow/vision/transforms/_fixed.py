"""Deterministic transforms."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from PIL import Image

from rillflow import _operators as flow
from rillflow._core.annotations import DType, Ints, Tensor
from rillflow._core.dtype import float32
from rillflow.nn.modules.module import _global_hooks
from rillflow.vision.transforms import _packed_rgb, _pillow
from rillflow.vision.transforms import functional as F
from rillflow.vision.transforms._base import Transform, transform
from rillflow.vision.transforms._conversion import UNCHANGED, Moments
from rillflow.vision.transforms._geometry import BILINEAR, Fill, Interpolation, height_and_width
from rillflow.vision.transforms._memory import packed_pixels, picture_of

__all__ = [
    "CenterCrop", "Compose", "ConvertImageDtype", "FiveCrop", "Grayscale", "Lambda", "Normalize",
    "PILToTensor", "Pad", "Resize", "TenCrop", "ToPILImage", "ToTensor",
]  # fmt: skip


@transform
class Compose(Transform):
    """Applies transforms in turn. `ToTensor` and a `Normalize` after it take one pass together.

    >>> Compose([ToTensor(), Normalize(0.5, 0.5)])(np.array([[0, 255]], np.uint8))
    tensor([[[-1.,  1.]]])
    """

    transforms: Sequence[Callable[[Any], Any]]

    def forward(self, img: Any) -> Any:
        steps = list(self.transforms)[::-1]
        while steps:
            joined = len(steps) > 1 and _takes_packed(steps[-1]) and _takes_packed(steps[-2])
            if (joined or _is_plain(steps[-1], ToTensor)) and _pillow.suits(img):
                img = _through_packed(img, steps)
            else:
                img = steps.pop()(img)
        return img


def _kind(step: Any) -> type:
    """A step's class, or the one that this declares itself the same as, on one Pillow picture."""
    kind: type = vars(type(step)).get("_same_as", type(step))
    return kind


def _is_plain(step: Any, kind: type[Transform]) -> bool:
    """Whether calling a step would run that class's `forward`, and nothing else."""
    if _kind(step) is not kind or "forward" in vars(step):
        return False
    return not (step._forward_hooks or step._forward_pre_hooks or _global_hooks)


def _takes_packed(step: Any) -> bool:
    kind = _kind(step)  # A subclass, which may have changed anything, does not inherit this.
    return (kind is ToTensor or "_on_packed" in vars(kind)) and _is_plain(step, kind)


def _through_packed(picture: Image.Image, steps: list[Any]) -> Any:
    """Apply and remove one or more of the last steps, with no picture made between them."""
    pixels = first = packed_pixels(picture)
    while steps and _takes_packed(steps[-1]) and _kind(steps[-1]) is not ToTensor:
        pixels = steps.pop()._on_packed(pixels)
    if not (steps and _is_plain(steps[-1], ToTensor)):
        return picture if pixels is first else picture_of(pixels, picture)
    to_tensor = steps.pop()
    if flow.get_default_dtype() is not float32:
        return to_tensor(picture_of(pixels))
    if steps and _is_plain(steps[-1], Normalize) and (moments := _moments(steps[-1])) is not None:
        steps.pop()
        return _packed_rgb.normalised(pixels, moments)
    return _packed_rgb.normalised(pixels, UNCHANGED)


def _moments(step: Any) -> np.ndarray | None:
    """A `Normalize`'s means and deviations, if they are plainly right for three channels."""
    given = [x.tolist() if isinstance(x, Tensor | np.ndarray) else x for x in (step.mean, step.std)]
    try:
        return _rgb_moments(*(x if isinstance(x, int | float) else tuple(x) for x in given))
    except (TypeError, ValueError):  # Among them nested lists, which have no hash.
        return None


@functools.lru_cache(maxsize=64)
def _rgb_moments(mean: Any, std: Any) -> np.ndarray | None:
    moments = np.empty((2, 3), np.float32)
    moments[0], moments[1] = mean, std
    return moments if moments[1].all() else None


@transform
class Lambda(Transform):
    """Applies a function."""

    lambd: Callable[[Any], Any]

    def __post_init__(self) -> None:
        if not callable(self.lambd):
            raise TypeError(f"Lambda: lambd must be callable, got {self.lambd!r}")

    def forward(self, img: Any) -> Any:
        return self.lambd(img)


@transform
class ToTensor(Transform):
    """A picture or a (height, width, channels) array, as channels first. Bytes become 0 to 1."""

    def forward(self, pic: Any) -> Tensor:
        return F.to_tensor(pic)


@transform
class PILToTensor(Transform):
    """A picture's levels as they are, with channels first."""

    def forward(self, pic: Any) -> Tensor:
        return F.pil_to_tensor(pic)


@transform
class ToPILImage(Transform):
    """A tensor or an array as a picture."""

    mode: str | None = None

    def forward(self, pic: Any) -> Any:
        return F.to_pil_image(pic, self.mode)


@transform
class ConvertImageDtype(Transform):
    """Changes a tensor's type, and scales its levels to that type's range."""

    dtype: DType

    def forward(self, image: Tensor) -> Tensor:
        return F.convert_image_dtype(image, self.dtype)


@transform
class Normalize(Transform):
    """Subtracts a mean from each channel of a tensor, and divides by a deviation."""

    mean: Moments
    std: Moments
    inplace: bool = False

    def forward(self, tensor: Tensor) -> Tensor:
        return F.normalize(tensor, self.mean, self.std, self.inplace)


@transform
class Resize(Transform):
    """Resizes to (height, width), or so that the shorter side has one given size."""

    size: Ints
    interpolation: Interpolation = BILINEAR
    max_size: int | None = None
    antialias: bool | None = True

    def __post_init__(self) -> None:
        height_and_width(self._name, self.size)

    def forward(self, img: Any) -> Any:
        return F.resize(img, self.size, self.interpolation, self.max_size, self.antialias)


@transform
class Sized(Transform):
    """A transform whose result has a `size`, which becomes (height, width)."""

    size: Any

    def __post_init__(self) -> None:
        self.size = height_and_width(self._name, self.size)


class CenterCrop(Sized):
    """Cuts out the middle. A picture that is too small is padded with black."""

    def forward(self, img: Any) -> Any:
        return F.center_crop(img, self.size)


class FiveCrop(Sized):
    """Cuts out the four corners and the middle."""

    def forward(self, img: Any) -> tuple[Any, ...]:
        return F.five_crop(img, self.size)


@transform
class TenCrop(Sized):
    """Cuts the four corners and the middle out of a picture and out of its mirror image."""

    vertical_flip: bool = False

    def forward(self, img: Any) -> tuple[Any, ...]:
        return F.ten_crop(img, self.size, self.vertical_flip)


@transform
class Pad(Transform):
    """Pads the sides; see `functional.pad`."""

    padding: Ints
    fill: Fill = 0
    padding_mode: str = "constant"

    def forward(self, img: Any) -> Any:
        return F.pad(img, self.padding, self.fill, self.padding_mode)


@transform
class Grayscale(Transform):
    """Keeps the luminance, in one channel or in three equal ones."""

    num_output_channels: int = 1

    def forward(self, img: Any) -> Any:
        return F.rgb_to_grayscale(img, self.num_output_channels)
