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
from rillflow.quantization._float_view import READ_ONLY
from rillflow.quantization._packing import PANEL, Packed, packed_shape, plain_columns
from rillflow.quantization._product import DTYPES

_PARTS = "levels", "scales", "columns", "offsets"


class Quantized(Module):
    """A layer whose buffers keep their dtypes, when the model is converted and when it loads."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def moved(x: Tensor) -> Tensor:
            converted = fn(x)
            is_kept = converted.dtype is not x.dtype and not isinstance(x, Parameter)
            return x.to(converted.device) if is_kept else converted

        return super()._apply(moved, recurse)

    def _stands_for(self, name: str) -> bool:
        """Whether the float layer had a tensor of this name, which other buffers now hold."""
        buffers = vars(self).get("_buffers", ())
        return f"{name}_levels" in buffers or f"{name}_values" in buffers

    def __setattr__(self, name: str, value: Any) -> None:
        if self._stands_for(name):
            raise RuntimeError(f"the {name} {READ_ONLY}")
        super().__setattr__(name, value)

    def _fault(self, name: str, value: Tensor) -> str | None:
        """Why a state dict's tensor cannot be loaded under this name."""
        if self._stands_for(name):
            return "is a float layer's; load it into the float model, and quantize that"
        if (own := self._buffers.get(name)) is None or not own.ndim:
            return None
        if value.dtype is not own.dtype:
            return f"must be {own.dtype}, not {value.dtype}"
        if value.shape != own.shape:
            return (
                f"has a size mismatch: {tuple(value.shape)} in the state dict,"
                f" {tuple(own.shape)} in the module"
            )
        return None

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, metadata: dict[str, Any], strict: bool,
        missing_keys: list[str], unexpected_keys: list[str], error_msgs: list[str],
    ) -> None:  # fmt: skip
        """All or nothing, since levels mean nothing with the scales of other weights."""
        given = {
            key.removeprefix(prefix): x for key, x in state_dict.items() if key.startswith(prefix)
        }
        tensors = {name: x for name, x in given.items() if isinstance(x, Tensor)}
        faults = [f"{prefix}{k} {why}" for k, x in tensors.items() if (why := self._fault(k, x))]
        for stem in [x.removesuffix("levels") for x in self._buffers if x.endswith("_levels")]:
            parts = [stem + part for part in _PARTS if stem + part in self._buffers]
            if 0 < len(lost := [x for x in parts if x not in given]) < len(parts):
                faults += [f"{prefix}{x} is missing from the rest of its weight" for x in lost]
        if faults and not self._load_state_dict_pre_hooks:  # A hook may yet mend them.
            error_msgs += faults
            return
        reports = missing_keys, unexpected_keys, error_msgs
        super()._load_from_state_dict(state_dict, prefix, metadata, strict, *reports)

    def _load_tensor(
        self, name: str, tensor: Tensor, value: Any, metadata: dict[str, Any]
    ) -> str | None:
        fault = self._fault(name, value) if isinstance(value, Tensor) else None
        return fault or super()._load_tensor(name, tensor, value, metadata)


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

    def _fault(self, name: str, value: Tensor) -> str | None:
        has_values = value.ndim == 1 and not value.is_meta
        if name == "weight_shape" and has_values and tuple(value.tolist()) != self._features:
            return f"is {tuple(value.tolist())} in the state dict, {self._features} in the module"
        return super()._fault(name, value)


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
    if weight is None or "forward" in vars(layer) or isinstance(vars(layer).get("bias"), Tensor):
        raise NotImplementedError(
            f"its {name} and bias must be plain parameters and its forward the class's own, which"
            " pruning, weight norms, offloading and compile change"
        )
    check_dtype(f"its {name}", weight, *DTYPES)
    if weight.is_global:
        raise NotImplementedError(f"its {name} must be local; call to_global afterwards")
    if not (weight.is_meta or weight.detach().float().isfinite().all()):
        raise ValueError(f"its {name} must be finite in float32, since no level stands for more")
    return weight.detach()
