"""Showing pictures: grids of them, and boxes drawn on them. torchvision has them at this path."""

from __future__ import annotations

import colorsys
from collections.abc import Sequence
from typing import IO, Any

from PIL import Image, ImageColor, ImageDraw, ImageFont

from rillflow import _operators as flow
from rillflow._core.checks import check_positive, describe
from rillflow._core.dtype import uint8
from rillflow._core.tensor import Tensor
from rillflow.autograd import no_grad
from rillflow.nn import functional as F
from rillflow.vision.datasets.vision import PathLike
from rillflow.vision.transforms.functional import convert_image_dtype, pil_to_tensor, to_pil_image

__all__ = ["draw_bounding_boxes", "make_grid", "save_image"]

Colour = str | tuple[int, int, int]

_FILL_OPACITY = 100
_GOLDEN_TURN = 0.618  # Hues this far apart stay distinct, however many there are.


def _stretched(x: Tensor, span: tuple[float, float] | None) -> Tensor:
    low, high = span or (float(x.min()), float(x.max()))
    return (x.clamp(low, high) - low) / max(high - low, 1e-5)


@no_grad()
def make_grid(
    tensor: Tensor | list[Tensor],
    nrow: int = 8,
    padding: int = 2,
    normalize: bool = False,
    value_range: tuple[float, float] | None = None,
    scale_each: bool = False,
    pad_value: float = 0.0,
) -> Tensor:
    """Tile a batch of pictures, `nrow` to a row. Grey becomes RGB, and a lone one gets no border.

    `normalize` brings `value_range`, or else the extremes of all or of each, to 0 and 1.

    >>> make_grid(flow.zeros(3, 1, 4, 4), nrow=2, padding=1).shape
    rillflow.Size([3, 11, 11])
    """
    batch = flow.stack(tensor) if isinstance(tensor, list) else tensor
    if not isinstance(batch, Tensor) or not 2 <= batch.ndim <= 4:
        raise TypeError(f"make_grid: expected a picture or a batch, got {describe(tensor)}")
    check_positive("make_grid: nrow", nrow, ValueError)
    batch = batch[(None,) * (4 - batch.ndim)]
    batch = batch.repeat(1, 3, 1, 1) if batch.shape[1] == 1 else batch
    if normalize:
        batch = flow.cat(
            [_stretched(x, value_range) for x in batch.split(1 if scale_each else len(batch))]
        )
    if len(batch) == 1:
        return batch[0]
    columns = min(nrow, len(batch))
    margins = padding, 0, padding, 0, 0, 0, 0, -len(batch) % columns
    tiles = F.pad(batch, margins, value=pad_value).unflatten(0, (-1, columns))
    grid = tiles.permute(2, 0, 3, 1, 4).flatten(3).flatten(1, 2)
    return F.pad(grid, (0, padding, 0, padding), value=pad_value)


@no_grad()
def save_image(
    tensor: Tensor | list[Tensor],
    fp: PathLike | IO[bytes],
    format: str | None = None,
    **kwargs: Any,
) -> None:
    """Write `make_grid` of pictures with levels from 0 to 1. `kwargs` go to that function."""
    levels = (make_grid(tensor, **kwargs) * 255 + 0.5).clamp(0, 255).to("cpu", uint8)
    Image.fromarray(levels.permute(1, 2, 0).numpy()).save(fp, format)


def _colours(name: str, given: Colour | list[Colour] | None, count: int) -> list[tuple[int, ...]]:
    if given is None:
        hues = (colorsys.hsv_to_rgb(number * _GOLDEN_TURN % 1, 0.9, 255) for number in range(count))
        return [tuple(map(int, hue)) for hue in hues]
    colours = given if isinstance(given, list) else [given] * count
    if len(colours) < count:
        raise ValueError(f"draw_bounding_boxes: {name} needs {count} colours, got {len(colours)}")
    return [ImageColor.getrgb(x) if isinstance(x, str) else x for x in colours]


@no_grad()
def draw_bounding_boxes(
    image: Tensor,
    boxes: Tensor,
    labels: Sequence[str] | None = None,
    colors: Colour | list[Colour] | None = None,
    fill: bool = False,
    width: int = 1,
    font: str | None = None,
    font_size: int | None = None,
    label_colors: Colour | list[Colour] | None = None,
) -> Tensor:
    """Draw boxes of (x1, y1, x2, y2) on a copy of a picture of bytes, or of floats from 0 to 1."""
    if (
        image.ndim != 3
        or len(image) not in (1, 3)
        or not (image.is_floating_point() or image.dtype is uint8)
    ):
        raise ValueError(
            "draw_bounding_boxes: image must be one grey or RGB picture of bytes or floats, got"
            f" {image.dtype} of {image.shape}"
        )
    if boxes.shape[1:] != (4,) or (boxes[:, :2] > boxes[:, 2:]).any():
        raise ValueError(f"draw_bounding_boxes: boxes must be (x1, y1, x2, y2), got {boxes}")
    if labels is not None and len(labels) != len(boxes):
        raise ValueError(f"draw_bounding_boxes: expected {len(boxes)} labels, got {len(labels)}")
    lines = _colours("colors", colors, len(boxes))
    inks = lines if label_colors is None else _colours("label_colors", label_colors, len(boxes))
    face = ImageFont.truetype(font, font_size or 10) if font else ImageFont.load_default(font_size)
    picture = to_pil_image(convert_image_dtype(image, uint8)).convert("RGB")
    pen = ImageDraw.Draw(picture, "RGBA" if fill else None)
    for number, box in enumerate(boxes.long().tolist()):
        pen.rectangle(box, (*lines[number], _FILL_OPACITY) if fill else None, lines[number], width)
        if labels is not None:
            pen.text((box[0] + width + 1, box[1] + width + 1), labels[number], inks[number], face)
    return convert_image_dtype(pil_to_tensor(picture), image.dtype)
