"""`jit.script`, which compiles nothing here."""

from __future__ import annotations

from collections import OrderedDict
from types import MethodType, UnionType
from typing import Any, Union, get_args, get_origin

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


def has_type(obj: Any, target_type: Any) -> bool:
    """`isinstance`, which also looks into containers, for a type such as `list[Tensor]`."""
    origin, parts = get_origin(target_type), get_args(target_type)
    if isinstance(target_type, tuple) or origin in (Union, UnionType):
        return any(has_type(obj, option) for option in parts or target_type)
    if not isinstance(obj, origin or target_type):
        return False
    if origin is dict and parts:
        return all(has_type(pair, tuple[parts]) for pair in obj.items())  # type: ignore[valid-type]
    if origin is tuple and parts and parts[-1] is not ...:
        return len(obj) == len(parts) and all(map(has_type, obj, parts))
    return not parts or all(has_type(item, parts[0]) for item in obj)
