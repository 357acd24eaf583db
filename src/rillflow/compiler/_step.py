"""A graph's step for one kind of input: traced, compiled, and run."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from rillflow._core import dialect
from rillflow._core.modes import switched
from rillflow._core.tensor import Tensor
from rillflow._distributed.planning.survey import Choices, Guide, Planner, Survey
from rillflow._graph.executable import Workspace, executable_for
from rillflow._graph.ir import Phase, Section
from rillflow._graph.optimization import simplify
from rillflow._ops.sparse.storage import from_coordinates, pattern_of
from rillflow.compiler import _pipeline
from rillflow.compiler._config import GraphConfig
from rillflow.compiler._guards import guarding_modules
from rillflow.compiler._micro_batches import MicroBatches
from rillflow.compiler._module_settings import module_settings, stages_of
from rillflow.compiler._python_state import Snapshot
from rillflow.compiler._recording import Recording
from rillflow.compiler._training import Training
from rillflow.nn.modules.module import Module


def _unpack_sparse(grad: Tensor | None) -> Any:
    """A sparse gradient leaves the graph as its parts."""
    if grad is None or not grad.is_sparse:
        return grad
    return pattern_of(grad).sizes, grad._indices(), grad._values()


def _pack_sparse(grad: Any) -> Tensor | None:
    return from_coordinates(*grad) if isinstance(grad, tuple) else grad


class Step:
    def __init__(
        self,
        build: Callable[..., Any],
        modules: Sequence[Module],
        config: GraphConfig,
        training: Training | None,
    ) -> None:
        self._build, self._modules, self._config, self._training = build, modules, config, training
        self.recording = Recording()
        self.recording.tracer.feed = self.recording.feed
        self.choices: Choices | None = None
        """The strategies that automatic parallelism chose."""

    def survey(
        self, arguments: Any, tensors: Sequence[Tensor], snapshot: Snapshot, survey: Survey
    ) -> None:
        """Trace one micro-batch for a survey. The step cannot be used afterwards."""
        recording, training = self.recording, self._training
        guarding = guarding_modules(recording, self._modules, snapshot=snapshot)
        collecting = training.collecting(recording, self._parameters(), True) if training else None
        with recording.tracer.active(), guarding, collecting or contextlib.nullcontext():
            given = recording.arguments(arguments, tensors) if tensors else arguments
            self._micro_batches(given, [survey])

    def trace(self, arguments: Any, tensors: Sequence[Tensor], snapshot: Snapshot) -> None:
        recording = self.recording
        guarding = guarding_modules(recording, self._modules, snapshot=snapshot)
        with recording.tracing(tensors), guarding:
            recording.returns(self._whole_step(recording.arguments(arguments, tensors)))
        if self._training is not None:
            self._training.add_guards(recording)

    @property
    def has_new_state(self) -> bool:
        """Whether tracing gave an optimizer state that it did not have."""
        return self._training is not None and self._training.has_traced_state

    def _whole_step(self, arguments: Any) -> Any:
        recording, training = self.recording, self._training
        count, is_planned = self._config._micro_batches, self.choices is not None
        planners = (Guide(self.choices) if self.choices is not None else None for _ in range(count))
        if training is None:
            return self._micro_batches(arguments, planners)
        with training.collecting(recording, self._parameters(), is_planned) as found:
            results = self._micro_batches(arguments, planners)
        if not found:
            raise RuntimeError(
                "nn.Graph: with an optimizer, build must call backward() on its parameters' loss"
            )
        grads = training.resharded(found)
        training.updates_inside &= not any(x is not None and x.is_sparse for x in grads)
        if not training.updates_inside:
            return results, list(map(_unpack_sparse, grads))
        with training.symbolic_settings(recording):
            training.update(grads)
        return results

    def _parameters(self) -> list[Tensor]:
        return [x for module in self._modules for x in module.parameters()]

    def _micro_batches(self, arguments: Any, planners: Iterable[Planner | None]) -> Any:
        tracer, config, results = self.recording.tracer, self._config, []
        batches = MicroBatches(arguments, config._micro_batches)
        modes = switched(grad=True, autocast=config._autocast)
        with modes, module_settings(tracer, self._modules):
            for index, planner in enumerate(planners):
                tracer.section = Section(index)
                args, kwargs = batches.micro_batch(index)
                with switched(planner=planner):
                    results.append(self._build(*args, **kwargs))
        tracer.enter(Phase.UPDATE)
        with switched(grad=False):
            return batches.joined(results)

    def compile(self, workspace: Workspace) -> None:
        recording, stages = self.recording, stages_of(self._modules)
        if len(stages) > 1 and self._config._micro_batches > 1:
            simplify(recording.program)
            if not _pipeline.schedule(recording.program, stages):
                advice = "ranks hold several stages, or tensors cross them against the flow"
                warnings.warn(f"nn.Graph: the stages will take turns, since {advice}", stacklevel=5)
        recording.optimize(is_inference=self._training is None)
        self._executable = executable_for(recording.program, workspace)

    def run(self, tensors: Sequence[Tensor], numbers: Sequence[Any]) -> Any:
        recording = self.recording
        if not dialect.current().graph_writes_inputs:
            tensors = recording.with_written_copied(tensors)
        if recording.has_aliases(tensors):
            raise RuntimeError(
                "nn.Graph: memory that the graph writes must not come in twice; clone the input"
            )
        with recording.holding_layouts(tensors):
            outputs = self._executable(recording.inputs(tensors, numbers), numbers)
        results = recording.unflatten(recording.finish(tensors, outputs))
        if self._training is None or self._training.updates_inside:
            return results
        self._training.update(list(map(_pack_sparse, results[1])))
        return results[0]
