"""Values that are nested in tuples, lists and dicts."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any


def map_leaves(function: Callable[[Any], Any], nest: Any) -> Any:
    """A nest of the same containers, with `function(leaf)` in the place of each leaf."""
    if isinstance(nest, dict):
        entries = {key: map_leaves(function, item) for key, item in nest.items()}
        result = type(nest)(entries) if not hasattr(nest, "default_factory") else entries
        if hasattr(nest, "_metadata"):  # The versions of a state dict's layers.
            vars(result)["_metadata"] = nest._metadata
        return result
    if not isinstance(nest, tuple | list):
        return function(nest)
    items = [map_leaves(function, item) for item in nest]
    return type(nest)(*items) if hasattr(nest, "_fields") else type(nest)(items)


def leaves_of(nest: Any) -> list[Any]:
    if not isinstance(nest, dict | tuple | list):
        return [nest]
    items = nest.values() if isinstance(nest, dict) else nest
    return [leaf for item in items for leaf in leaves_of(item)]


def refilled(nest: Any, leaves: Iterable[Any]) -> Any:
    """The inverse of `leaves_of`: a nest like this one, of other leaves."""
    supply = iter(leaves)
    return map_leaves(lambda _: next(supply), nest)


def aligned(name: str, prefix: Any, nest: Any) -> list[Any]:
    """For each leaf of `nest`, the leaf of `prefix` that stands at its place or above it."""
    if not isinstance(prefix, dict | tuple | list):
        return [prefix] * len(leaves_of(nest))
    keys = _keys(nest)
    if keys is None or set(keys) != set(_keys(prefix) or ()):
        outlines = [map_leaves(lambda _: "*", x) for x in (nest, prefix)]
        raise _Mismatch(f"{name} must be nested like {outlines[0]}, got {outlines[1]}")
    return [leaf for key in keys for leaf in aligned(name, prefix[key], nest[key])]


def _keys(nest: Any) -> list[Any] | None:
    if isinstance(nest, dict):
        return list(nest)
    return list(range(len(nest))) if isinstance(nest, tuple | list) else None


class _Mismatch(ValueError, RuntimeError):
    """Programs catch it as either type, by function."""
