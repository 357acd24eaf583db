"""From a file to a picture in RGB, whatever the file really holds."""

from __future__ import annotations

import collections
import contextlib
import io
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any

import numpy as np
from PIL import ExifTags, Image
from PIL.Image import Transpose

from rillflow.vision.datasets import _formats, _levels
from rillflow.vision.datasets._levels import Range
from rillflow.vision.datasets.vision import PathLike

MAX_PIXELS = 2**27
"""A larger picture is refused from its header. This admits a camera of 108 megapixels."""

_CORRECTIONS = {
    2: Transpose.FLIP_LEFT_RIGHT,
    3: Transpose.ROTATE_180,
    4: Transpose.FLIP_TOP_BOTTOM,
    5: Transpose.TRANSPOSE,
    6: Transpose.ROTATE_270,
    7: Transpose.TRANSVERSE,
    8: Transpose.ROTATE_90,
}
"""What puts each EXIF orientation upright."""

_DEEP_COLOUR = re.compile(r"((?:RGB[AX]?|[RGBA]);16)([BLN])")
_OTHER_BYTE = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
_SAMPLE, _SEVERAL = 32, 4
_UNSIGNED, _SIGNED = (1,), (2,)
_TRUE_DTYPES: dict[Any, Any] = {("I", _UNSIGNED): np.uint32, ("L", _SIGNED): np.int8}
"""By a TIFF's mode and sample format, where Pillow mistakes the sign."""


def _correction(picture: Image.Image) -> Transpose | None:
    try:
        return _CORRECTIONS[picture.getexif()[ExifTags.Base.Orientation]]
    except Exception:  # Most have no orientation, and damaged notes do not spoil the pixels.
        return None


def upright_samples(samples: np.ndarray, picture: Image.Image) -> np.ndarray:
    """A picture's samples, of any dtype, turned as its EXIF orientation asks."""
    if (correction := _correction(picture)) is None:
        return samples
    positions = np.arange(picture.height * picture.width, dtype=np.int32)
    turned = Image.fromarray(positions.reshape(samples.shape[:2])).transpose(correction)
    return samples.reshape(len(positions), -1)[np.asarray(turned)]


def _opened(file: IO[bytes]) -> Any:
    try:
        picture = Image.open(file)
    except Image.UnidentifiedImageError:
        _formats.load_plugins()
        picture = Image.open(file)
    if picture.format == "EPS":  # Pillow would run the file, in Ghostscript.
        raise Image.UnidentifiedImageError
    if picture.width * picture.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    return picture


def relaid(tiles: list[Any], change: Callable[[str], str]) -> list[Any]:
    """Pillow's decoding tiles, with their raw modes (the samples' layouts) replaced."""
    result = []
    for tile in tiles:
        layout, *rest = (tile[3],) if isinstance(tile[3], str) else tile[3]
        fields = *tile[:3], (change(layout), *rest)
        result.append(tile._make(fields) if hasattr(tile, "_make") else fields)
    return result


def low_bytes(layout: str) -> str:
    """The byte-swapped raw mode, in which Pillow keeps the low bytes of 16-bit colour."""
    deep = _DEEP_COLOUR.fullmatch(layout)
    return deep[1] + _OTHER_BYTE[deep[2]] if deep else layout


def _has_deep_planes(picture: Any) -> bool:
    """Whether a TIFF holds 16-bit colour one channel after another."""
    tags = picture.tag_v2
    is_planar = tags.get(ExifTags.Base.PlanarConfiguration) == 2
    return is_planar and picture.mode in ("RGB", "RGBA") and 16 in tags[ExifTags.Base.BitsPerSample]


def _correct_tiff(picture: Any) -> None:
    """Correct the TIFF layouts that Pillow would decode wrongly."""
    if picture.use_load_libtiff:  # That has put the bytes in this machine's order already.
        picture.tile = relaid(picture.tile, lambda x: re.sub("B(?=[FS]$)", "N", x))
    elif _has_deep_planes(picture):
        order = "L" if picture.tag_v2.prefix == b"II" else "B"
        picture.tile = relaid(picture.tile, lambda channel: f"{channel[0]};16{order}")


def _decoded(
    path: PathLike, *, draft: bool = False, data: bytes | None = None
) -> tuple[Image.Image, np.ndarray | None]:
    """A picture as Pillow has it, and its grey or colour samples if they are not plain bytes."""
    with open(path, "rb") if data is None else io.BytesIO(data) as file:
        picture = _opened(file)
        if draft and picture.format == "JPEG":
            picture.draft(None, (1, 1))
        if is_tiff := picture.format == "TIFF":
            _correct_tiff(picture)
        tiles = picture.tile if is_tiff or picture.format == "PNG" else []
        lows = relaid(tiles, low_bytes)
        is_deep_colour = lows != relaid(tiles, str)
        picture.load()
        if is_tiff and picture.use_load_libtiff and _has_deep_planes(picture):
            if np.asarray(picture)[..., :3].max() < 16:  # Pillow gives only the high bytes.
                raise ValueError("compressed colour planes must use over 12 bits; save it as PNG")
        elif is_deep_colour:
            (low := _opened(file)).tile = lows
            return picture, (np.asarray(picture).astype(np.uint16) << 8 | np.asarray(low))[..., :3]
    kind = picture.tag_v2.get(ExifTags.Base.SampleFormat, _UNSIGNED) if is_tiff else None
    if (picture.mode, kind) in _TRUE_DTYPES:
        return picture, np.asarray(picture).view(_TRUE_DTYPES[picture.mode, kind])
    return picture, np.asarray(picture) if picture.mode.startswith(("I", "F")) else None


@contextlib.contextmanager
def _naming_failures(path: PathLike) -> Iterator[None]:
    name = os.fspath(path)
    try:
        yield
    except Image.DecompressionBombError:  # Pillow has a limit too, by default a higher one.
        limit = min(MAX_PIXELS, 2 * (Image.MAX_IMAGE_PIXELS or MAX_PIXELS))
        raise OSError(f"{name} is too large: the limit is {limit:,} pixels") from None
    except MemoryError:
        raise
    except Exception as error:  # Pillow's decoders fail with many types.
        if isinstance(error, OSError) and error.filename:
            raise
        reason = str(error)
        if isinstance(error, Image.UnidentifiedImageError):
            reason = _formats.advice(name) or "its format is unknown"
        raise OSError(f"{name} is not a readable picture: {reason}") from error


def examine(path: PathLike) -> tuple[str, Range] | None:
    """Fail as `read_picture` would. Samples of more than 8 bits give their dtype and extremes."""
    with _naming_failures(path):
        _, samples = _decoded(path, draft=True)
    return None if samples is None else (samples.dtype.name, _levels.extremes(samples))


def common_extremes(paths: Sequence[str]) -> dict[str, Range]:
    """For each dtype, the extremes that several pictures reach, in an even sample of many."""
    found = collections.defaultdict(list)
    for path in paths[:: len(paths) // _SAMPLE + 1]:
        with contextlib.suppress(OSError):  # A broken one is reported when its turn comes.
            if deep := examine(path):
                found[deep[0]].append(deep[1])
    return {
        dtype: (sorted(x for x, _ in pairs)[_SEVERAL - 1], sorted(x for _, x in pairs)[-_SEVERAL])
        for dtype, pairs in found.items()
        if len(pairs) >= _SEVERAL
    }


def read_picture(
    path: PathLike,
    *,
    upright: bool,
    levels: Callable[..., Range] = _levels.likely_range,
    data: bytes | None = None,
) -> Image.Image:
    """A picture in RGB. `upright` also applies its EXIF rotation, and puts it on white if clear.

    `levels` gives black and white from the dtype and the extremes of samples of more than 8 bits.
    With the file's `data`, `path` only names it in errors.
    """
    with _naming_failures(path):
        picture, samples = _decoded(path, data=data)
        correction = _correction(picture) if upright else None
        if samples is not None:
            stored, span = picture, levels(samples.dtype.name, *_levels.extremes(samples))
            picture = Image.fromarray(_levels.to_bytes(samples, span))
            if stored.mode == "RGBA":
                picture.putalpha(stored.getchannel("A"))
        if correction is not None:
            picture = picture.transpose(correction)
        if picture.has_transparency_data:
            picture = picture.convert("RGBA")
            if upright:
                picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture)
        return picture if picture.mode == "RGB" else picture.convert("RGB")
