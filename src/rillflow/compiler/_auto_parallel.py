"""Automatic parallelism in a graph: surveying a step, solving for its plan, and applying that."""

from __future__ import annotations

import collections
import contextlib
import copy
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
from rillflow._core.storage import Storage
from rillflow._distributed.placement import Placement, Sharding, imagined_placement
from rillflow._distributed.planning.assignment import Solution
from rillflow._distributed.planning.model import Model, Prices
from rillflow._distributed.planning.search import Search
from rillflow._distributed.planning.survey import Choices, Survey, Value
from rillflow._distributed.report import Redistributions, table
from rillflow._distributed.shards import dense_shard, spec_of, wrap_shard
from rillflow.amp.grad_scaler import GradScaler
from rillflow.compiler._config import MEMORY_PRICES, GraphConfig
from rillflow.compiler._python_state import Snapshot
from rillflow.compiler._step import Step
from rillflow.compiler._training import Training
from rillflow.nn.modules.module import Module
from rillflow.optim.optimizer import Optimizer

_trained: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
"""The parameters that a training graph has placed. Other graphs leave them where they are."""

_origins: weakref.WeakKeyDictionary[Storage, Sharding] = weakref.WeakKeyDictionary()
"""By a moved parameter's memory, the sharding that the program gave it. Surveys see that one."""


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
    return isinstance(x, Tensor) and x.shape == parameter.shape


def _solved(model: Model, config: GraphConfig, budget: float | None) -> Solution:
    search = Search(model.problem, model.labels, config._search_seconds)
    return search.cheapest(MEMORY_PRICES[config._memory_mode], budget)


def _placeholder(step: Step, x: Tensor, sharding: Sharding) -> Tensor:
    spec, tracer = x._spec.preserved().on(CPU), step.recording.tracer
    shard = tracer.tensor_for(tracer.input(dense_shard(spec, sharding)))
    return wrap_shard(shard, spec, sharding).requires_grad_(x.requires_grad)


class AutoParallel:
    """Plans one graph's steps."""

    def __init__(
        self,
        build: Callable[..., Any],
        modules: Mapping[str, Module],
        config: GraphConfig,
        optimizers: Sequence[Optimizer],
        scaler: GradScaler | None,
    ) -> None:
        self._build, self._modules = build, list(modules.values())
        self._config, self._optimizers, self._scaler = config, optimizers, scaler
        named: list[tuple[str, Tensor]] = [
            pair for name, x in modules.items() for pair in x.named_parameters(name)
        ]
        for i, optimizer in enumerate(optimizers):
            named += [(f"optimizer.{i}.{j}", x) for j, x in enumerate(optimizer._parameters())]
        self._names = {x: name for name, x in reversed(named)}
        self._parameters = list(dict.fromkeys(x for _, x in named))
        members = [x for root in self._modules for x in root.modules()]
        self._buffers = [x for root in self._modules for x in root.buffers()]
        self._attributes = [x for m in members for x in vars(m).values() if isinstance(x, Tensor)]

    def applies(self, tensors: Sequence[Tensor]) -> bool:
        return any(x.is_global for x in (*self._parameters, *tensors))

    def _step(self) -> Step:
        (config := copy.copy(self._config)).enable_zero(False)  # It would move tensors at once.
        training = Training(self._optimizers, self._scaler, config) if self._optimizers else None
        return Step(self._build, self._modules, config, training)

    def _survey(
        self, step: Step, arguments: Any, tensors: Sequence[Tensor], survey: Survey
    ) -> None:
        snapshot = Snapshot()
        snapshot.take(getattr(getattr(self._build, "__self__", None), "__dict__", {}), 1)
        try:
            step.survey(arguments, tensors, snapshot, survey)
        finally:
            snapshot.restore()

    def _model(
        self, survey: Survey, values: Mapping[Tensor, Value], mesh_of: Callable[..., Placement]
    ) -> Model:
        config = self._config
        copies = {value: _copies(x, self._optimizers) for x, value in values.items()}
        prices = Prices(config._work_price, config._wait_price)
        return Model(survey, prices, mesh_of, config._micro_batches, copies)

    def _plan(
        self, values: Mapping[Tensor, Value], model: Model, found: Solution, start: float
    ) -> ShardingPlan:
        placed = {x: model.sharding_of(value, found.choices) for x, value in values.items()}
        return ShardingPlan(
            {self._names[x]: sharding.sbp for x, sharding in placed.items()},
            model.transfers(found.choices),
            int(model.problem.size_of(found.choices)),
            time.perf_counter() - start,
            found.is_optimal,
            [(self._names[x], x._spec.shape, sharding.letters) for x, sharding in placed.items()],
        )

    def _checked(self, plan: ShardingPlan) -> ShardingPlan:
        if (budget := self._config._memory_budget) is not None and plan.memory > budget:
            raise RuntimeError(
                f"automatic parallelism: the smallest plan found keeps {plan.memory:,} bytes on a"
                f" rank, but the memory budget is {int(budget):,}"
            )
        return plan

    def _movable(self, tensors: Sequence[Tensor]) -> set[Tensor]:
        """Not a parameter that shares its memory, or one that another graph trains."""
        state = {*self._parameters, *self._buffers, *self._attributes}
        holders = collections.Counter(x._storage for x in (*state, *tensors))
        own = {x for optimizer in self._optimizers for x in optimizer._parameters()}
        alone = (x for x in self._parameters if holders[x._storage] == 1)
        return {x for x in alone if x in own or id(x) not in _trained}

    def place(
        self, arguments: Any, tensors: Sequence[Tensor], is_first: bool
    ) -> tuple[ShardingPlan, Choices]:
        """Plan for this job. A graph's first plan also moves the parameters and their state."""
        start, config, step = time.perf_counter(), self._config, self._step()
        survey, free = Survey(config._obeys_user_sbp), self._movable(tensors) if is_first else ()
        held = {x: spec_of(x).sharding for x in self._parameters if x.is_global}
        moved = {x: _origins[x._storage] for x in held if x._storage in _origins}
        with _replaced(list(moved), lambda x: _placeholder(step, x, moved[x])):
            values = {x: survey.value_of(x) for x in held}
            for x, value in values.items():
                value.is_free, value.moved_to = x in free, held[x] if x in moved else None
            self._survey(step, arguments, tensors, survey)
        self._check_ranks_agree(survey, [self._names[x] for x in held])
        answer = None
        if world.rank() == 0:  # Under a time limit, ranks could find different plans.
            budget = config._memory_budget
            if budget is None and config._memory_mode == "AdaptiveMemory":
                budget = _system.physical_memory() / world.local_size()
            model = self._model(survey, values, lambda placement: placement)
            found = _solved(model, config, budget)
            answer = self._plan(values, model, found, start), model.choices(found.choices)
        plan, choices = world_communicator().broadcast_object("automatic parallelism", answer)
        for parameter, sbp in zip(held, self._checked(plan).parameters.values(), strict=True):
            self._move(parameter, held[parameter].placement._sharding(sbp))
        return plan, survey.choices(choices)

    def _check_ranks_agree(self, survey: Survey, names: Sequence[str]) -> None:
        own = len(survey.operations), survey.checksum(), names
        every = world_communicator().all_gather_object("automatic parallelism", own)
        for rank in (rank for rank, theirs in enumerate(every) if theirs != every[0]):
            raise RuntimeError(
                "automatic parallelism: all ranks must have the same global parameters and make the"
                f" same calls on global tensors, but the {every[rank][0]} calls of rank {rank}"
                f" differ from the {every[0][0]} of rank 0"
            )

    @no_grad()
    def _move(self, parameter: Tensor, sharding: Sharding) -> None:
        states = [optimizer.state.get(parameter, {}) for optimizer in self._optimizers]
        if (held := spec_of(parameter).sharding) is not sharding:
            origin = _origins.get(parameter._storage, held)
            for x in (*tree_leaves(states), parameter.grad, parameter):
                if _is_like(x, parameter) and x.device is parameter.device:
                    x.data = x.to_global(sbp=sharding.sbp)
            if origin is not sharding:
                _origins[parameter._storage] = origin
        if self._optimizers:
            _trained[id(parameter)] = parameter

    def imagine(self, arguments: Any, tensors: Sequence[Tensor], shape: Shape) -> ShardingPlan:
        """Plan for a mesh of any shape, by a trace on this rank alone."""
        start, mesh = time.perf_counter(), imagined_placement(shape, range(math.prod(shape)))
        alone = imagined_placement((1,) * len(shape), [world.rank()])
        step, survey = self._step(), Survey(self._config._obeys_user_sbp, alone)

        def mesh_of(placement: Placement) -> Placement:
            if placement is not alone:
                raise RuntimeError(f"plan: with a mesh, build must not name {placement}")
            return mesh

        def placeholder(x: Tensor) -> Tensor:
            return _placeholder(step, x, alone._replicated)

        given = {x: placeholder(x) for x in tensors}
        arguments = tree_map(lambda x: given[x] if isinstance(x, Tensor) else x, arguments)
        state = [*self._parameters, *self._buffers]
        state += [x.grad for x in self._parameters if x.grad is not None]
        state += [x for x in self._attributes if x.is_meta or x.is_global]
        with _replaced(state, placeholder), switched(devices=(*modes.devices, alone)):
            values = {x: survey.value_of(x) for x in self._parameters}
            for value in (*values.values(), *map(survey.value_of, given.values())):
                value.is_free = True
            self._survey(step, arguments, (), survey)
        model = self._model(survey, values, mesh_of)
        found = _solved(model, self._config, self._config._memory_budget)
        return self._checked(self._plan(values, model, found, start))


@contextlib.contextmanager
def _replaced(tensors: Sequence[Tensor], make: Callable[[Tensor], Tensor]) -> Iterator[None]:
    originals: dict[Tensor, tuple[Tensor, int]] = {x: (x._alias(), x._version) for x in tensors}
    try:
        for x in originals:
            x._take_payload(make(x))
        yield
    finally:
        for x, (original, version) in originals.items():
            x._take_payload(original)
            x._versions[0] = version
