"""Asking for memory a little at a time, while a product keeps the processor busy.

A burst of prefetches stalls like the loads that it replaces. So a kernel lists what it will need
next, and its innermost loop asks for one entry in each turn.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from rillflow._backends.cpu.tiles import LINE_FLOATS
from rillflow._codegen.language import (
    ADDRESS,
    F32,
    I64,
    Pointer,
    Value,
    Variable,
    constant,
    larger,
    loop,
    smaller,
)

ENTRY_FLOATS = 2 * LINE_FLOATS
_CAPACITY = 8192
LIST_FLOATS = 2 * (_CAPACITY + 8)
"""The scratch memory that a list takes."""


class Lookahead:
    """A stack of addresses: what is added last is needed soonest."""

    def __init__(self, memory: Pointer) -> None:
        self._entries, self._top = memory.cast(ADDRESS), Variable(constant(0, I64))
        self._entries[0] = Value(ADDRESS, memory.name)  # What an empty list asks for.

    def add(self, *starts: Pointer) -> None:
        """`ENTRY_FLOATS` from each of a few addresses on. A full list drops them."""
        top = self._top.value
        for i, start in enumerate(starts, 1):
            self._entries[top + i] = Value(ADDRESS, start.name)
        self._top.value = smaller(top + len(starts), _CAPACITY)

    def add_runs(self, floats: Value | int, *starts: Pointer) -> None:
        for offset in loop(0, floats, ENTRY_FLOATS):
            self.add(*(start + offset for start in starts))

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """What is added inside, and not asked for by the end, comes too late and is dropped."""
        before = self._top.value
        yield
        self._top.value = smaller(self._top.value, before)

    def flush(self) -> None:
        """Ask for all that is left at once, which is still quicker than missing it in turn."""
        for _ in loop(0, self._top.value):
            self.step()

    def step(self) -> None:
        entry = self._entries.follow(self._top.value, F32)
        for offset in range(0, ENTRY_FLOATS, LINE_FLOATS):
            entry.prefetch(offset)
        self._top.value = larger(self._top.value - 1, 0)
