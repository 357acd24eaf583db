"""Statistics of the elements that a mask chooses."""

from __future__ import annotations

from typing import Any

import rillflow as flow
from rillflow._core.tensor import Tensor


def _chosen(input: Tensor, mask: Tensor | None) -> Tensor:
    return flow.ones_like(input, dtype=flow.bool) if mask is None else mask.bool().expand_as(input)


def _is_inexact(dtype: flow.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def mean(
    input: Tensor,
    dim: Any = None,
    *,
    keepdim: bool | None = False,
    dtype: flow.dtype | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    if not _is_inexact(dtype := dtype or input.dtype):
        raise ValueError(f"masked.mean: dtype must be floating-point or complex, got {dtype}")
    chosen, keep = _chosen(input, mask), bool(keepdim)
    total = flow.where(chosen, input.to(dtype)._upcast(), 0).sum(dim, keep)
    return (total / chosen.sum(dim, keep)).to(dtype)


def var(
    input: Tensor,
    dim: Any = None,
    unbiased: bool | None = None,
    *,
    correction: float | None = None,
    keepdim: bool | None = False,
    dtype: flow.dtype | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """The variance of complex numbers is real, but keeps their dtype."""
    if correction is None:
        correction = 1 if unbiased is None else int(unbiased)
    elif unbiased is not None:
        raise AssertionError("masked.var: give unbiased or correction, not both")
    dtype = dtype or (input.dtype if _is_inexact(input.dtype) else flow.float32)
    wide = input.to(dtype if _is_inexact(dtype) else flow.float32)._upcast()
    chosen, keep = _chosen(input, mask), bool(keepdim)
    deviations = flow.where(chosen, wide - mean(wide, dim, keepdim=True, mask=chosen), 0)
    squares = (deviations * deviations.conj()).real.sum(dim, keep)
    freedom = (chosen.sum(dim, keep).to(squares.dtype) - correction).clamp_min(0)
    return (squares.to(wide.dtype) / freedom).to(dtype)
