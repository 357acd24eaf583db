"""Adafactor."""

from __future__ import annotations

from rillflow._core.checks import FLOATING, check_not_negative
from rillflow._core.tensor import Tensor
from rillflow._ops.limits import finfo
from rillflow.optim._per_parameter import PerParameter, Scalar, check_pair, decayed, descend, scalar
from rillflow.optim.optimizer import Group, ParamsT

__all__ = ["Adafactor"]


def _root_mean_square(x: Tensor) -> Tensor:
    return x._upcast().square().mean().sqrt()


class Adafactor(PerParameter):
    """Steps relative to each tensor's size, in little memory (Shazeer and Stern, 2018).

    A matrix keeps second moments for its rows and columns only. `eps` holds floors for the root of
    a second moment, by default the dtype's precision, and for a tensor's size. Steps whose root
    mean square exceeds `d` are scaled down to it.
    """

    _kinds = FLOATING

    def __init__(
        self,
        params: ParamsT,
        lr: Scalar = 1e-2,
        beta2_decay: float = -0.8,
        eps: tuple[float | None, float] = (None, 1e-3),
        d: float = 1.0,
        weight_decay: float = 0.0,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
    ) -> None:
        floors = (
            [0.0 if floor is None else floor for floor in eps]
            if isinstance(eps, tuple | list)
            else eps
        )
        check_pair("Adafactor: eps", floors)
        check_not_negative("Adafactor: eps", min(floors), ValueError)
        if not (beta2_decay <= 0 and d >= 1):
            raise ValueError(
                "Adafactor: beta2_decay must be at most 0 and d at least 1,"
                f" got {beta2_decay} and {d}"
            )
        super().__init__(
            params, lr=lr, beta2_decay=beta2_decay, eps=eps, d=d, weight_decay=weight_decay,
            foreach=foreach, maximize=maximize,
        )  # fmt: skip

    def _variance(self, parameter: Tensor, squares: Tensor, share: float, floor: float) -> Tensor:
        def running(name: str, sample: Tensor) -> Tensor:
            return self._state(parameter, name, like=sample)[0].lerp_(sample, share)._upcast()

        if squares.ndim < 2:
            return running("variance", squares)
        rows = running("row_var", squares.mean(-1, keepdim=True))
        columns = running("col_var", squares.mean(-2, keepdim=True))
        return rows * columns / rows.mean(-2, keepdim=True).clamp_min(floor)

    def _update(self, parameter: Tensor, grad: Tensor, group: Group) -> None:
        step, lr, (floor, least_size) = (
            self._count_step(parameter),
            scalar(group["lr"]),
            group["eps"],
        )
        floor = finfo(parameter.dtype).eps if floor is None else floor
        rate = lr.clamp_max(step**-0.5) if isinstance(lr, Tensor) else min(lr, step**-0.5)
        rate = rate * _root_mean_square(parameter).clamp_min(least_size)
        decayed(parameter, grad, group, decoupled=True)
        variance = self._variance(parameter, grad * grad, step ** group["beta2_decay"], floor)
        move = grad * variance.clamp_min(floor * floor).rsqrt()
        descend(parameter, move, rate / (_root_mean_square(move) / group["d"]).clamp_min(1))
