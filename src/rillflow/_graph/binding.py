"""Giving a program's values their buffers and layouts, for given input strides, on any device.

A window is a view wherever its base's layout can express it. A parameter's last value is computed
in the parameter's own memory, and so is an update of a value that dies with it.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rillflow._core.backend import ArrayLayout
from rillflow._core.spec import Shape, Spec, stride_order
from rillflow._core.storage import has_several_runs, is_dense, translate
from rillflow._graph.ir import Node, Program, Value
from rillflow._graph.memory import Buffer
from rillflow._graph.windows import Frame, update_p, window_p


class BufferView(NamedTuple):
    """An array in a buffer."""

    buffer: Buffer
    offset: int
    shape: Shape
    dtype: np.dtype
    strides: Shape

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def is_whole(self) -> bool:
        fills = self.nbytes == self.buffer.nbytes
        return fills and not self.offset and is_dense(self.shape, self.strides, self.dtype.itemsize)

    @property
    def layout(self) -> ArrayLayout:
        return ArrayLayout(self.shape, self.dtype, self.strides)


class Binding:
    """Slots number the inputs, then the outputs. A back end adds `_call` and `_copy`."""

    views_gaps = False
    """Whether a window may lie in a base that has gaps, such as a matrix with padded rows."""

    def __init__(self, program: Program, input_strides: Sequence[Shape]) -> None:
        self.buffers: list[Buffer] = []
        self.outputs: list[BufferView] = []
        self.copied_bytes = 0
        """What it copies beyond the program's own nodes, as for a layout or a partial write."""
        self._now, self._end = 0, len(program.nodes)
        self._last_use = _last_uses(program)
        self._views: dict[Value, BufferView] = {}
        self._layout_copies: dict[tuple[Value, Spec], BufferView] = {}
        for slot, (value, strides) in enumerate(zip(program.inputs, input_strides, strict=True)):
            self._assign(value, self._allocate(value.spec.shape, value.spec.dtype._numpy, strides))
            self._views[value].buffer.slot = slot
        producers = program.producers()
        self._in_place = {  # Values that may be computed in the input that they update.
            value: self._views[state]
            for state, final in program.updates.items()
            for value in _update_chain(final, producers)
        }
        for self._now, node in enumerate(program.nodes):
            self._bind(node)
        self._now = self._end
        for slot, value in enumerate(program.outputs, len(program.inputs)):
            self._bind_output(value, slot)
        self._write_back(program.updates)

    def _bind(self, node: Node) -> None:
        bind = {window_p: self._window, update_p: self._update}.get(node.primitive, self._call)
        for value, view in zip(node.results, bind(node), strict=True):
            self._assign(value, view)

    def _call(self, node: Node) -> list[BufferView]:
        """Add a node's kernel, and give its results."""
        raise NotImplementedError

    def _copy(self, source: BufferView, destination: BufferView) -> BufferView:
        raise NotImplementedError

    def _write_back(self, updates: Mapping[Value, Value]) -> None:
        """Copy final values into the inputs. One that lies in such an input is copied out first."""
        moves = {
            self._views[state]: final
            for state, final in updates.items()
            if self._view_of(final) != self._views[state]
        }
        written = {destination.buffer for destination in moves}
        sources = [
            self._copy_of(final) if self._view_of(final).buffer in written else self._view_of(final)
            for final in moves.values()
        ]
        for source, destination in zip(sources, moves, strict=True):
            self._copy(source, destination)

    def _allocate(self, shape: Shape, dtype: np.dtype, strides: Shape) -> BufferView:
        buffer = Buffer(math.prod(shape) * dtype.itemsize, self._now, self._now)
        self.buffers.append(buffer)
        return BufferView(buffer, 0, shape, dtype, strides)

    def _allocate_in_order(self, spec: Spec, order: Sequence[int]) -> BufferView:
        return self._allocate(spec.shape, spec.dtype._numpy, spec.new(order=order).byte_strides)

    def _assign(self, value: Value, view: BufferView) -> None:
        self._views[value] = view
        view.buffer.last = max(view.buffer.last, self._last_use.get(value, self._now))

    def _view_of(self, operand: Any) -> Any:
        if type(operand) is not Value:
            return operand
        if operand not in self._views:
            array = operand.array
            assert array is not None
            buffer = Buffer(array.nbytes, 0, self._end, array=array)
            self._views[operand] = BufferView(buffer, 0, array.shape, array.dtype, array.strides)
        return self._views[operand]

    def _copy_of(self, value: Value) -> BufferView:
        order = stride_order(value.spec.preserved().strides)
        return self._copy(self._view_of(value), self._allocate_in_order(value.spec, order))

    def _bind_output(self, value: Value, slot: int) -> None:
        view = self._view_of(value)
        if not (view.buffer.is_in_arena and view.is_whole):
            view = self._copy_of(value)
        view.buffer.slot = slot
        self.outputs.append(view)

    def _target(self, value: Value, operands: Sequence[Any]) -> BufferView:
        """The view that a result is copied to, after its kernel has read its operands."""
        if (view := self._in_place.get(value)) is not None and view.buffer.last <= self._now:
            return view
        return self._allocate_in_order(value.spec, _likely_order(value.spec, operands))

    def _may_overwrite(self, target: BufferView, operands: Sequence[Any]) -> bool:
        """Whether nothing later needs it, and this node reads it only where it writes."""
        aliases = [x for x in operands if type(x) is BufferView and x.buffer is target.buffer]
        return target.buffer.last <= self._now and all(x == target for x in aliases)

    # Views.

    def _window_in(self, base: BufferView, frame: Frame) -> BufferView | None:
        """A window in a base's physical layout, if that can express it."""
        spec = frame.view
        if not spec.numel:
            return base._replace(
                shape=spec.shape, dtype=spec.dtype._numpy, strides=spec.byte_strides
            )
        may_have_gaps = self.views_gaps and has_several_runs(frame.layout, base.strides)
        if not (may_have_gaps or is_dense(base.shape, base.strides, base.dtype.itemsize)):
            return None
        if (found := translate(frame.layout, base.strides, spec, frame.offset)) is None:
            return None
        return BufferView(
            base.buffer, base.offset + found[0], spec.shape, spec.dtype._numpy, found[1]
        )

    def _window(self, node: Node) -> list[BufferView]:
        base, frame = node.operands[0], node.attrs["frame"]
        if (window := self._window_in(self._view_of(base), frame)) is None:
            if (base, frame.layout) not in self._layout_copies:
                copy = self._copy_in_layout(self._view_of(base), frame)
                copy.buffer.last = self._last_use[base]
                self._layout_copies[base, frame.layout] = copy
            window = self._window_in(self._layout_copies[base, frame.layout], frame)
        assert window is not None
        return [window]

    def _copy_in_layout(self, source: BufferView, frame: Frame) -> BufferView:
        destination = self._allocate(source.shape, source.dtype, frame.layout.byte_strides)
        return self._copy(source, destination)

    def _update(self, node: Node) -> list[BufferView]:
        (base, new), frame = map(self._view_of, node.operands), node.attrs["frame"]
        is_input = base == self._in_place.get(node.results[0])
        is_writable = is_input or (base.buffer.is_in_arena and base.is_whole)
        is_free = is_writable and base.buffer.last <= self._now and new.buffer is not base.buffer
        if not is_free or self._window_in(base, frame) is None:
            base = self._copy_in_layout(base, frame)
        window = self._window_in(base, frame)
        assert window is not None
        self._copy(new, window)
        return [base]


def _likely_order(result: Spec, operands: Sequence[Any]) -> Shape:
    """Kernels tend to lay a result out like their first operand. A wrong guess costs only time."""
    first = operands[0] if operands else None
    if type(first) is BufferView and len(first.shape) == result.ndim > 2 and all(first.strides):
        return stride_order(first.strides)
    return stride_order(result.strides)


def _last_uses(program: Program) -> dict[Value, int]:
    """The index of each value's last use. A window's uses count for its base too."""
    last = dict.fromkeys(program.kept, len(program.nodes))
    for i, node in reversed(list(enumerate(program.nodes))):
        until = last.get(node.results[0], i) if node.primitive is window_p else i
        last.update({value: max(until, last.get(value, i)) for value in node.values})
    return last


def _update_chain(final: Value, producers: dict[Value, Node]) -> list[Value]:
    """A written input's final value, and the values that it is an `update_p` of."""
    values = [final]
    while (node := producers.get(values[-1])) and node.primitive is update_p:
        values.append(node.operands[0])
    return [value for value in values if value in producers]
