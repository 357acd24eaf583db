"""A tensor's metadata, and arithmetic on shapes and strides. Strides count elements."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterable, Sequence
from enum import Enum, EnumType
from typing import TYPE_CHECKING, Any, SupportsIndex, TypeAlias

from rillflow._core.device import CPU, Device
from rillflow._core.dialect import qualified
from rillflow._core.dtype import DType
from rillflow._core.sizes import SymInt

if TYPE_CHECKING:
    from rillflow._core.batching import Axis
    from rillflow._core.tensor import Tensor

Shape: TypeAlias = tuple[int, ...]

MAX_RANK = 64
_MAX_BYTES = 2**63 - 1
_SIZES = (int, SymInt)


class Size(tuple[int, ...]):
    """A tensor's shape: a tuple of integers.

    >>> flow.zeros(2, 3, 4).shape[1:].numel()
    12
    """

    __module__ = "rillflow"
    __slots__ = ()

    def __new__(cls, sizes: Iterable[int] = ()) -> Size:
        return super().__new__(cls, [n if type(n) in _SIZES else operator.index(n) for n in sizes])

    def __repr__(self) -> str:
        return qualified(f"Size({list(self)})")

    def __getitem__(self, index: Any) -> Any:
        item = tuple.__getitem__(self, index)
        return tuple.__new__(Size, item) if type(item) is tuple else item

    def __add__(self, other: tuple[Any, ...]) -> Any:
        return _joined(self, other) if isinstance(other, tuple) else NotImplemented

    def __radd__(self, other: tuple[Any, ...]) -> Any:
        return _joined(other, self) if isinstance(other, tuple) else NotImplemented

    def __mul__(self, count: SupportsIndex) -> Size:
        return Size(tuple.__mul__(self, count))

    __rmul__ = __mul__

    def numel(self) -> int:
        """The number of elements in a tensor of this shape."""
        return math.prod(self)


def _joined(first: tuple[Any, ...], second: tuple[Any, ...]) -> tuple[Any, ...]:
    items = (*first, *second)
    return Size(items) if all(isinstance(item, int) for item in items) else items


class _ConstantType(EnumType):
    __repr__ = type.__repr__


class _Constant(Enum, metaclass=_ConstantType):
    """A value that prints and pickles as a name in the package."""

    def __init__(self, *args: object) -> None:
        self.__module__ = "rillflow"

    def __repr__(self) -> str:
        return qualified(self.name)

    __str__ = __repr__

    def __reduce_ex__(self, protocol: object) -> Any:
        return self.name


class MemoryFormat(_Constant):
    """An order of dimensions in memory."""

    __module__, __qualname__ = "rillflow", "memory_format"
    contiguous_format = 0
    preserve_format = 1
    channels_last = 2
    channels_last_3d = 3


class Layout(_Constant):
    """How a tensor's elements are stored. No tensor has one of the last two, which are blocked."""

    __module__, __qualname__ = "rillflow", "layout"
    strided = 0
    sparse_coo = 1
    sparse_csr = 2
    sparse_csc = 3
    sparse_bsr = 4
    sparse_bsc = 5


class Spec:
    """All that is known of a tensor without its elements.

    `make_spec` interns specs, so caches key on their identity. Equal specs that are distinct
    objects can occur, and only cost a cache miss.
    """

    __slots__ = (
        "byte_strides", "device", "dtype", "is_contiguous", "is_number", "ndim", "numel", "shape",
        "size", "strides",
    )  # fmt: skip
    kind: str | None = None
    """Which handler takes the calls on tensors of this class of spec."""
    layout = Layout.strided
    axes: tuple[Axis, ...] = ()
    """Those of the `vmap`s along which the tensor varies."""
    example: Spec | None = None
    """While `export` captures, and sizes may be symbolic: the spec at the traced sizes."""

    def __init__(self, shape: Shape, dtype: DType, device: Device, strides: Shape) -> None:
        self.shape, self.dtype, self.device, self.strides = shape, dtype, device, strides
        self.size = tuple.__new__(Size, shape)
        self.ndim, self.numel = len(shape), math.prod(shape)
        self.byte_strides = tuple(stride * dtype.itemsize for stride in strides)
        self.is_contiguous = self.numel == 0 or self.follows(range(self.ndim))
        self.is_number = False

    def __repr__(self) -> str:
        return f"Spec({self.shape}, {self.dtype}, '{self.device}', {self.strides})"

    def new(
        self,
        shape: Iterable[int] | None = None,
        dtype: DType | None = None,
        order: Iterable[int] | None = None,
    ) -> Spec:
        """The spec of fresh memory: contiguous, or with its dimensions in `order`."""
        shape = self.shape if shape is None else tuple(shape)
        strides = None if order is None else dense_strides(shape, order)
        return make_spec(shape, dtype or self.dtype, self.device, strides)

    def on(self, device: Device) -> Spec:
        return make_spec(self.shape, self.dtype, device, self.strides)

    def restrided(self, shape: Iterable[int], strides: Iterable[int]) -> Spec:
        return make_spec(tuple(shape), self.dtype, self.device, tuple(strides))

    def preserved(self, dtype: DType | None = None) -> Spec:
        """The spec of a copy that keeps this order of dimensions."""
        if self.is_dense:
            return make_spec(self.shape, dtype or self.dtype, self.device, self.strides)
        return self.new(dtype=dtype, order=shared_order(self.shape, [self]))

    def follows(self, order: Iterable[int]) -> bool:
        """Whether the elements lie without gaps, with dimensions in `order`, outermost first."""
        expected = dense_strides(self.shape, order)
        return all(
            n == 1 or a == b for n, a, b in zip(self.shape, self.strides, expected, strict=True)
        )

    def lies_as(self, other: Spec) -> bool:
        """Whether a spec of the same shape has the same strides, where they matter."""
        steps = zip(self.shape, self.strides, other.strides, strict=True)
        is_same = self.strides == other.strides or not self.numel
        return is_same or all(size == 1 or a == b for size, a, b in steps)

    @property
    def is_dense(self) -> bool:
        """Whether the elements fill a block of memory, each once, in any order."""
        return self.is_contiguous or self.follows(stride_order(self.strides))

    @property
    def is_channels_last(self) -> bool:
        """Whether the strides suggest that the user chose a channels-last format."""
        if self.ndim not in (4, 5) or self.numel == 0 or self.strides[1] == 0:
            return False
        if self.strides == dense_strides(self.shape, range(self.ndim)):
            return False
        reach = 0
        for dim in reversed(channels_last_order(self.ndim)):
            if self.strides[dim] < reach:
                return False
            reach = self.strides[dim] * self.shape[dim]
        return True

    @property
    def is_expanded(self) -> bool:
        """Whether some dimension repeats one element."""
        return 0 in self.strides and any(
            stride == 0 and size > 1 for size, stride in zip(self.shape, self.strides, strict=True)
        )

    @property
    def span(self) -> int:
        """The bytes from the start of the first element to the end of the last."""
        steps = zip(self.shape, self.byte_strides, strict=True)
        return self.numel and self.dtype.itemsize + sum((n - 1) * stride for n, stride in steps)

    # A spec with a `kind` overrides these, for the few things that are no primitive call. A
    # `tensor` has this spec.

    @property
    def physical(self) -> Spec:
        """The spec that holds the primal values of all examples."""
        return self

    def copies_by_layout(self, tensor: Tensor, result: Tensor) -> None:
        """Tell a capture that the strides have decided whether `result` is a copy of `tensor`."""

    def primal(self, tensor: Tensor) -> Tensor:
        """Its values without any tangent. The history is unspecified."""
        return tensor

    def place_for(self, shape: Shape) -> Device:
        """Where a new tensor should go that will be used together with this one."""
        return self.device

    def to_plain(self, tensor: Tensor) -> Tensor:
        """All its values, in a tensor of no kind."""
        return tensor

    def stored(self, tensor: Tensor) -> Tensor:
        """The part of it that is in this process's memory."""
        return tensor

    def addressable(self, tensor: Tensor) -> Tensor:
        """A view whose strides and offset describe its storage, as `as_strided` needs."""
        return tensor

    def grad_for(self, tensor: Tensor, owner: Spec) -> Tensor:
        """A gradient, converted for the tensor that it belongs to, whose spec is `owner`."""
        return tensor

    def leaf_grad(self, grad: Tensor) -> Tensor:
        """A copy of a gradient, to keep as the `grad` of a tensor with this spec."""
        return grad._copy_strided(self.preserved().strides)

    def repr_fields(self, tensor: Tensor) -> list[str]:
        """What a tensor's `repr` adds after the values."""
        return []


@functools.lru_cache(maxsize=4096)
def make_spec(
    shape: Shape, dtype: DType, device: Device = CPU, strides: Shape | None = None
) -> Spec:
    """The one spec with this metadata. No tensor can exist without passing the limits here."""
    if strides is None:
        return make_spec(shape, dtype, device, dense_strides(shape, range(len(shape))))
    if len(shape) > MAX_RANK:
        raise RuntimeError(f"a tensor can have at most {MAX_RANK} dimensions, not {len(shape)}")
    if any(size < 0 for size in shape):
        raise RuntimeError(f"sizes must not be negative, got {shape}")
    if math.prod(size or 1 for size in shape) * dtype.itemsize > _MAX_BYTES:
        raise RuntimeError(f"a tensor of shape {shape} and {dtype} would exceed 2**63 - 1 bytes")
    if max(strides, default=0) * dtype.itemsize > _MAX_BYTES:
        raise RuntimeError(f"strides {strides} of {dtype} would exceed 2**63 - 1 bytes")
    return Spec(shape, dtype, device, strides)


def dense_strides(shape: Shape, order: Iterable[int]) -> Shape:
    strides, step = [0] * len(shape), 1
    for dim in reversed(tuple(order)):
        strides[dim] = step
        step *= shape[dim] or 1
    return tuple(strides)


def stride_order(strides: Sequence[int]) -> Shape:
    """The dimensions from outermost in memory to innermost."""
    return tuple(sorted(range(len(strides)), key=lambda dim: -strides[dim]))


def channels_last_order(ndim: int) -> Shape:
    return (0, *range(2, ndim), 1)


def format_order(memory_format: MemoryFormat, ndim: int) -> Shape:
    """The order of dimensions that an explicit memory format stands for."""
    if memory_format is MemoryFormat.contiguous_format:
        return tuple(range(ndim))
    rank = {MemoryFormat.channels_last: 4, MemoryFormat.channels_last_3d: 5}.get(memory_format)
    if rank is None:
        raise RuntimeError(f"memory_format must name an order of dimensions, got {memory_format!r}")
    if ndim != rank:
        raise RuntimeError(f"{memory_format} needs a tensor of {rank} dimensions, got {ndim}")
    return channels_last_order(ndim)


def broadcast_shapes(*shapes: Shape) -> Shape:
    result: list[int] = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for dim, size in enumerate(shape, len(result) - len(shape)):
            if result[dim] == 1:
                result[dim] = size
            elif size not in (1, result[dim]):
                raise RuntimeError(
                    f"shapes {' and '.join(str(tuple(x)) for x in shapes)} do not broadcast:"
                    f" sizes {result[dim]} and {size} meet in dimension {dim}"
                )
    return tuple(result)


def broadcast_strides(shape: Shape, strides: Shape, target: Shape) -> Shape:
    """The strides that read a tensor as if it had the larger shape `target`."""
    extra = len(target) - len(shape)
    kept = zip(shape, strides, target[extra:], strict=True)
    return (0,) * extra + tuple(stride if size == goal else 0 for size, stride, goal in kept)


def shared_order(shape: Shape, operands: Sequence[Spec]) -> Shape:
    """The order of dimensions for a pointwise result: its operands', the earliest deciding."""
    all_strides = [broadcast_strides(x.shape, x.strides, shape) for x in operands]

    def is_outer(a: int, b: int) -> bool | None:
        for strides in all_strides:
            if strides[a] and strides[b]:
                if strides[a] != strides[b]:
                    return strides[a] > strides[b]
                if shape[a] > shape[b]:
                    return True
        return None

    order = list(reversed(range(len(shape))))  # Innermost first.
    for start in range(1, len(shape)):  # An insertion sort that steps over undecided pairs.
        moving = start
        for earlier in reversed(range(start)):
            verdict = is_outer(order[earlier], order[moving])
            if verdict:
                order[earlier], order[moving] = order[moving], order[earlier]
                moving = earlier
            elif verdict is not None:
                break
    return tuple(reversed(order))
