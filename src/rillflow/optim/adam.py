"""Adam."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from rillflow._core.dispatch.foreach import foreach
from rillflow._core.oneflow_forms import oneflow_form
from rillflow._core.tensor import Tensor
from rillflow._ops.pointwise.optimizer_steps import adam_p, amsgrad_p
from rillflow.optim._per_parameter import (
    PerParameter,
    Scalar,
    all_decayed,
    as_real,
    decayed,
    scalar,
    scalar_for_gpu,
)
from rillflow.optim.optimizer import Group, ParamsT

__all__ = ["Adam"]

_KINDS = {
    False: (adam_p, ("exp_avg", "exp_avg_sq")),
    True: (amsgrad_p, ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")),
}
"""By `amsgrad`: the primitive, and the names of its state."""


def _settings(group: Group, step: float, read: Callable[[Scalar], Any]) -> tuple[Any, ...]:
    """The primitives' last operands."""
    lr, (beta1, beta2), correction = read(group["lr"]), map(read, group["betas"]), 1.0
    shrink = 1.0 - lr * group["weight_decay"] if group["decoupled_weight_decay"] else 1.0
    if group.get("do_bias_correction", True):
        lr, correction = lr / (1 - beta1**step), (1 - beta2**step) ** -0.5
    return 1.0 - beta1, 1.0 - beta2, lr, correction, group["eps"], shrink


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
        values, settings = as_real(parameter), _settings(group, self._count_step(parameter), scalar)
        if not group["decoupled_weight_decay"]:
            grad = decayed(values, grad, group)
        update, names = _KINDS[bool(group["amsgrad"])]
        state = self._state(parameter, *names)
        update(values, grad, *state, *settings, out=(values, *state))

    def _update_together(self, parameters: list[Tensor], grads: list[Tensor], group: Group) -> None:
        if not group["decoupled_weight_decay"]:
            grads = all_decayed(parameters, grads, scalar_for_gpu(group["weight_decay"]))
        update, names = _KINDS[bool(group["amsgrad"])]
        by_step: dict[float, list[int]] = {}
        for position, parameter in enumerate(parameters):
            by_step.setdefault(self._count_step(parameter), []).append(position)
        for step, positions in by_step.items():
            values, slopes = ([x[i] for i in positions] for x in (parameters, grads))
            state, settings = self._states(values, *names), _settings(group, step, scalar_for_gpu)
            foreach(update, values, slopes, *state, *settings, out=(values, *state))
