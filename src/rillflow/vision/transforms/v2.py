"""The transforms under torchvision's newer name. Each takes one picture: no boxes, no masks."""

from collections.abc import Callable as _Callable
from typing import Any as _Any

import numpy as _np

from rillflow import tensor as _tensor
from rillflow._core import annotations as _types
from rillflow.vision.transforms import *  # noqa: F403
from rillflow.vision.transforms import (
    _base,
    _conversion,
    _fixed,
    _geometry,
    _random_apply,
    _random_geometry,
)


class Resize(_fixed.Resize):  # type: ignore[no-redef]
    """Resizes. Unlike the older class, it clips a tensor of bytes after each axis, like Pillow."""

    def forward(self, img: _Any) -> _Any:
        options = self.interpolation, self.max_size, self.antialias
        return _geometry.resize_keeping_bytes(img, self.size, *options)


class RandomResizedCrop(_random_geometry.RandomResizedCrop):  # type: ignore[no-redef]
    """Resizes a random part, as this module's `Resize` does."""

    _on_packed = _random_geometry.RandomResizedCrop._on_packed

    def forward(self, img: _Any) -> _Any:
        if not isinstance(img, _types.Tensor):
            return super().forward(img)
        part = _geometry.crop(img, *self.get_params(img, self.scale, self.ratio))
        options = self.interpolation, None, self.antialias
        return _geometry.resize_keeping_bytes(part, self.size, *options)


class RandomChoice(_random_apply.RandomChoice):  # type: ignore[no-redef]
    """Applies one of the transforms. Unlike the older class, it always follows `manual_seed`."""

    def _choose(self) -> _Callable[..., _Any]:
        if not _base.follows_torchvision():
            return super()._choose()
        weights = _tensor(self.p or [1] * len(self.transforms), device="cpu")
        return self.transforms[int(weights.double().multinomial(1))]


class RandomOrder(_random_apply.RandomOrder):  # type: ignore[no-redef]
    """Applies all the transforms. Unlike the older class, it always follows `manual_seed`."""

    def _shuffled(self) -> _random_apply.Steps:
        return _base.current_rng().sample(list(self.transforms), len(self.transforms))


@_base.transform
class ToImage(_base.Transform):
    """A picture or a (height, width, channels) array as a tensor, with its levels as they are."""

    def forward(self, pic: _Any) -> _types.Tensor:
        if isinstance(pic, _np.ndarray):
            return _conversion.channels_first("ToImage", pic)
        return pic if isinstance(pic, _types.Tensor) else _conversion.pil_to_tensor(pic)


@_base.transform
class ToDtype(_base.Transform):
    """Changes a tensor's type and, with `scale`, brings its levels to that type's range."""

    dtype: _types.DType
    scale: bool = False

    def forward(self, image: _types.Tensor) -> _types.Tensor:
        if self.scale:
            return _conversion.convert_image_dtype(image, self.dtype)
        return image.to(self.dtype)
