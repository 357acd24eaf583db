"""The two stages of Faster R-CNN: proposing regions, and classifying them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rillflow import _operators as flow
from rillflow import nn
from rillflow._core.tensor import Tensor
from rillflow.nn import functional as F
from rillflow.vision.models._common import initialize, small_normal
from rillflow.vision.models.detection import _targets
from rillflow.vision.models.detection._pyramid import BINS, WIDTH, pool_regions
from rillflow.vision.ops import batched_nms, clip_boxes_to_image, remove_small_boxes

Record = dict[str, Tensor]
Size = tuple[int, int]

_ASPECTS = (0.5, 1.0, 2.0)
_HIDDEN = 1024
_UNWEIGHTED, _WEIGHTS = (1.0, 1.0, 1.0, 1.0), (10.0, 10.0, 5.0, 5.0)


@dataclass(frozen=True, kw_only=True)
class Options:
    """The settings of `FasterRCNN`, under torchvision's names."""

    min_size: int | Sequence[int] = 800
    max_size: int = 1333
    image_mean: Sequence[float] = (0.485, 0.456, 0.406)
    image_std: Sequence[float] = (0.229, 0.224, 0.225)
    rpn_pre_nms_top_n_train: int = 2000
    rpn_pre_nms_top_n_test: int = 1000
    rpn_post_nms_top_n_train: int = 2000
    rpn_post_nms_top_n_test: int = 1000
    rpn_nms_thresh: float = 0.7
    rpn_fg_iou_thresh: float = 0.7
    rpn_bg_iou_thresh: float = 0.3
    rpn_batch_size_per_image: int = 256
    rpn_positive_fraction: float = 0.5
    rpn_score_thresh: float = 0.0
    box_score_thresh: float = 0.05
    box_nms_thresh: float = 0.5
    box_detections_per_img: int = 100
    box_fg_iou_thresh: float = 0.5
    box_bg_iou_thresh: float = 0.5
    box_batch_size_per_image: int = 512
    box_positive_fraction: float = 0.25


def _anchors(level: Tensor, sizes: Sequence[int], padded: Sequence[int]) -> Tensor:
    """A box of each aspect and size, round each position of a level."""
    tall = level[:0]._upcast().new_tensor(_ASPECTS).sqrt()[:, None]
    halves = flow.stack([1 / tall * tall.new_tensor(sizes), tall * tall.new_tensor(sizes)], -1) / 2
    shapes = flow.cat([-halves, halves], -1).view(-1, 4).round()
    rows, columns = (
        flow.arange(count, device=level.device) * (whole // count)
        for count, whole in zip(level.shape[-2:], padded, strict=True)
    )
    y, x = flow.meshgrid(rows, columns, indexing="ij")
    return (flow.stack([x, y, x, y], -1).view(-1, 1, 4) + shapes).view(-1, 4)


def _survivors(
    boxes: Tensor, scores: Tensor, groups: Tensor, eligible: Tensor, least: float, overlap: float
) -> Tensor:
    """Among the eligible boxes with sides of at least `least`, those that NMS keeps."""
    large = remove_small_boxes(boxes, least)
    kept = large[eligible[large]]
    return kept[batched_nms(boxes[kept], scores[kept], groups[kept], overlap)]


class _ProposalHead(nn.Module):
    def __init__(self, anchors: int) -> None:
        super().__init__()
        self.conv = nn.Sequential(nn.Sequential(nn.Conv2d(WIDTH, WIDTH, 3, padding=1), nn.ReLU()))
        self.cls_logits = nn.Conv2d(WIDTH, anchors, 1)
        self.bbox_pred = nn.Conv2d(WIDTH, 4 * anchors, 1)
        initialize(self, small_normal)

    def forward(self, level: Tensor) -> tuple[Tensor, Tensor]:
        """Each anchor's logit and deltas."""
        x = self.conv(level)
        logits, deltas = (layer(x).movedim(1, -1) for layer in (self.cls_logits, self.bbox_pred))
        return logits.flatten(1), deltas.reshape(len(x), -1, 4)


class Proposer(nn.Module):
    """The region proposal network. `sizes` are those of each level's anchors."""

    def __init__(self, sizes: Sequence[Sequence[int]], options: Options) -> None:
        super().__init__()
        self.sizes, self.options = sizes, options
        self.head = _ProposalHead(len(sizes[0]) * len(_ASPECTS))

    def forward(
        self, levels: list[Tensor], padded: Size, sizes: list[Size], targets: list[Record] | None
    ) -> tuple[list[Tensor], Record]:
        parts = [_anchors(*pair, padded) for pair in zip(levels, self.sizes, strict=True)]
        logits, deltas = (flow.cat(x, 1) for x in zip(*map(self.head, levels), strict=True))
        anchors, counts = flow.cat(parts), [len(part) for part in parts]
        proposals = [
            self._propose(anchors, counts, *image)
            for image in zip(logits.detach(), deltas.detach(), sizes, strict=True)
        ]
        return proposals, {} if targets is None else self._losses(anchors, logits, deltas, targets)

    def _propose(
        self, anchors: Tensor, counts: list[int], logits: Tensor, deltas: Tensor, size: Size
    ) -> Tensor:
        options, phase = self.options, "train" if self.training else "test"
        before, after = (getattr(options, f"rpn_{x}_nms_top_n_{phase}") for x in ("pre", "post"))
        best = [x.topk(min(before, len(x))).indices for x in logits.split(counts)]
        groups = flow.cat([flow.full_like(x, level) for level, x in enumerate(best)])
        chosen = flow.cat([x + sum(counts[:level]) for level, x in enumerate(best)])
        boxes = _targets.moved(anchors[chosen], deltas[chosen], _UNWEIGHTED)
        boxes, scores = clip_boxes_to_image(boxes, size), logits[chosen].sigmoid()
        eligible = scores >= options.rpn_score_thresh
        kept = _survivors(boxes, scores, groups, eligible, 1e-3, options.rpn_nms_thresh)
        return boxes[kept[:after]]

    def _losses(
        self, anchors: Tensor, logits: Tensor, deltas: Tensor, targets: list[Record]
    ) -> Record:
        options, rows = self.options, []
        for own_logits, own_deltas, target in zip(logits, deltas, targets, strict=True):
            thresholds = options.rpn_bg_iou_thresh, options.rpn_fg_iou_thresh
            found = _targets.matches(target["boxes"], anchors, *thresholds, all_found=True)
            budget = options.rpn_batch_size_per_image, options.rpn_positive_fraction
            chosen = _targets.sample(found, *budget)
            hits = chosen[is_hit := found[chosen] >= 0]
            boxes = target["boxes"][found[hits]].to(anchors.dtype)
            wanted = _targets.deltas_to(boxes, anchors[hits], _UNWEIGHTED)
            rows.append((own_logits[chosen], is_hit.to(logits.dtype), own_deltas[hits], wanted))
        logits, labels, deltas, wanted = map(flow.cat, zip(*rows, strict=True))
        return {
            "loss_objectness": F.binary_cross_entropy_with_logits(logits, labels),
            "loss_rpn_box_reg": _targets.box_loss(deltas, wanted, len(labels)),
        }


class _BoxHead(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.fc6, self.fc7 = nn.Linear(WIDTH * BINS**2, _HIDDEN), nn.Linear(_HIDDEN, _HIDDEN)

    def forward(self, x: Tensor) -> Any:
        return self.fc7(self.fc6(x.flatten(1)).relu()).relu()


class FastRCNNPredictor(nn.Module):
    """Gives each region's logits, and its box's deltas for each class."""

    def __init__(self, in_channels: int, num_classes: int) -> None:
        super().__init__()
        self.cls_score = nn.Linear(in_channels, num_classes)
        self.bbox_pred = nn.Linear(in_channels, 4 * num_classes)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.cls_score(x.flatten(1)), self.bbox_pred(x.flatten(1))


class Classifier(nn.Module):
    """Pools the proposed regions, and gives their losses or the detections."""

    def __init__(self, num_classes: int, options: Options) -> None:
        super().__init__()
        self.options, self.box_head = options, _BoxHead()
        self.box_predictor = FastRCNNPredictor(_HIDDEN, num_classes)

    def forward(
        self,
        levels: list[Tensor],
        proposals: list[Tensor],
        sizes: list[Size],
        targets: list[Record] | None,
    ) -> Any:
        if targets is not None:
            regions, labels, wanted = zip(*map(self._sampled, proposals, targets), strict=True)
            proposals = list(regions)
        pooled = pool_regions(levels, proposals, max(height for height, _ in sizes))
        logits, deltas = self.box_predictor(self.box_head(pooled))
        deltas = deltas.unflatten(1, (-1, 4))
        if targets is None:
            counts = [len(x) for x in proposals]
            return list(
                map(self._detect, proposals, logits.split(counts), deltas.split(counts), sizes)
            )
        classes = flow.cat(labels)
        hits = classes.nonzero()[:, 0]
        return {
            "loss_classifier": F.cross_entropy(logits, classes),
            "loss_box_reg": _targets.box_loss(
                deltas[hits, classes[hits]], flow.cat(wanted), len(classes)
            ),
        }

    def _sampled(self, proposals: Tensor, target: Record) -> tuple[Tensor, Tensor, Tensor]:
        """Some regions, their classes, and the deltas of those that are no background."""
        options, boxes = self.options, target["boxes"].to(proposals.dtype)
        regions = flow.cat([proposals, boxes])
        thresholds = options.box_bg_iou_thresh, options.box_fg_iou_thresh
        found = _targets.matches(boxes, regions, *thresholds, all_found=False)
        labels = F.pad(target["labels"], (0, 2))[found]  # The negative matches get class 0.
        found = found.masked_fill((found >= 0) & (labels == 0), _targets.BACKGROUND)
        chosen = _targets.sample(
            found, options.box_batch_size_per_image, options.box_positive_fraction
        )
        hits = chosen[found[chosen] >= 0]
        wanted = _targets.deltas_to(boxes[found[hits]], regions[hits], _WEIGHTS)
        return regions[chosen], labels[chosen], wanted

    def _detect(self, proposals: Tensor, logits: Tensor, deltas: Tensor, size: Size) -> Record:
        options, scores = self.options, logits.softmax(1)[:, 1:].flatten()
        boxes = _targets.moved(proposals[:, None], deltas[:, 1:], _WEIGHTS).flatten(0, 1)
        boxes = clip_boxes_to_image(boxes, size)
        labels = flow.arange(1, logits.shape[1], device=logits.device).repeat(len(logits))
        eligible = scores > options.box_score_thresh
        kept = _survivors(boxes, scores, labels, eligible, 1e-2, options.box_nms_thresh)
        kept = kept[: options.box_detections_per_img]
        return {"boxes": boxes[kept], "labels": labels[kept], "scores": scores[kept]}
