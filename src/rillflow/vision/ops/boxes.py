"""Boxes: their formats, areas and overlaps. Unless it says otherwise, a box is (x1, y1, x2, y2)."""

from __future__ import annotations

import math

import numpy as np

from rillflow import _operators as flow
from rillflow._core.checks import check_choice, check_rank
from rillflow._core.dtype import float32, float64, int32, int64
from rillflow._core.tensor import Tensor

__all__ = [
    "batched_nms", "box_area", "box_convert", "box_iou", "clip_boxes_to_image", "complete_box_iou",
    "distance_box_iou", "generalized_box_iou", "masks_to_boxes", "nms", "remove_small_boxes",
]  # fmt: skip

_FORMATS = ("xyxy", "xywh", "cxcywh")


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """Non-maximum suppression: the positions of the boxes that survive, best score first.

    A box goes if its intersection over union with a better one that stays is over `iou_threshold`.
    """
    threshold = float(iou_threshold)
    if boxes.dtype is not float64 and float(rounded := np.float32(threshold)) > threshold:
        threshold = float(np.nextafter(rounded, np.float32(-np.inf)))  # So the test is exact.
    return flow.nms(_widened(boxes), scores, threshold)


def batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    """`nms` within each of the categories that `idxs` gives."""
    survives = flow.zeros_like(scores).bool()
    for category in idxs.unique():
        members = (idxs == category).nonzero()[:, 0]
        survives[members[nms(boxes[members], scores[members], iou_threshold)]] = True
    kept = survives.nonzero()[:, 0]
    return kept[scores[kept].argsort(descending=True, stable=True)]


def remove_small_boxes(boxes: Tensor, min_size: float) -> Tensor:
    """The positions of the boxes whose sides are both at least `min_size`."""
    return (boxes[..., 2:] - boxes[..., :2] >= min_size).all(-1).nonzero()[:, 0]


def clip_boxes_to_image(boxes: Tensor, size: tuple[int, int]) -> Tensor:
    """Keep the corners inside a picture of (height, width)."""
    return boxes.clamp(min=0).minimum(boxes.new_tensor([size[1], size[0]] * 2))


def box_convert(boxes: Tensor, in_fmt: str, out_fmt: str) -> Tensor:
    """Convert among corners ("xyxy"), corner and size ("xywh"), and centre and size ("cxcywh").

    >>> box_convert(flow.tensor([[1.0, 1, 3, 5]]), "xyxy", "cxcywh")
    tensor([[2., 3., 2., 4.]])
    """
    check_choice("box_convert: in_fmt", in_fmt, _FORMATS)
    check_choice("box_convert: out_fmt", out_fmt, _FORMATS)
    if in_fmt == out_fmt:
        return boxes.clone()
    low, high = boxes[..., :2], boxes[..., 2:]
    if in_fmt != "xyxy":
        low, high = (low, low + high) if in_fmt == "xywh" else (low - high / 2, low + high / 2)
    if out_fmt == "xyxy":
        return flow.cat([low, high], -1)
    return flow.cat([low if out_fmt == "xywh" else (low + high) / 2, high - low], -1)


def _widened(x: Tensor) -> Tensor:
    """In a dtype in which an area does not overflow."""
    if x.dtype in (float32, float64, int32, int64):
        return x
    return x.float() if x.is_floating_point() else x.int()


def _area(sides: Tensor) -> Tensor:
    return sides[..., 0] * sides[..., 1]


def box_area(boxes: Tensor, fmt: str = "xyxy") -> Tensor:
    """The area of each box."""
    check_choice("box_area: fmt", fmt, _FORMATS)
    boxes = _widened(boxes)
    return _area(boxes[..., 2:] - boxes[..., :2] if fmt == "xyxy" else boxes[..., 2:])


def _pairs(boxes1: Tensor, boxes2: Tensor) -> tuple[Tensor, Tensor]:
    return _widened(boxes1).unsqueeze(-2), _widened(boxes2).unsqueeze(-3)


def _overlap(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """The areas of the intersection and of the union."""
    shared = _area((a[..., 2:].minimum(b[..., 2:]) - a[..., :2].maximum(b[..., :2])).clamp(min=0))
    return shared, box_area(a) + box_area(b) - shared


def _hull(a: Tensor, b: Tensor) -> Tensor:
    """The sides of the smallest box that holds both."""
    return (a[..., 2:].maximum(b[..., 2:]) - a[..., :2].minimum(b[..., :2])).clamp(min=0)


def box_iou(boxes1: Tensor, boxes2: Tensor, fmt: str = "xyxy") -> Tensor:
    """The intersection over union (IoU) of every pair, as (boxes1, boxes2)."""
    corners = (box_convert(_widened(boxes), fmt, "xyxy") for boxes in (boxes1, boxes2))
    shared, union = _overlap(*_pairs(*corners))
    return shared / union


def generalized_box_iou(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    """`box_iou`, less the share of the enclosing box that neither covers."""
    pairs = _pairs(boxes1, boxes2)
    (shared, union), hull = _overlap(*pairs), _area(_hull(*pairs))
    return shared / union - (hull - union) / hull


def distance_box_iou(boxes1: Tensor, boxes2: Tensor, eps: float = 1e-7) -> Tensor:
    """`box_iou`, less the squared distance of the centres over the enclosing box's diagonal's."""
    a, b = _pairs(boxes1, boxes2)
    apart = (a[..., :2] + a[..., 2:]) / 2 - (b[..., :2] + b[..., 2:]) / 2
    return box_iou(boxes1, boxes2) - (apart**2).sum(-1) / ((_hull(a, b) ** 2).sum(-1) + eps)


def complete_box_iou(boxes1: Tensor, boxes2: Tensor, eps: float = 1e-7) -> Tensor:
    """`distance_box_iou`, less a penalty for different aspects (Zheng et al., 2020)."""
    sides = [x[..., 2:] - x[..., :2] for x in _pairs(boxes1, boxes2)]
    first, second = ((x[..., 0] / x[..., 1]).atan() for x in sides)
    penalty = (2 / math.pi * (first - second)) ** 2
    weight = (penalty / (1 - box_iou(boxes1, boxes2) + penalty + eps)).detach()
    return distance_box_iou(boxes1, boxes2, eps) - weight * penalty


def masks_to_boxes(masks: Tensor) -> Tensor:
    """The first and last column and row of each of (masks, height, width); 0 if it is empty."""
    check_rank("masks_to_boxes: masks", masks, 3)
    if not masks.numel():
        return masks.new_zeros((len(masks), 4), dtype=float32)
    columns, rows = ((masks != 0).any(dim).int() for dim in (1, 2))
    lasts = [x.shape[1] - 1 - x.flip(1).argmax(1) for x in (columns, rows)]
    boxes = flow.stack([columns.argmax(1), rows.argmax(1), *lasts], 1)
    return (boxes * rows.amax(1, keepdim=True)).float()
