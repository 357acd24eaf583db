"""Replaces functions for one thread, for the length of a block.

While any thread has a patch on a name, the name holds a router. That calls the running thread's
replacement, or else the original. The last patch to end puts the original back.
"""

from __future__ import annotations

import builtins
import functools
import threading
from collections.abc import Callable
from typing import Any, Self

from rillflow import _system

_Function = Callable[..., Any]
_ABSENT = object()
_lock = _system.fork_safe_lock()


def unpatched(function: Any) -> Any:
    """What a router stands for. Anything else stands for itself."""
    original = getattr(function, "__dict__", {}).get("_unpatched")
    return original[1] if original and original[0] is function else function


class _Replacements(threading.local):
    stack: tuple[_Function, ...] = ()


class _Site:
    """A patched name in a class, or in a module's globals."""

    def __init__(self, owner: type | dict[str, Any], name: str) -> None:
        self.owner, self.name = owner, name
        self.before = self._namespace().get(name, _ABSENT)
        self.own, self.count = _Replacements(), 0
        if isinstance(owner, dict):
            original = getattr(builtins, name) if self.before is _ABSENT else self.before
        else:
            original = getattr(owner, name)
        original, own = unpatched(original), self.own

        def router(*args: Any, **kwargs: Any) -> Any:
            return (own.stack[-1] if own.stack else original)(*args, **kwargs)

        self.router = functools.wraps(original)(router)
        vars(router)["_unpatched"] = router, original
        self._set(router)

    def _namespace(self) -> Any:
        return self.owner if isinstance(self.owner, dict) else vars(self.owner)

    def _set(self, value: Any) -> None:
        if isinstance(self.owner, dict):
            self.owner[self.name] = value
        else:
            setattr(self.owner, self.name, value)

    def restore(self) -> None:
        if self._namespace().get(self.name) is not self.router:
            return  # The program has assigned the name since.
        if self.before is not _ABSENT:
            self._set(self.before)
        elif isinstance(self.owner, dict):
            del self.owner[self.name]
        else:
            delattr(self.owner, self.name)


_sites: dict[tuple[int, str], _Site] = {}


class Patcher:
    """A context manager whose patches hold in this thread, until the block ends."""

    def __init__(self) -> None:
        self._made: list[tuple[int, str]] = []
        self._visited: dict[int, object] = {}

    def patch_method(
        self, cls: type | dict[str, Any], name: str, new_fn: _Function, deduplicate: bool = True
    ) -> None:
        """Replace a method or a global. With `deduplicate`, this block's first patch stands."""
        key = id(cls), name
        if deduplicate and key in self._made:
            return
        with _lock:
            if key not in _sites:
                _sites[key] = _Site(cls, name)
            _sites[key].own.stack += (new_fn,)
            _sites[key].count += 1
            self._made.append(key)

    patch = patch_method

    def visit_once(self, thing: object) -> bool:
        """Whether this is the first time that the block is shown an object."""
        is_new = id(thing) not in self._visited
        self._visited[id(thing)] = thing
        return is_new

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with _lock:
            while self._made:
                site = _sites[key := self._made.pop()]
                site.own.stack, site.count = site.own.stack[:-1], site.count - 1
                if not site.count:
                    _sites.pop(key).restore()
        self._visited.clear()
