"""Adagrad."""

from __future__ import annotations

from rillflow._core.oneflow_forms import oneflow_form
from rillflow._core.tensor import Tensor
from rillflow.optim._per_parameter import (
    PerParameter,
    Scalar,
    as_real,
    decayed,
    descend,
    members,
    scalar,
    scalar_state,
)
from rillflow.optim.optimizer import Group, ParamsT

__all__ = ["Adagrad"]


class Adagrad(PerParameter):
    """Steps divided by the root of the sum of all squared gradients (Duchi et al., 2011)."""

    _takes_lists = True
    _takes_sparse = True

    @oneflow_form("eps", "contiguous_params", lr=1e-3)
    def __init__(
        self,
        params: ParamsT,
        lr: Scalar = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        contiguous_params: bool = False,
    ) -> None:
        super().__init__(
            params, lr=lr, lr_decay=lr_decay, weight_decay=weight_decay,
            initial_accumulator_value=initial_accumulator_value, eps=eps, foreach=foreach,
            maximize=maximize, differentiable=differentiable, fused=fused,
        )  # fmt: skip
        for group in self.param_groups:
            for parameter in group["params"]:
                self._start(parameter, group)

    def _start(self, parameter: Tensor, group: Group) -> None:
        self.state[parameter]["step"] = scalar_state(0)
        self._state(parameter, "sum")[0].fill_(group["initial_accumulator_value"])

    def share_memory(self) -> None:
        """Move the sums into memory that other processes can share."""
        for state in self.state.values():
            state["sum"].share_memory_()

    def _check_grad(self, grad: Tensor, group: Group) -> None:
        super()._check_grad(grad, group)
        if grad.is_sparse and group["weight_decay"]:
            raise RuntimeError("weight_decay must be 0 for a sparse gradient")

    def _update(self, parameter: Tensor, grad: Tensor, group: Group) -> None:
        for member in members(parameter):
            if not self.state[member]:
                self._start(member, group)
        values, (total,) = as_real(parameter), self._state(parameter, "sum")
        lr = scalar(group["lr"]) / (1 + (self._count_step(parameter) - 1) * group["lr_decay"])
        if not grad.is_sparse:
            grad = decayed(values, grad, group)
            descend(values, grad / (total.addcmul_(grad, grad).sqrt() + group["eps"]), lr)
            return
        grad = grad.coalesce()
        positions, rows = grad.indices()[0], grad.values()
        totals = total.index_add_(0, positions, rows * rows).index_select(0, positions)
        values.index_add_(0, positions, -lr * rows / (totals.sqrt() + group["eps"]))
