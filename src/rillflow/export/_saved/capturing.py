"""Capturing a program that has its function's gradients, in the operations that a file may name."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rillflow._core.callers import user_line
from rillflow._core.dispatch.primitive import Primitive
from rillflow._core.dtype import Kind
from rillflow._core.modes import modes
from rillflow._core.pytree import tree_leaves
from rillflow._core.spec import Spec
from rillflow._core.tensor import Tensor, assemble
from rillflow.export._capture.capture import capture
from rillflow.export._capture.interpreter import bind
from rillflow.export._capture.ir import Value, Weight
from rillflow.export._capture.specs import CapturedSpec, Step
from rillflow.export._capture.tracer import Tracer, place_of
from rillflow.export._saved.modules import walk
from rillflow.export._saved.operations import OPERATIONS
from rillflow.export._saved.runner import Runner
from rillflow.nn.modules.module import Module


def _pick(x: Tensor, positions: Tensor) -> Tensor:
    index = positions.flatten(2).expand(*x.shape[:2], -1)
    return x.flatten(2).gather(2, index).reshape(*x.shape[:2], *positions.shape[2:])


def _unpool(values: Tensor, positions: Tensor, *, size: Any, sliding: Any = None) -> Tensor:
    planes, flat = values.new_zeros(*values.shape[:2], math.prod(size)), values.flatten(2)
    planes = planes.scatter_add(2, positions.flatten(2).expand(flat.shape), flat)
    return planes.reshape(*values.shape[:2], *size)


_CHECKING = {"pick": _pick, "unpool": _unpool}
"""For the primitives whose kernels trust the positions that they are given."""


def _expansion(primitive: Primitive[Any]) -> Callable[..., Any] | None:
    if primitive.name in OPERATIONS:
        return None
    return _CHECKING.get(primitive.name, primitive.decompose)  # type: ignore[return-value]


class _GradientTracer(Tracer):
    """Adds a "detach" wherever `detach()`, `data` or `no_grad` stops a gradient."""

    grad = True

    def __init__(self, parameters: Sequence[Tensor], made: list[Any], *arguments: Any) -> None:
        super().__init__(*arguments)
        self._storages = {x._storage for x in parameters}
        self._parameters = set(map(id, parameters))
        self.trained: dict[tuple[Any, ...], Tensor] = {}
        """The real tensors that require gradients, by `place_of`."""
        self.lost_gradient: str | None = None
        self._constant: set[Any] = set()
        """The storages that were made without gradients."""
        made.append(self)

    def meet_own_gradient(self) -> None:
        if modes.grad:
            self._lose_gradient("an autograd.Function")

    def _lose_gradient(self, cause: str) -> None:
        self.lost_gradient = self.lost_gradient or f"{cause}, at {user_line()}"

    def detached(self, tensor: Tensor) -> Tensor:
        if tensor.dtype._kind < Kind.FLOAT or modes.tracer is not self:
            return tensor
        spec, memory = tensor._spec, self._memory_of(tensor)
        steps = getattr(spec, "steps", ())
        if steps and steps[-1].op == "detach":
            return tensor
        step = Step("detach", {}, tuple(map(self._term, spec.shape)), spec.dtype)
        spec = CapturedSpec(spec.shape, spec.example or spec, (*steps, step))
        return assemble(spec, memory, tensor._offset, tensor._versions)

    def _as_read(self, x: Any) -> Any:
        if not isinstance(x, Tensor) or x._spec.kind:
            return x
        if x.requires_grad and not x._storage.is_traced:
            self.trained[place_of(x)] = x
        is_alias = x._storage in self._storages and id(x) not in self._parameters
        return self.detached(x) if not modes.grad or (is_alias and not x.requires_grad) else x

    def dispatch(
        self, primitive: Primitive[Any], operands: Sequence[Any], out: Any, attrs: dict[str, Any]
    ) -> Any:
        self.meet([x for x in operands if isinstance(x, Tensor)])
        if primitive.name == "transfer":
            attrs = {"device": attrs["device"]}
        return super().dispatch(primitive, list(map(self._as_read, operands)), out, attrs)

    def tensor_for(self, value: Value, example: Spec) -> Tensor:
        tensor = super().tensor_for(value, example)
        if not modes.grad:
            self._constant.add(tensor._storage)
        return tensor

    def write(self, target: Tensor, new: Value) -> None:
        """A write that autograd does not see keeps the old history, which no value can express."""
        memory, steps = self._memory_of(target), getattr(target._spec, "steps", ())
        is_unseen = not modes.grad or any(step.op == "detach" for step in steps)
        if not is_unseen:
            self._constant.discard(memory)
        elif target.dtype._kind >= Kind.FLOAT and not (
            memory in self._constant or memory in self.real.values()
        ):
            self._lose_gradient("a write outside autograd")
        super().write(target, new)

    def _written(self, x: Value, steps: Sequence[Step], new: Value) -> Value:
        if steps and steps[0].op == "detach":
            return self._written(x, steps[1:], new)
        return super()._written(x, steps, new)


def captured(
    model: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    dynamic_shapes: Any = None,
    **options: Any,
) -> Runner:
    """`options` are those of `capture`."""
    owner, made = getattr(model, "__self__", model), list[_GradientTracer]()
    parameters = list(owner.parameters()) if isinstance(owner, Module) else []
    tracer = functools.partial(_GradientTracer, parameters, made)
    program = capture(
        model, args, kwargs, dynamic_shapes, expansions=_expansion, tracer=tracer, **options
    )
    trained = {place: x for one in made for place, x in one.trained.items()}
    lost = next(filter(None, (one.lost_gradient for one in made)), None)
    for value, (tensor, name) in program.weights.items():
        program.weights[value] = Weight(trained.get(place_of(tensor), tensor), name)
    inputs = [x for x in tree_leaves((tuple(args), dict(kwargs))) if isinstance(x, Tensor)]
    tensors = [*(x.tensor for x in program.weights.values()), *inputs]
    devices = [str(x.device) for x in tensors]
    runner = Runner(program, bind(program, inputs), devices, lost)
    runner.note_ties(walk(owner)[1] if isinstance(owner, Module) else {})
    return runner
