"""The gradient of a slice, which is zero outside it. The engine adds it in place."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from rillflow._core.batching import writable_with
from rillflow._core.dispatch.keys import ATOMS
from rillflow._core.dispatch.plans import Plans
from rillflow._core.spec import Shape
from rillflow._core.tensor import Tensor


class Region:
    """A view primitive with its attributes, which takes any tensor of `shape`."""

    def __init__(self, shape: Shape, view: Callable[..., Tensor], **attrs: Any) -> None:
        self.shape, self.of = shape, functools.partial(view, **attrs)
        self.dim: int | None = attrs.get("dim")


region = functools.lru_cache(maxsize=4096)(Region)
ATOMS.add(Region)


def _embed(args: Sequence[Any], keywords: object) -> Tensor:
    place, values = args
    like = values
    if place.dim is not None and values.ndim < len(place.shape):
        like = values.unsqueeze(place.dim)  # New zeros are split where the dimensions line up.
    grad = like.new_zeros(place.shape)
    place.of(grad).copy_(values)
    return grad


def _add(args: Sequence[Any], keywords: object) -> None:
    place, values, total = args
    place.of(total).add_(values)


_embedding, _adding = Plans("embed_patch", _embed), Plans("add_patch", _add)


class Patch:
    __slots__ = ("region", "values")
    _spec = None  # Fails the engine's one test for a gradient that needs no further work.

    def __init__(self, values: Tensor, region: Region) -> None:
        self.values, self.region = values, region

    def embedded(self) -> Tensor:
        return _embedding.run((self.region, self.values))

    def add_to(self, total: Tensor) -> Tensor:
        if self.values._spec.axes:
            total = writable_with(total, self.values)
        _adding.run((self.region, self.values, total))
        return total
