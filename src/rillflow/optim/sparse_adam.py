"""Adam for sparse gradients."""

from __future__ import annotations

from rillflow._core.checks import check_positive
from rillflow._core.tensor import Tensor
from rillflow._ops.pointwise.optimizer_steps import adam_p
from rillflow.optim._per_parameter import PerParameter, Scalar, scalar
from rillflow.optim.optimizer import Group, ParamsT

__all__ = ["SparseAdam"]


class SparseAdam(PerParameter):
    """Adam on the rows that a sparse gradient has. The other rows, and their moments, stay."""

    def __init__(
        self,
        params: ParamsT,
        lr: Scalar = 1e-3,
        betas: tuple[Scalar, Scalar] = (0.9, 0.999),
        eps: float = 1e-8,
        maximize: bool = False,
    ) -> None:
        super().__init__(params, lr=lr, betas=betas, eps=eps, maximize=maximize)
        check_positive("SparseAdam: lr", float(lr), ValueError)
        check_positive("SparseAdam: eps", eps, ValueError)

    def _check_group(self, group: Group) -> None:
        if any(x.is_sparse or x.is_complex() for x in group["params"]):
            raise ValueError("SparseAdam: the parameters themselves must be dense and real")

    def _check_grad(self, grad: Tensor, group: Group) -> None:
        if not grad.is_sparse:
            raise RuntimeError("gradients must be sparse; Adam takes dense ones")

    def _update(self, parameter: Tensor, grad: Tensor, group: Group) -> None:
        state, (beta1, beta2) = self.state[parameter], map(scalar, group["betas"])
        step = state["step"] = state.get("step", 0) + 1
        tables = [parameter, *self._state(parameter, "exp_avg", "exp_avg_sq")]
        grad = grad.coalesce()
        positions = grad.indices()[0]
        values, mean, square = (table.index_select(0, positions) for table in tables)
        lr = scalar(group["lr"]) * (1 - beta2**step) ** 0.5 / (1 - beta1**step)
        settings = 1.0 - beta1, 1.0 - beta2, lr, 1.0, group["eps"], 1.0
        updated = adam_p(values, grad.values(), mean, square, *settings)
        for table, rows in zip(tables, updated, strict=True):
            table.index_copy_(0, positions, rows)
