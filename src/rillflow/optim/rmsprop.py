"""RMSprop."""

from __future__ import annotations

from rillflow._core import dialect
from rillflow._core.checks import check_not_negative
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

__all__ = ["RMSprop"]


class RMSprop(PerParameter):
    """Steps divided by the root of a running mean square of the gradient, or of its variance."""

    _takes_lists = True

    @oneflow_form("centered", "contiguous_params", lr=1e-3)
    def __init__(
        self,
        params: ParamsT,
        lr: Scalar = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        *,
        contiguous_params: bool = False,
    ) -> None:
        check_not_negative("RMSprop: alpha", alpha, ValueError)
        super().__init__(
            params, lr=lr, alpha=alpha, eps=eps, weight_decay=weight_decay, momentum=momentum,
            centered=centered, capturable=capturable, foreach=foreach, maximize=maximize,
            differentiable=differentiable,
        )  # fmt: skip

    def _update(self, parameter: Tensor, grad: Tensor, group: Group) -> None:
        values, alpha = as_real(parameter), group["alpha"]
        grad = decayed(values, grad, group)
        self._count_step(parameter)
        square = average_in(self._state(parameter, "square_avg")[0], grad * grad, alpha)
        if group["centered"]:
            mean = self._state(parameter, "grad_avg")[0].lerp_(grad, 1 - alpha)
            square = square.addcmul(mean, mean, value=-1)
        if dialect.current().rmsprop_eps_under_root:
            move = grad / (square + group["eps"]).sqrt()
        else:
            move = grad / (square.sqrt() + group["eps"])
        if group["momentum"]:
            move = self._state(parameter, "momentum_buffer")[0].mul_(group["momentum"]).add_(move)
        descend(values, move, group["lr"])
