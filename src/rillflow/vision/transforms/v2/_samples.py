"""Finding the parts of a sample that a transform changes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
from PIL import Image

from rillflow._core.tensor import Tensor
from rillflow.utils._pytree import tree_flatten, tree_unflatten
from rillflow.vision import tv_tensors
from rillflow.vision.transforms._base import Transform
from rillflow.vision.transforms.v2 import _boxes
from rillflow.vision.tv_tensors import BoundingBoxes, Mask, TVTensor, wrap

Change = Callable[[Any], Any]

PICTURES = Image.Image, tv_tensors.Image, tv_tensors.Video
ANNOTATIONS = Mask, BoundingBoxes


def _is_plain(x: Any) -> bool:
    return isinstance(x, Tensor) and not isinstance(x, TVTensor)


def as_picture(part: Any) -> Any:
    """What the older transforms can read the size of."""
    if isinstance(part, BoundingBoxes):
        return _boxes.canvas(part)
    return part.as_subclass(Tensor) if isinstance(part, TVTensor) else part


def keeping_kind(change: Change) -> Change:
    """Extends a function of plain pictures to `Image` and `Video`."""

    def changed(part: Any) -> Any:
        if not isinstance(part, TVTensor):
            return change(part)
        result = change(as_picture(part))
        return (
            tuple(wrap(x, like=part) for x in result)
            if isinstance(result, tuple)
            else wrap(result, like=part)
        )

    return changed


class OfSample(Transform):
    """Draws a change once, and applies it to each part of a sample that it concerns."""

    _kinds: ClassVar[tuple[type, ...]] = PICTURES
    _refused: ClassVar[tuple[type, ...]] = ()
    _needs_one_size: ClassVar[bool] = False

    def _change_for(self, parts: list[Any]) -> Change:
        """By default the older class's `forward`, which must then draw nothing."""
        return keeping_kind(super().forward)

    def forward(self, *inputs: Any) -> Any:
        leaves, tree = tree_flatten(inputs[0] if len(inputs) == 1 else inputs)
        chosen = {i for i, x in enumerate(leaves) if isinstance(x, self._kinds)}
        if not any(isinstance(x, PICTURES) for x in leaves):
            chosen.update([i for i, x in enumerate(leaves) if _is_plain(x)][:1])
        for leaf in leaves:
            if isinstance(leaf, self._refused) or (
                len(leaves) == 1 and not chosen and isinstance(leaf, np.ndarray)
            ):
                raise TypeError(f"{self._name}: cannot transform a {type(leaf).__name__}")
        parts = [leaves[i] for i in sorted(chosen)]
        if self._needs_one_size and len(sizes := {_size(part) for part in parts}) > 1:
            raise ValueError(f"{self._name}: a sample's parts must have one size, got {sizes}")
        if parts:
            change = self._change_for(parts)
            leaves = [change(x) if i in chosen else x for i, x in enumerate(leaves)]
        return tree_unflatten(leaves, tree)


def _size(part: Any) -> tuple[int, ...]:
    picture = as_picture(part)
    return picture.size[::-1] if isinstance(picture, Image.Image) else tuple(picture.shape[-2:])
