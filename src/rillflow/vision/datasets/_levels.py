"""Pictures with more than 8 bits to a sample, and which of their values are black and white.

Their files do not say: 16-bit samples often hold 8, 10 or 12 bits, and floats have no range at all.
"""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

Range = tuple[float, float]

_NO_DATA = 1e30  # Maps mark missing values with the largest floats.
_DARK = 1 / 16  # Below this share of a range, a picture looks black.
_FLOAT_WHITES = {1: _DARK, 255: _DARK, 4095: 1 / 4, 65535: 1 / 4}
"""Each with the share of it that a picture must reach. The first two are far more usual."""


def extremes(samples: np.ndarray) -> Range:
    """The least and the greatest value, ignoring those that mark missing data."""
    if samples.dtype.kind == "f":
        samples = samples[np.abs(samples) < _NO_DATA]
    return (float(samples.min()), float(samples.max())) if samples.size else (0.0, 0.0)


def likely_range(dtype: str, low: float, high: float, depths: Iterable[int] = (8, 12, 16)) -> Range:
    """Black and white for these extremes: the usual range that they fit, or else themselves.

    Integers get the first of the `depths`, in bits, that holds them. Resampling overshoots, so a
    range also fits values a little below zero, and floats a little above white.
    """
    if np.dtype(dtype).kind == "f":
        usual = (x for x, share in _FLOAT_WHITES.items() if share * x < high <= (1 + _DARK) * x)
        white = next(usual, high if high > 0 else 1)
    else:
        bits = int(max(high, 0)).bit_length()
        white = 2 ** next((depth for depth in depths if depth >= bits), bits) - 1
    if low >= 0 or -low <= _DARK * high:
        return 0.0, float(white)
    return low, high if high > low else 0.0


def looks_blank(found: Range, levels: Range) -> bool:
    """Whether a picture has contrast, but too little to be seen between this black and white."""
    return 0 < found[1] - found[0] < _DARK / 4 * (levels[1] - levels[0])


def is_clipped(found: Range, levels: Range) -> bool:
    margin = _DARK * (levels[1] - levels[0])
    return found[0] < levels[0] - margin or found[1] > levels[1] + margin


def to_bytes(samples: np.ndarray, levels: Range) -> np.ndarray:
    """Values from black to white as 0 to 255. Those outside are clipped, and NaN is black."""
    black, white = levels
    with np.errstate(invalid="ignore"):  # A signalling NaN would warn.
        values = np.nan_to_num(samples.astype(np.float64), copy=False, nan=black)
    values.clip(black, white, out=values)
    values -= black
    if samples.dtype.kind != "f":
        values *= 256 / (white - black + 1)  # For a whole number of bits, a shift.
    elif levels != (0, 255):  # Those are cut off, as Pillow does it.
        values *= 255 / (white - black)
        values += 0.5
    return values.astype(np.uint8)
