"""Layers that learn their input's size from their first call, or from a state dict."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar, Self

from rillflow._core.annotations import DeviceLike, DType, Ints, Shape, Tensor
from rillflow._core.checks import check_min_rank, check_rank, describe
from rillflow._core.modes import modes
from rillflow.nn.modules.batchnorm import BatchNorm1d, BatchNorm2d, BatchNorm3d, _NormBase
from rillflow.nn.modules.conv import (
    Conv1d,
    Conv2d,
    Conv3d,
    ConvTranspose1d,
    ConvTranspose2d,
    ConvTranspose3d,
    _ConvNd,
)
from rillflow.nn.modules.instancenorm import InstanceNorm1d, InstanceNorm2d, InstanceNorm3d
from rillflow.nn.modules.linear import Linear
from rillflow.nn.modules.module import Module
from rillflow.nn.parameter import Parameter, UninitializedBuffer, UninitializedParameter, is_lazy

__all__ = [
    "LazyBatchNorm1d", "LazyBatchNorm2d", "LazyBatchNorm3d", "LazyConv1d", "LazyConv2d",
    "LazyConv3d", "LazyConvTranspose1d", "LazyConvTranspose2d", "LazyConvTranspose3d",
    "LazyInstanceNorm1d", "LazyInstanceNorm2d", "LazyInstanceNorm3d", "LazyLinear",
    "UninitializedBuffer", "UninitializedParameter",
]  # fmt: skip


class LazyModuleMixin(Module):
    """Calls `initialize_parameters` with the first inputs, and then turns into `cls_to_become`."""

    cls_to_become: ClassVar[type[Module] | None] = None
    _has_seen_input = False
    _infer_parameters = _lazy_load_hook = None  # PyTorch's pickles look its hooks up here.

    def initialize_parameters(self, *args: Any, **kwargs: Any) -> None:
        """Materialise every uninitialised parameter and buffer, to suit these inputs."""
        raise NotImplementedError(f"{self._get_name()}: initialize_parameters is not defined")

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for name in "_initialize_hook", "_load_hook":  # PyTorch's layers do our work in hooks.
            if name in state:
                vars(self).pop(name).remove()

    def _lazy_tensors(self) -> dict[str, Any]:
        return {name: x for name, x in (self._parameters | self._buffers).items() if is_lazy(x)}

    def has_uninitialized_params(self) -> bool:
        """Whether any parameter or buffer still has no shape."""
        return bool(self._lazy_tensors())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self._has_seen_input:
            if modes.tracer is not None and self.has_uninitialized_params():
                modes.tracer.refuse(f"{self._get_name()} must first be called eagerly")
            self.initialize_parameters(*args, **kwargs)
            if left := [*self._lazy_tensors()]:
                raise RuntimeError(f"{self._get_name()}: initialize_parameters left out {left}")
            if self.cls_to_become is not None:
                self.__class__ = self.cls_to_become  # type: ignore[assignment]
                return self(*args, **kwargs)
            self._has_seen_input = True
        return super().__call__(*args, **kwargs)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        waiting = self._lazy_tensors().keys() & self._buffers.keys()
        super()._apply(fn, recurse)
        for name in waiting:  # A converted buffer is a plain tensor.
            converted = getattr(self, name)
            self._buffers[name] = UninitializedBuffer(False, converted.device, converted.dtype)
        return self

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name in self._lazy_tensors().keys() & self._own_state().keys():
            destination[prefix + name] = getattr(self, name)  # Detached, it would pass for empty.

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        for name, tensor in self._lazy_tensors().items():
            if isinstance(value := state_dict.get(prefix + name), Tensor) and not is_lazy(value):
                tensor.materialize(value.shape)
        super()._load_from_state_dict(state_dict, prefix, *rest)


class _LazyLayer(LazyModuleMixin):
    """A built-in layer, which is first built for a size of zero."""

    _size_name: ClassVar[str]
    _size_of: Callable[[Tensor], int]
    _shape_for: Callable[[str], Shape]
    """A parameter's or a buffer's shape, once the size is known."""

    def _defer(self) -> None:
        for name, x in self._own_state().items():
            if x.ndim:
                lazy = UninitializedParameter if isinstance(x, Parameter) else UninitializedBuffer
                setattr(self, name, lazy(x.requires_grad, x.device, x.dtype))

    def reset_parameters(self) -> None:
        """Draw new initial values, once the shapes are known."""
        if getattr(self, self._size_name) and not self.has_uninitialized_params():
            super().reset_parameters()  # type: ignore[misc]

    def initialize_parameters(self, input: Tensor, *args: Any, **kwargs: Any) -> None:
        if not isinstance(input, Tensor):
            raise TypeError(f"{self._get_name()}: input must be a tensor, not {describe(input)}")
        setattr(self, self._size_name, self._size_of(input))
        waiting = self._lazy_tensors()
        for name, tensor in waiting.items():
            tensor.materialize(self._shape_for(name))
        if waiting:
            self.reset_parameters()


class LazyLinear(_LazyLayer, Linear):
    """A `Linear` that takes `in_features` from its first input.

    >>> layer = nn.LazyLinear(2)
    >>> _ = layer(flow.ones(3, 4))
    >>> layer
    Linear(in_features=4, out_features=2)
    """

    cls_to_become, _size_name = Linear, "in_features"

    def __init__(
        self,
        out_features: int,
        bias: bool = True,
        device: DeviceLike | None = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__(0, out_features, bias, device, dtype)
        self._defer()

    def _size_of(self, input: Tensor) -> int:
        check_min_rank("LazyLinear: input", input, 1)
        return input.shape[-1]

    def _shape_for(self, name: str) -> Shape:
        return (self.out_features,) if name == "bias" else (self.out_features, self.in_features)


class _LazyConvNd(_LazyLayer, _ConvNd):
    _size_name = "in_channels"

    def __init__(self, out_channels: int, kernel_size: Ints, *args: Any, **kwargs: Any) -> None:
        super().__init__(0, out_channels, kernel_size, *args, **kwargs)
        self._defer()

    def _size_of(self, input: Tensor) -> int:
        check_rank(f"{self._get_name()}: input", input, self._rank + 1, self._rank + 2)
        dim = -1 if self.channel_pos == "channels_last" else -self._rank - 1
        return self._channels("in_channels", input.shape[dim])

    def _shape_for(self, name: str) -> Shape:
        return (self.out_channels,) if name == "bias" else self._weight_shape()


class _LazyNorm(_LazyLayer, _NormBase):
    _size_name = "num_features"

    def __init__(
        self,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: DeviceLike | None = None,
        dtype: DType | None = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(0, eps, momentum, affine, track_running_stats, device, dtype, bias=bias)
        self._defer()

    def _size_of(self, input: Tensor) -> int:
        self._check_input_dim(input)
        return input.shape[self._channel_dim(input)]

    def _shape_for(self, name: str) -> Shape:
        return (self.num_features,)


class LazyConv1d(_LazyConvNd, Conv1d):
    """A `Conv1d` without `in_channels`, which its first input gives."""

    cls_to_become = Conv1d


class LazyConv2d(_LazyConvNd, Conv2d):
    """A `Conv2d` without `in_channels`, which its first input gives."""

    cls_to_become = Conv2d


class LazyConv3d(_LazyConvNd, Conv3d):
    """A `Conv3d` without `in_channels`, which its first input gives."""

    cls_to_become = Conv3d


class LazyConvTranspose1d(_LazyConvNd, ConvTranspose1d):
    """A `ConvTranspose1d` without `in_channels`, which its first input gives."""

    cls_to_become = ConvTranspose1d


class LazyConvTranspose2d(_LazyConvNd, ConvTranspose2d):
    """A `ConvTranspose2d` without `in_channels`, which its first input gives."""

    cls_to_become = ConvTranspose2d


class LazyConvTranspose3d(_LazyConvNd, ConvTranspose3d):
    """A `ConvTranspose3d` without `in_channels`, which its first input gives."""

    cls_to_become = ConvTranspose3d


class LazyBatchNorm1d(_LazyNorm, BatchNorm1d):
    """A `BatchNorm1d` without `num_features`, which its first input gives."""

    cls_to_become = BatchNorm1d


class LazyBatchNorm2d(_LazyNorm, BatchNorm2d):
    """A `BatchNorm2d` without `num_features`, which its first input gives."""

    cls_to_become = BatchNorm2d


class LazyBatchNorm3d(_LazyNorm, BatchNorm3d):
    """A `BatchNorm3d` without `num_features`, which its first input gives."""

    cls_to_become = BatchNorm3d


class LazyInstanceNorm1d(_LazyNorm, InstanceNorm1d):
    """An `InstanceNorm1d` without `num_features`, which its first input gives."""

    cls_to_become = InstanceNorm1d


class LazyInstanceNorm2d(_LazyNorm, InstanceNorm2d):
    """An `InstanceNorm2d` without `num_features`, which its first input gives."""

    cls_to_become = InstanceNorm2d


class LazyInstanceNorm3d(_LazyNorm, InstanceNorm3d):
    """An `InstanceNorm3d` without `num_features`, which its first input gives."""

    cls_to_become = InstanceNorm3d
