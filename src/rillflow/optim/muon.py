"""Muon."""

from __future__ import annotations

import math
from collections.abc import Callable

from rillflow._core.checks import FLOATING, check_choice
from rillflow._core.dtype import bfloat16
from rillflow._core.tensor import Tensor
from rillflow.optim._per_parameter import PerParameter, Scalar, decayed, descend
from rillflow.optim.optimizer import Group, ParamsT

__all__ = ["Muon"]

_SCALES: dict[str | None, Callable[[int, int], float]] = {
    "original": lambda rows, columns: math.sqrt(max(1, rows / max(columns, 1))),
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
}
_SCALES[None] = _SCALES["original"]


def _orthogonalized(matrix: Tensor, group: Group) -> Tensor:
    """Push the singular values towards 1 by Newton-Schulz iterations, which need few digits."""
    if matrix.shape[0] > matrix.shape[1]:  # The Gram matrix is smaller that way round.
        return _orthogonalized(matrix.T, group).T
    (a, b, c), x = group["ns_coefficients"], matrix.to(bfloat16)
    x = x / x.norm().clamp_min(group["eps"])
    for _ in range(group["ns_steps"]):
        gram = x @ x.T
        x = x.addmm(gram.addmm(gram, gram, beta=b, alpha=c), x, beta=a)
    return x


class Muon(PerParameter):
    """Momentum for matrices, with each step made nearly orthogonal (Jordan et al., 2024).

    `adjust_lr_fn` scales the rate by a matrix's shape. With "match_rms_adamw", a rate that was
    tuned for AdamW carries over.
    """

    _kinds = FLOATING

    def __init__(
        self,
        params: ParamsT,
        lr: Scalar = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
    ) -> None:
        super().__init__(
            params, lr=lr, weight_decay=weight_decay, momentum=momentum, nesterov=nesterov,
            ns_coefficients=ns_coefficients, eps=eps, ns_steps=ns_steps, adjust_lr_fn=adjust_lr_fn,
        )  # fmt: skip

    def _check_group(self, group: Group) -> None:
        check_choice("Muon: adjust_lr_fn", group["adjust_lr_fn"], _SCALES)
        if len(group["ns_coefficients"]) != 3 or not 0 <= group["ns_steps"] < 100:
            raise ValueError(
                "Muon: there must be 3 ns_coefficients and from 0 to 99 ns_steps, got"
                f" {group['ns_coefficients']} and {group['ns_steps']}"
            )
        for parameter in group["params"]:
            if parameter.ndim != 2:
                raise ValueError(
                    f"Muon: parameters must be matrices, got shape {tuple(parameter.shape)}"
                )

    def _update(self, parameter: Tensor, grad: Tensor, group: Group) -> None:
        momentum = group["momentum"]
        mean = self._state(parameter, "momentum_buffer")[0].lerp_(grad, 1 - momentum)
        move = _orthogonalized(grad.lerp(mean, momentum) if group["nesterov"] else mean, group)
        decayed(parameter, grad, group, decoupled=True)
        scale = _SCALES[group["adjust_lr_fn"]](*parameter.shape)
        descend(parameter, move.to(parameter.dtype), group["lr"] * scale)
