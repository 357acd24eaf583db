"""PyTorch's paths for quantized layers."""

from rillflow import _lazy

__getattr__ = _lazy.submodules(__name__)
