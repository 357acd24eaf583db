"""The record of a primitive operator."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar, overload

from rillflow._core.autograd.vjp import GradRules
from rillflow._core.dispatch.call import Binder, Call, Window, make_call
from rillflow._core.dtype import DType
from rillflow._core.modes import modes, settings
from rillflow._core.pytree import leaves_of
from rillflow._core.sbp import Signature
from rillflow._core.spec import Spec
from rillflow._core.tensor import Tensor

R = TypeVar("R")

PRIMITIVES: dict[str, Primitive[Any]] = {}

_MAX_CACHED_CALLS = 2048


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
    on_shards: Callable[..., Any] | None = None
    """For a primitive that only global tensors need: the operators that each rank runs instead."""
    is_variadic: bool = False

    def __post_init__(self) -> None:
        if PRIMITIVES.setdefault(self.name, self) is not self:
            raise ValueError(f"there is already a primitive named {self.name}")
        self.binders: dict[str, list[Binder]] = {}  # By kernel set.
        self._calls: dict[tuple[Any, ...], Call] = {}

    def __repr__(self) -> str:
        return f"<primitive {self.name}>"

    def register(self, kernel_set: str, binder: Binder) -> None:
        """Add a kernel to one of the sets that `Backend.kernel_sets` puts in order."""
        self.binders.setdefault(kernel_set, []).insert(0, binder)
        self._calls.clear()

    def __call__(self, *operands: Any, out: Any = None, **attrs: Any) -> R:
        """Run the primitive. With `out`, a tensor or a tuple, write the results there in place."""
        key: list[Any] = [modes.tracer and modes.tracer.kind]
        for operand in operands:
            if isinstance(operand, Tensor):
                key.append(operand._spec)
                operand._refresh()
            else:
                key.append(type(operand))
        if modes.tracer is not None:
            modes.tracer.meet(operands if out is None else (*operands, *leaves_of(out)))
        key += attrs.items()
        if (call := self._calls.get(tuple(key))) is None:
            if len(self._calls) >= _MAX_CACHED_CALLS:
                self._calls.clear()
            call = self._calls[tuple(key)] = make_call(self, operands, attrs)
        return call.apply(operands, out)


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


def configure(**changes: Any) -> None:
    """Change `settings`, and forget the calls that were planned under the old ones."""
    for name, value in changes.items():
        setattr(settings, name, value)
    for known in PRIMITIVES.values():
        known._calls.clear()
