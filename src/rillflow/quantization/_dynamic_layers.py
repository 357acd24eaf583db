"""The linear layer and the embedding that `quantize_dynamic` leaves in a model."""

from __future__ import annotations

from typing import Any, Self

from rillflow._core.annotations import Tensor
from rillflow._core.checks import check_choice, check_dtype
from rillflow._core.dispatch.entry import entry
from rillflow._core.dtype import float16, float32, uint8
from rillflow._operators import ones, zeros
from rillflow.nn import functional as F
from rillflow.nn.modules.module import Module
from rillflow.quantization import _dtypes
from rillflow.quantization._configs import (
    DynamicConfig,
    default_dynamic_qconfig,
    float_qparams_weight_only_qconfig,
    halved,
    symmetric,
)
from rillflow.quantization._dtypes import QuantizedWeight, qint8, quint8
from rillflow.quantization._packing import in_groups, pack, packed_shape, plain_columns, unpacked
from rillflow.quantization._product import DTYPES, int8_linear
from rillflow.quantization._stored import PackedLayer, Quantized, float_weight, frozen, zero_weights


def config_of(layer: Module, default: DynamicConfig, *dtypes: object) -> DynamicConfig:
    """The `qconfig` of a float layer, which must give one of `dtypes`."""
    config = getattr(layer, "qconfig", None) or default
    if not isinstance(config, DynamicConfig) or config.dtype not in dtypes:
        wanted = " or ".join(map(str, dtypes))
        raise NotImplementedError(f"its qconfig must be a dynamic one for {wanted}, got {config}")
    return config


def float16_linear(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """In float32 or float64, with a result of the input's dtype."""
    check_dtype("input", input, *DTYPES)
    x = input._upcast()
    return F.linear(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype)).to(
        input.dtype
    )


float16_linear = entry("float16_linear", float16_linear)


class Linear(PackedLayer):
    """A linear layer with weights in qint8 or float16. `weight` and `bias` are methods.

    With qint8, each row of the input is rounded to int8 too. A new layer has weights of zero.
    """

    def __init__(
        self, in_features: int, out_features: int, bias_: bool = True, dtype: Any = qint8
    ) -> None:
        super().__init__()
        check_choice("Linear: dtype", dtype, (qint8, float16))
        self.in_features, self.out_features, self.dtype = in_features, out_features, dtype
        if dtype is qint8:
            self._hold(zero_weights(out_features, in_features, None), out_features, in_features)
        else:
            self.register_buffer("weight_values", zeros(out_features, in_features, dtype=float16))
        self.register_buffer("bias_values", zeros(out_features, dtype=float32) if bias_ else None)

    @classmethod
    def from_float(cls, mod: Module) -> Self:
        """The quantized form of an `nn.Linear`, by its `qconfig` if it has one."""
        config, weight = config_of(mod, default_dynamic_qconfig, qint8, float16), float_weight(mod)
        outputs, inputs = weight.shape
        layer = cls(inputs, outputs, False, config.dtype)
        layer.bias_values = frozen(mod.bias)
        if config.dtype is float16:
            layer.weight_values = halved(weight)
            return layer
        levels, scales = symmetric(weight, config.per_channel)
        groups = in_groups(levels, packed_shape(outputs, inputs, None))
        layer._hold(pack(groups, scales[..., None], plain_columns(inputs, weight)), outputs, inputs)
        return layer

    def weight(self) -> QuantizedWeight | Tensor:
        """A copy of the weight: its levels and scales, or for float16 its values in float32."""
        if self.dtype is float16:
            return self.weight_values.to(float32)
        levels = unpacked(self.weight_levels, *self._features).clone()
        scales = self.weight_scales[:, 0].flatten()[: self.out_features].clone()
        is_shared = bool((scales == scales[:1]).all())
        scheme = _dtypes.per_tensor_affine if is_shared else _dtypes.per_channel_affine
        return QuantizedWeight(levels, scales, scales.new_zeros(scales.shape), scheme, qint8)

    def bias(self) -> Tensor | None:
        """The bias, in float32."""
        return self.bias_values

    def forward(self, x: Tensor) -> Tensor:
        if self.dtype is float16:
            return float16_linear(x, self.weight_values, self.bias_values)
        return int8_linear(x, *self._packed(), self.bias_values, *self._features)

    def _get_name(self) -> str:
        return "DynamicQuantizedLinear"

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, dtype={self.dtype}"


class Embedding(Quantized):
    """A table in quint8, whose levels span each row from its least value to its greatest."""

    def __init__(self, num_embeddings: int, embedding_dim: int) -> None:
        super().__init__()
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.register_buffer("weight_levels", zeros(num_embeddings, embedding_dim, dtype=uint8))
        self.register_buffer("weight_scales", ones(num_embeddings, 1, dtype=float32))
        self.register_buffer("weight_offsets", zeros(num_embeddings, 1, dtype=float32))

    @classmethod
    def from_float(cls, mod: Module) -> Self:
        """The quantized form of an `nn.Embedding`."""
        config_of(mod, float_qparams_weight_only_qconfig, quint8)
        if mod.max_norm is not None:
            raise NotImplementedError("max_norm writes to the table, so it must be None")
        weight = float_weight(mod).float()
        layer, (least, greatest) = cls(*weight.shape), weight.aminmax(dim=1, keepdim=True)
        scales = (greatest - least) / 255
        layer.weight_scales, layer.weight_offsets = scales.where(scales > 0, 1.0), least
        layer.weight_levels = ((weight - least) / layer.weight_scales).round().clamp(0, 255).byte()
        return layer

    def weight(self) -> QuantizedWeight:
        """A copy of the table's levels and scales."""
        scales, scheme = self.weight_scales[:, 0].clone(), _dtypes.per_channel_affine_float_qparams
        zero_points = -self.weight_offsets[:, 0] / scales
        return QuantizedWeight(self.weight_levels.clone(), scales, zero_points, scheme, quint8)

    def forward(self, indices: Tensor) -> Tensor:
        tables = self.weight_levels, self.weight_scales, self.weight_offsets
        levels, scales, offsets = (F.embedding(indices, table) for table in tables)
        return levels * scales + offsets

    def _get_name(self) -> str:
        return "QuantizedEmbedding"

    def extra_repr(self) -> str:
        return f"num_embeddings={self.num_embeddings}, embedding_dim={self.embedding_dim}"
