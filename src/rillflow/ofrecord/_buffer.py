"""Batches whose elements are no numbers: records, or arrays of different shapes."""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import Any

import numpy as np

from rillflow._core.annotations import DeviceLike, DType, Shape, Tensor
from rillflow._core.checks import describe
from rillflow._core.device import CPU, Device
from rillflow._core.dialect import qualified
from rillflow._core.dispatch.errors import reporting
from rillflow._core.sbp import Sbp
from rillflow._core.spec import Size
from rillflow._distributed.placement import Placement, Sharding
from rillflow._graph.feed import Pending
from rillflow._transforms.tracing import current_tracer, graph_break
from rillflow.ofrecord import _host


class ElementType(enum.Enum):
    """The `dtype` of a `TensorBuffer`. No tensor has it."""

    record = enum.auto()
    tensor_buffer = enum.auto()

    def __repr__(self) -> str:
        return qualified(self.name)

    __str__ = __repr__


record, tensor_buffer = ElementType.record, ElementType.tensor_buffer


def check_cpu(device: DeviceLike | None) -> None:
    if device is not None and Device(device).type != "cpu":
        raise ValueError(f"device must be the CPU, got {device}; move the decoded tensors instead")


class TensorBuffer:
    """A batch of records, or of arrays that may differ in shape. Readers and decoders give it.

    It is no `Tensor`: only the decoders, `nn.image` and `tensor_buffer_to_tensor` take it. A
    global one holds this rank's elements.

    >>> batch = flow.gen_tensor_buffer([2], [[1], [3]], [5, 7])
    >>> batch.shape, batch.dtype
    (rillflow.Size([2]), rillflow.tensor_buffer)
    >>> [x.tolist() for x in batch.numpy()]
    [[5.0], [7.0, 7.0, 7.0]]
    """

    __hash__ = None  # type: ignore[assignment]  # As a graph's argument, each would be traced anew.

    def __init__(
        self,
        items: list[Any] | Pending,
        shape: Shape,
        sharding: Sharding | None = None,
        dtype: ElementType = tensor_buffer,
    ) -> None:
        self._items, self._shape, self._sharding, self._dtype = items, shape, sharding, dtype

    @property
    def shape(self) -> Size:
        """The shape of the batch, without those of its elements."""
        return Size(self._shape)

    @property
    def dtype(self) -> ElementType:
        """`record` or `tensor_buffer`."""
        return self._dtype

    @property
    def is_global(self) -> bool:
        """Whether it has a placement."""
        return self._sharding is not None

    @property
    def is_local(self) -> bool:
        """Whether it has no placement."""
        return self._sharding is None

    @property
    def device(self) -> Device:
        """The CPU, or a global buffer's placement."""
        return CPU if self._sharding is None else self._sharding.placement

    def _global(self) -> Sharding:
        if self._sharding is None:
            raise RuntimeError("the buffer must be global, but is local; give its reader an sbp")
        return self._sharding

    @property
    def placement(self) -> Placement:
        """The ranks that hold a global buffer."""
        return self._global().placement

    @property
    def sbp(self) -> tuple[Sbp, ...]:
        """How a global buffer lies along each axis of its placement."""
        return self._global().sbp

    def to_local(self) -> TensorBuffer:
        """This rank's elements of a global buffer."""
        shape = self._global().shard_shape(self._shape)
        return TensorBuffer(self._items, shape, None, self._dtype)

    @reporting
    def to(self, device: DeviceLike) -> TensorBuffer:
        """The buffer itself, since it can only be on the CPU."""
        check_cpu(device)
        return self

    @reporting
    def numpy(self) -> list[np.ndarray]:
        """Copies of the arrays, as a flat list."""
        checked("the buffer", self)
        if self.is_global:
            raise RuntimeError("the buffer must be local; to_local() gives this rank's elements")
        if type(self._items) is Pending and current_tracer() is not None:
            graph_break("a tensor buffer has no values while a graph is traced")
        return [np.array(x) for x in _host.concrete(self._items)]

    def __len__(self) -> int:
        return self._shape[0]

    def __repr__(self) -> str:
        layout = f", placement={self.placement}, sbp={self.sbp}" if self.is_global else ""
        return f"TensorBuffer(shape={self._shape}, dtype={self._dtype}{layout})"

    def _map(self, name: str, function: Callable[..., np.ndarray], *others: Any) -> TensorBuffer:
        """The buffer of `function(element, *its entries in the others)`, computed in parallel."""
        items = _host.call(name, _host.in_parallel, function, self._items, *others)
        return TensorBuffer(items, self._shape, self._sharding)

    def _dense(
        self, name: str, fill: Callable[..., object], shape: Shape, dtype: DType, *others: Any
    ) -> Tensor:
        """The tensor of `shape` for each element, whose zeros `fill(row, element, ...)` writes."""

        def fill_rows(array: np.ndarray, items: list[Any], *columns: Any) -> None:
            rows = array.reshape(len(items), *shape)
            for i, arguments in enumerate(zip(items, *columns, strict=True)):
                fill(rows[i, ...], *arguments)

        whole = (*self._shape, *shape)
        return _host.tensor(name, fill_rows, [self._items, *others], whole, dtype, self._sharding)

    def _alongside(self, name: str, tensor: Any) -> Tensor:
        """A tensor with an entry for each element, laid out as the buffer is."""
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, not {describe(tensor)}")
        if tensor.shape != self._shape:
            raise RuntimeError(f"{name} must have shape {self._shape}, got {tuple(tensor.shape)}")
        if tensor.is_global != self.is_global:
            raise RuntimeError(f"{name} must be {'global' if self.is_global else 'local'} too")
        return tensor.to_global(self.placement, self.sbp) if self.is_global else tensor


def checked(name: str, value: Any, dtype: ElementType = tensor_buffer) -> TensorBuffer:
    if not isinstance(value, TensorBuffer) or value.dtype is not dtype:
        wanted = "records from an OFRecordReader" if dtype is record else "a tensor buffer"
        given = f"of dtype {value.dtype}" if isinstance(value, TensorBuffer) else describe(value)
        raise TypeError(f"{name} must be {wanted}, not {given}")
    return value


def checked_batch(name: str, value: Any) -> TensorBuffer:
    if len(checked(name, value).shape) != 1:
        raise RuntimeError(f"{name} must have 1 dimension, got shape {value._shape}")
    return value
