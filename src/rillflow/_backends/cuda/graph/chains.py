"""A fused node's steps, as formulas on registers.

Each step converts its operands and rounds its results as its own kernel would, so a chain of
pointwise steps has eager mode's bits. One step may be a *core*, which is a norm's reduction.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

from rillflow._backends.cuda.buffers import Buffer, Number
from rillflow._backends.cuda.commands import CommandList
from rillflow._backends.cuda.kernels.elementwise import number_as, results_for
from rillflow._backends.cuda.mapping import map_elements
from rillflow._backends.elements import as_stored
from rillflow._backends.formulas import Attrs, Formula
from rillflow._codegen import vector_math
from rillflow._codegen.language import Value, rounded
from rillflow._core.dispatch.primitive import Primitive
from rillflow._core.dtype import DType
from rillflow._core.spec import Shape, Spec

Key: TypeAlias = int
"""A register, or its inverse for a vector that has an element for each channel."""


class Step(NamedTuple):
    primitive: Primitive[Any]
    formula: Formula | None
    """None for the core."""
    attrs: Attrs
    numbers: DType | None
    """What the numbers among its arguments are converted to."""
    arguments: tuple[Key, ...]
    results: tuple[int, ...]
    dtypes: tuple[DType, ...]


Steps: TypeAlias = tuple[Step, ...]


class Chain(NamedTuple):
    """Operands fill the first registers, and the steps' results the following ones."""

    steps: Steps
    outputs: tuple[int, ...]
    specs: tuple[Spec, ...]
    """Those of the steps' results."""
    order: Shape | None
    """The order of dimensions that one of its copies chose, in which a view is likely to follow."""

    def __str__(self) -> str:
        return " > ".join(step.primitive.name for step in self.steps)


def made_by(steps: Iterable[Step]) -> list[int]:
    return [register for step in steps for register in step.results]


def inputs_of(steps: Sequence[Step]) -> tuple[Key, ...]:
    made = made_by(steps)
    return tuple({key: None for step in steps for key in step.arguments if key not in made})


def evaluate(steps: Steps, known: dict[Key, Any]) -> dict[Key, Any]:
    """Add the results of pointwise steps to the known values."""
    for _, formula, attrs, _, arguments, results, dtypes in steps:
        assert formula is not None
        made = formula(vector_math, *(known[key] for key in arguments), **dict(attrs))
        stored = map(as_stored, made if isinstance(made, tuple) else [made], dtypes)
        known.update(zip(results, map(rounded, stored), strict=True))
    return known


def _chain(*values: Value, steps: Steps, outputs: tuple[int, ...]) -> tuple[Value, ...]:
    known = evaluate(steps, dict(zip(inputs_of(steps), values, strict=True)))
    return tuple(known[register] for register in outputs)


class Registers:
    """The buffers and numbers of a chain's registers, while its commands are written."""

    def __init__(
        self, commands: CommandList, chain: Chain, operands: Sequence[Any], into: Sequence[Buffer]
    ) -> None:
        self.commands, self.chain = commands, chain
        self.held: dict[int, Any] = dict(enumerate(operands))
        self.held.update(zip(chain.outputs, into, strict=False))
        self.specs = dict(enumerate(chain.specs, len(operands)))
        self.ndim = max(spec.ndim for spec in chain.specs)
        for step in chain.steps:
            for key in step.arguments:
                if step.numbers and type(number := self.held.get(key)) is Number:
                    self.held[key] = number_as(number, step.numbers)

    def __getitem__(self, key: Key) -> Any:
        if key >= 0 or self.held[~key] is None:
            return self.held[max(key, ~key)]
        vector, rest = self.held[~key], self.ndim - 2
        return vector.view((*vector.shape, *[1] * rest), (*vector.strides, *[0] * rest))

    def allocate(self, registers: Iterable[int], like: Sequence[Any]) -> None:
        """Give memory to those that have none. They lie as the operands in `like` do."""
        for register in registers:
            if register not in self.held:
                spec, order = self.specs[register], self.chain.order
                if order is not None and len(order) == spec.ndim:
                    self.held[register] = self.commands.empty(spec.shape, spec.dtype, order)
                else:
                    same = [x for x in like if type(x) is Buffer and x.shape == spec.shape]
                    (self.held[register],) = results_for(self.commands, [spec], same)

    def launch(self, steps: Steps, wanted: Collection[int] = ()) -> None:
        """Run pointwise steps as one kernel, which stores the chain's outputs and the `wanted`."""
        if outputs := tuple(x for x in made_by(steps) if x in self.chain.outputs or x in wanted):
            operands = [self[key] for key in inputs_of(steps)]
            self.allocate(outputs, operands)
            results = [self.held[register] for register in outputs]
            map_elements(self.commands, _chain, results, *operands, steps=steps, outputs=outputs)
