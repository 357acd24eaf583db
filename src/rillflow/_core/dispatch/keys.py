"""A call's key: all that a composite can learn from its arguments, as a flat list of tokens.

A tensor gives its spec, its need for gradients and its physical layout. Any other value gives
itself, after its type wherever two types' values can be equal, as `1`, `1.0` and `True` are.

A primitive's key is coarser: a number gives only its type, and an attribute gives itself.
Plans lie in a tree of dicts, with a level for each token.
"""

from __future__ import annotations

import struct
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from rillflow._core.device import Device
from rillflow._core.dispatch.overrides import PLAIN_TENSORS
from rillflow._core.dtype import DType
from rillflow._core.spec import Layout, MemoryFormat, Size
from rillflow._core.storage import UNDECIDED
from rillflow._core.tensor import Tensor

ATOMS: set[type] = {int, type(None), type(...), str, DType, Layout, MemoryFormat, Device}
"""The types whose values stand for themselves."""

OPAQUE = object()
"""Stands for any other value. A call that has one gets no plan."""

PLAN = object()
"""Where a node of a tree holds the plan of the key that leads to it."""

NEEDS_GRAD, KEYWORD = object(), object()
SEQUENCES = (tuple, list, Size)
_LONGEST, _DEEPEST = 256, 2
_BOUNDS = {int, type(None)}

Key: TypeAlias = tuple[Any, ...]
Tree: TypeAlias = dict[Any, Any]


def key_of(mode: int, args: Iterable[Any], kwargs: dict[str, Any], for_primitive: bool) -> Key:
    key = _extend([mode], args, for_primitive)
    for name, value in kwargs.items():
        key += KEYWORD, name
        if for_primitive and name != "out":
            key.append(value)
        else:
            _extend(key, (value,), for_primitive)
    return tuple(key)


def _extend(
    key: list[Any], values: Iterable[Any], for_primitive: bool, depth: int = 0
) -> list[Any]:
    for x in values:
        cls = type(x)
        if cls in PLAIN_TENSORS or (for_primitive and isinstance(x, Tensor)):
            if x._view is not None:
                x._view.refresh(x)
            key.append(x._spec)
            if x._requires_grad:
                key.append(NEEDS_GRAD)
            if (layout := x._storage.layout) is not None:
                key.append(layout if layout is UNDECIDED else (layout, x._offset))
        elif cls in SEQUENCES and len(x) <= _LONGEST and depth < _DEEPEST:
            key += cls, len(x)
            _extend(key, x, for_primitive, depth + 1)
        elif for_primitive:
            key.append(cls)
        elif cls in ATOMS:
            key.append(x)
        elif cls is bool:
            key += cls, x
        elif cls is float:
            key += (
                cls,
                x if x > 0 or x < 0 else struct.pack("d", x),
            )  # `==` misjudges zeros and NaN.
        elif cls is slice and _BOUNDS.issuperset(map(type, bounds := (x.start, x.stop, x.step))):
            key += cls, *bounds
        elif isinstance(x, np.number | np.bool_):
            key += cls, x.tobytes()
        else:
            key.append(OPAQUE)
    return key


def _descend(node: Any, tokens: Iterable[Any]) -> Any:
    for token in tokens:
        if (node := node.get(token)) is None:
            break
    return node


def follow(node: Tree, value: Any, for_primitive: bool) -> Tree | None:
    """The node that one argument leads to."""
    return _descend(node, _extend([], (value,), for_primitive))


def find(
    tree: Tree, mode: Any, args: Sequence[Any], kwargs: dict[str, Any], for_primitive: bool
) -> Any:
    """A call's plan, or None. Once there are plans, `native_lookup` takes this function's place."""
    if mode not in tree:
        return None
    return _descend(tree, (*key_of(mode, args, kwargs, for_primitive), PLAN))
