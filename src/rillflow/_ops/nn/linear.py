"""The linear layer, as one primitive: a product that adds its bias while the rows are in cache."""

from __future__ import annotations

from rillflow._core.annotations import Spec, Tensor
from rillflow._core.checks import check_min_rank, check_rank, check_same_dtype
from rillflow._core.dispatch.operator import NN, operator
from rillflow._core.dispatch.primitive import shortcut
from rillflow._core.dtype import float32
from rillflow._ops.linalg.matmul import as_rows, check_addend, matmul, matmul_p


def _in_steps(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    check_min_rank("input", x, 1)
    check_rank("weight", weight, 1, 2)
    check_same_dtype(input=x, weight=weight, bias=bias)
    shape, features = x._spec.shape, weight._spec.shape[-1]
    if shape[-1] != features:
        raise RuntimeError(f"input must end in the weight's {features} features, got shape {shape}")
    if x.dtype._is_half:
        wide_bias = None if bias is None else bias._upcast()
        return linear_p(x._upcast(), weight._upcast(), wide_bias).to(x.dtype)
    product = matmul(x, weight.t())
    if bias is None:
        return product
    if bias._spec.shape != product._spec.shape[-1:]:
        check_addend("bias", bias, product)
    return product.add_(bias)


@shortcut(lambda a, b: matmul_p(as_rows(a).mT, as_rows(b)))
def linear_weight_grad_p(a: Spec, b: Spec) -> Spec | None:
    """The sum of the outer products of two tensors' rows, which is a weight's gradient."""
    return a.new((a.shape[-1], b.shape[-1])) if a.dtype is b.dtype is float32 else None


@shortcut(
    _in_steps,
    grad=(
        lambda g, weight: matmul(g, weight),
        lambda g, x: linear_weight_grad_p(g, x),
        lambda g: g,
    ),
)
def linear_p(x: Spec, weight: Spec, bias: Spec | None) -> Spec | None:
    usual = x.ndim >= 2 == weight.ndim and x.shape[-1] == weight.shape[1]
    usual = usual and x.dtype is weight.dtype is float32
    if usual and (bias is None or (bias.shape, bias.dtype) == (weight.shape[:1], float32)):
        return x.new((*x.shape[:-1], weight.shape[0]))
    return None


@operator(NN)
def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`input @ weight.T + bias`.

    >>> F.linear(flow.ones(3), flow.ones(2, 3), flow.tensor([0.0, 10.0]))
    tensor([ 3., 13.])
    """
    return linear_p(input, weight, bias)
