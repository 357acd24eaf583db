"""Reshaping, transposing, joining and splitting."""

from __future__ import annotations

import functools
import inspect
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from rillflow._core import sbp, spec
from rillflow._core.annotations import DType, Ints, Shape, Size, Spec, Tensor
from rillflow._core.autograd.graph import attach, edge_of
from rillflow._core.checks import (
    as_int,
    as_ints,
    canonical_dim,
    canonical_dims,
    check_min_rank,
    check_not_negative,
    check_positive,
    check_rank,
    spread_ints,
)
from rillflow._core.dispatch.operator import FLOW, METHOD, PROPERTY, operator
from rillflow._core.dispatch.primitive import primitive
from rillflow._core.dtype import promote_types
from rillflow._core.modes import modes
from rillflow._core.sizes import is_symbolic
from rillflow._ops.shape import views
from rillflow._ops.shape.views import (
    detached_view,
    permute_p,
    replaced,
    resolved_shape,
    slice_p,
    view_p,
)

_MAX_PIECES = 2**28  # More tensors than this would exhaust the memory, slowly.


@operator(FLOW | METHOD)
def reshape(input: Tensor, *sizes: Ints, shape: Ints | None = None) -> Tensor:
    """The same elements in another shape: a view if possible, else a copy. One size may be -1.

    >>> flow.arange(6).reshape(3, 2).t().reshape(-1)
    tensor([0, 2, 4, 1, 3, 5])
    """
    old = input._spec
    new = resolved_shape(spread_ints("shape", sizes, shape), old.numel)
    if old.is_contiguous or math.prod(new) != old.numel or views.view_strides(old, new) is not None:
        if old.example is not None:
            old.copies_by_layout(input, input)
        return view_p(input, shape=new)
    return detached_view(view_p(input.contiguous(), shape=new))


@operator(METHOD)
def resize(input: Tensor, *sizes: Ints) -> Tensor:
    """`reshape`, as older programs call it. Unlike `resize_`, it keeps the number of elements."""
    check_not_negative("sizes", shape := spread_ints("sizes", sizes))
    return reshape(input, shape)


@operator(METHOD, aliases=["resize_as"])
def reshape_as(input: Tensor, other: Tensor) -> Tensor:
    """`reshape` to another tensor's shape."""
    return reshape(input, other._spec.shape)


@operator(METHOD)
def view_as(input: Tensor, other: Tensor) -> Tensor:
    """`view` with another tensor's shape."""
    return view_p(input, shape=other._spec.shape)


@operator(METHOD)
def expand_as(input: Tensor, other: Tensor) -> Tensor:
    """`expand` to another tensor's shape."""
    return views.expand_p(input, shape=other._spec.shape)


@operator(FLOW)
def broadcast_like(
    x: Tensor, like_tensor: Tensor, broadcast_axes: Sequence[int] | None = None
) -> Tensor:
    """OneFlow's copying `expand_as`. `broadcast_axes` are the result's dimensions that `x` lacks.

    >>> flow.broadcast_like(flow.tensor([1, 2]), flow.empty(2, 3), [1])
    tensor([[1, 1, 1],
            [2, 2, 2]])
    """
    shape = like_tensor._spec.shape
    if broadcast_axes is not None:
        axes = canonical_dims(broadcast_axes, len(shape), "broadcast_axes")
        compact = tuple(1 if dim in axes else size for dim, size in enumerate(shape))
        if [n for n in x.shape if n != 1] != [n for n in compact if n != 1]:
            raise RuntimeError(f"x must hold shape {compact}, got {x._spec.shape}")
        x = reshape(x, compact)
    return views.expand_p(x, shape=shape).clone(memory_format=spec.MemoryFormat.contiguous_format)


@operator(FLOW | METHOD)
def is_same_size(input: Tensor, other: Tensor) -> bool:
    """Whether two tensors have one shape."""
    return input._spec.shape == other._spec.shape


@operator(METHOD)
def dim_order(input: Tensor) -> Shape:
    """The dimensions, from the outermost in memory to the innermost.

    >>> flow.zeros(2, 3, 4, 5).contiguous(memory_format=flow.channels_last).dim_order()
    (0, 2, 3, 1)
    """
    own = input._spec
    return tuple(range(own.ndim)) if own.is_contiguous else spec.shared_order(own.shape, [own])


@operator(FLOW | METHOD)
def flatten(input: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    """Merge the dimensions from `start_dim` to `end_dim` into one.

    >>> flow.zeros(2, 3, 4).flatten(1).shape
    rillflow.Size([2, 12])
    """
    shape = input._spec.shape
    start = canonical_dim(start_dim, len(shape), "start_dim")
    end = canonical_dim(end_dim, len(shape), "end_dim")
    if start > end:
        raise RuntimeError(f"start_dim {start_dim} must not come after end_dim {end_dim}")
    if start == end and shape:
        return input
    return reshape(input, (*shape[:start], math.prod(shape[start : end + 1]), *shape[end + 1 :]))


@operator(FLOW | METHOD)
def ravel(input: Tensor) -> Tensor:
    """The elements in one contiguous dimension."""
    return input.contiguous().view(-1)


@operator(FLOW | METHOD)
def unflatten(input: Tensor, dim: int, sizes: Ints) -> Tensor:
    """A view that spreads one dimension over several. One size may be -1."""
    check_min_rank("input", input, 1)
    dim = canonical_dim(dim, input.ndim)
    size = input._spec.shape[dim]
    parts = resolved_shape(as_ints("sizes", sizes), size)
    if not parts or math.prod(parts) != size:
        raise RuntimeError(
            f"sizes must multiply to {size}, the size of dimension {dim}, got {parts}"
        )
    return view_p(input, shape=replaced(input._spec.shape, dim, *parts))


@operator(FLOW | METHOD, aliases=["swapdims"])
def transpose(input: Tensor, dim0: Ints, dim1: int | None = None) -> Tensor:
    """A view with two dimensions exchanged. OneFlow's form, with one sequence, is `permute`."""
    if dim1 is None and isinstance(dim0, Sequence):
        return views.permute(input, dim0)
    ndim = input._spec.ndim
    a, b = canonical_dim(dim0, ndim, "dim0"), canonical_dim(dim1, ndim, "dim1")
    return permute_p(input, dims=tuple([b if d == a else a if d == b else d for d in range(ndim)]))


@operator(FLOW | METHOD)
def swapaxes(input: Tensor, axis0: int, axis1: int) -> Tensor:
    """`transpose`, under NumPy's names."""
    return transpose(input, axis0, axis1)


@operator(FLOW | METHOD)
def t(input: Tensor) -> Tensor:
    """A matrix's transpose, as a view. Vectors and 0-d tensors stay as they are."""
    check_rank("input", input, 0, 1, 2)
    return _reversed_dims(input)


@operator(PROPERTY, name="T")
def _reversed_dims(input: Tensor) -> Tensor:
    """A view with the dimensions reversed."""
    return permute_p(input, dims=tuple(range(input._spec.ndim))[::-1])


@operator(PROPERTY, name="mT")
def _matrix_transpose(input: Tensor) -> Tensor:
    """A view with the last two dimensions exchanged."""
    if (ndim := input._spec.ndim) == 1:
        raise RuntimeError(f"input must hold matrices, got shape {input._spec.shape}")
    return permute_p(input, dims=(*range(ndim - 2), ndim - 1, ndim - 2)) if ndim else input


@operator(FLOW | METHOD, aliases=["moveaxis"])
def movedim(input: Tensor, source: Ints, destination: Ints) -> Tensor:
    """A view with some dimensions moved to new positions, and the rest in their old order."""
    sources = canonical_dims(source, input.ndim, "source")
    places = canonical_dims(destination, input.ndim, "destination")
    if len(sources) != len(places):
        raise RuntimeError(
            f"source and destination must be equally long, got {source} and {destination}"
        )
    moved = dict(zip(places, sources, strict=True))
    rest = (d for d in range(input.ndim) if d not in sources)
    order = tuple(moved[d] if d in moved else next(rest) for d in range(input.ndim))
    return permute_p(input, dims=order)


def _in_place(view: Callable[..., Tensor], name: str) -> None:
    """Publish the form of a view operator that changes its tensor's own metadata."""

    @functools.wraps(view)
    def become(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if modes.grad and input.requires_grad and input.is_leaf:
            raise RuntimeError("a leaf that requires gradients cannot be modified in place")
        result = view(input, *args, **kwargs)
        input._take_payload(result)
        if input._view is not None:
            input._view.chain = result._view.chain  # type: ignore[union-attr]
        if input._node is not None:
            attach(input, edge_of(result))
        return input

    become.__doc__ = f"Like `{name}`, but changes this tensor's own shape and strides."
    operator(METHOD, name=f"{name}_")(become)


for _view in (views.squeeze, views.unsqueeze, views.as_strided, transpose, swapaxes, t):
    _in_place(inspect.unwrap(_view), _view.__name__)
_in_place(inspect.unwrap(transpose), "swapdims")


@operator(FLOW)
def broadcast_shapes(*shapes: Ints) -> Size:
    """The shape that tensors of these shapes broadcast to.

    >>> flow.broadcast_shapes((3, 1), (2,))
    rillflow.Size([3, 2])
    """
    sizes = [as_ints("shapes", shape) for shape in shapes]
    check_not_negative("sizes", tuple(itertools.chain(*sizes)), ValueError)
    return Size(spec.broadcast_shapes(*sizes))


@operator(FLOW)
def broadcast_tensors(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Views of the tensors, all expanded to the shape that they broadcast to."""
    shape = spec.broadcast_shapes(*(x._spec.shape for x in tensors))
    return tuple(x if x._spec.shape == shape else views.expand_p(x, shape=shape) for x in tensors)


def _cat_grad(g: Tensor, pieces_spec: Sequence[Spec], dim: int) -> Sequence[Tensor]:
    return split_with_sizes(g, [piece.shape[dim] for piece in pieces_spec], dim)


def _cat_dtypes(*pieces: Spec, dim: int) -> list[DType]:
    return [functools.reduce(promote_types, {piece.dtype for piece in pieces})] * len(pieces)


def _cat_signatures(*pieces: Spec, dim: int) -> list[sbp.Signature]:
    labels = sbp.labels(pieces[0].ndim, [dim])
    return sbp.signatures([labels] * len(pieces), labels, linear=[range(len(pieces))])


@primitive(grad=_cat_grad, promote=_cat_dtypes, sbp=_cat_signatures)
def cat_p(*pieces: Spec, dim: int) -> Spec:
    first = pieces[0]
    for position, piece in enumerate(pieces):
        check_min_rank(f"tensor {position}", piece, 1)
        if piece.ndim != first.ndim or replaced(piece.shape, dim) != replaced(first.shape, dim):
            raise RuntimeError(
                f"shapes may differ only in dimension {dim}, but tensor 0 has {first.shape} and"
                f" tensor {position} has {piece.shape}"
            )
    shape = replaced(first.shape, dim, sum(piece.shape[dim] for piece in pieces))
    channels_last = all(piece.is_channels_last for piece in pieces)
    return first.new(shape, order=spec.channels_last_order(first.ndim) if channels_last else None)


def check_tensors(tensors: Sequence[Tensor], if_empty: type[Exception] = RuntimeError) -> None:
    if not isinstance(tensors, list | tuple) or not all(isinstance(x, Tensor) for x in tensors):
        raise TypeError("tensors must be a list or tuple of tensors")
    if not tensors:
        raise if_empty("tensors must not be empty")


@operator(FLOW, aliases=["concat", "concatenate"])
def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Join tensors along an existing dimension.

    >>> flow.cat([flow.zeros(2), flow.ones(1)])
    tensor([0., 0., 1.])
    """
    check_tensors(tensors, ValueError)
    model = next((x for x in tensors if x._spec.shape != (0,)), tensors[0])._spec
    if not model.ndim:
        raise RuntimeError("0-d tensors have no dimension to join along; use stack()")
    dim = canonical_dim(dim, model.ndim)
    empty = replaced(model.shape, dim, 0)  # An empty vector goes with tensors of any shape.
    pieces = [view_p(x, shape=empty) if x._spec.shape == (0,) else x for x in tensors]
    return cat_p(*pieces, dim=dim)


@operator(FLOW)
def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Join tensors of one shape along a new dimension.

    >>> flow.stack([flow.zeros(2), flow.ones(2)], 1)
    tensor([[0., 1.],
            [0., 1.]])
    """
    check_tensors(tensors)
    shape = tensors[0]._spec.shape
    for position, x in enumerate(tensors):
        if x._spec.shape != shape:
            raise RuntimeError(
                f"shapes must be equal, but tensor 0 has {shape} and tensor {position} has"
                f" {x._spec.shape}"
            )
    dim = canonical_dim(dim, len(shape) + 1)
    return cat_p(*[views.unsqueeze_p(x, dim=dim) for x in tensors], dim=dim)


def check_piece_count(name: str, count: int) -> None:
    if count > _MAX_PIECES:
        raise RuntimeError(f"{name} must give at most {_MAX_PIECES} pieces, not {count}")


@operator(FLOW | METHOD)
def split_with_sizes(input: Tensor, split_sizes: Sequence[int], dim: int = 0) -> tuple[Tensor, ...]:
    """Views of consecutive pieces of the sizes listed, which must cover the dimension."""
    check_min_rank("input", input, 1)
    dim, sizes = canonical_dim(dim, input.ndim), as_ints("sizes", split_sizes)
    check_not_negative("sizes", sizes)
    if sum(sizes) != (total := input._spec.shape[dim]):
        raise RuntimeError(f"sizes must add up to dimension {dim}'s {total}, got {sizes}")
    spans = zip(itertools.accumulate(sizes, initial=0), sizes, itertools.repeat(1))
    return tuple(slice_p(input, dim=dim, span=span) for span in spans)


@operator(FLOW | METHOD, aliases=["unsafe_split"])
def split(
    tensor: Tensor,
    split_size_or_sections: Ints | None = None,
    dim: int = 0,
    *,
    split_size: Ints | None = None,
) -> tuple[Tensor, ...]:
    """Views of consecutive pieces: of one size (the last may be smaller), or of the sizes listed.

    >>> flow.arange(5).split(2)
    (tensor([0, 1]), tensor([2, 3]), tensor([4]))
    """
    wanted = split_size if split_size_or_sections is None else split_size_or_sections
    if isinstance(wanted, Sequence):
        return split_with_sizes(tensor, wanted, dim)
    check_min_rank("input", tensor, 1)
    size, total = as_int("split_size", wanted), tensor.size(dim)
    (check_positive if total else check_not_negative)("split_size", size)
    whole, rest = divmod(total, size or 1)
    check_piece_count("split_size", whole)
    return split_with_sizes(tensor, [size] * whole + [rest] * (rest > 0 or not whole), dim)


@operator(FLOW | METHOD, aliases=["unsafe_chunk"])
def chunk(input: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    """Views of at most `chunks` pieces of one size; the last may be smaller."""
    check_min_rank("input", input, 1)
    check_positive("chunks", chunks := as_int("chunks", chunks))
    total = input.size(dim)
    if is_symbolic(total) and chunks * (size := -(-total // chunks)) - size < total:
        return split_with_sizes(input, [size] * (chunks - 1) + [total - size * (chunks - 1)], dim)
    if not total:
        check_piece_count("chunks", chunks)
    return split(input, -(-total // chunks) if total else [0] * chunks, dim)


@operator(FLOW | METHOD)
def unbind(input: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    """A view of each position along a dimension."""
    count, dim = input.size(dim), canonical_dim(dim, input.ndim)
    check_piece_count("the dimension's size", count)
    return tuple(views.select_p(input, dim=dim, index=i) for i in range(count))
