"""The layers that `quantize` leaves in a model."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self

from rillflow._core.annotations import DeviceLike, DType, Tensor
from rillflow._core.checks import as_int, check_choice, check_dtype, check_not_negative
from rillflow._core.dispatch.entry import entry
from rillflow._core.dtype import float32, int32, int64
from rillflow._operators import zeros
from rillflow._ops.pointwise.requirements import required
from rillflow.nn.modules._layer import Member
from rillflow.nn.parameter import Parameter
from rillflow.quantization._float_view import FloatView
from rillflow.quantization._packing import LONGEST_GROUP, PANEL, QUAD, Packed, dequantized
from rillflow.quantization._product import DTYPES, int8_linear
from rillflow.quantization._stored import PackedLayer, zero_weights

GROUP_SIZE = 64


def checked_group_size(owner: str, group_size: int | None) -> int | None:
    if group_size is None:
        return None
    size = as_int(f"{owner}: group_size", group_size)
    if size % QUAD or not 0 < size <= LONGEST_GROUP:
        raise ValueError(
            f"{owner}: group_size must be None or a multiple of {QUAD} from {QUAD} to"
            f" {LONGEST_GROUP}, got {size}"
        )
    return size


class _Grouped(PackedLayer):
    """A matrix in groups. It stands for floats of a dtype, which `to` changes."""

    _is_transposed = False

    def __init__(
        self,
        shape: tuple[int, int],
        group_size: int | None,
        device: DeviceLike | None,
        dtype: DType | None,
        packed: Packed | None,
    ) -> None:
        super().__init__()
        name = type(self).__name__
        outputs, inputs = (as_int(f"{name}: a size", size) for size in shape)
        check_not_negative(f"{name}: the sizes", (outputs, inputs))
        self.group_size = checked_group_size(name, group_size)
        self._dtype = zeros((), dtype=dtype, device="meta").dtype
        check_choice(f"{name}: dtype", self._dtype, DTYPES)
        packed = packed or zero_weights(outputs, inputs, self.group_size, device)
        self._hold(packed, outputs, inputs)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._dtype = fn(self.weight_scales[:1, :1].to(self._dtype)).dtype
        return super()._apply(fn, recurse)

    def _matrix(self) -> Tensor:
        matrix = dequantized(self._packed(), *self._features)
        return (matrix.mT if self._is_transposed else matrix).to(self._dtype).contiguous()

    @property
    def weight(self) -> Any:
        """The floats that the levels stand for, read-only. Each use of its values converts them."""
        scales = self.weight_scales
        if not isinstance(scales, Tensor) or scales._spec.kind:  # As under `fx`, or on ranks.
            return self._matrix()
        shape = self._features[::-1] if self._is_transposed else self._features
        return FloatView.of(scales._spec.new(shape, self._dtype), self._matrix)


class Int8Linear(_Grouped):
    """A linear layer with int8 weights, and a scale for each `group_size` of an output's inputs.

    `quantize` makes it from a float layer. A new one has weights of zero, for a state dict to fill.

    >>> flow.quantize(nn.Linear(128, 3))
    Int8Linear(in_features=128, out_features=3, group_size=64)
    """

    bias = Member()

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        group_size: int | None = GROUP_SIZE,
        device: DeviceLike | None = None,
        dtype: DType | None = None,
        *,
        _packed: Packed | None = None,
    ) -> None:
        super().__init__((out_features, in_features), group_size, device, dtype, _packed)
        self.out_features, self.in_features = self._features
        offsets = zeros(self.out_features, dtype=dtype, device=device)
        self.register_parameter("bias", Parameter(offsets, requires_grad=False) if bias else None)

    def forward(self, input: Tensor) -> Tensor:
        return int8_linear(input, *self._packed(), self.bias, *self._features)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}{', bias=False' * (self.bias is None)}, group_size={self.group_size}"


def int8_embedding(
    input: Tensor, levels: Tensor, scales: Tensor, columns: Tensor, count: int, width: int
) -> Tensor:
    check_dtype("input", input, int64, int32)
    message = f"embedding: an index must be from 0 to {count - 1}, got {{}}"
    index = required(input, (input >= 0) & (input < count), message).flatten()
    panel, column = index // PANEL, index % PANEL
    rows = levels[panel, :, :, column].to(float32) * scales[panel, :, column][..., None, None]
    return (rows.flatten(1)[:, :width] * columns[1] + columns[0]).reshape(*input.shape, width)


int8_embedding = entry("int8_embedding", int8_embedding)


class Int8Embedding(_Grouped):
    """An embedding in the layout of `Int8Linear`, so that the two can share their weights."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        group_size: int | None = GROUP_SIZE,
        device: DeviceLike | None = None,
        dtype: DType | None = None,
        *,
        _packed: Packed | None = None,
    ) -> None:
        super().__init__((num_embeddings, embedding_dim), group_size, device, dtype, _packed)
        self.num_embeddings, self.embedding_dim = self._features
        self.padding_idx = padding_idx

    def forward(self, input: Tensor) -> Tensor:
        rows = int8_embedding(input, *self._packed(), *self._features)
        return rows.to(self._dtype)

    def extra_repr(self) -> str:
        sizes = f"num_embeddings={self.num_embeddings}, embedding_dim={self.embedding_dim}"
        return f"{sizes}, group_size={self.group_size}"
