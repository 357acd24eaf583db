"""Direct products, for the patches and filters that Winograd's method would harm.

A patch's windows are copied into the rows of a small matrix, tap after tap. Only those patches pay,
and the others keep their bits whatever else is in the batch.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from typing import Any

from rillflow._backends.cpu.blocks import Block, multiply
from rillflow._backends.cpu.runtime.kernel import Bools, Floats, Int, Ints, Kernel, Task
from rillflow._backends.cpu.tiles import LINE_FLOATS, Ending, finish, kinds_of
from rillflow._backends.cpu.winograd_transforms import OUTPUTS, TAPS, Patch, Patches, load_taps
from rillflow._codegen.language import (
    BOOL,
    I64,
    Pointer,
    Value,
    Variable,
    constant,
    loop,
    smaller,
    target,
    when,
)

TASK_PATCHES = 32
_PIXELS, _WINDOW = OUTPUTS**2, TAPS**2


def any_set(flags: Pointer, count: Value) -> Value:
    found = Variable(constant(0, BOOL))
    for i in loop(0, count):
        found.value |= flags[i] != 0
    return found.value


@functools.cache
def convolution_kernel(width: int, flip: bool, ending: Ending | None) -> Kernel:
    """A task redoes the marked ones among some patches for a panel, or all if that is marked."""
    depth = _WINDOW * LINE_FLOATS

    def body(
        task: Task, y: Floats, y_layout: Ints, patches: Int, channels: Int, filters: Int,
        marked_patches: Bools, marked_panels: Bools, marks_per_panel: Int,
        x: Floats, x_layout: Ints, zeros: Floats, weight: Floats, filter_step: Int,
        channel_step: Int, *others: Any,
    ) -> None:  # fmt: skip
        panel, first = task.index % (filters // width), task.index // (filters // width)
        left, first = panel * width, first * TASK_PATCHES
        count = smaller(patches - first, TASK_PATCHES)
        is_whole = any_set(marked_panels + panel * marks_per_panel, marks_per_panel)
        images, outputs = Patches(x, x_layout, zeros), Patches(y, y_layout, zeros)
        taps = Block(task.scratch, width)
        windows = Block(taps.at(depth).data, depth)
        all_sums = Block(windows.at(_PIXELS).data, width)

        def marked() -> Iterator[tuple[Value, Block]]:
            for i in loop(0, count):
                with when(is_whole | (marked_patches[first + i] != 0)):
                    yield first + i, all_sums.at(i * _PIXELS)

        with when(is_whole | any_set(marked_patches + first, count)):
            for channel in loop(0, channels, LINE_FLOATS):
                for row in loop(0, LINE_FLOATS):
                    for column in loop(0, width, target().lanes):
                        at = (left + column) * filter_step + (channel + row) * channel_step
                        loaded = itertools.chain(*load_taps(weight + at, filter_step, flip))
                        for tap, vector in enumerate(loaded):
                            taps.store(row + tap * LINE_FLOATS, column, vector)
                for patch, sums in marked():
                    rows = images.gather(windows, outputs, patch, TAPS, channel, LINE_FLOATS)
                    sizes = constant(depth, I64), constant(width, I64)
                    multiply(sums, windows, taps, rows, *sizes, channel > 0, width)
            for patch, sums in marked():
                done = Variable(constant(0, I64))
                for pixel in outputs.offsets(patch):
                    for column in loop(0, width, target().lanes):
                        y.store(pixel + left + column, sums.load(done.value, column))
                    finish(ending, others, y, pixel, left, left + width)
                    done.value += 1

    return Kernel(body, more=kinds_of(ending))


class WeightSums:
    """What some patches add to the gradient of a square of filters and channels, in scratch."""

    def __init__(self, memory: Pointer, side: int, width: int, rows: Value, columns: Value) -> None:
        self._width, self._rows, self._columns = width, rows, columns
        self._grads = Block(memory, side)
        self._windows = Block(self._grads.at(_PIXELS).data, _WINDOW * side)
        self._sums = Block(self._windows.at(_PIXELS).data, _WINDOW * side)
        self.is_used = Variable(constant(0, BOOL))

    def add(self, grads: Patches, images: Patches, patch: Value, top: Value, left: Value) -> None:
        count = grads.gather(self._grads, grads, patch, 1, top, self._rows)
        images.gather(self._windows, grads, patch, TAPS, left, self._columns)
        sizes = self._rows, count, _WINDOW * self._columns
        multiply(self._sums, self._grads.T, self._windows, *sizes, self.is_used.value, self._width)
        self.is_used.value = constant(1, BOOL)

    def added_to(self, taps: Patch, row: Value, column: Value) -> Patch:
        totals = [[Variable(tap) for tap in line] for line in taps]
        with when(self.is_used.value):
            for tap, total in enumerate(itertools.chain(*totals)):
                total.value += self._sums.load(row, tap * self._columns + column)
        return [[total.value for total in line] for line in totals]
