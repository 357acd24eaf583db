"""A PNG's samples at their full depth, converted as libpng converts them."""

from __future__ import annotations

from typing import Any

import numpy as np
from PIL import Image

from rillflow.vision.datasets._reading import low_bytes, relaid

_LUMINANCE = (9794, 19234, 3740)  # Of red, green and blue, in 2⁻¹⁵.


def _stored(picture: Any) -> np.ndarray:
    """As (height, width, channels). Pillow alone keeps only the high bytes of several channels."""
    layout = picture.tile[0][3]
    if layout == "LA;16B":  # Its four bytes can be read as four channels.
        picture.tile = relaid(picture.tile, lambda _: "RGBA")
        return np.asarray(picture).view(">u2").astype(np.uint16)
    if low_bytes(layout) != layout:
        low: Any = Image.open(picture.fp, formats=["PNG"])
        low.tile = relaid(low.tile, low_bytes)
        return np.asarray(low) | np.asarray(picture).astype(np.uint16) << 8
    plain = np.asarray(picture.convert("L") if picture.mode == "1" else picture)
    return np.atleast_3d(plain.astype(np.uint16) if picture.mode.startswith("I") else plain)


def samples(picture: Any, channels: int) -> np.ndarray:
    """With that many channels, or with 0 as they are stored."""
    if not channels:
        return _stored(picture)
    stored = np.asarray(picture.convert("RGBA")) if picture.mode == "P" else _stored(picture)
    colour = stored[..., : 3 if stored.shape[-1] > 2 else 1]
    if channels < 3 and colour.shape[-1] == 3:
        weighted = colour @ np.array(_LUMINANCE) + (stored.dtype == np.uint16) * 2**14
        colour = (weighted >> 15).astype(stored.dtype)[..., None]
    colour = np.broadcast_to(colour, (*colour.shape[:2], 3 if channels > 2 else 1))
    if channels % 2:
        return colour
    is_opaque, last = stored.shape[-1] % 2, stored[..., -1:]
    alpha = np.full_like(last, np.iinfo(stored.dtype).max) if is_opaque else last
    return np.concatenate([colour, alpha], -1)
