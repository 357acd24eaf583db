"""Sorting short rows, and selecting a few elements of longer ones, by insertion."""

from __future__ import annotations

import functools

import numpy as np

from rillflow._backends.cpu.axes import empty_in_order
from rillflow._backends.cpu.elementwise import copy, in_order
from rillflow._backends.cpu.exact.registry import exact
from rillflow._backends.cpu.movement import empty_for
from rillflow._backends.cpu.runtime.kernel import Int, Ints, Kernel, Task
from rillflow._backends.cpu.sorting import sort_key
from rillflow._backends.elements import BYTES, Elements
from rillflow._codegen.language import (
    I64,
    Pointer,
    Value,
    Variable,
    loop,
    repeat,
    smaller,
    when,
    where,
)
from rillflow._core.dispatch.call import Call
from rillflow._core.spec import Shape, Spec
from rillflow._ops.index.sorting import argsort_p, kthvalue_index_p, topk_indices_p
from rillflow._ops.reduce.extremes import arg_extreme_p

_MOST_KEPT = 64
_INT64 = np.dtype(np.int64)


def _insert(keys: Pointer, items: Pointer, last: Value, key: Value, item: Value) -> None:
    """Into a sorted list, after any equal keys. What is at `last` is dropped."""
    hole = Variable(last)
    with repeat() as shifting:
        shifting.stop_if(hole.value == 0)
        shifting.stop_if(keys[hole.value - 1] <= key)
        keys[hole.value], items[hole.value] = keys[hole.value - 1], items[hole.value - 1]
        hole.value -= 1
    keys[hole.value], items[hole.value] = key, item


@functools.cache
def _kernel(dtype: np.dtype) -> Kernel:
    def body(
        task: Task, result: Ints, x: Pointer, rows: Int, length: Int, k: Int,
        descending: Int, nan_first: Int, by_position: Int,
    ) -> None:  # fmt: skip
        keys = task.scratch.cast(I64)
        for row in loop(0, rows):
            best, values = result + row * k, Elements.at(x, dtype).moved(row * length)
            for i in loop(0, length):
                value = values.item(i)
                key = sort_key(value) ^ -descending
                key = where((nan_first != 0) & (value != value), -(2**63), key)
                with when((i < k) | (key < keys[k - 1])):
                    _insert(keys, best, smaller(i, k - 1), key, i)
            for i in loop(0, k * by_position):
                _insert(keys, best, i, best[i], best[i])

    return Kernel(body, ["Ints", BYTES, *["Int"] * 6])


def _first(
    x: np.ndarray, dim: int, k: int, descending: bool, nan_first: bool, by_position: bool
) -> np.ndarray:
    """The positions of the first `k` elements, if they were sorted."""
    order, length = (*(d for d in range(x.ndim) if d != dim), dim), x.shape[dim]
    result = empty_in_order((*x.shape[:dim], k, *x.shape[dim + 1 :]), order, _INT64)
    options = descending, nan_first, by_position
    _kernel(x.dtype)(1, result, in_order(x, order), x.size // length, length, k, *options)
    return result


def _work(call: Call) -> int:
    kept = call.out.shape[call.attrs["dim"]] if call.out.ndim else 0
    return call.operands[0].numel * kept * (kept <= _MOST_KEPT)


@exact(argsort_p, _work)
def _argsort(out: Spec, x: np.ndarray, *, dim: int, descending: bool) -> np.ndarray:
    return _first(x, dim, x.shape[dim], descending, nan_first=False, by_position=False)


@exact(topk_indices_p, _work)
def _topk_indices(out: Spec, x: np.ndarray, *, dim: int, k: int, largest: bool) -> np.ndarray:
    return _first(x, dim, k, largest, nan_first=False, by_position=True)


@exact(
    kthvalue_index_p, lambda call: _work(call) * call.attrs["k"] * (call.attrs["k"] <= _MOST_KEPT)
)
def _kthvalue_index(out: Spec, x: np.ndarray, *, dim: int, k: int) -> np.ndarray:
    positions = _first(x, dim, k, descending=False, nan_first=False, by_position=False)
    copy(result := empty_for(out), positions[(*[slice(None)] * dim, slice(-1, None))])
    return result


def _leader_work(call: Call) -> int:
    """NumPy is quicker from a few thousand elements on."""
    x = call.operands[0]
    return 32 * x.numel * bool(x.ndim)


@exact(arg_extreme_p, _leader_work)
def _arg_extreme(
    out: Spec, x: np.ndarray, *, dims: Shape, keepdim: bool, largest: bool
) -> np.ndarray:
    return _first(x, dims[0], 1, largest, nan_first=True, by_position=False).reshape(out.shape)
