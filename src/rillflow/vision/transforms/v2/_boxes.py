"""Where boxes go under each function that moves a picture."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rillflow import _operators as flow
from rillflow._core.annotations import Ints, Tensor
from rillflow._core.checks import check_choice
from rillflow.vision.ops.boxes import box_convert, clip_boxes_to_image
from rillflow.vision.transforms import _geometry
from rillflow.vision.tv_tensors import BoundingBoxes, wrap

Size = tuple[int, int]


def canvas(boxes: BoundingBoxes) -> Tensor:
    """A picture of the boxes' canvas, with no values."""
    return flow.empty(1, *boxes.canvas_size, device="meta")


def _mapped(
    boxes: BoundingBoxes, matrix: Any, size: Sequence[int], *, clips: bool = True
) -> BoundingBoxes:
    """The hulls of the corners, after a 2 × 3 affine map or a 3 × 3 projective one."""
    plain, format = boxes.as_subclass(Tensor), boxes.format.name.lower()
    corners = box_convert(plain.double(), format, "xyxy")[:, [[0, 1], [2, 1], [2, 3], [0, 3]]]
    projection = corners.new_tensor(np.vstack([matrix, [0, 0, 1]])[:3])
    points = corners @ projection[:, :2].T + projection[:, 2]
    points = points[..., :2] / points[..., 2:]
    hulls = flow.cat([points.amin(1), points.amax(1)], 1)
    if clips and boxes.clamping_mode is not None:
        hulls = clip_boxes_to_image(hulls, (size[0], size[1]))
    result = box_convert(hulls, "xyxy", format)
    if not plain.is_floating_point():
        result = result.round(decimals=6)  # Or a rounding error would cost a whole pixel.
    return wrap(result.to(plain.dtype), like=boxes, canvas_size=tuple(size))


def hflip(boxes: BoundingBoxes) -> BoundingBoxes:
    return _mapped(
        boxes, [[-1, 0, boxes.canvas_size[1]], [0, 1, 0]], boxes.canvas_size, clips=False
    )


def vflip(boxes: BoundingBoxes) -> BoundingBoxes:
    return _mapped(
        boxes, [[1, 0, 0], [0, -1, boxes.canvas_size[0]]], boxes.canvas_size, clips=False
    )


def resize(boxes: BoundingBoxes, size: Ints, max_size: int | None) -> BoundingBoxes:
    new = _geometry.new_size(canvas(boxes), size, max_size)
    down, across = np.divide(new, boxes.canvas_size)
    return _mapped(boxes, [[across, 0, 0], [0, down, 0]], new, clips=False)


def crop(boxes: BoundingBoxes, top: int, left: int, height: int, width: int) -> BoundingBoxes:
    return _mapped(boxes, [[1, 0, -left], [0, 1, -top]], (height, width))


def center_crop(boxes: BoundingBoxes, output_size: Ints) -> BoundingBoxes:
    return crop(boxes, *_geometry.central_part(canvas(boxes), output_size))


def pad(boxes: BoundingBoxes, padding: Ints, padding_mode: str) -> BoundingBoxes:
    check_choice("pad: for boxes, padding_mode", padding_mode, ("constant",))
    (left, top, right, bottom), (height, width) = _geometry.margins(padding), boxes.canvas_size
    return crop(boxes, -top, -left, top + height + bottom, left + width + right)


def _warp(
    inverse: Callable[..., tuple[Sequence[float], Size | None]],
) -> Callable[..., BoundingBoxes]:
    def move(boxes: BoundingBoxes, **arguments: Any) -> BoundingBoxes:
        matrix, size = inverse(canvas(boxes), **arguments)
        forward = np.linalg.inv(np.reshape([*[*matrix, 0, 0][:8], 1], (3, 3)))
        return _mapped(boxes, forward, size or boxes.canvas_size)

    return move


affine = _warp(lambda img, **given: (_geometry.affine_map(img, **given), None))
rotate = _warp(_geometry.rotation_map)
perspective = _warp(lambda img, **given: (_geometry.perspective_map(**given), None))
