"""Callbacks that can be removed again, and the autograd state that a tensor keeps for itself."""

from __future__ import annotations

import itertools
import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, TypeAlias

Hooks: TypeAlias = OrderedDict[int, Callable[..., Any]]


class RemovableHandle:
    """Takes a hook away again, on `remove()` or at the end of a `with` block."""

    _ids = itertools.count()

    def __init__(self, *tables: OrderedDict[int, Any]) -> None:
        # An unpickled table holds the ids of another process, which also counted from 0.
        self.id = next(i for i in RemovableHandle._ids if not any(i in table for table in tables))
        self._tables = [weakref.ref(table) for table in tables]

    def remove(self) -> None:
        """Remove the hook. Doing so twice is harmless."""
        for reference in self._tables:
            if (table := reference()) is not None:
                table.pop(self.id, None)

    def __enter__(self) -> RemovableHandle:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()

    def __getstate__(self) -> tuple[int, list[OrderedDict[int, Any]]]:
        return self.id, [table for reference in self._tables if (table := reference()) is not None]

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        if not isinstance(state[0], int):  # PyTorch's: a table, the id, and perhaps more tables.
            state = state[1], [state[0], *(table for more in state[2:] for table in more)]
        self.id, self._tables = state[0], [weakref.ref(table) for table in state[1]]


def add_hook(
    hooks: Hooks, hook: Callable[..., Any], *others: OrderedDict[int, Any], prepend: bool = False
) -> RemovableHandle:
    """Add a hook, and note its id in `others`, which are tables of hooks with some option."""
    if not callable(hook):
        raise TypeError(f"a hook must be callable, not {type(hook).__name__}")
    handle = RemovableHandle(hooks, *others)
    for table in (hooks, *others):
        table[handle.id] = hook
    hooks.move_to_end(handle.id, last=not prepend)
    return handle


class LeafState:
    """What a leaf, or a tensor that retains its gradient, needs beyond other tensors."""

    __slots__ = (
        "accumulator",
        "after_accumulating",
        "before_reading",
        "collector",
        "grad",
        "hooks",
    )

    def __init__(self) -> None:
        self.grad: Any = None
        self.accumulator: weakref.ref[Any] | None = None  # Weak, as the node refers to the leaf.
        self.hooks: Hooks = OrderedDict()
        self.after_accumulating: Hooks = OrderedDict()
        self.collector: Callable[[Any], None] | None = None
        """Takes gradients in place of `grad`, for a graph that adds them up in its own way."""
        self.before_reading: Callable[[], None] | None = None
        """Raises while the collector holds what `grad` should show."""
