"""Python's objects around a traced function: finding tensors in them, and putting them back."""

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
    """For an object that is no nest. A function or a module does not count: it is traced."""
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
    """What to undo if a trace is not run, so that the next attempt does nothing a second time."""

    def __init__(self) -> None:
        self._undoings: list[Callable[[], None]] = []

    def _note(self, undo: Callable[..., None], *arguments: Any) -> None:
        self._undoings.append(functools.partial(undo, *arguments))

    def take(self, root: Any, depth: int = _DEPTH) -> None:
        """Of an object or a container, and of what lies in it down to some depth."""
        for x in _reachable(root, depth):
            if isinstance(x, dict):
                self._note(_restore_entries, x, dict(x))
            elif isinstance(x, list | collections.deque):
                self._note(_restore_items, x, list(x))
            elif hasattr(x, "__dict__") and not (isinstance(x, _ATOMS) or callable(x)):
                self._note(_restore_entries, vars(x), dict(vars(x)))

    def restore(self) -> None:
        while self._undoings:
            self._undoings.pop()()
