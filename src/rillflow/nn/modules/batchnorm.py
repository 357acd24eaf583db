"""Batch normalisation layers."""

from __future__ import annotations

from typing import Any, ClassVar

from rillflow._comm.process_group import ProcessGroup, resolved
from rillflow._core.annotations import DeviceLike, DType, Tensor
from rillflow._core.checks import either
from rillflow._core.dtype import int64
from rillflow._distributed.batch_norm import batch_norm_over
from rillflow._ops.creation.factories import ones, zeros
from rillflow._ops.nn.channel_order import default_format
from rillflow.nn import functional as F
from rillflow.nn import init
from rillflow.nn.modules._layer import Layer, Member
from rillflow.nn.modules.module import Module

__all__ = [
    "BatchNorm1d", "BatchNorm2d", "BatchNorm3d", "FusedBatchNorm1d", "FusedBatchNorm2d",
    "FusedBatchNorm3d", "SyncBatchNorm",
]  # fmt: skip


class _NormBase(Layer):
    """A scale, a shift and running statistics for each channel."""

    weight, bias = Member(), Member()
    running_mean, running_var, num_batches_tracked = Member(), Member(), Member()
    _version = 2
    _ranks: ClassVar[tuple[int, ...]]

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: DeviceLike | None = None,
        dtype: DType | None = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__()
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self.affine, self.track_running_stats = affine, track_running_stats
        is_2d = isinstance(self, _BatchNorm) and getattr(self, "_ranks", None) == (4,)
        if is_2d and default_format() == "channels_last":
            self.channel_axis = 3
        self._optional_parameter("weight", affine, (num_features,), device, dtype)
        self._optional_parameter("bias", affine and bias, (num_features,), device, dtype)
        statistics = {
            "running_mean": zeros(num_features, device=device, dtype=dtype),
            "running_var": ones(num_features, device=device, dtype=dtype),
            "num_batches_tracked": zeros((), device=device, dtype=int64),
        }
        for name, tensor in statistics.items():
            self.register_buffer(name, tensor if track_running_stats else None)
        self.reset_parameters()

    def reset_running_stats(self) -> None:
        """Forget the statistics that were gathered."""
        if self.track_running_stats:
            self.running_mean.zero_()
            self.running_var.fill_(1)
            self.num_batches_tracked.zero_()

    def reset_parameters(self) -> None:
        """Go back to the identity, with no statistics."""
        self.reset_running_stats()
        if self.weight is not None:
            init.ones_(self.weight)
        if self.bias is not None:
            init.zeros_(self.bias)

    def _check_input_dim(self, input: Tensor) -> None:
        if getattr(input, "ndim", self._ranks[0]) not in self._ranks:
            raise ValueError(
                f"{self._get_name()}: input must have {either(self._ranks)} dimensions, got shape"
                f" {tuple(input.shape)}"
            )

    def _channel_dim(self, input: Tensor) -> int:
        return 1

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, local_metadata: dict[str, Any], *rest: Any
    ) -> None:
        count = self.num_batches_tracked
        if local_metadata.get("version", 1) < 2 and count is not None:  # Older files have no count.
            state_dict.setdefault(
                f"{prefix}num_batches_tracked", zeros((), dtype=int64) if count.is_meta else count
            )
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *rest)


class _BatchNorm(_NormBase):
    channel_axis = 1

    def _channel_dim(self, input: Tensor) -> int:
        return self.channel_axis

    def _normalize(self, *arguments: Any) -> Tensor:
        return F.batch_norm(*arguments)

    def forward(self, input: Tensor) -> Tensor:
        self._check_input_dim(input)
        count = self.num_batches_tracked if self.training and self.track_running_stats else None
        mean = variance = None
        if self.track_running_stats or not self.training:
            mean, variance = self.running_mean, self.running_var
        momentum, own = self.momentum, self.training or mean is None
        if momentum is None:  # A plain average over all batches.
            momentum = 1 / (int(count) + 1) if count is not None else 0.0
        if (
            count is not None
        ):  # Counted first, since a checkpoint's second run may end inside the call.
            count.add_(1)
        try:
            settings = mean, variance, self.weight, self.bias, own, momentum, self.eps
            if (axis := self.channel_axis) == 1:
                return self._normalize(input, *settings)
            return self._normalize(input.movedim(axis, 1), *settings).movedim(1, axis).contiguous()
        except (RuntimeError, ValueError, TypeError, IndexError):
            if count is not None:
                count.sub_(1)
            raise


class BatchNorm1d(_BatchNorm):
    """Batch norm over (batch, channels[, length]); see `functional.batch_norm`."""

    _ranks = (2, 3)


class BatchNorm2d(_BatchNorm):
    """Batch norm over (batch, channels, height, width); see `functional.batch_norm`."""

    _ranks = (4,)


class BatchNorm3d(_BatchNorm):
    """Batch norm over (batch, channels, depth, height, width); see `functional.batch_norm`."""

    _ranks = (5,)


class SyncBatchNorm(_BatchNorm):
    """Batch norm for input of any rank, with statistics over all ranks' batches in training."""

    _ranks = (2, 3, 4, 5)

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: ProcessGroup | None = None,
        device: DeviceLike | None = None,
        dtype: DType | None = None,
        *,
        bias: bool = True,
    ) -> None:
        if not isinstance(process_group, ProcessGroup | None):
            raise TypeError("SyncBatchNorm: process_group must come from distributed.new_group()")
        super().__init__(
            num_features, eps, momentum, affine, track_running_stats, device, dtype, bias=bias
        )
        self.process_group = process_group

    def _normalize(self, *arguments: Any) -> Tensor:
        input, ranks = arguments[0], resolved(self.process_group)._communicator.ranks
        if self.training and len(ranks) > 1 and isinstance(input, Tensor) and input.is_local:
            return batch_norm_over(ranks, *arguments[:5], *arguments[6:])
        return F.batch_norm(*arguments)

    @classmethod
    def convert_sync_batchnorm(
        cls, module: Module, process_group: ProcessGroup | None = None
    ) -> Module:
        """The module with each batch norm replaced by one that shares its tensors."""
        result = module
        if isinstance(module, _BatchNorm):
            settings = module.eps, module.momentum, module.affine, module.track_running_stats
            kind = _FusedSyncBatchNorm if isinstance(module, _FusedBatchNorm) else cls
            result = kind(module.num_features, *settings, process_group).train(module.training)
            if module.channel_axis != 1:
                result.channel_axis = module.channel_axis
            result._parameters.update(module._parameters)
            result._buffers.update(module._buffers)
        for name, child in list(module.named_children()):
            result.add_module(name, cls.convert_sync_batchnorm(child, process_group))
        return result


class _FusedBatchNorm(_BatchNorm):
    def forward(self, input: Tensor, addend: Tensor | None = None) -> Tensor:
        result = super().forward(input)
        return (result if addend is None else result.add_(addend)).relu_()


class _FusedSyncBatchNorm(_FusedBatchNorm, SyncBatchNorm):
    """What `convert_sync_batchnorm` makes of a fused batch norm."""


class FusedBatchNorm1d(_FusedBatchNorm):
    """`relu(BatchNorm1d(input) + addend)`, as in OneFlow."""

    _ranks = (2, 3)


class FusedBatchNorm2d(_FusedBatchNorm):
    """`relu(BatchNorm2d(input) + addend)`, as in OneFlow."""

    _ranks = (4,)


class FusedBatchNorm3d(_FusedBatchNorm):
    """`relu(BatchNorm3d(input) + addend)`, as in OneFlow."""

    _ranks = (5,)
