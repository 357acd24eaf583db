"""The limits of TOSA's level 8K, which every export keeps to."""

from __future__ import annotations

from rillflow.export._tosa.ir import Inexpressible, Value

MAX_RANK = 6
MAX_WINDOW = 8192
"""The limit on a stride, on a padding, and on a kernel's size times its dilation."""
MAX_LIST = 64
MAX_BYTES = 2**31 - 1


def check_level(x: Value) -> None:
    """Raise if a value is still beyond the limits after all rewrites."""
    if x.ndim > MAX_RANK:
        raise Inexpressible(f"TOSA's level 8K allows {MAX_RANK} dimensions, got {x.ndim}")
    if (size := x.numel * x.dtype.itemsize) > MAX_BYTES:
        raise Inexpressible(f"TOSA's level 8K allows tensors of under 2 GiB, got {size} bytes")
