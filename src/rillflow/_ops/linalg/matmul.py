"""Matrix products."""

from __future__ import annotations

import math
from collections.abc import Callable

from rillflow._core import folds, sbp
from rillflow._core.annotations import Number, Spec, Tensor
from rillflow._core.batching import writable_with
from rillflow._core.checks import (
    NUMERIC,
    as_number,
    check_fits,
    check_kind,
    check_min_rank,
    check_rank,
    check_same_dtype,
    check_shape,
    describe,
)
from rillflow._core.dispatch.operator import EVERYWHERE, FLOW, LINALG, METHOD, operator
from rillflow._core.dispatch.primitive import primitive
from rillflow._core.dtype import DType, Kind, bool_, computing_dtype, float16, promote_types
from rillflow._core.spec import broadcast_shapes
from rillflow._ops.shape.views import detached_view

_MILD_FACTOR = 256


def _is_by_columns(x: Spec) -> bool:
    return x.strides[-2] == 1 and x.strides[-1] > 1


def _product_like(like: Spec, a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`, by columns if `like` is stored so. A weight's gradient then needs no transposing."""
    return matmul_p(b.mT, a.mT).mT if _is_by_columns(like) else matmul_p(a, b)


def _signatures(a: Spec, b: Spec) -> list[sbp.Signature]:
    batch = range(a.ndim - 2)
    return sbp.signatures(
        [(*batch, "m", "k"), (*batch, "k", "n")], (*batch, "m", "n"), linear=[(0,), (1,)]
    )


@primitive(
    grad=(
        lambda g, b, a_spec: _product_like(a_spec, g, b.mT),
        lambda g, a, b_spec: _product_like(b_spec, a.mT, g),
    ),
    sbp=_signatures,
    holomorphic=True,
    batch=lambda call: (
        folds.leading(call) if all(call.batched) or call.results[0].ndim > 2 else None
    ),
)
def matmul_p(a: Spec, b: Spec) -> Spec:
    """Matrices, or equal batches of them."""
    check_same_dtype(input=a, other=b)
    check_kind("input", a.dtype, NUMERIC)
    if a.shape[:-2] != b.shape[:-2] or a.shape[-1] != b.shape[-2]:
        raise RuntimeError(_mismatch(a, b))
    return a.new((*a.shape[:-1], b.shape[-1]))


def _as_rows(x: Tensor) -> Tensor:
    shape = x._spec.shape
    return x if len(shape) == 2 else x.reshape(math.prod(shape[:-1]), shape[-1])


def _decomposed_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    shape = linear_p.infer(x._spec, weight._spec, None if bias is None else bias._spec).shape
    if bias is not None:
        wide = _decomposed_linear(x._upcast(), weight._upcast(), None)
        return writable_with(wide, bias).add_(bias._upcast()).to(x.dtype)
    product = matmul_p(_as_rows(x), weight.mT)
    return product if x.ndim == 2 else detached_view(product.view(shape))


def _linear_signatures(x: Spec, weight: Spec, bias: Spec | None) -> list[sbp.Signature]:
    rows, last = range(x.ndim - 1), x.ndim - 1
    terms = () if bias is None else (2,)
    operands = [rows, ("n",), () if bias is None else ("n",)]
    others = sbp.signatures(operands, (*rows, "n"), linear=[(0, *terms), (1, *terms)])
    # Where the features are split, each rank has a term of the product, and so one of the bias.
    addend = sbp.Unsplit.BROADCAST if bias is None else sbp.Unsplit.PARTIAL_SUM
    features = sbp.Signature((sbp.Split(last), sbp.Split(1), addend), (sbp.Unsplit.PARTIAL_SUM,))
    return [*others[:last], features, *others[last:]]


def _linear_weight_grad(g: Tensor, x: Tensor, weight_spec: Spec) -> Tensor:
    """By columns if the weight is stored so, which spares transposing it."""
    if _is_by_columns(weight_spec):
        return linear_weight_grad_p(x, g).mT
    return linear_weight_grad_p(g, x)


def _many_layers(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None:
        return matmul_p(x, weight.mT)
    product = matmul_p(x._upcast(), weight._upcast().mT)
    return writable_with(product, bias).add_(bias._upcast().unsqueeze(1))


def _rows(x: Spec) -> folds.Place:
    return folds.Place((math.prod(x.shape[:-1]), x.shape[-1]))


def _linear_fold(call: folds.Examples) -> folds.Fold | None:
    if not any(call.batched[1:]):
        return folds.leading_in_first(call)
    x, weight, bias = call.operands
    places = [_rows(x), folds.Place(weight.shape), bias and folds.Place(bias.shape)]
    return call.fold(places, [_rows(call.results[0])], _many_layers)


def _weight_grad_fold(call: folds.Examples) -> folds.Fold:
    return call.fold(list(map(_rows, call.operands)), None, lambda a, b: matmul_p(a.mT, b))


@primitive(
    grad=(lambda g, weight: matmul(g, weight), _linear_weight_grad, lambda g: g),
    sbp=_linear_signatures,
    decompose=_decomposed_linear,
    decomposed_by=("sparse", "traced"),
    holomorphic=True,
    batch=_linear_fold,
)
def linear_p(x: Spec, weight: Spec, bias: Spec | None) -> Spec:
    """`x @ weight.T + bias`, for rows in any shape. Flattening them first would lose a split."""
    check_min_rank("input", x, 1)
    check_rank("weight", weight, 2)
    check_same_dtype(input=x, weight=weight, bias=bias)
    check_kind("input", x.dtype, NUMERIC)
    check_features(x, weight)
    if bias is not None:
        check_shape("bias", bias, weight.shape[:1])
    return x.new((*x.shape[:-1], weight.shape[0]))


@primitive(
    grad=(lambda g, b: linear_p(b, g, None), lambda g, a: matmul(a, g)),
    sbp=lambda a, b: sbp.signatures(
        [(*(rows := range(a.ndim - 1)), "k"), (*rows, "n")], ("k", "n"), linear=[(0,), (1,)]
    ),
    decompose=lambda a, b: matmul_p(_as_rows(a).mT, _as_rows(b)),
    decomposed_by=("traced",),
    holomorphic=True,
    batch=lambda call: _weight_grad_fold(call) if all(call.batched) else None,
)
def linear_weight_grad_p(a: Spec, b: Spec) -> Spec:
    """The sum of the outer products of corresponding rows."""
    return a.new((a.shape[-1], b.shape[-1]))


def check_features(x: Spec, weight: Spec) -> None:
    if x.shape[-1] != (features := weight.shape[-1]):
        raise RuntimeError(
            f"input must end in the weight's {features} features, got shape {x.shape}"
        )


def _mismatch(a: Spec, b: Spec) -> str:
    return f"shapes {a.shape} and {b.shape} cannot be multiplied: their inner or batch sizes differ"


def _transposed(name: str, wanted: bool, x: Tensor) -> Tensor:
    if not isinstance(wanted, int):
        raise TypeError(f"{name} must be a bool, not {describe(wanted)}")
    return x.mT if wanted and x.ndim > 1 else x


@operator(FLOW | METHOD | LINALG)
def matmul(
    input: Tensor,
    other: Tensor,
    transpose_a: bool = False,
    transpose_b: bool = False,
    alpha: Number = 1,
) -> Tensor:
    """The matrix product. A vector counts as a row or a column, and batch dimensions broadcast.

    As in OneFlow, either operand's matrices may be transposed first, and `alpha` scales the result.

    >>> flow.matmul(flow.ones(2, 3), flow.arange(3.0))
    tensor([3., 3.])
    """
    if transpose_a is not False or transpose_b is not False or type(alpha) is not int or alpha != 1:
        input = _transposed("transpose_a", transpose_a, input)
        other = _transposed("transpose_b", transpose_b, other)
        if as_number("alpha", alpha) != 1:  # The product alone may overflow half precision.
            check_same_dtype(input=input, other=other)
            if not (input.is_floating_point() or input.is_complex()) and alpha != int(alpha.real):
                raise RuntimeError(f"alpha must be whole for {input.dtype} tensors, got {alpha}")
            product, rest = _unscaled_product(matmul, input, other, alpha)
            return _scaled("alpha", rest, product).to(input.dtype)
    a, b = input._spec, other._spec
    if a.ndim == b.ndim >= 2 and a.shape[:-2] == b.shape[:-2]:
        return matmul_p(input, other)
    check_min_rank("input", a, 1)
    check_min_rank("other", b, 1)
    if a.shape[-1] != b.shape[max(-2, -b.ndim)]:
        raise RuntimeError(_mismatch(a, b))
    if b.ndim <= 2:
        check_same_dtype(input=a, other=b)
        if b.ndim == 2:  # One tall product is faster than a batch.
            return linear_p(input, other.mT, None)
        return detached_view(linear_p(input, other.unsqueeze(0), None).squeeze(-1))
    if a.ndim == 1:
        return detached_view(matmul(input.unsqueeze(0), other).squeeze(-2))
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return matmul_p(input.expand(*batch, *a.shape[-2:]), other.expand(*batch, *b.shape[-2:]))


@operator(FLOW | METHOD)
def mm(input: Tensor, mat2: Tensor) -> Tensor:
    """The product of two matrices."""
    check_rank("input", input, 2)
    check_rank("mat2", mat2, 2)
    return matmul_p(input, mat2)


@operator(FLOW | METHOD)
def bmm(
    input: Tensor,
    mat2: Tensor,
    transpose_a: bool = False,
    transpose_b: bool = False,
    alpha: Number = 1,
) -> Tensor:
    """The products of two equally long batches of matrices. `matmul` explains the rest."""
    check_rank("input", input, 3)
    check_rank("mat2", mat2, 3)
    if input.shape[0] != mat2.shape[0]:
        raise RuntimeError(_mismatch(input._spec, mat2._spec))
    return matmul(input, mat2, transpose_a, transpose_b, alpha)


@operator(FLOW | METHOD)
def mv(input: Tensor, vec: Tensor) -> Tensor:
    """A matrix times a vector."""
    check_rank("input", input, 2)
    check_rank("vec", vec, 1)
    return matmul(input, vec)


@operator(FLOW | METHOD)
def dot(input: Tensor, tensor: Tensor) -> Tensor:
    """The inner product of two vectors."""
    check_rank("input", input, 1)
    check_rank("tensor", tensor, 1)
    return matmul(input, tensor)


@operator(FLOW | METHOD)
def vdot(input: Tensor, other: Tensor) -> Tensor:
    """The inner product of two vectors, with the first conjugated."""
    check_rank("input", input, 1)
    check_rank("other", other, 1)
    return matmul(input.conj(), other)


@operator(FLOW | METHOD, aliases=["ger"])
def outer(input: Tensor, vec2: Tensor) -> Tensor:
    """The matrix of products of two vectors' elements."""
    check_rank("input", input, 1)
    check_rank("vec2", vec2, 1)
    return input.unsqueeze(1) * vec2


def _scaled(name: str, factor: Number, x: Tensor) -> Tensor:
    """`factor * x`, in the dtype of `x`."""
    factor = as_number(name, factor)
    if factor == 1:
        return x
    check_fits(name, factor, x.dtype)
    number_type = (bool, int, float, complex)[x.dtype._kind]
    return x * number_type(factor if x.dtype.is_complex else factor.real)


def _unscaled_product(
    multiply: Callable[[Tensor, Tensor], Tensor], a: Tensor, b: Tensor, alpha: Number
) -> tuple[Tensor, Number]:
    """A product that overflows no sooner than `alpha` times it, and the factor that it yet needs.

    Half precision is widened first, but on a GPU, where that would cost the tensor cores. There a
    float16 operand takes a small factor's power of two, which rounds only subnormal results.
    """
    number = as_number("alpha", alpha)
    if not (a.is_cuda and a.dtype._is_half and type(number) in (int, float)):
        return multiply(a._upcast(), b._upcast()), alpha
    if a.dtype is not float16 or 1 <= abs(number) <= _MILD_FACTOR:
        return multiply(a, b), alpha
    if not 1 / _MILD_FACTOR <= abs(number) < 1:
        return multiply(a._upcast(), b._upcast()), alpha
    power = 2.0 ** math.floor(math.log2(abs(number)))
    return multiply(a * power, b), number / power


def check_addend(name: str, addend: Tensor, product: Tensor) -> None:
    shape, target = addend._spec.shape, product._spec.shape
    pairs = zip(reversed(shape), reversed(target), strict=False)
    if len(shape) > len(target) or any(size not in (1, wanted) for size, wanted in pairs):
        raise RuntimeError(f"{name} must broadcast to the product's shape, {target}, got {shape}")


def _blend(input: Tensor, product: Tensor, alpha: Number, beta: Number) -> Tensor:
    """`beta * input + alpha * product`. With a `beta` of zero, NaN in the input is ignored."""
    check_addend("input", input, product)
    x = input if product.dtype._is_half and beta in (0, 1) else input._upcast()
    x = x.where(x.new_zeros((), dtype=bool_), False) if beta == 0 else _scaled("beta", beta, x)
    if product.dtype._is_half:
        return x.add(product, alpha=alpha).to(input.dtype)
    return (_scaled("alpha", alpha, product) + x).to(input.dtype)


@operator(EVERYWHERE)
def addmm(input: Tensor, mat1: Tensor, mat2: Tensor, alpha: Number = 1, beta: Number = 1) -> Tensor:
    """`beta * input + alpha * (mat1 @ mat2)`. With a `beta` of zero, the input is not read.

    By position, as in OneFlow, `alpha` comes before `beta`.

    >>> flow.addmm(flow.ones(1), flow.ones(1, 2), flow.ones(2, 2), alpha=10)
    tensor([[21., 21.]])
    """
    check_same_dtype(input=input, mat1=mat1, mat2=mat2)
    is_plain = as_number("beta", beta) == 1 == as_number("alpha", alpha)
    if is_plain and mat1.ndim == mat2.ndim == 2 and (mat1.shape[1], *input.shape) == mat2.shape:
        return linear_p(mat1, mat2.mT, input)
    return _blend(input, *_unscaled_product(mm, mat1, mat2, alpha), beta)


@operator(EVERYWHERE)
def addmv(
    input: Tensor, mat: Tensor, vec: Tensor, *, beta: Number = 1, alpha: Number = 1
) -> Tensor:
    """`addmm` for a matrix and a vector."""
    check_same_dtype(input=input, mat=mat, vec=vec)
    return _blend(input, *_unscaled_product(mv, mat, vec, alpha), beta)


@operator(EVERYWHERE)
def baddbmm(
    input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: Number = 1, alpha: Number = 1
) -> Tensor:
    """`addmm` for batches of matrices."""
    check_same_dtype(input=input, batch1=batch1, batch2=batch2)
    return _blend(input, *_unscaled_product(bmm, batch1, batch2, alpha), beta)


@operator(EVERYWHERE)
def addbmm(
    input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: Number = 1, alpha: Number = 1
) -> Tensor:
    """`addmm` for the sum of a batch of products."""
    check_rank("batch1", batch1, 3)
    check_rank("batch2", batch2, 3)
    check_same_dtype(input=input, batch1=batch1, batch2=batch2)
    if batch1.shape[::2] != batch2.shape[:2]:
        raise RuntimeError(_mismatch(batch1._spec, batch2._spec))
    side_by_side, stacked = batch1.transpose(0, 1).flatten(1), batch2.flatten(0, 1)
    return addmm(input, side_by_side, stacked, beta=beta, alpha=alpha)


def _check_factor(name: str, factor: Number, dtype: DType) -> None:
    if isinstance(factor, bool) and dtype is not bool_:
        raise RuntimeError(f"{name} may be a boolean only for boolean tensors, got {dtype}")
    if isinstance(factor, float | complex) and dtype._kind < Kind.FLOAT:
        raise RuntimeError(f"{name} must be an integer for {dtype} tensors, got {factor}")


@operator(EVERYWHERE)
def addr(
    input: Tensor, vec1: Tensor, vec2: Tensor, *, beta: Number = 1, alpha: Number = 1
) -> Tensor:
    """`addmm` for the outer product of two vectors. Their dtypes may differ."""
    check_rank("vec1", vec1, 1)
    dtype = promote_types(input.dtype, promote_types(vec1.dtype, vec2.dtype))
    _check_factor("beta", beta, dtype)
    _check_factor("alpha", alpha, dtype)
    wide = computing_dtype(dtype)
    return _blend(input.to(dtype), outer(vec1.to(wide), vec2.to(wide)), alpha, beta)
