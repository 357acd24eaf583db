"""Choosing, for each node of a program, its kernel, its layout and its buffers.

Tuned kernels are captured, which gives their launches and the layout of their results.
A pointwise node overwrites an operand that dies with it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from rillflow._backends.array.half_precision import Upcasting
from rillflow._backends.cpu import elementwise
from rillflow._backends.cpu.registry import FLOAT32
from rillflow._backends.cpu.runtime import replay
from rillflow._backends.cpu.runtime.kernel import Kernel
from rillflow._backends.formulas import takes_symbolic_numbers
from rillflow._backends.fusion import fused_p
from rillflow._backends.loop_order import physical_order
from rillflow._core.dispatch.call import Call
from rillflow._core.modes import settings
from rillflow._core.spec import Shape, broadcast_strides, stride_order
from rillflow._graph.binding import Binding, BufferView
from rillflow._graph.ir import Node, Program, Value


class Launch(NamedTuple):
    """A tuned kernel's launch. Arguments are buffer views, constant arrays and numbers."""

    kernel: Kernel
    tasks: int
    arguments: list[Any]


class PythonCall(NamedTuple):
    """A kernel that needs Python. It gives fresh arrays, which are copied into `results`."""

    kernel: Callable[..., Any]
    operands: list[Any]
    results: list[BufferView]
    node: Node | None


Action: TypeAlias = Launch | PythonCall


class _ReplayedCall(Call):
    is_replayed = True


def is_generated(call: Call) -> bool:
    """Whether a graph runs it as generated code alone, whatever its numbers. That cannot fail."""
    if any(x and x.dtype.is_complex for x in call.operands):
        return False
    if not takes_symbolic_numbers(call.primitive, call.operands):
        return False
    kernel = _ReplayedCall(call.primitive, call.operands, call.attrs).kernel
    kernels = kernel.kernels if isinstance(kernel, Upcasting) else [kernel]
    return all(type(x) is replay.Replayed for x in kernels)


def _copied(source: np.ndarray) -> np.ndarray:
    return source


def _copy_into(source: np.ndarray, destination: np.ndarray) -> np.ndarray:
    elementwise.copy(destination, source)
    return destination


class CpuBinding(Binding):
    """A program's actions for given input strides."""

    def __init__(self, program: Program, input_strides: Sequence[Shape]) -> None:
        self.actions: list[Action] = []
        super().__init__(program, input_strides)

    def _capture(self, function: Callable[..., Any], operands: list[Any]) -> list[BufferView]:
        layouts = [x.layout if type(x) is BufferView else x for x in operands]
        captured = replay.Capture(function, layouts)
        frame = [*operands, *(self._allocate(*buffer) for buffer in captured.buffers)]

        def argument(word: Any) -> Any:
            if type(word) is replay.Pointer:
                return frame[word.slot]._replace(offset=frame[word.slot].offset + word.offset)
            return operands[word.slot] if type(word) is replay.Passed else word

        self.actions += [
            Launch(kernel, tasks, list(map(argument, words)))
            for kernel, tasks, words in captured.launches
        ]
        return [frame[slot] for slot in captured.results]

    def _copy(self, source: BufferView, destination: BufferView) -> BufferView:
        self.copied_bytes += destination.nbytes
        if settings.jit and source.dtype == FLOAT32 and all(source.shape):
            self._capture(_copy_into, [source, destination])
        else:
            self.actions.append(PythonCall(_copied, [source], [destination], None))
        return destination

    def _call(self, node: Node) -> list[BufferView]:
        specs = [x.spec if type(x) is Value else x for x in node.operands]
        kernel = _ReplayedCall(node.primitive, specs, node.attrs).kernel
        assert kernel is not None
        operands = list(map(self._view_of, node.operands))
        if node.primitive.formula is not None or node.primitive is fused_p:
            targets = self._targets(node, operands)
            if isinstance(kernel, replay.Replayed):
                return self._capture(kernel.function, operands + targets)
        elif isinstance(kernel, replay.Replayed):
            return self._capture(kernel.function, operands)
        else:
            targets = [self._target(value, operands) for value in node.results]
        self.actions.append(PythonCall(kernel, operands, targets, node))
        self.copied_bytes += sum(view.nbytes for view in targets)
        return targets

    def _targets(self, node: Node, operands: list[Any]) -> list[BufferView]:
        """The views that a pointwise node writes its results to."""
        out, arrays = node.results[0].spec, [x for x in operands if type(x) is BufferView]
        strides = [broadcast_strides(x.shape, x.strides, out.shape) for x in arrays]
        order = physical_order(out.shape, strides, stride_order(out.strides))
        dying = [x for x in arrays if x.buffer.is_in_arena and x.is_whole]
        targets: list[BufferView] = []
        for value in node.results:
            spec = value.spec.new(order=order)
            wanted = replay.Layout(out.shape, spec.dtype._numpy, spec.byte_strides)
            choices = [self._in_place[value]] if value in self._in_place else []
            choices += [x for x in dying if x.layout == wanted]
            free = [x for x in choices if x not in targets and self._may_overwrite(x, operands)]
            targets.append(free[0] if free else self._allocate_in_order(value.spec, order))
        return targets
