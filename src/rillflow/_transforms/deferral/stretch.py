"""A stretch: the deferred calls between two flushes, and the two ways to run them."""

from __future__ import annotations

import collections
import contextlib
import ctypes
import itertools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from rillflow._codegen.methods import allocator
from rillflow._core.dispatch.call import Call
from rillflow._core.modes import default_modes, modes, settings, switched
from rillflow._core.spec import Spec
from rillflow._core.storage import UNDECIDED, Storage
from rillflow._core.symbolic import SymbolicScalar, Tape
from rillflow._core.tensor import Tensor, assemble
from rillflow._graph.ir import Program
from rillflow._transforms.deferral.storages import Claimed, Lost, Pending, untrapped
from rillflow._transforms.tracing import GraphTracer

Window: TypeAlias = tuple[Spec, Storage, int]
"""A tensor's spec, storage and offset."""

MOST_CALLS = 2**13
MOST_HELD_BYTES = 2**28
"""Inputs stay alive until the flush, where eager mode might have freed them."""

_RESULTS = 2**20
"""More than a stretch has. A window on a result is its number, plus this many times its offset."""

_new_pending = allocator(Pending)
_untrack = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("PyObject_GC_UnTrack", ctypes.pythonapi))
"""The collector would clear a result's weak reference before the finalizers that may read it."""


class Refused(Exception):
    """A call cannot join a stretch. If there is a reason, it can join the next one."""


class Step(NamedTuple):
    """A tensor is its spec and its *place*: an input's number, inverted, or a result's window."""

    call: Call
    operands: list[tuple[int | None, Spec | None]]
    targets: list[tuple[int | None, Spec | None]]

    @property
    def results_used(self) -> list[int]:
        places = (place for place, _ in (*self.operands, *self.targets))
        return [place % _RESULTS for place in places if place is not None and place >= 0]


class Stretch:
    """Its `words` name no memory and no number, so equal work gives equal words.

    Each window on existing memory is an input of its own, which keeps offsets out of the words.
    Memory that is written has only one, so inputs never alias where it matters.
    """

    __slots__ = (
        "_aliased", "_places", "calls", "held_bytes", "inputs", "is_closed", "is_inference",
        "numbers", "results", "thread", "words", "written",
    )  # fmt: skip

    def __init__(self) -> None:
        self.words: list[Any] = []
        """The steps, laid flat. The collector would walk tuples, and they are slow to compare."""
        self.inputs: list[Window] = []
        self.numbers: list[Any] = []
        self.results: list[weakref.ref[Storage]] = []
        """Those that die before the flush need never be stored."""
        self.written: set[Storage] = set()
        self._places: dict[Window, int] = {}
        self._aliased: set[Storage] = set()
        self.calls = self.held_bytes = self.thread = 0
        self.is_closed = self.is_inference = False

    # Filling it.

    def add(self, call: Any, operands: Sequence[Any], targets: Sequence[Window]) -> list[Storage]:
        if not self.calls:
            self.is_inference = not modes.grad and modes.backward is None
            self.thread = threading.get_ident()
        elif self.calls >= MOST_CALLS or self.held_bytes > MOST_HELD_BYTES:
            raise Refused("the graph is full")
        words: list[Any] = [call]
        numbers: tuple[Any, ...] = ()
        for x in operands:
            if type(x) is tuple:
                if type(storage := x[1]) is Pending:
                    words.append(storage.number + _RESULTS * x[2])
                else:
                    words.append(self._places.get(x) or self._claim(x))
            elif x is not None:
                if type(x) is int and not -(2**63) <= x < 2**63:  # Its kernel may refuse it.
                    raise Refused
                numbers += (x,)
        made: list[Any] = []
        references = []
        if targets:
            # An operand that a write would spoil is a copy, with other strides than the call's.
            words.append(tuple([x[0].strides for x in (*operands, *targets) if type(x) is tuple]))
            words += map(self._target, targets)
        else:
            for spec in call.results:
                _untrack(result := _new_pending())
                result.number, result.spec = len(self.results) + len(made), spec
                result.layout, result.exported, result.writes = UNDECIDED, False, 0
                made.append(result)
                references.append(weakref.ref(result))
        if self.is_closed:  # A signal handler flushed it. None can run from here to the return.
            self.release()
            raise Refused
        self.words += words
        self.results += references
        self.numbers += numbers
        self.calls += 1
        self.held_bytes += call.backlog
        return made

    def _claim(self, window: Window) -> int:
        spec, storage, _ = window
        if storage.exported:  # NumPy or another process could use it unseen.
            raise Refused
        if type(storage) is not Storage:
            if type(storage) is not Claimed:
                raise Refused
            if storage in self.written:
                raise Refused("written memory is used through another view")
            self._aliased.add(storage)
        self.inputs.append(window)
        storage.__class__ = Claimed
        self.held_bytes += spec.numel * spec.dtype.itemsize
        place = self._places[window] = -len(self.inputs)
        return place

    def _target(self, window: Window) -> int:
        if type(storage := window[1]) is Pending:
            return storage.number + _RESULTS * window[2]
        place = self._places.get(window) or self._claim(window)
        if storage in self._aliased:
            raise Refused("memory is written that was read through another view")
        self.written.add(storage)
        return place

    # Flushing it.

    def outputs(self) -> dict[int, Storage]:
        """The results that are still alive, by their numbers."""
        return {i: x for i, reference in enumerate(self.results) if (x := reference()) is not None}

    def arrays(self) -> list[np.ndarray]:
        """The inputs' elements."""
        inputs: list[Any] = self.inputs
        return [
            x.held if spec is x.spec and not offset else _window(x, spec, offset)
            for spec, x, offset in inputs
        ]

    def release(self) -> None:
        for _, storage, _ in self.inputs:
            storage.__class__ = Storage

    def _steps(self) -> list[Step]:
        steps: list[Step] = []
        take = (words := collections.deque(self.words)).popleft
        while words:
            call = take()
            tensors = [(None if not x or x.is_number else take(), x) for x in call.operands]
            if words and type(words[0]) is tuple:
                strides = iter(take())
                tensors += [(take(), x) for x in call.results]
                tensors = [
                    (place, x if place is None else x.restrided(x.shape, next(strides)))
                    for place, x in tensors
                ]
            steps.append(Step(call, tensors[: len(call.operands)], tensors[len(call.operands) :]))
        return steps

    def finish(self, outputs: Sequence[Any], run: Callable[[], Sequence[np.ndarray]]) -> None:
        """Give the outputs what `run` computes, and take all traps away."""
        try:
            for storage, array in zip(outputs, run(), strict=True):
                storage.fill(array)
            for storage in () if settings.private_layout else outputs:
                storage.rewrite()
        except BaseException:
            for storage in outputs:
                storage.__class__ = Lost if type(storage) is Pending else Storage
            raise
        finally:
            self.release()

    def run_stepwise(self, outputs: Sequence[int]) -> list[np.ndarray]:
        """Run each kernel as eager mode would have."""
        steps, kept, results, numbers = self._steps(), set(outputs), list[Any](), iter(self.numbers)
        last_uses = {number: step for step in steps for number in step.results_used}
        inputs: list[Tensor] = [assemble(*window, [0]) for window in self.inputs]
        with default_modes(), contextlib.ExitStack() as stack:
            if self.thread != threading.get_ident():
                for device in {step.call.out.device for step in steps}:
                    stack.enter_context(device._backend.acting_for(self.thread))
            for spec, storage, offset in self.inputs:
                Storage.admit(storage, spec, offset)
            for step in steps:
                count = len(results)
                results += run_now(step.call, *_arguments(step, inputs, numbers, results))
                for number in (*step.results_used, *range(count, len(results))):
                    if last_uses.get(number, step) is step and number not in kept:
                        results[number] = None
        return [results[number].array for number in outputs]

    def trace(self, outputs: Sequence[int]) -> Program:
        """The stretch as a program, whose symbolic scalars are its `numbers`."""
        tracer, tape, results = GraphTracer(), Tape(), list[Storage]()
        values = [tracer.input(spec.preserved()) for spec, _, _ in self.inputs]
        inputs = list(map(tracer.tensor_for, values))
        numbers = (SymbolicScalar(tape, i) for i in itertools.count())
        with switched(tracer=tracer, grad=False):
            for step in self._steps():
                call, (operands, targets) = step.call, _arguments(step, inputs, numbers, results)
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


def _arguments(
    step: Step, inputs: Sequence[Tensor], numbers: Iterator[Any], results: Sequence[Storage]
) -> tuple[list[Any], list[Tensor]]:
    """A step's operands and targets, given the storages of the results so far."""

    def operand(place: int | None, spec: Any) -> Any:
        if place is None:
            return spec and next(numbers)
        if place < 0:
            return inputs[~place]
        return assemble(spec, results[place % _RESULTS], place // _RESULTS, [0])

    return [operand(*x) for x in step.operands], [operand(*x) for x in step.targets]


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
