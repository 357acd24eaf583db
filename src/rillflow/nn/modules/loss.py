"""Losses as layers."""
# mypy: disable-error-code="override"

from __future__ import annotations

import math
import numbers
from collections.abc import Callable
from typing import Any, ClassVar

from rillflow._core.annotations import DeviceLike, DType, Ints, Tensor
from rillflow._core.checks import check_choice, check_positive, check_probability, describe
from rillflow._core.oneflow_forms import oneflow_form
from rillflow._ops.loss.common import overridden
from rillflow._ops.loss.margin import combined_margin
from rillflow.nn import functional as F
from rillflow.nn.modules._layer import Stateless
from rillflow.nn.modules.linear import Linear

__all__ = [
    "BCELoss", "BCEWithLogitsLoss", "CTCLoss", "CombinedMarginLoss", "CosineEmbeddingLoss",
    "CrossEntropyLoss", "GaussianNLLLoss", "HingeEmbeddingLoss", "HuberLoss", "KLDivLoss", "L1Loss",
    "LinearCrossEntropyLoss", "MSELoss", "MarginRankingLoss", "MultiLabelMarginLoss",
    "MultiLabelSoftMarginLoss", "MultiMarginLoss", "NLLLoss", "PoissonNLLLoss", "SmoothL1Loss",
    "SoftMarginLoss", "TripletMarginLoss", "TripletMarginWithDistanceLoss",
]  # fmt: skip


class _Loss(Stateless):
    _arguments: ClassVar[tuple[str, ...]] = ("reduction",)

    @oneflow_form("self", "reduction")
    def __init__(
        self, size_average: bool | None = None, reduce: bool | None = None, reduction: str = "mean"
    ) -> None:
        super().__init__()
        self.reduction = overridden(reduction, size_average, reduce)

    def forward(self, input: Tensor, target: Tensor) -> Any:
        return self._apply_function(input, target)


class _WeightedLoss(_Loss):
    _arguments: ClassVar[tuple[str, ...]] = ("weight", "reduction")

    @oneflow_form("weight", "reduction")
    def __init__(
        self,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: str = "mean",
    ) -> None:
        super().__init__(size_average, reduce, reduction)
        self.register_buffer("weight", weight)


class _PairLoss(_Loss):
    _arguments = ("margin", "reduction")

    @oneflow_form("margin", "reduction")
    def __init__(
        self,
        margin: float = 0.0,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: str = "mean",
    ) -> None:
        super().__init__(size_average, reduce, reduction)
        self.margin = margin

    def forward(self, input1: Tensor, input2: Tensor, target: Tensor) -> Any:
        return self._apply_function(input1, input2, target)


class MSELoss(_Loss):
    """The squared difference; see `functional.mse_loss`."""

    _function = F.mse_loss


class L1Loss(_Loss):
    """The magnitude of the difference; see `functional.l1_loss`."""

    _function = F.l1_loss


class SmoothL1Loss(_Loss):
    """`L1Loss` with a rounded corner; see `functional.smooth_l1_loss`."""

    _function = F.smooth_l1_loss
    _arguments = ("reduction", "beta")

    @oneflow_form("self", "reduction beta")
    def __init__(
        self,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: str = "mean",
        beta: float = 1.0,
    ) -> None:
        super().__init__(size_average, reduce, reduction)
        self.beta = beta


class HuberLoss(_Loss):
    """Quadratic up to `delta`, and linear beyond; see `functional.huber_loss`."""

    _function = F.huber_loss
    _arguments = ("reduction", "delta")

    def __init__(self, reduction: str = "mean", delta: float = 1.0) -> None:
        super().__init__(reduction=reduction)
        if not isinstance(delta, numbers.Real):
            raise TypeError(f"HuberLoss: delta must be a real number, not {describe(delta)}")
        self.delta = delta


class KLDivLoss(_Loss):
    """The Kullback-Leibler divergence; see `functional.kl_div`."""

    _function = F.kl_div
    _arguments = ("reduction", "log_target")

    @oneflow_form("self", "reduction log_target")
    def __init__(
        self,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: str = "mean",
        log_target: bool = False,
    ) -> None:
        super().__init__(size_average, reduce, reduction)
        self.log_target = log_target


class PoissonNLLLoss(_Loss):
    """Minus the log-likelihood of counts; see `functional.poisson_nll_loss`."""

    _function = F.poisson_nll_loss
    _arguments = ("log_input", "full", "eps", "reduction")

    def __init__(
        self,
        log_input: bool = True,
        full: bool = False,
        size_average: bool | None = None,
        eps: float = 1e-8,
        reduce: bool | None = None,
        reduction: str = "mean",
    ) -> None:
        super().__init__(size_average, reduce, reduction)
        self.log_input, self.full, self.eps = log_input, full, eps


class GaussianNLLLoss(_Loss):
    """Minus the log-likelihood under normal distributions; see `functional.gaussian_nll_loss`."""

    _function = F.gaussian_nll_loss
    _arguments = ("full", "eps", "reduction")

    def __init__(self, *, full: bool = False, eps: float = 1e-6, reduction: str = "mean") -> None:
        super().__init__(reduction=reduction)
        self.full, self.eps = full, eps

    def forward(self, input: Tensor, target: Tensor, var: Tensor | float) -> Any:
        return self._apply_function(input, target, var)


class NLLLoss(_WeightedLoss):
    """Minus the log-probability of each target class; see `functional.nll_loss`."""

    _function = F.nll_loss
    _arguments = ("weight", "ignore_index", "reduction")

    @oneflow_form("weight", "ignore_index reduction")
    def __init__(
        self,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        ignore_index: int = -100,
        reduce: bool | None = None,
        reduction: str = "mean",
    ) -> None:
        super().__init__(weight, size_average, reduce, reduction)
        self.ignore_index = ignore_index


class CrossEntropyLoss(_WeightedLoss):
    """The cross entropy between logits and classes; see `functional.cross_entropy`."""

    _function = F.cross_entropy
    _arguments = ("weight", "ignore_index", "reduction", "label_smoothing")

    @oneflow_form("weight", "ignore_index reduction label_smoothing")
    def __init__(
        self,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        ignore_index: int = -100,
        reduce: bool | None = None,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__(weight, size_average, reduce, reduction)
        self.ignore_index, self.label_smoothing = ignore_index, label_smoothing


class LinearCrossEntropyLoss(_WeightedLoss):
    """A linear layer, then `CrossEntropyLoss`; see `functional.linear_cross_entropy`."""

    _arguments = ("weight", "reduction", "ignore_index", "label_smoothing", "options")

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        out_features: tuple[int, ...] = (),
        bias: bool = False,
        device: DeviceLike | None = None,
        dtype: DType | None = None,
        reduction: str = "mean",
        weight: Tensor | None = None,
        ignore_index: int | None = None,
        label_smoothing: float = 0.0,
        options: object = None,
    ) -> None:
        super().__init__(weight, reduction=reduction)
        check_probability("LinearCrossEntropyLoss: label_smoothing", label_smoothing)
        self.num_classes, self.out_features = num_classes, out_features
        self.ignore_index, self.label_smoothing = ignore_index, label_smoothing
        self.options = options
        self.linear = Linear(
            in_features, num_classes * math.prod(out_features), bias, device, dtype
        )

    def forward(self, input: Tensor, target: Tensor) -> Any:
        outputs = self.num_classes, *self.out_features
        weight, bias = self.linear.weight.unflatten(0, outputs), self.linear.bias
        bias = None if bias is None else bias.view(outputs)
        settings = {name: getattr(self, name) for name in self._arguments}
        return F.linear_cross_entropy(input, weight, target, linear_bias=bias, **settings)


class BCELoss(_WeightedLoss):
    """The cross entropy between probabilities of yes; see `functional.binary_cross_entropy`."""

    _function = F.binary_cross_entropy


class BCEWithLogitsLoss(_WeightedLoss):
    """`BCELoss` of the input's sigmoid; see `functional.binary_cross_entropy_with_logits`."""

    _function = F.binary_cross_entropy_with_logits
    _arguments = ("weight", "reduction", "pos_weight")

    @oneflow_form("weight", "reduction pos_weight")
    def __init__(
        self,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: str = "mean",
        pos_weight: Tensor | None = None,
    ) -> None:
        super().__init__(weight, size_average, reduce, reduction)
        self.register_buffer("pos_weight", pos_weight)


class SoftMarginLoss(_Loss):
    """The logistic loss for targets of 1 and -1; see `functional.soft_margin_loss`."""

    _function = F.soft_margin_loss


class MultiLabelSoftMarginLoss(_WeightedLoss):
    """The logistic loss, averaged over labels; see `functional.multilabel_soft_margin_loss`."""

    _function = F.multilabel_soft_margin_loss


class MultiLabelMarginLoss(_Loss):
    """The hinge loss for several target classes; see `functional.multilabel_margin_loss`."""

    _function = F.multilabel_margin_loss


class MultiMarginLoss(_WeightedLoss):
    """The hinge loss for one target class; see `functional.multi_margin_loss`."""

    _function = F.multi_margin_loss
    _arguments = ("p", "margin", "weight", "reduction")

    def __init__(
        self,
        p: int = 1,
        margin: float = 1.0,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: str = "mean",
    ) -> None:
        super().__init__(weight, size_average, reduce, reduction)
        check_choice("MultiMarginLoss: p", p, (1, 2))
        self.p, self.margin = p, margin


class HingeEmbeddingLoss(_Loss):
    """Pulls distances to 0, or pushes them past `margin`; see `functional.hinge_embedding_loss`."""

    _function = F.hinge_embedding_loss
    _arguments = ("margin", "reduction")

    def __init__(
        self,
        margin: float = 1.0,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: str = "mean",
    ) -> None:
        super().__init__(size_average, reduce, reduction)
        self.margin = margin


class MarginRankingLoss(_PairLoss):
    """Asks one input to lead the other by `margin`; see `functional.margin_ranking_loss`."""

    _function = F.margin_ranking_loss


class CosineEmbeddingLoss(_PairLoss):
    """Turns vectors towards or away from each other; see `functional.cosine_embedding_loss`."""

    _function = F.cosine_embedding_loss


class TripletMarginLoss(_Loss):
    """Asks `positive` to be the closer by `margin`; see `functional.triplet_margin_loss`."""

    _function = F.triplet_margin_loss
    _arguments = ("margin", "p", "eps", "swap", "reduction")

    def __init__(
        self,
        margin: float = 1.0,
        p: float = 2.0,
        eps: float = 1e-6,
        swap: bool = False,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: str = "mean",
    ) -> None:
        super().__init__(size_average, reduce, reduction)
        check_positive("TripletMarginLoss: margin", margin, ValueError)
        self.margin, self.p, self.eps, self.swap = margin, p, eps, swap

    def forward(self, anchor: Tensor, positive: Tensor, negative: Tensor) -> Any:
        return self._apply_function(anchor, positive, negative)


class TripletMarginWithDistanceLoss(_Loss):
    """`TripletMarginLoss` with any measure of distance, by default the Euclidean one."""

    _function = F.triplet_margin_with_distance_loss
    _arguments = ("distance_function", "margin", "swap", "reduction")

    def __init__(
        self,
        *,
        distance_function: Callable[[Tensor, Tensor], Tensor] | None = None,
        margin: float = 1.0,
        swap: bool = False,
        reduction: str = "mean",
    ) -> None:
        super().__init__(reduction=reduction)
        check_positive("TripletMarginWithDistanceLoss: margin", margin, ValueError)
        self.distance_function, self.margin, self.swap = distance_function, margin, swap

    def forward(self, anchor: Tensor, positive: Tensor, negative: Tensor) -> Any:
        return self._apply_function(anchor, positive, negative)


class CTCLoss(_Loss):
    """The loss for labels whose timing is unknown; see `functional.ctc_loss`."""

    _function = F.ctc_loss
    _arguments = ("blank", "reduction", "zero_infinity")

    def __init__(
        self, blank: int = 0, reduction: str = "mean", zero_infinity: bool = False
    ) -> None:
        super().__init__(reduction=reduction)
        self.blank, self.zero_infinity = blank, zero_infinity

    def forward(
        self,
        log_probs: Tensor,
        targets: Tensor,
        input_lengths: Tensor | Ints,
        target_lengths: Tensor | Ints,
    ) -> Any:
        return self._apply_function(log_probs, targets, input_lengths, target_lengths)


class CombinedMarginLoss(Stateless):
    """Cosine logits, with each row's `label` class made harder: `cos(m1 * angle + m2) - m3`.

    `m1` is SphereFace's margin, `m2` ArcFace's and `m3` CosFace's. The result is logits again, to
    be scaled and given to a cross entropy.
    """

    _function, _arguments = combined_margin, ("m1", "m2", "m3")

    def __init__(self, m1: float = 1.0, m2: float = 0.0, m3: float = 0.0) -> None:
        super().__init__()
        self.m1, self.m2, self.m3 = m1, m2, m3

    def forward(self, x: Tensor, label: Tensor) -> Any:
        return self._apply_function(x, label)
