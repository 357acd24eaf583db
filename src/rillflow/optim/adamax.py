"""Adamax."""

from __future__ import annotations

from rillflow._core.tensor import Tensor
from rillflow.optim._per_parameter import PerParameter, Scalar, as_real, decayed, descend, scalar
from rillflow.optim.optimizer import Group, ParamsT

__all__ = ["Adamax"]


class Adamax(PerParameter):
    """Adam, scaled by a fading maximum of the gradient's magnitude (Kingma and Ba, 2015)."""

    _takes_lists = True

    def __init__(
        self,
        params: ParamsT,
        lr: Scalar = 2e-3,
        betas: tuple[Scalar, Scalar] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
    ) -> None:
        super().__init__(
            params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, foreach=foreach,
            maximize=maximize, differentiable=differentiable, capturable=capturable,
        )  # fmt: skip

    def _update(self, parameter: Tensor, grad: Tensor, group: Group) -> None:
        values, (beta1, beta2) = as_real(parameter), map(scalar, group["betas"])
        grad, step = decayed(values, grad, group), self._count_step(parameter)
        mean, peak = self._state(parameter, "exp_avg", "exp_inf")
        mean.lerp_(grad, 1 - beta1)
        peak.copy_((peak * beta2).maximum(grad.abs() + group["eps"]))
        descend(values, mean / peak, group["lr"] / (1 - beta1**step))
