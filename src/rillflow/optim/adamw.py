"""AdamW."""

from __future__ import annotations

from typing import Any

from rillflow._core.oneflow_forms import oneflow_form
from rillflow.optim._per_parameter import Scalar
from rillflow.optim.adam import Adam
from rillflow.optim.optimizer import ParamsT

__all__ = ["AdamW"]


class AdamW(Adam):
    """Adam with weight decay that shrinks the weights directly (Loshchilov and Hutter, 2019)."""

    @oneflow_form("amsgrad", "do_bias_correction contiguous_params fused", weight_decay=0)
    def __init__(
        self,
        params: ParamsT,
        lr: Scalar = 1e-3,
        betas: tuple[Scalar, Scalar] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        do_bias_correction: bool = True,
        contiguous_params: bool = False,
    ) -> None:
        super().__init__(
            params, lr, betas, eps, weight_decay, amsgrad, foreach=foreach, maximize=maximize,
            capturable=capturable, differentiable=differentiable, fused=fused,
            decoupled_weight_decay=True, do_bias_correction=do_bias_correction,
        )  # fmt: skip

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in self.param_groups:  # The state may be Adam's.
            group["decoupled_weight_decay"] = True
