"""A function of single elements over strided, broadcast arrays, and the copies made with it.

Dimensions are put in the order of the result's memory and merged, so that neighbouring threads take
neighbouring elements. Sizes and strides are arguments. A kernel is specialised to how many
dimensions remain, and to whether a thread can take a vector from each array.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from rillflow._backends.cuda.buffers import Buffer, Number
from rillflow._backends.cuda.commands import ALIGNMENT, THREADS, CommandList, Unsupported
from rillflow._backends.cuda.intrinsics import grid_loop
from rillflow._backends.elements import REAL_DTYPES, Elements
from rillflow._backends.loop_order import Axis, merged
from rillflow._codegen.language import I64, Value, constant
from rillflow._core.dtype import DType

_MOST_LANES = 8


def _map(
    count: Value,
    results: list[Elements],
    operands: list[Any],
    axes: list[list[Value]],
    *,
    function: Callable[..., Any],
    settings: tuple[tuple[str, Any], ...],
    lanes: int,
    steps: tuple[int, ...],
) -> None:
    """An axis has a size, and then a stride for each result and each array among the operands."""
    for index in grid_loop(count):
        offsets = [constant(0, I64)] * len(steps)
        for depth, (size, *strides) in reversed(list(enumerate(axes))):
            position, index = (index % size, index // size) if depth else (index, index)
            offsets = [at + position * step for at, step in zip(offsets, strides, strict=True)]
        places = zip(offsets[len(results) :], steps[len(results) :], strict=True)
        values = []
        for x in operands:
            if isinstance(x, Elements):
                offset, step = next(places)
                x = x.load(offset, lanes=lanes if step else 1)
            values.append(x if x is None else x.splat(lanes))
        made = function(*values, **dict(settings))
        made = made if isinstance(made, tuple) else [made]
        for result, offset, value in zip(results, offsets, made, strict=False):
            result.store(offset, value.splat(lanes))


def _lanes(axes: Sequence[Axis], arrays: Sequence[Buffer]) -> int:
    """How many neighbouring elements a thread can take with one load from each array."""
    if not axes:
        return 1
    (size, *steps), lanes = axes[-1], _MOST_LANES
    for i, (x, step) in enumerate(zip(arrays, steps, strict=True), 1):
        if step not in (0, 1):
            return 1
        while step and lanes > 1 and (
            lanes * x.dtype.itemsize > min(x.alignment, ALIGNMENT)
            or any(n % lanes for n in (size, *(axis[i] for axis in axes[:-1])))
        ):  # fmt: skip
            lanes //= 2
    return lanes if lanes * max(x.dtype.itemsize for x in arrays) >= ALIGNMENT // 2 else 1


def map_elements(
    commands: CommandList,
    function: Callable[..., Any],
    results: Sequence[Buffer],
    /,
    *operands: Buffer | Number | float | None,
    **settings: Any,
) -> None:
    """Fill `results`, of one shape, with `function(*values, **settings)`, a value or a tuple.

    The values are scalars or vectors, in their dtypes' register types. Numbers are I64 or F64.
    """
    shape = results[0].shape
    arrays = [*results, *(x.expand(shape) for x in operands if type(x) is Buffer)]
    if any(x.dtype not in REAL_DTYPES for x in arrays):
        raise Unsupported
    axes = merged((shape[dim], *(x.strides[dim] for x in arrays)) for dim in results[0].order)
    lanes, steps = _lanes(axes, arrays), (0,) * len(arrays)
    if lanes > 1:
        size, steps = axes[-1][0], axes[-1][1:]
        axes[-1] = (size // lanes, *(lanes * step for step in steps))
    count = results[0].numel // lanes
    commands.launch(
        _map, commands.blocks_for(count), THREADS, count, results, operands, axes,
        function=function, settings=tuple(settings.items()), lanes=lanes, steps=steps,
    )  # fmt: skip


def _identity(x: Value) -> Value:
    return x


def assign(commands: CommandList, target: Buffer, source: Buffer | float) -> Buffer:
    """Broadcast and convert `source` into `target`."""
    if type(source) is Buffer and source.dtype is target.dtype:
        bits = source.expand(target.shape).as_bits()
        map_elements(commands, _identity, [target.as_bits()], bits)
    else:
        map_elements(commands, _identity, [target], source)
    return target


def laid_out(
    commands: CommandList, x: Buffer, order: Iterable[int] | None = None, dtype: DType | None = None
) -> Buffer:
    """`x` or a copy: aligned, of `dtype`, and without gaps in `order`, by default its shape's."""
    dims, dtype = tuple(range(x.ndim) if order is None else order), dtype or x.dtype
    if x.follows(dims) and x.dtype is dtype and x.alignment >= ALIGNMENT:
        return x
    return assign(commands, commands.empty(x.shape, dtype, dims), x)
