"""Operators whose derivative the user writes."""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from rillflow._core.autograd import graph
from rillflow._core.autograd.engine import current_edge
from rillflow._core.autograd.graph import Edge, Grads, Node, already_released, attach
from rillflow._core.checks import describe
from rillflow._core.dispatch import mutation
from rillflow._core.dispatch.overrides import symbolic_call
from rillflow._core.dtype import Kind
from rillflow._core.modes import is_grad_enabled, modes, no_grad, switched
from rillflow._core.tensor import Tensor
from rillflow._ops.creation.factories import zeros
from rillflow._ops.shape.views import alias
from rillflow.autograd._own_rules import batch_among, by_own_jvp, by_own_vmap

__all__ = ["Function", "FunctionCtx", "InplaceFunction", "once_differentiable"]


def as_tuple(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


def _tensors(caller: str, values: Sequence[Any]) -> Sequence[Tensor]:
    for value in values:
        if not isinstance(value, Tensor):
            raise RuntimeError(f"{caller}: only tensors can be marked, not {describe(value)}")
    return values


class FunctionCtx:
    """What a `Function`'s forward leaves for its backward. It takes any attributes.

    It is apart from the graph's node, so that those attributes cannot clash with the engine's.
    """

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self._graph_node: Callable[[], FunctionNode | None] = lambda: None
        self._to_save: Sequence[Tensor | None] = ()
        self._for_forward: Sequence[Tensor | None] = ()
        self._in_jvp: tuple[Tensor | None, ...] | None = None
        self._marked_dirty: Sequence[Tensor] = ()
        self._marked_constant: Sequence[Tensor] = ()
        self._materialize_grads = True

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        """Keep tensors for `saved_tensors`, which checks that they were not modified since."""
        self._to_save = tensors

    def save_for_forward(self, *tensors: Tensor | None) -> None:
        """Keep tensors for `saved_tensors` in `jvp`."""
        self._for_forward = tensors

    def mark_dirty(self, *tensors: Tensor) -> None:
        """Declare the inputs that forward modified in place. It must return them."""
        self._marked_dirty = _tensors("mark_dirty", tensors)

    def mark_non_differentiable(self, *tensors: Tensor) -> None:
        """Declare results that never require gradients."""
        self._marked_constant = _tensors("mark_non_differentiable", tensors)

    def set_materialize_grads(self, value: bool) -> None:
        """Choose whether backward gets zeros, or None, for results that had no gradient."""
        self._materialize_grads = value

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        """What `save_for_backward` kept or, in `jvp`, `save_for_forward`."""
        if self._in_jvp is not None:
            return self._in_jvp
        node = self._graph_node()
        return () if node is None else node.unpack()

    saved_variables = saved_tensors


class _Kept:
    """A tensor that a Function saved. Backward gets it with its history, and if it can, itself."""

    def __init__(self, tensor: Tensor, output: int | None) -> None:
        self.saved, self.output = graph.save(tensor), output
        # A result must not be referred to by its own node, and a packed tensor not at all.
        plain = output is None and type(self.saved) is graph.Saved
        self.original = tensor if plain else None
        self.edge = current_edge(tensor) if output is None else None

    def unpack(self, node: Node) -> Tensor:
        tensor = self.saved.unpack(node)
        if self.original is not None:
            return self.original
        return attach(tensor._alias(), self.edge if self.output is None else (node, self.output))


class FunctionNode(Node):
    """A recorded call of a Function. As a `grad_fn`, it shows its context's attributes."""

    __slots__ = ("_context", "_function", "_is_tensor", "_kept")

    def __init__(self, function: type[Function], context: FunctionCtx, args: Sequence[Any]) -> None:
        self._function, self._context = function, context
        self._is_tensor = [isinstance(x, Tensor) for x in args]
        self._kept: list[_Kept | None] | None = []
        edges: list[Edge | None] = [
            current_edge(x) if isinstance(x, Tensor) else None for x in args
        ]
        super().__init__(edges, ())
        context._graph_node = weakref.ref(self)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    def name(self) -> str:
        return f"{self._function.__name__}Backward"

    def unpack(self) -> tuple[Tensor | None, ...]:
        if self._kept is None:
            raise already_released(self)
        return tuple(None if kept is None else kept.unpack(self) for kept in self._kept)

    def release(self) -> None:
        if self._kept:
            self._kept = None

    def backward(self, grads: Grads, needs: Sequence[bool]) -> Sequence[Tensor | None]:
        for number, spec in enumerate(self.specs if self._context._materialize_grads else ()):
            if grads[number] is None and spec is not None:
                grads[number] = zeros(spec.shape, dtype=spec.dtype, device=spec.device)
        results = as_tuple(self._function.backward(self._context, *grads))
        caller, count = f"{self._function.__name__}.backward", len(self.edges)
        if len(results) < count or any(extra is not None for extra in results[count:]):
            raise RuntimeError(
                f"{caller}: must return {count} gradients, one for each input, not {len(results)}"
            )
        for position, grad in enumerate(results[:count]):
            if grad is not None and not self._is_tensor[position]:
                raise RuntimeError(f"{caller}: input {position} is no tensor, so it must get None")
            if not isinstance(grad, Tensor | None):
                raise RuntimeError(f"{caller}: must return tensors or None, not {describe(grad)}")
        return results[:count]

    def record(self, inputs: Sequence[Any], results: Sequence[Any]) -> list[Any]:
        """Become the history of the results."""
        context, name = self._context, self._function.__name__
        given, dirty = set(map(id, inputs)), set(map(id, context._marked_dirty))
        constant = set(map(id, context._marked_constant))
        if not dirty <= given & set(map(id, results)):
            raise RuntimeError(f"{name}: a tensor that is marked dirty must be input and result")
        for value in context._to_save:
            if not isinstance(value, Tensor | None):
                raise TypeError(
                    f"{name}: save_for_backward takes tensors and None, not {describe(value)};"
                    " set other values as attributes of the context"
                )
        self.specs = [x._spec if isinstance(x, Tensor) else None for x in results]  # type: ignore[misc]
        outputs = list(results)
        for number, result in enumerate(results):
            if not isinstance(result, Tensor) or result.dtype._kind < Kind.FLOAT:
                continue
            if id(result) in constant:
                outputs[number] = result.detach()
            elif id(result) in dirty:
                mutation.check_writable(result, result._spec, recording=True)
                mutation.rebase(result, (self, number))
            elif id(result) in given:
                with _by_hand():  # An untracked view, so a write cannot bypass this node.
                    outputs[number] = attach(alias(result), (self, number))
            elif result.requires_grad:
                outputs[number] = attach(result.detach(), (self, number))
            else:
                attach(result, (self, number))
        return outputs

    def save(self, outputs: Sequence[Any]) -> None:
        """Keep what forward asked for."""
        context, dirty = self._context, set(map(id, self._context._marked_dirty))
        numbers = {
            id(x): number
            for number, x in enumerate(outputs)
            if isinstance(x, Tensor) and (x._node is self or id(x) in dirty)
        }
        self._kept = [None if x is None else _Kept(x, numbers.get(id(x))) for x in context._to_save]


def _by_hand() -> switched:
    """Turn both modes off, since the Function has its own rules."""
    return switched(grad=False, forward_ad=False)


class Function:
    """An operator with a hand-written derivative. Subclass it, and call `apply`.

    Forward mode needs its `jvp`. Under `vmap` it runs on mapped tensors, whatever
    `generate_vmap_rule` says, unless it has a `vmap` of its own.

    >>> class Double(flow.autograd.Function):
    ...     @staticmethod
    ...     def forward(ctx, x):
    ...         return x * 2
    ...
    ...     @staticmethod
    ...     def backward(ctx, grad):
    ...         return grad * 2
    >>> x = flow.ones((), requires_grad=True)
    >>> flow.autograd.grad(Double.apply(x), x)
    (tensor(2.),)
    """

    generate_vmap_rule = False

    @staticmethod
    def forward(*args: Any, **kwargs: Any) -> Any:
        """Compute the results. The context comes first, unless there is a `setup_context`."""
        raise NotImplementedError("a Function must define forward")

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> Any:
        """Optionally fill in the context apart from `forward`."""

    @classmethod
    def backward(cls, ctx: Any, *grad_outputs: Any) -> Any:
        """Given a gradient for each result, return one, or None, for each input."""
        if not hasattr(cls, "vjp"):  # Its other name.
            raise NotImplementedError(f"{cls.__name__}: there is no backward to differentiate with")
        return cls.vjp(ctx, *grad_outputs)

    @classmethod
    def jvp(cls, ctx: Any, *tangents: Any) -> Any:
        """Given a tangent for each input, return one for each result."""
        raise NotImplementedError(f"{cls.__name__}: there is no jvp for forward mode to use")

    @staticmethod
    def vmap(info: Any, in_dims: Any, *args: Any) -> Any:
        """Optionally compute all examples at once, and return `(results, out_dims)`.

        `in_dims` says where each argument has its batch, or None. `info` has `batch_size` and
        `randomness`. Keyword-only arguments of `forward` come as they are.
        """
        raise NotImplementedError("this Function has no vmap of its own")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        name = type(self).__name__
        raise RuntimeError(f"{name}: an instance cannot be called; use {name}.apply(...)")

    @classmethod
    def apply(cls, *args: Any, **kwargs: Any) -> Any:
        """Run `forward`, and record the call if an input requires gradients."""
        if modes.function_modes and (proxy := symbolic_call(cls.apply, args, kwargs)) is not None:
            return proxy  # A trace through `forward` would lose `backward`.
        if meet := getattr(modes.tracer, "meet_own_gradient", None):
            meet()
        takes_context = cls.setup_context is Function.setup_context
        if kwargs or not takes_context:
            bound = inspect.signature(cls.forward).bind(*[None] * takes_context, *args, **kwargs)
            if not takes_context:
                bound.apply_defaults()
            args, kwargs = bound.args[takes_context:], bound.kwargs
        batch = None if cls.vmap is Function.vmap else batch_among(args)
        if batch is not None and not batch.reverse_modes:
            return by_own_vmap(cls, batch, args, kwargs)
        ctx = FunctionCtx(tuple([isinstance(x, Tensor) and x.requires_grad for x in args]))
        recording = is_grad_enabled() and any(ctx.needs_input_grad)
        node = FunctionNode(cls, ctx, args) if recording else None
        has_tangents = bool(modes.levels) and modes.forward_ad
        with _by_hand() if has_tangents else no_grad():
            if batch is None:
                returned = cls.forward(*[ctx] * takes_context, *args, **kwargs)
            elif takes_context:
                raise RuntimeError(f"{cls.__name__}: with a vmap, it needs a setup_context too")
            else:  # The examples' gradients must stay apart, so `backward` gets mapped tensors.
                returned = by_own_vmap(cls, batch, args, kwargs)
            cls.setup_context(ctx, args, returned)
        for tensor in ctx._marked_dirty:  # Forward may have written through NumPy.
            mutation.mark_written(tensor)
        if node is None:
            outputs = [_unrecorded(result, ctx) for result in as_tuple(returned)]
        else:
            outputs = node.record(args, as_tuple(returned))
        if has_tangents:
            outputs = by_own_jvp(cls, ctx, args, outputs)
        if node is not None:
            node.save(outputs)
        ctx._to_save = ctx._for_forward = ctx._marked_dirty = ctx._marked_constant = ()
        return tuple(outputs) if isinstance(returned, tuple) else outputs[0]


class InplaceFunction(Function):
    """A `Function` by an older name. It too must call `mark_dirty` for what it overwrites."""


def _unrecorded(result: Any, ctx: FunctionCtx) -> Any:
    tracked = isinstance(result, Tensor) and result.requires_grad
    return result.detach() if tracked and id(result) not in map(id, ctx._marked_dirty) else result


class _NoSecondDerivative(Function):
    @staticmethod
    def forward(ctx: Any, count: int, *values: Any) -> Any:
        return values[:count]

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Any) -> Any:
        raise RuntimeError("backward: a once_differentiable Function has no second derivative")


def once_differentiable(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Mark a `backward` that records nothing, so that differentiating it is an error."""

    @functools.wraps(backward)
    def guarded(ctx: Any, *grads: Any) -> Any:
        with no_grad():
            returned = backward(ctx, *grads)
        if not is_grad_enabled():
            return returned
        results = as_tuple(returned)
        return _NoSecondDerivative.apply(len(results), *results, *grads)

    return guarded
