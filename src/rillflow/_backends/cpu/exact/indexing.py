"""Reading, writing and adding at positions. A position out of range declines the call."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from rillflow._backends.cpu.axes import empty_in_order
from rillflow._backends.cpu.elementwise import copy, in_order
from rillflow._backends.cpu.exact.registry import Unsuited, exact
from rillflow._backends.cpu.indexing import Action, Locator, Places, along, launch, subscripted
from rillflow._backends.cpu.runtime import replay
from rillflow._backends.cpu.runtime.kernel import (
    Bools,
    Int,
    Kernel,
    Task,
    decline_if,
    is_same,
)
from rillflow._backends.elements import BYTES, Elements
from rillflow._codegen.language import I64, Pointer, Variable, constant, loop, when
from rillflow._core.dispatch.call import Call
from rillflow._core.spec import Spec, stride_order
from rillflow._ops.index.indexing import gather_p, index_p, index_put_p, nonzero_p, scatter_p
from rillflow._ops.nn.embedding import embedding_p


def _read(
    locate: Locator,
    out: Spec,
    table: np.ndarray,
    *indices: np.ndarray,
    dim: int = 0,
    wrap: bool = False,
    **attrs: Any,
) -> np.ndarray:
    places = locate(table, indices, dim)
    picked = replay.empty(places.shape, table.dtype)
    launch(Action.READ, places, (table, picked, *indices), wrap)
    return picked


@Kernel
def _require_aliasing(task: Task, a: Bools, b: Bools, is_alias: Int) -> None:
    decline_if(is_same(a, b).to(I64) != is_alias)


def _has_one_order(places: Places, indices: tuple[np.ndarray, ...]) -> bool:
    """Whether NumPy too visits the writes to one place in the order of their indices."""
    chosen = [n for n, stride in zip(places.shape, places.table_strides, strict=True) if not stride]
    if sum(n > 1 for n in chosen) <= 1:
        return True
    return all(x.flags.c_contiguous and x.shape == indices[0].shape for x in indices)


def _write(
    locate: Locator,
    out: Spec,
    x: np.ndarray,
    values: np.ndarray,
    *indices: np.ndarray,
    dim: int,
    accumulate: bool,
    wrap: bool = False,
    into: np.ndarray | None = None,
) -> np.ndarray:
    if into is None:
        copy(table := empty_in_order(x.shape, stride_order(x.strides), x.dtype), x)
    elif (table := into).strides != x.strides:
        raise Unsuited
    else:  # An operand is either the target itself or apart from it.
        for position, operand in enumerate((x, values, *indices)):
            _require_aliasing(1, table, operand, position == 0)
        _read(locate, out, table, *indices, dim=dim, wrap=wrap)  # Checks before the first write.
    if not _has_one_order(places := locate(table, indices, dim), indices):
        raise Unsuited
    launch(Action.ADD if accumulate else Action.WRITE, places, (table, values, *indices), wrap)
    return table


def _scatter(
    out: Spec, x: np.ndarray, index: np.ndarray, source: np.ndarray, **attrs: Any
) -> np.ndarray:
    return _write(along, out, x, source, index, **attrs)


def _reading_work(call: Call) -> int:
    return call.out.numel * all(not x.is_number for x in call.operands)


def _writing_work(call: Call) -> int:
    """NumPy keeps sums of narrow dtypes wide until the end."""
    is_narrow_sum = call.attrs["accumulate"] and call.out.dtype.itemsize < 4
    if is_narrow_sum or any(x.is_number for x in call.operands):
        return 0
    return max(x.numel for x in call.operands)


exact(embedding_p, _reading_work, moves_bits=True)(functools.partial(_read, subscripted))
exact(index_p, _reading_work, moves_bits=True)(functools.partial(_read, subscripted))
exact(gather_p, _reading_work, moves_bits=True)(functools.partial(_read, along))
exact(index_put_p, _writing_work, moves_bits=True)(functools.partial(_write, subscripted))
exact(scatter_p, _writing_work, moves_bits=True)(_scatter)


@functools.cache
def _nonzero_kernel(dtype: np.dtype) -> Kernel:
    def body(
        task: Task, result: Pointer, x: Pointer, shape: Pointer, rank: Int, size: Int, count: Int
    ) -> None:
        """`result` has a row for each dimension."""
        found = Variable(constant(0, I64))
        for i in loop(0, size):
            with when(Elements.at(x, dtype).item(i) != 0):
                decline_if(found.value >= count)
                rest = Variable(i)
                for back in loop(0, rank):
                    dim = rank - 1 - back
                    result[dim * count + found.value] = rest.value % shape[dim]
                    rest.value //= shape[dim]
                found.value += 1
        decline_if(found.value != count)

    return Kernel(body, ["Ints", BYTES, "Ints", "Int", "Int", "Int"])


@exact(nonzero_p, lambda call: 16 * call.operands[0].numel)
def _nonzero(out: Spec, x: np.ndarray, *, count: int) -> np.ndarray:
    result = replay.empty((x.ndim, count), out.dtype._numpy)
    shape, elements = replay.constant(np.array(x.shape, np.int64)), in_order(x, (*range(x.ndim),))
    _nonzero_kernel(x.dtype)(1, result, elements, shape, x.ndim, x.size, count)
    return result.T
