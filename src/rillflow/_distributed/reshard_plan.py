"""The reshard plan: the cheapest steps from one sharding to another, the same on every rank.

There are two kinds of step. An `Exchange` sends each rank the boxes that it lacks, and adds those
that are terms of a partial sum. Depending on the shardings, that is an all-gather, an all-to-all,
a reduce-scatter, a send to other ranks, or no message at all. An `AllReduce` turns partial sums
into broadcasts.
"""

from __future__ import annotations

import collections
import functools
import itertools
import math
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from rillflow import _lazy
from rillflow._core.sbp import Split
from rillflow._core.spec import Shape, Spec
from rillflow._distributed.placement import BROADCAST, PARTIAL_SUM, Box, Sharding


class Move(NamedTuple):
    sender: int
    receiver: int
    box: Box


def _volume(box: Box | None) -> int:
    return 0 if box is None else math.prod(map(len, box))


def intersection(a: Box, b: Box) -> Box:
    pairs = zip(a, b, strict=True)
    return tuple(range(max(x.start, y.start), min(x.stop, y.stop)) for x, y in pairs)


def within(box: Box, outer: Box | None) -> tuple[Any, ...]:
    """The index of a box in the array of a larger one."""
    pairs = zip(box, outer or (), strict=True)
    return (*(slice(part.start - all.start, part.stop - all.start) for part, all in pairs), ...)


def _coordinates(sharding: Sharding, rank: int, axes: Iterable[int]) -> Shape:
    return tuple(sharding.placement._coordinates[rank][axis] for axis in axes)


def _grouped(sharding: Sharding, ranks: Iterable[int], by: Collection[int]) -> list[list[int]]:
    """Group ranks by their coordinates on some axes."""
    groups = collections.defaultdict(list)
    for rank in ranks:
        groups[_coordinates(sharding, rank, by)].append(rank)
    return list(groups.values())


def _rank_groups(
    shape: Shape, sharding: Sharding, alike: Collection[int]
) -> list[tuple[Box, list[int]]]:
    """The groups of ranks that differ only on the axes `alike`, each with the box it holds."""
    others = [axis for axis in range(len(sharding.sbp)) if axis not in alike]
    groups = _grouped(sharding, sharding.placement._members, others)
    return [(sharding.box(shape, ranks[0]) or (), ranks) for ranks in groups]


def _moves(box: Box, holders: list[int], replicas: list[list[int]]) -> list[Move]:
    """The moves of a box to all replicas of one term: the one with the most holders."""
    receivers = max(replicas, key=lambda ranks: len(set(ranks) & set(holders)))
    return [Move(r if r in holders else holders[r % len(holders)], r, box) for r in receivers]


@functools.lru_cache(maxsize=4096)
def _bounds(shape: Shape, sharding: Sharding) -> tuple[np.ndarray, np.ndarray]:
    """`Sharding.box` for all ranks at once: the starts and the stops, with a row for each."""
    counts = sharding.placement._shape
    coordinates = np.indices(counts).reshape(len(counts), -1)
    sizes = np.tile(np.array(shape, np.int64), (coordinates.shape[1], 1))
    starts = np.zeros_like(sizes)
    for sbp, count, index in zip(sharding.sbp, counts, coordinates, strict=True):
        if isinstance(sbp, Split):
            size, extra = np.divmod(sizes[:, sbp.dim], count)
            starts[:, sbp.dim] += index * size + np.minimum(index, extra)
            sizes[:, sbp.dim] = size + (index < extra)
    return starts, starts + sizes


def _total_volume(starts: np.ndarray, stops: np.ndarray) -> int:
    return int(np.maximum(stops - starts, 0).prod(1).sum())


class Exchange:
    def __init__(self, shape: Shape, source: Sharding, target: Sharding) -> None:
        self.shape, self.source, self.target = shape, source, target
        same_mesh = source.placement is target.placement
        terms, new_terms = source.axes(PARTIAL_SUM), target.axes(PARTIAL_SUM)
        self._kept = kept = [axis for axis in terms if axis in new_terms and same_mesh]
        self._fresh = set(new_terms) - set(kept)
        self.adds = terms != kept or new_terms != kept
        """Whether a shard is a sum of what arrives, rather than tiled by it."""
        if self._fresh or not same_mesh:
            self.elements = sum(_volume(move.box) for move in self._messages())
            return
        # Each rank needs every term of its box, and has a part of one. A plan for many ranks asks
        # this of thousands of exchanges, and never for their moves.
        (starts, stops), (firsts, lasts) = _bounds(shape, source), _bounds(shape, target)
        count = math.prod(source.placement._shape[axis] for axis in terms if axis not in kept)
        own = _total_volume(np.maximum(starts, firsts), np.minimum(stops, lasts))
        self.elements = count * _total_volume(firsts, lasts) - own

    @_lazy.attribute
    def moves(self) -> list[Move]:
        shape, source, target, kept = self.shape, self.source, self.target, self._kept
        sources, moves = _rank_groups(shape, source, source.axes(BROADCAST)), list[Move]()
        alike = [*self._fresh, *target.axes(BROADCAST)]
        for wanted, receivers in _rank_groups(shape, target, alike):
            replicas = _grouped(target, receivers, self._fresh)
            term = _coordinates(target, receivers[0], kept)
            for held, holders in sources:
                box = intersection(wanted, held)
                if _volume(box) and _coordinates(source, holders[0], kept) == term:
                    moves += _moves(box, holders, replicas)
        return moves

    def _messages(self) -> list[Move]:
        return [move for move in self.moves if move.sender != move.receiver]

    @_lazy.attribute
    def ranks(self) -> tuple[int, ...]:
        return tuple(sorted({rank for move in self._messages() for rank in move[:2]}))


class AllReduce:
    def __init__(self, shape: Shape, source: Sharding, axes: Sequence[int]) -> None:
        self.shape, self.source, self.axes = shape, source, axes
        self.target = source.with_sbp(axes, BROADCAST)
        count = math.prod(source.placement._shape[axis] for axis in axes)
        self.elements = 2 * (count - 1) * _total_volume(*_bounds(shape, source)) // count


Step: TypeAlias = Exchange | AllReduce


def _exchanges(shape: Shape, *shardings: Sharding) -> list[Step]:
    pairs = itertools.pairwise(shardings)
    return [Exchange(shape, source, target) for source, target in pairs if source is not target]


def _elements_moved(steps: Iterable[Step]) -> int:
    return sum(step.elements for step in steps)


@functools.lru_cache(maxsize=16384)
def reshard_plan(shape: Shape, source: Sharding, target: Sharding) -> list[Step]:
    terms, candidates = source.axes(PARTIAL_SUM), []
    if source.placement is target.placement:
        if axes := [axis for axis in terms if target.sbp[axis] is BROADCAST]:
            first = AllReduce(shape, source, axes)
            last = AllReduce(shape, target.with_sbp(axes, PARTIAL_SUM), axes)
            candidates.append([first, *_exchanges(shape, first.target, target)])
            candidates.append([*_exchanges(shape, source, last.source), last])
    elif terms and shape:
        scattered = source.with_sbp(terms, Split(shape.index(max(shape))))
        candidates = [
            _exchanges(shape, source, target),
            _exchanges(shape, source, scattered, target),
        ]
    return min(candidates, key=_elements_moved) if candidates else _exchanges(shape, source, target)


def unexpanded(spec: Spec, source: Sharding, target: Sharding) -> tuple[Shape, Sharding]:
    """Only one slice of an expanded tensor is sent. Return its shape and its target."""
    shape = list(spec.shape)
    for dim, stride in enumerate(spec.strides):
        if stride == 0 and shape[dim] > 1 and Split(dim) not in source.sbp:
            axes = [axis for axis, sbp in enumerate(target.sbp) if sbp == Split(dim)]
            shape[dim], target = 1, target.with_sbp(axes, BROADCAST)
    return tuple(shape), target


def bytes_moved(spec: Spec, source: Sharding, target: Sharding) -> int:
    """The bytes that a reshard sends, summed over all ranks."""
    shape, target = unexpanded(spec, source, target)
    return _elements_moved(reshard_plan(shape, source, target)) * spec.dtype.itemsize
