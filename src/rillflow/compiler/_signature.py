"""What decides whether two calls can share one trace."""

from __future__ import annotations

from typing import Any

from rillflow._core.checks import describe
from rillflow._core.tensor import Tensor
from rillflow._transforms.tracing import graph_break
from rillflow.compiler._python_state import holds_tensors


def signature(nest: Any, tensors: list[Tensor]) -> tuple[Any, ...]:
    """All about some arguments but their tensors' values. Those tensors are added to `tensors`."""
    if isinstance(nest, Tensor):
        for position, earlier in enumerate(tensors):
            if earlier is nest:
                return Tensor, position
        tensors.append(nest)
        return nest._spec, nest.requires_grad
    if isinstance(nest, tuple | list):
        return type(nest), *[signature(item, tensors) for item in nest]
    if isinstance(nest, dict):
        return type(nest), *[(key, signature(item, tensors)) for key, item in nest.items()]
    if isinstance(nest, slice):
        return slice, signature((nest.start, nest.stop, nest.step), tensors)
    check_holds_no_tensors(nest)
    try:
        hash(nest)
    except TypeError:
        graph_break(f"an argument that is no tensor must be hashable, not {describe(nest)}")
    return type(nest), repr(nest) if isinstance(nest, float | complex) else nest


def check_holds_no_tensors(leaf: Any) -> None:
    if holds_tensors(leaf):
        graph_break(f"tensors must come in lists, tuples or dicts, not in {describe(leaf)}")
