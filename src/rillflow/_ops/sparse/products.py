"""Products with sparse matrices. They take memory for the entries and the dense operands alone."""

from __future__ import annotations

import math
from collections.abc import Callable

from rillflow._core import sbp
from rillflow._core.annotations import Number, Spec, Tensor
from rillflow._core.autograd.graph import kept
from rillflow._core.checks import (
    INEXACT,
    NUMERIC,
    as_number,
    check_choice,
    check_kind,
    check_min_rank,
    check_rank,
    check_same_dtype,
)
from rillflow._core.dispatch.operator import FLOW, METHOD, SPARSE, operator
from rillflow._core.dispatch.primitive import primitive
from rillflow._core.duals import has_tangent
from rillflow._core.modes import no_grad
from rillflow._ops.linalg.matmul import check_addend, matmul, matmul_p
from rillflow._ops.shape.shaping import cat
from rillflow._ops.shape.views import detached_view
from rillflow._ops.sparse.pattern import Pattern, flat_positions, matches
from rillflow._ops.sparse.storage import (
    coalesced,
    entries,
    from_coordinates,
    from_values,
    is_sparse,
    needs_whole_gradient,
    pattern_of,
    recorded,
    storage_of,
    stored_values,
)


def _decomposed_spmm(
    rows: Tensor, columns: Tensor, values: Tensor, dense: Tensor, *, height: int
) -> Tensor:
    terms = values._upcast().unsqueeze(1) * dense.index_select(0, columns)
    return terms.new_zeros(height, dense.shape[1]).index_add(0, rows, terms).to(dense.dtype)


_ENTRIES, _FEATURES = ("entry",), (None, "feature")


@primitive(
    grad=(
        None,
        None,
        lambda g, rows, columns, dense: sddmm_p(rows, columns, g, dense),
        lambda g, rows, columns, values, dense_spec: spmm_p(
            columns, rows, values, g, height=dense_spec.shape[0]
        ),
    ),
    decompose=_decomposed_spmm,
    sbp=lambda *operands, height: sbp.signatures(
        [*[_ENTRIES] * 3, _FEATURES], _FEATURES, linear=[(2,), (3,)]
    ),
    holomorphic=True,
)
def spmm_p(rows: Spec, columns: Spec, values: Spec, dense: Spec, *, height: int) -> Spec:
    """The matrix with these entries, in any order, times a dense one."""
    return dense.new((height, dense.shape[1]))


@primitive(
    grad=(
        None,
        None,
        lambda g, rows, columns, b, a_spec: spmm_p(rows, columns, g, b, height=a_spec.shape[0]),
        lambda g, rows, columns, a, b_spec: spmm_p(columns, rows, g, a, height=b_spec.shape[0]),
    ),
    decompose=lambda rows, columns, a, b: (
        (a.index_select(0, rows)._upcast() * b.index_select(0, columns)).sum(1).to(a.dtype)
    ),
    sbp=lambda *operands: sbp.signatures(
        [_ENTRIES, _ENTRIES, _FEATURES, _FEATURES], _ENTRIES, linear=[(2,), (3,)]
    ),
    holomorphic=True,
)
def sddmm_p(rows: Spec, columns: Spec, a: Spec, b: Spec) -> Spec:
    """The elements of `a @ b.T` in some places."""
    return a.new(rows.shape)


def _places(pattern: Pattern) -> list[Tensor]:
    """The rows and the columns of a batch of matrices, as blocks on the diagonal of one."""
    *batch, rows, columns = range(len(pattern.sizes))
    return [flat_positions(pattern.indices, pattern.sizes, (*batch, d)) for d in (rows, columns)]


def _as_rows(x: Tensor) -> Tensor:
    return x if x.ndim == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _check_plain_entries(x: Tensor) -> None:
    if storage_of(x).values.ndim > 1:
        raise RuntimeError(f"a sparse matrix must have no dense dimensions, got {x.dense_dim()}")


def _times_dense(a: Tensor, b: Tensor, transposed: bool = False) -> Tensor:
    pattern, values = entries(a)
    shape = *a.shape[:-2], a.shape[-2 + transposed], b.shape[-1]
    places = _places(pattern)[:: -1 if transposed else 1]
    product = spmm_p(*places, values, _as_rows(b), height=math.prod(shape[:-1]))
    return product if a.ndim == 2 else detached_view(product.view(shape))


def _times_sparse(a: Tensor, b: Tensor) -> Tensor:
    (first, factors), (second, others) = entries(a), entries(b)
    own, theirs = matches(_places(first)[1], _places(second)[0])
    indices = cat([first.indices[:-1, own], second.indices[-1:, theirs]])
    terms = factors[own]._upcast() * others[theirs]
    product = from_coordinates((*a.shape[:-1], b.shape[-1]), indices, terms)
    return coalesced(product, a.layout).to(a.dtype)


def masked_product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` for matrices or equal batches. A sparse one's gradient covers only its entries."""
    matmul_p.infer(a._spec, b._spec)
    for x in filter(is_sparse, (a, b)):
        _check_plain_entries(x)
    if not is_sparse(b):
        return _times_dense(a, b) if is_sparse(a) else matmul_p(a, b)
    return _times_sparse(a, b) if is_sparse(a) else _times_dense(b, a.mT, True).mT.contiguous()


def _unless_modified(x: Tensor) -> Callable[[], Tensor]:
    saved = kept(x)

    def checked() -> Tensor:
        saved.unpack("a sparse product")
        return x

    return checked


def product(a: Tensor, b: Tensor) -> Tensor:
    """For `matmul`. As in PyTorch, a sparse leaf times a dense matrix gets a dense gradient."""
    sparse, other = (a, b) if is_sparse(a) else (b, a)
    is_plain = not (is_sparse(other) or has_tangent(other) or has_tangent(stored_values(sparse)))
    if not (is_plain and needs_whole_gradient(sparse)):
        return masked_product(a, b)
    with no_grad():
        result = masked_product(a, b)
    first, second = _unless_modified(a), _unless_modified(b)
    return recorded(result, (a, lambda g: g @ second().mH), (b, lambda g: first().mH @ g))


@operator(SPARSE, planned=False)
def mm(sparse: Tensor, dense: Tensor, reduce: str = "sum") -> Tensor:
    """The product of a sparse matrix and a dense or sparse one.

    A sparse matrix's gradient covers only its entries. `reduce` may take the "mean", "amax" or
    "amin" of a row's terms, and gives zero for a row with none.

    >>> flow.sparse.mm(flow.tensor([[0.0, 2.0]]).to_sparse(), flow.ones(2, 3))
    tensor([[2., 2., 2.]])
    """
    check_choice("reduce", reduce, ("sum", "mean", "amax", "amin", "max", "min"), RuntimeError)
    check_rank("sparse", sparse, 2)
    check_rank("dense", dense, 2)
    if reduce == "sum":
        return masked_product(sparse, dense)
    if is_sparse(dense):
        raise RuntimeError(f"with reduce={reduce!r} the second matrix must be dense")
    check_kind("input", dense.dtype, INEXACT)
    pattern, values = entries(sparse)
    rows, columns = pattern.indices
    if reduce == "mean":
        counts = rows.bincount(minlength=len(sparse)).clamp_min(1)
        return masked_product(sparse, dense) / counts.unsqueeze(1)
    _check_plain_entries(sparse)
    shape, terms = matmul_p.infer(sparse._spec, dense._spec).shape, values[:, None] * dense[columns]
    return terms.new_zeros(shape).index_reduce(
        0, rows, terms, "a" + reduce[-3:], include_self=False
    )


def _blend(input: Tensor, product: Tensor, beta: Number, alpha: Number) -> Tensor:
    scaled = product if as_number("alpha", alpha) == 1 else product * alpha
    check_addend("input", input, product)
    return input.expand(product.shape).mul(beta).add(scaled) if as_number("beta", beta) else scaled


@operator(SPARSE, planned=False)
def addmm(
    input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: Number = 1, alpha: Number = 1
) -> Tensor:
    """`beta * input + alpha * sparse.mm(mat1, mat2)`."""
    check_same_dtype(input=input, mat1=mat1, mat2=mat2)
    return _blend(input, mm(mat1, mat2), beta, alpha)


@operator(SPARSE, planned=False)
def sampled_addmm(
    input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: Number = 1, alpha: Number = 1
) -> Tensor:
    """`addmm` of dense matrices, or batches, in the places of a sparse input's entries alone.

    >>> x = flow.ones(2, 3)
    >>> flow.sparse.sampled_addmm(flow.eye(2).to_sparse_csr(), x, x.T).values()
    tensor([4., 4.])
    """
    check_same_dtype(input=input, mat1=mat1, mat2=mat2)
    check_kind("input", input.dtype, NUMERIC)
    check_min_rank("mat1", mat1, 2)
    check_min_rank("mat2", mat2, 2)
    _check_plain_entries(input)
    if is_sparse(mat1) or is_sparse(mat2):
        raise RuntimeError("mat1 and mat2 must be dense")
    shape = matmul_p.infer(mat1._spec, mat2._spec).shape
    if input.shape not in (shape, shape[-2:]):
        raise RuntimeError(f"input must have the product's shape, {shape}, got {input._spec.shape}")
    pattern, values = entries(input.expand(shape), unique=True)
    sampled = sddmm_p(*_places(pattern), _as_rows(mat1), _as_rows(mat2.mT))
    return from_values(pattern, _blend(values, sampled, beta, alpha))


@operator(FLOW, aliases=["dsmm"], planned=False)
def spmm(input: Tensor, mat2: Tensor) -> Tensor:
    """`mm`, under an older name for sparse matrices."""
    check_rank("input", input, 2)
    check_rank("mat2", mat2, 2)
    return matmul(input, mat2)


@operator(FLOW, aliases=["hsmm"], planned=False)
def hspmm(mat1: Tensor, mat2: Tensor) -> Tensor:
    """A sparse matrix times a dense one, as a COO tensor of dense rows."""
    if is_sparse(mat2):
        raise RuntimeError("mat2 must be dense, got a sparse tensor")
    dense, rows = mm(mat1, mat2), pattern_of(mat1).indices[0].unique()
    return from_coordinates((len(mat1),), rows[None], dense[rows], coalesced=True)


@operator(FLOW | METHOD, planned=False)
def smm(input: Tensor, mat2: Tensor) -> Tensor:
    """A sparse matrix times a dense one, as a COO matrix."""
    pattern, values = entries(hspmm(input, mat2))
    slots, columns = values.new_ones(values.shape).nonzero().T
    indices = cat([pattern.indices[:, slots], columns[None]])
    return from_coordinates((len(input), mat2.shape[1]), indices, values.flatten(), coalesced=True)


@operator(FLOW | METHOD, aliases=["saddmm"], planned=False)
def sspaddmm(
    input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: Number = 1, alpha: Number = 1
) -> Tensor:
    """`beta * input + alpha * smm(mat1, mat2)`, for a sparse input."""
    pattern_of(input)
    return _blend(input, smm(mat1, mat2), beta, alpha)
