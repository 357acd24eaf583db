"""Sparse tensors from their parts and from dense tensors, and back. Indices are always checked."""

from __future__ import annotations

import contextlib
from typing import Any

from rillflow._core.annotations import DeviceLike, DType, Ints, Layout, Shape, Tensor
from rillflow._core.batching import writable_with
from rillflow._core.checks import as_int, as_ints, check_dtype, check_rank, check_shape, describe
from rillflow._core.dispatch.operator import FLOW, METHOD, SPARSE, operator
from rillflow._core.dtype import Kind, as_dtype, int32, int64
from rillflow._core.spec import make_spec
from rillflow._ops.creation.data import as_tensor
from rillflow._ops.creation.factories import arange, register_sparse_zeros, zeros
from rillflow._ops.pointwise.requirements import required
from rillflow._ops.shape.shaping import stack
from rillflow._ops.sparse.pattern import COO, CSC, CSR, INDEX_NAMES, Pattern, within
from rillflow._ops.sparse.storage import (
    coalesced,
    densified,
    entries,
    from_coordinates,
    from_values,
    is_sparse,
    pattern_of,
    recorded,
    storage_of,
    unchanged,
    values_at,
)


def check_layout(layout: Any, allowed: tuple[Layout, ...] = (COO, CSR, CSC)) -> None:
    if not isinstance(layout, Layout):
        raise TypeError(f"layout must be a layout, not {describe(layout)}")
    if layout not in allowed:
        error = RuntimeError if layout in (Layout.strided, COO) else NotImplementedError
        raise error(f"layout must be one of {', '.join(map(str, allowed))}, got {layout}")


def sparse_zeros(
    shape: Shape, like: Tensor, layout: Layout, sparse_dim: int | None = None
) -> Tensor:
    """A tensor with no entries, with the dtype, the device and the `vmap`s of another."""
    check_layout(layout)
    if layout is not COO and len(shape) < 2:
        raise RuntimeError(f"{layout} needs at least 2 dimensions, got shape {shape}")
    count = len(shape) if sparse_dim is None else sparse_dim
    indices = zeros(count, 0, dtype=int64, device=like.device)
    values = writable_with(zeros(0, *shape[count:], dtype=like.dtype, device=like.device), like)
    return from_values(Pattern(layout, shape[:count], indices, coalesced=True), values)


register_sparse_zeros(sparse_zeros)


def _index_tensor(name: str, data: Any, values: Tensor, if_empty: DType = int64) -> Tensor:
    if is_sparse(index := as_tensor(data, device=values.device)):
        raise RuntimeError(f"{name} must be dense, got a sparse tensor")
    if index._spec.axes:
        raise NotImplementedError(f"under vmap only the values can be mapped, but {name} is")
    if not isinstance(data, Tensor) and not index.numel():
        return index.to(if_empty)
    return index


def _values(data: Any, dtype: DType | None, device: DeviceLike | None) -> Tensor:
    values = as_tensor(data, dtype, device)
    if is_sparse(values):
        raise RuntimeError("values must be dense, got a sparse tensor")
    return values


def _finished(pattern: Pattern, values: Tensor, requires_grad: bool, is_ordered: bool) -> Tensor:
    if is_ordered and not ((keys := pattern.keys())[1:] > keys[:-1]).all():
        raise RuntimeError("the entries must be in order, each in a place of its own")
    result = from_values(pattern, values)
    return result.requires_grad_() if requires_grad else result


@operator(FLOW, planned=False)
def sparse_coo_tensor(
    indices: Any = None,
    values: Any = None,
    size: Ints | None = None,
    *,
    dtype: DType | None = None,
    device: DeviceLike | None = None,
    pin_memory: bool = False,
    requires_grad: bool = False,
    check_invariants: bool | None = None,
    is_coalesced: bool | None = None,
) -> Tensor:
    """A sparse tensor with a column of coordinates for each value. Repeated places add up.

    Values may have further dimensions, which stay dense. Without `size`, the tensor just holds its
    entries; with only `size`, it has none. `is_coalesced` says that they are in order and do not
    repeat. All of this is checked, whatever `check_invariants` says. `pin_memory` is only a hint.

    >>> flow.sparse_coo_tensor([[0, 1, 1], [2, 0, 0]], [3.0, 4.0, 5.0]).to_dense()
    tensor([[0., 0., 3.],
            [9., 0., 0.]])
    """
    if values is None:
        if (indices is None) == (size is None):
            raise TypeError("expected indices and values, or only a size")
        shape = as_ints("size", indices if size is None else size)
        empty = sparse_zeros(shape, zeros((), dtype=dtype, device=device), COO)
        return empty.requires_grad_(requires_grad)
    values = _values(values, dtype, device)
    values = values if values.ndim else values.unsqueeze(0)
    indices = _index_tensor("indices", indices, values)
    check_rank("indices", indices, 2)
    if indices.dtype._kind is Kind.FLOAT:  # Older programs have their indices in a FloatTensor.
        indices = required(indices, indices == indices.floor(), "indices must be whole, got {}")
    (rank, count), indices = indices.shape, indices.to(int64)
    check_shape("values", values, (count, *values.shape[1:]))
    if size is None:
        sizes = (indices.amax(1) + 1).clamp_min(0).tolist() if count else [0] * rank
        size = *sizes, *values.shape[1:]
    shape = make_spec(as_ints("size", size), values.dtype).shape
    if len(shape) < rank or shape[rank:] != values.shape[1:]:
        raise RuntimeError(
            f"size must be {rank} sparse sizes and then {tuple(values.shape[1:])}, got {shape}"
        )
    rows = [within(f"indices in dimension {d}", x, shape[d]) for d, x in enumerate(indices)]
    known = count < 2 if is_coalesced is None else bool(is_coalesced)
    pattern = Pattern(COO, shape[:rank], stack(rows) if rows else indices, coalesced=known)
    return _finished(pattern, values, requires_grad, bool(is_coalesced))


@operator(FLOW, planned=False)
def sparse_compressed_tensor(
    compressed_indices: Any,
    plain_indices: Any,
    values: Any,
    size: Ints | None = None,
    *,
    dtype: DType | None = None,
    layout: Layout | None = None,
    device: DeviceLike | None = None,
    pin_memory: bool = False,
    requires_grad: bool = False,
    check_invariants: bool | None = None,
) -> Tensor:
    """`sparse_csr_tensor` or `sparse_csc_tensor`, as `layout` says."""
    if layout is None:
        raise RuntimeError(f"layout must be given, as {CSR} or {CSC}")
    check_layout(layout, (CSR, CSC))
    values, names = _values(values, dtype, device), INDEX_NAMES[layout]
    starts = _index_tensor(names[0], compressed_indices, values)
    check_dtype(names[0], starts, int64, int32)
    plain = _index_tensor(names[1], plain_indices, values, starts.dtype)
    check_dtype(names[1], plain, starts.dtype)
    are_vectors = starts.ndim and plain.ndim and starts.shape[:-1] == plain.shape[:-1]
    if not (are_vectors and starts.shape[-1]):
        raise RuntimeError(
            f"{names[0]} and {names[1]} must be vectors, or equal batches of them, and the first"
            f" must not be empty; got shapes {starts._spec.shape} and {plain._spec.shape}"
        )
    check_shape("values", values, (*plain.shape, *values.shape[plain.ndim :]))
    batch, major, dense = plain.shape[:-1], starts.shape[-1] - 1, values.shape[plain.ndim :]
    if size is None:
        minor = max(int(plain.max()) + 1, 0) if plain.numel() else 0
    else:
        size = as_ints("size", size)
        minor = (*size[len(batch) :], 0, 0)[layout is CSR]
    sizes = (*batch, major, minor) if layout is CSR else (*batch, minor, major)
    if make_spec((*sizes, *dense), values.dtype).shape != (size or (*sizes, *dense)):
        raise RuntimeError(
            f"the indices and values are those of size {(*sizes, *dense)}, got {size}"
        )
    pattern = Pattern.of_compressed(layout, sizes, starts.clone(), plain.clone())
    if check_invariants is None:
        check_invariants = check_sparse_tensor_invariants.is_enabled()
    return _finished(pattern, values.flatten(0, len(batch)), requires_grad, check_invariants)


@operator(FLOW, planned=False)
def sparse_csr_tensor(
    crow_indices: Any, col_indices: Any, values: Any, size: Ints | None = None, **options: Any
) -> Tensor:
    """A sparse matrix, or a batch, from where each row's entries start and from their columns.

    The options are those of `sparse_coo_tensor`. Unless `check_invariants`, a row's columns may be
    in any order, and may repeat.

    >>> flow.sparse_csr_tensor([0, 1, 3], [1, 0, 1], [3.0, 4.0, 5.0]).to_dense()
    tensor([[0., 3.],
            [4., 5.]])
    """
    check_layout(options.pop("layout", None) or CSR, (CSR,))
    return sparse_compressed_tensor(crow_indices, col_indices, values, size, layout=CSR, **options)


@operator(FLOW, planned=False)
def sparse_csc_tensor(
    ccol_indices: Any, row_indices: Any, values: Any, size: Ints | None = None, **options: Any
) -> Tensor:
    """Like `sparse_csr_tensor`, by columns."""
    check_layout(options.pop("layout", None) or CSC, (CSC,))
    return sparse_compressed_tensor(ccol_indices, row_indices, values, size, layout=CSC, **options)


class check_sparse_tensor_invariants(contextlib.ContextDecorator):
    """Sets the default of `check_invariants`, for a block or with `enable` and `disable`."""

    __module__ = "rillflow.sparse"
    _is_on = False

    def __init__(self, enable: bool = True) -> None:
        self._wanted, self._before = enable, list[bool]()

    @classmethod
    def is_enabled(cls) -> bool:
        """Whether the checks are on."""
        return cls._is_on

    @classmethod
    def enable(cls) -> None:
        """Turn the checks on."""
        cls._is_on = True

    @classmethod
    def disable(cls) -> None:
        """Turn them off. Indices are still held to the shape."""
        cls._is_on = False

    def __enter__(self) -> None:
        self._before.append(self.is_enabled())
        type(self)._is_on = self._wanted

    def __exit__(self, *exception: object) -> None:
        type(self)._is_on = self._before.pop()


@operator(METHOD, planned=False)
def to_sparse(
    input: Tensor,
    sparse_dim: int | None = None,
    *,
    layout: Layout | None = None,
    blocksize: None = None,
    dense_dim: int | None = None,
) -> Tensor:
    """The elements that are not zero, in COO or another layout. Trailing dimensions may stay dense.

    >>> flow.tensor([0.0, 2.0, 0.0]).to_sparse().indices()
    tensor([[1]])
    """
    check_layout(layout := layout or COO)
    if blocksize is not None:
        raise NotImplementedError("blocksize must be None, since there are no blocked layouts")
    rank = len(pattern_of(input).sizes) if is_sparse(input) else input.ndim
    wanted = rank if dense_dim is None else input.ndim - as_int("dense_dim", dense_dim)
    wanted = wanted if sparse_dim is None else as_int("sparse_dim", sparse_dim)
    least = rank if is_sparse(input) else min(rank, 1)
    if not max(least, 2 * (layout is not COO)) <= wanted <= rank:
        raise RuntimeError(
            f"a {input.layout} tensor of shape {input._spec.shape} cannot have {wanted} sparse"
            f" dimensions in {layout}"
        )
    if is_sparse(input):
        result = input if input.layout is layout else coalesced(input, layout)
    else:
        is_stored = input != 0
        indices = (is_stored.flatten(wanted).any(-1) if wanted < rank else is_stored).nonzero().T
        pattern = Pattern(COO, input._spec.shape[:wanted], indices.contiguous(), coalesced=True)
        result = from_values(pattern, values_at(input._alias(), pattern))
        result = recorded(coalesced(result, layout), (input, lambda grad: grad.to_dense()))
    if layout is not COO and wanted > 2:
        pattern_of(result).compressed()  # It refuses matrices with unequal numbers of entries.
    return result


def _to_layout(name: str, layout: Layout) -> None:
    def convert(input: Tensor, dense_dim: int | None = None) -> Tensor:
        return to_sparse(input, layout=layout, dense_dim=dense_dim)

    convert.__doc__ = f"`to_sparse`, in {name.upper()}."
    operator(METHOD, name=f"to_sparse_{name}", planned=False)(convert)


for _name, _layout in {"coo": COO, "csr": CSR, "csc": CSC}.items():
    _to_layout(_name, _layout)


@operator(METHOD)
def to_dense(
    input: Tensor, dtype: DType | None = None, *, masked_grad: bool | None = None
) -> Tensor:
    """A sparse tensor as a dense one, which is returned as it is.

    The gradient covers only the entries, unless `masked_grad` is false.

    >>> flow.eye(2).to_sparse_csr().to_dense()
    tensor([[1., 0.],
            [0., 1.]])
    """
    if not is_sparse(input):
        dense = input
    elif masked_grad is None or masked_grad:
        dense = densified(*entries(input))
    else:
        dense = recorded(densified(pattern_of(input), storage_of(input).values), (input, unchanged))
    return dense if dtype is None else dense.to(as_dtype(dtype))


@operator(METHOD, planned=False)
def sparse_mask(input: Tensor, mask: Tensor) -> Tensor:
    """The input's elements in the places of a sparse mask's entries, in the mask's layout.

    >>> flow.ones(2, 2).cumsum(0).sparse_mask(flow.eye(2).to_sparse()).values()
    tensor([1., 2.])
    """
    if not is_sparse(mask):
        raise RuntimeError("mask must be a sparse tensor, got a dense one")
    check_shape("input", input, mask.shape)
    pattern, _ = entries(mask.detach(), unique=True)
    values = values_at(input, pattern)
    return from_values(pattern, values.clone() if is_sparse(input) else values)


@operator(SPARSE, planned=False)
def spdiags(
    diagonals: Tensor, offsets: Tensor, shape: Ints, layout: Layout | None = None
) -> Tensor:
    """A sparse matrix with each row of `diagonals` on a diagonal. Its elements keep their columns.

    >>> flow.sparse.spdiags(flow.tensor([[1, 2, 3]]), flow.tensor([1]), (2, 3)).to_dense()
    tensor([[0, 2, 0],
            [0, 0, 3]])
    """
    check_rank("diagonals", diagonals, 1, 2)
    check_rank("offsets", offsets, 0, 1)
    check_dtype("offsets", offsets, int64)
    diagonals, offsets = diagonals.reshape(-1, diagonals.shape[-1]), offsets.reshape(-1)
    check_shape("offsets", offsets, diagonals.shape[:1])
    if len(sizes := as_ints("shape", shape)) != 2 or len(offsets.unique()) < len(offsets):
        raise RuntimeError(f"shape must have 2 sizes, and offsets must differ; got shape {sizes}")
    columns = arange(diagonals.shape[1], device=diagonals.device).expand(diagonals.shape)
    rows = columns - offsets.unsqueeze(1)
    inside = (rows >= 0) & (rows < sizes[0]) & (columns < sizes[1])
    indices = stack([rows[inside], columns[inside]])
    return to_sparse(
        from_coordinates(sizes, indices, diagonals[inside], unique=True), layout=layout
    )
