"""Linear algebra beyond the table: high orders, degenerate matrices and larger ones."""

import itertools
import math

import numpy as np
import pytest
import torch

import rillflow as flow
from tests.table.running import assert_close


def random(*shape, seed=0, complex=False):
    rng = np.random.default_rng(seed)
    return rng.standard_normal(shape) + (1j * rng.standard_normal(shape) if complex else 0)


def gram(a):
    return a @ a.mH + a.new_ones(a.shape[:-1]).diag_embed()


def projections(vectors):
    return vectors * vectors[..., :1, :].conj()


FUNCTIONS = {
    "cholesky": lambda fw, a: fw.linalg.cholesky(gram(a)),
    "cholesky_solve": lambda fw, a: a.cholesky_solve(fw.linalg.cholesky(gram(a))),
    "cholesky_inverse": lambda fw, a: fw.linalg.cholesky(gram(a), upper=True).cholesky_inverse(
        True
    ),
    "det": lambda fw, a: a.det(),
    "eigh": lambda fw, a: projections(fw.linalg.eigh(gram(a)).eigenvectors),
    "eigvals": lambda fw, a: fw.linalg.eigvals(a).exp().sum(-1),
    "inv": lambda fw, a: a.inverse(),
    "lu": lambda fw, a: fw.linalg.lu(a[..., 1:]).U,
    "matrix_exp": lambda fw, a: a.matrix_exp(),
    "pinv": lambda fw, a: fw.linalg.pinv(a[..., 1:]),
    "qr": lambda fw, a: fw.linalg.qr(a[..., 1:, :]).R,
    "slogdet": lambda fw, a: a.slogdet().logabsdet,
    "solve": lambda fw, a: fw.linalg.solve(gram(a), a),
    "svd": lambda fw, a: projections(fw.linalg.svd(a[..., 1:], full_matrices=False).U),
}


def orders(framework, function, values, count):
    """The result and its derivatives, each along a new random direction."""
    x = framework.tensor(values, requires_grad=True)
    found = [function(framework, x)]
    for order in range(count):
        direction = random(*found[-1].shape, seed=order + 1, complex=found[-1].is_complex())
        total = (found[-1] * framework.tensor(direction)).sum().real
        found += framework.autograd.grad(total, x, create_graph=True)
    return found


def check(function, values, count):
    assert_close(*(orders(f, function, values, count) for f in (flow, torch)), tolerance=1e-7)


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("complex", [False, True])
def test_third_derivatives(name, complex):
    check(FUNCTIONS[name], random(3, 3, complex=complex), 3)


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("shape", [(40, 40), (2, 12, 12), (5, 8, 4, 4)])
def test_large_matrices_and_large_batches(name, shape):
    check(FUNCTIONS[name], random(*shape, complex=len(shape) > 2), 1)


def leibniz(a):
    def term(columns):
        swaps = sum(i > j for i, j in itertools.combinations(columns, 2))
        return (-1) ** swaps * math.prod(a[row, column] for row, column in enumerate(columns))

    return sum(map(term, itertools.permutations(range(len(a)))))


@pytest.mark.parametrize("rank", range(4))
def test_the_determinant_has_all_derivatives_at_singular_matrices(rank):
    values = random(4, rank) @ random(rank, 4, seed=1)
    ours = orders(flow, lambda _, a: a.det(), values, 4)
    assert_close(ours, orders(torch, lambda _, a: leibniz(a), values, 4), tolerance=1e-7)


@pytest.mark.parametrize("name", ["eigvalsh", "svdvals", "pinv"])
def test_repeated_values_have_a_finite_gradient(name):
    check(lambda fw, a: getattr(fw.linalg, name)(a).square().sum(), 2 * np.eye(3), 1)


def test_a_status_is_for_each_matrix():
    batch = flow.stack([flow.eye(2), flow.ones(2, 2), flow.zeros(2, 2)])
    assert flow.linalg.inv_ex(batch).info.tolist() == [0, 2, 1]
    assert flow.linalg.solve_ex(batch, flow.ones(4, 3, 2, 1)).info.tolist() == [0, 2, 1]
    with pytest.raises(flow.linalg.LinAlgError, match=r"inv: matrix \[1\] of the batch"):
        flow.linalg.inv(batch)


@pytest.mark.parametrize("factorize", [flow.geqrf, flow.linalg.ldl_factor])
def test_a_missing_gradient_is_an_error_and_not_zero(factorize):
    a = flow.eye(2, requires_grad=True)
    with pytest.raises(NotImplementedError, match="there is no gradient"):
        (factorize(a)[0] + a).sum().backward()


@pytest.mark.parametrize("pivots", [(1, 2, -3), (-2, 2, -3), (-1, -1, -1), (0, 2, 3), (-4, -4, 3)])
def test_malformed_pivots_never_reach_lapack(pivots):
    with pytest.raises(RuntimeError, match="ldl_solve: pivots must be"):
        flow.linalg.ldl_solve(flow.eye(3), flow.tensor(pivots), flow.ones(3, 1))


@pytest.mark.parametrize("shape", [(2, 9, 6), (2, 6, 9)])
def test_low_rank_factors_rebuild_a_matrix_of_that_rank(shape):
    batch, rows, columns = shape
    values = random(batch, rows, 2, complex=True) @ random(batch, 2, columns, seed=1, complex=True)
    a = flow.tensor(values)
    for (u, s, v), expected in [
        (flow.svd_lowrank(a, 2), a),
        (flow.pca_lowrank(a + 5, 2), a - a.mean(-2, keepdim=True)),
    ]:
        assert_close((u * s.unsqueeze(-2)) @ v.mH, expected)
        assert_close(s, flow.linalg.svdvals(expected)[:, :2])


def test_oneflow_gives_options_by_position():
    a = flow.tensor([[1.0, 2.0], [3.0, 4.0]])
    assert_close(flow.addmm(a, a, a, 2, 3), 2 * a @ a + 3 * a)
    assert flow.linalg.diagonal(a, 1).tolist() == [2]
    assert flow.linalg.cross(flow.eye(3)[:, :1], flow.eye(3)[:, 1:2], 0).tolist() == [[0], [0], [1]]


@pytest.mark.parametrize("niter", [0, 2])
def test_svd_lowrank_has_a_gradient_when_q_exceeds_the_size(niter):
    matrix = (flow.eye(4, 3) * flow.tensor([3.0, 2.0, 1.0])).double().requires_grad_()
    flow.svd_lowrank(matrix, 6, niter)[1].sum().backward()
    assert_close(matrix.grad, flow.eye(4, 3).double())


def test_a_hermitian_pinv_reads_only_the_real_part_of_the_diagonal():
    a = random(2, 4, 4, complex=True)
    ours, theirs = (fw.linalg.pinv(fw.tensor(a), hermitian=True) for fw in (flow, torch))
    np.testing.assert_allclose(ours.numpy(), theirs.resolve_conj().numpy(), atol=1e-10)
