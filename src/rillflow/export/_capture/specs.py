"""The metadata of a tensor during a capture, and the shapes of primitives' results."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from rillflow._core.device import Device
from rillflow._core.dispatch.call import Window
from rillflow._core.dispatch.primitive import Primitive
from rillflow._core.dtype import DType
from rillflow._core.sizes import SymInt, hint
from rillflow._core.spec import Shape, Size, Spec, broadcast_shapes
from rillflow.export._capture.decisions import CaptureError, Decisions, term_of


class SymbolicSize(Size):
    """A shape with a `SymInt` in it. Comparing it takes no decision that it can avoid."""

    __slots__ = ()
    __hash__ = tuple.__hash__

    def __getitem__(self, index: Any) -> Any:
        item = tuple.__getitem__(self, index)
        return size_of(item) if type(item) is tuple else item

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, tuple) or len(self) != len(other):
            return False
        pairs = zip(self, other, strict=True)
        ranked = sorted(pairs, key=lambda x: (SymInt in map(type, x), hint(x[0]) == hint(x[1])))
        return all(a == b for a, b in ranked)

    def __ne__(self, other: object) -> bool:
        return not self == other


def size_of(sizes: Iterable[Any]) -> Size:
    sizes = tuple(sizes)
    return tuple.__new__(SymbolicSize if SymInt in map(type, sizes) else Size, sizes)


class Step(NamedTuple):
    """A view primitive's name, its attributes, and its result's shape and dtype."""

    op: str
    attrs: dict[str, Any]
    shape: tuple[Any, ...]
    dtype: DType


class CapturedSpec(Spec):
    """Its shape may be symbolic. Its strides are those of `example`, at the traced sizes.

    Strides only decide whether `reshape` and `contiguous` copy. A tensor's elements are those that
    the `steps` view of its storage's current value.
    """

    __slots__ = ("example", "steps")
    example: Spec

    def __init__(self, shape: Iterable[Any], example: Spec, steps: tuple[Step, ...] = ()) -> None:
        self.size, self.example, self.steps = size_of(shape), example, steps
        self.shape = self.size if type(self.size) is SymbolicSize else tuple(self.size)
        self.dtype, self.device, self.ndim = example.dtype, example.device, example.ndim
        self.numel, self.is_number = math.prod(self.shape), False
        self.byte_strides, self.is_contiguous = example.byte_strides, example.is_contiguous

    @property
    def strides(self) -> Shape:  # type: ignore[override]
        if sys._getframe(1).f_code.co_name == "stride":
            for size in self.shape:
                int(size)  # Strides would give it away.
        return self.example.strides

    def new(
        self,
        shape: Iterable[int] | None = None,
        dtype: DType | None = None,
        order: Iterable[int] | None = None,
    ) -> Spec:
        shape = self.shape if shape is None else tuple(shape)
        return CapturedSpec(shape, self.example.new(map(hint, shape), dtype, order))

    def copies_by_layout(self, tensor: Any, result: Any) -> None:
        tensor._storage.tracer.aliasing.note(tensor._storage, self.steps, result._storage)

    def primal(self, tensor: Any) -> Any:
        return tensor._storage.tracer.detached(tensor)

    def on(self, device: Device) -> Spec:
        return CapturedSpec(self.shape, self.example.on(device))

    def restrided(self, shape: Iterable[int], strides: Iterable[int]) -> Spec:
        shape = tuple(shape)
        return CapturedSpec(shape, self.example.restrided(map(hint, shape), map(hint, strides)))

    def preserved(self, dtype: DType | None = None) -> Spec:
        return CapturedSpec(self.shape, self.example.preserved(dtype))

    def follows(self, order: Iterable[int]) -> bool:
        return self.example.follows(order)

    def lies_as(self, other: Spec) -> bool:
        return self.example.lies_as(other.example or other)

    is_channels_last = property(lambda self: self.example.is_channels_last)
    is_expanded = property(lambda self: self.example.is_expanded)
    span = property(lambda self: self.example.span)


def _broadcast(*shapes: Shape) -> Shape:
    """Of sizes that must be equal, it keeps the simplest."""
    return broadcast_shapes(*sorted(shapes, key=lambda shape: len(str(tuple(map(term_of, shape))))))


def _viewed(x: Spec, shape: Shape) -> Shape:
    if math.prod(shape) != x.numel:
        raise RuntimeError(f"shape {shape} does not hold the input's {x.numel} elements")
    return shape


def _expanded(x: Spec, shape: Shape) -> Shape:
    for size, goal in zip(reversed(x.shape), reversed(shape), strict=False):
        if size not in (1, goal):
            raise RuntimeError(f"shape {x.shape} cannot be expanded to {shape}")
    return shape


def _sliced(x: Spec, dim: int, span: tuple[int, int, int]) -> Shape:
    return (*x.shape[:dim], span[1], *x.shape[dim + 1 :])


_SHAPES: dict[str, Callable[..., Shape]] = {
    "view": _viewed,
    "expand": _expanded,
    "slice": _sliced,
    "full": lambda value, shape, **attrs: shape,
    "uniform": lambda seed, draw, shape, **attrs: shape,
    "iota": lambda count, device: (count,),
}
"""For the primitives whose `infer` would take decisions for the sake of strides."""


def specs_in(inferred: Any) -> Sequence[Spec]:
    if isinstance(inferred, Window):
        return [inferred.spec]
    return [inferred] if isinstance(inferred, Spec) else inferred


def result_shapes(
    decisions: Decisions, primitive: Primitive[Any], operands: Sequence[Any], attrs: dict[str, Any]
) -> list[Shape]:
    """For operands' specs that `infer` has accepted at the traced sizes."""
    specs = [
        x if x is None or x.example or x.is_number else CapturedSpec(x.shape, x) for x in operands
    ]

    def infer() -> list[Shape]:
        if primitive.formula is not None:
            return [_broadcast(*(x.shape for x in specs))]
        if primitive.name in _SHAPES:
            return [_SHAPES[primitive.name](*specs, **attrs)]
        return [x.shape for x in specs_in(primitive.infer(*specs, **attrs))]

    try:
        with decisions.inferring(doubting=True):
            return infer()
    except CaptureError:
        raise
    except (RuntimeError, ValueError, IndexError):
        with decisions.inferring(doubting=False):
            return infer()
