"""The memory plan: buffers that are never alive together share a range of one arena."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rillflow._core.backend import Array


@dataclass(eq=False, slots=True)
class Buffer:
    """Memory that is in use from one node to another, both included."""

    nbytes: int
    first: int
    last: int
    offset: int = 0
    slot: int | None = None
    """For an input or an output, which is not in the arena: its index among a run's arrays."""
    array: Array | None = None
    """A constant's own memory."""

    @property
    def is_in_arena(self) -> bool:
        return self.slot is None and self.array is None


def plan_memory(buffers: Sequence[Buffer], alignment: int) -> int:
    """Set each offset, and return the arena's size. The largest go first, into the lowest gap."""
    ordered = sorted(buffers, key=lambda buffer: -buffer.nbytes)
    first, last = (np.array([getattr(x, end) for x in ordered]) for end in ("first", "last"))
    sizes = np.array([-(-buffer.nbytes // alignment) * alignment for buffer in ordered], np.int64)
    starts = np.zeros_like(sizes)
    for i, buffer in enumerate(ordered):
        overlapping = np.flatnonzero((first[:i] <= buffer.last) & (last[:i] >= buffer.first))
        overlapping = overlapping[np.argsort(starts[overlapping])]
        free_from = np.maximum.accumulate([0, *(starts[overlapping] + sizes[overlapping])])
        fits = np.append(starts[overlapping] - free_from[:-1] >= sizes[i], True)
        buffer.offset = starts[i] = int(free_from[fits.argmax()])
    return int((starts + sizes).max(initial=0))
