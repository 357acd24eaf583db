"""Jacobians and Hessians of a function of tensors, and their products with a vector.

Inputs, outputs and vectors are tensors or tuples of them, and each result is nested as they are.
With `create_graph`, results can be differentiated again. With `strict`, an output that does not
depend on an input is an error, where it would otherwise give zeros.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from rillflow import _lazy
from rillflow._core.checks import check_choice, describe
from rillflow._core.modes import set_grad_enabled
from rillflow._core.tensor import Tensor
from rillflow._operators import ones_like
from rillflow.autograd._linearization import (
    Linearization,
    check_shapes,
    check_tensors,
    forward_jacobian,
)
from rillflow.autograd.function import as_tuple

__all__ = ["hessian", "hvp", "jacobian", "jvp", "vhp", "vjp"]

_Tensors = Tensor | tuple[Tensor, ...]


def _nested_like(model: Any, values: Sequence[Any]) -> Any:
    return tuple(values) if isinstance(model, tuple) else values[0]


class _Evaluation:
    """One call of a function, with its derivative or, for `order` 2, its gradient's."""

    def __init__(
        self,
        caller: str,
        func: Callable[..., Any],
        inputs: _Tensors,
        create_graph: bool,
        strict: bool,
        order: int = 1,
    ) -> None:
        self.caller, self.func, self.inputs = caller, func, inputs
        self.create_graph, self.strict = create_graph, strict
        check_tensors(f"{caller}: inputs", as_tuple(inputs))
        self._order = order

    @_lazy.attribute
    def linear(self) -> Linearization:
        inputs, connected = as_tuple(self.inputs), self.create_graph
        return Linearization(
            self.caller, self._function, inputs, connected=connected, strict=self.strict
        )

    def _function(self, inputs: list[Tensor]) -> Sequence[Tensor]:
        return self._call(inputs) if self._order == 1 else self._gradient(inputs)

    def _call(self, inputs: list[Tensor]) -> Sequence[Tensor]:
        self._returned = self.func(*inputs)
        check_tensors(f"{self.caller}: the results of func", as_tuple(self._returned))
        return as_tuple(self._returned)

    def _gradient(self, inputs: list[Tensor]) -> Sequence[Tensor]:
        inner = Linearization(self.caller, self._call, inputs, connected=True, strict=self.strict)
        if not isinstance(value := self._returned, Tensor) or value.numel() != 1:
            got = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else describe(value)
            raise RuntimeError(f"{self.caller}: func must return a single element, not {got}")
        return inner.pull_back([ones_like(value)], create_graph=True)

    @property
    def value(self) -> Any:
        outputs = [y if self.create_graph else y.detach() for y in as_tuple(self._returned)]
        return _nested_like(self._returned, outputs)

    def _vector(self, v: _Tensors | None, models: Sequence[Tensor]) -> Sequence[Tensor]:
        if v is None:
            if [x.numel() for x in models] != [1]:
                raise RuntimeError(f"{self.caller}: v can be left out only if it has one element")
            return [ones_like(models[0])]
        check_tensors(f"{self.caller}: v", as_tuple(v))
        check_shapes(f"{self.caller}: v", as_tuple(v), models)
        return as_tuple(v)

    def pulled_back(self, v: _Tensors | None) -> list[Tensor]:
        return self.linear.pull_back(self._vector(v, self.linear.outputs), self.create_graph)

    def pushed_forward(self, v: _Tensors | None) -> list[Tensor]:
        return self.linear.push_forward(self._vector(v, self.linear.inputs), self.create_graph)

    def blocks(self, strategy: str, vectorize: bool) -> list[Any]:
        check_choice(f"{self.caller}: the strategy", strategy, ("reverse-mode", "forward-mode"))
        if strategy == "forward-mode" and not self.strict:
            with set_grad_enabled(self.create_graph):
                rows = forward_jacobian(self.caller, self._function, as_tuple(self.inputs), "same")
        else:
            rows = self.linear.jacobian(self.create_graph, None if vectorize else 1)
        return [_nested_like(self.inputs, row) for row in rows]


def vjp(
    func: Callable[..., Any],
    inputs: _Tensors,
    v: _Tensors | None = None,
    create_graph: bool = False,
    strict: bool = False,
) -> tuple[Any, Any]:
    """The function's value, and `v`, which is shaped like that, times its Jacobian.

    >>> flow.autograd.functional.vjp(flow.square, flow.tensor([1.0, 2.0]), flow.ones(2))
    (tensor([1., 4.]), tensor([2., 4.]))
    """
    call = _Evaluation("vjp", func, inputs, create_graph, strict)
    product = call.pulled_back(v)
    return call.value, _nested_like(inputs, product)


def jvp(
    func: Callable[..., Any],
    inputs: _Tensors,
    v: _Tensors | None = None,
    create_graph: bool = False,
    strict: bool = False,
) -> tuple[Any, Any]:
    """The function's value, and its Jacobian times `v`, which is shaped like the inputs.

    >>> flow.autograd.functional.jvp(flow.prod, flow.tensor([2.0, 3.0]), flow.ones(2))
    (tensor(6.), tensor(5.))
    """
    call = _Evaluation("jvp", func, inputs, create_graph, strict)
    product = call.pushed_forward(v)
    return call.value, _nested_like(call.value, product)


def jacobian(
    func: Callable[..., Any],
    inputs: _Tensors,
    create_graph: bool = False,
    strict: bool = False,
    vectorize: bool = False,
    strategy: str = "reverse-mode",
) -> Any:
    """The derivatives of output `i` for input `j` at `[i][j]`, with the dimensions of both.

    It takes a backward pass for each element of the outputs, or one under `vmap` with `vectorize`.
    "forward-mode" maps over the elements of the inputs instead, unless `strict`.

    >>> flow.autograd.functional.jacobian(flow.square, flow.tensor([1.0, 2.0]))
    tensor([[2., 0.],
            [0., 4.]])
    """
    call = _Evaluation("jacobian", func, inputs, create_graph, strict)
    blocks = call.blocks(strategy, vectorize)
    return _nested_like(call.value, blocks)


def hessian(
    func: Callable[..., Any],
    inputs: _Tensors,
    create_graph: bool = False,
    strict: bool = False,
    vectorize: bool = False,
    outer_jacobian_strategy: str = "reverse-mode",
) -> Any:
    """The `jacobian` of a scalar function's gradient.

    >>> flow.autograd.functional.hessian(flow.prod, flow.tensor([2.0, 3.0]))
    tensor([[0., 1.],
            [1., 0.]])
    """
    call = _Evaluation("hessian", func, inputs, create_graph, strict, order=2)
    return _nested_like(inputs, call.blocks(outer_jacobian_strategy, vectorize))


def vhp(
    func: Callable[..., Any],
    inputs: _Tensors,
    v: _Tensors | None = None,
    create_graph: bool = False,
    strict: bool = False,
) -> tuple[Any, Any]:
    """A scalar function's value, and `v` times its Hessian.

    >>> flow.autograd.functional.vhp(lambda x: x**3, flow.tensor(2.0))
    (tensor(8.), tensor(12.))
    """
    call = _Evaluation("vhp", func, inputs, create_graph, strict, order=2)
    product = call.pulled_back(v)
    return call.value, _nested_like(inputs, product)


def hvp(
    func: Callable[..., Any],
    inputs: _Tensors,
    v: _Tensors | None = None,
    create_graph: bool = False,
    strict: bool = False,
) -> tuple[Any, Any]:
    """A scalar function's value, and its Hessian times `v`.

    For a smooth function `vhp` gives the same, in one pass less.

    >>> flow.autograd.functional.hvp(lambda x: x**3, flow.tensor(2.0))
    (tensor(8.), tensor(12.))
    """
    call = _Evaluation("hvp", func, inputs, create_graph, strict, order=2)
    product = call.pushed_forward(v)
    return call.value, _nested_like(inputs, product)
