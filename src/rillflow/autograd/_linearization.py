"""The derivative of a function at one point, by either mode, and its whole Jacobian."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

from rillflow import _lazy
from rillflow._core import duals
from rillflow._core.autograd.engine import count_consumers
from rillflow._core.autograd.graph import AccumulateGrad, Grads
from rillflow._core.batching import Batch, batch_result, into_batch
from rillflow._core.checks import INEXACT, check_kind, describe
from rillflow._core.modes import enable_grad, modes
from rillflow._core.tensor import Tensor
from rillflow._operators import cat, zeros, zeros_like
from rillflow._ops.shape.views import alias
from rillflow._ops.sparse.storage import dual_parts
from rillflow._tensor.gradients import GradientEdge, grad, gradient_edge
from rillflow.autograd.forward_ad import make_dual

Function: TypeAlias = Callable[[list[Tensor]], Sequence[Tensor]]


def check_tensors(name: str, values: Sequence[Any], error: type[Exception] = TypeError) -> None:
    for value in values:
        if not isinstance(value, Tensor):
            raise error(f"{name} must be tensors, not {describe(value)}")


def check_shapes(name: str, vectors: Sequence[Tensor], models: Sequence[Tensor]) -> None:
    wanted, got = ([tuple(x.shape) for x in tensors] for tensors in (models, vectors))
    if got != wanted:
        raise RuntimeError(f"{name} must have the shapes {wanted}, got {got}")


def is_watched(tensors: Sequence[Tensor]) -> bool:
    """Whether any of these, or a tangent, depends on a leaf that still requires gradients."""
    parts = (part for x in tensors for part in duals.with_all_tangents(x))
    nodes = count_consumers(gradient_edge(x).node for x in parts if x.requires_grad)
    return any(isinstance(node, AccumulateGrad) and node.variable.requires_grad for node in nodes)


def _is_inexact(x: Tensor) -> bool:
    return x.dtype._kind in INEXACT


def _unit_vectors(models: Sequence[Tensor], start: int, stop: int) -> list[Tensor]:
    """Some rows of the identity over all elements of the models, cut up into their shapes."""
    pieces = []
    for x in models:
        piece = zeros(stop - start, x.numel(), dtype=x.dtype, device=x.device)
        piece.diagonal(start).fill_(1)
        pieces.append(piece.view(stop - start, *x.shape))
        start, stop = start - x.numel(), stop - x.numel()
    return pieces


@contextlib.contextmanager
def _reversing() -> Iterator[None]:
    """Record a function for a backward pass inside the running `vmap`s."""
    for batch in (batches := modes.batches):
        batch.reverse_modes += 1
    try:
        with enable_grad():
            yield
    finally:
        for batch in batches:
            batch.reverse_modes -= 1


class Linearization:
    """Runs `function(inputs)`, which gives a sequence of tensors, and keeps its graph.

    With `connected`, the graph goes on into the inputs' own histories. With `strict`, an input or
    output that plays no part is an error, where it would otherwise have zeros.
    """

    def __init__(
        self,
        caller: str,
        function: Function,
        inputs: Sequence[Tensor],
        *,
        connected: bool,
        strict: bool = False,
    ) -> None:
        self.caller, self.strict = caller, strict
        for x in inputs:
            check_kind(f"{caller}: an input", x.dtype, INEXACT)
        sources = [
            x if x.requires_grad and connected else x._alias().requires_grad_() for x in inputs
        ]
        with _reversing():
            # An alias tells each input from its other uses, as in a closure or a second argument.
            self.inputs = list(map(alias, sources))
            self._edges: list[GradientEdge] = list(map(gradient_edge, self.inputs))
            self.outputs = function(self.inputs)
        for source, x in zip(sources, inputs, strict=True):
            if source is not x:
                source.requires_grad = False  # Its edge still serves us, and nobody else.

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
        """Pulling back is linear in the cotangents, so its own derivative pushes forward."""

        def pull_back(cotangents: list[Tensor]) -> list[Tensor]:
            pairs = zip(cotangents, self.outputs, strict=True)
            return self.pull_back([v if _is_inexact(y) else None for v, y in pairs], True)

        origin = [zeros_like(y if _is_inexact(y) else y.float()) for y in self.outputs]
        return Linearization(self.caller, pull_back, origin, connected=False, strict=self.strict)

    def push_forward(self, tangents: Sequence[Tensor], create_graph: bool) -> list[Tensor]:
        """The product of the Jacobian with a vector for the inputs, by two backward passes."""
        return self._transposed.pull_back(tangents, create_graph)

    def jacobian(self, create_graph: bool, chunk_size: int | None) -> list[list[Tensor]]:
        """A block for each output and input, with the dimensions of the first and then the second.

        A pass gives the rows for `chunk_size` elements of an output, or else for all.
        """
        return [self._blocks(i, create_graph, chunk_size) for i in range(len(self.outputs))]

    def _blocks(self, position: int, create_graph: bool, chunk_size: int | None) -> list[Tensor]:
        output = self.outputs[position]
        if not (count := output.numel()):
            return [x.new_zeros((*output.shape, *x.shape)) for x in self.inputs]
        starts = range(0, count, step := chunk_size or count)
        chunks = [self._rows(position, i, min(i + step, count), create_graph) for i in starts]
        with enable_grad():
            joined = [cat(x) if len(x) > 1 else x[0] for x in zip(*chunks, strict=True)]
            return [x.reshape((*output.shape, *x.shape[1:])) for x in joined]

    def _rows(self, position: int, start: int, stop: int, create_graph: bool) -> list[Tensor]:
        (units,) = _unit_vectors(self.outputs[position : position + 1], start, stop)
        cotangents: Grads = [None] * len(self.outputs)
        with enable_grad():
            if len(units) == 1:
                cotangents[position] = units[0]
                return [row.unsqueeze(0) for row in self.pull_back(cotangents, create_graph)]
            with Batch(len(units)) as batch:
                cotangents[position] = into_batch(units, batch)
                return [batch_result(x, batch) for x in self.pull_back(cotangents, create_graph)]


def forward_product(
    caller: str,
    function: Function,
    inputs: Sequence[Tensor],
    tangents: Sequence[Tensor],
    strict: bool = False,
) -> list[Tensor]:
    """The product of the Jacobian with a vector, in forward mode.

    What the function keeps of its results has lost its tangents when this returns.
    """
    for x in inputs:
        check_kind(f"{caller}: an input", x.dtype, INEXACT)
    with duals.Level() as level:
        outputs = function([make_dual(x, t) for x, t in zip(inputs, tangents, strict=True)])
        pairs = [dual_parts(y, level) for y in outputs]
    if strict and any(tangent is None for _, tangent in pairs):
        raise RuntimeError(
            f"{caller}: an output does not depend on the inputs, which strict=True forbids"
        )
    return [zeros_like(y) if tangent is None else tangent for y, tangent in pairs]


def forward_jacobian(
    caller: str, function: Function, inputs: Sequence[Tensor], randomness: str = "error"
) -> list[list[Tensor]]:
    """Like `Linearization.jacobian`, in one call with a tangent for each element of the inputs."""
    counts = [x.numel() for x in inputs]
    with Batch(sum(counts), randomness) as batch:
        tangents = [into_batch(x, batch) for x in _unit_vectors(inputs, 0, batch.size)]
        products = forward_product(caller, function, inputs, tangents)
        columns = [batch_result(x, batch, x.ndim) for x in products]
    return [
        [
            block.reshape((*block.shape[:-1], *x.shape))
            for block, x in zip(row.split(counts, -1), inputs, strict=True)
        ]
        for row in columns
    ]
