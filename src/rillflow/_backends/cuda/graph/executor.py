"""Running a program on a GPU, as CUDA graphs once the addresses of its arrays repeat.

A replay copies one small table to the GPU, with the numbers that change, and launches a graph. The
driver reads pageable memory before a copy's call returns, so the host may run steps ahead. Until
there is a graph, and where there can be none, the tasks are issued one by one.
"""

from __future__ import annotations

import collections
import itertools
import operator
import struct
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from rillflow import _system
from rillflow._backends.cuda.commands import ALIGNMENT, Launch
from rillflow._backends.cuda.graph import schedule
from rillflow._backends.cuda.graph.binding import GpuBinding, Task
from rillflow._backends.cuda.graph.lanes import Lanes
from rillflow._backends.cuda.graph.staging import COPY_WORDS, Slot, Staging, worth_staging
from rillflow._backends.cuda.graph.tasks import Run, Table
from rillflow._backends.cuda.memory import DeviceArray
from rillflow._backends.cuda.runtime import cupy
from rillflow._backends.cuda.streams import Stream
from rillflow._core.storage import is_dense
from rillflow._core.symbolic import SymbolicScalar
from rillflow._graph.executable import Executable, executable_for
from rillflow._graph.ir import Node, Program, Value
from rillflow._graph.passes.dead_code import needed_for

if TYPE_CHECKING:
    from rillflow._backends.cuda.backend import CudaBackend

_BYTE = np.dtype("u1")
_MOST_BINDINGS = _MOST_GRAPHS = _FREE_CAPTURES = 4
_MOST_STAGED_BYTES = 256 << 20
_MOST_EARLY_ELEMENTS = 2**16

# Estimates, in microseconds: what the host takes to issue a task, and the GPU between two.
_LAUNCH, _LIBRARY_CALL, _GAP = 4.0, 15.0, 1.0

_address, _strides = operator.attrgetter("address"), operator.attrgetter("strides")


class Arena:
    """Memory for the intermediate values of programs that take turns, for each stream."""

    def __init__(self) -> None:
        self.lock, self._memory = _system.fork_safe_lock(), dict[Stream, DeviceArray]()

    def memory(self, stream: Stream, nbytes: int) -> DeviceArray:
        if stream not in self._memory or self._memory[stream].shape[0] < nbytes:
            self._memory.pop(stream, None)
            self._memory[stream] = stream.pool.array(nbytes, (nbytes,), _BYTE, (1,))
        return self._memory[stream]


class LeasedArena(Arena):
    """Takes a block from the pool for each run. With a size that few tensors have, it stays put."""

    def memory(self, stream: Stream, nbytes: int) -> DeviceArray:
        nbytes += -nbytes % (1 << max(nbytes.bit_length() - 4, 0)) + 3 * ALIGNMENT
        return stream.pool.array(nbytes, (nbytes,), _BYTE, (1,))


class _Placement:
    """A set of addresses that a run has had, and the graphs that were captured for them."""

    arena: int | None = None
    graphs: list[Any] | None = None


def _slot(array: DeviceArray, is_written: bool) -> Slot:
    is_block = is_dense(array.shape, array.strides, array.itemsize)
    return Slot(
        array.nbytes if is_block and not array.address % ALIGNMENT else None, True, is_written
    )


class _BoundProgram:
    """A program's tasks, for one stream, one set of input layouts, and the types of its numbers."""

    def __init__(
        self,
        backend: CudaBackend,
        program: Program,
        inputs: Sequence[DeviceArray],
        numbers: Sequence[Any],
    ) -> None:
        self._backend, self._stream = backend, backend.enter()
        misaligned = {i for i, x in enumerate(inputs) if x.address % ALIGNMENT}
        binding = GpuBinding(backend, program, list(map(_strides, inputs)), misaligned, numbers)
        self.copied_bytes = binding.copied_bytes
        self._outputs = [(x.nbytes, *x.layout) for x in binding.outputs]
        self._schedule = plan = schedule.Schedule(binding.actions)
        self._turns = [{i: plan.turns[i] for i in span} for span in plan.stretches]
        self._table = Table(backend, binding.actions)
        self._formats = "".join("d" if x.is_float else "q" for x in self._table.symbols)
        self._slots = [
            *map(_slot, inputs, (x in program.updates for x in program.inputs)),
            *(Slot(x.nbytes, False, True) for x in binding.outputs),
        ]
        words = len(self._formats) + COPY_WORDS * sum(
            x.is_input + x.is_written for x in self._slots
        )
        self._words, self._uploaded = backend.empty((8 * words + 8,), _BYTE), b""
        tasks = [x for x in binding.actions if isinstance(x, Task)]
        self._is_worth_capturing = bool(plan.stretches)
        self._budget = _staging_budget(tasks)
        self._staging = Staging(backend, self._slots, [], plan.arena_bytes)
        self._placements: dict[tuple[int, ...], _Placement] = {}
        self._moves: collections.Counter[int] = collections.Counter()
        self._last_addresses: Sequence[int] = ()
        self._runs = self._captures = 0
        self._is_warm = False

    def run(self, arena: Arena, inputs: Sequence[DeviceArray], run: Run) -> list[DeviceArray]:
        stream, allocate = self._stream, self._stream.pool.array
        outputs = [allocate(*x) if x[0] else DeviceArray(*x) for x in self._outputs]
        addresses = [*map(_address, inputs), *map(_address, outputs)]
        placement = self._placement(addresses) if self._is_worth_capturing else _Placement()
        memory = arena.memory(stream, max(self._staging.end, 1))
        start, self._runs = memory.address, self._runs + 1
        if placement.arena != start:
            placement.arena, placement.graphs = start, None
        elif placement.graphs is None and self._may_capture():
            placement.graphs = self._capture(self._staging.fixed(addresses, start), start, run)
        if placement.graphs is None:
            self._issue(addresses, start, run)
        else:
            self._replay(placement.graphs, addresses, start, run)
        return outputs

    def _placement(self, addresses: list[int]) -> _Placement:
        last, self._last_addresses = self._last_addresses, addresses
        placements = self._placements
        if (known := placements.get(self._staging.direct(addresses))) is not None:
            return known
        self._moves.update(i for i, x in enumerate(last) if x != addresses[i])
        staged = worth_staging(self._slots, self._moves, self._budget)
        if staged != self._staging.staged:
            self._staging = Staging(self._backend, self._slots, staged, self._schedule.arena_bytes)
            placements.clear()
        if len(placements) >= _MOST_GRAPHS:
            del placements[next(iter(placements))]
        return placements.setdefault(self._staging.direct(addresses), _Placement())

    def _may_capture(self) -> bool:
        """A capture costs as much as many runs, so each one after a few must wait twice as long."""
        return self._is_warm and (
            self._captures < _FREE_CAPTURES or self._runs >> self._captures > 0
        )

    def _capture(self, addresses: list[int], arena: int, run: Run) -> list[Any] | None:
        self._captures += 1
        self._table.fill(addresses, arena, self._words.address)
        lanes = self._stream.resource(Lanes)
        try:
            with lanes.lock:
                return [lanes.capture(self._table.steps, turns, run) for turns in self._turns]
        except RuntimeError as error:
            self._captures += _FREE_CAPTURES
            message = f"a CUDA graph could not be captured, so its kernels run one by one: {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
            return None

    def _upload(self, numbers: Sequence[Any], copies: Sequence[int] = ()) -> None:
        values = [symbol.value(numbers) for symbol in self._table.symbols]
        words = struct.pack(f"{self._formats}{len(copies)}q", *values, *copies)
        if words and words != self._uploaded:
            runtime, source = cupy().cuda.runtime, np.frombuffer(words, _BYTE).ctypes.data
            self._uploaded, direction = b"", runtime.memcpyHostToDevice
            runtime.memcpyAsync(
                self._words.address, source, len(words), direction, self._stream.handle
            )
            self._uploaded = words

    def _steps(self, first: int, last: int | None, run: Run) -> None:
        stream = self._stream
        for step in self._table.steps[first:last]:
            step(stream, run)

    def _issue(self, addresses: list[int], arena: int, run: Run) -> None:
        """The first run uses the lanes, since a library cannot make its handles in a capture."""
        self._table.fill(addresses, arena, self._words.address)
        self._upload(run.numbers)
        done = 0
        if self._is_worth_capturing and not self._is_warm:
            lanes = self._stream.resource(Lanes)
            for span, turns in zip(self._schedule.stretches, self._turns, strict=True):
                self._steps(done, span.start, run)
                with lanes.lock:
                    lanes.run(self._stream, self._table.steps, turns, run)
                done = span.stop
            self._is_warm = True
        self._steps(done, None, run)

    def _replay(self, graphs: list[Any], addresses: list[int], arena: int, run: Run) -> None:
        staging, stream, copies = self._staging, self._stream, 8 * len(self._formats)
        if len(self._schedule.turns) < len(self._table.steps):
            self._table.fill(staging.fixed(addresses, arena), arena, self._words.address)
        self._upload(run.numbers, staging.copies(addresses, arena))
        staging.copy_in(self._words, copies)
        done, lock = 0, stream.resource(Lanes).lock
        for span, graph in zip(self._schedule.stretches, graphs, strict=True):
            self._steps(done, span.start, run)
            with lock:
                graph.launch(stream.native)
            done = span.stop
        self._steps(done, None, run)
        staging.copy_out(self._words, copies)


def _staging_budget(tasks: Sequence[Task]) -> float:
    """The bytes that can be copied in the time that a graph saves."""
    issuing = sum(_LAUNCH if type(x.command) is Launch else _LIBRARY_CALL for x in tasks)
    saved = max(issuing - sum(map(schedule.duration, tasks)), _GAP * len(tasks))
    return min(saved * schedule.BYTES_PER_MICROSECOND / 2, _MOST_STAGED_BYTES)


def _split(program: Program) -> tuple[Program, Program]:
    """The GPU's part, and the rest, such as an optimizer's counts of steps, which runs after it."""
    device = program.device

    def is_own(value: Value) -> bool:
        return value.spec.device is device

    def part(nodes: list[Node], own: bool) -> Program:
        inputs, outputs = ([x for x in some if is_own(x) == own] for some in ends)
        updates = {x: new for x, new in program.updates.items() if is_own(x) == own}
        return Program(inputs, nodes, outputs, updates)

    ends = program.inputs, program.outputs
    roots = [x for x in program.nodes if any(map(is_own, (*x.values, *x.results)))]
    nodes = needed_for(program.nodes, [y for x in roots for y in x.results], with_effects=True)
    taken = set(nodes)
    rest = part([x for x in program.nodes if x not in taken], False)
    made = {result for node in nodes for result in node.results}
    rest.inputs += [x for x in rest.use_counts() if x in made]
    early = set[Node]()  # Small copies from the host go first, where they split no stretch.
    for node in nodes:
        is_small = all(x.spec.numel <= _MOST_EARLY_ELEMENTS for x in node.results)
        is_ready = node.values and not any(is_own(x) or x in made for x in node.values)
        if is_small and is_ready and not node.primitive.communicates:
            early.add(node)
            made.difference_update(node.results)
    return part(sorted(nodes, key=lambda x: x not in early), True), rest


class GpuExecutable(Executable):
    """Binds its program once for each stream and each set of input layouts."""

    def __init__(self, backend: CudaBackend, program: Program, arena: Arena | None) -> None:
        super().__init__(program)
        self._backend, self._arena = backend, arena or LeasedArena()
        self._own, rest = _split(program)
        self._rest = executable_for(rest, None) if rest.kept else None
        own = set(self._own.inputs)
        self._is_own = [x in own for x in program.inputs]
        self._foreign = [(i, x) for i, x in enumerate(program.inputs) if x not in own]
        operands = (x for node in self._own.nodes for x in node.operands)
        self._numbers = sorted({x.index for x in operands if type(x) is SymbolicScalar})
        self._bound: dict[Any, _BoundProgram] = {}

    def _own_inputs(self, inputs: Sequence[Any]) -> Sequence[DeviceArray]:
        return list(itertools.compress(inputs, self._is_own)) if self._foreign else inputs

    def _bound_for(self, inputs: Sequence[DeviceArray], numbers: Sequence[Any]) -> _BoundProgram:
        key = (
            self._backend.enter(),
            *map(_strides, inputs),
            bytes([x.address % ALIGNMENT > 0 for x in inputs]),
            *[type(numbers[i]) for i in self._numbers],
        )
        if (bound := self._bound.get(key)) is None:
            if len(self._bound) >= _MOST_BINDINGS:
                del self._bound[next(iter(self._bound))]
            bound = self._bound[key] = _BoundProgram(self._backend, self._own, inputs, numbers)
        return bound

    def prepare(self, inputs: Sequence[Any], numbers: Sequence[Any]) -> int:
        with self._arena.lock:
            return self._bound_for(self._own_inputs(inputs), numbers).copied_bytes

    def _run(self, inputs: Sequence[Any], numbers: Sequence[Any]) -> list[Any]:
        own, run = self._own_inputs(inputs), Run(numbers, {x: inputs[i] for i, x in self._foreign})
        with self._arena.lock:
            outputs = self._bound_for(own, numbers).run(self._arena, own, run)
        if (rest := self._rest) is None:
            return outputs
        others = iter(rest([run.foreign[x] for x in rest.program.inputs], numbers))
        here, device = iter(outputs), self._backend.device
        return [next(here if x.spec.device is device else others) for x in self.program.outputs]
