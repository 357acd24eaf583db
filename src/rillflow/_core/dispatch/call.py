"""A primitive on operands of known metadata, and the handlers that may take it over.

A call goes through promotion, autograd, a handler, and then a back end's kernel. All that depends
on metadata alone (checks, result specs, the choice of kernel) is worked out once, in `__init__`.

A *handler* is a subclass of `Call` for one kind of operand. It overrides `run` and `run_into` to
work below autograd, or `apply` to work above it, and then calls the primitive again on what its
operands wrap. A new transformation is a kind of spec, a name in `HANDLERS`, and one module in
`_transforms` that registers its subclass. Its rule for a primitive is a field of the record, as
`sbp` is for global tensors, or is derived from one.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from rillflow import _lazy
from rillflow._core.autograd.views import link_to
from rillflow._core.autograd.vjp import Derivative
from rillflow._core.checks import as_number, describe
from rillflow._core.device import CPU, META, Device
from rillflow._core.dispatch import mutation
from rillflow._core.dtype import DType, Kind
from rillflow._core.modes import QUIET, modes
from rillflow._core.promotion import NUMBER_TYPES, number_spec
from rillflow._core.spec import Spec
from rillflow._core.storage import Storage, layout_lock, unlocked_write
from rillflow._core.tensor import Tensor, adopt, arrays_of, assemble, shape_only

if TYPE_CHECKING:
    from rillflow._core.dispatch.primitive import Primitive

C = TypeVar("C", bound="type[Call]")

Kernel: TypeAlias = Callable[..., Any]
"""Takes an array or a number for each operand, and returns fresh arrays in any layout.

If its primitive `writes_in_place`, it also takes `into=`, the arrays to put the results in; or
else it is one of NumPy's ufuncs.
"""

Binder: TypeAlias = Callable[["Call"], Kernel | None]
"""Specialises a kernel to a call's metadata, or declines."""

HANDLERS: dict[str, type[Call] | None] = dict.fromkeys(
    ["sparse", "dual", "batched", "global", "traced", "deferred"]
)
"""By kind, outermost first. The first kind that a call has gets it."""


def handler(kind: str) -> Callable[[C], C]:
    """Register the class that takes the calls of one of the kinds in `HANDLERS`."""

    def register(subclass: C) -> C:
        if HANDLERS[kind] is not None:
            raise ValueError(f"there is already a handler for {kind} calls")
        HANDLERS[kind] = subclass
        return subclass

    return register


def make_call(primitive: Primitive[Any], operands: Sequence[Any], attrs: dict[str, Any]) -> Call:
    """Choose by the kinds of the operands' specs, of a factory's device, and of the thread."""
    kinds = {x._spec.kind for x in operands if isinstance(x, Tensor)}
    kinds.update((attrs.get("device", CPU)._kind, modes.tracer.kind if modes.tracer else None))
    kinds.add(None if modes.queue is None else "deferred")
    for kind, subclass in HANDLERS.items():
        if subclass is not None and kind in kinds:
            decomposes = kind in primitive.decomposed_by
            if decomposes and kind == "traced":
                devices = (x._spec.device for x in operands if isinstance(x, Tensor))
                decomposes = not any(x._backend.fuses(primitive) for x in devices)
            return (_Decomposed if decomposes else subclass)(primitive, operands, attrs)
    return Call(primitive, operands, attrs)


class Window(NamedTuple):
    """What a view primitive infers: a spec, and how many elements past its operand it starts."""

    spec: Spec
    offset: int = 0


class Call:
    """A primitive applied to operands of known metadata."""

    is_replayed = False
    """Whether it runs in a graph, where even a tiny tuned kernel is quicker than NumPy."""
    device_advice = ""
    """Ends the error for operands on different devices."""
    redispatch: Callable[[Sequence[Any], Any], Any] | None = None
    """Takes the operands and `out`, if this call converts them or runs as other calls."""
    defer: Callable[[Sequence[Any], Sequence[Any]], Sequence[Storage]] | None = None
    """Lets a handler have plans, which call it in the kernel's place.

    It takes the operands and the targets, with each tensor as its spec, storage and offset, and
    gives the storages of the new results.
    """
    unwraps = False
    """Lets a handler have plans, which hold the calls that it makes on what the operands wrap.

    It then has `unwrapped_run`, and `run_into` too only makes such calls.
    """

    def __init__(
        self, primitive: Primitive[Any], operands: Sequence[Any], attrs: dict[str, Any]
    ) -> None:
        self.primitive, self.attrs = primitive, attrs
        self.operands: tuple[Any, ...] = tuple(map(spec_of, operands))
        if conversions := self._conversions(operands):
            self.redispatch = functools.partial(self._convert, conversions)
            return
        device = _common_device(self.operands, self.device_advice)
        device = attrs.get("device", device)
        inferred = primitive.infer(*self.operands, **attrs)
        self.window = inferred if isinstance(inferred, Window) else None
        self.single = isinstance(inferred, Spec | Window)
        results = (inferred.spec,) if self.window else (inferred,) if self.single else inferred
        self.results = self._placed([spec.on(device or spec.device) for spec in results])
        self.out = self.results[0]
        self.inexact = [i for i, spec in enumerate(self.results) if spec.dtype._kind >= Kind.FLOAT]
        self.kernel = None if self.window or self.out.device is META else self._bind()

    @_lazy.attribute
    def derivative(self) -> Derivative:
        return Derivative(self)

    def apply(self, operands: Sequence[Any], out: Any) -> Any:
        """Give the results, or write them to `out`, and record the call if gradients need it."""
        if self.redispatch is not None:
            return self.redispatch(operands, out)
        recording = False
        for x in operands if self.inexact else ():
            if isinstance(x, Tensor) and x._requires_grad:
                recording = bool(modes.grad)
                break
        if out is not None:
            self.write((out,) if self.single else out, operands, recording)
            return out
        if recording and self.primitive.grad is not None:
            return self.run_recorded(operands)
        if recording and self.primitive.decompose is not None:
            return self.primitive.decompose(*operands, **self.attrs)
        return self.run(operands)

    def run_recorded(self, operands: Sequence[Any]) -> Any:
        results = self.run(operands)
        made = (results,) if self.single else results
        node = self.derivative.record(operands)
        node.save((*operands, *made))
        for i in self.inexact:
            result = made[i]
            result._node, result._output, result._requires_grad = node, i, True
        return results

    def _conversions(self, operands: Sequence[Any]) -> Mapping[int, DType | Device | None]:
        """The operands to convert first: tensors to a dtype or a device, the rest to numbers."""
        unusual = [
            i for i, x in enumerate(operands)
            if not isinstance(x, Tensor | Spec | None) and type(x) not in NUMBER_TYPES
        ]  # fmt: skip
        if unusual:
            return dict.fromkeys(unusual)
        for spec in self.operands:
            if spec and spec.device is not CPU and (moves := spec.device._backend.transfers(self)):
                return moves
        if self.primitive.promote is None:
            return {}
        dtypes = self.primitive.promote(*self.operands, **self.attrs)
        return {
            i: dtype
            for i, (operand, dtype) in enumerate(zip(operands, dtypes, strict=True))
            if dtype and isinstance(operand, Tensor) and operand.dtype is not dtype
        }

    def _convert(self, goals: Mapping[int, Any], operands: Sequence[Any], out: Any) -> Any:
        converted = list(operands)
        for i, goal in goals.items():
            converted[i] = operands[i].to(goal) if goal else as_number("an operand", operands[i])
        return self.primitive(*converted, out=out, **self.attrs)

    def _placed(self, results: Sequence[Spec]) -> tuple[Spec, ...]:
        return tuple(results)

    def _bind(self) -> Kernel | None:
        return self.out.device._backend.bind(self)

    def run(self, operands: Sequence[Any]) -> Any:
        if self.kernel is not None:
            arrays = QUIET.copy().run(self.kernel, *arrays_of(operands))
            made = [adopt(arrays, self.out)] if self.single else [*map(adopt, arrays, self.results)]
            if modes.observed is not None:
                modes.observed.append((self, [x._storage.layout for x in made]))
            return made[0] if self.single else tuple(made)
        if self.window is not None:
            return self._view(operands[0], self.window.offset)
        return shape_only(self.out) if self.single else tuple(map(shape_only, self.results))

    def unwrapped_run(self, operands: Sequence[Any]) -> Sequence[Tensor]:
        """The results, with no history and no link to a base."""
        raise NotImplementedError

    def run_into(self, targets: Sequence[Tensor], operands: Sequence[Any]) -> None:
        if self.kernel is None:
            return
        guard: Any = unlocked_write
        for target in targets:
            if target._storage.layout is not None:
                guard = layout_lock
        with guard:
            if guard is layout_lock:  # Views that were made under `compile` are yet to be admitted.
                for x in (x for x in (*operands, *targets) if isinstance(x, Tensor)):
                    x._storage.admit(x._spec, x._offset)
            if isinstance(self.kernel, np.ufunc):
                QUIET.copy().run(ufunc_into, self.kernel, targets[0]._array(), arrays_of(operands))
            else:
                QUIET.copy().run(self.kernel, *arrays_of(operands), into=arrays_of(targets))

    def _view(self, parent: Tensor, elements: int) -> Tensor:
        offset = parent._offset + elements * parent._spec.dtype.itemsize
        parent._storage.admit(self.out, offset)
        view: Tensor = assemble(self.out, parent._storage, offset, parent._versions)
        if self.primitive.grad is not None:
            view._view = link_to(parent, ((self.primitive, self.attrs),), modes.grad)
        return view

    def write(self, targets: Sequence[Tensor], operands: Sequence[Any], recording: bool) -> None:
        """Run the call with its results going into `targets`, which may be among the operands."""
        direct = self.primitive.writes_in_place and not (recording and self.primitive.grad is None)
        for position, spec in enumerate(self.results):
            mutation.check_writable(target := targets[position], spec, recording)
            direct = direct and target._spec.dtype is spec.dtype
        saved = self.derivative.saves_for(operands) if recording and self.primitive.grad else ()
        safe = mutation.isolated(operands, targets, saved)
        if direct:
            self.overwrite(targets, operands, safe, recording)
            return
        results = self.primitive(*safe, **self.attrs)
        for target, result in zip(targets, (results,) if self.single else results, strict=True):
            target.copy_(result)

    def overwrite(
        self,
        targets: Sequence[Tensor],
        operands: Sequence[Any],
        safe: Sequence[Any],
        recording: bool,
    ) -> None:
        """`safe` is the operands, with a copy of each that the write would spoil."""
        node = self.derivative.record(operands) if recording else None
        self.run_into(targets, safe)
        for target in targets:
            mutation.mark_written(target)
        if node is not None:
            node.save((*safe, *targets))
            for i in self.inexact:
                mutation.rebase(targets[i], (node, i))


class _Decomposed(Call):
    """A call that runs as its primitive's `decompose`."""

    def __init__(
        self, primitive: Primitive[Any], operands: Sequence[Any], attrs: dict[str, Any]
    ) -> None:
        steps: Any = primitive.decompose
        self.redispatch = lambda operands, out: steps(*operands, **attrs)


def spec_of(operand: Any) -> Spec | None:
    if isinstance(operand, Spec):
        return operand
    if isinstance(operand, Tensor | None):
        return None if operand is None else operand._spec
    if not isinstance(operand, (*NUMBER_TYPES, np.number, np.bool_)):
        raise TypeError(f"expected a tensor or a number, got {describe(operand)}")
    return number_spec(type(as_number("an operand", operand)))


def _common_device(operands: Sequence[Spec | None], advice: str) -> Device | None:
    """The device of the tensors among the operands. 0-d CPU tensors go along with any."""
    devices = {x.device for x in operands if x and (x.ndim or x.device is not CPU)}
    if len(devices) > 1:
        names = " and ".join(sorted(map(str, devices)))
        raise RuntimeError(f"all tensors must be on one device, got {names}{advice}")
    return devices.pop() if devices else None


def ufunc_into(ufunc: np.ufunc, target: np.ndarray, operands: Sequence[Any]) -> None:
    if target.flags.c_contiguous:
        ufunc(*operands, out=target, casting="unsafe")
    else:  # In NumPy 2.4, `negative`, `isfinite` and others go wrong when `out` is strided.
        target[...] = ufunc(*operands)
