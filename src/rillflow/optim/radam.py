"""RAdam."""

from __future__ import annotations

from rillflow._core.tensor import Tensor
from rillflow.optim._per_parameter import PerParameter, Scalar, as_real, decayed, descend, scalar
from rillflow.optim.optimizer import Group, ParamsT

__all__ = ["RAdam"]


class RAdam(PerParameter):
    """Adam that scales steps only as far as the second moment is reliable (Liu et al., 2020)."""

    _takes_lists = True

    def __init__(
        self,
        params: ParamsT,
        lr: Scalar = 1e-3,
        betas: tuple[Scalar, Scalar] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
    ) -> None:
        super().__init__(
            params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay,
            decoupled_weight_decay=decoupled_weight_decay, foreach=foreach, maximize=maximize,
            capturable=capturable, differentiable=differentiable,
        )  # fmt: skip

    def _update(self, parameter: Tensor, grad: Tensor, group: Group) -> None:
        values, (beta1, beta2) = as_real(parameter), map(scalar, group["betas"])
        grad = decayed(values, grad, group, group["decoupled_weight_decay"])
        step = self._count_step(parameter)
        mean, square = self._moments(parameter, grad, group)
        lr, filled = group["lr"] / (1 - beta1**step), 1 - beta2**step
        # How many gradients the second moment is in effect the mean of: at most, and by now.
        most = 2 / (1 - beta2) - 1
        length = most - 2 * step * beta2**step / filled
        if length <= 5:
            descend(values, mean, lr)
            return
        trust = (length - 4) * (length - 2) * most / ((most - 4) * (most - 2) * length)
        descend(values, mean / (square.sqrt() + group["eps"]), lr * (trust * filled) ** 0.5)
