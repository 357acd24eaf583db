"""The transforms of Winograd's F(4×4, 3×3), on vectors of channels.

Along one dimension, 4 outputs of 3 taps take 6 products in place of 12. They are the values of
polynomials at six points: 0, ±A, ±B and infinity. Taps are `evaluated` there, the 6 inputs that
they meet are `interpolated`, and the products are `collected` into outputs. The gradient for the
taps is the same with taps and outputs swapped.

A patch is a list of rows of vectors. Transformed, it has 36 *points*.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from rillflow._backends.cpu.blocks import Block
from rillflow._backends.cpu.lookahead import Lookahead
from rillflow._backends.cpu.runtime import replay
from rillflow._backends.cpu.winograd_hazards import PatchHazard
from rillflow._codegen.language import (
    ADDRESS,
    F32,
    I64,
    Pointer,
    Value,
    Variable,
    call,
    constant,
    larger,
    loop,
    smaller,
    target,
    transpose,
    where,
)

TAPS, OUTPUTS, INPUTS = 3, 4, 6
POINTS = INPUTS**2

_A, _B = 0.625, 1.5  # These give half the rounding error of the usual 1 and 2.

Patch: TypeAlias = Sequence[Sequence[Value]]
Store: TypeAlias = Callable[[Value, Value, Patch], None]


def _either_sign(even: Value, factor: float, odd: Value) -> list[Value]:
    """`even ± factor * odd`. Written plainly, the product would be shared and not fused."""
    name = f"llvm.fmuladd.{odd.type.suffix}"
    return [call(odd.type, name, constant(x, odd.type), odd, even) for x in (factor, -factor)]


def _in_both_dimensions(along: Callable[..., list[Value]]) -> Callable[..., Patch]:
    @functools.wraps(along)
    def transform(patch: Patch, *arguments: int) -> Patch:
        columns = [along(column, *arguments) for column in zip(*patch, strict=True)]
        return [along(row, *arguments) for row in zip(*columns, strict=True)]

    return transform


@_in_both_dimensions
def evaluated(x: Sequence[Value]) -> list[Value]:
    """The polynomial with these three or four coefficients, at each point."""
    values = [x[0]]
    for p in _A, _B:
        even, odd = x[0] + p**2 * x[2], x[1] if len(x) == TAPS else x[1] + p**2 * x[3]
        values += _either_sign(even, p, odd)
    return [*values, x[-1]]


@_in_both_dimensions
def collected(x: Sequence[Value], count: int) -> list[Value]:
    """The transpose of `evaluated`, for `count` coefficients."""
    even, odd = (x[1] + x[2], x[3] + x[4]), (x[1] - x[2], x[3] - x[4])
    sums = [x[0] + even[0] + even[1]]
    for k in range(1, count):
        a, b = odd if k % 2 else even
        sums.append(_B**k * b + (x[5] + _A**k * a if k == count - 1 else _A**k * a))
    return sums


@_in_both_dimensions
def interpolated(x: Sequence[Value]) -> list[Value]:
    """The products with the coefficients of each point's Lagrange polynomial."""
    total, product = _A**2 + _B**2, (_A * _B) ** 2
    values = [x[0] - total / product * x[2] + 1 / product * x[4]]
    for p, other in (_A, _B), (_B, _A):
        scale = 1 / (2 * p**2 * (p**2 - other**2))
        even, odd = scale * x[4] - scale * other**2 * x[2], x[3] - other**2 * x[1]
        values += _either_sign(even, scale * p, odd)
    return [*values, x[5] - total * x[3] + product * x[1]]


class Planes(NamedTuple):
    """A matrix for each point, whose columns are adjacent."""

    data: Pointer
    point_step: Value | int
    row_step: Value | int

    def at(self, point: Value | int, row: Value | int = 0, column: Value | int = 0) -> Planes:
        offset = point * self.point_step + row * self.row_step + column
        return self._replace(data=self.data + offset)

    def load(self, row: Value, column: Value) -> Patch:
        start = self.at(0, row, column).data
        points = [start.load(self.point_step * i) for i in range(POINTS)]
        return [points[i : i + INPUTS] for i in range(0, POINTS, INPUTS)]

    def store(self, row: Value, column: Value, patch: Patch) -> None:
        start = self.at(0, row, column).data
        for i, vector in enumerate(itertools.chain(*patch)):
            start.store(self.point_step * i, vector)


def patch_layout(images: np.ndarray, before: Sequence[int], output: Sequence[int]) -> np.ndarray:
    """For `Patches` of (batch, height, width, channels), whose first starts `before` a corner."""
    steps = [stride // images.itemsize for stride in images.strides[:3]]
    counts = [-(-n // OUTPUTS) for n in output]
    return replay.constant(np.array([*steps, *images.shape[1:3], *before, *counts], np.int64))


class Patches:
    """Channels-last images, as squares that start every `OUTPUTS` pixels.

    Pixels outside an image are at `outside`, so that nothing is padded or masked.
    """

    def __init__(self, data: Pointer, layout: Pointer, outside: Pointer) -> None:
        self._data, self._outside = data, outside
        self._image_step, self._row_step, self._pixel_step = (layout[i] for i in range(3))
        self._height, self._width, self._top, self._left = (layout[i] for i in range(3, 7))
        self._down, self._across = layout[7], layout[8]

    def _corner(self, patch: Value) -> tuple[Value, Value, Value]:
        line = patch // self._across
        y, x = line % self._down * OUTPUTS - self._top, patch % self._across * OUTPUTS - self._left
        start = line // self._down * self._image_step + y * self._row_step + x * self._pixel_step
        return start, y, x

    def pixels(self, patch: Value, size: int, channel: Value | int) -> list[list[Pointer]]:
        corner = self._corner(patch)
        return [[self._pixel(corner, i, j, channel) for j in range(size)] for i in range(size)]

    def _pixel(self, corner: Sequence[Value], i: Any, j: Any, channel: Value | int) -> Pointer:
        start, y, x = corner
        is_inside = (y + i >= 0) & (y + i < self._height) & (x + j >= 0) & (x + j < self._width)
        inside = self._data + (start + self._row_step * i + self._pixel_step * j + channel)
        choices = (Value(ADDRESS, pointer.name) for pointer in (inside, self._outside))
        return Pointer(F32, where(is_inside, *choices).name)

    def _witnesses(self, patch: Value, size: int, channel: Value | int) -> list[Pointer]:
        """The four pixels in the middle, or the nearest in the image. Each window holds one."""
        start, y, x = self._corner(patch)
        rows, columns = (
            [larger(smaller(at + i, end - 1), 0) - at for i in (size // 2 - 1, size // 2)]
            for at, end in ((y, self._height), (x, self._width))
        )
        first = self._data + (start + channel)
        return [first + (i * self._row_step + j * self._pixel_step) for i in rows for j in columns]

    def _places(self, patch: Value) -> Iterator[tuple[Value, Value]]:
        """The row and column of each of a patch's outputs, but for those outside the image."""
        _, y, x = self._corner(patch)
        for i in loop(0, smaller(self._height - y, OUTPUTS)):
            for j in loop(0, smaller(self._width - x, OUTPUTS)):
                yield i, j

    def offsets(self, patch: Value) -> Iterator[Value]:
        """Where each of those outputs begins."""
        start, _, _ = self._corner(patch)
        for i, j in self._places(patch):
            yield start + i * self._row_step + j * self._pixel_step

    def gather(
        self, to: Block, outputs: Patches, patch: Value, taps: int, channel: Value, depth: Any
    ) -> Value:
        """Copy each output's window of `taps` squared into a row, and count the rows."""
        corner, row = self._corner(patch), Variable(constant(0, I64))
        for i, j in outputs._places(patch):
            for tap in loop(0, taps**2):
                pixel = self._pixel(corner, i + tap // taps, j + tap % taps, channel)
                for column in loop(0, depth, target().lanes):
                    to.store(row.value, tap * depth + column, pixel.load(column))
            row.value += 1
        return row.value

    def prefetch(
        self, to: Lookahead, size: int, first: Value, count: Value, channel: Any, depth: Any
    ) -> None:
        """List what `transform` would read. Of each patch, that is what its left one lacks."""
        for patch in loop(0, count):
            start, _, _ = self._corner(first + count - 1 - patch)
            for i in loop(0, size):
                line = self._data + (start + i * self._row_step + channel)
                to.add_runs(depth, *(line + self._pixel_step * j for j in range(size)[-OUTPUTS:]))

    def transform(
        self,
        size: int,
        store: Store,
        first: Value,
        count: Value,
        channel: Value | int,
        depth: Value,
    ) -> Iterator[tuple[Value, Value]]:
        """Some channels of some patches, of inputs or of outputs, each into a row.

        It gives each row, and whether its patch is a hazard.
        """
        change = interpolated if size == INPUTS else evaluated
        for row in loop(0, count):
            pixels = self.pixels(first + row, size, channel)
            hazard = PatchHazard(self._witnesses(first + row, size, channel))
            for column in loop(0, depth, target().lanes):
                patch = [[pixel.load(column) for pixel in line] for line in pixels]
                hazard.see(column, list(itertools.chain(*patch)))
                store(row, column, change(patch))
            yield row, hazard.is_present()


def _tap_groups() -> Iterator[tuple[int, Value]]:
    """The nine adjacent taps of a filter, as whole or partial vectors."""
    for start in range(0, TAPS**2, target().lanes):
        yield start, constant(TAPS**2 - start, I64)


def load_taps(first: Pointer, step: Value, flip: bool) -> Patch:
    """A vector's worth of filters that lie `step` apart. `flip` turns each half round."""
    taps: list[Value] = []
    for start, count in _tap_groups():
        taps += transpose([first.load(step * i + start, count) for i in range(target().lanes)])
    taps = taps[TAPS**2 - 1 :: -1] if flip else taps
    return [taps[i : i + TAPS] for i in range(0, TAPS**2, TAPS)]


def store_taps(first: Pointer, patch: Patch) -> None:
    """A vector's worth of adjacent filters."""
    lanes = target().lanes
    taps = [*itertools.chain(*patch), *[patch[0][0]] * lanes]
    for start, count in _tap_groups():
        for i, vector in enumerate(transpose(taps[start : start + lanes])):
            first.store(TAPS**2 * i + start, vector, count)
