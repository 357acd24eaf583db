"""Reading, writing and adding at positions that tensors give.

Each is one loop nest over the *picked* elements, whose place in the *table* is the sum of a
strided part and each index times its dimension's stride. Tasks share out one axis. For writes it
is one that no index chooses, so a place gets its values in order and from a single task.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np

from rillflow._backends.array.indexing import check_positions
from rillflow._backends.cpu.adding_rows import bind_adding_rows
from rillflow._backends.cpu.axes import empty_in_order
from rillflow._backends.cpu.elementwise import copy
from rillflow._backends.cpu.reduction import integer_bounds
from rillflow._backends.cpu.registry import LARGE, suits
from rillflow._backends.cpu.runtime import replay
from rillflow._backends.cpu.runtime.kernel import Kernel, Task, decline_if, is_same
from rillflow._backends.elements import BYTES, Elements, as_bits, is_supported
from rillflow._backends.loop_order import Axis, merged, physical_order
from rillflow._codegen.language import (
    BOOL,
    I64,
    Pointer,
    Value,
    constant,
    either,
    emit,
    loop,
    smaller,
    vectors,
    where,
)
from rillflow._core.dispatch.call import Call
from rillflow._core.spec import Shape, broadcast_strides, stride_order
from rillflow._ops.index.indexing import gather_p, index_p, index_put_p, scatter_p
from rillflow._ops.nn.embedding import embedding_p

_TASK_ELEMENTS = 16384
_FEWEST_COLUMNS = 64  # Narrower stripes of different tasks would share cache lines.
_FEWEST_SHARES = 8


class Action(Enum):
    """What happens to the table."""

    READ = auto()
    WRITE = auto()
    ADD = auto()


def _nest(
    arrays: list[Elements], axes: Sequence[Sequence[Value]], ranges: Sequence[tuple[Any, Value]]
) -> Iterator[list[Elements]]:
    """Loops over some axes, which move each array by its stride."""
    if not ranges:
        yield arrays
        return
    for i in loop(*ranges[0]):
        moved = [x.moved(i * stride) for x, stride in zip(arrays, axes[0][1:], strict=True)]
        yield from _nest(moved, axes[1:], ranges[1:])


def _move(action: Action, table: Pointer, picked: Pointer, run: tuple[Any, Value] | None) -> None:
    """One element, or a run of adjacent ones."""
    source, destination = (table, picked) if action is Action.READ else (picked, table)
    if run is None:
        destination[0] = source[0] + destination[0] if action is Action.ADD else source[0]
        return
    for i, count in vectors(*run):
        value = source.load(i, count)
        if action is Action.ADD:
            value += destination.load(i, count)
        destination.store(i, value, count)


@functools.cache
def _kernel(
    action: Action, dtypes: tuple[np.dtype, ...], rank: int, split: int, has_runs: bool, wrap: bool
) -> Kernel:
    """The arrays are the table, the picked elements and the indices.

    `geometry` has the axes, and then the size and the stride of each indexed dimension. With
    `has_runs`, the last axis is adjacent on both sides, and the indices stay the same along it.
    A position out of range is skipped, and noted in `strays`. If that is `geometry` itself, the
    kernel declines instead.
    """

    def body(task: Task, geometry: Pointer, span: Value, strays: Pointer, *rest: Pointer) -> None:
        words = (geometry[i] for i in itertools.count())
        axes = [[next(words) for _ in range(len(dtypes) + 1)] for _ in range(rank)]
        indexed = [(next(words), next(words)) for _ in dtypes[2:]]
        ranges: list[tuple[Any, Value]] = [(0, axis[0]) for axis in axes]
        ranges[split] = task.index * span, smaller((task.index + 1) * span, axes[split][0])
        run = ranges.pop() if has_runs else None
        for table, picked, *indices in _nest(list(map(Elements.at, rest, dtypes)), axes, ranges):
            inside = constant(True, BOOL)
            for index, (size, stride) in zip(indices, indexed, strict=True):
                position = index.item(0).to(I64)
                position = where(position < 0, position + size, position) if wrap else position
                inside &= emit(BOOL, f"icmp ult {position}, {size.name}")
                table = table.moved(position * stride)
            for valid in either(inside):
                if valid:
                    _move(action, table.memory, picked.memory, run)
                else:
                    decline_if(is_same(strays, geometry))
                    strays[0] = constant(1, I64)

    return Kernel(body, ["Ints", "Int", "Ints", *[BYTES] * len(dtypes)])


class Places(NamedTuple):
    """Where the picked elements are in a table. Strides count elements."""

    shape: Shape
    table_strides: Shape  # For each picked dimension; 0 for those that the indices choose.
    index_strides: tuple[Shape, ...]
    indexed: tuple[tuple[int, int], ...]  # For each index, its dimension's size and stride.


def _strides(array: np.ndarray, shape: Shape | None = None, trailing: int = 0) -> Shape:
    """An array's strides, as it broadcasts to `shape` with some dimensions after its own."""
    strides = tuple(n // array.itemsize for n in array.strides)
    if shape is None:
        return strides
    return broadcast_strides(array.shape + (1,) * trailing, strides + (0,) * trailing, shape)


def subscripted(table: np.ndarray, indices: Sequence[np.ndarray], dim: int) -> Places:
    """The places of `index`."""
    shared, end = np.broadcast_shapes(*(index.shape for index in indices)), dim + len(indices)
    shape, strides = (*table.shape[:dim], *shared, *table.shape[end:]), _strides(table)
    return Places(
        shape,
        (*strides[:dim], *[0] * len(shared), *strides[end:]),
        tuple(_strides(index, shape, table.ndim - end) for index in indices),
        tuple(zip(table.shape[dim:end], strides[dim:end], strict=True)),
    )


def along(table: np.ndarray, indices: Sequence[np.ndarray], dim: int) -> Places:
    """The places of `gather`."""
    (index,), strides = indices, _strides(table)
    free = *strides[:dim], 0, *strides[dim + 1 :]
    return Places(index.shape, free, (_strides(index),), ((table.shape[dim], strides[dim]),))


def _shares(axes: Sequence[Axis], action: Action) -> tuple[int, int]:
    """The axis that tasks share out, and how much of it each takes."""
    allowed = [i for i, axis in enumerate(axes) if axis[1] or action is Action.READ]
    if not allowed:
        return 0, axes[0][0]
    split = max(allowed, key=lambda i: min(axes[i][0], _FEWEST_SHARES))
    size, fewest = axes[split][0], _FEWEST_COLUMNS if split == len(axes) - 1 else 1
    return split, max(_TASK_ELEMENTS * size // math.prod(axis[0] for axis in axes), fewest)


@functools.lru_cache(maxsize=1024)
def _plan(
    action: Action, dtypes: tuple[np.dtype, ...], places: Places, picked: Shape, wrap: bool
) -> tuple[Kernel, int, np.ndarray, int]:
    shape, free = places.shape, places.table_strides
    order = physical_order(shape, [picked], tuple(range(len(shape))))
    chosen = iter(dim for dim in range(len(shape)) if not free[dim])  # These keep their order.
    order = tuple(dim if free[dim] else next(chosen) for dim in order)
    strides = free, picked, *places.index_strides
    axes = merged((shape[dim], *(s[dim] for s in strides)) for dim in order)
    axes = axes or [(1, *[0] * len(strides))]
    split, span = _shares(axes, action)
    has_runs = axes[-1][1:3] == (1, 1) and not any(axes[-1][3:])
    geometry = np.array([n for row in (*axes, *places.indexed) for n in row], np.int64)
    kernel = _kernel(action, dtypes, len(axes), split, has_runs, wrap)
    return kernel, -(-axes[split][0] // span), replay.constant(geometry), span


def launch(
    action: Action,
    places: Places,
    arrays: Sequence[np.ndarray],
    wrap: bool,
    strays: np.ndarray | None = None,
) -> None:
    """Only an exact kernel may leave out `strays`."""
    table, picked, *indices = arrays
    if action is not Action.ADD:
        table, picked = as_bits(table), as_bits(picked)
    dtypes = tuple(x.dtype for x in (table, picked, *indices))
    strides = _strides(picked, places.shape)
    kernel, tasks, geometry, span = _plan(action, dtypes, places, strides, wrap)
    kernel(tasks, geometry, span, geometry if strays is None else strays, table, picked, *indices)


def _launch(
    action: Action, places: Places, arrays: Sequence[np.ndarray], dim: int, wrap: bool
) -> None:
    launch(action, places, arrays, wrap, strays := np.zeros(1, np.int64))
    if strays[0]:
        _check(arrays[0], arrays[2:], dim, wrap)


def _check(table: np.ndarray, indices: Sequence[np.ndarray], dim: int, wrap: bool) -> None:
    for axis, index in enumerate(indices, dim):
        distinct = index[(..., *(slice(None if step else 1) for step in index.strides))]
        extremes = np.array(integer_bounds(distinct)) if distinct.size >= LARGE else distinct
        check_positions(extremes, axis, table.shape[axis], wrap)


Locator = Callable[[np.ndarray, Sequence[np.ndarray], int], Places]


def _read(
    locate: Locator,
    table: np.ndarray,
    *indices: np.ndarray,
    dim: int = 0,
    wrap: bool = False,
    **attrs: Any,
) -> np.ndarray:
    places = locate(table, indices, dim)
    picked = empty_in_order(places.shape, range(len(places.shape)), table.dtype)
    _launch(Action.READ, places, (table, picked, *indices), dim, wrap)
    return picked


def _write(
    locate: Locator,
    x: np.ndarray,
    values: np.ndarray,
    *indices: np.ndarray,
    dim: int,
    accumulate: bool,
    wrap: bool = False,
    into: Sequence[np.ndarray] = (),
) -> np.ndarray:
    if into:  # A refused call must leave its target as it was.
        _check(x, indices, dim, wrap)
    table = into[0] if into else empty_in_order(x.shape, stride_order(x.strides), x.dtype)
    values, *apart = (a.copy() if np.may_share_memory(a, table) else a for a in (values, *indices))
    if not np.may_share_memory(table, x):
        copy(table, x)
    action = Action.ADD if accumulate else Action.WRITE
    _launch(action, locate(table, apart, dim), (table, values, *apart), dim, wrap)
    return table


def _index_put(x: np.ndarray, values: np.ndarray, *indices: np.ndarray, **attrs: Any) -> np.ndarray:
    return _write(subscripted, x, values, *indices, **attrs)


def _scatter(x: np.ndarray, index: np.ndarray, source: np.ndarray, **attrs: Any) -> np.ndarray:
    return _write(along, x, source, index, **attrs)


def _bind(kernel: Callable[..., np.ndarray], call: Call) -> Callable[..., np.ndarray] | None:
    """Sums of narrow dtypes stay with NumPy, which keeps them wide until the end."""
    dtype, operands = call.out.dtype, call.operands
    work = max(x.numel for x in operands[1:]) if call.primitive.writes_in_place else call.out.numel
    if not suits(call, work) or any(x.is_number for x in operands):
        return None
    if not is_supported(dtype._numpy) or (call.attrs.get("accumulate") and dtype.itemsize < 4):
        return None
    return functools.partial(kernel, **call.attrs)


for _primitive, _function in (
    (embedding_p, functools.partial(_read, subscripted)),
    (index_p, functools.partial(_read, subscripted)),
    (gather_p, functools.partial(_read, along)),
    (index_put_p, _index_put),
    (scatter_p, _scatter),
):
    _primitive.register("cpu", functools.partial(_bind, _function))
index_put_p.register("cpu.special", bind_adding_rows)
