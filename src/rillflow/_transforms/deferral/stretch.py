"""A stretch: the deferred calls between two flushes, and the two ways to run them."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from rillflow._core.dispatch.call import Call
from rillflow._core.modes import default_modes, settings, switched
from rillflow._core.spec import Shape, Spec
from rillflow._core.storage import Storage
from rillflow._core.symbolic import SymbolicScalar, Tape
from rillflow._core.tensor import Tensor, assemble
from rillflow._graph.ir import Program
from rillflow._transforms.deferral.storages import Claimed, Lost, Pending, untrapped
from rillflow._transforms.tracing import GraphTracer

Window: TypeAlias = tuple[Spec, Storage, int]
"""A tensor's spec, storage and offset."""

Place: TypeAlias = int | tuple[int, int] | None
"""The number of an input; or that of a result, and an offset in it; or None for no tensor."""

Step: TypeAlias = tuple[Call, tuple[Place, ...], tuple[tuple[Place, Shape], ...]]
"""A call, its operands, and the targets that it writes, with their strides."""


class Stretch:
    """Its `steps` name no memory and no number, so equal work gives equal steps.

    Each window on existing memory is an input of its own, which keeps offsets out of the steps.
    Memory that is written has only one, so inputs never alias where it matters.
    """

    __slots__ = (
        "claims", "held_bytes", "inputs", "is_inference", "numbers", "results", "steps", "written",
    )  # fmt: skip

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.inputs: dict[Window, int] = {}
        self.numbers: list[Any] = []
        self.results: list[weakref.ref[Storage]] = []
        """Those that die before the flush need never be stored."""
        self.claims: dict[Storage, int] = {}
        """The inputs' storages, and how many windows each has."""
        self.written: set[Storage] = set()
        self.held_bytes = 0
        self.is_inference = False

    def outputs(self) -> dict[int, Storage]:
        """The results that are still alive, by their numbers."""
        return {i: x for i, reference in enumerate(self.results) if (x := reference()) is not None}

    def arrays(self) -> list[np.ndarray]:
        """The inputs' elements. Only a flush may ask."""
        arrays = []
        storage: Any
        for spec, storage, offset in self.inputs:
            is_whole = spec is storage.spec and not offset
            arrays.append(storage.held if is_whole else _window(storage, spec, offset))
        return arrays

    def release(self) -> None:
        for storage in self.claims:
            storage.__class__ = Storage

    def finish(self, outputs: Sequence[Storage], run: Callable[[], Sequence[np.ndarray]]) -> None:
        """Give the outputs what `run` computes, and take all traps away."""
        try:
            for storage, array in zip(outputs, run(), strict=True):
                storage.hold(array)
                storage.__class__ = Storage
                if not settings.private_layout and storage.is_private:
                    storage.rewrite()
        except BaseException:
            for storage in (x for x in outputs if type(x) is Pending):
                storage.__class__ = Lost
            raise
        finally:
            self.release()

    def _calls(
        self, inputs: Sequence[Tensor], numbers: Sequence[Any], results: Sequence[Any]
    ) -> Iterator[tuple[Call, list[Any], list[Tensor]]]:
        """Each step on other tensors. The caller adds its results' storages to `results`."""
        supply = iter(numbers)

        def operand(place: Place, spec: Any) -> Any:
            if isinstance(place, tuple):
                return assemble(spec, results[place[0]], place[1], [0])
            return (spec and next(supply)) if place is None else inputs[place]

        for call, places, written in self.steps:
            targets = [
                operand(place, spec.restrided(spec.shape, strides))
                for (place, strides), spec in zip(written, call.results, strict=False)
            ]
            yield call, list(map(operand, places, call.operands)), targets

    def run_stepwise(self, outputs: Sequence[int]) -> list[np.ndarray]:
        """Run each kernel as eager mode would have."""
        kept, results = set(outputs), list[Any]()
        last_uses = {number: i for i, step in enumerate(self.steps) for number in _results_in(step)}
        inputs: list[Tensor] = [assemble(*window, [0]) for window in self.inputs]
        with default_modes():
            for i, arguments in enumerate(self._calls(inputs, self.numbers, results)):
                count = len(results)
                results += run_now(*arguments)
                for number in (*_results_in(self.steps[i]), *range(count, len(results))):
                    if last_uses.get(number, i) == i and number not in kept:
                        results[number] = None
        return [results[number].array for number in outputs]

    def trace(self, outputs: Sequence[int]) -> Program:
        """The stretch as a program, whose symbolic scalars are its `numbers`."""
        tracer, tape, results = GraphTracer(), Tape(), list[Storage]()
        values = [tracer.input(spec.preserved()) for spec, _, _ in self.inputs]
        inputs = list(map(tracer.tensor_for, values))
        numbers = [SymbolicScalar(tape, i) for i in range(len(self.numbers))]
        with switched(tracer=tracer, grad=False):
            for call, operands, targets in self._calls(inputs, numbers, results):
                returned = call.primitive(*operands, **call.attrs)
                made = list(map(tracer.read, (returned,) if call.single else returned))
                for target, value in zip(targets, made, strict=False):
                    tracer.write(target, value)
                if not targets:
                    results += (x._storage for x in map(tracer.tensor_for, made, call.results))
        program = tracer.program
        program.outputs = [tracer.read_storage(results[number]) for number in outputs]
        program.updates = {
            value: tracer.read(x)
            for value, x in zip(values, inputs, strict=True)
            if tracer.is_written(x._storage, value)
        }
        return program


def _results_in(step: Step) -> list[int]:
    places = (*step[1], *(place for place, _ in step[2]))
    return [place[0] for place in places if isinstance(place, tuple)]


def _window(storage: Claimed, spec: Spec, offset: int) -> np.ndarray:
    if storage.layout is not None:
        Storage.admit(storage, spec, offset)
    return untrapped(storage).window(spec, offset)


def run_now(call: Call, operands: Sequence[Any], targets: Sequence[Tensor]) -> list[Storage]:
    """Run a call's own kernel, and give the storages of its new results."""
    if targets:
        Call.run_into(call, targets, operands)
        return []
    made = Call.run(call, operands)
    return [made._storage] if call.single else [x._storage for x in made]
