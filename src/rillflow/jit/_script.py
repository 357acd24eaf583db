"""`script`, which compiles nothing, and the class of all that `save` takes."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Mapping
from types import FunctionType, MethodType
from typing import Any

from rillflow import _lazy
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


class Saver:
    """The `save` of a scripted module or function, which keeps its own class."""

    _saves = True

    def __init__(self, owner: Any) -> None:
        self.owner = owner

    def __call__(self, f: Any, _extra_files: Mapping[str, str | bytes] | None = None) -> None:
        _save(self.owner, f, _extra_files)


def snapshot(value: Any, copies: dict[int, Module]) -> Any:
    """A copy of modules and their containers, with the same tensors."""
    if isinstance(value, Module):
        if id(value) not in copies:
            copy = copies[id(value)] = object.__new__(type(value))
            vars(copy).update(snapshot(vars(value), copies))
            if isinstance(value, ScriptModule) and "_inner" in vars(value):
                copy._share()
        return copies[id(value)]
    if isinstance(value, MethodType) and id(value.__self__) in copies:
        return MethodType(value.__func__, copies[id(value.__self__)])
    if type(value) is Saver:
        return Saver(copies.get(id(value.owner), value.owner))
    if type(value) in (dict, OrderedDict):
        return type(value)((key, snapshot(item, copies)) for key, item in value.items())
    if type(value) in (list, tuple, set):
        return type(value)(snapshot(item, copies) for item in value)
    return value


def script(obj: Any, *hints: object, **options: object) -> Any:
    """For a module, a copy that shares its tensors but has its own attributes. Its Python runs.

    Anything else is returned as it is. The other arguments are hints, which do nothing.
    """
    if isinstance(obj, FunctionType):
        vars(obj).setdefault("save", Saver(obj))
    if not isinstance(obj, Module) or isinstance(obj, ScriptModule):
        return obj
    scripted = snapshot(obj, {})
    vars(scripted)["_is_scripted"] = True
    if not hasattr(obj, "save"):
        vars(scripted)["save"] = Saver(scripted)
    return scripted
