"""PyTorch's paths for `rillflow.quantization`."""

from rillflow import _lazy

__getattr__ = _lazy.submodules(__name__)
