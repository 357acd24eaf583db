"""What all quantized layers share: buffers of fixed dtypes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self

from rillflow._core.annotations import Tensor
from rillflow._core.checks import check_dtype
from rillflow._core.dtype import float32, int8, int64
from rillflow._operators import tensor, zeros
from rillflow.nn.modules._layer import Member
from rillflow.nn.modules.module import Module
from rillflow.nn.parameter import Parameter
from rillflow.quantization._packing import PANEL, Packed, packed_shape, plain_columns
from rillflow.quantization._product import DTYPES


class Quantized(Module):
    """A layer whose buffers keep their dtypes, when the model is converted and when it loads."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def moved(x: Tensor) -> Tensor:
            converted = fn(x)
            is_kept = converted.dtype is not x.dtype and not isinstance(x, Parameter)
            return x.to(converted.device) if is_kept else converted

        return super()._apply(moved, recurse)

    def _load_tensor(
        self, name: str, tensor: Tensor, value: Any, metadata: dict[str, Any]
    ) -> str | None:
        if name in self._buffers and isinstance(value, Tensor) and value.dtype is not tensor.dtype:
            return f"must be {tensor.dtype}, not {value.dtype}"
        return super()._load_tensor(name, tensor, value, metadata)


class PackedLayer(Quantized):
    """A layer with one matrix in the layout of `_packing`, whose padding hides its shape."""

    weight_levels, weight_scales, weight_columns = Member(), Member(), Member()

    def _hold(self, packed: Packed, outputs: int, inputs: int) -> None:
        self._features = outputs, inputs
        self.register_buffer("weight_levels", packed.levels)
        self.register_buffer("weight_scales", packed.scales)
        self.register_buffer("weight_columns", packed.columns)
        shape = tensor(self._features, dtype=int64, device=packed.levels.device)
        self.register_buffer("weight_shape", shape)

    def _packed(self) -> Packed:
        return Packed(self.weight_levels, self.weight_scales, self.weight_columns)

    def _load_tensor(
        self, name: str, tensor: Tensor, value: Any, metadata: dict[str, Any]
    ) -> str | None:
        has_values = isinstance(value, Tensor) and value.ndim == 1 and not value.is_meta
        if name == "weight_shape" and has_values and tuple(value.tolist()) != self._features:
            return f"is {tuple(value.tolist())} in the state dict, {self._features} in the module"
        return super()._load_tensor(name, tensor, value, metadata)


def zero_weights(outputs: int, inputs: int, group_size: int | None, device: Any = None) -> Packed:
    shape = packed_shape(outputs, inputs, group_size)
    scales = zeros((*shape[:2], PANEL), dtype=float32, device=device)
    return Packed(zeros(shape, dtype=int8, device=device), scales, plain_columns(inputs, scales))


def frozen(x: Tensor | None) -> Tensor | None:
    """A float32 copy of a bias."""
    return None if x is None else x.detach().to(float32, copy=True)


def float_weight(layer: Module, name: str = "weight") -> Tensor:
    """A layer's matrix, if it is one that can be quantized."""
    weight = layer._parameters.get(name)
    if weight is None or "forward" in vars(layer):
        raise NotImplementedError(
            f"its {name} must be a plain parameter and its forward the class's own, which"
            " pruning, weight norms and offloading change"
        )
    check_dtype(f"its {name}", weight, *DTYPES)
    if weight.is_global:
        raise NotImplementedError(f"its {name} must be local; call to_global afterwards")
    if not (weight.is_meta or weight.detach().float().isfinite().all()):
        raise ValueError(f"its {name} must be finite in float32, since no level stands for more")
    return weight.detach()
