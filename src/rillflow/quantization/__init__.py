"""Models with int8 weights: `quantize_dynamic`, and the layers that `rillflow.quantize` makes."""

from rillflow.quantization import _kernels
from rillflow.quantization._configs import (
    default_dynamic_qconfig,
    float16_dynamic_qconfig,
    float_qparams_weight_only_qconfig,
    per_channel_dynamic_qconfig,
)
from rillflow.quantization._dynamic import quantize_dynamic
from rillflow.quantization._layers import Int8Embedding, Int8Linear

__all__ = [
    "Int8Embedding", "Int8Linear", "default_dynamic_qconfig", "float16_dynamic_qconfig",
    "float_qparams_weight_only_qconfig", "per_channel_dynamic_qconfig", "quantize_dynamic",
]  # fmt: skip
