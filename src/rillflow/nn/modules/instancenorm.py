"""Instance normalisation layers."""

from __future__ import annotations

from rillflow._core.annotations import DeviceLike, DType, Tensor
from rillflow._ops.shape.views import detached_view
from rillflow.nn import functional as F
from rillflow.nn.modules.batchnorm import _NormBase

__all__ = ["InstanceNorm1d", "InstanceNorm2d", "InstanceNorm3d"]


class _InstanceNorm(_NormBase):
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        device: DeviceLike | None = None,
        dtype: DType | None = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(
            num_features, eps, momentum, affine, track_running_stats, device, dtype, bias=bias
        )

    def _channel_dim(self, input: Tensor) -> int:
        return int(input.ndim == self._ranks[-1])

    def forward(self, input: Tensor) -> Tensor:
        self._check_input_dim(input)
        batched = self._channel_dim(input) == 1
        result = F.instance_norm(
            input if batched else input.unsqueeze(0),
            self.running_mean,
            self.running_var,
            self.weight,
            self.bias,
            self.training or not self.track_running_stats,
            self.momentum or 0.0,
            self.eps,
        )
        return result if batched else detached_view(result.squeeze(0))


class InstanceNorm1d(_InstanceNorm):
    """Instance norm over sequences; see `functional.instance_norm`."""

    _ranks = (2, 3)


class InstanceNorm2d(_InstanceNorm):
    """Instance norm over images; see `functional.instance_norm`."""

    _ranks = (3, 4)


class InstanceNorm3d(_InstanceNorm):
    """Instance norm over volumes; see `functional.instance_norm`."""

    _ranks = (4, 5)
