"""What a training graph does around `build`: collecting gradients, and updating with them."""

from __future__ import annotations

import contextlib
import functools
import numbers
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from rillflow._core import dialect
from rillflow._core.autograd.graph import accumulate
from rillflow._core.dialect import own_module
from rillflow._core.modes import modes, no_grad, switched
from rillflow._core.pytree import tree_leaves
from rillflow._core.symbolic import Tape
from rillflow._core.tensor import Tensor
from rillflow._distributed.planning.survey import Planner
from rillflow._distributed.shards import spec_of
from rillflow._graph.ir import Phase
from rillflow._transforms.tracing import GraphTracer
from rillflow.amp.grad_scaler import GradScaler
from rillflow.compiler import _zero
from rillflow.compiler._config import GraphConfig
from rillflow.compiler._guards import unchanged
from rillflow.compiler._recording import Recording
from rillflow.optim._per_parameter import PerParameter
from rillflow.optim.optimizer import Optimizer


def _is_traceable(optimizer: Optimizer) -> bool:
    """Only built-in optimizers without step hooks count their steps in a traceable way."""
    own = vars(optimizer)
    hooks = [own[name] for name in own if name.startswith("_optimizer_step")]
    is_hooked = "step" in own or any(hooks)
    is_ours = own_module(type(optimizer)).startswith("rillflow.")
    return is_ours and isinstance(optimizer, PerParameter) and not is_hooked


def _symbolic_setting(tape: Tape, optimizer: Optimizer, number: int, key: str) -> Any:
    value = optimizer.param_groups[number][key]
    if isinstance(value, tuple | list) and all(isinstance(item, float) for item in value):
        return tuple(
            tape.apply(lambda i=i: optimizer.param_groups[number][key][i])
            for i in range(len(value))
        )
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        return tape.apply(lambda: float(optimizer.param_groups[number][key]))
    if not isinstance(value, Tensor | list):
        tape.apply(lambda: optimizer.param_groups[number][key], fixed=True)
    return value


def _structure(optimizer: Optimizer) -> tuple[Any, ...]:
    """Changes when the optimizer gets other parameters or other clipping, or loads a state."""
    groups = [
        (len(group["params"]), group.get("clip_grad_max_norm"), group.get("clip_grad_norm_type"))
        for group in optimizer.param_groups
    ]
    scaled = ["lr_scale" in group for group in optimizer.param_groups]
    return id(optimizer.state), len(optimizer.state), *groups, *scaled


@contextlib.contextmanager
def _scaled_rates(optimizer: Optimizer) -> Iterator[None]:
    """In the block, each group's rate is multiplied by its `lr_scale`."""
    groups = optimizer.param_groups if dialect.current().graph_scales_rates else []
    before = [(group, group["lr"]) for group in groups if "lr_scale" in group]
    try:
        for group, rate in before:
            group["lr"] = rate * group["lr_scale"]
        yield
    finally:
        for group, rate in before:
            group["lr"] = rate


def _accumulate_as_usual(parameter: Tensor, grad: Tensor) -> None:
    """Into `parameter.grad`, where `build` and hooks can read and change it."""
    state = parameter._leaf_state()
    collector, state.collector = state.collector, None
    try:
        accumulate(parameter, [grad])
    finally:
        state.collector = collector


def _check_read(tracer: GraphTracer, grads: dict[Tensor, Tensor], parameter: Tensor) -> None:
    is_held_back = parameter in grads and parameter._leaf_state().grad is None
    if is_held_back and tracer.section.phase is Phase.BACKWARD:
        raise RuntimeError(
            "nn.Graph: with accumulation or ZeRO, build cannot use a global parameter's grad; to"
            " clip, give its group a clip_grad_max_norm"
        )


class Training:
    def __init__(
        self, optimizers: Sequence[Optimizer], scaler: GradScaler | None, config: GraphConfig
    ) -> None:
        self._optimizers, self._scaler, self._config = optimizers, scaler, config
        parameters = (x for optimizer in optimizers for x in optimizer._parameters())
        self.parameters = list(dict.fromkeys(parameters))
        self.updates_inside = scaler is None and all(map(_is_traceable, optimizers))
        """Whether the update is traced. If not, the graph returns gradients for an eager one."""
        to_shard = self.parameters if config._zero_stage else []
        self._shards = _zero.shards_of(to_shard, config._smallest_shard)
        states = [optimizer.state for optimizer in optimizers]
        stay_split = config._zero_stage == 3 or dialect.current().zero_splits_parameters
        _zero.shard_state(self._shards, states, parameters_too=stay_split)
        if stay_split:
            self._shards = {}

    @property
    def has_traced_state(self) -> bool:
        states = [optimizer.state for optimizer in self._optimizers]
        return any(isinstance(x, Tensor) and x.is_lazy for x in tree_leaves(states))

    @contextlib.contextmanager
    def collecting(
        self, recording: Recording, others: Iterable[Tensor], is_planned: bool
    ) -> Iterator[dict[Tensor, Tensor]]:
        """Collect a block's gradients into a dict, and then restore each parameter's `grad`."""
        tracer, count, scaler = recording.tracer, self._config._micro_batches, self._scaler
        factor: Any = tracer.tape.apply(lambda: scaler.get_scale() / count) if scaler else 1 / count
        tracer.on_backward = lambda seed: seed if scaler is None and count == 1 else seed * factor
        before = {x: x.grad for x in (*self.parameters, *others) if x.is_leaf}
        grads: dict[Tensor, Tensor] = {}
        try:
            for x in before:
                x.grad = None
            for x in self.parameters:
                if x.is_global and (count > 1 or x in self._shards or is_planned):
                    x._leaf_state().collector = functools.partial(self._collect, tracer, grads, x)
                    x._leaf_state().before_reading = functools.partial(
                        _check_read, tracer, grads, x
                    )
            yield grads
            kept = ((x, x._leaf_state().grad) for x in self.parameters)
            grads.update({x: grad for x, grad in kept if grad is not None})
        finally:
            for x, grad in before.items():
                x.grad, state = grad, x._leaf_state()
                state.collector = state.before_reading = None

    def _collect(
        self, tracer: GraphTracer, grads: dict[Tensor, Tensor], parameter: Tensor, grad: Tensor
    ) -> None:
        """Accumulate. Ranks reduce after the last micro-batch, or after each at ZeRO stage 2."""
        planner = modes.planner
        with switched(planner=planner and Planner(planner.is_trial)):
            self._add(tracer, grads, parameter, grad)
        if planner is not None:
            planner.note_gradient(parameter, grad)

    def _add(
        self, tracer: GraphTracer, grads: dict[Tensor, Tensor], parameter: Tensor, grad: Tensor
    ) -> None:
        config, shard = self._config, self._shards.get(parameter)
        if config._micro_batches == 1 and shard is None:
            return _accumulate_as_usual(parameter, grad)
        if shard and config._zero_stage >= 2:
            grad = grad.to_global(sbp=shard)
        total = grads[parameter] + grad if parameter in grads else grad
        is_last = tracer.section.micro_batch == config._micro_batches - 1
        grads[parameter] = total.to_global(sbp=shard) if shard and is_last else total

    def resharded(self, grads: dict[Tensor, Tensor]) -> list[Tensor | None]:
        """Each parameter's gradient, laid out as the update needs it."""

        def reshard(x: Tensor) -> Tensor:
            if x.is_local:
                return grads[x]
            sbp = self._shards.get(x) or spec_of(x).sharding.summed.sbp
            return grads[x].to_global(sbp=sbp, copy=True)

        return [reshard(x) if x in grads else None for x in self.parameters]

    @contextlib.contextmanager
    def symbolic_settings(self, recording: Recording) -> Iterator[None]:
        """Rates and the like are inputs, so that a schedule changes them without a new trace."""
        tape, originals = recording.tracer.tape, list[tuple[dict[str, Any], dict[str, Any]]]()
        for optimizer in self._optimizers:
            for number, group in enumerate(optimizer.param_groups):
                keys = [key for key in group if key in optimizer.defaults or key == "lr_scale"]
                symbolic = {key: _symbolic_setting(tape, optimizer, number, key) for key in keys}
                originals.append((group, {key: group[key] for key in keys}))
                group.update(symbolic)
        try:
            yield
        finally:
            for group, original in originals:
                group.update(original)
        for optimizer in self._optimizers:
            tape.apply(functools.partial(_structure, optimizer), fixed=True)

    def add_guards(self, recording: Recording) -> None:
        """Trace again if a hook comes or goes, or the optimizers' state gets other tensors."""
        hooks = [x._leaf_state().hooks for x in self.parameters]
        entries: list[Any] = []
        for optimizer in self._optimizers if self.updates_inside else ():
            hooks += optimizer._hooks("step_pre"), optimizer._hooks("step_post")
            for state in optimizer.state.values():
                entries += [(state, key, x) for key, x in state.items() if isinstance(x, Tensor)]
        recording.add_guard(unchanged(entries, hooks))

    def update(self, grads: Sequence[Tensor | None]) -> None:
        before = [parameter.grad for parameter in self.parameters]
        try:
            with no_grad(), _zero.sharded_parameters(self._shards):
                for parameter, grad in zip(self.parameters, grads, strict=True):
                    parameter.grad = grad
                for optimizer in self._optimizers:
                    with _scaled_rates(optimizer):
                        self._step(optimizer)
            if self._scaler is not None:
                self._scaler.update()
        finally:
            for parameter, grad in zip(self.parameters, before, strict=True):
                parameter.grad = grad

    def _step(self, optimizer: Optimizer) -> None:
        if self._scaler is not None:
            self._scaler.unscale_(optimizer)
        optimizer.clip_grad()
        if self._scaler is None:
            optimizer.step()
        else:
            self._scaler.step(optimizer)
