"""The cache key of a call's arguments. Calls with equal keys can share one trace."""

from __future__ import annotations

import inspect
from typing import Any

from rillflow._core.checks import describe
from rillflow._core.dispatch.overrides import NO_OVERRIDE, PLAIN_TENSORS
from rillflow._core.pytree import SUPPORTED_NODES
from rillflow._core.tensor import Tensor
from rillflow._transforms.tracing import graph_break
from rillflow.compiler._python_state import holds_tensors


def signature(tree: Any, tensors: list[Tensor]) -> tuple[Any, ...]:
    """A key for a pytree, which ignores tensors' values. Its tensors are added to `tensors`."""
    if isinstance(tree, Tensor):
        for position, earlier in enumerate(tensors):
            if earlier is tree:
                return Tensor, position
        if type(tree) not in PLAIN_TENSORS and _overrides_operators(type(tree)):
            graph_break(
                f"a {type(tree).__name__} has its own __torch_function__, which a graph would not"
                " call; use as_subclass(Tensor)"
            )
        tensors.append(tree)
        return tree._spec, tree.requires_grad
    if type(tree) not in (tuple, list, dict) and (node := SUPPORTED_NODES.get(type(tree))):
        children, context = node.flatten_fn(tree)
        return type(tree), signature(context, tensors), *[signature(x, tensors) for x in children]
    if isinstance(tree, tuple | list):
        return type(tree), *[signature(item, tensors) for item in tree]
    if isinstance(tree, dict):
        return type(tree), *[(key, signature(item, tensors)) for key, item in tree.items()]
    if isinstance(tree, slice):
        return slice, signature((tree.start, tree.stop, tree.step), tensors)
    check_holds_no_tensors(tree)
    try:
        hash(tree)
    except TypeError:
        graph_break(f"an argument that is no tensor must be hashable, not {describe(tree)}")
    return type(tree), repr(tree) if isinstance(tree, float | complex) else tree


def _overrides_operators(cls: type[Tensor]) -> bool:
    method = inspect.getattr_static(cls, "__torch_function__")
    return method is not NO_OVERRIDE and method is not vars(Tensor)["__torch_function__"]


def check_holds_no_tensors(leaf: Any) -> None:
    if holds_tensors(leaf):
        graph_break(f"tensors must come in lists, tuples or dicts, not in {describe(leaf)}")
