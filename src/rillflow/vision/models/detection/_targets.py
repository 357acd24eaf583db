"""What both stages of a detector learn: which true box a candidate is, and the way to it."""

from __future__ import annotations

import math
from collections.abc import Sequence

from rillflow import _operators as flow
from rillflow._core.dtype import int64
from rillflow._core.tensor import Tensor
from rillflow.nn import functional as F
from rillflow.vision.ops.boxes import box_convert, box_iou

BACKGROUND, UNDECIDED = -1, -2
_MOST_GROWTH = math.log(1000 / 16)


def _centres_and_sizes(boxes: Tensor) -> tuple[Tensor, ...]:
    return box_convert(boxes, "xyxy", "cxcywh").chunk(2, -1)


def deltas_to(boxes: Tensor, candidates: Tensor, weights: Sequence[float]) -> Tensor:
    """The shifts, in sides of the candidates, and the logarithms of the scales."""
    (centre, size), (start, side) = _centres_and_sizes(boxes), _centres_and_sizes(candidates)
    return flow.cat([(centre - start) / side, (size / side).log()], -1) * boxes.new_tensor(weights)


def moved(candidates: Tensor, deltas: Tensor, weights: Sequence[float]) -> Tensor:
    """The inverse of `deltas_to`."""
    start, side = _centres_and_sizes(candidates)
    shift, growth = (deltas / candidates.new_tensor(weights)).chunk(2, -1)
    size = side * growth.clamp(max=_MOST_GROWTH).exp()
    return box_convert(flow.cat([start + shift * side, size], -1), "cxcywh", "xyxy")


def matches(
    boxes: Tensor, candidates: Tensor, low: float, high: float, *, all_found: bool
) -> Tensor:
    """Each candidate's true box, or `BACKGROUND` below an IoU of `low`, `UNDECIDED` below `high`.

    With `all_found`, the best candidates for each true box match, however little they overlap.
    """
    if not len(boxes):
        return candidates.new_full((len(candidates),), BACKGROUND, dtype=int64)
    overlaps = box_iou(boxes, candidates)
    best, nearest = overlaps.max(0)
    found = nearest.masked_fill(best < high, UNDECIDED).masked_fill(best < low, BACKGROUND)
    if not all_found:
        return found
    return nearest.where((overlaps == overlaps.amax(1, keepdim=True)).any(0), found)


def sample(found: Tensor, count: int, positive_fraction: float) -> Tensor:
    """The positions of up to `count` random candidates, of which at most that share match."""
    chosen = flow.zeros_like(found).bool()
    for kind, limit in (found >= 0, int(count * positive_fraction)), (found == BACKGROUND, count):
        members = kind.nonzero()[:, 0]
        order = flow.randperm(len(members), device=found.device)
        chosen[members[order[: limit - int(chosen.sum())]]] = True
    return chosen.nonzero()[:, 0]


def box_loss(predicted: Tensor, wanted: Tensor, count: int) -> Tensor:
    return F.smooth_l1_loss(predicted, wanted, reduction="sum", beta=1 / 9) / count
