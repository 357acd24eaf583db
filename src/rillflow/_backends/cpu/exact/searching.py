"""Searching rows, their running extremes, and the cumulative shares that `multinomial` searches."""

from __future__ import annotations

import functools

import numpy as np

from rillflow._backends.cpu.axes import empty_in_order
from rillflow._backends.cpu.elementwise import in_order
from rillflow._backends.cpu.exact.registry import exact
from rillflow._backends.cpu.runtime import replay
from rillflow._backends.cpu.runtime.kernel import Int, Ints, Kernel, Task, decline_if
from rillflow._backends.elements import BYTES, Elements, register_type
from rillflow._codegen.language import (
    F64,
    I64,
    Pointer,
    Variable,
    constant,
    larger,
    loop,
    smaller,
    where,
)
from rillflow._core.dispatch.call import Call
from rillflow._core.dtype import DType, bool_
from rillflow._core.spec import Spec
from rillflow._ops.index.searching import searchsorted_p
from rillflow._ops.random.multinomial import cumulative_shares_p
from rillflow._ops.reduce.cumulative import running_arg_extreme_p


def _dense(x: np.ndarray) -> np.ndarray:
    return in_order(x, tuple(range(x.ndim)))


@functools.cache
def _search_kernel(dtype: np.dtype) -> Kernel:
    """It bisects as the array kernel does. NumPy's own search agrees only on a sorted row."""

    def body(
        task: Task, result: Ints, sequence: Pointer, x: Pointer,
        rows: Int, length: Int, count: Int, bits: Int, right: Int, checked: Int,
    ) -> None:  # fmt: skip
        boundaries, values = Elements.at(sequence, dtype), Elements.at(x, dtype)
        for i in loop(0, checked):
            decline_if(~(boundaries.item(larger(i - 1, 0)) <= boundaries.item(i)))
        for i in loop(0, rows * count):
            row, value = boundaries.moved(i // count * length), values.item(i)
            passed = Variable(constant(0, I64))
            for turn in loop(0, bits):
                further = smaller(passed.value + (constant(1, I64) << bits - 1 - turn), length)
                probe = row.item(further - 1)
                stops = (probe > value) | ((probe == value) & (right == 0)) | (probe != probe)
                passed.value = where(stops, passed.value, further)
            result[i] = passed.value

    return Kernel(body, ["Ints", BYTES, BYTES, *["Int"] * 6])


def _search_work(call: Call) -> int:
    """Checking that a long row is sorted would cost more than NumPy's search."""
    sequence, values = call.operands
    fits = sequence.dtype is values.dtype and sequence.dtype is not bool_ and not values.is_number
    return 32 * max(values.numel, sequence.numel * (sequence.ndim == 1)) * fits


@exact(searchsorted_p, _search_work)
def _searchsorted(out: Spec, sequence: np.ndarray, x: np.ndarray, *, right: bool) -> np.ndarray:
    result, length = replay.empty(out.shape, out.dtype._numpy), sequence.shape[-1]
    rows = sequence.size // length
    sizes = rows, length, x.size // rows, length.bit_length()
    checked = length * (sequence.ndim == 1)
    _search_kernel(x.dtype)(1, result, _dense(sequence), _dense(x), *sizes, right, checked)
    return result


@functools.cache
def _leaders_kernel(dtype: np.dtype, largest: bool) -> Kernel:
    def body(task: Task, result: Ints, x: Pointer, size: Int, length: Int) -> None:
        values = Elements.at(x, dtype)
        for start in loop(0, size, length):
            leader = Variable(constant(0, I64))
            for i in loop(0, length):
                value, best = values.item(start + i), values.item(start + leader.value)
                leads = (value >= best if largest else value <= best) | (value != value)
                result[start + i] = leader.value = where(leads, i, leader.value)

    return Kernel(body, ["Ints", BYTES, "Int", "Int"])


@exact(running_arg_extreme_p, lambda call: call.out.numel * (call.operands[0].dtype is not bool_))
def _running_arg_extreme(out: Spec, x: np.ndarray, *, dim: int, largest: bool) -> np.ndarray:
    order = (*(d for d in range(x.ndim) if d != dim), dim)
    result = empty_in_order(x.shape, order, out.dtype._numpy)
    _leaders_kernel(x.dtype, largest)(1, result, in_order(x, order), x.size, x.shape[dim])
    return result


@functools.cache
def _shares_kernel(dtype: np.dtype, summed_in: np.dtype) -> Kernel:
    """It declines unless each row's weights are not negative, and have a positive, finite sum."""
    element = register_type(summed_in)

    def body(task: Task, result: Pointer, x: Pointer, size: Int, length: Int) -> None:
        for start in loop(0, size, length):
            total = Variable(constant(-0.0, element))
            for i in loop(start, start + length):
                decline_if(~((weight := Elements.at(x, dtype).item(i)) >= 0))
                total.value += weight.to(element)
                result[i] = total.value.to(F64)
            decline_if(~(total.value / total.value > 0))
            for i in loop(start, start + length):
                result[i] = (result[i].to(element) / total.value).to(F64)

    return Kernel(body, ["Doubles", BYTES, "Int", "Int"])


@exact(cumulative_shares_p)
def _cumulative_shares(out: Spec, x: np.ndarray, *, summed_in: DType) -> np.ndarray:
    result = replay.empty(out.shape, out.dtype._numpy)
    _shares_kernel(x.dtype, summed_in._numpy)(1, result, _dense(x), x.size, x.shape[-1])
    return result
