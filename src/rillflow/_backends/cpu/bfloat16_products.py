"""Matrix products in bfloat16, on processors that multiply its pairs and add them in float32.

Two neighbours along the depth count as one 32-bit word. The left operand is rows of such words.
The right one is packed as (panel, depth in pairs, a tile's width), and a task takes some rows
against one panel, which stays in cache.
"""

from __future__ import annotations

import numpy as np

from rillflow._backends.cpu.elementwise import copy, in_order
from rillflow._backends.cpu.products import register_product
from rillflow._backends.cpu.registry import FLOAT32, largest_tensor, suits
from rillflow._backends.cpu.runtime import replay
from rillflow._backends.cpu.runtime.kernel import Bools, Floats, Int, Kernel, Task, Words
from rillflow._backends.elements import Elements
from rillflow._codegen.language import Type, Value, Variable, call, emit, loop, smaller
from rillflow._codegen.target import host
from rillflow._core.dispatch.call import Call
from rillflow._core.dtype import bfloat16
from rillflow._core.spec import Spec

_LANES, _HEIGHT, _WIDTH = 16, 6, 64
_TASK_ROWS = 16 * _HEIGHT
_WORD = np.dtype(np.int32)


def _add_products(sums: Value, a: Value, b: Value) -> Value:
    halves = Type("bfloat", 2 * _LANES)
    pairs = (emit(halves, f"bitcast {words} to {halves}") for words in (a, b))
    return call(sums.type, "llvm.x86.avx512bf16.dpbf16ps.512", sums, *pairs)


@Kernel
def _kernel(
    task: Task, result: Bools, a: Words, panels: Words, starts: Floats,
    rows: Int, pairs: Int, columns: Int,
) -> None:  # fmt: skip
    down, across = (rows + _TASK_ROWS - 1) // _TASK_ROWS, (columns + _WIDTH - 1) // _WIDTH
    first, panel = task.index % down * _TASK_ROWS, task.index // down
    base, left = panel // across * rows, panel % across * _WIDTH
    b, offsets = panels + panel * pairs * _WIDTH, range(0, _WIDTH, _LANES)
    for top in loop(first, smaller(first + _TASK_ROWS, rows), _HEIGHT):
        lines = [base + smaller(top + i, rows - 1) for i in range(_HEIGHT)]
        tile = [
            (line, [Variable(starts.load(left + offset)) for offset in offsets]) for line in lines
        ]
        for k in loop(0, pairs):
            right = [b.load(k * _WIDTH + offset) for offset in offsets]
            for line, sums in tile:
                factor = a[line * pairs + k].splat(_LANES)
                for total, words in zip(sums, right, strict=True):
                    total.value = _add_products(total.value, factor, words)
        for line, sums in tile:
            row = Elements.at(result, bfloat16._numpy).moved(line * columns + left)
            for offset, total in zip(offsets, sums, strict=True):
                row.store(offset, total.value, columns - left - offset)


def _rows_of_pairs(x: np.ndarray) -> np.ndarray:
    return in_order(x, tuple(range(x.ndim))).reshape(-1, *x.shape[-2:]).view(_WORD)


def _packed(columns: np.ndarray) -> np.ndarray:
    """From (batch, columns, pairs). A last, partial panel is filled up with zeros."""
    batch, count, pairs = columns.shape
    whole, rest = divmod(count, _WIDTH)
    panels = replay.empty((batch, whole + bool(rest), pairs, _WIDTH), _WORD)
    if whole:
        copy(panels[:, :whole].mT, columns[:, : count - rest].reshape(batch, whole, _WIDTH, pairs))
    if rest:
        copy(panels[:, whole], 0.0)
        copy(panels[:, whole, :, :rest].mT, columns[:, count - rest :])
    return panels


def _starts(columns: int, bias: np.ndarray | None) -> np.ndarray:
    """What each column's sum starts from, in float32 and for whole panels."""
    starts = replay.empty((-(-columns // _WIDTH) * _WIDTH,), FLOAT32)
    copy(starts, 0.0)
    if bias is not None:
        copy(starts[:columns], bias)
    return starts


def _product(a: np.ndarray, b: np.ndarray, bias: np.ndarray | None) -> np.ndarray:
    left, panels = _rows_of_pairs(a), _packed(_rows_of_pairs(b.mT))
    (batch, rows, pairs), columns = left.shape, b.shape[-1]
    result = replay.empty((batch, rows, columns), a.dtype)
    tasks = batch * panels.shape[1] * -(-rows // _TASK_ROWS)
    _kernel(tasks, result, left, panels, _starts(columns, bias), rows, pairs, columns)
    return result


def _accepts(call: Call, a: Spec, b: Spec) -> bool:
    if a.dtype is not bfloat16 or a.shape[-1] % 2:
        return False
    return suits(call, largest_tensor(call)) and host().has("avx512bf16")


register_product(_product, _accepts)
