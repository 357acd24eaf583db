"""Finds tensors inside Python objects, and restores objects that a failed trace changed."""

from __future__ import annotations

import collections
import functools
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from rillflow._core.tensor import Tensor

_DEPTH = 4  # Enough for a cache that keeps a list of layers, each with a list of tensors.
_ATOMS = (Tensor, int, float, str, types.NoneType, types.ModuleType)


def _parts(x: Any) -> Iterable[Any]:
    if isinstance(x, dict):
        return x.values()
    if isinstance(x, tuple | list | collections.deque):
        return x
    if isinstance(x, _ATOMS) or callable(x):
        return ()
    slots = [getattr(x, name, None) for name in getattr(x, "__slots__", ()) if name[:2] != "__"]
    return [*slots, *getattr(x, "__dict__", {}).values()]


def _reachable(x: Any, depth: int) -> Iterator[Any]:
    yield x
    for part in _parts(x) if depth else ():
        yield from _reachable(part, depth - 1)


def holds_tensors(x: Any) -> bool:
    """Whether a pytree's leaf has tensors inside. Callables are traced, so they do not count."""
    if isinstance(x, _ATOMS):
        return False
    return any(isinstance(part, Tensor) for part in _reachable(x, _DEPTH))


def _restore_entries(table: dict[Any, Any], old: dict[Any, Any]) -> None:
    for key in [*old, *table]:
        if key not in old:
            table.pop(key, None)
        elif key not in table or table[key] is not old[key]:
            table[key] = old[key]


def _restore_items(items: Any, old: list[Any]) -> None:
    if list(map(id, items)) != list(map(id, old)):
        items.clear()
        items.extend(old)


class Snapshot:
    """Saved Python state, restored if a trace fails, so that a retry repeats no side effect."""

    def __init__(self) -> None:
        self._undo_steps: list[Callable[[], None]] = []

    def _add(self, undo: Callable[..., None], *arguments: Any) -> None:
        self._undo_steps.append(functools.partial(undo, *arguments))

    def take(self, root: Any, depth: int = _DEPTH) -> None:
        """Save an object or a container, and its contents down to `depth`."""
        for x in _reachable(root, depth):
            if isinstance(x, dict):
                self._add(_restore_entries, x, dict(x))
            elif isinstance(x, list | collections.deque):
                self._add(_restore_items, x, list(x))
            elif hasattr(x, "__dict__") and not (isinstance(x, _ATOMS) or callable(x)):
                self._add(_restore_entries, vars(x), dict(vars(x)))

    def restore(self) -> None:
        while self._undo_steps:
            self._undo_steps.pop()()
