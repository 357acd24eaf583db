"""Fixed addresses for the inputs and outputs that move between runs.

A CUDA graph freezes addresses. Parameters stay where they are, and are used there. An array that
keeps moving gets a place in the arena. One kernel copies all such inputs in, and one all outputs
and updated inputs out.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from rillflow._backends.cuda.buffers import Buffer
from rillflow._backends.cuda.commands import ALIGNMENT, THREADS, CommandList
from rillflow._backends.cuda.graph.schedule import BUFFER_ALIGNMENT
from rillflow._backends.cuda.intrinsics import block_index, grid_loop
from rillflow._backends.cuda.launcher import launcher_for
from rillflow._backends.cuda.memory import DeviceArray
from rillflow._backends.elements import Elements
from rillflow._codegen.language import I8, I32
from rillflow._core.dtype import int64

if TYPE_CHECKING:
    from rillflow._backends.cuda.backend import CudaBackend

COPY_WORDS = 3
"""A copy is its source, its destination and its bytes."""

_MOST_COPIES, _MOST_BLOCKS = 2**15, 2**14
_COPY_BYTES = 2**14
"""What any copy costs, in bytes."""


class Slot(NamedTuple):
    """An input or an output."""

    nbytes: int | None
    """None if it cannot be copied as a block."""
    is_input: bool
    is_written: bool


def _copy_blocks(copies: Elements) -> None:
    """Each row of the grid makes one copy, between aligned addresses."""
    copy = copies.memory + block_index(1) * COPY_WORDS
    source, destination, nbytes = copy.follow(0, I8), copy.follow(1, I8), copy[2]
    lanes, vectors = ALIGNMENT // 4, nbytes // ALIGNMENT
    for i in grid_loop(vectors):
        destination.cast(I32).store(i * lanes, source.cast(I32).load(i * lanes, lanes=lanes))
    for i in grid_loop(nbytes % ALIGNMENT):
        destination[vectors * ALIGNMENT + i] = source[vectors * ALIGNMENT + i]


def _copier(backend: CudaBackend, sizes: Sequence[int]) -> Callable[..., Any]:
    copies = Buffer(0, (COPY_WORDS * len(sizes),), (1,), int64, int64.itemsize)
    commands = CommandList(backend, [copies])
    if sizes:
        blocks = min(-(-max(sizes) // (ALIGNMENT * THREADS)), _MOST_BLOCKS // len(sizes) + 8)
        commands.launch(_copy_blocks, (blocks, len(sizes)), THREADS, copies)
    return launcher_for(commands, False, None)


class Staging:
    """The places of the `staged` slots, from `start` bytes into the arena up to `end`."""

    def __init__(
        self, backend: CudaBackend, slots: Sequence[Slot], staged: Sequence[int], start: int
    ) -> None:
        self.staged, self._offsets, self.end = staged, dict[int, int](), start
        self._sizes = sizes = {i: slots[i].nbytes or 0 for i in staged}
        for i, nbytes in sizes.items():
            self._offsets[i] = self.end
            self.end += nbytes + -nbytes % BUFFER_ALIGNMENT
        self._is_direct = [i not in sizes for i in range(len(slots))]
        self._incoming = [i for i in staged if slots[i].is_input]
        self._outgoing = [i for i in staged if slots[i].is_written]
        self._copy_in = _copier(backend, [sizes[i] for i in self._incoming])
        self._copy_out = _copier(backend, [sizes[i] for i in self._outgoing])

    def direct(self, addresses: Sequence[int]) -> tuple[int, ...]:
        """Those of the slots that are not staged."""
        return tuple(itertools.compress(addresses, self._is_direct))

    def fixed(self, addresses: Sequence[int], arena: int) -> list[int]:
        offsets = self._offsets
        return [arena + offsets[i] if i in offsets else x for i, x in enumerate(addresses)]

    def copies(self, addresses: Sequence[int], arena: int) -> list[int]:
        """The words that `copy_in` and `copy_out` read from a table on the GPU."""
        words, offsets, sizes = list[int](), self._offsets, self._sizes
        for i in self._incoming:
            words += addresses[i], arena + offsets[i], sizes[i]
        for i in self._outgoing:
            words += arena + offsets[i], addresses[i], sizes[i]
        return words

    def copy_in(self, table: DeviceArray, offset: int) -> None:
        self._copy_in(table, offset)

    def copy_out(self, table: DeviceArray, offset: int) -> None:
        self._copy_out(table, offset + 8 * COPY_WORDS * len(self._incoming))


def worth_staging(
    slots: Sequence[Slot], moves: collections.Counter[int], budget: float
) -> list[int]:
    """The slots that have moved more than once, as far as `budget` bytes of copies go."""

    def cost(i: int) -> int:
        nbytes, is_input, is_written = slots[i]
        return ((nbytes or 0) + _COPY_BYTES) * (is_input + is_written)

    moving = sorted((i for i, count in moves.items() if count > 1 and slots[i].nbytes), key=cost)
    totals = itertools.accumulate(map(cost, moving[:_MOST_COPIES]))
    return sorted(i for i, total in zip(moving, totals, strict=False) if total <= budget)
