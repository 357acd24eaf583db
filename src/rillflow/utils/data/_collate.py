"""Collation: combining samples into a batch."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np

from rillflow._core.dtype import float64
from rillflow._core.tensor import Tensor
from rillflow._ops.creation.data import as_tensor, tensor
from rillflow.utils.data._stacking import stacked


def _is_numeric(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.generic) and value.dtype.kind not in "SUO"


def _like(model: Any, contents: Any) -> Any:
    try:
        return type(model)(contents)
    except TypeError:  # Such as a range, which cannot hold just anything.
        return contents


def _rebuilt(model: Any, field: Callable[[Any], Any]) -> Any:
    """A container like `model`, with `field(key)` for each of its keys or positions."""
    if isinstance(model, Mapping):
        fields = {key: field(key) for key in model}
        if not isinstance(model, MutableMapping):
            return _like(model, fields)
        (result := copy.copy(model)).update(fields)
        return result
    values = [field(i) for i in range(len(model))]
    if isinstance(model, tuple):
        return type(model)(*values) if hasattr(model, "_fields") else values
    return _like(model, values)


def default_convert(data: Any) -> Any:
    """One sample, with its NumPy arrays as tensors."""
    if _is_numeric(data):
        return as_tensor(data)
    if isinstance(data, Mapping | Sequence) and not isinstance(data, str | bytes):
        return _rebuilt(data, lambda key: default_convert(data[key]))
    return data


def default_collate(batch: Sequence[Any]) -> Any:
    """Stack samples of one structure, field by field. Strings stay as they are.

    >>> flow.utils.data.default_collate([{"x": 1}, {"x": 2}])
    {'x': tensor([1, 2])}
    """
    first = batch[0]
    if isinstance(first, Tensor) or (_is_numeric(first) and isinstance(first, np.ndarray)):
        return stacked([x if isinstance(x, Tensor) else as_tensor(x) for x in batch])
    if _is_numeric(first) or isinstance(first, int | float):
        return tensor(batch, dtype=float64 if isinstance(first, float) else None)
    if isinstance(first, str | bytes):
        return batch
    if not isinstance(first, Mapping | Sequence):
        raise TypeError(
            "default_collate: samples must be tensors, numeric arrays, numbers, strings or"
            f" containers of them, not {type(first).__name__}; pass a collate_fn"
        )
    if isinstance(first, Sequence) and len(lengths := set(map(len, batch))) > 1:
        raise RuntimeError(
            f"default_collate: samples must be equally long, got lengths {sorted(lengths)}"
        )
    column = tuple if isinstance(first, Sequence) else list
    return _rebuilt(first, lambda key: default_collate(column(sample[key] for sample in batch)))
