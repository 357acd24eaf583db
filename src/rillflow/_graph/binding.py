"""Choosing, for each node of a program, its kernel, its layout and its buffers.

Tuned kernels are rehearsed, which shows their launches and what layout they give their results.
A pointwise node overwrites an operand that dies with it, and a parameter's last value is computed
in the parameter's own memory.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from rillflow._backends.cpu import elementwise
from rillflow._backends.cpu.registry import FLOAT32
from rillflow._backends.cpu.runtime import replay
from rillflow._backends.cpu.runtime.kernel import Kernel
from rillflow._backends.loop_order import physical_order
from rillflow._core.dispatch.call import Call
from rillflow._core.modes import settings
from rillflow._core.spec import Shape, Spec, broadcast_strides, stride_order
from rillflow._core.storage import is_dense, translate
from rillflow._graph.fused import fused_p
from rillflow._graph.ir import Node, Program, Value
from rillflow._graph.passes.memory import Buffer
from rillflow._graph.windows import Frame, update_p, window_p


class Place(NamedTuple):
    """An array in a buffer."""

    buffer: Buffer
    offset: int
    shape: Shape
    dtype: np.dtype
    strides: Shape

    @property
    def is_whole(self) -> bool:
        fills = math.prod(self.shape) * self.dtype.itemsize == self.buffer.nbytes
        return fills and not self.offset and is_dense(self.shape, self.strides, self.dtype.itemsize)

    @property
    def layout(self) -> replay.Layout:
        return replay.Layout(self.shape, self.dtype, self.strides)


class Launch(NamedTuple):
    """A tuned kernel's. Arguments are places, constant arrays and numbers."""

    kernel: Kernel
    tasks: int
    arguments: list[Any]


class Detour(NamedTuple):
    """A kernel that needs Python. It gives fresh arrays, which are copied into `results`."""

    kernel: Callable[..., Any]
    operands: list[Any]
    results: list[Place]
    node: Node | None


Action: TypeAlias = Launch | Detour


class _ReplayedCall(Call):
    is_replayed = True


def _copied(source: np.ndarray) -> np.ndarray:
    return source


def _copy_into(source: np.ndarray, destination: np.ndarray) -> np.ndarray:
    elementwise.copy(destination, source)
    return destination


class Binding:
    """A program for inputs that lie in given ways. Slots count the inputs, and then the outputs."""

    def __init__(self, program: Program, input_strides: Sequence[Shape]) -> None:
        self.actions: list[Action] = []
        self.buffers: list[Buffer] = []
        self.outputs: list[Place] = []
        self._now, self._end = 0, len(program.nodes)
        self._last_use = _last_uses(program)
        self._places: dict[Value, Place] = {}
        self._relaid: dict[tuple[Value, Spec], Place] = {}
        for slot, (value, strides) in enumerate(zip(program.inputs, input_strides, strict=True)):
            self._settle(value, self._fresh(value.spec.shape, value.spec.dtype._numpy, strides))
            self._places[value].buffer.slot = slot
        producers = program.producers()
        self._homes = {
            value: self._places[state]
            for state, final in program.updates.items()
            for value in _lineage(final, producers)
        }
        for self._now, node in enumerate(program.nodes):
            bind = {window_p: self._window, update_p: self._update}.get(node.primitive, self._call)
            for value, place in zip(node.results, bind(node), strict=True):
                self._settle(value, place)
        self._now = self._end
        for slot, value in enumerate(program.outputs, len(program.inputs)):
            self._hand_over(value, slot)
        self._write_back(program.updates)

    def _write_back(self, updates: Mapping[Value, Value]) -> None:
        """A last value that lies in memory which is about to be written moves out first."""
        moves = {
            self._places[state]: final
            for state, final in updates.items()
            if self._place(final) != self._places[state]
        }
        written = {home.buffer for home in moves}
        sources = [
            self._copy_of(final) if self._place(final).buffer in written else self._place(final)
            for final in moves.values()
        ]
        for source, home in zip(sources, moves, strict=True):
            self._copy(source, home)

    def _fresh(self, shape: Shape, dtype: np.dtype, strides: Shape) -> Place:
        buffer = Buffer(math.prod(shape) * dtype.itemsize, self._now, self._now)
        self.buffers.append(buffer)
        return Place(buffer, 0, shape, dtype, strides)

    def _in_order(self, spec: Spec, order: Sequence[int]) -> Place:
        return self._fresh(spec.shape, spec.dtype._numpy, spec.new(order=order).byte_strides)

    def _settle(self, value: Value, place: Place) -> None:
        self._places[value] = place
        place.buffer.last = max(place.buffer.last, self._last_use.get(value, self._now))

    def _place(self, operand: Any) -> Any:
        if type(operand) is not Value:
            return operand
        if operand not in self._places:
            array = operand.array
            assert array is not None
            buffer = Buffer(array.nbytes, 0, self._end, array=array)
            self._places[operand] = Place(buffer, 0, array.shape, array.dtype, array.strides)
        return self._places[operand]

    def _copy_of(self, value: Value) -> Place:
        order = stride_order(value.spec.preserved().strides)
        return self._copy(self._place(value), self._in_order(value.spec, order))

    def _hand_over(self, value: Value, slot: int) -> None:
        place = self._place(value)
        if not (place.buffer.is_in_arena and place.is_whole):
            place = self._copy_of(value)
        place.buffer.slot = slot
        self.outputs.append(place)

    # Kernels.

    def _rehearse(self, function: Callable[..., Any], operands: list[Any]) -> list[Place]:
        noted = replay.Capture(function, [x.layout if type(x) is Place else x for x in operands])
        frame = [*operands, *(self._fresh(*buffer) for buffer in noted.buffers)]

        def argument(word: Any) -> Any:
            if type(word) is replay.Pointer:
                return frame[word.slot]._replace(offset=frame[word.slot].offset + word.offset)
            return operands[word.slot] if type(word) is replay.Passed else word

        self.actions += [
            Launch(kernel, tasks, list(map(argument, words)))
            for kernel, tasks, words in noted.launches
        ]
        return [frame[slot] for slot in noted.results]

    def _copy(self, source: Place, destination: Place) -> Place:
        if settings.jit and source.dtype == FLOAT32 and all(source.shape):
            self._rehearse(_copy_into, [source, destination])
        else:
            self.actions.append(Detour(_copied, [source], [destination], None))
        return destination

    def _call(self, node: Node) -> list[Place]:
        specs = [x.spec if type(x) is Value else x for x in node.operands]
        kernel = _ReplayedCall(node.primitive, specs, node.attrs).kernel
        assert kernel is not None
        operands = list(map(self._place, node.operands))
        if node.primitive.formula is not None or node.primitive is fused_p:
            targets = self._targets(node, operands)
            if isinstance(kernel, replay.Replayed):
                return self._rehearse(kernel.function, operands + targets)
        elif isinstance(kernel, replay.Replayed):
            return self._rehearse(kernel.function, operands)
        else:
            targets = [self._target(value, operands) for value in node.results]
        self.actions.append(Detour(kernel, operands, targets, node))
        return targets

    def _target(self, value: Value, operands: Sequence[Any]) -> Place:
        """Where a result is copied to, once its kernel has read all that it needs."""
        if (home := self._homes.get(value)) is not None and home.buffer.last <= self._now:
            return home
        return self._in_order(value.spec, _likely_order(value.spec, operands))

    def _may_overwrite(self, target: Place, operands: Sequence[Any]) -> bool:
        """Whether nothing later needs it, and this node reads it only where it writes."""
        sharers = [x for x in operands if type(x) is Place and x.buffer is target.buffer]
        return target.buffer.last <= self._now and all(x == target for x in sharers)

    def _targets(self, node: Node, operands: list[Any]) -> list[Place]:
        """Where a pointwise node's results go."""
        out, arrays = node.results[0].spec, [x for x in operands if type(x) is Place]
        strides = [broadcast_strides(x.shape, x.strides, out.shape) for x in arrays]
        order = physical_order(out.shape, strides, stride_order(out.strides))
        dying = [x for x in arrays if x.buffer.is_in_arena and x.is_whole]
        targets: list[Place] = []
        for value in node.results:
            spec = value.spec.new(order=order)
            wanted = replay.Layout(out.shape, spec.dtype._numpy, spec.byte_strides)
            choices = [self._homes[value]] if value in self._homes else []
            choices += [x for x in dying if x.layout == wanted]
            free = [x for x in choices if x not in targets and self._may_overwrite(x, operands)]
            targets.append(free[0] if free else self._in_order(value.spec, order))
        return targets

    # Views.

    def _window(self, node: Node) -> list[Place]:
        base, frame = node.operands[0], node.attrs["frame"]
        if (window := _window_in(self._place(base), frame)) is None:
            if (base, frame.layout) not in self._relaid:
                copy = self._as_reported(self._place(base), frame)
                copy.buffer.last = self._last_use[base]
                self._relaid[base, frame.layout] = copy
            window = _window_in(self._relaid[base, frame.layout], frame)
        assert window is not None
        return [window]

    def _as_reported(self, source: Place, frame: Frame) -> Place:
        destination = self._fresh(source.shape, source.dtype, frame.layout.byte_strides)
        return self._copy(source, destination)

    def _update(self, node: Node) -> list[Place]:
        (base, new), frame = map(self._place, node.operands), node.attrs["frame"]
        is_home = base == self._homes.get(node.results[0])
        is_ours = is_home or (base.buffer.is_in_arena and base.is_whole)
        is_free = is_ours and base.buffer.last <= self._now and new.buffer is not base.buffer
        if not is_free or _window_in(base, frame) is None:
            base = self._as_reported(base, frame)
        window = _window_in(base, frame)
        assert window is not None
        self._copy(new, window)
        return [base]


def _window_in(base: Place, frame: Frame) -> Place | None:
    """A window in a base's physical layout, if that can express it."""
    view = frame.view
    if not view.numel:
        return Place(base.buffer, base.offset, view.shape, view.dtype._numpy, view.byte_strides)
    if not is_dense(base.shape, base.strides, base.dtype.itemsize):
        return None
    if (found := translate(frame.layout, base.strides, view, frame.offset)) is None:
        return None
    return Place(base.buffer, base.offset + found[0], view.shape, view.dtype._numpy, found[1])


def _likely_order(result: Spec, operands: Sequence[Any]) -> Shape:
    """Kernels tend to lay a result out like their first operand. A wrong guess costs only time."""
    first = operands[0] if operands else None
    if type(first) is Place and len(first.shape) == result.ndim > 2 and all(first.strides):
        return stride_order(first.strides)
    return stride_order(result.strides)


def _last_uses(program: Program) -> dict[Value, int]:
    """A window's uses count for its base too."""
    last = dict.fromkeys(program.kept, len(program.nodes))
    for i, node in reversed(list(enumerate(program.nodes))):
        until = last.get(node.results[0], i) if node.primitive is window_p else i
        last.update({value: max(until, last.get(value, i)) for value in node.values})
    return last


def _lineage(final: Value, producers: dict[Value, Node]) -> list[Value]:
    """A state's last value, and the ones that it is an update of."""
    values = [final]
    while (node := producers.get(values[-1])) and node.primitive is update_p:
        values.append(node.operands[0])
    return [value for value in values if value in producers]
