"""The CPU's kernels for `int8_linear`: one rounds the input, and one multiplies.

The weights are read where they lie, in the layout of `_packing`. A task takes some rows against
some panels. A tile's sums for one group stay in integer registers, and are then scaled and added
to floats, so a row's result has the same bits in a batch of any size.

A single row is bound by memory. Its tile is one panel wide, so a task reads one run from end to
end. A wider tile fetches the next one's panels during its first rows.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np

from rillflow._backends.cpu.elementwise import in_order
from rillflow._backends.cpu.registry import FLOAT32, bound
from rillflow._backends.cpu.runtime import replay
from rillflow._backends.cpu.runtime.kernel import Bools, Floats, Int, Kernel, Task, Words
from rillflow._backends.elements import Elements, converted, is_supported
from rillflow._codegen import vector_math
from rillflow._codegen.language import (
    F32,
    I32,
    I64,
    Value,
    Variable,
    constant,
    either,
    larger,
    loop,
    rounded,
    shuffle,
    smaller,
    stack,
    target,
    unrolled,
    vectors,
    when,
    where,
)
from rillflow._codegen.target import Target, host
from rillflow._core.dispatch.call import Call
from rillflow._core.dtype import float64
from rillflow._core.spec import Spec
from rillflow.quantization._dot_products import dot_products
from rillflow.quantization._packing import PANEL, QUAD, SMALLEST_SCALE, TOP
from rillflow.quantization._product import int8_linear_p

_BYTE, _WORD = np.dtype(np.int8), np.dtype(np.int32)
_ROUNDING_ELEMENTS = 8192  # In a task.
_TASK_ROWS = 48  # A multiple of every tile's height.
_FEWEST_WEIGHTS, _MOST_WEIGHTS = 8192, 262144  # In a task.
_ENOUGH_TASKS = 64
_UNROLLING = 4  # For a single row.
_AHEAD_WORDS = 1024  # How far a single row prefetches.


def _folded(combine: Callable[[Value, Value], Value], vector: Value) -> Value:
    """By halves, which keeps the chain of latencies short."""
    while (half := vector.type.lanes // 2) > 1:
        low, high = (shuffle(vector, vector, range(start, start + half)) for start in (0, half))
        vector = combine(low, high)
    return combine(vector.lane(0), vector.lane(1))


@functools.cache
def _rounding_kernel(dtype: np.dtype) -> Kernel:
    """Gives each group's levels, its scale, and what its sums start from.

    `shifts` gets each row's product with the centres.
    """

    def body(
        task: Task, steps: Bools, sizes: Floats, starts: Words, shifts: Floats,
        x: Bools, centres: Floats, spreads: Floats,
        rows: Int, inputs: Int, groups: Int, length: Int, task_rows: Int,
    ) -> None:  # fmt: skip
        dots = dot_products(target())
        first, zeros = task.index * task_rows, constant(0, I32 * target().lanes)
        for row in loop(first, smaller(first + task_rows, rows)):
            source = Elements.at(x, dtype).moved(row * inputs)
            shift = Variable(zeros.to(F32))
            for group in loop(0, groups):
                largest = Variable(zeros)  # As integers, magnitudes keep their order, and NaN wins.
                for i, count in vectors(group * length, smaller((group + 1) * length, inputs)):
                    value = source.load(i, count)
                    shift.value += value * centres.load(i, count)
                    magnitudes = (value * spreads.load(i, count)).reinterpret(I32) & 0x7FFFFFFF
                    largest.value = larger(largest.value, magnitudes)
                top = _folded(larger, largest.value).reinterpret(F32)
                size = larger(top * (1 / TOP), SMALLEST_SCALE)
                sizes[row * groups + group] = where(top < math.inf, size, math.nan)
            shifts[row] = _folded(Value.__add__, shift.value)
            destination = steps.cast(dots.element) + row * groups * length
            for group in loop(0, groups):
                factor, total = 1 / sizes[row * groups + group], Variable(zeros)
                stop = smaller((group + 1) * length, inputs)
                for i, count in vectors(group * length, stop):
                    value = source.load(i, count) * spreads.load(i, count)
                    levels = converted(vector_math.rint(value * factor), I32)
                    whole_quads = None if count is None else (count + QUAD - 1) & -QUAD
                    destination.store(i, dots.encoded(levels), whole_quads)
                    total.value += levels
                excess = _folded(Value.__add__, total.value) * dots.weight_offset
                starts[row * groups + group] = -excess
            for i in loop((inputs + QUAD - 1) & -QUAD, groups * length):
                destination[i] = constant(0, dots.element)

    return Kernel(body)


def _tile_panels(processor: Target, is_single: bool) -> int:
    return 1 if is_single else max(processor.tile[1] // PANEL, 1)


@functools.cache
def _product_kernel(dtype: np.dtype, is_single: bool) -> Kernel:
    def body(
        task: Task, result: Bools, steps: Words, sizes: Floats, starts: Words, shifts: Floats,
        levels: Words, scales: Floats, bias: Floats, has_bias: Int,
        rows: Int, outputs: Int, groups: Int, quads: Int, task_panels: Int, step: Int,
    ) -> None:  # fmt: skip
        """`step` is 1. If LLVM knew, it would unroll a tile's loop, and run out of registers."""
        lanes, dots, wide = (
            target().lanes,
            dot_products(target()),
            _tile_panels(target(), is_single),
        )
        panels, depth = (outputs + PANEL - 1) // PANEL, groups * quads
        words = dots.element.nbytes
        places = [divmod(column, PANEL) for column in range(0, wide * PANEL, lanes)]

        def tile(panel: Value, top: Value, height: int, stop: Value, ahead: Value) -> None:
            """Rows and panels past the last repeat it, and their columns are not stored.

            It prefetches `ahead` words of the later weights for each quad.
            """
            lines = [smaller(top + i, stop - 1) for i in range(height)]
            chosen = [smaller(panel + i, panels - 1) for i in range(wide)]
            columns = [(panel + i) * PANEL + offset for i, offset in places]
            totals = stack(F32 * lanes, height * len(places))
            for j, column in enumerate(columns):
                start = bias.load(column, (outputs - column) * has_bias)
                for i, line in enumerate(lines):
                    totals[i * len(places) + j] = start + shifts[line]
            weights = [levels + one * depth * PANEL for one in chosen]
            inputs = [steps + line * depth * words for line in lines]
            later = weights[0] + (_AHEAD_WORDS if is_single else wide * depth * PANEL)
            for group in loop(0, groups):
                sums = [
                    [Variable(starts[line * groups + group].splat(lanes)) for _ in places]
                    for line in lines
                ]
                span = group * quads, (group + 1) * quads
                for k in unrolled(*span, _UNROLLING) if is_single else loop(*span, step):
                    for i in range(wide):
                        later.prefetch(k * ahead + i * PANEL)
                    right = [dots.prepared(weights[i].load(k * PANEL + at)) for i, at in places]
                    for row, source in zip(sums, inputs, strict=True):
                        for word in range(words):
                            left = source[k * words + word].splat(lanes)
                            for one, prepared in zip(row, right, strict=True):
                                one.value = dots.add(one.value, prepared[word], left)
                at_group = [scales + (one * groups + group) * PANEL for one in chosen]
                for pointer in at_group:
                    pointer.prefetch(wide * groups * PANEL)
                factors = [at_group[i].load(at) for i, at in places]
                for i, (line, row) in enumerate(zip(lines, sums, strict=True)):
                    size = sizes[line * groups + group]
                    for j, (one, factor) in enumerate(zip(row, factors, strict=True)):
                        totals[i * len(places) + j] += rounded(one.value.to(F32) * factor) * size
            for whole in either((panel + wide) * PANEL <= outputs):
                for i, line in enumerate(lines):
                    row_of_result = Elements.at(result, dtype).moved(line * outputs)
                    for j, column in enumerate(columns):
                        count = None if whole else outputs - column
                        row_of_result.store(column, totals[i * len(places) + j], count)

        across = (panels + task_panels - 1) // task_panels
        first, left = task.index // across * _TASK_ROWS, task.index % across * task_panels
        stop, sweep = smaller(first + _TASK_ROWS, rows), constant(wide * PANEL, I64)
        for panel in loop(left, smaller(left + task_panels, panels), wide):
            if is_single:
                tile(panel, first, 1, stop, sweep)
                continue
            height = dots.height
            whole = first + (stop - first + 1) // height * height
            for top in loop(first, whole, height):
                tile(panel, top, height, stop, where(top == first, sweep, 0))
            for low in range(2, height, 2):
                with when((stop - whole + 1) // 2 == low // 2):
                    tile(panel, whole, low, stop, where(whole == first, sweep, 0))

    return Kernel(body)


def task_panels(rows: int, panels: int, depth: int) -> int:
    """How many panels a task takes: whole tiles, and few enough to give many threads work."""
    wide, shares = _tile_panels(host(), rows == 1), -(-_ENOUGH_TASKS // -(-rows // _TASK_ROWS))
    weights = min(max(panels * PANEL * depth // shares, _FEWEST_WEIGHTS), _MOST_WEIGHTS)
    return wide * max(weights // (wide * PANEL * depth), 1)


def _dense(x: np.ndarray) -> np.ndarray:
    return in_order(x, tuple(range(x.ndim)))


def _int8_linear(
    out: Spec,
    x: np.ndarray,
    levels: np.ndarray,
    scales: np.ndarray,
    columns: np.ndarray,
    bias: np.ndarray | None,
    *,
    features: tuple[int, int],
) -> np.ndarray:
    (outputs, inputs), (panels, groups, quads, *_) = features, levels.shape
    rows, depth = x.size // inputs, groups * quads * QUAD
    steps = replay.empty((rows, depth * dot_products(host()).element.nbytes), _BYTE)
    sizes, starts = replay.empty((rows, groups), FLOAT32), replay.empty((rows, groups), _WORD)
    shifts, task_rows = replay.empty((rows,), FLOAT32), max(_ROUNDING_ELEMENTS // depth, 1)
    _rounding_kernel(x.dtype)(
        -(-rows // task_rows), steps, sizes, starts, shifts, _dense(x), *_dense(columns),
        rows, inputs, groups, quads * QUAD, task_rows,
    )  # fmt: skip
    result, share = replay.empty(out.shape, x.dtype), task_panels(rows, panels, depth)
    _product_kernel(x.dtype, rows == 1)(
        -(-rows // _TASK_ROWS) * -(-panels // share), result, steps, sizes, starts, shifts,
        _dense(levels), _dense(scales), sizes if bias is None else _dense(bias),
        int(bias is not None), rows, outputs, groups, quads, share, 1,
    )  # fmt: skip
    return result


def _bind(call: Call) -> Callable[..., np.ndarray] | None:
    """At any size, since the array kernel converts all the weights."""
    dtype = call.operands[0].dtype
    is_taken = dtype is not float64 and is_supported(dtype._numpy)
    return bound(_int8_linear, call, math.inf, replay=True) if is_taken else None


int8_linear_p.register("cpu", _bind)
