"""Transformations of functions, which compose: `vmap(grad(f))` gives a gradient per example.

Arguments and results may be pytrees, such as tuples and dicts. A result requires gradients only if
something that went into it does. With `has_aux`, the function returns a pair, and the second of
the two is passed along without being differentiated.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from rillflow._core.checks import as_int, canonical_dim, check_choice, check_positive, describe
from rillflow._core.modes import is_grad_enabled
from rillflow._core.pytree import (
    broadcast_prefix,
    tree_leaves,
    tree_map,
    tree_structure,
    tree_unflatten,
)
from rillflow._core.tensor import Tensor
from rillflow._operators import ones_like, stack
from rillflow._ops.random.generator import default_generator, gpu_generator, saved_defaults
from rillflow.autograd._linearization import Linearization, check_shapes, check_tensors, is_watched
from rillflow.nn.modules.module import Module
from rillflow.nn.utils.stateless import functional_call

__all__ = [
    "functional_call", "grad", "grad_and_value", "hessian", "jacfwd", "jacrev", "jvp", "linearize",
    "stack_module_state", "vjp", "vmap",
]  # fmt: skip

_Function = Callable[..., Any]
_Positions = int | tuple[int, ...]


class _Evaluation:
    """One call of a function, and its derivative for all of its arguments."""

    def __init__(self, caller: str, func: _Function, primals: Sequence[Any], has_aux: bool) -> None:
        self.caller, self.primals, self.aux = caller, tuple(primals), ()

        def on_leaves(leaves: list[Tensor]) -> list[Tensor]:
            self.output = func(*tree_unflatten(leaves, tree_structure(self.primals)))
            if has_aux:
                if not (isinstance(self.output, tuple) and len(self.output) == 2):
                    raise RuntimeError(f"{caller}: with has_aux, func must return (output, aux)")
                self.output, self.aux = self.output[0], self.output[1:]
            check_tensors(f"{caller}: the results of func", tree_leaves(self.output), RuntimeError)
            return tree_leaves(self.output)

        check_tensors(f"{caller}: what is differentiated for", tree_leaves(primals), ValueError)
        forward = caller in ("jvp", "linearize", "jacfwd")
        self.linear = Linearization(
            caller, on_leaves, tree_leaves(primals), connected=is_grad_enabled(), forward=forward
        )
        self.is_recorded = is_grad_enabled() and is_watched(self.linear.outputs)
        if not self.is_recorded:
            self.output = tree_map(Tensor.detach, self.output)
        self.aux = tree_map(_without_dead_history, self.aux)

    def _product(self, multiply: _Function, name: str, vectors: Any, like: Any) -> list[Tensor]:
        name = f"{self.caller}: {name}"
        flat = broadcast_prefix(name, vectors, like)
        check_tensors(name, flat, RuntimeError)
        if len(flat) != len(tree_leaves(vectors)):
            raise RuntimeError(
                f"{name} must be {len(flat)} tensors, got {len(tree_leaves(vectors))}"
            )
        check_shapes(name, flat, tree_leaves(like))
        watched = self.is_recorded or any(v.requires_grad for v in flat)
        return multiply(flat, watched and is_grad_enabled())

    def pull_back(self, cotangents: Any) -> tuple[Any, ...]:
        product = self._product(self.linear.pull_back, "cotangents", cotangents, self.output)
        return tree_unflatten(product, tree_structure(self.primals))

    def push_forward(self, *tangents: Any) -> Any:
        product = self._product(self.linear.push_forward, "tangents", tangents, self.primals)
        return tree_unflatten(product, tree_structure(self.output))


def _without_dead_history(value: Any) -> Any:
    if not isinstance(value, Tensor) or (is_grad_enabled() and is_watched([value])):
        return value
    return value.detach()


def _transformation(
    caller: str, func: _Function, argnums: _Positions, has_aux: bool, finish: _Function
) -> _Function:
    """A function that evaluates `func`, and returns `finish(evaluation, select)`.

    `select` turns a tuple with an entry for each of `argnums` into what the user expects.
    """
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

        call = _Evaluation(caller, of_chosen, [args[i] for i in positions], has_aux)
        return finish(call, lambda entries: entries if isinstance(argnums, tuple) else entries[0])

    return transformed


def _gradient(call: _Evaluation) -> tuple[Any, ...]:
    if not isinstance(value := call.output, Tensor) or value.ndim:
        got = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else describe(value)
        raise RuntimeError(f"{call.caller}: func must return a 0-d tensor, not {got}")
    return call.pull_back(ones_like(value))


def _with_aux(result: Any, call: _Evaluation) -> Any:
    return (result, *call.aux) if call.aux else result


def grad(func: _Function, argnums: _Positions = 0, has_aux: bool = False) -> _Function:
    """The function that gives a scalar function's gradient for the arguments at `argnums`.

    >>> flow.func.grad(flow.func.grad(lambda x: x**3))(flow.tensor(2.0))
    tensor(12.)
    """

    def finish(call: _Evaluation, select: _Function) -> Any:
        return _with_aux(select(_gradient(call)), call)

    return _transformation("grad", func, argnums, has_aux, finish)


def grad_and_value(func: _Function, argnums: _Positions = 0, has_aux: bool = False) -> _Function:
    """Like `grad`, but its function gives the gradient and then what `func` returned.

    >>> flow.func.grad_and_value(flow.square)(flow.tensor(3.0))
    (tensor(6.), tensor(9.))
    """

    def finish(call: _Evaluation, select: _Function) -> Any:
        return select(_gradient(call)), _with_aux(call.output, call)

    return _transformation("grad_and_value", func, argnums, has_aux, finish)


def vjp(func: _Function, *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`func(*primals)`, and a function from a vector like that to its product with the Jacobian.

    >>> value, pull_back = flow.func.vjp(flow.square, flow.tensor([1.0, 2.0]))
    >>> pull_back(flow.ones(2))
    (tensor([2., 4.]),)
    """
    call = _Evaluation("vjp", func, primals, has_aux)
    return call.output, call.pull_back, *call.aux


def jvp(
    func: _Function, primals: Any, tangents: Any, *, strict: bool = False, has_aux: bool = False
) -> tuple[Any, ...]:
    """`func(*primals)`, and its Jacobian times `tangents`. It takes two backward passes.

    So a custom Function or a `no_grad` block on the way from an input is an error. With `strict`,
    so is an output that does not depend on the inputs.

    >>> flow.func.jvp(flow.square, (flow.tensor(3.0),), (flow.tensor(0.5),))
    (tensor(9.), tensor(3.))
    """
    if not (isinstance(primals, tuple) and isinstance(tangents, tuple)):
        raise RuntimeError("jvp: primals and tangents must be tuples, like a call's arguments")
    call = _Evaluation("jvp", func, primals, has_aux)
    if strict and not all(y.requires_grad for y in call.linear.outputs):
        raise RuntimeError("jvp: an output does not depend on the inputs, which strict forbids")
    return call.output, call.push_forward(*tangents), *call.aux


def linearize(func: _Function, *primals: Any) -> tuple[Any, _Function]:
    """`func(*primals)`, and a function that gives `jvp`'s product without calling `func` again.

    >>> value, push_forward = flow.func.linearize(flow.square, flow.tensor(3.0))
    >>> push_forward(flow.tensor(0.5))
    tensor(3.)
    """
    call = _Evaluation("linearize", func, primals, has_aux=False)
    return call.output, call.push_forward


def _jacobian(call: _Evaluation, select: _Function, by_columns: bool) -> Any:
    if any(x.is_complex() for x in (*call.linear.inputs, *call.linear.outputs)):
        raise RuntimeError(f"{call.caller}: inputs and outputs must be real; use view_as_real")
    rows = call.linear.jacobian(call.is_recorded, by_columns)
    blocks = [select(tree_unflatten(row, tree_structure(call.primals))) for row in rows]
    return _with_aux(tree_unflatten(blocks, tree_structure(call.output)), call)


def jacrev(
    func: _Function,
    argnums: _Positions = 0,
    *,
    has_aux: bool = False,
    chunk_size: int | None = None,
) -> _Function:
    """The function that gives a Jacobian, in a pass for each element of the results.

    `chunk_size` is only a hint.

    >>> flow.func.jacrev(flow.square)(flow.tensor([1.0, 2.0]))
    tensor([[2., 0.],
            [0., 4.]])
    """
    _check_chunk_size("jacrev", chunk_size)
    finish = functools.partial(_jacobian, by_columns=False)
    return _transformation("jacrev", func, argnums, has_aux, finish)


def jacfwd(
    func: _Function, argnums: _Positions = 0, has_aux: bool = False, *, randomness: str = "error"
) -> _Function:
    """Like `jacrev`, in a pass for each element of the arguments.

    `func` runs once, so every column sees the same random numbers.
    """
    check_choice("jacfwd: randomness", randomness, ("error", "same"), RuntimeError)
    finish = functools.partial(_jacobian, by_columns=True)
    return _transformation("jacfwd", func, argnums, has_aux, finish)


def hessian(func: _Function, argnums: _Positions = 0) -> _Function:
    """The function that gives the second derivatives.

    >>> flow.func.hessian(flow.prod)(flow.tensor([2.0, 3.0]))
    tensor([[0., 1.],
            [1., 0.]])
    """
    return jacrev(jacrev(func, argnums), argnums)


def _check_chunk_size(caller: str, size: int | None) -> None:
    if size is not None:
        check_positive(f"{caller}: chunk_size", as_int(f"{caller}: chunk_size", size), ValueError)


def _batch_in_front(value: Any, dim: int) -> Tensor:
    if not isinstance(value, Tensor):
        raise ValueError(f"vmap: {describe(value)} is no tensor, so its in_dims must be None")
    if not -value.ndim <= as_int("vmap: in_dims", dim) < value.ndim:
        raise ValueError(f"vmap: a tensor of shape {tuple(value.shape)} has no dimension {dim}")
    return value.movedim(dim, 0)


def _stacked(values: Sequence[Any], dim: int | None, size: int) -> Any:
    first = values[0]
    if dim is None:
        if isinstance(first, Tensor) and not all(x is first or x.equal(first) for x in values):
            raise ValueError("vmap: a result that differs between examples needs an out_dims")
        return first
    check_tensors("vmap: the results of func", values, ValueError)
    dim = canonical_dim(dim, first.ndim + 1, "vmap: out_dims")
    return stack(values, dim) if size else stack(values, dim).narrow(dim, 0, 0)


def _random_states() -> list[list[int]]:
    return [generator.get_state().tolist() for generator in (default_generator, gpu_generator)]


def vmap(
    func: _Function,
    in_dims: Any = 0,
    out_dims: Any = 0,
    randomness: str = "error",
    *,
    chunk_size: int | None = None,
) -> _Function:
    """The function that calls `func` on each slice along `in_dims`, and stacks the results.

    It is a loop in Python, and no faster than one; `chunk_size` is only a hint. An argument whose
    `in_dims` is None is passed whole. `randomness` says whether the slices get "different" random
    numbers from the default generator or the "same", or drawing any is an "error".

    >>> flow.func.vmap(flow.dot, (0, None))(flow.eye(2), flow.tensor([3.0, 4.0]))
    tensor([3., 4.])
    """
    check_choice("vmap: randomness", randomness, ("error", "different", "same"), RuntimeError)
    _check_chunk_size("vmap", chunk_size)

    @functools.wraps(func, updated=())
    def looped(*args: Any, **kwargs: Any) -> Any:
        leaves = tree_leaves(args)
        dims = enumerate(broadcast_prefix("vmap: in_dims", in_dims, args))
        batches = {i: _batch_in_front(leaves[i], dim) for i, dim in dims if dim is not None}
        if len(sizes := sorted({len(batch) for batch in batches.values()})) != 1:
            raise ValueError(f"vmap: the mapped dimensions must have one size, got {sizes}")
        if not sizes[0]:  # One made-up example shows what the results look like.
            batches = {i: x.new_ones((1, *x.shape[1:])) for i, x in batches.items()}
        results, start, rewind = [], _random_states(), saved_defaults()
        for example in range(sizes[0] or 1):
            if randomness == "same":
                rewind()
            sliced = [batches[i][example] if i in batches else x for i, x in enumerate(leaves)]
            results.append(func(*tree_unflatten(sliced, tree_structure(args)), **kwargs))
        if randomness == "error" and _random_states() != start:
            raise RuntimeError('vmap: func is random; pass randomness="different" or "same"')
        single = isinstance(results[0], Tensor) and isinstance(out_dims, tuple)
        places = broadcast_prefix("vmap: out_dims", out_dims, results[:1] if single else results[0])
        columns = zip(*map(tree_leaves, results), strict=True)
        stacked = [_stacked(x, dim, sizes[0]) for x, dim in zip(columns, places, strict=True)]
        return tree_unflatten(stacked, tree_structure(results[0]))

    return looped


def stack_module_state(models: Sequence[Module]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The parameters, and the buffers, of like models, stacked into new leaves for `vmap`.

    >>> parameters, buffers = flow.func.stack_module_state([nn.Linear(3, 2) for _ in range(5)])
    >>> parameters["weight"].shape
    rillflow.Size([5, 2, 3])
    """
    if len({(type(model), model.training) for model in models}) != 1:
        raise RuntimeError(
            "stack_module_state: needs one or more models, all of one class and in one mode"
        )

    def joined(states: list[dict[str, Any]]) -> dict[str, Tensor]:
        if any(state.keys() != states[0].keys() for state in states):
            raise RuntimeError("stack_module_state: the models' tensors must have the same names")
        return {
            name: stack([state[name].detach() for state in states]).requires_grad_(x.requires_grad)
            for name, x in states[0].items()
        }

    parameters = joined([dict(model.named_parameters()) for model in models])
    return parameters, joined([dict(model.named_buffers()) for model in models])
