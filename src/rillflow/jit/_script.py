"""`script`, which compiles nothing, and the class of all that `save` takes."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from types import FunctionType
from typing import Any

from rillflow import _lazy
from rillflow.jit._snapshot import snapshot
from rillflow.nn.modules.module import Module

_save = _lazy.function("rillflow.jit._files", "save")


class _WithScripted(type):
    def __instancecheck__(cls, x: object) -> bool:
        is_scripted = isinstance(x, Module) and "_is_scripted" in vars(x)
        return (is_scripted and cls is ScriptModule) or super().__instancecheck__(x)


class ScriptModule(Module, metaclass=_WithScripted):
    """A module that `script`, `trace`, `freeze` or `load` gave. A subclass counts as scripted."""

    def save(self, f: Any, _extra_files: Mapping[str, str | bytes] | None = None) -> None:
        """See `jit.save`."""
        _save(self, f, _extra_files)


RecursiveScriptModule = ScriptModule


class Saver(functools.partial[None]):
    """The `save` of a scripted module or function, which keeps its own class."""

    _saves = True


def _saved(owner: Any, f: Any, _extra_files: Mapping[str, str | bytes] | None = None) -> None:
    _save(owner, f, _extra_files)


def script(obj: Any, *hints: object, **options: object) -> Any:
    """For a module, a copy that shares its tensors but has its own attributes. Its Python runs.

    Anything else is returned as it is. The other arguments are hints, which do nothing.
    """
    if isinstance(obj, FunctionType):
        vars(obj).setdefault("save", Saver(_saved, obj))
    if not isinstance(obj, Module) or isinstance(obj, ScriptModule):
        return obj
    scripted = snapshot(obj)
    vars(scripted)["_is_scripted"] = True
    if not hasattr(obj, "save"):
        vars(scripted)["save"] = Saver(_saved, scripted)
    return scripted
