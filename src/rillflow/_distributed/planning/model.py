"""What a survey's choices cost, in bytes that move between ranks.

A plan's cost is the sum of three terms:

- for each transfer, its bytes over all ranks, and a wait;
- a price for each unit of the busiest rank's work;
- a price for each byte that a rank keeps, for parameters and for backward.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from rillflow._core.device import CPU
from rillflow._core.dtype import Kind
from rillflow._core.sbp import Sbp, Signature, Split
from rillflow._core.spec import Spec
from rillflow._distributed.placement import (
    BROADCAST,
    PARTIAL_SUM,
    Placement,
    Sharding,
    sharding_of,
)
from rillflow._distributed.planning.assignment import Assignment
from rillflow._distributed.planning.survey import Choice, Operation, Survey, Value
from rillflow._distributed.propagation import Strategy, strategies
from rillflow._distributed.report import Redistribution, Redistributions
from rillflow._distributed.reshard_plan import bytes_moved

_NUDGE = 0.01
"""Among equal plans, the one with the fewest conversions wins."""


class Prices(NamedTuple):
    work: float
    wait: float


class _End(NamedTuple):
    """A variable, and the sharding that a tensor has under each of its options."""

    variable: int
    shardings: tuple[Sharding, ...]


class _Transfer(NamedTuple):
    spec: Spec
    source: _End
    target: _End
    times: int
    operator: str
    line: str


def _largest_shard(spec: Spec, sharding: Sharding) -> int:
    box = sharding.box(spec.shape, sharding.placement._members[0])
    return math.prod(map(len, box or ()))


def _work(operation: Operation) -> float:
    """Arithmetic operations for a product, and else the elements that are touched."""
    specs, out, name = operation.specs, operation.results[0].spec, operation.name
    first, second = (*specs, None, None)[:2]
    if operation.is_view or operation.requested is not None:
        return 0
    if first and name in ("matmul", "linear"):
        return 2 * out.numel * first.shape[-1]
    if first and name == "linear_weight_grad":
        return 2 * out.numel * math.prod(first.shape[:-1])
    if first and second and name.startswith("conv"):
        features = out if name == "conv" else first
        weight = out if name == "conv_weight_grad" else second
        return 2 * features.numel * math.prod(weight.shape[1:])
    if first and name.startswith("attention"):
        keys, products = (specs[1], 2) if name == "attention" else (specs[2], 5)
        return 2 * products * first.numel * (keys.shape[-2] if keys else 1)
    return sum(x.numel for x in (*specs, out) if x)


def _may_be_terms(specs: Sequence[Spec | None], signature: Signature) -> bool:
    terms = [
        x for x, sbp in zip(specs, signature.operands, strict=True) if x and sbp is PARTIAL_SUM
    ]
    return all(x.dtype._kind >= Kind.FLOAT and not x.is_number for x in terms)


def _shardings(placement: Placement, spec: Spec, *others: Sbp) -> tuple[Sharding, ...]:
    """Each with broadcasts, splits and the `others`."""
    each = BROADCAST, *others, *(Split(d) for d, size in enumerate(spec.shape) if size > 1)
    every = itertools.product(each, repeat=len(placement._shape))
    return tuple(sharding_of(placement, sbp) for sbp in every)


@functools.lru_cache(maxsize=2**16)
def _bytes(spec: Spec, source: Sharding, target: Sharding) -> int:
    return 0 if source is target else bytes_moved(spec, source, target)


def _grows_to_terms(source: Sharding, target: Sharding) -> bool:
    """Whether a split would become a partial sum, which moves nothing but wastes memory."""
    held = source.sbp if source.placement is target.placement else (None,) * len(target.sbp)
    return any(held[axis] not in (BROADCAST, PARTIAL_SUM) for axis in target.axes(PARTIAL_SUM))


@functools.lru_cache(maxsize=4096)
def _costs(
    spec: Spec, sources: tuple[Sharding, ...], targets: tuple[Sharding, ...], wait: float
) -> np.ndarray:
    def cost(source: Sharding, target: Sharding) -> float:
        if len(targets) > 1 and _grows_to_terms(source, target):
            return math.inf
        moved = _bytes(spec, source, target)
        return moved + wait if moved else _NUDGE * (source is not target)

    return np.array([[cost(source, target) for target in targets] for source in sources])


class Model:
    """A variable for each operation, each free tensor, and each tensor with several uses.

    `mesh_of` gives the placement to plan for, in the place of one that was traced. The survey
    stands for each of `repeats` micro-batches. `copies` counts a value's gradient and its state.
    """

    def __init__(
        self,
        survey: Survey,
        prices: Prices,
        mesh_of: Callable[[Placement], Placement],
        repeats: int,
        copies: dict[Value, int],
    ) -> None:
        self.problem, self._survey, self._prices = Assignment(), survey, prices
        self.labels: list[list[tuple[Hashable, ...]]] = []
        self._mesh_of, self._repeats = mesh_of, repeats
        self._strategies: dict[Operation, tuple[int, list[Strategy]]] = {}
        self._held: dict[Value, _End] = {}
        self._shared: dict[Value, _End] = {}
        self._transfers: list[_Transfer] = []
        for value in survey.values:
            if value.maker is None and value.owner is None:
                self._held[value] = self._end(self._places(value))
        self._held |= {x: self._held[x.owner] for x in survey.values if x.owner}
        for operation in survey.operations:
            self._add_operation(operation)
        for value in survey.values:
            self._add_uses(value, is_parameter=value in copies)
        for value, count in copies.items():
            self._add_memory(value.spec, self._held[value], count)
        self._add_saved(copies)

    def _places(self, value: Value) -> tuple[Sharding, ...]:
        """The shardings that a value may come with. An unused one moves only to save memory."""
        held = self._own(value.moved_to or value.spec.sharding)
        if not value.is_free:
            return (held,)
        others = _shardings(held.placement, value.spec)
        return others if value.uses else tuple(dict.fromkeys((held, *others)))

    def _own(self, sharding: Sharding) -> Sharding:
        return sharding_of(self._mesh_of(sharding.placement), sharding.sbp)

    def _end(self, shardings: tuple[Sharding, ...]) -> _End:
        return _End(self._variable([x.sbp for x in shardings]), shardings)

    def _variable(self, labels: list[tuple[Hashable, ...]]) -> int:
        self.labels.append(labels)
        return self.problem.variable(len(labels))

    def _options(self, operation: Operation) -> list[Strategy]:
        mesh, specs = self._mesh_of(operation.placement), operation.specs
        if operation.requested is None:
            allowed = [x for x in operation.signatures if _may_be_terms(specs, x)]
            axes = [allowed] * len(mesh._shape)
            return list(strategies(mesh, axes, len(specs), len(operation.results)))
        if operation.binds:
            return [Strategy(*[[self._own(operation.requested)]] * 2)]
        spec = operation.results[0].spec
        terms = [PARTIAL_SUM] * (spec.dtype._kind >= Kind.FLOAT)
        return [Strategy([x], [x]) for x in _shardings(mesh, spec, *terms)]

    def _operand(self, operation: Operation, position: int) -> _End:
        variable, options = self._strategies[operation]
        return _End(variable, tuple(x.operands[position] for x in options))

    def _add_operation(self, operation: Operation) -> None:
        options = self._options(operation)
        for position, value in enumerate(operation.results):
            if value.is_pinned and not operation.writes:
                held = self._own(value.spec.sharding)
                options = [x for x in options if x.results[position] is held]
        by_axis = (zip(*(x.sbp for x in (*a, *b)), strict=True) for a, b in options)
        variable = self._variable(list(map(tuple, by_axis)))
        self._strategies[operation] = variable, options
        specs = *operation.specs, *(value.spec for value in operation.results)
        if work := self._prices.work * self._repeats * _work(operation):
            for i, option in enumerate(options):
                pairs = zip(specs, (*option.operands, *option.results), strict=True)
                shares = (_largest_shard(x, at) / x.numel for x, at in pairs if x and x.numel)
                self.problem.costs[variable][i] += work * min(shares, default=1)
        for position, value in enumerate(operation.results):
            made = _End(variable, tuple(x.results[position] for x in options))
            if operation.writes:
                self._add_write(operation, value, made)
            else:
                self._held[value] = made

    def _add_write(self, operation: Operation, target: Value, made: _End) -> None:
        """A write through a view of a resharded copy goes back to the original too."""
        self._transfer(target, made, self._held[target], operation)
        while (view := target.maker) and (view.is_view or view.is_alias):
            parent = view.operands[0]
            assert parent is not None
            self._transfer(parent, self._operand(view, 0), self._held[parent], operation)
            target = parent

    def _add_uses(self, value: Value, is_parameter: bool) -> None:
        source, spec = self._held[value], value.spec
        for gradient in value.gradients:
            self._transfer(gradient, self._held[gradient], source, gradient.maker, times=1)
        is_written = any(use.writes and value in use.results for use, _ in value.uses)
        stays = is_parameter or is_written or value.is_pinned or spec.is_expanded
        if len(value.uses) > 1 and not stays:
            mesh = source.shardings[0].placement
            shared = self._end(tuple(dict.fromkeys((*source.shardings, *_shardings(mesh, spec)))))
            self._transfer(value, source, shared, value.uses[0][0])
            source = self._shared[value] = shared
        for operation, position in value.uses:
            self._transfer(value, source, self._operand(operation, position), operation)

    def _transfer(
        self, value: Value, source: _End, target: _End, cause: Operation | None, times: int = 0
    ) -> None:
        spec, times = value.spec.on(CPU), times or self._repeats
        costs = _costs(spec, source.shardings, target.shardings, self._prices.wait)
        self.problem.connect(source.variable, target.variable, costs * times)
        origin = (cause.operator, cause.line) if cause else ("backward", "")
        self._transfers.append(_Transfer(spec, source, target, times, *origin))

    def _add_memory(self, spec: Spec, end: _End, copies: int) -> None:
        sizes = np.array([_largest_shard(spec, x) for x in end.shardings], float)
        self.problem.sizes[end.variable] += sizes * spec.dtype.itemsize * copies

    def _add_saved(self, parameters: dict[Value, int]) -> None:
        """The forward pass's values that backward uses. A view counts as its base."""
        saved: dict[Value, None] = {}
        for value in self._survey.values:
            is_forward = value.maker is None or not value.maker.is_backward
            if is_forward and any(use.is_backward for use, _ in value.uses):
                while value not in self._shared and (view := value.maker) and view.is_view:
                    value = view.operands[0] or value
                saved[value] = None
        for value in saved:
            if value not in parameters:
                self._add_memory(value.spec, self._shared.get(value, self._held[value]), 1)

    # Reading a solution.

    def sharding_of(self, value: Value, choices: Sequence[int]) -> Sharding:
        return _chosen(self._held[value], choices)

    def choices(self, choices: Sequence[int]) -> list[Choice]:
        """One for each of the survey's operations."""
        found = []
        for operation, (variable, options) in self._strategies.items():
            ends = (self._shared.get(x) if x else None for x in operation.operands)
            shared = [_chosen(end, choices) if end else None for end in ends]
            strategy = options[choices[variable]]
            found.append(Choice(strategy, shared, operation.binds, operation.is_alias))
        return found

    def transfers(self, choices: Sequence[int]) -> Redistributions:
        entries = Redistributions()
        for x in self._transfers:
            source, target = _chosen(x.source, choices), _chosen(x.target, choices)
            if moved := _bytes(x.spec, source, target):
                ends = source.letters, target.letters
                entries += [
                    Redistribution(x.operator, *ends, x.spec.shape, moved, x.line)
                ] * x.times
        return entries


def _chosen(end: _End, choices: Sequence[int]) -> Sharding:
    return end.shardings[choices[end.variable]]
