"""The tracing handler, which adds a node to a program where a kernel would have run.

Views, versions and autograd work above it as they always do. The tracer follows *storages*: each
holds one value at a time. Reading a tensor gives a window on its storage's value, and writing to
it gives the storage a new value.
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
from rillflow._core.modes import flush, modes, switched
from rillflow._core.pytree import tree_leaves
from rillflow._core.spec import Spec, broadcast_strides
from rillflow._core.storage import Storage
from rillflow._core.symbolic import SymbolicScalar, Tape
from rillflow._core.tensor import Tensor, assemble
from rillflow._distributed.shards import GlobalSpec
from rillflow._graph import interpreter
from rillflow._graph.feed import Feed
from rillflow._graph.ir import Node, Origin, Phase, Program, Section, Value
from rillflow._graph.passes.dead_code import needed_for
from rillflow._graph.passes.rewriting import register_trace
from rillflow._graph.windows import Frame, update_p, window_p
from rillflow._ops.creation.factories import full_p
from rillflow._ops.random.generator import Generator, State, lock
from rillflow._ops.shape.conversion import assign_p, copy_p


class GraphBreak(RuntimeError):
    """The traced function does something that a program cannot express."""


def current_tracer() -> GraphTracer | None:
    """The tracer of the graph that this thread is tracing, if there is one."""
    return modes.tracer if isinstance(modes.tracer, GraphTracer) else None


def graph_break(reason: str) -> NoReturn:
    """Raise `GraphBreak`. The trace then fails, even if the function catches the error."""
    error = GraphBreak(f"{reason}, at {user_line()}")
    if (tracer := current_tracer()) is not None and tracer.failure is None:
        tracer.failure = error
    raise error


_READING = "a traced tensor has no values yet, so neither Python nor a shape can depend on them"


class TracedStorage(Storage):
    """Memory that a run will fill. Until then it can be viewed, but not read."""

    __slots__ = ()
    is_traced = True

    def __init__(self, spec: Spec) -> None:
        self.spec, self.exported, self.writes, self.layout = spec, False, 0, None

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
    """The state of a real tensor before the trace first used it."""

    tensor: weakref.ref[Tensor]
    payload: Tensor
    autograd: tuple[Any, ...]
    """Its node, output number, `requires_grad` and view link."""
    version: int


def _local_spec(tensor: Tensor) -> Spec:
    spec = tensor._spec
    return spec.shard if isinstance(spec, GlobalSpec) else spec


@handler("traced")
class TracedCall(Call):
    """Views and meta tensors need no kernel, so they run as usual."""

    def _bind(self) -> None:
        return None

    def run(self, operands: Sequence[Any]) -> Any:
        if self.window is not None or self.out.device is META:
            return super().run(operands)
        tracer = current_tracer()
        assert tracer is not None
        results = tuple(map(tracer.tensor_for, tracer.apply(self, operands)))
        return results[0] if self.single else results

    def run_into(self, targets: Sequence[Tensor], operands: Sequence[Any]) -> None:
        tracer = current_tracer()
        assert tracer is not None
        if self.out.device is not META:
            for target, value in zip(targets, tracer.apply(self, operands), strict=True):
                tracer.write(target, value)


class GraphTracer:
    """Builds one program. It implements `_core.dispatch.tracer.Tracer`."""

    kind = "traced"

    def __init__(self) -> None:
        self.program, self.tape, self.section = Program(), Tape(), Section()
        self.captured: dict[Storage, Value] = {}
        """The real memory that the function used, such as parameters'. Each is an input."""
        self.snapshots: dict[int, _Snapshot] = {}
        """Of the real tensors that the function used, by their ids."""
        self._states: dict[Generator, SymbolicScalar] = {}
        """Each generator's state at this point. Only a run changes the generator itself."""
        self.failure: GraphBreak | None = None
        self.feed: Feed | None = None
        """Takes the Python calls that give the program inputs. None forbids them."""
        self.on_backward: Callable[[Tensor], Tensor] | None = None
        """Scales each gradient that `backward()` starts from. None forbids `backward()`."""
        self._contents: weakref.WeakKeyDictionary[Storage, _Content] = weakref.WeakKeyDictionary()
        self._origin = Origin("a graph", "its end")

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Trace this thread's calls in a block, and then restore every real tensor."""
        flush("a graph is traced")
        try:
            with switched(tracer=self, queue=None):
                yield
                self._write_replacements()
            if self.failure is not None:
                raise self.failure
        finally:
            self._restore()

    # The `Tracer` protocol.

    def dispatch(
        self, primitive: Primitive[Any], operands: Sequence[Any], out: Any, attrs: dict[str, Any]
    ) -> Any:
        self.meet(operands if out is None else (*operands, *tree_leaves(out)))
        return primitive.call_for(operands, attrs).apply(operands, out)

    def meet(self, operands: Sequence[Any]) -> None:
        for x in operands:
            is_own = isinstance(x, Tensor) and x._storage is x._storage.memory
            if is_own and self._is_real(x._storage) and not self.has_snapshot(x):
                autograd = x._node, x._output, x._requires_grad, x._view
                self.snapshots[id(x)] = _Snapshot(weakref.ref(x), x._alias(), autograd, x._version)

    def has_snapshot(self, tensor: Tensor) -> bool:
        known = self.snapshots.get(id(tensor))
        return known is not None and known.tensor() is tensor

    def _is_real(self, storage: Storage) -> bool:
        return storage in self.captured or storage not in self._contents

    def constant(self, tensor: Tensor) -> None:
        storage = tensor._storage
        value = Value(storage.spec, storage.copy().array)
        self._contents[storage] = _Content(value, storage.spec)

    def elements(self, tensor: Tensor) -> np.ndarray:
        value = self.read(tensor._spec.to_plain(tensor))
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
        """A real tensor that the trace has not written is read again before each run."""
        if self.read(tensor) is not self.captured.get(tensor._storage):
            return self.elements(tensor).item()
        alias: Tensor = tensor._alias()
        return self.tape.apply(lambda: alias.device._backend.to_host(alias._array()).item())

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

    def tensor_for(self, value: Value, layout: Spec | None = None) -> Tensor:
        storage = TracedStorage(spec := layout or value.spec.preserved())
        self._contents[storage] = _Content(value, spec)
        return assemble(spec, storage, 0, [0])

    def _content(self, storage: Storage) -> _Content:
        if (content := self._contents.get(storage)) is None:
            if storage.is_traced or storage.spec.kind:
                graph_break("a sparse tensor, or one from another trace, cannot enter a graph")
            value = self.captured[storage] = self.input(storage.spec)
            content = self._contents[storage] = _Content(value, storage.spec)
        return content

    def _add_node(
        self, primitive: Primitive[Any], operands: Any, specs: Any, **attrs: Any
    ) -> list[Value]:
        node = Node(primitive, operands, attrs, list(map(Value, specs)), self._origin, self.section)
        self.program.nodes.append(node)
        return node.results

    def _window(self, storage: Storage, view: Spec, offset: int) -> Value:
        value, layout = self._content(storage)
        if (frame := Frame(layout, view, offset)).is_identity:
            return value
        return self._add_node(window_p, [value], [view], frame=frame)[0]

    def read(self, tensor: Tensor) -> Value:
        """A tensor's current value. For a global tensor, that of this rank's shard."""
        return self._window(tensor._storage, _local_spec(tensor), tensor._offset)

    def write(self, target: Tensor, value: Value) -> None:
        base, layout = self._content(target._storage)
        if (frame := Frame(layout, target._spec, target._offset)).is_whole:
            self._contents[target._storage] = _Content(value, target._spec)
        elif target._spec.numel:
            (updated,) = self._add_node(update_p, [base, value], [layout], frame=frame)
            self._contents[target._storage] = _Content(updated, layout)

    def apply(self, call: Call, operands: Sequence[Any]) -> list[Value]:
        self._origin = Origin(running_operator(call.primitive.name), user_line())
        if call.primitive is assign_p:
            return self._assignment(call.out, operands[1])
        values = [self.read(x) if isinstance(x, Tensor) else x for x in operands]
        return self._add_node(call.primitive, values, call.results, **call.attrs)

    def _assignment(self, out: Spec, source: Any) -> list[Value]:
        """An assignment ignores its target's old values, so it becomes a copy or a fill."""
        if not isinstance(source, Tensor):
            attrs = {"shape": out.shape, "dtype": out.dtype, "device": out.device, "order": None}
            return self._add_node(full_p, [source], [out], **attrs)
        spec = source._spec
        expanded = spec.restrided(out.shape, broadcast_strides(spec.shape, spec.strides, out.shape))
        value = self._window(source._storage, expanded, source._offset)
        return self._add_node(copy_p, [value], [out], dtype=out.dtype, order=None)

    def read_storage(self, storage: Storage) -> Value:
        return self._window(storage, storage.spec, 0)

    def is_written(self, storage: Storage, original: Value) -> bool:
        return self._contents[storage].value is not original

    @contextlib.contextmanager
    def discarding_writes(self) -> Iterator[None]:
        """Discard a block's writes to real tensors, such as a recomputed batch norm's."""
        before = {storage: self._contents[storage] for storage in self.captured}
        try:
            yield
        finally:
            self._contents.update(before)

    def escaped_storages(self) -> list[Storage]:
        """The storages that the function made, that are still alive, and that need values."""
        return [
            storage
            for storage, content in self._contents.items()
            if storage not in self.captured and (storage.is_traced or content.value.array is None)
        ]

    # Restoring the real tensors.

    def _write_replacements(self) -> None:
        """`tensor.data = new` counts as a write, so that the next run sees it."""
        pairs = []
        for snapshot in self.snapshots.values():
            tensor, old = snapshot.tensor(), snapshot.payload
            if tensor is None:
                continue
            if tensor._node is not snapshot.autograd[0] and tensor._view is None:
                graph_break("a tensor from outside the graph cannot be given a history")
            if tensor._storage is not old._storage or tensor._spec is not old._spec:
                pairs.append((old, tensor))
        self.replace(pairs)

    def replace(self, pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
        """Copy each new tensor into its old one. All are read first, so pairs may swap."""
        for old, new in pairs:
            if (new.shape, new.dtype, new.device) != (old.shape, old.dtype, old.device):
                graph_break("a tensor from outside the graph must keep its shape, dtype and device")
        with switched(grad=False):
            for old, values in [(old, new.clone()) for old, new in pairs]:
                old.data.copy_(values)

    def _restore(self) -> None:
        for reference, payload, autograd, version in reversed(self.snapshots.values()):
            payload._versions[0] = version
            if (tensor := reference()) is not None:
                tensor._take_payload(payload)
                tensor._node, tensor._output, tensor._requires_grad, tensor._view = autograd


def _trace_values(function: Callable[..., Tensor], operands: Sequence[Any]) -> Program:
    """Trace a function of values that another program has already."""
    tracer = GraphTracer()
    with switched(tracer=tracer, grad=False, autocast=None):
        result = function(*(tracer.tensor_for(x) if type(x) is Value else x for x in operands))
        tracer.program.outputs = [tracer.read(result)]
    return tracer.program


register_trace(_trace_values)
