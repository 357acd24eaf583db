"""The linear layer."""

from __future__ import annotations

from rillflow._core.annotations import Tensor
from rillflow._core.batching import writable_with
from rillflow._core.checks import check_min_rank, check_rank, check_same_dtype
from rillflow._core.dispatch.operator import NN, operator
from rillflow._ops.linalg.matmul import check_addend, check_features, linear_p, matmul


@operator(NN)
def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`input @ weight.T + bias`.

    >>> F.linear(flow.ones(3), flow.ones(2, 3), flow.tensor([0.0, 10.0]))
    tensor([ 3., 13.])
    """
    shape = weight._spec.shape
    if len(shape) == 2 and (bias is None or bias._spec.shape == shape[:1]):
        return linear_p(input, weight, bias)
    check_min_rank("input", input, 1)
    check_rank("weight", weight, 1, 2)
    check_same_dtype(input=input, weight=weight, bias=bias)
    check_features(input._spec, weight._spec)
    if bias is None:
        return matmul(input, weight)
    product = matmul(input._upcast(), weight._upcast().t())
    check_addend("bias", bias, product)
    return writable_with(product, bias).add_(bias._upcast()).to(input.dtype)
