"""Copying a tree of modules, but not its tensors."""

from __future__ import annotations

import contextlib
import functools
from collections import OrderedDict
from collections.abc import Callable
from types import CellType, FunctionType, MethodType
from typing import Any, TypeVar

from rillflow.nn.modules.module import Module

M = TypeVar("M", bound=Module)


def _mapped(function: Callable[[Any], Any], x: Any) -> Any:
    if type(x) in (dict, OrderedDict):
        return type(x)((key, _mapped(function, item)) for key, item in x.items())
    if type(x) in (list, tuple, set):
        return type(x)(_mapped(function, item) for item in x)
    return function(x)


class _Rebinding:
    """Makes callables refer to the modules' copies. One that refers to no module stays itself."""

    def __init__(self, copies: dict[int, Any]) -> None:
        self._copies, self._pending = copies, set[int]()

    def __call__(self, x: Any) -> Any:
        if id(x) in self._copies or id(x) in self._pending:
            return self._copies.get(id(x), x)
        self._pending.add(id(x))
        try:
            if isinstance(x, MethodType):
                return MethodType(*parts) if (parts := self._new((x.__func__, x.__self__))) else x
            if isinstance(x, functools.partial):
                return self._partial(x)
            return self._function(x) if isinstance(x, FunctionType) else x
        finally:
            self._pending.remove(id(x))

    def _new(self, parts: Any) -> Any:
        """The rebound parts, or None if all are as they were."""
        changes = []

        def rebound(x: Any) -> Any:
            changes.append((new := self(x)) is not x)
            return new

        result = _mapped(rebound, parts)
        return result if any(changes) else None

    def _partial(self, x: functools.partial[Any]) -> Any:
        if not (parts := self._new(x.__reduce__())):
            return x
        cls, args, *states = parts
        new = cls(*args)
        for state in states:
            new.__setstate__(state)
        return new

    def _cell(self, cell: CellType) -> CellType:
        with contextlib.suppress(ValueError):  # The cell is empty.
            if (new := self(cell.cell_contents)) is not cell.cell_contents:
                return CellType(new)
        return cell

    def _function(self, x: FunctionType) -> FunctionType:
        cells = tuple(map(self._cell, old := x.__closure__ or ()))
        defaults = self._new((x.__defaults__, x.__kwdefaults__))
        if not defaults and all(a is b for a, b in zip(cells, old, strict=True)):
            return x
        new = FunctionType(x.__code__, x.__globals__, closure=cells)
        new.__defaults__, new.__kwdefaults__ = defaults or (x.__defaults__, x.__kwdefaults__)
        for name in functools.WRAPPER_ASSIGNMENTS:
            setattr(new, name, getattr(x, name))
        vars(new).update(vars(x))
        return new


def snapshot(root: M) -> M:
    """A copy of modules and their containers, with the same tensors.

    The methods, closures and partials among their attributes call the copies, and so follow the
    copies' modes.
    """
    copies: dict[int, Any] = {}

    def copied(x: Any) -> Any:
        if not isinstance(x, Module):
            return x
        if id(x) not in copies:
            copy = copies[id(x)] = object.__new__(type(x))
            vars(copy).update(_mapped(copied, vars(x)))
        return copies[id(x)]

    result, rebound = copied(root), _Rebinding(copies)
    for copy in copies.values():
        vars(copy).update(_mapped(rebound, vars(copy)))
    for copy in copies.values():  # A wrapper shares the tables of its module.
        if "_inner" in vars(copy) and hasattr(type(copy), "_share"):
            copy._share()
    return result
