"""The older transforms' classes, extended to samples. Each keeps its arguments and its draws."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
from PIL import Image

from rillflow import empty, tensor
from rillflow._core.annotations import DType, Tensor
from rillflow.utils._pytree import tree_map
from rillflow.vision import transforms as older
from rillflow.vision.transforms import _base, _random_apply
from rillflow.vision.transforms._base import transform
from rillflow.vision.transforms._conversion import dimensions
from rillflow.vision.transforms._geometry import margins
from rillflow.vision.transforms.v2._samples import (
    ANNOTATIONS,
    PICTURES,
    Change,
    OfSample,
    as_picture,
    keeping_kind,
)
from rillflow.vision.transforms.v2.functional import (
    affine,
    center_crop,
    crop,
    hflip,
    pad,
    perspective,
    resize,
    resized_crop,
    rotate,
    to_dtype,
    to_image,
    vflip,
)
from rillflow.vision.tv_tensors import TVTensor

__all__ = [
    "CenterCrop", "ColorJitter", "Compose", "ConvertImageDtype", "FiveCrop", "GaussianBlur",
    "Grayscale", "Lambda", "Normalize", "PILToTensor", "Pad", "RandAugment",
    "RandomAdjustSharpness", "RandomAffine", "RandomApply", "RandomAutocontrast", "RandomChoice",
    "RandomCrop", "RandomEqualize", "RandomErasing", "RandomGrayscale", "RandomHorizontalFlip",
    "RandomInvert", "RandomOrder", "RandomPerspective", "RandomPosterize", "RandomResizedCrop",
    "RandomRotation", "RandomSolarize", "RandomVerticalFlip", "Resize", "TenCrop", "ToDtype",
    "ToImage", "ToPILImage", "ToPureTensor", "ToTensor", "TrivialAugmentWide",
]  # fmt: skip


def _unchanged(part: Any) -> Any:
    return part


def _in_turn(steps: _random_apply.Steps, inputs: tuple[Any, ...]) -> Any:
    is_spread, result = len(inputs) > 1, inputs if len(inputs) > 1 else inputs[0]
    for step in steps:
        result = step(*result) if is_spread else step(result)
    return result


class Compose(older.Compose):
    """Applies transforms in turn."""

    def forward(self, *inputs: Any) -> Any:
        return super().forward(inputs[0]) if len(inputs) == 1 else _in_turn(self.transforms, inputs)


class RandomApply(older.RandomApply):
    """Applies all the transforms, with probability `p`."""

    def forward(self, *inputs: Any) -> Any:
        return _in_turn(self.transforms if self._happens() else (), inputs)


class RandomChoice(older.RandomChoice):
    """Applies one of the transforms. Unlike the older class, it always follows `manual_seed`."""

    def _choose(self) -> Callable[..., Any]:
        if not _base.follows_torchvision():
            return super()._choose()
        weights = tensor(self.p or [1] * len(self.transforms), device="cpu")
        return self.transforms[int(weights.double().multinomial(1))]


class RandomOrder(older.RandomOrder):
    """Applies all the transforms. Unlike the older class, it always follows `manual_seed`."""

    def forward(self, *inputs: Any) -> Any:
        order = _base.current_rng().sample(list(self.transforms), len(self.transforms))
        return _in_turn(order, inputs)


class Lambda(OfSample):
    """Applies a function to each part of a sample that is of one of the `types`.

    With no `types`, a program that imports `torch` has it applied to every part, as in torchvision.
    In any other it gets each argument whole, such as the tuple from `FiveCrop`.
    """

    def __init__(self, lambd: Change, *types: type) -> None:
        if not callable(lambd):
            raise TypeError(f"Lambda: lambd must be callable, got {lambd!r}")
        self.lambd, self.types = lambd, types

    def forward(self, *inputs: Any) -> Any:
        if not (self.types or _base.follows_torchvision()):
            return self.lambd(inputs[0]) if len(inputs) == 1 else tuple(map(self.lambd, inputs))

        def change(part: Any) -> Any:
            return self.lambd(part) if isinstance(part, self.types or object) else part

        return tree_map(change, inputs[0] if len(inputs) == 1 else inputs)

    def extra_repr(self) -> str:
        return f"{self.lambd!r}, types={self.types}"


class _Converting(OfSample):
    """Gives another kind than it takes."""

    def _change_for(self, parts: list[Any]) -> Change:
        convert = super(OfSample, self).forward
        return lambda part: convert(as_picture(part)) if isinstance(part, self._kinds) else part


class ToTensor(_Converting, older.ToTensor):
    """Pillow pictures and arrays as plain tensors, with channels first. Bytes become 0 to 1."""

    _kinds = Image.Image, np.ndarray
    _same_as = older.ToTensor


class PILToTensor(_Converting, older.PILToTensor):
    """Pillow pictures as plain tensors, with their levels as they are."""

    _kinds = (Image.Image,)


class ToPILImage(OfSample, older.ToPILImage):
    """Tensors and arrays as Pillow pictures."""

    _kinds = *PICTURES[1:], np.ndarray

    def _change_for(self, parts: list[Any]) -> Change:
        return lambda part: older.functional.to_pil_image(as_picture(part), self.mode)


@transform
class ToImage(OfSample):
    """Pictures and (height, width, channels) arrays as `Image`s, with their levels as they are."""

    _kinds = Image.Image, np.ndarray

    def _change_for(self, parts: list[Any]) -> Change:
        return to_image


@transform
class ToPureTensor(OfSample):
    """The kinds of `tv_tensors` as plain tensors."""

    _kinds = (TVTensor,)

    def _change_for(self, parts: list[Any]) -> Change:
        return lambda part: part.as_subclass(Tensor)


@transform
class ToDtype(OfSample):
    """Changes pictures' dtype and, with `scale`, brings their levels to that dtype's range.

    A dict gives each kind its dtype, with "others" for the rest. None leaves a kind as it is.
    """

    dtype: DType | Mapping[Any, DType | None]
    scale: bool = False

    _kinds = (TVTensor,)

    def _change_for(self, parts: list[Any]) -> Change:
        return self._convert

    def _convert(self, part: Tensor) -> Tensor:
        if not isinstance(self.dtype, Mapping):
            is_picture = not isinstance(part, ANNOTATIONS)
            return to_dtype(part, self.dtype, self.scale) if is_picture else part
        if (key := type(part) if type(part) in self.dtype else "others") not in self.dtype:
            raise ValueError(f"ToDtype: dtype has no entry for {type(part).__name__}, or 'others'")
        return part if (dtype := self.dtype[key]) is None else to_dtype(part, dtype, self.scale)


class ConvertImageDtype(OfSample, older.ConvertImageDtype):
    """Changes pictures' dtype, and scales their levels to that dtype's range."""


class Normalize(OfSample, older.Normalize):
    """Subtracts a mean from each channel of each picture, and divides by a deviation."""

    _same_as = older.Normalize


class Grayscale(OfSample, older.Grayscale):
    """Keeps the luminance, in one channel or in three equal ones."""


class FiveCrop(OfSample, older.FiveCrop):
    """Cuts out the four corners and the middle. It refuses masks and boxes."""

    _refused = ANNOTATIONS


class TenCrop(OfSample, older.TenCrop):
    """`FiveCrop` of each picture and of its mirror image."""

    _refused = ANNOTATIONS


class _Geometric(OfSample):
    _kinds = *PICTURES, *ANNOTATIONS
    _needs_one_size = True

    def _fill(self, part: Any) -> Any:
        """`fill` may be a dict, with a level for each kind and for "others"."""
        if not isinstance(fill := self.fill, Mapping):
            return fill
        return fill.get(type(part), fill.get("others"))


class Resize(_Geometric, older.Resize):
    """Resizes. Unlike the older class, it clips a tensor of bytes after each axis, like Pillow."""

    _needs_one_size = False

    def _change_for(self, parts: list[Any]) -> Change:
        return lambda x: resize(x, self.size, self.interpolation, self.max_size, self.antialias)


class CenterCrop(_Geometric, older.CenterCrop):
    """Cuts out the middle. A picture that is too small is padded with black."""

    _needs_one_size = False

    def _change_for(self, parts: list[Any]) -> Change:
        return partial(center_crop, output_size=self.size)


class Pad(_Geometric, older.Pad):
    """Pads the sides; see `functional.pad`."""

    _needs_one_size = False

    def _change_for(self, parts: list[Any]) -> Change:
        return lambda x: pad(x, self.padding, self._fill(x), self.padding_mode)


class RandomHorizontalFlip(_Geometric, older.RandomHorizontalFlip):
    """Swaps left and right, with probability `p`."""

    _same_as, _needs_one_size = older.RandomHorizontalFlip, False

    def _change_for(self, parts: list[Any]) -> Change:
        return hflip if self._happens() else _unchanged


class RandomVerticalFlip(_Geometric, older.RandomVerticalFlip):
    """Swaps top and bottom, with probability `p`."""

    _same_as, _needs_one_size = older.RandomVerticalFlip, False

    def _change_for(self, parts: list[Any]) -> Change:
        return vflip if self._happens() else _unchanged


class RandomCrop(_Geometric, older.RandomCrop):
    """Cuts out a random part, after any `padding`."""

    def _change_for(self, parts: list[Any]) -> Change:
        left, top, right, bottom = margins(self.padding or 0)
        _, rows, columns = dimensions(self._name, as_picture(parts[0]))
        size = np.array([top + rows + bottom, left + columns + right])
        down, across = lacking = np.maximum(self.size - size, 0) * self.pad_if_needed
        padding = [int(x) for x in (left + across, top + down, right + across, bottom + down)]
        box = self.get_params(empty(*(size + 2 * lacking).tolist(), device="meta"), self.size)
        if not any(padding):
            return lambda x: crop(x, *box)
        return lambda x: crop(pad(x, padding, self._fill(x), self.padding_mode), *box)


class RandomResizedCrop(_Geometric, older.RandomResizedCrop):
    """Resizes a random part, as this module's `Resize` does."""

    _same_as = older.RandomResizedCrop

    def _change_for(self, parts: list[Any]) -> Change:
        box = self.get_params(as_picture(parts[0]), self.scale, self.ratio)
        return lambda x: resized_crop(x, *box, self.size, self.interpolation, self.antialias)


class RandomRotation(_Geometric, older.RandomRotation):
    """Turns by an angle from `degrees`, which is (low, high) or the most in either direction."""

    def _change_for(self, parts: list[Any]) -> Change:
        angle = self.get_params(self.degrees)
        return lambda x: rotate(
            x, angle, self.interpolation, self.expand, self.center, self._fill(x)
        )


class RandomAffine(_Geometric, older.RandomAffine):
    """Turns, shifts, scales and shears by random amounts, as the older class does."""

    def _change_for(self, parts: list[Any]) -> Change:
        size = older.functional.get_image_size(as_picture(parts[0]))
        amounts = self.get_params(self.degrees, self.translate, self.scale, self.shear, size)
        return lambda x: affine(x, *amounts, self.interpolation, self._fill(x), self.center)


class RandomPerspective(_Geometric, older.RandomPerspective):
    """Pulls each corner inwards by up to a share of the way to the middle, with probability `p`."""

    def _change_for(self, parts: list[Any]) -> Change:
        if not self._happens():
            return _unchanged
        width, height = older.functional.get_image_size(as_picture(parts[0]))
        points = self.get_params(width, height, self.distortion_scale)
        return lambda x: perspective(x, *points, self.interpolation, self._fill(x))


class _Sometimes(OfSample):
    def _change_for(self, parts: list[Any]) -> Change:
        return keeping_kind(self._change) if self._happens() else _unchanged


class RandomInvert(_Sometimes, older.RandomInvert):
    """Gives the negative, with probability `p`."""


class RandomAutocontrast(_Sometimes, older.RandomAutocontrast):
    """Stretches each channel from black to white, with probability `p`."""


class RandomEqualize(_Sometimes, older.RandomEqualize):
    """Flattens each channel's histogram, with probability `p`."""


class RandomGrayscale(_Sometimes, older.RandomGrayscale):
    """Takes the colour out, and keeps the number of channels, with probability `p`."""


class RandomPosterize(_Sometimes, older.RandomPosterize):
    """Keeps the highest `bits` of each level, with probability `p`."""


class RandomSolarize(_Sometimes, older.RandomSolarize):
    """Inverts the levels from `threshold` up, with probability `p`."""


class RandomAdjustSharpness(_Sometimes, older.RandomAdjustSharpness):
    """Sharpens by a factor, with probability `p`."""


class ColorJitter(OfSample, older.ColorJitter):
    """Changes brightness, contrast, saturation and hue by random amounts, in a random order."""

    def _change_for(self, parts: list[Any]) -> Change:
        params = self.get_params(self.brightness, self.contrast, self.saturation, self.hue)
        return keeping_kind(lambda x: self._jitter(x, *params))


class GaussianBlur(OfSample, older.GaussianBlur):
    """Blurs with a deviation that is drawn from `sigma`, if that is (low, high)."""

    def _change_for(self, parts: list[Any]) -> Change:
        sigma = self.get_params(*self.sigma)
        return keeping_kind(lambda x: older.functional.gaussian_blur(x, self.kernel_size, sigma))


class _OfOnePicture(OfSample):
    """The older class draws as it works, so a sample may have only one picture."""

    def _change_for(self, parts: list[Any]) -> Change:
        if len(parts) > 1:
            raise TypeError(f"{self._name}: a sample must have one picture, got {len(parts)}")
        return super()._change_for(parts)


class RandomErasing(_OfOnePicture, older.RandomErasing):
    """Covers a random rectangle of a sample's one picture, with probability `p`."""


class RandAugment(_OfOnePicture, older.RandAugment):
    """Applies `num_ops` of fourteen operations to a sample's one picture, with no mask or box."""

    _refused = ANNOTATIONS


class TrivialAugmentWide(_OfOnePicture, older.TrivialAugmentWide):
    """Applies one of fourteen operations to a sample's one picture, with no mask or box."""

    _refused = ANNOTATIONS
