# Written by `make stubs`.
# mypy: disable-error-code="override, misc"
import builtins
from collections.abc import Sequence

from rillflow._core.annotations import DType, Ints, Number, Tensor
from rillflow._ops.linalg.cholesky import CholeskyAndStatus
from rillflow._ops.linalg.determinant import SignAndLogarithm
from rillflow._ops.linalg.eigen import Eigen
from rillflow._ops.linalg.ldl import PackedLD, PackedLDAndStatus
from rillflow._ops.linalg.least_squares import LeastSquares, Tolerance
from rillflow._ops.linalg.lu import PLU, PackedLU, PackedLUAndStatus
from rillflow._ops.linalg.matrices import LinAlgError as LinAlgError
from rillflow._ops.linalg.qr import QR
from rillflow._ops.linalg.svd import SVD
from rillflow._ops.linalg.systems import InverseAndStatus, SolutionAndStatus

def cholesky(input: Tensor, upper: builtins.bool = False) -> Tensor:
    """The lower triangular `L` for which `L @ L.mH == input`, or with `upper` its adjoint.

    Only that triangle of the input is read. Raises `LinAlgError` unless it is positive definite.

    >>> flow.linalg.cholesky(flow.tensor([[4.0, 2.0], [2.0, 10.0]]))
    tensor([[2., 0.],
            [1., 3.]])"""

def cholesky_ex(
    input: Tensor, *, upper: builtins.bool = False, check_errors: builtins.bool = False
) -> CholeskyAndStatus:
    """`cholesky`, with the order of the first leading minor that is not positive, for an error.

    >>> flow.linalg.cholesky_ex(flow.ones(2, 2)).info
    tensor(2, dtype=rillflow.int32)"""

def cond(input: Tensor, p: builtins.float | str | None = None) -> Tensor:
    """The condition number: the norm of a matrix times that of its inverse. `p` is 2 by default.

    >>> flow.linalg.cond(flow.tensor([[4.0, 0.0], [0.0, 0.5]]))
    tensor(8.)"""

def cross(input: Tensor, other: Tensor, dim: builtins.int = -1) -> Tensor:
    """The cross products of the 3-vectors along a dimension. The other dimensions broadcast.

    >>> flow.linalg.cross(flow.tensor([1, 0, 0]), flow.tensor([0, 1, 0]))
    tensor([0, 0, 1])"""

def det(A: Tensor) -> Tensor:
    """The determinant of each matrix. Its derivatives are right at singular matrices too.

    >>> flow.linalg.det(flow.tensor([[1.0, 2.0], [4.0, 4.0]]))
    tensor(-4.)"""

def diagonal(
    A: Tensor, offset: builtins.int = 0, dim1: builtins.int = -2, dim2: builtins.int = -1
) -> Tensor:
    """A view of each matrix's diagonal."""

def eig(input: Tensor) -> Eigen:
    """The complex eigenvalues, in no set order, and unit eigenvectors of square matrices."""

def eigh(input: Tensor, UPLO: str = "L") -> Eigen:
    """The ascending eigenvalues and orthonormal eigenvectors of symmetric or Hermitian matrices.

    Only the lower ("L") or upper ("U") triangle is read."""

def eigvals(input: Tensor) -> Tensor:
    """The eigenvalues of `eig`."""

def eigvalsh(input: Tensor, UPLO: str = "L") -> Tensor:
    """The eigenvalues of `eigh`. Their gradient is finite even where they repeat.

    >>> flow.linalg.eigvalsh(flow.tensor([[2.0, 1.0], [1.0, 2.0]]))
    tensor([1., 3.])"""

def householder_product(input: Tensor, tau: Tensor) -> Tensor:
    """The first columns of the product of the reflections `I - tau[i] * outer(v, v.conj())`.

    Each `v` is a column of the input, with 1 on the diagonal and 0 above it."""

def inv(A: Tensor) -> Tensor:
    """The inverse of each matrix. Raises `LinAlgError` if one is singular.

    >>> flow.linalg.inv(flow.tensor([[2.0, 1.0], [1.0, 1.0]]))
    tensor([[ 1., -1.],
            [-1.,  2.]])"""

def inv_ex(A: Tensor, *, check_errors: builtins.bool = False) -> InverseAndStatus:
    """`inv`, with the position of the first zero pivot, counted from 1, instead of an error."""

def ldl_factor(input: Tensor, *, hermitian: builtins.bool = False) -> PackedLD:
    """`L @ D @ L.mT` or, if `hermitian`, `L @ D @ L.mH`, in the form that `ldl_solve` takes.

    Only the lower triangle is read. There is no gradient."""

def ldl_factor_ex(
    input: Tensor, *, hermitian: builtins.bool = False, check_errors: builtins.bool = False
) -> PackedLDAndStatus:
    """`ldl_factor`, with the position of the first zero pivot, from 1, instead of an error."""

def ldl_solve(LD: Tensor, pivots: Tensor, B: Tensor, *, hermitian: builtins.bool = False) -> Tensor:
    """`solve` with the results of `ldl_factor`. There is no gradient.

    >>> factors = flow.linalg.ldl_factor(flow.tensor([[0.0, 2.0], [2.0, 0.0]]))
    >>> flow.linalg.ldl_solve(*factors, flow.tensor([[2.0], [6.0]]))
    tensor([[3.],
            [1.]])"""

def lstsq(
    input: Tensor, b: Tensor, rcond: builtins.float | None = None, *, driver: str | None = None
) -> LeastSquares:
    """The shortest `X` among those that minimise the norm of `input @ X - b`.

    Singular values below `rcond` times the largest count as zero, except with the driver "gels".
    Every driver works through an SVD, and they differ in what they report: "gels" the squared
    residuals, "gelsy" (the default) the rank, and "gelsd" and "gelss" those and the singular
    values. There are residuals only for tall matrices of full rank.

    >>> flow.linalg.lstsq(flow.ones(2, 1), flow.tensor([1.0, 2.0])).solution
    tensor([1.5000])"""

def lu(A: Tensor, *, pivot: builtins.bool = True) -> PLU:
    """A permutation `P` and triangular `L` and `U`, for which `P @ L @ U == A`.

    >>> flow.linalg.lu(flow.tensor([[1.0, 3.0], [2.0, 4.0]])).U
    tensor([[2., 4.],
            [0., 1.]])"""

def lu_factor(A: Tensor, *, pivot: builtins.bool = True) -> PackedLU:
    """The LU factorization in the packed form that `lu_solve` takes."""

def lu_factor_ex(
    A: Tensor, *, pivot: builtins.bool = True, check_errors: builtins.bool = False
) -> PackedLUAndStatus:
    """`lu_factor`, with the position of the first zero pivot, from 1, instead of an error."""

def lu_solve(
    LU: Tensor,
    pivots: Tensor,
    B: Tensor,
    *,
    left: builtins.bool = True,
    adjoint: builtins.bool = False,
) -> Tensor:
    """`solve` with the results of `lu_factor`, for their matrix or its adjoint."""

def matmul(
    input: Tensor,
    other: Tensor,
    transpose_a: builtins.bool = False,
    transpose_b: builtins.bool = False,
    alpha: Number = 1,
) -> Tensor:
    """The matrix product. A vector counts as a row or a column, and batch dimensions broadcast.

    As in OneFlow, either operand's matrices may be transposed first, and `alpha` scales the result.

    >>> flow.matmul(flow.ones(2, 3), flow.arange(3.0))
    tensor([3., 3.])"""

def matrix_exp(input: Tensor) -> Tensor:
    """The matrix exponential: the sum of `matrix_power(input, k) / k!`.

    >>> flow.linalg.matrix_exp(flow.tensor([[0.0, 3.0], [0.0, 0.0]]))
    tensor([[1., 3.],
            [0., 1.]])"""

def matrix_norm(
    input: Tensor,
    ord: builtins.float | str = "fro",
    dim: Ints = ...,
    keepdim: builtins.bool = False,
    *,
    dtype: DType | None = None,
) -> Tensor:
    """A norm of the matrices in two dimensions.

    "fro" is the root of the sum of squares, and "nuc" the sum of singular values. 1, 2 and `inf`
    give the largest column sum, singular value and row sum, and their negatives the smallest.

    >>> flow.linalg.matrix_norm(flow.tensor([[1.0, -2.0], [3.0, 4.0]]), 1)
    tensor(6.)"""

def matrix_power(input: Tensor, n: builtins.int) -> Tensor:
    """The product of `n` copies of a matrix or, for a negative `n`, of its inverse.

    >>> flow.linalg.matrix_power(flow.tensor([[1, 1], [1, 0]]), 10)
    tensor([[89, 55],
            [55, 34]])"""

def matrix_rank(
    input: Tensor,
    tol: Tolerance = None,
    hermitian: builtins.bool = False,
    *,
    atol: Tolerance = None,
    rtol: Tolerance = None,
) -> Tensor:
    """The number of singular values above both `atol` and `rtol` times the largest.

    `tol` is the older name of `atol`. With `hermitian`, only the lower triangle is read.

    >>> flow.linalg.matrix_rank(flow.ones(3, 3))
    tensor(1)"""

def multi_dot(tensors: Sequence[Tensor]) -> Tensor:
    """The product of several matrices, in the cheapest order. The first and last may be vectors."""

def norm(
    input: Tensor,
    ord: builtins.float | str | None = None,
    dim: Ints | None = None,
    keepdim: builtins.bool = False,
    *,
    dtype: DType | None = None,
) -> Tensor:
    """`vector_norm` over one dimension, or `matrix_norm` over two.

    With neither `ord` nor `dim`, it is the 2-norm of all the elements."""

def pinv(
    input: Tensor,
    rcond: Tolerance = None,
    hermitian: builtins.bool = False,
    *,
    atol: Tolerance = None,
    rtol: Tolerance = None,
) -> Tensor:
    """The Moore-Penrose pseudo-inverse, of the singular values that `matrix_rank` counts.

    `rcond` is the older name of `rtol`. With `hermitian`, only the lower triangle is read.

    >>> flow.linalg.pinv(flow.ones(1, 2))
    tensor([[0.5000],
            [0.5000]])"""

def qr(A: Tensor, mode: str = "reduced") -> QR:
    """`Q` with orthonormal columns and upper triangular `R`, for which `Q @ R == A`.

    The mode "complete" makes `Q` square, and "r" leaves it empty.

    >>> [factor.shape for factor in flow.linalg.qr(flow.ones(5, 2))]
    [rillflow.Size([5, 2]), rillflow.Size([2, 2])]"""

def slogdet(A: Tensor) -> SignAndLogarithm:
    """The determinant's sign and the logarithm of its magnitude, which does not overflow."""

def solve(A: Tensor, B: Tensor, *, left: builtins.bool = True) -> Tensor:
    """The `X` for which `A @ X == B` or, unless `left`, `X @ A == B`.

    `B` may be one vector, or a vector for each matrix. Raises `LinAlgError` if `A` is singular.

    >>> flow.linalg.solve(flow.tensor([[1.0, 1.0], [1.0, -1.0]]), flow.tensor([3.0, 1.0]))
    tensor([2., 1.])"""

def solve_ex(
    A: Tensor, B: Tensor, *, left: builtins.bool = True, check_errors: builtins.bool = False
) -> SolutionAndStatus:
    """`solve`, with the position of the first zero pivot, counted from 1, instead of an error."""

def solve_triangular(
    input: Tensor,
    B: Tensor,
    *,
    upper: builtins.bool,
    left: builtins.bool = True,
    unitriangular: builtins.bool = False,
) -> Tensor:
    """The `X` for which `input @ X == B` or, unless `left`, `X @ input == B`.

    Only one triangle of the input is read, and with `unitriangular` its diagonal counts as ones.
    A zero on the diagonal gives infinities or NaN.

    >>> A = flow.tensor([[2.0, 0.0], [1.0, 1.0]])
    >>> flow.linalg.solve_triangular(A, flow.tensor([[2.0], [3.0]]), upper=False)
    tensor([[1.],
            [2.]])"""

def svd(A: Tensor, full_matrices: builtins.bool = True, *, driver: str | None = None) -> SVD:
    """Orthonormal `U` and `Vh` and descending `S`, for which `U @ diag(S) @ Vh == A`.

    With `full_matrices`, further vectors make `U` and `Vh` square.

    >>> [factor.shape for factor in flow.linalg.svd(flow.ones(5, 2), full_matrices=False)]
    [rillflow.Size([5, 2]), rillflow.Size([2]), rillflow.Size([2, 2])]"""

def svdvals(A: Tensor, *, driver: str | None = None) -> Tensor:
    """The singular values, largest first. Their gradient is finite even where they repeat."""

def tensorinv(input: Tensor, ind: builtins.int = 2) -> Tensor:
    """The inverse with respect to `tensordot` over `ind` dimensions."""

def tensorsolve(input: Tensor, other: Tensor, dims: Ints | None = None) -> Tensor:
    """The `X` for which `tensordot(input, X, X.ndim) == other`, with `dims` first moved last."""

def vander(x: Tensor, *, N: builtins.int | None = None) -> Tensor:
    """The powers from 0 to `N - 1` of each element, as a last dimension. By default it is square.

    >>> flow.linalg.vander(flow.tensor([2, 3]), N=4)
    tensor([[ 1,  2,  4,  8],
            [ 1,  3,  9, 27]])"""

def vecdot(x: Tensor, y: Tensor, *, dim: builtins.int = -1) -> Tensor:
    """The inner products of the vectors along a dimension, with `x` conjugated."""

def vector_norm(
    input: Tensor,
    ord: builtins.float = 2,
    dim: Ints | None = None,
    keepdim: builtins.bool = False,
    *,
    dtype: DType | None = None,
) -> Tensor:
    """`sum(abs(input) ** ord) ** (1 / ord)` over some dimensions, or all.

    An `ord` of 0 counts the non-zero elements, and an infinite one takes an extreme.

    >>> flow.linalg.vector_norm(flow.tensor([[3.0, 4.0]]), dim=1)
    tensor([5.])"""
