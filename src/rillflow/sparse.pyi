# Written by `make stubs`.
# mypy: disable-error-code="override, misc"
import builtins
from typing import Any

from rillflow._core.annotations import DType, Ints, Layout, Number, Tensor

def addmm(
    input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: Number = 1, alpha: Number = 1
) -> Tensor:
    """`beta * input + alpha * sparse.mm(mat1, mat2)`."""

def from_scipy(matrix: Any) -> Tensor:
    """A copy of one of SciPy's sparse arrays or matrices. Any format but CSR and CSC becomes COO.

    >>> import scipy.sparse
    >>> flow.sparse.from_scipy(scipy.sparse.csr_array([[0, 7]])).col_indices()
    tensor([1], dtype=rillflow.int32)"""

def log_softmax(input: Tensor, dim: builtins.int, dtype: DType | None = None) -> Tensor:
    """The logarithms of the entries of `sparse.softmax`."""

def mm(sparse: Tensor, dense: Tensor, reduce: str = "sum") -> Tensor:
    """The product of a sparse matrix and a dense or sparse one.

    A sparse matrix's gradient covers only its entries. `reduce` may take the "mean", "amax" or
    "amin" of a row's terms, and gives zero for a row with none.

    >>> flow.sparse.mm(flow.tensor([[0.0, 2.0]]).to_sparse(), flow.ones(2, 3))
    tensor([[2., 2., 2.]])"""

def sampled_addmm(
    input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: Number = 1, alpha: Number = 1
) -> Tensor:
    """`addmm` of dense matrices, or batches, in the places of a sparse input's entries alone.

    >>> x = flow.ones(2, 3)
    >>> flow.sparse.sampled_addmm(flow.eye(2).to_sparse_csr(), x, x.T).values()
    tensor([4., 4.])"""

def softmax(input: Tensor, dim: builtins.int, dtype: DType | None = None) -> Tensor:
    """Softmax among the entries along a dimension, as if the other elements were minus infinity.

    >>> flow.sparse.softmax(flow.tensor([[3.0, 0.0, 3.0]]).to_sparse(), 1).to_dense()
    tensor([[0.5000, 0.0000, 0.5000]])"""

def spdiags(
    diagonals: Tensor, offsets: Tensor, shape: Ints, layout: Layout | None = None
) -> Tensor:
    """A sparse matrix with each row of `diagonals` on a diagonal. Its elements keep their columns.

    >>> flow.sparse.spdiags(flow.tensor([[1, 2, 3]]), flow.tensor([1]), (2, 3)).to_dense()
    tensor([[0, 2, 0],
            [0, 0, 3]])"""

def sum(input: Tensor, dim: Ints | None = None, dtype: DType | None = None) -> Tensor:
    """The sum over some dimensions, or all. It is dense if no sparse dimension is left.

    >>> flow.sparse.sum(flow.tensor([[1, 0, 2], [3, 0, 0]]).to_sparse(), 0).values()
    tensor([4, 2])"""

def to_scipy(input: Tensor) -> Any:
    """A copy of a sparse matrix, as SciPy's array of the same format.

    >>> flow.sparse.to_scipy(flow.eye(2).to_sparse_csc()).format
    'csc'"""
