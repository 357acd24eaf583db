"""OneFlow's operators on ranked predictions."""

from __future__ import annotations

from rillflow._core.annotations import Spec, Tensor
from rillflow._core.checks import (
    REAL,
    REAL_NUMERIC,
    as_int,
    as_number,
    check_kind,
    check_not_negative,
    check_rank,
    check_shape,
)
from rillflow._core.dispatch.operator import FLOW, METHOD, operator
from rillflow._core.dispatch.primitive import primitive
from rillflow._core.dtype import bool_, float32, float64
from rillflow._core.promotion import inexact
from rillflow._ops.index.searching import searchsorted


@operator(FLOW | METHOD)
def in_top_k(targets: Tensor, predictions: Tensor, k: int) -> Tensor:
    """Whether each row's target is among its `k` best classes, or ties with one of them.

    A row that is not finite gives false.

    >>> flow.in_top_k(flow.tensor([0, 0]), flow.tensor([[0.9, 0.1], [0.2, 0.8]]), 1)
    tensor([ True, False])
    """
    check_rank("predictions", predictions, 2)
    check_kind("predictions", predictions.dtype, REAL_NUMERIC)
    check_shape("targets", targets, predictions.shape[:1])
    check_not_negative("k", k := as_int("k", k))
    better = predictions > predictions.detach().gather(1, targets.unsqueeze(1))
    return (better.sum(1) < min(k, predictions.shape[1])) & predictions.isfinite().all(1)


@primitive(sbp=lambda boxes, threshold: [])
def nms_p(boxes: Spec, *, threshold: float) -> Spec:
    """Which boxes, given best first, overlap no surviving better one by more than `threshold`."""
    return boxes.new(boxes.shape[:1], bool_)


@operator(FLOW | METHOD)
def nms(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """Non-maximum suppression: the positions of the boxes that survive, best score first.

    A box is `(x1, y1, x2, y2)`. It goes if its intersection over union with a better box that
    stays exceeds `iou_threshold`.

    >>> boxes = flow.tensor([[0.0, 0, 4, 4], [0, 0, 4, 5], [7, 7, 9, 9]])
    >>> flow.nms(boxes, flow.tensor([0.5, 0.9, 0.1]), 0.5)
    tensor([1, 2])
    """
    check_rank("scores", scores, 1)
    check_shape("boxes", boxes, (len(scores), 4))
    check_kind("boxes", boxes.dtype, REAL)
    order, threshold = scores.argsort(descending=True), as_number("iou_threshold", iou_threshold)
    ranked = boxes.detach()[order].to(inexact(boxes.dtype))
    return order[nms_p(ranked, threshold=threshold)]


@operator(FLOW)
def roc_auc_score(label: Tensor, pred: Tensor) -> Tensor:
    """The area under the ROC curve, as a float32 vector of one element.

    It is the chance that a sample with a non-zero label outscores one without. A tie counts half.

    >>> flow.roc_auc_score(flow.tensor([0, 0, 1, 1]), flow.tensor([0.1, 0.4, 0.35, 0.8]))
    tensor([0.7500])
    """
    check_kind("label", label.dtype, REAL)
    check_kind("pred", pred.dtype, REAL)
    if label.numel() != pred.numel():
        raise RuntimeError(
            f"label and pred must have as many elements, got {label.numel()} and {pred.numel()}"
        )
    scores, order = pred.detach().flatten().to(float64).sort()
    positive = label.flatten()[order] != 0
    ranks = (searchsorted(scores, scores) + searchsorted(scores, scores, right=True)).to(
        float64
    ) / 2
    count = positive.sum().to(float64)
    wins = (ranks * positive).sum(0, keepdim=True) - count * count / 2  # Mann and Whitney's U.
    return (wins / (count * (len(scores) - count))).to(float32)
