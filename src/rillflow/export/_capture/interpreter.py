"""Running a captured program on our own primitives.

They check their arguments as they do in eager mode, and work with autograd and under any tracer.
So a program can be trained, compiled, or captured again.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rillflow._core.checks import describe
from rillflow._core.device import CPU
from rillflow._core.dispatch.errors import named
from rillflow._core.dispatch.primitive import PRIMITIVES
from rillflow._core.modes import switched
from rillflow._core.spec import MemoryFormat
from rillflow._core.tensor import Tensor
from rillflow._ops.random.generator import default_generator
from rillflow.export._capture import expressions
from rillflow.export._capture.expressions import Expr, polynomial
from rillflow.export._capture.ir import Draw, Node, Program, Value, mapped


def _fresh(x: Tensor) -> Tensor:
    return x.clone(memory_format=MemoryFormat.contiguous_format)


def _strided(x: Tensor, *, shape: Any, strides: Any, offset: int) -> Tensor:
    return x.as_strided(shape, strides, offset)


def _update(x: Tensor, new: Tensor, *, view: str, **attrs: Any) -> Tensor:
    function = _strided if view == "as_strided" else PRIMITIVES[view]
    function(x := _fresh(x), **attrs).copy_(new)
    return x


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "view": lambda x, shape: x.reshape(shape),
    "view_dtype": lambda x, dtype: _fresh(x).view(dtype),
    "as_strided": lambda x, **attrs: _strided(_fresh(x), **attrs),
    "update": _update,
    "detach": lambda x: x.detach(),
}


def _function(op: str) -> Callable[..., Any]:
    return _FUNCTIONS.get(op) or PRIMITIVES[op]


def evaluate(
    nodes: Sequence[Node],
    known: Mapping[Value, Tensor],
    sizes: Mapping[str, int],
    wanted: Sequence[Value],
) -> list[Tensor]:
    """Compute the `wanted` values. They may be views of the `known` ones."""
    tensors, draws, numbers = dict(known), dict[int, Any](), dict[Expr, Any]()
    last_use = {x: node for node in nodes for x in node.values} | dict.fromkeys(wanted)

    def resolved(x: Any) -> Any:
        if type(x) is Value:
            return tensors[x]
        if type(x) is Expr:
            if x not in numbers:
                numbers[x] = expressions.evaluate(x, sizes)
            return numbers[x]
        if type(x) is Draw:
            if x.number not in draws:
                draws[x.number] = default_generator._next_draw(CPU)
            return draws[x.number][x.word]
        return x

    with switched(autocast=None):
        for node in nodes:
            attrs = {key: mapped(resolved, x) for key, x in node.attrs.items()}
            try:
                results = _function(node.op)(*map(resolved, node.operands), **attrs)
            except (RuntimeError, IndexError, ValueError) as error:
                named(error, node.origin.operator)
                error.add_note(f"The call was captured at {node.origin.line}.")
                raise
            results = [results] if isinstance(results, Tensor) else results
            tensors.update(zip(node.results, results, strict=False))
            for x in node.values:
                if last_use[x] is node:
                    tensors.pop(x, None)
    return [tensors[x] for x in wanted]


def sources(program: Program) -> dict[str, tuple[int, int, int, int]]:
    """For each named size: an input, its dimension, and the `a` and `b` of `a*name + b` there."""
    found: dict[str, tuple[int, int, int, int]] = {}
    for position, x in enumerate(program.inputs):
        for dim, size in enumerate(x.shape):
            terms = polynomial(size)
            offset = terms.pop((), 0)
            match list(terms.items()):
                case [((Expr(op="size", args=(name,)),), factor)]:
                    found.setdefault(name, (position, dim, factor, offset))
    return found


def check_sizes(program: Program, sizes: Mapping[str, int]) -> None:
    """Raise unless the program is right at these sizes."""
    for name, (low, high) in program.ranges.items():
        if not low <= sizes[name] <= high:
            raise RuntimeError(f"{name} must be from {low} to {high}, got {sizes[name]}")
    for holds, line, _ in program.conditions:
        if not expressions.evaluate(holds, sizes):
            given = ", ".join(f"{name} = {sizes[name]}" for name in sorted(holds.names))
            raise RuntimeError(
                f"the program holds only where {holds}, as the code decided at {line}; got {given}"
            )


def bind(program: Program, inputs: Sequence[Tensor]) -> dict[str, int]:
    """The named sizes of these inputs, which must suit the program."""
    triples = list(zip(program.input_names, program.inputs, inputs, strict=True))

    def check(name: str, value: Value, x: Tensor, fits: bool) -> None:
        if not fits:
            raise RuntimeError(f"{name} must be {value}, got {Value(tuple(x.shape), x.dtype)}")

    for name, value, x in triples:
        check(name, value, x, x.ndim == len(value.shape) and x.dtype is value.dtype)
    sizes = {
        name: (inputs[position].shape[dim] - offset) // factor
        for name, (position, dim, factor, offset) in sources(program).items()
    }
    for name, value, x in triples:
        check(name, value, x, x.shape == tuple(expressions.evaluate(n, sizes) for n in value.shape))
    check_sizes(program, sizes)
    return sizes


def run_flat(
    program: Program, inputs: Sequence[Tensor], weights: Mapping[Value, Tensor] | None = None
) -> list[Any]:
    """The leaves of the result. Like the function, it writes to its inputs and its weights."""
    sizes = bind(program, inputs)
    known = {x: weight.tensor for x, weight in program.weights.items()} | dict(weights or {})
    known.update(zip(program.inputs, inputs, strict=True))
    for written in program.updates:
        if sum(x._storage is known[written]._storage for x in known.values()) > 1:
            raise RuntimeError("a tensor that the program writes must not share another's memory")
    taken, kept = {x._storage for x in known.values()}, []
    for x in evaluate(program.nodes, known, sizes, program.kept):
        kept.append(x.clone() if x._storage in taken or x._spec.is_expanded else x)
        taken.add(x._storage)
    tensors = iter(kept)
    results = [
        next(tensors) if type(x) is Value else expressions.evaluate(x, sizes)
        for x in program.results
    ]
    with switched(grad=False):
        for written in program.updates:
            known[written].copy_(next(tensors))
    return results


def inputs_among(program: Program, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
    """The tensors among arguments that are nested like the examples, and equal to the others."""
    try:
        leaves = program.argument_tree.flatten_up_to((tuple(args), dict(kwargs)))
    except ValueError as error:
        raise TypeError(f"the arguments must be nested like the examples: {error}") from None
    for example, x in zip(program.arguments, leaves, strict=True):
        if type(example) is Value:
            if not isinstance(x, Tensor):
                raise TypeError(f"an argument must be a tensor, {example}, not {describe(x)}")
        elif x is not example and (type(x) is not type(example) or x != example):
            raise RuntimeError(f"an argument was fixed as {describe(example)}, got {describe(x)}")
    return [x for x in leaves if isinstance(x, Tensor)]


def run(
    program: Program,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    weights: Mapping[Value, Tensor] | None = None,
) -> Any:
    """Call a program as its function was called. `weights` take the place of its own."""
    inputs = inputs_among(program, args, kwargs or {})
    return program.result_tree.unflatten(run_flat(program, inputs, weights))
