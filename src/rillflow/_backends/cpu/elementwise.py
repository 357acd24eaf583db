"""Pointwise kernels, generated from formulas.

Dimensions are put in the order of memory and merged. The innermost gives a row's columns, which
are vectorised; the others count rows. A task takes about `_TASK_ELEMENTS`, as whole rows or as a
piece of one. A kernel is specialised only to how each operand steps along a row.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np

from rillflow._backends.array.elementwise import as_ufunc
from rillflow._backends.array.registry import as_element
from rillflow._backends.cpu.axes import empty_in_order
from rillflow._backends.cpu.registry import FLOAT32, FUSED_WEIGHT, always, outweighs_numpy, suits
from rillflow._backends.cpu.runtime import kernel as jit
from rillflow._backends.cpu.runtime import replay
from rillflow._backends.cpu.transposition import copy_if_transposed, is_transposed
from rillflow._backends.elements import (
    BYTES,
    Elements,
    as_bits,
    converted,
    is_supported,
    register_type,
)
from rillflow._backends.formula_math import MATH
from rillflow._backends.formulas import Attrs, Formula, instruction_count, operand_dtype
from rillflow._backends.loop_order import Axis, merged, physical_order
from rillflow._codegen import vector_math
from rillflow._codegen.language import (
    Pointer,
    Type,
    Value,
    loop,
    shuffle,
    smaller,
    target,
    vectors,
)
from rillflow._core.dispatch.call import Call, Kernel
from rillflow._core.dispatch.primitive import PRIMITIVES, Primitive
from rillflow._core.dtype import DType, Kind, bool_, computing_dtype, float32
from rillflow._core.spec import Shape, broadcast_strides, dense_strides, stride_order
from rillflow._ops.pointwise.definition import MASK

_TASK_ELEMENTS = 16384
_CACHED_ELEMENTS = 65536  # Up to here, reading across an array's rows stays in cache.
_NARROW = 4  # Rows this short would leave most lanes idle.
_LONG_ROW, _LONG_FORMULA = 32768, 32  # From these on, latencies limit a kernel.


class Step(Enum):
    """How an array's elements follow each other along a row."""

    ADJACENT = auto()
    REPEATED = auto()
    REVERSED = auto()
    STRIDED = auto()


_STEPS = {1: Step.ADJACENT, 0: Step.REPEATED, -1: Step.REVERSED}


def _read(row: Elements, step: Step, stride: Value, column: Value, count: Value | None) -> Value:
    lanes = target().lanes
    if step is Step.ADJACENT:
        return row.load(column, count)
    if step is Step.REPEATED:
        return row.item(0).splat(lanes)
    if step is Step.REVERSED and count is None:
        backwards = row.load(1 - lanes - column)
        return shuffle(backwards, backwards, range(lanes)[::-1])
    return row.load_strided(column * stride, stride, count)


def _write(
    row: Elements, step: Step, stride: Value, column: Value, count: Value | None, value: Value
) -> None:
    if step is Step.ADJACENT:
        row.store(column, value, count)
        return
    value = row.encoded(value)
    for lane in reversed(range(target().lanes)):  # Lanes past the count are overwritten at once.
        position = column + (lane if count is None else smaller(count - 1, lane))
        row.memory[position * stride] = value.lane(lane)


@functools.cache
def _kernel(
    formula: Formula,
    attrs: Attrs,
    dtypes: tuple[np.dtype | None, ...],
    inputs: int,
    steps: tuple[Step, ...],
    rank: int,
    interleaved: bool,
    numbers: str,
) -> jit.Kernel:
    """`axes` has a row for each of `rank` outer axes, then one for the columns.

    A row is a size, and each array's stride. A number has None for its dtype, and is an argument
    of the kind `numbers`.
    """

    def body(
        task: jit.Task,
        axes: Pointer,
        rows: Value,
        task_rows: Value,
        task_columns: Value,
        *arguments: Any,
    ) -> None:
        arrays = {
            i: Elements.at(arguments[i], dtype)
            for i, dtype in enumerate(dtypes)
            if dtype is not None
        }
        *outer, (columns, *strides) = (
            [axes[a * (len(arrays) + 1) + i] for i in range(len(arrays) + 1)]
            for a in range(rank + 1)
        )
        pieces = (columns + task_columns - 1) // task_columns
        first_row = task.index // pieces * task_rows
        first_column = task.index % pieces * task_columns
        last_column = smaller(first_column + task_columns, columns)
        for row in loop(first_row, smaller(first_row + task_rows, rows)):
            starts = list(arrays.values())
            for depth, (size, *jumps) in reversed(list(enumerate(outer))):
                position, row = (row % size, row // size) if depth else (row, row)
                starts = [
                    start.moved(position * jump) for start, jump in zip(starts, jumps, strict=True)
                ]
            places = dict(zip(arrays, zip(starts, steps, strides, strict=True), strict=True))
            for column, count in vectors(first_column, last_column):
                values = [
                    _read(*places[i], column, count)
                    if i in places
                    else arguments[i].splat(target().lanes)
                    for i in range(inputs)
                ]
                results = formula(vector_math, *values, **dict(attrs))
                results = results if isinstance(results, tuple) else [results]
                for i, result in enumerate(results, inputs):
                    _write(*places[i], column, count, result)

    kinds = [numbers if dtype is None else BYTES for dtype in dtypes]
    return jit.Kernel(body, ["Ints", "Int", "Int", "Int", *kinds], interleaved=interleaved)


class _Plan(NamedTuple):
    kernel: jit.Kernel
    tasks: int
    geometry: tuple[Any, ...]
    result_strides: Sequence[Shape | None]
    order: Shape
    crossing: Shape  # Large operands that lie across the results, and are best turned first.


Layout = tuple[np.dtype, Shape, Shape] | None


def _widest_last(axes: list[Axis]) -> list[Axis]:
    """Narrow rows give way to the axis above them, in pieces that one task can cover."""
    if len(axes) < 2 or axes[-1][0] > _NARROW:
        return axes
    *outer, (size, *strides), narrow = axes
    fits = size * narrow[0] <= _TASK_ELEMENTS
    piece = size if fits else math.gcd(size, _TASK_ELEMENTS // _NARROW)
    if piece // _NARROW <= _NARROW:
        return axes
    pieces = [] if fits else [(size // piece, *(piece * stride for stride in strides))]
    return [*outer, *pieces, narrow, (piece, *strides)]


@functools.lru_cache(maxsize=512)
def _plan(
    formula: Formula,
    attrs: Attrs,
    shape: Shape,
    order: Shape,
    operands: tuple[Layout, ...],
    results: tuple[Any, ...],
    numbers: str,
) -> _Plan:
    """`results` are the layouts of given targets, or else only dtypes; `order` is the fallback."""

    def strides_of(layout: Any) -> Shape:
        dtype, own_shape, strides = layout
        return broadcast_strides(own_shape, tuple(n // dtype.itemsize for n in strides), shape)

    strides = [strides_of(layout) for layout in operands if layout]
    if isinstance(results[0], tuple):
        outputs, dtypes = list(map(strides_of, results)), [layout[0] for layout in results]
        order = stride_order(outputs[0])
    else:
        order = physical_order(shape, strides, order)
        outputs, dtypes = [dense_strides(shape, order)] * len(results), list(results)
    strides += outputs
    axes = merged((shape[dim], *(s[dim] for s in strides)) for dim in order)
    axes = _widest_last(axes) or [(1,) * (len(strides) + 1)]
    columns, rows = axes[-1][0], math.prod(axis[0] for axis in axes[:-1])
    steps = tuple(_STEPS.get(stride, Step.STRIDED) for stride in axes[-1][1:])
    all_dtypes = (*(layout[0] if layout else None for layout in operands), *dtypes)
    crossing = tuple(
        i
        for i, layout in enumerate(operands)
        if layout and layout[1] == shape and rows * columns > _CACHED_ELEMENTS
        if is_transposed(shape, dense_strides(shape, order), strides_of(layout))
    )
    task_rows = max(1, _TASK_ELEMENTS // columns)
    interleaved = (
        columns >= _LONG_ROW
        and set(steps) == {Step.ADJACENT}
        and set(all_dtypes) <= {FLOAT32, None}
        and (instruction_count(formula, attrs, ("",) * len(operands)) or 0) >= _LONG_FORMULA
    )
    return _Plan(
        _kernel(
            formula, attrs, all_dtypes, len(operands), steps, len(axes) - 1, interleaved, numbers
        ),
        -(-rows // task_rows) * -(-columns // _TASK_ELEMENTS),
        (replay.constant(np.array(axes, np.int64)), rows, task_rows, _TASK_ELEMENTS),
        [tuple(n * dtype.itemsize for n in s) for s, dtype in zip(outputs, dtypes, strict=True)],
        order,
        crossing,
    )


def _row_plan(
    formula: Formula,
    attrs: Attrs,
    shape: Shape,
    operands: Sequence[Any],
    results: Sequence[Any],
    numbers: str,
) -> _Plan | None:
    """For one task whose arrays are each contiguous or a single element. `_plan` costs far more.

    `results` are the given targets, or else only dtypes.
    """
    if (size := math.prod(shape)) > _TASK_ELEMENTS:
        return None
    dtypes, strides = list[Any](), list[int]()
    for x in (*operands, *results):
        if isinstance(x, np.ndarray):
            if not (x.size in (1, size) and x.flags.c_contiguous):
                return None
            dtypes.append(x.dtype)
            strides.append(int(x.size == size))
        elif isinstance(x, np.dtype):
            dtypes.append(x)
            strides.append(1)
        else:
            dtypes.append(None)
    steps = tuple([_STEPS[stride] for stride in strides])
    kernel = _kernel(formula, attrs, tuple(dtypes), len(operands), steps, 0, False, numbers)
    geometry = replay.constant(np.array([size, *strides], np.int64)), 1, 1, _TASK_ELEMENTS
    return _Plan(kernel, 1, geometry, [None] * len(results), (), ())


def _layouts(arrays: Sequence[Any]) -> tuple[Layout, ...]:
    return tuple(
        [(x.dtype, x.shape, x.strides) if isinstance(x, np.ndarray) else None for x in arrays]
    )


def evaluate(
    formula: Formula,
    operands: Sequence[Any],
    shape: Shape,
    order: Shape = (),
    *,
    dtypes: tuple[np.dtype, ...] = (FLOAT32,),
    attrs: Attrs = (),
    into: Sequence[np.ndarray] | None = None,
    numbers: str = "Float",
) -> Sequence[np.ndarray]:
    """Apply a formula to arrays and numbers that broadcast to `shape`, which must not be empty.

    New results lie like the operands, or in `order` if all of those are broadcast. `numbers` is
    the kind of kernel argument that numbers are passed as.
    """
    is_row_major = into is not None or list(order) == sorted(order)
    plan = is_row_major and _row_plan(formula, attrs, shape, operands, into or dtypes, numbers)
    if not plan:
        results = dtypes if into is None else _layouts(into)
        plan = _plan(formula, attrs, shape, order, _layouts(operands), results, numbers)
    if plan.crossing:
        turned = [
            in_order(x, plan.order) if i in plan.crossing else x for i, x in enumerate(operands)
        ]
        options: dict[str, Any] = {"dtypes": dtypes, "attrs": attrs, "numbers": numbers}
        return evaluate(formula, turned, shape, order, into=into, **options)
    if into is None:
        into = [
            replay.empty(shape, *layout) for layout in zip(dtypes, plan.result_strides, strict=True)
        ]
    plan.kernel(plan.tasks, *plan.geometry, *operands, *into)
    return into


def identity(m: Any, x: Any) -> Any:
    return x


def copy(destination: np.ndarray, source: Any) -> None:
    """Broadcast an array into another, and convert it. A number is taken as a float32."""
    if isinstance(source, np.ndarray) and source.dtype == destination.dtype:
        destination, source = as_bits(destination), as_bits(source)
        if copy_if_transposed(destination, source):
            return
    evaluate(identity, [source], destination.shape, into=[destination])


def in_order(array: np.ndarray, order: Shape) -> np.ndarray:
    """The array without gaps and with its dimensions in `order`, copied if need be."""
    if array.transpose(order).flags.c_contiguous:
        return array
    result = empty_in_order(array.shape, order, array.dtype)
    copy(result, array)
    return result


class TypedFormula(NamedTuple):
    """A formula on values of one type, with all the functions that kernels have for it."""

    formula: Formula
    instructions: int


@functools.cache
def _computing_in(element: Type, formula: Formula, names: tuple[str, ...]) -> Formula:
    def typed(m: Any, *operands: Value, **attrs: Any) -> Any:
        pairs = zip(operands, names, strict=True)
        values = [x if name == MASK else converted(x, element) for x, name in pairs]
        return formula(MATH[element], *values, **attrs)

    return typed


@functools.lru_cache(maxsize=2048)
def typed_formula(primitive: Primitive[Any], dtype: DType, attrs: Attrs) -> TypedFormula | None:
    """None if the formula needs a function that kernels lack for `dtype`."""
    names = tuple(primitive.operand_names)
    formula = _computing_in(register_type(dtype._numpy), primitive.formula, names)
    count = instruction_count(formula, attrs, names)
    return None if count is None else TypedFormula(formula, count)


def with_numbers_as(dtype: DType, call: Call, kernel: Kernel) -> Kernel:
    """A kernel that gets its numbers as 0-d arrays, unless float32 is what they should be."""
    if dtype is float32 or not any(x.is_number for x in call.operands):
        return kernel

    def converting(*operands: Any, **into: Any) -> Any:
        arrays = (
            x if isinstance(x, np.ndarray) else np.array(as_element(x, dtype)) for x in operands
        )
        return kernel(*arrays, **into)

    return converting


def _weight(call: Call) -> int:
    """NumPy makes a call, and a pass over memory, for each step of a formula."""
    if len(call.operands) > 4:
        return FUSED_WEIGHT
    names, attrs = tuple(call.primitive.operand_names), tuple(call.attrs.items())
    return 1 if (instruction_count(call.primitive.formula, attrs, names) or 0) <= 1 else 4


def _takes_numpy_many_calls(call: Call) -> bool:
    """Then a float32 formula is tuned at any size, since a plan could not change its bits."""
    typed = typed_formula(call.primitive, float32, tuple(call.attrs.items()))
    if typed is None or typed.instructions <= 1:
        return False
    if call.attrs or any(x.is_number for x in call.operands):
        return True
    return as_ufunc(call.primitive.formula, len(call.operands)) is None


def _is_worthwhile(call: Call, dtype: DType) -> bool:
    """NumPy is slow in half precision, and fills a register better with narrow integers."""
    if dtype._is_half or (dtype is float32 and _takes_numpy_many_calls(call)):
        return suits(call, always(call))
    if dtype is float32:
        return suits(call, call.out.numel * _weight(call))
    return dtype.itemsize >= 4 and outweighs_numpy(call, call.out.numel)


def _bind(call: Call) -> Kernel | None:
    dtype = operand_dtype(call.primitive, call.operands)
    if dtype is None or not _is_worthwhile(call, dtype):
        return None
    used = {x.dtype for x in (*call.operands, *call.results) if not x.is_number}
    if not all(is_supported(x._numpy) for x in {dtype, *used}):
        return None
    if dtype._kind is Kind.INTEGER and call.out.dtype._kind > Kind.INTEGER:
        return None
    attrs, count = tuple(call.attrs.items()), len(call.operands)
    if (typed := typed_formula(call.primitive, dtype, attrs)) is None:
        return None
    shape, order = call.out.shape, stride_order(call.out.strides)
    dtypes = tuple(spec.dtype._numpy for spec in call.results)

    def kernel(*arrays: Any) -> Any:
        operands, into = arrays[:count], arrays[count:] or None
        return evaluate(
            typed.formula, operands, shape, order, dtypes=dtypes, attrs=attrs, into=into
        )

    # A comparison rounds a number to the tensor's precision.
    numbers = dtype if call.out.dtype is bool_ else computing_dtype(dtype)
    return with_numbers_as(numbers, call, replay.Replayed(kernel))


for _primitive in PRIMITIVES.values():
    if _primitive.formula is not None:
        _primitive.register("cpu", _bind)
