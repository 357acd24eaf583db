"""Sharding propagation: choose a signature for each mesh axis, so that the fewest bytes move."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from rillflow._core.dtype import Kind
from rillflow._core.sbp import Sbp, Signature, Split
from rillflow._core.spec import Spec
from rillflow._distributed.placement import BROADCAST, PARTIAL_SUM, Placement, Sharding, sharding_of
from rillflow._distributed.reshard_plan import bytes_moved


class Strategy(NamedTuple):
    """The shardings that a call needs of its operands, and those that its results then have."""

    operands: list[Sharding]
    results: list[Sharding]


def strategies(
    placement: Placement, by_axis: Sequence[Sequence[Signature]], operands: int, results: int
) -> Iterable[Strategy]:
    """Each way to take, for every axis, one of its signatures or broadcasts throughout."""

    def shardings(by_axis: Iterable[Sequence[Sbp]]) -> list[Sharding]:
        return [sharding_of(placement, sbp) for sbp in zip(*by_axis, strict=True)]

    replicated = Signature((BROADCAST,) * operands, (BROADCAST,) * results)
    for signatures in itertools.product(*([replicated, *some] for some in by_axis)):
        parts = collections.defaultdict[Signature, int](lambda: 1)
        for signature, count in zip(signatures, placement._shape, strict=True):
            parts[signature] *= count
        if all(signature.divides % count == 0 for signature, count in parts.items()):
            yield Strategy(
                shardings(signature.operands for signature in signatures),
                shardings(signature.results for signature in signatures),
            )


class Strategies:
    """The strategies of one call. `held` has the shardings that its operands come with."""

    def __init__(
        self,
        placement: Placement,
        signatures: Sequence[Signature],
        operands: Sequence[Spec | None],
        held: Sequence[Sharding],
        results: Sequence[Spec],
    ) -> None:
        self._placement, self._operands, self._results = placement, operands, results
        self._held = held
        self._by_axis = [
            [s for s in signatures if self._is_allowed(s, [x.sbp[axis] for x in held])]
            for axis in range(len(placement._shape))
        ]

    def _is_allowed(self, signature: Signature, held: Sequence[Sbp]) -> bool:
        """Partial sums pass through only if an operand is one, and the results are no larger.

        A signature that splits other operands yields partial sums anyway, so it may take any
        numeric operand as one.
        """
        triples = zip(self._operands, held, signature.operands, strict=True)
        terms = [(x, sbp) for x, sbp, wanted in triples if wanted is PARTIAL_SUM and x is not None]
        if PARTIAL_SUM not in signature.operands:
            return True
        if any(isinstance(sbp, Split) for sbp in signature.operands):
            return all(x.dtype._kind > Kind.BOOL for x, _ in terms)
        return (
            any(sbp is PARTIAL_SUM for _, sbp in terms)
            and not any(isinstance(sbp, Split) for _, sbp in terms)
            and all(x.dtype._kind >= Kind.FLOAT and not x.is_number for x, _ in terms)
            and max(x.numel for x in self._results) <= sum(x.numel for x, _ in terms)
        )

    def _all(self) -> Iterable[Strategy]:
        return strategies(self._placement, self._by_axis, len(self._operands), len(self._results))

    def cheapest(self, targets: Sequence[Sharding] | None = None) -> Strategy:
        """`targets` are the shardings that the results must end up with, if those are known."""

        def changes(strategy: Strategy) -> list[bool]:
            fixed, chosen = (*self._held, *(targets or ())), (*strategy.operands, *strategy.results)
            return [a is not b for a, b in zip(fixed, chosen, strict=False)]

        def cost(strategy: Strategy) -> tuple[int, int, list[bool]]:
            moved = _bytes(self._operands, self._held, strategy.operands)
            if targets is not None:
                moved += _bytes(self._results, strategy.results, targets)
            elif moved:  # Partial results must be reduced later, which counts at half its cost.
                reduced = [x.summed for x in strategy.results]
                moved += _bytes(self._results, strategy.results, reduced) // 2
            return moved, sum(changes(strategy)), changes(strategy)

        options = list(self._all())
        return next((x for x in options if not any(changes(x))), None) or min(options, key=cost)

    def nearest(self, wanted: Sharding) -> Strategy:
        """For a factory: the wanted sbp on each axis that has a signature for it."""
        return max(
            self._all(),
            key=lambda strategy: [
                (sbp == goal) - (sbp not in (goal, BROADCAST))
                for sbp, goal in zip(strategy.results[0].sbp, wanted.sbp, strict=True)
            ],
        )


def _bytes(
    specs: Sequence[Spec | None], sources: Sequence[Sharding], targets: Sequence[Sharding]
) -> int:
    return sum(
        bytes_moved(x, source, target)
        for x, source, target in zip(specs, sources, targets, strict=True)
        if x is not None and source is not target
    )
