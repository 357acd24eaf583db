"""The ways in which `quantize_dynamic` can store a layer's weights."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from rillflow._core.annotations import Tensor
from rillflow._core.dtype import float16
from rillflow.quantization._dtypes import qint8, quint8

_SMALLEST_SCALE = 2.0**-23  # PyTorch's.
_LARGEST_HALF = 65504.0


@dataclass(frozen=True)
class DynamicConfig:
    """The weights' dtype, and whether each output has a scale of its own."""

    dtype: Any
    per_channel: bool = False


default_dynamic_qconfig = DynamicConfig(qint8)
per_channel_dynamic_qconfig = DynamicConfig(qint8, per_channel=True)
float16_dynamic_qconfig = DynamicConfig(float16)
float_qparams_weight_only_qconfig = DynamicConfig(quint8, per_channel=True)


def symmetric(weight: Tensor, per_channel: bool) -> tuple[Tensor, Tensor]:
    """PyTorch's levels from -128 to 127, still as floats, and a column of each row's scale."""
    weight = weight.float()
    largest = weight.abs().amax(1, keepdim=True) if weight.numel() else weight.sum(1, keepdim=True)
    if not per_channel and weight.numel():
        largest = largest.amax().expand_as(largest)
    scales = (largest / 127.5).clamp(min=_SMALLEST_SCALE)
    return (weight * scales.reciprocal()).round().clamp(-128, 127), scales


def halved(weight: Tensor) -> Tensor:
    """A float16 copy, in which large weights saturate."""
    return weight.float().clamp(-_LARGEST_HALF, _LARGEST_HALF).to(float16)
