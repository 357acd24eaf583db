"""Reductions of small arrays, in one launch that reads them where they lie.

Two axes are kept and two are reduced, in float64 or int64. Vectors run along whichever inner axis
has adjacent elements.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable

import numpy as np

from rillflow._backends.cpu.elementwise import in_order
from rillflow._backends.cpu.reduction import MAX, MIN, PRODUCT, SUM, Monoid, accumulator
from rillflow._backends.cpu.registry import FLOAT32, is_small
from rillflow._backends.cpu.runtime import replay
from rillflow._backends.cpu.runtime.kernel import Kernel, Task
from rillflow._backends.elements import BYTES, Elements, register_type
from rillflow._codegen.language import (
    F32,
    Pointer,
    Value,
    Variable,
    first_lanes,
    loop,
    vectors,
    when,
    where,
)
from rillflow._core.dispatch.call import Call
from rillflow._core.dtype import float32, float64
from rillflow._core.spec import Shape, Spec
from rillflow._ops.reduce.cumulative import prod_p
from rillflow._ops.reduce.norms import sum_of_squares_p
from rillflow._ops.reduce.reduction import extreme_p, mean_p, sum_p


@functools.cache
def _kernel(monoid: Monoid, source: np.dtype, dtype: np.dtype, squares: bool) -> Kernel:
    wide = register_type(accumulator(source))

    def body(task: Task, result: Pointer, x: Pointer, divisor: Value, *axes: Value) -> None:
        rows, row_step, columns, column_step, runs, run_step, length, step = axes

        def term(value: Value) -> Value:
            return value.to(wide) * value.to(wide) if squares else value.to(wide)

        def store(offset: Value, total: Value, count: Value | None = None) -> None:
            results = Elements.at(result, dtype)
            results.store(offset, total.to(F32) / divisor if dtype == FLOAT32 else total, count)

        for row in loop(0, rows):
            values = Elements.at(x, source).moved(row * row_step)
            is_across = (column_step == 1) & (step != 1)
            with when(is_across):
                for column, count in vectors(0, columns):
                    total = Variable(monoid.start(wide))
                    for run in loop(0, runs):
                        for i in loop(0, length):
                            value = values.load(column + run * run_step + i * step, count)
                            total.value = monoid.combine(total.value, term(value))
                    store(row * columns + column, total.value, count)
            for column in loop(0, where(is_across, 0, columns)):
                lanes, rest = Variable(monoid.start(wide)), Variable(monoid.start(wide, lanes=1))
                for run in loop(0, runs):
                    line = values.moved(column * column_step + run * run_step)
                    for i, count in vectors(0, where(step == 1, length, 0)):
                        value = term(line.load(i, count))
                        if count is not None:
                            value = where(first_lanes(count), value, monoid.start(wide))
                        lanes.value = monoid.combine(lanes.value, value)
                    for i in loop(0, where(step == 1, 0, length)):
                        rest.value = monoid.combine(rest.value, term(line.item(i * step)))
                store(
                    row * columns + column, monoid.combine(monoid.of_lanes(lanes.value), rest.value)
                )

    return Kernel(body, [BYTES, BYTES, "Float", *["Int"] * 8])


def two_axes(x: np.ndarray, dims: Iterable[int]) -> list[int] | None:
    """The sizes and steps of two axes that cover some dimensions in their order, if any do."""
    axes, shape, strides = list[int](), x.shape, x.strides
    for dim in dims:
        if (size := shape[dim]) > 1:
            step = strides[dim] // x.itemsize
            if axes and axes[-1] == size * step:
                axes[-2:] = axes[-2] * size, step
            else:
                axes += size, step
    return [1, 0, 1, 0][len(axes) :] + axes if len(axes) <= 4 else None


def reduce_small(
    monoid: Monoid, out: Spec, x: np.ndarray, dims: Shape, squares: bool = False, divisor: int = 1
) -> np.ndarray:
    """Only a float32 result is divided."""
    kept = [dim for dim in range(x.ndim) if dim not in dims]
    reduced = sorted(dims, key=x.strides.__getitem__, reverse=True)
    outer, inner = two_axes(x, kept), two_axes(x, reduced)
    if outer is None or inner is None:
        return reduce_small(monoid, out, in_order(x, (*kept, *reduced)), dims, squares, divisor)
    result = replay.empty(out.shape, out.dtype._numpy)
    _kernel(monoid, x.dtype, result.dtype, squares)(1, result, x, divisor, *outer, *inner)
    return result


def _bind(call: Call) -> replay.Replayed | None:
    """Sums of float64 stay with NumPy, which adds them pairwise."""
    primitive, (x,), out, attrs = call.primitive, call.operands, call.out, call.attrs
    dtypes = (float32, float64) if primitive is extreme_p else (float32,)
    if not (x.dtype is out.dtype and x.dtype in dtypes and is_small(call, x.numel)):
        return None
    monoid = PRODUCT if primitive is prod_p else SUM
    return replay.Replayed(
        functools.partial(
            reduce_small,
            (MAX if attrs["largest"] else MIN) if primitive is extreme_p else monoid,
            out,
            dims=attrs["dims"],
            squares=primitive is sum_of_squares_p,
            divisor=x.numel // out.numel if primitive is mean_p else 1,
        )
    )


for _primitive in sum_p, mean_p, prod_p, sum_of_squares_p, extreme_p:
    _primitive.register("cpu.special", _bind)
