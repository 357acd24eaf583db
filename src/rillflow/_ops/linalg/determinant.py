"""Determinants."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from rillflow._core import folds
from rillflow._core.annotations import Spec, Tensor
from rillflow._core.dispatch.operator import FLOW, LINALG, METHOD, operator
from rillflow._core.dispatch.primitive import primitive
from rillflow._ops.linalg.matrices import check_square, each_matrix, or_zeros
from rillflow._ops.linalg.systems import inv_ex
from rillflow._ops.shape.views import replaced


@primitive(
    grad=(
        lambda g, a, directions: cofactors_p(a, *directions, g),
        lambda g, a, directions, position: cofactors_p(a, *replaced(directions, position, g)),
    ),
    sbp=each_matrix(),
    holomorphic=True,
    batch=folds.leading,
)
def cofactors_p(a: Spec, *directions: Spec) -> Spec:
    """The gradient of the determinant, differentiated once more along each direction.

    The determinant is a polynomial, so these exist at singular matrices too, where no formula in
    terms of the inverse does. Mixed derivatives are symmetric, which makes this its own gradient.
    """
    return a.new()


@primitive(
    grad=(lambda g, a: g[..., None, None] * cofactors_p(a),),
    sbp=each_matrix(),
    holomorphic=True,
    batch=folds.leading,
)
def det_p(a: Spec) -> Spec:
    check_square("A", a)
    return a.new(a.shape[:-2])


@operator(LINALG)
def det(A: Tensor) -> Tensor:
    """The determinant of each matrix. Its derivatives are right at singular matrices too.

    >>> flow.linalg.det(flow.tensor([[1.0, 2.0], [4.0, 4.0]]))
    tensor(-4.)
    """
    return det_p(A)


@operator(FLOW | METHOD, name="det")
def _older_det(input: Tensor) -> Tensor:
    """The older name of `linalg.det`."""
    return det(input)


def _slogdet_grad(g: Sequence[Tensor | None], a: Tensor, out: Sequence[Tensor]) -> Tensor | None:
    if g[1] is None and not a.dtype.is_complex:
        return a.new_zeros(a.shape)
    grad_sign, scale = map(or_zeros, g, out)
    if a.dtype.is_complex:
        scale = scale + 1j * (grad_sign * out[0].conj()).imag
    return scale[..., None, None] * inv_ex(a).inverse.mH


@primitive(grad=(_slogdet_grad,), sbp=each_matrix(results=2), batch=folds.leading)
def slogdet_p(a: Spec) -> tuple[Spec, Spec]:
    check_square("A", a)
    return a.new(a.shape[:-2]), a.new(a.shape[:-2], a.dtype.to_real())


class SignAndLogarithm(NamedTuple):
    """A determinant, as `sign * exp(logabsdet)`."""

    sign: Tensor
    logabsdet: Tensor


@operator(LINALG)
def slogdet(A: Tensor) -> SignAndLogarithm:
    """The determinant's sign and the logarithm of its magnitude, which does not overflow."""
    return SignAndLogarithm(*slogdet_p(A))


@operator(FLOW | METHOD, name="slogdet")
def _older_slogdet(input: Tensor) -> SignAndLogarithm:
    """The older name of `linalg.slogdet`."""
    return slogdet(input)


@operator(FLOW | METHOD)
def logdet(input: Tensor) -> Tensor:
    """The logarithm of the determinant: NaN if that is negative."""
    sign, logarithm = slogdet_p(input)
    if input.dtype.is_complex:
        return sign.log() + logarithm
    return logarithm.masked_fill(sign < 0, math.nan)
