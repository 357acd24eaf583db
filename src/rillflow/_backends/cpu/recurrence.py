"""Recurrent cells, with the weight packed once for the whole sequence.

A step is cut into pieces: a block of samples by one register tile's width of units. A piece does
its product with the weight, and then its gates while the product is in cache. Each step needs all
of the step before, so threads meet once a step. Where steps are too small to share, one task runs
the whole sequence.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from rillflow._backends.cpu.blocks import FEW_ROWS, Block, multiply, multiply_transposed
from rillflow._backends.cpu.elementwise import copy, in_order
from rillflow._backends.cpu.registry import FLOAT32, FUSED_WEIGHT, bound
from rillflow._backends.cpu.runtime import pool, replay
from rillflow._backends.cpu.runtime.kernel import Kernel, Task
from rillflow._codegen import vector_math
from rillflow._codegen.language import Pointer, Value, loop, smaller, target, vectors, when, where
from rillflow._codegen.target import host
from rillflow._core.dispatch.call import Call
from rillflow._core.dtype import float32
from rillflow._core.spec import Shape, Spec
from rillflow._ops.nn.gates import MODES, Mode
from rillflow._ops.nn.recurrence import recurrent_backward_p, recurrent_p

_PIECE_SAMPLES = 48
_SHARED_STEP = 2**18  # The multiply-adds from which a step is worth sharing among threads.

_MATH = SimpleNamespace(
    sigmoid=lambda x: 1.0 / (vector_math.exp(-x) + 1.0), tanh=vector_math.tanh, where=where
)


class _Piece(NamedTuple):
    """A piece of a step. Its arrays are dense, (step, batch, parts * size)."""

    steps: Value
    batch: Value
    size: Value
    first_sample: Value
    samples: Value
    first_unit: Value
    units: Value

    def rows(self, array: Pointer, step: Value | int, parts: int = 1) -> Block:
        """The piece's samples at a step."""
        return Block(array, parts * self.size).at(step * self.batch + self.first_sample)

    def parts(self, array: Pointer, step: Value | int, count: int = 1) -> list[Block]:
        """The piece's samples and units at a step, in each of the parts that lie side by side."""
        rows = self.rows(array, step, count)
        return [rows.at(0, i * self.size + self.first_unit) for i in range(count)]

    def panel(self, panels: Pointer, depth: Value, part: Value | int = 0, parts: int = 1) -> Block:
        """The piece's units in one of the matrices that `_packed` was given."""
        width = target().tile[1]
        return Block(panels + (self.first_unit * parts + part * width) * depth, width)

    def vectors(self) -> Iterator[_Vector]:
        for sample in loop(0, self.samples):
            for unit, count in vectors(0, self.units):
                yield _Vector(sample, unit, count)


class _Vector(NamedTuple):
    """One vector's place in a piece, for reading and writing it in several blocks."""

    sample: Value
    unit: Value
    lanes: Value | None

    def load(self, blocks: Sequence[Block]) -> list[Value]:
        return [block.load(*self) for block in blocks]

    def store(self, blocks: Sequence[Block], values: Sequence[Value]) -> None:
        for block, value in zip(blocks, values, strict=True):
            block.store(self.sample, self.unit, value, self.lanes)


def _forward(
    cell: Mode, piece: _Piece, step: Value, arrays: Sequence[Pointer], packed: bool = True
) -> None:
    weight, x, bias, h, *histories = arrays
    inputs, products = (piece.parts(y, step, cell.gates) for y in (x, h))
    before, after = ([piece.parts(y, t)[0] for y in histories] for t in (step, step + 1))
    biases = [Block(bias + (i * piece.size + piece.first_unit), 0) for i in range(cell.gates)]
    for gate in loop(0, cell.gates):
        product, hidden = products[0].at(0, gate * piece.size), piece.rows(histories[0], step)
        sizes = piece.samples, piece.size, piece.units
        if packed:
            multiply(
                product,
                hidden,
                piece.panel(weight, piece.size, gate, cell.gates),
                *sizes,
                add=False,
            )
        else:
            rows = Block(weight, piece.size).at(gate * piece.size + piece.first_unit)
            multiply_transposed(product, hidden, rows, *sizes)
    for vector in piece.vectors():
        gates = list(map(Value.__add__, vector.load(products), vector.load(biases)))
        vector.store(products, gates)
        vector.store(after, cell.advance(_MATH, vector.load(inputs), gates, vector.load(before)))


_forward_unpacked = functools.partial(_forward, packed=False)


def _backward(cell: Mode, piece: _Piece, turn: Value, arrays: Sequence[Pointer]) -> None:
    """`totals` go back through time as the state's gradient. A last turn only completes them."""
    (panels, x, h, *rest), n = arrays, cell.states
    histories, grads, projections = rest[:n], rest[n : 2 * n], rest[2 * n : -n]
    totals, step = [piece.parts(y, 0)[0] for y in rest[-n:]], piece.steps - 1 - turn
    with when(turn > 0):
        later, depth = piece.rows(projections[-1], step + 1, cell.gates), cell.gates * piece.size
        panel = piece.panel(panels, depth)
        multiply(totals[0], later, panel, piece.samples, depth, piece.units, add=True)
    with when(step >= 0):
        gates, results = (
            [piece.parts(y, step, cell.gates) for y in ys] for ys in ((x, h), projections)
        )
        state, given = ([piece.parts(y, step)[0] for y in ys] for ys in (histories, grads))
        for vector in piece.vectors():
            gate_grads, direct = cell.gradients(_MATH, *map(vector.load, (*gates, state, totals)))
            for blocks, values in zip(results, gate_grads, strict=True):
                vector.store(blocks, values)
            vector.store(totals, list(map(Value.__add__, vector.load(given), direct)))


_Direction = Callable[[Mode, _Piece, Value, Sequence[Pointer]], None]


@functools.cache
def _kernel(direction: _Direction, cell: Mode, arrays: int) -> Kernel:
    def body(task: Task, *arguments: Any) -> None:
        first_turn, turns, pieces, steps, batch, size = arguments[:6]
        width, blocks = target().tile[1], (batch + _PIECE_SAMPLES - 1) // _PIECE_SAMPLES
        for turn in loop(first_turn, first_turn + turns):
            for index in loop(task.index * pieces, (task.index + 1) * pieces):
                sample, unit = index % blocks * _PIECE_SAMPLES, index // blocks * width
                samples, units = (
                    smaller(batch - sample, _PIECE_SAMPLES),
                    smaller(size - unit, width),
                )
                piece = _Piece(steps, batch, size, sample, samples, unit, units)
                direction(cell, piece, turn, arguments[6:])

    return Kernel(body, ["Int"] * 6 + ["Floats"] * arrays)


def _is_shared(x_shape: Shape, cell: Mode) -> bool:
    _, batch, columns = x_shape
    return batch * columns * (columns // cell.gates) >= _SHARED_STEP


def _launch(direction: _Direction, cell: Mode, turns: int, *arrays: np.ndarray) -> None:
    """The arrays start with the weight and `x`."""
    kernel, (steps, batch, columns) = _kernel(direction, cell, len(arrays)), arrays[1].shape
    size = columns // cell.gates
    pieces = -(-size // host().tile[1]) * -(-batch // _PIECE_SAMPLES)
    rest = steps, batch, size, *arrays
    if pool.thread_count() == 1 or not _is_shared(arrays[1].shape, cell):
        kernel(1, 0, turns, pieces, *rest)
    else:
        for turn in range(turns):
            kernel(pieces, turn, 1, 1, *rest)


def _packed(matrices: np.ndarray) -> np.ndarray:
    """(part, depth, unit) as (panel, part, depth, a tile's width of units), padded with zeros."""
    (parts, depth, units), width = matrices.shape, host().tile[1]
    whole, rest = divmod(units, width)
    panels = replay.empty((whole + bool(rest), parts, depth, width), FLOAT32)
    if whole:
        source = matrices[..., : units - rest].reshape(parts, depth, whole, width)
        copy(panels[:whole], source.transpose(2, 0, 1, 3))
    if rest:
        copy(panels[whole, ..., :rest], matrices[..., -rest:])
        copy(panels[whole, ..., rest:], 0.0)
    return panels


def _dense(array: np.ndarray) -> np.ndarray:
    return in_order(array, tuple(range(array.ndim)))


def _recurrence(
    out: tuple[Spec, ...],
    x: np.ndarray,
    weight: np.ndarray,
    bias: np.ndarray | None,
    *state: np.ndarray,
    mode: str,
) -> list[np.ndarray]:
    cell, results = MODES[mode], [replay.empty(spec.shape, FLOAT32) for spec in out]
    for history, first in zip(results[1:], state, strict=True):
        copy(history[0], first)
    bias = replay.constant(np.zeros(len(weight), FLOAT32)) if bias is None else _dense(bias)
    if x.shape[1] <= FEW_ROWS:
        _launch(_forward_unpacked, cell, len(x), _dense(weight), _dense(x), bias, *results)
    else:
        panels = _packed(weight.reshape(cell.gates, -1, weight.shape[1]).swapaxes(1, 2))
        _launch(_forward, cell, len(x), panels, _dense(x), bias, *results)
    return results


def _recurrence_backward(
    out: tuple[Spec, ...],
    x: np.ndarray,
    h: np.ndarray,
    weight: np.ndarray,
    *rest: np.ndarray,
    mode: str,
) -> list[np.ndarray]:
    cell, results = MODES[mode], [replay.empty(spec.shape, FLOAT32) for spec in out]
    for total, g in zip(results[-cell.states :], rest[-cell.states :], strict=True):
        copy(total, g[-1])
    operands = map(_dense, (x, h, *rest))
    _launch(_backward, cell, len(x) + 1, _packed(weight[None]), *operands, *results)
    return results


def _bind(kernel: Callable[..., Any], call: Call) -> Any:
    """Shared steps are a launch each, which is too many to capture."""
    x, cell = call.operands[0], MODES[call.attrs["mode"]]
    if x.dtype is not float32:
        return None
    return bound(kernel, call, FUSED_WEIGHT * call.out.numel, replay=not _is_shared(x.shape, cell))


recurrent_p.register("cpu", functools.partial(_bind, _recurrence))
recurrent_backward_p.register("cpu", functools.partial(_bind, _recurrence_backward))
