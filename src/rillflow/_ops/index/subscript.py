"""`tensor[...]`. Integers, slices and None make a view; tensors and lists then pick from it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from rillflow._core.annotations import Layout, Operand, Tensor
from rillflow._core.batching import writable_with
from rillflow._core.checks import as_number, describe
from rillflow._core.dispatch import mutation
from rillflow._core.dispatch.operator import EVERYWHERE, METHOD, operator
from rillflow._core.dispatch.plans import Plans
from rillflow._core.dtype import Kind, bool_, computing_dtype, int32, int64, uint8
from rillflow._core.sizes import SymInt
from rillflow._ops.creation.data import tensor
from rillflow._ops.index.indexing import at_least_1d, index_p, index_put_p, nonzero_p
from rillflow._ops.shape.views import alias, select_p, sliced, unsqueeze_p

_EVERYTHING = slice(None)
_MASKS = (bool_, uint8)


def _normalised(item: Any, input: Tensor) -> Any:
    """An int, a slice, None, `...`, a mask or a tensor of positions."""
    if item is None or item is Ellipsis or type(item) in (int, slice, SymInt):
        return item
    if isinstance(item, bool | np.bool_ | np.ndarray | list | tuple | range):
        item = tensor(item, device=input.device)
        # Unlike in a tensor, floats are truncated here: `np.append([], 1)` makes them by accident.
        if item.dtype not in _MASKS and not item.dtype.is_complex:
            item = item.to(int64)
    if not isinstance(item, Tensor):
        if hasattr(item, "__index__"):
            return item.__index__()
        raise IndexError(
            "an index must be an integer, a slice, None, ..., a list or a tensor,"
            f" not {describe(item)}"
        )
    if item.dtype in _MASKS:
        return item.to(bool_)
    if not item.ndim and item.dtype._kind is Kind.INTEGER:
        return item.to(int64) if item._spec.axes else item.__index__()
    if item.dtype not in (int64, int32):
        raise IndexError(f"an index tensor must be int64, int32 or bool, got {item.dtype}")
    return item


def _dimensions_used(item: Any) -> int:
    if isinstance(item, Tensor) and item.dtype is bool_:
        return item.ndim
    return item is not None and item is not Ellipsis


def _is_tuple_in_disguise(index: Any) -> bool:
    """Whether a list stands for a tuple of indices, as in `x[[rows, columns]]`."""
    if type(index) is not list or len(index) >= 32:
        return False
    nested = Tensor | slice | Sequence | np.ndarray
    return any(item is None or item is Ellipsis or isinstance(item, nested) for item in index)


def _parse(input: Tensor, index: Any) -> tuple[Tensor, dict[int, Tensor]]:
    """The view that an index's basic part gives, and the index tensors by their first dimension."""
    items = index if isinstance(index, tuple) or _is_tuple_in_disguise(index) else (index,)
    items = [_normalised(item, input) for item in items]
    unmentioned = input.ndim - sum(map(_dimensions_used, items))
    if unmentioned < 0:
        raise IndexError(
            f"{input.ndim - unmentioned} indices are too many for shape {input._spec.shape}"
        )
    view, dim, pickers, mapped = input, 0, {}, []
    for item in items:
        if type(item) is int or type(item) is SymInt:
            view = select_p(view, dim=dim, index=item)
            continue
        if item is Ellipsis:
            dim, unmentioned = dim + unmentioned, 0
            continue
        if type(item) is slice:
            view = view if item == _EVERYTHING else sliced(view, dim, item)
        elif item is None:
            view = unsqueeze_p(view, dim=dim)
        elif not item.ndim and item.dtype is not bool_:
            view = view.movedim(dim, -1)
            mapped.append(item)
            continue
        elif not item.ndim:  # A single flag adds a dimension, and keeps or empties it.
            view, item = unsqueeze_p(view, dim=dim), item.unsqueeze(0)
            item = item if len(items) == 1 else item.nonzero().flatten()
        if isinstance(item, Tensor):
            pickers[dim] = item
            if item.dtype is bool_ and (covered := view.shape[dim : dim + item.ndim]) != item.shape:
                raise IndexError(
                    f"a mask of shape {item._spec.shape} does not match the sizes"
                    f" {tuple(covered)} that it indexes"
                )
        dim += _dimensions_used(item) or 1
    return _with_mapped(view, pickers, mapped) if mapped else (view, pickers)


def _with_mapped(
    view: Tensor, pickers: dict[int, Tensor], mapped: Sequence[Tensor]
) -> tuple[Tensor, dict[int, Tensor]]:
    """Under `vmap`, integers that differ between examples index the view's last dimensions.

    They join the index tensors, where they leave the result's dimensions in order.
    """
    first, count = min(pickers, default=0), len(mapped)
    view = view.movedim(tuple(range(-count, 0)), tuple(range(first, first + count)))
    return view, dict(enumerate(mapped, first)) | {dim + count: x for dim, x in pickers.items()}


def _gathered(
    view: Tensor, pickers: dict[int, Tensor], counts: Sequence[int] = ()
) -> tuple[Tensor, int, list[Tensor]]:
    """Masks become positions, and indexed dimensions that are apart move to the front.

    `counts` may have the number of true elements of every mask.
    """
    masks = [dim for dim, picker in pickers.items() if picker.dtype is bool_]
    if len(counts) != len(masks):
        counts = [int(pickers[dim].sum()) for dim in masks]
    positions: dict[int, Tensor] = {}
    for dim, picker in pickers.items():
        per_dimension: Sequence[Tensor] = [picker]
        if dim in masks:
            per_dimension = nonzero_p(picker, count=counts[masks.index(dim)]).unbind(1)
        positions.update(enumerate(per_dimension, dim))
    dims = list(positions)
    if dims[-1] - dims[0] + 1 == len(dims):
        return view, dims[0], list(positions.values())
    return view.movedim(dims, range(len(dims))), 0, list(positions.values())


def _selected(args: Sequence[Any], keywords: object = None) -> Tensor:
    input, index, *counts = args
    view, pickers = _parse(input, index)
    if not pickers:
        return alias(input) if view is input else view
    view, dim, positions = _gathered(view, pickers, counts)
    return index_p(view, *positions, dim=dim, wrap=True)


_selected_by_masks = Plans("masked_subscript", _selected)


@operator(METHOD)
def __getitem__(input: Tensor, index: Any) -> Tensor:
    if type(index) is int:
        return select_p(input, dim=0, index=index)
    args = [input, index]
    for x in index if type(index) is tuple else (index,):
        if isinstance(x, Tensor) and x._spec.dtype is bool_ and x._spec.ndim:
            args.append(x.sum().item())  # With the counts known, the rest can have a plan.
    return _selected_by_masks.run(args) if len(args) > 2 else _selected(args)


def _without_leading_ones(values: Tensor, ndim: int) -> Tensor:
    while values.ndim > ndim and values.shape[0] == 1:
        values = values.squeeze(0)
    return values


def _spares_a_wait(view: Tensor, picker: Tensor, values: Tensor) -> bool:
    """Whether this is a mask on a GPU, whose elements the host would have to wait for to count."""
    is_mask = picker.dtype is bool_ and picker.numel() > 0 and not picker._spec.axes
    is_there = view._spec.device._backend.has_device_memory and picker.device == view.device
    return is_mask and is_there and values.dtype is view.dtype and values.device == view.device


def _put(view: Tensor, pickers: dict[int, Tensor], values: Tensor, accumulate: bool) -> None:
    (dim, picker), *others = pickers.items()
    if not (others or accumulate) and picker.dtype is bool_ and values.numel() == 1:
        mask = picker[(..., *[None] * (view.ndim - dim - picker.ndim))]
        view.masked_fill_(
            mask.to(view.device) if view.device._backend.has_device_memory else mask,
            values.reshape(()),
        )
        return
    counts = []
    if not others and _spares_a_wait(view, picker, values):
        # The values tell how many elements the mask must have, and the kernel checks that.
        rank = view.ndim - dim - picker.ndim
        count = values.shape[-rank - 1] if values.ndim > rank else 1
        if count == 1 and not accumulate and values.ndim <= rank + 1:
            values = values.expand(1, *view.shape[view.ndim - rank :])
            view.copy_(values.where(picker[(..., *[None] * rank)], view))
            return
        counts = [count] * (count > 1)
    view, dim, positions = _gathered(view, pickers, counts)
    if mutation.shares_memory(values, view):
        values = values.clone()
    positions = [p.clone() if mutation.shares_memory(p, view) else p for p in positions]
    index_put_p(view, values, *positions, dim=dim, wrap=True, accumulate=accumulate, out=view)


def _element(value: Any, input: Tensor) -> Tensor:
    """A number in the tensor's dtype. In half precision, as for a mask of -1e9, it may overflow."""
    if isinstance(value, np.ndarray | Sequence):
        raise TypeError(f"the value must be a tensor or a number, not {describe(value)}")
    number = as_number("the value", value)
    return input.new_full((), number, dtype=computing_dtype(input.dtype)).to(input.dtype)


@operator(METHOD)
def __setitem__(input: Tensor, index: Any, value: Operand) -> None:
    if input._spec.layout is not Layout.strided:
        raise NotImplementedError("a sparse tensor's parts are copies; convert it with to_dense()")
    view, pickers = _parse(input, index)
    values = value if isinstance(value, Tensor) else _element(value, input)
    if pickers:
        _put(view, pickers, _without_leading_ones(values, 0), accumulate=False)
    elif not values.ndim:
        view.fill_(values)
    else:
        view.copy_(_without_leading_ones(values, view.ndim))


@operator(METHOD)
def __delitem__(input: Tensor, index: Any) -> None:
    raise TypeError("a tensor's size is fixed; select the elements to keep instead")


@operator(EVERYWHERE)
def index_put(
    input: Tensor,
    indices: Sequence[Tensor],
    values: Tensor,
    accumulate: bool = False,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """`input` with `values` written at `input[indices]`, or added there.

    >>> flow.zeros(3).index_put((flow.tensor([0, 0]),), flow.ones(2), accumulate=True)
    tensor([2., 0., 0.])
    """
    if not indices:
        raise IndexError("indices must not be empty")
    result = writable_with(input.clone(), *indices, values) if out is None else out
    # As a vector of one, a 0-d position stays an index tensor, and its value is not read here.
    view, pickers = _parse(result, tuple(map(at_least_1d, indices)))
    _put(view, pickers, values, accumulate)
    return result
