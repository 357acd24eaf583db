"""Adam."""

from __future__ import annotations

from rillflow._core.oneflow_forms import oneflow_form
from rillflow._core.tensor import Tensor
from rillflow._ops.pointwise.optimizer_steps import adam_p, amsgrad_p
from rillflow.optim._per_parameter import (
    PerParameter,
    Scalar,
    as_real,
    decayed,
    scalar,
    step_of,
)
from rillflow.optim.optimizer import Group, ParamsT

__all__ = ["Adam"]


class Adam(PerParameter):
    """Steps scaled by running moments of the gradient (Kingma and Ba, 2015).

    With `amsgrad`, the greatest second moment so far sets the scale. Without `do_bias_correction`,
    nothing makes up for the moments' start at zero.

    >>> x = flow.ones(2, requires_grad=True)
    >>> x.grad = flow.tensor([100.0, -0.01])
    >>> flow.optim.Adam([x], lr=0.1).step()
    >>> x.detach()
    tensor([0.9000, 1.1000])
    """

    _takes_lists = True

    @oneflow_form("amsgrad", "do_bias_correction contiguous_params fused")
    def __init__(
        self,
        params: ParamsT,
        lr: Scalar = 1e-3,
        betas: tuple[Scalar, Scalar] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        do_bias_correction: bool = True,
        contiguous_params: bool = False,
    ) -> None:
        # Kept out of the groups unless it is needed, so that they are exactly PyTorch's.
        unusual = {} if do_bias_correction else {"do_bias_correction": False}
        super().__init__(
            params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, amsgrad=amsgrad,
            foreach=foreach, maximize=maximize, capturable=capturable,
            differentiable=differentiable, fused=fused,
            decoupled_weight_decay=decoupled_weight_decay, **unusual,
        )  # fmt: skip

    def _check_settings(self, settings: Group) -> None:
        super()._check_settings(settings)
        name, (first, second) = type(self).__name__, settings["betas"]
        if isinstance(first, Tensor) != isinstance(second, Tensor):
            raise ValueError(f"{name}: betas must be two numbers or two tensors, got one of each")
        if settings["foreach"] and not settings["capturable"]:  # PyTorch could not run these.
            for key, value in {"lr": settings["lr"], "betas": first}.items():
                if isinstance(value, Tensor):
                    raise ValueError(f"{name}: with foreach, a tensor in {key} needs capturable")

    def _update(self, parameter: Tensor, grad: Tensor, group: Group) -> None:
        values, lr, correction, shrink = as_real(parameter), scalar(group["lr"]), 1.0, 1.0
        (beta1, beta2), step = map(scalar, group["betas"]), self._count_step(parameter)
        if group["decoupled_weight_decay"]:
            shrink = 1.0 - lr * group["weight_decay"]
        else:
            grad = decayed(values, grad, group)
        if group.get("do_bias_correction", True):
            lr, correction = lr / (1 - beta1**step), (1 - beta2**step) ** -0.5
        state = self._state(parameter, "exp_avg", "exp_avg_sq")
        if group["amsgrad"]:
            state += self._state(parameter, "max_exp_avg_sq")
        update = amsgrad_p if group["amsgrad"] else adam_p
        settings = 1.0 - beta1, 1.0 - beta2, lr, correction, group["eps"], shrink
        step_of(update, values)(values, grad, *state, *settings, out=(values, *state))
