"""How threads walk strided arrays of one shape, and apply a function to their elements.

Dimensions are put in the order of the first array's memory and merged, so that neighbouring threads
take neighbouring elements. A thread has several elements in flight: a vector if every array allows
it, and otherwise some that lie a block apart. Sizes and strides are arguments. Offsets have 32 bits
where that is enough, and are then found without a division.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from rillflow._backends.cuda.buffers import Buffer
from rillflow._backends.cuda.commands import ALIGNMENT, THREADS
from rillflow._backends.cuda.intrinsics import thread_index
from rillflow._backends.elements import Elements
from rillflow._backends.loop_order import Axis, merged
from rillflow._codegen.language import (
    I32,
    I64,
    Type,
    Value,
    constant,
    emit,
    from_lanes,
    loop,
    when,
    where,
)

_MOST_LANES, _SCATTERED_LANES = 8, 4
_NARROW = 2**30
"""Below this, an index still fits in 32 bits after a grid's step."""
_FEW = 4096
"""So many elements need no more than one to a thread."""


def divisor(size: int) -> tuple[int, int]:
    """The two words that `divided` takes: the size, and a multiplier with a shift above it."""
    shift = 31 + (size - 1).bit_length()
    return size, -(-(1 << shift) // size) | shift << 32


def divided(index: Value, by: Sequence[Value]) -> tuple[Value, Value]:
    """The quotient and the remainder of an index. An I32 is multiplied and shifted instead."""
    size, magic = by[0].to(index.type), by[1]
    if index.type == I64:
        quotient = index // size
    else:
        quotient = (emit(I64, f"zext {index} to i64") * (magic & 0xFFFFFFFF) >> (magic >> 32)).to(
            I32
        )
    return quotient, index - quotient * size


def axes_of(arrays: Sequence[Buffer]) -> list[Axis]:
    shape = arrays[0].shape
    return merged((shape[dim], *(x.strides[dim] for x in arrays)) for dim in arrays[0].order)


def index_type(arrays: Sequence[Buffer]) -> Type:
    spans = (sum(n * abs(step) for n, step in zip(x.shape, x.strides, strict=True)) for x in arrays)
    return I32 if max(arrays[0].numel, *spans) < _NARROW else I64


def axis_words(axes: Sequence[Axis]) -> list[int]:
    """Each axis's `divisor` and strides, but for the outermost one's divisor."""
    return [word for size, *strides in axes for word in (*divisor(size), *strides)][2:]


def offsets_at(index: Value, words: Sequence[Value], arrays: int) -> list[Value]:
    """Each array's offset for an index into `axis_words`."""
    offsets = [constant(0, index.type)] * arrays
    for end in range(len(words), 0, -arrays - 2):
        start, position = end - arrays, index
        if start:
            index, position = divided(index, words[start - 2 : start])
        pairs = zip(offsets, words[start:end], strict=True)
        offsets = [offset + position * stride.to(index.type) for offset, stride in pairs]
    return offsets


def gathered(scalars: Sequence[Value]) -> Value:
    return from_lanes(scalars) if len(scalars) > 1 else scalars[0]


def applied(
    function: Callable[..., Any], operands: Sequence[Any], loaded: Sequence[Value], lanes: int
) -> list[Value]:
    """A function's results, given what was loaded for each array among its operands."""
    rest = iter(loaded)
    values = (next(rest) if isinstance(x, Elements) else x for x in operands)
    made = function(*(x if x is None else x.splat(lanes) for x in values))
    return [x.splat(lanes) for x in (made if isinstance(made, tuple) else [made])]


class Walk(NamedTuple):
    """What a kernel is specialised to."""

    offset_type: Type
    lanes: int
    steps: tuple[int, ...] | None
    """For vectors, each array's stride along them, which is 0 or 1."""
    rank: int
    """How many axes have words. Vectors along a single axis need none."""
    has_tail: bool = False
    """Whether that single axis may end in less than a vector."""

    def words(self, axes: Sequence[Axis], count: int, arrays: int) -> list[int]:
        """The arguments for `count` elements on some axes, which may be fewer than the rank."""
        padded = [*[(1, *[0] * arrays)] * (self.rank - len(axes)), *axes] if self.rank else []
        if self.steps is not None and padded:
            padded[-1] = (padded[-1][0] // self.lanes, *(self.lanes * n for n in self.steps))
        return [count, *axis_words(padded)]

    def run(
        self,
        function: Callable[..., Any],
        results: Sequence[Elements],
        operands: Sequence[Any],
        words: Sequence[Value],
        block: Value,
        blocks: Value,
    ) -> None:
        """Do the share of one among some blocks."""
        count, block, blocks, thread = (
            x.to(self.offset_type) for x in (words[0], block, blocks, thread_index())
        )
        arrays, lanes = [*results, *(x for x in operands if isinstance(x, Elements))], self.lanes
        written, steps = len(results), self.steps

        def whole_vectors(offsets: Sequence[Value], lanes: int) -> None:
            places = [*zip(arrays, offsets, steps or (), strict=True)][written:]
            loaded = [x.load(offset, lanes=lanes if step else 1) for x, offset, step in places]
            made = applied(function, operands, loaded, lanes)
            for result, offset, value in zip(results, offsets, made, strict=False):
                result.store(offset, value)

        if steps is not None:
            for index in loop(block * THREADS + thread, count // lanes, blocks * THREADS):
                flat = [index * (lanes * step) for step in steps]
                whole_vectors(
                    offsets_at(index, words[1:], len(arrays)) if self.rank else flat, lanes
                )
            if self.has_tail:
                with when((block == 0) & (thread < count % lanes)):
                    whole_vectors([(count - 1 - thread) * step for step in steps], 1)
            return
        span = THREADS * lanes
        for first in loop(block * span + thread, count, blocks * span):
            indices = [first + lane * THREADS for lane in range(lanes)]
            # A lane past the end repeats the first. Another thread's element may be overwritten.
            taken = (where(i < count, i, first) for i in indices)
            places = [offsets_at(i, words[1:], len(arrays)) for i in taken]
            loaded = [
                gathered([x.item(offsets[i]) for offsets in places])
                for i, x in enumerate(arrays[written:], written)
            ]
            made = applied(function, operands, loaded, lanes)
            for lane, (index, offsets) in enumerate(zip(indices, places, strict=True)):
                with when(index < count):
                    for result, offset, value in zip(results, offsets, made, strict=False):
                        result.store(offset, value.lane(lane) if lanes > 1 else value)


def _vector_lanes(axes: Sequence[Axis], arrays: Sequence[Buffer]) -> int:
    """How many neighbouring elements a thread can take with one access to each array."""
    (size, *steps), widest = axes[-1], max(x.dtype.itemsize for x in arrays)
    lanes = min(_MOST_LANES, ALIGNMENT // widest)
    for i, (x, step) in enumerate(zip(arrays, steps, strict=True), 1):
        if step not in (0, 1):
            return 1
        multiples = [size, *(axis[i] for axis in axes[:-1])] if len(axes) > 1 else []
        while step and lanes > 1 and (
            lanes * x.dtype.itemsize > x.alignment or any(n % lanes for n in multiples)
        ):  # fmt: skip
            lanes //= 2
    return lanes if steps[0] and lanes * widest >= ALIGNMENT // 2 else 1


def walk_for(axes: Sequence[Axis], arrays: Sequence[Buffer], among_many: bool = False) -> Walk:
    """`among_many`, it suits more sizes, so that arrays of all of them can share a launch."""
    index, count = index_type(arrays), arrays[0].numel
    if among_many and not axes:
        axes = [(1, *[1] * len(arrays))]
    if axes and (lanes := _vector_lanes(axes, arrays)) > 1:
        if len(axes) > 1:
            return Walk(index, lanes, axes[-1][1:], len(axes))
        return Walk(index, lanes, axes[-1][1:], 0, among_many or count % lanes > 0)
    return Walk(index, _SCATTERED_LANES if among_many or count > _FEW else 1, None, len(axes))
