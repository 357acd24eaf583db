"""Adadelta."""

from __future__ import annotations

from rillflow._core.checks import check_probability
from rillflow._core.oneflow_forms import oneflow_form
from rillflow._core.tensor import Tensor
from rillflow.optim._per_parameter import (
    PerParameter,
    Scalar,
    as_real,
    average_in,
    decayed,
    descend,
)
from rillflow.optim.optimizer import Group, ParamsT

__all__ = ["Adadelta"]


class Adadelta(PerParameter):
    """Steps scaled by the ratio of recent steps to recent gradients (Zeiler, 2012)."""

    _takes_lists = True

    @oneflow_form("weight_decay", "maximize contiguous_params")
    def __init__(
        self,
        params: ParamsT,
        lr: Scalar = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        capturable: bool = False,
        maximize: bool = False,
        differentiable: bool = False,
        contiguous_params: bool = False,
    ) -> None:
        check_probability("Adadelta: rho", rho, ValueError)
        super().__init__(
            params, lr=lr, rho=rho, eps=eps, weight_decay=weight_decay, foreach=foreach,
            capturable=capturable, maximize=maximize, differentiable=differentiable,
        )  # fmt: skip

    def _update(self, parameter: Tensor, grad: Tensor, group: Group) -> None:
        values, rho, eps = as_real(parameter), group["rho"], group["eps"]
        grad = decayed(values, grad, group)
        self._count_step(parameter)
        square, moves = self._state(parameter, "square_avg", "acc_delta")
        move = grad * ((moves + eps) / (average_in(square, grad * grad, rho) + eps)).sqrt()
        average_in(moves, move * move, rho)
        descend(values, move, group["lr"])
