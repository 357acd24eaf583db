"""The `_foreach_*` functions: a tensor method over a list."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import rillflow as flow
from rillflow._core.checks import describe
from rillflow._core.tensor import Tensor
from rillflow._tensor.foreach import method_at_once

_METHODS = """abs acos add addcdiv addcmul asin atan ceil clamp_max clamp_min clone copy cos cosh
    div erf erfc exp expm1 floor frac lerp lgamma log log10 log1p log2 max maximum minimum mm mul
    neg norm pow reciprocal round rsqrt sigmoid sign sin sinh sqrt sub tan tanh trunc zero"""
_OPERANDS = "tensor1 tensor2 tensors1 other exponent src scalar scalars weight weights"


def _call(method: str, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if method.startswith("addc") and len(args) == 3:
        args, kwargs = args[:-1], {"value": args[-1]}
    if method == "norm" and "ord" in kwargs:
        kwargs["p"] = kwargs.pop("ord")
    # These take numbers too, and have in-place forms, which the methods of their names do not.
    method = method.replace("maximum", "clamp_min").replace("minimum", "clamp_max")
    return getattr(tensor, method)(*args, **kwargs)


def _foreach(method: str, tensors: Any, *args: Any, **kwargs: Any) -> Any:
    """Arguments that are lists give an item to each call."""
    args += tuple(kwargs.pop(name) for name in _OPERANDS.split() if name in kwargs)
    if method == "pow" and isinstance(tensors, int | float | complex):
        return tuple(flow.pow(tensors, exponent) for exponent in args[0])
    if not isinstance(tensors, list | tuple):
        raise TypeError(f"_foreach_{method}: expected a list of tensors, not {describe(tensors)}")
    if method.startswith("addc") and len(args) == 3 and isinstance(args[2], Tensor):
        args = *args[:2], args[2].tolist()  # A factor for each call.
    columns = [a if isinstance(a, list | tuple) else [a] * len(tensors) for a in args]
    if any(len(column) != len(tensors) for column in columns):
        lengths = [len(tensors), *map(len, columns)]
        raise RuntimeError(f"_foreach_{method}: the lists must be equally long, got {lengths}")
    if (together := method_at_once(method, tensors, *args, **kwargs)) is not None:
        return tensors if method.endswith("_") else tuple(together)
    results = tuple(_call(method, *row, **kwargs) for row in zip(tensors, *columns, strict=True))
    return tensors if method.endswith("_") else results


def grouped(
    tensorlistlist: Sequence[Sequence[Tensor | None]], with_indices: bool = False
) -> dict[tuple[flow.device, flow.dtype], tuple[list[list[Tensor | None]], list[int]]]:
    """Parallel lists, split by the device and dtype in the first. An empty list stays empty."""
    groups: dict[Any, tuple[list[list[Tensor | None]], list[int]]] = {}
    for index, first in enumerate(tensorlistlist[0]):
        if first is None:
            raise RuntimeError("_group_tensors_by_device_and_dtype: the first list has a None")
        lists, indices = groups.setdefault(
            (first.device, first.dtype), ([[] for _ in tensorlistlist], [])
        )
        for chosen, given in zip(lists, tensorlistlist, strict=True):
            chosen.extend([given[index]] if given else [])
        indices.extend([index] * with_indices)
    return groups


FUNCTIONS = {
    f"_foreach_{name}{suffix}": partial(_foreach, name + suffix)
    for name in _METHODS.split()
    for suffix in ("", "_")
    if name + suffix not in ("clone_", "max_", "mm_")
}
