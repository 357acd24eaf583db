"""OneFlow's bridge to PyTorch. Both directions share memory, and neither carries history."""

from __future__ import annotations

import importlib
from typing import Any

from rillflow._core.annotations import Tensor
from rillflow._core.checks import describe
from rillflow._tensor.dlpack import from_dlpack

__all__ = ["from_torch", "to_torch"]


def from_torch(torch_tensor: Any) -> Tensor:
    """A tensor on the memory of one of PyTorch's."""
    if not hasattr(torch_tensor, "detach"):
        raise TypeError(f"from_torch: expected a PyTorch tensor, got {describe(torch_tensor)}")
    return from_dlpack(torch_tensor.detach())


def to_torch(flow_tensor: Tensor) -> Any:
    """A PyTorch tensor on a tensor's memory. Only this call needs PyTorch to be installed."""
    if not isinstance(flow_tensor, Tensor):
        raise TypeError(f"to_torch: expected a tensor, got {describe(flow_tensor)}")
    return importlib.import_module("torch").from_dlpack(flow_tensor.detach())
