"""Rewrite the operators on more dimensions than level 8K allows, by merging dimensions.

Each ends in a reshape to its old shape, which merges with the reshapes that its users begin with.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from rillflow._core.spec import Shape
from rillflow._ops.shape.views import replaced
from rillflow.export._tosa.ir import ELEMENTWISE, Sizes, Value, lowering_node, rewritten
from rillflow.export._tosa.level import MAX_RANK
from rillflow.export._tosa.movement import expand, reshape, transpose


def limit_ranks(results: Sequence[Value]) -> list[Value]:
    """Operands must agree in rank already."""

    def limited(value: Value, operands: tuple[Value, ...]) -> Value:
        if value.op == "reshape":
            return reshape(operands[0], value.shape)
        value = value.but(operands=operands)
        if value.ndim <= MAX_RANK:
            return value
        rewrite = _elementwise if value.op in ELEMENTWISE else _REWRITES.get(value.op, _on_its_axis)
        with lowering_node(value.node):
            return reshape(rewrite(value), value.shape)

    return rewritten(results, limited)


def _around(shape: Shape, dim: int) -> Shape:
    return math.prod(shape[:dim]), shape[dim], math.prod(shape[dim + 1 :])


def _on_its_axis(value: Value) -> Value:
    dim = value.attrs["axis"]
    operands = tuple(reshape(x, _around(x.shape, dim)) for x in value.operands)
    return value.but(shape=_around(value.shape, dim), operands=operands, attrs={"axis": 1})


def _axis_by_axis(value: Value) -> Value:
    """A slice, a padding or a tiling."""
    (x,) = value.operands
    for dim, size in enumerate(value.shape):
        if size != (shape := x.shape)[dim]:
            result = replaced(shape, dim, size)
            settings = list(value.settings)
            first = settings[0]
            assert isinstance(first, Sizes)
            width, idle = len(first.sizes) // value.ndim, int(value.op == "tile")
            entries = first.sizes[dim * width : (dim + 1) * width]
            settings[0] = Sizes((*[idle] * width, *entries, *[idle] * width))
            if value.op == "slice":
                settings[1] = Sizes(_around(result, dim))
            operands = (reshape(x, _around(shape, dim)),)
            x = value.but(shape=_around(result, dim), operands=operands, settings=tuple(settings))
            x = reshape(x, result)
    return x


def _spread(x: Value, shape: Shape) -> Value:
    tiled = expand(x, shape)
    return _axis_by_axis(tiled) if tiled.op == "tile" and tiled is not x else tiled


def _elementwise(value: Value) -> Value:
    """Merge neighbouring dimensions that broadcast alike. If too few do, expand the operands."""
    dims = [d for d, size in enumerate(value.shape) if size > 1]
    patterns = itertools.groupby(dims, lambda d: [x.shape[d] > 1 for x in value.operands])
    groups, operands = [list(group) for _, group in patterns], value.operands
    if len(groups) > MAX_RANK:
        operands = tuple(_spread(x, value.shape) for x in operands)
        groups = [dims]

    def merged(x: Value) -> Shape:
        return tuple(math.prod(x.shape[d] for d in group) for group in groups)

    return value.but(shape=merged(value), operands=tuple(reshape(x, merged(x)) for x in operands))


def _transposition(value: Value) -> Value:
    """From the front, each dimension that is out of place moves into it."""
    (x,), order = value.operands, list(range(value.ndim))
    sizes = x.shape
    for target, dim in enumerate(value.attrs["perms"]):
        source = order.index(dim)
        before, passed = (
            math.prod(sizes[d] for d in y) for y in (order[:target], order[target:source])
        )
        x = transpose(reshape(x, (before, passed, sizes[dim], -1)), (0, 2, 1, 3))
        order.insert(target, order.pop(source))
    return x


_REWRITES = {"transpose": _transposition, **dict.fromkeys(("slice", "pad", "tile"), _axis_by_axis)}
