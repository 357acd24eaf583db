"""Powers and exponentials of matrices, and matrices of powers."""

from __future__ import annotations

from rillflow._core import folds
from rillflow._core.annotations import Spec, Tensor
from rillflow._core.checks import INEXACT, NUMERIC, as_int, check_kind
from rillflow._core.dispatch.operator import FLOW, LINALG, METHOD, operator
from rillflow._core.dispatch.primitive import primitive
from rillflow._ops.linalg.matrices import check_square_shape, each_matrix, identity_like
from rillflow._ops.linalg.systems import inv
from rillflow._ops.shape.shaping import cat


@operator(LINALG | FLOW | METHOD)
def matrix_power(input: Tensor, n: int) -> Tensor:
    """The product of `n` copies of a matrix or, for a negative `n`, of its inverse.

    >>> flow.linalg.matrix_power(flow.tensor([[1, 1], [1, 0]]), 10)
    tensor([[89, 55],
            [55, 34]])
    """
    check_square_shape("input", input)
    if (n := as_int("n", n)) in (0, 1):
        return input.clone() if n else input.clone().copy_(identity_like(input))
    result = base = inv(input) if n < 0 else input._upcast()
    for digit in f"{abs(n):b}"[1:]:
        result = result @ result @ base if digit == "1" else result @ result
    return result.to(input.dtype)


def _exp_grad(g: Tensor, a: Tensor) -> Tensor:
    """A function of `[[a, g], [0, a]]` has its derivative along `g` in the upper right block."""
    size = a.shape[-1]
    blocks = cat([cat([a.mT, g], -1), cat([g.new_zeros(g.shape), a.mT], -1)], -2)
    return matrix_exp_p(blocks)[..., :size, size:]


@primitive(grad=(_exp_grad,), sbp=each_matrix(), holomorphic=True, batch=folds.leading)
def matrix_exp_p(a: Spec) -> Spec:
    check_square_shape("input", a)
    check_kind("input", a.dtype, INEXACT)
    return a.new()


@operator(LINALG | FLOW | METHOD)
def matrix_exp(input: Tensor) -> Tensor:
    """The matrix exponential: the sum of `matrix_power(input, k) / k!`.

    >>> flow.linalg.matrix_exp(flow.tensor([[0.0, 3.0], [0.0, 0.0]]))
    tensor([[1., 3.],
            [0., 1.]])
    """
    return matrix_exp_p(input)


@operator(LINALG)
def vander(x: Tensor, *, N: int | None = None) -> Tensor:
    """The powers from 0 to `N - 1` of each element, as a last dimension. By default it is square.

    >>> flow.linalg.vander(flow.tensor([2, 3]), N=4)
    tensor([[ 1,  2,  4,  8],
            [ 1,  3,  9, 27]])
    """
    check_kind("x", x.dtype, NUMERIC)
    column = (x if x.ndim else x.unsqueeze(0)).unsqueeze(-1)
    count = column.shape[-2] if N is None else as_int("N", N)
    if count < 2:
        raise RuntimeError(f"N must be at least 2, got {count}")
    powers = column.expand(*column.shape[:-1], count - 1).cumprod(-1)
    return cat([powers.new_ones(column.shape), powers], -1)
