"""Rprop."""

from __future__ import annotations

from rillflow import _operators as flow
from rillflow._core.tensor import Tensor
from rillflow.optim._per_parameter import PerParameter, Scalar, as_real, check_pair, scalar
from rillflow.optim.optimizer import Group, ParamsT

__all__ = ["Rprop"]


class Rprop(PerParameter):
    """Steps by the gradient's sign, with a size for each element (Riedmiller and Braun, 1993).

    A size starts at `lr`. It shrinks by `etas[0]` when the sign flips, and grows by `etas[1]` when
    it holds, within the limits `step_sizes`.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: Scalar = 1e-2,
        etas: tuple[float, float] = (0.5, 1.2),
        step_sizes: tuple[float, float] = (1e-6, 50),
        *,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
    ) -> None:
        check_pair("Rprop: etas", etas)
        check_pair("Rprop: step_sizes", step_sizes)
        if not 0 < etas[0] < 1 < etas[1]:
            raise ValueError(f"Rprop: etas must be one between 0 and 1 and one above, got {etas}")
        super().__init__(
            params, lr=lr, etas=etas, step_sizes=step_sizes, capturable=capturable, foreach=foreach,
            maximize=maximize, differentiable=differentiable,
        )  # fmt: skip

    def _update(self, parameter: Tensor, grad: Tensor, group: Group) -> None:
        self._count_step(parameter)
        is_first, (shrink, grow) = "step_size" not in self.state[parameter], group["etas"]
        previous, size = self._state(parameter, "prev", "step_size")
        if is_first:
            size.add_(scalar(group["lr"]))
        agreement = grad * previous
        resized = flow.where(
            agreement > 0, size * grow, flow.where(agreement < 0, size * shrink, size)
        )
        size.copy_(resized.clamp(*group["step_sizes"]))
        previous.copy_(grad.masked_fill(agreement < 0, 0))
        as_real(parameter).addcmul_(previous.sign(), size, value=-1)
