"""Moving and choosing a sparse tensor's entries. Only a compressed transpose is a view."""

from __future__ import annotations

import itertools
import math

from rillflow._core.annotations import Shape, Tensor
from rillflow._ops.creation.factories import arange
from rillflow._ops.shape.shaping import cat
from rillflow._ops.shape.views import replaced
from rillflow._ops.sparse.pattern import COO, Pattern, matches
from rillflow._ops.sparse.storage import (
    coalesced,
    densified,
    entries,
    from_coordinates,
    from_values,
    is_sparse,
    own_pattern,
    pattern_of,
    recorded,
    refuse,
    storage_of,
)


def _like(x: Tensor, result: Tensor) -> Tensor:
    """A result in COO, in the operand's layout if that can hold it."""
    fits = not x.is_sparse and len(pattern_of(result).sizes) >= 2
    return coalesced(result, x.layout) if fits else result


def permuted(x: Tensor, *, dims: Shape) -> Tensor:
    pattern, values = pattern_of(x), storage_of(x).values
    rank = len(pattern.sizes)
    outer, inner = dims[:rank], [dim - rank + 1 for dim in dims[rank:]]
    if sorted(outer) != list(range(rank)):
        raise RuntimeError(f"sparse and dense dimensions cannot change places; {rank} are sparse")
    values = values.permute(0, *inner)
    if outer == tuple(range(rank)):
        result = from_values(pattern, values.clone())
    elif pattern.layout is not COO and outer == (*range(rank - 2), rank - 1, rank - 2):
        result = from_values(own_pattern(x).transposed(), values)
        pattern_of(result).is_exposed = True
    else:
        sizes, indices = tuple(pattern.sizes[dim] for dim in outer), pattern.indices[list(outer)]
        result = _like(
            x, from_coordinates(sizes, indices, values.clone(), unique=pattern.is_unique)
        )
    return recorded(result, (x, lambda grad: _unpermuted(grad, dims, rank)))


def _unpermuted(grad: Tensor, dims: Shape, rank: int) -> Tensor:
    is_alike = not is_sparse(grad) or len(pattern_of(grad).sizes) == rank
    return (grad if is_alike else grad.to_dense()).permute([*map(dims.index, range(len(dims)))])


def unsqueezed(x: Tensor, *, dim: int) -> Tensor:
    pattern, values = entries(x)
    if (inner := dim - len(pattern.sizes)) > 0:
        return from_values(pattern, values.unsqueeze(inner + 1).clone())
    indices, sizes = pattern.indices, (*pattern.sizes[:dim], 1, *pattern.sizes[dim:])
    indices = cat([indices[:dim], indices.new_zeros(1, pattern.count), indices[dim:]])
    return _like(x, from_coordinates(sizes, indices, values.clone(), unique=pattern.is_unique))


def expanded(x: Tensor, *, shape: Shape) -> Tensor:
    """Only new leading dimensions, in each position of which the entries are repeated."""
    batch = shape[: len(shape) - x.ndim]
    if shape[len(batch) :] != x.shape:
        refuse()
    if not batch:
        return x
    pattern, values = entries(x)
    places = pattern.indices.new_ones(batch).nonzero().T.repeat_interleave(pattern.count, 1)
    indices = cat([places, pattern.indices.repeat(1, copies := math.prod(batch))])
    known = {"coalesced": pattern.is_coalesced, "unique": pattern.is_unique}
    repeated = values.repeat(copies, *[1] * (values.ndim - 1))
    return from_values(Pattern(x.layout, (*batch, *pattern.sizes), indices, **known), repeated)


def picked(x: Tensor, *positions: Tensor, dim: int, wrap: bool) -> Tensor:
    """`index_select`."""
    if len(positions) > 1 or is_sparse(positions[0]) or positions[0].ndim != 1:
        refuse()
    (index,), size, (pattern, values) = positions, x.shape[dim], entries(x)
    if index.numel() and not -size * wrap <= int(index.min()) <= int(index.max()) < size:
        raise IndexError(f"an index is out of range for dimension {dim}, of size {size}")
    index = index.long() % max(size, 1)
    if (inner := dim - len(pattern.sizes) + 1) > 0:
        return from_values(pattern, values.index_select(inner, index))
    places, chosen = matches(index, pattern.indices[dim])
    indices = pattern.indices[:, chosen]
    indices[dim] = places
    sizes = replaced(pattern.sizes, dim, len(index))
    return _like(x, from_coordinates(sizes, indices, values[chosen], unique=pattern.is_unique))


def sliced(x: Tensor, *, dim: int, span: tuple[int, int, int]) -> Tensor:
    start, length, step = span
    return picked(x, arange(length, device=x.device) * step + start, dim=dim, wrap=False)


def selected(x: Tensor, *, dim: int, index: int) -> Tensor:
    pattern, values = entries(x)
    if (inner := dim - len(pattern.sizes) + 1) > 0:
        return from_values(pattern, values.select(inner, index).clone())
    (chosen,) = (pattern.indices[dim] == index % x.shape[dim]).nonzero().T
    others = [d for d in range(len(pattern.sizes)) if d != dim]
    indices = cat([pattern.indices[:dim], pattern.indices[dim + 1 :]])[:, chosen]
    rest = Pattern(COO, replaced(pattern.sizes, dim), indices, unique=pattern.is_unique)
    return (
        _like(x, from_values(rest, values[chosen])) if others else densified(rest, values[chosen])
    )


def _padded(x: Tensor, dim: int, start: int, size: int) -> Tensor:
    margins = start, size - start - x.shape[dim]
    before, after = (x.new_zeros(replaced(x._spec.shape, dim, n)) for n in margins)
    return cat([before, x, after], dim)


def joined(*pieces: Tensor, dim: int) -> Tensor:
    if not all(map(is_sparse, pieces)) or len({len(pattern_of(x).sizes) for x in pieces}) > 1:
        raise RuntimeError("the tensors must all be sparse, in equally many dimensions")
    patterns, values = zip(*map(entries, pieces), strict=True)
    *starts, size = itertools.accumulate((x.shape[dim] for x in pieces), initial=0)
    if (inner := dim - len(patterns[0].sizes) + 1) > 0:
        wide = [_padded(x, inner, start, size) for x, start in zip(values, starts, strict=True)]
        places = cat([pattern.indices for pattern in patterns], 1)
        return _like(pieces[0], from_coordinates(patterns[0].sizes, places, cat(wide)))
    indices = [pattern.indices.clone() for pattern in patterns]
    for piece, start in zip(indices, starts, strict=True):
        piece[dim] += start
    sizes, unique = replaced(patterns[0].sizes, dim, size), all(x.is_unique for x in patterns)
    return _like(pieces[0], from_coordinates(sizes, cat(indices, 1), cat(values), unique=unique))
