"""Conversions of distributions' parameters. Programs import this as `distributions.utils`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from numbers import Number
from typing import Any, Generic, TypeVar, cast

import rillflow as flow
from rillflow._core.annotations import DeviceLike, DType, Operand, Tensor
from rillflow._core.checks import describe
from rillflow._core.dispatch.overrides import has_override
from rillflow._ops.random.generator import twisting

__all__ = [
    "broadcast_all", "clamp_probs", "lazy_property", "logits_to_probs", "probs_to_logits",
    "tril_matrix_to_vec", "vec_to_tril_matrix",
]  # fmt: skip

T = TypeVar("T")

euler_constant = 0.5772156649015329


class lazy_property(Generic[T]):
    """A property that is computed once. It records gradients even if first read under `no_grad`."""

    def __init__(self, wrapped: Callable[[Any], T]) -> None:
        self.wrapped, self.__doc__ = wrapped, wrapped.__doc__

    def __get__(self, instance: object, owner: type | None = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        with flow.enable_grad():
            value = self.wrapped(instance)
        setattr(instance, self.wrapped.__name__, value)
        return value


def _is_tensor_like(x: object) -> bool:
    """Whether operators take it, as they do a proxy of fx."""
    return isinstance(x, Tensor) or has_override(type(x))


def broadcast_all(*values: Operand) -> tuple[Tensor, ...]:
    """Tensors and numbers as tensors of one shape. Numbers follow the first tensor's dtype.

    >>> flow.distributions.utils.broadcast_all(flow.zeros(2), 1)
    (tensor([0., 0.]), tensor([1., 1.]))
    """
    first = next((x for x in values if isinstance(x, Tensor)), None)

    def as_tensor(x: object) -> Tensor:
        if _is_tensor_like(x):
            return cast(Tensor, x)
        if not isinstance(x, Number):
            raise ValueError(f"a parameter must be a tensor or a number, not {describe(x)}")
        if first is None:
            return flow.tensor(x, dtype=flow.get_default_dtype())
        return first.new_tensor(x, dtype=flow.result_type(first, x))  # type: ignore[arg-type]

    tensors = flow.broadcast_tensors(*map(as_tensor, values))
    return tuple(tensors[i] for i in range(len(values)))  # A proxy of fx has no length.


def clamp_probs(probs: Tensor) -> Tensor:
    """Keep probabilities one rounding error away from 0 and 1, so that logarithms are finite."""
    margin = flow.finfo(probs.dtype).eps
    return probs.clamp(margin, 1 - margin)


def probs_to_logits(probs: Tensor, is_binary: bool = False) -> Tensor:
    """The logarithms of probabilities or, if `is_binary`, of their odds."""
    probs = clamp_probs(probs)
    return probs.log() - (-probs).log1p() if is_binary else probs.log()


def logits_to_probs(logits: Tensor, is_binary: bool = False) -> Tensor:
    """The inverse of `probs_to_logits`."""
    return logits.sigmoid() if is_binary else logits.softmax(-1)


def _triangle(size: int, diag: int, like: Tensor) -> Tensor:
    """The positions of a lower triangle in a flattened matrix."""
    rows, columns = flow.tril_indices(size, size, diag, device=like.device)
    return rows * size + columns


def tril_matrix_to_vec(mat: Tensor, diag: int = 0) -> Tensor:
    """The elements of square matrices on and below a diagonal, row by row."""
    if not -(size := mat.shape[-1]) <= diag < size:
        raise ValueError(f"tril_matrix_to_vec: diag must be from {-size} to {size - 1}, got {diag}")
    return mat.flatten(-2).index_select(-1, _triangle(size, diag, mat))


def triangle_side(count: int, diag: int) -> int:
    """The size of the square matrix that has `count` elements on and below a diagonal."""
    hidden = max(diag, 0) * (diag + 1) // 2  # Of the whole triangle, beyond the matrix's edges.
    side = (math.isqrt(8 * (count + 2 * hidden) + 1) - 1) // 2
    if side * (side + 1) // 2 != count + 2 * hidden:
        raise ValueError(f"no square matrix has {count} elements up to diagonal {diag}")
    return side - diag


def vec_to_tril_matrix(vec: Tensor, diag: int = 0) -> Tensor:
    """The inverse of `tril_matrix_to_vec`, with zeros above the diagonal."""
    size = triangle_side(vec.shape[-1], diag)
    flat = vec.new_zeros((*vec.shape[:-1], size * size))
    return flat.index_copy(-1, _triangle(size, diag, vec), vec).unflatten(-1, (size, size))


def _sum_rightmost(value: Tensor, dim: int) -> Tensor:
    """The sum over the last `dim` dimensions. Libraries of distributions import this name."""
    return value.sum(tuple(range(-dim, 0))) if dim else value


def _standard_normal(shape: Sequence[int], dtype: DType, device: DeviceLike) -> Tensor:
    """Libraries of distributions import this name."""
    return flow.randn(shape, dtype=dtype, device=device)


def open_uniform(shape: Sequence[int], like: Tensor) -> Tensor:
    """Draws strictly between 0 and 1, in single precision at least."""
    draws = flow.rand(shape, dtype=flow.promote_types(like.dtype, flow.float32), device=like.device)
    return draws.clamp_min_(flow.finfo(draws.dtype).eps / 2)


def follows_pytorch(like: Tensor) -> bool:
    """Whether a sample must take the steps that give PyTorch's values."""
    return twisting(None, like.device) is not None


def softplus(x: Tensor) -> Tensor:
    """`log(1 + exp(x))`, exact for large `x` too."""
    return -flow.nn.functional.logsigmoid(-x)


def weighted(weights: Tensor, logarithms: Tensor) -> Tensor:
    """The product, in which a weight of 0 cancels an infinity."""
    return weights * logarithms.masked_fill((weights == 0) & logarithms.isinf(), 0)
