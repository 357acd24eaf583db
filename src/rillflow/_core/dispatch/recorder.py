"""Recording a composite: it runs on placeholders, and its primitives are noted as steps.

A placeholder has what the key has, a spec and `requires_grad`. Reading anything else, such as its
values, ends the recording, and so a plan cannot go stale. Where the composite needs a fact that is
not in the key, such as whether a target is a leaf, the recorder assumes it and the plan checks it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, cast

from rillflow._core.autograd.views import ViewSteps
from rillflow._core.autograd.vjp import Derivative, PrimitiveNode, Product
from rillflow._core.device import usable_device
from rillflow._core.dispatch.call import Call
from rillflow._core.dispatch.keys import SEQUENCES
from rillflow._core.dispatch.overrides import NO_OVERRIDE
from rillflow._core.dtype import Kind
from rillflow._core.modes import modes, switched
from rillflow._core.pytree import tree_leaves
from rillflow._core.spec import Spec
from rillflow._core.storage import PrivateLayout
from rillflow._core.tensor import Tensor

if TYPE_CHECKING:
    from rillflow._core.dispatch.primitive import Primitive


_MOST_STEPS = 128  # Compiling takes a third of a millisecond for each.


class NoPlan(BaseException):
    """The composite does something that a plan cannot. No `except Exception` may swallow it."""


@dataclass(eq=False)
class Memory:
    """A placeholder's storage: that of the argument `input`, or one that a step makes."""

    spec: Spec | None
    """That of a step's result. An argument may be any part of its storage."""
    input: str | None = None
    layout: PrivateLayout | None = None
    offset: int = 0
    """Where an argument lies in a storage of private layout."""
    histories: int = 0
    """How many recorded writes it has had."""
    exported = False  # A plan that writes checks this.

    @property
    def memory(self) -> Memory:
        return self

    def __getattr__(self, name: str) -> NoReturn:
        raise NoPlan


class Link(NamedTuple):
    """How a placeholder is a view of another, which is an argument or no view."""

    parent: Placeholder
    steps: ViewSteps
    tracked: bool
    histories: int


@dataclass(frozen=True, eq=False)
class Symbol:
    """A number that each run of the plan gets anew. It can only be an operand of a primitive."""

    name: str
    example: Any

    def _refuse(self, *others: object) -> NoReturn:
        raise NoPlan

    __bool__ = __eq__ = __ne__ = _refuse
    __hash__ = object.__hash__


class Placeholder(Tensor):
    """A tensor with no elements. An argument's history and link are unknown, and so unset."""

    __slots__ = ("_counter", "_input", "_link", "_start")
    _counter: object
    """Stands for its version counter. That of an argument or a result is its memory."""
    _input: str | None
    _link: Link | None
    _start: int
    """Its offset in bytes, from the argument or the result that it is a view of."""
    _storage: Any
    __torch_function__ = NO_OVERRIDE
    is_lazy = False

    def __getattr__(self, name: str) -> NoReturn:
        raise NoPlan

    def __setattr__(self, name: str, value: Any) -> None:
        if self._input is None and name == "_view" and value is None:
            _set(self, _link=None)
        elif self._input is None and name == "_requires_grad" and self._node is None:
            _set(self, _requires_grad=value)
        else:
            raise NoPlan

    def _refresh(self) -> None:
        if self._link is not None and self._link.histories != self._storage.histories:
            raise NoPlan

    def _alias(self, cls: Any = None) -> Any:
        if cls is not None:
            raise NoPlan
        return _placeholder(self._spec, self._storage, self._start, self._counter)

    def _with_spec(self, spec: Spec) -> Tensor:
        return _placeholder(spec, self._storage, self._start, self._counter)

    @property  # type: ignore[misc]
    def data(self) -> Any:
        return _placeholder(self._spec, self._storage, self._start, object())

    def _check_write(self, recording: bool) -> None:
        """Of the writes that autograd sees, a plan takes those to whole tensors."""
        if not modes.grad or self._spec.dtype._kind < Kind.FLOAT:
            return
        base = self._link.parent if self._link else self
        recorder = cast(Recorder, modes.tracer)
        if self._link is not None and (recording or base._requires_grad):
            raise NoPlan
        if base._input is None:
            if base._requires_grad and base._node is None:
                raise NoPlan
        elif recording or base._requires_grad:
            recorder.require(f"{base._input}._view is None")
            if base._requires_grad:
                recorder.require(f"{base._input}._node is not None")
        else:
            link = f"{base._input}._view"
            recorder.require(f"({link} is None or not {link}.base._requires_grad)")


def _set(placeholder: Placeholder, **slots: Any) -> None:
    for name, value in slots.items():
        object.__setattr__(placeholder, name, value)


def _placeholder(spec: Spec, memory: Memory, start: int = 0, counter: object = None) -> Placeholder:
    is_local = spec.device._kind is None
    if spec.kind not in (None, "batched") or not spec.physical.numel or not is_local:
        raise NoPlan
    made = object.__new__(Placeholder)
    _set(made, _spec=spec, _storage=memory, _start=start, _requires_grad=False)
    _set(made, _counter=counter or memory, _input=None, _link=None, _node=None, _output=0)
    return made


class Record(NamedTuple):
    """What autograd keeps of a step. An edge is an argument's name, or a node and a result."""

    node: PrimitiveNode
    edges: list[str | tuple[PrimitiveNode, int] | None]
    product: Product


class Step(NamedTuple):
    call: Call
    operands: Sequence[Any]
    results: Sequence[Placeholder]
    writes: bool
    """Whether the results are existing tensors."""
    record: Record | None = None


class Effect(NamedTuple):
    """A call of a Python function, which gives numbers."""

    function: Callable[[], Sequence[Any]]
    results: Sequence[Symbol]


@dataclass
class Recording:
    inputs: dict[str, tuple[Any, ...]] = field(default_factory=dict)
    """By name, the path to each tensor and number in `(args, kwargs)`."""
    constants: dict[str, Tensor] = field(default_factory=dict)
    """Further inputs, which the composite made from values in the key."""
    conditions: list[str] = field(default_factory=list)
    """Python expressions of the inputs, which must be true."""
    assumptions: dict[Callable[[], Any], Any] = field(default_factory=dict)
    steps: list[Step | Effect] = field(default_factory=list)
    result: Any = None
    is_deferred: bool = False
    """Whether its steps go to `Call.defer`, so that it touches no array and knows no layout."""
    is_complete: bool = False
    """If not, calls that meet the conditions have no plan."""


class Recorder:
    """Stands in `modes.tracer`. An operator that asks it for anything else gets no plan."""

    kind = "recorded"

    def __init__(self, for_primitive: bool) -> None:
        self._for_primitive = for_primitive
        self._recording = Recording(is_deferred=modes.queue is not None)
        self._arguments: dict[str, Any] = {}
        self._placeholders: dict[int, Placeholder] = {}

    def __getattr__(self, name: str) -> NoReturn:
        raise NoPlan

    def record(
        self, composite: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Recording:
        recording = self._recording
        try:
            if usable_device(None)._kind is not None:  # Factories would talk to other ranks.
                raise NoPlan
            given = tuple(self._stand_for(x, (0, i)) for i, x in enumerate(args))
            named = {name: self._stand_for(x, (1, name)) for name, x in kwargs.items()}
            with switched(tracer=self):
                recording.result = composite(given, named)
            self._require_separate_targets()
        except (NoPlan, Exception):  # If the fault is the caller's, the call itself will raise it.
            return recording
        recording.is_complete = recording.result is not None or bool(recording.steps)
        return recording

    def _stand_for(self, value: Any, path: tuple[Any, ...]) -> Any:
        if type(value) in SEQUENCES and not (self._for_primitive and path[:2] != (1, "out")):
            items = [self._stand_for(x, (*path, i)) for i, x in enumerate(value)]
            return type(value)(items)
        is_input = self._for_primitive and path[0] == 0 and value is not None
        if not (is_input or isinstance(value, Tensor)):
            return value
        name = f"x{len(self._arguments)}"
        self._recording.inputs[name], self._arguments[name] = path, value
        if not isinstance(value, Tensor):
            return Symbol(name, value)
        if (known := self._placeholders.get(id(value))) is not None:
            self._recording.conditions.append(f"{name} is {known._input}")
            return known
        return self._input(name, value)

    def _input(self, name: str, value: Tensor) -> Placeholder:
        layout = value._storage.layout if modes.queue is None else None
        memory = Memory(None, name, layout, value._offset)
        made = self._placeholders[id(value)] = _placeholder(value._spec, memory)
        _set(made, _input=name, _requires_grad=value._requires_grad)
        object.__delattr__(made, "_node")
        return made

    def require(self, condition: str) -> None:
        """End the recording unless an expression of the inputs is true."""
        holds = eval(condition, {}, self._arguments)
        text = condition if holds else f"not ({condition})"
        if text not in self._recording.conditions:
            self._recording.conditions.append(text)
        if not holds:
            raise NoPlan

    def _require_separate_targets(self) -> None:
        """An argument that is written must be writable, and overlap no other."""
        steps = [step for step in self._recording.steps if type(step) is Step and step.writes]
        names = [x._input for x in self._placeholders.values()]
        written = {x._storage.input for step in steps for x in step.results}
        if not written.isdisjoint(self._recording.constants):
            raise NoPlan
        for position, name in enumerate(names):
            if name in written:
                others = [x for i, x in enumerate(names) if i > position or x not in written]
                own = f"{name}._storage"
                for other in others:
                    self.require(f"{own} is not {other}._storage")
                shared = [f"{own}.is_read_only", *(f"{x}._storage.exported" for x in others)]
                self.require(f"not ({own}.exported and ({' or '.join(shared)}))")

    def constant(self, tensor: Tensor) -> None:
        name = f"x{len(self._arguments)}"
        self._recording.constants[name] = self._arguments[name] = tensor
        self._input(name, tensor)

    def assume(self, function: Callable[[], Any]) -> Any:
        """The value of a function of no tensor, which the plan checks before each run."""
        return self._recording.assumptions.setdefault(function, function())

    def next_draw(self, generator: Any, device: Any) -> Sequence[Symbol]:
        count = len(self._recording.steps)
        words = Symbol(f"seed{count}", 0), Symbol(f"draw{count}", 0)
        self._recording.steps.append(Effect(functools.partial(generator._next_draw, device), words))
        return words

    def _placeholder_of(self, x: Tensor) -> Placeholder:
        known = x if type(x) is Placeholder else self._placeholders.get(id(x))
        if known is None or (known is not x and known._input not in self._recording.constants):
            raise NoPlan
        return known

    def dispatch(
        self, primitive: Primitive[Any], operands: Sequence[Any], out: Any, attrs: dict[str, Any]
    ) -> Any:
        operands = [self._placeholder_of(x) if isinstance(x, Tensor) else x for x in operands]
        if out is not None and any(type(x) is not Placeholder for x in tree_leaves(out)):
            raise NoPlan
        examples = [x.example if type(x) is Symbol else x for x in operands]
        with switched(tracer=None):
            call = primitive.call_for(examples, attrs)
        if call.redispatch is not None:
            return call.redispatch(operands, out)
        has_plans = type(call) is Call or call.defer is not None or call.unwraps
        if not has_plans or len(self._recording.steps) >= _MOST_STEPS:
            raise NoPlan
        return _RecordedCall(call, self._recording.steps).apply(operands, out)


class _RecordedCall(Call):
    """A call that notes a step where it would run."""

    def __init__(self, call: Call, steps: list[Step | Effect]) -> None:
        vars(self).update(vars(call))
        self._call, self._steps = call, steps

    @property
    def derivative(self) -> Derivative:
        return self._call.derivative

    def _record(self, operands: Sequence[Any], results: Sequence[Placeholder]) -> Record:
        edges: list[Any] = [None] * len(operands)
        for position in self.derivative.differentiable:
            if (x := operands[position])._requires_grad:
                try:
                    node = x._node
                except NoPlan:  # It is an argument, as the caller gave it.
                    edges[position] = x._input
                    continue
                if node is None:
                    raise NoPlan
                edges[position] = node, x._output
        node = object.__new__(PrimitiveNode)
        for i in self.inexact:
            _set(results[i], _node=node, _output=i, _requires_grad=True)
        return Record(node, edges, self.derivative.product(tuple(x is not None for x in edges)))

    def run(self, operands: Sequence[Any], recording: bool = False) -> Any:
        results: Any
        if self._call.unwraps:
            results = [x._alias() for x in self._call.unwrapped_run(operands)]
        elif self.window is None:
            results = [_placeholder(spec, Memory(spec)) for spec in self.results]
        else:
            parent = operands[0]
            start = parent._start + self.window.offset * parent._spec.dtype.itemsize
            results = [_placeholder(self.out, parent._storage, start, parent._counter)]
        if self.window is not None and self.primitive.grad is not None:
            self._link(results[0], operands[0])
        record = self._record(operands, results) if recording else None
        self._steps.append(Step(self._call, operands, results, False, record))
        return results[0] if self.single else tuple(results)

    def run_recorded(self, operands: Sequence[Any]) -> Any:
        return self.run(operands, recording=True)

    def _link(self, view: Placeholder, parent: Placeholder) -> None:
        link = parent._link or Link(parent, (), True, parent._storage.histories)
        steps: Any = (*link.steps, (self.primitive, self.attrs))
        _set(view, _link=link._replace(steps=steps, tracked=link.tracked and modes.grad))

    def overwrite(
        self, targets: Sequence[Any], operands: Sequence[Any], safe: Sequence[Any], recording: bool
    ) -> None:
        if self._call.unwraps:
            self._call.run_into(targets, safe)
        for target in targets:
            target._storage.histories += recording
        record = self._record(operands, targets) if recording else None
        self._steps.append(Step(self._call, safe, targets, True, record))
