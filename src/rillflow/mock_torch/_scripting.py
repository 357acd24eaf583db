"""`jit.script`, which compiles nothing here."""

from __future__ import annotations

from collections import OrderedDict
from types import MethodType
from typing import Any

from rillflow.nn import Module


def _snapshot(value: Any, copies: dict[int, Module]) -> Any:
    """A copy of modules and their containers, with the same tensors."""
    if isinstance(value, Module):
        if id(value) not in copies:
            copy = copies[id(value)] = object.__new__(type(value))
            vars(copy).update(_snapshot(vars(value), copies))
        return copies[id(value)]
    if isinstance(value, MethodType) and id(value.__self__) in copies:
        return MethodType(value.__func__, copies[id(value.__self__)])
    if type(value) in (dict, OrderedDict):
        return type(value)((key, _snapshot(item, copies)) for key, item in value.items())
    if type(value) in (list, tuple, set):
        return type(value)(_snapshot(item, copies) for item in value)
    return value


def script(obj: Any, *hints: object, **options: object) -> Any:
    """For a module, return a copy that shares its tensors but has its own attributes."""
    if not isinstance(obj, Module) or vars(obj).get("_is_scripted"):
        return obj
    scripted = _snapshot(obj, {})
    vars(scripted)["_is_scripted"] = True
    return scripted
