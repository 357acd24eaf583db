"""Switches that programs set for PyTorch's accelerator libraries, and questions about those."""

import sys as _sys
from types import ModuleType as _ModuleType
from typing import Any as _Any

from rillflow.backends import cpu, cuda, cudnn, mkldnn, mps

__all__ = ["cpu", "cuda", "cudnn", "mkldnn", "mps"]

fp32_precision = "none"
"""Setting it sets that of `cudnn` and of `cuda.matmul`."""


class _Switches(_ModuleType):
    def __setattr__(self, name: str, value: _Any) -> None:
        if name == "fp32_precision":
            cudnn.fp32_precision = cuda.matmul.fp32_precision = value
        super().__setattr__(name, value)


_sys.modules[__name__].__class__ = _Switches
