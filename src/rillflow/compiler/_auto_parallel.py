"""Automatic parallelism in a graph: surveying a step, solving for its plan, and applying that."""

from __future__ import annotations

import collections
import contextlib
import math
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rillflow import _system
from rillflow._comm import world
from rillflow._comm.process_group import world_communicator
from rillflow._core.annotations import Shape, Tensor
from rillflow._core.device import CPU
from rillflow._core.modes import modes, no_grad, switched
from rillflow._core.pytree import tree_leaves, tree_map
from rillflow._core.sbp import Sbp
from rillflow._distributed.placement import Placement, Sharding, imagined_placement
from rillflow._distributed.planning.assignment import Solution
from rillflow._distributed.planning.model import Model, Prices
from rillflow._distributed.planning.search import Search
from rillflow._distributed.planning.survey import Choices, Survey
from rillflow._distributed.report import Redistributions, table
from rillflow._distributed.shards import spec_of, wrap_shard
from rillflow.compiler._config import MEMORY_PRICES, GraphConfig
from rillflow.compiler._python_state import Snapshot
from rillflow.compiler._step import Step
from rillflow.compiler._training import Training
from rillflow.nn.modules.module import Module
from rillflow.optim.optimizer import Optimizer

_trained: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
"""The parameters that a training graph has placed. Other graphs leave them where they are."""


@dataclass
class ShardingPlan:
    """How a graph's step is spread over ranks. It prints as two tables."""

    parameters: dict[str, tuple[Sbp, ...]]
    """The sbp of each, by its name."""
    transfers: Redistributions
    """What moves between ranks in the forward and backward passes."""
    memory: int
    """The bytes on one rank of parameters, their gradients and state, and what backward needs."""
    seconds: float
    """How long planning took."""
    is_optimal: bool
    """Whether the search proved that no plan is cheaper."""
    _rows: list[tuple[str, Shape, str]] = field(repr=False)
    _choices: Choices = field(repr=False)

    @property
    def bytes(self) -> int:
        """What all ranks send in one step, together."""
        return self.transfers.bytes

    def __str__(self) -> str:
        counts = collections.Counter(x[:5] for x in self.transfers)
        transfers = [(*x[:4], count, x[4] * count) for x, count in counts.items()]
        quality = "the cheapest plan" if self.is_optimal else "the best plan found"
        return "\n\n".join(
            [
                table([("parameter", "shape", "sbp"), *self._rows]),
                table([("operator", "from", "to", "shape", "times", "bytes"), *transfers]),
                f"{quality} moves {self.bytes:,} bytes a step, and keeps {self.memory:,} on a rank",
            ]
        )


def _copies(parameter: Tensor, optimizers: Sequence[Optimizer]) -> int:
    """The parameter, its gradient, and the state that its optimizer has or is likely to make."""
    for optimizer in optimizers if parameter.requires_grad else ():
        for group in optimizer.param_groups:
            if any(x is parameter for x in group["params"]):
                if state := optimizer.state.get(parameter):
                    return 2 + sum(_is_like(x, parameter) for x in state.values())
                is_sgd = "nesterov" in group
                return 2 + (bool(group["momentum"]) if is_sgd else 2 + bool(group.get("amsgrad")))
    return 1


def _is_like(x: Any, parameter: Tensor) -> bool:
    return isinstance(x, Tensor) and x.shape == parameter.shape and x.device is parameter.device


def _solved(model: Model, config: GraphConfig, budget: float | None) -> Solution:
    search = Search(model.problem, model.labels, config._search_seconds)
    return search.cheapest(MEMORY_PRICES[config._memory_mode], budget)


class AutoParallel:
    """Plans one graph's steps."""

    def __init__(
        self,
        build: Callable[..., Any],
        modules: Mapping[str, Module],
        config: GraphConfig,
        optimizers: Sequence[Optimizer],
    ) -> None:
        self._build, self._modules = build, list(modules.values())
        self._config, self._optimizers = config, optimizers
        named = (pair for name, x in modules.items() for pair in x.named_parameters(name))
        self._names = {x: name for name, x in reversed(list(named))}
        self._parameters = list(reversed(self._names))

    def applies(self, tensors: Sequence[Tensor]) -> bool:
        return any(x.is_global for x in (*self._parameters, *tensors))

    def _step(self) -> Step:
        training = Training(self._optimizers, None, self._config) if self._optimizers else None
        return Step(self._build, self._modules, self._config, training)

    def _survey(self, step: Step, arguments: Any, tensors: Sequence[Tensor], free: Any) -> Survey:
        survey, snapshot = Survey(self._config._obeys_user_sbp), Snapshot()
        for x in filter(lambda x: x.is_global, free):
            survey.value_of(x).is_free = True
        try:
            step.survey(arguments, tensors, snapshot, survey)
        finally:
            snapshot.restore()
        return survey

    def _model(self, survey: Survey, mesh_of: Callable[[Placement], Placement]) -> Model:
        config, own = self._config, (x for x in self._parameters if x.is_global)
        copies = {survey.value_of(x): _copies(x, self._optimizers) for x in own}
        prices = Prices(config._work_price, config._wait_price)
        return Model(survey, prices, mesh_of, config._micro_batches, copies)

    def _plan(
        self, survey: Survey, model: Model, found: Solution, start: float
    ) -> tuple[ShardingPlan, dict[Tensor, Sharding]]:
        memory, budget = int(model.problem.size_of(found.choices)), self._config._memory_budget
        if budget is not None and memory > budget:
            raise RuntimeError(
                f"automatic parallelism: the smallest plan found keeps {memory:,} bytes on a rank,"
                f" but the memory budget is {int(budget):,}"
            )
        own = (x for x in self._parameters if x.is_global)
        placed = {x: model.sharding_of(survey.value_of(x), found.choices) for x in own}
        plan = ShardingPlan(
            {self._names[x]: sharding.sbp for x, sharding in placed.items()},
            model.transfers(found.choices),
            memory,
            time.perf_counter() - start,
            found.is_optimal,
            [(self._names[x], x._spec.shape, sharding.letters) for x, sharding in placed.items()],
            model.choices(found.choices),
        )
        return plan, placed

    def place(self, arguments: Any, tensors: Sequence[Tensor], is_first: bool) -> ShardingPlan:
        """Plan for this job. A graph's first plan also moves the parameters and their state."""
        start, config = time.perf_counter(), self._config
        free = [
            x for x in self._parameters if is_first and (self._optimizers or id(x) not in _trained)
        ]
        survey = self._survey(self._step(), arguments, tensors, free)
        model, found = self._model(survey, lambda placement: placement), None
        if world.rank() == 0:  # Under a time limit, ranks could find different plans.
            budget = config._memory_budget
            if budget is None and config._memory_mode == "AdaptiveMemory":
                budget = _system.physical_memory() / world.local_size()
            found = _solved(model, config, budget)
        found = world_communicator().broadcast_object("automatic parallelism", found)
        plan, placed = self._plan(survey, model, found, start)
        for parameter, sharding in placed.items():
            self._move(parameter, sharding)
        return plan

    @no_grad()
    def _move(self, parameter: Tensor, sharding: Sharding) -> None:
        states = [optimizer.state.get(parameter, {}) for optimizer in self._optimizers]
        if spec_of(parameter).sharding is not sharding:
            for x in (*tree_leaves(states), parameter.grad, parameter):
                if _is_like(x, parameter):
                    x.data = x.to_global(sbp=sharding.sbp)
        if self._optimizers:
            _trained[id(parameter)] = parameter

    def imagine(self, arguments: Any, tensors: Sequence[Tensor], shape: Shape) -> ShardingPlan:
        """Plan for a mesh of any shape, by a trace on this rank alone."""
        start, mesh = time.perf_counter(), imagined_placement(shape, range(math.prod(shape)))
        alone = imagined_placement((1,) * len(shape), [world.rank()])

        def mesh_of(placement: Placement) -> Placement:
            if placement is not alone:
                raise RuntimeError(f"plan: with a mesh, build must not name {placement}")
            return mesh

        step = self._step()
        state = [x for module in self._modules for x in (*module.parameters(), *module.buffers())]

        def placeholder(x: Tensor) -> Tensor:
            spec = x._spec.preserved().on(CPU)
            shard = step.recording.tracer.tensor_for(step.recording.tracer.input(spec))
            return wrap_shard(shard, spec, alone._replicated).requires_grad_(x.requires_grad)

        given = {x: placeholder(x) for x in tensors}
        arguments = tree_map(lambda x: given[x] if isinstance(x, Tensor) else x, arguments)
        with _replaced(state, placeholder), switched(devices=(*modes.devices, alone)):
            survey = self._survey(step, arguments, (), [*self._parameters, *given.values()])
            model = self._model(survey, mesh_of)
            found = _solved(model, self._config, self._config._memory_budget)
            return self._plan(survey, model, found, start)[0]


@contextlib.contextmanager
def _replaced(tensors: Sequence[Tensor], make: Callable[[Tensor], Tensor]) -> Iterator[None]:
    originals = {x: x.data for x in tensors}
    try:
        for x in originals:
            x._take_payload(make(x))
        yield
    finally:
        for x, original in originals.items():
            x._take_payload(original)
