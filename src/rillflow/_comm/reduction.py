"""What every transport's reductions share, so that all give the same values."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import numpy as np

COMBINE: dict[str, np.ufunc] = {
    "SUM": np.add, "AVG": np.add, "PROD": np.multiply, "MIN": np.minimum, "MAX": np.maximum,
    "BAND": np.bitwise_and, "BOR": np.bitwise_or, "BXOR": np.bitwise_xor,
}  # fmt: skip
"""By the value of a `ReduceOp`."""


def is_half(dtype: np.dtype) -> bool:
    """Whether it is reduced in float32."""
    return dtype.kind not in "biu" and dtype.itemsize < 4


def _flip_negatives(bits: np.ndarray) -> None:
    """Make the bits of floats sort, as integers, like the floats. It is its own inverse."""
    bits ^= (bits >> 8 * bits.itemsize - 1) & np.iinfo(bits.dtype).max


@contextlib.contextmanager
def as_sort_keys(values: np.ndarray, op: str) -> Iterator[np.ndarray]:
    """Yield the array to reduce for some values, and restore them afterwards.

    A plain MAX or MIN keeps a NaN, or the sign of a zero, depending on which operand comes first.
    So floats are reduced as integers, with NaN as the extreme that wins.
    """
    if op not in ("MAX", "MIN") or values.dtype.kind != "f":
        yield values
        return
    nans, keys = np.isnan(values), values.view(f"i{values.itemsize}")
    _flip_negatives(keys)
    keys[nans] = np.iinfo(keys.dtype).max if op == "MAX" else np.iinfo(keys.dtype).min
    try:
        yield keys
    finally:
        _flip_negatives(keys)


def combined(terms: list[np.ndarray], op: str) -> np.ndarray:
    """The reduction of the ranks' terms, in their order. It may overwrite them."""
    if is_half(terms[0].dtype):
        terms = [term.astype(np.float32) for term in terms]
    with np.errstate(all="ignore"), as_sort_keys(terms[0], op) as total:
        for term in terms[1:]:
            with as_sort_keys(term, op) as keys:
                COMBINE[op](total, keys, out=total)
        if op == "AVG":
            total /= len(terms)
    return terms[0]
