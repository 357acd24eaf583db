"""Sorting, selecting and searching, on integer keys that are in the order of their elements.

NumPy sorts plain integers with vector instructions, but not stably and not with their positions.
So a key's leading bits and its position are packed into one integer, and those are sorted.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from rillflow._backends.cpu.elementwise import evaluate, in_order
from rillflow._backends.cpu.reduction import integer_bounds
from rillflow._backends.cpu.registry import tuned_for_real
from rillflow._backends.cpu.runtime import allocator, replay
from rillflow._backends.cpu.runtime.kernel import Int, Ints, Kernel, Task
from rillflow._backends.elements import BYTES, Elements
from rillflow._backends.formula_math import any_lane
from rillflow._codegen.language import (
    I32,
    I64,
    Pointer,
    Value,
    Variable,
    constant,
    loop,
    repeat,
    smaller,
    target,
    vectors,
    when,
    where,
)
from rillflow._core.dispatch.call import Call
from rillflow._core.dtype import bool_
from rillflow._core.spec import Spec
from rillflow._ops.index.searching import searchsorted_p
from rillflow._ops.index.sorting import argsort_p, topk_indices_p
from rillflow._ops.index.unique import lexsort_p

_TASK_ELEMENTS = 16384
_SEARCHES_PER_TASK, _SEARCHES_AT_ONCE = 2048, 8
_SMALLEST_SHARE = 16  # A heap pays if it keeps at most one element in so many.
_INT64, _BOOL = np.dtype(np.int64), np.dtype(bool)


def sort_key(x: Value, descending: bool = False) -> Value:
    """NaN is the largest, and both zeros are one."""
    if x.type.is_float:
        bits = where(x == 0.0, 0.0, x).reinterpret(I32 if x.type.bits == 32 else I64)
        most = 2 ** (x.type.bits - 1) - 1
        x = where(x != x, most, where(bits < 0, bits ^ most, bits))
    return ~x.to(I64) if descending else x.to(I64)


def _keys(m: Any, x: Value, *, descending: bool) -> Value:
    return sort_key(x, descending)


def _packed(m: Any, key: Value, position: Value, least: Value, drop: Value, room: Value) -> Value:
    return (key - least) >> drop << room | position


def _unpacked(m: Any, packed: Value, mask: Value) -> Value:
    return packed & mask


def _tied(m: Any, a: Value, b: Value, room: Value) -> Value:
    return (a ^ b) >> room == 0


def _apply(formula: Any, like: np.ndarray, *others: Any, **options: Any) -> np.ndarray:
    operands = [like, *(np.asarray(x, _INT64) for x in others)]
    return evaluate(formula, operands, like.shape, (0, 1), **options)[0]


def _settle_ties(order: np.ndarray, keys: np.ndarray, tied: np.ndarray) -> None:
    """Sort by whole keys the neighbours whose leading bits were equal."""
    unsettled = np.zeros(order.shape, bool)
    unsettled[:, 1:] = tied
    unsettled[:, :-1] |= tied
    rows, columns = np.nonzero(unsettled)
    positions = order[rows, columns]
    order[rows, columns] = positions[np.lexsort((keys[rows, positions], rows))]


def _order_of_rows(x: np.ndarray, descending: bool) -> np.ndarray:
    keys, packed = (allocator.empty(x.shape, _INT64) for _ in range(2))
    _apply(_keys, x, attrs=(("descending", descending),), into=[keys])
    (least, most), room = integer_bounds(keys), (x.shape[1] - 1).bit_length()
    drop = max((most - least).bit_length() + room - 63, 0)
    _apply(_packed, keys, np.arange(x.shape[1]), least, drop, room, into=[packed])
    packed.sort()
    if not (drop and room):
        return _apply(_unpacked, packed, 2**room - 1, into=[packed])
    tied = _apply(_tied, packed[:, 1:], packed[:, :-1], room, dtypes=(_BOOL,))
    order = _apply(_unpacked, packed, 2**room - 1, into=[packed])
    if tied.any():
        _settle_ties(order, keys, tied)
    return order


def _as_rows(x: np.ndarray, dim: int) -> np.ndarray:
    return in_order(np.moveaxis(x, dim, -1), tuple(range(x.ndim))).reshape(-1, x.shape[dim])


def _from_rows(rows: np.ndarray, out: Spec, dim: int) -> np.ndarray:
    return np.moveaxis(rows.reshape(*out.shape[:dim], *out.shape[dim + 1 :], -1), -1, dim)


@tuned_for_real(argsort_p)
def _argsort(out: Spec, x: np.ndarray, *, dim: int, descending: bool) -> np.ndarray:
    return _from_rows(_order_of_rows(_as_rows(x, dim), descending), out, dim)


@tuned_for_real(lexsort_p, lambda call: call.out.numel * (call.operands[0].shape[1] == 1))
def _lexsort(out: Spec, rows: np.ndarray) -> np.ndarray:
    return _order_of_rows(rows.T, descending=False).reshape(out.shape)


def _replace_root(heap: Pointer, size: Value, entry: Value) -> None:
    """In a heap whose root is its greatest entry."""
    hole = Variable(constant(0, I64))
    with repeat() as descent:
        left = 2 * hole.value + 1
        descent.stop_if(left >= size)
        right = smaller(left + 1, size - 1)
        child = where(heap[right] > heap[left], right, left)
        descent.stop_if(heap[child] <= entry)
        heap[hole.value] = heap[child]
        hole.value = child
    heap[hole.value] = entry


@functools.cache
def _selection_kernel(dtype: np.dtype, largest: bool) -> Kernel:
    """A row's best so far are a heap of 32-bit keys over positions. Most vectors hold no rival."""

    def body(
        task: Task, result: Ints, x: Pointer, rows: Int, length: Int, k: Int, task_rows: Int
    ) -> None:
        first = task.index * task_rows
        for row in loop(first, smaller(first + task_rows, rows)):
            heap, values = result + row * k, Elements.at(x, dtype).moved(row * length)
            for i in loop(0, k):
                heap[i] = constant(2**63 - 1, I64)
            for start, count in vectors(0, length):
                with when(any_lane(sort_key(values.load(start, count), largest) << 32 < heap[0])):
                    for i in loop(start, start + (target().lanes if count is None else count)):
                        entry = sort_key(values.item(i), largest) << 32 | i
                        with when(entry < heap[0]):
                            _replace_root(heap, k, entry)
            for i in loop(0, k):
                heap[i] = heap[i] & 0xFFFFFFFF

    return Kernel(body, ["Ints", BYTES, *["Int"] * 4])


def _selection_work(call: Call) -> float:
    x, length = call.operands[0], call.operands[0].shape[call.attrs["dim"]]
    return x.numel * (x.dtype.itemsize <= 4 and _SMALLEST_SHARE * call.attrs["k"] <= length < 2**32)


@tuned_for_real(topk_indices_p, _selection_work)
def _topk_indices(out: Spec, x: np.ndarray, *, dim: int, k: int, largest: bool) -> np.ndarray:
    rows = _as_rows(x, dim)
    result, task_rows = allocator.empty((len(rows), k), _INT64), -(-_TASK_ELEMENTS // x.shape[dim])
    kernel = _selection_kernel(x.dtype, largest)
    kernel(-(-len(rows) // task_rows), result, rows, *rows.shape, k, task_rows)
    result.sort()
    return _from_rows(result, out, dim)


@functools.cache
def _search_kernel(dtype: np.dtype, right: bool) -> Kernel:
    """Bisection without branches, for several values at once, whose loads overlap."""

    def body(
        task: Task, result: Ints, sequence: Pointer, x: Pointer, count: Int, length: Int
    ) -> None:
        boundaries, values = Elements.at(sequence, dtype), Elements.at(x, dtype)

        def passes(value: Value, position: Value) -> Value:
            boundary = boundaries.item(position)
            is_number = boundary == boundary  # NaN sorts last.
            if right:
                return (value != value) | (~(value < boundary) & is_number)
            return ~(value <= boundary) & is_number

        first = task.index * _SEARCHES_PER_TASK
        last = smaller(first + _SEARCHES_PER_TASK, count)
        for start in loop(first, last, _SEARCHES_AT_ONCE):
            places = [smaller(start + i, last - 1) for i in range(_SEARCHES_AT_ONCE)]
            searches = [(values.item(i), Variable(constant(0, I64))) for i in places]
            left = Variable(length)
            with repeat() as bisection:
                bisection.stop_if(left.value <= 1)
                half = left.value >> 1
                for value, low in searches:
                    low.value += half & -passes(value, low.value + half - 1).to(I64)
                left.value -= half
            for i, (value, low) in zip(places, searches, strict=True):
                result[i] = low.value + passes(value, low.value).to(I64)

    return Kernel(body, ["Ints", BYTES, BYTES, "Int", "Int"])


def _search_work(call: Call) -> float:
    sequence, values = call.operands
    fits = sequence.ndim == 1 and sequence.dtype is values.dtype and not values.is_number
    return call.out.numel * (fits and sequence.dtype is not bool_)


@tuned_for_real(searchsorted_p, _search_work, replay=True)
def _searchsorted(out: Spec, sequence: np.ndarray, x: np.ndarray, *, right: bool) -> np.ndarray:
    result = replay.empty(out.shape, _INT64)
    operands = in_order(sequence, (0,)), in_order(x, tuple(range(x.ndim)))
    tasks = -(-x.size // _SEARCHES_PER_TASK)
    _search_kernel(x.dtype, right)(tasks, result, *operands, x.size, len(sequence))
    return result
