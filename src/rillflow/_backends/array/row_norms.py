"""Layer, RMS and group norm. A group is a row, once its channels are laid end to end."""

from rillflow._backends.array.reduction import total
from rillflow._backends.array.registry import Array, Namespace, array_kernel
from rillflow._core.spec import Spec
from rillflow._ops.nn.row_norms import (
    group_norm_backward_p,
    group_norm_p,
    row_norm_backward_p,
    row_norm_p,
)


def _mean(rows: Array) -> Array:
    return (total(rows, -1, keepdim=True) / rows.shape[-1]).astype(rows.dtype)


def _standardized(rows: Array, eps: float, centred: bool) -> tuple[Array, Array]:
    if centred:
        rows = rows - _mean(rows)
        rows -= _mean(rows)  # What rounding left of a large mean.
    squares = total(rows.astype("float64") ** 2, -1, keepdim=True)
    factor = ((squares / rows.shape[-1] + eps) ** -0.5).astype(rows.dtype)
    return rows * factor, factor


def _unstandardized_grad(g: Array, standard: Array, factor: Array, centred: bool) -> Array:
    along = standard * _mean(g * standard)
    return factor * (g - along - _mean(g) if centred else g - along)


def _affine(x: Array, weight: Array, bias: Array = None, dim: int = -1) -> Array:
    shape = (-1, *[1] * (x.ndim - 1 - dim % x.ndim))
    x = x if weight is None else x * weight.reshape(shape)
    return x if bias is None else x + bias.reshape(shape)


@array_kernel(row_norm_p)
def _row_norm(
    xp: Namespace, out: Spec, x: Array, weight: Array, bias: Array, *, eps: float, centred: bool
) -> Array:
    return _affine(_standardized(x, eps, centred)[0], weight, bias)


@array_kernel(row_norm_backward_p)
def _row_norm_backward(
    xp: Namespace, out: object, g: Array, x: Array, weight: Array, *, eps: float, centred: bool
) -> tuple[Array, ...]:
    standard, factor = _standardized(x, eps, centred)
    x_grad = _unstandardized_grad(_affine(g, weight), standard, factor, centred)
    dims = tuple(range(x.ndim - 1))
    return x_grad, total(g * standard, dims), total(g, dims)


@array_kernel(group_norm_p)
def _group_norm(
    xp: Namespace, out: Spec, x: Array, weight: Array, bias: Array, *, groups: int, eps: float
) -> Array:
    standard, _ = _standardized(x.reshape(len(x), groups, -1), eps, centred=True)
    return _affine(standard.reshape(x.shape), weight, bias, dim=1)


@array_kernel(group_norm_backward_p)
def _group_norm_backward(
    xp: Namespace, out: object, g: Array, x: Array, weight: Array, *, groups: int, eps: float
) -> tuple[Array, ...]:
    standard, factor = _standardized(x.reshape(len(x), groups, -1), eps, centred=True)
    weighted = _affine(g, weight, dim=1).reshape(standard.shape)
    x_grad = _unstandardized_grad(weighted, standard, factor, centred=True)
    dims = (0, *range(2, x.ndim))
    return x_grad.reshape(x.shape), total(g * standard.reshape(x.shape), dims), total(g, dims)
