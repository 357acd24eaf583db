"""Pictures and films for logs, from arrays in any order of axes."""

from __future__ import annotations

import io
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rillflow import _lazy
from rillflow.utils.tensorboard._library import as_array

_FORMATS = "HW", "CHW", "CHNW"  # Each sorted.
_COLUMNS = 8


def as_bytes(array: np.ndarray) -> np.ndarray:
    """Bytes stay as they are. Any other dtype runs from 0 to 1."""
    if array.dtype == np.uint8:
        return array
    return (np.nan_to_num(array.astype(np.float32)).clip(0, 1) * 255).astype(np.uint8)


def grid(batch: np.ndarray, columns: int, rows: int | None = None) -> np.ndarray:
    """One picture of a batch whose axes are NHWC, filled up with black."""
    count, height, width, channels = batch.shape
    rows = math.ceil(count / columns) if rows is None else rows
    cells = np.pad(batch, [(0, rows * columns - count), (0, 0), (0, 0), (0, 0)])
    cells = cells.reshape(rows, columns, height, width, channels).swapaxes(1, 2)
    return cells.reshape(rows * height, columns * width, channels)


def as_batch(name: str, value: Any, dataformats: str) -> np.ndarray:
    """Bytes whose axes are NHWC, with three or four channels."""
    array, axes = as_array(name, value), dataformats.upper()
    if "".join(sorted(axes)) not in _FORMATS or array.ndim != len(axes) or not array.size:
        raise ValueError(
            f"dataformats must name each axis of {name}, as in 'HW', 'CHW' or 'NHWC'; got"
            f" {dataformats!r} for shape {array.shape}"
        )
    for axis in (axis for axis in "NC" if axis not in axes):
        array, axes = array[None], axis + axes
    batch = as_bytes(array.transpose([axes.index(axis) for axis in "NHWC"]))
    if batch.shape[-1] not in (1, 3, 4):
        raise ValueError(f"{name} must have 1, 3 or 4 channels, got {batch.shape[-1]}")
    return batch.repeat(3, -1) if batch.shape[-1] == 1 else batch


def as_picture(pixels: np.ndarray) -> Any:
    return _lazy.module("PIL.Image").fromarray(np.ascontiguousarray(pixels))


def sheet(name: str, value: Any, dataformats: str) -> Any:
    """Pillow's picture of one picture, or of a batch in rows of eight."""
    batch = as_batch(name, value, dataformats)
    return as_picture(grid(batch, min(len(batch), _COLUMNS)))


def draw_boxes(picture: Any, boxes: np.ndarray, labels: Sequence[str] | None) -> None:
    if labels is not None and len(labels) != len(boxes):
        raise ValueError(f"labels must be one for each of {len(boxes)} boxes, got {len(labels)}")
    pen = _lazy.module("PIL.ImageDraw").Draw(picture)
    for index, (x0, y0, x1, y1) in enumerate(boxes.tolist()):
        pen.line([(x0, y0), (x0, y1), (x1, y1), (x1, y0), (x0, y0)], "red", 2)
        if labels is not None:
            pen.rectangle(pen.textbbox((x0, y0), labels[index]), "red")
            pen.text((x0, y0), labels[index], "black")


def render(figure: Any, close: bool) -> np.ndarray:
    """A Matplotlib figure's pixels, as HWC."""
    canvas = _lazy.module("matplotlib.backends.backend_agg").FigureCanvasAgg
    shown_on = figure.canvas
    (drawn := canvas(figure)).draw()
    pixels = np.array(drawn.buffer_rgba())[..., :3]
    figure.set_canvas(shown_on)
    if close:
        _lazy.module("matplotlib.pyplot").close(figure)
    return pixels


def frames(name: str, value: Any) -> list[Any]:
    """The frames of a batch of films whose axes are NTCHW, side by side."""
    if (films := as_array(name, value)).ndim != 5 or not films.size:
        raise ValueError(f"{name} must have the axes NTCHW, got shape {films.shape}")
    columns = math.ceil(math.sqrt(len(films)))
    return [as_picture(grid(as_batch(name, x, "NCHW"), columns)) for x in films.swapaxes(0, 1)]


def encode(picture: Any, format: str, **options: Any) -> bytes:
    picture.save(file := io.BytesIO(), format, **options)
    return file.getvalue()
