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


class Exchange:
    def __init__(self, shape: Shape, source: Sharding, target: Sharding) -> None:
        self.shape, self.source, self.target = shape, source, target
        same_mesh = source.placement is target.placement
        terms, new_terms = source.axes(PARTIAL_SUM), target.axes(PARTIAL_SUM)
        kept = [axis for axis in terms if axis in new_terms and same_mesh]
        self.adds = terms != kept or new_terms != kept
        """Whether a shard is a sum of what arrives, rather than tiled by it."""

        self.moves: list[Move] = []
        sources = _rank_groups(shape, source, source.axes(BROADCAST))
        fresh = set(new_terms) - set(kept)
        for wanted, receivers in _rank_groups(shape, target, [*fresh, *target.axes(BROADCAST)]):
            replicas = _grouped(target, receivers, fresh)
            term = _coordinates(target, receivers[0], kept)
            for held, holders in sources:
                box = intersection(wanted, held)
                if _volume(box) and _coordinates(source, holders[0], kept) == term:
                    self.moves += _moves(box, holders, replicas)
        messages = [move for move in self.moves if move.sender != move.receiver]
        self.ranks = tuple(sorted({rank for move in messages for rank in move[:2]}))
        self.elements = sum(_volume(move.box) for move in messages)


class AllReduce:
    def __init__(self, shape: Shape, source: Sharding, axes: Sequence[int]) -> None:
        self.shape, self.source, self.axes = shape, source, axes
        self.target = source.with_sbp(axes, BROADCAST)
        groups = _rank_groups(shape, source, axes)
        self.elements = sum(2 * (len(ranks) - 1) * _volume(box) for box, ranks in groups)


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
