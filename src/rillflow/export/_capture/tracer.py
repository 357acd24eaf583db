"""The tracer of a capture. It takes each primitive's call, above views and autograd.

A storage holds one value at a time. A tensor is a chain of views of that value, and a write
through the chain gives the storage a new one.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeAlias

import numpy as np

from rillflow._core.callers import running_operator, user_line
from rillflow._core.checks import as_number
from rillflow._core.device import META, Device
from rillflow._core.dispatch import mutation
from rillflow._core.dispatch.call import Window, spec_of
from rillflow._core.dispatch.primitive import Primitive
from rillflow._core.dtype import DType
from rillflow._core.modes import default_modes, modes
from rillflow._core.sizes import SYMBOLIC, hint
from rillflow._core.spec import Spec, make_spec, stride_order
from rillflow._core.storage import Storage
from rillflow._core.tensor import Tensor, assemble
from rillflow._graph.ir import Origin
from rillflow._ops.random.generator import default_generator
from rillflow.export._capture import interpreter
from rillflow.export._capture.aliasing import Aliasing
from rillflow.export._capture.decisions import CaptureError, Decisions, term_of
from rillflow.export._capture.ir import Draw, Node, Value, Weight, mapped, needed_for, varies
from rillflow.export._capture.specs import CapturedSpec, Step, result_shapes, specs_in

Expansions: TypeAlias = Callable[[Primitive[Any]], Callable[..., Any] | None]
"""For a primitive, the tensor code to trace in its place, which may return NotImplemented."""

_READING = "a tensor's values are not known during export, so no branch or shape can depend on them"
_OUTLIVED = "this tensor stood for a value during an export, and has no elements"


class Memory(Storage):
    """Memory that a run will fill. `first` is the input or the weight that it began as."""

    __slots__ = ("first", "is_whole", "tracer", "value")
    is_traced = True

    def __init__(self, tracer: Tracer, value: Value, spec: Spec) -> None:
        self.spec, self.exported, self.writes, self.layout = spec, False, 0, None
        self.tracer, self.value, self.first, self.is_whole = tracer, value, value, True

    @property
    def array(self) -> np.ndarray:  # type: ignore[override]
        if modes.tracer is not self.tracer:
            raise CaptureError(_OUTLIVED)
        self.tracer.refuse(_READING)

    def admit(self, spec: Spec, offset: int) -> None:
        pass


def is_capturing() -> bool:
    return isinstance(modes.tracer, Tracer)


def place_of(tensor: Tensor) -> tuple[Any, ...]:
    """Equal for real tensors that show the same elements."""
    spec = tensor._spec
    return tensor._storage, tensor._offset, spec.shape, spec.strides, spec.dtype


def _hinted(x: Any) -> Any:
    return 0 if type(x) is Draw else hint(x)


class Tracer:
    """It implements `_core.dispatch.tracer.Tracer`."""

    kind = "captured"
    grad = False
    """The gradient mode that the function starts in."""

    def __init__(self, decisions: Decisions, expansions: Expansions | None, target: str) -> None:
        self.decisions, self._expansions, self.target = decisions, expansions, target
        self.nodes: list[Node] = []
        self.weights: dict[Value, Weight] = {}
        self.real: dict[tuple[Any, ...], Memory] = {}
        """What stands for the real tensors, by `place_of`."""
        self.read_weights: dict[Value, str] = {}
        """Those whose elements Python has seen, with the line."""
        self.payloads: dict[int, tuple[Tensor, Tensor]] = {}
        """Real tensors that may be given other data, and an alias of what they had."""
        self.aliasing = Aliasing(decisions)
        self._views: dict[tuple[Any, ...], Value] = {}
        self._draws = 0
        self._origin = Origin("the model", user_line())

    # The protocol.

    def refuse(self, reason: str) -> NoReturn:
        self.decisions.refuse(reason)

    def meet(self, operands: Sequence[Any]) -> None:
        for x in operands:
            if isinstance(x, Tensor) and not x._storage.is_traced:
                self.payloads.setdefault(id(x), (x, x._alias()))

    def constant(self, tensor: Tensor) -> None:
        memory = self._memory_of(tensor)
        memory.first = Value((), tensor.dtype)  # Each run starts afresh, so a write is no update.

    def elements(self, tensor: Tensor) -> np.ndarray:
        nodes = needed_for(self.nodes, [value := self.read(tensor)])
        made = {x for node in nodes for x in node.results}
        sources = {value, *(x for node in nodes for x in node.values)} - made
        if not sources <= self.weights.keys() or any(
            varies((*node.operands, *node.attrs.values())) for node in nodes
        ):
            self.refuse(_READING)
        self.read_weights |= dict.fromkeys(sources, user_line())
        with default_modes():
            known = {x: self.weights[x].tensor for x in sources}
            return interpreter.evaluate(nodes, known, {}, [value])[0]._array()

    def number(self, tensor: Tensor) -> Any:
        return self.elements(tensor).item()

    def _refuse_generator(self, *arguments: Any) -> NoReturn:
        self.refuse("a program can only draw from the default generator, and cannot seed it")

    state_of = set_state = _refuse_generator
    tape: Any = property(_refuse_generator)

    def next_draw(self, generator: Any, device: Device) -> tuple[Any, ...]:
        if generator is not default_generator:
            self._refuse_generator()
        self._draws += 1
        return Draw(self._draws - 1, 0), Draw(self._draws - 1, 1)

    def seed_of_backward(self, gradient: Tensor) -> Tensor:
        self.refuse("a backward pass cannot be exported")

    def dispatch(
        self, primitive: Primitive[Any], operands: Sequence[Any], out: Any, attrs: dict[str, Any]
    ) -> Any:
        tensors = [x for x in operands if isinstance(x, Tensor)]
        if modes.batches or primitive.communicates or any(x._spec.kind for x in tensors):
            self.refuse(
                "sparse and global tensors, vmap and forward derivatives cannot be exported"
            )
        self.meet(tensors)
        operands = self._promoted(primitive, operands, attrs)
        specs = [spec_of(_hinted(x)) for x in operands]
        examples = [x and (x.example or x) for x in specs]
        inferred = primitive.infer(*examples, **{k: mapped(hint, x) for k, x in attrs.items()})
        made = specs_in(inferred)
        devices = [x.device for x in tensors if x.ndim] + [made[0].device]
        if (device := attrs.get("device", devices[0])) is META:
            self.refuse("a meta tensor has no elements to export")
        expansion = self._expansions and self._expansions(primitive)
        results = expansion(*operands, **attrs) if expansion else NotImplemented
        if results is NotImplemented:
            shapes = result_shapes(self.decisions, primitive, specs, attrs)
            shapes = shapes * (len(made) // len(shapes))
            if [tuple(map(hint, shape)) for shape in shapes] != [x.shape for x in made]:
                self.refuse(f"the shape that {primitive.name} gives cannot be kept symbolic")
            self._origin = Origin(running_operator(primitive.name), user_line())
            if isinstance(inferred, Window):
                return self._view(primitive.name, operands[0], attrs, shapes[0], inferred)
            values = self._computed(primitive.name, operands, attrs, shapes, made)
            results = [self.tensor_for(x, y.on(device)) for x, y in zip(values, made, strict=True)]
        else:
            results = [results] if isinstance(results, Tensor) else results
            results = [x.to(y.dtype) for x, y in zip(results, made, strict=False)]
        is_single = isinstance(inferred, Spec | Window)
        if out is None:
            return results[0] if is_single else tuple(results)
        for target, result in zip([out] if is_single else out, results, strict=True):
            mutation.check_writable(target, result._spec, False)
            self.write(target, self._converted(self.read(result), target.dtype))
        return out

    def _promoted(
        self, primitive: Primitive[Any], operands: Sequence[Any], attrs: dict[str, Any]
    ) -> list[Any]:
        operands = [
            x if isinstance(x, Tensor | Draw | None) else as_number("an operand", x)
            for x in operands
        ]
        if primitive.promote is None:
            return operands
        dtypes = primitive.promote(*(spec_of(_hinted(x)) for x in operands), **attrs)
        pairs = zip(operands, dtypes, strict=True)
        return [x.to(dtype) if dtype and isinstance(x, Tensor) else x for x, dtype in pairs]

    # Nodes.

    def _term(self, x: Any) -> Any:
        if type(x) in SYMBOLIC and x.owner is not self.decisions:
            self.refuse(f"the size {x} comes from another export")
        return term_of(x)

    def _add(self, op: str, operands: Sequence[Any], result: Value, **attrs: Any) -> Value:
        self.nodes.append(Node(op, list(operands), attrs, [result], self._origin))
        return result

    def _converted(self, x: Value, dtype: DType) -> Value:
        if x.dtype is dtype:
            return x
        return self._add("copy", [x], Value(x.shape, dtype), dtype=dtype, order=None)

    def _computed(
        self,
        op: str,
        operands: Sequence[Any],
        attrs: dict[str, Any],
        shapes: Sequence[Any],
        made: Sequence[Spec],
    ) -> list[Value]:
        pairs = zip(shapes, made, strict=True)
        results = [Value(tuple(map(self._term, shape)), x.dtype) for shape, x in pairs]
        shape, dtype = results[0].shape, results[0].dtype
        if op == "assign":  # It ignores its target's old values.
            if isinstance(source := operands[1], Tensor):
                value = self._converted(self.read(source), dtype)
                return [self._stepped(value, Step("expand", {"shape": shape}, shape, dtype))]
            op, operands = "full", [source]
            attrs = {"shape": shape, "dtype": dtype, "device": made[0].device, "order": None}
        values = [self.read(x) if isinstance(x, Tensor) else self._term(x) for x in operands]
        if op == "copy":
            return [self._converted(values[0], dtype)]
        attrs = {key: mapped(self._term, x) for key, x in attrs.items()}
        self.nodes.append(Node(op, values, attrs, results, self._origin))
        return results

    # Tensors and their memory.

    def detached(self, tensor: Tensor) -> Tensor:
        """What `detach()` and `data` make an alias of."""
        return tensor

    def meet_own_gradient(self) -> None:
        """Hear that an `autograd.Function` is about to be traced through."""

    def tensor_for(self, value: Value, example: Spec) -> Tensor:
        spec = CapturedSpec(map(self.decisions.number, value.shape), example)
        return assemble(spec, Memory(self, value, example), 0, [0])

    def _memory_of(self, tensor: Tensor) -> Memory:
        if isinstance(storage := tensor._storage, Memory) and storage.tracer is self:
            if not isinstance(tensor._spec, CapturedSpec):
                self.refuse("a tensor that is laid over another's storage cannot be exported")
            return storage
        if storage.is_traced or tensor._spec.kind or tensor.is_meta:
            self.refuse("a sparse, global or meta tensor, or one of another trace, cannot be used")
        if (place := place_of(tensor)) not in self.real:
            value = Value(tensor._spec.shape, tensor.dtype)
            self.weights[value] = Weight(tensor._alias(), None)
            memory = self.real[place] = Memory(self, value, tensor._spec)
            memory.is_whole = not tensor._offset and tensor._spec.is_dense
        return self.real[place]

    def _view(
        self, op: str, x: Tensor, attrs: dict[str, Any], shape: Any, window: Window
    ) -> Tensor:
        memory, example = self._memory_of(x), window.spec
        offset = x._offset + window.offset * x.itemsize
        attrs = {key: mapped(self._term, item) for key, item in attrs.items()}
        steps = getattr(x._spec, "steps", ())
        if op == "as_strided":
            steps = self._flattening(memory, attrs)
            attrs["offset"] = offset // x.itemsize
            if offset + example.span > memory.nbytes or x.dtype is not memory.value.dtype:
                self.refuse("as_strided must stay inside its input to be exported")
        step = Step(op, attrs, tuple(map(self._term, shape)), example.dtype)
        view: Tensor = assemble(
            CapturedSpec(shape, example, (*steps, step)), memory, offset, x._versions
        )
        self.read(view)  # Its node gets this line.
        return view

    def _flattening(self, memory: Memory, attrs: dict[str, Any]) -> tuple[Step, ...]:
        """The steps that give a storage's elements in the order of memory."""
        shape, dtype = memory.value.shape, memory.value.dtype
        for size in (*shape, *attrs["shape"], *attrs["strides"], attrs["offset"]):
            self.decisions.fix(self.decisions.number(size))
        if not memory.is_whole:
            self.refuse("as_strided must be given a whole tensor to be exported")
        order, flat = stride_order(memory.spec.strides), (memory.spec.numel,)
        permuted = Step("permute", {"dims": order}, tuple(shape[d] for d in order), dtype)
        return permuted, Step("view", {"shape": flat}, flat, dtype)

    def _stepped(self, x: Value, step: Step) -> Value:
        if step.op == "permute":
            if list(step.attrs["dims"]) == sorted(step.attrs["dims"]):
                return x
        elif step.op in ("view", "expand", "squeeze", "slice") and step.shape == x.shape:
            return x
        if (key := (x, step.op, *step.attrs.items())) not in self._views:
            self._views[key] = self._add(step.op, [x], Value(step.shape, step.dtype), **step.attrs)
        return self._views[key]

    def read(self, tensor: Tensor) -> Value:
        """A tensor's current value."""
        self.aliasing.read(memory := self._memory_of(tensor))
        value = memory.value
        for step in getattr(tensor._spec, "steps", ()):
            value = self._stepped(value, step)
        return value

    def write(self, target: Tensor, new: Value) -> None:
        memory = self._memory_of(target)
        for other in self.aliasing.write(memory):
            if other.first in self.weights:  # The next call reads it.
                self.aliasing.read(other)
        memory.value = self._written(memory.value, getattr(target._spec, "steps", ()), new)

    def _written(self, x: Value, steps: Sequence[Step], new: Value) -> Value:
        """Go down the steps to the target, and undo each on the way back."""
        if not steps:
            return new
        (op, attrs, _, _), view = steps[0], self._stepped(x, steps[0])
        new = self._written(view, steps[1:], new)
        if view is x:
            return new
        if op in ("view", "squeeze", "unsqueeze"):
            return self._stepped(new, Step("view", {"shape": x.shape}, x.shape, x.dtype))
        if op == "permute":
            dims = tuple(map(attrs["dims"].index, range(len(x.shape))))
            return self._stepped(new, Step(op, {"dims": dims}, x.shape, x.dtype))
        if op == "view_dtype":
            return self._stepped(new, Step(op, {"dtype": x.dtype}, x.shape, x.dtype))
        if op == "expand":
            if [n for n in view.shape if n != 1] != [n for n in x.shape if n != 1]:
                self.refuse("a write through an expanded tensor cannot be exported; clone it first")
            return self._stepped(new, Step("view", {"shape": x.shape}, x.shape, x.dtype))
        return self._add("update", [x, new], Value(x.shape, x.dtype), view=op, **attrs)

    def input(self, shape: tuple[Any, ...], like: Tensor) -> Tensor:
        """A contiguous tensor for a new input."""
        sizes = tuple(hint(self.decisions.number(n)) for n in shape)
        return self.tensor_for(Value(shape, like.dtype), make_spec(sizes, like.dtype, like.device))
