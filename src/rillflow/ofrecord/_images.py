"""The layers of `nn.image`, and the two that end a pipeline of pictures."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from rillflow._core.annotations import DeviceLike, DType, Shape, Tensor
from rillflow._core.checks import (
    FLOATING,
    INTEGRAL,
    as_int,
    as_ints,
    as_number,
    check_choice,
    check_dtype,
    check_kind,
    check_not_negative,
    check_positive,
    check_probability,
    check_rank,
    check_shape,
    describe,
)
from rillflow._core.device import CPU
from rillflow._core.dispatch.errors import reporting
from rillflow._core.dtype import as_dtype, float32, int8, int32, uint8
from rillflow._distributed.placement import Placement, SbpLike
from rillflow._ops.creation.data import tensor
from rillflow._ops.random.draws import rand
from rillflow.nn.modules._layer import Layer
from rillflow.ofrecord._buffer import TensorBuffer, checked, checked_batch
from rillflow.ofrecord._pictures import CHANNELS, checked_color_space, decoded_element
from rillflow.ofrecord._resampling import INTERPOLATIONS, converted, resized
from rillflow.ofrecord._sources import Source, generator_for, positive_int

_OLD_INTERPOLATIONS = {"Linear": "bilinear", "NN": "nearest_neighbor", "Cubic": "bicubic"}


def _pixel_dtype(dtype: DType) -> DType:
    check_choice("dtype", dtype, (uint8, float32))
    return dtype


def _size(name: str, value: int | None) -> int:
    """A size for which 0 and None mean that there is none."""
    check_not_negative(name, size := 0 if value is None else as_int(name, value), ValueError)
    return size


def _check_picture(image: np.ndarray, channels: int | None = None) -> None:
    if image.ndim != 3 or not image.size or image.dtype not in (np.uint8, np.float32):
        raise RuntimeError(
            "a picture must be uint8 or float32 of (height, width, channels), got"
            f" {image.dtype} of shape {image.shape}"
        )
    if channels not in (None, image.shape[2]):
        raise RuntimeError(f"a picture must have {channels} channels, got shape {image.shape}")


def _statistics(mean: Any, std: Any) -> tuple[tuple[float, ...], tuple[float, ...]]:
    means, stds = (
        tuple(float(as_number(name, x)) for x in (values if np.ndim(values) else [values]))
        for name, values in (("mean", mean), ("std", std))
    )
    if not all(stds) or not all(map(math.isfinite, means + stds)):
        raise ValueError(f"mean and std must be finite, and std not 0; got {means} and {stds}")
    return means, stds


def _check_channels(mean: Sequence[float], std: Sequence[float], channels: int) -> None:
    if not {len(mean), len(std)} <= {1, channels}:
        raise ValueError(
            f"mean and std must have one value, or one for each of {channels} channels; got"
            f" {len(mean)} and {len(std)}"
        )


class decode(Layer):
    """Decodes a buffer of picture files, to a buffer of (height, width, channels).

    `dtype` is uint8 or float32, with values from 0 to 255. EXIF rotation is not applied.
    """

    @reporting(name="image.decode")
    def __init__(self, dtype: DType = uint8, color_space: str = "BGR") -> None:
        super().__init__()
        self.dtype, self.color_space = _pixel_dtype(dtype), checked_color_space(color_space)

    def _decode(self, element: np.ndarray) -> np.ndarray:
        return converted(decoded_element(element, self.color_space), self.dtype._numpy)

    def forward(self, input: TensorBuffer) -> TensorBuffer:
        return checked("image.decode: input", input)._map("image.decode", self._decode)


class Resize(Layer):
    """Resizes a buffer of pictures by OpenCV's rules. It gives (images, scales, sizes).

    With a `target_size` of (width, height), the images are a tensor with `channels` channels, by
    default of uint8, and the sizes are None. With `keep_aspect_ratio` they are a buffer, and
    `target_size` is that of `resize_side`, unless the other would pass `min_size` or `max_size`.
    Scales and sizes are (width, height) for each picture.

    `interpolation_type` is "bilinear", "nearest_neighbor", "bicubic", "area", or "auto", which is
    "area" to shrink and else "bilinear". `name` is only a label. The arguments after it are
    OneFlow's older names.

    >>> pictures = flow.gen_tensor_buffer([2], [[4, 8, 3], [6, 6, 3]], [1, 2])
    >>> nn.image.Resize(2, keep_aspect_ratio=True)(pictures)[2].tolist()
    [[4, 2], [2, 2]]
    """

    @reporting(name="image.Resize")
    def __init__(
        self,
        target_size: int | Sequence[int] | None = None,
        min_size: int | None = None,
        max_size: int | None = None,
        keep_aspect_ratio: bool = False,
        resize_side: str = "shorter",
        channels: int = 3,
        dtype: DType | None = None,
        interpolation_type: str = "auto",
        name: str | None = None,
        color_space: str | None = None,
        interp_type: str | None = None,
        resize_shorter: int = 0,
        resize_x: int = 0,
        resize_y: int = 0,
    ) -> None:
        super().__init__()
        if color_space is not None:
            channels = CHANNELS[checked_color_space(str(color_space).upper())]
        if interp_type is not None:
            check_choice("interp_type", interp_type, _OLD_INTERPOLATIONS)
            interpolation_type = _OLD_INTERPOLATIONS[interp_type]
        if resize_shorter:
            target_size, keep_aspect_ratio, resize_side = resize_shorter, True, "shorter"
        elif resize_x or resize_y:
            target_size, keep_aspect_ratio = (resize_x, resize_y), False
        check_choice("resize_side", resize_side, ("shorter", "longer"))
        check_choice("interpolation_type", interpolation_type, INTERPOLATIONS)
        self.target_size = () if target_size is None else as_ints("target_size", target_size)
        self.min_size, self.max_size = _size("min_size", min_size), _size("max_size", max_size)
        self.keep_aspect_ratio, self.resize_side = keep_aspect_ratio, resize_side
        self.channels, self.name = positive_int("channels", channels), name
        self.dtype = None if dtype is None else _pixel_dtype(dtype)
        self.interpolation_type = interpolation_type
        self._check_sizes()

    def _check_sizes(self) -> None:
        target, least, most = self.target_size, self.min_size, self.max_size
        if len(target) != (1 if self.keep_aspect_ratio else 2):
            raise ValueError(
                "target_size must be (width, height), or one integer with keep_aspect_ratio; got"
                f" {target}"
            )
        check_positive("target_size", target, ValueError)
        if not self.keep_aspect_ratio and (least or most):
            raise ValueError("min_size and max_size need keep_aspect_ratio")
        if not least <= target[0] <= (most or target[0]):
            raise ValueError(
                f"target_size must be from min_size to max_size, got {target[0]} with {least} and"
                f" {most}"
            )

    def _new_size(self, image: np.ndarray) -> Shape:
        if not self.keep_aspect_ratio:
            return self.target_size
        (height, width, _), (target,) = image.shape, self.target_size
        ratio = min(height, width) / max(height, width)
        if self.resize_side == "shorter":
            short, long = target, round(target / ratio)
            if 0 < self.max_size < long:
                short, long = round(self.max_size * ratio), self.max_size
        else:
            short, long = round(target * ratio), target
            if short < self.min_size:
                short, long = self.min_size, round(self.min_size / ratio)
        return (max(short, 1), long) if width < height else (long, max(short, 1))

    def _resize(self, image: np.ndarray) -> np.ndarray:
        _check_picture(image, None if self.keep_aspect_ratio else self.channels)
        width, height = self._new_size(image)
        result = resized(image, width, height, self.interpolation_type)
        usual = image.dtype if self.keep_aspect_ratio else np.dtype(np.uint8)
        return converted(result, usual if self.dtype is None else self.dtype._numpy)

    def _fill_scale(self, row: np.ndarray, image: np.ndarray) -> None:
        row[:] = np.divide(self._new_size(image), image.shape[1::-1])

    def _fill_size(self, row: np.ndarray, image: np.ndarray) -> None:
        row[:] = self._new_size(image)

    def forward(self, input: TensorBuffer) -> tuple[Any, Tensor, Tensor | None]:
        name = "image.Resize"
        images = checked_batch(f"{name}: input", input)._map(name, self._resize)
        scales = input._dense(name, self._fill_scale, (2,), float32)
        if self.keep_aspect_ratio:
            return images, scales, input._dense(name, self._fill_size, (2,), int32)
        shape = *self.target_size[::-1], self.channels
        return images._dense(name, np.copyto, shape, self.dtype or uint8), scales, None


def _flipped(image: np.ndarray, code: int) -> np.ndarray:
    _check_picture(image)
    check_choice("flip_code", int(code), range(4))
    return image[:: -1 if int(code) & 2 else 1, :: -1 if int(code) & 1 else 1]


class flip(Layer):
    """Flips a buffer of pictures, each by its code: 1 horizontally, 2 vertically, 3 both, 0 not."""

    @reporting(name="image.flip")
    def forward(self, images: TensorBuffer, flip_code: Tensor) -> TensorBuffer:
        codes = checked_batch("images", images)._alongside("flip_code", flip_code)
        check_kind("flip_code", codes.dtype, INTEGRAL)
        return images._map("image.flip", _flipped, codes)


class normalize(Layer):
    """`(picture - mean) / std` for a buffer of pictures, in float32. Note that `std` is first."""

    @reporting(name="image.normalize")
    def __init__(self, std: float | Sequence[float], mean: float | Sequence[float]) -> None:
        super().__init__()
        self.mean, self.std = _statistics(mean, std)

    def _normalize(self, image: np.ndarray) -> np.ndarray:
        _check_picture(image)
        _check_channels(self.mean, self.std, image.shape[2])
        with np.errstate(all="ignore"):
            return (image - np.array(self.mean, np.float32)) / np.array(self.std, np.float32)

    def forward(self, input: TensorBuffer) -> TensorBuffer:
        return checked("image.normalize: input", input)._map("image.normalize", self._normalize)


class batch_align(Layer):
    """Stacks a buffer of pictures as (batch, *shape), with zeros below and to the right of each.

    A picture must fit in `shape` once its sides are rounded up to multiples of `alignment`.
    """

    @reporting(name="image.batch_align")
    def __init__(self, shape: Sequence[int], dtype: DType, alignment: int) -> None:
        super().__init__()
        self.shape, self.dtype = as_ints("shape", shape), _pixel_dtype(dtype)
        self.alignment = _size("alignment", alignment)
        if len(self.shape) != 3 or min(self.shape) < 1:
            raise ValueError(f"shape must be a positive height, width and channels, got {shape}")

    def _fill(self, row: np.ndarray, image: np.ndarray) -> None:
        _check_picture(image, self.shape[2])
        (height, width, _), unit = image.shape, self.alignment or 1
        if height + -height % unit > self.shape[0] or width + -width % unit > self.shape[1]:
            raise RuntimeError(
                f"a picture of shape {image.shape}, aligned to {unit}, does not fit in {self.shape}"
            )
        row[:height, :width] = converted(image, row.dtype)

    def forward(self, input: TensorBuffer) -> Tensor:
        name = "image.batch_align"
        batch = checked_batch(f"{name}: input", input)
        return batch._dense(name, self._fill, self.shape, self.dtype)


class CoinFlip(Source):
    """Gives `batch_size` new flags of int8 at each call, each 1 with `probability` and else 0.

    Without `random_seed`, it follows `manual_seed`.

    >>> nn.CoinFlip(3, probability=1.0)()
    tensor([1, 1, 1], dtype=rillflow.int8)
    """

    @reporting(name="CoinFlip")
    def __init__(
        self,
        batch_size: int = 1,
        random_seed: int | None = None,
        probability: float = 0.5,
        device: DeviceLike | None = None,
        placement: Placement | None = None,
        sbp: SbpLike | None = None,
    ) -> None:
        super().__init__(batch_size, device, placement, sbp)
        self.probability = as_number("probability", probability)
        check_probability("probability", self.probability, ValueError)
        self._generator = generator_for("random_seed", random_seed)

    def forward(self) -> Tensor:
        place = self._sharding or CPU
        draws = rand(self.batch_size, generator=self._generator, dtype=float32, device=place)
        return (draws < self.probability).to(int8)


class CropMirrorNormalize(Layer):
    """Crops uint8 pictures, mirrors those whose flag is not 0, and gives `(x - mean) / std`.

    It takes a tensor of (batch, height, width, channels), or a tensor buffer, which needs `crop_h`
    and `crop_w`. A size of 0 keeps the whole side. The positions run from 0, at the top or the
    left, to 1. `color_space` gives the number of channels, whose order stays. The layout is
    "NCHW" or "NHWC"; `ONEFLOW_ENABLE_NHWC=1` makes it the second.

    >>> row = flow.tensor([10, 20, 30, 40], dtype=flow.uint8).view(1, 1, 4, 1)
    >>> nn.CropMirrorNormalize("GRAY", crop_w=2, std=[10])(row, flow.tensor([1]))
    tensor([[[[3., 2.]]]])
    """

    @reporting(name="CropMirrorNormalize")
    def __init__(
        self,
        color_space: str = "BGR",
        output_layout: str = "NCHW",
        crop_h: int = 0,
        crop_w: int = 0,
        crop_pos_y: float = 0.5,
        crop_pos_x: float = 0.5,
        mean: float | Sequence[float] = (0.0,),
        std: float | Sequence[float] = (1.0,),
        output_dtype: DType = float32,
    ) -> None:
        super().__init__()
        self.color_space = checked_color_space(color_space)
        check_choice("output_layout", output_layout, ("NCHW", "NHWC"))
        self.output_layout = "NHWC" if os.getenv("ONEFLOW_ENABLE_NHWC") == "1" else output_layout
        self.crop_h, self.crop_w = _size("crop_h", crop_h), _size("crop_w", crop_w)
        for name, position in ("crop_pos_y", crop_pos_y), ("crop_pos_x", crop_pos_x):
            check_probability(name, as_number(name, position), ValueError)
        self.crop_pos_y, self.crop_pos_x = crop_pos_y, crop_pos_x
        self.mean, self.std = _statistics(mean, std)
        _check_channels(self.mean, self.std, CHANNELS[color_space])
        self.output_dtype = as_dtype(output_dtype)
        check_kind("output_dtype", self.output_dtype, FLOATING)

    def _window(self, height: int, width: int, channels: int) -> tuple[slice, slice]:
        if channels != (due := CHANNELS[self.color_space]):
            raise RuntimeError(f"{self.color_space} needs {due} channels, last; got {channels}")
        h, w = self.crop_h or height, self.crop_w or width
        if h > height or w > width:
            raise RuntimeError(f"a crop of {h}×{w} does not fit in a picture of {height}×{width}")
        top, left = int((height - h) * self.crop_pos_y), int((width - w) * self.crop_pos_x)
        return slice(top, top + h), slice(left, left + w)

    def _fill(self, row: np.ndarray, image: np.ndarray) -> None:
        _check_picture(image)
        if image.dtype != np.uint8:
            raise RuntimeError(f"a picture must be uint8, got {image.dtype}")
        row[...] = image[self._window(*image.shape)]

    def _cropped(self, input: Tensor | TensorBuffer) -> Tensor:
        if isinstance(input, Tensor):
            check_rank("input", input, 4)
            check_dtype("input", input, uint8)
            return input[(slice(None), *self._window(*input.shape[1:]))]
        batch = checked_batch("input", input)
        if not (self.crop_h and self.crop_w):
            raise RuntimeError("a tensor buffer needs crop_h and crop_w, as its sizes may differ")
        shape = self.crop_h, self.crop_w, CHANNELS[self.color_space]
        return batch._dense("CropMirrorNormalize", self._fill, shape, uint8)

    @reporting(name="CropMirrorNormalize")
    def forward(self, input: Tensor | TensorBuffer, mirror: Tensor | None = None) -> Tensor:
        x, is_planar = self._cropped(input), self.output_layout == "NCHW"
        if is_planar:
            x = x.permute(0, 3, 1, 2).contiguous()
        if mirror is not None:
            if not isinstance(mirror, Tensor):
                raise TypeError(f"mirror must be a tensor or None, not {describe(mirror)}")
            check_shape("mirror", mirror, x.shape[:1])
            x = x.flip(3 if is_planar else 2).where((mirror != 0).view(-1, 1, 1, 1), x)
        shape = (-1, 1, 1) if is_planar else (-1,)
        dtype = self.output_dtype if self.output_dtype.itemsize > 4 else float32
        mean, std = (
            tensor(v, dtype=dtype, device=x.device).view(shape) for v in (self.mean, self.std)
        )
        return ((x.to(dtype) - mean) * std.reciprocal()).to(self.output_dtype).contiguous()
