import numpy as np

import rillflow as flow
from tests.table import HALF, Fixed, T, call, given, op, refused


def adjoint(a):
    return a.conj().swapaxes(-2, -1)


def regular(*shape):
    """Well-conditioned matrices, also in either triangle."""
    return T(*shape, make=lambda a: a + 6 * np.eye(*a.shape[-2:]))


def definite(*shape):
    return T(*shape, make=lambda a: a @ adjoint(a) + np.eye(a.shape[-1]))


def hermitian(*shape):
    return T(*shape, make=lambda a: a + adjoint(a))


def pivots(*values):
    return given(list(values), "int32")


def rank_one(*shape):
    return T(*shape, make=lambda a: a[..., :1] * a[..., :1, :], grad=False)


def without_phases(eigen):
    """Eigenvalues in order, and their eigenvectors' projections."""
    values, vectors = eigen
    order = (values.real + 0.1 * (values + 0j).imag).detach().argsort(-1)
    vectors = vectors.take_along_dim(order.unsqueeze(-2), -1)
    return values.take_along_dim(order, -1), vectors.unsqueeze(-2) * vectors.conj().unsqueeze(-3)


def in_order(values):
    return values.take_along_dim((values.real + 0.1 * values.imag).detach().argsort(-1), -1)


def singular_pairs(u, s, vh):
    """The outer product of each pair of singular vectors, which has no arbitrary phase."""
    k = s.shape[-1]
    return s, u[..., :k].unsqueeze(-1) * vh[..., :k, :].unsqueeze(-3), u.shape, vh.shape


SINGULAR = given([[1.0, 2.0], [2.0, 4.0]], grad=False)
WITH_NAN = given(np.diag([1, 1, 1.0]) + np.diag([np.nan, 1], -1))
MANY = T(30, 3, 3, make=lambda a: a + 6 * np.eye(3)[[1, 2, 0]])
CUT_OFF = {"symmetry": "the gradient takes the values that are cut off to be zero"}
READS_ALL = {"forward mode": "PyTorch takes a tangent to have its matrix's structure"}
LAPACKS_DIFFER = {"non-finite": "how infinities and NaN spread depends on the LAPACK in use"}
UNCHECKED_IF_EMPTY = dict.fromkeys(
    ["empty-first", "empty-last"], "PyTorch lets shapes that do not fit pass, if they are empty"
)

op("linalg.diagonal", call(T(2, 3, 4)), call(T(2, 3, 4), offset=1, dim1=0, dim2=2))
op("adjoint", call(T(2, 3, 4)), refused("2 or more dimensions", T(3)))
op("Tensor.H", call(T(3, 4)), refused("must be a matrix", T(2, 3, 4)))
op(
    "linalg.solve_triangular",
    call(regular(3, 3), T(3, 2), upper=False),
    call(regular(2, 1, 3, 3), T(2, 4, 3), upper=True, left=False),
    call(regular(3, 3), T(2, 3, 2), upper=True, unitriangular=True),
    call(regular(20, 2, 2), T(20, 2, 1), upper=True),
    call(regular(20, 2, 2), T(2, 2), upper=False, unitriangular=True),
    refused("square matrices", T(2, 3), T(2, 1), upper=True),
    refused("A's 3 rows", T(3, 3), T(2, 1), upper=True),
)
op(
    "triangular_solve",
    call(T(3, 2), regular(3, 3)),
    call(T(2, 3, 2), regular(3, 3), False, True, True),
    differs=READS_ALL,
)
op(
    "linalg.cholesky",
    call(definite(3, 3)),
    call(definite(2, 3, 3), upper=True),
    refused("not positive-definite: .* order 2", given([[1.0, 2.0], [2.0, 1.0]])),
    refused(r"matrix \[1\] of the batch", given([[[1.0]], [[0.0]]])),
    differs=READS_ALL,
)
op(
    "linalg.qr",
    call(T(4, 3)),
    call(T(2, 2, 4)),
    call(T(3, 3), "complete"),
    call(T(4, 2, grad=False), "complete"),
    call(T(4, 3, grad=False), mode="r"),
    refused("mode must be", T(3, 3), "raw"),
)
op("qr", call(T(4, 3)), call(T(4, 3, grad=False), some=False))
op(
    "linalg.vector_norm",
    call(T(3, 4)),
    call(T(2, 3, 4), 3, (0, 2), True),
    call(T(3, 4), -np.inf, 1),
    call(T(3, 4), ord=0, dim=0),
    call(T(3, 4), -1.5, dtype=flow.float64),
    refused("wider one", T(3, dtype="float64"), dtype=flow.float32),
    refused("empty vector", T(0), -1),
)
op(
    "linalg.matrix_norm",
    call(T(3, 4)),
    *(call(T(2, 3, 2), order) for order in ("nuc", 1, -1, 2, -2, np.inf, -np.inf)),
    call(T(2, 3, 4), 1, (2, 0), True, dtype=flow.float64),
    call(T(2, 0), 2),
    refused("ord must be", T(3, 4), 3),
    refused("two dimensions", T(3, 4), 1, (0,)),
)
op(
    "linalg.norm",
    call(T(2, 3, 4)),
    call(T(3), 1),
    call(T(3, 4), 1, keepdim=True),
    call(T(2, 3, 4), "fro", (0, 2)),
    call(T(3, 4), 3, 1, dtype=flow.float64),
    refused("1 or 2 dimensions", T(2, 3, 4), 2),
    refused("one or two dimensions", T(2, 3, 4), dim=(0, 1, 2)),
)
op(
    "linalg.cond",
    call(regular(3, 3)),
    call(regular(2, 3, 2), -2),
    call(regular(2, 3, 3), "nuc"),
    call(regular(3, 3), -np.inf),
    call(SINGULAR, 1),
    refused("square", T(3, 2), "fro"),
)

op(
    "linalg.cholesky_ex",
    call(definite(2, 3, 3)),
    call(given([[[4.0, 2.0], [2.0, 5.0]], [[1.0, 2.0], [2.0, 1.0]]], grad=False), upper=True),
    refused("positive-definite", SINGULAR, check_errors=True),
    differs=READS_ALL,
)
op(
    "cholesky_solve",
    call(T(3, 2), T(3, 3, make=lambda a: np.tril(a) + 6 * np.eye(3))),
    call(T(2, 3, 1), T(3, 3, make=lambda a: np.triu(a) + 6 * np.eye(3)), upper=True),
)
op(
    "cholesky_inverse",
    call(T(3, 3, make=lambda a: np.linalg.cholesky(a @ adjoint(a) + np.eye(3)))),
    call(T(2, 2, 2, make=lambda a: np.triu(a.real) + 6 * np.eye(2)), upper=True),
    refused("singular", given([[1.0, 0.0], [1.0, 0.0]])),
    differs=LAPACKS_DIFFER | READS_ALL,
)
op("geqrf", call(T(4, 3, grad=False)), call(T(2, 2, 3, grad=False)), differs=LAPACKS_DIFFER)
op(
    "linalg.householder_product",
    call(T(4, 3), T(3)),
    call(T(2, 3, 3), T(2, 2)),
    refused("more columns than rows", T(2, 3), T(2)),
    refused("at most 3 coefficients", T(4, 3), T(4)),
    differs=LAPACKS_DIFFER,
)
op(
    "ormqr",
    call(T(4, 3), T(3), T(4, 2)),
    call(T(2, 3, 3), T(2, 3), T(2, 2, 3), left=False),
    call(T(3, 2), T(2), T(3, 2), transpose=True),
    refused(r"tau must have shape \(3,\)", T(4, 3), T(2), T(4, 2)),
    differs=LAPACKS_DIFFER,
)

op(
    "linalg.solve",
    call(regular(3, 3), T(3, 2)),
    call(regular(2, 3, 3), T(3)),
    call(regular(2, 3, 3), T(2, 3)),
    call(regular(3, 3), T(2, 3, 2)),
    call(regular(2, 1, 3, 3), T(2, 2, 3), left=False),
    call(MANY, T(3, 2)),
    refused("singular: pivot 2", SINGULAR, T(2)),
    refused("A's 3 rows", T(3, 3), T(2)),
    refused("left=False", T(3, 3), T(3), left=False),
    differs=LAPACKS_DIFFER,
)
op(
    "linalg.solve_ex",
    call(regular(3, 3), T(3)),
    call(regular(1, 3, 3), T(2, 2, 3, 1)),
    call(regular(3, 3), T(0, 3, 2)),
)
op(
    "linalg.inv inverse",
    call(regular(3, 3)),
    call(MANY),
    refused("singular", SINGULAR),
    refused("square", T(2, 3)),
)
op("linalg.inv_ex", call(regular(2, 3, 3)), refused("singular", SINGULAR, check_errors=True))
op(
    "linalg.tensorinv",
    call(T(2, 2, 4, make=lambda a: a + 6 * np.eye(4).reshape(a.shape))),
    call(regular(3, 3), ind=1),
    refused("as many elements", T(2, 3, 4)),
)
op(
    "linalg.tensorsolve",
    call(T(2, 2, 4, make=lambda a: a + 6 * np.eye(4).reshape(a.shape)), T(2, 2)),
)
op("linalg.tensorsolve", call(regular(3, 3), T(3), dims=(0,)), differs=UNCHECKED_IF_EMPTY)

op(
    "linalg.lu",
    call(regular(3, 3)),
    call(T(2, 4, 2)),
    call(T(2, 4)),
    call(MANY),
    call(SINGULAR),
    refused("pivot must be True", T(3, 3), pivot=False),
    differs=LAPACKS_DIFFER,
)
op(
    "linalg.lu_factor",
    call(T(2, 3, 3)),
    refused("pivot 2 .* is zero", SINGULAR),
    differs=LAPACKS_DIFFER,
)
op(
    "linalg.lu_factor_ex",
    call(T(3, 2)),
    call(given(np.ones((20, 2, 2)), grad=False)),
    differs=LAPACKS_DIFFER,
)
op("lu", call(T(3, 3)), call(SINGULAR, get_infos=True), differs=LAPACKS_DIFFER)
op(
    "lu_unpack",
    call(T(3, 3), pivots(3, 3, 3)),
    call(T(2, 3), pivots(2, 2), unpack_pivots=False),
    refused("pivots must be from 1 to 2, got 0", T(2, 2), pivots(0, 2)),
)
op("lu_unpack", call(T(3, 2), pivots(2, 3), unpack_data=False), differs=UNCHECKED_IF_EMPTY)
op(
    "linalg.lu_solve",
    call(regular(3, 3), pivots(2, 3, 3), T(3, 2)),
    call(regular(3, 3), pivots(2, 3, 3), T(2, 3, 2), adjoint=True),
    call(regular(3, 3), pivots(3, 3, 3), T(2, 3), left=False),
    refused("pivots must be rillflow.int32", T(2, 2), given([1, 2]), T(2, 1)),
)
op("lu_solve", call(T(3, 2), regular(3, 3), pivots(2, 3, 3)))

op(
    "linalg.ldl_factor linalg.ldl_factor_ex",
    call(T(3, 3, grad=False)),
    call(T(2, 4, 4, grad=False), hermitian=True),
    call(given([[0.0, 1.0], [1.0, 0.0]], grad=False)),
    refused("square", T(2, 3)),
    differs=LAPACKS_DIFFER,
)
op("linalg.ldl_factor_ex", call(SINGULAR), refused("singular", SINGULAR, check_errors=True))
op(
    "linalg.ldl_solve",
    call(regular(3, 3).but(grad=False), pivots(3, 2, 3), T(3, 2, grad=False)),
    call(T(3, 3, grad=False), given([-3, -3, 3]), T(2, 3, 1, grad=False), hermitian=True),
    refused("pivots must be from 1 to 2", T(2, 2), pivots(1, 3), T(2, 1)),
    differs=LAPACKS_DIFFER,
)

op("linalg.det det", call(T(3, 3)), call(MANY), call(SINGULAR), refused("square", T(2, 3)))
op("linalg.slogdet slogdet", call(T(2, 3, 3)), call(SINGULAR))
op("logdet", call(regular(3, 3)), call(T(4, 2, 2, grad=False)), call(SINGULAR.but(dtype="float32")))

op(
    "linalg.eigh",
    call(hermitian(3, 3)),
    call(T(2, 3, 3, grad=False), "U"),
    refused("UPLO must be", T(3, 3), "X"),
    refused("failed to converge", WITH_NAN),
    then=without_phases,
    differs=LAPACKS_DIFFER | READS_ALL,
)
op("linalg.eigvalsh", call(hermitian(3, 3)), call(hermitian(2, 2, 2), UPLO="U"))
op("linalg.eig", call(T(3, 3)), call(T(3, 2, 2)), refused("NaN", WITH_NAN), then=without_phases)
op(
    "linalg.eigvals",
    # Given values get no non-finite variant, which would crash PyTorch.
    call(given([[[1.0, -2.0, 0.5], [3.0, 0.0, 1.0], [0.5, 1.0, -2.0]], np.diag([3.0, 1.0, 2.0])])),
    refused("square", T(2, 3)),
    then=in_order,
)
op(
    "linalg.svd",
    call(T(3, 3)),
    call(T(4, 2)),
    call(T(2, 2, 3), full_matrices=False),
    refused("non-finite", WITH_NAN),
    refused("driver", T(2, 2), driver="gesvd"),
    then=lambda factors: singular_pairs(*factors),
)
op(
    "svd",
    call(T(4, 3)),
    call(T(2, 3), some=False),
    then=lambda factors: singular_pairs(factors.U, factors.S, factors.V.mH),
)
op("svd", call(T(2, 3, 2), compute_uv=False))
op(
    "svd_lowrank",
    call(T(4, 3), 2),
    call(T(2, 3, 4), niter=Fixed(1), M=T(4)),
    refused("q must not be negative", T(3, 3), -1),
    random=True,
)
op(
    "pca_lowrank",
    call(T(4, 3)),
    call(T(2, 3, 4), 2, False, Fixed(0)),
    refused("q must be from 0 to .* 3", T(4, 3), 4),
    random=True,
)
op("linalg.svdvals", call(T(4, 3)), call(T(2, 2, 3)))

op(
    "linalg.matrix_rank",
    call(T(3, 4)),
    call(rank_one(2, 3, 3), rtol=1e-3),
    call(hermitian(3, 3), atol=2.0, hermitian=True),
    call(T(2, 3, 3), rtol=given([0.0, 0.6], "float32", grad=False)),
    call(T(3, 3), 1.5),
)
op(
    "linalg.pinv",
    call(regular(4, 3)),
    call(regular(2, 2, 3)),
    call(T(2, 3, 3), rtol=given([0.0, 0.6], "float32", grad=False)),
    call(T(3, 3), atol=1.5),
    call(given(np.eye(2))),
    call(SINGULAR),
    differs=CUT_OFF,
)
op("linalg.pinv", call(definite(3, 3), hermitian=True), differs=UNCHECKED_IF_EMPTY)
op("pinverse", call(regular(3, 2)), call(T(3, 3), rcond=0.5), differs=CUT_OFF)
op(
    "linalg.lstsq",
    call(regular(4, 3), T(4, 2)),
    call(regular(2, 2, 3), T(2, 2), driver="gelss"),
    refused("of 3 rows", T(3, 2), T(2, 1)),
    reads_values=True,
)
op(
    "linalg.lstsq",
    call(regular(1, 3, 2), T(2, 3, 1), driver="gelsd"),
    call(regular(3, 2), T(3), driver="gels"),
    call(rank_one(3, 2), T(3, 1, grad=False), 1e-3, driver="gelsd"),
    reads_values=True,
    differs={
        "empty-last": "PyTorch reports no residual where there are no unknowns",
        "refusals": "PyTorch fails an assertion of its own for a right-hand side of no columns",
    },
)

op(
    "linalg.matrix_power",
    call(T(3, 3), 3),
    *(call(regular(2, 2, 2), n) for n in (0, 1, -1, -6)),
    refused("singular", SINGULAR, -1),
)
op(
    "linalg.matrix_exp",
    call(T(3, 3)),
    call(T(2, 2, 2, low=-5, high=5)),
    call(T(2, 1, 1)),
    differs=dict.fromkeys(HALF, "PyTorch gives infinities and NaN"),
)
op(
    "linalg.vander",
    call(T(3)),
    call(T(2, 2), N=4),
    refused("N must be at least 2", T(3), N=1),
    differs=dict.fromkeys(HALF, "PyTorch has no kernel"),
)
