"""The layers that `quantize_dynamic` makes."""

from rillflow.ao.nn.quantized import dynamic
from rillflow.quantization._dynamic_layers import Embedding

__all__ = ["Embedding", "dynamic"]
