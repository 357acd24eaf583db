"""Running sums and products, and the position of an extreme, which go along a dimension."""

from __future__ import annotations

import functools

import numpy as np

from rillflow._backends.cpu.axes import empty_in_order
from rillflow._backends.cpu.elementwise import evaluate, identity, in_order
from rillflow._backends.cpu.reduction import PRODUCT, SUM, Monoid, accumulator
from rillflow._backends.cpu.registry import largest_tensor, tuned_for_real
from rillflow._backends.cpu.runtime.kernel import Kernel, Task
from rillflow._backends.cpu.slabs import Slabs, stripes
from rillflow._backends.elements import BYTES, Elements, register_type
from rillflow._codegen.language import I64, Pointer, Value, Variable, loop, vectors, where
from rillflow._core.dispatch.call import Call
from rillflow._core.dtype import from_numpy_dtype
from rillflow._core.spec import Shape, Spec
from rillflow._ops.reduce.cumulative import cumprod_p, cumsum_p
from rillflow._ops.reduce.extremes import arg_extreme_p

_KINDS = [*["Int"] * 4, BYTES, BYTES]
_INT64 = np.dtype(np.int64)


@functools.cache
def _scan_kernel(monoid: Monoid, source: np.dtype, dtype: np.dtype, adjacent: bool) -> Kernel:
    wide = register_type(accumulator(source))

    def body(
        task: Task,
        outer: Value, length: Value, inner: Value, per_task: Value, result: Pointer, x: Pointer,
    ) -> None:  # fmt: skip
        terms, results = Elements.at(x, source), Elements.at(result, dtype)
        for slab, left, width in stripes(task, outer, inner, per_task):
            rows = loop(slab * length, (slab + 1) * length)
            if adjacent:
                total = Variable(monoid.start(wide, lanes=1))
                for row in rows:
                    total.value = monoid.combine(total.value, terms.item(row).to(wide))
                    results.store(row, total.value)
                continue
            totals = task.scratch.cast(wide)
            for i, _ in vectors(0, width):
                totals.store(i, monoid.start(wide))
            for row in rows:
                for i, count in vectors(0, width):
                    at = row * inner + left + i
                    value = monoid.combine(totals.load(i), terms.load(at, count).to(wide))
                    totals.store(i, value)
                    results.store(at, value, count)

    return Kernel(body, _KINDS)


def scan(monoid: Monoid, out: Spec, x: np.ndarray, *, dim: int) -> np.ndarray:
    slabs = Slabs(x, dim)
    result = empty_in_order(x.shape, slabs.order, out.dtype._numpy)
    kernel = _scan_kernel(monoid, x.dtype, result.dtype, slabs.inner == 1)
    kernel(slabs.tasks, *slabs.sizes, result, in_order(x, slabs.order))
    return result


tuned_for_real(cumsum_p, replay=True)(functools.partial(scan, SUM))
tuned_for_real(cumprod_p, replay=True)(functools.partial(scan, PRODUCT))


@functools.cache
def _leader_kernel(dtype: np.dtype, largest: bool) -> Kernel:
    def body(
        task: Task,
        outer: Value, length: Value, inner: Value, per_task: Value, result: Pointer, x: Pointer,
    ) -> None:  # fmt: skip
        leaders = task.scratch.cast(register_type(dtype))
        for slab, left, width in stripes(task, outer, inner, per_task):
            values = Elements.at(x, dtype).moved(slab * length * inner + left)
            positions = result.cast(I64) + (slab * inner + left)
            for i, count in vectors(0, width):
                leaders.store(i, values.load(i, count))
                positions.store(i, SUM.start(I64), count)
            for row in loop(1, length):
                for i, count in vectors(0, width):
                    value, leader = values.load(row * inner + i, count), leaders.load(i)
                    wins = ~(value <= leader if largest else value >= leader) & (leader == leader)
                    leaders.store(i, where(wins, value, leader))
                    positions.store(i, where(wins, row, positions.load(i, count)), count)

    return Kernel(body, _KINDS)


def _leader_work(call: Call) -> float:
    x = call.operands[0]
    return largest_tensor(call) * (x.dtype._numpy.kind != "b" and x.ndim > 1)


@tuned_for_real(arg_extreme_p, _leader_work)
def _arg_extreme(
    out: Spec, x: np.ndarray, *, dims: Shape, keepdim: bool, largest: bool
) -> np.ndarray:
    (dim,), slabs = dims, Slabs(x, dims[0])
    if slabs.inner == 1:  # NumPy is quick along adjacent elements.
        if from_numpy_dtype(x.dtype)._is_half:
            (x,) = evaluate(identity, [x], x.shape, slabs.order)
        return (np.argmax if largest else np.argmin)(x, dim, keepdims=keepdim)
    result = empty_in_order((*x.shape[:dim], 1, *x.shape[dim + 1 :]), slabs.order, _INT64)
    _leader_kernel(x.dtype, largest)(slabs.tasks, *slabs.sizes, result, in_order(x, slabs.order))
    return result.reshape(out.shape)
