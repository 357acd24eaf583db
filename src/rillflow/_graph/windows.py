"""Views in a program. A chain of views becomes one window on its base's memory.

`window_p` and `update_p` have no kernels. An executable resolves them, without a copy if it can.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from rillflow._core.backend import Array
from rillflow._core.dispatch.primitive import primitive
from rillflow._core.spec import Shape, Spec, stride_order
from rillflow._core.storage import empty_array


class Step(NamedTuple):
    """`reshape` or `expand` to a shape, `permute` by dimensions, or `slice` by ranges."""

    kind: str
    argument: tuple[Any, ...]

    def __str__(self) -> str:
        if self.kind != "slice":
            return f"{self.kind}{self.argument}"
        parts = (f"{x.start}:{x.stop}" + f":{x.step}" * (x.step > 1) for x in self.argument)
        return f"slice[{', '.join(parts)}]"


@dataclass(frozen=True)
class Frame:
    """A window's geometry: `view`, at `offset` bytes into a base with the strides of `layout`."""

    layout: Spec
    view: Spec
    offset: int

    @property
    def is_whole(self) -> bool:
        """Whether it shows each of the base's elements once."""
        view, layout = self.view, self.layout
        same_size = view.dtype is layout.dtype and view.numel == layout.numel
        return same_size and not self.offset and view.is_dense

    @property
    def is_identity(self) -> bool:
        view, layout = self.view, self.layout
        steps = zip(view.shape, view.strides, layout.strides, strict=False)
        same = view.shape == layout.shape and all(n == 1 or a == b for n, a, b in steps)
        return same and self.is_whole

    def over(self, memory: Array) -> Array:
        """The window on an array that has the strides of `layout`."""
        view, backend = self.view, self.layout.device._backend
        if not view.numel:
            return backend.empty(view.shape, view.dtype._numpy)
        return backend.window(memory, view.shape, view.dtype._numpy, self.offset, view.byte_strides)

    def read(self, base: Array) -> Array:
        """A copy of the window's elements, from a base with any strides."""
        has_layout = base.strides == self.layout.byte_strides
        memory = base if has_layout else self._copy_in_layout(base)
        return self.layout.device._backend.clone(self.over(memory))

    def updated(self, base: Array, new: Array) -> Array:
        """A copy of the base, with new elements in the window."""
        self.layout.device._backend.copy(self.over(memory := self._copy_in_layout(base)), new)
        return memory

    def _copy_in_layout(self, base: Array) -> Array:
        self.layout.device._backend.copy(memory := empty_array(self.layout), base)
        return memory

    def steps(self) -> list[Step] | None:
        """The window as plain rearrangements, unless its elements overlap or change dtype."""
        if self.view.dtype is not self.layout.dtype or not self.view.numel:
            return None
        shape, strides = self.view.shape, self.view.strides
        moving = [d for d in stride_order(strides) if shape[d] > 1 and strides[d]]
        start = self.offset // self.view.dtype.itemsize
        axes = [(shape[d], strides[d]) for d in moving]
        if (found := _spans(self.layout, start, axes)) is not None:
            base_dims = dict(zip(moving, found[1], strict=True))
            others = (d for d in range(self.layout.ndim) if d not in found[1])
            dims = [
                base_dims[d] if d in base_dims else next(others, None) for d in range(len(shape))
            ]
            order = (*(d for d in dims if d is not None), *others)
            steps = [Step("slice", found[0]), Step("permute", order)]
        elif (cut := _cut(self.layout.numel, start, axes)) is not None:
            steps = [
                Step("permute", stride_order(self.layout.strides)),
                *cut,
                Step("reshape", tuple(shape[d] for d in moving)),
                Step("permute", tuple(moving.index(d) for d in sorted(moving))),
            ]
        else:
            return None
        unexpanded = tuple(n if d in moving else 1 for d, n in enumerate(shape))
        steps += [Step("reshape", unexpanded), Step("expand", shape)]
        return _simplified(self.layout.shape, steps)

    def __str__(self) -> str:
        if (steps := self.steps()) is None:
            return f"strides={self.view.strides}, offset={self.offset}"
        return " ".join(map(str, steps))


def _spans(
    layout: Spec, start: int, axes: list[tuple[int, int]]
) -> tuple[tuple[range, ...], list[int]] | None:
    """If each (size, stride) runs along a dimension of the base: a slice, and those dimensions."""
    spans, base_dims = [range(1)] * layout.ndim, list[int]()
    for dim in stride_order(layout.strides):
        if layout.shape[dim] > 1:
            size, stride = 1, (unit := layout.strides[dim])
            if len(base_dims) < len(axes) and axes[len(base_dims)][1] >= unit:
                size, stride = axes[len(base_dims)]
                base_dims.append(dim)
            first, start = divmod(start, unit)
            spans[dim] = range(first, first + (size - 1) * (stride // unit) + 1, stride // unit)
            if stride % unit or spans[dim].stop > layout.shape[dim]:
                return None
    return (tuple(spans), base_dims) if len(base_dims) == len(axes) else None


def _cut(total: int, start: int, axes: list[tuple[int, int]]) -> list[Step] | None:
    """Reshape flat memory so that each (size, stride) runs along its own dimension, and slice."""
    sizes, spans = [], []
    for i, (size, stride) in enumerate(axes):
        unit = math.gcd(total, stride)  # The longest rows that the memory and the axis step by.
        if i == len(axes) - 1 and stride != unit:
            unit = 1
        first, start = divmod(start, unit)
        spans.append(range(first, first + (size - 1) * (stride // unit) + 1, stride // unit))
        sizes.append(total // unit)
        if spans[-1].stop > sizes[-1]:
            return None
        total = unit
    if total > 1:
        sizes.append(total)
        spans.append(range(start, start + 1))
    return [Step("reshape", tuple(sizes)), Step("slice", tuple(spans))]


def _shape_after(shape: Shape, step: Step) -> Shape:
    if step.kind == "permute":
        return tuple(shape[d] for d in step.argument)
    return tuple(map(len, step.argument)) if step.kind == "slice" else step.argument


def _simplified(shape: Shape, steps: list[Step]) -> list[Step]:
    """Drop the steps that do nothing, and merge runs of reshapes."""
    kept: list[tuple[Shape, Step]] = []
    for kind, argument in steps:
        result = _shape_after(shape, Step(kind, argument))
        if kind == "permute" and (moved := [d for d in argument if shape[d] > 1]) == sorted(moved):
            kind, argument = "reshape", result
        if kind == "reshape" and kept and kept[-1][1].kind == "reshape":
            shape = kept.pop()[0]
        if result != shape or kind == "permute":
            kept.append((shape, Step(kind, argument)))
        shape = result
    return [step for _, step in kept]


@primitive(sbp=lambda base, frame: [])
def window_p(base: Spec, *, frame: Frame) -> Spec:
    return frame.view.new()


@primitive(sbp=lambda base, new, frame: [])
def update_p(base: Spec, new: Spec, *, frame: Frame) -> Spec:
    """The base, with other values in a window."""
    return frame.layout
