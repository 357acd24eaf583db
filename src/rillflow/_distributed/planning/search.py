"""Finding the cheapest assignment that fits a budget, or a good one where time is short."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Hashable, Sequence
from typing import TypeAlias

from rillflow._distributed.planning.assignment import Assignment, Solution

Labels: TypeAlias = Sequence[Sequence[tuple[Hashable, ...]]]
"""For each option of each variable, what it does on each axis of its mesh."""

_LEAST_PRICE, _GREATEST_PRICE, _BISECTIONS = 1e-2, 1e6, 6


class Search:
    """Taking each variable's first option must be a solution, however dear."""

    def __init__(self, problem: Assignment, labels: Labels, seconds: float) -> None:
        self._problem, self._labels = problem, labels
        self._axes = max((len(options[0]) for options in labels), default=1)
        self._seconds, self._deadline = seconds, time.perf_counter() + seconds

    def _time_left(self) -> float:
        return max(self._deadline - time.perf_counter(), 0)

    def cheapest(self, price: float, budget: float | None) -> Solution:
        """If nothing fits the budget, this is the smallest that was found."""
        found = self._at_price(price)
        if budget is None or self._problem.size_of(found.choices) <= budget:
            return found
        self._deadline = max(self._deadline, time.perf_counter() + self._seconds / 2)
        low, high = max(price, _LEAST_PRICE), _GREATEST_PRICE
        fitting = self._at_price(high)
        if self._problem.size_of(fitting.choices) > budget:
            return fitting
        for _ in range(_BISECTIONS):  # A price is much quicker to solve for than a constraint.
            if not self._time_left():
                break
            found = self._at_price(middle := math.sqrt(low * high))
            if self._problem.size_of(found.choices) <= budget:
                fitting, high = self._better(fitting, found, price), middle
            else:
                low = middle
        fitting = fitting._replace(is_optimal=False)
        exact = self._problem.solve(price, budget, self._time_left())
        is_within = exact is not None and self._problem.size_of(exact.choices) <= budget
        return self._better(fitting, exact if is_within else None, price)

    def _better(self, first: Solution, second: Solution | None, price: float) -> Solution:
        if second is None:
            return first
        costs = [self._problem.cost_of(x.choices, price) for x in (first, second)]
        best = second if costs[1] <= costs[0] else first
        return best._replace(is_optimal=second.is_optimal)

    def _at_price(self, price: float) -> Solution:
        found = Solution([0] * len(self._labels), False)
        if self._axes > 1:
            found = self._axis_by_axis(found, price)
        return self._better(found, self._problem.solve(price, None, self._time_left()), price)

    def _axis_by_axis(self, found: Solution, price: float) -> Solution:
        """Solve for one axis with the others held, in turn, until no axis gains."""
        settled, cost = 0, self._problem.cost_of(found.choices, price)
        for axis in itertools.cycle(range(self._axes)):
            if settled == self._axes or not self._time_left():
                break
            options = [
                _differing_on(axis, labels, choice)
                for labels, choice in zip(self._labels, found.choices, strict=True)
            ]
            settled += 1
            if part := self._problem.restricted(options).solve(price, None, self._time_left()):
                choices = [kept[i] for kept, i in zip(options, part.choices, strict=True)]
                if (lower := self._problem.cost_of(choices, price)) < cost:
                    found, cost, settled = Solution(choices, False), lower, 1
        return found


def _differing_on(axis: int, labels: Sequence[tuple[Hashable, ...]], choice: int) -> list[int]:
    """The options that are like the chosen one on all other axes."""
    others = [label[:axis] + label[axis + 1 :] for label in labels]
    return [i for i, label in enumerate(others) if label == others[choice]]
