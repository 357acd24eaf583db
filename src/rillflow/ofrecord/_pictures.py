"""From a picture's file to its pixels, whole or cropped at random."""

from __future__ import annotations

import math
import random
from collections.abc import Sequence

import numpy as np

from rillflow import _lazy
from rillflow._core.annotations import Tensor
from rillflow._core.checks import as_number, check_choice
from rillflow._core.device import CPU
from rillflow._ops.random.draws import randint
from rillflow.ofrecord._buffer import TensorBuffer
from rillflow.ofrecord._sources import generator_for, positive_int

CHANNELS = {"BGR": 3, "RGB": 3, "GRAY": 1}


def checked_color_space(color_space: str) -> str:
    check_choice("color_space", color_space, CHANNELS)
    return color_space


def _interval(name: str, values: Sequence[float], highest: float) -> tuple[float, float]:
    bounds = [as_number(name, x) for x in values]
    if len(bounds) != 2 or not 0 <= bounds[0] <= bounds[1] <= highest or not bounds[1]:
        raise ValueError(f"{name} must be a least and a greatest of 0 to {highest}, got {values}")
    return bounds[0], bounds[1]


class RandomCrop:
    """Chooses boxes by their share of the area, and by the logarithm of their aspect ratio."""

    def __init__(
        self, attempts: int, seed: int | None, area: Sequence[float], ratio: Sequence[float]
    ) -> None:
        self._attempts = positive_int("num_attempts", attempts)
        self._generator = generator_for("the seed", seed)
        self._area = _interval("random_area", area, 1)
        self._ratio = _interval("random_aspect_ratio", ratio, 1e6)
        if not self._ratio[0]:
            raise ValueError(f"random_aspect_ratio must be positive, got {ratio}")

    def seeds(self, batch: TensorBuffer) -> Tensor:
        """One for each element, so that crops depend on neither threads nor sharding."""
        place = batch._sharding or CPU
        return randint(2**31, batch._shape, generator=self._generator, device=place)

    def _size(self, width: int, height: int, stream: random.Random) -> tuple[int, int]:
        narrowest, widest = self._ratio
        for _ in range(self._attempts):
            area = stream.uniform(*self._area) * width * height
            ratio = math.exp(stream.uniform(math.log(narrowest), math.log(widest)))
            w, h = (max(1, round(math.sqrt(x))) for x in (area * ratio, area / ratio))
            if w <= width and h <= height and narrowest <= w / h <= widest:
                return w, h
        across, down = min(width, height * widest), min(height, width / narrowest)
        shrink = math.sqrt(min(1, self._area[1] * width * height / (across * down)))
        return max(1, int(across * shrink)), max(1, int(down * shrink))

    def box(self, width: int, height: int, seed: int) -> tuple[int, int, int, int]:
        """If no attempt fits, it is the largest box that the bounds allow."""
        w, h = self._size(width, height, stream := random.Random(int(seed)))
        left, top = stream.randint(0, width - w), stream.randint(0, height - h)
        return left, top, left + w, top + h


def decoded(
    data: bytes, origin: str, color_space: str, crop: RandomCrop | None = None, seed: int = 0
) -> np.ndarray:
    """Bytes of (height, width, channels). `origin` names the picture in errors."""
    reading = _lazy.module("rillflow.vision.datasets._reading")
    picture = reading.read_picture(origin, upright=False, data=data)
    if crop is not None:
        picture = picture.crop(crop.box(picture.width, picture.height, seed))
    pixels = (
        picture.convert("L").tobytes()
        if color_space == "GRAY"
        else picture.tobytes("raw", color_space)
    )
    return np.frombuffer(pixels, np.uint8).reshape(picture.height, picture.width, -1)


class Encoded(np.ndarray):
    """A file's bytes as an array, which knows where they came from."""

    origin = "an element of the buffer"

    @staticmethod
    def of(data: bytes, origin: str) -> Encoded:
        array = np.frombuffer(data, np.uint8).view(Encoded)
        array.origin = origin
        return array


def decoded_element(
    element: np.ndarray, color_space: str, crop: RandomCrop | None = None, seed: int = 0
) -> np.ndarray:
    if element.dtype not in (np.uint8, np.int8):
        raise RuntimeError(f"an encoded picture must be uint8 or int8, got {element.dtype}")
    origin = getattr(element, "origin", Encoded.origin)
    return decoded(element.tobytes(), origin, color_space, crop, seed)
