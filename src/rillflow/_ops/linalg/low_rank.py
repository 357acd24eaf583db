"""The leading singular vectors, by projection on a random subspace.

This is the subspace iteration of Halko, Martinsson and Tropp.
"""

from __future__ import annotations

from rillflow._core.annotations import Tensor
from rillflow._core.checks import as_int, check_min_rank, check_not_negative, check_same_dtype
from rillflow._core.dispatch.operator import FLOW, operator
from rillflow._ops.linalg.matrices import check_matrices
from rillflow._ops.linalg.qr import qr
from rillflow._ops.linalg.svd import svd
from rillflow._ops.random.draws import randn


def _leading(a: Tensor, rank: int, rounds: int) -> tuple[Tensor, Tensor, Tensor]:
    if a.shape[-2] < a.shape[-1]:
        v, s, u = _leading(a.mH, rank, rounds)
        return u, s, v
    directions = randn(a.shape[-1], rank, dtype=a.dtype, device=a.device)
    # Further columns would depend on these, and QR has no derivative at such a matrix.
    basis = qr(a @ directions[:, : a.shape[-1]]).Q
    for _ in range(rounds):
        basis = qr(a @ qr(a.mH @ basis).Q).Q
    u, s, vh = svd(basis.mH @ a, full_matrices=False)
    return basis @ u, s, vh.mH


@operator(FLOW)
def svd_lowrank(
    A: Tensor, q: int | None = 6, niter: int | None = 2, M: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """`U`, `S` and `V` of rank `q`, for which `U @ diag(S) @ V.mH` is close to `A - M`.

    The result is random, and each of `niter` rounds brings it closer to the truncated SVD.

    >>> [factor.shape for factor in flow.svd_lowrank(flow.randn(50, 20), q=3)]
    [rillflow.Size([50, 3]), rillflow.Size([3]), rillflow.Size([20, 3])]
    """
    check_matrices("A", A)
    check_same_dtype(A=A, M=M)
    check_not_negative("q", rank := as_int("q", 6 if q is None else q))
    rounds = as_int("niter", 2 if niter is None else niter)
    return _leading(A if M is None else A - M.expand(A.shape), rank, rounds)


@operator(FLOW)
def pca_lowrank(
    A: Tensor, q: int | None = None, center: bool = True, niter: int = 2
) -> tuple[Tensor, Tensor, Tensor]:
    """`svd_lowrank` of rows of data, less their mean. `V` holds the principal directions.

    `q` is by default 6, or as many as there are.
    """
    check_min_rank("A", A, 2)
    most = min(A.shape[-2:])
    if not 0 <= (rank := min(6, most) if q is None else as_int("q", q)) <= most:
        raise ValueError(f"q must be from 0 to the lesser of A's sizes, {most}, got {rank}")
    check_not_negative("niter", as_int("niter", niter), ValueError)
    return svd_lowrank(A, rank, niter, A.mean(-2, keepdim=True) if center else None)
