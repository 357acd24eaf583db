"""Collation: combining samples into a batch."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from rillflow._core.dtype import float64
from rillflow._core.tensor import Tensor
from rillflow._ops.creation.data import as_tensor, tensor
from rillflow.utils.data._stacking import stacked

Rules: TypeAlias = dict[type | tuple[type, ...], Callable[..., Any]]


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


def collate_tensor_fn(batch: Sequence[Tensor], *, collate_fn_map: Rules | None = None) -> Tensor:
    return stacked([as_tensor(x) if isinstance(x, np.ndarray) else x for x in batch])


def collate_numpy_array_fn(batch: Sequence[Any], *, collate_fn_map: Rules | None = None) -> Tensor:
    if not _is_numeric(batch[0]):
        raise _refusal(f"arrays of {batch[0].dtype}")
    return collate([as_tensor(x) for x in batch], collate_fn_map=collate_fn_map)


def collate_int_fn(batch: Sequence[Any], *, collate_fn_map: Rules | None = None) -> Tensor:
    return tensor(batch)


def collate_float_fn(batch: Sequence[float], *, collate_fn_map: Rules | None = None) -> Tensor:
    return tensor(batch, dtype=float64)


def collate_str_fn(batch: Sequence[str], *, collate_fn_map: Rules | None = None) -> Sequence[str]:
    return batch


default_collate_fn_map: Rules = {
    Tensor: collate_tensor_fn,
    np.ndarray: collate_numpy_array_fn,
    (np.bool_, np.number): collate_int_fn,
    float: collate_float_fn,
    int: collate_int_fn,
    str: collate_str_fn,
    bytes: collate_str_fn,
}
"""What `default_collate` does with each type. Libraries add their own."""


def _refusal(what: str) -> TypeError:
    return TypeError(
        "default_collate: samples must be tensors, numeric arrays, numbers, strings or"
        f" containers of them, not {what}; pass a collate_fn"
    )


def collate(batch: Sequence[Any], *, collate_fn_map: Rules | None = None) -> Any:
    """Combine samples by the rule for their type, or else the first that fits, or by fields."""
    first, rules = batch[0], collate_fn_map or {}
    fitting = (rule for kind, rule in rules.items() if isinstance(first, kind))
    if rule := rules.get(type(first)) or next(fitting, None):
        return rule(batch, collate_fn_map=rules)
    if isinstance(first, str) or not isinstance(first, Mapping | Sequence):
        raise _refusal(type(first).__name__)
    if isinstance(first, Sequence) and len(lengths := set(map(len, batch))) > 1:
        raise RuntimeError(
            f"default_collate: samples must be equally long, got lengths {sorted(lengths)}"
        )
    column = tuple if isinstance(first, Sequence) else list
    return _rebuilt(
        first, lambda key: collate(column(sample[key] for sample in batch), collate_fn_map=rules)
    )


def default_collate(batch: Sequence[Any]) -> Any:
    """Stack samples of one structure, field by field. Strings stay as they are.

    >>> flow.utils.data.default_collate([{"x": 1}, {"x": 2}])
    {'x': tensor([1, 2])}
    """
    return collate(batch, collate_fn_map=default_collate_fn_map)
