"""Tracing: the last step of dispatch notes a node where it would have run a kernel.

Views, versions and autograd work above it as they always do. The tracer follows *storages*: each
holds one value at a time, a tensor that is read is a window on that, and a write replaces it.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from rillflow._core.callers import running_operator, user_line
from rillflow._core.device import META, Device
from rillflow._core.dispatch.call import Call, handler
from rillflow._core.dispatch.primitive import Primitive
from rillflow._core.modes import modes, switched
from rillflow._core.spec import Spec, broadcast_strides
from rillflow._core.storage import Storage
from rillflow._core.symbolic import SymbolicScalar, Tape
from rillflow._core.tensor import Tensor, assemble
from rillflow._graph import interpreter
from rillflow._graph.ir import Node, Origin, Phase, Program, Section, Value
from rillflow._graph.passes.dead_code import needed_for
from rillflow._graph.passes.rewriting import register_trace
from rillflow._graph.windows import Frame, update_p, window_p
from rillflow._ops.creation.factories import full_p
from rillflow._ops.random.generator import Generator, State, lock
from rillflow._ops.shape.conversion import assign_p, copy_p


class GraphBreak(RuntimeError):
    """The function does something that a program cannot."""


def graph_break(reason: str) -> NoReturn:
    """The tracer remembers it too, in case the function catches the error."""
    error = GraphBreak(f"{reason}, at {user_line()}")
    if modes.tracer is not None and modes.tracer.failure is None:
        modes.tracer.failure = error
    raise error


_READING = "a traced tensor has no values yet, so neither Python nor a shape can depend on them"


class TracedStorage(Storage):
    """Memory that a run will fill. Until then it can be viewed, but not read."""

    __slots__ = ()
    is_traced = True

    def __init__(self, spec: Spec) -> None:
        self.spec, self.exported, self.writes = spec, False, 0

    @property
    def array(self) -> np.ndarray:  # type: ignore[override]
        graph_break(_READING)

    def admit(self, spec: Spec, offset: int) -> None:
        pass


class _Content(NamedTuple):
    value: Value
    layout: Spec
    """How the value lies in the storage."""


class _Snapshot(NamedTuple):
    """A real tensor as tracing found it."""

    tensor: weakref.ref[Tensor]
    payload: Tensor
    history: tuple[Any, ...]
    version: int


def _own_spec(tensor: Tensor) -> Spec:
    return getattr(tensor._spec, "piece", tensor._spec)


@handler("traced")
class TracedCall(Call):
    def _bind(self) -> None:
        return None

    def run(self, operands: Sequence[Any]) -> Any:
        if self.window is not None or self.out.device is META:
            return super().run(operands)
        tracer = modes.tracer
        assert tracer is not None
        results = tuple(map(tracer.tensor_for, tracer.apply(self, operands)))
        return results[0] if self.single else results

    def run_into(self, targets: Sequence[Tensor], operands: Sequence[Any]) -> None:
        tracer = modes.tracer
        assert tracer is not None
        if self.out.device is not META:
            for target, value in zip(targets, tracer.apply(self, operands), strict=True):
                tracer.write(target, value)


class Tracer:
    kind = "traced"

    def __init__(self) -> None:
        self.program, self.tape, self.section = Program(), Tape(), Section()
        self.captured: dict[Storage, Value] = {}
        """The real memory that the function used, such as parameters'. Each is an input."""
        self.met: dict[int, _Snapshot] = {}
        self._states: dict[Generator, SymbolicScalar] = {}
        """Each generator's state by now. The generator itself changes only for a run."""
        self.failure: GraphBreak | None = None
        self.on_backward: Callable[[Tensor], Tensor] | None = None
        """If `backward()` is allowed, what becomes of each gradient that it starts from."""
        self._contents: weakref.WeakKeyDictionary[Storage, _Content] = weakref.WeakKeyDictionary()
        self._origin = Origin("a graph", "its end")

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Afterwards every real tensor is as it was."""
        try:
            with switched(tracer=self):
                yield
                self._settle_replacements()
            if self.failure is not None:
                raise self.failure
        finally:
            self._restore()

    # What dispatch and the operators ask for.

    def meet(self, operands: Sequence[Any]) -> None:
        for x in operands:
            if isinstance(x, Tensor) and self._is_real(x._storage) and not self.has_met(x):
                history = x._node, x._output, x._requires_grad, x._view
                self.met[id(x)] = _Snapshot(weakref.ref(x), x._alias(), history, x._version)

    def has_met(self, tensor: Tensor) -> bool:
        known = self.met.get(id(tensor))
        return known is not None and known.tensor() is tensor

    def _is_real(self, storage: Storage) -> bool:
        return storage in self.captured or storage not in self._contents

    def constant(self, tensor: Tensor) -> None:
        """Say that a real tensor was made from Python's data just now, and so in every run."""
        storage = tensor._storage
        value = Value(storage.spec, storage.copy().array)
        self._contents[storage] = _Content(value, storage.spec)

    def elements(self, tensor: Tensor) -> np.ndarray:
        """A tensor's values, if they are the same in every run."""
        value = self.read(tensor._all_gather() if tensor.is_global else tensor)
        nodes = needed_for(self.program.nodes, [value])
        made = {result for node in nodes for result in node.results}
        operands = [value, *(x for node in nodes for x in node.operands)]
        if any(node.primitive.communicates for node in nodes) or any(
            type(x) is SymbolicScalar or (type(x) is Value and x.array is None and x not in made)
            for x in operands
        ):
            graph_break(_READING)
        return interpreter.evaluate(nodes, {}, [value])[0]

    def number(self, tensor: Tensor) -> Any:
        """The element of a real tensor that was not written yet, as it is before each run."""
        if self.read(tensor) is not self.captured.get(tensor._storage):
            return self.elements(tensor).item()
        alias: Tensor = tensor._alias()
        return self.tape.apply(lambda: alias._array().item())

    def state_of(self, generator: Generator) -> SymbolicScalar:
        if generator not in self._states:
            self.set_state(generator, self.tape.shared(lambda: generator._state))
        return self._states[generator]

    def set_state(self, generator: Generator, state: SymbolicScalar | State) -> None:
        if not (states := self._states):

            def commit(values: list[Any]) -> None:
                for owner, last in states.items():
                    owner._state = values[last.index]

            self.tape.exclusive, self.tape.commits = lambda: lock, [commit]
        states[generator] = (
            state if isinstance(state, SymbolicScalar) else self.tape.apply(lambda: state)
        )

    def next_draw(self, generator: Generator, device: Device) -> tuple[SymbolicScalar, ...]:
        """The operands of a generator's next draw."""
        state = self.state_of(generator)
        if device is not META:
            self._states[generator] = self.tape.apply(State.advanced, state)
        words = (self.tape.apply(form, state) for form in (State.signed_seed, State.signed_draws))
        return tuple(self.tape.finally_apply(device._broadcast_object, word) for word in words)

    def seed_of_backward(self, gradient: Tensor) -> Tensor:
        if self.on_backward is None:
            graph_break("backward() can be traced only in an nn.Graph that has an optimizer")
        self.enter(Phase.BACKWARD)
        return self.on_backward(gradient)

    def refuse(self, reason: str) -> NoReturn:
        graph_break(reason)

    # Values and storages.

    def enter(self, phase: Phase) -> None:
        self.section = self.section._replace(phase=phase)

    def input(self, spec: Spec) -> Value:
        self.program.inputs.append(value := Value(spec))
        return value

    def tensor_for(self, value: Value) -> Tensor:
        storage = TracedStorage(spec := value.spec.preserved())
        self._contents[storage] = _Content(value, spec)
        return assemble(spec, storage, 0, [0])

    def _content(self, storage: Storage) -> _Content:
        if (content := self._contents.get(storage)) is None:
            if type(storage) is not Storage:
                graph_break("a sparse tensor, or one from another trace, cannot enter a graph")
            value = self.captured[storage] = self.input(storage.spec)
            content = self._contents[storage] = _Content(value, storage.spec)
        return content

    def _note(
        self, primitive: Primitive[Any], operands: Any, specs: Any, **attrs: Any
    ) -> list[Value]:
        node = Node(primitive, operands, attrs, list(map(Value, specs)), self._origin, self.section)
        self.program.nodes.append(node)
        return node.results

    def _window(self, storage: Storage, view: Spec, offset: int) -> Value:
        value, layout = self._content(storage)
        if (frame := Frame(layout, view, offset)).is_identity:
            return value
        return self._note(window_p, [value], [view], frame=frame)[0]

    def read(self, tensor: Tensor) -> Value:
        """A tensor's value by now. For a global one, that of this rank's piece."""
        return self._window(tensor._storage, _own_spec(tensor), tensor._offset)

    def write(self, target: Tensor, value: Value) -> None:
        base, layout = self._content(target._storage)
        if (frame := Frame(layout, target._spec, target._offset)).is_whole:
            self._contents[target._storage] = _Content(value, target._spec)
        elif target._spec.numel:
            (updated,) = self._note(update_p, [base, value], [layout], frame=frame)
            self._contents[target._storage] = _Content(updated, layout)

    def apply(self, call: Call, operands: Sequence[Any]) -> list[Value]:
        self._origin = Origin(running_operator(call.primitive.name), user_line())
        if call.primitive is assign_p:
            return self._assignment(call.out, operands[1])
        values = [self.read(x) if isinstance(x, Tensor) else x for x in operands]
        return self._note(call.primitive, values, call.results, **call.attrs)

    def _assignment(self, out: Spec, source: Any) -> list[Value]:
        """It does not depend on the old values, so it becomes a copy or a fill."""
        if not isinstance(source, Tensor):
            attrs = {"shape": out.shape, "dtype": out.dtype, "device": out.device, "order": None}
            return self._note(full_p, [source], [out], **attrs)
        spec = source._spec
        spread = spec.restrided(out.shape, broadcast_strides(spec.shape, spec.strides, out.shape))
        value = self._window(source._storage, spread, source._offset)
        return self._note(copy_p, [value], [out], dtype=out.dtype, order=None)

    def whole(self, storage: Storage) -> Value:
        return self._window(storage, storage.spec, 0)

    def is_written(self, storage: Storage, original: Value) -> bool:
        return self._contents[storage].value is not original

    @contextlib.contextmanager
    def without_lasting_writes(self) -> Iterator[None]:
        """For what runs a second time, and must not move running statistics again."""
        before = {storage: self._contents[storage] for storage in self.captured}
        try:
            yield
        finally:
            self._contents.update(before)

    def survivors(self) -> list[Storage]:
        """The function's own storages that something still holds, and that need filling."""
        return [
            storage
            for storage, content in self._contents.items()
            if storage not in self.captured and (storage.is_traced or content.value.array is None)
        ]

    # Leaving the real world as it was.

    def _settle_replacements(self) -> None:
        """`tensor.data = new` counts as a write, so that the next run sees it."""
        pairs = []
        for snapshot in self.met.values():
            tensor, old = snapshot.tensor(), snapshot.payload
            if tensor is None:
                continue
            if tensor._node is not snapshot.history[0] and tensor._view is None:
                graph_break("a tensor from outside the graph cannot be given a history")
            if tensor._storage is not old._storage or tensor._spec is not old._spec:
                pairs.append((old, tensor))
        self.replace(pairs)

    def replace(self, pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
        """Write each new tensor into its old one, all at once: one's new may be another's old."""
        for old, new in pairs:
            if (new.shape, new.dtype, new.device) != (old.shape, old.dtype, old.device):
                graph_break("a tensor from outside the graph must keep its shape, dtype and device")
        with switched(grad=False):
            for old, values in [(old, new.clone()) for old, new in pairs]:
                old.data.copy_(values)

    def _restore(self) -> None:
        for reference, payload, history, version in reversed(self.met.values()):
            payload._versions[0] = version
            if (tensor := reference()) is not None:
                tensor._take_payload(payload)
                tensor._node, tensor._output, tensor._requires_grad, tensor._view = history


def _trace_values(function: Callable[..., Tensor], operands: Sequence[Any]) -> Program:
    """Trace a function of values that another program has already."""
    tracer = Tracer()
    with switched(tracer=tracer, grad=False, autocast=None):
        result = function(*(tracer.tensor_for(x) if type(x) is Value else x for x in operands))
        tracer.program.outputs = [tracer.read(result)]
    return tracer.program


register_trace(_trace_values)
