"""Decoding and encoding pictures. An encoded one is a vector of bytes."""

from __future__ import annotations

import contextlib
import enum
import io
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageSequence

from rillflow import from_numpy
from rillflow._core.checks import check_dtype, check_rank, either
from rillflow._core.dtype import uint8
from rillflow._core.tensor import Tensor
from rillflow.vision.datasets import _reading
from rillflow.vision.datasets.vision import PathLike
from rillflow.vision.io import _png

__all__ = [
    "ImageReadMode", "decode_gif", "decode_image", "decode_jpeg", "decode_png", "decode_webp",
    "encode_jpeg", "encode_png", "read_file", "read_image", "write_file", "write_jpeg", "write_png",
]  # fmt: skip


class ImageReadMode(enum.Enum):
    """The channels that a decoded picture gets."""

    UNCHANGED = 0
    GRAY = 1
    GRAY_ALPHA = 2
    RGB = 3
    RGB_ALPHA = 4
    RGBA = RGB_ALPHA


Mode = ImageReadMode | str | int
_UNCHANGED = ImageReadMode.UNCHANGED


def read_file(path: PathLike) -> Tensor:
    """A file's bytes."""
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise RuntimeError(f"read_file: {error}") from error
    if not data:
        raise RuntimeError(f"read_file: {os.fspath(path)} is empty")
    return _vector(data)


def write_file(filename: PathLike, data: Tensor) -> None:
    """Write a vector of bytes to a file."""
    contents = _bytes("write_file: data", data)
    try:
        Path(filename).write_bytes(contents)
    except OSError as error:
        raise RuntimeError(f"write_file: {error}") from error


def _vector(data: bytes) -> Tensor:
    return from_numpy(np.frombuffer(bytearray(data), np.uint8))


def _bytes(name: str, data: Tensor) -> bytes:
    check_dtype(name, data, uint8)
    check_rank(name, data, 1)
    return data.numpy().tobytes()


def _jpeg(picture: Any, channels: int) -> np.ndarray:
    if channels in (2, 4):
        raise ValueError("a JPEG has no alpha channel")
    if picture.mode == "CMYK" and not channels:
        return 255 - np.asarray(picture)  # As it is stored. Pillow inverts it.
    if channels == 1:
        picture.draft("L", None)  # The stored luminance, with no detour through RGB.
    return np.asarray(picture.convert("L" if channels == 1 else "RGB") if channels else picture)


def _webp(picture: Any, channels: int) -> np.ndarray:
    if picture.is_animated:
        raise ValueError("an animated WebP is not supported")
    if channels in (1, 2):
        warnings.warn("a WebP is not converted to grey, so it keeps its channels", stacklevel=4)
    return np.asarray(picture.convert({3: "RGB", 4: "RGBA"}.get(channels, picture.mode)))


def _gif(picture: Any, channels: int) -> np.ndarray:
    if picture.n_frames * picture.width * picture.height > 8 * _reading.MAX_PIXELS:
        raise ValueError(f"its frames have over {8 * _reading.MAX_PIXELS:,} pixels")
    start = 3 * picture.info.get("background", 0)
    behind = np.array((picture.getpalette() or [])[start : start + 3] or [0, 0, 0], np.uint8)
    layers = (np.asarray(frame.convert("RGBA")) for frame in ImageSequence.Iterator(picture))
    frames = [np.where(layer[..., 3:], layer[..., :3], behind) for layer in layers]
    return frames[0] if len(frames) == 1 else np.stack(frames)


_DECODERS = {"JPEG": _jpeg, "PNG": _png.samples, "GIF": _gif, "WEBP": _webp}


@contextlib.contextmanager
def _naming_failures(name: str, formats: tuple[str, ...]) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Image.UnidentifiedImageError:
        raise RuntimeError(f"{name}: the data is not a picture in {either(formats)}") from None
    except Exception as error:  # Pillow's decoders fail with many types.
        raise RuntimeError(f"{name}: cannot decode the picture: {error}") from error


def _decode(name: str, input: Tensor, mode: Mode, upright: bool, *formats: str) -> Tensor:
    channels = (ImageReadMode[mode.upper()] if isinstance(mode, str) else ImageReadMode(mode)).value
    file = io.BytesIO(_bytes(f"{name}: input", input))
    with _naming_failures(name, formats):
        picture = Image.open(file, formats=formats)
        if picture.width * picture.height > _reading.MAX_PIXELS:
            raise ValueError(f"it has over {_reading.MAX_PIXELS:,} pixels")
        kind = "JPEG" if picture.format == "MPO" else str(picture.format)
        samples = np.atleast_3d(_DECODERS[kind](picture, channels))
        if upright and kind in ("JPEG", "PNG"):
            samples = _reading.upright_samples(samples, picture)
    return from_numpy(np.array(samples, order="C")).movedim(-1, -3)


def decode_jpeg(
    input: Tensor | list[Tensor],
    mode: Mode = _UNCHANGED,
    device: Any = "cpu",
    apply_exif_orientation: bool = False,
) -> Any:
    """A JPEG, or each of a list, as bytes. It is decoded on the CPU, and then moved to `device`."""
    if isinstance(input, list):
        return [decode_jpeg(each, mode, device, apply_exif_orientation) for each in input]
    return _decode("decode_jpeg", input, mode, apply_exif_orientation, "JPEG").to(device)


def decode_png(
    input: Tensor, mode: Mode = _UNCHANGED, apply_exif_orientation: bool = False
) -> Tensor:
    """A PNG as uint8, or as uint16 if it has 16 bits. Unchanged, a palette gives its indices."""
    return _decode("decode_png", input, mode, apply_exif_orientation, "PNG")


def decode_gif(input: Tensor) -> Tensor:
    """A GIF in RGB. One of several frames gives (frames, channels, height, width)."""
    return _decode("decode_gif", input, _UNCHANGED, False, "GIF")


def decode_webp(input: Tensor, mode: Mode = _UNCHANGED) -> Tensor:
    """A WebP in RGB or RGBA. As in torchvision, the grey modes only give a warning."""
    return _decode("decode_webp", input, mode, False, "WEBP")


def decode_image(
    input: Tensor | PathLike, mode: Mode = _UNCHANGED, apply_exif_orientation: bool = False
) -> Tensor:
    """A JPEG, PNG, GIF or WebP, from its bytes or its path. A GIF is always in RGB.

    >>> decode_image(encode_png(flow.full((1, 1, 2), 7, dtype=flow.uint8)), "RGB").shape
    rillflow.Size([3, 1, 2])
    """
    data = input if isinstance(input, Tensor) else read_file(input)
    return _decode("decode_image", data, mode, apply_exif_orientation, *_DECODERS)


def read_image(
    path: PathLike, mode: Mode = _UNCHANGED, apply_exif_orientation: bool = False
) -> Tensor:
    """`decode_image` of a file."""
    return decode_image(read_file(path), mode, apply_exif_orientation)


def _encode(name: str, input: Tensor, format: str, **options: Any) -> Tensor:
    check_dtype(f"{name}: input", input, uint8)
    check_rank(f"{name}: input", input, 3)
    if len(input) not in (1, 3) or not input.numel():
        raise RuntimeError(f"{name}: input needs 1 or 3 channels, and pixels, got {input.shape}")
    pixels = input.cpu().permute(1, 2, 0).squeeze(2).contiguous().numpy()
    Image.fromarray(pixels).save(file := io.BytesIO(), format, **options)
    return _vector(file.getvalue()).to(input.device)


def encode_jpeg(input: Tensor | list[Tensor], quality: int = 75) -> Any:
    """A picture of bytes, or each of a list, as a JPEG with a quality from 1 to 100."""
    if not 1 <= quality <= 100:
        raise ValueError(f"encode_jpeg: quality must be from 1 to 100, got {quality}")
    if isinstance(input, list):
        return [encode_jpeg(each, quality) for each in input]
    return _encode("encode_jpeg", input, "JPEG", quality=quality)


def encode_png(input: Tensor, compression_level: int = 6) -> Tensor:
    """A picture of bytes as a PNG, compressed at a level from 0 to 9."""
    if not 0 <= compression_level <= 9:
        raise RuntimeError(f"encode_png: compression_level must be 0 to 9, got {compression_level}")
    return _encode("encode_png", input, "PNG", compress_level=compression_level)


def write_jpeg(input: Tensor, filename: PathLike, quality: int = 75) -> None:
    """`encode_jpeg`, into a file."""
    write_file(filename, encode_jpeg(input, quality).cpu())


def write_png(input: Tensor, filename: PathLike, compression_level: int = 6) -> None:
    """`encode_png`, into a file."""
    write_file(filename, encode_png(input, compression_level).cpu())
