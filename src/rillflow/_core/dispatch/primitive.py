"""The record of a primitive operator."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar, overload

from rillflow._core.autograd.vjp import GradRules
from rillflow._core.dispatch import keys
from rillflow._core.dispatch.call import Binder, Call, Window, make_call
from rillflow._core.dispatch.plans import Plans
from rillflow._core.dtype import DType
from rillflow._core.folds import BatchRule
from rillflow._core.modes import caches, modes, settings, switched
from rillflow._core.sbp import Signature
from rillflow._core.spec import Spec
from rillflow._core.tensor import Tensor

R = TypeVar("R")

PRIMITIVES: dict[str, Primitive[Any]] = {}

_MOST_CALLS = 2048  # Training Swin-T takes 816. More would lengthen the collector's pauses.
_calls: dict[tuple[Any, ...], Call] = {}
caches.register(_calls.clear)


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
    """See `vjp`. With neither this nor `decompose`, results do not require gradients."""
    jvp: Callable[..., Any] | None = None
    """See `_transforms/forward_ad.py`. Few need one, since it follows from the other fields."""
    batch: BatchRule | None = None
    """See `folds`. Likewise."""
    decompose: Callable[..., Any] | None = None
    """The same function of other operators. Without `grad`, it is what autograd records."""
    decomposed_by: Collection[str] = ()
    """The kinds of handler that run `decompose` in its place, and so need no rule for it."""
    promote: Callable[..., Sequence[DType | None]] | None = None
    """The dtype that each operand is converted to first."""
    formula: Callable[..., Any] | None = None
    """For a pointwise primitive: `formula(math, *operands, **attrs)` on single elements."""
    holomorphic: bool = False
    """Whether `grad`, written for real numbers, gives the complex derivative too."""
    writes_in_place: bool = False
    communicates: bool = False
    """Whether other ranks wait for it, so that a graph may neither drop nor move it."""
    is_variadic: bool = False

    def __post_init__(self) -> None:
        if PRIMITIVES.setdefault(self.name, self) is not self:
            raise ValueError(f"there is already a primitive named {self.name}")
        self.binders: dict[str, list[Binder]] = {}  # By kernel set.
        self._plans = Plans(f"{self.name}_p", self._dispatch, for_primitive=True)

    def __repr__(self) -> str:
        return f"<primitive {self.name}>"

    def register(self, kernel_set: str, binder: Binder) -> None:
        """Add a kernel to one of the sets that `Backend.kernel_sets` puts in order."""
        self.binders.setdefault(kernel_set, []).insert(0, binder)
        caches.clear()

    def is_fused(self, first: Tensor, *others: Tensor | None) -> bool:
        """For a primitive that only some back ends have: whether it can take these operands.

        No handler needs a rule for it, since a composite takes other steps for their tensors.
        """
        if not first._spec.device._backend.fuses(self):
            return False
        return not any(x is not None and x._spec.kind for x in (first, *others))

    def __call__(self, *operands: Any, **attrs: Any) -> R:
        """Run the primitive. With `out=`, a tensor or a tuple, write the results there in place.

        Unlike an operator's, its plans serve any values of the operands that are numbers.
        """
        if plan := keys.find(self._plans.tree, modes.key, operands, attrs, True):
            return plan(operands, attrs)
        key = self._plans.key_for(operands, attrs)
        return self._plans.miss(key, operands, attrs) if key else self._dispatch(operands, attrs)

    def _dispatch(self, operands: Sequence[Any], attrs: dict[str, Any]) -> Any:
        out = None
        if "out" in attrs:
            attrs = dict(attrs)
            out = attrs.pop("out")
        for x in operands:
            if isinstance(x, Tensor):
                x._refresh()
        if modes.tracer is not None:
            return modes.tracer.dispatch(self, operands, out, attrs)
        call = self.call_for(operands, attrs)
        if (observers := modes.observers) and type(call) is Call and call.redispatch is None:
            with switched(observers=()):  # A kernel may be made of other primitives.
                result = self._dispatch(operands, attrs if out is None else attrs | {"out": out})
            for observe in observers:
                observe(self.name, operands, result)
            return result
        if (profiler := settings.profiler) and type(call) is Call and call.redispatch is None:
            allocates = out is None and call.kernel is not None
            return profiler.timed(self.name, operands, lambda: call.apply(operands, out), allocates)
        return call.apply(operands, out)

    def call_for(self, operands: Sequence[Any], attrs: dict[str, Any]) -> Call:
        specs = [x._spec if isinstance(x, Tensor) else type(x) for x in operands]
        key = self, modes.tracer and modes.tracer.kind, modes.queue, *specs, *attrs.items()
        if (call := _calls.get(key)) is None:
            if len(_calls) >= _MOST_CALLS:
                _calls.clear()
            call = _calls[key] = make_call(self, operands, attrs)
        return call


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
        code = infer.__code__
        arguments = inspect.getargs(code)
        names = [*arguments.args[: code.co_argcount], *filter(None, [arguments.varargs])]
        name = infer.__name__.removesuffix("_p")
        return Primitive(name, names, infer, is_variadic=bool(arguments.varargs), **record)

    return define
