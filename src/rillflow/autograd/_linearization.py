"""The derivative of a function at one point: a linear map that can be applied from either side.

There is no forward mode in the engine. Pulling a cotangent back is linear in it, so the derivative
of that pass pushes a tangent forward.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from rillflow import _lazy
from rillflow._core.autograd.engine import count_consumers, leading_to
from rillflow._core.autograd.graph import AccumulateGrad, Grads, Node
from rillflow._core.checks import INEXACT, check_kind, describe
from rillflow._core.modes import enable_grad, modes, switched
from rillflow._core.tensor import Tensor
from rillflow._operators import stack, zeros_like
from rillflow._ops.shape.views import alias
from rillflow._tensor.gradients import GradientEdge, grad, gradient_edge
from rillflow.autograd.function import FunctionNode


def check_tensors(name: str, values: Sequence[Any], error: type[Exception] = TypeError) -> None:
    for value in values:
        if not isinstance(value, Tensor):
            raise error(f"{name} must be tensors, not {describe(value)}")


def check_shapes(name: str, vectors: Sequence[Tensor], models: Sequence[Tensor]) -> None:
    wanted, got = ([tuple(x.shape) for x in tensors] for tensors in (models, vectors))
    if got != wanted:
        raise RuntimeError(f"{name} must have the shapes {wanted}, got {got}")


def is_watched(tensors: Sequence[Tensor]) -> bool:
    """Whether any of these depends on a leaf that still requires gradients."""
    nodes = count_consumers(gradient_edge(x).node for x in tensors if x.requires_grad)
    return any(isinstance(node, AccumulateGrad) and node.variable.requires_grad for node in nodes)


class Linearization:
    """Runs `function(inputs)`, which gives a sequence of tensors, and keeps its graph.

    With `connected`, the graph goes on into the inputs' own histories. With `strict`, an input or
    output that plays no part is an error, where it would otherwise have zeros. With
    `forward`, it must give what forward mode would, which ignores `backward` and `no_grad`.
    """

    def __init__(
        self,
        caller: str,
        function: Callable[[list[Tensor]], Sequence[Tensor]],
        inputs: Sequence[Tensor],
        *,
        connected: bool,
        strict: bool = False,
        forward: bool = False,
    ) -> None:
        self.caller, self.strict, self._forward = caller, strict, forward
        for x in inputs:
            check_kind(f"{caller}: an input", x.dtype, INEXACT)
        sources = [
            x if connected and x.requires_grad else x.detach().requires_grad_() for x in inputs
        ]
        with enable_grad():
            # An alias tells each input from its other uses, as in a closure or a second argument.
            self.inputs = list(map(alias, sources))
            self._edges: list[GradientEdge] = list(map(gradient_edge, self.inputs))
            with switched(on_unrecorded=self._check_unrecorded if forward else modes.on_unrecorded):
                self.outputs = function(self.inputs)
        for node in self._nodes_between(self.outputs) if forward else ():
            if isinstance(node, FunctionNode):
                self._refuse("a custom Function")
        for source, x in zip(sources, inputs, strict=True):
            if source is not x:
                source.requires_grad = False  # Its edge still serves us, and nobody else.

    def _nodes_between(self, values: Sequence[Any]) -> set[Node]:
        """Those on a path from an input to one of the values."""
        inputs = {edge.node for edge in self._edges}
        ends = [x.grad_fn for x in values if isinstance(x, Tensor) and x.grad_fn is not None]
        behind = count_consumers(ends, min((node.sequence for node in inputs), default=0))
        return leading_to(inputs, behind) & behind.keys()

    def _check_unrecorded(self, operands: Sequence[Any]) -> None:
        if self._nodes_between(operands):
            self._refuse("a custom Function or a no_grad block")

    def _refuse(self, obstacle: str) -> NoReturn:
        raise NotImplementedError(
            f"{self.caller}: rillflow has no forward mode, so it cannot pass through {obstacle};"
            " use vjp or jacrev"
        )

    def _filled(self, found: Grads, models: Sequence[Tensor]) -> list[Tensor]:
        if self.strict and any(x is None for x in found):
            raise RuntimeError(
                f"{self.caller}: part of the derivative is zero because an output does not depend"
                " on an input, which strict=True forbids"
            )
        return [zeros_like(x) if y is None else y for y, x in zip(found, models, strict=True)]

    def _pull(self, cotangents: Sequence[Tensor | None], create_graph: bool) -> Grads:
        pairs = [(y, v) for y, v in zip(self.outputs, cotangents, strict=True) if v is not None]
        self._filled([y if y.requires_grad else None for y, _ in pairs], [y for y, _ in pairs])
        roots = [(y, v) for y, v in pairs if y.requires_grad]
        if not roots or not self._edges:
            return [None] * len(self.inputs)
        outputs, seeds = zip(*roots, strict=True)
        return list(grad(outputs, self._edges, seeds, True, create_graph, allow_unused=True))

    def pull_back(self, cotangents: Sequence[Tensor | None], create_graph: bool) -> list[Tensor]:
        """The product of a vector for the outputs with the Jacobian. None stands for zeros."""
        return self._filled(self._pull(cotangents, create_graph), self.inputs)

    @_lazy.attribute
    def _transposed(self) -> Linearization:
        def pull_back(cotangents: list[Tensor]) -> list[Tensor]:
            pairs = zip(cotangents, self.outputs, strict=True)
            return self.pull_back([v if _is_inexact(y) else None for v, y in pairs], True)

        zeros = [zeros_like(y if _is_inexact(y) else y.float()) for y in self.outputs]
        with switched(transposing=self._forward):
            return Linearization(self.caller, pull_back, zeros, connected=False, strict=self.strict)

    def push_forward(self, tangents: Sequence[Tensor], create_graph: bool) -> list[Tensor]:
        """The product of the Jacobian with a vector for the inputs."""
        return self._transposed.pull_back(tangents, create_graph)

    def jacobian(self, create_graph: bool, by_columns: bool = False) -> list[list[Tensor]]:
        """A block for each output and input, with the dimensions of the first and then the second.

        It takes a pass for each element of the outputs or, `by_columns`, of the inputs.
        """
        if not by_columns:
            return [self._rows(i, create_graph) for i in range(len(self.outputs))]
        blocks = self._transposed.jacobian(create_graph)
        return [
            [
                column[i].permute(*range(x.ndim, x.ndim + y.ndim), *range(x.ndim)) if y.ndim
                else column[i]
                for column, x in zip(blocks, self.inputs, strict=True)
            ]
            for i, y in enumerate(self.outputs)
        ]  # fmt: skip

    def _rows(self, position: int, create_graph: bool) -> list[Tensor]:
        output, rows = self.outputs[position], []
        cotangents: Grads = [None] * len(self.outputs)
        for element in range(output.numel()):
            unit = output.new_zeros(output.numel())
            unit[element] = 1
            cotangents[position] = unit.view(output.shape)
            rows.append(self.pull_back(cotangents, create_graph))
        if not rows:
            return [x.new_zeros((*output.shape, *x.shape)) for x in self.inputs]
        with enable_grad():
            return [
                stack([row[i] for row in rows]).view((*output.shape, *x.shape))
                for i, x in enumerate(self.inputs)
            ]


def _is_inexact(x: Tensor) -> bool:
    return x.dtype._kind in INEXACT
