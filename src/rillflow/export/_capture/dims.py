"""`Dim`, and the `dynamic_shapes` that say which dimensions of the inputs may vary."""

from __future__ import annotations

import inspect
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

from rillflow._core.checks import as_int, canonical_dim, describe
from rillflow._core.pytree import node_of, tree_leaves
from rillflow._core.tensor import Tensor


class DimHint:
    """`Dim.AUTO`, `Dim.DYNAMIC` or `Dim.STATIC`. Calling one of the first two gives it a range."""

    def __init__(self, kind: str, min: int | None = None, max: int | None = None) -> None:
        self.kind, self.min, self.max = kind, min, max

    def __call__(self, min: int | None = None, max: int | None = None) -> DimHint:
        if self.kind == "STATIC":
            raise TypeError("Dim.STATIC takes no range")
        Dim("size", min=min, max=max)
        return DimHint(self.kind, min, max)

    def __repr__(self) -> str:
        return f"Dim.{self.kind}"


class Dim:
    """A size that may vary from `min` to `max`. Dimensions that have one name are equal.

    `2 * dim + 1` is a size that follows another. `Dim.DYNAMIC` varies and needs no name,
    `Dim.AUTO` varies unless the code fixes it, and `Dim.STATIC` does not vary.

    >>> 2 * flow.export.Dim("frames", max=100) + 1
    Dim('2*frames + 1', min=1, max=201)
    """

    AUTO: ClassVar[DimHint] = DimHint("AUTO")
    DYNAMIC: ClassVar[DimHint] = DimHint("DYNAMIC")
    STATIC: ClassVar[DimHint] = DimHint("STATIC")

    def __init__(self, name: str, *, min: int | None = None, max: int | None = None) -> None:
        if not isinstance(name, str) or not name:
            raise TypeError(f"Dim: name must be a string that is not empty, got {describe(name)}")
        self.__name__, self.root, self._factor, self._offset = name, self, 1, 0
        self.min = 0 if min is None else as_int("Dim: min", min)
        self.max: float = math.inf if max in (None, math.inf) else as_int("Dim: max", max)
        if not 0 <= self.min < self.max:
            raise ValueError(f"Dim: min must be from 0 to below max, got {min} and {max}")

    def __repr__(self) -> str:
        high = "" if math.isinf(self.max) else f", max={self.max}"
        return f"Dim({self.__name__!r}, min={self.min}{high})"

    def _derived(self, factor: Any, offset: Any) -> Dim:
        if type(factor) is not int or type(offset) is not int or factor < 1:
            raise NotImplementedError(
                "Dim: a derived size must be a*dim + b, for integers a > 0 and b"
            )
        factor, offset = self._factor * factor, self._offset * factor + offset
        name = f"{factor}*" * (factor > 1) + self.root.__name__
        dim = Dim(name + f" {'+-'[offset < 0]} {abs(offset)}" * bool(offset))
        dim.root, dim._factor, dim._offset = self.root, factor, offset
        dim.min, dim.max = max(self.root.min * factor + offset, 0), self.root.max * factor + offset
        return dim

    def __add__(self, other: int) -> Dim:
        return self._derived(1, other)

    def __sub__(self, other: int) -> Dim:
        return self._derived(1, -other if type(other) is int else other)

    def __mul__(self, other: int) -> Dim:
        return self._derived(other, 0)

    __radd__, __rmul__ = __add__, __mul__


def dims(*names: str, min: int | None = None, max: int | None = None) -> tuple[Dim, ...]:
    """A `Dim` for each name."""
    return tuple(Dim(name, min=min, max=max) for name in names)


Marks = dict[int, Dim | DimHint]
"""The dimensions of one tensor that may vary."""


def _parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        return []


def _positional_names(function: Callable[..., Any], count: int) -> tuple[list[str], str]:
    """The names of up to `count` positional parameters, and that of the one that takes the rest."""
    parameters = _parameters(function)
    names = [x.name for x in parameters if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)]
    return names[:count], next((x.name for x in parameters if x.kind is x.VAR_POSITIONAL), "args")


def in_order(function: Callable[..., Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Keyword arguments in the order of the parameters."""
    return {x.name: kwargs[x.name] for x in _parameters(function) if x.name in kwargs} | {**kwargs}


def _children(tree: Any) -> dict[Any, Any] | None:
    if (node := node_of(type(tree))) is None:
        return None
    children = list(node.flatten_fn(tree)[0])
    has_keys = isinstance(tree, dict) and len(children) == len(tree)
    return dict(zip(tree, children, strict=True) if has_keys else enumerate(children))


def leaf_names(name: str, tree: Any) -> list[str]:
    """A name for each tensor in a tree, from its path."""
    if (children := _children(tree)) is None:
        return [re.sub(r"\W", "_", name)] * isinstance(tree, Tensor)
    return [x for key, child in children.items() for x in leaf_names(f"{name}_{key}", child)]


def _named(function: Callable[..., Any], args: Sequence[Any], kwargs: Any) -> dict[str, Any]:
    names, rest = _positional_names(function, len(args))
    extra = {rest: tuple(args[len(names) :])} if len(args) > len(names) else {}
    return dict(zip(names, args, strict=False)) | extra | kwargs


def input_names(function: Callable[..., Any], args: Sequence[Any], kwargs: Any) -> list[str]:
    names: list[str] = []
    for key, tree in _named(function, args, kwargs).items():
        for name in leaf_names(key, tree):
            while name in names:
                name += "_"
            names.append(name)
    return names


def _marks(name: str, x: Tensor, given: Any) -> Marks:
    if isinstance(given, list | tuple) and len(given) == x.ndim:
        given = dict(enumerate(given))
    if not isinstance(given, Mapping):
        raise ValueError(
            f"dynamic_shapes of {name} must be None, a dict by dimension, or a list for all"
            f" {x.ndim} dimensions; got {given!r}"
        )
    marks: Marks = {}
    for key, mark in given.items():
        if not x.ndim:
            raise ValueError(f"{name} has no dimension that could vary")
        dim = canonical_dim(key, x.ndim, f"a dimension of {name}")
        if isinstance(mark, str | Dim) or (isinstance(mark, DimHint) and mark.kind != "STATIC"):
            marks[dim] = Dim(mark) if isinstance(mark, str) else mark
        elif not (mark is None or isinstance(mark, DimHint) or mark == x.shape[dim]):
            raise ValueError(
                f"dimension {dim} of {name} must be given as a Dim, a name, None or its size,"
                f" {x.shape[dim]}; got {mark!r}"
            )
    return marks


def _all_marks(name: str, tree: Any, given: Any) -> list[Marks]:
    if given is None:
        return [{} for x in tree_leaves(tree) if isinstance(x, Tensor)]
    if isinstance(tree, Tensor):
        return [_marks(name, tree, given)]
    if (children := _children(tree)) is None:
        raise ValueError(f"{name} is no tensor, so its dynamic_shapes must be None; got {given!r}")
    parts = _children(given) or {}
    if not isinstance(given, Mapping) and len(parts) == len(children):
        parts = dict(zip(children, parts.values(), strict=True))
    if parts.keys() != children.keys():
        raise ValueError(f"dynamic_shapes of {name} must have {list(children)}, got {given!r}")
    return [
        x for key, part in children.items() for x in _all_marks(f"{name}_{key}", part, parts[key])
    ]


def parse_dynamic_shapes(
    function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], dynamic_shapes: Any
) -> list[Marks]:
    """For each tensor among the arguments. They are given by name or in order, and nested alike."""
    named = _named(function, args, kwargs)
    if isinstance(dynamic_shapes, list | tuple):
        count = len(args)
        if len(dynamic_shapes) == count + len(kwargs) != len(named):  # `*args` one by one.
            keywords = dict(zip(kwargs, dynamic_shapes[count:], strict=True))
            dynamic_shapes = _named(function, dynamic_shapes[:count], keywords)
        elif len(dynamic_shapes) == len(named):
            dynamic_shapes = dict(zip(named, dynamic_shapes, strict=True))
            rest = _positional_names(function, count)[1]
            if len(named.get(rest, ())) == 1 and isinstance(dynamic_shapes[rest], Mapping):
                dynamic_shapes[rest] = (dynamic_shapes[rest],)
    given = {} if dynamic_shapes is None else dynamic_shapes
    if not isinstance(given, Mapping) or not given.keys() <= named.keys():
        raise ValueError(
            f"dynamic_shapes must follow the arguments {list(named)}, by name or in order; got"
            f" {dynamic_shapes!r}"
        )
    return [x for name, tree in named.items() for x in _all_marks(name, tree, given.get(name))]
