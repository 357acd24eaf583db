"""Rounding to a few evenly spaced levels, in floating point, for quantization-aware training."""

from __future__ import annotations

from rillflow._core.annotations import Operand, Tensor
from rillflow._core.checks import (
    FLOATING,
    as_int,
    as_number,
    check_dtype,
    check_kind,
    check_shape,
)
from rillflow._core.dispatch.operator import FLOW, operator
from rillflow._core.dtype import bfloat16, float16, float32, int32, int64
from rillflow._ops.pointwise.requirements import required


def straight_through(x: Tensor, rounded: Tensor, passes: Tensor) -> Tensor:
    """The values of `rounded`, with the gradient going on to `x` where it `passes`."""
    return rounded + (x - x.detach()).where(passes, 0)


def _levels(quant_min: int, quant_max: int) -> tuple[int, int]:
    low, high = as_int("quant_min", quant_min), as_int("quant_max", quant_max)
    if not -(2**63) <= low <= high < 2**63:
        raise RuntimeError(f"quant_min and quant_max must be int64s in order, got {low} and {high}")
    return low, high


def _fake_quantize(input: Tensor, scale: Tensor, zero_point: Tensor, low: int, high: int) -> Tensor:
    check_kind("input", input.dtype, FLOATING)
    x, scale, zero = input._upcast(), scale.detach().float(), zero_point.detach()
    steps = x.detach() * scale.reciprocal()
    levels = (steps + zero).round() if zero.is_floating_point() else steps.round() + zero
    above = levels >= low  # NaN is not, and so goes to the lowest level.
    rounded = (levels.where(above, low).clamp(max=high) - zero) * scale
    return straight_through(x, rounded, above & (levels <= high)).to(input.dtype)


def _single(name: str, value: Tensor) -> Tensor:
    if value.numel() != 1:
        raise RuntimeError(f"{name} must have one element, got shape {value._spec.shape}")
    return value.reshape(())


@operator(FLOW)
def fake_quantize_per_tensor_affine(
    input: Tensor, scale: Operand, zero_point: Operand, quant_min: int, quant_max: int
) -> Tensor:
    """Round to `(level - zero_point) * scale`, for levels from `quant_min` to `quant_max`.

    The gradient passes unchanged wherever the input was not clamped.

    >>> flow.fake_quantize_per_tensor_affine(flow.tensor([-1.0, 0.3, 9.0]), 0.25, 0, 0, 15)
    tensor([0.0000, 0.2500, 3.7500])
    """
    low, high = _levels(quant_min, quant_max)
    if not isinstance(scale, Tensor):
        scale = input.new_full((), as_number("scale", scale), dtype=float32)
    if not isinstance(zero_point, Tensor):
        if not low <= as_int("zero_point", zero_point) <= high:
            raise RuntimeError(f"zero_point must be from {low} to {high}, got {zero_point}")
        zero_point = input.new_full((), zero_point, dtype=int64)
    zero = _single("zero_point", zero_point).long()
    return _fake_quantize(input, _single("scale", scale), zero, low, high)


@operator(FLOW)
def fake_quantize_per_channel_affine(
    input: Tensor, scale: Tensor, zero_point: Tensor, axis: int, quant_min: int, quant_max: int
) -> Tensor:
    """`fake_quantize_per_tensor_affine` with a scale and a zero point for each slice of `axis`."""
    low, high = _levels(quant_min, quant_max)
    if not 0 <= (dim := as_int("axis", axis)) < input.ndim:
        raise IndexError(f"axis must be one of the input's {input.ndim}, from 0; got {dim}")
    check_dtype("scale", scale, float32, bfloat16)
    check_dtype("zero_point", zero_point, int32, float32, float16)
    check_shape("scale", scale, (input.shape[dim],))
    check_shape("zero_point", zero_point, (input.shape[dim],))
    if not zero_point.is_floating_point():
        holds = (zero_point.long() >= low) & (zero_point.long() <= high)
        message = f"zero_point must be from {low} to {high}, got {{}}"
        zero_point = required(zero_point, holds, message)
    shape = input.shape[dim], *[1] * (input.ndim - dim - 1)
    return _fake_quantize(input, scale.view(shape), zero_point.view(shape), low, high)
