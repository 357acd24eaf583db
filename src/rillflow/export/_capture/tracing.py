"""One trace of a function, which leaves its modules and tensors as they were."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from rillflow._core.checks import describe
from rillflow._core.modes import flush, modes, switched
from rillflow._core.pytree import TreeSpec, tree_flatten
from rillflow._core.tensor import Tensor
from rillflow.compiler._python_state import holds_tensors
from rillflow.export._capture.decisions import CaptureError, Decisions, term_of
from rillflow.export._capture.ir import Program, Weight, needed_for
from rillflow.export._capture.tracer import Expansions, Tracer, place_of
from rillflow.nn.modules.module import Module, register_module_forward_pre_hook


@dataclass
class Subject:
    """A function, and the arguments that it is captured for."""

    function: Callable[..., Any]
    modules: dict[str, Module]
    """By the prefix of their tensors' names."""
    leaves: list[Any]
    tree: TreeSpec
    input_names: list[str]
    expansions: Expansions | None
    target: str
    tracer: Callable[..., Tracer] = Tracer
    rebound: dict[int, Tensor] = field(default_factory=dict)
    """The real tensors that a trace has seen it give other `data`."""

    @property
    def examples(self) -> list[Tensor]:
        return [x for x in self.leaves if isinstance(x, Tensor)]

    def call(self, inputs: Sequence[Tensor]) -> Any:
        given = iter(inputs)
        leaves = [next(given) if isinstance(x, Tensor) else x for x in self.leaves]
        args, kwargs = self.tree.unflatten(leaves)
        return self.function(*args, **kwargs)


def check_holds_no_tensors(what: str, leaves: Sequence[Any]) -> None:
    for x in leaves:
        if not isinstance(x, Tensor) and holds_tensors(x):
            raise CaptureError(
                f"{what} must hold their tensors in lists, tuples, dicts or types that are"
                f" registered with utils._pytree, not in {describe(x)}"
            )


@contextlib.contextmanager
def restoring(subject: Subject) -> Iterator[list[tuple[dict[str, Any], dict[str, Any]]]]:
    """Undo what a block assigns to the modules that it runs. It gets their tables, and copies."""
    seen, tables, tracer = set[Module](), [], modes.tracer

    def add(root: Module, args: Any = ()) -> None:
        for module in () if root in seen or modes.tracer is not tracer else root.modules():
            if module not in seen:
                seen.add(module)
                own = [x for x in vars(module).values() if type(x) is dict]
                for table in (vars(module), module._parameters, module._buffers, *own):
                    tables.append((table, dict(table)))

    for root in subject.modules.values():
        add(root)
    try:
        with register_module_forward_pre_hook(add):
            yield tables
    finally:
        for table, before in tables:
            for key in table.keys() - before.keys():
                del table[key]
            table.update(before)


def _names(subject: Subject) -> dict[tuple[Any, ...], str]:
    names: dict[tuple[Any, ...], str] = {}
    for is_member in (True, False):
        for prefix, root in subject.modules.items():
            for path, module in root.named_modules(prefix=prefix):
                table = module._parameters | module._buffers if is_member else vars(module)
                for key, x in table.items():
                    if isinstance(x, Tensor) and not x._spec.kind:
                        names.setdefault(place_of(x), f"{path}.{key}" if path else key)
    return names


def _write_assignments(tracer: Tracer, tables: Sequence[Any]) -> None:
    """`self.count = self.count + 1` is a write, since the next call would see it."""
    pairs = [
        (old, table[key])
        for table, before in tables
        for key, old in before.items()
        if isinstance(old, Tensor) and isinstance(table.get(key), Tensor) and table[key] is not old
    ]
    pairs += [(old, x) for x, old in tracer.payloads.values() if x._storage is not old._storage]
    read = [(old, tracer.read(new)) for old, new in pairs if place_of(old) in tracer.real]
    for old, new in read:
        if (new.shape, new.dtype) != (old._spec.shape, old.dtype):
            tracer.refuse("a tensor that the model keeps between calls must keep shape and dtype")
        tracer.write(old, new)


def _record_updates(tracer: Tracer, program: Program) -> None:
    users = collections.Counter(place[0] for place in tracer.real)
    for place, memory in tracer.real.items():
        if memory.first in tracer.weights and memory.value is not memory.first:
            if users[place[0]] > 1:
                raise CaptureError("a tensor that the model writes must not share another's memory")
            if line := tracer.read_weights.get(memory.first):
                raise CaptureError(f"the model changes a tensor that Python reads, at {line}")
            program.updates[memory.first] = memory.value


def trace(subject: Subject, shapes: Sequence[tuple[Any, ...]], decisions: Decisions) -> Program:
    """The program for inputs of these shapes."""
    flush("a function is captured")
    tracer, names = subject.tracer(decisions, subject.expansions, subject.target), _names(subject)
    program = Program(argument_tree=subject.tree, input_names=subject.input_names)
    try:
        with switched(tracer=tracer, queue=None, grad=tracer.grad), restoring(subject) as tables:
            inputs = list(map(tracer.input, shapes, subject.examples))
            aliases: list[Tensor] = [x._alias() for x in inputs]  # Inputs may be reshaped in place.
            values = iter(firsts := list(map(tracer.read, inputs)))
            program.arguments = [
                next(values) if isinstance(x, Tensor) else x for x in subject.leaves
            ]
            leaves, program.result_tree = tree_flatten(subject.call(inputs))
            check_holds_no_tensors("the results", leaves)
            program.results = [
                tracer.read(x) if isinstance(x, Tensor) else term_of(x) for x in leaves
            ]
            _write_assignments(tracer, tables)
            lasts = zip(firsts, map(tracer.read, aliases), strict=True)
            program.updates = {first: last for first, last in lasts if last is not first}
    except Exception:
        if decisions.failure is None:
            raise
    finally:
        decisions.is_open = False
        for x, payload in tracer.payloads.values():
            if x._storage is not payload._storage:
                subject.rebound[id(x)] = x
            x._take_payload(payload)
    if decisions.failure is not None:
        raise decisions.failure
    _record_updates(tracer, program)
    program.nodes = needed_for(tracer.nodes, program.kept)
    used = {*program.kept, *program.updates, *(x for node in program.nodes for x in node.values)}
    for value, (tensor, _) in tracer.weights.items():
        if value in used:
            program.weights[value] = Weight(tensor, names.get(place_of(tensor)))
    program.ranges = dict(decisions.ranges)
    program.conditions = list(decisions.conditions.values())
    return program
