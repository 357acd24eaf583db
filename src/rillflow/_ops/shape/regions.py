"""View operators without the sharing: a copy of a region, or a copy with a region replaced."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from rillflow._core.annotations import DType, Ints, MemoryFormat, Tensor
from rillflow._core.batching import writable_with
from rillflow._core.checks import canonical_dim, check_min_rank, check_shape, describe
from rillflow._core.dispatch.operator import FLOW, METHOD, Form, operator
from rillflow._ops.creation.factories import arange
from rillflow._ops.pointwise import complex_numbers
from rillflow._ops.shape import shaping, views

_CONTIGUOUS = MemoryFormat.contiguous_format


def _copying(view: Callable[..., Any], forms: Form = FLOW) -> None:
    """Publish `<view>_copy`."""

    @functools.wraps(inspect.unwrap(view))
    def copied(*args: Any, **kwargs: Any) -> Any:
        result = view(*args, **kwargs)
        if isinstance(result, Tensor):
            return result.clone(memory_format=_CONTIGUOUS)
        return tuple(piece.clone(memory_format=_CONTIGUOUS) for piece in result)

    copied.__doc__ = f"Like `{view.__name__}`, but gives contiguous copies instead of views."
    operator(forms, name=f"{view.__name__}_copy")(copied)


_copying(views.narrow, FLOW | METHOD)
for _view in (
    views.diagonal, views.expand, views.permute, views.select, views.squeeze, views.unfold,
    views.unsqueeze, shaping.split, shaping.t, shaping.transpose, shaping.unbind,
    views.as_strided, shaping.split_with_sizes, complex_numbers.view_as_complex,
    complex_numbers.view_as_real,
):  # fmt: skip
    _copying(_view)


@operator(FLOW)
def alias_copy(input: Tensor) -> Tensor:
    """A contiguous copy."""
    return input.clone(memory_format=_CONTIGUOUS)


@operator(FLOW)
def view_copy(
    input: Tensor, size: Ints | DType | None = None, *, dtype: DType | None = None
) -> Tensor:
    """Like `view`, but gives a contiguous copy, and so takes an input with any strides.

    >>> flow.view_copy(flow.eye(2).t(), [4])
    tensor([1., 0., 0., 1.])
    """
    if (size is None) == (dtype is None):
        raise TypeError("exactly one of size and dtype must be given")
    return views.detached_view(views.view(alias_copy(input), dtype if size is None else size))  # type: ignore[arg-type]


@operator(FLOW)
def slice_copy(
    input: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Tensor:
    """A contiguous copy of `start:end:step` along a dimension."""
    check_min_rank("input", input, 1)
    return alias_copy(views.sliced(input, canonical_dim(dim, input.ndim), slice(start, end, step)))


def _replacing(input: Tensor, src: Tensor, region_of: Callable[[Tensor], Tensor]) -> Tensor:
    result = writable_with(input.clone(), src)
    region = region_of(result)
    check_shape("src", src, region.shape)
    region.copy_(src)
    return result


@operator(FLOW | METHOD)
def select_scatter(input: Tensor, src: Tensor, dim: int, index: int) -> Tensor:
    """A copy of `input` with `src` in the place of `input.select(dim, index)`.

    >>> flow.zeros(2, 2).select_scatter(flow.ones(2), 1, 0)
    tensor([[1., 0.],
            [1., 0.]])
    """
    return _replacing(input, src, lambda x: x.select(dim, index))


@operator(FLOW | METHOD)
def slice_scatter(
    input: Tensor,
    src: Tensor,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Tensor:
    """A copy of `input` with `src` in the place of `start:end:step` along a dimension."""
    check_min_rank("input", input, 1)
    dim = canonical_dim(dim, input.ndim)
    return _replacing(input, src, lambda x: views.sliced(x, dim, slice(start, end, step)))


@operator(FLOW | METHOD)
def diagonal_scatter(
    input: Tensor, src: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Tensor:
    """A copy of `input` with `src` in the place of `input.diagonal(offset, dim1, dim2)`."""
    return _replacing(input, src, lambda x: x.diagonal(offset, dim1, dim2))


@operator(FLOW | METHOD)
def as_strided_scatter(
    input: Tensor, src: Tensor, size: Ints, stride: Ints, storage_offset: int | None = None
) -> Tensor:
    """A copy of `input` with `src` in the place of `input.as_strided(size, stride, ...)`.

    The parts of the window that lie outside `input` are dropped.

    >>> flow.zeros(4).as_strided_scatter(flow.ones(2), [2], [2], 1)
    tensor([0., 1., 0., 1.])
    """
    x = input.contiguous() if input._spec.is_expanded else input._spec.addressable(input)
    window = x.as_strided(size, stride, storage_offset)
    check_shape("src", src, window.shape)
    if not (window.numel() and x.numel()):
        return input.clone()
    if window._spec.is_expanded:
        raise RuntimeError(f"stride must not repeat an element, got {window.stride()}")
    # In a model of the storage, each place says which element of `src` goes there.
    first = min(x.storage_offset(), window.storage_offset())
    ends = [y.storage_offset() + y._spec.span // y.dtype.itemsize for y in (x, window)]
    places = arange(max(ends) - first, device=x.device)
    read, written = (
        places.as_strided(y.shape, y.stride(), y.storage_offset() - first) for y in (x, window)
    )
    numbers = arange(src.numel(), device=x.device)
    sources = places.new_full(places.shape, -1).scatter(0, written.flatten(), numbers).take(read)
    return src.to(x.dtype).take(sources.clamp_min(0)).where(sources >= 0, input)


def _slices(triples: Sequence[Sequence[int | None]]) -> tuple[slice, ...]:
    for triple in triples:
        if not isinstance(triple, Sequence) or len(triple) != 3:
            raise ValueError(f"each slice must be (start, stop, step), got {describe(triple)}")
    return tuple(slice(*triple) for triple in triples)


@operator(FLOW, name="slice")
def _slice(input: Tensor, slice_tup_list: Sequence[Sequence[int | None]]) -> Tensor:
    """OneFlow's slicing, by a (start, stop, step) for each leading dimension.

    >>> flow.slice(flow.arange(5), [(1, None, 2)])
    tensor([1, 3])
    """
    return input[_slices(slice_tup_list)]


@operator(FLOW)
def slice_update(
    input: Tensor, update: Tensor, slice_tup_list: Sequence[Sequence[int | None]]
) -> Tensor:
    """OneFlow's assignment to `slice(input, slice_tup_list)`. Returns `input`, changed in place."""
    region = input[_slices(slice_tup_list)]
    check_shape("update", update, region.shape)
    region.copy_(update)
    return input
