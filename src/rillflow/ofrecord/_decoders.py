"""The layers that take one feature out of a batch of records."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from rillflow._core.annotations import DType, Tensor
from rillflow._core.checks import REAL, check_kind, describe
from rillflow._core.dispatch.errors import reporting
from rillflow._core.dtype import as_dtype, uint8
from rillflow.nn.modules._layer import Layer
from rillflow.ofrecord._buffer import TensorBuffer, checked, checked_batch, record
from rillflow.ofrecord._conversion import as_shape
from rillflow.ofrecord._messages import Record
from rillflow.ofrecord._pictures import (
    Encoded,
    RandomCrop,
    checked_color_space,
    decoded,
    decoded_element,
)
from rillflow.ofrecord._resampling import resized
from rillflow.ofrecord._sources import positive_int


class _Decoder(Layer):
    def __init__(self, blob_name: str) -> None:
        super().__init__()
        if not isinstance(blob_name, str):
            raise TypeError(f"blob_name must be a string, not {describe(blob_name)}")
        self.blob_name = blob_name

    def _records(self, input: TensorBuffer) -> TensorBuffer:
        return checked(f"{type(self).__name__}: input", input, record)

    def _origin(self, item: Record) -> str:
        return f"{self.blob_name!r} in {item.origin}"


class OFRecordRawDecoder(_Decoder):
    """A feature's numbers, as a tensor of (batch, *shape). A byte string counts as int8 values.

    Each record must have as many as `shape` holds. With `dim1_varying_length` it may have fewer,
    and zeros follow. `truncate`, also called `auto_zero_padding`, cuts off the excess too. A
    number that an integer dtype cannot hold is an error. `name` is only a label.
    """

    @reporting(name="OFRecordRawDecoder")
    def __init__(
        self,
        blob_name: str,
        shape: Sequence[int],
        dtype: DType,
        dim1_varying_length: bool = False,
        truncate: bool = False,
        auto_zero_padding: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(blob_name)
        self.shape, self.dtype, self.name = as_shape("shape", shape), as_dtype(dtype), name
        check_kind("dtype", self.dtype, REAL)
        self.dim1_varying_length, self.truncate = dim1_varying_length, truncate or auto_zero_padding

    def _fill(self, row: np.ndarray, item: Record) -> None:
        values = item.values(self.blob_name)
        if is_bytes := isinstance(values, list):
            values = np.frombuffer(item.data(self.blob_name) if values else b"", np.int8)
        count = len(values)
        may_be_short = self.dim1_varying_length and count < row.size
        if count != row.size and not (self.truncate or may_be_short):
            raise RuntimeError(
                f"shape {self.shape} needs {row.size} values, but {self._origin(item)} has {count};"
                " truncate=True cuts or pads them"
            )
        given, flat = np.asarray(values[: row.size]), row.reshape(-1)[:count]
        if np.can_cast(given.dtype, row.dtype):
            flat[:] = given
            return
        with np.errstate(all="ignore"):
            flat[:] = given
            if row.dtype.kind in "iu" and not is_bytes:
                wrong = flat != (np.trunc(given) if given.dtype.kind == "f" else given)
                if wrong.any():
                    raise RuntimeError(
                        f"{self._origin(item)} has {given[wrong][0]}, which does not fit in"
                        f" {self.dtype}"
                    )

    def forward(self, input: TensorBuffer) -> Tensor:
        return self._records(input)._dense("OFRecordRawDecoder", self._fill, self.shape, self.dtype)


OfrecordRawDecoder = OFRecordRawDecoder


class OFRecordBytesDecoder(_Decoder):
    """A feature's byte string, as a tensor buffer of uint8 arrays. `name` is only a label."""

    @reporting(name="OFRecordBytesDecoder")
    def __init__(self, blob_name: str, name: str | None = None) -> None:
        super().__init__(blob_name)
        self.name = name

    def _decode(self, item: Record) -> np.ndarray:
        return Encoded.of(item.data(self.blob_name), self._origin(item))

    def forward(self, input: TensorBuffer) -> TensorBuffer:
        return self._records(input)._map("OFRecordBytesDecoder", self._decode)


class OFRecordImageDecoder(_Decoder):
    """A feature's picture file, as a tensor buffer of uint8 arrays of (height, width, channels).

    `color_space` is "BGR", "RGB" or "GRAY". EXIF rotation is not applied.
    """

    @reporting(name="OFRecordImageDecoder")
    def __init__(self, blob_name: str, color_space: str = "BGR") -> None:
        super().__init__(blob_name)
        self.color_space = checked_color_space(color_space)

    def _decode(self, item: Record) -> np.ndarray:
        return decoded(item.data(self.blob_name), self._origin(item), self.color_space)

    def forward(self, input: TensorBuffer) -> TensorBuffer:
        return self._records(input)._map("OFRecordImageDecoder", self._decode)


class OFRecordImageDecoderRandomCrop(_Decoder):
    """`OFRecordImageDecoder`, which keeps a random box of each picture.

    `random_area` bounds its share of the area, and `random_aspect_ratio` its width over its
    height. Without `random_seed`, it follows `manual_seed`.
    """

    @reporting(name="OFRecordImageDecoderRandomCrop")
    def __init__(
        self,
        blob_name: str,
        color_space: str = "BGR",
        num_attempts: int = 10,
        random_seed: int | None = None,
        random_area: Sequence[float] = (0.08, 1.0),
        random_aspect_ratio: Sequence[float] = (0.75, 1.333333),
    ) -> None:
        super().__init__(blob_name)
        self.color_space = checked_color_space(color_space)
        self._crop = RandomCrop(num_attempts, random_seed, random_area, random_aspect_ratio)

    def _decode(self, item: Record, seed: int) -> np.ndarray:
        data = item.data(self.blob_name)
        return decoded(data, self._origin(item), self.color_space, self._crop, seed)

    def forward(self, input: TensorBuffer) -> TensorBuffer:
        seeds = self._crop.seeds(self._records(input))
        return input._map("OFRecordImageDecoderRandomCrop", self._decode, seeds)


class OFRecordImageGpuDecoderRandomCropResize(Layer):
    """Decodes a buffer of picture files, crops them at random, and resizes them bilinearly.

    The result is RGB, as uint8 of (batch, height, width, 3). It runs on the CPU, whatever its name
    says. `num_workers`, `warmup_size` and `max_num_pixels` are hints that do nothing.
    """

    @reporting(name="OFRecordImageGpuDecoderRandomCropResize")
    def __init__(
        self,
        target_width: int,
        target_height: int,
        num_attempts: int = 10,
        seed: int | None = 0,
        random_area: Sequence[float] = (0.08, 1.0),
        random_aspect_ratio: Sequence[float] = (0.75, 1.333333),
        num_workers: int | None = 3,
        warmup_size: int | None = 6400,
        max_num_pixels: int | None = 67108864,
    ) -> None:
        super().__init__()
        self.target_width = positive_int("target_width", target_width)
        self.target_height = positive_int("target_height", target_height)
        self._crop = RandomCrop(num_attempts, seed, random_area, random_aspect_ratio)

    def _decode(self, element: np.ndarray, seed: int) -> np.ndarray:
        image = decoded_element(element, "RGB", self._crop, seed)
        return resized(image, self.target_width, self.target_height, "bilinear")

    def forward(self, input: TensorBuffer) -> Tensor:
        name = "OFRecordImageGpuDecoderRandomCropResize"
        seeds = self._crop.seeds(checked_batch(f"{name}: input", input))
        shape = self.target_height, self.target_width, 3
        return input._map(name, self._decode, seeds)._dense(name, np.copyto, shape, uint8)
