"""How a tensor in forward mode is held: a *primal* value and its *tangent*, in one storage.

The primal has no history of its own, since the dual tensor has it. The tangent is an ordinary
tensor, which autograd records. And what autograd saves keeps its tangent. So reverse mode can
differentiate forward mode, and the other way round.

Each derivative that is being taken has a *level*. Both parts of a dual may be duals of outer ones.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, Self, TypeVar, cast

from rillflow._core.autograd.graph import attach, edge_of
from rillflow._core.autograd.views import link_to
from rillflow._core.device import Device
from rillflow._core.modes import modes
from rillflow._core.spec import Shape, Spec
from rillflow._core.storage import Storage
from rillflow._core.tensor import Tensor, assemble

F = TypeVar("F", bound=Callable[..., Tensor])


class Level:
    """One derivative, as a context manager. When it ends, its duals become their primals."""

    def __init__(self) -> None:
        self.depth, self.thread = len(modes.levels), threading.get_ident()
        self.storages: weakref.WeakSet[DualStorage] = weakref.WeakSet()

    def __enter__(self) -> Self:
        modes.levels = (*modes.levels, self)
        return self

    def __exit__(self, *exception: object) -> None:
        modes.levels = modes.levels[: self.depth]
        for storage in list(self.storages):
            storage.tangent = None  # Its history may lead to a node that saved this storage.
            if (owner := storage.owner()) is not None and owner._storage is storage:
                become(owner, storage.primal)


def refuse_threads() -> NoReturn:
    """Depths order the levels of one thread only."""
    raise RuntimeError("tangents from forward modes that different threads started cannot be mixed")


class DualStorage(Storage):
    """The two parts, which have the same strides. The tangent is None once the level has ended."""

    __slots__ = ("is_borrowed", "level", "owner", "primal", "tangent")
    owner: Callable[[], Tensor | None]

    def __init__(self, primal: Tensor, tangent: Tensor, level: Level) -> None:
        self.array, self.spec, self.layout, self.writes = None, primal._spec, None, 0  # type: ignore[assignment]
        self.exported = True  # Others see both parts.
        self.primal, self.level = primal, level
        self.tangent: Tensor | None = tangent
        self.is_borrowed = False
        """Whether a tensor outside shares the primal, and a write would outdate its history."""
        level.storages.add(self)

    @property
    def memory(self) -> Storage:
        return self.primal._storage.memory

    @property
    def is_read_only(self) -> bool:
        return self.memory.is_read_only

    @property
    def nbytes(self) -> int:
        return self.memory.nbytes

    @property
    def is_traced(self) -> bool:  # type: ignore[override]
        return self.memory.is_traced

    def copy(self) -> Storage:
        raise RuntimeError("a dual tensor cannot be deep-copied; use .clone()")


class DualSpec(Spec):
    __slots__ = ("axes", "depth", "inner", "physical")
    kind = "dual"
    physical: Spec

    def __init__(self, inner: Spec, depth: int) -> None:
        super().__init__(inner.shape, inner.dtype, inner.device, inner.strides)
        self.inner, self.depth, self.axes, self.physical = inner, depth, inner.axes, inner.physical

    def primal(self, tensor: Tensor) -> Tensor:
        return self.inner.primal(storage_of(tensor).primal)

    def place_for(self, shape: Shape) -> Device:
        return self.inner.place_for(shape)

    def to_plain(self, tensor: Tensor) -> Tensor:
        return self.inner.to_plain(storage_of(tensor).primal)

    def stored(self, tensor: Tensor) -> Tensor:
        return self.inner.stored(storage_of(tensor).primal)

    def grad_for(self, tensor: Tensor, owner: Spec) -> Tensor:
        return self.physical.grad_for(tensor, owner)

    def repr_fields(self, tensor: Tensor) -> list[str]:
        tangent = storage_of(tensor).tangent
        fields = self.inner.repr_fields(storage_of(tensor).primal)
        return fields if tangent is None else [*fields, f"tangent={tangent!r}"]


dual_spec = functools.lru_cache(maxsize=4096)(DualSpec)


def storage_of(dual: Tensor) -> DualStorage:
    return cast(DualStorage, dual._storage)


def become(tensor: Tensor, source: Tensor) -> None:
    """Give a tensor other parts over the same memory. Its views follow at their next use."""
    tensor._take_payload(source)
    if type(storage := source._storage) is DualStorage:
        storage.owner = weakref.ref(tensor)


def depth_of(x: Any) -> int:
    """That of a tensor's innermost level, or -1. A tensor sheds the levels that have ended."""
    while isinstance(x, Tensor) and type(storage := x._storage) is DualStorage:
        if storage.tangent is not None:
            return storage.level.depth
        x._take_payload(storage.primal)
    return -1


def paired(primal: Tensor, tangent: Tensor, level: Level) -> Tensor:
    """A dual with no history, of a primal that has none and a tangent with its strides."""
    storage = DualStorage(primal, tangent, level)
    spec = dual_spec(primal._spec, level.depth)
    dual: Tensor = assemble(spec, storage, primal._offset, primal._versions)
    storage.owner = weakref.ref(dual)
    return dual


def _with_history_of(source: Tensor, tensor: Tensor) -> Tensor:
    return attach(tensor, edge_of(source)) if source._requires_grad else tensor


def laid_like(tangent: Tensor, primal: Spec) -> Tensor:
    """The tangent with its primal's strides, so that both have the same views."""
    return tangent if tangent._spec.lies_as(primal) else tangent._copy_strided(primal.strides)


def with_tangent(primal: Tensor, tangent: Tensor, level: Level) -> Tensor:
    """The dual of a tensor, with its memory and its history."""
    primal._refresh()
    dual = paired(primal._alias(), laid_like(tangent, primal._spec), level)
    return _with_history_of(primal, dual)


def parts(x: Tensor, level: Level) -> tuple[Tensor, Tensor | None]:
    """The primal, with the tensor's history, and the tangent. Inner levels are left out."""
    x._refresh()
    primal, tangent = x, None
    while (depth := depth_of(primal)) >= level.depth:
        if (storage := storage_of(primal)).level.thread != level.thread:
            refuse_threads()
        primal, tangent = storage.primal, storage.tangent if depth == level.depth else None
    return x if primal is x else _with_history_of(x, primal._alias()), tangent


def levels_of(x: Any) -> Iterator[Level]:
    while depth_of(x) >= 0:
        yield x._storage.level
        x = x._storage.primal


def with_all_tangents(x: Tensor) -> Iterator[Tensor]:
    """A tensor, its tangents, and theirs. Each has a history of its own."""
    yield x
    while depth_of(x) >= 0:
        yield from with_all_tangents(cast(Tensor, storage_of(x).tangent))
        x = storage_of(x).primal


def without_history(x: Tensor) -> Tensor:
    """Like `detach`, but it keeps the tangents, which lose their histories too."""
    if depth_of(x) < 0:
        return x._alias()
    storage = storage_of(x)
    tangent = without_history(cast(Tensor, storage.tangent))
    return paired(without_history(storage.primal), tangent, storage.level)


def has_tangent(x: Any) -> bool:
    return isinstance(x, Tensor) and x._spec.kind == "dual" and depth_of(x) >= 0


def is_differentiated(x: Any) -> bool:
    """Whether either mode follows this tensor."""
    return isinstance(x, Tensor) and (x.requires_grad or has_tangent(x))


def may_be_differentiated(x: Tensor) -> bool:
    """Whether it is now, or could be in a run of the program that is being captured."""
    return is_differentiated(x) or (getattr(modes.tracer, "grad", False) and x.is_floating_point())


def linear_map(function: F) -> F:
    """Let a function that is linear in its first argument, and no primitive, take duals."""

    @functools.wraps(function)
    def on_parts(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if isinstance(x, Tensor):
            x._refresh()
        if not has_tangent(x):
            return function(x, *args, **kwargs)
        primal, tangent = parts(x, level := storage_of(x).level)
        result = on_parts(primal, *args, **kwargs)
        if not modes.forward_ad:
            return result
        moved = on_parts(cast(Tensor, tangent), *args, **kwargs)
        if result is primal and moved is tangent:
            return x
        dual = with_tangent(result, moved, level)
        if result._view is not None:  # Its last step says how to replay it.
            dual._view = link_to(x, result._view.chain[1], modes.grad)
        return dual

    return cast(F, on_parts)
