"""View primitives, which give other metadata for the same memory, and their operators."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from rillflow._core import folds, sbp
from rillflow._core.annotations import DType, Ints, Shape, Spec, Tensor
from rillflow._core.autograd.patch import Patch, region
from rillflow._core.checks import (
    as_int,
    as_ints,
    canonical_dim,
    canonical_dims,
    check_min_rank,
    check_not_negative,
    check_positive,
    describe,
    spread_ints,
)
from rillflow._core.dispatch.call import Window
from rillflow._core.dispatch.operator import FLOW, METHOD, operator
from rillflow._core.dispatch.primitive import Primitive, primitive
from rillflow._core.dtype import Kind, as_dtype, int64
from rillflow._core.sizes import SymInt, hint, sym_max, sym_min
from rillflow._core.spec import broadcast_strides, dense_strides, make_spec
from rillflow._ops.creation.factories import arange, check_strides


def replaced(values: Sequence[Any], dim: int, *new: Any) -> tuple[Any, ...]:
    """`values` with the entry at `dim` replaced by any number of others."""
    return (*values[:dim], *new, *values[dim + 1 :])


def detached_view(view: Tensor) -> Tensor:
    """A view of a temporary that nobody else can reach, which therefore need not act as one."""
    view._view = None
    return view


def _moving(x: Sequence[Any], out: Sequence[Any]) -> list[sbp.Signature]:
    """The signatures of a primitive that only moves or drops one operand's elements."""
    return sbp.signatures([x], out, linear=[(0,)])


def _patch(g: Tensor, x: Spec, view: Primitive[Tensor], **attrs: Any) -> Patch:
    """The gradient of a view's operand: `g` in the view's place, and zero elsewhere."""
    return Patch(g, region(x.shape, view, **attrs))


def view_strides(x: Spec, shape: Shape) -> Shape | None:
    """The strides that lay `shape` over the same elements in the same order, if any do."""
    if x.example is not None:
        x, shape = x.example, tuple(map(hint, shape))
    if x.numel == 0 or not x.ndim:
        return x.strides if shape == x.shape else dense_strides(shape, range(len(shape)))
    strides: list[int] = []
    remaining, run, filled, step = list(shape), 1, 1, x.strides[-1]
    for dim in reversed(range(x.ndim)):  # New dimensions must divide up each evenly spaced run.
        run *= x.shape[dim]
        if dim and (x.shape[dim - 1] == 1 or x.strides[dim - 1] == run * step):
            continue
        while remaining and (filled < run or remaining[-1] == 1):
            strides.append(filled * step)
            filled *= remaining.pop()
        if filled != run:
            return None
        run, filled, step = 1, 1, x.strides[dim - 1]
    return tuple(reversed(strides))


def _view_signatures(x: Spec, *, shape: Shape) -> list[sbp.Signature]:
    """A split survives between dimensions that have equally many elements before them."""

    def starts(sizes: Shape) -> dict[int, int]:
        return {math.prod(sizes[:dim]): dim for dim, size in enumerate(sizes) if size > 1}

    old, new = starts(x.shape), starts(shape)
    pairs = [(old[start], new[start]) for start in old if start in new and x.numel]
    return _moving((), ()) + [
        sbp.Signature(
            (sbp.Split(a),),
            (sbp.Split(b),),
            0 if x.shape[a] == shape[b] else math.gcd(x.shape[a], shape[b]),
        )
        for a, b in pairs
    ]


@primitive(
    grad=(lambda g, x_spec: g.reshape(x_spec.shape),), sbp=_view_signatures, batch=folds.leading
)
def view_p(x: Spec, *, shape: Shape) -> Window:
    if math.prod(shape) != x.numel:
        raise RuntimeError(f"shape {shape} does not hold the input's {x.numel} elements")
    strides = view_strides(x, shape)
    if strides is None:
        raise RuntimeError(
            f"shape {x.shape} with strides {x.strides} cannot be viewed as {shape};"
            " reshape() copies where it must"
        )
    return Window(x.restrided(shape, strides))


@primitive(
    sbp=lambda x, dtype: sbp.signatures([labels := sbp.labels(x.ndim, [x.ndim - 1])], labels),
    batch=folds.leading,
)
def view_dtype_p(x: Spec, *, dtype: DType) -> Window:
    old, new = x.dtype.itemsize, dtype.itemsize
    if old == new:
        return Window(make_spec(x.shape, dtype, x.device, x.strides))
    check_min_rank("input", x, 1)
    if x.strides[-1] != 1 or any(n * old % new for n in (x.shape[-1], *x.strides[:-1])):
        raise RuntimeError(
            f"to become {dtype}, rows must be contiguous and a multiple of {new} bytes long and"
            f" apart; got shape {x.shape} and strides {x.strides} of {x.dtype}"
        )
    shape = (*x.shape[:-1], x.shape[-1] * old // new)
    strides = (*(n * old // new for n in x.strides[:-1]), 1)
    return Window(make_spec(shape, dtype, x.device, strides))


def resolved_shape(shape: Shape, numel: int) -> Shape:
    """A shape with its one -1, if it has any, worked out."""
    negative = [dim for dim, size in enumerate(shape) if size < 0]
    if not negative:
        return shape
    if len(negative) > 1 or shape[negative[0]] != -1:
        raise RuntimeError(f"shape must have no negative size but a single -1, got {shape}")
    known = -math.prod(shape)
    if known == 0 or numel % known:
        raise RuntimeError(f"no single size for -1 makes shape {shape} hold {numel} elements")
    return replaced(shape, negative[0], numel // known)


@operator(METHOD)
def view(
    input: Tensor, *shape: Ints | DType, size: Ints | None = None, dtype: DType | None = None
) -> Tensor:
    """The same memory under another shape, or as another dtype. One size may be -1.

    >>> flow.arange(6).view(2, -1)
    tensor([[0, 1, 2],
            [3, 4, 5]])
    """
    if len(shape) == 1 and isinstance(shape[0], DType):
        dtype = shape[0]
    if dtype is None:
        wanted = spread_ints("shape", shape, size)
        return view_p(input, shape=resolved_shape(wanted, input._spec.numel))
    if input._offset % as_dtype(dtype).itemsize:
        raise RuntimeError(
            f"to become {dtype}, input must start at a multiple of {dtype.itemsize} bytes"
        )
    return alias(input) if dtype is input.dtype else view_dtype_p(input, dtype=dtype)


def alias(input: Tensor) -> Tensor:
    """A view of the whole tensor."""
    return permute_p(input, dims=tuple(range(input.ndim)))


@primitive(
    grad=(lambda g, dims: permute_p(g, dims=tuple(map(dims.index, range(len(dims))))),),
    sbp=lambda x, dims: _moving(sbp.labels(x.ndim), dims),
    batch=lambda call: folds.leading(call, dims=(0, *folds.shifted(call.attrs["dims"]))),
)
def permute_p(x: Spec, *, dims: Shape) -> Window:
    if len(dims) != x.ndim:
        raise RuntimeError(f"dims must name all {x.ndim} of the input's dimensions, got {dims}")
    return Window(x.restrided([x.shape[dim] for dim in dims], [x.strides[dim] for dim in dims]))


@operator(FLOW | METHOD)
def permute(input: Tensor, *order: Ints, dims: Ints | None = None) -> Tensor:
    """A view with the dimensions in another order.

    >>> flow.zeros(2, 3, 4).permute(2, 0, 1).shape
    rillflow.Size([4, 2, 3])
    """
    given = spread_ints("dims", order, dims)
    return permute_p(input, dims=canonical_dims(given, input.ndim, "dims"))


@primitive(
    grad=(lambda g: g,),
    sbp=lambda x, shape: _moving(sbp.broadcast_labels(x.shape, shape), sbp.labels(len(shape))),
    batch=lambda call: folds.broadcasting(call, shape=(call.size, *call.attrs["shape"])),
)
def expand_p(x: Spec, *, shape: Shape) -> Window:
    extra = len(shape) - x.ndim
    if extra < 0 or any(
        size not in (1, goal) for size, goal in zip(x.shape, shape[extra:], strict=True)
    ):
        raise RuntimeError(
            f"shape {x.shape} cannot be expanded to {shape}: only sizes of 1 can grow"
        )
    strides = list(broadcast_strides(x.shape, x.strides, shape))
    for dim in reversed(range(extra if x.ndim else 0)):
        strides[dim] = shape[dim + 1] * strides[dim + 1] if shape[dim] == 1 else 0
    return Window(x.restrided(shape, strides))


@operator(METHOD | FLOW)
def expand(input: Tensor, *sizes: Ints, size: Ints | None = None) -> Tensor:
    """A view that repeats dimensions of size 1, and adds new ones in front. -1 keeps a size.

    >>> flow.tensor([1, 2]).expand(2, -1)
    tensor([[1, 2],
            [1, 2]])
    """
    shape = spread_ints("size", sizes, size)
    if -1 in shape:
        kept = enumerate(shape, input.ndim - len(shape))
        shape = tuple(input._spec.shape[dim] if n == -1 and dim >= 0 else n for dim, n in kept)
    return expand_p(input, shape=shape)


@operator(FLOW | METHOD)
def broadcast_to(
    input: Tensor, *sizes: Ints, size: Ints | None = None, shape: Ints | None = None
) -> Tensor:
    """`expand`, under NumPy's name."""
    return expand(input, *sizes, size=size if shape is None else shape)


@primitive(
    grad=(lambda g, x_spec, dim, span: _patch(g, x_spec, slice_p, dim=dim, span=span),),
    sbp=lambda x, dim, span: _moving(labels := sbp.labels(x.ndim, [dim]), labels),
)
def slice_p(x: Spec, *, dim: int, span: tuple[int, int, int]) -> Window:
    """`span` is the first position, the count and the step, all within bounds."""
    start, length, step = span
    stride = x.strides[dim] * (step if length > 1 else min(step, 2**31))  # A lone step may be huge.
    spec = x.restrided(replaced(x.shape, dim, length), replaced(x.strides, dim, stride))
    return Window(spec, start * x.strides[dim])


def _position(bound: int, size: int) -> int:
    """A slice's bound, counted from the front."""
    return sym_max(bound + size, 0) if bound < 0 else sym_min(bound, size)


def _symbolic_span(span: slice, size: int) -> tuple[int, int, int]:
    """What `slice.indices` would give, which takes only plain integers."""
    start = 0 if span.start is None else _position(as_int("start", span.start), size)
    stop = size if span.stop is None else _position(as_int("stop", span.stop), size)
    step = 1 if span.step is None else int(span.step)
    return start, (sym_max(stop - start, 0) + step - 1) // step, step


def sliced(input: Tensor, dim: int, span: slice) -> Tensor:
    """Python's slicing along one dimension."""
    if span.step is not None:
        check_positive("a slice's step", as_int("a slice's step", span.step), ValueError)
    size = input._spec.shape[dim]
    if SymInt in (type(size), type(span.start), type(span.stop)):
        return slice_p(input, dim=dim, span=_symbolic_span(span, size))
    try:
        start, stop, step = span.indices(size)
    except TypeError:
        raise TypeError(
            "a slice's bounds must be integers or None,"
            f" got {describe(span.start)} and {describe(span.stop)}"
        ) from None
    return slice_p(input, dim=dim, span=(start, len(range(start, stop, step)), step))


@operator(FLOW | METHOD)
def narrow(input: Tensor, dim: int, start: int | Tensor, length: int) -> Tensor:
    """A view of `length` positions along a dimension, from `start`.

    >>> flow.arange(5).narrow(0, 1, 3)
    tensor([1, 2, 3])
    """
    check_min_rank("input", input, 1)
    dim = canonical_dim(dim, input.ndim)
    if isinstance(start, Tensor) and (start.ndim or start.dtype._kind is not Kind.INTEGER):
        given = f"{start.dtype} of shape {start._spec.shape}"
        raise RuntimeError(f"a tensor as start must be a 0-d integer, got {given}")
    start, length = as_int("start", start), as_int("length", length)
    size = input._spec.shape[dim]
    if not -size <= start <= size:
        raise IndexError(f"start must be from {-size} to {size}, got {start}")
    start += size if start < 0 else 0
    if not 0 <= length <= size - start:
        raise RuntimeError(
            f"length must be from 0 to the {size - start} positions that remain, got {length}"
        )
    return slice_p(input, dim=dim, span=(start, length, 1))


@primitive(
    grad=(lambda g, x_spec, dim, index: _patch(g, x_spec, select_p, dim=dim, index=index),),
    sbp=lambda x, dim, index: _moving(labels := sbp.labels(x.ndim, [dim]), replaced(labels, dim)),
)
def select_p(x: Spec, *, dim: int, index: int) -> Window:
    if not x.ndim:
        raise IndexError("a 0-d tensor has no dimension to index; item() gives its value")
    if not -x.shape[dim] <= index < x.shape[dim]:
        raise IndexError(
            f"index {index} is out of range for dimension {dim}, of size {x.shape[dim]}"
        )
    spec = x.restrided(replaced(x.shape, dim), replaced(x.strides, dim))
    return Window(spec, index % x.shape[dim] * x.strides[dim])


@operator(FLOW | METHOD)
def select(input: Tensor, dim: int, index: int) -> Tensor:
    """A view of one position along a dimension, without that dimension."""
    return select_p(input, dim=canonical_dim(dim, input.ndim), index=as_int("index", index))


@primitive(
    grad=(lambda g, dim: squeeze_p(g, dims=(dim,)),),
    sbp=lambda x, dim: _moving(labels := sbp.labels(x.ndim), [*labels[:dim], None, *labels[dim:]]),
)
def unsqueeze_p(x: Spec, *, dim: int) -> Window:
    stride = x.shape[dim] * x.strides[dim] if dim < x.ndim else 1
    shape = (*x.shape[:dim], 1, *x.shape[dim:])
    return Window(x.restrided(shape, (*x.strides[:dim], stride, *x.strides[dim:])))


@operator(FLOW | METHOD)
def unsqueeze(input: Tensor, dim: int) -> Tensor:
    """A view with a new dimension of size 1."""
    return unsqueeze_p(input, dim=canonical_dim(dim, input._spec.ndim + 1))


@primitive(
    grad=(lambda g, x_spec: g.reshape(x_spec.shape),),
    sbp=lambda x, dims: _moving(
        sbp.labels(x.ndim, dims), [d for d in range(x.ndim) if d not in dims]
    ),
)
def squeeze_p(x: Spec, *, dims: Shape) -> Window:
    kept = [dim for dim in range(x.ndim) if dim not in dims]
    return Window(x.restrided([x.shape[dim] for dim in kept], [x.strides[dim] for dim in kept]))


@operator(FLOW | METHOD)
def squeeze(input: Tensor, *dims: Ints, dim: Ints | None = None) -> Tensor:
    """A view without the dimensions of size 1: all of them, or those among `dim`."""
    everywhere = dim is None and dims in ((), (None,))
    given = range(input.ndim) if everywhere else spread_ints("dim", dims, dim)
    chosen = canonical_dims(given, input.ndim)
    return squeeze_p(input, dims=tuple(d for d in chosen if input._spec.shape[d : d + 1] == (1,)))


@primitive(
    grad=(lambda g, x_spec, dims, offset: _patch(g, x_spec, diagonal_p, dims=dims, offset=offset),),
    sbp=lambda x, dims, offset: _moving(
        sbp.labels(x.ndim, dims), [*(d for d in range(x.ndim) if d not in dims), None]
    ),
)
def diagonal_p(x: Spec, *, dims: Shape, offset: int) -> Window:
    check_min_rank("input", x, 2)
    rows, columns = dims
    skipped = max(-offset, 0), max(offset, 0)
    length = sym_max(0, sym_min(x.shape[rows] - skipped[0], x.shape[columns] - skipped[1]))
    kept = [dim for dim in range(x.ndim) if dim not in dims]
    shape = *(x.shape[dim] for dim in kept), length
    strides = *(x.strides[dim] for dim in kept), x.strides[rows] + x.strides[columns]
    start = skipped[0] * x.strides[rows] + skipped[1] * x.strides[columns]
    return Window(x.restrided(shape, strides), start if length else 0)


@operator(FLOW | METHOD)
def diagonal(input: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    """A view of a diagonal of two dimensions, as the last dimension.

    >>> flow.arange(4).view(2, 2).diagonal()
    tensor([0, 3])
    """
    dims = canonical_dims((dim1, dim2), input.ndim, "dim1 and dim2")
    return diagonal_p(input, dims=dims, offset=as_int("offset", offset))


def _unfold_grad(g: Tensor, x_spec: Spec, dim: int, size: int, step: int) -> Tensor:
    positions = arange(x_spec.shape[dim], device=g.device).unfold(0, size, step).flatten()
    windows = g.movedim(-1, dim + 1).flatten(dim, dim + 1)
    return g.new_zeros(x_spec.shape).index_add_(dim, positions, windows)


@primitive(
    grad=(_unfold_grad,),
    sbp=lambda x, dim, size, step: _moving(labels := sbp.labels(x.ndim, [dim]), [*labels, None]),
)
def unfold_p(x: Spec, *, dim: int, size: int, step: int) -> Window:
    check_positive("step", step)
    if not 0 <= size <= x.shape[dim]:
        raise RuntimeError(f"size must be from 0 to the dimension's {x.shape[dim]}, got {size}")
    shape = *replaced(x.shape, dim, (x.shape[dim] - size) // step + 1), size
    stride = x.strides[dim] * min(step, max(x.shape[dim], 2**31))
    return Window(x.restrided(shape, (*replaced(x.strides, dim, stride), x.strides[dim])))


@operator(METHOD)
def unfold(input: Tensor, dimension: int, size: int, step: int) -> Tensor:
    """A view of every window of `size` along a dimension, `step` apart, as a last dimension.

    >>> flow.arange(5).unfold(0, 3, 2)
    tensor([[0, 1, 2],
            [2, 3, 4]])
    """
    dim = canonical_dim(dimension, input.ndim, "dimension")
    if not input.ndim:
        return unfold(unsqueeze_p(input, dim=0), 0, size, step).select(0, 0)
    return unfold_p(input, dim=dim, size=as_int("size", size), step=as_int("step", step))


def _as_strided_grad(g: Tensor, x_spec: Spec, shape: Shape, strides: Shape, offset: int) -> Tensor:
    """Add the gradient up in a model of the storage, and read that as the operand would."""
    if not (g.numel() and x_spec.numel):
        return g.new_zeros(x_spec.shape)
    start, itemsize = -min(offset, 0), x_spec.dtype.itemsize
    window = x_spec.restrided(shape, strides)
    length = start + max(x_spec.span // itemsize, offset + window.span // itemsize)
    positions = arange(length, dtype=int64, device=g.device)
    written = positions.as_strided(shape, strides, start + offset).flatten()
    read = positions.as_strided(x_spec.shape, x_spec.strides, start).flatten()
    totals = g.new_zeros(length).index_add(0, written, g.flatten())
    readers = g.new_zeros(length).index_add(0, read, g.new_ones(x_spec.numel))
    return (totals[read] / readers[read]).reshape(x_spec.shape)


def _as_strided_jvp(
    t: Sequence[Tensor], x_spec: Spec, shape: Shape, strides: Shape, offset: int
) -> Tensor:
    if not t[0]._spec.lies_as(x_spec):
        raise NotImplementedError("an expanded tensor's tangent has other strides; clone it first")
    return as_strided(t[0], shape, strides, t[0].storage_offset() + offset)


def _as_strided_examples(x: Tensor, *, shape: Shape, strides: Shape, offset: int) -> Tensor:
    """The window must stay inside the storage for the last example too."""
    return as_strided(x, shape, (x.stride(0), *strides), x.storage_offset() + offset)


@primitive(
    grad=(_as_strided_grad,),
    sbp=lambda x, **attrs: [],
    jvp=_as_strided_jvp,
    batch=lambda call: folds.leading(call)._replace(function=_as_strided_examples),
)
def as_strided_p(x: Spec, *, shape: Shape, strides: Shape, offset: int) -> Window:
    """`offset` counts from the operand's first element, so that the view can be replayed."""
    return Window(x.restrided(shape, strides), offset)


def checked_window(like: Spec, nbytes: int, size: Ints, stride: Ints, offset: int) -> Spec:
    """The spec of an arbitrary window, which must lie within a storage of `nbytes`."""
    shape, strides = as_ints("size", size), as_ints("stride", stride)
    check_strides(shape, strides)
    check_not_negative("storage_offset", offset)
    spec = like.restrided(shape, strides)
    if spec.numel and (needed := offset * like.dtype.itemsize + spec.span) > nbytes:
        raise RuntimeError(
            f"size {shape} with stride {strides} and offset {offset} needs {needed} bytes, but the"
            f" storage has {nbytes}"
        )
    return spec


@operator(FLOW | METHOD)
def as_strided(
    input: Tensor, size: Ints, stride: Ints, storage_offset: int | None = None
) -> Tensor:
    """A view of the input's storage with any shape, strides and offset that stay inside it."""
    input = input._spec.addressable(input)
    own = input.storage_offset()
    offset = own if storage_offset is None else as_int("storage_offset", storage_offset)
    spec = checked_window(input._spec, input._storage.nbytes, size, stride, offset)
    return as_strided_p(input, shape=spec.shape, strides=spec.strides, offset=offset - own)
