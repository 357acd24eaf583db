"""Losses, with OneFlow's names and order of arguments."""

from __future__ import annotations

from rillflow._C._registry import low_level
from rillflow._core.annotations import Tensor
from rillflow._core.checks import check_dtype, check_min_rank, check_rank, check_shape
from rillflow._core.dtype import int32, int64
from rillflow.nn import functional as F

_SMALLEST_PROBABILITY = 1e-20


@low_level
def l1_loss(input: Tensor, target: Tensor, reduction: str = "mean") -> Tensor:
    """`F.l1_loss`."""
    return F.l1_loss(input, target, reduction=reduction)


@low_level
def mse_loss(input: Tensor, target: Tensor, reduction: str = "mean") -> Tensor:
    """`F.mse_loss`."""
    return F.mse_loss(input, target, reduction=reduction)


@low_level
def smooth_l1_loss(logits: Tensor, label: Tensor, beta: float, reduction: str) -> Tensor:
    """`F.smooth_l1_loss`."""
    return F.smooth_l1_loss(logits, label, beta=beta, reduction=reduction)


@low_level
def kl_div_loss(
    input: Tensor, target: Tensor, log_target: bool = False, reduction: str = "mean"
) -> Tensor:
    """`F.kl_div`."""
    return F.kl_div(input, target, reduction=reduction, log_target=log_target)


@low_level
def margin_ranking_loss(
    input_1: Tensor, input_2: Tensor, target: Tensor, margin: float, reduction: str
) -> Tensor:
    """`F.margin_ranking_loss`."""
    return F.margin_ranking_loss(input_1, input_2, target, margin, reduction=reduction)


@low_level
def binary_cross_entropy_loss(
    input: Tensor, target: Tensor, weight: Tensor | None = None, reduction: str = "mean"
) -> Tensor:
    """`F.binary_cross_entropy`."""
    return F.binary_cross_entropy(input, target, weight, reduction=reduction)


@low_level
def binary_cross_entropy_with_logits_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    pos_weight: Tensor | None = None,
    reduction: str = "mean",
) -> Tensor:
    """`F.binary_cross_entropy_with_logits`."""
    return F.binary_cross_entropy_with_logits(
        input, target, weight, reduction=reduction, pos_weight=pos_weight
    )


@low_level
def nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Tensor:
    """`F.nll_loss`."""
    return F.nll_loss(input, target, weight, ignore_index=ignore_index, reduction=reduction)


@low_level
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """`F.cross_entropy`."""
    return F.cross_entropy(
        input, target, weight, None, ignore_index, None, reduction, label_smoothing
    )


def _labels(scores: Tensor, label: Tensor) -> Tensor:
    """Class numbers may keep the dimension of classes, with a size of 1."""
    return label.squeeze(-1) if label.ndim == scores.ndim else label


@low_level
def sparse_softmax_cross_entropy(logits: Tensor, label: Tensor) -> Tensor:
    """`F.sparse_softmax_cross_entropy`, with the logits first. It has the shape of `label`."""
    return F.sparse_softmax_cross_entropy(_labels(logits, label), logits).view(label.shape)


@low_level
def softmax_cross_entropy(logits: Tensor, label: Tensor) -> Tensor:
    """The cross entropy of logits and probabilities, over the last dimension."""
    check_shape("label", label, logits.shape)
    return -(logits._upcast().log_softmax(-1) * label).sum(-1).to(logits.dtype)


@low_level
def sparse_cross_entropy(prediction: Tensor, label: Tensor, depth: int) -> Tensor:
    """Minus the logarithm of each label's probability, among the `depth` in the last dimension."""
    check_min_rank("prediction", prediction, 1)
    check_dtype("label", label, int32, int64)
    check_shape("prediction", prediction, (*_labels(prediction, label).shape, depth))
    picked = prediction.gather(-1, _labels(prediction, label).long().unsqueeze(-1))._upcast()
    return -picked.clamp(min=_SMALLEST_PROBABILITY).log().to(prediction.dtype).view(label.shape)


low_level(sparse_cross_entropy, "distributed_sparse_cross_entropy")


@low_level
def combined_margin_loss(x: Tensor, label: Tensor, m1: float, m2: float, m3: float) -> Tensor:
    """Cosines, with `cos(m1 * angle + m2) - m3` in place of each row's own class."""
    check_rank("x", x, 2)
    check_shape("label", label, x.shape[:1])
    own = label.long().unsqueeze(1)
    return x.scatter(1, own, (m1 * x.gather(1, own).acos() + m2).cos() - m3)


@low_level
def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor,
    target_lengths: Tensor,
    max_target_length: int,
    blank: int,
    zero_infinity: bool,
    reduction: str,
) -> Tensor:
    """`F.ctc_loss`. `max_target_length` is a hint that does nothing."""
    return F.ctc_loss(
        log_probs, targets, input_lengths, target_lengths, blank, reduction, zero_infinity
    )
