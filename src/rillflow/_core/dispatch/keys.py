"""A call's key: all that a composite can learn from its arguments, as a flat list of tokens.

A tensor gives its spec, its need for gradients and its physical layout. Any other value gives
itself, after its type wherever two types' values can be equal, as `1`, `1.0` and `True` are.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from rillflow._core.device import Device
from rillflow._core.dispatch.overrides import PLAIN_TENSORS
from rillflow._core.dtype import DType
from rillflow._core.spec import Layout, MemoryFormat, Size
from rillflow._core.tensor import Tensor

ATOMS: set[type] = {int, type(None), type(...), str, DType, Layout, MemoryFormat, Device}
"""The types whose values stand for themselves."""

OPAQUE = object()
"""Stands for any other value. A call that has one gets no plan."""

NEEDS_GRAD = object()
KEYWORDS = object()
SEQUENCES = (tuple, list, Size)
_LONGEST = 256
_BOUNDS = (int, type(None))


def key_of(mode: int, args: Iterable[Any], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    key = extend([mode], args)
    return tuple(extend([*key, (KEYWORDS, *kwargs)], kwargs.values()) if kwargs else key)


def add_tensor(key: list[Any], x: Tensor) -> None:
    if x._view is not None:
        x._view.refresh(x)
    key.append(x._spec)
    if x._requires_grad:
        key.append(NEEDS_GRAD)
    if x._storage.layout is not None:
        key.append((x._storage.layout, x._offset))


def extend(key: list[Any], values: Iterable[Any]) -> list[Any]:
    for x in values:
        cls = type(x)
        if cls in ATOMS:
            key.append(x)
        elif cls in PLAIN_TENSORS:
            add_tensor(key, x)
        elif cls is bool:
            key += cls, x
        elif cls is float:
            key += cls, x or str(x)  # The two zeros are equal.
        elif cls in SEQUENCES and len(x) <= _LONGEST:
            key += cls, len(x)
            extend(key, x)
        elif cls is slice:
            bounds = x.start, x.stop, x.step
            is_plain = (
                type(x.start) in _BOUNDS and type(x.stop) in _BOUNDS and type(x.step) in _BOUNDS
            )
            key.append(bounds if is_plain else OPAQUE)
        elif isinstance(x, np.number | np.bool_):
            key += cls, x.tobytes()
        else:
            key.append(OPAQUE)
    return key


def descend(node: dict[Any, Any], values: Iterable[Any]) -> dict[Any, Any]:
    """Follow the values' tokens down a tree of dicts, or raise `KeyError`.

    This is `extend` for every call that has a plan, so it builds no list for the usual values.
    """
    for x in values:
        cls = type(x)
        if cls in PLAIN_TENSORS:
            if x._view is not None:
                x._view.refresh(x)
            node = node[x._spec]
            if x._requires_grad:
                node = node[NEEDS_GRAD]
            if x._storage.layout is not None:
                node = node[x._storage.layout, x._offset]
        elif cls in ATOMS:
            node = node[x]
        elif cls is bool or (cls is float and x):
            node = node[cls][x]
        elif cls in SEQUENCES:
            node = node[cls][len(x)]
            for item in x:
                node = node[item] if type(item) is int else descend(node, (item,))
        else:
            for token in extend([], (x,)):
                node = node[token]
    return node
