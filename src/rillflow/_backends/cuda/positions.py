"""Kernels with a thread for each position of a shape, which may read anywhere in strided arrays.

Sizes and strides are arguments. Where all of them allow it, the kernel counts in 32 bits and finds
its position by multiplications.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from rillflow._backends.cuda.buffers import Buffer
from rillflow._backends.cuda.commands import ALIGNMENT, THREADS, CommandList
from rillflow._backends.cuda.intrinsics import grid_loop
from rillflow._backends.cuda.walks import divided, divisor
from rillflow._backends.elements import Elements
from rillflow._codegen.language import I32, I64, Type, Value, constant, from_lanes, loop, shuffle

Position = Sequence[Value | int]

_NARROW_SIZE, _NARROW_OFFSET = 2**29, 2**31  # A few sizes can be added without overflow.


class Array(NamedTuple):
    """How a buffer arrives. A vector lies along the dimension whose stride is 1."""

    elements: Elements
    shape: list[Value]
    strides: list[Value]

    def offset(self, position: Position) -> Value | int:
        terms = [step * at for step, at in zip(self.strides, position, strict=True)]
        return functools.reduce(operator.add, terms) if terms else 0

    def at(self, position: Position) -> Elements:
        return self.elements.moved(self.offset(position))

    def load(self, position: Position, lanes: int = 1) -> Value:
        return load(self.at(position), lanes)

    def store(self, position: Position, value: Value) -> None:
        store(self.at(position), value)


def load(x: Elements, lanes: int) -> Value:
    """A vector, in pieces that need no more than the widest load's alignment."""
    if lanes <= (piece := ALIGNMENT // x.dtype.itemsize):
        return x.load(0, lanes=lanes)
    pieces = [x.load(start, lanes=piece) for start in range(0, lanes, piece)]
    return from_lanes([vector.lane(i) for vector in pieces for i in range(piece)])


def store(x: Elements, value: Value) -> None:
    if (lanes := value.type.lanes) <= (piece := ALIGNMENT // x.dtype.itemsize):
        x.store(0, value)
        return
    for start in range(0, lanes, piece):
        x.store(start, shuffle(value, value, range(start, start + piece)))


def lanes_along(dim: int, *arrays: Buffer, most: int = ALIGNMENT) -> int:
    """How many neighbours along a dimension a thread can take: up to 16 bytes of the first."""

    def fits(x: Buffer, lanes: int) -> bool:
        others = (step for d, step in enumerate(x.strides) if d != dim and x.shape[d] > 1)
        is_aligned = x.alignment >= min(lanes * x.dtype.itemsize, ALIGNMENT)
        is_whole = not any(n % lanes for n in (x.shape[dim], *others))
        return x.strides[dim] == 1 and is_aligned and is_whole

    lanes = min(most, ALIGNMENT // arrays[0].dtype.itemsize)
    while lanes > 1 and not all(fits(x, lanes) for x in arrays):
        lanes //= 2
    return lanes


def nested(counts: Sequence[Value | int], type: Type) -> Iterator[tuple[Value, ...]]:
    """Each position below some counts. A count that is a Python integer is unrolled."""
    if not counts:
        yield ()
        return
    count, *others = counts
    steps: Iterable[Value] = (
        loop(constant(0, type), count)
        if isinstance(count, Value)
        else (constant(i, type) for i in range(count))
    )
    for first in steps:
        for rest in nested(others, type):
            yield first, *rest


def _packed(x: Any) -> Any:
    if type(x) is Buffer:
        return x, x.shape, x.strides
    return [*map(_packed, x)] if isinstance(x, list | tuple) else x


def _unpacked(x: Any, type: Type) -> Any:
    if not isinstance(x, list):
        return x.to(type) if isinstance(x, Value) and x.type == I64 else x
    items = [_unpacked(item, type) for item in x]
    return Array(*items) if x and isinstance(x[0], Elements) else items


def _is_narrow(x: Any) -> bool:
    if type(x) is Buffer:
        reach = sum((n - 1) * abs(step) for n, step in zip(x.shape, x.strides, strict=True))
        return reach < _NARROW_OFFSET and _is_narrow(x.shape)
    if isinstance(x, list | tuple):
        return all(map(_is_narrow, x))
    return not isinstance(x, int) or abs(x) < _NARROW_SIZE


@functools.cache
def _walker(body: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(body)
    def kernel(
        count: Value, divisors: list[list[Value]], fault: Any, arguments: list[Any], *,
        order: tuple[int, ...], width: int, type: Type, constants: Any,
    ) -> None:  # fmt: skip
        arguments = [_unpacked(x, type) for x in arguments]
        settings = dict(constants) | ({} if fault is None else {"fault": fault})
        for flat in grid_loop(count):
            index, steps = flat.to(type), []
            for words in reversed(divisors):
                index, step = divided(index, words)
                steps.append(step)
            steps.append(index)
            steps[0] = steps[0] * width
            position = [steps[-1 - order.index(dim)] for dim in range(len(order))]
            body(position, *arguments, **settings)

    return kernel


def walk(
    commands: CommandList,
    body: Callable[..., None],
    shape: Sequence[int],
    /,
    *arguments: Any,
    order: Iterable[int] | None = None,
    fault: tuple[int, int] | None = None,
    **constants: Any,
) -> None:
    """Run `body(position, *arguments, **constants)` for each position in a shape that has some.

    Neighbouring threads are neighbours along the last dimension in `order`. If there is a constant
    `lanes`, each takes so many. A buffer arrives as an `Array`, and an integer in the position's
    type. A `fault` is passed on by its name.
    """
    dims = tuple(range(len(shape)) if order is None else order)
    sizes, width = [shape[dim] for dim in dims] or [1], constants.get("lanes", 1)
    sizes[-1] //= width
    count = math.prod(sizes)
    is_narrow = count < _NARROW_OFFSET and _is_narrow((shape, arguments))
    divisors = [*map(divisor, sizes[1:])]
    commands.launch(
        _walker(body), commands.blocks_for(count), THREADS, count, divisors, fault,
        [*map(_packed, arguments)], order=dims, width=width, type=I32 if is_narrow else I64,
        constants=tuple(constants.items()),
    )  # fmt: skip
