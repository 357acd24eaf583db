"""Stochastic gradient descent."""

from __future__ import annotations

from typing import Any

from rillflow._core import dialect
from rillflow._core.oneflow_forms import oneflow_form
from rillflow._core.spec import Layout
from rillflow._core.tensor import Tensor
from rillflow._ops.pointwise.optimizer_steps import sgd_momentum_p
from rillflow.optim._per_parameter import (
    PerParameter,
    Scalar,
    as_real,
    decayed,
    descend,
    members,
    scalar,
    step_of,
)
from rillflow.optim.optimizer import Group, ParamsT

__all__ = ["SGD"]


class SGD(PerParameter):
    """Gradient descent, optionally with momentum (plain or Nesterov's) and weight decay.

    >>> x = flow.ones(1, requires_grad=True)
    >>> (x * x).sum().backward()
    >>> flow.optim.SGD([x], lr=0.25).step()
    >>> x.item()
    0.5
    """

    _takes_lists = True
    _takes_sparse = True

    @oneflow_form("nesterov", "maximize contiguous_params fused")
    def __init__(
        self,
        params: ParamsT,
        lr: Scalar = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: Scalar = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        contiguous_params: bool = False,
    ) -> None:
        if (
            nesterov
            and (not momentum or dampening)
            and not dialect.current().has_oneflow_optimizers
        ):
            raise ValueError(
                f"SGD: nesterov needs momentum and no dampening, got {momentum} and {dampening}"
            )
        super().__init__(
            params, lr=lr, momentum=momentum, dampening=dampening, weight_decay=weight_decay,
            nesterov=nesterov, maximize=maximize, foreach=foreach, differentiable=differentiable,
            fused=fused,
        )  # fmt: skip

    def _age(self, state: dict[str, Any]) -> bool:
        return state.get("momentum_buffer") is not None

    def _update(self, parameter: Tensor, grad: Tensor, group: Group) -> None:
        values, lr, decay = as_real(parameter), scalar(group["lr"]), scalar(group["weight_decay"])
        is_dense, share = parameter._spec.layout is Layout.strided, 1.0
        if is_dense and grad.is_sparse and (decay or group["momentum"]):  # These move all rows.
            grad = grad.to_dense()
        if not group["momentum"]:
            descend(values, decayed(values, grad, group), lr)
            return
        if group["maximize"] and dialect.current().sgd_ascends_decay:
            decay = -decay
        if dampening := group["dampening"]:
            is_first = not self._age(self.state[members(parameter)[0]])
            share -= dampening if not is_first or dialect.current().sgd_dampens_first_step else 0
        (velocity,) = self._state(parameter, "momentum_buffer")
        if not is_dense:
            grad, momentum = decayed(values, grad, group), group["momentum"]
            velocity.mul_(momentum).add_(grad, alpha=share)
            descend(values, grad + momentum * velocity if group["nesterov"] else velocity, lr)
            return
        step_of(sgd_momentum_p, values)(
            values, grad, velocity, lr, group["momentum"], share, decay,
            decays=bool(decay), nesterov=bool(group["nesterov"]), out=(values, velocity),
        )  # fmt: skip
