"""Matrix products."""

import math

from rillflow._backends.array.registry import Array, Namespace, array_kernel
from rillflow._core.spec import Spec
from rillflow._ops.linalg.matmul import linear_p, linear_weight_grad_p, matmul_p


def _rows(x: Array) -> Array:
    return x if x.ndim == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


@array_kernel(matmul_p)
def _matmul(xp: Namespace, out: Spec, a: Array, b: Array) -> Array:
    return xp.matmul(a, b)


@array_kernel(linear_p)
def _linear(xp: Namespace, out: Spec, x: Array, weight: Array, bias: Array | None) -> Array:
    product = xp.matmul(_rows(x), weight.T).reshape(out.shape)
    return product if bias is None else xp.add(product, bias, out=product)


@array_kernel(linear_weight_grad_p)
def _linear_weight_grad(xp: Namespace, out: Spec, a: Array, b: Array) -> Array:
    return xp.matmul(_rows(a).T, _rows(b))
