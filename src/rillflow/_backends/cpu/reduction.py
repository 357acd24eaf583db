"""Reductions.

In the order of memory, an array is (outer, length, inner), where `length` is its longest run of
reduced dimensions. Tasks reduce chunks of that run in float64 or int64, and then the little that
remains is reduced. Chunks depend on sizes alone, so results do not depend on the number of threads.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rillflow._backends.cpu.axes import Run, tables
from rillflow._backends.cpu.elementwise import evaluate, in_order
from rillflow._backends.cpu.registry import FLOAT32, always, largest_tensor, tuned_for_real
from rillflow._backends.cpu.runtime import replay
from rillflow._backends.cpu.runtime.kernel import Doubles, Int, Ints, Kernel, Task
from rillflow._backends.elements import BYTES, Elements, register_type
from rillflow._backends.loop_order import physical_order
from rillflow._codegen import vector_math
from rillflow._codegen.language import (
    F64,
    I64,
    Pointer,
    Type,
    Value,
    Variable,
    constant,
    either,
    first_lanes,
    loop,
    shuffle,
    smaller,
    target,
    vectors,
    where,
)
from rillflow._core.dispatch.call import Call
from rillflow._core.dtype import computing_dtype, float32
from rillflow._core.spec import Shape, Spec
from rillflow._ops.nn.normalization import all_but_channels, channel_sums_p
from rillflow._ops.reduce.cumulative import prod_p
from rillflow._ops.reduce.norms import sum_of_squares_p
from rillflow._ops.reduce.reduction import extreme_p, mean_p, sum_p

_TASK_ELEMENTS = 32768
_TASK_COLUMNS = 1024
_FEWEST_ROWS, _MOST_CHUNKS = 32, 64
_UNROLL = 4
_NARROW, _FOLD = 16, 64  # Rows under the first width are laid side by side, up to so many.
_FLOAT64, _INT64 = np.dtype(np.float64), np.dtype(np.int64)


@dataclass(frozen=True)
class Monoid:
    """An associative operation: on vectors, on arrays, and its neutral element."""

    combine: Callable[[Value, Value], Value]
    ufunc: np.ufunc
    neutral: float

    def start(self, element: Type = F64, lanes: int | None = None) -> Value:
        """A vector of the neutral element."""
        neutral = self.neutral if element.is_float else min(max(self.neutral, -(2**63)), 2**63 - 1)
        return constant(neutral, element * (lanes or target().lanes))

    def of_lanes(self, vector: Value) -> Value:
        while (half := vector.type.lanes // 2) > 1:
            halves = (shuffle(vector, vector, range(i, i + half)) for i in (0, half))
            vector = self.combine(*halves)
        return self.combine(vector.lane(0), vector.lane(1))


SUM = Monoid(Value.__add__, np.add, 0)
PRODUCT = Monoid(Value.__mul__, np.multiply, 1)
MAX = Monoid(vector_math.maximum, np.maximum, -math.inf)
MIN = Monoid(vector_math.minimum, np.minimum, math.inf)

Terms = Callable[..., Sequence[Value]]
"""What is reduced, as a function of one element of each operand."""


def accumulator(dtype: np.dtype) -> np.dtype:
    return _FLOAT64 if register_type(dtype).is_float else _INT64


@functools.cache
def _kernel(
    monoid: Monoid, terms: Terms, dtypes: tuple[np.dtype, ...], outputs: int, adjacent: bool
) -> Kernel:
    """Fills partial results of shape (outer, chunk, output, inner)."""
    wide = register_type(accumulator(dtypes[0]))

    def terms_at(
        operands: Sequence[Pointer], offset: Value, count: Value | None
    ) -> Sequence[Value]:
        arrays = map(Elements.at, operands, dtypes)
        return terms(*(array.load(offset, count).to(wide) for array in arrays))

    def along_rows(
        task: Task,
        partials: Pointer,
        outer: Value,
        length: Value,
        inner: Value,
        chunk: Value,
        span: Value,
        *operands: Pointer,
    ) -> None:
        """`inner` is 1, so vectors run along the reduction. A task takes `span` rows."""
        chunks = (length + chunk - 1) // chunk
        part, first = task.index % chunks, task.index // chunks * span
        for row in loop(first, smaller(first + span, outer)):
            totals = [Variable(monoid.start(wide)) for _ in range(outputs)]
            start, stop, lanes = part * chunk, smaller((part + 1) * chunk, length), target().lanes
            paired = stop - (stop - start) % (2 * lanes)
            for position in loop(start, paired, 2 * lanes):  # Pairs halve the chain of latencies.
                pair = [terms_at(operands, row * length + position + i, None) for i in (0, lanes)]
                for total, a, b in zip(totals, *pair, strict=True):
                    total.value = monoid.combine(total.value, monoid.combine(a, b))
            for position, count in vectors(paired, stop):
                found = terms_at(operands, row * length + position, count)
                for total, term in zip(totals, found, strict=True):
                    if count is not None:
                        term = where(first_lanes(count), term, monoid.start(wide))
                    total.value = monoid.combine(total.value, term)
            for i, total in enumerate(totals):
                partials[(row * chunks + part) * outputs + i] = monoid.of_lanes(total.value)

    def down_columns(
        task: Task,
        partials: Pointer,
        outer: Value,
        length: Value,
        inner: Value,
        chunk: Value,
        span: Value,
        *operands: Pointer,
    ) -> None:
        """Vectors run across `inner`. A task takes `span` columns, whose totals stay in L1."""
        chunks, pieces = (length + chunk - 1) // chunk, (inner + span - 1) // span
        index = task.from_the_middle(outer * chunks * pieces)
        slab, left = index // pieces, index % pieces * span
        right, top = smaller(left + span, inner), slab // chunks * length + slab % chunks * chunk
        bottom = smaller(top + chunk, (slab // chunks + 1) * length)
        totals = [partials + (slab * outputs + i) * inner for i in range(outputs)]
        for column, count in vectors(left, right):
            for total in totals:
                total.store(column, monoid.start(wide), count)
        whole = bottom - (bottom - top) % _UNROLL
        for rows, height in (loop(top, whole, _UNROLL), _UNROLL), (loop(whole, bottom), 1):
            for row in rows:
                for column, count in vectors(left, right):
                    found = [
                        terms_at(operands, (row + i) * inner + column, count) for i in range(height)
                    ]
                    for total, values in zip(totals, zip(*found, strict=True), strict=True):
                        total.store(
                            column,
                            functools.reduce(monoid.combine, values, total.load(column, count)),
                            count,
                        )

    kinds = ["Ints" if wide == I64 else "Doubles", *["Int"] * 5, *[BYTES] * len(dtypes)]
    return Kernel(along_rows if adjacent else down_columns, kinds)


@dataclass(frozen=True)
class _Plan:
    order: Shape
    adjacent: bool
    tasks: int
    sizes: Shape
    before: Shape  # The partial results are (*before, chunks, outputs, *after).
    chunks: int
    after: Shape
    remaining: Shape  # Their axes that NumPy reduces.
    back: Shape  # From what is then left to (outputs, *kept dimensions).


@functools.lru_cache(maxsize=512)
def _plan(shape: Shape, strides: tuple[Shape, ...], dims: Shape) -> _Plan:
    order = physical_order(shape, strides, tuple(range(len(shape))))
    moving = [dim for dim in order if shape[dim] > 1]
    runs = [
        (i, j)
        for j in range(len(moving) + 1)
        for i in range(j + 1)
        if set(moving[i:j]) <= set(dims)
    ]
    start, stop = max(
        reversed(runs), key=lambda run: math.prod(shape[dim] for dim in moving[run[0] : run[1]])
    )
    before, after = (tuple(shape[dim] for dim in part) for part in (moving[:start], moving[stop:]))
    outer, inner = math.prod(before), math.prod(after)
    length = math.prod(shape) // (outer * inner)
    fold = math.gcd(length, _FOLD) if 1 < inner < _NARROW and length >= _FOLD**2 else 1
    length, inner, after = length // fold, inner * fold, (fold, *after)
    if inner == 1:
        chunk, span = _TASK_ELEMENTS, max(1, _TASK_ELEMENTS // length)
        pieces = -(-outer // span)
    else:
        span = _TASK_COLUMNS
        chunk = max(_TASK_ELEMENTS // min(inner, span), _FEWEST_ROWS, -(-length // _MOST_CHUNKS))
        pieces = outer * -(-inner // span)
    chunks = -(-length // chunk)
    labels: list[Any] = [*moving[:start], "chunks", -1, "chunks", *moving[stop:]]
    remaining = tuple(
        axis for axis, label in enumerate(labels) if label == "chunks" or label in dims
    )
    back = tuple(
        np.argsort([label for axis, label in enumerate(labels) if axis not in remaining]).tolist()
    )
    return _Plan(
        order,
        inner == 1,
        pieces * chunks,
        (outer, length, inner, chunk, span),
        before,
        chunks,
        after,
        remaining,
        back,
    )


def _partial_results(
    monoid: Monoid, terms: Terms, outputs: int, operands: Sequence[np.ndarray], dims: Shape
) -> tuple[np.ndarray, _Plan]:
    plan = _plan(operands[0].shape, tuple([x.strides for x in operands]), dims)
    dtypes = tuple(x.dtype for x in operands)
    shape = *plan.before, plan.chunks, outputs, *plan.after
    partials = replay.empty(shape, accumulator(dtypes[0]))
    kernel = _kernel(monoid, terms, dtypes, outputs, plan.adjacent)
    kernel(plan.tasks, partials, *plan.sizes, *[in_order(x, plan.order) for x in operands])
    return partials, plan


def reduce(
    monoid: Monoid, terms: Terms, outputs: int, operands: Sequence[np.ndarray], dims: Shape
) -> np.ndarray:
    """Wide results of shape (outputs, *the dimensions that are kept and larger than 1)."""
    partials, plan = _partial_results(monoid, terms, outputs, operands, dims)
    return monoid.ufunc.reduce(partials, plan.remaining).transpose(plan.back)


def itself(x: Value) -> list[Value]:
    return [x]


def _square(x: Value) -> list[Value]:
    return [x * x]


def _first_and_product(a: Value, b: Value) -> list[Value]:
    return [a, a * b]


@functools.cache
def _finishing_kernel(monoid: Monoid, wide: np.dtype, dtype: np.dtype) -> Kernel:
    def body(
        task: Task,
        results: Pointer, partials: Pointer, starts: Ints, parts: Ints, total: Int, count: Int,
    ) -> None:  # fmt: skip
        first, source = task.index * _TASK_COLUMNS, Elements.at(partials, wide)
        count_here = smaller(total - first, _TASK_COLUMNS)
        totals = task.scratch.cast(source.memory.element)
        for i in loop(0, count_here):
            totals[i] = source.item(starts[first + i])
        for part in loop(1, count):  # Outermost, since a part's results are neighbours.
            values = source.moved(parts[part])
            for i in loop(0, count_here):
                totals[i] = monoid.combine(totals[i], values.item(starts[first + i]))
        for i in loop(0, count_here):
            Elements.at(results, dtype).store(first + i, totals[i])

    return Kernel(body, [BYTES, BYTES, "Ints", "Ints", "Int", "Int"])


def _runs(partials: np.ndarray, plan: _Plan) -> tuple[Run, Run]:
    """The partial results' axes that are kept, and those that remain to be reduced."""
    steps = (step // partials.itemsize for step in partials.strides)
    axes = list(enumerate(zip(partials.shape, steps, strict=True)))
    kept = tuple(axis for i, axis in axes if i not in plan.remaining)
    return kept, tuple(axis for i, axis in axes if i in plan.remaining)


def total(
    terms: Terms,
    operands: Sequence[np.ndarray],
    dims: Shape,
    shape: Shape,
    dtype: np.dtype = FLOAT32,
    monoid: Monoid = SUM,
) -> np.ndarray:
    """A whole reduction, by default a sum. It uses no NumPy, and so can be replayed."""
    partials, plan = _partial_results(monoid, terms, 1, operands, dims)
    kept, parts = _runs(partials, plan)
    results = replay.empty(tuple(size for size, _ in kept), dtype)
    tasks, sizes = -(-results.size // _TASK_COLUMNS), (results.size, partials.size // results.size)
    kernel = _finishing_kernel(monoid, partials.dtype, dtype)
    kernel(tasks, results, partials, tables[kept], tables[parts], *sizes)
    return results.transpose(plan.back).reshape(shape)


def _itself_and_complement(x: Value) -> list[Value]:
    return [x, ~x]


def integer_bounds(x: np.ndarray) -> tuple[int, int]:
    """The least and the greatest element, from one pass."""
    high, complement = reduce(MAX, _itself_and_complement, 2, [x], tuple(range(x.ndim))).tolist()
    return ~complement, high


def _summing_work(call: Call) -> int:
    """NumPy sums floats slowly, since it must widen them first."""
    return call.operands[0].numel * (4 if call.operands[0].dtype.is_floating_point else 1)


@tuned_for_real(sum_p, _summing_work, replay=True)
def _sum(out: Spec, x: np.ndarray, *, dims: Shape, keepdim: bool) -> np.ndarray:
    return total(itself, [x], dims, out.shape, out.dtype._numpy)


def _quotient(m: Any, a: Value, b: Value) -> Value:
    return a / b


@tuned_for_real(mean_p, _summing_work, replay=True)
def _mean(out: Spec, x: np.ndarray, *, dims: Shape, keepdim: bool) -> np.ndarray:
    wide = computing_dtype(out.dtype)._numpy
    sums = total(itself, [x], dims, out.shape, wide)
    count = replay.constant(np.array(x.size // out.numel, wide))
    return evaluate(_quotient, [sums, count], out.shape, dtypes=(x.dtype,))[0]


@tuned_for_real(sum_of_squares_p, replay=True)
def _sum_of_squares(out: Spec, x: np.ndarray, *, dims: Shape, keepdim: bool) -> np.ndarray:
    return total(_square, [x], dims, out.shape, x.dtype)


@tuned_for_real(prod_p, replay=True)
def _prod(out: Spec, x: np.ndarray, *, dims: Shape, keepdim: bool) -> np.ndarray:
    return total(itself, [x], dims, out.shape, out.dtype._numpy, PRODUCT)


@tuned_for_real(extreme_p, replay=True)
def _extreme(out: Spec, x: np.ndarray, *, dims: Shape, keepdim: bool, largest: bool) -> np.ndarray:
    return total(itself, [x], dims, out.shape, x.dtype, MAX if largest else MIN)


@Kernel
def _add_partials(
    task: Task, sums: Doubles, partials: Doubles, parts: Ints,
    count: Int, channels: Int, output_stride: Int, channel_stride: Int,
) -> None:  # fmt: skip
    """A task takes one of the two outputs."""
    to = sums + task.index * channels
    for channel, lanes in vectors(0, channels):
        to.store(channel, SUM.start(), lanes)
    for part in loop(0, count):
        at = partials + parts[part] + task.index * output_stride
        for adjacent in either(channel_stride == 1):
            for channel, lanes in vectors(0, channels):
                if adjacent:
                    terms = at.load(channel, lanes)
                else:
                    terms = at.load_strided(channel * channel_stride, channel_stride, lanes)
                to.store(channel, to.load(channel, lanes) + terms, lanes)


def _channel_work(call: Call) -> float:
    return always(call) if call.operands[0].dtype is float32 else largest_tensor(call)


@tuned_for_real(channel_sums_p, _channel_work, replay=True)
def _channel_sums(out: Spec, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """This runs twice for each batch norm, so even the partial results are added natively."""
    partials, plan = _partial_results(SUM, _first_and_product, 2, [a, b], all_but_channels(a.ndim))
    kept, parts = _runs(partials, plan)
    strides = [*(kept[axis][1] for axis in plan.back), 1][:2]  # A lone channel has no axis.
    sums = replay.empty(out.shape, _FLOAT64)
    _add_partials(
        2, sums, partials, tables[parts], math.prod(n for n, _ in parts), out.shape[1], *strides
    )
    return sums
