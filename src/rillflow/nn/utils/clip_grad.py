"""Limiting the size of gradients. `foreach` is only a hint, and does nothing."""

from __future__ import annotations

from collections.abc import Iterable

from rillflow import linalg
from rillflow._core.checks import describe
from rillflow._core.dispatch.foreach import at_once
from rillflow._core.modes import no_grad
from rillflow._core.oneflow_forms import oneflow_form
from rillflow._core.tensor import Tensor
from rillflow._ops.creation.factories import zeros
from rillflow._ops.pointwise.arithmetic import mul_p
from rillflow._ops.pointwise.selection import clamp_p
from rillflow._ops.reduce.many_norms import norms_at_once
from rillflow._ops.shape.shaping import stack

__all__ = ["clip_grad_norm_", "clip_grad_value_", "clip_grads_with_norm_", "get_total_norm"]


def _listed(caller: str, tensors: Tensor | Iterable[Tensor]) -> list[Tensor]:
    several = isinstance(tensors, Iterable) and not isinstance(tensors, Tensor)
    items = list(tensors) if several else [tensors]
    for item in items:
        if not isinstance(item, Tensor):
            raise TypeError(f"{caller}: expected tensors, not {describe(item)}")
    return items  # type: ignore[return-value]


def _gradients(caller: str, parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    return [x.grad for x in _listed(caller, parameters) if x.grad is not None]


def _refuse_tables(caller: str, parameters: list[Tensor]) -> None:
    """The gradient of a `one_embedding` table's shadow is the Euclidean norm of its rows' own."""
    if any(x.grad is not None and hasattr(x, "_is_gradient_norm") for x in parameters):
        raise NotImplementedError(
            f"{caller}: a one_embedding's rows can be clipped only by the norm of order 2"
        )


def _total_norm(tensors: list[Tensor], order: float) -> Tensor:
    if not tensors:
        return zeros(())
    if (vector := norms_at_once(tensors, order)) is not None:
        return linalg.vector_norm(vector, order).to(tensors[0].dtype)
    norms = [linalg.vector_norm(x, order) for x in tensors]
    return linalg.vector_norm(stack([x.to(norms[0].device) for x in norms]), order)


@no_grad()
def get_total_norm(
    tensors: Tensor | Iterable[Tensor],
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """The norm of the tensors' elements, taken as one vector."""
    order = float(norm_type)
    total = _total_norm(_listed("get_total_norm", tensors), order)
    if total.is_global:  # Norms of order 0 and 1 come as partial sums.
        total = total.to_global(sbp=total.placement._replicated.sbp)
    if error_if_nonfinite and not total.isfinite():
        raise RuntimeError(
            f"get_total_norm: the norm of order {order} is non-finite, {total.item()};"
            " error_if_nonfinite=False would let it pass"
        )
    return total


@no_grad()
def clip_grads_with_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    total_norm: Tensor,
    foreach: bool | None = None,
) -> None:
    """`clip_grad_norm_`, with a norm that is already known."""
    factor = (float(max_norm) / (total_norm + 1e-6)).clamp(max=1.0)
    grads = _gradients("clip_grads_with_norm_", parameters)
    if at_once(mul_p, grads, factor, out=[grads]) is None:
        for grad in grads:
            grad.mul_(factor.to(grad.device) if factor.is_global or factor.is_cuda else factor)


@oneflow_form("norm_type", "fused error_if_nonfinite", {"fused": "foreach"})
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Scale the gradients so that their joint norm is at most `max_norm`. Returns the old norm.

    >>> x = flow.zeros(2, requires_grad=True)
    >>> x.grad = flow.tensor([3.0, 4.0])
    >>> nn.utils.clip_grad_norm_(x, 1.0), x.grad
    (tensor(5.), tensor([0.6000, 0.8000]))
    """
    parameters = _listed("clip_grad_norm_", parameters)
    if float(norm_type) != 2:
        _refuse_tables("clip_grad_norm_", parameters)
    total = get_total_norm(_gradients("clip_grad_norm_", parameters), norm_type, error_if_nonfinite)
    clip_grads_with_norm_(parameters, max_norm, total)
    return total


@no_grad()
def clip_grad_value_(
    parameters: Tensor | Iterable[Tensor], clip_value: float, foreach: bool | None = None
) -> None:
    """Clamp each element of the gradients to within `clip_value` of zero."""
    limit, parameters = float(clip_value), _listed("clip_grad_value_", parameters)
    _refuse_tables("clip_grad_value_", parameters)
    grads = _gradients("clip_grad_value_", parameters)
    if at_once(clamp_p, grads, -limit, limit, out=[grads]) is None:
        for grad in grads:
            grad.clamp_(-limit, limit)
