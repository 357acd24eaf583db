"""Cross entropy of class indices as one primitive each way, for back ends that fuse it.

It saves the logits and two numbers for each sample, where the steps save the log-probabilities.
"""

from __future__ import annotations

from collections.abc import Sequence

from rillflow._core.annotations import Spec, Tensor
from rillflow._core.dispatch.primitive import primitive
from rillflow._core.dtype import computing_dtype
from rillflow._core.modes import is_grad_enabled
from rillflow._ops.creation.factories import arange
from rillflow._ops.loss.common import class_indices_p
from rillflow._ops.pointwise.selection import where_p


def _shares(
    logits: Tensor, target: Tensor, weight: Tensor | None, ignored: int, smoothing: float
) -> tuple[Tensor, Tensor]:
    """How much each log-probability counts in its sample's loss, and each sample's weight."""
    classes, dtype = logits.shape[1], computing_dtype(logits.dtype)
    labels, counted = class_indices_p(target, classes=classes, ignored=ignored), target != ignored
    numbers = arange(classes, device=logits.device).view(classes, *[1] * (logits.ndim - 2))
    weights = logits.new_ones(classes, dtype=dtype) if weight is None else weight.to(dtype)
    mixed = (labels.unsqueeze(1) == numbers).to(dtype) * (1 - smoothing) + smoothing / classes
    shares = where_p(counted.unsqueeze(1), mixed * weights.view(numbers.shape), False)
    return shares, where_p(counted, weights[labels], False)


def _decomposed(
    logits: Tensor, target: Tensor, weight: Tensor | None, *, ignored: int, smoothing: float
) -> tuple[Tensor, ...]:
    x, (shares, weights) = logits._upcast(), _shares(logits, target, weight, ignored, smoothing)
    losses, peak = where_p(shares != 0, -shares * x.log_softmax(1), False).sum(1), x.amax(1)
    return losses, weights, peak, (x - peak.unsqueeze(1)).exp().sum(1).log()


def _decomposed_backward(
    g: Tensor,
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    *statistics: Tensor,
    ignored: int,
    smoothing: float,
) -> Tensor:
    shares, _ = _shares(logits, target, weight, ignored, smoothing)
    pulls = shares * where_p(target != ignored, g, False).unsqueeze(1)
    return (logits._upcast().softmax(1) * pulls.sum(1, keepdim=True) - pulls).to(logits.dtype)


@primitive(decompose=_decomposed_backward, sbp=lambda *operands, **attrs: [], writes_in_place=True)
def class_losses_backward_p(
    g: Spec,
    logits: Spec,
    target: Spec,
    weight: Spec | None,
    peak: Spec,
    level: Spec,
    *,
    ignored: int,
    smoothing: float,
) -> Spec:
    return logits.new()


def _grad(
    g: Sequence[Tensor],
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    out_2: Tensor,
    out_3: Tensor,
    ignored: int,
    smoothing: float,
) -> list[Tensor | None]:
    operands = g[0], logits, target, weight, out_2, out_3
    is_fused = not is_grad_enabled() and class_losses_backward_p.is_fused(*operands)
    backward = class_losses_backward_p if is_fused else _decomposed_backward
    return [backward(*operands, ignored=ignored, smoothing=smoothing), None, None]


@primitive(grad=_grad, decompose=_decomposed, sbp=lambda *operands, **attrs: [])
def class_losses_p(
    logits: Spec, target: Spec, weight: Spec | None, *, ignored: int, smoothing: float
) -> tuple[Spec, ...]:
    """For each sample: its loss, its weight, its largest logit, and the level of the others.

    The log-probabilities are `logits - peak - level`. Only the losses may be differentiated.
    """
    return (logits.new(target.shape, computing_dtype(logits.dtype)),) * 4
