"""The overlap of rotated boxes."""

from __future__ import annotations

from rillflow import _operators as flow
from rillflow._core.checks import check_shape
from rillflow._core.tensor import Tensor

_PAIRS_AT_ONCE = 2**17
_CORNERS = (-0.5, -0.5), (0.5, -0.5), (0.5, 0.5), (-0.5, 0.5)


def _turned(x: Tensor, y: Tensor, degrees: Tensor) -> tuple[Tensor, Tensor]:
    """Anticlockwise in a picture, whose rows go down."""
    cos, sin = degrees.deg2rad().cos(), degrees.deg2rad().sin()
    return x * cos + y * sin, y * cos - x * sin


def _mean_positive_part(a: Tensor, b: Tensor) -> Tensor:
    """The mean of `max(y, 0)`, as `y` goes evenly from `a` to `b`."""
    high, low = flow.maximum(a, b), flow.minimum(a, b)
    return flow.where(low >= 0, (a + b) / 2, (high**2 / (2 * (high - low))).where(high > 0, 0))


def _shared_area(first: Tensor, second: Tensor) -> Tensor:
    """By Green's theorem: the integral of `y dx` round `first`, clamped to `second`.

    It is continuous in both, so edges that coincide need no special case.
    """
    x, y, width, height, angle = first[:, None, :, None].unbind(2)
    other_x, other_y, other_width, other_height, other_angle = second[..., None].unbind(1)
    across, down = first.new_tensor(_CORNERS).unbind(1)
    centre = _turned(x - other_x, y - other_y, -other_angle)
    corners = _turned(across * width, down * height, angle - other_angle)
    x, y = centre[0] + corners[0], centre[1] + corners[1]
    run, rise, reach = x.roll(-1, -1) - x, y.roll(-1, -1) - y, other_width / 2
    start, end = x.clamp(-reach, reach), (x + run).clamp(-reach, reach)
    a, b = (y + rise * ((at - x) / run.where(run != 0, 1)).clamp(0, 1) for at in (start, end))
    half = other_height / 2
    depth = _mean_positive_part(a + half, b + half) - _mean_positive_part(a - half, b - half)
    return ((end - start) * depth).sum(-1).abs()


def rotated_iou(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    """Intersection over union, in float32, of all pairs of rows of (x, y, width, height, angle)."""
    for name, boxes in {"boxes1": boxes1, "boxes2": boxes2}.items():
        check_shape(f"box_iou: {name}", boxes, (*boxes.shape[:1], 5))
    first, second = boxes1.detach().double(), boxes2.detach().double()
    parts = first.split(max(_PAIRS_AT_ONCE // max(len(second), 1), 1))
    shared = flow.cat([_shared_area(part, second) for part in parts])
    areas, others = first[:, 2:3] * first[:, 3:4], second[:, 2] * second[:, 3]
    return (shared / (areas + others - shared)).masked_fill((areas <= 0) | (others <= 0), 0).float()
