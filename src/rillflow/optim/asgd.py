"""Averaged stochastic gradient descent."""

from __future__ import annotations

from rillflow._core.checks import check_not_negative
from rillflow._core.dtype import float64
from rillflow._core.tensor import Tensor
from rillflow.optim._per_parameter import (
    PerParameter,
    Scalar,
    as_real,
    decayed,
    descend,
    scalar,
    scalar_state,
)
from rillflow.optim.optimizer import Group, ParamsT

__all__ = ["ASGD"]


class ASGD(PerParameter):
    """Gradient descent at a falling rate, and a mean of its iterates (Polyak and Juditsky, 1992).

    The mean begins after `t0` steps, and is the entry "ax" of a parameter's state.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: Scalar = 1e-2,
        lambd: float = 1e-4,
        alpha: float = 0.75,
        t0: float = 1e6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
    ) -> None:
        check_not_negative("ASGD: lambd", lambd, ValueError)
        super().__init__(
            params, lr=lr, lambd=lambd, alpha=alpha, t0=t0, weight_decay=weight_decay,
            foreach=foreach, maximize=maximize, differentiable=differentiable,
            capturable=capturable,
        )  # fmt: skip

    def _update(self, parameter: Tensor, grad: Tensor, group: Group) -> None:
        values, lr, state = as_real(parameter), scalar(group["lr"]), self.state[parameter]
        grad, step = decayed(values, grad, group), self._count_step(parameter)
        for name, start in ("eta", lr), ("mu", 1.0):
            if not isinstance(state.get(name), Tensor):
                state[name] = scalar_state(state.get(name, start), parameter)
        eta, mu = (state[name].to(float64, copy=True) for name in ("eta", "mu"))
        descend(values, grad.add(values, alpha=group["lambd"]), eta)
        self._state(parameter, "ax")[0].lerp_(values, mu)
        state["eta"].fill_(lr / (1 + group["lambd"] * lr * step) ** group["alpha"])
        state["mu"].fill_(1 / max(1, step - group["t0"]))
