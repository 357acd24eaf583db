"""The cheapest choice for each of many variables, where costs depend on one or two of them.

Variables with up to two neighbours are eliminated exactly, which removes chains. The rest is an
integer program. It has a 0-1 variable for each option, and a continuous one for each pair of
options along an edge, which must add up to those.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rillflow import _lazy

_MOST_PAIRS = 400_000
"""On a larger program the solver finds no good solution in a minute, and overruns its limit."""


class Solution(NamedTuple):
    choices: list[int]
    is_optimal: bool


class Assignment:
    """An infinite cost forbids a choice. Each option also takes some of one resource."""

    def __init__(self) -> None:
        self.costs: list[np.ndarray] = []
        self.sizes: list[np.ndarray] = []
        self.edges: list[dict[int, np.ndarray]] = []

    def variable(self, count: int) -> int:
        self.costs.append(np.zeros(count))
        self.sizes.append(np.zeros(count))
        self.edges.append({})
        return len(self.costs) - 1

    def connect(self, a: int, b: int, costs: np.ndarray) -> None:
        """Add costs with a row for each option of `a`, and a column for each of `b`."""
        if a == b:
            self.costs[a] = self.costs[a] + costs.diagonal()
        elif costs.shape[0] == 1:
            self.costs[b] = self.costs[b] + costs[0]
        elif costs.shape[1] == 1:
            self.costs[a] = self.costs[a] + costs[:, 0]
        else:
            self.edges[a][b] = total = self.edges[a].get(b, 0) + costs
            self.edges[b][a] = total.T

    def size_of(self, choices: list[int]) -> float:
        return sum(sizes[choice] for sizes, choice in zip(self.sizes, choices, strict=True))

    def cost_of(self, choices: list[int], price: float) -> float:
        own = sum(costs[choice] for costs, choice in zip(self.costs, choices, strict=True))
        shared = sum(x[choices[a], choices[b]] for a, b, x in self._each_edge(range(len(choices))))
        return own + shared + price * self.size_of(choices)

    def _each_edge(self, variables: Iterable[int]) -> list[tuple[int, int, np.ndarray]]:
        return [(a, b, costs) for a in variables for b, costs in self.edges[a].items() if a < b]

    def restricted(self, options: Sequence[Sequence[int]]) -> Assignment:
        """The same problem, with only these options of each variable."""
        part = Assignment()
        for costs, sizes, kept in zip(self.costs, self.sizes, map(list, options), strict=True):
            part.costs.append(costs[kept])
            part.sizes.append(sizes[kept])
            part.edges.append({})
        for a, b, costs in self._each_edge(range(len(options))):
            part.connect(a, b, costs[np.ix_(options[a], options[b])])
        return part

    def solve(self, price: float, budget: float | None, seconds: float) -> Solution | None:
        """With a price on each unit of the resource. None if no solution was found in time."""
        rest = Assignment()
        rest.costs = [
            cost + price * size for cost, size in zip(self.costs, self.sizes, strict=True)
        ]
        rest.sizes, rest.edges = self.sizes, [dict(edges) for edges in self.edges]
        kept = {i for i, sizes in enumerate(self.sizes) if budget is not None and np.ptp(sizes)}
        eliminated = rest._eliminate(kept)
        if budget is not None:
            budget -= sum(self.sizes[i][0] for i in eliminated)
        left = [i for i in range(len(self.costs)) if i not in eliminated]
        if (found := rest._program(left, budget, seconds)) is None:
            return None
        choices = dict(zip(left, found.choices, strict=True))
        for i, (neighbours, best) in reversed(eliminated.items()):
            choices[i] = int(best[tuple(choices[j] for j in neighbours)])
        return Solution([choices[i] for i in range(len(self.costs))], found.is_optimal)

    def _eliminate(self, kept: set[int]) -> dict[int, tuple[list[int], np.ndarray]]:
        """For each variable that goes: its neighbours, and its best option for each of theirs."""
        eliminated: dict[int, tuple[list[int], np.ndarray]] = {}
        pending = list(range(len(self.costs)))
        while pending:
            i = pending.pop()
            if i in eliminated or i in kept or len(self.edges[i]) > 2:
                continue
            neighbours, total = list(self.edges[i]), self.costs[i]
            for position, j in enumerate(neighbours):
                shape = -1, *[1] * (len(neighbours) - 1 - position), len(self.costs[i])
                total = total + self.edges[j].pop(i).reshape(shape)
            eliminated[i] = neighbours, total.argmin(-1)
            if len(neighbours) == 2:
                self.connect(neighbours[0], neighbours[1], total.min(-1))
            elif neighbours:
                self.costs[neighbours[0]] = self.costs[neighbours[0]] + total.min(-1)
            pending += neighbours
        return eliminated

    def _program(self, left: list[int], budget: float | None, seconds: float) -> Solution | None:
        if not left:
            return Solution([], True) if budget is None or budget >= 0 else None
        edges = self._each_edge(left)
        if sum(costs.size for _, _, costs in edges) > _MOST_PAIRS:
            return None
        optimize, sparse = _lazy.module("scipy.optimize"), _lazy.module("scipy.sparse")
        counts = [len(self.costs[i]) for i in left]
        starts = dict(zip(left, np.cumsum([0, *counts]), strict=False))
        options = width = sum(counts)
        costs, height = [self.costs[i] for i in left], len(left)
        terms = [(np.repeat(np.arange(height), counts), np.arange(options), 1)]  # One option each.
        for a, b, table in edges:
            pairs = np.nonzero(np.isfinite(table))
            for i, side in zip((a, b), pairs, strict=True):
                own = np.arange(len(self.costs[i]))
                terms += (
                    (height + side, width + np.arange(len(side)), 1),
                    (height + own, starts[i] + own, -1),
                )
                height += len(own)
            costs.append(table[pairs])
            width += len(pairs[0])
        rows, columns, signs = (
            np.concatenate(part)
            for part in zip(*(np.broadcast_arrays(*x) for x in terms), strict=True)
        )
        sums = np.arange(height) < len(left)
        matrix = sparse.csr_array((signs, (rows, columns)), (height, width))
        constraints: list[tuple[Any, Any, Any]] = [(matrix, sums, sums)]
        if budget is not None:
            sizes = np.concatenate([*(self.sizes[i] for i in left), np.zeros(width - options)])
            constraints.append((sizes / max(budget, 1), -np.inf, budget / max(budget, 1)))
        is_allowed = np.isfinite(objective := np.concatenate(costs))
        objective = np.where(is_allowed, objective, 0)
        result = optimize.milp(
            objective / max(objective.max() / 1e6, 1),  # The solver's tolerances are absolute.
            integrality=np.arange(width) < options,
            bounds=optimize.Bounds(0, is_allowed.astype(float)),
            constraints=[optimize.LinearConstraint(*x) for x in constraints],
            options={"time_limit": seconds, "mip_rel_gap": 1e-6},
        )
        if result.x is None:
            return None
        parts = np.split(result.x[:options], np.cumsum(counts)[:-1])
        return Solution([int(part.argmax()) for part in parts], result.status == 0)
