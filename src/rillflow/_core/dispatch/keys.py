"""A call's key: all that a composite can learn from its arguments, as a flat list.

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

ATOMS: set[type] = {int, type(None), type(...), str, DType, Layout, MemoryFormat, Device}
"""The types whose values stand for themselves."""

OPAQUE = object()
"""Stands for any other value. A call that has one gets no plan."""

SEQUENCES = (tuple, list, Size)
_LONGEST = 256


def extend(key: list[Any], values: Iterable[Any]) -> None:
    for x in values:
        cls = type(x)
        if cls in ATOMS:
            key.append(x)
        elif cls in PLAIN_TENSORS:
            if x._view is not None:
                x._view.refresh(x)
            layout = x._storage.layout
            key += x._spec, x._requires_grad, layout and (layout, x._offset)
        elif cls is bool:
            key += cls, x
        elif cls is float:
            key += cls, x or str(x)  # The two zeros are equal.
        elif cls in SEQUENCES and len(x) <= _LONGEST:
            key += cls, len(x)
            extend(key, x)
        elif cls is slice:
            key.append(cls)
            bounds = x.start, x.stop, x.step
            for bound in bounds:
                key.append(bound if bound is None or type(bound) is int else OPAQUE)
        elif isinstance(x, np.number | np.bool_):
            key += cls, x.tobytes()
        else:
            key.append(OPAQUE)
