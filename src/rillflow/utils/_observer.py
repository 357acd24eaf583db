"""Watching one thread's primitives, and the modules that they run in."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from rillflow._core.modes import modes, switched
from rillflow.nn.modules import module as modules
from rillflow.nn.modules.module import Module

Observer = Callable[[str, Sequence[Any], Any, Sequence[str]], None]
"""Takes a primitive's name, operands and result, and the running modules' paths."""


class _RunningModules:
    """A module's path is its root's class, and then its name in the root."""

    def __init__(self) -> None:
        self.paths: list[str] = []
        self._modules: list[Module] = []
        self._known: dict[int, tuple[weakref.ref[Module], str]] = {}
        self._thread = threading.get_ident()

    def _path(self, module: Module) -> str | None:
        reference, path = self._known.get(id(module), (lambda: None, None))
        return path if reference() is module else None

    def enter(self, module: Module, args: Any) -> None:
        if threading.get_ident() != self._thread:
            return
        if self._path(module) is None:
            for path, inner in module.named_modules(prefix=type(module).__name__):
                if self._path(inner) is None:
                    self._known[id(inner)] = weakref.ref(inner), path
        self._modules.append(module)
        self.paths.append(self._known[id(module)][1])

    def leave(self, module: Module, args: Any, result: Any) -> None:
        if threading.get_ident() == self._thread and self._modules and self._modules[-1] is module:
            del self._modules[-1], self.paths[-1]


@contextlib.contextmanager
def observing(observer: Observer) -> Iterator[None]:
    """In the block nothing has a plan, and compiled functions run eagerly."""
    running = _RunningModules()

    def observe(name: str, operands: Sequence[Any], result: Any) -> None:
        observer(name, operands, result, tuple(running.paths))

    with (
        modules.register_module_forward_pre_hook(running.enter),
        modules.register_module_forward_hook(running.leave, always_call=True),
        switched(observers=(*modes.observers, observe)),
    ):
        yield
