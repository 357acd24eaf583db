"""Faster R-CNN (Ren et al., 2015), on a feature pyramid."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from rillflow import _operators as flow
from rillflow import nn
from rillflow._core.checks import check_choice
from rillflow._core.tensor import Tensor
from rillflow.nn import functional as F
from rillflow.vision.models._backbones import Features, check_unpublished, with_weights
from rillflow.vision.models._builders import Source, get_model
from rillflow.vision.models.detection._pyramid import PyramidBackbone
from rillflow.vision.models.detection._stages import (
    Classifier,
    FastRCNNPredictor,
    Options,
    Proposer,
    Record,
)
from rillflow.vision.ops.misc import FrozenBatchNorm2d
from rillflow.vision.transforms.functional import normalize

__all__ = [
    "FastRCNNPredictor", "FasterRCNN", "fasterrcnn_mobilenet_v3_large_320_fpn",
    "fasterrcnn_mobilenet_v3_large_fpn", "fasterrcnn_resnet50_fpn",
]  # fmt: skip

_STRIDE = 32
_SIZES = (32, 64, 128, 256, 512)


def _rescaled(record: Record, old: Sequence[int], new: Sequence[int]) -> Record:
    boxes = record["boxes"].as_subclass(Tensor)
    ratios = flow.tensor([new[1] / old[1], new[0] / old[0]] * 2, device=boxes.device)
    return record | {"boxes": boxes * ratios}


def _check_targets(targets: Sequence[Record] | None, count: int) -> None:
    if targets is None or len(targets) != count:
        raise AssertionError(f"FasterRCNN: training needs a target for each of the {count} images")
    for boxes in (target["boxes"] for target in targets):
        if boxes.shape[1:] != (4,) or (boxes[:, 2:] <= boxes[:, :2]).any():
            raise AssertionError(
                f"FasterRCNN: boxes must be rows of (x1, y1, x2, y2) with an area, got {boxes}"
            )


class FasterRCNN(nn.Module):
    """Takes a list of pictures with levels from 0 to 1. Class 0 is the background.

    In training it also takes each one's "boxes" and "labels", and gives a dict of losses.
    Otherwise it gives each one's "boxes", "labels" and "scores", best first.
    """

    def __init__(
        self,
        backbone: nn.Module,
        num_classes: int,
        *,
        anchor_sizes: Sequence[Sequence[int]],
        **options: Any,
    ) -> None:
        super().__init__()
        self.options = Options(**{key: x for key, x in options.items() if x is not None})
        self.backbone, self.rpn = backbone, Proposer(anchor_sizes, self.options)
        self.roi_heads = Classifier(num_classes, self.options)

    def _prepared(self, image: Tensor) -> Tensor:
        if image.ndim != 3:
            raise ValueError(f"FasterRCNN: a picture must have 3 dimensions, got {image.shape}")
        options, sides = self.options, image.shape[1:]
        sizes = [options.min_size] if isinstance(options.min_size, int) else options.min_size
        shorter = sizes[int(flow.rand(1) * len(sizes)) if self.training else -1]
        scale = min(shorter / min(sides), options.max_size / max(sides))
        batch = normalize(image.as_subclass(Tensor), options.image_mean, options.image_std)[None]
        return F.interpolate(batch, [int(side * scale) for side in sides], mode="bilinear")[0]

    def forward(self, images: Sequence[Tensor], targets: Sequence[Record] | None = None) -> Any:
        if self.training:
            _check_targets(targets, len(images))
        pictures = [self._prepared(image) for image in images]
        originals, sizes = ([x.shape[1:] for x in group] for group in (images, pictures))
        height, width = (math.ceil(max(x) / _STRIDE) * _STRIDE for x in zip(*sizes, strict=True))
        batch = [F.pad(x, (0, width - x.shape[2], 0, height - x.shape[1])) for x in pictures]
        levels = list(self.backbone(flow.stack(batch)).values())
        truth = (
            list(map(_rescaled, targets, originals, sizes)) if self.training and targets else None
        )
        proposals, losses = self.rpn(levels, (height, width), sizes, truth)
        result = self.roi_heads(levels[:-1], proposals, sizes, truth)
        return result | losses if truth else list(map(_rescaled, result, sizes, originals))


class _Body(NamedTuple):
    classifier: str
    layers: Callable[[Any], list[tuple[str, nn.Module]]]
    stages: Sequence[int]
    """The first layer of each stage that can be trained."""
    channels: dict[str, int]
    """Of the layers that feed the pyramid."""
    anchor_sizes: Sequence[Sequence[int]]


_RESNET = _Body(
    "resnet50",
    lambda model: list(model.named_children())[:-2],
    (0, 4, 5, 6, 7),
    {"layer1": 256, "layer2": 512, "layer3": 1024, "layer4": 2048},
    [(size,) for size in _SIZES],
)
_MOBILENET = _Body(
    "mobilenet_v3_large",
    lambda model: list(model.features.named_children()),
    (0, 2, 4, 7, 13, 16),
    {"13": 160, "16": 960},
    [_SIZES] * 3,
)


def _builder(name: str, body: _Body, **defaults: Any) -> Callable[..., FasterRCNN]:
    def build(
        *,
        weights: Source | None = None,
        progress: bool = True,
        num_classes: int | None = None,
        weights_backbone: Source | None = "IMAGENET1K_V1",
        trainable_backbone_layers: int | None = None,
        pretrained: bool = False,
        **options: Any,
    ) -> FasterRCNN:
        check_unpublished(name, weights, pretrained)
        is_trained = weights is not None or weights_backbone is not None
        norm = FrozenBatchNorm2d if is_trained else nn.BatchNorm2d
        initial = weights_backbone if weights is None else None
        layers = body.layers(
            get_model(body.classifier, weights=initial, progress=progress, norm_layer=norm)
        )
        if (count := trainable_backbone_layers) is None:
            count = 3 if is_trained else len(body.stages)
        check_choice(f"{name}: trainable_backbone_layers", count, range(len(body.stages) + 1))
        for _, layer in layers[: body.stages[-count] if count else None]:
            layer.requires_grad_(False)
        features = Features(layers, {layer: str(i) for i, layer in enumerate(body.channels)})
        backbone = PyramidBackbone(features, list(body.channels.values()))
        classes = 91 if num_classes is None else num_classes
        model = FasterRCNN(backbone, classes, anchor_sizes=body.anchor_sizes, **defaults | options)
        with_weights(model, name, weights, progress)
        return model

    build.__name__ = build.__qualname__ = name
    build.__doc__ = f"""Build a `FasterRCNN` on {body.classifier}, for 91 classes by default.

    `weights` is a file. With it or with `weights_backbone`, the batch norms are frozen, and only
    the last 3 stages of the backbone, or `trainable_backbone_layers`, are trained.
    """
    return build


fasterrcnn_resnet50_fpn = _builder("fasterrcnn_resnet50_fpn", _RESNET)
fasterrcnn_mobilenet_v3_large_fpn = _builder(
    "fasterrcnn_mobilenet_v3_large_fpn", _MOBILENET, rpn_score_thresh=0.05
)
fasterrcnn_mobilenet_v3_large_320_fpn = _builder(
    "fasterrcnn_mobilenet_v3_large_320_fpn",
    _MOBILENET,
    min_size=320,
    max_size=640,
    rpn_pre_nms_top_n_test=150,
    rpn_post_nms_top_n_test=150,
    rpn_score_thresh=0.05,
)
