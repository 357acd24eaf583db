"""The record of a primitive operator, and dispatch.

A call goes through promotion, autograd, the global step, and then the tracer or the kernel. All
that depends on metadata alone (checks, result specs, the choice of kernel) is worked out once, and
cached as a `Call`.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from threading import get_ident
from typing import Any, ClassVar, Generic, NamedTuple, Protocol, TypeAlias, TypeVar, overload

import numpy as np

from rillflow._core import sparse
from rillflow._core.autograd.views import ViewLink
from rillflow._core.autograd.vjp import Derivative, GradRules
from rillflow._core.checks import as_number, describe
from rillflow._core.device import CPU, META, Device
from rillflow._core.dispatch import mutation
from rillflow._core.dtype import DType, Kind
from rillflow._core.modes import QUIET, modes, settings
from rillflow._core.promotion import NUMBER_TYPES, number_spec
from rillflow._core.pytree import leaves_of
from rillflow._core.sbp import Signature
from rillflow._core.spec import Spec
from rillflow._core.storage import layout_lock, movers, writes_under_way
from rillflow._core.tensor import SparseSpec, Tensor, adopt, arrays_of, assemble, shape_only

R = TypeVar("R")

Kernel: TypeAlias = Callable[..., Any]
"""Takes an array or a number for each operand, and returns fresh arrays in any layout.

If its primitive `writes_in_place`, it also takes `into=`, the arrays to put the results in; or
else it is one of NumPy's ufuncs.
"""

Binder: TypeAlias = Callable[["Call"], Kernel | None]
"""Specialises a kernel to a call's metadata, or declines."""

PRIMITIVES: dict[str, Primitive[Any]] = {}

_MAX_CACHED_CALLS = 2048


class Window(NamedTuple):
    """What a view primitive infers: a spec, and how many elements past its operand it starts."""

    spec: Spec
    offset: int = 0


@dataclass(eq=False)
class Primitive(Generic[R]):
    """An operator that is not written in terms of others.

    Positional arguments are operands: tensors, Python numbers or None. Keyword arguments are
    attributes, which must be hashable. `infer`, `promote` and `sbp` take the same arguments,
    with specs for the operands.
    """

    name: str
    operand_names: Sequence[str]
    infer: Callable[..., Any]
    """Checks the arguments, and gives the results' specs or, for a view, a `Window`."""
    sbp: Callable[..., list[Signature]]
    grad: GradRules | None = None
    """See `rules`. With neither this nor `decompose`, results do not require gradients."""
    decompose: Callable[..., Any] | None = None
    """The same function of other operators. Without `grad`, it is what autograd records."""
    promote: Callable[..., Sequence[DType | None]] | None = None
    """The dtype that each operand is converted to first."""
    formula: Callable[..., Any] | None = None
    """For a pointwise primitive: `formula(math, *operands, **attrs)` on single elements."""
    holomorphic: bool = False
    """Whether `grad`, written for real numbers, gives the complex derivative too."""
    writes_in_place: bool = False
    communicates: bool = False
    """Whether other ranks wait for it, so that a graph may neither drop nor move it."""
    on_pieces: Callable[..., Any] | None = None
    """For a primitive that only global tensors need: the operators that each rank runs instead."""
    is_variadic: bool = False
    is_shortcut: bool = False
    """See `shortcut`."""

    def __post_init__(self) -> None:
        if PRIMITIVES.setdefault(self.name, self) is not self:
            raise ValueError(f"there is already a primitive named {self.name}")
        self.binders: dict[str, list[Binder]] = {}  # By device type; the latest is asked first.
        self._calls: dict[tuple[Any, ...], Call] = {}

    def __repr__(self) -> str:
        return f"<primitive {self.name}>"

    def register(self, device_type: str, binder: Binder) -> None:
        self.binders.setdefault(device_type, []).insert(0, binder)
        self._calls.clear()

    def __call__(self, *operands: Any, out: Any = None, **attrs: Any) -> R:
        """Run the primitive. With `out`, a tensor or a tuple, write the results there in place."""
        return self.apply(operands, out, attrs)

    def apply(self, operands: tuple[Any, ...], out: Any, attrs: dict[str, Any] | None = None) -> R:
        """The same, for the smallest operators, which would spend a tenth of their time packing."""
        key: list[Any] = []
        tracked = False
        for operand in operands:
            if isinstance(operand, Tensor):
                key.append(operand._spec)
                if operand._view is not None:
                    operand._view.refresh(operand)
                if operand._requires_grad:
                    tracked = True
            else:
                key.append(type(operand))
        if modes.tracer is not None:
            modes.tracer.meet(operands if out is None else (*operands, *leaves_of(out)))
            key.append("traced")
        if attrs:
            key += attrs.items()
        if (call := self._calls.get(tuple(key))) is None:
            if len(self._calls) >= _MAX_CACHED_CALLS:
                self._calls.clear()
            call = self._calls[tuple(key)] = Call.plan(self, operands, attrs or {})
        if call.detour is not None:
            return call.detour(operands, out)
        recording = tracked and modes.grad and call.inexact
        if tracked and not recording and modes.on_unrecorded and call.inexact:
            modes.on_unrecorded(operands)
        results: Any
        if out is not None:
            call.write((out,) if call.single else out, operands, bool(recording))
            return out
        if not recording:
            results = call.run(operands)
        elif call.derivative is None:
            steps = self.decompose
            results = steps(*operands, **call.attrs) if steps else call.run(operands)
        else:
            results = call.run(operands)
            node = call.derivative.record(operands)
            made = (results,) if call.single else results
            if node.wanted:
                node.save(operands + made)
            for i in call.inexact:
                result = made[i]
                result._node, result._output, result._requires_grad = node, i, True
        return results

    def on_pair(self, a: Any, b: Any, out: Any) -> Any:
        """`apply`, without its loops where two tensors give one. No call is more frequent."""
        usual = out is None and isinstance(a, Tensor) and isinstance(b, Tensor)
        call: Any = self._calls.get((a._spec, b._spec)) if usual else None
        if call is None or not call.is_simple or a._view or b._view or modes.tracer is not None:
            return self.apply((a, b), out)
        result = adopt(QUIET.copy().run(call.kernel, a._array(), b._array()), call.out)
        if not (a._requires_grad or b._requires_grad):
            return result
        if modes.grad:
            node = call.derivative.record((a, b))
            node.save((a, b, result))
            result._node, result._requires_grad = node, True
        elif modes.on_unrecorded:
            modes.on_unrecorded((a, b))
        return result


class Call:
    """A primitive applied to operands of known metadata."""

    on_ranks: ClassVar[type[Call]]
    while_tracing: ClassVar[type[Call]]
    """The subclasses for global tensors and for graphs, which register themselves here."""
    is_replayed = False
    """Whether it runs in a graph, where even a tiny tuned kernel is quicker than NumPy."""
    is_simple = False
    """Whether its kernel gives one result, which has a derivative."""
    detour: Callable[[Sequence[Any], Any], Any] | None = None
    """What takes the operands and `out`, if this call only leads to others."""

    @staticmethod
    def plan(primitive: Primitive[Any], operands: Sequence[Any], attrs: dict[str, Any]) -> Call:
        devices = [x.device for x in operands if isinstance(x, Tensor)] + [attrs.get("device", CPU)]
        if primitive.is_shortcut and not _takes_shortcut(primitive, operands, attrs):
            return _LongWay(primitive, operands, attrs)
        if any(device._is_global for device in devices):
            return Call.on_ranks(primitive, operands, attrs)
        return (Call if modes.tracer is None else Call.while_tracing)(primitive, operands, attrs)

    def __init__(
        self, primitive: Primitive[Any], operands: Sequence[Any], attrs: dict[str, Any]
    ) -> None:
        self.primitive, self.attrs = primitive, attrs
        self.operands: tuple[Any, ...] = tuple(map(spec_of, operands))
        if SparseSpec in map(type, self.operands):  # A rule stands in for inference and kernel.
            self.inexact, self.single = list[int](), True
            vars(self).update(sparse.bind(primitive.name, attrs))
            return
        if conversions := self._conversions(operands):
            self.detour = functools.partial(self._convert, conversions)
            return
        device = _common_device(self.operands)
        device = attrs.get("device", device)
        inferred = primitive.infer(*self.operands, **attrs)
        self.window = inferred if isinstance(inferred, Window) else None
        self.single = isinstance(inferred, Spec | Window)
        results = (inferred.spec,) if self.window else (inferred,) if self.single else inferred
        self.results = self._placed([spec.on(device or spec.device) for spec in results])
        self.out = self.results[0]
        self.inexact = [i for i, spec in enumerate(self.results) if spec.dtype._kind >= Kind.FLOAT]
        self.derivative = None if primitive.grad is None else Derivative(self, primitive.grad)
        self.kernel = None if self.window or self.out.device is META else self._bind()
        self.is_simple = bool(self.kernel and self.single and self.inexact and self.derivative)

    def _conversions(self, operands: Sequence[Any]) -> Mapping[int, DType | Device | None]:
        """The operands to convert first: tensors to a dtype or a GPU, the rest to numbers."""
        unusual = [
            i for i, x in enumerate(operands)
            if not isinstance(x, Tensor | Spec | None) and type(x) not in NUMBER_TYPES
        ]  # fmt: skip
        if unusual:
            return dict.fromkeys(unusual)
        if (fetched := self._fetched()) or self.primitive.promote is None:
            return fetched
        dtypes = self.primitive.promote(*self.operands, **self.attrs)
        return {
            i: dtype
            for i, (operand, dtype) in enumerate(zip(operands, dtypes, strict=True))
            if dtype and isinstance(operand, Tensor) and operand.dtype is not dtype
        }

    def _fetched(self) -> dict[int, Device]:
        """The CPU tensors that go along to a GPU: 0-d ones, and `*indices` into its tensor."""
        specs, names = self.operands, self.primitive.operand_names
        gpu = next((x.device for x in specs if x and x.device._is_gpu), None)
        if gpu is None:
            return {}
        takes_indices = self.primitive.is_variadic and names[-1] == "indices"
        first_index = len(names) - 1 if takes_indices and specs[0].device is gpu else len(specs)
        return {
            i: gpu
            for i, x in enumerate(specs)
            if x and x.device is CPU and not x.is_number and (not x.ndim or i >= first_index)
        }

    def _convert(self, goals: Mapping[int, Any], operands: Sequence[Any], out: Any) -> Any:
        converted = list(operands)
        for i, goal in goals.items():
            converted[i] = operands[i].to(goal) if goal else as_number("an operand", operands[i])
        return self.primitive(*converted, out=out, **self.attrs)

    def _placed(self, results: Sequence[Spec]) -> tuple[Spec, ...]:
        return tuple(results)

    def _bind(self) -> Kernel | None:
        device = self.out.device
        if device._is_gpu and any(
            x.dtype.is_floating_point and x.dtype.itemsize == 1 for x in self.results
        ):
            raise NotImplementedError(f"float8 tensors cannot be on {device}; convert with .to()")
        for binder in self.primitive.binders.get(device.type, ()):
            if (kernel := binder(self)) is not None:
                return device._memory.running(kernel)
        raise NotImplementedError(f"{self.primitive.name} has no kernel for {device}")

    def run(self, operands: Sequence[Any]) -> Any:
        if self.kernel is not None:
            arrays = QUIET.copy().run(self.kernel, *arrays_of(operands))
            if self.single:
                return adopt(arrays, self.out)
            return tuple(map(adopt, arrays, self.results))
        if self.window is not None:
            return self._view(operands[0], self.window.offset)
        return shape_only(self.out) if self.single else tuple(map(shape_only, self.results))

    def run_into(self, targets: Sequence[Tensor], operands: Sequence[Any]) -> None:
        if self.kernel is None:
            return
        writes_under_way.add(thread := get_ident())
        try:
            for target in targets:
                if movers or (x := target._storage).array.strides != x.spec.byte_strides:
                    break
            else:
                return self._launch_into(targets, operands)
        finally:
            writes_under_way.discard(thread)
        with layout_lock:
            self._launch_into(targets, operands)

    def _launch_into(self, targets: Sequence[Tensor], operands: Sequence[Any]) -> None:
        if isinstance(self.kernel, np.ufunc):
            QUIET.copy().run(_ufunc_into, self.kernel, targets[0]._array(), arrays_of(operands))
        elif self.kernel is not None:
            QUIET.copy().run(self.kernel, *arrays_of(operands), into=arrays_of(targets))

    def _view(self, parent: Tensor, elements: int) -> Tensor:
        offset = parent._offset + elements * parent._spec.dtype.itemsize
        parent._storage.admit(self.out, offset)
        view: Tensor = assemble(self.out, parent._storage, offset, parent._versions)
        if self.derivative is not None:
            view._view = ViewLink(parent, self.primitive, self.attrs)
        return view

    def write(self, targets: Sequence[Tensor], operands: Sequence[Any], recording: bool) -> None:
        """Run the call with its results going into `targets`, which may be among the operands."""
        direct = self.primitive.writes_in_place and not (recording and self.derivative is None)
        for position, spec in enumerate(self.results):
            mutation.check_writable(target := targets[position], spec, recording)
            direct = direct and target._spec.dtype is spec.dtype
        node = self.derivative.record(operands) if recording and self.derivative else None
        operands = mutation.isolated(operands, targets, node.wanted if node else ())
        if not direct:
            results = self.primitive(*operands, **self.attrs)
            for target, result in zip(targets, (results,) if self.single else results, strict=True):
                target.copy_(result)
            return
        self.run_into(targets, operands)
        for target in targets:
            mutation.mark_written(target)
        if node is not None:
            node.save((*operands, *targets))
            for i in self.inexact:
                mutation.rebase(targets[i], (node, i))


class _LongWay(Call):
    """A call that a shortcut does not take."""

    def __init__(
        self, primitive: Primitive[Any], operands: Sequence[Any], attrs: dict[str, Any]
    ) -> None:
        steps: Any = primitive.decompose
        self.detour = lambda operands, out: steps(*operands, **attrs)


def _takes_shortcut(
    primitive: Primitive[Any], operands: Sequence[Any], attrs: dict[str, Any]
) -> bool:
    def is_plain(x: Any) -> bool:
        return isinstance(x, Tensor) and x.device is CPU and not x.is_sparse and x._spec.numel > 0

    plain = modes.tracer is None and all(x is None or is_plain(x) for x in operands)
    return plain and primitive.infer(*map(spec_of, operands), **attrs) is not None


def spec_of(operand: Any) -> Spec | None:
    if isinstance(operand, Spec):
        return operand
    if isinstance(operand, Tensor | None):
        return None if operand is None else operand._spec
    if not isinstance(operand, (*NUMBER_TYPES, np.number, np.bool_)):
        raise TypeError(f"expected a tensor or a number, got {describe(operand)}")
    return number_spec(type(as_number("an operand", operand)))


def _common_device(operands: Sequence[Spec | None]) -> Device | None:
    """The device of the tensors among the operands. 0-d CPU tensors go along with any."""
    devices = {x.device for x in operands if x and (x.ndim or x.device is not CPU)}
    if len(devices) > 1:
        names = " and ".join(sorted(map(str, devices)))
        advice = "; to_global() moves them" * any(device._is_global for device in devices)
        raise RuntimeError(f"all tensors must be on one device, got {names}{advice}")
    return devices.pop() if devices else None


class _Definition(Protocol):
    @overload
    def __call__(self, infer: Callable[..., Spec | Window], /) -> Primitive[Tensor]: ...
    @overload
    def __call__(
        self, infer: Callable[..., tuple[Spec, ...]], /
    ) -> Primitive[tuple[Tensor, ...]]: ...


def primitive(**record: Any) -> _Definition:
    """Define a primitive by its `infer` function, named `<name>_p`, and its other fields."""

    def define(infer: Callable[..., Any]) -> Primitive[Any]:
        arguments = inspect.getfullargspec(infer)
        names = [*arguments.args, *filter(None, [arguments.varargs])]
        name = infer.__name__.removesuffix("_p")
        return Primitive(name, names, infer, is_variadic=bool(arguments.varargs), **record)

    return define


def shortcut(steps: Callable[..., Any], **record: Any) -> Callable[[Any], Primitive[Any]]:
    """Define a primitive that does the usual case of a composite, `steps`, in one call.

    Its `infer` gives None for any other case. Those run as `steps`, which has the checks; and so do
    empty, traced and global tensors, and those off the CPU. So it needs no rules for them.
    """
    return primitive(decompose=steps, sbp=lambda *x, **attrs: [], is_shortcut=True, **record)


def configure(**changes: Any) -> None:
    """Change `settings`, and forget the calls that were planned under the old ones."""
    for name, value in changes.items():
        setattr(settings, name, value)
    for known in PRIMITIVES.values():
        known._calls.clear()


def _ufunc_into(ufunc: np.ufunc, target: np.ndarray, operands: Sequence[Any]) -> None:
    if target.flags.c_contiguous:
        ufunc(*operands, out=target, casting="unsafe")
    else:  # In NumPy 2.4, `negative`, `isfinite` and others go wrong when `out` is strided.
        target[...] = ufunc(*operands)
