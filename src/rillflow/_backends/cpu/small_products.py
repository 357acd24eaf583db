"""Products of small float32 matrices, in one launch that reads them where they lie."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from rillflow._backends.cpu.blocks import FEW_ROWS, Block, copy, multiply_transposed
from rillflow._backends.cpu.elementwise import in_order
from rillflow._backends.cpu.registry import FLOAT32, is_small
from rillflow._backends.cpu.runtime import replay
from rillflow._backends.cpu.runtime.kernel import Kernel, Task
from rillflow._backends.cpu.small_reductions import two_axes
from rillflow._codegen.language import (
    F32,
    Pointer,
    Value,
    Variable,
    blocks,
    constant,
    loop,
    smaller,
    target,
    vectors,
)
from rillflow._core.dispatch.call import Call
from rillflow._core.dtype import float32
from rillflow._core.spec import Spec
from rillflow._ops.linalg.matmul import linear_p, linear_weight_grad_p, matmul_p

_MOST_DEPTH = 1024  # Each sum is one chain, in float32.
_ROWS = 4  # At once.


def _by_strips(
    scratch: Pointer, c: Block, a: Block, b: Block, rows: Value, depth: Value, columns: Value
) -> None:
    """Pack a strip of `b` that is one vector wide, and multiply all of `a` by it."""
    lanes = target().lanes
    strip = Block(scratch, lanes)
    for column, width in blocks(0, columns, lanes):
        copy(strip, b.at(0, column), depth, width)
        for top in loop(0, rows, _ROWS):
            positions = [smaller(top + i, rows - 1) for i in range(_ROWS)]
            sums = [(row, Variable(constant(0.0, F32 * lanes))) for row in positions]
            for k in loop(0, depth):
                for row, total in sums:
                    total.value += a.at(row, k).data[0] * strip.load(k, 0)
            for row, total in sums:
                c.store(row, column, total.value, width)


def _by_dots(scratch: Pointer, c: Block, a: Block, b: Block, *sizes: Value) -> None:
    multiply_transposed(c, Block(a.data, a.row_step), Block(b.data, b.column_step), *sizes)


@functools.cache
def _kernel(multiply: Callable[..., None]) -> Kernel:
    def body(
        task: Task, result: Pointer, a: Pointer, b: Pointer, bias: Pointer, *words: Value
    ) -> None:
        count, rows, depth, columns, biased_rows, bias_step, *steps = words
        for i in loop(0, count):
            c = Block(result + i * rows * columns, columns)
            factors = Block(a + i * steps[0], *steps[1:3]), Block(b + i * steps[3], *steps[4:])
            multiply(task.scratch, c, *factors, rows, depth, columns)
        for column, lanes in vectors(0, columns * smaller(biased_rows, 1)):
            terms, c = Block(bias, 0, bias_step).load(0, column, lanes), Block(result, columns)
            for row in loop(0, biased_rows):
                c.store(row, column, c.load(row, column, lanes) + terms, lanes)

    return Kernel(body, ["Floats"] * 4 + ["Int"] * 12)


def _flattened(x: np.ndarray, kept: int) -> tuple[np.ndarray, int, list[int]]:
    """With its leading dimensions as one: the array or a copy, that one's size, and all steps."""
    axes = two_axes(x, range(x.ndim - kept))
    if axes is None or axes[0] > 1:
        return _flattened(in_order(x, tuple(range(x.ndim))), kept)
    return x, axes[2], [axes[3], *(stride // x.itemsize for stride in x.strides[-kept:])]


def _launch(
    out: Spec, a: np.ndarray, b: np.ndarray, bias: Any, sizes: tuple[int, ...], steps: list[int]
) -> np.ndarray:
    """`sizes` are the batch, rows, depth and columns. Each factor has three `steps`."""
    count, rows, depth, columns = sizes
    bias_step = 0 if bias is None or columns == 1 else bias.strides[0] // bias.itemsize
    has_dots = steps[2] == steps[4] == 1 and depth > 1
    if has_dots and columns == 1:  # The transposed product has the same memory.
        a, b, rows, columns = b, a, 1, rows
        steps = [steps[3], 0, 1, steps[0], 1, steps[1]]
    result = replay.empty(out.shape, FLOAT32)
    terms = (result, count, rows, depth, columns, 0, 0)
    if bias is not None:
        terms = (bias, count, rows, depth, columns, rows, bias_step)
    multiply = _by_dots if has_dots and rows <= FEW_ROWS else _by_strips
    _kernel(multiply)(1, result, a, b, *terms, *steps)
    return result


def _matmul(out: Spec, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    (a, count, a_steps), (b, _, b_steps) = _flattened(a, 2), _flattened(b, 2)
    return _launch(out, a, b, None, (count, *a.shape[-2:], b.shape[-1]), a_steps + b_steps)


def _linear(out: Spec, x: np.ndarray, weight: np.ndarray, bias: np.ndarray | None) -> np.ndarray:
    (x, rows, steps), (columns, depth) = _flattened(x, 1), weight.shape
    steps = [0, *steps, 0, *(stride // weight.itemsize for stride in weight.strides[::-1])]
    return _launch(out, x, weight, bias, (1, rows, depth, columns), steps)


def _linear_weight_grad(out: Spec, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    (a, depth, a_steps), (b, _, b_steps) = _flattened(a, 1), _flattened(b, 1)
    steps = [0, *a_steps[::-1], 0, *b_steps]
    return _launch(out, a, b, None, (1, a.shape[-1], depth, b.shape[-1]), steps)


def _bind(kernel: Callable[..., np.ndarray], call: Call) -> replay.Replayed | None:
    a, out = call.operands[0], call.out
    if not out.numel or any(x and x.dtype is not float32 for x in (*call.operands, out)):
        return None
    depth = a.numel // a.shape[-1] if kernel is _linear_weight_grad else a.shape[-1]
    if depth > _MOST_DEPTH or not is_small(call, out.numel * depth / 4):
        return None
    return replay.Replayed(functools.partial(kernel, out))


matmul_p.register("cpu.special", functools.partial(_bind, _matmul))
linear_p.register("cpu.special", functools.partial(_bind, _linear))
linear_weight_grad_p.register("cpu.special", functools.partial(_bind, _linear_weight_grad))
