"""Tracing a model into a program whose only inputs are its arguments."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from rillflow._core.callers import user_line
from rillflow._core.device import CPU
from rillflow._core.dispatch.errors import reporting
from rillflow._core.modes import switched
from rillflow._core.pytree import tree_leaves, tree_map
from rillflow._core.tensor import Tensor
from rillflow._graph.ir import Origin, Program
from rillflow._graph.optimization import simplify
from rillflow._graph.passes.constants import fold_constants
from rillflow._graph.passes.dead_code import drop_dead_code
from rillflow._ops.sparse.storage import is_sparse
from rillflow._transforms.tracing import current_tracer, graph_break
from rillflow.compiler._guards import guarding_modules
from rillflow.compiler._recording import Recording
from rillflow.compiler._signature import signature
from rillflow.export._capture.capture import function_and_modules
from rillflow.export._tosa.expansions import expand
from rillflow.export._tosa.refusals import FOR_OPERANDS, refusal


def tensors_of(tree: Any) -> list[Tensor]:
    return [x for x in tree_leaves(tree) if isinstance(x, Tensor)]


def outline_of(tree: Any) -> Any:
    """The same pytree, with the class `Tensor` in the place of each tensor."""
    return tree_map(lambda x: Tensor if isinstance(x, Tensor) else x, tree)


def _check_local(what: str, tensors: Sequence[Tensor]) -> None:
    for x in tensors:
        if x.is_global or x.device is not CPU or is_sparse(x):
            raise ValueError(
                f"export.tosa: {what} must be dense, local CPU tensors, got one on {x.device}"
            )


def capture(model: Any, examples: Sequence[Any]) -> tuple[Program, Any, list[int]]:
    """The program, the outline of its results, and the positions of the inputs that it writes.

    The last values of those inputs follow the results among the program's outputs.
    """
    if current_tracer() is not None:
        graph_break("a model cannot be exported from inside a graph")
    _check_local("the example inputs", tensors_of(examples))
    # A tensor that is given twice still stands for two arguments.
    examples = tree_map(lambda x: x.detach() if isinstance(x, Tensor) else x, examples)
    tensors, recording = tensors_of(examples), Recording()
    signature(examples, [])  # It refuses tensors inside other objects, which would be frozen.
    with contextlib.ExitStack() as stack:
        function, modules = reporting(name="export.tosa")(function_and_modules)(model, stack)
        stack.enter_context(switched(grad=False))
        stack.enter_context(recording.tracing(tensors))
        stack.enter_context(guarding_modules(recording, modules.values()))
        results = function(*recording.arguments(examples, tensors))
        _check_local("the results", tensors_of(results))
        signature(results, [])
        recording.returns(results)
        outputs, outline = list(map(recording.value_of, tensors_of(results))), outline_of(results)
        del results
    recording.abandon(tensors)
    program = recording.program
    if not outputs:
        raise ValueError(
            f"export.tosa: the model must return a tensor, or a pytree of some, not {outline!r}"
        )
    for storage, value in recording.tracer.captured.items():
        if value in program.updates:
            writer = program.producers().get(program.updates[value])
            origin = writer.origin if writer else Origin("an assignment", user_line())
            raise refusal(origin, FOR_OPERANDS["state"])
        value.array = storage.array
    inputs = program.inputs[: len(tensors)]
    written = {i: program.updates[x] for i, x in enumerate(inputs) if x in program.updates}
    program.inputs, program.outputs, program.updates = inputs, [*outputs, *written.values()], {}
    return program, outline, list(written)


def prepare(program: Program) -> None:
    """Leave only what has a lowering or is refused, and depends on the arguments."""
    simplify(program)
    expand(program)
    for node in program.nodes:
        if not any(value.spec.numel for value in node.results):
            for value in node.results:
                value.array = np.empty(value.spec.shape, value.spec.dtype._numpy)
    drop_dead_code(program)
    fold_constants(program)
    simplify(program)
