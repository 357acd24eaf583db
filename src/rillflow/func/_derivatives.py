"""Gradients, Jacobians and their products with vectors, for functions of pytrees."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from rillflow._core.checks import check_choice, describe
from rillflow._core.duals import without_history
from rillflow._core.modes import is_grad_enabled
from rillflow._core.pytree import (
    broadcast_prefix,
    tree_leaves,
    tree_map,
    tree_structure,
    tree_unflatten,
)
from rillflow._core.tensor import Tensor
from rillflow._operators import ones_like, zeros_like
from rillflow.autograd._linearization import (
    Linearization,
    check_shapes,
    check_tensors,
    forward_jacobian,
    forward_product,
    is_watched,
)
from rillflow.func._vmap import RANDOMNESS, check_callable, check_chunk_size

_Function = Callable[..., Any]
_Positions = int | tuple[int, ...]


class _Flat:
    """A function of pytrees, as one of tensors. It keeps what its latest call returned."""

    def __init__(self, caller: str, func: _Function, primals: Sequence[Any], has_aux: bool) -> None:
        check_callable(caller, func)
        self.caller, self.func, self.primals, self.has_aux = caller, func, tuple(primals), has_aux
        self.inputs = tree_leaves(self.primals)
        self.aux: tuple[Any, ...] = ()
        check_tensors(f"{caller}: what is differentiated for", self.inputs, ValueError)

    def __call__(self, leaves: list[Tensor]) -> list[Tensor]:
        self.output = self.func(*self.like_primals(leaves))
        if self.has_aux:
            if not (isinstance(self.output, tuple) and len(self.output) == 2):
                raise RuntimeError(f"{self.caller}: with has_aux, func must return (output, aux)")
            self.output, self.aux = self.output[0], self.output[1:]
        outputs = tree_leaves(self.output)
        check_tensors(f"{self.caller}: the results of func", outputs, RuntimeError)
        return outputs

    def like_primals(self, leaves: Sequence[Any]) -> tuple[Any, ...]:
        return tree_unflatten(leaves, tree_structure(self.primals))

    def like_output(self, leaves: Sequence[Any]) -> Any:
        return tree_unflatten(leaves, tree_structure(self.output))

    def with_aux(self, result: Any) -> Any:
        return (result, *self.aux) if self.aux else result

    def vectors(self, name: str, vectors: Any, like: Any) -> list[Tensor]:
        """The leaves of a pytree that must have the shapes of another."""
        name, count = f"{self.caller}: {name}", len(tree_leaves(vectors))
        flat = broadcast_prefix(name, vectors, like)
        check_tensors(name, flat, RuntimeError)
        if len(flat) != count:
            raise RuntimeError(f"{name} must be {len(flat)} tensors, got {count}")
        check_shapes(name, flat, tree_leaves(like))
        return flat

    def jacobian(self, blocks: Sequence[Sequence[Tensor]], select: _Function) -> Any:
        if any(x.is_complex() for x in (*self.inputs, *tree_leaves(self.output))):
            raise RuntimeError(f"{self.caller}: inputs and outputs must be real; use view_as_real")
        return self.with_aux(self.like_output([select(self.like_primals(row)) for row in blocks]))


class _Recording:
    """One call of a function, or of `through`, with the graph that reverse mode needs."""

    def __init__(self, call: _Flat, through: _Function | None = None, at: Any = None) -> None:
        self.call, connected = call, is_grad_enabled()
        self.linear = Linearization(
            call.caller, through or call, at or call.inputs, connected=connected
        )
        self.is_recorded = connected and is_watched(self.linear.outputs)
        call.output = tree_map(_without_dead_history, call.output) if through else self._output()
        call.aux = tree_map(_without_dead_history, call.aux)

    def _output(self) -> Any:
        return self.call.output if self.is_recorded else tree_map(without_history, self.call.output)

    def records(self, vectors: Sequence[Tensor]) -> bool:
        return is_grad_enabled() and (self.is_recorded or is_watched(vectors))

    def pull_back(
        self, cotangents: Any, retain_graph: bool = True, create_graph: bool | None = None
    ) -> tuple[Any, ...]:
        """The graph is always retained."""
        flat = self.call.vectors("cotangents", cotangents, self.call.output)
        records = create_graph is not False and self.records(flat)
        return self.call.like_primals(self.linear.pull_back(flat, records))


def _without_dead_history(value: Any) -> Any:
    if not isinstance(value, Tensor) or (is_grad_enabled() and is_watched([value])):
        return value
    return without_history(value)


def _transformation(
    caller: str, func: _Function, argnums: _Positions, has_aux: bool, finish: _Function
) -> _Function:
    """A function that returns `finish(call, select)`, where `call` is a `_Flat`.

    `select` turns a tuple with an entry for each of `argnums` into what the user expects.
    """
    check_callable(caller, func)
    numbers = argnums if isinstance(argnums, tuple) else (argnums,)
    if not numbers or not all(isinstance(number, int) for number in numbers):
        raise RuntimeError(f"{caller}: argnums must be one or more integers, got {argnums!r}")

    @functools.wraps(func, updated=())
    def transformed(*args: Any, **kwargs: Any) -> Any:
        positions = [n % len(args) for n in numbers if -len(args) <= n < len(args)]
        if len(set(positions)) != len(numbers):
            raise RuntimeError(
                f"{caller}: argnums must be different positions among {len(args)} arguments, got"
                f" {argnums}"
            )

        def of_chosen(*chosen: Any) -> Any:
            changed = dict(zip(positions, chosen, strict=True))
            return func(*(changed.get(i, value) for i, value in enumerate(args)), **kwargs)

        call = _Flat(caller, of_chosen, [args[i] for i in positions], has_aux)
        return finish(call, lambda entries: entries if isinstance(argnums, tuple) else entries[0])

    return transformed


def _gradient(call: _Flat) -> tuple[Any, ...]:
    recording = _Recording(call)
    if not isinstance(value := call.output, Tensor) or value.ndim:
        got = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else describe(value)
        raise RuntimeError(f"{call.caller}: func must return a 0-d tensor, not {got}")
    return call.like_primals(recording.linear.pull_back([ones_like(value)], recording.is_recorded))


def grad(func: _Function, argnums: _Positions = 0, has_aux: bool = False) -> _Function:
    """The function that gives a scalar function's gradient for the arguments at `argnums`.

    >>> flow.func.grad(flow.func.grad(lambda x: x**3))(flow.tensor(2.0))
    tensor(12.)
    """

    def finish(call: _Flat, select: _Function) -> Any:
        return call.with_aux(select(_gradient(call)))

    return _transformation("grad", func, argnums, has_aux, finish)


def grad_and_value(func: _Function, argnums: _Positions = 0, has_aux: bool = False) -> _Function:
    """Like `grad`, but its function gives the gradient and then what `func` returned.

    >>> flow.func.grad_and_value(flow.square)(flow.tensor(3.0))
    (tensor(6.), tensor(9.))
    """

    def finish(call: _Flat, select: _Function) -> Any:
        return select(_gradient(call)), call.with_aux(call.output)

    return _transformation("grad_and_value", func, argnums, has_aux, finish)


def vjp(func: _Function, *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`func(*primals)`, and a function from a vector like that to its product with the Jacobian.

    >>> value, pull_back = flow.func.vjp(flow.square, flow.tensor([1.0, 2.0]))
    >>> pull_back(flow.ones(2))
    (tensor([2., 4.]),)
    """
    recording = _Recording(call := _Flat("vjp", func, primals, has_aux))
    return call.output, recording.pull_back, *call.aux


def jvp(
    func: _Function, primals: Any, tangents: Any, *, strict: bool = False, has_aux: bool = False
) -> tuple[Any, ...]:
    """`func(*primals)`, and its Jacobian times `tangents`, in forward mode.

    With `strict`, an output that does not depend on the inputs is an error.

    >>> flow.func.jvp(flow.square, (flow.tensor(3.0),), (flow.tensor(0.5),))
    (tensor(9.), tensor(3.))
    """
    if not (isinstance(primals, tuple) and isinstance(tangents, tuple)):
        raise RuntimeError("jvp: primals and tangents must be tuples, like a call's arguments")
    call = _Flat("jvp", func, primals, has_aux)
    flat = call.vectors("tangents", tangents, primals)
    product = forward_product("jvp", call, call.inputs, flat, strict)
    return call.output, call.like_output(product), *call.aux


def linearize(func: _Function, *primals: Any) -> tuple[Any, _Function]:
    """`func(*primals)`, and a function that gives `jvp`'s product without calling `func` again.

    >>> value, push_forward = flow.func.linearize(flow.square, flow.tensor(3.0))
    >>> push_forward(flow.tensor(0.5))
    tensor(3.)
    """
    call = _Flat("linearize", func, primals, has_aux=False)
    # Autograd records the tangents alone, and that graph is the linear map.
    of_tangents = functools.partial(forward_product, "linearize", call, call.inputs)
    recording = _Recording(call, of_tangents, list(map(zeros_like, call.inputs)))

    def push_forward(*tangents: Any) -> Any:
        flat = call.vectors("tangents", tangents, call.primals)
        return call.like_output(recording.linear.push_forward(flat, recording.records(flat)))

    return call.output, push_forward


def jacrev(
    func: _Function,
    argnums: _Positions = 0,
    *,
    has_aux: bool = False,
    chunk_size: int | None = None,
) -> _Function:
    """The function that gives a Jacobian, by a backward pass that is mapped over its rows.

    `chunk_size` limits the rows in one pass, and so the memory.

    >>> flow.func.jacrev(flow.square)(flow.tensor([1.0, 2.0]))
    tensor([[2., 0.],
            [0., 4.]])
    """
    check_chunk_size("jacrev", chunk_size)

    def finish(call: _Flat, select: _Function) -> Any:
        recording = _Recording(call)
        return call.jacobian(recording.linear.jacobian(recording.is_recorded, chunk_size), select)

    return _transformation("jacrev", func, argnums, has_aux, finish)


def jacfwd(
    func: _Function, argnums: _Positions = 0, has_aux: bool = False, *, randomness: str = "error"
) -> _Function:
    """Like `jacrev`, in forward mode, mapped over the columns. `randomness` is as for `vmap`."""
    check_choice("jacfwd: randomness", randomness, RANDOMNESS, RuntimeError)

    def finish(call: _Flat, select: _Function) -> Any:
        return call.jacobian(forward_jacobian("jacfwd", call, call.inputs, randomness), select)

    return _transformation("jacfwd", func, argnums, has_aux, finish)


def hessian(func: _Function, argnums: _Positions = 0) -> _Function:
    """The function that gives the second derivatives: `jacfwd` of `jacrev`.

    >>> flow.func.hessian(flow.prod)(flow.tensor([2.0, 3.0]))
    tensor([[0., 1.],
            [1., 0.]])
    """
    return jacfwd(jacrev(func, argnums), argnums)
