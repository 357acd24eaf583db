"""Sparse tensors outside the operators: SciPy's, pickled ones, and the older constructors."""

from __future__ import annotations

from typing import Any

from rillflow import _lazy
from rillflow._core import dtype as dtypes
from rillflow._core.annotations import DeviceLike, DType, Layout, Tensor
from rillflow._core.checks import describe
from rillflow._core.dispatch.operator import SPARSE, operator
from rillflow._ops.creation.data import elements, tensor
from rillflow._ops.shape.shaping import stack
from rillflow._ops.sparse.construction import sparse_compressed_tensor, sparse_coo_tensor
from rillflow._ops.sparse.parts import named_parts
from rillflow._ops.sparse.pattern import COO, CSC, CSR
from rillflow._ops.sparse.storage import pattern_of

_MODULE = "rillflow.sparse"
_FORMATS = {COO: "coo", CSR: "csr", CSC: "csc"}


@operator(SPARSE, planned=False)
def from_scipy(matrix: Any) -> Tensor:
    """A copy of one of SciPy's sparse arrays or matrices. Any format but CSR and CSC becomes COO.

    >>> import scipy.sparse
    >>> flow.sparse.from_scipy(scipy.sparse.csr_array([[0, 7]])).col_indices()
    tensor([1], dtype=rillflow.int32)
    """
    if not _lazy.module("scipy.sparse").issparse(matrix):
        raise TypeError(f"matrix must be one of SciPy's sparse ones, not {describe(matrix)}")
    if matrix.format in ("csr", "csc") and matrix.ndim == 2:
        starts, count = tensor(matrix.indptr), matrix.nnz
        plain, values = tensor(matrix.indices[:count]), tensor(matrix.data[:count])
        layout = CSR if matrix.format == "csr" else CSC
        return sparse_compressed_tensor(starts, plain, values, matrix.shape, layout=layout)
    matrix = matrix.tocoo()
    indices = stack(list(map(tensor, matrix.coords)))
    return sparse_coo_tensor(indices, tensor(matrix.data), matrix.shape)


@operator(SPARSE, planned=False)
def to_scipy(input: Tensor) -> Any:
    """A copy of a sparse matrix, as SciPy's array of the same format.

    >>> flow.sparse.to_scipy(flow.eye(2).to_sparse_csc()).format
    'csc'
    """
    if len(pattern_of(input).sizes) != 2 or input.ndim != 2:
        raise RuntimeError(f"input must be a matrix of single entries, got shape {input.shape}")
    if input.dtype._is_half:
        raise TypeError(f"SciPy cannot hold {input.dtype}; convert it with .float()")
    *indices, values = (elements(x).copy() for x in named_parts(input).values())
    parts = (values, tuple(indices[0])) if input.is_sparse else (values, *reversed(indices))
    array = getattr(_lazy.module("scipy.sparse"), f"{_FORMATS[input.layout]}_array")
    return array(parts, shape=tuple(input.shape))


def stored_form(x: Tensor) -> tuple[Layout, tuple[Any, ...]]:
    """A sparse tensor as PyTorch's files have it."""
    flag = (x.is_coalesced(),) if x.is_sparse else ()
    return x.layout, (*named_parts(x).values(), x.shape, *flag)


def from_stored_form(layout: Layout, parts: tuple[Any, ...]) -> Tensor:
    if layout is not COO:
        return sparse_compressed_tensor(*parts, layout=layout, check_invariants=False)
    return sparse_coo_tensor(*parts[:3])._coalesced_(bool(parts[3:] and parts[3]))


def from_legacy_arguments(args: tuple[Any, ...], dtype: DType, device: DeviceLike | None) -> Tensor:
    """From `(indices, values)` and perhaps a size, or from sizes alone."""
    are_sizes = not args or any(isinstance(x, int) for x in args)
    return sparse_coo_tensor(*([args or (0,)] if are_sizes else args), dtype=dtype, device=device)


class LegacyType(type):
    dtype: DType

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, Tensor) and instance.is_sparse and instance.dtype is cls.dtype

    def __call__(cls, *args: Any, device: DeviceLike | None = None) -> Tensor:
        return from_legacy_arguments(args, cls.dtype, device)


LEGACY_TYPES = {
    f"{name}Tensor": LegacyType(f"{name}Tensor", (), {"dtype": dtype, "__module__": _MODULE})
    for name, dtype in {
        "Byte": dtypes.uint8, "Char": dtypes.int8, "Short": dtypes.int16, "Int": dtypes.int32,
        "Long": dtypes.int64, "Half": dtypes.float16, "BFloat16": dtypes.bfloat16,
        "Float": dtypes.float32, "Double": dtypes.float64,
    }.items()
}  # fmt: skip
