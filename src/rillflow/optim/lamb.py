"""LAMB."""

from __future__ import annotations

from rillflow import _operators as flow
from rillflow._core.tensor import Tensor
from rillflow.optim._per_parameter import PerParameter, Scalar, as_real, decayed, descend, scalar
from rillflow.optim.optimizer import Group, ParamsT

__all__ = ["LAMB"]


class LAMB(PerParameter):
    """Adam with each tensor's step scaled to that tensor's norm (You et al., 2020).

    With `adam_w_mode`, weight decay joins the step once its scale is set; otherwise it joins the
    gradient.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: Scalar = 1e-3,
        betas: tuple[Scalar, Scalar] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        adam_w_mode: bool = True,
        do_bias_correction: bool = True,
        amsgrad: bool = False,
        contiguous_params: bool = False,
    ) -> None:
        if amsgrad:
            raise RuntimeError("LAMB: amsgrad must be False, as there is no such variant")
        super().__init__(
            params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, adam_w_mode=adam_w_mode,
            do_bias_correction=do_bias_correction, amsgrad=amsgrad,
        )  # fmt: skip

    def _update(self, parameter: Tensor, grad: Tensor, group: Group) -> None:
        values, (beta1, beta2) = as_real(parameter), map(scalar, group["betas"])
        step, decoupled = self._count_step(parameter), group["adam_w_mode"]
        grad = grad if decoupled else decayed(values, grad, group)
        mean, square = (x._upcast() for x in self._moments(parameter, grad, group))
        if group["do_bias_correction"]:
            mean, square = mean / (1 - beta1**step), square / (1 - beta2**step)
        direction = mean / (square.sqrt() + group["eps"])
        size, length = values._upcast().norm(), direction.norm()
        trust = flow.where((size > 0) & (length > 0), size / length, 1.0)
        direction = decayed(values, direction, group) if decoupled else direction
        descend(values, direction, trust * group["lr"])
