"""Each node's commands, on the buffers of a whole program."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from rillflow._backends.cuda.buffers import Buffer, Number, Varying
from rillflow._backends.cuda.commands import (
    ALIGNMENT,
    Allocation,
    CommandList,
    Launch,
    LibraryCall,
    Unsupported,
)
from rillflow._backends.cuda.launcher import as_word
from rillflow._backends.cuda.mapping import assign
from rillflow._backends.cuda.registry import BuiltKernel, Signature, aligned_signature, operands_of
from rillflow._backends.elements import REAL_DTYPES
from rillflow._backends.formulas import takes_symbolic_numbers
from rillflow._core.backend import ArrayLayout
from rillflow._core.dispatch.call import Call
from rillflow._core.dtype import Kind
from rillflow._core.spec import Shape, Spec
from rillflow._core.symbolic import SymbolicScalar
from rillflow._graph import memory
from rillflow._graph.binding import Binding, BufferView
from rillflow._graph.ir import Node, Program, Value
from rillflow._graph.windows import update_p
from rillflow._ops.shape.conversion import copy_p

if TYPE_CHECKING:
    from rillflow._backends.cuda.backend import CudaBackend

_BYTE = np.dtype("u1")


class Address(NamedTuple):
    buffer: memory.Buffer
    offset: int


class Symbol(NamedTuple):
    """A number that changes between runs: one of the symbolic scalars, after some conversions."""

    number: int
    conversions: tuple[Callable[[Any], Any], ...]
    is_float: bool

    def value(self, numbers: Sequence[Any]) -> Any:
        value = numbers[self.number]
        for convert in self.conversions:
            value = convert(value)
        return value


@dataclass(eq=False, slots=True)
class Task:
    """A command, whose arguments are addresses, symbols and constants."""

    command: Launch | LibraryCall
    reads: set[memory.Buffer]
    writes: set[memory.Buffer]
    """Those that it may write: all but its node's operands."""
    nbytes: int

    @property
    def can_be_captured(self) -> bool:
        """A kernel can read a symbol from memory, and a library cannot."""
        return type(self.command) is Launch or Symbol not in map(type, self.command.arguments)


class PythonCall(NamedTuple):
    """A node that is interpreted, or else a copy. `views` has the values that are on this GPU."""

    node: Node | None
    views: dict[Any, BufferView]


Action: TypeAlias = Task | PythonCall


def is_generated(call: Call) -> bool:
    """Whether a graph runs it as commands alone, whatever its numbers. That cannot fail."""
    specs = [x for x in (*call.operands, *call.results) if x]
    if type(call.kernel) is not BuiltKernel or any(x.dtype not in REAL_DTYPES for x in specs):
        return False
    reals = any(x.is_number and x.dtype.is_floating_point for x in specs)
    if reals and call.out.dtype._kind is Kind.INTEGER:  # It may be NaN.
        return False
    examples = [x and (_example(x) if x.is_number else _layout(x)) for x in call.operands]
    is_built = call.kernel.commands_for(aligned_signature(examples)) is not None
    return is_built and takes_symbolic_numbers(call.primitive, call.operands)


def _example(number: Spec) -> Any:
    return number.dtype._numpy.type(1).item()


def _layout(x: Spec) -> ArrayLayout:
    return ArrayLayout(x.shape, x.dtype._numpy, x.byte_strides)


class GpuBinding(Binding):
    """The program's inputs, outputs and updates are all on one GPU, and its nodes need not be."""

    views_gaps = True

    def __init__(
        self,
        backend: CudaBackend,
        program: Program,
        input_strides: Sequence[Shape],
        misaligned: Collection[int],
        numbers: Sequence[Any],
    ) -> None:
        self.actions: list[Action] = []
        self._backend, self._misaligned, self._numbers = backend, misaligned, numbers
        self._updates = _direct_updates(program)
        super().__init__(program, input_strides)

    def _is_own(self, value: Value) -> bool:
        return value.spec.device._backend is self._backend

    def _bind(self, node: Node) -> None:
        if all(map(self._is_own, (*node.values, *node.results))):
            super()._bind(node)
        else:
            for value, view in self._interpret(node).items():
                self._assign(value, view)

    def _interpret(self, node: Node) -> dict[Value, BufferView]:
        operands = {x: self._view_of(x) for x in node.values if self._is_own(x)}
        given = list(operands.values())
        busy = {view.buffer for view in given}  # A result may be an operand's own array.
        results = {}
        for value in filter(self._is_own, node.results):
            view = self._target(value, given)
            results[value] = self._allocate(*view.layout) if view.buffer in busy else view
        self.actions.append(PythonCall(node, operands | results))
        self.copied_bytes += sum(view.nbytes for view in results.values())
        return results

    def _signature(self, operands: Sequence[Any]) -> Signature:
        def entry(x: Any) -> Any:
            if type(x) is not BufferView:
                x = self._numbers[x.index] if type(x) is SymbolicScalar else x
                return None if x is None else type(x)
            start = x.offset + (0 if x.buffer.array is None else x.buffer.array.address)
            is_aligned = not start % ALIGNMENT and x.buffer.slot not in self._misaligned
            return x.layout, ALIGNMENT if is_aligned else x.dtype.itemsize

        return tuple(map(entry, operands))

    def _call(self, node: Node) -> list[BufferView]:
        if node.primitive is copy_p and self._is_in_order(node):
            return [self._view_of(node.operands[0])]
        if not node.primitive.communicates:
            specs = [x.spec if type(x) is Value else x for x in node.operands]
            kernel = Call(node.primitive, specs, node.attrs).kernel
            if type(kernel) is BuiltKernel and (results := self._build(node, kernel)) is not None:
                return results
        return list(self._interpret(node).values())

    def _is_in_order(self, copy: Node) -> bool:
        """Whether a copy's operand is in the arena, and lies as the result should."""
        source, spec = self._view_of(copy.operands[0]), copy.results[0].spec
        steps = zip(spec.shape, source.strides, spec.byte_strides, strict=True)
        is_alike = source.dtype == spec.dtype._numpy and all(n == 1 or a == b for n, a, b in steps)
        return is_alike and source.buffer.is_in_arena and source.is_whole

    def _build(self, node: Node, kernel: BuiltKernel) -> list[BufferView] | None:
        operands = list(map(self._view_of, node.operands))
        targets = self._targets(node, operands) if node.primitive.writes_in_place else []
        if None in targets:  # The other results lie as the builder would have them.
            if (free := kernel.commands_for(self._signature(operands))) is None:
                return None
            pairs = zip(targets, free.results, strict=True)
            targets = [view or self._allocate(*_layout_of(x)) for view, x in pairs]
        commands = kernel.commands_for(self._signature(operands + targets))
        if commands is None:
            return None
        made = self._add(commands, operands, targets, node)
        return targets or made

    def _targets(self, node: Node, operands: list[Any]) -> list[Any]:
        """If any result can go straight to what it updates: that or None, for each."""
        targets: list[Any] = []
        for value in node.results:
            view = self._in_place.get(value)
            is_free = view and view not in targets and self._may_overwrite(view, operands)
            targets.append(view if is_free else self._window_for(value, operands))
        return targets if any(targets) else []

    def _window_for(self, value: Value, operands: list[Any]) -> BufferView | None:
        """Where an update will put a value, if its base is there already."""
        update = self._updates.get(value)
        base = update and self._views.get(update.operands[0])
        if not (update and base and base.buffer.is_in_arena and base.is_whole):
            return None
        is_read = any(type(x) is BufferView and x.buffer is base.buffer for x in operands)
        if is_read or sum(x.buffer is base.buffer for x in self._alive()) > 1:
            return None
        return self._window_in(base, update.attrs["frame"])

    def _alive(self) -> Iterator[BufferView]:
        return (x for value, x in self._views.items() if self._last_use.get(value, 0) > self._now)

    def _update(self, node: Node) -> list[BufferView]:
        base, new = map(self._view_of, node.operands)
        is_there = new.buffer is base.buffer and new == self._window_in(base, node.attrs["frame"])
        return [base] if is_there else super()._update(node)

    def _copy(self, source: BufferView, destination: BufferView) -> BufferView:
        self.copied_bytes += destination.nbytes
        operands = operands_of(self._signature([source, destination]))
        commands = CommandList(self._backend, operands)
        with contextlib.suppress(Unsupported):
            if destination.nbytes:
                assign(commands, operands[1], operands[0])
            self._add(commands, [source], [destination], None)
            return destination
        self.actions.append(PythonCall(None, {"source": source, "destination": destination}))
        return destination

    def _add(
        self, commands: CommandList, operands: list[Any], targets: list[BufferView], node: Any
    ) -> list[BufferView]:
        """Add a list's commands, and give its results. `Varying` looks for `node` on the stack."""
        slots = dict(enumerate(operands + targets))

        def argument(x: Any) -> Any:
            if type(x) is Buffer:
                return Address(slots[x.slot].buffer, slots[x.slot].offset + x.offset)
            if type(x) is not Number:
                return Varying(x.current(), x.current) if type(x) is Varying else x
            is_float = issubclass(x.type, float)
            conversions = x.conversions if is_float else (*x.conversions, as_word)
            if type(number := slots[x.slot]) is SymbolicScalar:
                return Symbol(number.index, conversions, is_float)
            value = Symbol(0, conversions, is_float).value([number])
            return float(value) if is_float else value

        for command in commands.commands:
            if isinstance(command, Allocation):
                slots[command.slot] = self._allocate((command.nbytes,), _BYTE, (1,))
                continue
            buffers = [x for x in command.arguments if type(x) is Buffer]
            task = Task(
                command._replace(arguments=list(map(argument, command.arguments))),
                reads={slots[x.slot].buffer for x in buffers},
                writes={slots[x.slot].buffer for x in buffers if x.slot >= len(operands)},
                nbytes=sum(map(_distinct_bytes, buffers)),
            )
            self.actions.append(task)
        return [
            BufferView(slots[x.slot].buffer, x.offset, *_layout_of(x)) for x in commands.results
        ]


def _direct_updates(program: Program) -> dict[Value, Node]:
    """By their new elements, the updates in whose bases those may lie from the start.

    While anything else reads them there, a further update would have to copy the base.
    """
    uses, updates = program.use_counts(), [x for x in program.nodes if x.primitive is update_p]
    bases = {x.operands[0] for x in updates}
    return {
        x.operands[1]: x
        for x in updates
        if uses[x.operands[0]] == 1 and (uses[x.operands[1]] == 1 or x.results[0] not in bases)
    }


def _distinct_bytes(x: Buffer) -> int:
    moving = x._replace(shape=tuple(n for n, step in zip(x.shape, x.strides, strict=True) if step))
    return moving.numel * x.dtype.itemsize


def _layout_of(x: Buffer) -> ArrayLayout:
    return ArrayLayout(x.shape, x.dtype._numpy, tuple(n * x.dtype.itemsize for n in x.strides))
