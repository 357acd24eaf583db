"""Writing a recording as one Python function, the plan.

It does what the steps' calls would do, but builds a `Tensor` only for what it returns. With
`x` on the CPU, the plan of `x.view(-1) * 2` comes to this:

    def plan(args, kwargs):
        x0 = args[0]
        s0 = x0._storage
        a0 = s0.array
        a1 = c0(a0, x0._offset, c1)
        s1 = new_storage(); s1.array = a1; ...
        t0 = new_tensor(); t0._spec = c2; t0._storage = s1; ...
        return t0

Every value is a constant `c0`, `c1` and on, never text. So plans of one form share their code.
"""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from rillflow._codegen.methods import allocator
from rillflow._core.autograd.graph import attach, edge_of, now
from rillflow._core.autograd.patch import Patch
from rillflow._core.autograd.views import link_to
from rillflow._core.backend import ArrayLayout
from rillflow._core.device import META
from rillflow._core.dispatch.call import Call, ufunc_into
from rillflow._core.dispatch.recorder import (
    Effect,
    Memory,
    NoPlan,
    Placeholder,
    Record,
    Recording,
    Step,
    Symbol,
)
from rillflow._core.modes import QUIET
from rillflow._core.storage import PrivateLayout, layout_lock, translate, unlocked_write
from rillflow._core.tensor import new_storage, new_tensor

Observed = Sequence[tuple[Call, Sequence[PrivateLayout | None]]]
"""Each call that made results in a real run, and their layouts."""

_LARGE_BYTES = 64 * 1024  # Such memory is freed at its last use, and written with no lock.


def _conformed(array: Any, layout: ArrayLayout) -> np.ndarray:
    """A kernel's result, in the dtype and the layout that the following steps expect."""
    result = np.ndarray(layout.shape, layout.dtype, strides=layout.strides)
    result[...] = array
    return result


_GLOBALS = {
    "ndarray": np.ndarray, "quiet": QUIET.copy, "new_tensor": new_tensor,
    "new_storage": new_storage,
    "now": now, "edge_of": edge_of, "attach": attach, "link_to": link_to,
    "conformed": _conformed, "ufunc_into": ufunc_into, "Patch": Patch,
}  # fmt: skip


@functools.lru_cache(maxsize=2048)
def _compiled(source: str) -> Callable[..., Any]:
    namespace: dict[str, Any] = {}
    exec(compile(source, "<rillflow plan>", "exec"), _GLOBALS, namespace)
    return namespace["make"]


def emit(
    recording: Recording,
    observed: Observed,
    composite: Callable[..., Any],
    otherwise: Callable[..., Any],
) -> Callable[..., Any]:
    """A plan that calls `otherwise` unless its conditions hold. At worst it calls `composite`."""
    if recording.is_complete:
        try:
            return _Emitter(recording).plan(observed, otherwise)
        except NoPlan:
            pass
    if not (recording.conditions or recording.assumptions):
        return composite
    emitter = _Emitter(recording)
    emitter.body.append(f"return {emitter.constant(composite)}(args, kwargs)")
    return emitter.function(otherwise)


class _Emitter:
    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self.constants: dict[int, tuple[str, Any]] = {}
        self.loads: list[str] = []  # What is read from the arguments, before the conditions.
        self.conditions = list(recording.conditions)
        self.body: list[str] = []
        self.lock: Any = None
        self.names: dict[tuple[str, int], str] = {}
        self.first_versions: Counter[int] = Counter()  # Writes before a counter is needed.
        self.numbers = itertools.count()

    def constant(self, value: Any) -> str:
        if value is None or type(value) is bool:
            return str(value)
        return self.constants.setdefault(id(value), (f"c{len(self.constants)}", value))[0]

    def _name(self, letter: str, owner: object) -> tuple[str, bool]:
        """The variable for an object's array, storage, tensor and so on, and whether it is new."""
        is_new = (key := (letter, id(owner))) not in self.names
        if is_new:
            self.names[key] = f"{letter}{next(self.numbers)}"
        return self.names[key], is_new

    def _fill(self, name: str, allocate: str, **slots: str) -> None:
        self.body.append(f"{name} = {allocate}()")
        self.body += [f"{name}.{slot} = {value}" for slot, value in slots.items()]

    def plan(self, observed: Observed, otherwise: Callable[..., Any]) -> Callable[..., Any]:
        steps, is_deferred = self.recording.steps, self.recording.is_deferred
        layouts = iter(() if is_deferred else observed)
        dying = _last_uses(steps, self.recording.result, 0 if is_deferred else _LARGE_BYTES)
        for position, step in enumerate(steps):
            if isinstance(step, Effect):
                names = "".join(f"{x.name}, " for x in step.results)
                self.body.append(f"{names}= {self.constant(step.function)}()")
                continue
            self._step(step, layouts)
            for memory in dying.get(position, ()):
                made = (self.names.get((letter, id(memory))) for letter in "as")
                self.body += [f"del {name}" for name in made if name]
        if next(layouts, None) is not None:
            raise NoPlan
        self.body.append(f"return {self._result(self.recording.result)}")
        return self.function(otherwise)

    def function(self, otherwise: Callable[..., Any]) -> Callable[..., Any]:
        for function, value in self.recording.assumptions.items():
            self.conditions.append(f"{self.constant(function)}() == {self.constant(value)}")
        lines = self.body
        if self.conditions:
            lines = [f"if {' and '.join(self.conditions)}:", *_indented(lines)]
        lines = [*self.loads, *lines]
        if self.lock is not None:
            lines = [f"with {self.constant(self.lock)}:", *_indented(lines)]
        if self.conditions:
            lines.append(f"return {self.constant(otherwise)}(args, kwargs)")
        inputs = [
            f"{name} = {'kwargs' if part else 'args'}{''.join(map(self._subscript, path))}"
            for name, (part, *path) in self.recording.inputs.items()
        ]
        inputs += [f"{name} = {self.constant(x)}" for name, x in self.recording.constants.items()]
        plan = ["def plan(args, kwargs):", *_indented([*inputs, *lines]), "return plan"]
        parameters = ", ".join(name for name, _ in self.constants.values())
        make = _compiled("\n".join([f"def make({parameters}):", *_indented(plan)]))
        return make(*(value for _, value in self.constants.values()))

    def _subscript(self, index: int | str) -> str:
        return f"[{index if type(index) is int else self.constant(index)}]"

    # Memory.

    def _storage(self, memory: Memory) -> str:
        name, is_new = self._name("s", memory)
        if is_new and memory.input:
            self.loads.append(f"{name} = {memory.input}._storage")
        elif is_new:
            spec, layout = self.constant(memory.spec), self.constant(memory.layout)
            array = self.names.get(("a", id(memory)), "None")
            self._fill(
                name,
                "new_storage",
                array=array,
                spec=spec,
                layout=layout,
                exported="False",
                writes="0",
            )
        return name

    def _has_counter(self, x: Placeholder) -> bool:
        is_given = x._storage.input and x._counter is x._storage
        return bool(is_given) or ("v", id(x._counter)) in self.names

    def _versions(self, x: Placeholder) -> str:
        if (argument := x._storage.input) and x._counter is x._storage:
            return f"{argument}._versions"
        name, is_new = self._name("v", x._counter)
        if is_new:
            self.body.append(f"{name} = [{self.first_versions[id(x._counter)]}]")
        return name

    def _array(self, memory: Memory) -> str:
        name, is_new = self._name("a", memory)
        if is_new and memory.input:
            self.loads.append(f"{name} = {self._storage(memory)}.array")
            if memory.layout:  # Another thread may have rewritten it since the key was made.
                self.conditions.append(f"{self._storage(memory)}.layout is not None")
        return name

    def _offset(self, x: Placeholder) -> str:
        start = self.constant(x._start) if x._start else "0"
        if not x._storage.input:
            return start
        return f"{x._storage.input}._offset" + f" + {start}" * bool(x._start)

    def _place(self, x: Placeholder) -> tuple[str, ArrayLayout]:
        """A tensor's physical offset in its memory's array, and its physical layout."""
        spec, memory = x._spec, x._storage
        offset, strides = self._offset(x), spec.byte_strides
        if memory.layout is not None:
            reported = x._start + memory.offset
            whole = spec is memory.layout.spec and not reported
            place = (
                (0, memory.layout.strides) if whole else translate(*memory.layout, spec, reported)
            )
            if place is None:  # The storage would have to be rewritten.
                raise NoPlan
            offset, strides = self.constant(place[0]), place[1]
        return offset, ArrayLayout(spec.shape, spec.dtype._numpy, strides)

    def _window(self, x: Placeholder) -> str:
        """What `Tensor._array` gives."""
        memory, array = x._storage, self._array(x._storage)
        if x._spec is memory.spec and not x._start:
            return array
        offset, (shape, dtype, strides) = self._place(x)
        shape_, dtype_, strides_ = map(self.constant, (shape, dtype, strides))
        window = f'ndarray({shape_}, {dtype_}, {array}.ravel("K"), {offset}, {strides_})'
        if memory.input is None or x._start:
            return window
        return (
            f"({array} if {self._storage(memory)}.spec is {self.constant(x._spec)} else {window})"
        )

    def _number(self, x: Any) -> str:
        return x.name if type(x) is Symbol else self.constant(x)

    # Steps.

    def _step(self, step: Step, layouts: Iterator[Any]) -> None:
        call = step.call
        edges = step.record and [self._edge(edge) for edge in step.record.edges]
        if call.unwraps:
            pass  # The steps before it have done its work.
        elif call.window is not None:
            self._place(step.results[0])
        elif call.out.device is not META and self.recording.is_deferred:
            self._deferred(step)
        elif call.out.device is not META:
            if not step.writes:
                observed, made = next(layouts, (None, ()))
                if observed is not call:
                    raise NoPlan
                for result, layout in zip(step.results, made, strict=True):
                    result._storage.layout = layout
            self._kernel(step)
        for target in step.results if step.writes else ():
            self._note_write(target)
        if step.record and edges:
            self._node(step, step.record, edges)

    def _deferred(self, step: Step) -> None:
        def word(x: Any) -> str:
            if type(x) is not Placeholder:
                return f"{self._number(x)}, "
            return f"({self.constant(x._spec)}, {self._storage(x._storage)}, {self._offset(x)}), "

        operands = "".join(map(word, step.operands))
        targets = "".join(map(word, step.results if step.writes else ()))
        line = f"{self.constant(step.call.defer)}(({operands}), ({targets}))"
        if not step.writes:
            line = (
                "".join(f"{self._name('s', x._storage)[0]}, " for x in step.results) + f"= {line}"
            )
        self.body.append(line)

    def _kernel(self, step: Step) -> None:
        call, targets = step.call, step.results if step.writes else ()
        devices = {x._spec.device for x in step.operands if type(x) is Placeholder}
        if devices - {call.out.device}:
            raise NoPlan
        made = [] if step.writes else [self._array(x._storage) for x in step.results]
        assign = "" if step.writes else f"{', '.join(made)}{',' * (not call.single)} = "
        places = [self._place(x) if type(x) is Placeholder else None for x in step.operands]
        results = [self._place(x) for x in step.results]
        operands = [
            place[1] if place else x.example if type(x) is Symbol else x
            for x, place in zip(step.operands, places, strict=True)
        ]
        layouts = [layout for _, layout in results]
        if kernel := call.out.device._backend.specialize(call, operands, layouts, step.writes):
            words = [
                f"{self._array(x._storage)}, {place[0]}" if place else self._number(x)
                for x, place in zip((*step.operands, *targets), (*places, *results), strict=False)
            ]
            self.body.append(f"{assign}{self.constant(kernel)}({', '.join(words)})")
            return
        words = [
            self._window(x) if type(x) is Placeholder else self._number(x) for x in step.operands
        ]
        words.insert(0, self.constant(call.kernel))
        if targets and isinstance(call.kernel, np.ufunc):
            words = ["ufunc_into", words[0], self._window(targets[0]), f"[{', '.join(words[1:])}]"]
        elif targets:
            words.append(f"into=[{', '.join(map(self._window, targets))}]")
        self.body.append(f"{assign}quiet().run({', '.join(words)})")
        for name, layout in zip(made, layouts, strict=False):
            strides, dtype = self.constant(layout.strides), self.constant(layout.dtype)
            self.body += [
                f"if type({name}) is not ndarray or {name}.strides != {strides}"
                f" or {name}.dtype is not {dtype}:",
                f"    {name} = quiet().run(conformed, {name}, {self.constant(layout)})",
            ]

    def _note_write(self, target: Placeholder) -> None:
        memory, spec = target._storage, target._spec
        if memory.input and spec.device is not META and not self.recording.is_deferred:
            is_large = spec.numel * spec.dtype.itemsize >= _LARGE_BYTES
            if memory.layout or self.lock is None:
                self.lock = unlocked_write if is_large and not memory.layout else layout_lock
        if self._has_counter(target):
            self.body.append(f"{self._versions(target)}[0] += 1")
        else:
            self.first_versions[id(target._counter)] += 1
        if memory.input or ("s", id(memory)) in self.names:
            self.body.append(f"{self._storage(memory)}.writes += 1")

    # Autograd.

    def _edge(self, edge: Any) -> str:
        if edge is None:
            return "None"
        if type(edge) is str:
            return f"edge_of({edge}) if {edge}._node is None else ({edge}._node, {edge}._output)"
        return f"({self._name('n', edge[0])[0]}, {edge[1]})"

    def _saved(self, x: Any) -> str:
        if type(x) is not Placeholder:
            return self._number(x)
        storage, versions = self._storage(x._storage), self._versions(x)
        return (
            f"({self.constant(x._spec)}, {storage}, {self._offset(x)}, {versions}, {versions}[0])"
        )

    def _node(self, step: Step, record: Record, edges: Sequence[str]) -> None:
        call, values = step.call, [*step.operands, *step.results]
        saved = ", ".join([f"{slot}: {self._saved(values[slot])}" for slot in record.product.saves])
        name = self._name("n", record.node)[0]
        node_class: Any = type(record.node)
        self._fill(
            name, self.constant(allocator(node_class)), edges=f"[{', '.join(edges)}]",
            specs=self.constant(call.results), sequence="now()", hooks="None",
            _product=self.constant(record.product), _saved=f"{{{saved}}}",
        )  # fmt: skip
        for i in call.inexact if step.writes else ():
            if argument := step.results[i]._input:
                self.body.append(f"attach({argument}, ({name}, {i}))")

    # Results.

    def _tensor(self, x: Placeholder) -> str:
        if x._storage.input in self.recording.constants:  # The caller could write to it.
            raise NoPlan
        if x._input:
            return x._input
        name, is_new = self._name("t", x)
        if not is_new:
            return name
        x._refresh()
        link = "None"
        if x._link is not None:
            parent, steps, tracked, _ = x._link
            link = f"link_to({self._tensor(parent)}, {self.constant(steps)}, {tracked})"
        self._fill(
            name, "new_tensor", _spec=self.constant(x._spec), _storage=self._storage(x._storage),
            _offset=self._offset(x), _versions=self._versions(x), _view=link, _leaf="None",
            _node=self._name("n", x._node)[0] if x._node else "None", _output=str(x._output),
            _requires_grad=str(x._requires_grad),
        )  # fmt: skip
        return name

    def _result(self, value: Any) -> str:
        if value is None:
            return "None"
        if type(value) is Placeholder:
            return self._tensor(value)
        if type(value) is Patch:
            return f"Patch({self._result(value.values)}, {self.constant(value.region)})"
        if not isinstance(value, tuple | list):
            raise NoPlan
        items = "".join(f"{self._result(item)}, " for item in value)
        if hasattr(value, "_fields"):
            return f"tuple.__new__({self.constant(type(value))}, ({items}))"
        if type(value) not in (tuple, list):
            raise NoPlan
        return f"({items})" if type(value) is tuple else f"[{items}]"


def _indented(lines: Sequence[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def _last_uses(steps: Sequence[Step | Effect], result: Any, least: int) -> dict[int, list[Memory]]:
    """By step, the intermediate values of at least so many bytes that nothing later needs."""
    last: dict[Memory, int] = {}
    for position, step in enumerate(steps):
        for x in (*step.operands, *step.results) if isinstance(step, Step) else ():
            if type(x) is Placeholder:
                last[x._storage] = position
    pending = [result]
    while pending:
        if isinstance(value := pending.pop(), tuple | list):
            pending += value
        elif type(value) is Patch:
            pending.append(value.values)
        elif type(value) is Placeholder:
            last.pop(value._storage, None)
    dying: dict[int, list[Memory]] = {}
    for memory, position in last.items():
        if (spec := memory.spec) and spec.numel * spec.dtype.itemsize >= least:
            dying.setdefault(position, []).append(memory)
    return dying
