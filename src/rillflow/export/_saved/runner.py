"""Running a program many times. Its nodes are checked and resolved once for each set of sizes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rillflow._core.device import CPU, Device, usable_device
from rillflow._core.dispatch.errors import named
from rillflow._core.modes import modes, switched
from rillflow._core.sizes import hint
from rillflow._core.tensor import Tensor
from rillflow._ops.random.generator import default_generator
from rillflow.autograd.function import Function
from rillflow.export._capture import interpreter
from rillflow.export._capture.expressions import Expr, evaluate
from rillflow.export._capture.ir import Draw, Node, Program, Value, mapped
from rillflow.export._capture.tracer import place_of
from rillflow.export._saved.checking import check_nodes

_MOST_SCHEDULES = 32


class Misfit(RuntimeError):
    """The program was not captured for such arguments or weights. Nothing has run."""


class _MisfitArguments(Misfit, TypeError):
    pass


class _Step(NamedTuple):
    function: Callable[..., Any]
    operands: list[int]
    results: list[int]
    dead: list[int]
    node: Node


class _Schedule(NamedTuple):
    """Operands and results are positions in `slots`, which begin with the weights and inputs."""

    slots: list[Any]
    draws: dict[Draw, int]
    steps: list[_Step]
    kept: list[int]
    sizes: dict[str, int]


class _LostGradient(Function):
    @staticmethod
    def forward(ctx: Any, cause: str, x: Tensor, *sources: Tensor) -> Tensor:
        ctx.cause = cause
        return x.clone()

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        raise RuntimeError(f"backward: the program lacks the gradient of {ctx.cause}")


def _are_tied(a: Tensor, b: Tensor) -> bool:
    """Equal values do for tensors without gradients, since `to` copies each buffer apart."""
    if a is b or place_of(a) == place_of(b):
        return True
    is_alike = (a.dtype, a.device) == (b.dtype, b.device)
    return is_alike and not (a.requires_grad or b.requires_grad) and a.equal(b)


@dataclass(eq=False)
class Runner:
    program: Program
    examples: dict[str, int]
    """The sizes that it was captured for."""
    devices: list[str]
    """Where each weight and then each input was."""
    lost_gradient: str | None = None
    """What keeps it from being differentiated."""
    is_checked: bool = False
    """Whether it comes from a file, so that its nodes are checked at each new size."""
    ties: dict[str, str] = field(default_factory=dict)
    """For each member that it reads under another name, that name."""
    _schedules: dict[Any, _Schedule] = field(default_factory=dict, repr=False)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_schedules": {}}

    def __str__(self) -> str:
        return str(self.program)

    def note_ties(self, members: Mapping[str, Tensor]) -> None:
        read = [x.name for x in self.program.weights.values() if x.name and x.name in members]
        names = {place_of(members[name]): name for name in read}
        others = ((name, place_of(x)) for name, x in members.items() if not x._spec.kind)
        self.ties = {name: names[x] for name, x in others if x in names and name != names[x]}

    def broken_tie(self, members: Mapping[str, Tensor]) -> str | None:
        for name, read in self.ties.items():
            if name in members and read in members and not _are_tied(members[name], members[read]):
                return f"{name} must stay tied to {read}, as it was captured"
        return None

    def suits(self, members: Mapping[str, Tensor]) -> bool:
        """Whether these have the shapes, dtypes and ties of the weights of their names."""
        pairs = (
            (value, members.get(x.name or "", x.tensor))
            for value, x in self.program.weights.items()
        )
        fits = all(x.shape == value.shape and x.dtype is value.dtype for value, x in pairs)
        return fits and not self.broken_tie(members)

    def _sizes(self, inputs: Sequence[Tensor]) -> dict[str, int]:
        program = self.program
        try:
            return interpreter.bind(program, inputs)
        except RuntimeError as error:
            reasons = {
                f". Dimension {dim} of {name} is fixed, since {reason}": None
                for name, value, x in zip(program.input_names, program.inputs, inputs, strict=True)
                for dim, (size, given) in enumerate(zip(value.shape, x.shape, strict=False))
                if (reason := program.fixed.get(f"{name}_{dim}")) and size != hint(given)
            }
            raise Misfit(f"{error}{''.join(reasons)}") from None

    def _schedule(self, weights: Sequence[Tensor], inputs: Sequence[Tensor]) -> _Schedule:
        program, sizes = self.program, self._sizes(inputs)
        for (value, weight), x in zip(program.weights.items(), weights, strict=True):
            if (given := Value(tuple(x.shape), x.dtype)).shape != value.shape or (
                x.dtype is not value.dtype
            ):
                raise Misfit(f"{weight.name} must stay {value}, as it was captured, got {given}")
        if self.is_checked:
            check_nodes(program, {name: hint(size) for name, size in sizes.items()})
        pairs = list(zip(self.devices, [*weights, *inputs], strict=True))[::-1]
        pairs.sort(key=lambda pair: pair[1].ndim > 0)  # A 0-d tensor may have stayed on the CPU.
        moves = {old: x.device for old, x in pairs}
        places = {x: i for i, x in enumerate([*program.weights, *program.inputs])}
        slots, draws, steps = [None] * len(places), dict[Draw, int](), []

        def resolved(x: Any) -> Any:
            if type(x) is Device:
                return moves.get(str(x)) or usable_device(x)
            return evaluate(x, sizes) if type(x) is Expr else x

        def slot(x: Any) -> int:
            table: dict[Any, int] | None = {Value: places, Draw: draws}.get(type(x))  # type: ignore[assignment]
            if table is not None and x in table:
                return table[x]
            if table is not None:
                table[x] = len(slots)
            slots.append(resolved(x) if table is None else None)
            return len(slots) - 1

        last_use = {x: node for node in program.nodes for x in (*node.results, *node.values)}
        last_use |= dict.fromkeys(program.kept)  # type: ignore[arg-type]
        for node in program.nodes:
            attrs = {key: mapped(resolved, x) for key, x in node.attrs.items()}
            function = functools.partial(interpreter._function(node.op), **attrs)
            operands, results = list(map(slot, node.operands)), list(map(slot, node.results))
            dead = [places[x] for x in (*node.values, *node.results) if last_use[x] is node]
            steps.append(_Step(function, operands, results, dead, node))
        return _Schedule(slots, draws, steps, [places[x] for x in program.kept], sizes)

    def _computed(self, schedule: _Schedule, known: Sequence[Tensor]) -> list[Tensor]:
        slots = [*known, *schedule.slots[len(known) :]]
        numbers = sorted({draw.number for draw in schedule.draws})
        words = {number: default_generator._next_draw(CPU) for number in numbers}
        for draw, position in schedule.draws.items():
            slots[position] = words[draw.number][draw.word]
        with switched(autocast=None):
            for function, operands, results, dead, node in schedule.steps:
                try:
                    made = function(*[slots[i] for i in operands])
                except (RuntimeError, IndexError, ValueError) as error:
                    named(error, node.origin.operator)
                    error.add_note(f"The call was captured at {node.origin.line}.")
                    raise
                if isinstance(made, Tensor):
                    slots[results[0]] = made
                else:
                    for position, x in zip(results, made, strict=True):
                        slots[position] = x
                for position in dead:
                    slots[position] = None
        return [slots[i] for i in schedule.kept]

    def __call__(
        self, members: Mapping[str, Tensor], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        """`members` take the place of the weights of their names."""
        program = self.program
        try:
            inputs = interpreter.inputs_among(program, args, kwargs)
        except (TypeError, RuntimeError) as error:
            raise _MisfitArguments(error) from None
        if reason := self.broken_tie(members):
            raise Misfit(reason)
        weights = [members.get(name or "", x) for x, name in program.weights.values()]
        if members:  # The constants follow a module that has moved.
            weights = self._gathered(weights, members)
        known = [*weights, *inputs]
        if modes.tracer is not None:
            schedule = self._schedule(weights, inputs)
        elif (schedule := self._schedules.get(key := tuple([x._spec for x in known]))) is None:  # type: ignore[assignment]
            if len(self._schedules) >= _MOST_SCHEDULES:
                self._schedules.clear()
            schedule = self._schedules[key] = self._schedule(weights, inputs)
        written = self._written(known)
        if written and modes.grad:  # The backward pass may need what they hold now.
            known = [x.clone() if any(x is y for y in written) else x for x in known]
        kept, taken = self._computed(schedule, known), {x._storage for x in known}
        sources = [x for x in known if x.requires_grad] if self.lost_gradient and modes.grad else []
        for position, x in enumerate(kept):
            if sources and (x.is_floating_point() or x.is_complex()):
                kept[position] = _LostGradient.apply(self.lost_gradient, x.detach(), *sources)
            elif x._storage in taken or x._spec.is_expanded:
                kept[position] = x.clone()
            taken.add(x._storage)
        tensors = iter(kept)
        leaves = [
            next(tensors) if type(x) is Value else evaluate(x, schedule.sizes)
            for x in program.results
        ]
        for target, new in zip(written, tensors, strict=True):
            is_input = any(target is x for x in inputs) and not (
                target.is_leaf and target.requires_grad
            )
            with switched(grad=modes.grad and is_input):
                target.copy_(new)
        return program.result_tree.unflatten(leaves)

    def _gathered(self, weights: list[Tensor], members: Mapping[str, Tensor]) -> list[Tensor]:
        named_ones = [x.name in members for x in self.program.weights.values()]
        if all(named_ones):
            return weights
        triples = list(zip(self.devices, weights, named_ones, strict=False))
        moves = {old: x.device for old, x, is_named in reversed(triples) if is_named}
        for position, (value, weight) in enumerate(self.program.weights.items()):
            old, x, is_named = triples[position]
            if not is_named and moves.get(old, x.device) is not x.device:
                weights[position] = x.to(moves[old])
                self.program.weights[value] = weight._replace(tensor=weights[position])
        return weights

    def _written(self, known: Sequence[Tensor]) -> list[Tensor]:
        if not (program := self.program).updates:
            return []
        tensors = dict(zip([*program.weights, *program.inputs], known, strict=True))
        written, storages = [tensors[x] for x in program.updates], [x._storage for x in known]
        if any(storages.count(x._storage) > 1 for x in written):
            raise Misfit("a tensor that the program writes must not share another's memory")
        return written
