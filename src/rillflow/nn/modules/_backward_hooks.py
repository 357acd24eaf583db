"""A module's backward hooks, which see the gradients that enter and leave one call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from rillflow._core.duals import is_differentiated
from rillflow._core.tensor import Tensor
from rillflow.autograd.function import Function

Grads = tuple[Any, ...]
Callbacks = Sequence[Callable[..., Any]]


class _Tap(Function):
    """Passes tensors through, and their gradients through a callback."""

    @staticmethod
    def forward(ctx: Any, callback: Callable[[Grads], Grads], zeros: bool, *tensors: Tensor) -> Any:
        ctx.callback = callback
        ctx.set_materialize_grads(zeros)
        ctx.mark_non_differentiable(*(x for x in tensors if not is_differentiated(x)))
        return tensors

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        return tangents[2:]

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return None, None, *ctx.callback(grads)


def _tapped(
    values: Sequence[Any], callback: Callable[[Grads], Grads], zeros: bool = False
) -> tuple[Any, ...]:
    """`values`, with their gradients sent through the callback.

    It gets None for what is no tensor and, unless `zeros`, for a tensor without a gradient.
    """
    count, places = len(values), [i for i, value in enumerate(values) if isinstance(value, Tensor)]

    def on_tensors(grads: Grads) -> Grads:
        found = dict(zip(places, grads, strict=True))
        changed = callback(tuple(found.get(i) for i in range(count)))
        return tuple(changed[i] for i in places)

    tensors = _Tap.apply(on_tensors, zeros, *(values[i] for i in places))
    passed = dict(zip(places, tensors, strict=True))
    return tuple(passed.get(i, value) for i, value in enumerate(values))


def _replaced(grads: Grads, returned: Any) -> Grads:
    if returned is not None and len(returned) != len(grads):
        raise RuntimeError(
            f"backward: a module's hook must return {len(grads)} gradients or None, got"
            f" {len(returned)}"
        )
    return grads if returned is None else tuple(returned)


class BackwardWatch:
    """Runs a module's backward hooks for one call."""

    def __init__(
        self, module: Any, args: Sequence[Any], before: Callbacks, after: Callbacks
    ) -> None:
        self._module, self._input_count = module, len(args)
        self._before, self._after = before, after
        self._inputs_need_grads = any(isinstance(x, Tensor) and x.requires_grad for x in args)
        self._output_grads: Grads | None = None

    def inputs(self, args: Sequence[Any]) -> tuple[Any, ...]:
        return _tapped(args, self._on_inputs, zeros=True)

    def output(self, result: Any) -> Any:
        if not isinstance(result, tuple):
            return _tapped([result], self._on_outputs)[0]
        values = _tapped(result, self._on_outputs)
        return type(result)(*values) if hasattr(result, "_fields") else values

    def _on_outputs(self, grads: Grads) -> Grads:
        for hook in self._before:
            grads = _replaced(grads, hook(self._module, grads))
        self._output_grads = grads
        if not self._inputs_need_grads:
            self._on_inputs((None,) * self._input_count)
        return grads

    def _on_inputs(self, grads: Grads) -> Grads:
        output_grads, self._output_grads = self._output_grads, None
        for hook in self._after if output_grads is not None else ():
            grads = _replaced(grads, hook(self._module, grads, output_grads))
        return grads
