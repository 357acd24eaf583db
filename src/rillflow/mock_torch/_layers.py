"""Layers that libraries build from torchvision's parts."""

from __future__ import annotations

from typing import Any

import rillflow as flow
from rillflow._core.tensor import Tensor
from rillflow.nn import Module
from rillflow.nn import functional as F


class FrozenBatchNorm2d(Module):
    """Batch normalisation whose statistics, scale and shift are all buffers, so none changes."""

    def __init__(self, num_features: int, eps: float = 1e-5) -> None:
        super().__init__()
        self.eps = eps
        identity = {"weight": 1.0, "bias": 0.0, "running_mean": 0.0, "running_var": 1.0}
        for name, value in identity.items():
            self.register_buffer(name, flow.full((num_features,), value))

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *details: Any) -> None:
        state_dict.pop(f"{prefix}num_batches_tracked", None)  # The layer that was frozen had it.
        super()._load_from_state_dict(state_dict, prefix, *details)

    def forward(self, x: Tensor) -> Tensor:
        statistics = self.running_mean, self.running_var
        return F.batch_norm(x, *statistics, self.weight, self.bias, eps=self.eps)

    def extra_repr(self) -> str:
        return f"{len(self.weight)}, eps={self.eps}"
