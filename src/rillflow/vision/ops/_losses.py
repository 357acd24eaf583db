"""Losses for detection."""

from __future__ import annotations

from rillflow._core.checks import check_choice, check_probability
from rillflow._core.tensor import Tensor
from rillflow.nn import functional as F

__all__ = ["sigmoid_focal_loss"]


def sigmoid_focal_loss(
    inputs: Tensor, targets: Tensor, alpha: float = 0.25, gamma: float = 2, reduction: str = "none"
) -> Tensor:
    """Binary cross entropy of logits, times the chance of an error to the power `gamma`.

    Positive targets weigh `alpha` and the others `1 - alpha`, unless it is -1 (Lin et al., 2017).
    """
    check_choice("sigmoid_focal_loss: reduction", reduction, ("none", "mean", "sum"))
    chance = inputs.sigmoid()
    error = 1 - (chance * targets + (1 - chance) * (1 - targets))
    loss = F.binary_cross_entropy_with_logits(inputs, targets, reduction="none") * error**gamma
    if alpha != -1:
        check_probability("sigmoid_focal_loss: alpha", alpha, ValueError)
        loss = loss * (alpha * targets + (1 - alpha) * (1 - targets))
    return loss if reduction == "none" else loss.mean() if reduction == "mean" else loss.sum()
